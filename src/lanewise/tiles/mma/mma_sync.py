"""`lw.mma` by `mma.sync`."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from lanewise.frontend.scalars.values import Value
from lanewise.frontend.trace import current
from lanewise.ir.source import CompileError
from lanewise.isa.nvidia.mma import mma_sync
from lanewise.layout import Layout, mma_layout
from lanewise.tiles import groups
from lanewise.tiles.mma.backend import Matrix, MmaBackend, is_tiled_by, operand_fragments, warp_grids

if TYPE_CHECKING:
    from lanewise.tiles.mma.accumulator import Accumulator

_ATOM_M = 16
_ATOM_N = 8
_C_REGISTERS = 4  # of one instruction, in each thread


class MmaSync(MmaBackend):
    """`mma.sync`: each warp works on fragments in its registers."""

    options = ("warps",)

    def __init__(self, acc: Accumulator, warps: tuple[int, int] | None = None) -> None:
        warp_count, spare_threads = divmod(acc.group.size, groups.warp.size)
        grids = warp_grids(warp_count, acc.shape, warps)
        fitting = [grid for grid in grids if is_tiled_by(acc.shape, grid, _ATOM_M, _ATOM_N)]
        if spare_threads or not fitting:
            as_warps = f" as {warps} warps" if warps else ""
            raise CompileError(
                f"{acc.group!r} cannot share an MMA of the shape {acc.shape}{as_warps}",
                f"give each whole warp a multiple of {_ATOM_M} × {_ATOM_N}",
            )
        self.warps = fitting[0]
        self.bits = acc.inputs[0].bits
        k_bits = 256 if current().target.matches("sm_80+") else 128
        self.atom_k = k_bits // self.bits

    def layout(self, operand: str, shape: tuple[int, int]) -> Layout:
        return mma_layout(operand, shape, self.bits, self.warps)

    def mma(self, acc: Accumulator, a: Matrix, b: Matrix, accumulate: Value | bool, fence: bool) -> None:
        m, n = acc.shape
        k = self.atom_k
        warps_m, warps_n = self.warps
        atoms_m = m // (_ATOM_M * warps_m)
        atoms_n = n // (_ATOM_N * warps_n)
        atom = _ATOM_M, _ATOM_N, k
        c_cells = acc.cells.reshape(-1, _C_REGISTERS)
        c = [cells.load(mask=accumulate) for cells in c_cells]
        for step in range(a.shape[1] // k):
            a_fragments = operand_fragments(acc, "a", a.tile((m, k), (0, step)), acc.a_layout(k), atoms_m)
            b_fragments = operand_fragments(acc, "b", b.tile((k, n), (step, 0)), acc.b_layout(k), atoms_n)
            for i, (a_fragment, b_fragment) in enumerate(itertools.product(a_fragments, b_fragments)):
                c[i] = mma_sync(a_fragment, b_fragment, c[i], shape=atom, atype=a.dtype, btype=b.dtype)
        for cells, fragment in zip(c_cells, c, strict=True):
            cells.store(fragment)
