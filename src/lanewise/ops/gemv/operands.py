"""The GEMV's arguments."""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise.ops.common.epilogue import Epilogue


class Matrix(NamedTuple):
    """A weight, as rows of adjacent memory. A row of int4's codes or groups stands for 16 rows of the weight."""

    values: lw.Tensor
    groups: lw.Tensor | None  # int4's scales and zeros
    scales: lw.Tensor | None  # INT8's, [N]
    bias: lw.Tensor | None  # [N]

    @property
    def streamed(self) -> tuple[lw.Tensor, ...]:
        """The arrays that run along K."""
        return (self.values,) if self.groups is None else (self.values, self.groups)


class Part(NamedTuple):
    """Adjacent columns of the result, such as the queries among Q, K and V."""

    projections: tuple[Matrix, ...]  # two with a gate
    residual: lw.Tensor | None
    y: lw.Tensor


class GemvArgs(NamedTuple):
    x: lw.Tensor
    gamma: lw.Tensor | None
    parts: tuple[Part, ...]
    epilogue: Epilogue
    eps: float

    def tile_counts(self, block_n: int) -> list[int]:
        return [lw.cdiv(part.y.shape[-1], block_n) for part in self.parts]

    @lw.device
    def own_tiles(self, block_n: int) -> range:
        """Blocks take turns, so at any time they all read from one small part of the weight."""
        return range(lw.block_idx.y, sum(self.tile_counts(block_n)), lw.maximum(lw.grid_dim.y, 1))

    def locate(self, tile: lw.Scalar, block_n: int) -> tuple[Part, lw.Scalar]:
        """The part that a tile is in, and its number there."""
        if len(self.parts) == 1:
            return self.parts[0], tile
        index: lw.Scalar = 0
        first: lw.Scalar = 0
        end: lw.Scalar = 0
        for count in self.tile_counts(block_n)[:-1]:
            end += count
            index += lw.i32(tile >= end)
            first = lw.where(tile >= end, end, first)
        return lw.pick(self.parts, index), tile - first
