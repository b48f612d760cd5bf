"""Who holds which element of a tile.

A tile's (thread, value) layout is kept as digits. A thread's rank is a mixed-radix number, and so is the position of a
value in its registers; each digit of either moves along one axis of the tile, or along none if it only repeats.

    ((4,8),(2,2)):((2·COL,ROW),(COL,8·ROW))     threads: 4 of COL by 2, 8 of ROW     values: 2 of COL, 2 of ROW by 8

The digits of each axis count through it exactly once. They may count past the tile's shape: those places *overhang*,
and hold nothing.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from lanewise.frontend.scalars.values import Fixed, fold_constant
from lanewise.frontend.tensors import modes
from lanewise.frontend.tensors.runs import MAX_VECTOR
from lanewise.ir.nodes import Array
from lanewise.ir.source import CompileError
from lanewise.layout import Layout, Step, Xor


class Digit(NamedTuple):
    extent: int
    axis: int | None = None
    step: int = 0


Digits = tuple[Digit, ...]


def merged(digits: Iterable[Digit]) -> Digits:
    """The fewest digits that count the same way, so that equal functions have equal digits."""
    found: list[Digit] = []
    for digit in digits:
        if found and (found[-1].axis, found[-1].step * found[-1].extent) == digit[1:]:
            found[-1] = found[-1]._replace(extent=found[-1].extent * digit.extent)
        elif digit.extent > 1:
            found.append(digit)
    return tuple(found)


def count(digits: Iterable[Digit]) -> int:
    return math.prod(digit.extent for digit in digits)


def with_places(digits: Sequence[Digit]) -> list[tuple[int, Digit]]:
    """Each digit with its place value."""
    return [(count(digits[:i]), digit) for i, digit in enumerate(digits)]


def cut(digit: Digit, low: int) -> Digits:
    """A digit as two, the first of extent `low`."""
    return digit._replace(extent=low), Digit(digit.extent // low, digit.axis, digit.step * low)


def read(digits: Sequence[Digit], number: Any) -> list[Any]:
    """The digits of a number, which may be a run-time value or an array."""
    return [number // place % digit.extent for place, digit in with_places(digits)]


def coordinates(digits: Sequence[Digit], number: Any, ndim: int) -> list[Any]:
    pairs = list(zip(digits, read(digits, number), strict=True))
    return [sum(value * digit.step for digit, value in pairs if digit.axis == axis) for axis in range(ndim)]


def as_mode(digits: Sequence[Digit], ndim: int) -> modes.Mode:
    """Leaves whose strides have a number for each axis."""
    return tuple((n, tuple(step * (i == axis) for i in range(ndim))) for n, axis, step in digits or [Digit(1)])


@dataclass(frozen=True, repr=False)
class Distribution(Fixed):
    threads: Digits
    values: Digits
    shape: tuple[int, ...]

    def __post_init__(self) -> None:
        for name in ("threads", "values"):
            object.__setattr__(self, name, merged(getattr(self, name)))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def extents(self) -> tuple[int, ...]:
        """The shape with its overhang."""
        return tuple(count(d for d in (*self.threads, *self.values) if d.axis == axis) for axis in range(self.ndim))

    @property
    def layout(self) -> Layout:
        moves = max(self.extents, default=1) > 1  # otherwise only the strides' lengths tell how many axes there are
        parts = (as_mode(digits, self.ndim) for digits in (self.threads, self.values))
        return modes.as_layout([tuple((n, 0 if moves and not any(s) else Step(s)) for n, s in mode) for mode in parts])

    def held(self) -> list[tuple[int, ...]]:
        """For each value, its coordinates relative to the thread's first."""
        found = [(0,) * self.ndim]
        for extent, axis, step in self.values:
            moves = [tuple(i * step * (k == axis) for k in range(self.ndim)) for i in range(extent)]
            found = [tuple(map(int.__add__, move, place)) for move in moves for place in found]
        return found

    def first_copy(self, rank: Any) -> Any:
        """Whether a thread is the first of those that hold the same elements."""
        repeats = [
            value for digit, value in zip(self.threads, read(self.threads, rank), strict=True) if digit.axis is None
        ]
        return fold_constant(sum(repeats)) == 0

    def relabelled(self, new_axes: Sequence[int | None], shape: Sequence[int]) -> Distribution:
        """Axis `i` becomes axis `new_axes[i]`. For None, its digits now only repeat."""

        def move(digit: Digit) -> Digit:
            axis = None if digit.axis is None else new_axes[digit.axis]
            return Digit(digit.extent) if axis is None else digit._replace(axis=axis)

        return Distribution(tuple(map(move, self.threads)), tuple(map(move, self.values)), tuple(shape))

    def of_rank(self, ndim: int) -> Distribution:
        """With leading axes of extent 1."""
        new = ndim - self.ndim
        return self.relabelled(range(new, ndim), (1,) * new + self.shape) if new else self

    def picks(self, wanted: Distribution) -> list[int] | None:
        """For each value of `wanted`, which of a thread's own it is, with broadcasting. None if some are elsewhere."""
        own = self.of_rank(wanted.ndim)
        sizes = zip(own.shape, own.extents, wanted.shape, strict=True)
        moving = [axis if n == most and extent > 1 else None for axis, (n, extent, most) in enumerate(sizes)]
        seen = wanted.relabelled(moving, own.shape)
        if seen.threads != own.threads:
            return None
        position = {place: i for i, place in enumerate(own.held())}
        places = seen.held()
        if any(place not in position and all(map(int.__lt__, place, own.shape)) for place in places):
            return None
        return [position.get(place, 0) for place in places]

    def sliced_to(self, shape: tuple[int, ...]) -> Distribution:
        """For a tile that broadcasts to this one. Along an axis that the tile lacks or has once, threads repeat."""
        new_axes = [None] * (self.ndim - len(shape)) + [axis if n > 1 else None for axis, n in enumerate(shape)]
        found = self.relabelled(new_axes, shape)
        return (
            found if found.extents == self.extents else replace(found, values=tuple(d for d in found.values if d.step))
        )

    def __repr__(self) -> str:
        return f"the shape {self.shape} and the layout {self.layout}"

    def _mend(self, other: Any) -> str:
        if self.shape != other.shape:
            return "give it one shape on every path: start it as group.full(value, dtype, another_tile)"
        return f"give it one layout on every path, with lw.convert_layout(tile, {self.layout!r})"


