from dataclasses import replace

import numpy as np
import pytest
import torch
from ops.gemm.test_matmul import BF16, E4M3, F32, normal

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS

I8 = np.dtype(np.int8)


def scales(*shape):
    return np.asarray(np.random.default_rng(shape).uniform(0.5, 2, shape) / 64, F32)


def assert_scaled(c, a, b, factors, bias=0, activation=lambda x: x):
    """Half a unit in the result's last place, and the error of the sums: that of 13 bits for fp8, or else f32's."""
    x, y = a.astype(np.float64), b.astype(np.float64)
    exact = activation(x @ y * factors + np.asarray(bias, np.float64))
    sums = 2.0 ** (-11 if a.dtype == E4M3 else -20) * (abs(x) @ abs(y) * factors + 1)
    assert c.shape == exact.shape
    assert (abs(c.astype(np.float64) - exact) <= 2.0 ** (-8 if c.dtype == BF16 else -24) * abs(exact) + sums).all()


@pytest.mark.parametrize("dtype", [I8, E4M3], ids=str)
def test_a_scale_for_each_row_and_column(machine, dtype):
    a, b, bias = normal((150, 272), dtype), normal((72, 272), dtype, seed=1).T, normal(72)
    rows, columns = scales(150), scales(72)
    c = machine.call(ops.matmul, a, b, bias=bias, activation="relu", scale_a=rows, scale_b=columns)
    assert c.dtype == BF16
    assert_scaled(c, a, b, np.outer(rows, columns), bias, lambda x: np.maximum(x, 0))


@pytest.mark.parametrize(
    ("b_batch", "a_shape", "b_shape"),
    [((), (), ()), ((), (1,), None), ((), None, (1, 24)), ((), (2, 5, 1), (2, 1, 24)), ((2,), (5, 1), (2, 1, 1))],
)
def test_scales_broadcast(b_batch, a_shape, b_shape):
    a, b = normal((2, 5, 32), I8), normal((*b_batch, 24, 32), I8, seed=1).swapaxes(-1, -2)
    given = {name: scales(*shape) for name, shape in [("scale_a", a_shape), ("scale_b", b_shape)] if shape is not None}
    c = ops.matmul(a, b, out_dtype=lw.f32, **given)
    assert_scaled(c, a, b, given.get("scale_a", 1) * given.get("scale_b", 1))


def test_a_vector_as_either_operand():
    matrix, vector = normal((24, 32), I8), normal(32, I8)
    assert_scaled(ops.matmul(matrix, vector, scale_a=scales(24)), matrix, vector, scales(24))
    assert_scaled(ops.matmul(vector, matrix.T, scale_b=scales(24)), vector, matrix.T, scales(24))


@pytest.mark.parametrize("target", ["sm_89", "sm_100a"])
def test_fp8_on_other_chips(target):
    a, b = normal((20, 144), E4M3), normal((40, 144), E4M3, seed=1).T
    with lw.simulate(replace(TARGETS[target], sm_count=2)):
        c = ops.matmul(a, b, scale_a=scales(40)[::2], scale_b=scales())
    assert_scaled(c, a, b, scales(40)[::2, None] * scales())


def test_bad_scales_are_named():
    a, b = normal((5, 32), I8), normal((32, 24), I8)
    for options, error, message in [
        ({"scale_a": scales(24)}, ValueError, r"scale_a must be one number, have shape \(5,\)"),
        ({"scale_b": scales(24, 1)}, ValueError, "scale_b must be one number"),
        ({"scale_b": normal(24)}, TypeError, "scale_b must be f32"),
        ({"scale_a": scales(), "out_dtype": lw.i32}, TypeError, "out_dtype must be"),
    ]:
        with pytest.raises(error, match=message):
            ops.matmul(a, b, **options)
    with pytest.raises(TypeError, match="are for 8-bit operands"):
        ops.matmul(a.astype(BF16), b.astype(BF16), scale_a=scales())
    with pytest.raises(ValueError, match="scale_a requires a gradient"):
        ops.matmul(torch.from_numpy(a), torch.from_numpy(b), scale_a=torch.ones(5, requires_grad=True))
