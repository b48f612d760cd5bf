"""Gathers and scatters: a tensor that is indexed by tiles."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.scalars.assumptions import assume
from lanewise.frontend.scalars.values import Composite, Operand, Scalar, Value, Vector, as_flags, is_numeric, known
from lanewise.frontend.tensors.adjacency import Run, adjacent_runs, equal_classes
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.facts import alignment
from lanewise.ir.source import CompileError
from lanewise.ir.types import i32, i64
from lanewise.tiles.distribution import inside
from lanewise.tiles.tile.transfers import WIDEST_ACCESS, Piece

if TYPE_CHECKING:
    from lanewise.tiles.tile.core import Tile


@dataclass(frozen=True, eq=False, repr=False)
class Places:
    """What `t.at(...)` gives if an index is a tile: a place for each of its elements, like a tile of pointers."""

    _tensor: Tensor
    _index: tuple[Operand, ...]
    _like: Tile

    def __post_init__(self) -> None:
        is_full = all(isinstance(i, Composite) or is_numeric(i) for i in self._index)
        if not is_full or len(self._index) != self._tensor.ndim:
            raise CompileError(
                f"with a tile among its indices, {self._tensor!r} needs a tile or a number for each axis",
                "slice the tensor first, and for whole rows write t[rows[:, None], tile.coords(1)]",
            )
        for i in self._index:
            if isinstance(i, Composite) and not i.dtype.is_integer:
                raise CompileError(f"an index must be an integer; found {i!r}", "convert it with lw.i32")

    def load(self, *, mask: Operand = True, fill: Operand = 0) -> Tile:
        """Gather. Past the tensor's edge, and where `mask` is false, no memory is touched and the element is `fill`."""
        group = self._like.group
        distribution, (flags, fills, *index) = self._like._broadcast([mask, fill, *self._index])
        group._require_active()
        reads = inside(distribution, group.rank) & as_flags(flags, "a mask")
        return self._like._with(gathered(self._tensor, index, reads, fills), distribution)

    def store(self, value: Operand, *, mask: Operand = True) -> None:
        """Scatter: convert and write each element once, inside the tensor's edge and where `mask` holds."""
        group = self._like.group
        distribution, (flags, values, *index) = self._like._broadcast([mask, value, *self._index])
        group._require_active()
        writes = inside(distribution, group.rank) & distribution.first_copy(group.rank) & as_flags(flags, "a mask")
        held = distribution.held()
        for piece in sorted(_pieces(self._tensor, index, writes), key=lambda piece: held[piece.registers[0]]):
            piece.view.store(piece.of(values), mask=piece.inside)

    def __repr__(self) -> str:
        return f"the places that tiles pick in {self._tensor!r}"


def gathered(tensor: Tensor, index: Sequence[Scalar], reads: Vector, fill: Scalar) -> Vector:
    """Registers that provably read the same place share one load."""
    first_of: dict[Hashable, int] = {}
    firsts = [first_of.setdefault(key, i) for i, key in enumerate(equal_classes([*index, reads, fill], len(reads)))]
    distinct = list(first_of.values())
    fill, *index = (x[distinct] if isinstance(x, Vector) else x for x in (fill, *index))
    pieces = _pieces(tensor, index, reads[distinct])
    loaded = vector(piece.view.load(mask=piece.inside, fill=piece.of(fill)) for piece in pieces)
    registers = [distinct[i] for piece in pieces for i in piece.registers]
    return loaded[[registers.index(first) for first in firsts]]


def _signed(index: Scalar) -> Scalar:
    if not isinstance(index, Vector) or index.dtype in (i32, i64):
        return index
    return i32(index) if index._node.facts.hi <= i32.highest else i64(index)


def _adjacent_axis(tensor: Tensor, index: Sequence[Scalar]) -> int | None:
    """The axis along which consecutive indices would be adjacent in memory."""
    for axis in reversed(range(tensor.ndim)):
        if isinstance(index[axis], Vector) and len(tensor._modes[axis]) == 1 and known(tensor.strides[axis]) == 1:
            return axis
    return None


def _pieces(tensor: Tensor, index: Sequence[Scalar], flags: Vector) -> list[Piece[Tensor]]:
    """A view for each run of a thread's elements that are provably adjacent."""
    index = [_signed(i) for i in index]
    axis = _adjacent_axis(tensor, index)
    if axis is None:
        runs = [Run([register], 1, 0) for register in range(len(flags))]
    else:
        runs = adjacent_runs(vector([index[axis]]), [flags, *index[:axis], *index[axis + 1 :]])
    pieces = []
    for registers, align, phase in runs:
        first = registers[0]
        place: list[Scalar | slice] = [i[first] if isinstance(i, Vector) else i for i in index]
        if axis is not None and len(registers) > 1:
            start = place[axis]
            assert isinstance(start, Value)
            assume(start % min(align, alignment(phase), WIDEST_ACCESS) == 0)  # a vector's facts are its worst element's
            place[axis] = slice(start, start + len(registers))
            pieces.append(Piece(tensor.at(*place), registers, flags[first]))
        else:
            pieces.append(Piece(tensor.at(*place, None), registers, flags[first]))
    return pieces
