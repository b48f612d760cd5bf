"""The decode step and the prompt against each family's own code."""

import copy
import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from models.generation.language_models import (
    CACHE,
    EVERYTHING,
    F16,
    TOLERANCE,
    Pair,
    entry,
    only_on_gpu,
    prompts,
    runs,
    tiny,
)
from models.zoo import BF16, entries, error

import lanewise as lw
from lanewise.models.generation import families, prompt, sizes, warmup
from lanewise.nn import QuantizedLinear
from lanewise.runtime.specializations import Specializations
from lanewise.runtime.watchers.dry_run import DryRun

ALTERNATING = {"use_sliding_window": True, "layer_types": ["sliding_attention", "full_attention"]}
SCALED = {"rope_theta": 1234.0, "factor": 4.0}
SHORT = {"original_max_position_embeddings": 16}
FAMILIES = {
    "llama": {
        "rope_parameters": {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SCALED | SHORT
    },
    "mistral": {"sliding_window": 3},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {"rope_parameters": {"rope_type": "yarn"} | SCALED | SHORT, "max_position_embeddings": 64},
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_generates_as_its_own_code_does(family, device):
    Pair(tiny(family, device, **FAMILIES[family])).check(prompts(5, device=device), max_new_tokens=2)


def test_each_family_under_the_oldest_transformers():
    oldest = Path(sys.prefix, "oldest")  # where `make test` puts it
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(oldest), os.environ.get("PYTHONPATH", "")])}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # the newer hub's plugin is not in the older one
    chosen = "as_its_own_code or next_turn or beams or smollm2"
    tests = ["-q", "-m", "not gpu", str(Path(__file__).parent), "-k", chosen]
    script = f"import pytest, transformers; assert transformers.__version__ == '5.0.0'; exit(pytest.main({tests}))"
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@only_on_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_two_layers_and_a_padded_batch(family, device):
    model = tiny(family, device, num_hidden_layers=2, **FAMILIES[family])
    Pair(model).check(prompts(2, 40, device=device), max_new_tokens=20)


def check_bf16(model, inputs, count):
    """Against f32, it may lose what the model's own bf16 does."""
    own, exact = copy.deepcopy(model), copy.deepcopy(model).float()
    found = lw.accelerate(model).generate(**inputs, **EVERYTHING, max_new_tokens=count)
    own_logits, exact_logits = (x(found.sequences[:, :-1]).logits[0, -count:] for x in (own, exact))
    assert runs(model) == 1 and error(torch.cat(found.logits), exact_logits) < 1.25 * error(own_logits, exact_logits)


@only_on_gpu
@pytest.mark.parametrize("family", FAMILIES)
def test_bf16(family, device):
    check_bf16(tiny(family, device, BF16, num_hidden_layers=2, **FAMILIES[family]), prompts(40, device=device), 20)


@only_on_gpu
@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True, "mlp_bias": True},
        {"head_dim": 128, "num_attention_heads": 4, "num_key_value_heads": 2},
        {"rope_parameters": {"rope_type": "linear"} | SCALED},
        {"vocab_size": 1001, "intermediate_size": 200},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_a_llama_with_other_parts(changes, device):
    pair = Pair(tiny("llama", device, **changes))
    for length in (1, 30):
        pair.check(prompts(length, device=device), max_new_tokens=30)


@only_on_gpu
@pytest.mark.parametrize("length", [5, 20])
def test_a_window_on_alternate_layers(length, device):
    model = tiny("qwen3", device, num_hidden_layers=2, sliding_window=8, **ALTERNATING)
    Pair(model).check(prompts(length, device=device), max_new_tokens=20)


@only_on_gpu
def test_prompts_that_share_a_graph(device):
    pair = Pair(tiny(device=device))
    for length in (100, 3, 128, 129, 200, 512, 257, 513, 100):
        pair.check(prompts(length, device=device), max_new_tokens=3)
        padded = {name: x[:1] for name, x in prompts(length - 2, length, device=device).items()}
        pair.check(padded, max_new_tokens=3)


@only_on_gpu
@pytest.mark.parametrize("batch", [3, 16])
def test_larger_batches(batch, device):
    Pair(tiny(device=device)).check(prompts(*range(1, 20 * batch, 20), device=device), max_new_tokens=5)


@only_on_gpu
def test_the_cache_grows_while_it_generates(device):
    steps = sizes.on(torch.device(device)).slots + 8
    Pair(tiny(device=device)).check(prompts(5, device=device), max_new_tokens=steps)


