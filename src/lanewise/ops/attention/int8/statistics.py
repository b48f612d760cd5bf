"""What quantisation needs to know of each head: the mean of its keys, whether they drift, and the range of V.

Keys *drift* if neighbours are much more alike than distant ones. One mean is then not enough to smooth them.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise.layout import Layout, axes, blocked
from lanewise.ops.attention.config import BLOCK_N
from lanewise.ops.attention.int8.keys import KV, VECTOR, row_numbers
from lanewise.ops.attention.int8.operands import GROUP
from lanewise.ops.attention.schedule import unsigned_divmod
from lanewise.ops.common import pdl
from lanewise.ops.common.structs import pack

ROW, COL = axes(2)
TINY = 2.0**-100
_MOST_CHUNKS = 16  # of a head's keys; a block takes one
K_SUM, V_MIN, V_MAX = _PER_CHANNEL = range(3)
_DRIFT_SUMS = 4  # over all channels: of the samples, their squares, the pairs of neighbours, and their squared gaps
_LANES_PER_KEY = 32 // VECTOR  # threads of a warp that count the same key
_SAMPLES = 512  # the mean of so many keys, evenly spaced, is close enough
_DRIFT = 3  # keys drift if their variance is this many times that among neighbours


class Partials(NamedTuple):
    per_channel: lw.Tensor  # [K head, chunk, K_SUM or V_MIN or V_MAX, channel]
    drift_sums: lw.Tensor  # [K head, chunk, warp, sum]


class Statistics(NamedTuple):
    k_mean: lw.Tensor  # [K head, channel]
    drifts: lw.Tensor  # [K head]


def _strips(rows: int, head_dim: int) -> Layout:
    """For `head_dim` threads. Each warp has 32 channels to itself, so it reduces them with no barrier."""
    return Layout(((4, 8, head_dim // 32), (VECTOR, rows // 8)), ((VECTOR * COL, ROW, 32 * COL), (COL, 8 * ROW)))


def _neighbours(rows: lw.Tile, every: lw.Scalar) -> lw.Tile:
    """Slots for 32 rows. The first 16 take one in `every` of the groups' first halves, and the rest are 16 further."""
    half = GROUP // 2
    place = rows % half * every
    return place + (place // half + rows // half) * half


@lw.kernel(max_registers=128)  # left to itself, the assembler spills a little to fit more blocks
def kv_partial_stats(kv: KV, partials: Partials) -> None:
    head_dim = lw.block.size
    head, chunk = unsigned_divmod(lw.block_idx.x, partials.per_channel.shape[1])
    sum_layout = _strips(8, head_dim)
    k_layout = _strips(GROUP, head_dim)
    v_layout = _strips(128 // kv.k.dtype.itemsize, head_dim)
    pdl.wait_and_launch_dependents()
    own = kv.of_head(head)
    per_channel = partials.per_channel[head, chunk, : len(_PER_CHANNEL), :head_dim]
    chunk_length = lw.cdiv(own.length, _MOST_CHUNKS * BLOCK_N) * BLOCK_N
    first = lw.i32(chunk) * chunk_length
    end = lw.minimum(lw.i32(chunk + 1) * chunk_length, own.length)
    every = 1 if own.has_holes else lw.maximum(own.length // _SAMPLES, 1)

    k_sum = lw.block.full(0, lw.f32, sum_layout)
    drift_sums = lw.vector([0.0] * _DRIFT_SUMS, lw.f32)
    for start in range(first, end, GROUP * every):
        slots = _neighbours(row_numbers(k_layout), every) + start
        k, is_present = own.read(own.k, slots, k_layout)
        counted = lw.f32((slots < end) & is_present)
        k_sum += (k * counted).reshape(-1, 8, head_dim).sum(0)
        (a, b), (has_a, has_b) = (x.reshape(2, GROUP // 2, -1).permute(1, 2, 0).split() for x in (k, counted))
        terms = counted, k * k * counted, has_a * has_b, (a - b) * (a - b) * (has_a * has_b)
        drift_sums += lw.vector(sum(term.regs) for term in terms)
    k_sum.sum(0).store(per_channel[K_SUM])
    by_lane = lw.Tile(drift_sums, Layout((lw.warp.size, _DRIFT_SUMS), (ROW, COL)), lw.warp)
    by_lane.sum(0).store(partials.drift_sums[head, chunk, lw.warp_idx, :_DRIFT_SUMS])

    v_min = lw.block.full(math.inf, lw.f32, sum_layout)
    v_max = lw.block.full(-math.inf, lw.f32, sum_layout)
    for start in range(first, end, v_layout.extents[0]):
        v, is_present = own.read(own.v, row_numbers(v_layout) + start, v_layout)
        v_min = lw.minimum(v_min, lw.where(is_present, v, math.inf).reshape(-1, 8, head_dim).min(0))
        v_max = lw.maximum(v_max, lw.where(is_present, v, -math.inf).reshape(-1, 8, head_dim).max(0))
    v_min.min(0).store(per_channel[V_MIN])
    v_max.max(0).store(per_channel[V_MAX])


@lw.kernel
def kv_finalize_stats(partials: Partials, statistics: Statistics, v_scales: lw.Tensor) -> None:
    """It also finds the 254 steps that span V. A thread takes a channel."""
    head = lw.block_idx.x
    channel = lw.thread_idx.x
    pdl.wait_and_launch_dependents()

    def per_chunk(figure: int, neutral: float) -> lw.Vector:
        return partials.per_channel[head, :, figure, channel].tile(_MOST_CHUNKS, 0).load(fill=neutral)

    k_sums = per_chunk(K_SUM, 0)
    v_minima = per_chunk(V_MIN, math.inf)
    v_maxima = per_chunk(V_MAX, -math.inf)
    k_sum = sum(k_sums)
    v_min: lw.Value = min(v_minima)
    v_max: lw.Value = max(v_maxima)
    drift_sums = partials.drift_sums[head, :, lw.warp_idx]
    samples, squares, pairs, gaps = (sum(drift_sums[:, i].tile(_MOST_CHUNKS, 0).load()) for i in range(_DRIFT_SUMS))
    samples = max(samples / _LANES_PER_KEY, 1.0)
    pairs = max(pairs / _LANES_PER_KEY, 1.0)
    k_mean = k_sum / samples
    statistics.k_mean[head, channel] = k_mean

    excess_variance = (squares / samples - _DRIFT * gaps / (2 * pairs)) / lw.warp.size - k_mean * k_mean
    by_channel = lw.block.full(excess_variance, lw.f32, blocked(lw.block.size, lw.block.size))
    total_excess = by_channel.sum(scratch=lw.shared(lw.f32, lw.warp.count))
    statistics.drifts.at(head).store(total_excess > 0, mask=lw.block.leader)

    step = lw.maximum((v_max - v_min) / 254, 0.0)
    v_scales[head, 0, channel] = step
    v_scales[head, 1, channel] = lw.floor(v_min / step) * step if v_min < 0 < v_max and step > TINY else v_min


def launch(kv: KV, v_scales: lw.Array, blocks: int) -> Statistics:
    """It fills in `v_scales` too. `blocks` counts those of a head's keys."""
    heads, _, head_dim = v_scales.shape
    chunks = min(blocks, _MOST_CHUNKS)
    target = lw.target_of(v_scales)
    per_channel = lw.empty((heads, chunks, len(_PER_CHANNEL), head_dim), lw.f32, like=v_scales)
    drift_sums = lw.empty((heads, chunks, head_dim // 32, _DRIFT_SUMS), lw.f32, like=v_scales)
    k_mean = lw.empty((heads, head_dim), lw.f32, like=v_scales)
    drifts = lw.empty(heads, lw.bool_, like=v_scales)
    partials = pack(Partials, per_channel=per_channel, drift_sums=drift_sums)
    statistics = pack(Statistics, k_mean=k_mean, drifts=drifts)
    pdl.launch(kv_partial_stats, target, heads * chunks, head_dim)(kv, partials)
    pdl.launch(kv_finalize_stats, target, heads, head_dim)(partials, statistics, v_scales)
    return statistics
