"""Operations that give a tile's elements new indices. No value leaves its thread.

Each takes a spread and returns a new one, and where it drops values, the positions of those that it keeps.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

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
    found: list[Digit] = []
    for digit in digits:
        if digit.axis != axis:
            found.append(digit)
            continue
        low = digit.step
        high = digit.step * digit.extent
        for place, (extent, new_axis, step) in with_places(radix):
            start = max(low, place)
            end = min(high, place * extent)
            if start < end:
                if start % place or start % low or end % start or high % end or place * extent % end:
                    return None
                found.append(Digit(end // start, new_axis, start // place * step))
    return tuple(found)


def _reindexed(spread: Distribution, axis: int, radix: Sequence[Digit], shape: tuple[int, ...]) -> Distribution | None:
    threads, values = (_through(digits, axis, radix) for digits in (spread.threads, spread.values))
    return None if threads is None or values is None else Distribution(threads, values, shape)


def reshape(spread: Distribution, shape: tuple[int, ...]) -> Distribution:
    old, new = ([axis for axis, n in enumerate(sizes) if n > 1] for sizes in (spread.shape, shape))
    padded = [axis for axis, n in enumerate(spread.extents) if n > 1]
    if [spread.shape[axis] for axis in padded] == [shape[axis] for axis in new]:  # only axes of 1 come and go
        return spread.relabelled([dict(zip(old, new, strict=True)).get(axis) for axis in range(spread.ndim)], shape)
    if spread.extents != spread.shape:
        raise CompileError(f"a tile with {spread} overhangs, so it cannot be reshaped", _CONVERT)

    def flat(digits: Digits) -> Digits:
        weights = [math.prod(spread.shape[axis + 1 :]) for axis in range(spread.ndim)]
        return tuple(d if d.axis is None else Digit(d.extent, 0, d.step * weights[d.axis]) for d in digits)

    line = Distribution(flat(spread.threads), flat(spread.values), (math.prod(shape),))
    found = _reindexed(line, 0, [Digit(shape[axis], axis, 1) for axis in reversed(range(len(shape)))], shape)
    if found is None:
        raise CompileError(f"a tile with {spread} has no layout in the shape {shape}", _CONVERT)
    return found


def take(spread: Distribution, order: Any, axis: int) -> Distribution:
    """Element `i` along the axis becomes the one that was `order(i)`."""
    leaves = order.leaves if isinstance(order, Layout) else ()
    moves = with_places([Digit(n, 0, stride) for n, stride in leaves if isinstance(n, int) and type(stride) is int])
    digits = tuple(digit for _, digit in moves)
    if not leaves or len(moves) != len(leaves) or not is_exact(Distribution((), digits, (count(digits),))):
        raise CompileError(f"take needs a layout that permutes its indices; found {order}")
    extent = spread.extents[axis]
    if spread.shape[axis] % order.size:
        raise CompileError(f"the order {order} has {order.size} places, which do not divide axis {axis} of {spread}")
    inverse = [Digit(digit.extent, axis, place) for place, digit in sorted(moves, key=lambda move: move[1].step)]
    found = _reindexed(spread, axis, merged([*inverse, Digit(extent // order.size, axis, order.size)]), spread.shape)
    if found is None or extent % order.size:
        raise CompileError(f"a tile with {spread} has no layout in the order {order}", _CONVERT)
    return found


def window(spread: Distribution, shape: Sequence[int], index: Sequence[int]) -> tuple[Distribution, list[int]]:
    """A window that lies in every thread's own registers."""
    if not all(0 <= i * n < whole for i, n, whole in zip(index, shape, spread.shape, strict=True)):
        raise CompileError(f"a tile of shape {spread.shape} has no window {tuple(index)} of shape {tuple(shape)}")

    def is_outer(digit: Digit) -> bool:
        return digit.axis is not None and digit.step * digit.extent > shape[digit.axis] < spread.shape[digit.axis]

    values: list[Digit] = []
    for digit in spread.values:
        low, rest = divmod(shape[digit.axis], digit.step) if digit.axis is not None else (0, 0)
        values += cut(digit, low) if low and not rest and digit.extent % low == 0 else [digit]
    values = [digit for digit in values if digit.extent > 1]
    outer = [(place, digit) for place, digit in with_places(values) if is_outer(digit)]
    if any(map(is_outer, spread.threads)) or any(digit.step % shape[digit.axis or 0] for _, digit in outer):
        raise CompileError(
            f"windows of shape {tuple(shape)} do not lie in each thread's own registers under {spread}", _CONVERT
        )
    starts = [i * n for i, n in zip(index, shape, strict=True)]
    first = sum(starts[digit.axis or 0] // digit.step % digit.extent * place for place, digit in outer)
    inner = [not is_outer(digit) for digit in values]
    sizes = tuple(min(n, whole - start) for n, whole, start in zip(shape, spread.shape, starts, strict=True))
    kept = Distribution(spread.threads, tuple(digit for digit in values if not is_outer(digit)), sizes)
    return kept, [first + position for position in positions(values, inner)]


def joined(spread: Distribution) -> Distribution:
    """With a last axis of 2, whose elements are adjacent values."""
    return replace(spread, values=(Digit(2, spread.ndim, 1), *spread.values), shape=(*spread.shape, 2))
