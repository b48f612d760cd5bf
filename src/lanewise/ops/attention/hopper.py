"""Exact attention on Hopper, in FlashAttention-3's manner: warp-specialised, with a pipeline each for Q, K and V.

A consumer warpgroup issues one block's QK together with the PV of the block before, and runs the softmax under that PV
and under the other warpgroups' MMAs. The kernel is persistent, and the pattern does not break between pieces of work:
the first QK of one goes with the last PV of the other. So short sequences keep the tensor cores busy too.
"""

from __future__ import annotations

from typing import NamedTuple, cast

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.arguments import AttentionArgs, Operand
from lanewise.ops.attention.config import CHANNEL_STEP, WARPGROUP_M, AttentionConfig, swizzled_channels
from lanewise.ops.attention.masks import KeyBlocks
from lanewise.ops.attention.schedule import Work, WorkQueue
from lanewise.ops.attention.softmax import OnlineSoftmax, rescale
from lanewise.ops.common import pdl, tma
from lanewise.ops.common.structs import on_host

_QK_WARP = 0
_V_WARP = 3  # next to the consumers, with which it reads the work queue
_FIRST_TURN_BARRIER = 12


class Pending(NamedTuple):
    """A block of keys whose PV is still to be issued."""

    softmax: OnlineSoftmax
    p: lw.Tile
    is_first: lw.Value  # of its piece of work


class Task(NamedTuple):
    """A consumer's piece of work."""

    work: Work
    row_block: lw.Value  # in warpgroups' worth of rows
    blocks: KeyBlocks
    unmasked: tuple[lw.Scalar, lw.Scalar]
    q: lw.Value | lw.Tile  # its stage, or itself in registers


class _Block:
    """A block's shared memory, and its producers."""

    def __init__(self, args: AttentionArgs, config: AttentionConfig) -> None:
        self.args = args
        self.config = config

        def stages(*shape: int) -> lw.Tensor:
            return lw.shared(args.q.data.dtype, shape, swizzle=2 * swizzled_channels(shape[-1]))

        self.q_stages = stages(config.q_stages, config.block_m, config.qk_dim)
        self.k_stages = stages(config.stages, config.block_n, config.qk_dim)
        self.v_stages = stages(config.stages, config.block_n, config.v_dim)
        self.consumers = lw.warps(4, 4 + 4 * config.consumers)
        self.q_pipeline = lw.Pipeline(config.q_stages, self.consumers)
        self.k_pipeline = lw.Pipeline(config.stages, self.consumers)
        self.v_pipeline = lw.Pipeline(config.stages, self.consumers)
        self.queue = WorkQueue(args.schedule, readers=lw.warps(_V_WARP, 4 + 4 * config.consumers))

    def locate(self, index: lw.Value, heads: lw.Scalar) -> tuple[Work, KeyBlocks]:
        schedule, config = self.args.schedule, self.config
        work = schedule.locate(index, heads)
        first_row = work.q_block * config.block_m
        return work, self.args.mask.key_blocks(work, first_row, config.block_m, config.block_n, schedule.splits)

    @lw.device
    def _load(self, operand: Operand, start: tuple[lw.Scalar, ...], stages: lw.Tensor, pipeline: lw.Pipeline) -> None:
        stage, full = pipeline.acquire()
        if nv.elect_sync():
            full.arrive(expect_tx=stages[0].nbytes)
            tma.load(cast(lw.TensorMap, operand.data), start, stages[stage], full)

    @lw.device
    def produce(self, heads: lw.Scalar, is_v: bool) -> None:
        """By a whole warp, so that its counters go in uniform registers."""
        args = self.args
        operand, stages, pipeline = (
            (args.v, self.v_stages, self.v_pipeline) if is_v else (args.k, self.k_stages, self.k_pipeline)
        )
        index = self.queue.first()
        while index < args.schedule.length(heads):
            work, blocks = self.locate(index, heads)
            if not is_v:
                q_start = *args.q.place(work), work.q_block * self.config.block_m, 0
                self._load(args.q, q_start, self.q_stages, self.q_pipeline)
            place = operand.place(work)
            for step in range(blocks.first, blocks.end):
                self._load(operand, (*place, blocks.block_at(step) * self.config.block_n, 0), stages, pipeline)
            index = self.queue.after(index, is_drawing=not is_v)


