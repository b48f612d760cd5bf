import pytest
import torch
from models.generation.language_models import EVERYTHING, entry, only_on_gpu, runs
from models.saved import IDS, by_transformers, write, write_compressed
from models.zoo import error

import lanewise as lw


def assert_generates(model, wanted, tokens):
    found = lw.accelerate(model).generate(
        IDS.to(model.device), min_new_tokens=tokens, max_new_tokens=tokens, **EVERYTHING
    )
    exact = wanted(found.sequences[:, :-1].cpu()).logits[0, -tokens:]
    assert error(torch.cat(found.logits).cpu(), exact.float()) < 0.004


def test_a_model_that_transformers_loaded_with_compressed_tensors(tmp_path):
    wanted = write_compressed(tmp_path, symmetric=False)
    model = by_transformers(tmp_path)
    assert_generates(model, wanted, 2)
    assert runs(model) == 1 and model.model.layers[0].mlp.up_proj.format == "int4"


@only_on_gpu
@pytest.mark.parametrize(("kind", "is_shuffled"), [("awq", False), ("gptq", False), ("gptq", True)])
def test_a_checkpoint_from_its_folder(tmp_path, device, kind, is_shuffled):
    wanted = write(tmp_path, kind, is_shuffled).float()
    model = lw.load_quantized(tmp_path)
    assert_generates(model, wanted, 8)
    assert model.device.type == device and runs(model) == (not is_shuffled), entry(model)
