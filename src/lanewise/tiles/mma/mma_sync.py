"""`lw.mma` by `mma.sync`."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from lanewise.frontend.trace import current
from lanewise.ir.source import CompileError
from lanewise.isa.nvidia.mma import mma_sync
from lanewise.layout import Layout, mma_layout
from lanewise.tiles import groups
from lanewise.tiles.mma.backend import MmaBackend, operand_registers

if TYPE_CHECKING:
    from lanewise.tiles.mma.accumulator import Accumulator


class MmaSync(MmaBackend):
    """`mma.sync`: each warp multiplies what it holds in registers."""

    options = ("warps",)

    def __init__(self, acc: Accumulator, warps: tuple[int, int] | None = None) -> None:
        group = acc.group
        shape = acc.shape
        bits = acc.inputs[0].bits
        count = group.size // groups.warp.size
        m, n = shape
        splits = [(i, count // i) for i in range(count, 0, -1) if count % i == 0]
        splits = [(i, j) for i, j in splits if m % (16 * i) == 0 and n % (8 * j) == 0 and warps in (None, (i, j))]
        if group.size % groups.warp.size or not splits:
            raise CompileError(
                f"{group!r} cannot share a product of the shape {shape}" + f" as {warps} warps" * bool(warps),
                "give each whole warp a multiple of 16 × 8",
            )
        self.warps = min(splits, key=lambda split: m // split[0] + n // split[1])  # loads the least
        self.bits = bits
        self.depth = (256 if current().target.matches("sm_80+") else 128) // bits

    def layout(self, operand: str, shape: tuple[int, int]) -> Layout:
        found: Layout = mma_layout(operand, shape, self.bits, self.warps)
        return found

    def multiply(self, acc: Accumulator, a: Any, b: Any, accumulate: Any, fence: bool) -> None:
        m, n = acc.shape
        k = self.depth
        down = m // (16 * self.warps[0])
        across = n // (8 * self.warps[1])
        sums = [cells.load(mask=accumulate) for cells in acc.cells.reshape(-1, 4)]
        for step in range(a.shape[1] // k):
            rows = operand_registers(acc, "a", a.tile((m, k), (0, step)), acc.a_layout(k), down)
            columns = operand_registers(acc, "b", b.tile((k, n), (step, 0)), acc.b_layout(k), across)
            for i, (row, column) in enumerate(itertools.product(rows, columns)):
                sums[i] = mma_sync(row, column, sums[i], shape=(16, 8, k), atype=a.dtype, btype=b.dtype)
        for cells, c in zip(acc.cells.reshape(-1, 4), sums, strict=True):
            cells.store(c)
