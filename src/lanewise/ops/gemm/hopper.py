"""The product on Hopper. Persistent blocks walk the tiles; in each, one thread feeds a ring of stages by TMA, and up to
three warpgroups multiply from it. The blocks of a cluster each fetch a part of the operand that they share.
"""

from __future__ import annotations

from typing import Any

import lanewise as lw
from lanewise import nv
from lanewise.layout import blocked
from lanewise.ops.gemm.epilogue import finish
from lanewise.ops.gemm.tilings import REGISTERS, SPAN
from lanewise.ops.gemm.transfers import fetch, store


def meet() -> None:
    """A barrier that publishes only new mbarriers, which saves the fence of `lw.cluster.sync()`."""
    if lw.cluster.blocks == 1:
        return lw.sync_threads()
    nv.barrier_cluster_arrive(order="relaxed")
    nv.barrier_cluster_wait()


@lw.kernel(max_registers=255)
def hopper_matmul(
    a: Any, b: Any, bias: Any, c: Any, steps: int, splits: int, band: int, *, TILING: lw.Const, FORM: lw.Const
) -> None:
    """`c[batch * splits + i]` gets the i-th `steps` steps of `a[batch] @ b[batch]`. `c` may be a tensor or a map."""
    (rows, columns), (down, across), depth = TILING.tile, TILING.cluster, SPAN // a.dtype.itemsize
    teams, width, is_mapped = rows // 64, TILING.piece // c.dtype.itemsize, not isinstance(c, lw.Tensor)
    a_stage = lw.shared(a.dtype, (TILING.stages, *(rows, depth)[:: FORM.a_order]), swizzle=SPAN)
    b_stage = lw.shared(b.dtype, (TILING.stages, *(columns, depth)[:: FORM.b_order]), swizzle=SPAN)
    c_stage: Any = lw.shared(c.dtype, (teams, 2, 64, width), swizzle=TILING.piece) if is_mapped else None
    a_fetched, workers = a_stage[:, : TILING.short], lw.warps(0, 4 * teams)
    ring = lw.Pipeline(TILING.stages, readers=workers, across=lw.cluster)
    if lw.thread_idx.x == workers.size:
        for tensor_map in (a, b, c)[: 2 + is_mapped]:
            nv.prefetch_tensormap(tensor_map)
    meet()
    nv.griddepcontrol_launch_dependents()

    j_own, i_own = divmod(lw.cluster_rank, down)
    grid = lw.cdiv(c.shape[1], rows * down), lw.cdiv(c.shape[2], columns * across)
    tiles = grid[0] * grid[1]
    lw.assume(tiles > 0 and splits > 0 and steps > 0)
    work = range(lw.cluster.index, c.shape[0] * tiles, lw.cluster.count)

    def locate(t: Any) -> tuple[Any, Any, Any]:
        layer, t = divmod(t, tiles)
        m, n = lw.raster(t, grid, band)
        return layer, m * down + i_own, n * across + j_own

    if not workers.active:
        if teams > 1:
            nv.setmaxnreg(REGISTERS[teams].loader, action="dec")
        if lw.warp_idx == 4 * teams and nv.elect_sync():
            a_sharers, b_sharers = sum(1 << j * down for j in lw.unroll(across)) << i_own, 2**down - 1 << j_own * down
            for t in work:
                layer, m, n = locate(t)
                batch, split = divmod(layer, splits)
                nv.griddepcontrol_wait()  # after the divisions, and for the workers too, who await the first stage
                for step in range(steps):
                    k = (split * steps + step) * depth
                    with lw.span("wait for an empty stage", role="producer"):
                        s, full = ring.acquire(a_fetched[0].nbytes + b_stage[0].nbytes)  # the peers' parts count too
                    with lw.span("fetch"):
                        fetch(b, b_stage[s], batch, (n * columns, k)[:: FORM.b_order], full, i_own, b_sharers)
                        fetch(a, a_fetched[s], batch, (m * rows, k)[:: FORM.a_order], full, j_own, a_sharers)
    else:
        if teams > 1:
            nv.setmaxnreg(REGISTERS[teams].worker, action="inc")
        team = workers.split(128)
        if TILING.short:  # TMA is slow at filling the rows past the end of a, so we clear them once
            for s in range(TILING.stages):
                rest = a_stage[s, TILING.short :].view(lw.u32)
                team.full(0, lw.u32, blocked(rest.shape, team.size, vector=2)).store(rest)
            nv.fence_proxy_async("shared")
            team.sync()
        acc = lw.Accumulator(team, FORM.sums, (64, columns), using=nv.wgmma_mma_async, inputs=(a.dtype, b.dtype))
        acc.store(0)  # NVRTC 12 serialises wgmma on registers that start undefined

        # A tile's result may wait in registers, and leave one piece a step while the next tile is multiplied.
        overlaps, pieces = TILING.overlaps and is_mapped, columns // width
        result, place = team.full(0, c.dtype, acc.layout), (lw.i32(0),) * 3
        for t in work:
            (layer, m, n), total = locate(t), team.full(0, lw.f32, acc.layout)
            for k in range(steps):
                with lw.span("wait for a full stage", role="consumer"):
                    if FORM.promotes and k == 0:
                        stage = ring.wait()
                    s = stage if FORM.promotes else ring.wait()
                left = (a_stage[s] if FORM.a_order > 0 else a_stage[s].T).tile((64, depth), (team.index, 0))
                right = b_stage[s].T if FORM.b_order > 0 else b_stage[s]
                with lw.span("multiply"):
                    lw.mma(acc, left, right, accumulate=k > 0 and not FORM.promotes)
                    if FORM.promotes:  # the tensor cores keep only 13 bits of a sum of fp8 products
                        if k + 1 < steps:
                            stage = ring.wait()  # while they are still busy
                        nv.wgmma_wait_group(0)
                        ring.release()
                        total += acc.load()
                    else:
                        nv.wgmma_wait_group(1)  # then the step before is done with its stage
                        if k > 0:
                            ring.release()
                if overlaps and k < pieces and t != work.start:
                    with lw.span("store a piece"):
                        store(result, c, c_stage[team.index], *place, k)

            with lw.span("finish"):
                offsets = None if bias is None else team.load(bias.tile(columns, n), acc.layout)
                if not FORM.promotes:
                    nv.wgmma_wait_group(0)
                    ring.release()
                    total = acc.load()
                result, place = finish(total, offsets, FORM.activation, c.dtype), (layer, m * teams + team.index, n)
                if not is_mapped:
                    result.store(c[layer].tile(result.shape, place[1:]))
                elif not overlaps or t + work.step >= work.stop:
                    for j in lw.unroll(pieces):
                        store(result, c, c_stage[team.index], *place, j)
            if FORM.activation == "gelu":  # which needs the registers; the compiler cannot see that the sums are dead
                acc.store(0)
        if is_mapped and lw.warp.leader:
            nv.cp_async_bulk_wait_group(0, read=True)
    if lw.cluster.blocks > 1:  # a peer may still be releasing our stages
        meet()
