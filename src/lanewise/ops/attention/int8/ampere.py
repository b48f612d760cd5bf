"""INT8 attention by `mma.sync` and `cp.async`, for every other chip from sm_80 on. Each warp takes 16 queries.

V arrives while the scores are made, and the next K while V is used, so one buffer of each is enough.
"""

from __future__ import annotations

import functools

import lanewise as lw
from lanewise import nv
from lanewise.layout import blocked
from lanewise.ops.attention.config import BLOCK_N
from lanewise.ops.attention.int8 import probabilities
from lanewise.ops.attention.int8.key_means import KeyMeans
from lanewise.ops.attention.int8.operands import GROUPS, AttentionArgs
from lanewise.ops.attention.int8.probabilities import AnyBlock, ExpArguments, ScaleScores, Steps
from lanewise.ops.attention.int8.softmax import OnlineSoftmax
from lanewise.ops.attention.schedule import unsigned_divmod
from lanewise.ops.common.structs import pack

_BLOCK_M = 64
_THREADS = 128
_PV_CHANNELS = 64  # of the second MMA at a time
_MOST_CHANNELS = 128  # that registers hold beside the scores; two blocks share a wider result


def _copy_async(source: lw.Tensor, index: lw.Scalar, stage: lw.Tensor) -> None:
    layout = blocked(stage.shape, lw.block.size, vector=16)
    tile = source.tile(stage.shape, (index, 0))
    lw.copy(tile.partition(layout, lw.block.rank), stage.partition(layout, lw.block.rank), using=nv.cp_async)
    nv.cp_async_commit_group()


def _wait_for_copies() -> None:
    nv.cp_async_wait_group(0)
    lw.block.sync()  # and every warp is done with the other buffer


@lw.kernel(min_blocks=2)  # left to itself, the assembler spills a little to fit a third
def attention_ampere(args: AttentionArgs, *, HEAD_DIM: lw.Const) -> None:
    """K and V come as [head, block, byte], so that a block's strides are known while compiling."""
    qkv = args.qkv
    channels = min(HEAD_DIM, _MOST_CHANNELS)
    q_shared = lw.shared(lw.i8, (_BLOCK_M, HEAD_DIM), swizzle=min(HEAD_DIM, 128))
    k_shared = lw.shared(lw.i8, (BLOCK_N, HEAD_DIM), swizzle=min(HEAD_DIM, 128))
    v_shared = lw.shared(lw.u8, (channels, BLOCK_N), swizzle=BLOCK_N)
    warps = lw.warp.count, 1
    qk = lw.Accumulator(lw.block, lw.i32, (_BLOCK_M, BLOCK_N), using=nv.mma_sync, inputs=lw.i8, warps=warps)
    pv = lw.Accumulator(lw.block, lw.i32, (_BLOCK_M, _PV_CHANNELS), using=nv.mma_sync, inputs=lw.u8, warps=warps)

    q_blocks = lw.cdiv(args.out.shape[1], _BLOCK_M)
    index, half = divmod(lw.block_idx.x, HEAD_DIM // channels)
    head, from_end = unsigned_divmod(index, q_blocks)
    q_block = q_blocks - 1 - from_end  # when causal, the dearest come first
    kv_head, _ = unsigned_divmod(head, args.heads_per_kv_head)
    mask = args.mask.of_head(head)
    unmasked_blocks = mask.unmasked_blocks(q_block * _BLOCK_M)
    steps = Steps.of(mask, (q_block + 1) * _BLOCK_M)
    softmax = OnlineSoftmax.start(lw.block, qk.layout, pv.layout, channels // _PV_CHANNELS)
    q_scale = lw.block.load(qkv.q_scales[head].tile(_BLOCK_M, q_block)[:, None, None], softmax.reference)
    key_means = KeyMeans.of(qkv, kv_head, mask.keys)

    def block_of(array: lw.Tensor, block: lw.Scalar, columns: int) -> lw.Tensor:
        return array[kv_head, block, : BLOCK_N * HEAD_DIM].reshape(-1, columns)

    def one_block(
        softmax: OnlineSoftmax, step: lw.Scalar, block: lw.Scalar, scale_scores: ScaleScores
    ) -> OnlineSoftmax:
        scale = q_scale * lw.block.load(qkv.k_scales[kv_head, block, 0, :GROUPS, None], softmax.row_sum)
        _wait_for_copies()
        _copy_async(block_of(qkv.v, block, BLOCK_N), half, v_shared)
        qk.store(probabilities.OFFSET_BITS)
        lw.mma(qk, q_shared, k_shared.T)
        scores, arguments = scale_scores(probabilities.by_group(qk.load()), scale)
        p = nv.pin(probabilities.to_bytes(scores, arguments, pv.a_layout(BLOCK_N)))
        _wait_for_copies()
        if step + 1 < steps.length:
            _copy_async(block_of(qkv.k, steps.block_at(step + 1), HEAD_DIM), 0, k_shared)
        softmax, weight = softmax.weigh(arguments.row_max, p)
        for part in lw.unroll(channels // _PV_CHANNELS):
            v = v_shared.tile((_PV_CHANNELS, BLOCK_N), (part, 0))
            lw.mma(pv, lw.Tile(p, pv.a_layout(BLOCK_N), lw.block), v.T, accumulate=False)
            softmax = softmax.add(pv.load(), weight, part)
        return softmax

    def scale_any(step: lw.Scalar, block: lw.Scalar, scores: lw.Tile, scale: lw.Tile) -> tuple[lw.Tile, ExpArguments]:
        shift = key_means.logits(block, q_shared, q_scale, scale)
        mask_tile = probabilities.mask_tile(mask, _BLOCK_M, q_block, block)
        own = AnyBlock(mask, mask_tile, q_block, block, shift, step < unmasked_blocks, step >= steps.blocks.length)
        return own.scale_scores(scores, scale)

    if steps.blocks.length > 0:
        _copy_async(qkv.q[head], q_block, q_shared)
        _copy_async(block_of(qkv.k, steps.block_at(0), HEAD_DIM), 0, k_shared)
    plain_blocks = lw.where(key_means.exist, 0, unmasked_blocks)
    scale_plain = functools.partial(probabilities.scale_scores, methods=probabilities.ALL_HARDWARE)
    for step in range(plain_blocks):
        softmax = one_block(softmax, step, steps.block_at(step), scale_plain)
    for step in range(plain_blocks, steps.length):
        block = steps.block_at(step)
        softmax = one_block(softmax, step, block, functools.partial(scale_any, step, block))
    softmax.store(qkv.v_scales[kv_head], args.out[head], q_block, half)


def launch(args: AttentionArgs) -> None:
    heads, queries, _ = args.out.shape
    head_dim = args.qkv.q.shape[2]
    by_block = *args.qkv.k_scales.shape[:2], BLOCK_N * head_dim
    qkv = pack(args.qkv._replace, k=args.qkv.k.reshape(by_block), v=args.qkv.v.reshape(by_block))
    grid = heads * lw.cdiv(queries, _BLOCK_M) * lw.cdiv(head_dim, _MOST_CHANNELS)
    attention_ampere[grid, _THREADS](args._replace(qkv=qkv), HEAD_DIM=head_dim)
