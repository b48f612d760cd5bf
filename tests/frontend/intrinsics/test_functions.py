"""The maths functions stay within the bounds that docs/numbers.md gives."""

import math
import operator

import numpy as np
import pytest
from numerics import FORMATS, assert_same, decode, encode, evaluate, rounded

import lanewise as lw

# The function, its reference, the range of its operands, and the most ulps by which it may be off in f32 and in f64.
ACCURATE = [
    (lw.exp, np.exp, (-80, 80), 2, 1),
    (lw.exp2, np.exp2, (-120, 120), 2, 1),
    (lw.expm1, np.expm1, (-2, 2), 1, 1),
    (lw.log, np.log, (0, 50), 1, 1),
    (lw.log2, np.log2, (0, 50), 1, 1),
    (lw.log1p, np.log1p, (-1, 2), 1, 1),
    (lw.sin, np.sin, (-1e4, 1e4), 2, 2),
    (lw.cos, np.cos, (-1e4, 1e4), 2, 2),
    (lw.tan, np.tan, (-10, 10), 4, 2),
    (lw.tanh, np.tanh, (-10, 10), 2, 1),
    (lw.erf, np.vectorize(math.erf), (-4, 4), 2, 2),
    (lw.sqrt, np.sqrt, (0, 1e4), 0, 0),
    (lw.rsqrt, lambda x: x**-0.5, (0, 1e4), 2, 1),
    (lambda x: lw.atan2(x, 0.75), lambda x: np.arctan2(x, 0.75), (-5, 5), 3, 2),
    (lambda x: x**2.5, lambda x: x**2.5, (0, 50), 4, 2),
    (lambda x: 1.5**x, lambda x: 1.5**x, (-20, 20), 4, 2),
]
# The function, its reference, the range of its operands, and the relative and absolute errors that it may have.
FAST = [
    (lw.exp, np.exp, (-87, 88), 1e-5, 0),
    (lw.exp2, np.exp2, (-126, 127), 2.0**-21, 0),
    (lw.log, np.log, (0, 100), 2.0**-21, 2.0**-21),
    (lw.log2, np.log2, (0, 100), 2.0**-21, 2.0**-21),
    (lw.sin, np.sin, (-math.pi, math.pi), 0, 2.0**-20),
    (lw.cos, np.cos, (-math.pi, math.pi), 0, 2.0**-20),
    (lw.tanh, np.tanh, (-10, 10), 2.0**-10, 0),
    (lw.sqrt, np.sqrt, (0, 1e6), 2.0**-22, 0),
    (lw.rsqrt, lambda x: x**-0.5, (0, 1e6), 2.0**-22, 0),
    (lambda x, fast: lw.divide(3, x, fast=fast), lambda x: 3 / x, (-1e3, 1e3), 2.0**-22, 0),
]


def run_each(machine, functions, ranges, dtype, form):
    """Give each function operands of its own; return those and the results."""
    rng = np.random.default_rng(0)
    codes = [encode(rng.uniform(*bounds, 2048), dtype) for bounds in ranges]
    cases = [(lambda *xs, k=k, f=f: f(xs[k]), dtype) for k, f in enumerate(functions)]
    return [decode(row, dtype) for row in codes], evaluate(machine, cases, [dtype] * len(codes), codes, form=form)


@pytest.mark.parametrize(("dtype", "form"), [(lw.bf16, "vector"), (lw.f32, "scalar"), (lw.f64, "scalar")], ids=str)
@np.errstate(divide="ignore")
def test_accurate_forms(machine, dtype, form):
    operands, results = run_each(machine, [row[0] for row in ACCURATE], [row[2] for row in ACCURATE], dtype, form)
    for (function, reference, _, in_f32, in_f64), x, found in zip(ACCURATE, operands, results, strict=True):
        wanted = rounded(reference(x), dtype)
        ulp = np.ldexp(1.0, np.frexp(wanted)[1] - 1 - FORMATS[dtype].mantissa)
        allowed = {lw.bf16: 1, lw.f32: in_f32, lw.f64: in_f64 + 1}[dtype]  # in f64 the reference has an error too
        assert np.isclose(found, wanted, rtol=0, atol=allowed * ulp).all(), function


