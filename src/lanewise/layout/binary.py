"""Linear algebra on bit vectors, held as ints, with XOR as the sum."""

from __future__ import annotations

from collections.abc import Iterable

from lanewise.layout.scalars import Number, log2, multiply, xor


def set_bits(x: int) -> list[int]:
    """The powers of two that sum to `x`, lowest first."""
    return [1 << k for k in range(x.bit_length()) if x >> k & 1]


def carryless_product(x: Number, bits: int, below: int | None = None) -> Number:
    """`x * bits`, with XOR for the additions. Knowing a bound that `x` stays `below` may save operations."""
    if below and all(bits & (bits << k) == 0 for k in range(1, log2(below))):
        return multiply(x, bits)  # the shifted copies of x cannot meet
    total = 0
    for bit in set_bits(bits):
        total = xor(total, x << log2(bit) if bit > 1 else x)
    return total


class Span:
    """Every XOR of some of the given vectors. A *choice* of vectors is an int with one bit for each."""

    def __init__(self, vectors: Iterable[int]) -> None:
        self.rows: dict[int, tuple[int, int]] = {}  # by highest bit: a member, and the choice that makes it
        for position, vector in enumerate(vectors):
            rest, choice = self._reduce(vector)
            if rest:
                self.rows[log2(rest)] = rest, choice | 1 << position

    def _reduce(self, vector: int) -> tuple[int, int]:
        choice = 0
        while log2(vector) in self.rows:
            row, made_by = self.rows[log2(vector)]
            vector = vector ^ row
            choice = choice ^ made_by
        return vector, choice

    def solve(self, vector: int) -> int | None:
        """A choice that makes `vector`, if there is one. It prefers earlier vectors."""
        rest, choice = self._reduce(vector)
        return None if rest else choice

    def largest(self, start: int = 0) -> int:
        """The largest XOR of `start` with a member."""
        for top in sorted(self.rows, reverse=True):
            start = max(start, start ^ self.rows[top][0])
        return start
