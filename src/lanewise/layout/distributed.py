"""Thread-value layouts: which element of a tile each thread holds in each of its registers.

Such a layout has two modes, the thread and the value, and gives coordinates. The constructors deal each axis out as a
mixed radix, finest digit first: a run of values, then threads, then as many repeats as it takes to reach the end.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from lanewise.layout.core import Layout, Leaf, concat, from_leaves, kind_of, require_layout, with_kind
from lanewise.layout.errors import LayoutError, operation
from lanewise.layout.scalars import is_static, plain, show
from lanewise.layout.strides import Kind, is_zero

Shape: TypeAlias = int | Sequence[int]

MOST_THREADS = 1 << 20
SHORTEST_ROW = 16  # adjacent elements that neighbouring threads take together: a 32-byte sector of 16-bit numbers


class Dealer:
    """Hands out the digits of a shape's axes as leaves."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self.shape = shape
        self.kind = Kind(len(shape))
        self.covered = [1] * len(shape)

    def take(self, axis: int, count: int) -> list[Leaf]:
        """The next digit of an axis, even if it overhangs."""
        leaf = count, self.kind.along(axis, self.covered[axis])
        self.covered[axis] *= count
        return [leaf]

    def share(self, counts: Sequence[int], order: Iterable[int]) -> list[Leaf]:
        """The next digit of each axis. The factor of a count that its axis does not need gets stride 0."""
        leaves = []
        for axis in order:
            enough = (x for x in _divisors(counts[axis]) if x >= self._left(axis))
            used = next(enough, counts[axis])
            leaves += [*self.take(axis, used), (counts[axis] // used, 0)]
        return leaves

    def finish(self, order: Iterable[int]) -> list[Leaf]:
        return [leaf for axis in order for leaf in self.take(axis, self._left(axis))]

    def layout(self, threads: list[Leaf], values: list[Leaf]) -> Layout:
        return with_kind(concat(from_leaves(threads), from_leaves(values)), self.kind)

    def _left(self, axis: int) -> int:
        return -(-self.shape[axis] // self.covered[axis])


def counts_of(name: str, given: Any, rank: int | None = None, most: float = math.inf) -> tuple[int, ...]:
    """An int or a sequence of them, as a tuple."""
    counts = tuple(map(plain, given if isinstance(given, tuple | list) else (given,)))
    if not all(is_static(x) and 1 <= x <= most for x in counts) or rank not in (None, len(counts)):
        amount = "compile-time integers" if rank is None else f"{rank} compile-time integer{'s' * (rank != 1)}"
        limit = "at least 1" if most == math.inf else f"1 to {most}"
        raise LayoutError(f"{name} cannot be {show(given)}", f"give {amount} of {limit}")
    return counts


def order_of(order: Sequence[int] | None, rank: int) -> tuple[int, ...]:
    if order is None:
        return tuple(reversed(range(rank)))
    listed = tuple(map(plain, order)) if isinstance(order, Iterable) else (None,)
    if not is_static(*listed) or sorted(listed) != list(range(rank)):
        raise LayoutError(f"order cannot be {show(order)}", f"list each axis from 0 to {rank - 1} once, fastest first")
    return listed


def thread_value_modes(layout: Layout) -> tuple[Layout, Layout]:
    if require_layout(layout).rank != 2 or kind_of(layout).axes is None:
        raise LayoutError(f"{layout} is not a thread-value layout", "give it two modes, and strides from axes(n)")
    return layout[0], layout[1]


@operation
def blocked(shape: Shape, threads: int, vector: int = 1, order: Sequence[int] | None = None) -> Layout:
    """Deal runs of `vector` adjacent elements to `threads` threads. `order` lists the axes, fastest first.

    The whole shape is covered, and `.extents` shows any overhang. Spare threads hold copies.
    """
    shape = counts_of("shape", shape)
    order = order_of(order, len(shape))
    (threads,) = counts_of("threads", threads, 1, MOST_THREADS)
    (vector,) = counts_of("vector", vector, 1)
    dealer = Dealer(shape)
    if not shape:
        return dealer.layout([(threads, 0)], [])
    runs = [-(-shape[order[0]] // vector), *(shape[axis] for axis in order[1:])]
    split = _split_threads(runs, threads, fewest=min(runs[0], -(-SHORTEST_ROW // vector), threads))
    run = dealer.take(order[0], vector)
    thread_leaves = [leaf for axis, count in zip(order, split, strict=True) for leaf in dealer.take(axis, count)]
    return dealer.layout([*thread_leaves, (threads // math.prod(split), 0)], run + dealer.finish(order))


def _split_threads(runs: list[int], threads: int, fewest: int) -> list[int]:
    """Threads for each axis: for the fewest values a thread, then the least overhang, then the most on fast axes."""

    @functools.cache
    def best(axis: int, available: int) -> tuple[int, int, list[int]]:
        if axis == len(runs):
            return 1, 1, []
        options = []
        for count in reversed(_divisors(available)):
            if axis or count >= fewest:
                values, covered, split = best(axis + 1, available // count)
                repeats = -(-runs[axis] // count)
                options.append((values * repeats, covered * repeats * count, [count, *split]))
        return min(options, key=lambda option: option[:2])

    return best(0, threads)[2]


def _divisors(n: int) -> list[int]:
    small = [x for x in range(1, math.isqrt(n) + 1) if n % x == 0]
    return sorted({*small, *(n // x for x in small)})


@operation
def blocked_by_warp(
    shape: Shape, values: Shape, lanes: Shape, warps: Shape, order: Sequence[int] | None = None
) -> Layout:
    """Gluon's `BlockedLayout`: for each axis, the values of a thread, the lanes of a warp and the warps."""
    shape = counts_of("shape", shape)
    order = order_of(order, len(shape))
    dealer = Dealer(shape)
    run, within, across = (
        dealer.share(counts_of(name, counts, len(shape), MOST_THREADS), order)
        for name, counts in (("values", values), ("lanes", lanes), ("warps", warps))
    )
    return dealer.layout(within + across, [leaf for leaf in run if not is_zero(leaf[1])] + dealer.finish(order))


@operation
def sliced(layout: Layout, axis: int) -> Layout:
    """The layout left by reducing over `axis`. Threads that differed only along it hold copies; values merge."""
    threads, values = thread_value_modes(layout)
    kind = kind_of(layout)
    axis = plain(axis)
    if not is_static(axis) or not -kind.width <= axis < kind.width:
        raise LayoutError(f"there is no axis {show(axis)}", f"the layout has {kind.width}")
    kept = [other for other in range(kind.width) if other != axis % kind.width]
    result = kind._replace(axes=kind.width - 1)

    def project(mode: Layout) -> list[Leaf]:
        return [(extent, result.stride([kind.split(step)[other] for other in kept])) for extent, step in mode.leaves]

    distinct = [leaf for leaf in project(values) if not is_zero(leaf[1])]
    return with_kind(concat(from_leaves(project(threads)), from_leaves(distinct)), result)