def _digit(extent: Any, stride: Any, layout: Layout) -> Digit:
    steps = tuple(stride) if isinstance(stride, Step) else (stride,)
    moves = [Digit(extent, axis, step) for axis, step in enumerate(steps) if not isinstance(step, int) or step]
    if len(moves) > 1 or not all(isinstance(n, int) for n in (extent, *steps)) or isinstance(stride, Xor):
        raise CompileError(
            f"a tile's layout needs compile-time extents, and strides that each move along one axis; found {layout}"
        )
    return moves[0] if moves else Digit(extent)


def distribution_of(layout: Any, threads: int, ndim: int = 0) -> Distribution:
    """`ndim` counts only where the layout has no stride that tells."""
    if not isinstance(layout, Layout) or layout.rank != 2:
        raise CompileError(
            f"expected a layout of two modes, (thread, value); found {layout}", "make one with lanewise.layout.blocked"
        )
    ranks = {len(s.parts) if isinstance(s, Step) else 1 for _, s in layout.leaves if not (type(s) is int and s == 0)}
    by_thread, by_value = (tuple(_digit(*leaf, layout) for leaf in mode.leaves) for mode in layout.modes)
    if count(by_thread) != threads:
        raise CompileError(f"the layout {layout} is for {count(by_thread)} threads, but the group has {threads}")
    if count(by_value) > MAX_VECTOR:
        raise CompileError(
            f"the layout {layout} gives each thread {count(by_value)} values; the limit is {MAX_VECTOR}",
            "loop over smaller windows, taken with .tile(shape, index)",
        )
    spread = Distribution(by_thread, by_value, (0,) * max(ranks, default=ndim))
    if not is_exact(spread):
        raise CompileError(
            f"the layout {layout} skips or overlaps elements",
            "along each axis, the strides in order must be 1 and then each the product of the extents so far; "
            "a stride of 0 repeats",
        )
    return replace(spread, shape=spread.extents)


