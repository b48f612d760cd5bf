"""A transpose whose reads and writes are both coalesced: each thread block transposes a tile in shared memory.

`python examples/transpose.py` checks it in the simulator. Given PyTorch's or CuPy's GPU arrays, it runs on the GPU.
"""

import numpy as np

import lanewise as lw
from lanewise.layout import blocked

TILE = 64


@lw.kernel
def turn(x, y):
    m, n = divmod(lw.block.index, lw.cdiv(x.shape[1], TILE))
    layout = blocked((TILE, TILE), lw.block.size)  # adjacent threads take adjacent elements of a row
    padding = lw.cdiv(4, x.dtype.itemsize)  # 4 bytes on each row, so that reading a column has no bank conflicts
    x_shared = lw.shared(x.dtype, (TILE, TILE + padding))[:, :TILE]
    lw.block.load(x.tile((TILE, TILE), (m, n)), layout).store(x_shared)
    lw.block.sync()
    lw.block.load(x_shared.T, layout).store(y.tile((TILE, TILE), (n, m)))


@lw.operator
def transpose(x):
    """A row-major copy of the matrix `x.T`."""
    rows, columns = x.shape
    y = lw.empty((columns, rows), x.dtype, like=x)
    if y.size:
        grid = lw.cdiv(rows, TILE) * lw.cdiv(columns, TILE)
        turn[grid, 256](x, y)
    return y


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((100, 200), np.float32)
    np.testing.assert_array_equal(transpose(x), x.T)
    print("the transpose agrees with NumPy's")
