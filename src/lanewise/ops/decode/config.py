"""How the GEMV of a few rows is tiled. The numbers were measured on an H100."""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise import nv
from lanewise.layout import Layout
from lanewise.ops.common import pdl
from lanewise.ops.gemm.api import can_multiply
from lanewise.ops.rowwise.config import COL, ROW, next_power_of_two

MMA_ROWS = 8  # of the weight in a tile, and the most of x: one side of the smallest MMA
QUAD = 4  # lanes that share one of those rows
PADDING = 64  # bytes after a row in shared memory, so that two rows cover all the banks
KIB = 1024
_MOST_VECTORS = 5
_MOST_STAGES = 16
_MANY_TILES = 32  # for each block that fits. Past that, short blocks even out the SMs' speeds for little more cost.


class DecodeConfig(NamedTuple):
    """The order of each sum depends only on the first three, and those only on K and the weight's type."""

    warps: int
    vectors_per_thread: int  # in a block of K
    vector: int  # adjacent elements in one access
    projections: int  # 2 with a gate
    block_m: int  # rows of x
    staged_k: int  # the length of those rows in shared memory, or 0 to read them where they are
    uses_mma: bool
    loads_early: bool  # the weights are constant, and so need not wait for the previous kernel
    stages: int = 0  # of the pipeline; with none, the weights go straight to registers
    in_flight: int = 0  # the most stages, if limited: a longer queue delays the previous kernel's end
    prefetch_bytes: int = 0  # of each of a block's first rows, which go to L2 ahead of the previous kernel's end

    @property
    def block_n(self) -> int:
        """Results of one tile, for each row of x."""
        return MMA_ROWS // self.projections

    @property
    def block_k(self) -> int:
        return self.warps * self.vectors_per_thread * QUAD * self.vector

    @property
    def padding(self) -> int:
        """In elements of the weight."""
        return PADDING // 16 * self.vector

    @property
    def threads(self) -> int:
        """A pipeline has one more warp, its producer."""
        return 32 * (self.warps + 1 if self.stages else self.warps)

    def layout(self, rows: int) -> Layout:
        """Each quad reads one row of [rows, block_k]. With fewer than eight, the other quads repeat them."""
        quad_step = QUAD * self.vector * COL
        return Layout(
            ((QUAD, rows, MMA_ROWS // rows, self.warps), (self.vector, self.vectors_per_thread)),
            ((self.vector * COL, ROW, 0, self.vectors_per_thread * quad_step), (COL, quad_step)),
        )

    def row_layout(self, vector: int) -> Layout:
        """For one row of x, on its way to shared memory."""
        threads = 32 * self.warps
        vectors = lw.cdiv(self.staged_k or 1, threads * vector)
        return Layout((threads, (vector, vectors)), (vector, (1, threads * vector)))


def suits_matmul(x: lw.Array, weight: lw.Array, target: lw.Target) -> bool:
    return x.dtype is weight.dtype and can_multiply(x.dtype, target)


def can_stage_rows(x: lw.Array) -> bool:
    """Whether a block can normalise a row, which it holds in registers and then in shared memory."""
    return 0 < x.shape[-1] * x.dtype.itemsize <= 32 * KIB


def _can_bulk_copy(weight: lw.Array, target: lw.Target) -> bool:
    """Its rows must be adjacent elements in aligned units of 16 bytes."""
    sizes = [n * weight.dtype.itemsize for n in (*weight.strides[:-1], weight.shape[-1])]
    is_aligned = weight.strides[-1] == 1 and not any(n % 16 for n in (weight.address, *sizes))
    return target.supports(nv.cp_async_bulk) and weight.size > 0 and is_aligned


def _without_pipeline(
    x: lw.Array, weight: lw.Array, has_norm: bool, is_constant: bool, target: lw.Target
) -> DecodeConfig:
    projections, _, k = weight.shape
    vector = 16 // weight.dtype.itemsize
    quad_loads = max(lw.cdiv(k, QUAD * vector), 1)
    warps = 8 if quad_loads > 4 * _MOST_VECTORS else 4
    fewest = lw.cdiv(quad_loads, warps * _MOST_VECTORS)
    k_blocks = min(fewest, fewest + 1, key=lambda n: n * lw.cdiv(quad_loads, warps * n))  # whichever overhangs less
    vectors = lw.cdiv(quad_loads, warps * k_blocks)

    block_m = min(next_power_of_two(x.shape[-2]), MMA_ROWS)
    staged_k = k_blocks * warps * vectors * QUAD * vector
    fitting_rows = target.shared_bytes * 3 // 5 // (staged_k * x.dtype.itemsize)
    if has_norm:
        block_m = min(block_m, next_power_of_two(max(fitting_rows, 1) + 1) // 2)
    elif fitting_rows < block_m or not can_stage_rows(x):
        staged_k = 0
    uses_mma = suits_matmul(x, weight, target) and not target.is_amd
    loads_early = is_constant and pdl.is_supported(target)
    return DecodeConfig(warps, vectors, vector, projections, block_m, staged_k, uses_mma, loads_early)


def choose(
    x: lw.Array, weight: lw.Array, has_norm: bool, is_constant: bool, target: lw.Target
) -> tuple[DecodeConfig, tuple[int, int]]:
    """It also gives the grid: groups of rows of x, and the blocks that share out the weight's tiles for each."""
    config = _without_pipeline(x, weight, has_norm, is_constant, target)
    row_groups = math.prod(x.shape[:-2]) * lw.cdiv(x.shape[-2], config.block_m)
    tiles = lw.cdiv(weight.shape[1], config.block_n)
    blocks_per_sm = 2
    tiles_per_block = 1 if config.block_m == 1 else None  # None if the blocks are persistent
    if _can_bulk_copy(weight, target):
        # The pipelines fill the SM, which spreads the blocks evenly, and lets each of the next kernel's in as one ends.
        stage_bytes = MMA_ROWS * (config.block_k * weight.dtype.itemsize + PADDING)
        other_bytes = config.block_m * (config.staged_k * x.dtype.itemsize + PADDING + 600) + KIB + 512
        sm_bytes = target.shared_bytes + KIB
        blocks_per_sm = 2 if sm_bytes // 2 - other_bytes >= 64 * KIB else 1
        stages = min((sm_bytes // blocks_per_sm - other_bytes) // stage_bytes, _MOST_STAGES)
        in_flight = lw.cdiv(32 * KIB, stage_bytes) + (1 if blocks_per_sm == 1 else 0)
        is_throttled = (is_constant or blocks_per_sm == 1) and in_flight < stages
        has_many_tiles = config.block_m == 1 and tiles > _MANY_TILES * blocks_per_sm * target.sm_count
        tiles_per_block = 2 if has_many_tiles else None
        prefetch_bytes = 0 if has_many_tiles or is_constant else 8 * KIB // blocks_per_sm
        config = config._replace(
            stages=stages, in_flight=in_flight if is_throttled else 0, prefetch_bytes=prefetch_bytes
        )
    persistent_blocks = lw.cdiv(blocks_per_sm * target.sm_count, row_groups)
    blocks = lw.cdiv(tiles, tiles_per_block) if tiles_per_block else persistent_blocks
    return config, (row_groups, min(blocks, tiles, target.max_grid[1]))
