"""The running sum of a whole array of f32, against a twin that also looks back."""

import torch
import triton
import triton.language as tl

from examples.gallery.prefix_sum import prefix_sum

SIZES = {"small": (2**18,), "large": (2**26,), "odd": (10_000_019,)}
SMALLEST_BLOCK = 4096
# A state for each thread: two threads that read the same one could see different values.
SHAPES = (4096, 4), (8192, 8), (16384, 8), (16384, 16)
CONFIGS = [triton.Config({"BLOCK": n, "WINDOW": 32 * warps}, num_warps=warps) for n, warps in SHAPES]
EMPTY, TOTAL, PREFIX = map(tl.constexpr, range(3))


def inputs(n):
    return (torch.randint(-8, 9, (n,), device="cuda").float(),)  # whole numbers, so every order of adding is exact


def ours(x):
    return prefix_sum(x)


@triton.jit
def state(flag, value):
    return tl.cast(flag, tl.int64) << 32 | value.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.autotune(CONFIGS, ["n"], reset_to_zero=["states"])
@triton.jit
def prefix_sum_kernel(x, y, states, n, BLOCK: tl.constexpr, WINDOW: tl.constexpr):
    i = tl.program_id(0)
    offsets = i * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < n, other=0)
    total = tl.sum(values)
    tl.atomic_xchg(states + i, state(TOTAL, total), sem="relaxed")
    sums = tl.cumsum(values)
    back = tl.arange(0, WINDOW)
    before, end, pending = 0.0, i, 1
    while pending != 0:
        seen = tl.load(states + end - 1 - back, mask=back < end, other=PREFIX << 32, volatile=True)
        stop = tl.min(tl.where(seen >> 32 == TOTAL, 2 * WINDOW + 1, 2 * back + (seen >> 32 == EMPTY)))
        distance, pending = stop // 2, stop % 2
        before += tl.sum(tl.where(back <= distance, seen.to(tl.int32).to(tl.float32, bitcast=True), 0))
        end -= distance
    tl.atomic_xchg(states + i, state(PREFIX, before + total), sem="relaxed")
    tl.store(y + offsets, before + sums, mask=offsets < n)


def twin(x):
    y = torch.empty_like(x)
    states = x.new_zeros(triton.cdiv(len(x), SMALLEST_BLOCK), dtype=torch.int64)
    prefix_sum_kernel[lambda config: (triton.cdiv(len(x), config["BLOCK"]),)](x, y, states, len(x))
    return y


def eager(x):
    return x.cumsum(0)


def check(result, x):
    torch.testing.assert_close(result.double(), x.double().cumsum(0), rtol=0, atol=0)