@pytest.mark.parametrize("form", ["scalar", "vector"])
def test_fast_forms(machine, form):
    functions = [lambda x, f=row[0]: f(x, fast=True) for row in FAST]
    operands, results = run_each(machine, functions, [row[2] for row in FAST], lw.f32, form)
    for (function, reference, _, relative, absolute), x, found in zip(FAST, operands, results, strict=True):
        np.testing.assert_allclose(found, reference(x), relative, absolute, err_msg=function.__name__)


def test_special_operands(machine):
    inf, nan = math.inf, math.nan
    x = [-inf, -0.0, 0.0, inf, nan]
    table = {
        lw.exp: [0, 1, 1, inf, nan],
        lw.log: [nan, -inf, -inf, inf, nan],
        lw.sqrt: [nan, -0.0, 0.0, inf, nan],
        lw.rsqrt: [nan, -inf, inf, 0, nan],
        lw.tanh: [-1, -0.0, 0.0, 1, nan],
    }
    for fast in (False, True):
        cases = [(lambda x, f=f: f(x, fast=fast), lw.f32) for f in table]
        for function, found in zip(table, evaluate(machine, cases, [lw.f32], [encode(x, lw.f32)]), strict=True):
            assert_same(found, table[function], function.__name__, x)


def test_only_fast_forms_flush_subnormals(machine):
    cases = [(lambda x, fast=fast: lw.exp2(x, fast=fast) > 0, lw.bool_) for fast in (False, True)]
    accurate, fast = evaluate(machine, cases, [lw.f32], [encode([-140], lw.f32)])
    assert (accurate[0], fast[0]) == (True, False)


def test_python_numbers_need_no_kernel():
    assert [lw.cdiv(n, 4) for n in (-5, 0, 1, 4, 5)] == [-1, 0, 1, 1, 2]
    assert (lw.minimum(1, 2), lw.maximum(1, 2.5), lw.where(0, 1, 2)) == (1, 2.5, 2)
    for order in (operator.itemgetter(0, 1), operator.itemgetter(1, 0)):
        assert math.isnan(lw.minimum(*order([math.nan, 1])))
        assert str((lw.minimum(*order([0.0, -0.0])), lw.maximum(*order([0.0, -0.0])))) == "(-0.0, 0.0)"


@pytest.mark.parametrize("dtype", [lw.i8, lw.u16, lw.i32, lw.u32, lw.i64, lw.u64], ids=str)
def test_ctz_mulhi_and_clamp(machine, dtype):
    @lw.kernel
    def kernel(a, b, y):
        first = lw.warp.load(a.tile(64))
        second = lw.warp.load(b.tile(64))
        y[0] = lw.ctz(first)
        y[1] = lw.mulhi(first, second)
        y[2] = lw.clamp(first, 3, 100)

    a, b = np.random.default_rng(0).integers(dtype.lowest, dtype.highest, (2, 64), dtype.numpy)
    a[:5] = b[4::-1] = 0, 1, 64, dtype.lowest, dtype.highest
    y = np.zeros((3, 64), dtype.numpy)
    machine.run(kernel[1, 32], a, b, y)
    assert y[0].tolist() == [(n & -n).bit_length() - 1 if n else dtype.bits for n in a.tolist()]
    assert y[1].tolist() == [m * n >> dtype.bits for m, n in zip(a.tolist(), b.tolist(), strict=True)]
    assert y[2].tolist() == [min(max(n, 3), 100) for n in a.tolist()]


@pytest.mark.parametrize(
    ("dtype", "fast", "rtol", "atol"),
    [(np.float32, False, 2**-21, 2**-148), (np.float32, True, 1e-5, 2**-125), (np.float64, True, 2**-50, 0)],
)
def test_sigmoid(machine, dtype, fast, rtol, atol):
    @lw.kernel
    def kernel(x, y):
        y[:] = lw.sigmoid(lw.warp.load(x.tile(256)), fast=fast)

    x = np.array([*np.linspace(-100, 100, 251), 0, -np.inf, np.inf, np.nan, 1e-9], dtype)
    y = np.zeros_like(x)
    machine.run(kernel[1, 32], x, y)
    np.testing.assert_allclose(y, 1 / (1 + np.exp(-x.astype(float))), rtol, atol)
