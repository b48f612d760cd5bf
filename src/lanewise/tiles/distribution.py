"""Which thread holds which element of a tile.

A tile's (thread, value) layout is kept as digits. A thread's rank is a mixed-radix number, and so is the position of a
value in its registers; each digit of either moves along one axis of the tile, or along none if it only replicates.

    ((4,8),(2,2)):((2·COL,ROW),(COL,8·ROW))     threads: 4 of COL by 2, 8 of ROW     values: 2 of COL, 2 of ROW by 8

The digits of each axis count through it exactly once. They may count past the tile's shape: those places *overhang*,
and hold nothing.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.scalars.values import Fixed, Integer, Value, Vector, fold_constant
from lanewise.frontend.tensors import modes
from lanewise.frontend.tensors.runs import MAX_VECTOR
from lanewise.ir.nodes import Array
from lanewise.ir.source import CompileError
from lanewise.ir.types import i32
from lanewise.layout import Layout, Step, Xor

Rank = TypeVar("Rank", Value, Array)  # the running thread's, or a table of all the threads' while compiling


class Digit(NamedTuple):
    extent: int
    axis: int | None = None
    step: int = 0


Digits = tuple[Digit, ...]


def merged(digits: Iterable[Digit]) -> Digits:
    """The fewest digits that count the same way, so that equal functions have equal digits."""
    result: list[Digit] = []
    for digit in digits:
        last = result[-1] if result else None
        if last and last.axis == digit.axis and last.step * last.extent == digit.step:
            result[-1] = last._replace(extent=last.extent * digit.extent)
        elif digit.extent > 1:
            result.append(digit)
    return tuple(result)


def count(digits: Iterable[Digit]) -> int:
    return math.prod(digit.extent for digit in digits)


def with_places(digits: Sequence[Digit]) -> list[tuple[int, Digit]]:
    """Each digit with its place value."""
    return [(count(digits[:i]), digit) for i, digit in enumerate(digits)]


def cut(digit: Digit, low: int) -> tuple[Digit, Digit]:
    """A digit as two, the first of extent `low`."""
    return digit._replace(extent=low), Digit(digit.extent // low, digit.axis, digit.step * low)


def read(digits: Sequence[Digit], rank: Rank) -> list[Rank]:
    """The value of each digit of `rank`."""
    return [rank // place % digit.extent for place, digit in with_places(digits)]


def coordinates(digits: Sequence[Digit], rank: Rank, ndim: int) -> list[Rank | int]:
    """How far the digits of `rank` move along each axis."""
    pairs = list(zip(digits, read(digits, rank), strict=True))
    return [sum(value * digit.step for digit, value in pairs if digit.axis == axis) for axis in range(ndim)]


def _along(axis: int | None, distance: int, ndim: int) -> tuple[int, ...]:
    """The coordinates of a move along one axis."""
    move = [0] * ndim
    if axis is not None:
        move[axis] = distance
    return tuple(move)


def as_mode(digits: Sequence[Digit], ndim: int) -> modes.Mode:
    """Leaves whose strides have a number for each axis."""
    return tuple((extent, _along(axis, step, ndim)) for extent, axis, step in digits or [Digit(1)])


@dataclass(frozen=True, repr=False)
class Distribution(Fixed):
    """A tile's shape, and its (thread, value) layout as digits."""

    threads: Digits
    values: Digits
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "threads", merged(self.threads))
        object.__setattr__(self, "values", merged(self.values))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def digits_along(self, axis: int) -> list[Digit]:
        return [digit for digit in (*self.threads, *self.values) if digit.axis == axis]

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape with its overhang."""
        return tuple(count(self.digits_along(axis)) for axis in range(self.ndim))

    @property
    def layout(self) -> Layout:
        # If no digit moves, the strides stay steps of length 0: only those tell how many axes there are.
        has_moves = max(self.extents, default=1) > 1

        def stride(steps: tuple[int, ...]) -> Step | int:
            return 0 if has_moves and not any(steps) else Step(steps)

        def mode(digits: Digits) -> modes.Mode:
            return tuple((extent, stride(steps)) for extent, steps in as_mode(digits, self.ndim))

        return modes.as_layout([mode(self.threads), mode(self.values)])

    def held(self) -> list[tuple[int, ...]]:
        """For each value, its coordinates relative to the thread's first."""
        places = [(0,) * self.ndim]
        for extent, axis, step in self.values:
            moves = [_along(axis, i * step, self.ndim) for i in range(extent)]
            places = [tuple(map(int.__add__, move, place)) for move in moves for place in places]
        return places

    def first_copy(self, rank: Value) -> Value | bool:
        """Whether a thread is the first of those that hold the same elements."""
        pairs = zip(self.threads, read(self.threads, rank), strict=True)
        replica_digits = [value for digit, value in pairs if digit.axis is None]
        replica: Integer = fold_constant(sum(replica_digits))
        return replica == 0

    def relabelled(self, new_axes: Sequence[int | None], shape: Sequence[int]) -> Distribution:
        """Axis `i` becomes axis `new_axes[i]`. For None, its digits now only replicate."""

        def move(digit: Digit) -> Digit:
            axis = None if digit.axis is None else new_axes[digit.axis]
            return Digit(digit.extent) if axis is None else digit._replace(axis=axis)

        return Distribution(tuple(map(move, self.threads)), tuple(map(move, self.values)), tuple(shape))

    def of_rank(self, ndim: int) -> Distribution:
        """With leading axes of extent 1."""
        added = ndim - self.ndim
        if not added:
            return self
        return self.relabelled(range(added, ndim), (1,) * added + self.shape)

    def picks(self, wanted: Distribution) -> list[int] | None:
        """For each value of `wanted`, which of a thread's own it is, with broadcasting. None if some are elsewhere."""
        own = self.of_rank(wanted.ndim)
        moving_axes: list[int | None] = []
        for axis, (size, extent, wanted_size) in enumerate(zip(own.shape, own.extents, wanted.shape, strict=True)):
            moves = size == wanted_size and extent > 1
            moving_axes.append(axis if moves else None)
        needed = wanted.relabelled(moving_axes, own.shape)
        if needed.threads != own.threads:
            return None
        register_at = {place: i for i, place in enumerate(own.held())}
        places = needed.held()
        for place in places:
            if place not in register_at and own._contains(place):
                return None
        return [register_at.get(place, 0) for place in places]  # any register will do for the overhang

    def _contains(self, place: tuple[int, ...]) -> bool:
        return all(i < size for i, size in zip(place, self.shape, strict=True))

    def sliced_to(self, shape: tuple[int, ...]) -> Distribution:
        """For a tile that broadcasts to this one. Along an axis that the tile lacks or has once, threads replicate."""
        missing_axes = [None] * (self.ndim - len(shape))
        own_axes = [axis if size > 1 else None for axis, size in enumerate(shape)]
        sliced = self.relabelled([*missing_axes, *own_axes], shape)
        if sliced.extents == self.extents:
            return sliced
        distinct_values = tuple(digit for digit in sliced.values if digit.step)
        return replace(sliced, values=distinct_values)

    def __repr__(self) -> str:
        return f"the shape {self.shape} and the layout {self.layout}"

    def _mend(self, other: Distribution) -> str:
        if self.shape != other.shape:
            return "give it one shape on every path: start it as group.full(value, dtype, another_tile)"
        return f"give it one layout on every path, with lw.convert_layout(tile, {self.layout!r})"


