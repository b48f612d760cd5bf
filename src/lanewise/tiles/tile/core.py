"""Tiles: arrays that a group of threads holds in registers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn, TypeAlias, overload

import numpy as np

from lanewise.frontend.intrinsics.functions import maximum, minimum, vector, where
from lanewise.frontend.scalars.values import (
    Composite,
    Operand,
    Scalar,
    Value,
    Vector,
    as_dtype,
    as_flags,
    coerce,
    is_numeric,
    known,
    sum_type,
)
from lanewise.frontend.tensors import modes
from lanewise.frontend.tensors.tensor import Tensor, converted
from lanewise.frontend.tensors.views import Index, Shape, View, ambiguous_window, as_tuple, static_shape, window_index
from lanewise.frontend.trace import builder
from lanewise.frontend.tracer.carrying import Conflict
from lanewise.ir.nodes import Node
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, f32, i32
from lanewise.layout import Layout, blocked
from lanewise.tiles.distribution import (
    Distribution,
    broadcast_shape,
    common,
    coordinates,
    count,
    distribution_of,
    stays_within,
)
from lanewise.tiles.groups import Group
from lanewise.tiles.scratch import Scratch, advice
from lanewise.tiles.tile import reductions, reshaping, transfers

Axes = int | Sequence[int] | None
Operator: TypeAlias = "Callable[[Tile, Operand], Tile]"
_ARRAYS = (Vector, View, list, np.ndarray)
_KEEPDIMS = "if a reduction dropped an axis, give it keepdims=True; otherwise "


def _binary(function: Callable[..., Vector]) -> tuple[Operator, Operator]:
    """An operator's method and its reflection."""

    def forward(self: Tile, other: Operand) -> Tile:
        return self._elementwise(function, (self, other))

    def reflected(self: Tile, other: Operand) -> Tile:
        return self._elementwise(function, (other, self))

    return forward, reflected