def is_exact(spread: Distribution) -> bool:
    for axis in range(spread.ndim):
        along = sorted((d for d in (*spread.threads, *spread.values) if d.axis == axis), key=lambda d: d.step)
        if any(place != digit.step for place, digit in with_places(along)):
            return False
    return True


def broadcast_shape(spreads: Sequence[Distribution]) -> tuple[int, ...] | None:
    try:
        return tuple(np.broadcast_shapes(*(spread.shape for spread in spreads)))
    except ValueError:
        return None


def common(spreads: Sequence[Distribution], shape: tuple[int, ...]) -> Distribution | None:
    """The spread of an elementwise result: one that has its whole shape, or else their outer product."""
    ndim = len(shape)
    spreads = [spread.of_rank(ndim) for spread in spreads]
    if whole := [spread for spread in spreads if spread.shape == shape]:
        fitting = (found for found in whole if all(spread.picks(found) is not None for spread in whole))
        return next(fitting, whole[0]) if len(whole) > 1 else whole[0]
    owners = [next(spread for spread in spreads if spread.shape[axis] == n) for axis, n in enumerate(shape)]
    ranges = sorted(
        (place, digit)
        for axis, owner in enumerate(owners)
        for place, digit in with_places(owner.threads)
        if digit.axis == axis
    )
    threads: list[Digit] = []
    for place, digit in [*ranges, (count(spreads[0].threads), Digit(1))]:
        if place % count(threads):
            return None
        threads += [Digit(place // count(threads)), digit]
    values = (digit for axis in reversed(range(ndim)) for digit in owners[axis].values if digit.axis == axis)
    return Distribution(tuple(threads), tuple(values), shape)


def source(old: Distribution, new: Distribution, rank: Any, place: Any) -> tuple[Any, Any]:
    """The old thread and value that hold what `rank` needs at `place` from its first. Of copies, the nearest."""
    wanted = [a + b for a, b in zip(coordinates(new.threads, rank, new.ndim), place, strict=True)]

    def number(digits: Digits, repeats: list[Any]) -> Any:
        return 0 * rank + sum(
            weight * (own if axis is None else wanted[axis] // step % extent)
            for (weight, (extent, axis, step)), own in zip(with_places(digits), repeats, strict=True)
        )

    return number(old.threads, read(old.threads, rank)), number(old.values, [0] * len(old.values))


def sources(old: Distribution, new: Distribution) -> tuple[Array, Array, Array]:
    """Tables by new thread and value: the old thread and value, and whether it is an element at all."""
    ranks = np.arange(count(new.threads))[:, None] + np.zeros(count(new.values), int)
    places = np.array(new.held()).T
    inside = np.ones(ranks.shape, bool)
    for first, place, n in zip(coordinates(new.threads, ranks, new.ndim), places, new.shape, strict=True):
        inside &= first + place < n
    return *source(old, new, ranks, places), inside


def stays_within(old: Distribution, new: Distribution, lanes: int) -> bool:
    """Whether every thread finds its new elements in its own run of `lanes` threads."""
    threads, _, inside = sources(old, new)
    return bool(((threads // lanes == np.arange(len(threads))[:, None] // lanes) | ~inside).all())


def positions(digits: Sequence[Digit], chosen: Sequence[bool]) -> list[int]:
    """The numbers whose digits are 0 except for the chosen ones, in order."""
    choices = [
        range(0, place * digit.extent, place) for place, digit in itertools.compress(with_places(digits), chosen)
    ]
    return [sum(parts) for parts in itertools.product(*reversed(choices))]
