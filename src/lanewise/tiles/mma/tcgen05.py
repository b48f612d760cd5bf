"""`lw.mma` by Blackwell's tcgen05: one thread starts MMAs whose accumulator is in tensor memory."""

from __future__ import annotations

import functools
import itertools
from typing import TYPE_CHECKING

import numpy as np

from lanewise.frontend.scalars.values import Integer, Scalar, Value, known
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.source import CompileError
from lanewise.ir.types import f16, u16, u32
from lanewise.isa.nvidia.matrices import K_BYTES
from lanewise.isa.nvidia.tcgen05_mma import tcgen05_mma
from lanewise.isa.nvidia.tcgen05_operands import BAND, LANES, WARP
from lanewise.layout import Layout
from lanewise.tiles.descriptors import describe
from lanewise.tiles.distribution import distribution_of
from lanewise.tiles.mma.backend import Matrix, MmaBackend, Scales
from lanewise.tiles.tile.core import Tile
from lanewise.tiles.tmem.moves import byte_offsets
from lanewise.tiles.tmem.tensor_memory import LANE_BYTES, QUARTERS, WORD, TensorMemory

if TYPE_CHECKING:
    from lanewise.tiles.mma.accumulator import Accumulator

_WIDEST = 256  # N of one instruction


def _inner_extent(matrix: TensorMemory, axis: int) -> int:
    """Of the first piece of an axis, within which elements are evenly spaced."""
    extent: int = matrix._modes[axis][0][0]
    return extent


