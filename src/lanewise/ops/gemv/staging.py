"""A block's rows of x in shared memory, where they stay for all its tiles."""

from __future__ import annotations

import lanewise as lw
from lanewise.ops.common import rotation
from lanewise.ops.common.reduce import total, warp_sum
from lanewise.ops.gemv.config import MMA_ROWS, PADDING, GemvConfig
from lanewise.ops.gemv.loaders import own_part
from lanewise.ops.gemv.operands import GemvArgs
from lanewise.ops.gemv.sources import Activations
from lanewise.ops.rowwise.forward import pinned
from lanewise.ops.rowwise.rows import row_tile

_MOST_VECTORS = 8  # of x, that a thread holds while it normalises them, if two blocks share an SM


def rotated(x: lw.Tile) -> lw.Tile:
    """The rotation of INT8 weights over `GAIN`, so that no element grows out of f16."""
    return rotation.rotate(lw.f32(x)) * (1 / rotation.GAIN**2)


class StagedRows:
    """They are normalised if there is a `gamma`, and rotated for INT8. No row's sum depends on their number."""

    def __init__(self, args: GemvArgs, group: lw.Group, config: GemvConfig) -> None:
        self.args = args
        self.group = group
        self.config = config
        dtype = args.x.dtype
        self.layout = config.row_layout(16 // dtype.itemsize)
        self.gamma = None if args.gamma is None else group.load(args.gamma.tile(config.staged_k, 0), self.layout)
        self.shared = lw.shared(dtype, (config.block_m, config.staged_k + PADDING // dtype.itemsize))

    def _normalized(self, rows: list[lw.Tile], squares: lw.Tensor, gamma: lw.Tile) -> list[lw.Tile]:
        x = self.args.x
        warp_totals = warp_sum(lw.vector(total((lw.f32(row) ** 2).regs) for row in rows))
        squares[:, self.group.rank // lw.warp.size].store(warp_totals, mask=lw.warp.leader)
        self.group.sync()
        rows = [pinned(row) for row in rows]
        inverse_length = lw.divide(1.0, lw.f32(x.shape[-1]), fast=True)
        inv_rms = [lw.rsqrt(total(squares[i].load()) * inverse_length + self.args.eps) for i in range(len(rows))]
        rounded = [x.dtype(lw.f32(row) * inv_rms[i]) for i, row in enumerate(rows)]  # before the weight, as in Llama
        return [x.dtype(lw.f32(row) * lw.f32(gamma)) for row in rounded]

    def _rows_at_a_time(self) -> int:
        """As many as the registers hold, since each turn waits for the memory."""
        config = self.config
        vectors = _MOST_VECTORS * (2 if config.stages and config.min_blocks == 1 else 1)
        count = config.block_m
        if self.gamma is None:
            vectors *= 2
        else:
            count = min(count, MMA_ROWS if count <= MMA_ROWS or config.min_blocks == 1 else MMA_ROWS // 2)
        row_vectors = lw.cdiv(config.staged_k * self.args.x.dtype.itemsize, 16 * self.group.size)
        while count > 1 and count * row_vectors > vectors:
            count //= 2
        return count

    @lw.device
    def start(self) -> None:
        config = self.config
        source = row_tile(self.args.x, (config.block_m, config.staged_k), lw.block_idx.x, 0)
        squares = lw.shared(lw.f32, (config.block_m, self.group.size // lw.warp.size))
        count = self._rows_at_a_time()
        for first in range(0, config.block_m, count):
            rows = [self.group.load(source[first + i], self.layout) for i in lw.unroll(count)]
            if self.gamma is not None:
                rows = self._normalized(rows, squares[first : first + count], self.gamma)
            for i, row in enumerate(rows):
                (rotated(row) if config.format == "int8" else row).store(self.shared[first + i, : config.staged_k])
        self.group.sync()

    def take(self, k_block: lw.Scalar) -> list[lw.Vector]:
        source = Activations(self.args, self.config)
        rows = (self.shared[run, : self.config.staged_k] for run in source.own_runs())
        return [own_part(source.streams[0], rows, k_block, self.group)]

    def release(self, tile: lw.Scalar, k_block: lw.Scalar) -> None:
        pass
