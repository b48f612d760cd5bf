"""The overloads that elementwise functions share, for editors and type checkers. Nothing here acts at run time.

The result is a tile if any operand is one, else a vector if any is one, else a scalar:

    lw.exp(tile) -> Tile        lw.maximum(vector, 0) -> Vector        lw.where(flag, 1, 0) -> Value
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias, overload

from lanewise.frontend.scalars.values import Like, Operand, SameValue, Scalar, Value, Vector
from lanewise.frontend.tensors.tensor import Tensor

if TYPE_CHECKING:
    from lanewise.tiles.scratch import Scratch
    from lanewise.tiles.tile.core import Tile

Place: TypeAlias = "Operand | tuple[Operand, ...]"  # the index of an element, or a tile of such indices


class Unary(Protocol):
    @overload
    def __call__(self, x: Like, /) -> Like: ...
    @overload
    def __call__(self, x: float, /) -> Value: ...


class FastUnary(Protocol):
    @overload
    def __call__(self, x: Like, /, *, fast: bool = False) -> Like: ...
    @overload
    def __call__(self, x: float, /, *, fast: bool = False) -> Value: ...


class Binary(Protocol):
    @overload
    def __call__(self, a: Tile, b: Operand, /) -> Tile: ...
    @overload
    def __call__(self, a: Scalar, b: Tile, /) -> Tile: ...
    @overload
    def __call__(self, a: Vector, b: Scalar, /) -> Vector: ...
    @overload
    def __call__(self, a: Scalar, b: Vector, /) -> Vector: ...
    @overload
    def __call__(self, a: Scalar, b: Scalar, /) -> Value: ...


class FastBinary(Protocol):
    @overload
    def __call__(self, a: Tile, b: Operand, /, *, fast: bool = False) -> Tile: ...
    @overload
    def __call__(self, a: Scalar, b: Tile, /, *, fast: bool = False) -> Tile: ...
    @overload
    def __call__(self, a: Vector, b: Scalar, /, *, fast: bool = False) -> Vector: ...
    @overload
    def __call__(self, a: Scalar, b: Vector, /, *, fast: bool = False) -> Vector: ...
    @overload
    def __call__(self, a: Scalar, b: Scalar, /, *, fast: bool = False) -> Value: ...


class Extreme(Protocol):
    """As `Binary`, but two Python numbers give a Python number."""

    @overload
    def __call__(self, a: Tile, b: Operand, /) -> Tile: ...
    @overload
    def __call__(self, a: Scalar, b: Tile, /) -> Tile: ...
    @overload
    def __call__(self, a: Vector, b: Scalar, /) -> Vector: ...
    @overload
    def __call__(self, a: Scalar, b: Vector, /) -> Vector: ...
    @overload
    def __call__(self, a: Value, b: Scalar, /) -> Value: ...
    @overload
    def __call__(self, a: float, b: Value, /) -> Value: ...
    @overload
    def __call__(self, a: int, b: int, /) -> int: ...
    @overload
    def __call__(self, a: float, b: float, /) -> float: ...


class Ternary(Protocol):
    @overload
    def __call__(self, a: Tile, b: Operand, c: Operand, /) -> Tile: ...
    @overload
    def __call__(self, a: Scalar, b: Tile, c: Operand, /) -> Tile: ...
    @overload
    def __call__(self, a: Scalar, b: Scalar, c: Tile, /) -> Tile: ...
    @overload
    def __call__(self, a: Vector, b: Scalar, c: Scalar, /) -> Vector: ...
    @overload
    def __call__(self, a: Scalar, b: Vector, c: Scalar, /) -> Vector: ...
    @overload
    def __call__(self, a: Scalar, b: Scalar, c: Vector, /) -> Vector: ...
    @overload
    def __call__(self, a: Scalar, b: Scalar, c: Scalar, /) -> Value: ...


class Shuffle(Protocol):
    @overload
    def __call__(
        self, value: SameValue, lane: Scalar, /, *, width: int | None = None, members: Scalar | None = None
    ) -> SameValue: ...
    @overload
    def __call__(
        self, value: float, lane: Scalar, /, *, width: int | None = None, members: Scalar | None = None
    ) -> Value: ...


class Atomic(Protocol):
    @overload
    def __call__(
        self,
        tensor: Tensor,
        index: Scalar | tuple[Scalar, ...],
        value: Scalar,
        *,
        order: str = "relaxed",
        scope: str = "gpu",
        mask: Scalar = True,
    ) -> Value: ...
    @overload
    def __call__(
        self,
        tensor: Tensor,
        index: Place,
        value: Operand,
        *,
        order: str = "relaxed",
        scope: str = "gpu",
        mask: Operand = True,
        scratch: Scratch = None,
    ) -> Any: ...  # a tile, which a type checker cannot see inside a tuple of indices


# Decorators that give a function one of those signatures.


def unary(function: Callable[..., Any]) -> Unary:
    return function


def binary(function: Callable[..., Any]) -> Binary:
    return function


def fast_binary(function: Callable[..., Any]) -> FastBinary:
    return function


def extreme(function: Callable[..., Any]) -> Extreme:
    return function


def ternary(function: Callable[..., Any]) -> Ternary:
    return function
