"""What an MMA instruction must supply to serve `lw.Accumulator` and `lw.mma`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

from lanewise.frontend.scalars.values import Scalar, Value, Vector
from lanewise.frontend.tensors.allocation import local
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.source import CompileError
from lanewise.layout import Layout
from lanewise.tiles.distribution import distribution_of
from lanewise.tiles.tile.core import Tile

if TYPE_CHECKING:
    from lanewise.tiles.mma.accumulator import Accumulator

Matrix = Tensor | Tile
Scales = tuple[Tensor | None, Tensor | None]  # of a and of b


class MmaBackend(ABC):
    """The accumulator is in registers, unless a backend replaces `allocate`, `load` and `store`."""

    options: tuple[str, ...] = ()  # the keywords of `Accumulator` that it takes
    atom_k: int  # K of one instruction, in the elements of its operands' tensors
    is_collective = True  # the accumulator's whole group issues an MMA
    packing = (1, 1)  # how many k an element of a, and of b, stands for, where the two may differ
    cta_group = 1  # the blocks that each hold a part of b's N

    @abstractmethod
    def __init__(self, acc: Accumulator, **options: object) -> None:
        """`acc` has its group, dtype, shape and inputs by now."""

    @abstractmethod
    def layout(self, operand: str, shape: tuple[int, int]) -> Layout:
        """Of the tile "a", "b" or "c"."""

    @abstractmethod
    def mma(self, acc: Accumulator, a: Matrix, b: Matrix, accumulate: Value | bool, fence: bool) -> None:
        """The shapes and types have been checked."""

    def scaled_mma(self, acc: Accumulator, a: Matrix, b: Matrix, accumulate: Value | bool, scales: Scales) -> None:
        raise CompileError(f"the instruction of {acc!r} takes no scales")

    def allocate(self, acc: Accumulator, at: Tensor | None) -> Tensor:
        _, value_mode = self.layout("c", acc.shape).modes
        count = value_mode.size
        if at is None:
            return local(acc.dtype, count)
        is_registers = isinstance(at, Tensor) and at.space == "local" and at.dtype is acc.dtype and at.ndim == 1
        if not is_registers or len(at) < count:
            raise CompileError(f"at must be a lw.local array of at least {count} {acc.dtype}; found {at!r}")
        return at[:count]

    def load(self, acc: Accumulator) -> Tile:
        return Tile(acc.cells.load(), acc.layout, acc.group)

    def store(self, acc: Accumulator, value: Scalar | Matrix) -> None:
        if isinstance(value, Tile):
            distribution = distribution_of(acc.layout, acc.group.size)
            value = value._arranged(distribution, acc.group)
        acc.cells.store(value)


def operand_fragments(acc: Accumulator, name: str, operand: Matrix, layout: Layout, count: int) -> list[Vector]:
    """An operand's registers under `layout`, cut into `count` equal fragments."""
    tile = operand if isinstance(operand, Tile) else acc.group.load(operand, layout)
    distribution = distribution_of(layout, acc.group.size)
    if tile._distribution.picks(distribution) is None:
        raise CompileError(
            f"{name} has the layout {tile.layout}, but the instruction needs {layout}",
            f"convert it with lw.convert_layout({name}, acc.{name}_layout(k))",
        )
    regs = tile._arranged(distribution, acc.group)
    length = len(regs) // count
    return [regs[i * length : (i + 1) * length] for i in range(count)]


def warp_grids(count: int, shape: tuple[int, int], wanted: tuple[int, int] | None) -> list[tuple[int, int]]:
    """The ways to lay `count` warps out along (M, N), or just `wanted`. The first loads the least of the operands."""
    m, n = shape
    grids = [(warps_m, count // warps_m) for warps_m in range(count, 0, -1) if count % warps_m == 0]
    allowed = [grid for grid in grids if wanted in (None, grid)]
    return sorted(allowed, key=lambda grid: m // grid[0] + n // grid[1])


def is_tiled_by(shape: tuple[int, int], warps: tuple[int, int], atom_m: int, atom_n: int) -> bool:
    """Whether each warp gets a whole number of instructions."""
    m, n = shape
    warps_m, warps_n = warps
    return m % (atom_m * warps_m) == 0 and n % (atom_n * warps_n) == 0
