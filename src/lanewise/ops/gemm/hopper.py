"""GEMM on Hopper, warp-specialised and persistent. In each block a producer thread fills a pipeline by TMA, and up to
three consumer warpgroups run wgmma on it. The blocks of a cluster each multicast a part of the operand that they share.
"""

from __future__ import annotations

import lanewise as lw
from lanewise import nv
from lanewise.layout import wgmma_layout
from lanewise.ops.common import pdl, tma
from lanewise.ops.common.cluster import cluster_sync_relaxed
from lanewise.ops.common.scheduler import TileScheduler, WorkTile
from lanewise.ops.common.structs import on_host, pack
from lanewise.ops.gemm import hopper_choice, operands
from lanewise.ops.gemm.arguments import GemmArgs
from lanewise.ops.gemm.config import GemmConfig, Problem, TileConfig, accumulator_dtype, needs_promotion
from lanewise.ops.gemm.hopper_config import REGISTERS, WARPGROUP_M, mma_parts
from lanewise.ops.gemm.hopper_epilogue import Loader, Tail, needs_loader
from lanewise.ops.gemm.hopper_stages import Stages, strip_rows

_WARP_M = 16  # rows of a wgmma's accumulator that one warp holds


class _Block:
    """A block's shared memory and its two roles."""

    def __init__(self, args: GemmArgs, config: TileConfig) -> None:
        self.args = args
        self.config = config
        self.warpgroups = config.block_m // WARPGROUP_M
        self.consumers = lw.warps(0, 4 * self.warpgroups)
        self.a_stages = Stages(args.a, config, config.block_m, config.cluster_n, is_one_strip=bool(config.a_rows))
        self.b_stages = Stages(args.b, config, config.block_n, config.cluster_m)
        self.subtile_n = config.subtile_bytes // args.c.dtype.itemsize
        self.subtiles = config.block_n // self.subtile_n
        if not isinstance(args.c, lw.Tensor):
            buffers = self.warpgroups, 2, WARPGROUP_M, self.subtile_n
            self.c_buffers = lw.shared(args.c.dtype, buffers, swizzle=config.subtile_bytes)
        self.pipeline = lw.Pipeline(config.stages, readers=self.consumers, across=lw.cluster)
        self.loader = Loader(args.epilogue, self.consumers, config) if needs_loader(args.epilogue) else None

    @lw.device
    def produce(self, scheduler: TileScheduler, work: range) -> None:
        a, b = self.a_stages, self.b_stages
        a_multicast = scheduler.mask_along_n()
        b_multicast = scheduler.mask_along_m()
        for work_index in work:
            tile = scheduler.locate(work_index)
            batch, first_k_block = scheduler.batch_and_first_k_block(tile)
            stage_bytes = a.nbytes(a.strips_inside(tile.m)) + b.nbytes(b.strips_inside(tile.n))
            pdl.wait()  # after the divisions, and for the consumers too, who await the first stage
            for k in range(self.args.schedule.k_blocks):
                with lw.span("wait for an empty stage", role="producer"):
                    stage, full = self.pipeline.acquire(stage_bytes)
                with lw.span("TMA load"):
                    b.load(stage, (batch, tile.n, first_k_block + k), full, b_multicast, scheduler.rank_m)
                    a.load(stage, (batch, tile.m, first_k_block + k), full, a_multicast, scheduler.rank_n)

    @lw.device
    def clear_unloaded_strips(self, scheduler: TileScheduler, work: range, warpgroup: lw.Group) -> None:
        """Those that the pipeline's first lap leaves out, so that wgmma never reads memory that nothing has written."""
        k_blocks = self.args.schedule.k_blocks
        work_index = work.start
        first = 0
        while first < self.config.stages and work_index < work.stop:
            tile = scheduler.locate(work_index)
            for stage in range(first, lw.minimum(first + k_blocks, self.config.stages)):
                self.a_stages.clear_outside(stage, tile.m, warpgroup)
                self.b_stages.clear_outside(stage, tile.n, warpgroup)
            work_index += work.step
            first += k_blocks
        nv.fence_proxy_async("shared")
        self.consumers.sync()

    @lw.device
    def store_subtile(self, result: lw.Tile, place: WorkTile, j: lw.Scalar) -> None:
        assert not isinstance(self.args.c, lw.Tensor)
        buffers = self.c_buffers[result.group.index]
        tma.acquire_buffer(repeats=self.subtiles % 2 == 1 and j == 0)
        for i in lw.unroll(self.subtiles):  # registers cannot be indexed at run time
            if i == j:
                result.tile((WARPGROUP_M, self.subtile_n), (0, i)).store(buffers[i % 2])
        tma.store(buffers[j % 2], lw.warp_idx % 4, self.args.c, (place.layer, place.m, place.n * self.subtiles + j))

    @lw.device
    def finish_subtile(self, heads: lw.Tile, tail: Tail, place: WorkTile, j: lw.Scalar) -> None:
        """`store_subtile` for a result that still lacks its tail."""
        subtile = tail.apply(heads, j)
        own = place._replace(n=place.n * self.subtiles + j)
        if isinstance(self.args.c, lw.Tensor):
            subtile.store(self.args.result_tile((WARPGROUP_M, self.subtile_n), own))
        else:
            buffer = self.c_buffers[heads.group.index][j % 2]
            tma.acquire_buffer(repeats=self.subtiles % 2 == 1 and j == 0)
            subtile.store(buffer)
            if self.args.epilogue.residual is not None:  # TMA may be about to overwrite it
                nv.fence_proxy_async("global")
            tma.store(buffer, lw.warp_idx % 4, self.args.c, own)
        if j + 1 < self.subtiles:  # only now, or the fences would wait for these loads
            tail.load(place, j + 1)

    @lw.device
    def store_tile(self, result: lw.Tile, tail: Tail | None, place: WorkTile) -> None:
        if tail is not None:
            for j in range(self.subtiles):
                self.finish_subtile(result, tail, place, j)
        elif isinstance(self.args.c, lw.Tensor):
            result.store(self.args.result_tile((WARPGROUP_M, self.config.block_n), place))
        else:
            for j in lw.unroll(self.subtiles):
                self.store_subtile(result, place, j)

    @lw.device
    def consume(self, scheduler: TileScheduler, work: range) -> None:
        a, b, c, epilogue, schedule = self.args
        config = self.config
        pipeline = self.pipeline
        warpgroup = self.consumers.split(128)
        if self.a_stages.has_strips or self.b_stages.has_strips:
            self.clear_unloaded_strips(scheduler, work, warpgroup)
        promotes = needs_promotion(a.dtype)
        shape = WARPGROUP_M, config.block_n
        layout = wgmma_layout("c", shape)
        inputs = a.dtype, b.dtype
        parts = mma_parts(a.dtype, config.block_m, config.block_n)
        acc_shape = WARPGROUP_M, config.block_n // parts
        acc = lw.Accumulator(warpgroup, accumulator_dtype(a.dtype), acc_shape, using=nv.wgmma_mma_async, inputs=inputs)
        acc.store(0)  # NVRTC 12 serialises wgmma on registers that start undefined

        # A tile's result may wait in registers, and leave one subtile for each block of K of the next tile.
        overlaps_epilogue = config.overlaps_epilogue and not isinstance(c, lw.Tensor)
        result = warpgroup.full(0, c.dtype, layout)
        place = WorkTile(lw.i32(0), lw.i32(0), lw.i32(0))
        loader = self.loader
        tail = Tail(epilogue, loader, result, self.subtile_n) if loader and epilogue.rounds_head else None
        for work_index in work:
            tile = scheduler.locate(work_index)
            total = warpgroup.full(0, lw.f32, layout)
            for k in range(schedule.k_blocks):
                with lw.span("wait for a full stage", role="consumer"):
                    if promotes and k == 0:
                        next_stage = pipeline.wait()
                    stage = next_stage if promotes else pipeline.wait()
                a_tile = a.k_last(self.a_stages.memory[stage]).tile((WARPGROUP_M, a.block_k), (warpgroup.index, 0))
                b_tile = b.k_last(self.b_stages.memory[stage])
                with lw.span("MMA"):
                    if promotes:
                        *earlier, last = (b_tile.tile((acc_shape[1], b.block_k), (j, 0)) for j in lw.unroll(parts))
                        sums: list[lw.Tile] = []
                        for columns in earlier:
                            lw.mma(acc, a_tile, columns.T, accumulate=False)
                            nv.wgmma_wait_group(0)
                            sums += [total.tile(acc_shape, (0, len(sums))) + acc.load()]
                        lw.mma(acc, a_tile, last.T, accumulate=False)
                        if k + 1 < schedule.k_blocks:
                            next_stage = pipeline.wait()  # while the tensor cores are still busy
                        nv.wgmma_wait_group(0)
                        pipeline.release()
                        sums += [total.tile(acc_shape, (0, len(sums))) + acc.load()]
                        total = lw.Tile(lw.vector(part.regs for part in sums), layout, warpgroup)
                    else:
                        lw.mma(acc, a_tile, b_tile.T, accumulate=k > 0)
                        nv.wgmma_wait_group(1)  # then the block before is done with its stage
                        if k > 0:
                            pipeline.release()
                if overlaps_epilogue and k < self.subtiles and work_index != work.start:
                    with lw.span("store a subtile"):
                        if tail is None:
                            self.store_subtile(result, place, k)
                        else:
                            self.finish_subtile(result, tail, place, k)

            with lw.span("epilogue"):
                bias = None if loader else epilogue.load_bias(warpgroup, layout, config.block_n, tile.n)
                if loader is not None:
                    loader.pipeline.wait()
                if not promotes:
                    nv.wgmma_wait_group(0)
                    pipeline.release()
                    total = acc.load()
                result = loader.apply(c.dtype, total) if loader else epilogue.apply(c.dtype, total, bias=bias)
                place = tile._replace(m=tile.m * self.warpgroups + warpgroup.index)
                if tail is not None:
                    tail.load(place, 0)
                if not overlaps_epilogue or work_index + work.step >= work.stop:
                    self.store_tile(result, tail, place)
            if epilogue.activation == "gelu" or loader is not None:
                acc.store(0)  # these need the registers, and the compiler cannot see that `acc` is dead
        if not isinstance(c, lw.Tensor):
            tma.drain_stores()


