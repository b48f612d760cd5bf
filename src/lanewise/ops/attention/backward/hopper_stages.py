"""The operands of the Hopper backward kernel in shared memory, and the warp that loads them."""

from __future__ import annotations

from typing import cast

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.backward.arguments import DELTA, LSE, BackwardArgs
from lanewise.ops.attention.backward.hopper_config import SCORE_STAGES, BackwardConfig
from lanewise.ops.attention.backward.hopper_steps import Step, StepQueue, Work, rejoin
from lanewise.ops.attention.config import WARPGROUP_M
from lanewise.ops.common.divisor import Divisor

ADDERS = 4, 8  # ranges of warps
CONSUMERS = 8, 16
SECOND_CONSUMER = 12, 16


class Stages:
    """All threads make it, and then sync."""

    def __init__(self, args: BackwardArgs, config: BackwardConfig) -> None:
        self.args = args
        self.config = config

        def swizzled(*shape: int) -> lw.Tensor:
            return lw.shared(args.q.dtype, shape, swizzle=128)

        self.k = swizzled(config.k_stages, config.block_n, config.qk_dim)
        self.v = swizzled(config.v_stages, config.block_n, config.v_dim)
        self.q = swizzled(config.stages, config.block_m, config.qk_dim)
        self.grad_out = swizzled(config.stages, config.block_m, config.v_dim)
        self.grad_scores = swizzled(SCORE_STAGES, config.block_n, config.block_m)
        self.rows = lw.shared(lw.f32, (config.stages, 2, config.block_m))
        adders, consumers = lw.warps(*ADDERS), lw.warps(*CONSUMERS)
        v_readers = lw.warps(*SECOND_CONSUMER) if config.shares_keys else consumers
        self.k_pipeline = lw.Pipeline(config.k_stages, lw.warps(ADDERS[0], CONSUMERS[1]))
        self.v_pipeline = lw.Pipeline(config.v_stages, v_readers)
        self.q_pipeline = lw.Pipeline(config.stages, consumers)  # with dO and the rows
        self.score_pipeline = lw.Pipeline(SCORE_STAGES, adders, writers=v_readers.size // lw.warp.size)

    def accumulator(self, warpgroup: lw.Group, columns: int) -> lw.Accumulator:
        return lw.Accumulator(warpgroup, lw.f32, (WARPGROUP_M, columns), using=nv.wgmma_mma_async, inputs=self.q.dtype)

    @lw.device
    def _load_keys(
        self, source: lw.Tensor | lw.TensorMap, index: tuple[lw.Scalar, ...], stages: lw.Tensor, pipeline: lw.Pipeline
    ) -> None:
        stage, full = pipeline.acquire()
        if nv.elect_sync():
            full.arrive(expect_tx=stages[0].nbytes)
            lw.copy(cast(lw.TensorMap, source).box(*index, 0), stages[stage], barrier=full, cache_hint="evict_first")
        rejoin()

    @lw.device
    def _load_queries(self, work: Work, step: Step) -> None:
        args, block_m = self.args, self.config.block_m
        stage, full = self.q_pipeline.acquire()
        if nv.elect_sync():
            full.arrive(expect_tx=self.q[0].nbytes + self.grad_out[0].nbytes + self.rows[0].nbytes)
            for source, stages in ((args.q, self.q), (args.grad_out, self.grad_out)):
                box = cast(lw.TensorMap, source).box(work.batch, step.head, step.query_block, 0)
                lw.copy(box, stages[stage], barrier=full)
            first = step.query_block * block_m
            for plane in (LSE, DELTA):
                rows = args.rows[work.batch, step.head, plane, first : first + block_m]
                lw.copy(rows, self.rows[stage, plane], barrier=full, using=nv.cp_async_bulk)
        rejoin()

    @lw.device
    def load(self, queue: StepQueue, splits: Divisor) -> None:
        """V comes after the first queries, since it has the longest wait for a free stage."""
        work = queue.next_work()
        while work.steps > 0:
            keys = work.batch, splits.divmod(work.split_head)[0], work.key_block
            self._load_keys(self.args.k, keys, self.k, self.k_pipeline)
            for i in range(work.steps):
                self._load_queries(work, queue.next_step())
                if i == work.steps - 1:
                    queue.ask_for_work()
                if i == 0:
                    self._load_keys(self.args.v, keys, self.v, self.v_pipeline)
            work = queue.next_work()
