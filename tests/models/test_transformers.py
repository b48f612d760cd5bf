"""Pretrained models of transformers, and `attn_implementation="lanewise"`."""

import copy
import math
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from models.zoo import BF16, built, declined, entries, error, paths

import lanewise as lw


def portrait(side):
    import skimage.data

    pixels = torch.from_numpy(skimage.data.astronaut()).permute(2, 0, 1) / 127.5 - 1
    return F.interpolate(pixels[None], side, mode="area")


def pretrained(name, **options):
    import transformers

    return transformers.AutoModel.from_pretrained(name, dtype=torch.float32, **options)


REFLECTION = torch.ones(4, 4) / 2 - torch.eye(4).flip(0)
ROTATION = torch.kron(REFLECTION, torch.kron(REFLECTION, REFLECTION))


def rounded_to_int8(x):
    rotated = (x.unflatten(-1, (-1, 64)) @ ROTATION).flatten(-2)
    step = rotated.abs().amax(-1, keepdim=True) / 127
    return (((rotated / step).round() * step).unflatten(-1, (-1, 64)) @ ROTATION.T).flatten(-2)


def with_int8_emulated(model, names):
    model = copy.deepcopy(model)
    for name, layer in model.named_modules():
        if name in names:
            layer.weight.copy_(rounded_to_int8(layer.weight))
            layer.register_forward_pre_hook(lambda _, args: rounded_to_int8(args[0]))
    return model


def check(model, x, linear_layers, **options):
    """Against f32, it may lose what the model's own bf16 does, and in INT8 also what an emulation of that loses."""

    def run(model):
        return model(x.to(model.dtype), **options).last_hidden_state

    exact = run(model)
    original = copy.deepcopy(model)
    own_error = error(run(model.to(BF16)), exact)
    assert error(run(lw.accelerate(model)), exact) < 1.25 * own_error
    assert paths(model) == {"exact"} and paths(model, "norm") == {"ops.layer_norm"}
    assert not declined(model) and not entries(model, "attention", "left")
    found = run(lw.accelerate(model, "int8"))
    int8_error = error(run(with_int8_emulated(original, entries(model, "linear"))), exact)
    assert error(found, exact) < 1.25 * math.hypot(own_error, int8_error)
    assert len(entries(model, "linear")) == linear_layers


def test_dinov2():
    check(pretrained("facebook/dinov2-small"), portrait(56), linear_layers=12 * 6)


def test_the_first_layers_of_vit():
    """One linear layer in each has enough outputs for INT8."""
    model = pretrained("google/vit-base-patch16-224", num_hidden_layers=2)
    check(model, portrait(64), linear_layers=2, interpolate_pos_encoding=True)


def test_whisper():
    """On the first second of its window, with a rising tone."""
    import transformers

    model = pretrained("openai/whisper-tiny")
    model.config.max_source_positions = 50
    model.encoder.embed_positions = torch.nn.Embedding.from_pretrained(model.encoder.embed_positions.weight[:50])
    tone = torch.sin(4000 * torch.linspace(0, 1, 16000) ** 2)
    extractor = transformers.WhisperFeatureExtractor(chunk_length=1)
    features = extractor(tone.numpy(), sampling_rate=16000, return_tensors="pt").input_features
    prompt = torch.tensor([[50258, 50259, 50359, 50363]])  # start, English, transcribe, no timestamps
    check(model, features, linear_layers=4 * 6 + 4 * 10, decoder_input_ids=prompt)


# attn_implementation="lanewise"

TOKENS = {
    "input_ids": torch.tensor([[0, 0, 0, 5, 9], [7, 3, 8, 2, 4]]),
    "attention_mask": torch.tensor([[0, 0, 0, 1, 1], [1, 1, 1, 1, 1]]),
}


def language_model(family, attention, dtype=BF16):
    import transformers

    sizes = {
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "vocab_size": 16,
        "initializer_range": 0.1,
    }
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    config = transformers.AutoConfig.for_model(family, **sizes, **heads, pad_token_id=0, bos_token_id=1, eos_token_id=1)
    return built(transformers.AutoModelForCausalLM.from_config, config, attn_implementation=attention).to(dtype)


def test_padding_and_the_cache_act():
    logits = []
    for model in language_model("llama", "eager", torch.float32), language_model("llama", "lanewise"):
        options = {"suppress_tokens": [i for i in range(16) if i != 6], "output_logits": True}
        steps = model.generate(**TOKENS, **options, max_new_tokens=2, return_dict_in_generate=True).logits
        logits.append([*steps, model(TOKENS["input_ids"][1:]).logits])
    assert max(error(found, exact) for exact, found in zip(*logits, strict=True)) < 0.015
    assert entries(model, "attention")["model.layers.0.self_attn"].calls == {"exact": 3}


def test_it_compiles_with_no_graph_break(graphs):
    model = language_model("llama", "lanewise")
    found = torch.compile(model, fullgraph=True, backend=graphs)(**TOKENS, use_cache=False).logits
    assert error(found[:, 3:], language_model("llama", "eager", torch.float32)(**TOKENS).logits[:, 3:]) < 0.015
    assert "lanewise.scaled_dot_product_attention" in graphs[0]


def test_accelerate_keeps_its_own_settings_and_a_tied_head(as_if_large):
    model = language_model("llama", "lanewise")
    model.lm_head.weight = model.model.embed_tokens.weight
    expected = model(TOKENS["input_ids"][1:]).logits
    assert error(lw.accelerate(model, "int8")(TOKENS["input_ids"][1:]).logits, expected) < 0.04
    assert paths(model) == {"INT8"}
    assert "tied" in entries(model, "linear", "left")["lm_head"].detail


def test_what_it_cannot_apply_is_refused():
    with pytest.raises(ValueError, match="Gemma2Attention passes softcap"):
        language_model("gemma2", "lanewise")(**TOKENS)


def test_eager_attention_is_left_to_run_and_is_reported():
    model = lw.accelerate(language_model("llama", "eager"))
    assert len(model(**TOKENS, output_attentions=True).attentions) == 1
    assert declined(model) == {"it did not call F.scaled_dot_product_attention"}


@pytest.mark.parametrize("order", ["lanewise, transformers.modeling_utils", "transformers.modeling_utils, lanewise"])
def test_the_name_is_known_whichever_is_imported_first(order):
    registries = "transformers.AttentionInterface(), transformers.AttentionMaskInterface()"
    subprocess.run(
        [sys.executable, "-c", f"import {order}; assert all('lanewise' in x for x in [{registries}])"], check=True
    )