@dataclass(frozen=True, eq=False, repr=False, init=False)
class Tile(Composite):
    """An immutable array of any shape: each thread's registers, and a (thread, value) layout that says what they are.

    Arithmetic broadcasts as in NumPy, and never moves a value from one thread to another.
    """

    _distribution: Distribution  # ahead of the registers, so that paths which join with two layouts are told of those
    group: Group
    """The threads that hold it."""
    regs: Vector
    """The calling thread's own values."""

    __array_ufunc__ = None

    def __init__(self, regs: Vector, layout: Layout | Tile | Distribution, group: Group) -> None:
        if not isinstance(group, Group) or not isinstance(regs, Vector):
            raise CompileError(f"a tile is made of a vector, a layout and a group; found {regs!r} and {group!r}")
        distribution = layout if isinstance(layout, Distribution) else distribution_for(layout, group, 1)
        if len(regs) != count(distribution.values):
            raise CompileError(
                f"the layout {distribution.layout} has {count(distribution.values)} values; found {regs!r}"
            )
        object.__setattr__(self, "regs", regs)
        object.__setattr__(self, "_distribution", distribution)
        object.__setattr__(self, "group", group)

    @property
    def shape(self) -> tuple[int, ...]:
        """The extent of each axis."""
        return self._distribution.shape

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._distribution.ndim

    @property
    def size(self) -> int:
        """The number of elements, in all threads."""
        return math.prod(self.shape)

    @property
    def layout(self) -> Layout:
        """The (thread, value) layout that gives each register's coordinates."""
        return self._distribution.layout

    def __repr__(self) -> str:
        return f"a tile of {self.dtype} with {self._distribution}"

    # Elementwise operations

    def _require_group(self, group: Group) -> None:
        if self.group is not group and self.group != group:
            raise CompileError(f"a tile of {self.group!r} does not combine with one of {group!r}")

    def _arranged(self, distribution: Distribution, group: Group) -> Vector:
        """The registers that this tile has when it is broadcast to `distribution`."""
        self._require_group(group)
        if self._distribution == distribution:
            return self.regs
        sizes = zip(reversed(self.shape), reversed(distribution.shape), strict=False)
        if self.ndim > distribution.ndim or any(own not in (1, n) for own, n in sizes):
            raise CompileError(f"{self!r} does not broadcast to the shape {distribution.shape}")
        picks = self._distribution.picks(distribution)
        if picks is None:
            hint = _KEEPDIMS if self.ndim < distribution.ndim else ""
            raise CompileError(
                "these layouts give the same elements to different threads:\n"
                f"    wanted: {distribution}\n    found:  {self._distribution}",
                f"{hint}replace the tile found by {self._conversion_to(distribution)}",
            )
        return self.regs[picks]

    def _conversion_to(self, distribution: Distribution) -> str:
        """The call that lets this tile broadcast to `distribution`."""
        arguments = f"tile, {distribution.layout!r}"
        converted_to = distribution.sliced_to(self.shape)
        if not stays_within(self._distribution, converted_to, self.group._lanes):
            arguments += f", {advice(self.group, self.dtype, self.size)}"
        return f"lw.convert_layout({arguments})"

    def _result_distribution(self, tiles: Sequence[Tile]) -> Distribution:
        """The distribution of an elementwise result."""
        distributions = [tile._distribution for tile in tiles]
        if all(distribution == self._distribution for distribution in distributions):
            return self._distribution
        shape = broadcast_shape(distributions)
        if shape is not None and (found := common(distributions, shape)):
            return found
        listed = "".join(f"\n    {distribution}" for distribution in distributions)
        if shape is None:
            raise CompileError(f"these tiles do not broadcast together:{listed}", "add axes, as in tile[:, None]")
        threads = self.group.size
        suggested = replace(distribution_of(blocked(shape, threads), threads), shape=shape)
        conversions = " and ".join(tile._conversion_to(suggested) for tile in tiles)
        ranks = {tile.ndim for tile in tiles}
        hint = _KEEPDIMS if len(ranks) > 1 else ""
        raise CompileError(
            f"no thread holds all the pairs of elements that broadcasting these tiles needs:{listed}",
            f"{hint}replace them in turn by {conversions}",
        )

    def _elementwise(self, function: Callable[..., Vector], items: Sequence[object]) -> Tile:
        tiles = [item for item in items if isinstance(item, Tile)]
        for item in items:
            if isinstance(item, _ARRAYS):
                raise CompileError(f"a tile does not combine with {item!r}", "make that a tile too, with group.load")
        for tile in tiles:
            self._require_group(tile.group)
        distribution = self._result_distribution(tiles)
        operands = self._as_registers(items, distribution)
        return Tile(function(*operands), distribution, self.group)

    def _as_registers(self, items: Sequence[object], distribution: Distribution) -> list[object]:
        """The items, with each tile replaced by its registers under `distribution`."""
        return [item._arranged(distribution, self.group) if isinstance(item, Tile) else item for item in items]

    def _each_element(self, function: Callable[..., Value], items: Sequence[object]) -> Tile | Conflict:
        tiles = [item for item in items if isinstance(item, Tile)]
        distribution = self._result_distribution(tiles)
        self.group._require_active()
        arranged = self._as_registers(items, distribution)
        inside = _inside(distribution, self.group, range(distribution.ndim))
        acts = inside & distribution.first_copy(self.group.rank)
        places = distribution.held()
        results: dict[tuple[int, ...], Value] = {}
        for i, place in enumerate(places):
            if place not in results:
                operands = [x[i] if isinstance(x, Vector) else x for x in arranged]
                results[place] = _if_or_zero(acts[i], functools.partial(function, *operands))
        is_replicated = any(digit.axis is None and digit.extent > 1 for digit in distribution.threads)
        if is_replicated:
            problem = (
                "several threads hold each element of this tile, and only one of them has what the atomic returned"
            )
            return Conflict(problem, "give the tile a layout with no copies, by lw.convert_layout")
        regs = vector(results[place] for place in places)
        return Tile(regs, distribution, self.group)

    def map(self, function: Callable[..., Vector], *others: object) -> Tile:
        """Apply a function of vectors, such as an instruction, to the registers of this and any further tiles."""
        return self._elementwise(function, (self, *others))

    __add__, __radd__ = _binary(operator.add)
    __sub__, __rsub__ = _binary(operator.sub)
    __mul__, __rmul__ = _binary(operator.mul)
    __truediv__, __rtruediv__ = _binary(operator.truediv)
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv)
    __mod__, __rmod__ = _binary(operator.mod)
    __pow__, __rpow__ = _binary(operator.pow)
    __and__, __rand__ = _binary(operator.and_)
    __or__, __ror__ = _binary(operator.or_)
    __xor__, __rxor__ = _binary(operator.xor)
    __lshift__, __rlshift__ = _binary(operator.lshift)
    __rshift__, __rrshift__ = _binary(operator.rshift)
    __lt__, __gt__ = _binary(operator.lt)
    __le__, __ge__ = _binary(operator.le)

    def __divmod__(self, other: Operand) -> tuple[Tile, Tile]:
        return self // other, self % other

    def __rdivmod__(self, other: Operand) -> tuple[Tile, Tile]:
        return other // self, other % self

    def __eq__(self, other: object) -> Tile:  # type: ignore[override]  # not a bool
        return NotImplemented if other is None else self.map(operator.eq, other)

    def __ne__(self, other: object) -> Tile:  # type: ignore[override]
        return NotImplemented if other is None else self.map(operator.ne, other)

    def __neg__(self) -> Tile:
        return self.map(operator.neg)

    def __pos__(self) -> Tile:
        return self

    def __abs__(self) -> Tile:
        return self.map(abs)

    def __invert__(self) -> Tile:
        return self.map(operator.invert)

    def __bool__(self) -> NoReturn:
        raise CompileError("a tile is neither true nor false", "use lw.where, & and |, or reduce it with .max()")

    def __iter__(self) -> NoReturn:
        raise CompileError("a tile's elements are in different threads", "a thread's own are in .regs")

    def view(self, dtype: DType) -> Tile:
        """The same bits as another type. A narrower one lengthens the last axis, low bits first."""
        parts = self.dtype.bits // as_dtype(dtype).bits
        if not parts:
            raise CompileError(f"cannot view {self!r} as {dtype!r}", "for a wider type, view its .regs")
        return Tile(self.regs.view(dtype), reshaping.subdivided(self._distribution, parts), self.group)

    def coords(self, axis: int) -> Tile:
        """A tile of each element's index along `axis`."""
        axis = modes.axis_number(axis, self.ndim)
        return Tile(_coords(self._distribution, self.group, axis), self._distribution, self.group)

    def store(self, view: Tensor, *, mask: Operand = True) -> None:
        """Convert and write each element once, inside the view's edge and where `mask` holds."""
        if not isinstance(view, Tensor):
            raise CompileError(f"a tile is stored to a tensor; found {view!r}")
        distribution = self._distribution.of_rank(max(self.ndim, view.ndim))
        sizes = zip(view.shape, distribution.shape, strict=False)
        if view.ndim < self.ndim or any(known(n) not in (None, own) for n, own in sizes):
            raise CompileError(
                f"{self!r} does not have the shape of {view!r}", "take a window with .tile(shape, index)"
            )
        flags = _mask(mask, distribution, self.group)
        transfers.store(self.regs, view, distribution, self.group, flags)

    # New indices for the same registers

    def _as(self, distribution: Distribution, picks: list[int] | None = None) -> Tile:
        regs = self.regs if picks is None else self.regs[picks]
        return Tile(regs, distribution, self.group)

    def reshape(self, *shape: Shape) -> Tile:
        """The same elements in row-major order. One extent may be -1."""
        given = as_tuple(shape[0]) if len(shape) == 1 else shape
        extents = modes.complete(given, self.size, self)
        return self._as(reshaping.reshape(self._distribution, static_shape(extents)))

    def permute(self, *order: int | Sequence[int]) -> Tile:
        """Axis `i` of the result is axis `order[i]` of this tile."""
        axes = modes.permutation(order, self.ndim)
        new_axes = [axes.index(axis) for axis in range(self.ndim)]
        shape = [self.shape[axis] for axis in axes]
        return self._as(self._distribution.relabelled(new_axes, shape))

    @property
    def T(self) -> Tile:
        """The tile with its axes reversed."""
        return self.permute(*reversed(range(self.ndim)))

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Tile:
        """New axes, as in `tile[:, None]`."""
        items = modes.expand(index if isinstance(index, tuple) else (index,), self)
        indexed = [item for item in items if item is not None]
        if not all(isinstance(item, slice) and item == slice(None) for item in indexed):
            raise CompileError("a tile takes only `:` and None as indices", "take a window with .tile(shape, index)")
        new_axes = [axis for axis, item in enumerate(items) if item is not None]
        shape = [1] * len(items)
        for axis, size in zip(new_axes, self.shape, strict=True):
            shape[axis] = size
        return self._as(self._distribution.relabelled(new_axes, shape))

    def tile(self, shape: Shape, index: Shape) -> Tile:
        """Window number `index` of those of `shape`, which cut the last axes. One that overhangs is cut short."""
        extents = static_shape(shape)
        if self.ndim > 1 and type(shape) is int and type(index) is int and shape * index >= self.shape[-1]:
            raise ambiguous_window(shape, index, self)
        places = tuple(map(operator.index, window_index(index, extents)))
        uncut_axes = self.ndim - len(extents)
        if uncut_axes < 0 or len(places) != len(extents):
            raise CompileError(f"{self!r} has no window of shape {extents} with the index {places}")
        full_shape = self.shape[:uncut_axes] + extents
        full_index = (0,) * uncut_axes + places
        distribution, picks = reshaping.window(self._distribution, full_shape, full_index)
        return self._as(distribution, picks)

    def split(self) -> tuple[Tile, Tile]:
        """The two halves along a last axis of 2."""
        if self.shape[-1:] != (2,):
            raise CompileError(f"split needs a last axis of 2; found {self!r}", "reshape it first")
        first = self.tile(1, 0)
        second = self.tile(1, 1)
        without_last_axis = [*range(self.ndim - 1), None]
        distribution = first._distribution.relabelled(without_last_axis, self.shape[:-1])
        return first._as(distribution), second._as(distribution)

    def take(self, order: Layout, axis: int) -> Tile:
        """Element `i` along `axis` is this tile's element `order(i)`. A shorter order repeats along the axis."""
        axis = modes.axis_number(axis, self.ndim)
        return self._as(reshaping.take(self._distribution, order, axis))

    # Reductions. With no axis left, the result is a scalar. A type checker cannot count axes, so there it gets Any.

    @overload
    def sum(self, axis: Axes = None, *, keepdims: Literal[True], scratch: Scratch = None) -> Tile: ...
    @overload
    def sum(self, *, scratch: Scratch = None) -> Value: ...
    @overload
    def sum(self, axis: Axes = None, *, keepdims: bool = False, scratch: Scratch = None) -> Any: ...
    def sum(self, axis: Axes = None, *, keepdims: bool = False, scratch: Scratch = None) -> Any:
        """The sum along `axis`, as in `lw.reduce`. Narrow floats are added in f32 and rounded once.

        Narrow integers and flags give a 32-bit sum.
        """
        dtype = self.dtype
        widened = sum_type(dtype)(self)
        total = reduce(widened, operator.add, axis, keepdims=keepdims, scratch=scratch, identity=0)
        return dtype(total) if dtype.is_float else total

    @overload
    def max(self, axis: Axes = None, *, keepdims: Literal[True], scratch: Scratch = None) -> Tile: ...
    @overload
    def max(self, *, scratch: Scratch = None) -> Value: ...
    @overload
    def max(self, axis: Axes = None, *, keepdims: bool = False, scratch: Scratch = None) -> Any: ...
    def max(self, axis: Axes = None, *, keepdims: bool = False, scratch: Scratch = None) -> Any:
        """The largest along `axis`, as in `lw.reduce`. NaN wins."""
        lowest = -math.inf if self.dtype.is_float else self.dtype.lowest
        largest = reduce(self._comparable(), maximum, axis, keepdims=keepdims, scratch=scratch, identity=lowest)
        return self.dtype(largest)

    @overload
    def min(self, axis: Axes = None, *, keepdims: Literal[True], scratch: Scratch = None) -> Tile: ...
    @overload
    def min(self, *, scratch: Scratch = None) -> Value: ...
    @overload
    def min(self, axis: Axes = None, *, keepdims: bool = False, scratch: Scratch = None) -> Any: ...
    def min(self, axis: Axes = None, *, keepdims: bool = False, scratch: Scratch = None) -> Any:
        """The smallest along `axis`, as in `lw.reduce`. NaN wins."""
        highest = math.inf if self.dtype.is_float else self.dtype.highest
        smallest = reduce(self._comparable(), minimum, axis, keepdims=keepdims, scratch=scratch, identity=highest)
        return self.dtype(smallest)

    def _comparable(self) -> Tile:
        return f32(self) if self.dtype.is_float and self.dtype.bits < 16 else self


