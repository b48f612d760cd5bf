"""What Python's operators mean on run-time values."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from lanewise.frontend.scalars.values import (
    TYPED,
    WEAK,
    Value,
    coerce,
    common_length,
    common_type,
    is_weak,
    lift,
    plain,
    truth,
    wrap,
)
from lanewise.frontend.trace import builder
from lanewise.ir.builder import constant
from lanewise.ir.facts import derive, fits
from lanewise.ir.source import CompileError
from lanewise.ir.types import UNSIGNED, DType, bool_, f32, i32, i64, u32, u64


def _require_arithmetic(dtype: DType) -> None:
    if dtype.bits < (16 if dtype.is_float else 8):
        fix = f"convert it first, as in lw.{'f32' if dtype.is_float else 'i32'}(value)"
        raise CompileError(f"{dtype} is for storage and has no arithmetic", fix)


def _working_type(dtype: DType) -> DType:
    _require_arithmetic(dtype)
    return f32 if dtype.is_float and dtype.bits == 16 else dtype


def _as_narrow(x: Any, dtype: DType) -> Any:
    """An operand of 16-bit arithmetic, in f32. It is rounded to `dtype`, unless that would make it zero or infinite."""
    if not isinstance(x, Value):
        rounded = dtype(x)
        return rounded if 0 < abs(float(rounded._node.constant.item())) < math.inf else x
    if x.dtype is dtype or (not x.dtype.is_float and fits(x._node.facts, dtype)):
        return dtype(x)
    rounded = f32(dtype(x))
    return select((rounded == 0) | (abs(rounded) == math.inf), wrap(coerce(x, f32, x.length)), rounded)


def in_common_type(function: Callable[..., Any], *items: Any, floating: bool = False) -> Any:
    """Call `function` on `items` brought to one type and length. 16-bit floats go through f32 and round once."""
    dtype, origin = common_type(items, floating)
    if dtype is bool_:
        dtype = i32
        origin = WEAK
    working = _working_type(dtype)
    length = common_length(items)
    if working is not dtype:
        items = tuple(_as_narrow(plain(x), dtype) for x in items)
    result = function(*(wrap(coerce(x, working, length)) for x in items))
    return result if result.dtype is bool_ else wrap(coerce(result, dtype, length), origin)


def apply(kind: str, *operands: Value) -> Any:
    return wrap(builder().apply(kind, *(x._node for x in operands)))


def _on_indices(kind: str, a: Any, b: Any) -> Any:
    """A short way for i32 scalars and Python integers that fit, which most of tracing is spent on. Else None."""
    nodes = []
    weak = True
    for x in (a, b):
        if type(x) is int and i32.lowest <= x <= i32.highest:
            nodes.append(constant(x, i32))
        elif type(x) is Value and x._node.dtype is i32:
            nodes.append(x._node)
            weak &= x._origin is WEAK
        else:
            return None
    node = builder().apply(kind, *nodes)
    return Value(node, WEAK if weak and node.dtype is i32 else TYPED)


def calculate(kind: str, *items: Any, floating: bool = False) -> Any:
    if len(items) == 2 and not floating and (found := _on_indices(kind, *items)) is not None:
        return found
    return in_common_type(lambda *operands: apply(kind, *operands), *items, floating=floating)


def select(condition: Any, a: Any, b: Any) -> Any:
    dtype, origin = common_type((a, b))
    length = common_length((condition, a, b))
    nodes = coerce(truth(condition), bool_, length), coerce(a, dtype, length), coerce(b, dtype, length)
    return wrap(builder().apply("select", *nodes), origin)


def compare(kind: str, a: Any, b: Any) -> Any:
    """Weak integers are compared by their true value, even where the other operand's type could not hold it."""
    if (found := _on_indices(kind, a, b)) is not None:
        return found
    a = plain(a)
    b = plain(b)
    dtype, _ = common_type((a, b))
    _require_arithmetic(dtype)
    if not dtype.is_integer or all(_fits(x, dtype) for x in (a, b)):
        return calculate(kind, a, b)
    for wide in (i32, i64):
        if _fits(a, wide) and _fits(b, wide):
            return calculate(kind, wide(a), wide(b))
    # One is beyond i64. Where the other is negative that decides, and elsewhere both fit in u64.
    a_is_negative, b_is_negative = (lift(x) < 0 if _fits(x, i64) else False for x in (a, b))
    by_sign = {"eq": False, "ne": True}.get(kind, a_is_negative)
    return select(a_is_negative | b_is_negative, by_sign, calculate(kind, u64(a), u64(b)))


