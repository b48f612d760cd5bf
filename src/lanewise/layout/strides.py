"""What a stride may be: a number, a `Step` through coordinates, or either of those combined by `Xor`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from lanewise.layout.errors import LayoutError
from lanewise.layout.scalars import Number, add, is_static, multiply, plain, same, show, xor

Stride: TypeAlias = Any


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """A number for each axis: a stride that counts coordinates, or the coordinates that such strides lead to."""

    parts: tuple[Number, ...]
    """Its number for each axis."""

    __array_ufunc__ = None  # or `array * step` would take the step for an array

    def __post_init__(self) -> None:
        object.__setattr__(self, "parts", tuple(map(plain, self.parts)))

    def _pairs(self, other: Any) -> Iterator[tuple[Number, Number]]:
        if same(plain(other), 0):
            other = (0,) * len(self)
        if not isinstance(other, Step | tuple) or len(other) != len(self):
            raise LayoutError(
                f"cannot combine the step {self} with {show(other)}", f"use 0, or another step from axes({len(self)})"
            )
        return zip(self.parts, other, strict=True)

    def __add__(self, other: Step | tuple[Number, ...] | int) -> Step:
        return Step(tuple(add(a, b) for a, b in self._pairs(other)))

    def __xor__(self, other: Step | tuple[Number, ...] | int) -> Step:
        return Step(tuple(xor(a, b) for a, b in self._pairs(other)))

    def __mul__(self, factor: Number) -> Step:
        if isinstance(factor, Step | tuple):
            return NotImplemented
        return Step(tuple(multiply(factor, part) for part in self.parts))

    __radd__ = __add__
    __rxor__ = __xor__
    __rmul__ = __mul__

    def __neg__(self) -> Step:
        return self * -1

    def __sub__(self, other: Step | tuple[Number, ...] | int) -> Step:
        return Step(tuple(add(a, multiply(b, -1)) for a, b in self._pairs(other)))

    def __len__(self) -> int:
        return len(self.parts)

    def __iter__(self) -> Iterator[Number]:
        return iter(self.parts)

    def __getitem__(self, axis: int | slice) -> Any:
        return self.parts[axis]

    def __eq__(self, other: object) -> bool:
        return self.parts == tuple(other) if isinstance(other, Step | tuple) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.parts)

    def __str__(self) -> str:
        return f"[{','.join(map(show, self.parts))}]"

    def __repr__(self) -> str:
        return f"Step(({', '.join(map(show, self.parts))}{',' * (len(self) == 1)}))"


def axes(rank: int) -> tuple[Step, ...]:
    """One step along each axis: `ROW, COL = axes(2)`."""
    return tuple(Step(tuple(int(axis == other) for other in range(rank))) for axis in range(rank))


@dataclass(frozen=True)
class Xor:
    """A stride that flips bits of an offset, or of coordinates. Bit k of the leaf's index flips `bits << k`."""

    bits: Any
    """An integer, or a `Step`."""

    def __post_init__(self) -> None:
        bits = Step(tuple(self.bits)) if isinstance(self.bits, tuple | list) else plain(self.bits)
        if not all(is_static(x) and x >= 0 for x in numbers_of(bits)):
            raise LayoutError(f"{show(bits)} is not a set of bits", "use compile-time integers that are not negative")
        object.__setattr__(self, "bits", bits)

    def __str__(self) -> str:
        return f"^{self.bits}"


def numbers_of(stride: Stride) -> tuple[Number, ...]:
    stride = stride.bits if isinstance(stride, Xor) else stride
    return stride.parts if isinstance(stride, Step) else (stride,)


def is_zero(stride: Stride) -> bool:
    return all(same(x, 0) for x in numbers_of(stride))


class Kind(NamedTuple):
    """What the strides of one layout share. It lets an algorithm treat every stride as a row of numbers."""

    axes: int | None = None  # None for offsets
    xor: bool = False

    @classmethod
    def of(cls, strides: Iterable[Stride]) -> Kind:
        ranks: set[int | None] = set()
        sums: set[bool] = set()
        for stride in strides:
            inner = stride.bits if isinstance(stride, Xor) else stride
            if isinstance(inner, Step):
                ranks.add(len(inner))
            if not is_zero(inner):
                ranks.add(len(inner) if isinstance(inner, Step) else None)
                sums.add(isinstance(stride, Xor))
        if len(ranks) > 1:
            raise LayoutError("the strides count different things", "use only numbers, or only steps from one axes(n)")
        if len(sums) > 1:
            raise LayoutError("some strides add and some combine by XOR", "make every stride but 0 an Xor, or none")
        return cls(ranks.pop() if ranks else None, True in sums)

    @property
    def width(self) -> int:
        """How many numbers a stride has."""
        return 1 if self.axes is None else self.axes

    def split(self, stride: Stride) -> tuple[Number, ...]:
        """The numbers of a stride or of a result."""
        return (0,) * self.width if same(stride, 0) else numbers_of(stride)

    def result(self, parts: Sequence[Number]) -> Any:
        return parts[0] if self.axes is None else Step(tuple(parts))

    def stride(self, parts: Sequence[Number]) -> Stride:
        if all(same(x, 0) for x in parts):
            return 0
        return Xor(self.result(parts)) if self.xor else self.result(parts)

    def along(self, axis: int, distance: Number) -> Stride:
        return self.stride([distance if other == axis else 0 for other in range(self.width)])
