"""The two warpgroups that make dK and dV on Hopper, and hand dS to the one that makes dQ.

Scores are keys by queries, so P and dS feed dV and dK from registers. P is rounded to 16 bits before dP is begun. The
two then need only one accumulator between them, and that spares the registers for a third warpgroup.
"""

from __future__ import annotations

import math
from typing import NamedTuple, cast

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.arguments import store_rows
from lanewise.ops.attention.backward.arguments import DELTA, LSE, ScoreTile
from lanewise.ops.attention.backward.hopper_stages import Stages
from lanewise.ops.attention.backward.hopper_steps import Step, StepQueue, Work, arrive_as_warp, release
from lanewise.ops.attention.config import CHANNEL_STEP, WARPGROUP_M

_WIDEST_MMA = 192  # whose accumulator fits the registers that a thread starts with, as the assembler demands
_QUERIES_AT_ONCE = 32  # where a mask's values or dropout's bits need registers beside the scores
_F16_GAIN = 2.0**14  # of the weights, or those of long sequences would lose bits as subnormal numbers


class Visit(NamedTuple):
    """A step, and the stages that hold its operands."""

    work: Work
    step: Step
    stage: lw.Value
    k_stage: lw.Value
    is_first: lw.Scalar  # of the work
    is_last: lw.Scalar


