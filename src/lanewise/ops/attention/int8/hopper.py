"""INT8 attention on Hopper, warp-specialised and persistent. In each block a producer fills a pipeline of K and V by
TMA, and consumer warpgroups take 64 queries each. The blocks of a cluster share a head: one multicasts K, the other V.

The MMAs and the softmax must overlap. Where three or four warpgroups fit, each takes one block of keys at a time, and
they overlap one another. Two have the registers to overlap their own blocks.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple, cast

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.config import WARPGROUP_M
from lanewise.ops.attention.int8 import probabilities
from lanewise.ops.attention.int8.config import Int8Config
from lanewise.ops.attention.int8.operands import BLOCK_N, GROUPS, Int8Args
from lanewise.ops.attention.int8.probabilities import WORDS, ExpArguments, ScaleScores
from lanewise.ops.attention.int8.softmax import ByteSoftmax
from lanewise.ops.attention.masks import KeyBlocks
from lanewise.ops.attention.schedule import Work, WorkQueue
from lanewise.ops.common import pdl, tma
from lanewise.ops.common.cluster import cluster_sync_relaxed
from lanewise.ops.common.structs import pack

_CONSUMER_REGISTERS = {2: 240, 3: 160, 4: 112}  # by the number of their warpgroups


class OffsetFiller:
    """Fills an accumulator with `probabilities.OFFSET` by one FP8 wgmma, which costs a warp far less than 64 additions.

    Every 16 bytes of its operands hold one 3072 or one 2048. Their descriptors have no strides, so 128 bytes repeat.
    """

    def __init__(self) -> None:
        self.operands = lw.shared(lw.e5m2, (2, 128), align=128)
        thread = lw.thread_idx.x
        values = lw.where(thread % 16 == 0, lw.vector([3072.0, 2048.0]), 0.0)
        self.operands[:, thread % 128].store(values, mask=thread < 128)
        nv.fence_proxy_async("shared")

    def start(self, acc: lw.Accumulator) -> None:
        a, b = (lw.u64(operand.address >> 4 & 0x3FFF) for operand in self.operands)
        nv.wgmma_fence()
        nv.wgmma_mma_async(acc.cells.view(lw.f32), a, b, False, shape=(WARPGROUP_M, BLOCK_N, 32), atype=lw.e5m2)


class Accumulators:
    """One block's scores, and then its probabilities times so many `channels` of V."""

    def __init__(self, warpgroup: lw.Group, channels: int, filler: OffsetFiller) -> None:
        wgmma = nv.wgmma_mma_async
        self.qk = lw.Accumulator(warpgroup, lw.i32, (WARPGROUP_M, BLOCK_N), using=wgmma, inputs=lw.i8)
        reused = self.qk.cells if channels == BLOCK_N else None  # sharing just some would serialise the wgmmas
        self.pv = lw.Accumulator(warpgroup, lw.i32, (WARPGROUP_M, channels), using=wgmma, inputs=lw.u8, at=reused)
        self.p_layout = self.pv.a_layout(BLOCK_N)
        self._filler = filler

    def start_qk(self, q: lw.Tensor, k: lw.Tensor) -> None:
        self._filler.start(self.qk)
        lw.mma(self.qk, q, k.T, fence=False)

    def scores(self) -> lw.Tile:
        return probabilities.by_group(self.qk.load())

    def start_pv(self, p: lw.Vector, v: lw.Tensor) -> None:
        lw.mma(self.pv, lw.Tile(p, self.p_layout, self.pv.group), v.T, accumulate=False)


class InFlight(NamedTuple):
    """Between two steps of `Consumer.overlapped_blocks`: a block has half its bytes, and the next has landed."""

    softmax: ByteSoftmax
    stage: lw.Value
    next_stage: lw.Value
    arguments: ExpArguments
    first_half: lw.Vector


