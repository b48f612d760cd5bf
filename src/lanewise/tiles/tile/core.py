"""Tiles: arrays that a group of threads holds in registers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from lanewise.frontend.intrinsics.functions import maximum, minimum, vector, where
from lanewise.frontend.scalars.values import (
    Composite,
    Value,
    Vector,
    as_dtype,
    as_flags,
    coerce,
    is_numeric,
    known,
    sum_type,
    wrap,
)
from lanewise.frontend.tensors import modes
from lanewise.frontend.tensors.tensor import Tensor, converted
from lanewise.frontend.tensors.views import Shape, View, ambiguous_window, as_tuple, static_shape, window_index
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
from lanewise.tiles.scratch import Mailbox, advice
from lanewise.tiles.tile import reductions, reshaping, transfers

Axes = int | Sequence[int] | None
Scratch = Tensor | Mailbox | None
_ARRAYS = (Vector, View, list, np.ndarray)
_KEEPDIMS = "if a reduction dropped an axis, give it keepdims=True; otherwise "


def _binary(function: Callable[[Any, Any], Any]) -> tuple[Callable[[Tile, Any], Any], Callable[[Tile, Any], Any]]:
    return (lambda a, b: a._elementwise(function, (a, b))), (lambda a, b: a._elementwise(function, (b, a)))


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
        spread = layout if isinstance(layout, Distribution) else distribution_for(layout, group, 1)
        if len(regs) != count(spread.values):
            raise CompileError(f"the layout {spread.layout} has {count(spread.values)} values; found {regs!r}")
        for name, value in (("regs", regs), ("_distribution", spread), ("group", group)):
            object.__setattr__(self, name, value)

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

    def _arranged(self, spread: Distribution, group: Group) -> Any:
        """The registers that this tile has when it is broadcast to `spread`."""
        self._require_group(group)
        if self._distribution == spread:
            return self.regs
        sizes = zip(reversed(self.shape), reversed(spread.shape), strict=False)
        if self.ndim > spread.ndim or any(own not in (1, n) for own, n in sizes):
            raise CompileError(f"{self!r} does not broadcast to the shape {spread.shape}")
        picks = self._distribution.picks(spread)
        if picks is None:
            hint = _KEEPDIMS * (self.ndim < spread.ndim)
            raise CompileError(
                "these layouts give the same elements to different threads:\n"
                f"    wanted: {spread}\n    found:  {self._distribution}",
                f"{hint}replace the tile found by {self._conversion_to(spread)}",
            )
        return self.regs[picks]

    def _conversion_to(self, spread: Distribution) -> str:
        """The call that lets this tile broadcast to `spread`."""
        arguments = f"tile, {spread.layout!r}"
        if not stays_within(self._distribution, spread.sliced_to(self.shape), self.group._lanes):
            arguments += f", {advice(self.group, self.dtype, self.size)}"
        return f"lw.convert_layout({arguments})"

    def _meeting(self, tiles: Sequence[Tile]) -> Distribution:
        """The spread of an elementwise result."""
        spreads = [tile._distribution for tile in tiles]
        if all(spread == self._distribution for spread in spreads):
            return self._distribution
        shape = broadcast_shape(spreads)
        if shape is not None and (found := common(spreads, shape)):
            return found
        listed = "".join(f"\n    {spread}" for spread in spreads)
        if shape is None:
            raise CompileError(f"these tiles do not broadcast together:{listed}", "add axes, as in tile[:, None]")
        whole = replace(distribution_of(blocked(shape, self.group.size), self.group.size), shape=shape)
        hint = _KEEPDIMS * (len({spread.ndim for spread in spreads}) > 1)
        raise CompileError(
            f"no thread holds all the pairs of elements that broadcasting these tiles needs:{listed}",
            f"{hint}replace them in turn by " + " and ".join(tile._conversion_to(whole) for tile in tiles),
        )

    def _elementwise(self, function: Callable[..., Any], items: Sequence[Any]) -> Any:
        tiles = [item for item in items if isinstance(item, Tile)]
        for item in items:
            if isinstance(item, _ARRAYS):
                raise CompileError(f"a tile does not combine with {item!r}", "make that a tile too, with group.load")
        for tile in tiles:
            self._require_group(tile.group)
        spread = self._meeting(tiles)
        regs = function(*(x._arranged(spread, self.group) if isinstance(x, Tile) else x for x in items))
        return Tile(regs, spread, self.group)

    def _each_element(self, function: Callable[..., Any], items: Sequence[Any]) -> Any:
        tiles = [item for item in items if isinstance(item, Tile)]
        spread = self._meeting(tiles)
        self.group._require_active()
        arranged = [x._arranged(spread, self.group) if isinstance(x, Tile) else x for x in items]
        held = Tile(vector([0] * count(spread.values)), spread, self.group)
        inside = (held.coords(axis).regs < n for axis, n in enumerate(spread.shape))
        acts = functools.reduce(operator.and_, inside) & spread.first_copy(self.group.rank)
        results: dict[tuple[int, ...], Any] = {}
        for i, place in enumerate(map(tuple, spread.held())):
            if place not in results:
                operands = [x[i] if isinstance(x, Vector) else x for x in arranged]
                results[place] = _if_or_zero(acts[i], functools.partial(function, *operands))
        if any(digit.axis is None and digit.extent > 1 for digit in spread.threads):
            problem = (
                "several threads hold each element of this tile, and only one of them has what the atomic returned"
            )
            return Conflict(problem, "give the tile a layout with no copies, by lw.convert_layout")
        return Tile(vector(results[tuple(place)] for place in spread.held()), spread, self.group)

    def map(self, function: Callable[..., Any], *others: Any) -> Tile:
        """Apply a function of vectors, such as an instruction, to the registers of this and any further tiles."""
        result: Tile = self._elementwise(function, (self, *others))
        return result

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
    __divmod__, __rdivmod__ = (lambda a, b: (a // b, a % b)), (lambda a, b: (b // a, b % a))

    def __eq__(self, other: object) -> Any:
        return NotImplemented if other is None else self.map(operator.eq, other)

    def __ne__(self, other: object) -> Any:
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
        """The same bits as another type of the same width."""
        if as_dtype(dtype).bits != self.dtype.bits:
            raise CompileError(f"cannot view {self!r} as {dtype!r}", "to change the width, view its .regs")
        return self.map(lambda regs: regs.view(dtype))

    def coords(self, axis: int) -> Tile:
        """A tile of each element's index along `axis`."""
        axis = modes.axis_number(axis, self.ndim)
        first = coordinates(self._distribution.threads, self.group.rank, self.ndim)[axis]
        return Tile(
            i32(vector(place[axis] for place in self._distribution.held()) + first), self._distribution, self.group
        )

    def store(self, view: Tensor, *, mask: Any = True) -> None:
        """Convert and write each element once, inside the view's edge and where `mask` holds."""
        if not isinstance(view, Tensor):
            raise CompileError(f"a tile is stored to a tensor; found {view!r}")
        spread = self._distribution.of_rank(max(self.ndim, view.ndim))
        sizes = zip(view.shape, spread.shape, strict=False)
        if view.ndim < self.ndim or any(known(n) not in (None, own) for n, own in sizes):
            raise CompileError(
                f"{self!r} does not have the shape of {view!r}", "take a window with .tile(shape, index)"
            )
        transfers.store(self.regs, view, spread, self.group, _mask(mask, spread, self.group))

    # New indices for the same registers

    def _as(self, spread: Distribution, picks: list[int] | None = None) -> Tile:
        return Tile(self.regs if picks is None else self.regs[picks], spread, self.group)

    def reshape(self, *shape: Any) -> Tile:
        """The same elements in row-major order. One extent may be -1."""
        extents = modes.complete(as_tuple(shape[0]) if len(shape) == 1 else shape, self.size, self)
        return self._as(reshaping.reshape(self._distribution, static_shape(extents)))

    def permute(self, *order: int) -> Tile:
        """Axis `i` of the result is axis `order[i]` of this tile."""
        axes = modes.permutation(order, self.ndim)
        return self._as(
            self._distribution.relabelled([axes.index(i) for i in range(self.ndim)], [self.shape[i] for i in axes])
        )

    @property
    def T(self) -> Tile:
        """The tile with its axes reversed."""
        return self.permute(*reversed(range(self.ndim)))

    def __getitem__(self, index: Any) -> Tile:
        """New axes, as in `tile[:, None]`."""
        items = modes.expand(index if isinstance(index, tuple) else (index,), self)
        if not all(item is None or (isinstance(item, slice) and item == slice(None)) for item in items):
            raise CompileError("a tile takes only `:` and None as indices", "take a window with .tile(shape, index)")
        sizes = iter(self.shape)
        axes = [axis for axis, item in enumerate(items) if item is not None]
        return self._as(self._distribution.relabelled(axes, [1 if item is None else next(sizes) for item in items]))

    def tile(self, shape: Shape, index: Shape) -> Tile:
        """Window number `index` of those of `shape`, which cut the last axes. One that overhangs is cut short."""
        extents = static_shape(shape)
        if self.ndim > 1 and type(shape) is int and type(index) is int and shape * index >= self.shape[-1]:
            raise ambiguous_window(shape, index, self)
        places = tuple(map(operator.index, window_index(index, extents)))
        whole = self.ndim - len(extents)
        if whole < 0 or len(places) != len(extents):
            raise CompileError(f"{self!r} has no window of shape {extents} with the index {places}")
        return self._as(*reshaping.window(self._distribution, self.shape[:whole] + extents, (0,) * whole + places))

    def split(self) -> tuple[Tile, Tile]:
        """The two halves along a last axis of 2."""
        if self.shape[-1:] != (2,):
            raise CompileError(f"split needs a last axis of 2; found {self!r}", "reshape it first")
        halves = self.tile(1, 0), self.tile(1, 1)
        spread = halves[0]._distribution.relabelled([*range(self.ndim - 1), None], self.shape[:-1])
        return halves[0]._as(spread), halves[1]._as(spread)

    def take(self, order: Layout, axis: int) -> Tile:
        """Element `i` along `axis` is this tile's element `order(i)`. A shorter order repeats along the axis."""
        return self._as(reshaping.take(self._distribution, order, modes.axis_number(axis, self.ndim)))

    # Reductions. With no axis left, the result is a scalar.

    def sum(self, axis: Axes = None, *, keepdims: bool = False, scratch: Scratch = None) -> Any:
        """The sum along `axis`, as in `lw.reduce`. Narrow floats are added in f32 and rounded once.

        Narrow integers and flags give a 32-bit sum.
        """
        dtype = self.dtype
        total = reduce(sum_type(dtype)(self), operator.add, axis, keepdims=keepdims, scratch=scratch, identity=0)
        return dtype(total) if dtype.is_float else total

    def max(self, axis: Axes = None, *, keepdims: bool = False, scratch: Scratch = None) -> Any:
        """The largest along `axis`, as in `lw.reduce`. NaN wins."""
        lowest = -math.inf if self.dtype.is_float else self.dtype.lowest
        return self.dtype(
            reduce(self._comparable(), maximum, axis, keepdims=keepdims, scratch=scratch, identity=lowest)
        )

    def min(self, axis: Axes = None, *, keepdims: bool = False, scratch: Scratch = None) -> Any:
        """The smallest along `axis`, as in `lw.reduce`. NaN wins."""
        most = math.inf if self.dtype.is_float else self.dtype.highest
        return self.dtype(reduce(self._comparable(), minimum, axis, keepdims=keepdims, scratch=scratch, identity=most))

    def _comparable(self) -> Any:
        return f32(self) if self.dtype.is_float and self.dtype.bits < 16 else self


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


