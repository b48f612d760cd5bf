"""`lw.mma` by Hopper's wgmma."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING

from lanewise.frontend.scalars.values import Value
from lanewise.frontend.tensors.allocation import local
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.source import CompileError
from lanewise.ir.types import u32
from lanewise.isa.nvidia.wgmma import wgmma_commit_group, wgmma_fence, wgmma_mma_async
from lanewise.layout import Layout, wgmma_layout
from lanewise.tiles.descriptors import Descriptors, describe
from lanewise.tiles.mma.backend import Matrix, MmaBackend, operand_fragments

if TYPE_CHECKING:
    from lanewise.tiles.mma.accumulator import Accumulator

_WARPGROUP = 128
_ATOM_M = 64
_WIDEST = 256  # N of one instruction
_A_WORDS = 4  # of one instruction, in each thread


class Wgmma(MmaBackend):
    """wgmma: each warpgroup takes 64 rows at a time, and reads `b` and perhaps `a` from shared memory."""

    def __init__(self, acc: Accumulator) -> None:
        group = acc.group
        m, n = acc.shape
        if group.size % _WARPGROUP or group._first % _WARPGROUP:
            raise CompileError(
                f"wgmma needs whole warpgroups, which it stacks along M; found {group!r}",
                "use lw.warps(first, end) with multiples of 4",
            )
        self.warpgroups = group.size // _WARPGROUP
        if m % (_ATOM_M * self.warpgroups) or n % 8:
            raise CompileError(f"{group!r} needs a multiple of {_ATOM_M * self.warpgroups} × 8; found {acc.shape}")
        self.bits = acc.inputs[0].bits
        self.atom_n = next(width for width in range(_WIDEST, 0, -8) if n % width == 0)
        self.atom_k = 256 // self.bits
        self.atoms_m = m // (_ATOM_M * self.warpgroups)  # for each warpgroup
        self.atoms_n = n // self.atom_n

    def layout(self, operand: str, shape: tuple[int, int]) -> Layout:
        return wgmma_layout(operand, shape, self.bits, (self.warpgroups, 1), n=self.atom_n)

    def _describe_a(self, acc: Accumulator, a: Tensor) -> list[Descriptors]:
        """For each block of 64 rows that is the calling warpgroup's."""
        warpgroup = acc.group.split(_WARPGROUP).index % self.warpgroups
        descriptors = []
        for i in range(self.atoms_m):
            rows = a.tile((_ATOM_M, a.shape[1]), (i * self.warpgroups + warpgroup, 0))
            descriptors.append(describe("a", rows, _ATOM_M))
        return descriptors

    def _hold_a(self, acc: Accumulator, a: Matrix) -> Tensor:
        """In a `lw.local` array, since the instructions go on reading their registers until the wait."""
        k = a.shape[1]
        held = local(u32, (self.atoms_m, k // self.atom_k, _A_WORDS))
        (regs,) = operand_fragments(acc, "a", a, acc.a_layout(k), 1)
        held.store(regs.view(u32))
        return held

    def mma(self, acc: Accumulator, a: Matrix, b: Matrix, accumulate: Value | bool, fence: bool) -> None:
        if not (isinstance(b, Tensor) and b.space == "shared"):
            raise CompileError(f"wgmma reads b from shared memory; found {b!r}")
        b_descriptors = describe("b", b.T, self.atom_n)
        a_descriptors = []
        if isinstance(a, Tensor) and a.space == "shared":
            a_descriptors = self._describe_a(acc, a)
        else:
            a_registers = self._hold_a(acc, a)
        cells = acc.cells.reshape(self.atoms_m, self.atoms_n, self.atom_n // 2)
        steps = a.shape[1] // self.atom_k

        if fence:
            wgmma_fence()
        for k, i, j in itertools.product(range(steps), range(self.atoms_m), range(self.atoms_n)):
            a_operand = a_descriptors[i].of(0, k) if a_descriptors else a_registers[i, k]
            wgmma_mma_async(
                cells[i, j],
                a_operand,
                b_descriptors.of(j, k),
                accumulate if k == 0 else True,
                shape=(_ATOM_M, self.atom_n, self.atom_k),
                atype=a.dtype,
                btype=b.dtype,
                trans_a=a_descriptors[0].transposed if a_descriptors else False,
                trans_b=b_descriptors.transposed,
            )
        wgmma_commit_group()
