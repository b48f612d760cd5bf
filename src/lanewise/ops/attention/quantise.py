"""Makes the arrays of `operands` from Q, K and V: `survey` and `settle` find each channel's figures, `quantise` writes.

Two changes leave the result as it is and make the rounding finer. Subtracting one vector from all keys moves each row's
logits together. Rotating queries and keys alike keeps their products, and spreads a large channel over all the others.

One vector is not enough where a head's keys *drift*, so that neighbours are much more alike than distant ones. Each run
of keys then gives up its own mean too, and the attention kernels add that centre's logits back.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import lanewise as lw
from lanewise.layout import Layout, axes, blocked, sliced
from lanewise.ops.attention.launches import follow, split
from lanewise.ops.attention.operands import CHANNELS, KEY_COLUMNS, POSITION_KEYS, RUN, RUNS, TILE

ROW, COL = axes(2)
THREADS, CHUNKS = 128, 16  # in a block of `quantise`, and the most blocks of `survey` for a head
FIGURES = 3  # of a channel: the sum of the sampled keys, and V's least and greatest
SUMS = 4  # over all channels: of the samples, their squares, the pairs of neighbours, and their squared differences
V_WINDOW = 64  # channels that a block transposes
_ACCESS = 8  # adjacent channels that a thread reads
_SHARERS = 32 // _ACCESS  # threads of a warp of `survey` that count the same key
_SAMPLES = 512  # the mean of so many keys, evenly spaced, is centre enough
_DRIFT = 3  # keys drift if their variance is this many times that among neighbours
_SIGNS = 0x6A09E667F3BCC908  # any irregular bits do; these are √2's
_TINY, _LARGEST_SCALE = 2.0**-100, 2.0**80


class Keys(NamedTuple):
    """One head's keys and values, in `count` slots."""

    k: Any
    v: Any
    order: Any  # each slot's key; None if that is the slot's own number
    count: Any
    has_holes: bool  # slots whose key is -1

    @classmethod
    def of(cls, head: Any, k: Any, v: Any, order: Any, counts: Any) -> Keys:
        place = split(head, k.shape[1])
        count = lw.i32(k.shape[2] if counts is None else counts[(*place, 1)])
        own = None if order is None else order[place]
        return cls(k[place], v[place], own, count, has_holes=order is not None and counts is None)

    def read(self, x: Any, slots: Any, layout: Layout, first_channel: Any = 0) -> tuple[Any, Any]:
        """The rows of `x` for a column of slots, and which are no holes. The last slot stands in for those after it."""
        keys = lw.minimum(slots, self.count - 1)
        if self.order is not None:
            keys = keys.map(lambda own: lw.vector(self.order[slot] for slot in own))
        blank = lw.block.full(0, lw.i32, layout)
        runs = zip((blank + keys).regs[::_ACCESS], blank.coords(1).regs[::_ACCESS] + first_channel, strict=True)
        regs = (x[key].tile(_ACCESS, at // _ACCESS).load(mask=not self.has_holes or key >= 0) for key, at in runs)
        return lw.f32(lw.Tile(lw.vector(regs), layout, lw.block)), not self.has_holes or keys >= 0


def _row_numbers(layout: Layout) -> Any:
    return lw.block.full(0, lw.i32, sliced(layout, 1)).coords(0)[:, None]


def _strips(rows: int, width: int) -> Layout:
    """For `width` threads. Each warp has 32 channels to itself, so it reduces them with no barrier."""
    threads = (4, 8, width // 32), (_ACCESS * COL, ROW, 32 * COL)
    return Layout((threads[0], (_ACCESS, rows // 8)), (threads[1], (COL, 8 * ROW)))


def _neighbours(rows: Any, every: Any) -> Any:
    """Slots for 32 rows. The first 16 take one in `every` of the runs' first halves, and the rest are 16 further on."""
    place = rows % (half := RUN // 2) * every
    return place + (place // half + rows // half) * half


@lw.kernel(max_registers=128)  # left to itself, the assembler spills a little to fit more blocks
def survey(k: Any, v: Any, order: Any, counts: Any, parts: Any, sums: Any, *, PDL: lw.Const) -> None:
    """`parts` [K heads, chunks, FIGURES, width] and `sums` [K heads, chunks, warps, SUMS] describe chunks of slots."""
    team, width, (head, chunk) = lw.block, lw.block.size, split(lw.block_idx.x, parts.shape[1])
    layer, few, many = (_strips(rows, width) for rows in (8, RUN, 128 // k.dtype.itemsize))
    follow(PDL)
    keys, figures = Keys.of(head, k, v, order, counts), parts[head, chunk, :FIGURES, :width]
    length = lw.cdiv(keys.count, CHUNKS * TILE) * TILE
    first, end = lw.i32(chunk) * length, min(lw.i32(chunk + 1) * length, keys.count)
    every = 1 if keys.has_holes else max(keys.count // _SAMPLES, 1)

    total, own = team.full(0, lw.f32, layer), lw.vector([0.0] * SUMS, lw.f32)
    for start in range(first, end, RUN * every):
        slots = _neighbours(_row_numbers(few), every) + start
        x, present = keys.read(keys.k, slots, few)
        counted = lw.f32((slots < end) & present)
        total += (x * counted).reshape(-1, 8, width).sum(0)
        (a, b), (has_a, has_b) = (y.reshape(2, RUN // 2, -1).permute(1, 2, 0).split() for y in (x, counted))
        terms = counted, x * x * counted, has_a * has_b, (a - b) * (a - b) * (has_a * has_b)
        own += lw.vector(sum(term.regs) for term in terms)
    total.sum(0).store(figures[0])
    by_lane = lw.Tile(own, Layout((lw.warp.size, SUMS), (ROW, COL)), lw.warp)
    by_lane.sum(0).store(sums[head, chunk, lw.warp_idx, :SUMS])

    least, most = team.full(math.inf, lw.f32, layer), team.full(-math.inf, lw.f32, layer)
    for start in range(first, end, many.extents[0]):
        x, present = keys.read(keys.v, _row_numbers(many) + start, many)
        least = lw.minimum(least, lw.where(present, x, math.inf).reshape(-1, 8, width).min(0))
        most = lw.maximum(most, lw.where(present, x, -math.inf).reshape(-1, 8, width).max(0))
    least.min(0).store(figures[1])
    most.max(0).store(figures[2])


@lw.kernel
def settle(parts: Any, sums: Any, centres: Any, drifts: Any, v_scales: Any, *, PDL: lw.Const) -> None:
    """K's centre and whether it drifts, and the 254 steps that span V. A thread takes a channel."""
    head, channel, team = lw.block_idx.x, lw.thread_idx.x, lw.block
    follow(PDL)
    neutral = 0, math.inf, -math.inf
    found = [parts[head, :, i, channel].tile(CHUNKS, 0).load(fill=x) for i, x in enumerate(neutral)]
    total, least, most = sum(found[0]), min(found[1]), max(found[2])
    number, squares, pairs, gaps = (sum(sums[head, :, lw.warp_idx, i].tile(CHUNKS, 0).load()) for i in range(SUMS))
    number, pairs = max(number / _SHARERS, 1.0), max(pairs / _SHARERS, 1.0)
    centres[head, channel] = centre = total / number
    excess = (squares / number - _DRIFT * gaps / (2 * pairs)) / lw.warp.size - centre * centre
    excess = team.full(excess, lw.f32, blocked(team.size, team.size)).sum(scratch=lw.shared(lw.f32, lw.warp.count))
    drifts.at(head).store(excess > 0, mask=team.leader)
    step = max((most - least) / 254, 0.0)
    v_scales[head, 0, channel] = step
    v_scales[head, 1, channel] = lw.floor(least / step) * step if least < 0 < most and step > _TINY else least


def rotate(x: lw.Tile) -> Any:
    """Each row times a Hadamard matrix with signs. Channels come out in another order, the same for every row."""
    n, quad = len(x.regs), lw.lane_idx % 4
    regs = lw.vector(-item if _SIGNS >> i & 1 else item for i, item in enumerate(x.regs))
    for _ in range(n.bit_length() - 1):
        regs = lw.vector([regs[::2] + regs[1::2], regs[::2] - regs[1::2]])
    # Lanes 2 and 3 take the first of these steps the other way round, which is a sign for lane 3's channels.
    for bit, subtracts in ((1, (quad == 1) | (quad == 2)), (2, quad >= 2)):
        regs = lw.fma(regs, lw.where(subtracts, -1.0, 1.0), lw.shuffle_xor(regs, bit))
    return lw.Tile(regs, _quads(4 * n, 16), x.group)


def _quads(width: int, run: int) -> Layout:
    """Four threads take turns along each of 32 rows."""
    return Layout(((4, RUN), (run, width // (4 * run))), ((run * COL, ROW), (COL, 4 * run * COL)))


def _quantise_q(q: Any, index: Any, scale: Any, q8: Any, q_scales: Any, width: int) -> None:
    x = rotate(lw.f32(lw.block.load(q.tile((RUN, width), (index, 0)), _quads(width, _ACCESS))))
    largest = lw.maximum(abs(x).max(axis=1, keepdims=True), _TINY)
    factor = lw.divide(lw.copysign(127.0, scale), largest, fast=True)
    own = slice(index * RUN, (index + 1) * RUN)
    lw.round_to_bytes(x * factor, dtype=lw.i8).store(q8[own, :width])
    gain = largest * (math.log2(math.e) / (127 * width)) * abs(scale)  # the rotations grew each product by `width`
    lw.where(lw.isinf(largest), math.nan, lw.minimum(gain, _LARGEST_SCALE)).store(q_scales[own, None])


def _centre_run(x: lw.Tile, counted: lw.Tile, k_centre: Any) -> tuple[Any, Any]:
    """The keys less their mean as it is stored, so that its rounding costs nothing; and its scale."""
    team, warps, width = lw.block, lw.warp.count, x.shape[1]
    sums, centre, scratch = lw.shared(lw.f32, (warps, width)), lw.shared(lw.f32, width), lw.shared(lw.f32, warps)
    (x * counted).reshape(warps, -1, width).sum(1).store(sums)
    number = lw.maximum(counted.sum(scratch=scratch), 1.0)  # which also syncs
    mean = sum(team.load(row, blocked(width, THREADS)) for row in sums) / number  # in few registers
    scale = lw.maximum(abs(mean).max(scratch=scratch), _TINY) * (1 / 127)
    steps = lw.rint(mean / scale)
    steps.store(k_centre[:width])
    (steps * scale).store(centre)
    team.sync()
    return x - team.load(centre[None], x), scale


@lw.device
def _quantise_k(
    keys: Keys, index: Any, centre: Any, drifts: Any, k8: Any, k_centres: Any, k_scales: Any, width: int
) -> None:
    layout, (tile, run) = _quads(width, _ACCESS), divmod(index, RUNS)
    x, present = keys.read(keys.k, slots := _row_numbers(layout) + lw.i32(index) * RUN, layout)
    x, centre_scale = rotate(x - lw.block.load(centre[None, :width], layout)), lw.f32(0)
    if drifts:
        x, centre_scale = _centre_run(x, lw.f32((slots < keys.count) & present), k_centres[tile, run])
    sizes = lw.where(present, abs(x).max(axis=1, keepdims=True), 0.0)
    largest = lw.maximum(sizes.max(scratch=lw.shared(lw.f32, lw.warp.count)), _TINY)
    octets = lw.round_to_bytes(x * lw.where(present, lw.divide(127.0, largest, fast=True), 0.0), dtype=lw.i8)
    key, quad = divmod(lw.block.rank, 4)
    k8[tile * TILE + KEY_COLUMNS(run * RUN + key), :width].reshape(-1, 4, 16)[:, quad].store(octets.regs)
    k_scales[tile, :2, run].store(lw.vector([largest * (1 / 127), centre_scale]), mask=lw.block.leader)


def _quantise_v(keys: Keys, tile: Any, window: Any, v_scales: Any, v8: Any, width: int) -> None:
    """A thread transposes eight channels of the keys at eight adjacent positions."""
    threads = (4, 16, 2), (_ACCESS * COL, 8 * ROW, 4 * _ACCESS * COL)
    by_key, by_channel = (Layout((threads[0], (8, 8)), (threads[1], axes)) for axes in ((COL, ROW), (ROW, COL)))
    slots = _row_numbers(by_key).map(lambda positions: lw.vector(POSITION_KEYS(i) for i in positions))
    x, present = keys.read(keys.v, slots + lw.i32(tile) * TILE, by_key, window * V_WINDOW)
    step, base = (lw.block.load(row[None, :width].tile((1, V_WINDOW), (0, window)), x) for row in v_scales[:2])
    steps = lw.where(present, (x - base) * lw.where(step > _TINY, lw.divide(1.0, step, fast=True), 0.0), 0.0)
    octets, first = lw.round_to_bytes(lw.convert_layout(steps, by_channel, free=True)), tile * width + window * V_WINDOW
    octets.T.take(CHANNELS, axis=0).store(v8[first : first + V_WINDOW, :TILE])


@lw.kernel
def quantise(
    q: Any, k: Any, v: Any, order: Any, counts: Any, centres: Any, drifts: Any, v_scales: Any, scale: float,
    q8: Any, k8: Any, v8: Any, q_scales: Any, k_scales: Any, k_centres: Any, *, WIDTH: lw.Const, PDL: lw.Const,
) -> None:  # fmt: skip
    """Blocks take V, then K, then Q. V goes backwards, since the cache still holds the end of the survey."""
    block, windows = lw.block_idx.x, WIDTH // V_WINDOW
    heads, tiles = k_scales.shape[:2]
    v_blocks, k_blocks = heads * tiles * windows, heads * tiles * RUNS
    follow(PDL)
    if block < v_blocks:
        head, tile = split((v_blocks - 1 - block) // windows, tiles)
        keys = Keys.of(head, k, v, order, counts)
        if tile * TILE < keys.count:
            _quantise_v(keys, tile, block % windows, v_scales[head], v8[head], WIDTH)
    elif block < v_blocks + k_blocks:
        head, index = split(block - v_blocks, tiles * RUNS)
        keys = Keys.of(head, k, v, order, counts)
        if index // RUNS * TILE < keys.count:
            _quantise_k(keys, index, centres[head], drifts[head], k8[head], k_centres[head], k_scales[head], WIDTH)
    else:
        head, index = split(block - v_blocks - k_blocks, q8.shape[1] // RUN)
        _quantise_q(q[split(head, q.shape[1])], index, scale, q8[head], q_scales[head], WIDTH)


def blocks_for(q8: lw.Array, k_scales: lw.Array) -> int:
    (heads, queries, width), (k_heads, tiles) = q8.shape, k_scales.shape[:2]
    return int(k_heads * tiles * (width // V_WINDOW + RUNS) + heads * queries // RUN)
