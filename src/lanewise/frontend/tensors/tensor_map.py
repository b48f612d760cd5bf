"""A `lw.TensorMap` as a kernel sees it, and its boxes."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

from lanewise.frontend.scalars.values import Scalar, Value, Vector, known, plain
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType
from lanewise.isa.boxes import MapType
from lanewise.isa.nvidia.tensor_map import descriptor_operand
from lanewise.isa.record import Access


@dataclass(frozen=True, eq=False, repr=False)
class MappedArray:
    """The array behind a tensor map. Only copies of whole boxes reach its elements."""

    _pointer: Value
    shape: tuple[Any, ...]
    _type: MapType
    _descriptor: Tensor | None = None  # where the map is, unless it is a kernel's argument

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

    def stored_at(self, descriptor: Tensor, array: Tensor) -> MappedArray:
        """The map in `descriptor`, which has this one's settings and describes `array` or a part of it.

        It only names a map that `lw.retarget` or the `nv.tensormap_*` instructions have written.
        """
        is_global = isinstance(array, Tensor) and array.space == "global"
        if not is_global or (array.dtype, array.ndim) != (self.dtype, self.ndim):
            problem = f"{self!r} describes a global {self.dtype} tensor of {self.ndim} axes; found {array!r}"
            raise CompileError(problem, "make the lw.TensorMap from an array of the same type and rank")
        if array._limits or any(len(mode) > 1 for mode in array._modes) or known(array.strides[-1]) != 1:
            problem = f"a map needs one stride for each axis, 1 for the last, and no edge; found {array.layout}"
            raise CompileError(problem, "slice it, as in t[start:end]")
        descriptor_operand("descriptor", descriptor, Access("none", ""))
        return MappedArray(array._pointer, array.shape, self._type, descriptor)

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
