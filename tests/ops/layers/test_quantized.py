from dataclasses import replace

import numpy as np
import pytest
from machines import built
from ops.layers.references import (
    ACTIVATIONS,
    BF16,
    F16,
    F32,
    assert_quantized,
    assert_rounded,
    normal,
    relative_error,
    rotated,
    wide,
)

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS


def quantized(machine, function, *args, **kwargs):
    return machine.call(lambda *args, **kwargs: tuple(function(*args, **kwargs)[:2]), *args, **kwargs)


def modulated(x, scale=None, shift=None, weight=None, bias=None, norm="layer"):
    x = wide(x) - (wide(x).mean(-1, keepdims=True) if norm == "layer" else 0)
    y = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * wide(weight, 1) + wide(bias, 0)
    return y * (1 + wide(scale, 0)) + wide(shift, 0)


@pytest.mark.parametrize(("shape", "activation"), [((5, 5120), None), ((3, 8960), "gelu_tanh"), ((9, 301), None)])
def test_codes_are_the_nearest_to_the_rotated_rows(machine, shape, activation):
    x = normal(*shape)
    found = quantized(machine, ops.quantize_activations, x, activation=activation)
    assert_quantized(*found, ACTIVATIONS[activation](wide(x)))


@pytest.mark.parametrize(
    "x",
    [
        normal(70, dtype=F32),
        normal(20, 1, dtype=F16),
        normal(3, 5, 200)[::-1, 1:, 3::2],
        normal(1, 33000),
        normal(0, 64),
        normal(3, 0),
    ],
    ids=lambda x: str(x.shape),
)
def test_any_rows_are_quantised_and_dequantised(x):
    found = ops.quantize_activations(x)
    assert_quantized(found.codes, found.scales, x)
    back = found.dequantize()
    assert back.dtype == x.dtype
    assert_rounded(back, rotated(found.codes * wide(found.scales)[..., None])[..., : x.shape[-1]])


@pytest.mark.parametrize("activation", ["relu", "gelu", "silu"])
def test_other_activations(activation):
    x = normal(2, 64, dtype=F32) * np.array([[1], [100]], F32)
    assert_quantized(*ops.quantize_activations(x, activation=activation)[:2], ACTIVATIONS[activation](wide(x)))


def test_rows_of_any_size_keep_their_accuracy():
    x = normal(3, 64, dtype=F32) * np.array([[1e-30], [1], [3e36]], F32)
    found = ops.quantize_weight(x)
    assert_quantized(found.codes, found.scales, x)
    for row, codes, scale in zip(found.dequantize(), found.codes, wide(found.scales), strict=True):
        assert relative_error(row, rotated(codes * scale)) < 1e-6


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_norm_is_modulated_for_each_batch(machine, quantize):
    x, table = normal(2, 3, 1536) + BF16(3), normal(2, 6, 1536, dtype=F32)
    scale, shift = table[:, 1:2], table[:, :1]
    if quantize:
        found = quantized(machine, ops.modulated_norm, x, scale, shift, quantize=quantize)
        assert_quantized(*found, modulated(x, scale, shift))
    else:
        assert_rounded(machine.call(ops.modulated_norm, x, scale, shift), modulated(x, scale, shift))


@pytest.mark.parametrize(("norm", "shape"), [("layer", (2, 3, 77)), ("rms", (1100,)), ("layer", (1, 32840))])
def test_weights_and_a_modulation_for_each_token(norm, shape):
    x, scale = normal(*shape), normal(*shape, seed=1)
    arrays = {name: normal(shape[-1], seed=i) for i, name in enumerate(("shift", "weight", "bias"), 2)}
    exact = modulated(x, scale, **arrays, norm=norm)
    assert_rounded(ops.modulated_norm(x, scale, **arrays, norm=norm), exact)
    assert_quantized(*ops.modulated_norm(x, scale, **arrays, norm=norm, quantize="int8")[:2], exact)


def test_a_modulation_in_f32_does_not_spill():
    x, table = normal(2, 5120), normal(5120, dtype=F32)
    (kernel,) = built(lambda: ops.modulated_norm(x, table, table, weight=table, bias=table, quantize="int8"))
    assert kernel.spill_bytes == 0 and kernel.registers <= 96


@pytest.mark.parametrize("shape", [(0, 64), (2, 0)])
def test_an_empty_norm(shape):
    assert ops.modulated_norm(normal(*shape)).shape == shape
    found = ops.modulated_norm(normal(*shape), quantize="int8")
    assert_quantized(found.codes, found.scales, normal(*shape))


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_other_chips(target):
    x = normal(3, 2100)
    with lw.simulate(replace(TARGETS[target], sm_count=2)):
        assert_quantized(*ops.modulated_norm(x, quantize="int8")[:2], modulated(x))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.quantize_weight(normal(4, 4), "int3"), ValueError, "format must be one of .*'int8'"),
        (lambda: ops.quantize_weight(normal(4)), ValueError, "weight must have shape"),
        (lambda: ops.quantize_weight([[1.0]]), TypeError, "weight must be an array"),
        (lambda: ops.quantize_weight(np.ones((4, 4))), TypeError, "weight must be f16"),
        (lambda: ops.quantize_activations(normal(4), activation="swiglu"), ValueError, "activation must be"),
        (lambda: ops.modulated_norm(normal(2, 3, 4), normal(2, 4)), ValueError, "scale must broadcast"),
        (lambda: ops.modulated_norm(normal(4), norm="group"), ValueError, "norm must be"),
        (lambda: ops.modulated_norm(normal(4), quantize=True), ValueError, "quantize must be"),
    ],
)
def test_bad_input_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
