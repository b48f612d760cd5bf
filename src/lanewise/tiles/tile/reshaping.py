"""Operations that give a tile's elements new indices. No value leaves its thread.

Each takes a distribution and returns a new one, and where it drops values, the positions of those that it keeps.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

from lanewise.ir.source import CompileError
from lanewise.layout import Layout
from lanewise.tiles.distribution import (
    Digit,
    Digits,
    Distribution,
    count,
    cut,
    is_exact,
    merged,
    positions,
    with_places,
)

_CONVERT = "first give it a layout whose digits fit, with lw.convert_layout"


def _through(digits: Digits, axis: int, radix: Sequence[Digit]) -> Digits | None:
    """Read the index along `axis` as a number in `radix`, whose digits say where it goes. None if they do not nest."""
    result: list[Digit] = []
    for digit in digits:
        if digit.axis != axis:
            result.append(digit)
            continue
        old_start = digit.step
        old_end = digit.step * digit.extent
        for new_start, new in with_places(radix):
            new_end = new_start * new.extent
            start = max(old_start, new_start)  # of the place values that the two digits share
            end = min(old_end, new_end)
            if start >= end:
                continue
            if start % new_start or start % old_start or end % start or old_end % end or new_end % end:
                return None
            result.append(Digit(end // start, new.axis, start // new_start * new.step))
    return tuple(result)


def _reindexed(old: Distribution, axis: int, radix: Sequence[Digit], shape: tuple[int, ...]) -> Distribution | None:
    threads = _through(old.threads, axis, radix)
    values = _through(old.values, axis, radix)
    if threads is None or values is None:
        return None
    return Distribution(threads, values, shape)


def _long_axes(shape: Sequence[int]) -> list[int]:
    return [axis for axis, size in enumerate(shape) if size > 1]


def _flattened(old: Distribution) -> Distribution:
    """As one axis, in row-major order."""
    strides = [math.prod(old.shape[axis + 1 :]) for axis in range(old.ndim)]

    def flat(digit: Digit) -> Digit:
        return digit if digit.axis is None else Digit(digit.extent, 0, digit.step * strides[digit.axis])

    return Distribution(tuple(map(flat, old.threads)), tuple(map(flat, old.values)), (math.prod(old.shape),))


def reshape(old: Distribution, shape: tuple[int, ...]) -> Distribution:
    old_sizes = [old.shape[axis] for axis in _long_axes(old.extents)]
    new_sizes = [size for size in shape if size > 1]
    if old_sizes == new_sizes:  # only axes of 1 come and go
        new_axis = dict(zip(_long_axes(old.shape), _long_axes(shape), strict=True))
        return old.relabelled([new_axis.get(axis) for axis in range(old.ndim)], shape)
    if old.extents != old.shape:
        raise CompileError(f"a tile with {old} overhangs, so it cannot be reshaped", _CONVERT)
    row_major = [Digit(shape[axis], axis, 1) for axis in reversed(range(len(shape)))]
    new = _reindexed(_flattened(old), 0, row_major, shape)
    if new is None:
        raise CompileError(f"a tile with {old} has no layout in the shape {shape}", _CONVERT)
    return new


def _permutation_digits(order: Layout) -> Digits:
    leaves = order.leaves if isinstance(order, Layout) else ()
    is_static = all(isinstance(extent, int) and type(stride) is int for extent, stride in leaves)
    if leaves and is_static:
        digits = tuple(Digit(extent, 0, stride) for extent, stride in leaves)
        if is_exact(Distribution((), digits, (count(digits),))):
            return digits
    shown = order if isinstance(order, Layout) else repr(order)
    raise CompileError(
        f"take needs a layout that permutes its indices; found {shown}", "for a tile of them, use gather"
    )


def take(old: Distribution, order: Layout, axis: int) -> Distribution:
    """Element `i` along the axis becomes the one that was `order(i)`."""
    digits = _permutation_digits(order)
    if old.shape[axis] % order.size:
        raise CompileError(f"the order {order} has {order.size} places, which do not divide axis {axis} of {old}")
    by_old_index = sorted(with_places(digits), key=lambda placed: placed[1].step)
    inverse = [Digit(digit.extent, axis, place) for place, digit in by_old_index]
    repeats, remainder = divmod(old.extents[axis], order.size)
    radix = merged([*inverse, Digit(repeats, axis, order.size)])
    new = _reindexed(old, axis, radix, old.shape)
    if new is None or remainder:
        raise CompileError(f"a tile with {old} has no layout in the order {order}", _CONVERT)
    return new


def _cut_at_windows(values: Digits, shape: Sequence[int]) -> list[Digit]:
    """Each digit that passes the end of a window of `shape` as two, where it divides there."""
    pieces: list[Digit] = []
    for digit in values:
        if digit.axis is not None:
            low, remainder = divmod(shape[digit.axis], digit.step)
            if low and not remainder and digit.extent % low == 0:
                pieces += cut(digit, low)
                continue
        pieces.append(digit)
    return [digit for digit in pieces if digit.extent > 1]


def window(old: Distribution, shape: Sequence[int], index: Sequence[int]) -> tuple[Distribution, list[int]]:
    """A window that lies in every thread's own registers."""
    starts = [i * size for i, size in zip(index, shape, strict=True)]
    if not all(0 <= start < whole for start, whole in zip(starts, old.shape, strict=True)):
        raise CompileError(f"a tile of shape {old.shape} has no window {tuple(index)} of shape {tuple(shape)}")

    def is_outer(digit: Digit) -> bool:
        """Whether it moves from one window to another."""
        if digit.axis is None:
            return False
        size = shape[digit.axis]
        return size < old.shape[digit.axis] and size < digit.step * digit.extent

    misfit = f"windows of shape {tuple(shape)} do not lie in each thread's own registers"
    if any(map(is_outer, old.threads)):
        raise CompileError(f"{misfit} under {old}", _CONVERT)
    values = _cut_at_windows(old.values, shape)
    first_register = 0
    for place, digit in with_places(values):
        if digit.axis is not None and is_outer(digit):
            if digit.step % shape[digit.axis]:
                raise CompileError(f"{misfit} under {old}", _CONVERT)
            first_register += starts[digit.axis] // digit.step % digit.extent * place

    inner_values = tuple(digit for digit in values if not is_outer(digit))
    sizes = tuple(min(size, whole - start) for size, whole, start in zip(shape, old.shape, starts, strict=True))
    offsets = positions(values, [not is_outer(digit) for digit in values])
    return Distribution(old.threads, inner_values, sizes), [first_register + offset for offset in offsets]


