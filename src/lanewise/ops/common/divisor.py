"""Division by a number that the host knows, as a multiplication: CUTLASS's FastDivmod."""

from __future__ import annotations

import functools
from typing import NamedTuple

import lanewise as lw


class Divisor(NamedTuple):
    value: int
    multiplier: lw.u32  # type: ignore[valid-type]
    shift: int

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(value: int) -> Divisor:
        shift = 31 + (value - 1).bit_length()
        return Divisor(value, lw.cdiv(2**shift, value), shift)

    def divmod(self, number: lw.Scalar) -> tuple[lw.Value, lw.Value]:
        """For a number from 0 to below 2^31."""
        quotient = lw.i32(lw.u64(lw.u32(number)) * lw.u64(self.multiplier) >> self.shift)
        return quotient, lw.i32(number) - quotient * self.value