class Gradient:
    """dK or dV of a warpgroup's keys, to be stored times `factor`."""

    def __init__(
        self, stages: Stages, warpgroup: lw.Group, dim: int, factor: lw.Scalar, result: lw.Tensor | lw.TensorMap
    ) -> None:
        self.width = dim if dim <= _WIDEST_MMA else dim // 2
        self.parts = [stages.accumulator(warpgroup, self.width) for _ in range(dim // self.width)]
        self.factor = factor
        self.result = cast(lw.Tensor, result)

    def clear(self) -> None:
        for acc in self.parts:
            acc.store(0)

    def start_adding(self, a: lw.Tile, b: lw.Tensor) -> None:
        for j, acc in enumerate(self.parts):
            lw.mma(acc, a, b.tile((b.shape[0], self.width), (0, j)))

    def store(self, work: Work, key_block: lw.Scalar) -> None:
        for j, acc in enumerate(self.parts):
            own = self.result[work.batch, work.split_head].tile(acc.shape, (key_block, j))
            store_rows(acc.load(), self.factor, own, 0)


class Consumer:
    """A warpgroup with 64 keys. Subclasses say which of their gradients it makes."""

    def __init__(self, stages: Stages, warpgroup: lw.Group, own_keys: lw.Scalar) -> None:
        self.stages = stages
        self.args = stages.args
        self.config = stages.config
        self.warpgroup = warpgroup
        self.own_keys = own_keys  # which 64 of the block's
        self.dtype = stages.q.dtype
        self.gain = _F16_GAIN if self.dtype is lw.f16 else 1.0
        self.v_stage = lw.local(lw.i32, 1)
        self.v_stage[0] = 0
        self.gradients: list[Gradient] = []

    def new_grad_k(self) -> Gradient:
        return Gradient(self.stages, self.warpgroup, self.config.qk_dim, self.args.scale, self.args.grad_k)

    def new_grad_v(self) -> Gradient:
        factor = 1.0 if self.args.dropout is None else self.args.dropout.factor
        return Gradient(self.stages, self.warpgroup, self.config.v_dim, factor / self.gain, self.args.grad_v)

    def own(self, matrix: lw.Tensor) -> lw.Tensor:
        return matrix.tile((WARPGROUP_M, matrix.shape[1]), (self.own_keys, 0))

    def key_block(self, work: Work) -> lw.Scalar:
        return work.key_block * (self.config.block_n // WARPGROUP_M) + self.own_keys

    def start_product(self, keys: lw.Tensor, stage: lw.Value, queries: lw.Tensor) -> lw.Accumulator:
        """The stage is pinned, or its descriptors are all kept in registers."""
        acc = self.stages.accumulator(self.warpgroup, self.config.block_m)
        dim = queries.shape[1]
        width = dim if dim <= _WIDEST_MMA else CHANNEL_STEP  # uniform registers hold no more descriptors at once
        own = keys[nv.pin(stage)]
        for j in range(dim // width):
            a = own.tile((WARPGROUP_M, width), (self.own_keys, j))
            lw.mma(acc, a, queries.tile((self.config.block_m, width), (0, j)).T, accumulate=j > 0, fence=j == 0)
        return acc

    def _weights_of(self, scores: lw.Tile, visit: Visit, part: int) -> lw.Vector:
        """Of one of the equal parts of the step's queries."""
        args = self.args
        queries = scores.shape[1]
        query_block = visit.step.query_block * (self.config.block_m // queries) + part
        place = ScoreTile(visit.work.batch, visit.step.head, self.key_block(visit.work), query_block)
        logits = args.masked_logits(scores, place, visit.step.is_masked)
        lse = self.warpgroup.load(self.stages.rows[visit.stage, LSE].tile(queries, part), logits)
        shift = -lse if self.gain == 1 else math.log2(self.gain) - lse
        weights = lw.exp2(lw.fma(logits, args.softmax_scale, shift), fast=True)
        if args.dropout is not None:
            weights = lw.where(args.kept(weights, place), weights, -weights)
        rounded = nv.pin(self.dtype(weights).regs)
        nv.schedule_barrier()  # or the assembler starts on what follows while these scores still hold their registers
        return rounded

    def weights(self, visit: Visit) -> lw.Tile:
        """P times the gain. Those that dropout leaves out are negated, so that its flags take no registers."""
        acc = self.start_product(self.stages.k, visit.k_stage, self.stages.q[visit.stage])
        nv.wgmma_wait_group(0)
        is_light = self.args.key_mask.attn_mask is None and self.args.dropout is None
        queries = self.config.block_m if is_light else _QUERIES_AT_ONCE
        parts = [acc.load().tile((WARPGROUP_M, queries), (0, j)) for j in range(self.config.block_m // queries)]
        regs = [self._weights_of(scores, visit, j) for j, scores in enumerate(parts)]
        return lw.Tile(lw.vector(regs), acc.layout, self.warpgroup)

    def start_grad_v(self, grad_v: Gradient, weights: lw.Tile, visit: Visit) -> None:
        kept = weights if self.args.dropout is None else lw.maximum(weights, 0)
        grad_v.start_adding(kept, self.stages.grad_out[visit.stage])

    @lw.device
    def await_v(self, visit: Visit) -> lw.Value:
        if visit.is_first:
            self.v_stage[0] = self.stages.v_pipeline.wait()
        return self.v_stage[0]

    @lw.device
    def release_v(self, visit: Visit) -> None:
        if visit.is_last:
            release(self.stages.v_pipeline)

    def start_grad_weights(self, visit: Visit) -> lw.Accumulator:
        return self.start_product(self.stages.v, self.await_v(visit), self.stages.grad_out[visit.stage])

    def grad_scores(self, weights: lw.Tile, grad_weights: lw.Tile, visit: Visit) -> lw.Tile:
        weights = lw.f32(weights)
        if self.args.dropout is not None:
            grad_weights = self.args.dropout.applied(grad_weights, weights > 0)
            weights = abs(weights)
        delta = self.warpgroup.load(self.stages.rows[visit.stage, DELTA], grad_weights)
        if self.gain == 1:
            return self.dtype(weights * (grad_weights - delta))
        return self.dtype(weights * lw.fma(grad_weights, 1 / self.gain, delta * (-1 / self.gain)))

    def visit(self, visit: Visit) -> None:
        """It leaves its last MMAs running."""
        raise NotImplementedError

    @lw.device
    def run(self, queue: StepQueue) -> None:
        stages = self.stages
        work = queue.next_work()
        while work.steps > 0:
            for gradient in self.gradients:
                gradient.clear()
            k_stage = stages.k_pipeline.wait()
            for i in range(work.steps):
                step = queue.next_step()
                stage = stages.q_pipeline.wait()
                self.visit(Visit(work, step, stage, k_stage, i == 0, i == work.steps - 1))
                nv.wgmma_wait_group(0)
                stages.q_pipeline.release()
            stages.k_pipeline.release()
            for gradient in self.gradients:
                gradient.store(work, self.key_block(work))
            work = queue.next_work()


class WholeConsumer(Consumer):
    def __init__(self, stages: Stages, warpgroup: lw.Group, own_keys: lw.Scalar) -> None:
        super().__init__(stages, warpgroup, own_keys)
        self.grad_v = self.new_grad_v()
        self.grad_k = self.new_grad_k()
        self.gradients = [self.grad_v, self.grad_k]

    def visit(self, visit: Visit) -> None:
        stages = self.stages
        delays_grad_v = self.args.dropout is not None  # then dV's operand is a copy, with no room beside dP
        weights = self.weights(visit)
        grad_weights = self.start_grad_weights(visit)
        if not delays_grad_v:
            self.start_grad_v(self.grad_v, weights, visit)
        nv.wgmma_wait_group(0 if delays_grad_v else 1)
        self.release_v(visit)
        grad_scores = self.grad_scores(weights, grad_weights.load(), visit)
        stage, full = stages.score_pipeline.acquire()
        grad_scores.store(self.own(stages.grad_scores[stage]))
        if delays_grad_v:
            self.start_grad_v(self.grad_v, weights, visit)
        self.grad_k.start_adding(grad_scores, stages.q[visit.stage])
        nv.fence_proxy_async("shared")
        arrive_as_warp(full)


# A wide head's dK or dV alone fills a warpgroup's registers. So both take the same keys, and P passes from one to the
# other in the place that dS then takes.


class ValueConsumer(Consumer):
    def __init__(self, stages: Stages, warpgroup: lw.Group, handover: lw.Pipeline) -> None:
        super().__init__(stages, warpgroup, 0)
        self.handover = handover
        self.grad_v = self.new_grad_v()
        self.gradients = [self.grad_v]

    def visit(self, visit: Visit) -> None:
        weights = self.weights(visit)
        stage, _ = self.stages.score_pipeline.acquire()
        weights.store(self.stages.grad_scores[stage])
        arrive_as_warp(self.handover.acquire()[1])
        self.start_grad_v(self.grad_v, weights, visit)


class KeyConsumer(Consumer):
    def __init__(self, stages: Stages, warpgroup: lw.Group, handover: lw.Pipeline) -> None:
        super().__init__(stages, warpgroup, 0)
        self.handover = handover
        self.grad_k = self.new_grad_k()
        self.gradients = [self.grad_k]

    def visit(self, visit: Visit) -> None:
        stages = self.stages
        grad_weights = self.start_grad_weights(visit)
        nv.wgmma_wait_group(0)
        self.release_v(visit)
        stage = self.handover.wait()
        weights = self.warpgroup.load(stages.grad_scores[stage], grad_weights.layout)
        self.handover.release()
        grad_scores = self.grad_scores(weights, grad_weights.load(), visit)
        grad_scores.store(stages.grad_scores[stage])
        self.grad_k.start_adding(grad_scores, stages.q[visit.stage])
        nv.fence_proxy_async("shared")
        arrive_as_warp(stages.score_pipeline.full[stage])