class Consumer(NamedTuple):
    """One warpgroup's work on 64 queries. All but `q_scale` are in shared memory."""

    pipeline: lw.Pipeline
    q: lw.Tensor
    k_stages: lw.Tensor
    v_stages: lw.Tensor
    scale_stages: lw.Tensor
    q_scale: lw.Tile

    def start_scores(self, acc: Accumulators, stage: lw.Value, softmax: ByteSoftmax) -> lw.Tile:
        """It gives their scale."""
        acc.start_qk(self.q, self.k_stages[stage])
        return self.q_scale * acc.qk.group.load(self.scale_stages[stage][:, None], softmax.row_sum)

    @lw.device
    def one_block(self, softmax: ByteSoftmax, acc: Accumulators, scale_scores: ScaleScores) -> ByteSoftmax:
        stage = self.pipeline.wait()
        scale = self.start_scores(acc, stage, softmax)
        nv.wgmma_wait_group(0)
        scores, arguments = scale_scores(acc.scores(), scale)
        p = probabilities.to_bytes(scores, arguments, acc.p_layout)
        parts = len(softmax.totals)
        for part in lw.unroll(parts):
            acc.start_pv(p, self.v_stages[stage].tile((acc.pv.shape[1], BLOCK_N), (part, 0)))
            if part == 0:
                softmax, weight = softmax.weigh(arguments.row_max, p)
            nv.wgmma_wait_group(0)
            if part == parts - 1:
                self.pipeline.release()
            softmax = softmax.add(acc.pv.load(), weight, part)
        return softmax

    @lw.device
    def overlapped_blocks(
        self, softmax: ByteSoftmax, even: Accumulators, odd: Accumulators, count: lw.Value, scale_scores: ScaleScores
    ) -> ByteSoftmax:
        """An even number of unmasked blocks.

        The second half of a block's bytes is made under the next block's QK, whose maxima are found under its PV.
        """

        def first_half(acc: Accumulators, arguments: ExpArguments) -> lw.Vector:
            return nv.pin(probabilities.to_bytes(acc.scores(), arguments, acc.p_layout, WORDS[:8]))

        def start_pv(acc: Accumulators, state: InFlight) -> tuple[ByteSoftmax, lw.Tile]:
            second_half = probabilities.to_bytes(acc.scores(), state.arguments, acc.p_layout, WORDS[8:])
            p = lw.vector([state.first_half, second_half])
            acc.start_pv(p, self.v_stages[state.stage])
            return state.softmax.weigh(state.arguments.row_max, p)

        def step(acc: Accumulators, next_acc: Accumulators, state: InFlight, has_more: lw.Scalar) -> InFlight:
            stage = next_stage = state.next_stage
            scale = self.start_scores(next_acc, stage, state.softmax)
            nv.schedule_barrier()  # or the assembler starts the scores only after the exponentials
            weighed, weight = start_pv(acc, state._replace(arguments=state.arguments.pinned()))
            nv.wgmma_wait_group(1)
            arguments = scale_scores(next_acc.scores(), scale)[1].pinned()
            if has_more:
                next_stage = self.pipeline.wait()  # whose loop also keeps the next wait from moving up
            nv.wgmma_wait_group(0)
            self.pipeline.release()
            added = weighed.add(acc.pv.load(), weight)
            return InFlight(added, stage, next_stage, arguments, first_half(next_acc, arguments))

        stage = self.pipeline.wait()
        scale = self.start_scores(even, stage, softmax)
        next_stage = self.pipeline.wait()
        nv.wgmma_wait_group(0)
        _, arguments = scale_scores(even.scores(), scale)
        state = InFlight(softmax, stage, next_stage, arguments, first_half(even, arguments))
        while True:
            count -= 2
            state = step(even, odd, state, has_more=count > 0)
            if count <= 0:
                break
            state = step(odd, even, state, has_more=True)
        softmax, weight = start_pv(odd, state)
        nv.wgmma_wait_group(0)
        self.pipeline.release()
        return softmax.add(odd.pv.load(), weight)


