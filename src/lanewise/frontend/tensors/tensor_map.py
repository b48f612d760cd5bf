"""A `lw.TensorMap` as a kernel sees it, and its boxes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

from lanewise.frontend.scalars.values import Scalar, Value, Vector, plain
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType
from lanewise.isa.boxes import MapType


@dataclass(frozen=True, eq=False, repr=False)
class MappedArray:
    """The array behind a tensor map. Only copies of whole boxes reach its elements."""

    _pointer: Value
    shape: tuple[Any, ...]
    _type: MapType

    space: ClassVar[str] = "tensor_map"

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self._type.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def box_shape(self) -> tuple[int, ...]:
        """How far a box reaches along each axis of the array."""
        return self._type.box

    @property
    def swizzle(self) -> int | None:
        """The span of the swizzle, in bytes."""
        return self._type.swizzle

    def at(self, *index: Scalar) -> Box:
        """The box whose first element is at `index`. It may overhang the array."""
        index = tuple(map(plain, index))
        if len(index) != self.ndim:
            raise CompileError(f"{self!r} takes {self.ndim} indices; found {len(index)}")
        for x in index:
            if isinstance(x, Vector | bool) or not (x.dtype.is_integer if isinstance(x, Value) else isinstance(x, int)):
                raise CompileError(f"a box's index must be an integer; found {x!r}", "convert it with lw.i32")
        return Box(self, index)

    def box(self, *index: Scalar) -> Box:
        """The box at `index` of the array cut into boxes."""
        return Box(self, tuple(i * n for i, n in zip(self.at(*index).start, self.box_shape, strict=True)))

    def __getitem__(self, index: object) -> NoReturn:
        raise CompileError("a tensor map cannot be indexed", "copy a .box(...) of it, or pass the array as well")

    def __setitem__(self, index: object, value: object) -> None:
        self[index]

    def __repr__(self) -> str:
        return f"a tensor map of {self.dtype}[{', '.join(map(repr, self.box_shape))}] boxes"


@dataclass(frozen=True, eq=False)
class Box:
    """One box of a map. `start` is its first element, in the order of the array's axes."""

    map: MappedArray
    start: tuple[Scalar, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        """Of what a copy moves: with element strides, less than the map's `box_shape`."""
        return self.map._type.shape

    @property
    def dtype(self) -> DType:
        """The type of its elements."""
        return self.map.dtype

    @property
    def nbytes(self) -> int:
        """What a load counts on its barrier."""
        return self.map._type.nbytes