def _fits(x: Any, dtype: DType) -> bool:
    return fits(x._node.facts, dtype) if isinstance(x, Value) else dtype.holds(x)


def _require_integers(kind: str, dtype: DType) -> None:
    if dtype.is_float:
        raise CompileError(f"bitwise `{kind}` needs integers; found {dtype}", "reinterpret with .view(lw.u32)")
    _require_arithmetic(dtype)


def bitwise(kind: str, *items: Any) -> Any:
    if len(items) == 2 and (found := _on_indices(kind, *items)) is not None:
        return found
    dtype, origin = common_type(items)
    length = common_length(items)
    _require_integers(kind, dtype)
    if dtype.is_integer:  # a mask such as 0x80000000, or its complement, suits either signedness
        items = tuple(
            dtype.wrap(x) if isinstance(x, int) and x >> dtype.bits in (0, -1) else x for x in map(plain, items)
        )
    return wrap(builder().apply(kind, *(coerce(x, dtype, length) for x in items)), origin)


def shift(kind: str, a: Any, count: Any) -> Any:
    if not isinstance(count, Value) and count < 0:
        raise CompileError(f"the shift count {count} is negative")
    count = lift(count)
    _require_integers(kind, count.dtype)
    own_type = not is_weak(a) and a.dtype is not bool_
    dtype, origin = common_type([a] if own_type else [a, count, 0])
    _require_integers(kind, dtype)
    length = common_length((a, count))
    count = u32(u64(count), saturate=True) if count.dtype.bits == 64 else u32(count)
    nodes = coerce(a, dtype, length), coerce(count, u32, length)
    result = builder().apply(kind, *nodes)
    if kind == "shl" and not own_type and not fits(derive(kind, nodes, dtype), dtype):
        _check_shifted(*map(wrap, (result, *nodes)))
    return wrap(result, origin)


def _check_shifted(result: Any, a: Any, count: Any) -> None:
    """A Python number that is shifted left must keep its value, or in a mask at least its bits."""
    dtype = result.dtype
    shown = (a._node, count._node)
    message = f"{{}} << {{}} does not fit in {dtype}; give the number a type, as in lw.u64(1) << n"
    is_exact = result >> count == a
    builder().check(is_exact._node, "overflow", message, *shown, unless_mask=result._node)
    if dtype.kind == "int":
        keeps_bits = is_exact | (dtype(UNSIGNED[dtype.bits](result) >> count) == a)
        builder().check(keeps_bits._node, "overflow", message, *shown)


def floored(kind: str, a: Any, b: Any) -> Any:
    """`//` or `%`. Floats take the steps that CPython takes, and so get its results."""

    def floats(a: Any, b: Any) -> Any:
        zero = wrap(coerce(0, a.dtype, a.length))
        remainder = apply("fmod", a, b)
        adjust = (remainder != 0) & ((b < 0) != (remainder < 0))
        if kind == "mod":
            return select(remainder == 0, apply("copysign", zero, b), select(adjust, remainder + b, remainder))
        quotient = (a - remainder) / b - adjust  # a whole number, but for rounding
        whole = apply("floor", quotient)
        whole = select(quotient == 0, apply("copysign", zero, a / b), whole + (quotient - whole > 0.5))
        return select(b == 0, a / b, whole)

    if (found := _on_indices(kind, a, b)) is not None:
        return found
    return in_common_type(lambda a, b: floats(a, b) if a.dtype.is_float else apply(kind, a, b), a, b)
