"""The order in which persistent clusters take blocks of queries."""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw


def unsigned_divmod(number: lw.Scalar, size: lw.Scalar) -> tuple[lw.Scalar, lw.Scalar]:
    """`divmod` with the promises that make it one unsigned division."""
    lw.assume((number >= 0) & (size > 0))
    return number // size, number % size


def work_index(wave: lw.Scalar, cluster: lw.Scalar, clusters: lw.Scalar) -> lw.Value:
    """Clusters go in one order and then in the other, which evens out work that gets steadily cheaper."""
    return wave * clusters + lw.where(wave % 2 == 0, cluster, clusters - 1 - cluster)


class Schedule(NamedTuple):
    q_blocks: int  # of each head
    band: int  # heads that are worked on together when causal

    @classmethod
    def of(cls, q_blocks: int, clusters: int) -> Schedule:
        """Four waves' worth of heads even out the work, and stay in the cache."""
        return cls(q_blocks, band=lw.cdiv(4 * clusters, q_blocks))

    def locate(self, index: lw.Scalar, heads: lw.Scalar, is_causal: bool) -> tuple[lw.Scalar, lw.Scalar]:
        """A head and a block of its queries.

        When causal, later blocks cost more. Each band of heads then goes from dear to cheap or from cheap to dear, in
        turn, so that the last ends with cheap.
        """
        if not is_causal:
            return unsigned_divmod(index, self.q_blocks)
        bands, within = unsigned_divmod(heads * self.q_blocks - 1 - index, self.band * self.q_blocks)
        q_block, head = unsigned_divmod(within, lw.minimum(self.band, heads - bands * self.band))
        return bands * self.band + head, lw.where(bands % 2 == 0, q_block, self.q_blocks - 1 - q_block)
