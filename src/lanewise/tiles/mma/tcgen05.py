"""The engine of `lw.mma` on Blackwell: one thread starts products whose sums are in tensor memory."""

from __future__ import annotations

import itertools
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.frontend.scalars.values import known
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.source import CompileError
from lanewise.ir.types import f16, u16, u32
from lanewise.isa.nvidia.matrices import K_BYTES
from lanewise.isa.nvidia.tcgen05_mma import tcgen05_mma
from lanewise.isa.nvidia.tcgen05_operands import BAND, LANES, WARP
from lanewise.layout import Layout
from lanewise.tiles import descriptors
from lanewise.tiles.mma.backend import MmaBackend
from lanewise.tiles.tile.core import Tile
from lanewise.tiles.tmem.moves import byte_offsets
from lanewise.tiles.tmem.tensor_memory import LANE_BYTES, WORD, TensorMemory

if TYPE_CHECKING:
    from lanewise.tiles.mma.accumulator import Accumulator

_WIDEST = 256


class Tcgen05(MmaBackend):
    """In a pair, an accumulator is one block's rows, `a` has the same, and `b` has that block's half of N."""

    is_collective = False

    def __init__(self, acc: Accumulator) -> None:
        self.depth = K_BYTES // acc.inputs[0].itemsize
        self._group = acc.group

    def allocate(self, acc: Accumulator, at: Any) -> Tensor:
        if not isinstance(at, TensorMemory) or acc.dtype.bits not in (16, 32):
            raise CompileError(
                f"tcgen05 keeps sums of 16 or 32 bits in tensor memory; found {acc.dtype} and at={at!r}",
                "pass at=memory, inside `with lw.tensor_memory(group, columns) as memory`",
            )
        m, n = acc.shape
        self.b_parts = at.cta_group
        cells: Any = at.view(u32 if acc.dtype is f16 else acc.dtype)  # an f16 sum has a column to itself
        self._is_folded = (self.b_parts, m) == (2, LANES // 2)
        if self._is_folded and n % 2 == 0 and cells.shape != acc.shape:
            lane = cells._lane_stride
            cells = cells._laid_out([[(m, lane)], [(n // 2, 1), (2, m * lane)]], n // 2)
        elif cells.shape != acc.shape:
            cells = cells.matrix(acc.shape)
        self._cells: TensorMemory = cells
        self._rows = LANES if cells._modes[0][0][0] % LANES == 0 else LANES // 2
        run = n if self.b_parts == 2 else cells._modes[1][0][0]
        self._width = next((x for x in range(_WIDEST, 0, -8) if run % x == 0), run)
        if self.b_parts == 2 and (n > _WIDEST or (self._rows < LANES and not self._is_folded)):
            raise CompileError(f"in a pair, each block has 64 rows or a multiple of 128, and N is at most {_WIDEST}")
        self._require_blocks("the accumulator", cells, self._width, self._is_folded)
        found: Tensor = cells
        return found

    def _require_blocks(self, name: str, matrix: TensorMemory, width: int, is_folded: bool = False) -> None:
        row, column = np.indices((self._rows, width))
        if is_folded:
            row = row + column // (width // 2) * self._rows
            column = column % (width // 2)
        elif self._rows < LANES:
            row = row // BAND * WARP + row % BAND
        offsets = byte_offsets(matrix)
        m, n = matrix.shape
        if m % self._rows == 0 and n % width == 0:
            blocks = offsets.reshape(-1, self._rows, n // width, width).swapaxes(1, 2)
            if (blocks - blocks[:, :, :1, :1] == row * LANE_BYTES + column * matrix.dtype.itemsize).all():
                return
        raise CompileError(
            f"tcgen05 needs {name} in blocks of {self._rows} × {width}; found the layout {matrix.layout}",
            "lay it out with memory.matrix(shape, block)",
        )

    def layout(self, operand: str, shape: tuple[int, int]) -> Layout:
        if operand != "c":
            raise CompileError("tcgen05 takes no operand in registers", "store it to shared or tensor memory")
        return self._cells.layout_for(self._group)

    def load(self, acc: Accumulator) -> Tile:
        words = acc.group.load(acc.cells, acc.layout)
        sums: Tile = u16(words).view(f16) if acc.dtype is f16 else words
        return sums

    def store(self, acc: Accumulator, value: Any) -> None:
        sums = acc.group.full(0 if isinstance(value, Tile) else value, acc.dtype, acc.layout)
        if isinstance(value, Tile):
            sums = Tile(acc.dtype(value._arranged(sums._distribution, acc.group)), sums._distribution, acc.group)
        (sums.view(u16) if acc.dtype is f16 else sums).store(acc.cells)

    def _scaling(self, acc: Accumulator, scales: Any, steps: int) -> Any:
        """Gives the modifiers of each instruction."""
        each = scales if isinstance(scales, tuple) and all(isinstance(x, TensorMemory) for x in scales) else ()
        count = known(each[0].shape[-1]) or 0 if each else 0
        if [x.shape for x in each] != [(4, n, count) for n in acc.shape] or each[0].dtype is not each[1].dtype:
            raise CompileError(
                f"scales must be a pair of one type, made by memory.scales((rows, count)) with {acc.shape[0]} and "
                f"{acc.shape[1]} rows; found {scales!r}"
            )
        per_step = count // steps
        if count % steps or per_step not in (1, 2, 4) or self._width % WARP:
            raise CompileError(f"{count} scales do not suit {steps} instructions along K of {self._width} columns each")

        def modifiers(i: int, j: int, k: int) -> dict[str, Any]:
            places = []
            ids = []
            for side, rows, index in zip(each, (self._rows, self._width), (i, j), strict=True):
                part = side.tile((rows, per_step), (index, k))
                quarter, row, byte = np.indices(part.shape)
                expected = (quarter * WARP + row % WARP) * LANE_BYTES + row // WARP * WORD + byte
                if (first := known(part._skew % WORD)) is None or (byte_offsets(part) != expected).any():
                    raise CompileError(f"{side!r} is not laid out as memory.scales has it, from a known byte on")
                places.append(part._pointer + u32(part._skew // WORD))
                ids.append(first)
            block = 8 * K_BYTES // acc.inputs[0].bits // per_step
            return {"scales": tuple(places), "scale_ids": tuple(ids), "scale_type": each[0].dtype, "scale_block": block}

        return modifiers

    def multiply(self, acc: Accumulator, a: Any, b: Any, accumulate: Any, fence: bool) -> None:
        self.multiply_scaled(acc, a, b, accumulate, None)

    def multiply_scaled(self, acc: Accumulator, a: Any, b: Any, accumulate: Any, scales: Any) -> None:
        if getattr(b, "space", None) != "shared" or getattr(a, "space", None) not in ("shared", "tensor"):
            raise CompileError(
                f"tcgen05 reads b from shared memory, and a from that or tensor memory; found {a!r}, {b!r}"
            )
        m, n = acc.shape
        rows = self._rows
        width = self._width
        steps = a.shape[1] // self.depth
        right = descriptors.describe("b", b.T, width // self.b_parts, "tcgen05")
        left = None
        if a.space == "shared":
            left = descriptors.describe("a", a, rows, "tcgen05")
        else:
            self._require_blocks("a", a, self.depth)
        modifiers: dict[str, Any] = {"atype": acc.inputs[0], "btype": acc.inputs[1], "dtype": acc.dtype}
        modifiers |= {"shape": (rows * self.b_parts, width, 8 * K_BYTES // acc.inputs[0].bits)}
        modifiers |= {"trans_a": bool(left and left.transposed), "trans_b": right.transposed}
        scaling = scales and self._scaling(acc, scales, steps)
        for i, j, k in itertools.product(range(m // rows), range(n // width), range(steps)):
            tcgen05_mma(
                acc.cells.at(i * rows, j * width),
                left.of(i, k) if left else a.at(i * rows, k * self.depth),
                right.of(j, k),
                accumulate if k == 0 else True,
                **modifiers | (scaling(i, j, k) if scaling else {}),
            )