def _coords(distribution: Distribution, group: Group, axis: int) -> Vector:
    """The index along `axis` of each of the calling thread's values."""
    first = coordinates(distribution.threads, group.rank, distribution.ndim)[axis]
    offsets = vector(place[axis] for place in distribution.held())
    return i32(offsets + first)


def _inside(distribution: Distribution, group: Group, axes: Collection[int]) -> Vector:
    """Whether each of the calling thread's values is short of the overhang along those axes."""
    flags = (_coords(distribution, group, axis) < distribution.shape[axis] for axis in axes)
    return functools.reduce(operator.and_, flags)


def _if_or_zero(condition: Value, action: Callable[[], Value]) -> Value:
    """The result of an action that only some threads take."""
    if known(condition) == 1:
        return action()
    op = builder().emit("if", [condition._node])
    with builder().inside(op.add_region()):
        result = action()
        builder().emit("exit", [result._node], label=op)
    with builder().inside(op.add_region()):
        builder().emit("exit", [result.dtype(0)._node], label=op)
    return Value(op.add_result(Node(result.dtype)))


def _operand(item: Operand, distribution: Distribution, group: Group) -> Scalar:
    if isinstance(item, Vector) and len(item) != count(distribution.values):
        raise CompileError(f"a mask or a fill is a scalar, a tile or a vector like its .regs; found {item!r}")
    return item._arranged(distribution, group) if isinstance(item, Tile) else item


