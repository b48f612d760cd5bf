import numpy as np
import pytest
import torch
from calibrated import CONFIGS, random_weight, tensors_of
from ops.layers.references import unpacked_int4

from lanewise.nn import calibrated_linear


def layer_of(weight, kind, group_size, **settings):
    config = CONFIGS[kind] | {"group_size": group_size} | settings
    return calibrated_linear(tensors_of(weight, kind), config, *weight.codes.shape)


def assert_holds(layer, values):
    """Exactly, and with zeros for padding."""
    code, zero, scale = unpacked_int4(layer.weight_codes.cpu(), layer.weight_scales.cpu())
    padding = [(0, padded - n) for padded, n in zip(code.shape, values.shape, strict=True)]
    assert ((code - zero) * scale == np.pad(values, padding)).all()


@pytest.mark.parametrize(("kind", "stored_zero"), [("gptq", 7), ("gptq_v2", 8)])
def test_gptqs_two_formats_of_zeros(kind, stored_zero):
    def filled(shape, nibble):
        return torch.full(shape, nibble * 0x11111111).int()

    tensors = {"qweight": filled((4, 8), 9), "qzeros": filled((1, 1), stored_zero), "scales": torch.full((1, 8), 0.5)}
    assert (calibrated_linear(tensors, CONFIGS[kind] | {"group_size": 32}, 32, 8).weight == 0.5).all()


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("group_size", [32, 64, 128, 256, 1024, -1])
def test_weights_are_those_of_a_plain_unpacking(kind, group_size):
    weight = random_weight(24, 592, group_size)
    assert_holds(layer_of(weight, kind, group_size), weight.values())


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["gptq", "awq"])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_large_layer_of_awkward_sizes(kind, rows):
    weight = random_weight(1440, 4304, 128)
    tensors = {name: x.cuda() for name, x in tensors_of(weight, kind).items()}
    layer = calibrated_linear(tensors, CONFIGS[kind] | {"group_size": 128}, 4304, 1440)
    assert_holds(layer, weight.values())
    x = torch.randn(rows, 4304, dtype=torch.float16)
    exact = x.double() @ weight.values().T
    assert (layer(x.cuda()).cpu() - exact).norm() < 5e-4 * exact.norm()


def test_shuffled_groups_and_a_bias():
    weight = random_weight(16, 80, 32, is_shuffled=True)
    tensors = tensors_of(weight, "gptq") | {"bias": torch.zeros(16)}
    layer = calibrated_linear(tensors, CONFIGS["gptq"] | {"group_size": 32, "desc_act": True}, 80, 16)
    assert torch.equal(layer(torch.eye(80).half()), weight.values().T.half())
    assert not hasattr(layer, "quantized_weight") and layer.sorted_layer.bias.dtype == torch.float16
    with pytest.raises(ValueError, match="x has 81 columns but weight has 80"):
        layer(torch.eye(81).half())


@pytest.mark.parametrize(
    ("kind", "settings", "message"),
    [
        ("gptq", {"quant_method": "hqq"}, "quant_method must be one of .*; found 'hqq'"),
        ("gptq", {"checkpoint_format": "marlin"}, "checkpoint_format must be one of .*; found 'marlin'"),
        ("gptq", {"format": "gptq_v3"}, "format must be one of"),
        ("gptq", {"bits": 8}, r"bits must be one of \[4\]; found 8"),
        ("gptq", {"group_size": None}, "group_size must be a positive integer"),
        ("gptq", {"group_size": 64}, r"qzeros must be torch.int32 of \(2, 2\); found torch.int32 of \(4, 2\)"),
        ("awq", {"version": "gemv"}, "version must be one of"),
        ("awq", {"quant_method": "gptq"}, r"qweight must be torch.int32 of \(16, 16\)"),
        ("gptq", {"quant_method": "awq"}, r"tensors has \['g_idx'\], which no awq layer has"),
    ],
)
def test_a_config_that_cannot_be_read_is_named(kind, settings, message):
    config = CONFIGS[kind] | {"group_size": 32} | settings
    with pytest.raises(ValueError, match=message):
        calibrated_linear(tensors_of(random_weight(16, 128, 32), kind), config, 128, 16)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors.pop("qzeros"), "qzeros is missing"),
        (lambda tensors: tensors.pop("g_idx"), "g_idx is missing"),
        (lambda tensors: tensors["g_idx"][:1].fill_(1), "g_idx must give 32 columns to each group"),
        (lambda tensors: tensors["scales"][0].fill_(torch.nan), "scales holds NaN"),
        (lambda tensors: tensors.update(qweight=tensors["qweight"].float()), "qweight must be torch.int32"),
        (lambda tensors: tensors.update(bias=torch.ones(3)), r"bias must be .* of \(16,\)"),
    ],
)
def test_a_malformed_tensor_is_named(spoil, message):
    tensors = tensors_of(random_weight(16, 128, 32), "gptq")
    spoil(tensors)
    with pytest.raises(ValueError, match=message):
        calibrated_linear(tensors, CONFIGS["gptq"] | {"group_size": 32, "desc_act": True}, 128, 16)


def test_groups_of_16_are_refused():
    with pytest.raises(ValueError, match="group_size must be a multiple of 32"):
        layer_of(random_weight(16, 128, 16), "awq", 16)
