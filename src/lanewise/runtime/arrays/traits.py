"""What a launch needs of an array's layout. A new shape changes few of an operator's arrays, so it is cached."""

from __future__ import annotations

import functools
from typing import NamedTuple

from lanewise.frontend.tracer.entry import NARROW_LIMIT, TensorType
from lanewise.ir.types import DType

WIDEST = 16  # bytes in one access


class Traits(NamedTuple):
    reach: tuple[int, int]  # in bytes from the first element: to the lowest byte, and past the highest
    sizes: tuple[int, ...]  # the extents and strides that a kernel is passed
    is_huge: bool
    aligned_type: TensorType  # if the address is a multiple of `WIDEST`
    kind: str  # those two, which select the code. A string hashes fastest.


@functools.cache
def _selection(is_huge: bool, dtype: DType, row_align: int, *stride_aligns: int) -> tuple[bool, TensorType, str]:
    aligned_type = TensorType(dtype, WIDEST, row_align, stride_aligns)
    return is_huge, aligned_type, repr((is_huge, aligned_type))


@functools.lru_cache(maxsize=1024)
def of(dtype: DType, shape: tuple[int, ...], strides: tuple[int, ...]) -> Traits:
    itemsize = dtype.itemsize
    unit = WIDEST // itemsize
    sizes = [*shape]
    aligns = []
    below = above = 0
    size = 1
    for n, stride in zip(shape, strides, strict=True):
        size *= n
        if stride < 0:
            below += (n - 1) * stride
        else:
            above += (n - 1) * stride
        if stride != 1:
            sizes.append(stride)
        aligns.append(0 if stride == 1 else 1 if stride % unit else unit)
    below, end = (below, above + 1) if size else (0, 0)
    is_huge = max(end - below, size, *map(abs, sizes)) >= NARROW_LIMIT
    row_align = 1 if (shape[-1] if shape else 1) % unit else unit
    return Traits((below * itemsize, end * itemsize), tuple(sizes), *_selection(is_huge, dtype, row_align, *aligns))
