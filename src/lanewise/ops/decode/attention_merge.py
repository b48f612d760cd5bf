"""The merge of attention's partial results: over a block's warps, and then over the blocks that split the keys.

A *part* is four f32: two adjacent channels of a head's weighted sum of values, its largest logit, and its sum of
weights. That is one `st.async`, and merges with no other data. A block's parts are numbered by head and then channel.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import lanewise as lw
from lanewise import nv
from lanewise.ops.common import pdl
from lanewise.ops.common.cluster import cluster_sync_relaxed
from lanewise.ops.common.reduce import total

PART = 4
PAIR = 2
_ROW_TAIL = 4  # floats after a head's values, which hold its two statistics and prevent bank conflicts
_MERGE_THREADS = 128


@lw.device
def _merged(parts: Sequence[lw.Vector]) -> lw.Vector:
    maxima = lw.vector(part[2] for part in parts)
    largest = max(maxima)
    factors = lw.exp2(maxima - largest, fast=True)
    sums = total(part[[0, 1, 3]] * factor for part, factor in zip(parts, factors, strict=True))
    return lw.vector([sums[:PAIR], largest, sums[PAIR]])


def _store_result(part: lw.Vector, head: lw.Tensor, pair: lw.Scalar) -> None:
    head[pair * PAIR : pair * PAIR + PAIR].store(part[:PAIR] * lw.divide(1.0, part[3], fast=True))


class Partial(NamedTuple):
    """A warp's result, with a row for each head."""

    values: lw.Tile
    largest: lw.Tile
    weight: lw.Tile


class Merge:
    """Each block of a cluster finishes an equal share of the parts, which the others put in its inbox."""

    def __init__(self, heads: int, head_dim: int) -> None:
        self._pairs = head_dim // PAIR
        self._count = heads * self._pairs
        self._share = self._count // lw.cluster.blocks
        if lw.cluster.blocks > 1:
            self._inbox = lw.shared(lw.f32, (lw.cluster.blocks, self._share, PART))
            self._full = lw.Barrier(1)

    @lw.device
    def open(self) -> None:
        if lw.cluster.blocks > 1:
            if lw.block.leader:
                self._full.arrive(expect_tx=self._inbox.nbytes)
            cluster_sync_relaxed()

    def _send(self, part: lw.Vector, number: lw.Scalar) -> None:
        owner, place = divmod(number, self._share)
        nv.st_async(nv.mapa(self._inbox[lw.cluster_rank, place], owner), part, nv.mapa(self._full.cell, owner))

    @lw.device
    def _receive(self, out: lw.Tensor) -> None:
        for place in range(lw.block.rank, self._share, lw.block.size):
            head, pair = divmod(lw.cluster_rank * self._share + place, self._pairs)
            self._full.wait(0)
            _store_result(_merged([of_block[place].load() for of_block in self._inbox]), out[head], pair)

    @lw.device
    def finish(self, partial: Partial, scratch: lw.Tensor, out: lw.Tensor, parts: lw.Tensor | None) -> None:
        """`scratch` has a piece for each warp to use. With `parts`, the block's go there in place of `out`."""
        rows, head_dim = partial.values.shape
        floats = scratch.reshape(lw.warp.count, -1).view(lw.f32)
        of_warps = floats[:, : rows * (head_dim + _ROW_TAIL)].reshape(lw.warp.count, rows, -1)
        values, statistics = of_warps[..., :head_dim], of_warps[..., head_dim : head_dim + 2]
        partial.values.store(values[lw.warp_idx])
        partial.largest.store(statistics[lw.warp_idx, :, :1])
        partial.weight.store(statistics[lw.warp_idx, :, 1:])
        lw.block.sync()

        def part_of(warp: int, head: lw.Scalar, pair: lw.Scalar) -> lw.Vector:
            return lw.vector([values[warp, head].tile(PAIR, pair).load(), statistics[warp, head].load()])

        for number in range(lw.block.rank, self._count, lw.block.size):
            head, pair = divmod(number, self._pairs)
            part = _merged([part_of(warp, head, pair) for warp in lw.unroll(lw.warp.count)])
            if lw.cluster.blocks > 1:
                self._send(part, number)
            elif parts is not None:
                parts[head, pair].tile(PART, 0).store(part)
            else:
                _store_result(part, out[head], pair)
        if lw.cluster.blocks > 1:
            self._receive(out)


@lw.kernel
def merge_parts(parts: lw.Tensor, out: lw.Tensor, *, SPLITS: lw.Const) -> None:
    """For chips without clusters. `parts` is [batch, head, split, pair, PART], and a block takes a head."""
    batch, head = divmod(lw.block_idx.x, out.shape[1])
    pair = lw.block.rank
    pdl.wait_and_launch_dependents()
    if pair < parts.shape[3]:
        own = [parts[batch, head, split, pair].tile(PART, 0).load() for split in lw.unroll(SPLITS)]
        _store_result(_merged(own), out[batch, head], pair)


def launch_merge(parts: lw.Array, out: lw.Array) -> None:
    launch = pdl.launch(merge_parts, lw.target_of(out), out.shape[0] * out.shape[1], _MERGE_THREADS)
    launch(parts, out, SPLITS=parts.shape[2])
