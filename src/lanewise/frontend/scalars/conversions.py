"""Conversions between types. Each rounds once, and gives the same bits on every target.

What a target has no instruction for is written here in the language, so the simulator tests it too.
"""

from __future__ import annotations

import math
from typing import Any

from lanewise.frontend.scalars import nibbles
from lanewise.frontend.scalars.arithmetic import calculate, select
from lanewise.frontend.scalars.values import Value, Vector, elementwise, is_typed, lift, plain, truth, wrap
from lanewise.frontend.trace import builder, current, scratch, tracing
from lanewise.ir.arithmetic import TO_INTEGRAL
from lanewise.ir.builder import constant
from lanewise.ir.source import CompileError
from lanewise.ir.targets import CDNA
from lanewise.ir.types import (
    FLOAT_FORMATS,
    FNUZ,
    UNSIGNED,
    DType,
    bf16,
    bool_,
    e2m1,
    e4m3,
    e5m2,
    e8m0,
    f16,
    f32,
    f64,
    i4,
    i8,
    i64,
    u4,
    u8,
    u16,
    u32,
    u64,
)

# The targets that convert each narrow float to and from f32 by an instruction.
NATIVE_TARGETS = {f16: f"sm_75+ {CDNA}", bf16: "sm_80+ gfx950", e4m3: "sm_89+", e5m2: "sm_89+"}
NATIVE_TARGETS |= dict.fromkeys((*FNUZ, e8m0, e2m1), "")
_BYTE_OF = {i4: i8, u4: u8}  # the only types that the IR converts these from and to
_SIGN = 0x80000000
_INFINITY = 0x7F800000


@elementwise
def convert(x: Any, dtype: DType, round: str | None, saturate: bool) -> Any:
    if not tracing():
        with scratch().activate():
            return convert(x, dtype, round, saturate)
    if round is not None and (not isinstance(round, str) or round not in TO_INTEGRAL):
        raise CompileError(f"round must be one of {', '.join(map(repr, TO_INTEGRAL))}; found {round!r}")
    if not isinstance(saturate, bool):
        raise CompileError(f"saturate must be True or False, known while compiling; found {saturate!r}")
    x = plain(x)
    if isinstance(x, int | float):
        return _convert_number(x, dtype, round, saturate)
    x = lift(x)
    if x.dtype is f32 and not is_typed(x) and (dtype is f64 or (dtype in NATIVE_TARGETS and current().has_near_tie)):
        current().require_doubles()
    x = wrap(x._node)
    if x.dtype is dtype and not saturate:
        return wrap(x._node)
    if dtype is bool_:
        return wrap(lift(truth(x))._node)
    if x.dtype in _BYTE_OF:
        is_words = isinstance(x, Vector) and len(x) % nibbles.PER_WORD == 0
        return convert(nibbles.widened(x, dtype) if is_words else _cast(x, _BYTE_OF[x.dtype]), dtype, round, saturate)
    if x.dtype in NATIVE_TARGETS:
        x = _widen(x)
    return (
        _to_integer(x, dtype, round or "zero", saturate)
        if dtype.is_integer
        else _to_float(x, dtype, round or "nearest", saturate)
    )


def _convert_number(x: int | float, dtype: DType, round: str | None, saturate: bool) -> Any:
    """A Python number is converted from its exact value, not from the type that it would have in arithmetic."""
    if dtype is bool_:
        return Value(constant(bool(x), dtype))
    if isinstance(x, int) and dtype.is_integer:
        return Value(constant(min(max(x, dtype.lowest), dtype.highest) if saturate else dtype.wrap(x), dtype))
    if isinstance(x, int) and abs(x) > 2**53 and i64.lowest <= x <= u64.highest:
        return convert(lift(x), dtype, round, saturate)
    is_plain = dtype in (f32, f64) and round is None and not saturate
    if is_plain or (x == 0 and dtype in FLOAT_FORMATS):
        return Value(constant(float(x), dtype))
    return convert(Value(constant(x, f64)), dtype, round, saturate)


def _to_integer(x: Value, dtype: DType, round: str, saturate: bool) -> Any:
    if dtype in _BYTE_OF:
        byte = _to_integer(x, _BYTE_OF[dtype], round, saturate)
        if saturate or x.dtype.is_float:
            return _cast(_clamp(byte, dtype.lowest, dtype.highest), dtype)
        return _cast(byte << 4 >> 4, dtype)
    if x.dtype.is_float:
        return _cast(x, dtype, round)
    if saturate and x.dtype.is_integer:
        x = _clamp(x, max(dtype.lowest, x.dtype.lowest), min(dtype.highest, x.dtype.highest))
    return _cast(x, dtype)


def _to_float(x: Value, dtype: DType, round: str, saturate: bool) -> Any:
    if dtype not in NATIVE_TARGETS:
        x = _cast(x, dtype, round)
        return _clamp_finite(x, dtype) if saturate else x
    x = _to_f32_by_odd(x)
    if dtype is e8m0:
        return _to_e8m0(x, round)
    return _narrow(_clamp_finite(x, dtype) if saturate and dtype.bits == 16 else x, dtype, round)


def _cast(x: Value, dtype: DType, round: str = "nearest") -> Any:
    return wrap(builder().cast(x._node, dtype, round))