def _operand(item: Any, spread: Distribution, group: Group) -> Any:
    if isinstance(item, Vector) and len(item) != count(spread.values):
        raise CompileError(f"a mask or a fill is a scalar, a tile or a vector like its .regs; found {item!r}")
    return item._arranged(spread, group) if isinstance(item, Tile) else item


def _mask(mask: Any, spread: Distribution, group: Group) -> Any:
    return as_flags(_operand(mask, spread, group), "a mask")


def distribution_for(layout: Layout | Tile, group: Group, ndim: int) -> Distribution:
    if isinstance(layout, Tile) and layout.group != group:
        raise CompileError(f"a tile of {layout.group!r} gives no layout for {group!r}")
    return layout._distribution if isinstance(layout, Tile) else distribution_of(layout, group.size, ndim)


def load(group: Group, view: View, layout: Layout | Tile | None, mask: Any, fill: Any) -> Tile:
    if not isinstance(view, View):
        raise CompileError(f"a tile is loaded from a tensor; found {view!r}")
    spread = transfers.coalesced(view, group.size) if layout is None else distribution_for(layout, group, view.ndim)
    spread = transfers.fitted(spread, view)
    regs = transfers.load(view, spread, group, _mask(mask, spread, group), _operand(fill, spread, group))
    return Tile(regs, spread, group)


