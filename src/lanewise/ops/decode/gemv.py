"""A few rows times a weight matrix, whose bytes are the whole cost.

A block normalises the rows of x into shared memory. Then it takes tiles of eight rows of the weight, each in blocks of
K that its warps divide. It asks for its weights before anything else, so that the memory stays busy while one kernel
ends and the next waits for its input.
"""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise import nv
from lanewise.layout import Layout
from lanewise.ops.common import pdl
from lanewise.ops.common.epilogue import Epilogue
from lanewise.ops.common.reduce import total, warp_sum
from lanewise.ops.decode.config import KIB, MMA_ROWS, PADDING, QUAD, DecodeConfig
from lanewise.ops.decode.weights import InPipeline, InRegisters, own_tiles
from lanewise.ops.rowwise.rows import row_tile


class GemvArgs(NamedTuple):
    x: lw.Tensor
    gamma: lw.Tensor | None
    weight: lw.Tensor  # [projection, N, K]
    epilogue: Epilogue
    y: lw.Tensor
    eps: float


class MmaAccumulator:
    """Any order of K will do if both operands have it, so the vectors go into `mma_sync` as they were loaded."""

    def __init__(self, config: DecodeConfig) -> None:
        self.config = config
        self.acc = lw.local(lw.f32, 4)
        self.acc[:] = 0

    def add(self, x: lw.Tensor, weights: lw.Tile) -> None:
        a = weights.group.load(x, self.config.layout(self.config.block_m)).regs.view(lw.u32)
        b = weights.regs.view(lw.u32)
        acc = self.acc.load()
        for i in range(0, len(b), 2):
            acc = nv.mma_sync(a[[i, i, i + 1, i + 1]], b[i : i + 2], acc, shape=(16, 8, 16), atype=x.dtype)
        self.acc.store(acc)

    def store(self, partials: lw.Tensor) -> None:
        row, pair = divmod(lw.lane_idx, QUAD)
        partials[row].tile(2, pair).store(self.acc[:2].load(), mask=row < self.config.block_m)


class FmaAccumulator:
    """The same by multiply-adds, for any types."""

    def __init__(self, config: DecodeConfig) -> None:
        self.config = config
        self.acc = lw.local(lw.f32, config.block_m)
        self.acc[:] = 0

    def add(self, x: lw.Tensor, weights: lw.Tile) -> None:
        for i in range(self.config.block_m):
            row = weights.group.load(x[i], weights)
            self.acc[i] += sum(lw.f32(row.regs) * lw.f32(weights.regs))

    def store(self, partials: lw.Tensor) -> None:
        acc = self.acc.load()
        column, member = divmod(lw.lane_idx % (MMA_ROWS * QUAD), QUAD)
        for bit in (1, 2):
            acc += lw.shuffle_xor(acc, bit)
        partials[:, column].store(acc, mask=member == 0)


@lw.device
def stage_rows(group: lw.Group, source: lw.Tensor, layout: Layout, gamma: lw.Tile | None, args: GemvArgs) -> lw.Tensor:
    """A copy of some rows in shared memory, normalised if there is a `gamma`. No row's sum depends on their number."""
    rows, length = source.shape
    dtype = source.dtype
    x_shared = lw.shared(dtype, (rows, length + PADDING // dtype.itemsize))[:, :length]
    squares = lw.shared(lw.f32, (rows, group.size // lw.warp.size))
    rows_in_registers = rows if source.nbytes <= 64 * KIB else rows // 2
    for first in range(0, rows, rows_in_registers):
        loaded = [group.load(source[first + i], layout) for i in lw.unroll(rows_in_registers)]
        for i, row in enumerate(loaded):
            row.store(x_shared[first + i])
            if gamma is not None:
                warp_total = warp_sum(total((lw.f32(row) ** 2).regs))
                squares.at(first + i, lw.warp_idx).store(warp_total, mask=lw.warp.leader)
    group.sync()
    if gamma is not None:
        for i in range(rows):
            mean_square = sum(squares[i].load()) * lw.divide(1.0, lw.f32(args.x.shape[-1]), fast=True)
            inv_rms = lw.rsqrt(mean_square + args.eps)
            row = lw.f32(group.load(x_shared[i], layout))
            normalized = dtype(row * inv_rms)  # rounded before the weight, as Llama does
            (lw.f32(normalized) * lw.f32(gamma)).store(x_shared[i])
        group.sync()
    return x_shared


@lw.kernel(min_blocks=1)  # or the assembler saves registers by loading one row of x at a time
def norm_gemv(args: GemvArgs, *, CONFIG: lw.Const) -> None:
    """The grid's x counts groups of rows of `x`, and its y shares out the weight's tiles."""
    x = args.x
    block_m = CONFIG.block_m
    row_group = lw.block_idx.x
    consumers = lw.warps(0, CONFIG.warps) if CONFIG.stages else lw.block
    weights = (InPipeline if CONFIG.stages else InRegisters)(args.weight, consumers, CONFIG)
    pdl.launch_dependents()
    if isinstance(weights, InPipeline) and lw.shuffle(lw.warp_idx, 0) == CONFIG.warps:
        if nv.elect_sync():
            weights.produce()
        return

    if not CONFIG.loads_early:
        pdl.wait()
    row_layout = CONFIG.row_layout(16 // x.dtype.itemsize)
    gamma = None if args.gamma is None else consumers.load(args.gamma.tile(CONFIG.staged_k, 0), row_layout)
    if isinstance(weights, InRegisters):
        weights.load(lw.block_idx.y, 0)
    if CONFIG.loads_early:
        pdl.wait()
    if CONFIG.staged_k:
        rows = row_tile(x, (block_m, CONFIG.staged_k), row_group, 0)
        x_shared = stage_rows(consumers, rows, row_layout, gamma, args)

    # Each warp leaves its partial sums here, for one thread to add. Two buffers alternate, which saves a barrier.
    partials = lw.shared(lw.f32, (2, block_m, MMA_ROWS, CONFIG.warps))
    turn = 0
    row, column = divmod(consumers.rank, CONFIG.block_n)
    x_shape = block_m, CONFIG.block_k

    def own_element(tensor: lw.Tensor, tile: lw.Scalar) -> lw.Tensor:
        return row_tile(tensor, (block_m, CONFIG.block_n), row_group, tile).at(row, column)

    for tile in own_tiles(args.weight, CONFIG):
        residual = args.epilogue.residual
        own_residual = None if residual is None else own_element(residual, tile).load(mask=row < block_m)
        acc = (MmaAccumulator if CONFIG.uses_mma else FmaAccumulator)(CONFIG)
        for k in range(lw.cdiv(x.shape[-1], CONFIG.block_k)):
            x_tile = x_shared.tile(x_shape, (0, k)) if CONFIG.staged_k else row_tile(x, x_shape, row_group, k)
            acc.add(x_tile, weights.take(k))
            weights.release(tile, k)
        acc.store(partials[turn, :, :, consumers.rank // (MMA_ROWS * QUAD)])
        consumers.sync()
        if row < block_m:
            columns = [column + i * CONFIG.block_n for i in lw.unroll(CONFIG.projections)]
            totals = [total(partials[turn, row, own].load()) for own in columns]
            own_element(args.y, tile).store(args.epilogue.apply(args.y.dtype, *totals, residual=own_residual))
        turn ^= 1
