"""The maths functions and 8-bit floats of AMD's targets, within the bounds that docs/amd.md gives."""

import math

import mpmath
import numpy as np
import pytest
from cdna import OnHost, Simulated, needs_clang
from frontend.intrinsics import test_functions as functions
from numerics import FORMATS, TO_WHOLE, assert_same, decode, edge_values, encode, evaluate

import lanewise as lw

# The function, the exact one, C's, the exponents of its operands, and the most ulps by which it may be off in f64.
UNARY = [
    (lw.exp, mpmath.exp, np.exp, (-60, 9.5), 1),
    (lw.exp2, lambda x: 2**x, np.exp2, (-60, 10), 1.5),
    (lw.expm1, mpmath.expm1, np.expm1, (-60, 9.4), 2),
    (lw.log, mpmath.log, np.log, (-1074, 1023), 1),
    (lw.log2, lambda x: mpmath.log(x, 2), np.log2, (-1074, 1023), 2),
    (lw.log1p, mpmath.log1p, np.log1p, (-60, 60), 1),
    (lw.sin, mpmath.sin, np.sin, (-30, 1023), 2),
    (lw.cos, mpmath.cos, np.cos, (-30, 1023), 2),
    (lw.tan, mpmath.tan, np.tan, (-30, 1023), 4),
    (lw.tanh, mpmath.tanh, np.tanh, (-60, 6), 3),
    (lw.erf, mpmath.erf, np.vectorize(math.erf), (-60, 4), 2),
    (lw.rsqrt, lambda x: 1 / mpmath.sqrt(x), lambda x: 1 / np.sqrt(x), (-1074, 1023), 1.5),
]
SPECIAL = [*edge_values(lw.f64), -2.0, 2.0, 1e300, -1e300, 1025, -1080, 710, -746]
COUNT = 256


class Simulator:
    is_gpu = False

    def run(self, launch, *args):
        with lw.simulate("gfx942"):
            launch(*args)


def apply(function, *operands, dtype=lw.f64, machine=None):
    codes = [encode(x, dtype) for x in operands]
    return evaluate(machine or Simulator(), [(function, dtype)], [dtype] * len(codes), codes)[0]


def assert_within(found, exact, ulps, *operands):
    with mpmath.workprec(120):
        for y, *x in zip(found, *operands, strict=True):
            wanted = exact(*map(mpmath.mpf, x))
            if isinstance(wanted, mpmath.mpf) and abs(wanted) < FORMATS[lw.f64].largest:
                assert abs(y - wanted) <= ulps * mpmath.mpf(math.ulp(float(wanted))), x


@np.errstate(all="ignore")
def assert_special_values(found, wanted, *operands):
    is_ordinary = np.isfinite(wanted) & (wanted != 0)
    assert_same(found[~is_ordinary], wanted[~is_ordinary], "it", *(x[~is_ordinary] for x in operands))
    np.testing.assert_allclose(found[is_ordinary], wanted[is_ordinary], rtol=1e-15, atol=5e-324)


@pytest.mark.parametrize(("function", "exact", "in_c", "exponents", "ulps"), UNARY, ids=[x[0].__name__ for x in UNARY])
@np.errstate(all="ignore")
def test_f64_over_the_whole_range(function, exact, in_c, exponents, ulps):
    random = np.random.default_rng(0)
    wide = 2 ** random.uniform(*exponents, COUNT) * random.choice([-1, 1], COUNT)
    near_zeros = [*(np.arange(1, 9) * math.pi / 2), 6381956970095103 * 2.0**797 * (exponents[1] > 900), 1 + 1e-9]
    x = np.concatenate([wide, random.uniform(-4, 4, COUNT), near_zeros])
    found = apply(function, np.concatenate([x, SPECIAL]))
    assert_within(found[: len(x)], exact, ulps, x)
    assert_special_values(found[len(x) :], in_c(np.array(SPECIAL)), np.array(SPECIAL))