def _digit(extent: Integer, stride: Integer | Step | Xor, layout: Layout) -> Digit:
    """One leaf of `layout`."""
    steps = tuple(stride) if isinstance(stride, Step) else (stride,)
    static_steps = [step for step in steps if isinstance(step, int)]
    moves = [(axis, step) for axis, step in enumerate(static_steps) if step]
    if not isinstance(extent, int) or len(static_steps) < len(steps) or len(moves) > 1:
        raise CompileError(
            f"a tile's layout needs compile-time extents, and strides that each move along one axis; found {layout}"
        )
    return Digit(extent, *moves[0]) if moves else Digit(extent)


def _axes_of(layout: Layout, default: int) -> int:
    """The number of axes that its strides count along."""
    counts = []
    for _, stride in layout.leaves:
        if isinstance(stride, Step):
            counts.append(len(stride))
        elif stride != 0:
            counts.append(1)
    return max(counts, default=default)


def distribution_of(layout: Layout, threads: int, ndim: int = 0) -> Distribution:
    """`ndim` counts only where the layout has no stride that tells."""
    if not isinstance(layout, Layout) or layout.rank != 2:
        raise CompileError(
            f"expected a layout of two modes, (thread, value); found {layout}", "make one with lanewise.layout.blocked"
        )
    thread_mode, value_mode = layout.modes
    by_thread = tuple(_digit(extent, stride, layout) for extent, stride in thread_mode.leaves)
    by_value = tuple(_digit(extent, stride, layout) for extent, stride in value_mode.leaves)
    if count(by_thread) != threads:
        raise CompileError(f"the layout {layout} is for {count(by_thread)} threads, but the group has {threads}")
    if count(by_value) > MAX_VECTOR:
        raise CompileError(
            f"the layout {layout} gives each thread {count(by_value)} values; the limit is {MAX_VECTOR}",
            "loop over smaller windows, taken with .tile(shape, index)",
        )
    shapeless = Distribution(by_thread, by_value, (0,) * _axes_of(layout, ndim))
    if not is_exact(shapeless):
        raise CompileError(
            f"the layout {layout} skips or overlaps elements",
            "along each axis, the strides in order must be 1 and then each the product of the extents so far; "
            "a stride of 0 repeats",
        )
    return replace(shapeless, shape=shapeless.extents)


def is_exact(distribution: Distribution) -> bool:
    """Whether the digits of each axis count through it exactly once."""
    for axis in range(distribution.ndim):
        finest_first = sorted(distribution.digits_along(axis), key=lambda digit: digit.step)
        if any(place != digit.step for place, digit in with_places(finest_first)):
            return False
    return True


