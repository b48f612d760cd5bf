"""How the GEMV is tiled. The numbers were measured on an H100."""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise import nv
from lanewise.layout import Layout
from lanewise.ops.common import pdl
from lanewise.ops.common.structs import on_host
from lanewise.ops.gemm.api import can_multiply
from lanewise.ops.gemv.operands import GemvArgs
from lanewise.ops.rowwise.config import next_power_of_two

MOST_ROWS = 16  # of x in a block
MMA_ROWS = 8  # the short side of an MMA
INT4_ROWS = 16  # of the weight in a row of int4's codes: the long side
INT4_COLUMNS = 128  # to which those are padded
QUAD = 4  # lanes that share one of an MMA's rows
PADDING = 64  # bytes after a row in shared memory, so that two rows cover all the banks
KIB = 1024
_MOST_VECTORS = 5
_MOST_STAGES = 16
_X_STAGES = 4
_RESERVED_BYTES = KIB + 768  # of a block's shared memory, for the system, the barriers and alignment
_MANY_TILES = 64  # for each SM. Past that, short blocks even out the SMs' speeds for little more cost.


class Stream(NamedTuple):
    """How one array is read: for a tile and a block of K, a *run* from each of several rows."""

    runs: int
    length: int  # of a run
    padding: int  # after it
    layout: Layout  # of the threads along it

    @property
    def size(self) -> int:
        return self.runs * (self.length + self.padding)


