"""GEMM by MFMA, for AMD's CDNA chips. A block makes one tile.

A block of K waits in registers while the one before it is multiplied, so one stage of shared memory will do.
"""

from __future__ import annotations

import lanewise as lw
from lanewise import amd
from lanewise.ops.common.scheduler import TileScheduler
from lanewise.ops.gemm.arguments import GemmArgs, vector_layout
from lanewise.ops.gemm.config import GemmConfig, Problem, TileConfig, accumulator_dtype, large_or_small

_THREADS = 256


@lw.kernel
def gemm_cdna(args: GemmArgs, *, CONFIG: lw.Const) -> None:
    a, b, c, epilogue, schedule = args
    a_stage = a.stages(1, CONFIG.block_m)[0]
    b_stage = b.stages(1, CONFIG.block_n)[0]
    acc = lw.Accumulator(lw.block, accumulator_dtype(a.dtype), CONFIG.shape, using=amd.mfma, inputs=(a.dtype, b.dtype))
    scheduler = TileScheduler(c.shape, schedule, CONFIG.shape)
    tile = scheduler.locate(lw.block_idx.x)
    batch, first_k_block = scheduler.batch_and_first_k_block(tile)

    def load(k: lw.Scalar) -> tuple[lw.Tile, lw.Tile]:
        a_tile = lw.block.load(a.tile(a_stage, batch, tile.m, first_k_block + k), vector_layout(a_stage))
        b_tile = lw.block.load(b.tile(b_stage, batch, tile.n, first_k_block + k), vector_layout(b_stage))
        return a_tile, b_tile

    acc.store(0)
    a_tile, b_tile = load(0)
    for k in range(schedule.k_blocks):
        lw.block.sync()  # every wave is done with the block before
        a_tile.store(a_stage)
        b_tile.store(b_stage)
        lw.block.sync()
        if k + 1 < schedule.k_blocks:
            a_tile, b_tile = load(k + 1)
        lw.mma(acc, a.k_last(a_stage), b.k_last(b_stage).T)
    epilogue.load_and_apply(c.dtype, acc.load(), tile).store(args.result_tile(CONFIG.shape, tile))


def choose(problem: Problem, target: lw.Target) -> GemmConfig:
    """No timing stands behind this."""
    return large_or_small(problem, target, TileConfig(128, 128, stages=1), TileConfig(64, 64, stages=1))


def launch(args: GemmArgs, tile: TileConfig, clusters: int, target: lw.Target) -> None:
    gemm_cdna[clusters, _THREADS](args, CONFIG=tile)
