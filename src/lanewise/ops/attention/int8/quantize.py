"""Writes the arrays of `operands` from Q, K and V.

Two changes leave the result as it is and make the rounding finer. K smoothing subtracts one vector from all keys, which
moves each row's logits together. A Hadamard rotation of queries and keys alike keeps their dot products, and spreads a
large channel over all the others.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise.layout import Layout, axes
from lanewise.ops.attention.int8 import statistics as kv_statistics
from lanewise.ops.attention.int8.keys import KV, VECTOR, HeadKV, row_numbers
from lanewise.ops.attention.int8.operands import (
    BLOCK_N,
    CHANNELS,
    GROUP,
    GROUPS,
    KEY_COLUMNS,
    POSITION_KEYS,
    QuantizedQKV,
)
from lanewise.ops.attention.int8.statistics import TINY
from lanewise.ops.attention.schedule import unsigned_divmod
from lanewise.ops.common import pdl
from lanewise.ops.common.reduce import total, warp_sum
from lanewise.ops.common.structs import on_host, pack

ROW, COL = axes(2)
_THREADS = 128
_V_CHANNELS = 64  # that a block transposes
_SIGNS = 0x6A09E667F3BCC908  # any irregular bits do; these are √2's
_LARGEST_SCALE = 2.0**80


class QuantizeArgs(NamedTuple):
    q: lw.Tensor
    kv: KV
    k_mean: lw.Tensor
    scale: float
    out: QuantizedQKV  # whose `v_scales` are known already
    head_dim: lw.Const
    coarse_from: float | None  # a relative error
    coarse_values: lw.Tensor | None  # [K head, block, part, warp]


def _quads(head_dim: int, vector: int) -> Layout:
    """Four threads take turns along each of 32 rows."""
    return Layout(((4, GROUP), (vector, head_dim // (4 * vector))), ((vector * COL, ROW), (COL, 4 * vector * COL)))


def rotate(x: lw.Tile) -> lw.Tile:
    """Each row times a Hadamard matrix with signs. Channels come out in another order, the same for every row."""
    count = len(x.regs)
    quad_lane = lw.lane_idx % 4
    regs = lw.vector(-item if _SIGNS >> i & 1 else item for i, item in enumerate(x.regs))
    for _ in range(count.bit_length() - 1):
        regs = lw.vector([regs[::2] + regs[1::2], regs[::2] - regs[1::2]])
    # Lanes 2 and 3 take the first of these steps the other way round, which is a sign for lane 3's channels.
    for bit, subtracts in ((1, (quad_lane == 1) | (quad_lane == 2)), (2, quad_lane >= 2)):
        regs = lw.fma(regs, lw.where(subtracts, -1.0, 1.0), lw.shuffle_xor(regs, bit))
    return lw.Tile(regs, _quads(4 * count, 16), x.group)


def _quantize_q(args: QuantizeArgs, head: lw.Scalar, index: lw.Scalar) -> None:
    """The `index`-th 32 queries, each with its own scale."""
    head_dim = args.head_dim
    q = args.q[unsigned_divmod(head, args.q.shape[1])]
    rotated = rotate(lw.f32(lw.block.load(q.tile((GROUP, head_dim), (index, 0)), _quads(head_dim, VECTOR))))
    largest = lw.maximum(abs(rotated).max(axis=1, keepdims=True), TINY)
    factor = lw.divide(lw.copysign(127.0, args.scale), largest, fast=True)
    rows = slice(index * GROUP, (index + 1) * GROUP)
    lw.round_to_bytes(rotated * factor, dtype=lw.i8).store(args.out.q[head][rows, :head_dim])
    scale = largest * (math.log2(math.e) / (127 * head_dim)) * abs(args.scale)  # rotating grew each score by head_dim
    lw.where(lw.isinf(largest), math.nan, lw.minimum(scale, _LARGEST_SCALE)).store(args.out.q_scales[head][rows, None])


def _quantize_k(args: QuantizeArgs, own: HeadKV, head: lw.Scalar, index: lw.Scalar) -> None:
    """The `index`-th group of keys, with one scale."""
    head_dim = args.head_dim
    layout = _quads(head_dim, VECTOR)
    block, group = divmod(index, GROUPS)
    k, is_present = own.read(own.k, row_numbers(layout) + lw.i32(index) * GROUP, layout)
    k = rotate(k - lw.block.load(args.k_mean[head][None, :head_dim], layout))
    row_largest = lw.where(is_present, abs(k).max(axis=1, keepdims=True), 0.0)
    largest = lw.maximum(row_largest.max(scratch=lw.shared(lw.f32, lw.warp.count)), TINY)
    factor = lw.where(is_present, lw.divide(127.0, largest, fast=True), 0.0)
    quantized = lw.round_to_bytes(k * factor, dtype=lw.i8)
    key, quad_lane = divmod(lw.block.rank, 4)
    row = args.out.k[head][block * BLOCK_N + KEY_COLUMNS(group * GROUP + key), :head_dim]
    row.reshape(-1, 4, 16)[:, quad_lane].store(quantized.regs)
    args.out.k_scales.at(head, block, group).store(largest * (1 / 127), mask=lw.block.leader)


def _coarseness(v: lw.Tile, step: lw.Tile, is_key: lw.Tile, coarse_from: float) -> lw.Value:
    """Over this warp's keys and 32 channels: the sum of the values' squared relative errors, where those are large.

    A query that attends to such a value, or to a document of them, has that error. Zeros are exact, and so are holes.
    """
    inverse_step = lw.divide(1.0, lw.maximum(step.reshape(1, -1, 32).max(axis=2, keepdims=True), TINY), fast=True)
    noise = ((step.reshape(1, -1, 32) * inverse_step) ** 2).sum(axis=2) / 12
    size = ((v.reshape(BLOCK_N, -1, 32) * inverse_step) ** 2).sum(axis=2)
    error = lw.divide(noise, size, fast=True)
    counted = lw.where(is_key & (size > 0) & (error > coarse_from**2), error, 0.0)
    return warp_sum(total(counted.regs)) / 4  # four lanes hold each


def _quantize_v(args: QuantizeArgs, own: HeadKV, head: lw.Scalar, block: lw.Scalar, part: lw.Scalar) -> None:
    """One `part` of a block's channels. A thread transposes eight channels of the keys at eight adjacent positions."""
    shape = (4, 16, 2), (8, 8)
    thread_strides = VECTOR * COL, 8 * ROW, 4 * VECTOR * COL
    by_key = Layout(shape, (thread_strides, (COL, ROW)))
    by_channel = Layout(shape, (thread_strides, (ROW, COL)))
    keys = row_numbers(by_key).map(lambda positions: lw.vector(POSITION_KEYS(i) for i in positions))
    v, is_present = own.read(own.v, keys + lw.i32(block) * BLOCK_N, by_key, part * _V_CHANNELS)
    scales = (row[None, : args.head_dim].tile((1, _V_CHANNELS), (0, part)) for row in args.out.v_scales[head][:2])
    step, base = (lw.block.load(row, v) for row in scales)
    steps = lw.where(is_present, (v - base) * lw.where(step > TINY, lw.divide(1.0, step, fast=True), 0.0), 0.0)
    quantized = lw.round_to_bytes(lw.convert_layout(steps, by_channel, free=True))
    first = block * args.head_dim + part * _V_CHANNELS
    quantized.T.take(CHANNELS, axis=0).store(args.out.v[head][first : first + _V_CHANNELS, :BLOCK_N])
    if args.coarse_values is not None and args.coarse_from is not None:
        is_key = keys + lw.i32(block) * BLOCK_N < own.length
        charge = _coarseness(v, step, is_key, args.coarse_from) / (args.head_dim // 32)
        args.coarse_values.at(head, block, part, lw.warp_idx).store(charge, mask=lw.warp.leader)


@lw.kernel
def quantize_qkv(args: QuantizeArgs) -> None:
    """Blocks take V, then K, then Q. V goes backwards, since the cache still holds what the statistics read last."""
    index = lw.block_idx.x
    v_parts = args.head_dim // _V_CHANNELS
    kv_heads = args.out.k_scales.shape[0]
    blocks = lw.cdiv(args.kv.k.shape[2], BLOCK_N)
    v_work = kv_heads * blocks * v_parts
    k_work = kv_heads * blocks * GROUPS
    pdl.wait_and_launch_dependents()
    if index < v_work:
        head, block = unsigned_divmod((v_work - 1 - index) // v_parts, blocks)
        _quantize_v(args, args.kv.of_head(head), head, block, index % v_parts)
    elif index < v_work + k_work:
        head, group = unsigned_divmod(index - v_work, blocks * GROUPS)
        _quantize_k(args, args.kv.of_head(head), head, group)
    else:
        _quantize_q(args, *unsigned_divmod(index - v_work - k_work, args.out.q.shape[1] // GROUP))


def launch(q: lw.Array, kv: KV, scale: float, out: QuantizedQKV, coarse_from: float | None) -> lw.Array | None:
    """With `coarse_from` it gives [K head, ...] of `_coarseness`, whose sum is over a head's keys."""
    heads, padded_queries, head_dim = out.q.shape
    kv_heads = out.k.shape[0]
    blocks = lw.cdiv(kv.k.shape[2], BLOCK_N)
    v_parts = head_dim // _V_CHANNELS
    k_mean = kv_statistics.launch(kv, on_host(out.v_scales), blocks)
    coarse_values = (
        None if coarse_from is None else lw.empty((kv_heads, blocks, v_parts, _THREADS // 32), lw.f32, like=q)
    )
    fields = {
        "k_mean": k_mean,
        "scale": scale,
        "head_dim": head_dim,
        "coarse_from": coarse_from,
        "coarse_values": coarse_values,
    }
    grid = kv_heads * blocks * (v_parts + GROUPS) + heads * padded_queries // GROUP
    pdl.launch(quantize_qkv, lw.target_of(q), grid, _THREADS)(pack(QuantizeArgs, q=q, kv=kv, out=out, **fields))
    return coarse_values and coarse_values.reshape(kv_heads, -1)
