"""Radix keys: numbers as unsigned integers in the same order, packed with their indices so that no two are equal.

NaN is above every number, as in PyTorch. A bf16 and its index share 32 bits, so one `min` compares both:

    key of the value (16 bits) | index (up to 15) | the value's sign, which tells -0.0 from 0.0
"""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.frontend.intrinsics.functions import isnan, maximum, minimum, where
from lanewise.frontend.scalars.values import Value, Vector
from lanewise.ir.types import UNSIGNED, DType, bf16, bool_, e4m3, e5m2, i32, u8, u32, u64

Records = Sequence[Vector]  # one word for each element; for 64-bit values, the key and then the rest


def comparable(dtype: DType) -> DType:
    """A type that holds all these numbers, and is an integer or has a sign, a magnitude and NaN at the top."""
    if dtype is bool_:
        return u8
    return bf16 if dtype.is_float and dtype.bits < 16 and dtype not in (e4m3, e5m2) else dtype


def _word(bits: int) -> DType:
    return u32 if bits <= 32 else u64


def _key_of(x: Vector, *, zeros_tie: bool) -> Vector:
    """In the high bits of a u32 or u64. The bits below are 0."""
    dtype = comparable(x.dtype)
    word = _word(dtype.bits)
    spare = word.bits - dtype.bits
    top = 1 << word.bits - 1
    bits = word(dtype(x).view(UNSIGNED[dtype.bits])) << spare
    if not dtype.is_float:
        return bits ^ top if dtype.kind == "int" else bits
    all_ones = word.highest >> spare << spare
    negative = 0 - bits if zeros_tie else bits ^ all_ones
    return where(isnan(dtype(x)), all_ones, where(bits >= top, negative, bits | top))


def _value_of(key: Vector, sign: Vector | None, original: DType) -> Vector:
    """From a key with nothing below it. Where zeros tied, the `sign` of the value is given in a word's lowest bit."""
    dtype = comparable(original)
    word = key.dtype
    top = 1 << word.bits - 1
    if not dtype.is_float:
        bits = key ^ top if dtype.kind == "int" else key
    elif sign is None:
        bits = where(key >= top, key ^ top, ~key)
    else:
        bits = where(key >= top, key ^ top, 0 - key) | word(sign) << word.bits - 1
    return original(UNSIGNED[dtype.bits](bits >> word.bits - dtype.bits).view(dtype))


class Packing:
    """Records of values, with or without indices below `length`. They ascend as a stable sort would have the values."""

    def __init__(self, dtype: DType, length: int | None, descending: bool, keeps_values: bool = True) -> None:
        self.dtype = dtype
        self.has_indices = length is not None
        self.sign_bits = int(self.has_indices and keeps_values and dtype.is_float)
        self.index_bits = 0 if length is None else (length - 1).bit_length()
        self.key_bits = comparable(dtype).bits
        self.word = _word(self.key_bits + self.index_bits + self.sign_bits)
        self.is_pair = self.has_indices and self.key_bits == 64
        key_word = _word(self.key_bits)
        self.key_mask = key_word.highest ^ key_word.highest >> self.key_bits
        self.flip = self.key_mask if descending else 0

    def pack(self, values: Vector, indices: Vector) -> Records:
        key = _key_of(values, zeros_tie=self.has_indices) ^ self.flip
        if not self.has_indices:
            return [key]
        rest = u32(indices) << self.sign_bits
        if self.sign_bits:
            own = comparable(self.dtype)
            rest |= u32(own(values).view(UNSIGNED[own.bits]) >> own.bits - 1)
        if self.is_pair:
            return [key, rest]
        return [self.word(key) << self.word.bits - key.dtype.bits | self.word(rest)]

    def indices(self, records: Records) -> Vector:
        return i32(u32(records[-1]) >> self.sign_bits & (1 << self.index_bits) - 1)

    def values(self, records: Records) -> Vector:
        key_word = _word(self.key_bits)
        key = key_word(records[0] >> records[0].dtype.bits - key_word.bits) & self.key_mask ^ self.flip
        return _value_of(key, u32(records[-1]) & 1 if self.sign_bits else None, self.dtype)


def precedes(a: Records, b: Records) -> Vector:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def choose(flags: Value | bool, a: Records, b: Records) -> Records:
    return [where(flags, x, y) for x, y in zip(a, b, strict=True)]


def in_order(a: Records, b: Records) -> tuple[Records, Records]:
    """The earlier and the later of each pair."""
    if a[0].dtype is u32:
        return [minimum(a[0], b[0])], [maximum(a[0], b[0])]
    flags = precedes(a, b)
    return choose(flags, a, b), choose(flags, b, a)