def _clamp(x: Value, lowest: float, highest: float) -> Any:
    return calculate("min", calculate("max", x, lowest), highest)


def _clamp_finite(x: Value, dtype: DType) -> Any:
    largest = FLOAT_FORMATS[dtype].largest
    return _clamp(x, -largest, largest)


def _is_native(dtype: DType) -> bool:
    return current().target.matches(NATIVE_TARGETS[dtype])


def _codes(x: Value) -> Any:
    """The bits of each element, as a u32."""
    return u32(_cast(x, u8) if x.dtype is e2m1 else x.view(UNSIGNED[x.dtype.bits]))


def _from_codes(codes: Any, dtype: DType) -> Any:
    return _cast(u8(codes), e2m1) if dtype is e2m1 else UNSIGNED[dtype.bits](codes).view(dtype)


def _to_f32_by_odd(x: Value) -> Any:
    """An f32 whose last bit is set if it is inexact, so that rounding it again is like rounding `x` once."""
    if x.dtype is f32 or (x.dtype is not f64 and max(-x._node.facts.lo, x._node.facts.hi) <= 2**24):
        return _cast(x, f32)
    below = _cast(x, f32, "down")
    above = _cast(x, f32, "up")
    return select(below.view(u32) & 1, below, above)


def _widen(x: Value) -> Any:
    """A narrow float as an f32, which is exact."""
    dtype = x.dtype
    if dtype is bf16 or _is_native(dtype):
        return _cast(x, f32)
    codes = _codes(x)
    if dtype is e8m0:
        return select(codes == 255, math.nan, select(codes == 0, 1 << 22, codes << 23).view(f32))
    if dtype is e5m2:
        return f32(u16(codes << 8).view(f16))
    # Put exponent and mantissa where f32 has them; scaling then corrects the bias, for subnormals too.
    mantissa_bits, lowest_exponent, _ = FLOAT_FORMATS[dtype]
    sign = 1 << (dtype.bits - 1)
    bits = (codes & sign) << (32 - dtype.bits) | (codes & (sign - 1)) << (23 - mantissa_bits)
    value = bits.view(f32) * 2.0 ** (126 + lowest_exponent)
    if dtype in FNUZ:
        return select(codes == sign, math.nan, value)
    return select(codes & 0x7F == 0x7F, math.nan, value) if dtype is e4m3 else value


def _narrow(x: Any, dtype: DType, round: str) -> Any:
    """Round an f32 to nearest; for another mode, step to the next code where that went the wrong way."""
    if dtype.bits <= 8 and (round != "nearest" or not _is_native(dtype)):
        x = _clamp_finite(x, dtype)
    nearest = _cast(x, dtype) if _is_native(dtype) else _round_in_software(x, dtype)
    if round == "nearest":
        return nearest
    size = abs(x)
    rounded = abs(_widen(nearest))
    outwards = False if round == "zero" else x > 0 if round == "up" else x < 0
    step = select(outwards, u32(rounded < size), -u32(rounded > size))
    codes = _codes(nearest) + step
    if dtype in FNUZ:  # whose zero has no sign to step from, and must get none
        codes = select(x != x, codes, _signed_unless_zero(codes & 0x7F, x))
    return _from_codes(codes, dtype)


def _signed_unless_zero(codes: Any, x: Any) -> Any:
    return select(codes == 0, 0, codes | (x.view(u32) & _SIGN) >> 24)


def _round_in_software(x: Any, dtype: DType) -> Any:
    """Round an f32 to the nearest narrow float, or of two to the even one."""
    mantissa_bits, lowest_exponent, _ = FLOAT_FORMATS[dtype]
    dropped = 23 - mantissa_bits
    bits = x.view(u32)
    size = bits & ~_SIGN
    under_half = (1 << (dropped - 1)) - 1
    is_odd = (size >> dropped) & 1
    bias_difference = (126 + lowest_exponent) << mantissa_bits
    codes = ((size + is_odd + under_half) >> dropped) - bias_difference
    if dtype is not bf16:  # whose subnormals are those of f32
        multiples = u32(abs(x) * 2.0 ** (mantissa_bits - lowest_exponent), round="nearest")
        codes = select(abs(x) < 2.0**lowest_exponent, multiples, codes)
    if dtype in FNUZ:
        return _from_codes(select(size > _INFINITY, 0x80, _signed_unless_zero(codes, x)), dtype)
    codes |= (bits & _SIGN) >> (32 - dtype.bits)
    nan = (1 << (dtype.bits - 1)) - 1
    return _from_codes(select(size > _INFINITY, nan, codes), dtype)


def _to_e8m0(x: Any, round: str) -> Any:
    """A power of two near the magnitude; of two equally near, the larger."""
    size = x.view(u32) & ~_SIGN
    codes = (size + {"nearest": 1 << 22, "up": (1 << 23) - 1}.get(round, 0)) >> 23
    # Code 0 is 2**-127, an f32 subnormal, so the step to code 1 is not where the formula has it.
    first = {"nearest": 3 << 21, "up": (1 << 22) + 1}.get(round, 1 << 23)
    codes = select(size < first, 0, calculate("min", codes, 254))
    return _from_codes(select(size > _INFINITY, 255, codes), e8m0)
