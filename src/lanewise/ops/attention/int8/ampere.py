"""INT8 attention by `mma.sync` and `cp.async`, for every other chip from sm_80 on. Each warp takes 16 queries.

V arrives while the scores are made, and the next K while V is used, so one buffer of each is enough.
"""

from __future__ import annotations

import functools

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.ampere import THREADS, copy_async, wait_for_copies
from lanewise.ops.attention.config import WARPGROUP_M
from lanewise.ops.attention.int8 import probabilities
from lanewise.ops.attention.int8.operands import BLOCK_N, Int8Args
from lanewise.ops.attention.int8.probabilities import ScaleScores
from lanewise.ops.attention.int8.softmax import ByteSoftmax
from lanewise.ops.common import pdl
from lanewise.ops.common.structs import pack

_PV_CHANNELS = 64  # of the second MMA at a time
_MOST_CHANNELS = 128  # that registers hold beside the scores; two blocks share a wider result


@lw.kernel(min_blocks=2)  # left to itself, the assembler spills a little to fit a third
def int8_attention_ampere(args: Int8Args, *, HEAD_DIM: lw.Const) -> None:
    """K and V come as [head, block, byte], so that a block's strides are known while compiling."""
    qkv = args.qkv
    channels = min(HEAD_DIM, _MOST_CHANNELS)
    q_shared = lw.shared(lw.i8, (WARPGROUP_M, HEAD_DIM), swizzle=min(HEAD_DIM, 128))
    k_shared = lw.shared(lw.i8, (BLOCK_N, HEAD_DIM), swizzle=min(HEAD_DIM, 128))
    v_shared = lw.shared(lw.u8, (channels, BLOCK_N), swizzle=BLOCK_N)
    warps = lw.warp.count, 1
    qk = lw.Accumulator(lw.block, lw.i32, (WARPGROUP_M, BLOCK_N), using=nv.mma_sync, inputs=lw.i8, warps=warps)
    pv = lw.Accumulator(lw.block, lw.i32, (WARPGROUP_M, _PV_CHANNELS), using=nv.mma_sync, inputs=lw.u8, warps=warps)
    pdl.wait_and_launch_dependents()
    heads = args.schedule.head_count()
    index, half = divmod(lw.i32(lw.block_idx.x), HEAD_DIM // channels)
    if index >= args.schedule.length(heads):
        return

    work = args.schedule.locate(index, heads)
    q_block = work.q_block
    head, kv_head = args.heads_of(work)
    blocks = args.mask.key_blocks(work, q_block * WARPGROUP_M, WARPGROUP_M, BLOCK_N)
    _, unmasked_blocks = args.mask.unmasked_steps(blocks, q_block * WARPGROUP_M, WARPGROUP_M, BLOCK_N)
    softmax = ByteSoftmax.start(lw.block, qk.layout, pv.layout, channels // _PV_CHANNELS)
    q_scale = lw.block.load(qkv.q_scales[head].tile(WARPGROUP_M, q_block)[:, None, None], softmax.reference)

    def block_of(array: lw.Tensor, block: lw.Scalar, columns: int) -> lw.Tensor:
        """A step past the keys takes the first block."""
        return array[kv_head, lw.where(block * BLOCK_N < args.mask.keys, block, 0), : BLOCK_N * HEAD_DIM].reshape(
            -1, columns
        )

    def one_block(softmax: ByteSoftmax, step: lw.Scalar, block: lw.Scalar, scale_scores: ScaleScores) -> ByteSoftmax:
        scale = q_scale * lw.block.load(args.k_scales_of(kv_head, block)[:, None], softmax.row_sum)
        wait_for_copies()
        copy_async(block_of(qkv.v, block, BLOCK_N), half, v_shared)
        qk.store(probabilities.OFFSET_BITS)
        lw.mma(qk, q_shared, k_shared.T)
        scores, arguments = scale_scores(probabilities.by_group(qk.load()), scale)
        p = nv.pin(probabilities.to_bytes(scores, arguments, pv.a_layout(BLOCK_N)))
        wait_for_copies()
        if step + 1 < blocks.end:
            copy_async(block_of(qkv.k, blocks.block_at(step + 1), HEAD_DIM), 0, k_shared)
        softmax, weight = softmax.weigh(arguments.row_max, p)
        for part in lw.unroll(channels // _PV_CHANNELS):
            v = v_shared.tile((_PV_CHANNELS, BLOCK_N), (part, 0))
            lw.mma(pv, lw.Tile(p, pv.a_layout(BLOCK_N), lw.block), v.T, accumulate=False)
            softmax = softmax.add(pv.load(), weight, part)
        return softmax

    copy_async(qkv.q[head], q_block, q_shared)
    copy_async(block_of(qkv.k, blocks.block_at(0), HEAD_DIM), 0, k_shared)
    scale_scores = functools.partial(probabilities.scale_scores, methods=probabilities.ALL_HARDWARE)
    for step in range(unmasked_blocks):
        softmax = one_block(softmax, step, blocks.block_at(step), scale_scores)
    for step in range(unmasked_blocks, blocks.end):
        block = blocks.block_at(step)
        scale_masked = functools.partial(probabilities.scale_masked_scores, args.mask, work, q_block, block, 1)
        softmax = one_block(softmax, step, block, scale_masked)
    softmax.store(qkv.v_scales[kv_head], args.out[work.batch, work.head], q_block, half)


def launch(args: Int8Args, blocks: int, target: lw.Target) -> None:
    head_dim = args.qkv.q.shape[2]
    by_block = *args.qkv.k_scales.shape[:2], BLOCK_N * head_dim
    qkv = pack(args.qkv._replace, k=args.qkv.k.reshape(by_block), v=args.qkv.v.reshape(by_block))
    launch = pdl.launch(int8_attention_ampere, target, blocks * lw.cdiv(head_dim, _MOST_CHANNELS), THREADS)
    launch(args._replace(qkv=qkv), HEAD_DIM=head_dim)