class Tcgen05(MmaBackend):
    """In a pair, an accumulator is one block's rows, `a` has the same, and `b` has that block's half of N."""

    is_collective = False

    def __init__(self, acc: Accumulator) -> None:
        self.atom_k = K_BYTES // acc.inputs[0].itemsize
        self._group = acc.group

    def allocate(self, acc: Accumulator, at: Tensor | None) -> Tensor:
        if not isinstance(at, TensorMemory) or acc.dtype.bits not in (16, 32):
            raise CompileError(
                f"tcgen05 keeps accumulators of 16 or 32 bits in tensor memory; found {acc.dtype} and at={at!r}",
                "pass at=memory, inside `with lw.tensor_memory(group, columns) as memory`",
            )
        m, n = acc.shape
        self.cta_group = at.cta_group
        is_pair = self.cta_group == 2
        is_folded = is_pair and m == LANES // 2  # the second half of N then lies in the upper 64 lanes

        cells = at.view(u32 if acc.dtype is f16 else acc.dtype)  # an f16 element has a column to itself
        if cells.shape != acc.shape:
            if is_folded and n % 2 == 0:
                lane = cells._lane_stride
                row_mode = [(m, lane)]
                column_mode = [(n // 2, 1), (2, m * lane)]
                cells = cells._laid_out([row_mode, column_mode], n // 2)
            else:
                cells = cells.matrix(acc.shape)
        self._cells = cells

        self._atom_m = LANES if _inner_extent(cells, 0) % LANES == 0 else LANES // 2  # in each block
        adjacent_columns = n if is_pair else _inner_extent(cells, 1)
        widths = (width for width in range(_WIDEST, 0, -8) if adjacent_columns % width == 0)
        self._atom_n = next(widths, adjacent_columns)
        if is_pair and (n > _WIDEST or (self._atom_m < LANES and not is_folded)):
            raise CompileError(f"in a pair, each block has 64 rows or a multiple of 128, and N is at most {_WIDEST}")
        self._require_blocks("the accumulator", cells, self._atom_n, is_folded)
        return cells

    def _require_blocks(self, name: str, matrix: Tensor, width: int, is_folded: bool = False) -> None:
        """Each instruction's block must lie where the hardware has it, relative to its first element."""
        rows = self._atom_m
        row, column = np.indices((rows, width))
        if is_folded:
            half, column = np.divmod(column, width // 2)
            lane = row + half * rows
        elif rows < LANES:
            lane = row // BAND * WARP + row % BAND
        else:
            lane = row
        expected = lane * LANE_BYTES + column * matrix.dtype.itemsize

        offsets = byte_offsets(matrix)
        m, n = matrix.shape
        if m % rows == 0 and n % width == 0:
            blocks = offsets.reshape(-1, rows, n // width, width).swapaxes(1, 2)
            starts = blocks[:, :, :1, :1]
            if (blocks - starts == expected).all():
                return
        raise CompileError(
            f"tcgen05 needs {name} in blocks of {rows} × {width}; found the layout {matrix.layout}",
            "lay it out with memory.matrix(shape, block)",
        )

    def layout(self, operand: str, shape: tuple[int, int]) -> Layout:
        if operand != "c":
            raise CompileError("tcgen05 takes no operand in registers", "store it to shared or tensor memory")
        return self._cells.layout_for(self._group)

    def load(self, acc: Accumulator) -> Tile:
        words = acc.group.load(acc.cells, acc.layout)
        return u16(words).view(f16) if acc.dtype is f16 else words

    def store(self, acc: Accumulator, value: Scalar | Matrix) -> None:
        if isinstance(value, Tile):
            distribution = distribution_of(acc.layout, acc.group.size)
            regs = acc.dtype(value._arranged(distribution, acc.group))
            tile = Tile(regs, distribution, acc.group)
        elif isinstance(value, Tensor):
            raise CompileError(f"an accumulator in tensor memory is set from a number or a tile; found {value!r}")
        else:
            tile = acc.group.full(value, acc.dtype, acc.layout)
        if acc.dtype is f16:
            tile = tile.view(u16)
        tile.store(acc.cells)

    def _checked_scales(self, acc: Accumulator, scales: Scales, steps: int) -> tuple[Tensor, Tensor, int]:
        """Those of a and of b, and how many of each row's one instruction takes."""
        m, n = acc.shape
        problem = (
            f"scales must be a pair of one type, made by memory.scales((rows, count)) with {m} and {n} rows; "
            f"found {scales!r}"
        )
        is_pair = isinstance(scales, tuple) and len(scales) == 2
        a_scales, b_scales = scales if is_pair else (None, None)
        if not (isinstance(a_scales, TensorMemory) and isinstance(b_scales, TensorMemory)):
            raise CompileError(problem)
        count = known(a_scales.shape[-1]) or 0
        has_shapes = a_scales.shape == (QUARTERS, m, count) and b_scales.shape == (QUARTERS, n, count)
        if not has_shapes or a_scales.dtype is not b_scales.dtype:
            raise CompileError(problem)
        per_step, remainder = divmod(count, steps)
        if remainder or per_step not in (1, 2, 4) or self._atom_n % WARP:
            raise CompileError(
                f"{count} scales do not suit {steps} instructions along K of {self._atom_n} columns each"
            )
        return a_scales, b_scales, per_step

    def mma(self, acc: Accumulator, a: Matrix, b: Matrix, accumulate: Value | bool, fence: bool) -> None:
        self.scaled_mma(acc, a, b, accumulate, None)

    def scaled_mma(
        self, acc: Accumulator, a: Matrix, b: Matrix, accumulate: Value | bool, scales: Scales | None
    ) -> None:
        if not (
            isinstance(a, Tensor) and a.space in ("shared", "tensor") and isinstance(b, Tensor) and b.space == "shared"
        ):
            raise CompileError(
                f"tcgen05 reads b from shared memory, and a from that or tensor memory; found {a!r}, {b!r}"
            )
        m, n = acc.shape
        atom_m = self._atom_m
        atom_n = self._atom_n
        steps = a.shape[1] // self.atom_k
        b_descriptors = describe("b", b.T, atom_n // self.cta_group, "tcgen05")
        a_descriptors = None
        if a.space == "shared":
            a_descriptors = describe("a", a, atom_m, "tcgen05")
        else:
            self._require_blocks("a", a, self.atom_k)

        a_type, b_type = acc.inputs
        unpacked_k = 8 * K_BYTES // a_type.bits  # `atom_k` counts a byte of two e2m1 as one
        issue = functools.partial(
            tcgen05_mma,
            shape=(atom_m * self.cta_group, atom_n, unpacked_k),
            atype=a_type,
            btype=b_type,
            dtype=acc.dtype,
            trans_a=a_descriptors.transposed if a_descriptors else False,
            trans_b=b_descriptors.transposed,
        )
        if scales is not None:
            a_scales, b_scales, per_step = self._checked_scales(acc, scales, steps)
            issue = functools.partial(issue, scale_type=a_scales.dtype, scale_block=unpacked_k // per_step)

        for i, j, k in itertools.product(range(m // atom_m), range(n // atom_n), range(steps)):
            d = acc.cells.at(i * atom_m, j * atom_n)
            a_operand = a_descriptors.of(i, k) if a_descriptors else a.at(i * atom_m, k * self.atom_k)
            b_operand = b_descriptors.of(j, k)
            adds = accumulate if k == 0 else True
            if scales is None:
                issue(d, a_operand, b_operand, adds)
            else:
                a_address, a_id = _locate_scales(a_scales, (atom_m, per_step), (i, k))
                b_address, b_id = _locate_scales(b_scales, (atom_n, per_step), (j, k))
                issue(d, a_operand, b_operand, adds, scales=(a_address, b_address), scale_ids=(a_id, b_id))


def _locate_scales(scales: Tensor, shape: tuple[int, int], index: tuple[int, int]) -> tuple[Value, int]:
    """The address of the column where one instruction's scales start, and their first byte in it."""
    part = scales.tile(shape, index)
    quarter, row, byte = np.indices(part.shape)
    lane = quarter * WARP + row % WARP
    column = row // WARP
    expected = lane * LANE_BYTES + column * WORD + byte
    first_byte = known(part._skew % WORD)
    if first_byte is None or (byte_offsets(part) != expected).any():
        raise CompileError(f"{scales!r} is not laid out as memory.scales has it, from a known byte on")
    first_column: Integer = part._skew // WORD
    return part._pointer + u32(first_column), first_byte
