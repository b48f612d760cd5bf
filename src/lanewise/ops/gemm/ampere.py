"""GEMM by `mma.sync` and a `cp.async` pipeline, for every other chip from sm_80 on. A block makes one tile."""

from __future__ import annotations

import lanewise as lw
from lanewise import nv
from lanewise.ops.common.scheduler import TileScheduler
from lanewise.ops.gemm.arguments import GemmArgs, Operand, vector_layout
from lanewise.ops.gemm.config import (
    GemmConfig,
    Problem,
    TileConfig,
    accumulator_dtype,
    large_or_small,
    needs_promotion,
)

_THREADS = 128


@lw.kernel
def gemm_ampere(args: GemmArgs, *, CONFIG: lw.Const) -> None:
    a, b, c, epilogue, schedule = args
    stages = CONFIG.stages
    a_stages = a.stages(stages, CONFIG.block_m)
    b_stages = b.stages(stages, CONFIG.block_n)
    inputs = a.dtype, b.dtype
    acc = lw.Accumulator(lw.block, accumulator_dtype(a.dtype), CONFIG.shape, using=nv.mma_sync, inputs=inputs)
    scheduler = TileScheduler(c.shape, schedule, CONFIG.shape)
    tile = scheduler.locate(lw.block_idx.x)
    batch, first_k_block = scheduler.batch_and_first_k_block(tile)

    def copy_async(operand: Operand, stage: lw.Tensor, mn: lw.Scalar, k: lw.Scalar) -> None:
        layout = vector_layout(stage)
        source = operand.tile(stage, batch, mn, first_k_block + k)
        lw.copy(source.partition(layout, lw.block.rank), stage.partition(layout, lw.block.rank), using=nv.cp_async)

    def start_loads(k: lw.Scalar) -> None:
        if k < schedule.k_blocks:
            copy_async(a, a_stages[k % stages], tile.m, k)
            copy_async(b, b_stages[k % stages], tile.n, k)
        nv.cp_async_commit_group()

    promotes = needs_promotion(a.dtype)
    acc.store(0)
    total = acc.load()
    for k in lw.unroll(stages - 1):
        start_loads(k)
    for k in range(schedule.k_blocks):
        nv.cp_async_wait_group(stages - 2)
        lw.block.sync()  # block k has landed, and every warp is done with block k - 1, whose stage is filled next
        start_loads(k + stages - 1)
        lw.mma(acc, a.k_last(a_stages[k % stages]), b.k_last(b_stages[k % stages]).T, accumulate=not promotes)
        if promotes:
            total += acc.load()
    result = epilogue.load_and_apply(c.dtype, total if promotes else acc.load(), tile)
    result.store(args.result_tile(CONFIG.shape, tile))


def choose(problem: Problem, target: lw.Target) -> GemmConfig:
    return large_or_small(problem, target, TileConfig(128, 128, stages=3), TileConfig(64, 64, stages=4))


def launch(args: GemmArgs, tile: TileConfig, clusters: int, target: lw.Target) -> None:
    gemm_ampere[clusters, _THREADS](args, CONFIG=tile)
