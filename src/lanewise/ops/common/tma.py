"""Tiles on their way by TMA, through maps of [..., row, column]: into a pipeline's stage, and out of registers."""

from __future__ import annotations

import lanewise as lw
from lanewise import nv


def load(
    source: lw.TensorMap,
    start: tuple[lw.Scalar, ...],
    stage: lw.Tensor,
    full: lw.Barrier,
    multicast_mask: lw.Scalar | None = None,
    part: lw.Scalar = 0,
) -> None:
    """Fill a stage from the element `start` on, box by box. If a box has fewer rows, just that `part` of them."""
    *batch, row, column = start
    *_, rows, columns = source.box_shape
    for j in range(stage.shape[1] // columns):
        box = source.at(*batch, row + part * rows, column + j * columns)
        lw.copy(box, stage.tile((rows, columns), (part, j)), barrier=full, multicast=multicast_mask)


# A warp stores its own rows of each epilogue subtile, through two buffers that alternate.


@lw.device
def acquire_buffer(repeats: lw.Scalar = False) -> None:
    """Wait until the store before last has read its buffer, or if the buffer `repeats`, the last one."""
    if lw.warp.leader:
        if repeats:
            nv.cp_async_bulk_wait_group(0, read=True)
        nv.cp_async_bulk_wait_group(1, read=True)
    lw.warp.sync()


@lw.device
def store(
    buffer: lw.Tensor, warp: lw.Scalar, target: lw.TensorMap, index: tuple[lw.Scalar, lw.Scalar, lw.Scalar]
) -> None:
    """Send the rows that this `warp` has written to the buffer. `index` counts tiles of the buffer's shape."""
    nv.fence_proxy_async("shared")
    lw.warp.sync()
    if lw.warp.leader:
        batch, m, n = index
        warps = buffer.shape[0] // target.box_shape[1]
        lw.copy(buffer.tile(target.box_shape[1:], (warp, 0)), target.box(batch, warps * m + warp, n))
        nv.cp_async_bulk_commit_group()


@lw.device
def drain_stores() -> None:
    """A block must not end while TMA reads its shared memory."""
    if lw.warp.leader:
        nv.cp_async_bulk_wait_group(0, read=True)
