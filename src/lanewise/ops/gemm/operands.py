"""Brings any array into the form that the kernels read: [batch, rows, columns], with rows of whole 16-byte units."""

from __future__ import annotations

import math

import lanewise as lw
from lanewise.layout import blocked
from lanewise.ops.common.structs import on_host, pack
from lanewise.ops.gemm.arguments import Operand
from lanewise.ops.gemm.config import SWIZZLE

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


def _is_column_major(x: lw.Array) -> bool:
    return abs(x.strides[-2]) < abs(x.strides[-1])


def copy(src: lw.Array, dst: lw.Array) -> None:
    *batch, rows, columns = src.shape
    grid = math.prod(batch) * lw.cdiv(rows, _COPY_TILE[0]) * lw.cdiv(columns, _COPY_TILE[1])
    copy_matrices[grid, _COPY_THREADS](src, dst, TRANSPOSES=_is_column_major(src))


def merged(x: lw.Array, axes: int) -> lw.Array | None:
    """The first `axes` axes as one, if the strides allow."""
    try:
        return x.reshape(math.prod(x.shape[:axes]), *x.shape[axes:])
    except ValueError:
        return None


def _addressable(x: lw.Array) -> lw.Array | None:
    """A [batch, rows, columns] array as TMA and `cp.async` need it, if it is so."""
    strides = [stride if n > 1 else UNIT for n, stride in zip(x.shape[:2], x.strides, strict=False)]
    in_bytes = [stride * x.dtype.itemsize for stride in strides]
    is_aligned = x.address % UNIT == 0 and all(n % UNIT == 0 and 0 < n < 2**40 for n in in_bytes)
    has_adjacent_columns = x.shape[2] <= 1 or x.strides[2] == 1
    return x.as_strided(x.shape, (*strides, 1)) if is_aligned and has_adjacent_columns else None


def _padded_copy(x: lw.Array) -> lw.Array:
    """[batch, rows, columns], with rows that start on whole units."""
    columns = x.shape[-1]
    fresh = lw.empty((*x.shape[:-1], columns + -columns % (UNIT // x.dtype.itemsize)), x.dtype, like=x)
    copy(x, fresh[..., :columns])
    return fresh.reshape(-1, *fresh.shape[-2:])[..., :columns]


def as_operand(x: lw.Array, batch: tuple[int, ...]) -> Operand:
    """Of an array [..., M or N, K], in the order of its memory. What the kernels cannot read is copied."""
    x = x.broadcast_to((*batch, *x.shape[-2:]))
    if all(n == 1 or stride == 0 for n, stride in zip(batch, x.strides, strict=False)):
        x = x[(0,) * len(batch)]
    can_transpose = x.dtype.bits == 16  # tensor cores transpose no other types
    if flat := merged(x, x.ndim - 2):
        if found := _addressable(flat):
            return pack(Operand, data=found, is_k_major=True)
        if can_transpose and (found := _addressable(flat.mT)):
            return pack(Operand, data=found, is_k_major=False)
    is_k_major = not (can_transpose and _is_column_major(x) and x.shape[-2] >= 8)
    return pack(Operand, data=_addressable(_padded_copy(x if is_k_major else x.mT)), is_k_major=is_k_major)


def mapped(operand: Operand, extent: int, parts: int = 1) -> Operand:
    """With a tensor map, for stages of `extent` along M or N. Each of `parts` blocks loads some of a stage's rows."""
    rows = extent if operand.is_k_major else operand.block_k
    box = 1, rows // parts, operand.block_k
    return operand._replace(data=lw.TensorMap(on_host(operand.data), box, swizzle=SWIZZLE))


def mapped_result(c: lw.Array, rows: int, row_bytes: int) -> lw.TensorMap | lw.Array:
    """A map with boxes of that size, if TMA can store to the array: it writes whole units."""
    whole = _addressable(c) if c.shape[2] * c.dtype.itemsize % UNIT == 0 else None
    return lw.TensorMap(whole, (1, rows, row_bytes // c.dtype.itemsize), swizzle=row_bytes) if whole else c