@np.errstate(all="ignore")
def test_powers_and_angles():
    random = np.random.default_rng(0)
    base = np.concatenate([2 ** random.uniform(-900, 900, COUNT), random.uniform(0.5, 2, COUNT)])
    power, (y, x) = random.uniform(-700, 700, 2 * COUNT) / np.log(base), random.standard_normal((2, COUNT))
    assert_within(apply(pow, base, power), mpmath.power, 2, base, power)
    assert_within(apply(lw.atan2, y, x), mpmath.atan2, 2, y, x)
    a, b = (pairs.ravel() for pairs in np.meshgrid(SPECIAL, SPECIAL))
    assert_special_values(apply(pow, a, b), np.power(a, b), a, b)
    assert_special_values(apply(lw.atan2, a, b), np.arctan2(a, b), a, b)


def test_the_erf_of_f32_is_within_an_ulp_and_never_past_1():
    x = np.array([*np.linspace(-4.5, 4.5, 20_001), *2.0 ** np.arange(-149, 128), -0.0, np.inf, np.nan], np.float32)
    found, wanted = apply(lw.erf, x, dtype=lw.f32), np.vectorize(math.erf)(x.astype(np.float64))
    assert (np.abs(found - wanted) < np.spacing(np.abs(found).astype(np.float32)))[:-1].all()
    assert np.abs(found[:-1]).max() == 1
    assert_same(found[-3:], [-0.0, 1, np.nan], "erf", x[-3:])


@needs_clang
def test_f32_keeps_the_bounds_of_the_other_targets():
    functions.test_accurate_forms(machine := Simulated("gfx942"), lw.f32, "scalar")
    functions.test_fast_forms(machine, "scalar")
    assert all(map(machine.has, ["v_exp_f32", "v_log_f32", "v_sin_f32", "v_cos_f32", "v_rsq_f32", "v_rcp_f32"]))


@needs_clang
def test_the_generated_code_gives_the_simulator_s_bits():
    x = np.concatenate([SPECIAL, np.random.default_rng(0).uniform(-9, 9, 100)])

    def several(x):
        return lw.erf(x) + lw.tan(x) + lw.log1p(abs(x) ** x)

    assert_same(apply(several, x, machine=OnHost()), apply(several, x), "it", x)


def fnuz_values(dtype):
    """Of the codes from 0 to 127, by the format's definition."""
    mantissa, bias = {lw.e4m3fnuz: (3, 8), lw.e5m2fnuz: (2, 16)}[dtype]
    exponent, fraction = np.divmod(np.arange(128), 2**mantissa)
    return (fraction / 2**mantissa + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)


@pytest.mark.parametrize("dtype", [lw.e4m3fnuz, lw.e5m2fnuz], ids=str)
def test_fnuz_floats(machine, dtype):
    sizes = fnuz_values(dtype)
    widened = evaluate(machine, [(lambda x: lw.f32(x.view(dtype)), lw.f32)], [lw.u8], [np.arange(256, dtype=np.uint64)])
    assert_same(widened[0], [*sizes, np.nan, *-sizes[1:]], "widening", np.arange(256))

    points = np.concatenate([sizes, (sizes[1:] + sizes[:-1]) / 2, [1e9]])
    codes = np.concatenate([encode(sign * points, lw.f32) + step for sign in (1, -1) for step in (0, 1)])
    codes = np.concatenate([codes, encode(points[1:], lw.f32) - 1, encode([np.inf, -np.inf, np.nan, -np.nan], lw.f32)])
    x, cases = decode(codes, lw.f32), [(lambda x, m=m: dtype(x, round=m).view(lw.u8), lw.u8) for m in TO_WHOLE]
    place = np.copysign(np.interp(np.abs(x), sizes, np.arange(128)), x)  # between the codes, and saturated
    for (mode, to_whole), found in zip(TO_WHOLE.items(), evaluate(machine, cases, [lw.f32], [codes]), strict=True):
        steps = to_whole(place)
        assert_same(found, np.where(np.isnan(x), 128, np.abs(steps) + 128 * (steps < 0)), mode, x)
