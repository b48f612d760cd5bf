"""Tensors: typed views of global, shared or local memory."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from types import GenericAlias
from typing import TYPE_CHECKING, Any, TypeVar, overload

from lanewise.frontend.scalars.values import (
    Composite,
    Fixed,
    Operand,
    Scalar,
    Value,
    as_dtype,
    coerce,
    fold_constant,
    known,
    length_of,
    lift,
    wrap,
)
from lanewise.frontend.tensors import modes, runs
from lanewise.frontend.tensors.modes import Modes, Terms
from lanewise.frontend.tensors.runs import Condition, Edge, Elements, Mask
from lanewise.frontend.tensors.views import Index, Limit, View
from lanewise.frontend.trace import builder
from lanewise.ir.facts import alignment
from lanewise.ir.nodes import Node
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, bool_

if TYPE_CHECKING:
    from lanewise.tiles.tile.core import Tile
    from lanewise.tiles.tile.places import Places

Same = TypeVar("Same", bound="Tensor")


@dataclass(frozen=True)
class Swizzling(Fixed):
    """Where a swizzled buffer keeps each byte."""

    place: Callable[[Any], Any]  # of a byte offset
    granule: int  # aligned pieces of this many bytes stay whole
    period: int  # the pattern repeats after this many bytes
    span: int | None = None  # if it is the pattern of TMA and the tensor cores


@dataclass(frozen=True, eq=False, repr=False)
class Tensor(View):
    """A view of memory that indexes as a NumPy array does. A full index loads or stores one element.

    Array arguments, `lw.shared` and `lw.local` give these. Do not call the class.
    """

    _pointer: Value
    dtype: DType
    """The type of its elements."""
    _swizzling: Swizzling | None = None
    _skew: Any = 0  # when swizzled, `_pointer` stays on a period, and the first element is this many bytes on

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]  # lw.Tensor[lw.f32, 4], for lw.asm

    @property
    def space(self) -> str:
        """One of "global", "shared", "local" and "cluster", which is another block's shared memory."""
        return self._pointer.dtype.name

    @property
    def strides(self) -> tuple[Any, ...]:
        """In elements. For an axis made of several pieces, the stride within a piece."""
        return tuple(mode[0][1] for mode in self._modes)

    @property
    def swizzle(self) -> int | None:
        """The span in bytes that `lw.shared` was given."""
        return self._swizzling.span if self._swizzling else None

    @property
    def nbytes(self) -> Any:
        """The size of its elements in bytes, less any gaps between them."""
        return self.size * self.dtype.itemsize

    @property
    def address(self) -> Value:
        """The raw address of the first element, before any swizzle: a u32 in shared memory, a u64 in global memory."""
        if self.space == "local":
            raise CompileError("a lw.local array lives in registers and has no address")
        return Value(builder().address(self.unswizzled()._start))

    def unswizzled(self) -> Tensor:
        """The same place with no swizzle applied, for an instruction whose hardware swizzles by itself."""
        pointer = builder().offset(self._pointer._node, lift(self._skew)._node)
        return Tensor(self._modes, self._limits, Value(pointer), self.dtype)

    @property
    def _start(self) -> Node:
        """The pointer to the first element."""
        if self._swizzling is None:
            return self._pointer._node
        return builder().offset(self._pointer._node, lift(self._swizzling.place(self._skew))._node)

    def _moved(self, terms: Terms, new_modes: Modes, limits: tuple[Limit, ...]) -> Tensor:
        pointer = self._pointer._node
        skew = self._skew
        itemsize = self.dtype.itemsize
        for index, stride in terms:
            count, scale = (modes.product(index, stride), 1) if isinstance(stride, Value) else (index, stride)
            if known(count) == 0 or not scale:
                continue
            count = fold_constant(count)
            scale = scale * itemsize
            if self._swizzling is None or lift(count)._node.facts.align * alignment(scale) >= self._swizzling.period:
                pointer = builder().offset(pointer, count if isinstance(count, int) else count._node, scale)
            elif isinstance(count, int):
                periods, rest = divmod(count * scale, self._swizzling.period)
                pointer = builder().offset(pointer, periods, self._swizzling.period)
                skew = skew + rest
            else:
                skew = skew + count * scale
        return Tensor(new_modes, limits, self._at(pointer), self.dtype, self._swizzling, skew)

    def _at(self, pointer: Node) -> Value:
        return self._pointer if pointer is self._pointer._node else Value(pointer)

    def _bounded(self, index: Any, extent: Any, axis: int) -> Tensor:
        if isinstance(index, int) and isinstance(extent, int) and 0 <= index < extent:
            return self
        pointer = builder().bound(self._pointer._node, lift(index)._node, lift(extent)._node, axis)
        return Tensor(self._modes, self._limits, self._at(pointer), self.dtype, self._swizzling, self._skew)

    def view(self: Same, dtype: DType) -> Same:
        """The same bytes as another type. As in NumPy, a change of width rescales the last axis."""
        dtype = storable(dtype)
        old = self.dtype.itemsize
        new = dtype.itemsize
        if old == new:
            return replace(self, dtype=dtype)
        if not self.ndim or known(self.strides[-1]) != 1 or (self._swizzling and new > self._swizzling.granule):
            raise CompileError(f"viewing {self!r} as {dtype} needs a last axis of adjacent elements")

        def scaled(n: Any) -> Any:
            return n * (old // new) if old > new else _divided(n, new // old)

        def recast(own: Modes) -> Modes:
            *outer, ((extent, unit), *inner) = own
            *others, last = (
                [(n, scaled(stride) if unit else stride) for n, stride in mode] for mode in (*outer, inner)
            )
            return tuple(map(modes.tidy, (*others, [(scaled(extent), unit), *last])))

        limits = []
        for room, counting in self._limits:
            if (unit := counting[-1][0][1]) not in (0, 1):
                raise CompileError(f"the edge of {self!r} cuts through elements of {dtype}", "call view before tile")
            if unit and old < new:
                self._require_whole(Limit(room, counting), dtype)
            if unit:
                room = fold_constant(room * (old // new) if old > new else room // (new // old))
            limits.append(Limit(room, recast(counting)))
        return replace(self, dtype=dtype, _modes=recast(self._modes), _limits=tuple(limits))

    def _require_whole(self, limit: Limit, wider: DType) -> None:
        """An element that the edge cuts through would be outside, and its first bytes lost."""
        room = limit.room
        leaves = [leaf for mode in limit.modes for leaf in mode]
        first, last = (modes.total([(n - 1, s) for n, s in leaves if s * sign > 0]) for sign in (-1, 1))
        whole = lift((room % (wider.itemsize // self.dtype.itemsize) == 0) | (room <= first) | (room > last))
        problem = f"the edge of {self!r} cuts through an element of {wider}"
        if known(whole) == 0:
            raise CompileError(problem, "copy the last elements in their own type")
        builder().check(whole._node, "misaligned", problem)

    @overload
    def at(self: Same, *index: Index) -> Same: ...  # type: ignore[overload-overlap]  # with no tile
    @overload
    def at(self, *index: Index | Tile) -> Places: ...
    def at(self, *index: Any) -> Any:
        """The view that `self[index]` picks. A full index gives the element's place, not its value.

        With tiles among the indices it gives a place for each of their elements, to `load` or `store` under a mask.
        """
        tile = next((item for item in index if isinstance(item, Composite)), None)
        return super().at(*index) if tile is None else tile._places(self, index)

    def __setitem__(self, index: Index | Tile | tuple[Index | Tile, ...], value: Operand | View) -> None:
        view: Any = self.at(*index if isinstance(index, tuple) else (index,))
        is_element = isinstance(view, View) and not view.ndim
        (view._unguarded() if is_element else view).store(value)

    def _pieces(self, elements: Elements, run: Sequence[int]) -> list[tuple[Tensor, Sequence[int]]]:
        """The place of a run's first element, or where a swizzle may part them, that of each piece."""
        found = []
        while run:
            first = self._moved(elements.terms(run[0]), (), ())
            whole = len(run)
            if self._swizzling is not None:
                whole = max(min(lift(first._skew)._node.facts.align, self._swizzling.granule) // self.dtype.itemsize, 1)
                first = Tensor((), (), Value(first._start), self.dtype)
            found.append((first, run[:whole]))
            run = run[whole:]
        return found

    def _access(self, mask: Any, move: Callable[[Elements, Sequence[Condition]], Node | None]) -> Any:
        """Where an edge may cut a wide run, lanes that are wholly inside it take a branch that ignores it."""
        elements = Elements(self)
        flags = Mask(mask, self.shape)
        edges = [Edge(limit) for limit in self._limits]
        cutting = edges and runs.ragged(edges, runs.plan([elements], [flags])[0])
        if not cutting or self._start.facts.align <= self.dtype.itemsize:
            return move(elements, [flags, *edges])
        inside = functools.reduce(operator.and_, (edge.covers_all() for edge in cutting))
        others = [edge for edge in edges if edge not in cutting]
        return builder().either(
            inside._node, lambda: move(elements, [flags, *others]), lambda: move(elements, [flags, *edges])
        )

    def load(self, *, mask: Scalar = True, fill: Scalar = 0) -> Any:
        """All the elements as a row-major vector, by the widest loads that are provably safe; of one place, a scalar.

        Past the edge, and where `mask` is false, no memory is touched and the element is `fill`.
        """
        if not self.ndim and mask is True and not self._limits:
            return wrap(builder().load(self._start, self.dtype, 0))

        def move(elements: Elements, conditions: Sequence[Condition]) -> Node:
            fills = coerce(
                converted(fill, self.dtype), self.dtype, elements.count if self.ndim or length_of(fill) else 0
            )
            found, same = runs.plan([elements], conditions)
            parts: list[Node] = []
            order: dict[int, int] = {}
            for place, piece in (pair for run in found for pair in self._pieces(elements, run)):
                flag = coerce(runs.flag_of(conditions, piece[0]), bool_)
                default = builder().take(fills, tuple(piece)) if self.ndim else fills
                parts.append(builder().load(place._start, self.dtype, default.length, (flag, default)))
                order.update({element: position for position, element in enumerate(piece, len(order))})
            if not self.ndim:
                return parts[0]
            loaded = builder().take(builder().concat(parts), tuple(order[element] for element in same))
            if length_of(fill) and len(order) < len(same):  # repeats of one element may have different fills
                return builder().apply("select", runs.flags_of(self, mask)._node, loaded, fills)
            return loaded

        return wrap(self._access(mask, move))

    def store(self, value: Operand | View, *, mask: Operand = True) -> None:
        """Convert and write a row-major vector, or a scalar to all elements, inside the edge and where `mask` holds."""
        if isinstance(value, Composite):
            return value.store(self, mask=mask)
        if isinstance(value, View):
            is_flat = value.ndim == 1 and self.ndim > 1 and modes.same(value.size, self.size)
            value = (value if is_flat else value.broadcast_to(self.shape)).load()
        value = converted(value, self.dtype)
        if not self.ndim and mask is True and not self._limits:
            return builder().store(self._start, coerce(value, self.dtype))

        def move(elements: Elements, conditions: Sequence[Condition]) -> None:
            node = coerce(value, self.dtype, elements.count if self.ndim else 0)
            for run in runs.plan([elements], conditions)[0]:
                for place, piece in self._pieces(elements, run):
                    flag = coerce(runs.flag_of(conditions, piece[0]), bool_)
                    builder().store(place._start, builder().take(node, tuple(piece)) if self.ndim else node, flag)

        self._access(mask, move)
        return None

    def __repr__(self) -> str:
        return f"a {self.space} {self.dtype}[{modes.shown(self.shape)}] tensor"


def converted(value: Any, dtype: DType) -> Any:
    """As a store converts. A Python integer must fit an integer type."""
    return wrap(coerce(value, dtype)) if isinstance(value, int) and dtype.is_integer else dtype(value)


def strided(pointer: Value, dtype: DType, shape: tuple[Any, ...], strides: tuple[Any, ...]) -> Tensor:
    return Tensor(modes.flat(shape, strides), (), pointer, dtype)


def _divided(size: Any, ratio: int) -> Any:
    exact = size % ratio == 0
    if isinstance(exact, Value):
        message = f"a size or stride of {{}} is not a multiple of {ratio} elements"
        builder().check(exact._node, "misaligned", message, size._node)
    elif not exact:
        raise CompileError(f"the wider type needs sizes and strides that are multiples of {ratio}; found {size}")
    return size // ratio


def storable(given: Any) -> DType:
    dtype = as_dtype(given)
    if dtype.bits < 8:
        raise CompileError(
            f"{dtype} is packed two to a byte", f"keep it in memory as u8, and use .view(lw.{dtype}) on values"
        )
    return dtype
