"""The maths functions in the language itself, for targets with no device library. The simulator runs this very code.

All of them take and give f64, scalars or vectors, and have no branches. An f32 is widened, so it is rounded but once.
Each reduces its argument until a short Taylor series is exact to the last place.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.polynomial import chebyshev

from lanewise.frontend.scalars.arithmetic import calculate, select
from lanewise.ir.types import f64, i32, i64, u32, u64

_BITS = 1400  # of the constants, which are worked out in integers
_MANTISSA = 52
_BIAS = 1023
_TINY = 2.0**-1022


def _inverse_series(n: int, sign: int) -> Fraction:
    """atan(1 / n) for a sign of -1, and atanh(1 / n) for 1."""
    terms = range(int(_BITS / math.log2(n * n)) + 1)
    return Fraction(sum(sign**k * ((1 << _BITS) // n ** (2 * k + 1) // (2 * k + 1)) for k in terms), 1 << _BITS)


def _parts(number: Fraction, bits: int = 53) -> tuple[float, float]:
    """Two floats that add up to it. The first has at most so many bits after the binary point."""
    high = float(Fraction(round(number * 2**bits), 2**bits))
    return high, float(number - Fraction(high))


_PI = 16 * _inverse_series(5, -1) - 4 * _inverse_series(239, -1)
_LN2 = 2 * _inverse_series(3, 1)
_LN2_HIGH, _LN2_LOW = _parts(_LN2, 40)  # so that a product with an exponent is exact
_TWO_OVER_PI = [int(2 / _PI * 2 ** (64 * i)) % 2**64 for i in range(20)]  # word 0 is before the binary point


def _polynomial(x: Any, coefficients: Sequence[float]) -> Any:
    total: Any = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _clamp(x: Any, limit: float) -> Any:
    return calculate("min", calculate("max", x, -limit), limit)


def _signed(x: Any, like: Any) -> Any:
    return calculate("copysign", x, like)


def _is_negative(x: Any) -> Any:
    return x.view(i64) < 0


def _sum(a: Any, b: Any) -> tuple[Any, Any]:
    """`a + b`, and its rounding error."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def _product(a: Any, b: Any) -> tuple[Any, Any]:
    """`a * b`, and its rounding error."""
    product = a * b
    return product, calculate("fma", a, b, -product)


def _two_to(n: Any) -> Any:
    return (u64(n + _BIAS) << _MANTISSA).view(f64)


def _scaled(x: Any, n: Any) -> Any:
    """`x * 2**n`, in two steps because that power may be no f64."""
    return x * _two_to(n >> 1) * _two_to(n - (n >> 1))


def _near_expm1(x: Any) -> Any:
    """For up to half of ln 2."""
    return x + x * x * _polynomial(x, [1 / math.factorial(k) for k in range(2, 15)])


def _exponential(x: Any, low: Any = 0.0) -> tuple[Any, Any]:
    """`f` and `n` such that `exp(x + low)` is `(1 + f) * 2**n`."""
    x = _clamp(x, 800.0)
    n = calculate("rint", x * math.log2(math.e))
    return _near_expm1((x - n * _LN2_HIGH) + (low - n * _LN2_LOW)), i32(n)


def exp(x: Any, low: Any = 0.0) -> Any:
    fraction, n = _exponential(x, low)
    return _scaled(1 + fraction, n)


def exp2(x: Any) -> Any:
    x = _clamp(x, 1100.0)
    n = calculate("rint", x)
    return _scaled(1 + _near_expm1((x - n) * math.log(2)), i32(n))


def expm1(x: Any) -> Any:
    fraction, n = _exponential(calculate("max", x, -40.0))
    one = _two_to(-calculate("min", n, 100))  # in units of 2**n
    return select(x == 0, x, _scaled(fraction + (1 - one), n))


def tanh(x: Any) -> Any:
    grown = expm1(2 * calculate("min", abs(x), 20.0))
    return _signed(grown / (grown + 2), x)


