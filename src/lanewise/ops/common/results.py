"""What an operator's declaration works on: real arrays, or while PyTorch traces, outlines whose sizes may be symbols.

A declaration must not branch on a length, or each length would be compiled anew, and one that depends on data could
not be traced at all. So its checks ask `surely`, and leave what cannot be decided to the real call.
"""

from __future__ import annotations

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

    @property
    def ndim(self) -> int:
        return len(self.shape)


def empty(shape: Sequence[int], dtype: object, *, like: AnyArray) -> AnyArray:
    """One of a declaration's results."""
    if isinstance(like, Outline):
        return cast(AnyArray, Outline(tuple(shape), cast(lw.DType, dtype)))
    return cast(AnyArray, lw.empty(shape, dtype, like=cast(lw.Array, like)))


def surely(condition: bool) -> bool:
    """Whether a condition on sizes holds for every value of their symbols."""
    if isinstance(condition, bool):
        return condition
    return bool(sys.modules["torch"].fx.experimental.symbolic_shapes.statically_known_true(condition))


def at_least(size: int, lowest: int) -> int:
    return max(size, lowest) if isinstance(size, int) else sys.modules["torch"].sym_max(size, lowest)


def round_up(size: int, unit: int) -> int:
    return (size + unit - 1) // unit * unit


def broadcast_shapes(left: Sequence[int], right: Sequence[int]) -> tuple[int, ...] | None:
    """By NumPy's rule, or None if they do not broadcast."""
    rank = max(len(left), len(right))
    extents = []
    for a, b in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in (left, right)), strict=True):
        if surely(a != 1) and surely(b != 1) and surely(a != b):
            return None
        extents.append(b if surely(a == 1) or surely(b != 1) else a)
    return tuple(extents)
