"""Kernels whose costs are known. `compare_with_nvidia.py` also counts them on a GPU. Each takes two i32 [64, 64]."""

import numpy as np
from machines import aligned

import lanewise as lw
from lanewise import nv
from lanewise.ops.common.copies import copy_matrices


def arrays():
    return aligned(np.arange(4096, dtype=np.int32).reshape(64, 64)), aligned(np.zeros((64, 64), np.int32))


@lw.kernel
def transpose(x, y, PITCH: lw.Const):
    tile, t = lw.shared(lw.i32, (32, PITCH)), lw.lane_idx
    tile[lw.warp_idx, t] = x[lw.warp_idx, t]
    lw.sync_threads()
    y[lw.warp_idx, t] = tile[t, lw.warp_idx]


@lw.kernel
def wide_words(x, y, WIDTH: lw.Const, STEP: lw.Const, SHARERS: lw.Const):
    """Lanes store `WIDTH` words at every `STEP`-th place, and `SHARERS` neighbours load one such run."""
    runs, t = lw.shared(lw.i32, (32 * STEP, WIDTH)), lw.lane_idx
    runs[t * STEP].store(x[t].tile(WIDTH, 0).load())
    lw.sync_threads()
    y[t].tile(WIDTH, 0).store(runs[(31 - t) // SHARERS * STEP].load())


@lw.kernel
def fragments(x, y, SWIZZLE: lw.Const):
    tile, t = lw.shared(lw.i32, (32, 32), swizzle=SWIZZLE), lw.thread_idx.x
    tile[t // 8].tile(4, t % 8).store(x[t // 8].tile(4, t % 8).load())
    lw.sync_threads()
    y[t // 8].tile(4, t % 8).store(nv.ldmatrix(tile[lw.lane_idx].tile(4, lw.warp_idx), 4).view(lw.i32))


LAUNCHES = {
    "Transpose, rows of 32 words": lambda x, y: transpose[1, 1024](x, y, 32),
    "Transpose, rows of 33 words": lambda x, y: transpose[1, 1024](x, y, 33),
    "8 bytes a lane, 32 apart": lambda x, y: wide_words[1, 32](x, y, 2, 4, 1),
    "16 bytes a lane, 32 apart": lambda x, y: wide_words[1, 32](x, y, 4, 2, 1),
    "16 bytes a pair of lanes, 32 apart": lambda x, y: wide_words[1, 32](x, y, 4, 2, 2),
    "ldmatrix, rows of 128 bytes": lambda x, y: fragments[1, 256](x, y, None),
    "ldmatrix, swizzled": lambda x, y: fragments[1, 256](x, y, 128),
    "The library's transposing copy": lambda x, y: copy_matrices[1, 256](x, y, TRANSPOSES=True),
}