def full(group: Group, value: Any, dtype: DType, layout: Layout | Tile | Shape) -> Tile:
    if not is_numeric(value):
        raise CompileError(f"full takes a number, a type such as lw.f32, and a shape or a layout; found {value!r}")
    dtype = as_dtype(dtype)
    if isinstance(layout, Layout | Tile):
        spread = distribution_for(layout, group, 1)
    else:
        spread = transfers.for_shape(static_shape(layout), dtype, group.size)
    return Tile(wrap(coerce(dtype(value), dtype, count(spread.values))), spread, group)


def join(a: Tile, b: Tile) -> Tile:
    """Two tiles of one shape, along a new last axis."""
    if not (isinstance(a, Tile) and isinstance(b, Tile) and a.shape == b.shape):
        raise CompileError(f"join takes two tiles of one shape; found {a!r} and {b!r}")
    n = len(a.regs)
    both = vector([a.regs, b._arranged(a._distribution, a.group)])
    return Tile(both[[i + half for i in range(n) for half in (0, n)]], reshaping.joined(a._distribution), a.group)


def reduce(
    tiles: Tile | tuple[Tile, ...],
    combine: Callable[[Any, Any], Any],
    axis: Axes = None,
    *,
    keepdims: bool = False,
    scratch: Scratch = None,
    identity: Any = None,
) -> Any:
    """Combine the elements along `axis`, a tuple of axes or by default all. Every thread that held one gets the result.

    `combine` is associative and commutative, and takes two scalars or vectors; for a tuple of tiles, two tuples.
    `identity` fills the places where a layout overhangs its tile. To leave the warp it needs `scratch`.
    """
    many = isinstance(tiles, tuple)
    parts = as_tuple(tiles)
    if not parts or not all(isinstance(part, Tile) for part in parts):
        raise CompileError(f"reduce takes a tile or a tuple of tiles; found {tiles!r}")
    first = parts[0]
    spread = first._distribution
    group = first.group
    axes = {modes.axis_number(i, spread.ndim) for i in (range(spread.ndim) if axis is None else as_tuple(axis))}
    vectors = [part._arranged(spread, group) for part in parts]
    if overhanging := [i for i in sorted(axes) if spread.extents[i] > spread.shape[i]]:
        if identity is None or len(as_tuple(identity)) != len(parts):
            fix = "pass the `identity` of the combining function" + ", with a number for each tile" * many
            raise CompileError(f"the layout of {first!r} overhangs it", fix)
        inside = functools.reduce(operator.and_, (first.coords(i) < spread.shape[i] for i in overhanging)).regs
        vectors = [where(inside, v, converted(x, v.dtype)) for v, x in zip(vectors, as_tuple(identity), strict=True)]

    def on_vectors(a: Sequence[Any], b: Sequence[Any]) -> Sequence[Any]:
        found = as_tuple(combine(tuple(a), tuple(b))) if many else [combine(a[0], b[0])]
        if [isinstance(x, Value) and x._node.type for x in found] != [x._node.type for x in a]:
            raise CompileError(f"combine must return what it is given, {', '.join(map(repr, a))}; found {found!r}")
        return found

    group._require_active()
    found, spread = reductions.reduce(vectors, spread, group, axes, on_vectors, scratch)
    if not keepdims:
        left = [i for i in range(spread.ndim) if i not in axes]
        new_axes = [left.index(i) if i in left else None for i in range(spread.ndim)]
        spread = replace(spread.relabelled(new_axes, ()), shape=tuple(spread.shape[i] for i in left))
    results = tuple(Tile(vector([regs]), spread, group) if spread.ndim else regs for regs in found)
    return results if many else results[0]
