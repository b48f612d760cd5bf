"""Reductions of a few words over a cluster, any number of times, without the fences of the cluster's barrier."""

from __future__ import annotations

from collections.abc import Callable

import lanewise as lw
from lanewise import nv
from lanewise.ops.common.reduce import butterfly

_WORDS = 4

Combine = Callable[[lw.Vector, lw.Vector], lw.Vector]


class AllReduce:
    """Over each warp, then each block, and then the blocks, whose numbers are powers of two.

    The cluster syncs after making it. Two buffers alternate: a block that sends for turn `i + 2` has heard from every
    block for turn `i + 1`, so they have all read turn `i`.
    """

    def __init__(self) -> None:
        self._of_warps = lw.shared(lw.u32, (2, lw.warp.count, _WORDS))
        self._turn = lw.local(lw.i32, 1)
        self._turn[0] = 0
        if lw.cluster.blocks > 1:
            self._of_blocks = lw.shared(lw.u32, (2, lw.cluster.blocks, _WORDS))
            self._full = lw.Barrier(1, 2)

    @lw.device
    def __call__(self, values: lw.Vector, combine: Combine) -> lw.Vector:
        """Every thread gets the same result, if `combine` commutes."""
        turn = self._turn[0]
        self._turn[0] = turn + 1

        def padded(own: lw.Vector) -> lw.Vector:
            return lw.vector([own.view(lw.u32), *[0] * (_WORDS - len(own))])

        def gathered(cells: lw.Tensor) -> lw.Vector:
            own = cells[lw.lane_idx % len(cells)].load()[: len(values)].view(values.dtype)
            return butterfly(own, combine, len(cells))

        of_warps = self._of_warps[turn % 2]
        of_warps[lw.warp_idx].store(padded(butterfly(values, combine, lw.warp.size)), mask=lw.warp.leader)
        lw.block.sync()
        if lw.cluster.blocks == 1:
            return gathered(of_warps)
        of_blocks, full = self._of_blocks[turn % 2], self._full[turn % 2]
        if lw.warp_idx == 0:
            own = padded(gathered(of_warps))
            if lw.block.leader:
                full.arrive(expect_tx=of_blocks.nbytes)
            if lw.lane_idx < lw.cluster.blocks:  # each lane sends to one block
                nv.st_async(nv.mapa(of_blocks[lw.cluster_rank], lw.lane_idx), own, nv.mapa(full.cell, lw.lane_idx))
        full.wait(turn // 2 % 2)
        return gathered(of_blocks)
