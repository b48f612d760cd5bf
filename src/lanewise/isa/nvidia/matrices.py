"""What the tensor cores' records share: how they read numbers, descriptors of shared memory, and modifiers."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import DType, e2m1, f32
from lanewise.isa.boxes import RUN, swizzled
from lanewise.isa.record import require, require_one_of

K_BYTES = 32  # of one wgmma or tcgen05 MMA
TF32_BITS = 0xFFFFE000  # of an f32


def numbers(octets: Array, dtype: DType) -> Array:
    """As f32, in which even an integer MMA's results are exact."""
    if dtype is f32:
        return (octets.view(np.uint32) & TF32_BITS).view(np.float32)
    if dtype is e2m1:
        octets = np.stack([octets & 15, octets >> 4], axis=-1).reshape(*octets.shape[:-1], -1)
    return octets.view(dtype.numpy).astype(np.float32)


def _field(descriptor: int, first_bit: int) -> int:
    return (descriptor >> first_bit & 0x3FFF) * RUN


def start_addresses(descriptors: list[int]) -> Array:
    return np.array([_field(descriptor, 0) for descriptor in descriptors])


@functools.lru_cache(maxsize=4096)
def run_offsets(descriptor: int, span: int | None, rows: int, nbytes: int, turned: int) -> Array:
    """Each 16-byte run's offset from the start address: by row and then k, or if turned by k and then row.

    `turned` is the size of an element if the matrix is MN-major, or 0. The two families encode `span` differently.
    """
    start, leading, stride = (_field(descriptor, bit) for bit in (0, 16, 32))
    if turned:
        outer, inner = np.ogrid[: nbytes // turned, : rows * turned : RUN]
        leading, stride = (leading, stride) if span else (stride, leading)
    else:
        outer, inner = np.ogrid[:rows, :nbytes:RUN]
    width = span or RUN
    offsets = outer // 8 * stride + outer % 8 * width + inner // width * leading + inner % width
    found: Array = swizzled(start + offsets.ravel(), span, descriptor >> 49 & 7) - start
    return found


def require_triple(shape: Any) -> None:
    is_shape = isinstance(shape, tuple) and len(shape) == 3 and all(isinstance(n, int) for n in shape)
    require(is_shape, f"shape must be three compile-time integers (M, N, K); found {shape!r}")


def require_flags(atype: DType, **flags: bool) -> None:
    """Those of transposition, negation and saturation."""
    for name, flag in flags.items():
        require_one_of(name, flag, (False, True))
    require(atype.is_float or not (flags["negate_a"] or flags["negate_b"]), "integers cannot be negated")
    require(atype.is_integer or not flags["satfinite"], "satfinite is for integers")
