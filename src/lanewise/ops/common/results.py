"""What an operator's declaration works on: real arrays, or while PyTorch traces, outlines whose sizes may be symbols.

A declaration must not branch on a length, or each length would be compiled anew, and one that depends on data could
not be traced at all. So its checks ask `surely`, and leave what cannot be decided to the real call.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

import lanewise as lw

AnyArray = TypeVar("AnyArray", bound=lw.ArrayLike)
"""An operator returns arrays of the library that it was given."""


@dataclass(frozen=True)
class Outline:
    """An array with no memory."""

    shape: tuple[int, ...]
    dtype: lw.DType
    strides: tuple[int, ...] = ()  # of an argument
    order: Sequence[int] | None = None  # of a result's axes in memory, unless it is row-major

    @property
    def ndim(self) -> int:
        return len(self.shape)


def empty(shape: Sequence[int], dtype: object, *, like: AnyArray, order: Sequence[int] | None = None) -> AnyArray:
    """One of a declaration's results. `order` is as for `lw.empty`."""
    if isinstance(like, Outline):
        return cast(AnyArray, Outline(tuple(shape), cast(lw.DType, dtype), order=order and tuple(order)))
    return cast(AnyArray, lw.empty(shape, dtype, like=cast(lw.Array, like), order=order))


def axis_order(x: lw.ArrayLike) -> list[int]:
    """For a result laid out like `x`: its axes from the largest stride to the smallest, but the last axis last."""
    strides = cast(lw.Array, x).strides
    order: list[int] = []
    for axis in range(x.ndim - 1):
        place = len(order)
        while place and _is_true(strides[axis] > strides[order[place - 1]]) and _is_true(strides[order[place - 1]] > 0):
            place -= 1
        order.insert(place, axis)
    return [*order, x.ndim - 1]


def _is_true(condition: bool) -> bool:
    """With a guard if its symbols have values in this trace, and otherwise false."""
    if isinstance(condition, bool):
        return condition
    return bool(sys.modules["torch"].fx.experimental.symbolic_shapes.guard_or_false(condition))


def surely(condition: bool) -> bool:
    """Whether a condition on sizes holds for every value of their symbols."""
    if isinstance(condition, bool):
        return condition
    return bool(sys.modules["torch"].fx.experimental.symbolic_shapes.statically_known_true(condition))


def at_least(size: int, lowest: int) -> int:
    return max(size, lowest) if isinstance(size, int) else sys.modules["torch"].sym_max(size, lowest)


def at_most(size: int, highest: int) -> int:
    return min(size, highest) if isinstance(size, int) else sys.modules["torch"].sym_min(size, highest)


def round_up(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit


def broadcasts(shape: Sequence[int], to: Sequence[int]) -> bool:
    """Whether it may, for some values of the symbols."""
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and not any(surely(n != 1) and surely(n != wanted) for n, wanted in pairs)


def broadcast_shapes(left: Sequence[int], right: Sequence[int]) -> tuple[int, ...] | None:
    """By NumPy's rule, or None if they do not broadcast."""
    if len(left) == len(right) and all(map(surely, map(operator.eq, left, right))):
        return tuple(right)
    rank = max(len(left), len(right))
    extents = []
    for a, b in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in (left, right)), strict=True):
        if surely(a != 1) and surely(b != 1) and surely(a != b):
            return None
        extents.append(b if surely(a == 1) or surely(b != 1) else a)
    return tuple(extents)
