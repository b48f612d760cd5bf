"""Attention's gradients by `mma.sync` and `cp.async`, for every chip from sm_80 on.

One kernel owns blocks of keys and gives dK and dV. Another owns blocks of queries and gives dQ. Both make the scores,
which is seven MMAs in place of five, but nothing is added in global memory, so the bits always repeat. Each warp takes
16 of the owned rows, and the other side streams through two stages.
"""

from __future__ import annotations

from typing import NamedTuple, cast

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.ampere import THREADS, copy_async, wait_for_copies
from lanewise.ops.attention.arguments import store_rows
from lanewise.ops.attention.backward import prepare
from lanewise.ops.attention.backward.arguments import DELTA, LSE, BackwardArgs, ScoreTile
from lanewise.ops.attention.backward.shifts import shifted
from lanewise.ops.attention.config import WARPGROUP_M, padded
from lanewise.ops.attention.schedule import Work
from lanewise.ops.common import pdl

_OWNED = WARPGROUP_M  # rows of a block of threads


class Tiles(NamedTuple):
    qk_dim: int
    v_dim: int
    streamed: int  # rows of a step


def _matrix(operand: lw.Tensor | lw.TensorMap, batch: lw.Scalar, head: lw.Scalar) -> lw.Tensor:
    return cast(lw.Tensor, operand)[batch, head]


def _accumulator(columns: int, inputs: lw.DType) -> lw.Accumulator:
    shape = _OWNED, columns
    acc = lw.Accumulator(lw.block, lw.f32, shape, using=nv.mma_sync, inputs=inputs, warps=(lw.warp.count, 1))
    acc.store(0)
    return acc


def _locate(shape: tuple[lw.Scalar, ...]) -> tuple[lw.Value, lw.Value, lw.Value]:
    """The batch, the head and the block of rows that this block of threads owns."""
    rest, block = divmod(lw.block_idx.x, lw.cdiv(shape[2], _OWNED))
    batch, head = divmod(rest, shape[1])
    return lw.i32(batch), lw.i32(head), lw.i32(block)


@lw.kernel(min_blocks=2)
def key_gradients_ampere(args: BackwardArgs, *, TILES: lw.Const, GIVES_K: lw.Const, GIVES_V: lw.Const) -> None:
    dtype = args.q.dtype
    qk_dim, v_dim, block_m = TILES
    k_shared = lw.shared(dtype, (_OWNED, qk_dim), swizzle=128)
    v_shared = lw.shared(dtype, (_OWNED, v_dim), swizzle=128)
    q_stages = lw.shared(dtype, (2, block_m, qk_dim), swizzle=128)
    grad_out_stages = lw.shared(dtype, (2, block_m, v_dim), swizzle=128)
    scores, grad_weights, grad_k, grad_v = (_accumulator(n, dtype) for n in (block_m, block_m, qk_dim, v_dim))
    batch, kv_head, key_block = _locate(args.k.shape)
    first_key = key_block * _OWNED
    pdl.wait_and_launch_dependents()
    copy_async(_matrix(args.k, batch, kv_head), key_block, k_shared)
    copy_async(_matrix(args.v, batch, kv_head), key_block, v_shared)

    def start_copies(head: lw.Scalar, block: lw.Scalar, stage: lw.Scalar) -> None:
        copy_async(_matrix(args.q, batch, head), block, q_stages[stage])
        copy_async(_matrix(args.grad_out, batch, head), block, grad_out_stages[stage])

    def dropped(tile: lw.Tile, is_kept: lw.Tile | None) -> lw.Tile:
        return tile if args.dropout is None or is_kept is None else args.dropout.applied(tile, is_kept)

    stage = lw.i32(0)
    for head in range(kv_head * args.group.value, (kv_head + 1) * args.group.value):
        blocks = args.query_blocks(batch, head, first_key, _OWNED, block_m)
        start_copies(head, blocks.block_at(blocks.first), stage)
        for step in range(blocks.first, blocks.end):
            place = ScoreTile(batch, head, key_block, blocks.block_at(step))
            rows = args.rows[batch, head, :].tile(block_m, place.query_block)
            lse, delta = (lw.block.load(rows[plane], scores.layout) for plane in (LSE, DELTA))
            wait_for_copies()
            if step + 1 < blocks.end:
                start_copies(head, blocks.block_at(step + 1), stage ^ 1)

            lw.mma(scores, k_shared, q_stages[stage].T, accumulate=False)
            logits = args.masked_logits(scores.load(), place, blocks.is_masked(step))
            weights = lw.exp2(lw.fma(logits, args.softmax_scale, -lse), fast=True)
            is_kept = None if args.dropout is None else args.kept(weights, place)
            if GIVES_V:
                lw.mma(grad_v, dtype(dropped(weights, is_kept)), grad_out_stages[stage])
            if GIVES_K:
                lw.mma(grad_weights, v_shared, grad_out_stages[stage].T, accumulate=False)
                grad = dropped(grad_weights.load(), is_kept)
                lw.mma(grad_k, dtype(weights * (grad - delta)), q_stages[stage])
            stage ^= 1
    if GIVES_K:
        store_rows(grad_k.load(), args.scale, _matrix(args.grad_k, batch, kv_head), key_block)
    if GIVES_V:
        store_rows(grad_v.load(), 1.0, _matrix(args.grad_v, batch, kv_head), key_block)