def _mask(mask: Operand, distribution: Distribution, group: Group) -> Value | bool:
    return as_flags(_operand(mask, distribution, group), "a mask")


def distribution_for(layout: Layout | Tile, group: Group, ndim: int) -> Distribution:
    if not isinstance(layout, Tile):
        return distribution_of(layout, group.size, ndim)
    if layout.group != group:
        raise CompileError(f"a tile of {layout.group!r} gives no layout for {group!r}")
    return layout._distribution


def load(group: Group, view: View, layout: Layout | Tile | None, mask: Operand, fill: Operand) -> Tile:
    if not isinstance(view, View):
        raise CompileError(f"a tile is loaded from a tensor; found {view!r}")
    if layout is None:
        distribution = transfers.coalesced(view, group.size)
    else:
        distribution = distribution_for(layout, group, view.ndim)
    distribution = transfers.fitted(distribution, view)
    flags = _mask(mask, distribution, group)
    fills = _operand(fill, distribution, group)
    regs = transfers.load(view, distribution, group, flags, fills)
    return Tile(regs, distribution, group)


def full(group: Group, value: Scalar, dtype: DType, layout: Layout | Tile | Shape) -> Tile:
    if not is_numeric(value):
        raise CompileError(f"full takes a number, a type such as lw.f32, and a shape or a layout; found {value!r}")
    dtype = as_dtype(dtype)
    if isinstance(layout, Layout | Tile):
        distribution = distribution_for(layout, group, 1)
    else:
        distribution = transfers.for_shape(static_shape(layout), dtype, group.size)
    regs = Vector(coerce(dtype(value), dtype, count(distribution.values)))
    return Tile(regs, distribution, group)


