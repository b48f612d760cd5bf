"""A histogram of integers. Each block counts its share in shared memory, and adds its counts to the result once."""

import numpy as np
import torch

import lanewise as lw

BLOCK = 4096
THREADS = 512
BLOCKS_PER_SM = 2
MOST_BINS = 16384


@lw.kernel
def histogram_kernel(x, counts, BINS: lw.Const):
    scratch = lw.shared(lw.i32, BINS)
    total = 0
    for i in range(lw.block.index, lw.cdiv(len(x), BLOCK), lw.block.count):
        values = lw.block.load(x.tile(BLOCK, i))
        total += values.histogram(BINS, mask=values.coords(0) < len(x) - i * BLOCK, scratch=scratch)
    lw.atomic_add(counts, total.coords(0), total)


@lw.operator
def histogram(x, bins):
    """How often each integer from 0 up to `bins` occurs in `x`. Other values are left out."""
    if not 1 <= bins <= MOST_BINS:
        raise ValueError(f"there must be from 1 to {MOST_BINS} bins; found {bins}")
    counts = lw.zeros(bins, lw.i32, like=x)
    blocks = min(lw.cdiv(x.size, BLOCK), BLOCKS_PER_SM * lw.target_of(x).sm_count)
    histogram_kernel[blocks, THREADS](x.reshape(x.size), counts, bins)
    return counts


def main():
    x = torch.randint(100, (20_000,), device="cuda" if torch.cuda.is_available() else "cpu")
    np.testing.assert_array_equal(histogram(x, 100).cpu(), np.bincount(x.cpu(), minlength=100))
    print(f"the histogram agrees with NumPy's on {x.device}")


if __name__ == "__main__":
    main()
