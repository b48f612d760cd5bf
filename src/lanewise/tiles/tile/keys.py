"""Radix keys: numbers as unsigned integers in the same order, packed with their indices so that no two are equal.

NaN is above every number, as in PyTorch. A bf16 and its index share 32 bits, so one `min` compares both:

    key of the value (16 bits) | index (up to 15) | the value's sign, which tells -0.0 from 0.0
"""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.frontend.intrinsics.functions import isnan, maximum, minimum, where
from lanewise.frontend.scalars.values import Value, Vector
from lanewise.ir.types import UNSIGNED, DType, bf16, bool_, e4m3, e5m2, i8, i32, u8, u32, u64

Records = Sequence[Vector]  # one word for each element; for 64-bit values, the key and then the rest


def comparable(dtype: DType) -> DType:
    """A type that holds all these numbers, and is an integer or has a sign, a magnitude and NaN at the top."""
    if not dtype.is_float and (dtype is bool_ or dtype.bits < 8):
        return i8 if dtype.kind == "int" else u8
    return bf16 if dtype.is_float and dtype.bits < 16 and dtype not in (e4m3, e5m2) else dtype


def _word(bits: int) -> DType:
    return u32 if bits <= 32 else u64


class Packing:
    """Records of values, with or without indices below `length`. They ascend as a stable sort would have the values.

    A key fills the high bits of its word. That of a float is the word's middle plus or minus the float's magnitude.
    """

    def __init__(self, dtype: DType, length: int | None, descending: bool, keeps_values: bool = True) -> None:
        self.original = dtype
        self.dtype = comparable(dtype)
        self.descending = descending
        self.has_indices = length is not None
        self.index_bits = 0 if length is None else (length - 1).bit_length()
        self.sign_bits = int(self.has_indices and keeps_values and dtype.is_float)
        self.key_word = _word(self.dtype.bits)
        self.word = _word(self.dtype.bits + self.index_bits + self.sign_bits)
        self.spare_bits = self.key_word.bits - self.dtype.bits
        self.unit = 1 << self.spare_bits
        self.middle = 1 << self.key_word.bits - 1
        self.all_ones = 2 * self.middle - self.unit
        self.gap = 0 if self.has_indices else self.unit  # between the two zeros, which tie where an index can decide
        if self.dtype.is_float:
            self.flip = self.middle * descending
        else:
            self.flip = self.middle * (self.dtype.kind == "int") ^ self.all_ones * descending

    def pack(self, values: Vector, indices: Vector) -> Records:
        values = self.dtype(values)
        bits = self.key_word(values.view(UNSIGNED[self.dtype.bits])) << self.spare_bits
        if self.dtype.is_float:
            is_below = bits < self.middle if self.descending else bits >= self.middle
            key = where(is_below, (self.flip - self.gap) % (2 * self.middle) - bits, bits ^ (self.flip ^ self.middle))
            key = where(isnan(values), self.unit - self.gap if self.descending else self.all_ones, key)
        else:
            key = bits ^ self.flip
        if not self.has_indices:
            return [key]
        rest = u32(indices) << self.sign_bits
        if self.sign_bits:
            rest |= u32(bits >> self.key_word.bits - 1)
        if self.dtype.bits == 64:
            return [key, rest]
        return [self.word(key) << self.word.bits - self.key_word.bits | self.word(rest)]

    def indices(self, records: Records) -> Vector:
        return i32(u32(records[-1]) >> self.sign_bits & (1 << self.index_bits) - 1)

    def values(self, records: Records) -> Vector:
        key = self.key_word(records[0] >> self.word.bits - self.key_word.bits) & self.all_ones
        if self.dtype.is_float:
            key = where(key >= self.middle, key ^ self.middle, -key - self.gap)
        bits = key ^ self.flip
        if self.sign_bits:
            bits = bits & self.middle - 1 | self.key_word(records[-1]) << self.key_word.bits - 1
        return self.original(UNSIGNED[self.dtype.bits](bits >> self.spare_bits).view(self.dtype))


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
