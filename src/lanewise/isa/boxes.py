"""Where the bytes of a tensor map's box lie, in the array and in shared memory.

A box moves in runs of 16 bytes, numbered in row-major order. In shared memory its rows follow one another, each padded
to the swizzle's span if it is narrower, and then every run's address is swizzled.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import DType
from lanewise.isa.machine import Cells

RUN = 16
NAN_FILL = np.full(RUN // 2, 0x7FF7, "<u2").view(np.uint8)  # a NaN in f16, bf16, f32 and f64 alike


class MapType(NamedTuple):
    """What code is specialised on of a tensor map. Axes are in the array's order, and count elements."""

    dtype: DType
    box: tuple[int, ...]
    element_strides: tuple[int, ...]
    swizzle: int | None
    interleave: int | None
    nan_fill: bool

    @property
    def unit(self) -> int:
        """The elements that the hardware counts as one along the last axis."""
        return self.interleave // self.dtype.itemsize if self.interleave else 1

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the elements that are moved: those of the box that the element strides pick."""
        units = (*self.box[:-1], self.box[-1] // self.unit)
        *outer, inner = (-(-n // step) for n, step in zip(units, self.element_strides, strict=True))
        return (*outer, inner * self.unit)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def piece(self) -> MapType:
        """What one instruction moves. A box that is wider than its swizzle goes as matrices of the swizzle's width."""
        width = (self.swizzle or 0) // self.dtype.itemsize
        if not width or self.interleave or not self.box or self.box[-1] <= width or self.box[-1] % width:
            return self
        outer = self.box[:-1]
        row_axis = max((axis for axis, n in enumerate(outer) if n > max(self.element_strides[axis], 1)), default=0)
        return self._replace(box=(*(min(n, 1) for n in outer[:row_axis]), *outer[row_axis:], width))

    @property
    def pitch(self) -> int:
        """The bytes from one row to the next in shared memory."""
        return self.swizzle if self.swizzle and not self.interleave else self.shape[-1] * self.dtype.itemsize

    @property
    def shared_bytes(self) -> int:
        return math.prod(self.shape[:-1]) * self.pitch


def swizzled(address: Any, span: int | None, first_row: int = 0) -> Any:
    """Where a byte of shared memory goes, in a pattern that starts at the 128-byte row `first_row`."""
    return address ^ (((address >> 7) - first_row & span // RUN - 1) << 4) if span else address


@functools.lru_cache(maxsize=256)
def _runs(kind: MapType) -> tuple[Array, Array]:
    """Each run's first element in the box, shaped [axes, runs], and its unswizzled offset in shared memory."""
    *outer, inner = kind.shape
    columns = np.arange(0, inner, RUN // kind.dtype.itemsize)
    steps = [np.arange(n) * step for n, step in zip(outer, kind.element_strides, strict=False)]
    steps.append(columns // kind.unit * kind.element_strides[-1] * kind.unit + columns % kind.unit)
    offsets = np.arange(math.prod(outer))[:, None] * kind.pitch + columns * kind.dtype.itemsize
    return np.stack([axis.ravel() for axis in np.meshgrid(*steps, indexing="ij")]), offsets.ravel()


def shared_offsets(kind: MapType, cells: Cells) -> Any:
    """Each run's offset from the shared operand, shaped [lanes, runs]."""
    start = cells.address[:, None]
    return swizzled(start + _runs(kind)[1], kind.swizzle) - start


class Geometry(NamedTuple):
    """The array that each lane's map describes."""

    origin: Array  # bytes from the operand to its first element
    extents: Array  # shaped [lanes, axes]
    strides: Array  # the same, in bytes


def inside(kind: MapType, tensor_map: Cells, geometry: Geometry, start: Array) -> Iterator[tuple[Array, int, Cells]]:
    """The runs that are in the array, by length: a mask shaped [lanes, runs], the bytes of each, and their cells.

    `start` is each lane's first element, shaped [lanes, axes]. Only the array's last axis can cut a run short.
    """
    origin, extents, strides = geometry
    steps = _runs(kind)[0]
    index = start[:, :, None] + steps
    offsets = origin[:, None] + (index * strides[:, :, None]).sum(axis=1)
    if start.min() >= 0 and (start + kind.box <= extents).all():
        yield np.ones(offsets.shape, bool), RUN, tensor_map.runs(offsets, RUN)
        return
    left = extents[:, :, None] - index
    lengths = np.minimum(left[:, -1] * kind.dtype.itemsize, RUN) * ((index >= 0) & (left > 0)).all(axis=1)
    for length in np.unique(lengths[lengths > 0]).tolist():
        yield lengths == length, length, tensor_map.runs(offsets, length, lengths == length)
