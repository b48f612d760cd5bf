"""Reductions within a thread, a warp and a cluster."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar, cast

import lanewise as lw
from lanewise import nv
from lanewise.ops.common.cluster import AllGather, cluster_sync_relaxed

Values = TypeVar("Values", lw.Value, lw.Vector)
Summand = TypeVar("Summand")


def total(items: Iterable[Summand]) -> Summand:
    """`sum` of one or more, which a type checker knows to be no plain 0."""
    return cast(Summand, sum(cast("Iterable[lw.Value]", items)))


def butterfly(values: Values, combine: Callable[[Values, Values], Values], lanes: int) -> Values:
    """Over each aligned run of `lanes`, a power of two. They all get the same result, if `combine` commutes."""
    for i in range(lanes.bit_length() - 1):
        values = combine(values, lw.shuffle_xor(values, 1 << i))
    return values


def warp_sum(values: Values) -> Values:
    return butterfly(values, operator.add, lw.warp.size)


def warp_any(flags: lw.Vector) -> lw.Value:
    """Whether any flag of any lane is set."""
    return nv.vote_sync(functools.reduce(operator.or_, flags), mode="any")


class ClusterReduce:
    """Sums of up to four tiles over the cluster, turn after turn. Every warp sends its own."""

    def __init__(self, count: int) -> None:
        self._width = 4 if count == 3 else count  # as `st.async` takes them
        self._gather = AllGather(lw.f32, self._width, by_warps=True)
        self._turn = lw.local(lw.u32, 1)
        self._turn[0] = 0
        cluster_sync_relaxed()

    @lw.device
    def sums(self, tiles: Sequence[lw.Tile]) -> lw.Vector:
        number = self._turn[0]
        self._turn[0] = number + 1
        turn = self._gather.turn(number)
        own_sums = warp_sum(lw.vector(sum(tile.regs) for tile in tiles))
        if len(tiles) < self._width:
            own_sums = lw.vector([own_sums, 0.0])
        turn.expect()
        lw.warp.sync()
        turn.send(own_sums)
        partials = turn.wait(scope="cluster")
        warps = (first + lw.lane_idx for first in lw.unroll(0, len(partials), lw.warp.size))
        return warp_sum(total(partials[warp].load(mask=warp < len(partials))[: len(tiles)] for warp in warps))
