"""How the products' tiles travel by TMA: operands into a stage, and on Hopper results out of registers."""

from __future__ import annotations

from typing import Any

import lanewise as lw
from lanewise import nv


@lw.device
def fetch(source: Any, stage: Any, batch: Any, origin: Any, full: lw.Barrier, part: Any, sharers: Any) -> None:
    """This block's rows of a stage, for every block in the mask `sharers`."""
    _, rows, columns = source.box_shape
    for j in lw.unroll(stage.shape[1] // columns):
        box = source.at(batch if source.shape[0] > 1 else 0, origin[0] + part * rows, origin[1] + j * columns)
        mask = sharers if rows < stage.shape[0] else None
        lw.copy(box, stage.tile((rows, columns), (part, j)), barrier=full, multicast=mask)


@lw.device
def store(result: lw.Tile, c: Any, buffers: Any, batch: Any, m: Any, n: Any, j: Any) -> None:
    """Send the j-th piece of a result through one of two buffers. Each warp sends its own 16 rows."""
    shape, warp, pieces = buffers.shape[1:], lw.warp_idx % 4, result.shape[1] // buffers.shape[2]
    if lw.warp.leader:  # until the last store from this buffer has left it
        if pieces % 2 and j == 0:
            nv.cp_async_bulk_wait_group(0, read=True)
        nv.cp_async_bulk_wait_group(1, read=True)
    lw.warp.sync()
    for i in lw.unroll(pieces):
        if i == j:
            result.tile(shape, (0, i)).store(buffers[i % 2])
    nv.fence_proxy_async("shared")
    lw.warp.sync()
    if lw.warp.leader:
        lw.copy(buffers[j % 2].tile(c.box_shape[1:], (warp, 0)), c.box(batch, 4 * m + warp, n * pieces + j))
        nv.cp_async_bulk_commit_group()
