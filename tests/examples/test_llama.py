import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "llama.py"


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("transformers", minversion="5")
    spec = importlib.util.spec_from_file_location("llama_example", EXAMPLE)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def tiny(example, dtype=torch.float32):
    torch.manual_seed(0)
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.1}
    config = example.LlamaConfig(vocab_size=64, hidden_size=64, intermediate_size=96, num_hidden_layers=2, **heads)
    model = example.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for weight in (weight for weight in model.parameters() if weight.ndim == 1):
        torch.nn.init.normal_(weight, mean=1, std=0.2)
    return model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_random_llama_decodes_as_before_and_keeps_its_state_dict(example, device):
    model = tiny(example, torch.bfloat16).to(device)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    errors = example.compare_decoding(model, torch.randint(64, (1, 14), device=device), prompt=10)
    assert errors["Lanewise"] < 1.1 * errors["PyTorch"] < 0.04
    assert isinstance(model.model.layers[0], example.FusedLayer)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


PROMPT = torch.tensor([[5, 9, 33, 12]])


@pytest.mark.filterwarnings("error:layer . is not fused")
@pytest.mark.parametrize("beams", [1, 2])
def test_generate_gives_the_models_own_tokens(example, beams):
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "num_beams": beams, "do_sample": False}
    swapped = example.swap(tiny(example))
    assert swapped.generate(PROMPT, **options).tolist() == tiny(example).generate(PROMPT, **options).tolist()
    with torch.no_grad():
        result = swapped(PROMPT, use_cache=True)
    assert next(x for x in result.values() if hasattr(x, "get_seq_length")).get_seq_length() == PROMPT.shape[1]


def test_generate_under_the_oldest_transformers():
    oldest = Path(sys.prefix, "oldest")  # where `make test` puts it
    check = "import transformers; assert transformers.__version__ == '5.0.0'"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(oldest), os.environ.get("PYTHONPATH", "")])}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the newer hub's plugin is not in the older one
    for command in (["-c", check], ["-m", "pytest", "-q", __file__, "-k", "own_tokens"]):
        done = subprocess.run([sys.executable, *command], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def test_an_unknown_layer_signature_is_refused(example, monkeypatch):
    monkeypatch.setattr(example.llama.LlamaDecoderLayer, "forward", lambda self, hidden_states, memory=None: None)
    with pytest.raises(ValueError, match="memory"):
        example.swap(tiny(example))


def adapted(model):
    import peft

    torch.manual_seed(1)
    lora = peft.LoraConfig(target_modules=["q_proj", "v_proj", "down_proj"], init_lora_weights=False)
    return peft.inject_adapter_in_model(lora, model)


@torch.no_grad()
def test_an_adapter_acts_whether_it_comes_before_or_after(example):
    expected = adapted(tiny(example))(PROMPT).logits
    for model in (example.swap(adapted(tiny(example))), adapted(example.swap(tiny(example)))):
        with pytest.warns(UserWarning, match="is not fused, because of its self_attn.q_proj"):
            torch.testing.assert_close(model(PROMPT).logits, expected)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:layer . is not fused")
def test_hooks_fire_and_attention_maps_come_back(example):
    model, seen = example.swap(tiny(example)), []
    model.model.layers[1].mlp.register_forward_hook(lambda *_: seen.append(True))
    model(PROMPT)
    model.set_attn_implementation("eager")
    assert seen == [True] and len(model(PROMPT, output_attentions=True).attentions) == 2


@torch.no_grad()
def test_weights_that_are_converted_or_replaced_are_noticed(example):
    model, other = example.swap(tiny(example, torch.float16)), tiny(example)
    model(PROMPT)
    model.float()(PROMPT)
    for assign in (False, True):
        other.model.layers[0].self_attn.k_proj.weight.neg_()
        model.load_state_dict({name: x.clone() for name, x in other.state_dict().items()}, assign=assign)
        torch.testing.assert_close(model(PROMPT).logits, other(PROMPT).logits, atol=2e-3, rtol=0)


def test_a_trained_layer_matches_pytorch(example, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [EXAMPLE.name, "layer"])
    example.main()
    assert "The results match." in capsys.readouterr().out
