"""Which linear layers `precision="int8"` quantises, and what becomes of them."""

import copy
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from models.zoo import Attend, Plain, built, entries, error, randn, with_lora

import lanewise as lw
from lanewise.models import linears
from lanewise.nn import QuantizedLinear

X = randn(1, 9, 64)


def quantized(model):
    return {name for name, module in model.named_modules() if isinstance(module, QuantizedLinear)}


def reasons(model):
    return {name: entry.detail for name, entry in entries(model, "linear", "left").items()}


def test_embedders_and_the_last_layer_stay_in_16_bits(capsys):
    model = lw.accelerate(built(Plain), "int8")
    assert quantized(model) == set(entries(model, "linear")) == {"mixer.qkv", "mixer.out", "mlp.1"}
    assert reasons(model) == {"embed": "it is an embedder", "head": "it is the last layer"}
    assert "quantising 3 linear layers" in capsys.readouterr().err


def test_a_terminal_shows_progress(capsys, monkeypatch):
    monkeypatch.setenv("FORCE_COLOR", "1")
    lw.accelerate(built(Plain), "int8")
    assert "100%" in capsys.readouterr().err


class Varied(torch.nn.Module):
    _keep_in_fp32_modules = ("listed",)

    def __init__(self):
        super().__init__()
        for name in ["plain", "listed", "wide_type", "tied", "twin", "read", "img_mod", "unloaded", "wrapped"]:
            self.add_module(name, torch.nn.Linear(64, 64, dtype=torch.bfloat16))
        self.narrow = torch.nn.Linear(64, 8, dtype=torch.bfloat16)
        self.computed = torch.nn.utils.parametrizations.weight_norm(torch.nn.Linear(64, 64))
        self.head = torch.nn.Linear(64, 64, dtype=torch.bfloat16)
        self.wide_type.float()
        self.twin.weight = self.tied.weight
        self.unloaded.to("meta")
        self.wrapped.forward = lambda x: x

    def forward(self, x):
        return F.linear(x, self.read.weight)


def test_each_layer_that_is_left_has_its_reason():
    model = lw.accelerate(Varied(), "int8")
    assert quantized(model) == {"plain"}
    expected = {
        **dict.fromkeys(["listed", "wide_type"], "must stay in f32"),
        **dict.fromkeys(["tied", "twin"], "tied to another"),
        **dict.fromkeys(["unloaded", "wrapped"], "offloaded or wrapped"),
        "read": "reads its weight",
        "img_mod": "modulation",
        "narrow": "too small",
        "computed": "not a plain nn.Linear",
        "head": "last layer",
    }
    found = reasons(model)
    assert set(found) == set(expected)
    assert [name for name in found if expected[name] not in found[name]] == []


@pytest.mark.parametrize(("is_simulated", "widest", "taken"), [(True, 1024, {"0"}), (False, 1023, set())])
def test_int8_leaves_the_layers_that_it_would_slow(monkeypatch, is_simulated, widest, taken):
    monkeypatch.setattr(linears, "_is_simulated", lambda linear: is_simulated)
    monkeypatch.setattr(linears, "quantize", lambda *_: None)
    sides = [(512, widest), (2048, 768), (256, 4096), (8, 8)]
    model = torch.nn.Sequential(*(torch.nn.Linear(*pair) for pair in sides), torch.nn.LayerNorm(8))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        left = reasons(lw.accelerate(model, "int8"))
    assert {name for name in "012" if "too small" not in left[name]} == taken
    assert any("nothing to run in" in str(x.message) for x in caught) == (not taken)


