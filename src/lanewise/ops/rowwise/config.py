"""How rows are divided among threads. That depends only on their length and type, and so does the order of each sum."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import lanewise as lw
from lanewise.layout import Layout, axes
from lanewise.ops.common.results import round_up

ROW, COL = axes(2)
BACKWARD_THREADS_PER_SM = 512
_BACKWARD_THREADS = 256
_FEWEST_BYTES = 2048  # of a block's rows; an H100 cannot start smaller blocks as fast as its memory feeds them


class RowConfig(NamedTuple):
    rows_per_block: int
    blocks_per_row: int  # which form a cluster
    threads_per_row: int  # in each of those blocks
    vectors_per_thread: int
    vector: int  # adjacent elements in one access
    rereads: bool  # the row is longer than all that; the rest is read again for each pass
    weights_in: Literal["registers", "shared", "global"] = "registers"  # while a row is reduced
    is_ragged: bool = False  # a vector may straddle the row's end

    @property
    def threads(self) -> int:
        return self.rows_per_block * self.threads_per_row

    @property
    def layout(self) -> Layout:
        threads = self.blocks_per_row * self.threads_per_row
        return Layout(
            ((threads, self.rows_per_block), (self.vector, self.vectors_per_thread)),
            ((self.vector * COL, ROW), (COL, threads * self.vector * COL)),
        )

    @lw.device
    def reread_tiles(self, length: int) -> Iterable[int]:
        """Those of a row that come after the one in registers."""
        return range(1, lw.cdiv(length, self.layout.extents[1])) if self.rereads else ()

    def is_inside(self, tile: lw.Tile, length: lw.Scalar, j: lw.Scalar) -> lw.Tile:
        """Which elements of a row's `j`-th tile are before its end. Unless it is ragged, a vector takes one test."""
        columns = tile.coords(1).regs
        step = 1 if self.is_ragged else self.vector
        tests = columns[::step] < length - j * self.layout.extents[1]
        return lw.Tile(tests[[i // step for i in range(len(columns))]], tile, tile.group)

    def row_groups(self, shape: tuple[int, ...]) -> int:
        """How many clusters' worth of rows an array of two or more axes has."""
        return math.prod(shape[:-2]) * lw.cdiv(shape[-2], self.rows_per_block)


def next_power_of_two(n: int) -> int:
    """The least that is `n` or more."""
    return 1 << (n - 1).bit_length()


def _vector(n: int, dtype: lw.DType, target: lw.Target) -> int:
    """Tiles realign a long row of odd length, where they can, and that beats accesses of under 8 bytes."""
    widest = 16 // dtype.itemsize
    dividing = math.gcd(n, widest)
    return widest if 2 * dividing < widest and n >= 8 * widest and not target.is_amd else dividing


def _whole_warps(threads: int, target: lw.Target) -> int:
    """Or a power of two that divides a warp."""
    return next_power_of_two(threads) if threads < target.warp_size else round_up(threads, target.warp_size)


def _can_stage(weight: lw.Array, vector: int) -> bool:
    """Whether each of its vectors is 16 aligned bytes, as `cp.async` needs."""
    return vector * weight.dtype.itemsize == 16 and weight.address % 16 == 0 and weight.strides == (1,)


def forward_config(n: int, dtype: lw.DType, target: lw.Target, weights: Sequence[lw.Array] = ()) -> RowConfig:
    """A thread takes 16 bytes while threads last, then up to 64 while blocks last, and at most 128."""
    vector = _vector(n, dtype, target)
    is_ragged = n % vector != 0
    vectors = lw.cdiv(n, vector)
    in_16_bytes = 16 // (vector * dtype.itemsize)
    preferred = min(4 * in_16_bytes, 24)
    most = min(8 * in_16_bytes, 24)
    threads = min(_whole_warps(max(lw.cdiv(vectors, in_16_bytes), 8), target), 256)
    blocks = min(next_power_of_two(lw.cdiv(vectors, threads * preferred)), target.max_cluster)
    needed = lw.cdiv(vectors, threads * blocks)
    if blocks == 1:
        threads = min(threads, round_up(lw.cdiv(vectors, needed), 64))
    rows = min(next_power_of_two(lw.cdiv(_FEWEST_BYTES, n * dtype.itemsize)), 256 // threads)
    config = RowConfig(rows, blocks, threads, min(needed, most), vector, needed > most, is_ragged=is_ragged)
    can_stage = bool(weights) and all(_can_stage(weight, vector) for weight in weights)
    if len(weights) > 1 and blocks == 1 and needed > 2 * in_16_bytes:
        return config._replace(weights_in="global")  # in registers, so many would cost the SM a block
    one_block = config._replace(blocks_per_row=1, threads_per_row=128 * blocks, weights_in="shared")
    one_block = one_block._replace(vectors_per_thread=lw.cdiv(vectors, one_block.threads))
    staged_bytes = 16 * len(weights) * one_block.threads * one_block.vectors_per_thread
    if (
        len(weights) > 1
        and blocks in (2, 4)
        and needed <= preferred
        and can_stage
        and staged_bytes < target.shared_bytes
    ):
        return one_block
    return config._replace(weights_in="shared") if blocks > 1 and needed > 4 and can_stage else config


def backward_config(n: int, dtype: lw.DType, target: lw.Target) -> RowConfig:
    """A thread takes 32 bytes of a row, in at most eight accesses."""
    vector = _vector(n, dtype, target)
    vectors = lw.cdiv(n, vector)
    config = functools.partial(RowConfig, vector=vector, rereads=False, is_ragged=n % vector != 0)
    per_thread = min(32 // (vector * dtype.itemsize), 8)
    needed = lw.cdiv(vectors, per_thread)
    if needed <= _BACKWARD_THREADS // 2:
        threads = _whole_warps(max(needed, 8 if n % vector else 4), target)
        return config(_BACKWARD_THREADS // threads, 1, threads, lw.cdiv(vectors, threads))
    blocks = next_power_of_two(lw.cdiv(needed, BACKWARD_THREADS_PER_SM))
    if _BACKWARD_THREADS < lw.cdiv(needed, blocks) <= 320:  # an SM holds one such block, but three of half the size
        blocks *= 2
    blocks = min(blocks, target.max_cluster, 8)
    threads = min(round_up(lw.cdiv(needed, blocks), target.warp_size), BACKWARD_THREADS_PER_SM)
    rereads = blocks * threads < needed
    return config(1, blocks, threads, per_thread // 2 if rereads else per_thread, rereads=rereads)
