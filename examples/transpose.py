"""A transpose whose reads and writes are both coalesced: each block turns a square round in shared memory.

`python examples/transpose.py` checks it in the simulator. On PyTorch's or CuPy's GPU arrays it runs there.
"""

import numpy as np

import lanewise as lw
from lanewise.layout import blocked

SIDE = 64


@lw.kernel
def turn(x, y):
    m, n = divmod(lw.block.index, lw.cdiv(x.shape[1], SIDE))
    share = blocked((SIDE, SIDE), lw.block.size)  # adjacent threads take adjacent elements of a row
    padding = lw.cdiv(4, x.dtype.itemsize)  # a word on each row spreads a column over all the banks
    stage = lw.shared(x.dtype, (SIDE, SIDE + padding))[:, :SIDE]
    lw.block.load(x.tile((SIDE, SIDE), (m, n)), share).store(stage)
    lw.block.sync()
    lw.block.load(stage.T, share).store(y.tile((SIDE, SIDE), (n, m)))


@lw.operator
def transpose(x):
    """A row-major copy of the matrix `x.T`."""
    rows, columns = x.shape
    y = lw.empty((columns, rows), x.dtype, like=x)
    if y.size:
        turn[lw.cdiv(rows, SIDE) * lw.cdiv(columns, SIDE), 256](x, y)
    return y


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((100, 200), np.float32)
    np.testing.assert_array_equal(transpose(x), x.T)
    print("the transpose agrees with NumPy's")
