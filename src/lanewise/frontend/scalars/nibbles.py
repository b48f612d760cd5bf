"""Widens vectors of 4-bit integers a word at a time, with no conversion instruction.

The two codes of a byte go to the two halves of a word, as the mantissas of floats whose last place is worth 1. With
`base` for the empty mantissa, each half is then `base + code`, and one packed subtraction leaves the number. An i4
first has its sign bit flipped, which adds 8.
"""

from __future__ import annotations

from lanewise.frontend.scalars.values import Vector, wrap
from lanewise.frontend.trace import builder, current
from lanewise.ir.types import FLOAT_FORMATS, DType, bf16, f16, i4, i8, u8, u16, u32
from lanewise.isa.nvidia.packed import lop3, prmt

PER_WORD = 8
_SIGN = 8
_AND_THEN_XOR = (0xF0 & 0xCC) ^ 0xAA
_HALVES = 0x00010001
_BYTES = 0x01010101


def _masked_then_flipped(words: Vector, mask: int, flips: int) -> Vector:
    """The assembler would make two instructions of `&` and `^`, since each can hold just one constant."""
    return words & mask ^ flips if current().target.is_amd else lop3(words, mask, flips, _AND_THEN_XOR)


def _woven(parts: list[Vector]) -> Vector:
    """The first element of each part, then the second of each, and so on."""
    length = len(parts[0])
    joined: Vector = wrap(builder().concat([part._node for part in parts]))
    return joined[[part * length + i for i in range(length) for part in range(len(parts))]]


def _side_by_side(low: Vector, high: Vector, byte: int) -> Vector:
    """That byte of each, at the bottom of the two halves of a word."""
    if current().target.is_amd:
        return low >> 8 * byte & 0xFF | high >> 8 * byte << 16
    both: Vector = prmt(low, high, (4 + byte) << 8 | byte)
    return both


def _to_halves(words: Vector, bias: int, dtype: DType) -> Vector:
    base = 2 ** FLOAT_FORMATS[dtype].mantissa_bits
    flips = (dtype(base).view(u16)._node.facts.lo | bias) * _HALVES
    pairs = _woven([_side_by_side(words, words >> 4, byte) for byte in range(4)])
    biased = _masked_then_flipped(pairs, 15 * _HALVES, flips).view(dtype)
    numbers: Vector = biased - (base + bias)
    return numbers


def _to_bytes(words: Vector, bias: int) -> Vector:
    even, odd = (_masked_then_flipped(part, 15 * _BYTES, bias * _BYTES) for part in (words, words >> 4))
    if bias:  # no byte may borrow from the next, so each is lifted by 128 for the subtraction
        even, odd = (part + (128 - bias) * _BYTES ^ 128 * _BYTES for part in (even, odd))
    if current().target.is_amd:
        return _woven([even.view(u8), odd.view(u8)])
    return _woven([prmt(even, odd, 0x5140), prmt(even, odd, 0x7362)]).view(u8)


def widened(x: Vector, towards: DType) -> Vector:
    """Whole words of i4 or u4, in the type of 8 or 16 bits from which `towards` is nearest."""
    words = x.view(u32)
    bias = _SIGN if x.dtype is i4 else 0
    if not towards.is_float:
        return _to_bytes(words, bias).view(i8 if bias else u8)
    return _to_halves(words, bias, bf16 if towards is bf16 and current().target.matches("sm_80+") else f16)
