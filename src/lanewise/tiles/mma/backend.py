"""What an MMA instruction must supply to serve `lw.Accumulator` and `lw.mma`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any

from lanewise.frontend.tensors.allocation import local
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.source import CompileError
from lanewise.layout import Layout
from lanewise.tiles.distribution import distribution_of
from lanewise.tiles.tile.core import Tile

if TYPE_CHECKING:
    from lanewise.tiles.mma.accumulator import Accumulator


class MmaBackend(ABC):
    """Made as `MmaBackend(acc, **options)`, once `acc` has its group, dtype, shape and inputs.

    The sums are in registers, unless an engine replaces `allocate`, `load` and `store`.
    """

    options: tuple[str, ...] = ()  # the keywords of `Accumulator` that it takes
    depth: int  # K of one instruction, in the elements of its operands' tensors
    is_collective = True  # the accumulator's whole group issues a product
    packing = (1, 1)  # how many k an element of a, and of b, stands for, where the two may differ
    b_parts = 1  # the blocks that each hold a part of b's N

    @abstractmethod
    def layout(self, operand: str, shape: tuple[int, int]) -> Layout:
        """Of the tile "a", "b" or "c"."""

    @abstractmethod
    def multiply(self, acc: Accumulator, a: Any, b: Any, accumulate: Any, fence: bool) -> None:
        """The shapes and types have been checked."""

    def multiply_scaled(self, acc: Accumulator, a: Any, b: Any, accumulate: Any, scales: Any) -> None:
        raise CompileError(f"the instruction of {acc!r} takes no scales")

    def allocate(self, acc: Accumulator, at: Any) -> Tensor:
        count = self.layout("c", acc.shape)[1].size
        dtype = acc.dtype
        fits = isinstance(at, Tensor) and (at.space, at.dtype, at.ndim) == ("local", dtype, 1) and len(at) >= count
        if at is not None and not fits:
            raise CompileError(f"at must be a lw.local array of at least {count} {dtype}; found {at!r}")
        cells: Tensor = local(dtype, count) if at is None else at.at(slice(count))
        return cells

    def load(self, acc: Accumulator) -> Tile:
        return Tile(acc.cells.load(), acc.layout, acc.group)

    def store(self, acc: Accumulator, value: Any) -> None:
        spread = distribution_of(acc.layout, acc.group.size)
        acc.cells.store(value._arranged(spread, acc.group) if isinstance(value, Tile) else value)


def operand_registers(acc: Accumulator, name: str, operand: Any, layout: Layout, pieces: int) -> list[Any]:
    """An operand's registers under `layout`, cut into equal pieces."""
    tile = operand if isinstance(operand, Tile) else acc.group.load(operand, layout)
    spread = distribution_of(layout, acc.group.size)
    if tile._distribution.picks(spread) is None:
        raise CompileError(
            f"{name} has the layout {tile.layout}, but the instruction needs {layout}",
            f"convert it with lw.convert_layout({name}, acc.{name}_layout(k))",
        )
    regs = tile._arranged(spread, acc.group)
    length = len(regs) // pieces
    return [regs[i * length : (i + 1) * length] for i in range(pieces)]