@lw.kernel(min_blocks=2)
def query_gradients_ampere(args: BackwardArgs, *, TILES: lw.Const) -> None:
    dtype = args.q.dtype
    qk_dim, v_dim, block_n = TILES
    q_shared = lw.shared(dtype, (_OWNED, qk_dim), swizzle=128)
    grad_out_shared = lw.shared(dtype, (_OWNED, v_dim), swizzle=128)
    k_stages = lw.shared(dtype, (2, block_n, qk_dim), swizzle=128)
    v_stages = lw.shared(dtype, (2, block_n, v_dim), swizzle=128)
    scores, grad_weights, grad_q = (_accumulator(n, dtype) for n in (block_n, block_n, qk_dim))
    batch, head, from_the_end = _locate(args.q.shape)  # causal queries cost most there
    query_block = lw.i32(lw.cdiv(args.q.shape[2], _OWNED)) - 1 - from_the_end
    first_query = query_block * _OWNED
    work = Work(batch, head, query_block, 0)
    kv_head = args.group.divmod(head)[0]
    pdl.wait_and_launch_dependents()
    copy_async(_matrix(args.q, batch, head), query_block, q_shared)
    copy_async(_matrix(args.grad_out, batch, head), query_block, grad_out_shared)

    def start_copies(block: lw.Scalar, stage: lw.Scalar) -> None:
        copy_async(_matrix(args.k, batch, kv_head), block, k_stages[stage])
        copy_async(_matrix(args.v, batch, kv_head), block, v_stages[stage])

    blocks = args.query_mask.key_blocks(work, first_query, _OWNED, block_n)
    first_unmasked, end_unmasked = args.query_mask.unmasked_steps(blocks, first_query, _OWNED, block_n)
    start_copies(blocks.block_at(blocks.first), blocks.first & 1)
    rows = args.rows[batch, head, :].tile(_OWNED, query_block)
    lse, delta = (lw.block.load(rows[plane][:, None], scores.layout) for plane in (LSE, DELTA))
    for step in range(blocks.first, blocks.end):
        stage = step & 1
        key_block = blocks.block_at(step)
        wait_for_copies()
        if step + 1 < blocks.end:
            start_copies(blocks.block_at(step + 1), stage ^ 1)

        lw.mma(scores, q_shared, k_stages[stage].T, accumulate=False)
        lw.mma(grad_weights, grad_out_shared, v_stages[stage].T, accumulate=False)
        logits = args.scaling.before_mask(scores.load())
        if step < first_unmasked or step >= end_unmasked:
            logits = args.query_mask.applied(logits, work, query_block, key_block)
            if args.shifts is not None:
                logits = shifted(
                    logits, lw.block.load(args.shifts[batch, head].tile(_OWNED, query_block)[:, None], logits)
                )
        weights = lw.exp2(lw.fma(logits, args.softmax_scale, -lse), fast=True)
        grad = grad_weights.load()
        if args.dropout is not None:
            grad = args.dropout.applied(grad, args.dropout.kept(grad, batch, head, first_query, key_block * block_n))
        lw.mma(grad_q, dtype(weights * (grad - delta)), k_stages[stage])
    store_rows(grad_q.load(), args.scale, _matrix(args.grad_q, batch, head), query_block)


def _grid(x: lw.Tensor | lw.TensorMap) -> int:
    return int(x.shape[0] * x.shape[1] * lw.cdiv(x.shape[2], _OWNED))


def launch(args: BackwardArgs, target: lw.Target) -> None:
    """The tiles fit the smallest chips' 99 KB of shared memory. Wide heads have no registers for both dK and dV."""
    qk_dim = padded(args.q.shape[3])
    v_dim = padded(args.v.shape[3])
    channels = qk_dim + v_dim
    tiles = Tiles(qk_dim, v_dim, streamed=64 if channels <= 128 else 32 if channels <= 384 else 16)
    prepare.launch(args)
    for gives_k, gives_v in [(True, True)] if channels <= 256 else [(True, False), (False, True)]:
        launch_keys = pdl.launch(key_gradients_ampere, target, _grid(args.k), THREADS)
        launch_keys(args, TILES=tiles, GIVES_K=gives_k, GIVES_V=gives_v)
    pdl.launch(query_gradients_ampere, target, _grid(args.q), THREADS)(args, TILES=tiles)