class _Consumer:
    def __init__(self, block: _Block) -> None:
        self.block = block
        self.args = block.args
        self.config = config = block.config
        self.warpgroup = block.consumers.split(128)
        self.index = lw.shuffle(self.warpgroup.index, 0)
        self.dtype = block.q_stages.dtype
        wgmma = nv.wgmma_mma_async
        self.qk = lw.Accumulator(self.warpgroup, lw.f32, (WARPGROUP_M, config.block_n), using=wgmma, inputs=self.dtype)
        self.pv = lw.Accumulator(self.warpgroup, lw.f32, (WARPGROUP_M, config.v_dim), using=wgmma, inputs=self.dtype)
        self.qk.store(0)  # NVRTC 12 serialises wgmma on registers that start undefined
        self.pv.store(0)

    def take_turn(self) -> None:
        if self.config.ping_pong:
            nv.bar_sync(_FIRST_TURN_BARRIER + self.index, 256)

    def pass_turn(self) -> None:
        if self.config.ping_pong:
            following = lw.where(self.index == self.config.consumers - 1, 0, self.index + 1)
            nv.bar_arrive(_FIRST_TURN_BARRIER + following, 256)

    def start_task(self, index: lw.Value, heads: lw.Scalar) -> Task:
        work, blocks = self.block.locate(index, heads)
        row_block = work.q_block * self.config.consumers + self.index
        unmasked = self.args.mask.unmasked_steps(blocks, row_block * WARPGROUP_M, WARPGROUP_M, self.config.block_n)
        stage = self.block.q_pipeline.wait()
        if not self.config.q_in_registers:
            return Task(work, row_block, blocks, unmasked, stage)
        own = self.block.q_stages[stage].tile((WARPGROUP_M, self.config.qk_dim), (self.index, 0))
        q = self.warpgroup.load(own, self.qk.a_layout(self.config.qk_dim))
        nv.fence_proxy_async("shared")
        self.block.q_pipeline.release()
        return Task(work, row_block, blocks, unmasked, q)

    def start_qk(self, task: Task) -> None:
        stage = self.block.k_pipeline.wait()
        rows = nv.pin(self.index)  # or Q's descriptors are all kept in registers
        qk_dim = self.config.qk_dim
        width = qk_dim if qk_dim <= 128 else CHANNEL_STEP  # uniform registers hold no more at once
        self.take_turn()
        for j in range(qk_dim // width):
            q: lw.Value | lw.Tile | lw.Tensor = task.q
            if isinstance(q, lw.Value):
                q = self.block.q_stages[q].tile((WARPGROUP_M, width), (rows, j))
            k = self.block.k_stages[stage].tile((self.config.block_n, width), (0, j))
            lw.mma(self.qk, q, k.T, accumulate=j > 0, fence=j == 0)

    @lw.device
    def wait_for_v(self, task: Task, step: lw.Scalar) -> lw.Tensor:
        v = self.block.v_stages[self.block.v_pipeline.wait()]
        if self.args.mask.may_have_unseen_keys and step >= task.unmasked[1] and task.blocks.entry(step) & 1:
            first_row = task.work.q_block * self.config.block_m
            self.args.mask.clear_unseen_values(
                v, self.block.consumers, task.work, first_row, task.blocks.block_at(step)
            )
            nv.fence_proxy_async("shared")
            self.block.consumers.sync()
        return v

    def start_mmas(self, task: Task, pending: Pending, pending_task: Task, pending_step: lw.Scalar) -> None:
        """The next QK, and the pending PV."""
        if self.args.mask.may_have_unseen_keys:  # whose clearing must not come between the two
            v = self.wait_for_v(pending_task, pending_step)
            self.start_qk(task)
        else:
            self.start_qk(task)
            v = self.wait_for_v(pending_task, pending_step)
        lw.mma(self.pv, pending.p, v, accumulate=~pending.is_first)
        self.pass_turn()

    @lw.device
    def softmax_step(
        self, task: Task, step: lw.Scalar, softmax: OnlineSoftmax, is_first: bool = False
    ) -> tuple[OnlineSoftmax, lw.Tile, lw.Tile]:
        """Once the QK has ended."""
        self.block.k_pipeline.release()
        if not self.config.q_in_registers and step == task.blocks.end - 1:
            self.block.q_pipeline.release()
        is_masked = step < task.unmasked[0] or step >= task.unmasked[1]
        scores = self.args.masked_scores(self.qk.load(), task.work, task.row_block, task.blocks, step, is_masked)
        softmax, weights, factor = softmax.step(scores, self.args.softmax_scale, is_first)
        weights = self.args.dropped(weights, task.work, task.row_block, task.blocks, step).map(nv.pin)
        nv.schedule_barrier()  # or the assembler waits for the PV first
        return softmax, weights, factor

    def first_softmax_step(self, task: Task) -> tuple[OnlineSoftmax, lw.Tile, lw.Tile]:
        softmax = OnlineSoftmax.start(self.warpgroup, self.qk.layout)
        return self.softmax_step(task, task.blocks.first, softmax, is_first=True)

    def finish_pv(self) -> None:
        nv.wgmma_wait_group(0)
        self.block.v_pipeline.release()

    def pending(self, softmax: OnlineSoftmax, weights: lw.Tile, is_first: bool) -> Pending:
        return Pending(softmax, self.dtype(weights), lw.bool_(is_first))

    def finish(self, task: Task, softmax: OnlineSoftmax) -> lw.Tile:
        return self.args.finish(softmax, task.work, task.row_block)

    def store(self, task: Task, factor: lw.Tile) -> None:
        self.args.store(self.pv.load(), factor, task.work, task.row_block)

    @lw.device
    def run(self, heads: lw.Scalar) -> None:
        index = self.block.queue.first()
        is_last_warpgroup = self.index == self.config.consumers - 1
        if is_last_warpgroup:
            self.pass_turn()
        task = self.start_task(index, heads)
        self.start_qk(task)
        self.pass_turn()
        nv.wgmma_wait_group(0)
        softmax, weights, _ = self.first_softmax_step(task)
        pending = self.pending(softmax, weights, is_first=True)
        while True:
            for step in range(task.blocks.first + 1, task.blocks.end):
                self.start_mmas(task, pending, task, step - 1)
                nv.wgmma_wait_group(1)
                softmax, weights, factor = self.softmax_step(task, step, pending.softmax)
                self.finish_pv()
                rescale(self.pv, factor)
                pending = self.pending(softmax, weights, is_first=False)
            index = self.block.queue.after(index)
            if index >= self.args.schedule.length(heads):
                break
            ending = task
            task = self.start_task(index, heads)
            self.start_mmas(task, pending, ending, ending.blocks.end - 1)
            factor = self.finish(ending, pending.softmax)  # now, to free registers for the next softmax
            nv.wgmma_wait_group(1)
            softmax, weights, _ = self.first_softmax_step(task)
            self.finish_pv()
            pending = self.pending(softmax, weights, is_first=True)
            nv.schedule_barrier()  # the weights halve their registers before the store needs more
            self.store(ending, factor)

        v = self.wait_for_v(task, task.blocks.end - 1)
        self.take_turn()
        lw.mma(self.pv, pending.p, v, accumulate=~pending.is_first)
        if not is_last_warpgroup:
            self.pass_turn()
        self.finish_pv()
        self.store(task, self.finish(task, pending.softmax))


def _registers(args: AttentionArgs, config: AttentionConfig) -> tuple[int, int]:
    """Of a producer and of a consumer."""
    if config.consumers == 3:
        return 32, 160
    return (24, 240) if args.mask.lists is None and args.mask.block_mask is None else (40, 232)


@lw.device
def _take_roles(block: _Block, heads: lw.Scalar) -> None:
    producer_registers, consumer_registers = _registers(block.args, block.config)
    if block.consumers.active:
        if block.config.consumers > 1:
            nv.setmaxnreg(consumer_registers, action="inc")
        _Consumer(block).run(heads)
    else:
        if block.config.consumers > 1:
            nv.setmaxnreg(producer_registers, action="dec")
        warp = lw.shuffle(lw.warp_idx, 0)
        if warp == _QK_WARP:
            block.produce(heads, is_v=False)
        elif warp == _V_WARP:
            block.produce(heads, is_v=True)


@lw.kernel(max_registers=255)
def attention_hopper(args: AttentionArgs, *, CONFIG: lw.Const) -> None:
    block = _Block(args, CONFIG)
    if lw.thread_idx.x == 0:
        for operand in (args.q, args.k, args.v):
            nv.prefetch_tensormap(operand.data)
    lw.block.sync()
    if not args.is_independent:
        pdl.wait()
    pdl.launch_dependents()
    heads = args.schedule.head_count()
    if block.queue.first() < args.schedule.length(heads):
        _take_roles(block, heads)
    if args.is_independent and lw.block_idx.x == lw.grid_dim.x - 1:
        pdl.wait()  # so that to wait for this launch is to wait for both


def launch(args: AttentionArgs, config: AttentionConfig, blocks: int, target: lw.Target) -> None:
    def mapped(operand: Operand, rows: int, dim: int) -> Operand:
        channels = swizzled_channels(dim)
        return operand._replace(data=lw.TensorMap(on_host(operand.data), (1, 1, rows, channels), swizzle=2 * channels))

    q = mapped(args.q, config.block_m, config.qk_dim)
    k = mapped(args.k, config.block_n, config.qk_dim)
    args = args._replace(q=q, k=k, v=mapped(args.v, config.block_n, config.v_dim))
    pdl.launch(attention_hopper, target, blocks, 128 * (1 + config.consumers))(args, CONFIG=config)