def _logarithm(x: Any) -> tuple[Any, Any, Any]:
    """`n`, and two parts of the logarithm of `x / 2**n`, which is near 1. That is `2 atanh((m - 1) / (m + 1))`."""
    is_tiny = x < _TINY
    bits = select(is_tiny, x * 2.0**54, x).view(u64)
    n = (bits - 0x3FE6A09E667F3BCD).view(i64) >> _MANTISSA  # from the bits of the root of a half
    m = (bits - (n.view(u64) << _MANTISSA)).view(f64)
    above, above_low = _sum(m, 1.0)
    s = (m - 1) / above
    back, back_low = _product(s, above)
    s_low = (((m - 1) - back) - back_low - s * above_low) / above
    square, square_low = _product(s, s)
    cube, cube_low = _product(square, s)
    third = cube / 3
    third_low = (calculate("fma", third, -3.0, cube) + cube_low + square_low * s) / 3
    rest = cube * square * _polynomial(square, [1 / k for k in range(5, 29, 2)])
    high, low = _sum(s, third)
    high, low = _sum(high, low + (s_low / (1 - square) + third_low + rest))
    return f64(n) - select(is_tiny, f64(54), 0.0), 2 * high, 2 * low


def _where_defined(x: Any, logarithm: Any) -> Any:
    return select((x > 0) & (x < math.inf), logarithm, select(x == 0, -math.inf, select(x < 0, math.nan, x)))


def _log_parts(x: Any) -> tuple[Any, Any]:
    n, high, low = _logarithm(x)
    total, error = _sum(n * _LN2_HIGH, high)
    return _sum(total, error + (low + n * _LN2_LOW))


def log(x: Any) -> Any:
    return _where_defined(x, _log_parts(x)[0])


def log2(x: Any) -> Any:
    n, high, _ = _logarithm(x)
    return _where_defined(x, n + high * math.log2(math.e))


def log1p(x: Any) -> Any:
    total, error = _sum(x, 1.0)
    high, low = _log_parts(total)
    return select(x == 0, x, _where_defined(total, high + (low + error / total)))


def pow(x: Any, y: Any) -> Any:
    size = abs(x)
    high, low = _log_parts(size)
    power, error = _product(y, _where_defined(size, high))
    result = exp(power, select(abs(power) < 800, error + y * low, 0.0))
    is_whole = calculate("trunc", y) == y
    is_even = calculate("trunc", y / 2) * 2 == y
    result = select((y == 0) | (x == 1) | ((x == -1) & is_whole), 1.0, result)
    result = select(is_whole & ~is_even, _signed(result, x), result)
    return select((x < 0) & (size < math.inf) & ~is_whole, math.nan, result)


def high_half(a: Any, b: Any) -> Any:
    """Of the product of two u64."""
    (a1, a0), (b1, b0) = ((x >> 32, x & 0xFFFFFFFF) for x in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 32)
    return a1 * b1 + (middle >> 32) + (a0 * b1 + (middle & 0xFFFFFFFF) >> 32)


def _quarter_turns(x: Any) -> tuple[Any, Any]:
    """`n` and `r` such that `x`, which is not negative, is `n * pi / 2 + r` less whole turns.

    `x` is an integer times a power of two, so of the bits of 2 / pi the early ones give whole turns, and the late ones
    next to nothing. We multiply by the 192 between.
    """
    bits = x.view(u64)
    mantissa = bits & (1 << _MANTISSA) - 1 | 1 << _MANTISSA
    skipped = u32(calculate("max", i32(bits >> _MANTISSA) - (_BIAS + _MANTISSA) + 62, 0))
    first = skipped >> 6
    shift = skipped & 63
    words = [u64(0)] * 4
    for i in range(len(_TWO_OVER_PI) - 3):
        words = [select(first == i, _TWO_OVER_PI[i + k], word) for k, word in enumerate(words)]
    top, middle, bottom = (words[k] << shift | words[k + 1] >> 64 - shift for k in range(3))
    low = mantissa * middle + high_half(mantissa, bottom)
    high = mantissa * top + high_half(mantissa, middle) + u64(low < mantissa * middle)
    # Two bits of whole quarters, then the fraction. Read as signed, that is the distance from the nearest.
    upper = (high << 2 | low >> 62).view(i64)
    lower = low << 2
    coarse = f64(upper >> 11) * 2.0**-53
    fine = f64(upper & 2047) * 2.0**-64
    fraction = (coarse + fine) + f64(lower) * 2.0**-128
    is_near = x < math.pi / 4
    angle = select(is_near, x, select(x < math.inf, fraction * (math.pi / 2), math.nan))
    return select(is_near, 0, u32(high + (1 << 61) >> 62)), angle