def broadcast_shape(distributions: Sequence[Distribution]) -> tuple[int, ...] | None:
    try:
        return tuple(np.broadcast_shapes(*(each.shape for each in distributions)))
    except ValueError:
        return None


def common(distributions: Sequence[Distribution], shape: tuple[int, ...]) -> Distribution | None:
    """The distribution of an elementwise result: one that has its whole shape, or else their outer product."""
    operands = [each.of_rank(len(shape)) for each in distributions]
    full_size = [each for each in operands if each.shape == shape]
    if not full_size:
        return _outer_product(operands, shape)
    if len(full_size) > 1:
        for candidate in full_size:
            if all(other.picks(candidate) is not None for other in full_size):
                return candidate
    return full_size[0]


def _outer_product(operands: Sequence[Distribution], shape: tuple[int, ...]) -> Distribution | None:
    """Each axis takes its digits from the first operand that spans it. None if their thread digits collide."""
    owners = [next(each for each in operands if each.shape[axis] == size) for axis, size in enumerate(shape)]
    placed: list[tuple[int, Digit]] = []
    for axis, owner in enumerate(owners):
        placed += [(place, digit) for place, digit in with_places(owner.threads) if digit.axis == axis]
    end = count(operands[0].threads), Digit(1)

    threads: list[Digit] = []
    for place, digit in [*sorted(placed), end]:
        replicas, remainder = divmod(place, count(threads))  # they fill the gap below this digit
        if remainder:
            return None
        threads += [Digit(replicas), digit]
    values: list[Digit] = []
    for axis in reversed(range(len(shape))):
        values += [digit for digit in owners[axis].values if digit.axis == axis]
    return Distribution(tuple(threads), tuple(values), shape)


def coords(distribution: Distribution, rank: Value, axis: int) -> Vector:
    """The index along `axis` of each of a thread's values."""
    first = coordinates(distribution.threads, rank, distribution.ndim)[axis]
    offsets = vector(place[axis] for place in distribution.held())
    return i32(offsets + first)


def inside(distribution: Distribution, rank: Value, axes: Iterable[int] | None = None) -> Vector:
    """Whether each of a thread's values is short of the overhang along those axes, or along all."""
    axes = range(distribution.ndim) if axes is None else axes
    flags = (coords(distribution, rank, axis) < distribution.shape[axis] for axis in axes)
    return functools.reduce(operator.and_, flags)


def source(old: Distribution, new: Distribution, rank: Rank, place: Iterable[Rank | int]) -> tuple[Rank, Rank]:
    """The old thread and value that hold what `rank` needs at `place` from its first."""
    first = coordinates(new.threads, rank, new.ndim)
    return holder(old, rank, [start + offset for start, offset in zip(first, place, strict=True)])


def holder(old: Distribution, rank: Rank, wanted: Sequence[Rank | int]) -> tuple[Rank, Rank]:
    """The thread and the value that hold the element at `wanted`. Of copies, the nearest to `rank`."""

    def number(digits: Digits, replica: Sequence[Rank | int]) -> Rank:
        """The one whose digits lead to `wanted`. Those that only replicate take their values from `replica`."""
        zero: Rank = 0 * rank  # of the rank's type, even if no digit depends on it
        total: Rank | int = 0
        for (weight, digit), own in zip(with_places(digits), replica, strict=True):
            value = own if digit.axis is None else wanted[digit.axis] // digit.step % digit.extent
            total = total + weight * value
        return zero + total

    thread = number(old.threads, read(old.threads, rank))
    value = number(old.values, [0] * len(old.values))
    return thread, value


def sources(old: Distribution, new: Distribution) -> tuple[Array, Array, Array]:
    """Tables by new thread and value: the old thread and value, and whether it is an element at all."""
    ranks: Array = np.indices((count(new.threads), count(new.values)))[0]
    places = np.array(new.held()).T
    is_element = np.ones(ranks.shape, bool)
    for first, place, size in zip(coordinates(new.threads, ranks, new.ndim), places, new.shape, strict=True):
        is_element &= first + place < size
    threads, values = source(old, new, ranks, places)
    return threads, values, is_element


def stays_within(old: Distribution, new: Distribution, lanes: int) -> bool:
    """Whether every thread finds its new elements in its own run of `lanes` threads."""
    senders, _, is_element = sources(old, new)
    receivers = np.arange(len(senders))[:, None]
    is_same_warp = senders // lanes == receivers // lanes
    return bool((is_same_warp | ~is_element).all())


def positions(digits: Sequence[Digit], chosen: Sequence[bool]) -> list[int]:
    """The numbers whose digits are 0 except for the chosen ones, in order."""
    varying = itertools.compress(with_places(digits), chosen)
    terms = [range(0, place * digit.extent, place) for place, digit in varying]
    return [sum(choice) for choice in itertools.product(*reversed(terms))]
