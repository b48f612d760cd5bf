"""The product on Blackwell. Persistent blocks walk the tiles. In each, one thread feeds a ring of stages by TMA,
another multiplies from it into two accumulators in turn, and four warps send the finished one on its way.
"""

from __future__ import annotations

from typing import Any

import lanewise as lw
from lanewise import nv
from lanewise.ops.gemm import operands
from lanewise.ops.gemm.epilogue import finish
from lanewise.ops.gemm.tilings import SPAN, Plan, Problem, Tiling
from lanewise.ops.gemm.transfers import fetch

ROWS, WARP_ROWS, THREADS = 128, 32, 192
_BARRIER_BYTES, _MOST_STAGES = 256, 8


@lw.device
def send(piece: lw.Tile, c: Any, buffer: Any, batch: Any, m: Any, n: Any) -> None:
    """Through one of two buffers, which take turns. Each warp sends its own rows."""
    if lw.warp.leader:
        nv.cp_async_bulk_wait_group(1, read=True)
    lw.warp.sync()
    piece.store(buffer)
    nv.fence_proxy_async("shared")
    lw.warp.sync()
    if lw.warp.leader:
        lw.copy(buffer.tile(c.box_shape[1:], (lw.warp_idx, 0)), c.box(batch, ROWS // WARP_ROWS * m + lw.warp_idx, n))
        nv.cp_async_bulk_commit_group()


@lw.kernel
def blackwell_matmul(
    a: Any, b: Any, bias: Any, c: Any, steps: int, splits: int, band: int, *, TILING: lw.Const, FORM: lw.Const
) -> None:
    """`c[batch * splits + i]` gets the i-th `steps` steps of `a[batch] @ b[batch]`. `c` may be a tensor or a map."""
    (rows, columns), depth, width = TILING.tile, SPAN // a.dtype.itemsize, SPAN // c.dtype.itemsize
    is_mapped, pieces = not isinstance(c, lw.Tensor), columns // width
    a_stage = lw.shared(a.dtype, (TILING.stages, *(rows, depth)[:: FORM.a_order]), swizzle=SPAN)
    b_stage = lw.shared(b.dtype, (TILING.stages, *(columns, depth)[:: FORM.b_order]), swizzle=SPAN)
    c_stage: Any = lw.shared(c.dtype, (2, rows, width), swizzle=SPAN) if is_mapped else None
    team, loader, multiplier = lw.warps(0, 4), lw.warps(4, 5), lw.warps(5, 6)
    ring, results = lw.Pipeline(TILING.stages, readers=multiplier), lw.Pipeline(2, readers=team)
    if loader.leader:
        for tensor_map in (a, b, c)[: 2 + is_mapped]:
            nv.prefetch_tensormap(tensor_map)

    grid = lw.cdiv(c.shape[1], rows), lw.cdiv(c.shape[2], columns)
    tiles = grid[0] * grid[1]
    lw.assume(tiles > 0 and splits > 0 and steps > 0)
    work = range(lw.block.index, c.shape[0] * tiles, lw.block.count)

    def locate(t: Any) -> tuple[Any, Any, Any]:
        layer, t = divmod(t, tiles)
        return layer, *lw.raster(t, grid, band)

    with lw.tensor_memory(lw.block, 2 * columns) as memory:  # its sync also publishes the barriers
        nv.griddepcontrol_launch_dependents()  # only now, so that the next kernel cannot take the memory first
        sums, inputs = memory.view(FORM.sums).matrix((2, rows, columns)), (a.dtype, b.dtype)
        if loader.active:
            if nv.elect_sync():
                nv.griddepcontrol_wait()  # for the other roles too, who await its stages
                for t in work:
                    layer, m, n = locate(t)
                    batch, split = divmod(layer, splits)
                    for step in range(steps):
                        k = (split * steps + step) * depth
                        s, full = ring.acquire(a_stage[0].nbytes + b_stage[0].nbytes)
                        fetch(a, a_stage[s], batch, (m * rows, k)[:: FORM.a_order], full, 0, None)
                        fetch(b, b_stage[s], batch, (n * columns, k)[:: FORM.b_order], full, 0, None)
        elif multiplier.active:
            if nv.elect_sync():
                for _ in work:
                    r, finished = results.acquire()
                    acc = lw.Accumulator(team, FORM.sums, TILING.tile, using=nv.tcgen05_mma, inputs=inputs, at=sums[r])
                    for step in range(steps):
                        s = ring.wait()
                        nv.tcgen05_fence("after_thread_sync")
                        left = a_stage[s] if FORM.a_order > 0 else a_stage[s].T
                        lw.mma(acc, left, b_stage[s].T if FORM.b_order > 0 else b_stage[s], accumulate=step > 0)
                        nv.tcgen05_commit(ring.empty[s])
                    nv.tcgen05_commit(finished)
        else:
            turn = 0
            for t in work:
                (layer, m, n), r = locate(t), results.wait()
                nv.tcgen05_fence("after_thread_sync")
                for j in range(pieces):
                    total = team.load(sums[r].tile((rows, width), (0, j)))
                    offsets = None if bias is None else team.load(bias.tile(width, n * pieces + j), total)
                    piece = finish(total, offsets, FORM.activation, c.dtype)
                    if is_mapped:
                        send(piece, c, c_stage[turn & 1], layer, m, n * pieces + j)
                        turn ^= 1
                    else:
                        piece.store(c[layer].tile(piece.shape, (m, n * pieces + j)))
                nv.tcgen05_fence("before_thread_sync")
                results.release()
            if is_mapped and lw.warp.leader:
                nv.cp_async_bulk_wait_group(0, read=True)


def plan_for(columns: int, target: lw.Target) -> Plan:
    """With as many stages as fit."""
    room = target.shared_bytes - _BARRIER_BYTES - 2 * ROWS * SPAN
    return Plan(Tiling((ROWS, columns), min(room // ((ROWS + columns) * SPAN), _MOST_STAGES)))


def choose(problem: Problem, target: lw.Target) -> Plan:
    """The widest tile that N needs and that fills the chip. This is a rule of thumb, fitted to no timings."""
    *wide, narrowest = (plan_for(columns, target) for columns in (256, 128, 64))
    for plan in wide:
        if plan.tiling.tile[1] < 2 * problem.n and problem.clusters(plan) >= target.sm_count:
            return plan
    return narrowest._replace(splits=problem.most_splits(problem.clusters(narrowest), target))


def configure(a: lw.Array, b: lw.Array, c: lw.Array, problem: Problem, plan: Plan) -> tuple[lw.Launch, tuple[Any, ...]]:
    def mapped(x: lw.Array, rows: int | None) -> lw.TensorMap:
        depth = SPAN // x.dtype.itemsize
        return lw.TensorMap(x, (1, rows or depth, depth), swizzle=SPAN)

    rows, columns = plan.tiling.tile
    whole = operands.addressable(c) if c.shape[2] * c.dtype.itemsize % operands.UNIT == 0 else None
    maps = mapped(a, rows if problem.a_order > 0 else None), mapped(b, columns if problem.b_order > 0 else None)
    launch = blackwell_matmul.configure(min(problem.clusters(plan), lw.target_of(a).sm_count), THREADS, pdl=True)
    return launch, (*maps, mapped(whole, WARP_ROWS) if whole else c)
