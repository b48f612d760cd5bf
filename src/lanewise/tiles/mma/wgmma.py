"""`lw.mma` by Hopper's wgmma."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

from lanewise.frontend.tensors.allocation import local
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.source import CompileError
from lanewise.ir.types import u32
from lanewise.isa.nvidia import wgmma
from lanewise.isa.nvidia.wgmma import wgmma_mma_async
from lanewise.layout import Layout, wgmma_layout
from lanewise.tiles import descriptors
from lanewise.tiles.mma.backend import MmaBackend, operand_registers

if TYPE_CHECKING:
    from lanewise.tiles.mma.accumulator import Accumulator

_WARPGROUP = 128
_WGMMA_ROWS = 64


class Wgmma(MmaBackend):
    """wgmma: each warpgroup takes 64 rows at a time, and reads `b` and perhaps `a` from shared memory."""

    def __init__(self, acc: Accumulator) -> None:
        group = acc.group
        shape = acc.shape
        bits = acc.inputs[0].bits
        self.count = group.size // _WARPGROUP
        m, n = shape
        if group.size % _WARPGROUP or group._first % _WARPGROUP:
            raise CompileError(
                f"wgmma needs whole warpgroups, which it stacks along M; found {group!r}",
                "use lw.warps(first, end) with multiples of 4",
            )
        if m % (_WGMMA_ROWS * self.count) or n % 8:
            raise CompileError(f"{group!r} needs a multiple of {_WGMMA_ROWS * self.count} × 8; found {shape}")
        self.width = next(x for x in range(256, 0, -8) if n % x == 0)
        self.bits = bits
        self.depth = 256 // bits

    def layout(self, operand: str, shape: tuple[int, int]) -> Layout:
        found: Layout = wgmma_layout(operand, shape, self.bits, (self.count, 1), n=self.width)
        return found

    def multiply(self, acc: Accumulator, a: Any, b: Any, accumulate: Any, fence: bool) -> None:
        m, n = acc.shape
        steps = a.shape[1] // self.depth
        down = m // (_WGMMA_ROWS * self.count)
        if not (isinstance(b, Tensor) and b.space == "shared"):
            raise CompileError(f"wgmma reads b from shared memory; found {b!r}")
        right = descriptors.describe("b", b.T, self.width)
        left = []
        if isinstance(a, Tensor) and a.space == "shared":
            own = acc.group.split(_WARPGROUP).index % self.count
            for i in range(down):
                mine = a.tile((_WGMMA_ROWS, a.shape[1]), (i * self.count + own, 0))
                left.append(descriptors.describe("a", mine, _WGMMA_ROWS))
        else:
            held = local(u32, (down, steps, 4))
            held.store(operand_registers(acc, "a", a, acc.a_layout(a.shape[1]), 1)[0].view(u32))
        cells = acc.cells.reshape(down, n // self.width, self.width // 2)
        modifiers = {"atype": a.dtype, "btype": b.dtype, "trans_b": right.transposed}
        modifiers |= {"shape": (_WGMMA_ROWS, self.width, self.depth), "trans_a": bool(left) and left[0].transposed}
        if fence:
            wgmma.wgmma_fence()
        for k, i, j in itertools.product(range(steps), range(down), range(n // self.width)):
            operand = left[i].of(0, k) if left else held[i, k]
            wgmma_mma_async(cells[i, j], operand, right.of(j, k), accumulate if k == 0 else True, **modifiers)
        wgmma.wgmma_commit_group()