@lw.kernel(max_registers=168)
def int8_attention_hopper(args: Int8Args, *, CONFIG: lw.Const) -> None:
    qkv = args.qkv
    q_map, k_map, v_map = cast("tuple[lw.TensorMap, ...]", qkv[:3])
    head_dim = v_map.box_shape[1]
    is_wide = head_dim == 256
    block_m = CONFIG.consumers * WARPGROUP_M
    stages = 3 if is_wide else 5
    k_stages = lw.shared(lw.i8, (stages, BLOCK_N, head_dim), swizzle=k_map.swizzle)
    v_stages = lw.shared(lw.u8, (stages, head_dim, BLOCK_N), swizzle=v_map.swizzle)
    q_stages = lw.shared(lw.i8, (1 if is_wide else 2, block_m, head_dim), swizzle=q_map.swizzle)
    scale_stages = lw.shared(lw.f32, (stages, GROUPS))
    filler = OffsetFiller()
    consumers = lw.warps(4, 4 + 4 * CONFIG.consumers)
    pipeline = lw.Pipeline(stages, consumers, across=lw.cluster)
    q_pipeline = lw.Pipeline(len(q_stages), consumers)
    queue = WorkQueue(args.schedule, consumers)
    lw.cluster.sync()
    pdl.wait_and_launch_dependents()
    heads = args.schedule.head_count()
    mask = args.mask

    def for_each_work(role: Callable[[Work, KeyBlocks], None], is_producer: bool) -> None:
        """The blocks of a cluster take adjacent queries, and the same keys."""
        index = queue.first()
        while index < args.schedule.length(heads):
            work = args.schedule.locate(index, heads)
            blocks = mask.key_blocks(work, work.q_block * CONFIG.block_m, CONFIG.block_m, BLOCK_N)
            role(work._replace(q_block=work.q_block * lw.cluster.blocks + lw.cluster_rank), blocks)
            index = queue.after(index, is_drawing=is_producer)

    def produce(work: Work, blocks: KeyBlocks) -> None:
        head, kv_head = args.heads_of(work)
        stage, full = q_pipeline.acquire()
        if nv.elect_sync():
            full.arrive(expect_tx=q_stages[0].nbytes)
            tma.load(q_map, (head, work.q_block * block_m, 0), q_stages[stage], full)
        multicast_mask = 0b11 if lw.cluster.blocks > 1 else None
        for step in range(blocks.end):
            block = blocks.block_at(step)
            scales = args.k_scales_of(kv_head, block).load()
            stage, full = pipeline.acquire()
            if nv.elect_sync():
                scale_stages[stage] = scales
                full.arrive(expect_tx=k_stages[0].nbytes + v_stages[0].nbytes)
                if lw.cluster_rank == 0:
                    tma.load(k_map, (kv_head, block * BLOCK_N, 0), k_stages[stage], full, multicast_mask)
                if lw.cluster_rank == lw.cluster.blocks - 1:
                    tma.load(v_map, (kv_head, block * head_dim, 0), v_stages[stage], full, multicast_mask)

    def consume(work: Work, blocks: KeyBlocks) -> None:
        head, kv_head = args.heads_of(work)
        warpgroup = consumers.split(128)
        channels = head_dim // 2 if is_wide else head_dim
        even = Accumulators(warpgroup, channels, filler)
        odd = Accumulators(warpgroup, channels, filler)
        row_block = work.q_block * CONFIG.consumers + warpgroup.index
        softmax = ByteSoftmax.start(warpgroup, even.qk.layout, even.pv.layout, head_dim // channels)
        q_scales = qkv.q_scales[head].tile(WARPGROUP_M, row_block)[:, None, None]
        load_q_scale = functools.partial(warpgroup.load, q_scales, softmax.reference)
        q = q_stages[q_pipeline.wait()].tile((WARPGROUP_M, head_dim), (warpgroup.index, 0))
        consumer = Consumer(pipeline, q, k_stages, v_stages, scale_stages, load_q_scale())
        _, unmasked_blocks = mask.unmasked_steps(blocks, row_block * WARPGROUP_M, WARPGROUP_M, BLOCK_N)
        _, end_block = mask.seen_range(row_block * WARPGROUP_M, WARPGROUP_M, BLOCK_N)

        methods = probabilities.HALF_EMULATED if CONFIG.emulates_exp2 else probabilities.ALL_HARDWARE
        scale_scores = functools.partial(probabilities.scale_scores, methods=methods)
        first_single = lw.i32(0)
        if CONFIG.overlaps_softmax:
            first_single = unmasked_blocks - unmasked_blocks % 2
            if first_single > 0:
                softmax = consumer.overlapped_blocks(softmax, even, odd, first_single, scale_scores)
        for _ in range(first_single, unmasked_blocks):
            softmax = consumer.one_block(softmax, even, scale_scores)

        for step in range(unmasked_blocks, blocks.end):
            block = blocks.block_at(step)
            if block >= end_block:  # only later queries see it
                pipeline.wait()
                pipeline.release()
                continue
            # Four warpgroups have no registers to keep the scale in.
            reloaded = consumer if CONFIG.consumers < 4 else consumer._replace(q_scale=load_q_scale())
            parts = 4 if is_wide and mask.attn_mask is not None else 1
            scale_masked = functools.partial(probabilities.scale_masked_scores, mask, work, row_block, block, parts)
            softmax = reloaded.one_block(softmax, even, scale_masked)
        q_pipeline.release()
        softmax.store(qkv.v_scales[kv_head], args.out[work.batch, work.head], row_block)

    if consumers.active:
        nv.setmaxnreg(_CONSUMER_REGISTERS[CONFIG.consumers], action="inc")
        for_each_work(consume, is_producer=False)
    else:
        nv.setmaxnreg(32 if CONFIG.consumers > 2 else 24, action="dec")
        if lw.warp_idx == 0:  # the whole warp, so that its counters go in uniform registers; it has few others
            for_each_work(produce, is_producer=True)
    if lw.cluster.blocks > 1:  # the peer may still be releasing our stages
        cluster_sync_relaxed()


def launch(args: Int8Args, config: Int8Config, clusters: int, target: lw.Target) -> None:
    head_dim = args.qkv.q.shape[2]
    swizzle = min(head_dim, 128)
    q = lw.TensorMap(args.qkv.q, (1, config.consumers * WARPGROUP_M, swizzle), swizzle=swizzle)
    blocks = lw.cdiv(args.mask.keys, BLOCK_N)  # those that no query can see are not written
    k = lw.TensorMap(args.qkv.k[:, : blocks * BLOCK_N], (1, BLOCK_N, swizzle), swizzle=swizzle)
    v = lw.TensorMap(args.qkv.v[:, : blocks * head_dim], (1, head_dim, BLOCK_N), swizzle=BLOCK_N)
    threads = 128 * (1 + config.consumers)
    launch = pdl.launch(int8_attention_hopper, target, clusters * config.cluster_size, threads, config.cluster_size)
    launch(args._replace(qkv=pack(args.qkv._replace, q=q, k=k, v=v)), CONFIG=config)
