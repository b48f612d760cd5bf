"""The running sum of a whole array in one pass, by decoupled look-back.

Each block publishes its own total at once. It then adds up the totals before it, back to the nearest block that
already knows its whole prefix, and publishes its own prefix too. A flag and a sum share one 64-bit word, so relaxed
atomics are enough. A block waits only for earlier ones, which the GPU starts first.

Which sums a block meets depends on timing, so the last bits of a float result can differ from run to run.
"""

import numpy as np
import torch

import lanewise as lw

EMPTY, TOTAL, PREFIX = range(3)


def state(flag, value):
    return lw.i64(flag) << 32 | lw.i64(value.view(lw.u32))


@lw.kernel
def prefix_sum_kernel(x, y, states, BLOCK: lw.Const):
    i = lw.block.index
    scratch = lw.shared(y.dtype, BLOCK // 32)
    values = y.dtype(lw.block.load(x.tile(BLOCK, i)))
    total = values.sum(scratch=scratch)
    lw.atomic_exch(states, i, state(TOTAL, total), mask=lw.block.leader)
    sums = values.cumsum(scratch=scratch)
    before, j, distance = y.dtype(0), i - 1 - lw.block.rank, lw.block.size
    while distance == lw.block.size:
        # Each thread awaits one earlier block, so only the states that are still empty are read again.
        while (seen := lw.atomic_load(states, j, order="relaxed", mask=j >= 0, fill=PREFIX << 32)) >> 32 == EMPTY:
            pass
        window = lw.block.full(seen, lw.i64, lw.block.size)
        distance = lw.where(window >> 32 == PREFIX, window.coords(0), lw.block.size).min(scratch=scratch)
        before += lw.where(window.coords(0) <= distance, lw.u32(window).view(y.dtype), 0).sum(scratch=scratch)
        j -= lw.block.size
    lw.atomic_exch(states, i, state(PREFIX, before + total), mask=lw.block.leader)
    (before + sums).store(y.tile(BLOCK, i))


@lw.operator
def prefix_sum(x):
    """`np.cumsum(x)`, as f32 for floats and as 32 bits for integers."""
    if x.dtype.bits > 32:
        raise TypeError(f"the elements may have at most 32 bits; found {x.dtype}")
    dtype = x.dtype if x.dtype.bits == 32 else lw.f32 if x.dtype.is_float else lw.i32
    y = lw.empty(x.size, dtype, like=x)
    block, threads = (16384, 512) if x.size > 2**21 else (4096, 256)
    blocks = lw.cdiv(x.size, block)
    prefix_sum_kernel[blocks, threads](x.reshape(x.size), y, lw.zeros(blocks, lw.i64, like=x), block)
    return y


def main():
    x = torch.randint(100, (50_000,), dtype=torch.int32, device="cuda" if torch.cuda.is_available() else "cpu")
    np.testing.assert_array_equal(prefix_sum(x).cpu(), np.cumsum(x.cpu().numpy()))
    print(f"the prefix sum agrees with NumPy's on {x.device}")


if __name__ == "__main__":
    main()
