"""The running sum of a whole array in one pass, by decoupled look-back.

Each block publishes its own total at once. It then adds up the totals before it, back to the nearest block that
already knows its whole prefix, and publishes its own prefix too. A flag and a sum share one 64-bit word, so relaxed
atomics are enough. A block waits only for earlier ones, which the GPU starts first.

Which sums a block meets depends on timing, so the last bits of a float result can differ from run to run.
"""

import numpy as np
import torch

import lanewise as lw

BLOCK = 8192
THREADS = 256
EMPTY, TOTAL, PREFIX = range(3)


def state(flag, value):
    return lw.i64(flag) << 32 | lw.i64(value.view(lw.u32))


@lw.kernel
def prefix_sum_kernel(x, y, states):
    i = lw.block.index
    scratch = lw.shared(y.dtype, BLOCK // 32)
    values = y.dtype(lw.block.load(x.tile(BLOCK, i)))
    total = values.sum(scratch=scratch)
    lw.atomic_store(states, i, state(TOTAL, total), order="relaxed", mask=lw.block.leader)
    sums = values.cumsum(scratch=scratch)
    back = lw.block.arange(THREADS)
    before, end, pending = y.dtype(0), i, 1
    while pending:
        seen = lw.atomic_load(states, end - 1 - back, order="relaxed", mask=back < end, fill=PREFIX << 32)
        # The nearest block that has no mere total, and in the lowest bit whether the search goes on from there.
        stops = lw.where(seen >> 32 == TOTAL, 2 * THREADS + 1, 2 * back + (seen >> 32 == EMPTY))
        distance, pending = divmod(stops.min(scratch=scratch), 2)
        before += lw.where(back <= distance, lw.u32(seen).view(y.dtype), 0).sum(scratch=scratch)
        end -= distance
    lw.atomic_store(states, i, state(PREFIX, before + total), order="relaxed", mask=lw.block.leader)
    (before + sums).store(y.tile(BLOCK, i))


@lw.operator
def prefix_sum(x):
    """`np.cumsum(x)`, as f32 for floats and as 32 bits for integers."""
    if x.dtype.bits > 32:
        raise TypeError(f"the elements may have at most 32 bits; found {x.dtype}")
    dtype = x.dtype if x.dtype.bits == 32 else lw.f32 if x.dtype.is_float else lw.i32
    y = lw.empty(x.size, dtype, like=x)
    blocks = lw.cdiv(x.size, BLOCK)
    prefix_sum_kernel[blocks, THREADS](x.reshape(x.size), y, lw.zeros(blocks, lw.i64, like=x))
    return y


def main():
    x = torch.randint(100, (50_000,), dtype=torch.int32, device="cuda" if torch.cuda.is_available() else "cpu")
    np.testing.assert_array_equal(prefix_sum(x).cpu(), np.cumsum(x.cpu().numpy()))
    print(f"the prefix sum agrees with NumPy's on {x.device}")


if __name__ == "__main__":
    main()