def _turned(x: Any) -> tuple[Any, Any, Any]:
    """The quarter turns in the size of `x`, and the sine and cosine of the rest."""
    n, r = _quarter_turns(abs(x))
    square = r * r
    odd, even = ([(-1) ** (k // 2) / math.factorial(k) for k in range(first, 19, 2)] for first in (3, 2))
    return n, r + r * square * _polynomial(square, odd), 1 + square * _polynomial(square, even)


def _negated(flag: Any, x: Any) -> Any:
    return select(flag, -x, x)


def sin(x: Any) -> Any:
    n, sine, cosine = _turned(x)
    return _negated((n & 2 != 0) ^ _is_negative(x), select(n & 1 != 0, cosine, sine))


def cos(x: Any) -> Any:
    n, sine, cosine = _turned(x)
    return _negated(n + 1 & 2 != 0, select(n & 1 != 0, sine, cosine))


def tan(x: Any) -> Any:
    n, sine, cosine = _turned(x)
    return _negated(_is_negative(x), select(n & 1 != 0, -cosine, sine) / select(n & 1 != 0, sine, cosine))


def atan2(y: Any, x: Any) -> Any:
    small = calculate("min", abs(x), abs(y))
    large = calculate("max", abs(x), abs(y))
    ratio = select(large == 0, 0.0, select(small == large, 1.0, small / large))
    is_steep = ratio > 0.5  # then it is measured from the diagonal
    t = select(is_steep, (ratio - 1) / (ratio + 1), ratio)
    angle = t + t * (t * t) * _polynomial(t * t, [(-1) ** (k // 2) / k for k in range(3, 55, 2)])
    for mirrors, eighths, sign in ((is_steep, 1, 1), (abs(y) > abs(x), 2, -1), (_is_negative(x), 4, -1)):
        high, low = _parts(_PI * eighths / 4)
        angle = select(mirrors, high + (low + sign * angle), angle)
    return _signed(angle, y)


def erf(x: Any) -> Any:
    """Its Taylor series up to 1. Beyond, the trapezoidal rule on an integral for erfc, which converges very fast."""
    size = calculate("min", abs(x), 6.0)
    step = 0.5
    square = size * size
    series = [2 / math.sqrt(math.pi) * (-1) ** k / math.factorial(k) / (2 * k + 1) for k in range(19)]
    nodes = [(k * step) ** 2 for k in range(13, 0, -1)]
    total = sum(math.exp(-node) / (node + square) for node in nodes) + 0.5 / square
    tail = 2 * step / math.pi * size * exp(-square) * total - 2 / expm1(2 * math.pi / step * size)
    return _signed(select(size < 1, size * _polynomial(square, series), 1 - tail), x)


@functools.cache
def _erf_over_x() -> list[float]:
    """In powers of `x**2 / 8 - 1`, through the Chebyshev points."""
    values = np.vectorize(lambda t: math.erf(x := math.sqrt(8 * t + 8)) / x)
    return [float(f"{c:.12g}") for c in chebyshev.cheb2poly(chebyshev.chebinterpolate(values, 20))]


def single_erf(x: Any) -> Any:
    """Good to an f32's last place, at a tenth of the cost. GELU needs one for each element."""
    x = _clamp(x, 4.0)
    return x * _polynomial(x * x / 8 - 1, _erf_over_x())


FUNCTIONS: dict[str, Callable[..., Any]] = {
    function.__name__: function
    for function in (atan2, cos, erf, exp, exp2, expm1, log, log1p, log2, pow, sin, tan, tanh)
}
