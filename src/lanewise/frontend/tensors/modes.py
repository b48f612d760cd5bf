"""The arithmetic of views: what indexing, slicing and partitioning do to the modes of a layout.

Every `t[i]` comes through here, so a mode is a bare tuple of leaves, and becomes a `Layout` only for the algebra.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

from lanewise.frontend.scalars.values import Value, coerce, fold_constant, known, lift, wrap
from lanewise.frontend.tensors.slices import as_index
from lanewise.frontend.trace import builder
from lanewise.ir.builder import unrefined
from lanewise.ir.source import CompileError
from lanewise.ir.types import i32, i64
from lanewise.layout import Layout, LayoutError, Step, composition

Mode = tuple[tuple[Any, Any], ...]  # each (extent, stride), fastest first
Modes = tuple[Mode, ...]
Terms = list[tuple[Any, Any]]  # each (index, stride)


class NoStridesError(CompileError):
    """The part that was asked for lies across the pieces of an axis, so no layout gives its offsets."""


def tidy(leaves: Iterable[tuple[Any, Any]]) -> Mode:
    """Without leaves of extent 1. A mode of one index keeps its first stride, for a window that overhangs it."""
    leaves = tuple(leaves)
    return tuple(leaf for leaf in leaves if known(leaf[0]) != 1) or leaves[:1] or ((1, 0),)


def flat(shape: Iterable[Any], strides: Iterable[Any]) -> Modes:
    return tuple((leaf,) for leaf in zip(shape, strides, strict=True))


def of_layout(layout: Layout) -> Modes:
    return tuple(tidy(mode.leaves) for mode in layout.modes)


def _nest(mode: Mode) -> tuple[Any, ...]:
    return mode[0] if len(mode) == 1 else tuple(zip(*mode, strict=True))


def as_layout(modes: Sequence[Mode]) -> Layout:
    nests = [_nest(mode) for mode in modes]
    return Layout(tuple(shape for shape, _ in nests), tuple(stride for _, stride in nests))


def size(mode: Mode) -> Any:
    return mode[0][0] if len(mode) == 1 else math.prod(extent for extent, _ in mode)


def shown(shape: Iterable[Any]) -> str:
    return ", ".join(str(n) if isinstance(n, int) else "?" for n in shape)


def same(a: Any, b: Any) -> bool:
    """Whether two extents are proven equal."""
    if known(a) is None and known(b) is None:
        return unrefined(a._node) is unrefined(b._node)
    return known(a) == known(b)


def product(index: Any, stride: Any) -> Any:
    """An index that is masked off may lie far outside, so a product with a run-time stride is allowed to wrap."""
    if not isinstance(stride, Value):
        return index if stride == 1 else index * stride
    if isinstance(index, int) and index in (0, 1):
        return stride if index else 0
    wide = i64 if i64 in (stride.dtype, lift(index).dtype) else i32
    return fold_constant(wrap(builder().wrapping_product(coerce(index, wide), coerce(stride, wide))))


def total(terms: Terms) -> Any:
    parts = [product(index, stride) for index, stride in terms if known(stride) != 0 and known(index) != 0]
    return sum(parts[1:], parts[0]) if parts else 0


def digits(mode: Mode, index: Any) -> Terms:
    """An index in the mixed radix of a mode's leaves. The last digit is not reduced, so it may overhang."""
    terms = []
    for extent, stride in mode[:-1]:
        terms.append((fold_constant(index % extent), stride))
        index = fold_constant(index // extent)
    return [*terms, (index, mode[-1][1])]


def _divides(n: int, x: Any) -> bool:
    return known(x % n) == 0


def window(mode: Mode, start: Any, count: Any, step: int, aligned: bool = False) -> Mode:
    """The mode of `count` indices from `start`. With `aligned`, the start is known to be a multiple of the count."""
    if len(mode) == 1 or known(count) == 0:
        return ((count, product(step, mode[0][1])),)
    kept: list[tuple[Any, Any]] = []
    period = 1
    left = count
    is_adjacent = step == 1 or known(count) == 1
    for position, (extent, stride) in enumerate(mode):
        if position == len(mode) - 1:
            return tidy([*kept, (left, stride)])
        if not isinstance(left, int) or not isinstance(extent, int):
            break
        within = known(start // period % extent)
        if within is not None and 0 <= within + (left - 1) * step < extent and (is_adjacent or not kept):
            return tidy([*kept, (left, product(step, stride))])
        if not is_adjacent:
            break
        if extent % left == 0 and (aligned or _divides(left * period, start)):
            return tidy([*kept, (left, stride)])
        period *= extent
        if left % extent or not (aligned or _divides(period, start)):
            break
        kept.append((extent, stride))
        left //= extent
    raise NoStridesError(
        f"this slice cuts across the pieces of an axis whose layout is {Layout(*_nest(mode))}",
        "take adjacent elements, starting on a multiple of their number, which divides or is a multiple of "
        f"{mode[0][0]}",
    )


def expand(index: tuple[Any, ...], view: Any) -> tuple[Any, ...]:
    """An index with an item for every axis, and no `...`."""
    given = sum(item is not None and item is not ... for item in index)
    dots = [position for position, item in enumerate(index) if item is ...]
    if given > view.ndim or len(dots) > 1:
        raise CompileError(f"too many indices for {view!r}")
    at = dots[0] if dots else len(index)
    return (*index[:at], *[slice(None)] * (view.ndim - given), *index[at + 1 :])


def axis_number(axis: Any, ndim: int) -> int:
    if not -ndim <= operator.index(axis) < ndim:
        raise CompileError(f"there is no axis {axis} among {ndim}")
    return operator.index(axis) % ndim


def permutation(order: Sequence[Any], ndim: int) -> list[int]:
    order = order[0] if len(order) == 1 and isinstance(order[0], tuple | list) else order
    axes = [axis_number(axis, ndim) for axis in order]
    if sorted(axes) != list(range(ndim)):
        raise CompileError(f"expected each of the {ndim} axes once; found {tuple(order)}")
    return axes


def complete(given: tuple[Any, ...], count: Any, subject: Any) -> tuple[Any, ...]:
    """A shape of `count` elements, with any -1 worked out."""
    shape = tuple(fold_constant(as_index(n)) for n in given)
    others = [n for n in shape if known(n) != -1]
    if len(others) == len(shape) - 1 and known(rest := math.prod(others)) != 0:
        shape = tuple(fold_constant(count // rest) if known(n) == -1 else n for n in shape)
    fits = lift(math.prod(shape)) == count
    if known(fits) == 0 or any(isinstance(n, int) and n < 0 for n in shape):
        raise CompileError(f"cannot reshape {subject!r} to {given}")
    builder().check(fits._node, "out-of-bounds", "the new shape does not have {} elements", lift(count)._node)
    return shape


def reshaped(modes: Modes, shape: tuple[Any, ...]) -> Modes:
    """Axes that keep their extents at either end keep their modes, so those may have any strides."""
    if modes and shape and same(size(modes[0]), shape[0]):
        return (modes[0], *reshaped(modes[1:], shape[1:]))
    if modes and shape and same(size(modes[-1]), shape[-1]):
        return (*reshaped(modes[:-1], shape[:-1]), modes[-1])
    line = tidy(leaf for mode in reversed(modes) for leaf in mode)
    steps = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    if len(line) == 1:
        return flat(shape, (product(step, line[0][1]) for step in steps))
    try:
        return of_layout(composition(Layout(*_nest(line)), Layout(shape, steps)))
    except LayoutError:
        raise CompileError(
            f"no strides give the shape ({shown(shape)}) to axes whose layout is {as_layout(modes)}",
            "reshape never copies: split one axis, or merge axes on the host or in a window taken with .tile",
        ) from None


# Thread-value layouts. Here each stride of one is a tuple, with a number for each axis.


def thread_and_value(layout: Any, view: Any) -> tuple[Mode, Modes]:
    """The thread mode of a layout that counts along the view's axes, and the modes within its value mode."""
    if not isinstance(layout, Layout) or layout.rank != 2:
        raise CompileError(f"expected a layout of two modes, (thread, value); found {layout}")

    def counting(mode: Layout) -> Mode:
        leaves = []
        for extent, stride in mode.leaves:
            is_zero = isinstance(stride, int) and not stride
            steps = tuple(stride) if isinstance(stride, Step) else (stride,) * (view.ndim if is_zero else 1)
            if len(steps) != view.ndim:
                raise CompileError(
                    f"the layout {layout} does not count along the {view.ndim} axes of {view!r}",
                    f"write its strides with lanewise.layout.axes({view.ndim}), or make it with blocked",
                )
            if not all(isinstance(n, int) and n >= 0 for n in (extent, *steps)):
                raise CompileError(f"the layout {layout} needs compile-time strides that add and are not negative")
            leaves.append((extent, steps))
        return tuple(leaves) or ((1, (0,) * view.ndim),)

    return counting(layout[0]), tuple(map(counting, layout[1].modes))


def reach(modes: Modes, ndim: int) -> tuple[int, ...]:
    return tuple(1 + sum((n - 1) * steps[axis] for mode in modes for n, steps in mode) for axis in range(ndim))


def coordinates(threads: Mode, rank: Any, ndim: int) -> list[Any]:
    terms = digits(threads, rank)
    return [total([(digit, steps[axis]) for digit, steps in terms]) for axis in range(ndim)]


def shares(own: Modes, threads: Mode, values: Modes) -> Modes:
    """The modes of one thread's values in a view with the modes `own`."""
    if all(len(mode) == 1 for mode in own):
        strides = [mode[0][1] for mode in own]
        return tuple(tidy((n, total(list(zip(steps, strides, strict=True)))) for n, steps in mode) for mode in values)
    memory = as_layout(own)
    counting = as_layout([tuple((n, Step(steps)) for n, steps in mode) for mode in (threads, *values)])
    try:
        return of_layout(composition(memory, counting))[1:]  # with the threads, so that their sum is seen not to carry
    except LayoutError:
        raise NoStridesError(
            f"a thread's share under {counting} has no strides in a view whose layout is {memory}",
            "use a layout whose runs divide the pieces of the view's axes, or take one piece at a time with .tile",
        ) from None