def join(a: Tile, b: Tile) -> Tile:
    """Two tiles of one shape, along a new last axis."""
    if not (isinstance(a, Tile) and isinstance(b, Tile) and a.shape == b.shape):
        raise CompileError(f"join takes two tiles of one shape; found {a!r} and {b!r}")
    n = len(a.regs)
    both = vector([a.regs, b._arranged(a._distribution, a.group)])
    interleaved = [start + i for i in range(n) for start in (0, n)]
    return Tile(both[interleaved], reshaping.joined(a._distribution), a.group)


@overload
def reduce(
    tiles: Tile,
    combine: Callable[[Any, Any], Any],
    axis: Axes = None,
    *,
    keepdims: Literal[True],
    scratch: Scratch = None,
    identity: Scalar | None = None,
) -> Tile: ...
@overload
def reduce(
    tiles: Tile | tuple[Tile, ...],
    combine: Callable[[Any, Any], Any],
    axis: Axes = None,
    *,
    keepdims: bool = False,
    scratch: Scratch = None,
    identity: Scalar | Sequence[Scalar] | None = None,
) -> Any: ...  # a tile or a scalar, by the axes that are left; or a tuple of them
def reduce(
    tiles: Tile | tuple[Tile, ...],
    combine: Callable[[Any, Any], Any],
    axis: Axes = None,
    *,
    keepdims: bool = False,
    scratch: Scratch = None,
    identity: Scalar | Sequence[Scalar] | None = None,
) -> Any:
    """Combine the elements along `axis`, a tuple of axes or by default all. Every thread that held one gets the result.

    `combine` is associative and commutative, and takes two scalars or vectors; for a tuple of tiles, two tuples.
    `identity` fills the places where a layout overhangs its tile. To leave the warp it needs `scratch`.
    """
    is_tuple = isinstance(tiles, tuple)
    parts = as_tuple(tiles)
    if not parts or not all(isinstance(part, Tile) for part in parts):
        raise CompileError(f"reduce takes a tile or a tuple of tiles; found {tiles!r}")
    first: Tile = parts[0]
    distribution = first._distribution
    group = first.group
    given_axes = range(first.ndim) if axis is None else as_tuple(axis)
    axes = {modes.axis_number(i, first.ndim) for i in given_axes}
    vectors: reductions.Vectors = [part._arranged(distribution, group) for part in parts]

    overhanging = [i for i in sorted(axes) if distribution.extents[i] > distribution.shape[i]]
    if overhanging:
        if identity is None or len(as_tuple(identity)) != len(parts):
            fix = "pass the `identity` of the combining function"
            if is_tuple:
                fix += ", with a number for each tile"
            raise CompileError(f"the layout of {first!r} overhangs it", fix)
        inside = _inside(distribution, group, overhanging)
        pairs = zip(vectors, as_tuple(identity), strict=True)
        vectors = [where(inside, regs, converted(fill, regs.dtype)) for regs, fill in pairs]

    def combine_vectors(a: reductions.Vectors, b: reductions.Vectors) -> reductions.Vectors:
        combined = as_tuple(combine(tuple(a), tuple(b))) if is_tuple else [combine(a[0], b[0])]
        types = [x._node.type if isinstance(x, Value) else None for x in combined]
        if types != [x._node.type for x in a]:
            raise CompileError(f"combine must return what it is given, {', '.join(map(repr, a))}; found {combined!r}")
        return combined

    group._require_active()
    vectors, distribution = reductions.reduce(vectors, distribution, group, axes, combine_vectors, scratch)
    if not keepdims:
        distribution = _without_axes(distribution, axes)
    if distribution.ndim:
        results: tuple[Tile | Value, ...] = tuple(Tile(vector([regs]), distribution, group) for regs in vectors)
    else:
        results = tuple(vectors)
    return results if is_tuple else results[0]


def _without_axes(distribution: Distribution, axes: Collection[int]) -> Distribution:
    kept = [axis for axis in range(distribution.ndim) if axis not in axes]
    new_axes = [kept.index(axis) if axis in kept else None for axis in range(distribution.ndim)]
    return distribution.relabelled(new_axes, [distribution.shape[axis] for axis in kept])
