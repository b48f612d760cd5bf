"""Which head, which block of queries and which split of the keys each piece of work is, and who takes it."""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise.ops.common.divisor import Divisor
from lanewise.ops.common.structs import pack

_BAND_WAVES = 2  # more even out the end better, but their K and V leave L2


def unsigned_divmod(number: lw.Scalar, size: lw.Scalar) -> tuple[lw.Scalar, lw.Scalar]:
    """`divmod` with the promises that make it one unsigned division."""
    lw.assume((number >= 0) & (size > 0))
    return number // size, number % size


class Work(NamedTuple):
    batch: lw.Scalar
    head: lw.Scalar
    q_block: lw.Scalar
    split: lw.Scalar


class Schedule(NamedTuple):
    """Work goes head by head, so that the blocks that run together find K and V in L2."""

    heads: int  # of all batches
    heads_per_batch: Divisor
    first_q_block: int
    q_blocks: Divisor
    splits: Divisor | None
    band: int | None  # if later queries cost more: heads that are worked on together
    chosen: lw.Tensor | None  # if only some heads are wanted: how many, and then their numbers
    counter: lw.Tensor | None  # if the work is uneven: a zero, from which blocks take their next

    @classmethod
    def of(
        cls,
        out: lw.Array,
        q_blocks: range,
        clusters: int,
        *,
        splits: int = 1,
        is_causal: bool = False,
        is_uneven: bool = False,
        chosen: lw.Array | None = None,
    ) -> Schedule:
        """For a result of [batch, head, ...], of which so many `clusters` work at once."""
        batch, heads = out.shape[0] // splits, out.shape[1]
        has_counter = is_uneven and batch * heads * len(q_blocks) * splits > clusters
        return pack(
            cls,
            heads=batch * heads,
            heads_per_batch=Divisor.of(heads),
            first_q_block=q_blocks.start,
            q_blocks=Divisor.of(len(q_blocks)),
            splits=Divisor.of(splits) if splits > 1 else None,
            band=lw.cdiv(_BAND_WAVES * clusters, len(q_blocks)) if is_causal else None,
            chosen=chosen,
            counter=lw.zeros(1, lw.i32, like=out) if has_counter else None,
        )

    def head_count(self) -> lw.Scalar:
        """In a kernel, after its `pdl.wait()`."""
        return self.heads if self.chosen is None else lw.shuffle(self.chosen[0], 0)

    def length(self, heads: lw.Scalar) -> lw.Scalar:
        return heads * self.q_blocks.value * (1 if self.splits is None else self.splits.value)

    def _longest_first(self, index: lw.Scalar, heads: lw.Scalar, band: int) -> tuple[lw.Scalar, lw.Scalar]:
        """Each band of heads goes from late queries to early ones. The last band is a whole one."""
        q_blocks = self.q_blocks.value
        bands, within = unsigned_divmod(heads * q_blocks - 1 - index, band * q_blocks)
        q_block, head = unsigned_divmod(within, lw.minimum(band, heads - bands * band))
        return bands * band + head, q_block

    def locate(self, index: lw.Scalar, heads: lw.Scalar) -> Work:
        split: lw.Scalar = 0
        head: lw.Scalar
        q_block: lw.Scalar
        if self.splits is not None:
            index, split = self.splits.divmod(index)
        if self.band is None:
            head, q_block = self.q_blocks.divmod(index)
        else:
            head, q_block = self._longest_first(index, heads, self.band)
        if self.chosen is not None:
            head = lw.shuffle(self.chosen[1 + head], 0)
        return Work(*self.heads_per_batch.divmod(head), self.first_q_block + q_block, split)


class WorkQueue:
    """The indices of a persistent cluster's work. All threads make it, and then sync.

    With a `counter`, one warp draws each index and hands it to the `readers`; the cluster is then a single block.
    """

    def __init__(self, schedule: Schedule, readers: lw.Group) -> None:
        self._counter = schedule.counter
        if self._counter is not None:
            self._indices = lw.shared(lw.i32, 2)
            self._pipeline = lw.Pipeline(2, readers)

    def first(self) -> lw.Value:
        return lw.i32(lw.cluster.index)

    @lw.device
    def after(self, index: lw.Value, is_drawing: bool = False) -> lw.Value:
        clusters = lw.i32(lw.cluster.count)
        if self._counter is None:
            return index + clusters
        if is_drawing:
            drawn = lw.i32(0)
            if lw.warp.leader:
                drawn = clusters + lw.atomic_add(self._counter, 0, 1)
            stage, full = self._pipeline.acquire()
            drawn = lw.shuffle(drawn, 0)
            if lw.warp.leader:
                self._indices[stage] = drawn
                full.arrive()
            return drawn
        following = lw.shuffle(self._indices[self._pipeline.wait()], 0)
        self._pipeline.release()
        return following
