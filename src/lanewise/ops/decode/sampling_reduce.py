"""Reductions of a few words over a cluster, any number of times, without the fences of the cluster's barrier."""

from __future__ import annotations

from collections.abc import Callable

import lanewise as lw
from lanewise.ops.common.cluster import AllGather
from lanewise.ops.common.reduce import butterfly

_WORDS = 4

Combine = Callable[[lw.Vector, lw.Vector], lw.Vector]


class AllReduce:
    """Over each warp, each block, and then the blocks, all in powers of two. The cluster syncs after making it."""

    def __init__(self) -> None:
        self._of_warps = lw.shared(lw.u32, (2, lw.warp.count, _WORDS))
        self._turn = lw.local(lw.i32, 1)
        self._turn[0] = 0
        if lw.cluster.blocks > 1:
            self._gather = AllGather(lw.u32, _WORDS, by_warps=False)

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
        exchange = self._gather.turn(turn)
        if lw.warp_idx == 0:
            own = padded(gathered(of_warps))
            exchange.expect()
            exchange.send(own)
        return gathered(exchange.wait())
