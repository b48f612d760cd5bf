"""The merge of attention's partial results: over a block's warps, and then over the blocks that split the keys.

A *part* is four f32: two adjacent channels of a head's weighted sum of values, its largest logit, and its sum of
weights. That is one `st.async`, and merges with no other data. A block's parts are numbered by head and then channel.
"""

from __future__ import annotations

from collections.abc import Sequence

import lanewise as lw
from lanewise import nv
from lanewise.ops.common import pdl
from lanewise.ops.common.cluster import cluster_sync_relaxed
from lanewise.ops.common.reduce import total

PART = 4
PAIR = 2
_MERGE_THREADS = 128


@lw.device
def merged(parts: Sequence[lw.Vector]) -> lw.Vector:
    maxima = lw.vector(part[2] for part in parts)
    largest = max(maxima)
    factors = lw.exp2(maxima - largest, fast=True)
    sums = total(part[[0, 1, 3]] * factor for part, factor in zip(parts, factors, strict=True))
    return lw.vector([sums[:PAIR], largest, sums[PAIR]])


def store_result(part: lw.Vector, head: lw.Tensor, pair: lw.Scalar) -> None:
    head[pair * PAIR : pair * PAIR + PAIR].store(part[:PAIR] * lw.divide(1.0, part[3], fast=True))


class Inbox:
    """Each block of a cluster finishes an equal share of the parts, which the others put in its shared memory."""

    def __init__(self, parts: int) -> None:
        self.share = parts // lw.cluster.blocks
        self._parts = lw.shared(lw.f32, (lw.cluster.blocks, self.share, PART))
        self._full = lw.Barrier(1)

    @lw.device
    def open(self) -> None:
        if lw.block.leader:
            self._full.arrive(expect_tx=self._parts.nbytes)
        cluster_sync_relaxed()

    def send(self, part: lw.Vector, number: lw.Scalar) -> None:
        owner, place = divmod(number, self.share)
        nv.st_async(nv.mapa(self._parts[lw.cluster_rank, place], owner), part, nv.mapa(self._full.cell, owner))

    def receive(self, place: lw.Scalar) -> lw.Vector:
        self._full.wait(0)
        return merged([self._parts[block, place].load() for block in range(lw.cluster.blocks)])


@lw.kernel
def merge_parts(parts: lw.Tensor, out: lw.Tensor, *, SPLITS: lw.Const) -> None:
    """For chips without clusters. `parts` is [batch, head, split, pair, PART], and a block takes a head."""
    batch, head = divmod(lw.block_idx.x, out.shape[1])
    pair = lw.block.rank
    pdl.wait_and_launch_dependents()
    if pair < parts.shape[3]:
        own = [parts[batch, head, split, pair, :PART].tile(PART, 0).load() for split in lw.unroll(SPLITS)]
        store_result(merged(own), out[batch, head], pair)


def merge(parts: lw.Array, out: lw.Array) -> None:
    launch = pdl.launch(merge_parts, lw.target_of(out), out.shape[0] * out.shape[1], _MERGE_THREADS)
    launch(parts, out, SPLITS=parts.shape[2])
