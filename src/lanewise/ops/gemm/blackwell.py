"""GEMM on Blackwell, warp-specialised and persistent. In each block a producer thread fills a pipeline by TMA, another
thread issues tcgen05 MMAs into two accumulators in turn, and four epilogue warps store the finished one.
"""

from __future__ import annotations

import lanewise as lw
from lanewise import nv
from lanewise.ops.common import pdl, tma
from lanewise.ops.common.scheduler import TileScheduler
from lanewise.ops.common.structs import on_host, pack
from lanewise.ops.gemm import operands
from lanewise.ops.gemm.arguments import GemmArgs
from lanewise.ops.gemm.config import SWIZZLE, GemmConfig, Problem, TileConfig, accumulator_dtype

BLOCK_M = 128
_WARP_M = 32  # rows of the accumulator that one warp can read
_THREADS = 192
_BARRIER_BYTES = 256
_MOST_STAGES = 8


@lw.kernel
def gemm_blackwell(args: GemmArgs, *, CONFIG: lw.Const) -> None:
    a, b, c, epilogue, schedule = args
    subtile = BLOCK_M, SWIZZLE // c.dtype.itemsize
    subtiles = CONFIG.block_n // subtile[1]
    a_stages = a.stages(CONFIG.stages, BLOCK_M)
    b_stages = b.stages(CONFIG.stages, CONFIG.block_n)
    if not isinstance(c, lw.Tensor):
        c_buffers = lw.shared(c.dtype, (2, *subtile), swizzle=SWIZZLE)
    epilogue_warps = lw.warps(0, 4)
    producer = lw.warps(4, 5)
    mma_warp = lw.warps(5, 6)
    pipeline = lw.Pipeline(CONFIG.stages, readers=mma_warp)
    acc_pipeline = lw.Pipeline(2, readers=epilogue_warps)
    if producer.leader:
        args.prefetch_tensor_maps()
    scheduler = TileScheduler(c.shape, schedule, CONFIG.shape)
    work = scheduler.persistent_work()

    def produce() -> None:
        pdl.wait()  # for the other roles too, who await its stages
        for work_index in work:
            tile = scheduler.locate(work_index)
            batch, first_k_block = scheduler.batch_and_first_k_block(tile)
            for k in range(schedule.k_blocks):
                stage, full = pipeline.acquire(a_stages[0].nbytes + b_stages[0].nbytes)
                a.tma_load(a_stages[stage], (batch, tile.m * BLOCK_M, first_k_block + k), full)
                b.tma_load(b_stages[stage], (batch, tile.n * CONFIG.block_n, first_k_block + k), full)

    def issue_mmas(accumulators: lw.Tensor) -> None:
        for _ in work:
            slot, finished = acc_pipeline.acquire()
            options = {"using": nv.tcgen05_mma, "inputs": (a.dtype, b.dtype), "at": accumulators[slot]}
            acc = lw.Accumulator(epilogue_warps, accumulators.dtype, CONFIG.shape, **options)
            for k in range(schedule.k_blocks):
                stage = pipeline.wait()
                nv.tcgen05_fence("after_thread_sync")
                lw.mma(acc, a.k_last(a_stages[stage]), b.k_last(b_stages[stage]).T, accumulate=k > 0)
                nv.tcgen05_commit(pipeline.empty[stage])
            nv.tcgen05_commit(finished)

    def store_results(accumulators: lw.Tensor) -> None:
        turn = 0
        for work_index in work:
            tile = scheduler.locate(work_index)
            slot = acc_pipeline.wait()
            nv.tcgen05_fence("after_thread_sync")
            for j in range(subtiles):
                n = tile.n * subtiles + j
                acc = epilogue_warps.load(accumulators[slot].tile(subtile, (0, j)))
                result = epilogue.load_and_apply(c.dtype, acc, tile._replace(n=n))
                if isinstance(c, lw.Tensor):
                    result.store(args.result_tile(subtile, tile._replace(n=n)))
                else:
                    tma.acquire_buffer()
                    result.store(c_buffers[turn & 1])
                    tma.store(c_buffers[turn & 1], lw.warp_idx, c, (tile.layer, tile.m, n))
                    turn ^= 1
            nv.tcgen05_fence("before_thread_sync")
            acc_pipeline.release()
        if not isinstance(c, lw.Tensor):
            tma.drain_stores()

    with lw.tensor_memory(lw.block, 2 * CONFIG.block_n) as memory:  # its sync also publishes the barriers
        pdl.launch_dependents()  # only now, so that the next kernel cannot take the memory first
        accumulators = memory.view(accumulator_dtype(a.dtype)).matrix((2, *CONFIG.shape))
        if producer.active:
            if nv.elect_sync():
                produce()
        elif mma_warp.active:
            if nv.elect_sync():
                issue_mmas(accumulators)
        else:
            store_results(accumulators)


def config_for(block_n: int, target: lw.Target) -> GemmConfig:
    """With as many stages as fit."""
    room = target.shared_bytes - _BARRIER_BYTES - 2 * BLOCK_M * SWIZZLE
    return GemmConfig(TileConfig(BLOCK_M, block_n, min(room // ((BLOCK_M + block_n) * SWIZZLE), _MOST_STAGES)))


def choose(problem: Problem, target: lw.Target) -> GemmConfig:
    """The widest tile that N needs and that fills the chip. This is a rule of thumb, fitted to no timings."""
    *wide, narrowest = (config_for(block_n, target) for block_n in (256, 128, 64))
    for config in wide:
        if config.tile.block_n < 2 * problem.n and problem.clusters(config) >= target.sm_count:
            return config
    return narrowest._replace(splits=int(problem.most_splits(problem.clusters(narrowest), target)))


def launch(args: GemmArgs, tile: TileConfig, clusters: int, target: lw.Target) -> None:
    a = operands.mapped(args.a, tile.block_m)
    b = operands.mapped(args.b, tile.block_n)
    c = operands.mapped_result(on_host(args.c), _WARP_M, SWIZZLE)
    launch = pdl.launch(gemm_blackwell, target, min(clusters, target.sm_count), _THREADS)
    launch(pack(args._replace, a=a, b=b, c=c), CONFIG=tile)
