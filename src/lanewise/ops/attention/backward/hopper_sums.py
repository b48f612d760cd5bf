"""dQ on Hopper: each visitor of a block of queries adds its part in turn, through L2.

The first visitor stores its part, and the last one starts from the sum and writes the gradient. So no kernel clears the
f32 sums or converts them, they seldom reach main memory, and the bits always repeat. One warp waits for each turn and
another passes it on, which keeps the latency of global memory away from the MMAs.
"""

from __future__ import annotations

from typing import NamedTuple, cast

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.arguments import store_rows
from lanewise.ops.attention.backward.hopper_config import PIECE
from lanewise.ops.attention.backward.hopper_stages import ADDERS, Stages
from lanewise.ops.attention.backward.hopper_steps import Step, StepQueue, Work, arrive_as_warp, rejoin, release

_LINE = 32  # elements in a line of L2


class Sums(NamedTuple):
    """By [batch, head, block of queries]."""

    partial: lw.Tensor  # f32 [..., piece, element], in the order of the accumulator's registers
    turns: lw.Unaligned  # zeros at first: how many visitors have added theirs

    def piece(self, work: Work, step: Step, index: lw.Scalar) -> lw.Tensor:
        return self.partial[work.batch, step.head, step.query_block, index, : PIECE * PIECE]

    def turn(self, work: Work, step: Step) -> lw.Tensor:
        return self.turns.at(work.batch, step.head, step.query_block)


@lw.asm("discard.global.L2 [$line], 128;", effects={"line": lw.Access("write", "global")})
def _discard(line: lw.Tensor[lw.f32, _LINE]) -> None:  # type: ignore[type-arg, valid-type]
    """Drop a line from L2 without writing it back, which leaves its contents undefined."""
    line[...] = float("nan")


def _share(piece: lw.Tensor, group: lw.Group) -> lw.Tensor:
    """A thread's runs of 16 bytes."""
    return piece.reshape(-1, group.size, 4)[:, group.rank]


class Adders:
    """The warpgroup that makes dQ = dS K, and its two helping warps. All threads make it, and then sync."""

    def __init__(self, sums: Sums, stages: Stages, passer: lw.Group) -> None:
        self.sums = sums
        self.stages = stages
        self.config = config = stages.config
        self.warpgroup = lw.warps(*ADDERS)
        self.granted = lw.Pipeline(2, self.warpgroup)
        self.added = lw.Pipeline(2, passer, writers=4)
        self.sum_stages = lw.shared(lw.f32, (config.sum_stages, PIECE * PIECE))
        self.sum_pipeline = lw.Pipeline(config.sum_stages, self.warpgroup, writers=lw.warp.size)

    @lw.device
    def _fetch(self, work: Work, step: Step) -> None:
        """Not by TMA, before which every writer would need a proxy fence."""
        for piece in range(self.config.pieces):
            stage, full = self.sum_pipeline.acquire()
            source, target = (_share(x, lw.warp) for x in (self.sums.piece(work, step, piece), self.sum_stages[stage]))
            lw.copy(source, target, using=nv.cp_async)
            nv.cp_async_mbarrier_arrive(full, noinc=True)

    @lw.device
    def await_turns(self, queue: StepQueue) -> None:
        """For a last visit, it then fetches the sum."""
        work = queue.next_work()
        while work.steps > 0:
            for _ in range(work.steps):
                step = queue.next_step()
                while step.turn > 0 and lw.shuffle(nv.ld(self.sums.turn(work, step), order="acquire"), 0) < step.turn:
                    pass
                arrive_as_warp(self.granted.acquire()[1])
                if step.fetches_sum:
                    self._fetch(work, step)
            work = queue.next_work()

    @lw.device
    def pass_turns(self, queue: StepQueue) -> None:
        work = queue.next_work()
        while work.steps > 0:
            for _ in range(work.steps):
                step = queue.next_step()
                if not step.is_last_visit:
                    self.added.wait()
                    release(self.added)
                    if lw.warp.leader:
                        nv.red(self.sums.turn(work, step), 1, op="add", order="release")
                    rejoin()
            work = queue.next_work()

    @lw.device
    def _start(self, step: Step) -> lw.Accumulator:
        acc = self.stages.accumulator(self.warpgroup, PIECE)
        if step.fetches_sum:
            acc.cells.store(_share(self.sum_stages[self.sum_pipeline.wait()], self.warpgroup).load())
            release(self.sum_pipeline)
        else:
            acc.store(0)
        return acc

    @lw.device
    def _add(self, acc: lw.Accumulator, step: Step, partial: lw.Tensor) -> None:
        own = _share(partial, self.warpgroup)
        if step.turn == 0:
            own.store(acc.cells.load())
        else:
            for i in lw.unroll(len(own)):
                nv.red(own[i], acc.cells.tile(4, i).load(), op="add")

    def _finish(self, acc: lw.Accumulator, work: Work, step: Step, piece: lw.Scalar) -> None:
        args = self.stages.args
        i, j = self.config.place_of(piece)
        head = cast(lw.Tensor, args.grad_q)[nv.pin(work.batch), nv.pin(step.head)]
        store_rows(acc.load(), args.scale, head.tile((self.config.block_m, PIECE), (nv.pin(step.query_block), j)), i)
        rejoin()

    @lw.device
    def _visit(self, work: Work, step: Step, k_stage: lw.Value) -> None:
        """What is pinned would otherwise be worked out ahead of the loop, and there are no registers to keep it."""
        stages, config = self.stages, self.config
        shape = config.block_n, PIECE
        stage = stages.score_pipeline.wait()
        for piece in range(nv.pin(lw.i32(config.pieces))):
            i, j = config.place_of(piece)
            acc = self._start(step)
            grad_scores = stages.grad_scores[nv.pin(stage)].tile(shape, (0, i))
            lw.mma(acc, grad_scores.T, stages.k[nv.pin(k_stage)].tile(shape, (0, j)))
            nv.wgmma_wait_group(0)
            if piece == config.pieces - 1:
                release(stages.score_pipeline)
            if piece == 0:
                self.granted.wait()
                release(self.granted)
            if step.is_last_visit:
                if step.turn > 0:
                    _discard(self.sums.piece(work, step, piece).tile(_LINE, self.warpgroup.rank))
                self._finish(acc, work, step, piece)
            else:
                self._add(acc, step, self.sums.piece(work, step, piece))
        if not step.is_last_visit:
            arrive_as_warp(self.added.acquire()[1])

    @lw.device
    def run(self, queue: StepQueue) -> None:
        work = queue.next_work()
        while work.steps > 0:
            k_stage = self.stages.k_pipeline.wait()
            for _ in range(work.steps):
                self._visit(work, queue.next_step(), k_stage)
            release(self.stages.k_pipeline)
            work = queue.next_work()
