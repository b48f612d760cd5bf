"""`ops.rms_norm_linear` with several weights, biases and quantised weights."""

import dataclasses

import numpy as np
import pytest
from machines import Gpu
from ops.layers.references import BF16, F16, F32, half_ulp, int4_values, normal, rotated, wide

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS


def stored(n, k, format, dtype, seed):
    """A weight made of random codes, and the float64 values that it stands for."""
    random = np.random.default_rng(seed)
    if format == "float":
        weight = (random.standard_normal((n, k)) / k**0.5).astype(dtype)
        return weight, wide(weight)
    if format == "int8":
        codes = random.integers(-128, 128, (n, -(-k // 64) * 64), np.int8)
        scales = (random.uniform(0.5, 2, n) / 64 / k**0.5).astype(F32)
        return ops.QuantizedArray(codes, scales, k, dtype), rotated(codes)[:, :k] * wide(scales)[:, None]
    tiles, padded = -(-n // 16), -(-k // 128) * 128
    codes = random.integers(-(2**31), 2**31, (tiles, padded // 64, 128), np.int32)
    scales = (random.uniform(-1, 1, (tiles, padded // format, 16)) / 4 / k**0.5).astype(F16).astype(F32).view(np.int32)
    scales |= random.integers(0, 17, scales.shape, np.int32)
    return ops.Int4Weight(codes, scales, n, k, dtype), int4_values(codes, scales, n, k)


def check(call, format, rows, sizes, k, dtype=BF16, has_norm=True, has_bias=False, activation=None, tolerance=None):
    x = np.sign(normal(rows, k, dtype=dtype)) * dtype(2) if has_norm else normal(rows, k, dtype=dtype)
    gamma = normal(k, dtype=dtype) if has_norm else None
    weights, values = zip(*(stored(n, k, format, dtype, i) for i, n in enumerate(sizes)), strict=True)
    biases = tuple(normal(n, dtype=dtype, seed=i) for i, n in enumerate(sizes)) if has_bias else None
    inputs = wide(x) / 2 * wide(gamma) if has_norm else wide(x)  # such a norm is exact
    wanted = inputs @ np.concatenate(values).T + (wide(np.concatenate(biases)) if has_bias else 0)
    if activation:
        gate, up = np.split(wanted, 2, -1)
        wanted = gate / (1 + np.exp(-gate)) * up
    residual = normal(*wanted.shape, dtype=dtype, seed=9)
    wanted += wide(residual)
    options = {"bias": biases, "residual": residual, "activation": activation, "constant_weights": True}
    y = call(ops.rms_norm_linear, x, gamma, weights, 0.0, **options)
    assert (y.dtype, y.shape) == (dtype, wanted.shape)
    if format == "int8":  # which rounds the rotated rows
        tolerance = tolerance or 2 * half_ulp(dtype)
    if tolerance:
        assert np.linalg.norm(wide(y) - wanted) <= tolerance * np.linalg.norm(wanted)
    else:
        np.testing.assert_allclose(wide(y), wanted, rtol=half_ulp(dtype) * 1.001, atol=3e-5)


@pytest.mark.parametrize("format", ["float", "int8", 128])
@pytest.mark.parametrize(("rows", "dtype"), [(1, BF16), (13, F16)])
def test_q_k_and_v_with_biases(machine, format, rows, dtype):
    check(machine.call, format, rows, (37, 9, 16), 328, dtype, has_bias=True)


@pytest.mark.parametrize(("format", "rows"), [("float", 16), ("int8", 3), (32, 2), (64, 8)])
def test_a_gate_and_an_up_projection(machine, format, rows):
    check(machine.call, format, rows, (21, 21), 1100, has_bias=rows < 8, activation="swiglu")


@pytest.mark.parametrize("format", ["float", "int8", 128])
@pytest.mark.parametrize("k", [4500, 4504])
def test_rows_too_long_to_stage(machine, format, k):
    check(machine.call, format, 9, (17,), k, has_norm=False)


@pytest.mark.parametrize("field", ["codes", "scales"])
def test_int4_with_any_strides(machine, field):
    def call(operator, x, gamma, weights, *args, **options):
        weights = tuple(w._replace(**{field: np.asfortranarray(getattr(w, field))}) for w in weights)
        return machine.call(operator, x, gamma, weights, *args, **options)

    check(call, 64, 2, (21, 0), 200)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("format", ["int8", 64])
def test_blocks_that_take_many_tiles(target, format):
    def call(operator, *args, **kwargs):
        with lw.simulate(dataclasses.replace(TARGETS[target], sm_count=1), seed=1):
            return operator(*args, **kwargs)

    check(call, format, 2, (40, 70) if format == 64 else (20, 20), 2200)


@pytest.mark.parametrize(("format", "activation"), [("float", "swiglu"), ("int8", None), (128, None)])
def test_many_rows_are_the_norm_and_then_linear_layers(machine, format, activation):
    check(machine.call, format, 70, (24, 24), 128, has_bias=True, activation=activation, tolerance=0.012)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["float", "int8", 32, 128])
@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize(
    ("sizes", "k", "options"),
    [
        ((4096, 1024, 1024), 4096, {}),
        ((3000, 3000), 2048, {"activation": "swiglu"}),
        ((1000,), 14336, {"has_norm": False}),
    ],
)
def test_the_layers_of_large_models(format, rows, sizes, k, options):
    check(Gpu().call, format, rows, sizes, k, **options)


def test_a_large_f16_row_survives_its_rotation(machine):
    weight, values = stored(8, 64, "int8", F16, 0)
    weight = weight._replace(scales=weight.scales / 64)
    x = (60000 * np.sign(rotated(np.eye(64)[:1]))).astype(F16)
    wanted = wide(x) @ values.T / 64
    np.testing.assert_allclose(wide(machine.call(ops.rms_norm_linear, x, None, weight)), wanted, rtol=2e-3)


def floats(*shape):
    return np.ones(shape, F16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda out: {"weight": ()}, ValueError, "1 to 8 matrices"),
        (lambda out: {"weight": (floats(4, 8), None)}, TypeError, "weight must be an array"),
        (lambda out: {"weight": (floats(4, 8), floats(4, 7))}, ValueError, r"weight\[1\] must have shape \(N, 8\)"),
        (lambda out: {"weight": (floats(4, 8), np.ones((4, 8), F32))}, TypeError, r"weight\[1\] must be f16"),
        (lambda out: {"weight": (floats(4, 8), stored(4, 8, "int8", F16, 0)[0])}, TypeError, "one format"),
        (lambda out: {"weight": tuple(stored(4, 8, g, F16, 0)[0] for g in (32, 64))}, ValueError, r"\[1\].scales"),
        (lambda out: {"weight": stored(8, 9, 128, F16, 0)[0]}, ValueError, "x has 8 columns but weight has 9"),
        (lambda out: {"weight": (floats(4, 8), out)}, ValueError, r"out overlaps weight\[1\]"),
        (lambda out: {"bias": floats(8)}, ValueError, "bias must have an array for each of the 2"),
        (lambda out: {"bias": (floats(4), None)}, TypeError, "bias must be an array"),
        (lambda out: {"bias": (floats(4), floats(5))}, ValueError, r"bias\[1\] must have shape \(4,\)"),
        (lambda out: {"weight": (floats(4, 8), floats(5, 8)), "activation": "swiglu"}, ValueError, "of one size"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(change, error, message):
    out = np.full((4, 8), 7, F16)
    given = {"x": floats(4, 8), "gamma": None, "weight": (floats(4, 8), floats(4, 8)), "out": out}
    with pytest.raises(error, match=message):
        ops.rms_norm_linear(**given | change(out))
    assert (out == 7).all()
