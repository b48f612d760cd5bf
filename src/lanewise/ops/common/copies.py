"""Copies of arrays into the form that TMA and `cp.async` read: rows of adjacent elements that start on 16 bytes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import lanewise as lw
from lanewise.layout import blocked

UNIT = 16  # bytes
_COPY_TILE = (64, 64)
_COPY_THREADS = 256


@lw.kernel
def copy_matrices(src: lw.Tensor, dst: lw.Tensor, *, TRANSPOSES: lw.Const) -> None:
    """`dst[...] = src` for any strides. Where their adjacent axes differ, tiles turn over in shared memory."""
    rest, n = divmod(lw.block_idx.x, lw.cdiv(src.shape[-1], _COPY_TILE[1]))
    batch, m = divmod(rest, lw.cdiv(src.shape[-2], _COPY_TILE[0]))
    for extent in src.shape[:-2]:
        src = src[batch % extent]
        dst = dst[batch % extent]
        batch = batch // extent
    as_in_memory = blocked(_COPY_TILE, lw.block.size, order=(0, 1) if TRANSPOSES else (1, 0))
    tile = lw.block.load(src.tile(_COPY_TILE, (m, n)), as_in_memory)
    if TRANSPOSES:
        scratch = lw.shared(src.dtype, _COPY_TILE)
        tile = lw.convert_layout(tile, blocked(_COPY_TILE, lw.block.size, vector=4), scratch=scratch)
    tile.store(dst.tile(_COPY_TILE, (m, n)))


def is_column_major(x: lw.Array) -> bool:
    return abs(x.strides[-2]) < abs(x.strides[-1])


def copy(src: lw.Array, dst: lw.Array) -> None:
    *batch, rows, columns = src.shape
    grid = math.prod(batch) * lw.cdiv(rows, _COPY_TILE[0]) * lw.cdiv(columns, _COPY_TILE[1])
    copy_matrices[grid, _COPY_THREADS](src, dst, TRANSPOSES=is_column_major(src))


def addressable(x: lw.Array) -> lw.Array | None:
    """The array, if it has that form. An axis of one element gets a stride that suits."""
    if x.address % UNIT:
        return None
    unit = UNIT // x.dtype.itemsize
    has_usual_strides = x.strides[-1] == 1 and min(x.strides) > 0 and max(x.strides) < 2**31
    if has_usual_strides and math.gcd(*x.strides[:-1]) % unit == 0:
        return x
    strides = [stride if n > 1 else UNIT for n, stride in zip(x.shape[:-1], x.strides, strict=False)]
    if any(stride % unit or not 0 < stride * x.dtype.itemsize < 2**40 for stride in strides):
        return None
    has_adjacent_columns = x.shape[-1] <= 1 or x.strides[-1] == 1
    return x.as_strided(x.shape, (*strides, 1)) if has_adjacent_columns else None


def padded_empty(shape: Sequence[int], dtype: lw.DType, like: lw.Array) -> lw.Array:
    """Row-major, but for the padding after each row."""
    *leading, columns = shape
    return lw.empty((*leading, columns + -columns % (UNIT // dtype.itemsize)), dtype, like=like)[..., :columns]


def padded_copy(x: lw.Array, dtype: lw.DType | None = None) -> lw.Array:
    fresh = padded_empty(x.shape, dtype or x.dtype, like=x)
    copy(x, fresh)
    return fresh


def made_addressable(x: lw.Array) -> lw.Array:
    """The array in that form, by a copy if need be."""
    found = addressable(x) or addressable(padded_copy(x))
    assert found is not None
    return found


def merged(x: lw.Array, axes: int) -> lw.Array | None:
    """The first `axes` axes as one, if the strides allow."""
    try:
        return x if axes == 1 else x.reshape(math.prod(x.shape[:axes]), *x.shape[axes:])
    except ValueError:
        return None
