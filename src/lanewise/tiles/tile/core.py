"""Tiles: arrays that a group of threads holds in registers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn, TypeAlias, overload

import numpy as np

from lanewise.frontend.intrinsics.functions import maximum, minimum
from lanewise.frontend.scalars.values import (
    Composite,
    Operand,
    Scalar,
    Value,
    Vector,
    as_dtype,
    as_flags,
    known,
    sum_type,
)
from lanewise.frontend.tensors import modes
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.views import Index, Shape, View, ambiguous_window, as_tuple, static_shape, window_index
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, f32
from lanewise.layout import Layout, blocked
from lanewise.tiles.distribution import (
    Distribution,
    broadcast_shape,
    common,
    coords,
    count,
    distribution_of,
    stays_within,
)
from lanewise.tiles.groups import Group
from lanewise.tiles.scratch import Scratch, advice
from lanewise.tiles.tile import elements, extremes, gathering, histograms, reshaping, transfers
from lanewise.tiles.tile.combining import Axes, reduce, scan
from lanewise.tiles.tile.places import Places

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

    def _broadcast(self, items: Sequence[object]) -> tuple[Distribution, list[Any]]:
        """The distribution that the tiles among `items` broadcast to, and the items with registers in their place."""
        tiles = [item for item in items if isinstance(item, Tile)]
        for item in items:
            if isinstance(item, _ARRAYS):
                raise CompileError(f"a tile does not combine with {item!r}", "make that a tile too, with group.load")
        for tile in tiles:
            self._require_group(tile.group)
        distribution = self._result_distribution(tiles)
        return distribution, [x._arranged(distribution, self.group) if isinstance(x, Tile) else x for x in items]

    def _with(self, regs: Vector, distribution: Distribution) -> Tile:
        return Tile(regs, distribution, self.group)

    def _elementwise(self, function: Callable[..., Vector], items: Sequence[object]) -> Tile:
        distribution, operands = self._broadcast(items)
        return self._with(function(*operands), distribution)

    def _each_element(
        self, function: Callable[..., Value | None], mask: Operand, items: Sequence[object], scratch: Scratch
    ) -> Tile | elements.Unshared | None:
        return elements.each_element(self, function, mask, items, scratch)

    def _places(self, tensor: Tensor, index: tuple[Operand, ...]) -> Places:
        return Places(tensor, index, self)

    def _coordinates(self) -> list[Tile]:
        return [self.coords(axis) for axis in range(self.ndim)]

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
        return Tile(coords(self._distribution, self.group.rank, axis), self._distribution, self.group)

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
        flags = as_mask(mask, distribution, self.group)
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

    @overload
    def __getitem__(self, index: slice | tuple[slice, Index] | tuple[Index, slice] | None) -> Tile: ...
    @overload
    def __getitem__(self, index: Index | tuple[Index, ...]) -> Any: ...  # a tile or a scalar, by the axes that are left
    def __getitem__(self, index: Index | tuple[Index, ...]) -> Any:
        """Slices, single indices and new axes, as in NumPy. Elements may move within a warp; see `gather`."""
        return gathering.indexed(self, index if isinstance(index, tuple) else (index,))

    @overload
    def gather(self, index: Tile, axis: int = -1, *, scratch: Tensor | None = None) -> Tile: ...
    @overload
    def gather(self, index: Scalar, axis: int = -1, *, scratch: Tensor | None = None) -> Any: ...
    def gather(self, index: Operand, axis: int = -1, *, scratch: Tensor | None = None) -> Any:
        """The elements at a tile of indices along `axis`, as in `torch.gather`. One number picks, and drops the axis.

        To leave the warp it needs `scratch`: for the whole tile, or with one number as for a reduction.
        """
        return gathering.gather(self, index, axis, scratch)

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

    @overload
    def argmax(self, *, scratch: Scratch = None) -> Value: ...
    @overload
    def argmax(self, axis: Axes = None, *, keepdims: bool = False, scratch: Scratch = None) -> Any: ...
    def argmax(self, axis: Axes = None, *, keepdims: bool = False, scratch: Scratch = None) -> Any:
        """The lowest index of the largest along `axis`, or of a NaN. With no axis it counts in row-major order."""
        return extremes.index_of_extreme(self, axis, True, keepdims, scratch)

    @overload
    def argmin(self, *, scratch: Scratch = None) -> Value: ...
    @overload
    def argmin(self, axis: Axes = None, *, keepdims: bool = False, scratch: Scratch = None) -> Any: ...
    def argmin(self, axis: Axes = None, *, keepdims: bool = False, scratch: Scratch = None) -> Any:
        """The lowest index of the smallest along `axis`, or of a NaN. With no axis it counts in row-major order."""
        return extremes.index_of_extreme(self, axis, False, keepdims, scratch)

    def histogram(self, bins: int, *, mask: Operand = True, scratch: Tensor | None = None) -> Tile:
        """How many elements under `mask` equal each integer from 0 up to `bins`. `scratch` has an i32 for each."""
        return histograms.histogram(self, bins, mask, scratch)

    # Scans

    def cumsum(self, axis: int = -1, reverse: bool = False, *, scratch: Scratch = None) -> Tile:
        """The running sums along `axis`, as in `lw.scan`, in the types that `sum` uses."""
        return self._running(operator.add, -0.0 if self.dtype.is_float else 0, axis, reverse, scratch)

    def cumprod(self, axis: int = -1, reverse: bool = False, *, scratch: Scratch = None) -> Tile:
        """The running products along `axis`, as in `lw.scan`, in the types that `sum` uses."""
        return self._running(operator.mul, 1, axis, reverse, scratch)

    def _running(
        self, combine: Callable[[Value, Value], Value], identity: float, axis: int, reverse: bool, scratch: Scratch
    ) -> Tile:
        running = scan(sum_type(self.dtype)(self), combine, axis, reverse, scratch=scratch, identity=identity)
        return self.dtype(running) if self.dtype.is_float else running

    # Sorting. It converts layouts, which takes this class, so it is imported late.

    def sort(self, axis: int = -1, descending: bool = False, *, scratch: Tensor | None = None) -> Tile:
        """The values in order along `axis`, in this layout. NaN is the largest."""
        from lanewise.tiles.tile import sorting

        return sorting.sort(self, axis, descending, scratch)

    def argsort(self, axis: int = -1, descending: bool = False, *, scratch: Tensor | None = None) -> Tile:
        """The indices that sort along `axis`, in this layout. Of equal values, the lowest index comes first."""
        from lanewise.tiles.tile import sorting

        return sorting.argsort(self, axis, descending, scratch)

    def topk(self, k: int, axis: int = -1, largest: bool = True, *, scratch: Tensor | None = None) -> tuple[Tile, Tile]:
        """The `k` largest values along `axis` and their indices, ordered as by `argsort`, in a layout of their own."""
        from lanewise.tiles.tile import sorting

        return sorting.topk(self, k, axis, largest, scratch)


def as_operand(item: Operand, distribution: Distribution, group: Group) -> Scalar:
    if isinstance(item, Vector) and len(item) != count(distribution.values):
        raise CompileError(f"a mask or a fill is a scalar, a tile or a vector like its .regs; found {item!r}")
    return item._arranged(distribution, group) if isinstance(item, Tile) else item


def as_mask(mask: Operand, distribution: Distribution, group: Group) -> Value | bool:
    return as_flags(as_operand(mask, distribution, group), "a mask")


def distribution_for(layout: Layout | Tile, group: Group, ndim: int) -> Distribution:
    if not isinstance(layout, Tile):
        return distribution_of(layout, group.size, ndim)
    if layout.group != group:
        raise CompileError(f"a tile of {layout.group!r} gives no layout for {group!r}")
    return layout._distribution
