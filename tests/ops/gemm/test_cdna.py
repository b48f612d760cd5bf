"""The operators on AMD's targets. test_norm.py runs rms_norm on every target."""

import math
from dataclasses import replace

import numpy as np
import pytest
from cdna import CDNA, Simulated, needs_clang

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS

pytestmark = needs_clang


def small(shape, dtype, seed=0):
    """Numbers that every type holds, and whose sums are exact."""
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype.numpy)


@pytest.mark.parametrize(
    ("target", "types", "orders", "instruction"),
    [
        ("gfx942", (lw.f16, lw.f16), "CF", "f32_32x32x8_f16"),
        ("gfx942", (lw.bf16, lw.bf16), "FC", "f32_32x32x8_bf16"),
        ("gfx942", (lw.e4m3fnuz, lw.e5m2fnuz), "CF", "f32_32x32x16_fp8_bf8"),
        ("gfx942", (lw.i8, lw.i8), "CC", "i32_32x32x16_i8"),
        ("gfx950", (lw.f16, lw.f16), "CC", "f32_32x32x16_f16"),
        ("gfx950", (lw.bf16, lw.bf16), "CF", "f32_32x32x16_bf16"),
        ("gfx950", (lw.e5m2, lw.e4m3), "CF", "f32_32x32x16_bf8_fp8"),
        ("gfx950", (lw.i8, lw.i8), "CF", "i32_32x32x32_i8"),
    ],
    ids=str,
)
def test_matmul_in_large_ragged_tiles(target, types, orders, instruction):
    a, b = (
        np.asarray(small((136, 144), types[0]), order=orders[0]),
        np.asarray(small((144, 72), types[1], 1), order=orders[1]),
    )
    machine = Simulated(replace(TARGETS[target], sm_count=2))
    c = machine.call(ops.matmul, a, b, out_dtype=lw.f32 if types[0].is_float else None)
    assert (c == a.astype(float) @ b.astype(float)).all()
    assert machine.has(f"v_mfma_{instruction} ") and machine.has("global_load_dwordx4") and machine.has("ds_write_b128")


@pytest.mark.parametrize("target", CDNA)
def test_matmul_with_a_batch_a_split_k_and_an_epilogue(target):
    a, b, bias = small((2, 5, 600), lw.f16) / 16, small((2, 37, 600), lw.f16, 1).swapaxes(1, 2), small(37, lw.f32, 2)
    c = (machine := Simulated(target)).call(ops.matmul, a, b, bias=bias, activation="gelu", out_dtype=lw.f32)
    exact = a.astype(float) @ b.astype(float) + bias
    np.testing.assert_allclose(c, exact * (1 + np.vectorize(math.erf)(exact / 2**0.5)) / 2, rtol=1e-6, atol=1e-6)
    assert len(machine.built) == 2


@pytest.mark.parametrize(("target", "rows"), [("gfx942", 3), ("gfx950", 20)])
def test_rms_norm_linear(target, rows):
    x, gamma, weight = (
        np.random.default_rng(0).choice([-2, 2], (rows, 264)),
        small(264, lw.f16),
        small((24, 264), lw.f16),
    )
    y = (machine := Simulated(target)).call(ops.rms_norm_linear, x.astype(np.float16), gamma, weight, 0.0)
    assert (y == (x / 2 * gamma) @ weight.astype(float).T).all() and machine.has("v_mfma") == (rows > 8)


@pytest.mark.parametrize(("target", "n"), [("gfx942", 40), ("gfx950", 712)])
def test_rms_norm_backward(target, n):
    grad, x, weight = small((5, n), lw.f32), small((5, n), lw.f32, 1), small(n, lw.f32, 2)
    grad_x, grad_weight = Simulated(target).call(ops.rms_norm_backward, grad, x, weight, 0.0)
    scale = np.mean(x.astype(float) ** 2, axis=1, keepdims=True) ** -0.5
    along = np.mean(grad * weight * x * scale, axis=1, keepdims=True)
    np.testing.assert_allclose(grad_x, scale * (grad * weight - x * scale * along), atol=1e-5)
    np.testing.assert_allclose(grad_weight, (grad * x * scale).sum(axis=0), atol=1e-5)


@pytest.mark.parametrize(
    ("target", "types", "message"),
    [
        ("gfx942", (lw.e4m3, lw.e4m3), "a is e4m3, whose MMA needs sm_89 or later, gfx950; this is gfx942"),
        ("gfx950", (lw.e4m3fnuz, lw.e4m3fnuz), "a is e4m3fnuz, whose MMA needs gfx942; this is gfx950"),
        ("sm_90a", (lw.e5m2fnuz, lw.e4m3fnuz), "needs gfx942; this is sm_90a"),
        ("gfx950", (lw.i8, lw.u8), "b is u8, but gfx950 multiplies only signed integers"),
    ],
    ids=str,
)
def test_a_product_that_the_target_lacks(target, types, message):
    with lw.simulate(target), pytest.raises(TypeError, match=message):
        ops.matmul(*(np.zeros((16, 16), dtype.numpy) for dtype in types))


@pytest.mark.parametrize("operator", [ops.int8_attention, ops.prequantize_int8_attention])
def test_attention_says_that_it_needs_nvidia_s_chips(operator):
    with lw.simulate("gfx950"), pytest.raises(ValueError, match=r"gfx950.*needs sm_80 or later"):
        operator(*[np.zeros((1, 1, 16, 64), np.float16)] * 3)
