"""What a tensor and an index view share: a shape, a layout, and the ways of taking a part of them.

A view's layout has one mode for each axis, and gives each element's offset from the first. Taking a part gives new
modes and some *terms*, (index, stride) pairs that add up to the offset of the part's first element.

A window that overhangs its parent remembers the edge as a `Limit`: a second layout of the same shape, which counts
along the parent's axis. Every operation treats it just as it treats the first, so the edge survives them all.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar, overload

from lanewise.frontend.scalars.text import device_assert
from lanewise.frontend.scalars.values import Scalar, Value, fold_constant, known, lift
from lanewise.frontend.tensors import modes
from lanewise.frontend.tensors.modes import Mode, Modes, Terms
from lanewise.frontend.tensors.slices import as_index, resolve
from lanewise.frontend.trace import builder
from lanewise.ir.source import CompileError
from lanewise.layout import Layout

if TYPE_CHECKING:
    from lanewise.tiles.tile.core import Tile

Self = TypeVar("Self", bound="View")
Shape = int | Sequence[int]  # known while compiling
RunTimeShape = Scalar | Sequence[Scalar]
Index = Scalar | slice | EllipsisType | None  # along one axis
Part = Callable[[Modes], tuple[Sequence[Mode], Terms]]


class Limit(NamedTuple):
    """An element is inside where its offset under `modes` is less than `room`."""

    room: Any
    modes: Modes


def as_tuple(items: Any) -> tuple[Any, ...]:
    return tuple(items) if isinstance(items, tuple | list) else (items,)


def static_shape(shape: Any) -> tuple[int, ...]:
    extents = tuple(map(operator.index, as_tuple(shape)))
    if min(extents, default=1) < 1:
        raise CompileError(f"every extent must be positive; found {extents}")
    return extents


def window_index(index: Any, extents: tuple[int, ...]) -> tuple[Any, ...]:
    return (0,) * len(extents) if type(index) is int and index == 0 else as_tuple(index)


def ambiguous_window(first: int, second: int, of: object) -> CompileError:
    return CompileError(
        f"tile({first}, {second}) could mean a shape, or a length and an index, of {of!r}",
        f"write .tile(({first}, {second}), (i, j)) for the one, or .tile(({first},), {second}) for the other",
    )


@dataclass(frozen=True, eq=False, repr=False)
class View:
    _modes: Modes
    _limits: tuple[Limit, ...]

    def _moved(self: Self, terms: Terms, new_modes: Modes, limits: tuple[Limit, ...]) -> Self:
        """A view of the same kind whose first element is `terms` further on."""
        raise NotImplementedError

    def _bounded(self: Self, index: Any, extent: Any, axis: int) -> Self:
        """The same view, which the simulator refuses to access unless `0 <= index < extent`."""
        return self

    def load(self, *, mask: Scalar = True, fill: Scalar = 0) -> Any:
        raise NotImplementedError

    def _part(self: Self, part: Part) -> Self:
        limits = []
        for room, counting in self._limits:
            found, terms = part(counting)
            limits.append(Limit(fold_constant(room - modes.total(terms)), tuple(found)))
        found, terms = part(self._modes)
        return self._moved(terms, tuple(found), tuple(limits))

    @property
    def layout(self) -> Layout:
        """Each element's offset from the first, in elements and before any swizzle."""
        return modes.as_layout(self._modes)

    @property
    def shape(self) -> tuple[Any, ...]:
        """The extent of each axis: a Python integer, or a run-time one."""
        return tuple(map(modes.size, self._modes))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self._modes)

    @property
    def size(self) -> Any:
        """The number of elements, with any past the edge."""
        return math.prod(self.shape)

    @property
    def T(self: Self) -> Self:
        """The view with its axes reversed."""
        return self.permute(*reversed(range(self.ndim)))

    def permute(self: Self, *order: int | Sequence[int]) -> Self:
        """Axis `i` of the result is axis `order[i]` of this view."""
        axes = modes.permutation(order, self.ndim)
        return self._part(lambda own: ([own[axis] for axis in axes], []))

    def reshape(self: Self, *shape: RunTimeShape) -> Self:
        """The same elements in row-major order. One extent may be -1. It never copies, so the strides must allow it."""
        extents = modes.complete(as_tuple(shape[0]) if len(shape) == 1 else shape, self.size, self)
        return self._part(lambda own: (modes.reshaped(own, extents), []))

    def broadcast_to(self: Self, shape: RunTimeShape) -> Self:
        """Repeat along new leading axes, and along those whose extent is 1 while compiling."""
        extents = tuple(fold_constant(as_index(n)) for n in as_tuple(shape))
        new = len(extents) - self.ndim
        repeats = [True] * new + [known(own) == 1 for own in self.shape]
        pairs = zip(self.shape, extents[max(new, 0) :], strict=False)
        fits = [lift(own) == n for own, n in pairs if known(own) != 1 and not modes.same(own, n)]
        if new < 0 or 0 in map(known, fits) or any(isinstance(n, int) and n < 0 for n in extents):
            raise CompileError(f"cannot broadcast {self!r} to the shape ({modes.shown(extents)})")
        for equal in fits:
            builder().check(equal._node, "out-of-bounds", f"{self!r} does not have the shape ({modes.shown(extents)})")

        def stretched(own: Modes, axis: int) -> Mode:
            mode = ((1, 0),) if repeats[axis] else own[axis - new]
            return mode if len(mode) > 1 else ((extents[axis], mode[0][1]),)

        return self._part(lambda own: ([stretched(own, axis) for axis in range(len(extents))], []))

    def at(self: Self, *index: Index) -> Self:
        """The view that `self[index]` picks. A full index gives the element's place, not its value."""
        view = self
        axis = 0
        picks: list[tuple[int, Any, Any, int | None] | None] = []  # axis, start, count and step; no step for an index
        for item in modes.expand(index, self):
            if item is None:
                picks.append(None)
                continue
            extent = modes.size(self._modes[axis])
            if isinstance(item, slice):
                start, count, step, ends = resolve(item, extent)
                picks.append((axis, start, count, step))
            else:
                start = as_index(item)
                if isinstance(start, int):
                    if isinstance(extent, int) and not -extent <= start < extent:
                        raise CompileError(f"index {start} is outside axis {axis} of {self!r}")
                    start = start + extent if start < 0 else start
                ends = (start,)
                picks.append((axis, start, 1, None))
            for end in ends:
                view = view._bounded(end, extent, axis)
            axis += 1

        def part(own: Modes) -> tuple[list[Mode], Terms]:
            found: list[Mode] = []
            terms: Terms = []
            for pick in picks:
                if pick is None:
                    found.append(((1, 0),))
                    continue
                axis, start, count, step = pick
                terms += modes.digits(own[axis], start)
                if step is not None:
                    found.append(modes.window(own[axis], start, count, step))
            return found, terms

        return view._part(part)

    def tile(self: Self, shape: Shape, index: Scalar | Sequence[Scalar] | None = None) -> Self:
        """Window number `index` of those of `shape`, which cut the last axes. At any rank, 0 is the first.

        It remembers this view's edge: past that, `load` gives its fill value and `store` does nothing. With no index
        it is the whole view, padded to `shape`. That it fits is asserted, on the GPU too.
        """
        if self.ndim > 1 and type(shape) is int and type(index) is int and index:
            raise ambiguous_window(shape, index, self)
        extents = static_shape(shape)
        if index is None and len(extents) <= self.ndim:
            self._assert_fits(extents)
        places = tuple(map(as_index, window_index(0 if index is None else index, extents)))
        if len(places) != len(extents) or len(extents) > self.ndim:
            raise CompileError(f"{self!r} has no tile of shape {extents} with the index {places}")
        first = self.ndim - len(extents)
        for i in places:
            if isinstance(i, int) and i < 0:
                raise CompileError(f"a tile's index cannot be negative; found {i}")
            if isinstance(i, Value):
                builder().check((i >= 0)._node, "out-of-bounds", "a tile's index is negative: {}", i._node)
        starts = [fold_constant(i * n) for i, n in zip(places, extents, strict=True)]

        def part(own: Modes) -> tuple[list[Mode], Terms]:
            found = list(own[:first])
            terms = []
            for mode, start, n in zip(own[first:], starts, extents, strict=True):
                found.append(modes.window(mode, start, n, 1, aligned=True))
                terms += modes.digits(mode, start)
            return found, terms

        view = self._part(part)
        for axis, (start, n) in enumerate(zip(starts, extents, strict=True), first):
            view = view._with_edge(axis, start, n, modes.size(self._modes[axis]))
        return view

    def _assert_fits(self, extents: tuple[int, ...]) -> None:
        """Unlike a finding, this holds on the GPU: a row that is too long tends to appear only at full size."""
        for axis, most in enumerate(extents, self.ndim - len(extents)):
            n = self.shape[axis]
            fix = "take a larger window, or pass an index to take one of several"
            if isinstance(n, Value):
                device_assert(n <= most, f"axis {axis} has {n} elements, but its window holds only {most}; {fix}")
            elif n > most:
                raise CompileError(f"a window of {extents} with no index must hold all of {self!r}", fix)

    def _with_edge(self: Self, axis: int, start: Any, count: int, parent: Any) -> Self:
        if isinstance(parent, int) and parent and parent % count == 0 and known(start) is None:
            return self._bounded(start, parent, axis)  # such windows divide the parent, so none overhangs it
        room = fold_constant(parent - start)
        if (room if isinstance(room, int) else room._node.facts.lo) >= count:
            return self
        counting = modes.flat(self.shape, (int(i == axis) for i in range(self.ndim)))
        return self._moved([], self._modes, (*self._limits, Limit(room, counting)))

    def partition(self: Self, layout: Layout, rank: Scalar) -> Self:
        """The share of thread `rank` under a (thread, value) layout, shaped like the value mode. It keeps the edge."""
        return self._share(*modes.thread_and_value(layout, self), rank)

    def _share(self: Self, threads: Mode, values: Modes, rank: Any) -> Self:
        """`partition`, for a layout that is already taken apart."""
        reach = modes.reach((threads, *values), self.ndim)
        self._require_within(reach, "the layout")
        rank = as_index(rank)
        view = self if all(map(modes.same, self.shape, reach)) else self.tile(reach, 0)
        start = modes.coordinates(threads, rank, self.ndim)

        def part(own: Modes) -> tuple[Modes, Terms]:
            terms = [term for mode, i in zip(own, start, strict=True) for term in modes.digits(mode, i)]
            return modes.shares(own, threads, values), terms

        return view._bounded(rank, modes.size(threads), 0)._part(part)

    def _require_within(self, shape: tuple[int, ...], subject: str) -> None:
        for axis, (n, most) in enumerate(zip(self.shape, shape, strict=True)):
            if not isinstance(n, int):
                message = f"axis {axis} has {{}} elements, but {subject} covers only {most}"
                builder().check((n <= most)._node, "out-of-bounds", message, n._node)
            elif n > most:
                fix = f"take a window with .tile({shape}, index)"
                raise CompileError(f"{subject} covers {shape}, which is less than {self!r}", fix)

    @overload
    def __getitem__(
        self: Self, index: slice | EllipsisType | tuple[slice, Index] | tuple[Index, slice] | None
    ) -> Self: ...
    @overload
    def __getitem__(self, index: Tile) -> Tile: ...
    @overload
    def __getitem__(self, index: Index | tuple[Index | Tile, ...]) -> Any: ...  # an element or a view, by the rank
    def __getitem__(self, index: Any) -> Any:
        index = index if isinstance(index, tuple) else (index,)
        view = self.at(*index)
        if not isinstance(view, View):  # tiles picked its places
            return view.load()
        return view if view.ndim or any(item is ... for item in index) else view._unguarded().load()

    def _unguarded(self: Self) -> Self:
        """This view with no edge. If its first element is past the edge, the simulator reports it."""
        for room, _ in self._limits:
            inside = (lift(room) > 0)._node
            builder().check(inside, "out-of-bounds", "this element is past the edge of the array that was tiled")
        return self._moved([], self._modes, ()) if self._limits else self

    def __len__(self) -> int:
        if not self.ndim:
            raise CompileError("a tensor with no axes has no length", "read it with t[()]")
        return operator.index(self.shape[0])

    def __iter__(self) -> Iterator[Any]:
        if self.ndim and isinstance(self.shape[0], Value):
            raise CompileError(f"cannot unroll over {self!r}", "loop over range(t.shape[0])")
        return (self[i] for i in range(len(self)))

    def __bool__(self) -> NoReturn:
        raise CompileError("a tensor is neither true nor false", "test an element, or write `t is not None`")

    def __eq__(self, other: object) -> NoReturn:
        raise CompileError("tensors cannot be compared", "compare elements, or write `a is b`")

    __hash__ = object.__hash__
