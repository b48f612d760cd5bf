"""What quantisation needs to know of each head: the mean of its keys, and the range of each channel of V."""

from __future__ import annotations

import math

import lanewise as lw
from lanewise.layout import Layout, axes
from lanewise.ops.attention.int8.keys import KV, VECTOR, row_numbers
from lanewise.ops.attention.int8.operands import BLOCK_N, GROUP
from lanewise.ops.attention.schedule import unsigned_divmod
from lanewise.ops.common import pdl
from lanewise.ops.common.reduce import total

ROW, COL = axes(2)
TINY = 2.0**-100
_MOST_CHUNKS = 16  # of a head's keys; a block takes one
_SAMPLES = 512  # the mean of so many keys, evenly spaced, is close enough
K_SUM, K_COUNT, V_MIN, V_MAX = _FIGURES = range(4)


def _strips(rows: int, head_dim: int) -> Layout:
    """For `head_dim` threads. Each warp has 32 channels to itself, so it reduces them with no barrier."""
    return Layout(((4, 8, head_dim // 32), (VECTOR, rows // 8)), ((VECTOR * COL, ROW, 32 * COL), (COL, 8 * ROW)))


@lw.kernel(max_registers=128)  # left to itself, the assembler spills a little to fit more blocks
def kv_partial_stats(kv: KV, partials: lw.Tensor) -> None:
    """`partials` is [K head, chunk, figure, channel]."""
    head_dim = lw.block.size
    head, chunk = unsigned_divmod(lw.block_idx.x, partials.shape[1])
    sum_layout = _strips(8, head_dim)
    k_layout = _strips(GROUP, head_dim)
    v_layout = _strips(128 // kv.k.dtype.itemsize, head_dim)
    pdl.wait_and_launch_dependents()
    own = kv.of_head(head)
    figures = partials[head, chunk, : len(_FIGURES), :head_dim]
    chunk_length = lw.cdiv(own.length, _MOST_CHUNKS * BLOCK_N) * BLOCK_N
    first = lw.i32(chunk) * chunk_length
    end = lw.minimum(lw.i32(chunk + 1) * chunk_length, own.length)
    every = lw.maximum(own.length // _SAMPLES, 1) if own.is_seen is None else 1  # a sample could be all holes

    k_sum = lw.block.full(0, lw.f32, sum_layout)
    k_count = lw.block.full(0, lw.f32, row_numbers(sum_layout))
    for start in range(first, end, GROUP * every):
        keys = row_numbers(k_layout) * every + start
        k, is_present = own.read(own.k, keys, k_layout)
        counted = lw.f32((keys < end) & is_present)
        k_sum += (k * counted).reshape(-1, 8, head_dim).sum(0)
        k_count += counted.reshape(-1, 8, 1).sum(0)
    k_sum = k_sum.sum(0)
    k_sum.store(figures[K_SUM])
    lw.block.full(k_count.sum(), lw.f32, k_sum).store(figures[K_COUNT])

    v_min = lw.block.full(math.inf, lw.f32, sum_layout)
    v_max = lw.block.full(-math.inf, lw.f32, sum_layout)
    for start in range(first, end, v_layout.extents[0]):
        v, is_present = own.read(own.v, row_numbers(v_layout) + start, v_layout)
        v_min = lw.minimum(v_min, lw.where(is_present, v, math.inf).reshape(-1, 8, head_dim).min(0))
        v_max = lw.maximum(v_max, lw.where(is_present, v, -math.inf).reshape(-1, 8, head_dim).max(0))
    v_min.min(0).store(figures[V_MIN])
    v_max.max(0).store(figures[V_MAX])


@lw.kernel
def kv_finalize_stats(partials: lw.Tensor, k_mean: lw.Tensor, v_scales: lw.Tensor) -> None:
    """It finds the 254 steps that span V, and which hold 0 if its range does. A thread takes a channel."""
    head = lw.block_idx.x
    channel = lw.thread_idx.x
    pdl.wait_and_launch_dependents()

    def by_chunk(figure: int, neutral: float) -> lw.Vector:
        return partials[head, :, figure, channel].tile(_MOST_CHUNKS, 0).load(fill=neutral)

    k_sums = by_chunk(K_SUM, 0)
    k_counts = by_chunk(K_COUNT, 0)
    v_min: lw.Value = min(by_chunk(V_MIN, math.inf))
    v_max: lw.Value = max(by_chunk(V_MAX, -math.inf))
    k_mean[head, channel] = total(k_sums) / lw.maximum(total(k_counts), 1.0)
    step = lw.maximum((v_max - v_min) / 254, 0.0)
    v_scales[head, 0, channel] = step
    v_scales[head, 1, channel] = lw.floor(v_min / step) * step if v_min < 0 < v_max and step > TINY else v_min


def launch(kv: KV, v_scales: lw.Array, blocks: int) -> lw.Array:
    """It fills in `v_scales`, and gives the keys' means. `blocks` counts those of a head's keys."""
    heads, _, head_dim = v_scales.shape
    chunks = min(blocks, _MOST_CHUNKS)
    target = lw.target_of(v_scales)
    partials = lw.empty((heads, chunks, len(_FIGURES), head_dim), lw.f32, like=v_scales)
    k_mean = lw.empty((heads, head_dim), lw.f32, like=v_scales)
    pdl.launch(kv_partial_stats, target, heads * chunks, head_dim)(kv, partials)
    pdl.launch(kv_finalize_stats, target, heads, head_dim)(partials, k_mean, v_scales)
    return k_mean
