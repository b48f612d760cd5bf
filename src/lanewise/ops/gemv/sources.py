"""Where a tile's operands lie: in runs along the rows of one or two arrays, a run for each block of K."""

from __future__ import annotations

from typing import Protocol

import lanewise as lw
from lanewise.ops.gemv.config import MMA_ROWS, QUAD, GemvConfig, Stream
from lanewise.ops.gemv.operands import GemvArgs
from lanewise.ops.rowwise.rows import matrix_of


class Source(Protocol):
    streams: list[Stream]
    arrays: list[lw.Tensor]  # for each stream, one that has the type and the row length

    def rows(self, tile: lw.Scalar, runs: list[lw.Scalar]) -> list[list[lw.Tensor]]:
        """For each stream, the row of each of a tile's runs. Past the last row, that one repeats."""

    def own_runs(self) -> list[lw.Scalar]:
        """Those that this thread reads."""


def _clamped_row(array: lw.Tensor, row: lw.Scalar) -> lw.Tensor:
    return array[lw.minimum(row, array.shape[0] - 1)]


def _quad() -> lw.Value:
    return lw.lane_idx // QUAD % MMA_ROWS


class Weights:
    def __init__(self, args: GemvArgs, config: GemvConfig) -> None:
        self.args = args
        self.config = config
        self.streams = config.weight_streams
        self.arrays = list(args.parts[0].projections[0].streamed)

    def rows(self, tile: lw.Scalar, runs: list[lw.Scalar]) -> list[list[lw.Tensor]]:
        part, tile = self.args.locate(tile, self.config.block_n)
        count = self.config.runs // self.config.projections
        return [
            [_clamped_row(lw.pick(arrays, run // count), tile * count + run % count) for run in runs]
            for arrays in zip(*(matrix.streamed for matrix in part.projections), strict=True)
        ]

    def own_runs(self) -> list[lw.Scalar]:
        """A run of int4 has something for every lane. Any other is one quad's."""
        if self.config.format == "int4":
            return list(range(self.config.runs))
        return [first + _quad() for first in range(0, self.config.runs, MMA_ROWS)]


class Activations:
    """The block's rows of x, which are the same for every tile."""

    def __init__(self, args: GemvArgs, config: GemvConfig) -> None:
        self.config = config
        self.streams = [config.x_stream(args.x.dtype)]
        matrix, self.row_group = matrix_of(args.x, lw.block_idx.x)
        self.arrays = [matrix]

    def rows(self, tile: lw.Scalar, runs: list[lw.Scalar]) -> list[list[lw.Tensor]]:
        return [[_clamped_row(self.arrays[0], self.row_group * self.config.block_m + run) for run in runs]]

    def own_runs(self) -> list[lw.Scalar]:
        """For an MMA each quad reads one row of every eight. With fewer than eight, the other quads repeat them."""
        block_m = self.config.block_m
        if not self.config.uses_mma:
            return list(range(block_m))
        return [first + _quad() % block_m for first in range(0, block_m, MMA_ROWS)]
