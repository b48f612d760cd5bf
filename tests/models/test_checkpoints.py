import hashlib

import pytest
import torch
from models.saved import IDS, by_transformers, linears, rewrite, tiny_model, write, write_compressed

import lanewise
from lanewise.models import compressed
from lanewise.nn import QuantizedLinear


def load_quantized(folder):
    return lanewise.load_quantized(folder, device="cpu")


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def assert_same_logits(model, wanted):
    found, wanted = model(IDS).logits.float(), wanted(IDS).logits.float()
    assert (found - wanted).norm() < 3e-3 * wanted.norm()


def assert_same_weights(model, wanted):
    for (name, layer), exact in zip(linears(model).items(), linears(wanted).values(), strict=True):
        assert type(layer) is QuantizedLinear and layer.format == "int4", name
        assert torch.equal(layer.weight, exact.weight) and (layer.bias is None) == (exact.bias is None), name


@pytest.mark.parametrize("kind", ["gptq", "awq"])
def test_a_checkpoint_loads_without_its_library(tmp_path, kind):
    wanted = write(tmp_path, kind)
    model = load_quantized(tmp_path)
    assert_same_weights(model, wanted)
    assert_same_logits(model, wanted)
    assert model.lm_head.weight is model.model.embed_tokens.weight and not model.training
    assert model.generation_config.eos_token_id == [38, 39]


def test_each_layer_has_its_own_shuffled_groups_and_is_saved_with_them(tmp_path):
    wanted = write(tmp_path, "gptq", is_shuffled=True)
    load_quantized(tmp_path).save_pretrained(tmp_path / "again")
    assert_same_logits(load_quantized(tmp_path / "again"), wanted)


@pytest.mark.parametrize("format", ["int8", "int4"])
def test_what_lanewise_quantised_is_saved_in_shards_and_loaded(tmp_path, format):
    model = tiny_model()
    for name, layer in linears(model).items():
        model.set_submodule(name, QuantizedLinear.from_linear(layer, format))
    model.save_pretrained(tmp_path, max_shard_size="12KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    torch.testing.assert_close(load_quantized(tmp_path).state_dict(), model.state_dict(), rtol=0, atol=0)


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Gives the folder of a revision of "someone/tiny", in a cache of the hub's that is offline."""
    from huggingface_hub import constants

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)

    def folder_of(revision):
        repository, commit = tmp_path / "models--someone--tiny", hashlib.sha1(revision.encode()).hexdigest()
        (repository / "refs").mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(commit)
        return repository / "snapshots" / commit

    return folder_of


def test_a_hub_name_and_a_revision_with_shards(publish):
    wanted = write(publish("main"), "awq")
    model = load_quantized("someone/tiny")
    assert_same_weights(model, wanted)
    assert (model.name_or_path, model.generation_config.eos_token_id) == ("someone/tiny", [38, 39])

    model.model.norm.weight.neg_()
    model.generation_config.eos_token_id = 7
    model.save_pretrained(publish("other"), max_shard_size="12KB")
    other = lanewise.load_quantized("someone/tiny", device="cpu", revision="other")
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert other.generation_config.eos_token_id == 7


def test_a_hub_name_with_no_weights_is_refused(publish):
    tiny_model().config.save_pretrained(publish("main"))
    with pytest.raises(FileNotFoundError, match=r"someone/tiny has neither model\.safetensors nor"):
        load_quantized("someone/tiny")


@pytest.mark.parametrize("weights", [{}, {"symmetric": False}, {"strategy": "channel", "group_size": None}], ids=str)
def test_compressed_tensors_gives_the_weights_that_its_library_does(tmp_path, weights):
    wanted = write_compressed(tmp_path, **weights)
    assert_same_weights(load_quantized(tmp_path), wanted)
    for has_run in (False, True):
        model = by_transformers(tmp_path)
        if has_run:
            model(IDS)
        compressed.adopt(model)
        assert_same_weights(model, wanted)
        assert not any("forward" in vars(module) for module in model.modules())
        assert not model._forward_pre_hooks and not hasattr(model.config, "quantization_config")
    model.save_pretrained(tmp_path / "again")
    assert_same_logits(load_quantized(tmp_path / "again"), wanted)


def test_layers_that_only_their_library_can_run_are_left_to_it(tmp_path):
    trained = write_compressed(tmp_path / "4")
    trained.model.layers[0].mlp.down_proj.weight.add_(1e-3)
    write_compressed(tmp_path / "8", num_bits=8)
    with pytest.raises(ValueError, match=r"num_bits must be one of \[4\]; found 8"):
        load_quantized(tmp_path / "8")
    for model in (trained, by_transformers(tmp_path / "8")):
        compressed.adopt(model)
        assert {type(layer) for layer in linears(model).values()} == {torch.nn.Linear}


def test_a_malformed_layer_changes_no_other(tmp_path):
    write_compressed(tmp_path)
    model = by_transformers(tmp_path)
    model.model.layers[0].mlp.down_proj.weight_scale[0] = torch.inf
    with pytest.raises(ValueError, match=r"cannot read model\.layers\.0\.mlp\.down_proj: weight_scale holds NaN"):
        compressed.adopt(model)
    assert {type(layer) for layer in linears(model).values()} == {torch.nn.Linear}


LAYER = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors.pop(f"{LAYER}.scales"), f"cannot read {LAYER}: scales is missing"),
        (lambda tensors: tensors.pop(f"{LAYER}.bias"), f"cannot read {LAYER}: bias is missing"),
        (lambda tensors: tensors.pop(f"{LAYER}.qweight"), f"lacks {LAYER}.weight"),
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks model.norm.weight"),
        (lambda tensors: tensors.update({"model.act.scales": torch.ones(2)}), "has no use for model.act.scales"),
        (lambda tensors: tensors.update({"model.other.qweight": torch.ones(2)}), "model.other: .* has no such layer"),
    ],
)
def test_a_malformed_checkpoint_is_refused_by_name(tmp_path, spoil, message):
    write(tmp_path, "awq")
    rewrite(tmp_path, spoil)
    with pytest.raises(ValueError, match=message):
        load_quantized(tmp_path)


def test_a_float_checkpoint_is_refused(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no quantised layer; load it with from_pretrained"):
        load_quantized(tmp_path)
