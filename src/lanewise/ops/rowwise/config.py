"""How rows are divided among threads. That orders each sum, so no row count, stride or address plays a part."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar

import lanewise as lw
from lanewise.layout import Layout, axes
from lanewise.ops.common.results import round_up

MaybeTensor = TypeVar("MaybeTensor", lw.Tensor, lw.Tensor | None)

ROW, COL = axes(2)
BACKWARD_THREADS_PER_SM = 512
_WORD = 4  # bytes
_SECTOR = 32
_LONGEST_BY_ELEMENT = 640  # of a row of odd length; tiles move a longer one faster by realigning it
_TWO_WARPS_FROM = 1792  # bytes of a short row; with one, a few thousand such rows took an H100 a fifth longer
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
    is_persistent: bool = False  # a cluster of the forward pass takes row after row, and keeps its weights
    shortest: int = 0  # no row has fewer elements, so that so many columns need no masks
    is_aligned: bool = False  # vectors are narrow, and every array's rows are whole, aligned ones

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

    def for_length(self, n: int) -> RowConfig:
        step = self.blocks_per_row * self.threads_per_row * self.vector
        return self._replace(is_ragged=n % self.vector != 0, shortest=min(n // step, self.vectors_per_thread) * step)

    def for_arrays(self, x: lw.Array, *others: lw.Array | None) -> RowConfig:
        """By itself the compiler learns only of alignment to 16 bytes, and would move narrower vectors by element."""
        is_narrow = x.dtype.is_float and self.vector > 1 and self.vector * x.dtype.itemsize < 16
        arrays = (array for array in (x, *others) if array is not None)
        return self._replace(is_aligned=is_narrow and all(_has_whole_vectors(array, self.vector) for array in arrays))

    def with_facts(self, tensor: MaybeTensor) -> MaybeTensor:
        """The same tensor, of which the compiler now knows what `shortest` and `is_aligned` say."""
        if tensor is None:
            return None
        if self.is_aligned:
            shape = (*tensor.shape[:-1], tensor.shape[-1] // self.vector * self.vector)
            strides = (*(stride // self.vector * self.vector for stride in tensor.strides[:-1]), 1)
            align = self.vector * tensor.dtype.itemsize
            tensor = lw.from_address(tensor.address, tensor.dtype, shape, strides, within=tensor, align=align)
        lw.assume(tensor.shape[-1] >= self.shortest)
        return tensor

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


def _has_whole_vectors(array: lw.Array, vector: int) -> bool:
    *outer, inner = array.strides
    sizes = (array.address // array.dtype.itemsize, array.shape[-1], *outer)
    return inner == 1 and all(size % vector == 0 for size in sizes)


def _dividing_vector(n: int, dtype: lw.DType) -> int:
    return math.gcd(n, 16 // dtype.itemsize)


def _whole_warps(threads: int, target: lw.Target) -> int:
    """Or a power of two that divides a warp."""
    return next_power_of_two(threads) if threads < target.warp_size else round_up(threads, target.warp_size)


def _can_stage(weight: lw.Array, vector: int) -> bool:
    """Whether each of its vectors is 16 aligned bytes, as `cp.async` needs."""
    return vector * weight.dtype.itemsize == 16 and weight.address % 16 == 0 and weight.strides == (1,)


def _forward_division(n: int, dtype: lw.DType, target: lw.Target) -> RowConfig:
    """A thread takes 16 bytes while threads last, then up to 64 while blocks last, and at most 128.

    A short row stays within a warp, which then needs no barrier, or within two.
    """
    vector = _dividing_vector(n, dtype)
    realigns = vector * dtype.itemsize < _WORD and n > _LONGEST_BY_ELEMENT and not target.is_amd
    vector = 16 // dtype.itemsize if realigns else vector
    vectors = lw.cdiv(n, vector)
    in_16_bytes = 16 // (vector * dtype.itemsize)
    fewest = 3 if realigns else in_16_bytes  # a thread's vectors share the work of realigning
    preferred = min(4 * in_16_bytes, 24)
    most = min(8 * in_16_bytes, 24)
    is_short = n * dtype.itemsize < _FEWEST_BYTES and vector * dtype.itemsize >= _WORD
    warps = 2 if n * dtype.itemsize >= _TWO_WARPS_FROM and in_16_bytes == 1 else 1
    most_threads = warps * target.warp_size if is_short else 256
    threads = min(_whole_warps(max(lw.cdiv(vectors, fewest), 8), target), most_threads)
    blocks = min(next_power_of_two(lw.cdiv(vectors, threads * preferred)), target.max_cluster)
    needed = lw.cdiv(vectors, threads * blocks)
    if blocks == 1:
        threads = min(threads, round_up(lw.cdiv(vectors, needed), 64))
    rows = min(next_power_of_two(lw.cdiv(_FEWEST_BYTES, n * dtype.itemsize)), 256 // threads)
    return RowConfig(rows, blocks, threads, min(needed, most), vector, needed > most).for_length(n)


def forward_config(n: int, dtype: lw.DType, target: lw.Target, weights: Sequence[lw.Array] = ()) -> RowConfig:
    """`weights` are those that are given. Their addresses and strides decide only where they wait."""
    config = _forward_division(n, dtype, target)
    blocks = config.blocks_per_row
    if len(weights) > 1 and blocks > 1 and config.vector * dtype.itemsize == 16 and not config.is_ragged:
        # Two weights for each row would take more bandwidth than the L2 cache has.
        threads = round_up(lw.cdiv(n, blocks * 4 * config.vector), target.warp_size)
        are_wider = any(weight.dtype.itemsize > dtype.itemsize for weight in weights)
        if threads <= (256 if are_wider else 512):
            return RowConfig(1, blocks, threads, 4, config.vector, False, is_persistent=True).for_length(n)
    can_stage = bool(weights) and all(_can_stage(weight, config.vector) for weight in weights)
    if can_stage and blocks > 1 and config.vectors_per_thread > 4:
        return config._replace(weights_in="shared")
    if len(weights) > 1 and config.vectors_per_thread * config.vector * dtype.itemsize > 32:
        return config._replace(weights_in="global")  # in registers, so many would cost the SM a block
    return config


def backward_config(n: int, dtype: lw.DType, target: lw.Target, weights: int = 1, adds: bool = False) -> RowConfig:
    """For a norm with so many `weights`, which perhaps `adds` a third matrix to the gradient.

    Where it can, an SM has one block, since each leaves a row of partial sums. That block takes as many rows as its
    registers hold, for the most loads in flight.
    """
    vector = _dividing_vector(n, dtype)
    vectors = n // vector
    vector_bytes = vector * dtype.itemsize
    # These figures are read off the assembler's counts. Loads of 16-bit pairs take half the registers.
    is_paired = vector > 1 and dtype.itemsize == 2
    registers_per_element = 4.1 + 1.2 * weights + (0.2 * adds if is_paired else 1 + adds)

    def vectors_in(registers: int) -> int:
        return int((registers - 40) / registers_per_element) // vector

    def one_block(most_threads: int, registers: int) -> RowConfig:
        fewest_threads = max(min(_SECTOR // vector_bytes, vectors // 4), 4)  # so that accesses fill sectors
        threads = _whole_warps(max(lw.cdiv(vectors, vectors_in(registers)), fewest_threads), target)
        return RowConfig(most_threads // threads, 1, threads, lw.cdiv(vectors, threads), vector, False)

    config = max(one_block(BACKWARD_THREADS_PER_SM, 128), one_block(384, 168), key=lambda x: x.rows_per_block)
    if config.rows_per_block > 1:
        return config.for_length(n)
    per_thread = 2 if vector_bytes == 16 else vectors_in(128)
    needed = lw.cdiv(vectors, per_thread)
    blocks = next_power_of_two(lw.cdiv(needed, BACKWARD_THREADS_PER_SM))
    if vector > 1 and 256 < lw.cdiv(needed, blocks) <= 320:  # an SM holds one such block, but three of half the size
        blocks *= 2
    blocks = min(blocks, target.max_cluster, 8)
    threads = min(round_up(lw.cdiv(needed, blocks), target.warp_size), BACKWARD_THREADS_PER_SM)
    rereads = blocks * threads < needed
    held = per_thread // 2 if rereads else lw.cdiv(vectors, blocks * threads)
    return RowConfig(1, blocks, threads, held, vector, rereads).for_length(n)
