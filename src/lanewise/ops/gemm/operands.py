"""A GEMM's operands as its kernels take them: [batch, rows, columns], as arrays or tensor maps."""

from __future__ import annotations

import lanewise as lw
from lanewise.ops.common.copies import UNIT, addressable, is_column_major, merged, padded_copy
from lanewise.ops.common.structs import on_host, pack
from lanewise.ops.gemm.arguments import Operand
from lanewise.ops.gemm.config import SWIZZLE


def as_operand(x: lw.Array, batch: tuple[int, ...]) -> Operand:
    """Of an array [..., M or N, K], in the order of its memory. What the kernels cannot read is copied."""
    if batch:
        x = x.broadcast_to((*batch, *x.shape[-2:]))
        if all(n == 1 or stride == 0 for n, stride in zip(batch, x.strides, strict=False)):
            x = x[(0,) * len(batch)]
    can_transpose = x.dtype.bits == 16  # tensor cores transpose no other types
    if flat := merged(x, x.ndim - 2):
        if found := addressable(flat):
            return pack(Operand, data=found, is_k_major=True)
        if can_transpose and (found := addressable(flat.mT)):
            return pack(Operand, data=found, is_k_major=False)
    is_k_major = not (can_transpose and is_column_major(x) and x.shape[-2] >= 8)
    fresh = padded_copy(x if is_k_major else x.mT)
    return pack(Operand, data=addressable(fresh.reshape(-1, *fresh.shape[-2:])), is_k_major=is_k_major)


def mapped(operand: Operand, extent: int, parts: int = 1) -> Operand:
    """With a tensor map, for stages of `extent` along M or N. Each of `parts` blocks loads some of a stage's rows."""
    rows = extent if operand.is_k_major else operand.block_k
    box = 1, rows // parts, operand.block_k
    return operand._replace(data=lw.TensorMap(on_host(operand.data), box, swizzle=SWIZZLE))


def mapped_result(c: lw.Array, rows: int, row_bytes: int) -> lw.TensorMap | lw.Array:
    """A map with boxes of that size, if TMA can store to the array: it writes whole units."""
    whole = addressable(c) if c.shape[2] * c.dtype.itemsize % UNIT == 0 else None
    return lw.TensorMap(whole, (1, rows, row_bytes // c.dtype.itemsize), swizzle=row_bytes) if whole else c
