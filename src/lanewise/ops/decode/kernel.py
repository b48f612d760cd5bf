"""A few rows times a weight matrix, whose bytes are the whole cost.

A block normalises the rows of x into shared memory. Then it takes tiles of eight rows of the weight, each in chunks
along K that its warps divide. It asks for its weights before anything else, so that the memory stays busy while one
kernel ends and the next waits for its input.
"""

from __future__ import annotations

from typing import Any

import lanewise as lw
from lanewise import nv
from lanewise.layout import Layout, blocked
from lanewise.ops.decode.plans import AT_ONCE, KIB, PADDING, QUAD, Plan
from lanewise.ops.decode.weights import InRegisters, InRing, own_tiles
from lanewise.ops.rows import await_previous_kernel, over_warp, window

FINISHED_AT_ONCE = 4, 512


def finish(sums: list[Any], residual: Any) -> Any:
    """`sums` are the product, or the gate's and the up projection's."""
    result = sums[0] if len(sums) == 1 else sums[0] / (1 + lw.exp(-sums[0])) * sums[1]
    return result if residual is None else result + lw.f32(residual)


class OnTensorCores:
    """Any order of K will do if both operands have it, so the runs go into `mma_sync` as they were loaded."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.sums = plan, lw.local(lw.f32, 4)
        self.sums[:] = 0

    def add(self, x: lw.Tensor, weights: lw.Tile) -> None:
        a = weights.group.load(x, self.plan.layout(self.plan.rows)).regs.view(lw.u32)
        b, sums = weights.regs.view(lw.u32), self.sums.load()
        for i in range(0, len(b), 2):
            sums = nv.mma_sync(a[[i, i, i + 1, i + 1]], b[i : i + 2], sums, shape=(16, 8, 16), atype=x.dtype)
        self.sums.store(sums)

    def store(self, partials: lw.Tensor) -> None:
        row, pair = divmod(lw.lane_idx, QUAD)
        partials[row].tile(2, pair).store(self.sums[:2].load(), mask=row < self.plan.rows)


class OnLanes:
    """The same by multiply-adds, for any types."""

    def __init__(self, plan: Plan) -> None:
        self.plan, self.sums = plan, lw.local(lw.f32, plan.rows)
        self.sums[:] = 0

    def add(self, x: lw.Tensor, weights: lw.Tile) -> None:
        for i in range(self.plan.rows):
            self.sums[i] += sum(lw.f32(weights.group.load(x[i], weights).regs) * lw.f32(weights.regs))

    def store(self, partials: lw.Tensor) -> None:
        sums, (column, member) = self.sums.load(), divmod(lw.lane_idx % (AT_ONCE * QUAD), QUAD)
        for bit in (1, 2):
            sums += lw.shuffle_xor(sums, bit)
        partials[:, column].store(sums, mask=member == 0)


@lw.device
def staged(team: lw.Group, source: lw.Tensor, layout: Layout, gain: Any, k: Any, eps: Any) -> Any:
    """A copy of some rows in shared memory, normalised if there is a `gain`. No row's sum depends on their number."""
    (rows, length), dtype = source.shape, source.dtype
    stage = lw.shared(dtype, (rows, length + PADDING // dtype.itemsize))[:, :length]
    squares = lw.shared(lw.f32, (rows, team.size // lw.warp.size))
    together = rows if source.nbytes <= 64 * KIB else rows // 2  # as many as the registers hold
    for first in range(0, rows, together):
        for i, values in enumerate([team.load(source[first + i], layout) for i in lw.unroll(together)]):
            values.store(stage[first + i])
            if gain is not None:
                total = over_warp(sum((lw.f32(values) ** 2).regs))
                squares.at(first + i, lw.warp_idx).store(total, mask=lw.warp.leader)
    team.sync()
    if gain is not None:
        for i in range(rows):
            scale = lw.rsqrt(sum(squares[i].load()) * lw.divide(1.0, lw.f32(k), fast=True) + eps)
            (lw.f32(dtype(lw.f32(team.load(stage[i], layout)) * scale)) * lw.f32(gain)).store(stage[i])
        team.sync()
    return stage


@lw.kernel(min_blocks=1)  # or the assembler saves registers by loading one row of x at a time
def project(x: Any, gamma: Any, weight: Any, residual: Any, y: Any, eps: float, *, PLAN: lw.Const) -> None:
    """`weight` is [parts, N, K]. The grid's x counts groups of rows of `x`, and its y shares out the weight."""
    team, group = lw.warps(0, PLAN.warps) if PLAN.stages else lw.block, lw.block_idx.x
    rows, outputs = PLAN.rows, PLAN.outputs
    weights: Any = (InRing if PLAN.stages else InRegisters)(weight, team, PLAN)
    if PLAN.pdl:
        nv.griddepcontrol_launch_dependents()
    if PLAN.stages and lw.shuffle(lw.warp_idx, 0) == PLAN.warps:
        if nv.elect_sync():
            weights.feed()
        return

    if PLAN.pdl and not PLAN.loads_early:
        nv.griddepcontrol_wait()
    spread = PLAN.row_layout(16 // x.dtype.itemsize)
    gain = None if gamma is None else team.load(gamma.tile(PLAN.staged, 0), spread)
    if not PLAN.stages:
        weights.fetch(lw.block_idx.y, 0)
    if PLAN.loads_early:
        nv.griddepcontrol_wait()
    if PLAN.staged:
        stage = staged(team, window(x, (rows, PLAN.staged), group, 0), spread, gain, x.shape[-1], eps)

    # Each warp leaves its part of every sum here, for one thread to add. Tiles take turns, which saves a barrier.
    partials, turn = lw.shared(lw.f32, (2, rows, AT_ONCE, PLAN.warps)), 0
    row, column = divmod(team.rank, outputs)

    def own(t: Any, tile: Any) -> Any:
        return window(t, (rows, outputs), group, tile).at(row, column)

    for tile in own_tiles(weight, PLAN):
        added = None if residual is None else own(residual, tile).load(mask=row < rows)
        sums, shape = (OnTensorCores if PLAN.tensor_cores else OnLanes)(PLAN), (rows, PLAN.width)
        for j in range(lw.cdiv(x.shape[-1], PLAN.width)):
            sums.add(stage.tile(shape, (0, j)) if PLAN.staged else window(x, shape, group, j), weights.take(j))
            weights.release(tile, j)
        sums.store(partials[turn, :, :, team.rank // (AT_ONCE * QUAD)])
        team.sync()
        if row < rows:
            totals = [sum(partials[turn, row, column + part * outputs].load()) for part in lw.unroll(PLAN.parts)]
            own(y, tile).store(finish(totals, added))
        turn ^= 1


@lw.kernel
def finish_sums(sums: Any, residual: Any, y: Any, *, PARTS: lw.Const, PDL: lw.Const) -> None:
    """The same last step for sums that `matmul` made."""
    team, n, layout = lw.block, y.shape[-1], blocked(FINISHED_AT_ONCE, lw.block.size, vector=8)
    i, j = divmod(lw.block_idx.x, lw.cdiv(n, FINISHED_AT_ONCE[1]))

    def load(t: Any) -> Any:
        return None if t is None else team.load(window(t, FINISHED_AT_ONCE, i, j), layout)

    if PDL:
        await_previous_kernel()
    totals = [load(sums[..., part * n : (part + 1) * n]) for part in lw.unroll(PARTS)]
    finish(totals, load(residual)).store(window(y, FINISHED_AT_ONCE, i, j))
