"""A grid, a block or a cluster, as users write it."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Sequence
from typing import SupportsIndex

from lanewise.ir.nodes import Dim3

Shape = SupportsIndex | Sequence[SupportsIndex]  # along x, or along up to three axes


def dim3(name: str, value: object, lowest: int, limits: Dim3) -> Dim3:
    if type(value) is int and lowest <= value <= limits[0]:
        return value, 1, 1
    try:
        sizes = [operator.index(n) for n in (value if isinstance(value, tuple | list) else (value,))]
    except TypeError:
        sizes = []
    if not 1 <= len(sizes) <= 3:
        raise TypeError(f"{name} must be an integer or a tuple of up to three; found {value!r}")
    x, y, z = (*sizes, 1, 1)[:3]
    for axis, size, limit in zip("xyz", (x, y, z), limits, strict=True):
        if not lowest <= size <= limit:
            raise ValueError(f"{name}.{axis} is {size}; it must be at least {lowest}, and the limit is {limit}")
    return x, y, z


def is_integers(shape: object) -> bool:
    return all(map(is_integers, shape)) if isinstance(shape, tuple) else isinstance(shape, numbers.Integral)
