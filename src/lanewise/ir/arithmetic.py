"""What each elementwise operation computes. Constant folding and the simulator both call these functions.

Arithmetic exists for integers, f32 and f64. Narrower floats are only converted, selected and moved.
Callers silence NumPy's floating-point warnings.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import FLOAT_FORMATS, UNSIGNED, DType, e2m1, f32, f64


def bits_of(x: Array) -> Array:
    return x.view(UNSIGNED[8 * x.itemsize].numpy)


def _shift_left(a: Array, count: Array) -> Any:
    width = 8 * a.itemsize
    return np.where(count < width, a << (count % width).astype(a.dtype), 0)


def _shift_right(a: Array, count: Array) -> Any:
    last = 8 * a.itemsize - 1
    shifted = a >> np.minimum(count, last).astype(a.dtype)
    return shifted if a.dtype.kind == "i" else np.where(count <= last, shifted, 0)


def _extreme(choose: np.ufunc, merge_signs: np.ufunc) -> Callable[[Array, Array], Any]:
    """NaN wins, and -0 counts as less than +0."""

    def apply(a: Array, b: Array) -> Any:
        if a.dtype.kind != "f":
            return choose(a, b)
        return np.where(a == b, merge_signs(bits_of(a), bits_of(b)).view(a.dtype), choose(a, b))

    return apply


def _fma_f64(a: float, b: float, c: float) -> float:
    if not (math.isfinite(a) and math.isfinite(b)) or a == 0 or b == 0:
        return a * b + c
    if not math.isfinite(c):
        return c
    exact = Fraction(a) * Fraction(b) + Fraction(c)
    try:
        return float(exact)
    except OverflowError:
        return math.inf if exact > 0 else -math.inf


def _fma(a: Array, b: Array, c: Array) -> Any:
    if a.dtype == np.float64:
        return np.vectorize(_fma_f64, otypes=[np.float64])(a, b, c)
    product = np.multiply(a, b, dtype=np.float64)  # exact
    total = product + c
    # Rounding twice goes wrong only where the f64 sum lies midway between two f32 values; among f32 subnormals the
    # midpoints have fewer bits. There we round the sum to odd, using its exact error.
    suspect = (bits_of(total) & 0x1FFFFFFF == 0x10000000) | (np.abs(total) < 2.0**-126)
    if suspect.any():
        p, q = (np.broadcast_to(x, total.shape)[suspect] for x in (product, c))
        s = total[suspect]
        error = (p - (s - (s - p))) + (q - (s - p))
        total[suspect] = np.where((error != 0) & (bits_of(s) & 1 == 0), np.nextafter(s, error * np.inf), s)
    return total.astype(np.float32)


def _population(a: Array) -> Any:
    return np.bitwise_count(bits_of(a)).astype(a.dtype)


def _leading_zeros(a: Array) -> Any:
    smeared = bits_of(a)
    for step in range((8 * a.itemsize).bit_length() - 1):
        smeared = smeared | smeared >> (1 << step)
    return np.bitwise_count(~smeared).astype(a.dtype)


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "neg": np.negative,
    "abs": np.abs,
    "min": _extreme(np.minimum, np.bitwise_or),
    "max": _extreme(np.maximum, np.bitwise_and),
    "floordiv": np.floor_divide,  # integers; like mod, 0 for a zero divisor
    "mod": np.remainder,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shl": _shift_left,  # the count is a u32
    "shr": _shift_right,
    "popcount": _population,
    "clz": _leading_zeros,
    "div": np.divide,
    "fmod": np.fmod,
    "fma": _fma,
    "sqrt": np.sqrt,
    "floor": np.floor,
    "ceil": np.ceil,
    "trunc": np.trunc,
    "rint": np.rint,
    "copysign": np.copysign,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": np.where,
}
COMPARISONS = ("eq", "ne", "lt", "le")
TO_INTEGRAL = {"nearest": "rint", "zero": "trunc", "down": "floor", "up": "ceil"}


def overflowed(kind: str, result: Array, a: Array, b: Array | None = None) -> Any:
    """Where a signed operation of `CAN_OVERFLOW` wrapped."""
    lowest = np.iinfo(a.dtype).min
    if b is None:
        return a == lowest
    if kind == "add":
        return (a ^ result) & (b ^ result) < 0
    if kind == "sub":
        return (a ^ b) & (a ^ result) < 0
    if kind == "floordiv":
        return (a == lowest) & (b == -1)
    return np.abs(np.multiply(a, b, dtype=np.float64) - result) > -float(lowest)  # a wrap is off by twice that


CAN_OVERFLOW = ("add", "sub", "mul", "neg", "abs", "floordiv")


def _to_integer(x: Array, dtype: DType) -> Any:
    """Saturate whole-numbered floats; NaN gives 0."""
    high = x >= float(dtype.highest + 1)
    inside = np.where(high | np.isnan(x), 0, np.maximum(x, dtype.lowest)).astype(dtype.numpy)
    return np.where(high, dtype.numpy.type(dtype.highest), inside)


def _directed(x: Array, nearest: Array, source: DType, mode: str) -> Any:
    """Step `nearest` to its neighbour where it lies on the wrong side of `x`."""
    if source.is_float:
        above = nearest > x
        below = nearest < x
    else:
        back = _to_integer(nearest, source)
        above = (back > x) | (nearest >= float(source.highest + 1))
        below = back < x
    lower = above & (mode == "down" or (mode == "zero" and x > 0))
    higher = below & (mode == "up" or (mode == "zero" and x < 0))
    neighbour = np.nextafter(nearest, np.where(lower, -np.inf, np.inf).astype(nearest.dtype))
    return np.where(lower | higher, neighbour, nearest)


def cast(x: Array, source: DType, dtype: DType, round: str = "nearest") -> Any:
    """Integers wrap; floats saturate into integers and into 8-bit floats. e2m1 only trades its code with u8.

    i4 converts only from and to i8, and u4 from and to u8, and only numbers that both hold.
    """
    if e2m1 in (source, dtype):
        return x.view(dtype.numpy)
    if dtype.is_integer:
        return _to_integer(OPERATIONS[TO_INTEGRAL[round]](x), dtype) if source.is_float else x.astype(dtype.numpy)
    if dtype.bits == 8:
        largest = FLOAT_FORMATS[dtype].largest
        x = np.clip(x, -largest, largest)
    nearest = x.astype(dtype.numpy)
    return _directed(x, nearest, source, round) if round != "nearest" and dtype in (f32, f64) else nearest


def bitcast(x: Array, source: DType, dtype: DType) -> Array:
    """Reinterpret the last axis."""
    x = np.ascontiguousarray(x)
    if source.bits == 4:
        nibbles = x.view(np.uint8) & 15
        x = nibbles[..., 0::2] | nibbles[..., 1::2] << 4
    if dtype.bits == 4:
        octets = x.view(np.uint8)
        x = np.stack([octets & 15, octets >> 4], axis=-1).reshape(*x.shape[:-1], -1)
    return x.view(dtype.numpy)