def subdivided(old: Distribution, parts: int) -> Distribution:
    """With each element cut into so many along the last axis, which are adjacent values."""
    last = old.ndim - 1

    def stretched(digits: Digits) -> Digits:
        return tuple(digit._replace(step=digit.step * parts) if digit.axis == last else digit for digit in digits)

    if parts == 1:
        return old
    values = merged((Digit(parts, last, 1), *stretched(old.values)))
    return replace(old, threads=stretched(old.threads), values=values, shape=(*old.shape[:-1], old.shape[-1] * parts))


def prefix(old: Distribution, axis: int, size: int) -> tuple[Distribution, list[int]]:
    """The first `size` elements along an axis. What is left of the rest overhangs."""
    values = list(old.values)
    coarsest_first = sorted(old.digits_along(axis), key=lambda digit: -digit.step)
    for digit in itertools.takewhile(lambda digit: digit in old.values, coarsest_first):
        needed = min(-(-size // digit.step), digit.extent)
        values[old.values.index(digit)] = digit._replace(extent=needed)
        if needed > 1:
            break
    steps = [
        range(0, place * new.extent, place) for (place, _), new in zip(with_places(old.values), values, strict=True)
    ]
    picks = [sum(choice) for choice in itertools.product(*reversed(steps))]
    shape = (*old.shape[:axis], size, *old.shape[axis + 1 :])
    return Distribution(old.threads, tuple(values), shape), picks


def joined(old: Distribution) -> Distribution:
    """With a last axis of 2, whose elements are adjacent values."""
    pair = Digit(2, old.ndim, 1)
    return replace(old, values=(pair, *old.values), shape=(*old.shape, 2))