class ReadsOne(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.called, self.read, self.head = (torch.nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        return self.head(F.linear(self.called(x), self.read.weight))


class ReadsThroughAVariable(ReadsOne):
    def forward(self, x):
        layer = self.read
        return self.head(F.linear(x, layer.weight))


@pytest.mark.parametrize("kind", [ReadsOne, ReadsThroughAVariable])
def test_a_weight_that_is_read_keeps_no_other_layer_in_floats(kind):
    assert quantized(lw.accelerate(built(kind), "int8")) == {"called"}


def test_a_device_with_no_kernels_keeps_its_weights(monkeypatch):
    monkeypatch.setattr("lanewise.models.calls.is_served", lambda device: False)
    model = lw.accelerate(built(Plain), "int8")
    assert torch.equal(model(X), built(Plain)(X))
    assert "sm_80" in reasons(model)["mixer.qkv"]


def test_each_weight_is_freed_before_the_next_is_quantised(monkeypatch):
    model, alive = built(Plain), []
    weights = [weakref.ref(layer.weight) for layer in (model.mixer.qkv, model.mixer.out, model.mlp[1])]
    from_linear = QuantizedLinear.from_linear

    def counting(linear, format):
        alive.append(sum(weight() is not None for weight in weights))
        return from_linear(linear, format)

    monkeypatch.setattr(QuantizedLinear, "from_linear", counting)
    with torch.enable_grad():
        lw.accelerate(model, "int8")
    assert alive == [3, 2, 1] and weights[2]() is None


def test_a_layer_keeps_its_identity_and_its_hooks():
    model = built(Plain)
    layer = model.mixer.out
    handle = layer.register_forward_hook(lambda module, args, result: result * 0)
    lw.accelerate(model, "int8")
    assert model.mixer.out is layer and not model.mixer(X).any()
    handle.remove()
    assert error(model.mixer(X), built(Plain).double().mixer(X.double())) < 0.02


@pytest.mark.parametrize("order", ["adapter first", "adapter last"])
def test_an_adapter_acts(order):
    exact = with_lora(built(Plain), "qkv", "out").double().mixer(X.double())
    assert error(built(Plain).mixer(X), exact) > 0.5
    if order == "adapter first":
        model = lw.accelerate(with_lora(built(Plain), "qkv", "out"), "int8")
    else:
        model = with_lora(lw.accelerate(built(Plain), "int8"), "qkv", "out")
    assert error(model.mixer(X), exact) < 0.02
    assert quantized(model) == {"mixer.qkv.base_layer", "mixer.out.base_layer", "mlp.1"}
    why = "it is part of an adapter" if order == "adapter first" else "it was added after accelerate"
    assert reasons(model)["mixer.qkv.lora_A.default"] == why


def test_an_adapter_that_was_merged_before_quantising_acts_once_after_a_refused_unmerge():
    model = with_lora(built(Plain), "qkv")
    model.mixer.qkv.merge()
    before = lw.accelerate(model, "int8").mixer(X)
    assert error(before, with_lora(built(Plain), "qkv").double().mixer(X.double())) < 0.02
    for each in (model, copy.deepcopy(model)):
        with pytest.raises(RuntimeError, match="cannot be written"):
            each.mixer.qkv.unmerge()
        assert each.mixer.qkv.merged_adapters == ["default"]
        assert torch.equal(each.mixer(X), before)


def test_a_quantised_model_is_saved_loaded_and_copied():
    from safetensors.torch import load, save

    model, other = lw.accelerate(built(Plain), "int8"), built(Plain)
    for weight in other.parameters():
        weight.mul_(2)
    lw.accelerate(other, "int8").load_state_dict(load(save(model.state_dict())))
    expected = model(X)
    assert torch.equal(other(X), expected) and torch.equal(copy.deepcopy(model)(X), expected)


def test_a_model_that_was_quantised_in_inference_mode_can_be_loaded():
    model = built(Plain)
    with torch.inference_mode():
        lw.accelerate(model, "int8")
    before = model(X)
    model.load_state_dict(built(Plain).state_dict())
    assert torch.equal(model(X), before)


def test_quantising_is_done_once_and_cannot_be_undone():
    model = lw.accelerate(built(Plain), "int8")
    expected, codes = model(X), model.mixer.qkv.weight_codes
    assert lw.accelerate(model, "int8").mixer.qkv.weight_codes is codes
    for undo in (lw.restore, lw.accelerate, lambda model: lw.accelerate(model, "int8", skip="qkv")):
        with pytest.raises(ValueError, match=r"mixer.qkv .*quantised.* load the model again"):
            undo(model)
    assert torch.equal(model(X), expected)


def test_a_layer_that_came_quantised_does_not_prevent_restoring():
    model = torch.nn.Sequential(QuantizedLinear(64, 64), Attend())
    assert reasons(lw.accelerate(model)) == {}
    assert set(entries(model, "linear")) == {"0"}
    lw.accelerate(model, "int8")
    assert lw.report(lw.restore(model)).replaced == ()


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
def test_a_weight_that_is_not_finite_changes_nothing(value):
    model = built(Plain)
    model.mlp[1].weight[3, 5] = value
    with pytest.raises(ValueError, match=r"the weight of mlp.1 holds NaN or infinity"):
        lw.accelerate(model, "int8")
    assert not quantized(model) and lw.report(model).replaced == ()


def test_interrupted_quantising_is_reported_and_can_be_finished(monkeypatch):
    model, from_linear = built(Plain), QuantizedLinear.from_linear

    def interrupted(linear, format):
        if linear is model.mixer.out:
            raise KeyboardInterrupt
        return from_linear(linear, format)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(QuantizedLinear, "from_linear", interrupted)
        lw.accelerate(model, "int8")
    assert "interrupted" in reasons(model)["mixer.out"]
    assert error(model(X), built(Plain)(X)) < 0.02
    assert torch.equal(lw.accelerate(model, "int8")(X), lw.accelerate(built(Plain), "int8")(X))