@only_on_gpu
@pytest.mark.parametrize(
    ("batch", "changes"),
    [(2, {"sliding_window": 700}), (1, {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64})],
    ids=["window", "many heads"],
)
def test_a_new_prompt_length_compiles_nothing(batch, changes, device, monkeypatch, compiles_ahead):
    pair = Pair(tiny("mistral", device, **{"sliding_window": None} | changes))
    pair.check(prompts(*[9] * batch, device=device), max_new_tokens=2)
    monkeypatch.setattr(Specializations, "_make", lambda _, __, kernel, ___: pytest.fail(f"it made {kernel.name}"))
    for length in (1, 2, 16, 17, 64, 65, 127, 128, 257, 700, 1023, 1500, 2500, 4501):
        found, expected = pair.check(prompts(*[length] * batch, device=device), max_new_tokens=2)
        turn = prompts(*[length + 7 + length // 5] * batch, device=device)
        pair.check(turn, caches=(found[CACHE], expected[CACHE]), max_new_tokens=2)
        padded = {name: x[:batch] for name, x in prompts(length, length + 3, device=device).items()}
        found, expected = pair.check(padded, max_new_tokens=2)
        turn = {name: x[:batch] for name, x in prompts(length + 9, length + 12, device=device).items()}
        pair.check(turn, caches=(found[CACHE], expected[CACHE]), max_new_tokens=2)


@pytest.mark.parametrize("window", [None, 700])
def test_a_padded_second_turn_takes_kernels_that_were_compiled_ahead(window, monkeypatch):
    attention = lw.ops.scaled_dot_product_attention
    kernels = set()

    def note_kernels(q, *args, **options):
        kernels.update(pending.specialization for pending in DryRun(lambda: attention(q, *args, **options)).launches)
        return q

    monkeypatch.setattr(lw.ops, "scaled_dot_product_attention", note_kernels)
    monkeypatch.setattr(sizes, "_IN_SIMULATOR", sizes._ON_GPU)
    network = families.read(tiny("mistral", num_attention_heads=32, num_key_value_heads=8, sliding_window=window))
    for trial in warmup.attention_trials(network, 3):
        trial()
    ahead = set(kernels)
    q, kv = torch.zeros(3, 2048, 32, 32, dtype=F16), torch.zeros(3, 8, 12000, 32, dtype=F16)
    for queries, past in itertools.product((256, 512, 768, 2048), (1, 16, 131, 700, 2501, 9000)):
        seen = kv[:, :, : past + queries]
        prompt.attend_past_padding(network.layers[0], q[:, :queries], seen, seen, (0, past // 3, past + 200))
        assert kernels == ahead, (queries, past)


def test_a_padded_batch_has_a_second_turn(device):
    pair = Pair(tiny(device=device))
    found, expected = pair.check(prompts(2, 9, device=device), max_new_tokens=1)
    pair.check(prompts(12, 19, device=device), caches=(found[CACHE], expected[CACHE]), max_new_tokens=1)


@pytest.mark.parametrize("rows", [1, 128, 129, 257, 600, 1025, 2049, 9000])
def test_a_prompts_pieces_cover_it_and_waste_little(rows):
    rounding = sizes.on(torch.device("cuda"))
    pieces = rounding.pieces(rows)
    assert [row for piece in pieces for row in range(piece.start, piece.stop)] == list(range(pieces[-1].stop))
    assert rows <= pieces[-1].stop <= max(2 * rows, 128)
    lengths = [piece.stop - piece.start for piece in pieces]
    assert set(lengths) <= {128, 512, 2048} and lengths[0] == max(lengths)


def use_quantised_weights(pair):
    """Gives the reference the weights that the codes stand for, and returns their formats."""
    quantized = {name: x for name, x in pair.model.named_modules() if isinstance(x, QuantizedLinear)}
    for name, layer in quantized.items():
        pair.exact.get_submodule(name).weight.copy_(layer.weight.clone())
    return [layer.format for layer in quantized.values()]


@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_quantised_weights_and_a_tied_head(precision, device):
    """In INT8 a prompt's activations are rounded too."""
    model = tiny("qwen2", device, tie_word_embeddings=True)
    embedding = model.lm_head.weight.clone()
    pair = Pair(model, precision, tolerance=0.04 if precision == "int8" else TOLERANCE)
    assert use_quantised_weights(pair) == [precision] * 7
    model.tie_weights()
    assert model.lm_head.weight is model.model.embed_tokens.weight and torch.equal(model.lm_head.weight, embedding)
    pair.check(prompts(5, device=device), max_new_tokens=2)
    with pytest.raises(ValueError, match="is quantised already"):
        lw.accelerate(model, "int4" if precision == "int8" else "int8")


@only_on_gpu
@pytest.mark.parametrize("precision", ["int8", "int4"])
def test_a_quantised_model_is_saved_and_loaded(precision, device, tmp_path):
    from safetensors.torch import load_file

    model = lw.accelerate(tiny("qwen2", device, tie_word_embeddings=True), precision)
    other = tiny("qwen2", device, tie_word_embeddings=True, initializer_range=0.2)
    inputs = prompts(40, device=device) | EVERYTHING | {"max_new_tokens": 5}
    lw.accelerate(other, precision).generate(**inputs)
    model.save_pretrained(tmp_path)
    other.load_state_dict(load_file(tmp_path / "model.safetensors"), strict=False)
    torch.testing.assert_close(other.generate(**inputs).logits, model.generate(**inputs).logits, rtol=0, atol=0)
    assert runs(other) == 2


def test_the_manuals_examples_run():
    page = (Path(__file__).parents[3] / "docs" / "generate.md").read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), {})


@only_on_gpu
def test_an_int8_head_over_int4_layers(device):
    pair = Pair(tiny(device=device), "int4", tolerance=0.01)  # the head's activations are rotated, and so rounded again
    use_quantised_weights(pair)
    pair.check(prompts(5, 30, device=device), max_new_tokens=9)


def test_an_untied_head_takes_int8_and_a_layer_in_skip_keeps_its_floats():
    model = tiny()
    for _ in range(2):
        lw.accelerate(model, "int4", skip=["down_proj"])
    assert (model.lm_head.format, model.model.layers[0].self_attn.k_proj.format) == ("int8", "int4")
    assert set(entries(model, "linear", "left")) == {"model.layers.0.mlp.down_proj"}
    assert entry(model) in lw.report(model).replaced


def test_the_first_layer_of_smollm2():
    """With the start of its vocabulary, as the simulator would take minutes over the rest."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=BF16, num_hidden_layers=1)
    model.resize_token_embeddings(1024)
    inputs = transformers.AutoTokenizer.from_pretrained(name)(" it is one of the", return_tensors="pt")
    check_bf16(model, inputs, 2)