class GemvConfig(NamedTuple):
    """The order of each sum depends only on the first five, and those only on K and the weight's format.

    For quantised weights they also depend on whether there are over four rows of x.
    """

    format: str  # "float", "int8" or "int4"
    warps: int
    vectors_per_thread: int  # in a block of K
    vector: int  # adjacent columns in one access
    group_size: int  # of int4
    runs: int  # of each stream in a tile
    projections: int  # 2 with a gate
    block_m: int  # rows of x
    staged_k: int  # the length of those rows in shared memory, or 0 to read them where they are
    uses_mma: bool
    loads_early: bool  # the weights are constant, and so need not wait for the previous kernel
    min_blocks: int = 1  # that must fit in an SM's registers
    stages: int = 0  # of the weights' pipeline; with none, they go straight to registers
    x_stages: int = 0  # likewise, for rows that are not staged
    in_flight: int = 0  # the most stages, if limited: a longer queue delays the previous kernel's end
    prefetch_bytes: int = 0  # of each of a block's first rows, which go to L2 ahead of the previous kernel's end

    @property
    def tile_rows(self) -> int:
        """Of the weights, over all projections."""
        return self.runs * INT4_ROWS if self.format == "int4" else self.runs

    @property
    def block_n(self) -> int:
        """Results of one tile, for each row of x."""
        return self.tile_rows // self.projections

    @property
    def warp_k(self) -> int:
        return self.vectors_per_thread * QUAD * self.vector

    @property
    def block_k(self) -> int:
        return self.warps * self.warp_k

    @property
    def threads(self) -> int:
        """Each pipeline has one more warp, its producer."""
        return 32 * (self.warps + bool(self.stages) + bool(self.x_stages))

    @property
    def _along_k(self) -> Layout:
        """The four lanes of a quad read adjacent vectors."""
        return Layout(
            ((QUAD, MMA_ROWS, self.warps), (self.vector, self.vectors_per_thread)),
            ((self.vector, 0, self.warp_k), (1, QUAD * self.vector)),
        )

    def x_stream(self, dtype: lw.DType) -> Stream:
        return Stream(self.block_m, self.block_k, PADDING // dtype.itemsize, self._along_k)

    @property
    def weight_streams(self) -> list[Stream]:
        if self.format != "int4":
            return [Stream(self.runs, self.block_k, PADDING // 16 * self.vector, self._along_k)]
        words = self.warp_k * INT4_ROWS // 8
        codes = Layout(((32, self.warps), (4, words // 128)), ((4, words), (1, 128)))
        groups = self.warp_k // self.group_size
        entries = Layout(((QUAD, MMA_ROWS, self.warps), (2, groups)), ((0, 2, groups * INT4_ROWS), (1, INT4_ROWS)))
        return [
            Stream(self.runs, self.warps * words, 0, codes),
            Stream(self.runs, self.warps * groups * INT4_ROWS, 0, entries),
        ]

    @property
    def partials_shape(self) -> tuple[int, int, int]:
        """Of each warp's sums. int4's rows are padded against bank conflicts."""
        return self.warps, self.block_m, self.tile_rows + (4 if self.format == "int4" else 0)

    def row_layout(self, vector: int) -> Layout:
        """For one row of x, on its way to shared memory."""
        threads = 32 * self.warps
        vectors = lw.cdiv(self.staged_k or 1, threads * vector)
        return Layout((threads, (vector, vectors)), (vector, (1, threads * vector)))


def has_mma(dtype: lw.DType, target: lw.Target) -> bool:
    return dtype in (lw.f16, lw.bf16) and can_multiply(dtype, target) and not target.is_amd


def can_stage_rows(x: lw.Array) -> bool:
    """Whether a block can normalise a row, which it holds in registers and then in shared memory."""
    return 0 < x.shape[-1] * x.dtype.itemsize <= 32 * KIB


def _streamed(args: GemvArgs) -> list[lw.Array]:
    matrices = [matrix for part in args.parts for matrix in part.projections]
    return [on_host(array) for matrix in matrices for array in matrix.streamed]


def _can_bulk_copy(array: lw.Array, target: lw.Target) -> bool:
    """Its rows must be adjacent elements in aligned units of 16 bytes."""
    sizes = [n * array.dtype.itemsize for n in (*array.strides[:-1], array.shape[-1])]
    is_aligned = array.strides[-1] == 1 and not any(n % 16 for n in (array.address, *sizes))
    return target.supports(nv.cp_async_bulk) and array.size > 0 and is_aligned


def _divide_k(k: int, vector: int, most_vectors: int) -> tuple[int, int]:
    """The warps, and the vectors that a thread takes in each block of K."""
    quad_loads = max(lw.cdiv(k, QUAD * vector), 1)
    warps = 8 if quad_loads > 20 else 4
    fewest = lw.cdiv(quad_loads, warps * most_vectors)
    k_blocks = min(fewest, fewest + 1, key=lambda n: n * lw.cdiv(quad_loads, warps * n))  # whichever overhangs less
    return warps, lw.cdiv(quad_loads, warps * k_blocks)


def _tiling(args: GemvArgs, is_constant: bool, target: lw.Target) -> GemvConfig:
    x = on_host(args.x)
    projections = len(args.parts[0].projections)
    values, groups, scales, _ = args.parts[0].projections[0]
    uses_mma = has_mma(x.dtype, target) and (values.dtype is x.dtype or not values.dtype.is_float)
    block_m = min(next_power_of_two(x.shape[-2]), MOST_ROWS if uses_mma else MMA_ROWS)
    # With many rows of x, the runs of a tall tile share each load of them. With few, long runs read faster.
    is_tall = block_m >= MMA_ROWS
    if groups is not None:
        group_size = values.shape[1] * 8 // groups.shape[1]
        warp_k = INT4_COLUMNS if is_tall or group_size < INT4_COLUMNS else 2 * INT4_COLUMNS
        warps = min(lw.cdiv(x.shape[-1], warp_k), 8)
        shape = "int4", warps, warp_k // (QUAD * 8), 8, group_size, 2 if is_tall else projections
    elif scales is not None:
        runs, most_vectors = (2 * MMA_ROWS, 4) if is_tall else (MMA_ROWS, 8)
        shape = "int8", *_divide_k(values.shape[1], 8, most_vectors), 8, 0, runs
    else:
        vector = 16 // values.dtype.itemsize
        shape = "float", *_divide_k(values.shape[1], vector, _MOST_VECTORS), vector, 0, MMA_ROWS
    return GemvConfig(*shape, projections, block_m, 0, uses_mma, is_constant and pdl.is_supported(target))


def _with_staged_rows(config: GemvConfig, args: GemvArgs, target: lw.Target) -> GemvConfig:
    """A norm and multiply-adds need them, and so take fewer rows at a time if need be."""
    x = on_host(args.x)
    if not can_stage_rows(x):
        return config if config.uses_mma else config._replace(block_m=min(config.block_m, 2))
    staged_k = lw.cdiv(x.shape[-1], config.block_k) * config.block_k
    fitting_rows = target.shared_bytes * 3 // 5 // (staged_k * x.dtype.itemsize)
    if args.gamma is not None or not config.uses_mma:
        block_m = min(config.block_m, next_power_of_two(max(fitting_rows, 1) + 1) // 2)
        return config._replace(block_m=block_m, staged_k=staged_k)
    has_one_tile = sum(args.tile_counts(config.block_n)) <= target.sm_count
    starts_sooner_unstaged = config.format == "int4" and config.block_m == MOST_ROWS and has_one_tile
    return config if fitting_rows < config.block_m or starts_sooner_unstaged else config._replace(staged_k=staged_k)


def _with_streamed_rows(config: GemvConfig, x: lw.Array, target: lw.Target) -> GemvConfig:
    """Unstaged rows are read for each tile. Where they outweigh it, the latency of plain loads would set the pace."""
    if config.staged_k or (config.format == "float" and config.block_m < MOST_ROWS):
        return config
    if config.format != "int8" and not _can_bulk_copy(x, target):  # INT8 reads a rotated copy
        return config._replace(block_m=min(config.block_m, MMA_ROWS))
    has_tall_tiles = config.format != "int4" and config.block_m == MOST_ROWS
    stage_bytes = config.x_stream(x.dtype).size * x.dtype.itemsize
    most_bytes = target.shared_bytes * (9 if has_tall_tiles else 12) // 20
    return config._replace(runs=config.runs * (1 + has_tall_tiles), x_stages=min(_X_STAGES, most_bytes // stage_bytes))


def _with_pipelines(config: GemvConfig, args: GemvArgs, has_many_tiles: bool, target: lw.Target) -> GemvConfig:
    """They fill the SM, which spreads the blocks evenly, and lets each of the next kernel's in as one ends."""
    x = on_host(args.x)
    stage_bytes = sum(stream.size for stream in config.weight_streams) * _streamed(args)[0].dtype.itemsize
    row_bytes = config.staged_k * x.dtype.itemsize + PADDING + 4 * config.warps
    other_bytes = config.block_m * row_bytes + 4 * math.prod(config.partials_shape) + _RESERVED_BYTES
    other_bytes += config.x_stages * config.x_stream(x.dtype).size * x.dtype.itemsize
    sm_bytes = target.shared_bytes + KIB

    has_registers = config.uses_mma and not config.x_stages
    blocks_per_sm = 2 if has_registers and sm_bytes // 2 - other_bytes >= 64 * KIB else 1
    stages = min((sm_bytes // blocks_per_sm - other_bytes) // stage_bytes, _MOST_STAGES)
    in_flight = lw.cdiv(32 * KIB, stage_bytes) + (1 if blocks_per_sm == 1 else 0)
    is_throttled = (config.loads_early or blocks_per_sm == 1 or config.format == "int4") and in_flight < stages
    block_prefetch = 16 * KIB if config.format == "int4" else 64 * KIB // blocks_per_sm
    return config._replace(
        min_blocks=blocks_per_sm,
        stages=stages,
        in_flight=in_flight if is_throttled else 0,
        prefetch_bytes=0 if has_many_tiles or config.loads_early else block_prefetch // config.runs,
    )


def _leaves_room(config: GemvConfig, args: GemvArgs, tiles: int, target: lw.Target) -> bool:
    """A small weight nearly fits in one block of each SM. The next kernel's blocks then start their loads beside it."""
    nbytes = sum(array.size * array.dtype.itemsize for array in _streamed(args))
    is_small = tiles <= 3 * target.sm_count and nbytes <= target.shared_bytes // 2 * target.sm_count
    return is_small and config.loads_early and config.block_m == 1


def choose(args: GemvArgs, is_constant: bool, target: lw.Target) -> tuple[GemvConfig, tuple[int, int]]:
    """It also gives the grid: groups of rows of x, and the blocks that share out the weight's tiles for each."""
    config = _with_staged_rows(_tiling(args, is_constant, target), args, target)
    has_pipeline = all(_can_bulk_copy(array, target) for array in _streamed(args))
    if has_pipeline:
        config = _with_streamed_rows(config, on_host(args.x), target)
    row_groups = math.prod(args.x.shape[:-2]) * lw.cdiv(args.x.shape[-2], config.block_m)
    tiles = sum(args.tile_counts(config.block_n))
    if has_pipeline:
        has_many_tiles = config.block_m == 1 and tiles > _MANY_TILES * target.sm_count
        config = _with_pipelines(config, args, has_many_tiles, target)
        blocks_per_sm = 1 if _leaves_room(config, args, tiles, target) else config.min_blocks
        blocks = lw.cdiv(tiles, 2) if has_many_tiles else blocks_per_sm * target.sm_count // row_groups
    else:
        blocks = tiles if config.block_m == 1 else 2 * target.sm_count // row_groups
    return config, (row_groups, min(max(blocks, 1), tiles, target.max_grid[1]))
