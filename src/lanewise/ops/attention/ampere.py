"""Exact attention by `mma.sync` and `cp.async`, in FlashAttention-2's manner, for every other chip from sm_80 on.

Each warp takes 16 queries. V arrives while the scores are made, and the next K while V is used.

It also serves f32 inputs, on any chip. Each row of their Q and K is then two rows of bf16 side by side: the value
rounded, and what that lost. Three MMAs give scores with 16 bits.
"""

from __future__ import annotations

import lanewise as lw
from lanewise import nv
from lanewise.layout import blocked
from lanewise.ops.attention.arguments import AttentionArgs, Operand
from lanewise.ops.attention.config import WARPGROUP_M, AttentionConfig
from lanewise.ops.attention.softmax import OnlineSoftmax, rescale
from lanewise.ops.common import pdl

THREADS = 128


def copy_async(source: lw.Tensor, index: lw.Scalar, stage: lw.Tensor) -> None:
    """The `index`-th tile of rows. What is past the source's edges becomes zeros."""
    layout = blocked(stage.shape, lw.block.size, vector=16 // stage.dtype.itemsize)
    tile = source.tile(stage.shape, (index, 0))
    lw.copy(tile.partition(layout, lw.block.rank), stage.partition(layout, lw.block.rank), using=nv.cp_async)
    nv.cp_async_commit_group()


def wait_for_copies() -> None:
    nv.cp_async_wait_group(0)
    lw.block.sync()  # and every warp is done with the other buffer


@lw.kernel(min_blocks=2)
def attention_ampere(args: AttentionArgs, *, CONFIG: lw.Const) -> None:
    dtype = args.q.data.dtype
    block_n = CONFIG.block_n
    q_shared = lw.shared(dtype, (WARPGROUP_M, CONFIG.qk_terms * CONFIG.qk_dim), swizzle=128)
    k_shared = lw.shared(dtype, (block_n, CONFIG.qk_terms * CONFIG.qk_dim), swizzle=128)
    v_shared = lw.shared(dtype, (block_n, CONFIG.v_dim), swizzle=128)
    warps = lw.warp.count, 1
    qk = lw.Accumulator(lw.block, lw.f32, (WARPGROUP_M, block_n), using=nv.mma_sync, inputs=dtype, warps=warps)
    pv = lw.Accumulator(lw.block, lw.f32, (WARPGROUP_M, CONFIG.v_dim), using=nv.mma_sync, inputs=dtype, warps=warps)
    pdl.wait_and_launch_dependents()
    heads = args.schedule.head_count()
    if lw.block_idx.x >= args.schedule.length(heads):
        return

    work = args.schedule.locate(lw.i32(lw.block_idx.x), heads)
    first_row = work.q_block * WARPGROUP_M
    blocks = args.mask.key_blocks(work, first_row, WARPGROUP_M, block_n, args.schedule.splits)
    first_unmasked, end_unmasked = args.mask.unmasked_steps(blocks, first_row, WARPGROUP_M, block_n)

    def own(operand: Operand) -> lw.Tensor:
        assert isinstance(operand.data, lw.Tensor)
        return operand.data[operand.place(work)]

    def term(stage: lw.Tensor, i: int) -> lw.Tensor:
        return stage.tile((len(stage), CONFIG.qk_dim), (0, i))

    copy_async(own(args.q), work.q_block, q_shared)
    copy_async(own(args.k), blocks.block_at(blocks.first), k_shared)
    softmax = OnlineSoftmax.start(lw.block, qk.layout)
    pv.store(0)
    for step in range(blocks.first, blocks.end):
        wait_for_copies()
        copy_async(own(args.v), blocks.block_at(step), v_shared)
        lw.mma(qk, term(q_shared, 0), term(k_shared, 0).T, accumulate=False)
        if CONFIG.qk_terms > 1:
            lw.mma(qk, term(q_shared, 0), term(k_shared, 1).T)
            lw.mma(qk, term(q_shared, 1), term(k_shared, 0).T)
        is_masked = step < first_unmasked or step >= end_unmasked
        scores = args.masked_scores(qk.load(), work, work.q_block, blocks, step, is_masked)
        softmax, weights, factor = softmax.step(scores, args.softmax_scale)
        rescale(pv, factor)
        wait_for_copies()
        if step + 1 < blocks.end:
            copy_async(own(args.k), blocks.block_at(step + 1), k_shared)
        if args.mask.may_have_unseen_keys and is_masked and blocks.entry(step) & 1:
            args.mask.clear_unseen_values(v_shared, lw.block, work, first_row, blocks.block_at(step))
            lw.block.sync()
        lw.mma(pv, dtype(args.dropped(weights, work, work.q_block, blocks, step)), v_shared)
    args.store(pv.load(), args.finish(softmax, work, work.q_block), work, work.q_block)


def launch(args: AttentionArgs, config: AttentionConfig, blocks: int, target: lw.Target) -> None:
    pdl.launch(attention_ampere, target, blocks, THREADS)(args, CONFIG=config)
