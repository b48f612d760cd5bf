"""The shapes and strides of an array's views. NumPy cannot work these out for us: it would read a GPU's memory."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from types import EllipsisType
from typing import SupportsIndex

from numpy.lib.array_utils import normalize_axis_tuple

Extents = tuple[int, ...]
Index = SupportsIndex | slice | EllipsisType | None


Geometry = tuple[Extents, Extents, int]  # the shape, the strides, and the first element's offset in elements


def row_major(shape: Sequence[int]) -> Extents:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


@functools.lru_cache(maxsize=1024)
def dense(shape: Extents, order: Sequence[int] | None) -> tuple[Extents, int]:
    """The strides that PyTorch gives a new array whose axes lie in this order, and its size."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(order or range(len(shape))):
        strides[axis] = step
        step *= shape[axis] or 1
    return tuple(strides), math.prod(shape)


def _spelled_out(index: Sequence[Index], rank: int) -> Sequence[Index]:
    """With a whole slice for each axis that `...` passes over."""
    gaps = [i for i, part in enumerate(index) if part is ...]
    unnamed = rank - len([part for part in index if part is not None]) + len(gaps)
    if unnamed < 0 or len(gaps) > 1:
        raise IndexError(f"an array of {rank} axes cannot take the index {tuple(index)}")
    return [*index[: gaps[0]], *[slice(None)] * unnamed, *index[gaps[0] + 1 :]] if gaps else index


def indexed(shape: Extents, strides: Extents, index: Sequence[Index]) -> Geometry:
    if not index:
        return shape, strides, 0
    extents = []
    steps = []
    axis = offset = 0
    for part in _spelled_out(index, len(shape)):
        if part is None:
            extents.append(1)
            steps.append(0)
            continue
        extent = shape[axis]
        stride = strides[axis]
        axis += 1
        if isinstance(part, slice):
            chosen = range(extent)[part]
            extents.append(len(chosen))
            steps.append(stride * chosen.step)
            offset += chosen.start * stride if chosen else 0
        elif isinstance(part, bool) or not hasattr(part, "__index__"):
            raise TypeError(f"an lw.Array is indexed by integers, slices, None and ...; found a {type(part).__name__}")
        elif -extent <= (place := operator.index(part)) < extent:
            offset += place % extent * stride
        else:
            raise IndexError(f"index {place} is outside an axis of {extent} elements")
    return (*extents, *shape[axis:]), (*steps, *strides[axis:]), offset if all(shape) else 0


def permuted(shape: Extents, strides: Extents, axes: Sequence[int]) -> Geometry:
    order = normalize_axis_tuple(axes, len(shape))
    if len(order) != len(shape):
        raise ValueError(f"permute needs each of the {len(shape)} axes once; found {tuple(axes)}")
    return tuple([shape[axis] for axis in order]), tuple([strides[axis] for axis in order]), 0


def broadcast(shape: Extents, strides: Extents, wanted: Extents) -> Geometry:
    if wanted == shape:
        return shape, strides, 0
    new = len(wanted) - len(shape)
    if new < 0 or min(wanted, default=0) < 0 or any(n not in (1, m) for n, m in zip(shape, wanted[new:], strict=True)):
        raise ValueError(f"shape {shape} cannot be broadcast to {wanted}")
    own = (stride if n == m else 0 for n, m, stride in zip(shape, wanted[new:], strides, strict=True))
    return wanted, (*[0] * new, *own), 0


def _inferred(shape: Extents, wanted: Extents) -> Extents:
    size = math.prod(shape)
    if math.prod(wanted) == size and min(wanted, default=0) >= 0:
        return wanted
    known = math.prod(n for n in wanted if n != -1)
    found = tuple(size // known if n == -1 and known else n for n in wanted)
    if wanted.count(-1) > 1 or min(found, default=0) < 0 or math.prod(found) != size:
        raise ValueError(f"shape {shape} cannot be reshaped to {wanted}")
    return found


@functools.lru_cache(maxsize=1024)
def reshaped(shape: Extents, strides: Extents, wanted: Extents) -> Geometry:
    """From the last axis on, each new axis takes its elements from a stretch of evenly spaced ones."""
    wanted = _inferred(shape, wanted)
    if not all(wanted):
        return wanted, row_major(wanted), 0
    old = [(n, stride) for n, stride in zip(shape, strides, strict=True) if n > 1]
    left = 1  # elements in the stretch
    step = 1  # between them
    found: list[int] = []
    for n in reversed(wanted):
        while left % n:
            extent, stride = old.pop()
            if left > 1 and stride != left * step:
                raise ValueError(f"shape {shape} with strides {strides} cannot be viewed as {wanted} without a copy")
            step = step if left > 1 else stride
            left *= extent
        found.insert(0, step)
        left //= n
        step *= n
    return wanted, tuple(found), 0
