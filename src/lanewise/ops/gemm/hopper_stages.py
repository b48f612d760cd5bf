"""An operand's stages in the Hopper kernel.

TMA fills a row past the array's end several times slower than it loads one, so a tile at the edge would hold up the
whole GEMM. An operand with such tiles comes in strips, and those that are wholly past the end are left out. What is
then left in the stage reaches only results that are never stored.
"""

from __future__ import annotations

from typing import cast

import lanewise as lw
from lanewise import nv
from lanewise.layout import blocked
from lanewise.ops.gemm.arguments import GemmArgs, Operand
from lanewise.ops.gemm.config import TileConfig
from lanewise.ops.gemm.hopper_config import A_STRIP, VARYING_ROWS, WARPGROUP_M

_B_STRIP = 32


def strip_rows(args: GemmArgs, tile: TileConfig) -> tuple[int, int]:
    """Of A and of B. Narrow tiles come whole, since their producer has no time for more instructions."""
    m, n = args.a.data.shape[1], args.b.data.shape[1]
    past_m = -m % (tile.block_m * tile.cluster_m)
    past_n = -n % (tile.block_n * tile.cluster_n)
    is_ragged = past_m >= 2 * A_STRIP or (m % 128 != 0 and m < VARYING_ROWS)
    cuts_a = args.a.is_k_major and tile.block_m > WARPGROUP_M and is_ragged
    cuts_b = args.b.is_k_major and min(tile.shape) >= 128 and tile.block_n % _B_STRIP == 0 and past_n >= 2 * _B_STRIP
    return tile.a_rows or (A_STRIP if cuts_a else tile.block_m), _B_STRIP if cuts_b else tile.block_n


class Stages:
    """For tiles of `extent` along M or N. Each of `parts` blocks loads a box of every strip."""

    def __init__(
        self, operand: Operand, config: TileConfig, extent: int, parts: int, is_one_strip: bool = False
    ) -> None:
        self._warpgroups = config.block_m // WARPGROUP_M
        self._operand = operand
        self._extent = extent
        self.memory = operand.stages(config.stages, extent)
        box_rows = cast(lw.TensorMap, operand.data).box_shape[1]
        self._strip_rows = box_rows * parts if operand.is_k_major else extent
        self._strips = extent // self._strip_rows
        self.has_strips = self._strips > 1
        self._is_one_strip = is_one_strip or not self.has_strips  # for every tile

    def _strip(self, stage: lw.Scalar, i: lw.Scalar) -> lw.Tensor:
        whole = self.memory[stage]
        return whole.tile((self._strip_rows, self._operand.block_k), (i, 0)) if self.has_strips else whole

    def strips_inside(self, tile: lw.Scalar) -> lw.Value | int:
        if self._is_one_strip:
            return 1
        rows = lw.i32(self._operand.data.shape[1]) - tile * self._extent
        return lw.cdiv(lw.minimum(lw.maximum(rows, 0), self._extent), self._strip_rows)

    def nbytes(self, strips: lw.Value | int) -> lw.Value | int:
        """The peers' parts count too."""
        return strips * self._strip(0, 0).nbytes

    @lw.device
    def load(
        self,
        stage: lw.Scalar,
        place: tuple[lw.Scalar, lw.Scalar, lw.Scalar],
        full: lw.Barrier,
        multicast_mask: lw.Scalar,
        part: lw.Scalar,
    ) -> None:
        """`place` is a batch, a tile along M or N, and a block of K."""
        batch, tile, k_block = place
        # Pinned, as the compiler would unroll a loop of known bounds, and run out of the producer's few registers.
        for i in (0,) if self._is_one_strip else range(nv.pin(lw.i32(self.strips_inside(tile)))):
            start = batch, tile * self._extent + i * self._strip_rows, k_block
            self._operand.tma_load(self._strip(stage, i), start, full, multicast_mask, part)

    @lw.device
    def clear_outside(self, stage: lw.Scalar, tile: lw.Scalar, warpgroup: lw.Group) -> None:
        """The consumers zero the strips that `load` leaves out."""
        if self.has_strips:
            for i in range(self.strips_inside(tile) + warpgroup.index, self._strips, self._warpgroups):
                words = self._strip(stage, i).view(lw.u32)
                warpgroup.full(0, lw.u32, blocked(words.shape, warpgroup.size, vector=4)).store(words)