@lw.kernel(max_registers=255)
def gemm_hopper(args: GemmArgs, *, CONFIG: lw.Const) -> None:
    block = _Block(args, CONFIG)
    if lw.thread_idx.x == block.consumers.size:
        args.prefetch_tensor_maps()
    cluster_sync_relaxed()
    pdl.launch_dependents()

    scheduler = TileScheduler(args.c.shape, args.schedule, CONFIG.shape, (CONFIG.cluster_m, CONFIG.cluster_n))
    work = scheduler.persistent_work()
    registers = REGISTERS[block.warpgroups]
    if not block.consumers.active:
        if block.warpgroups > 1:
            nv.setmaxnreg(registers.producer, action="dec")
        if lw.warp_idx == 4 * block.warpgroups and nv.elect_sync():
            block.produce(scheduler, work)
        if block.loader is not None:
            block.loader.run(scheduler, work)
    else:
        if block.warpgroups > 1:
            nv.setmaxnreg(registers.consumer, action="inc")
        block.consume(scheduler, work)
    if lw.cluster.blocks > 1:  # a peer may still be releasing our stages
        cluster_sync_relaxed()


def choose(problem: Problem, target: lw.Target) -> GemmConfig:
    return hopper_choice.choose(problem, target)


def _configured(args: GemmArgs, tile: TileConfig, clusters: int, target: lw.Target) -> tuple[lw.Launch, GemmArgs]:
    warpgroups = tile.block_m // WARPGROUP_M
    moves_registers = warpgroups > 1  # which only whole warpgroups can
    producers = 128 if moves_registers or needs_loader(args.epilogue) else 32
    grid = min(clusters, target.sm_count // tile.cluster_size) * tile.cluster_size
    a_rows, b_rows = strip_rows(args, tile)
    a = operands.mapped(args.a, a_rows, parts=tile.cluster_n)
    b = operands.mapped(args.b, b_rows, parts=tile.cluster_m)
    c = operands.mapped_result(on_host(args.c), _WARP_M, tile.subtile_bytes)
    launch = pdl.launch(gemm_hopper, target, grid, 128 * warpgroups + producers, tile.cluster_size)
    return launch, pack(args._replace, a=a, b=b, c=c)


def launch(args: GemmArgs, tile: TileConfig, clusters: int, target: lw.Target) -> None:
    configured, mapped = _configured(args, tile, clusters, target)
    configured(mapped, CONFIG=tile)


def prepare(args: GemmArgs, tile: TileConfig, target: lw.Target) -> bool:
    configured, mapped = _configured(args, tile, 1, target)
    return configured.prepare(mapped, CONFIG=tile)
