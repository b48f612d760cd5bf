"""Prefetches of whole rows into the L2 cache. That is never stale, so they need not wait for the previous kernel."""

from __future__ import annotations

import lanewise as lw
from lanewise import nv
from lanewise.ops.common.copies import UNIT
from lanewise.ops.rowwise.rows import matrix_of


@lw.device
def prefetch_rows(tensor: lw.Tensor, shape: tuple[int, ...], group: lw.Scalar) -> None:
    """Start bringing `row_tile(tensor, shape, group, 0)`, if bulk instructions can.

    Each of the cluster's blocks takes an equal part of each row.
    """
    stride = tensor.strides[-1]
    if not (lw.target_of().supports(nv.cp_async_bulk_prefetch) and isinstance(stride, int) and stride == 1):
        return
    rows, columns = shape
    matrix, group = matrix_of(tensor, group)
    row = group * rows + lw.block.rank
    if lw.block.rank < rows and row < matrix.shape[0]:
        start = matrix[row].address
        skipped = lw.i32(-start % UNIT)
        row_bytes = lw.i32(lw.minimum(matrix.shape[1], columns)) * tensor.dtype.itemsize
        size = (row_bytes - skipped) // (UNIT * lw.cluster.blocks) * UNIT
        if size > 0:
            address = start + lw.u64(skipped + size * lw.cluster_rank)
            nv.cp_async_bulk_prefetch(lw.from_address(address, lw.u8, size, within=tensor, align=UNIT), size)
