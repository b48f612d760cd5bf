"""Ranges and alignment of integers, derived as each operation is built.

They prove accesses aligned, remove bounds and overflow checks, and let floor division be a plain one.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from lanewise.ir.nodes import Facts, Node
from lanewise.ir.types import DType

ANY_ALIGNMENT = 1 << 64  # of zero


def alignment(number: int) -> int:
    return number & -number or ANY_ALIGNMENT


def is_power_of_two(number: int) -> bool:
    return number > 0 and number & (number - 1) == 0


def exactly(number: int) -> Facts:
    return Facts(number, number, alignment(number))


def either(options: Iterable[Facts]) -> Facts:
    lo, hi, align = zip(*options, strict=True)
    return Facts(min(lo), max(hi), min(align))


def fits(facts: Facts, dtype: DType) -> bool:
    return dtype.lowest <= facts.lo and facts.hi <= dtype.highest


def wrapped(facts: Facts, dtype: DType) -> Facts:
    """Wrapping loses the range but keeps a power-of-two divisor."""
    return facts if fits(facts, dtype) else Facts(dtype.lowest, dtype.highest, min(facts.align, 1 << dtype.bits))


def _product(a: Facts, b: Facts) -> Facts:
    corners = a.lo * b.lo, a.lo * b.hi, a.hi * b.lo, a.hi * b.hi
    return Facts(min(corners), max(corners), min(a.align * b.align, ANY_ALIGNMENT))


def _quotient(a: Facts, b: Facts) -> Facts:
    if b.lo > 0:
        corners = a.lo // b.lo, a.lo // b.hi, a.hi // b.lo, a.hi // b.hi
        by_power_of_two = b.lo == b.hi == b.align
        return Facts(min(corners), max(corners), max(a.align // b.align, 1) if by_power_of_two else 1)
    if b.lo == 0:
        return Facts(min(a.lo, 0), max(a.hi, 0))
    reach = max(-a.lo, a.hi)
    return Facts(-reach, reach)


def _power_of_two(count: Facts, bits: int) -> Facts:
    lo = 1 << min(count.lo, bits)
    hi = 1 << min(count.hi, bits)
    return Facts(lo, hi, lo)


def _comparison(kind: str, a: Facts, b: Facts) -> Facts:
    if kind == "lt":
        return Facts(int(a.hi < b.lo), int(a.lo < b.hi))
    if kind == "le":
        return Facts(int(a.hi <= b.lo), int(a.lo <= b.hi))
    always = a.lo == a.hi == b.lo == b.hi
    sometimes = a.lo <= b.hi and b.lo <= a.hi
    return Facts(int(always), int(sometimes)) if kind == "eq" else Facts(int(not sometimes), int(not always))


def _bitwise(kind: str, a: Facts, b: Facts, anything: Facts) -> Facts:
    if kind == "and":
        align = max(a.align, b.align)
        limits = [x.hi for x in (a, b) if x.lo >= 0]
        return Facts(0, min(limits) // align * align, align) if limits else anything._replace(align=align)
    align = min(a.align, b.align)
    if a.lo < 0 or b.lo < 0:
        return anything._replace(align=align)
    all_ones = (1 << max(a.hi, b.hi).bit_length()) - 1
    return Facts(max(a.lo, b.lo) if kind == "or" else 0, min(all_ones, a.hi + b.hi), align)


def derive(kind: str, operands: Sequence[Node], dtype: DType) -> Facts:
    """The facts of an elementwise result, before it wraps into `dtype`."""
    anything = Facts(dtype.lowest, dtype.highest)
    if operands[-1].dtype.is_float or dtype.is_float:
        return anything
    a = operands[0].facts
    b = operands[-1].facts
    align = min(a.align, b.align)
    match kind:
        case "add":
            return Facts(a.lo + b.lo, a.hi + b.hi, align)
        case "sub":
            return Facts(a.lo - b.hi, a.hi - b.lo, align)
        case "mul":
            return _product(a, b)
        case "neg":
            return Facts(-a.hi, -a.lo, align)
        case "abs":
            return Facts(max(a.lo, -a.hi, 0), max(-a.lo, a.hi), align)
        case "min":
            return Facts(min(a.lo, b.lo), min(a.hi, b.hi), align)
        case "max":
            return Facts(max(a.lo, b.lo), max(a.hi, b.hi), align)
        case "floordiv":
            return _quotient(a, b)
        case "mod":
            highest = min(b.hi - 1, a.hi) if a.lo >= 0 else b.hi - 1
            return Facts(min(b.lo + 1, 0), max(highest, 0), align)
        case "shl":
            return _product(a, _power_of_two(b, dtype.bits))
        case "shr":
            return _quotient(a, _power_of_two(b, dtype.bits))
        case "and" | "or" | "xor":
            return _bitwise(kind, a, b, anything)
        case "not":
            return Facts(dtype.lowest + dtype.highest - a.hi, dtype.lowest + dtype.highest - a.lo)
        case "popcount" | "clz":
            return Facts(0, dtype.bits)
        case "eq" | "ne" | "lt" | "le":
            return _comparison(kind, a, b)
        case "select":
            return either((operands[1].facts, b))
    return anything
