"""Synchronisation of a cluster's blocks."""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise import nv


def cluster_sync_relaxed() -> None:
    """A barrier that publishes only new mbarriers, which saves the fence of `lw.cluster.sync()`."""
    if lw.cluster.blocks == 1:
        lw.sync_threads()
    else:
        nv.barrier_cluster_arrive(order="relaxed")
        nv.barrier_cluster_wait()


class Turn(NamedTuple):
    """One of an `AllGather`."""

    number: lw.Value
    by_warps: bool
    rows: lw.Tensor
    full: lw.Barrier

    @lw.device
    def expect(self) -> None:
        if lw.block.leader:
            self.full.arrive(expect_tx=self.rows.nbytes)

    @lw.device
    def send(self, words: lw.Vector) -> None:
        """By a warp, each of whose lanes sends to one block."""
        if lw.lane_idx < lw.cluster.blocks:
            own = self.rows[lw.cluster.rank // lw.warp.size if self.by_warps else lw.cluster_rank]
            nv.st_async(nv.mapa(own, lw.lane_idx), words, nv.mapa(self.full.cell, lw.lane_idx))

    def wait(self, scope: str = "cta") -> lw.Tensor:
        """It gives [sender, word]."""
        self.full.wait(self.number // 2 % 2, scope=scope)
        return self.rows


class AllGather:
    """A few words of each warp or block, in every block, turn after turn. The cluster syncs after making it.

    A cluster barrier would wait for earlier stores. Two buffers alternate: whoever sends for turn `i + 2` has heard
    from every sender for turn `i + 1`, so they have all read turn `i`.
    """

    def __init__(self, dtype: lw.DType, words: int, *, by_warps: bool) -> None:
        senders = lw.cluster.size // lw.warp.size if by_warps else lw.cluster.blocks
        self._by_warps = by_warps
        self._rows = lw.shared(dtype, (2, senders, words))
        self._full = lw.Barrier(1, 2)

    def turn(self, number: lw.Value) -> Turn:
        return Turn(number, self._by_warps, self._rows[number % 2], self._full[number % 2])
