"""A histogram of uniformly random i32."""

import torch
import triton
import triton.language as tl

from examples.gallery.histogram import histogram

SIZES = {"small": (2**18, 64), "large": (2**26, 256), "odd": (10_000_019, 1000)}
SHAPES = (1024, 4, 8), (4096, 4, 8), (8192, 8, 8), (4096, 16, 2)
CONFIGS = [triton.Config({"BLOCK": n, "PER_SM": blocks}, num_warps=warps) for n, warps, blocks in SHAPES]


def inputs(n, bins):
    return torch.randint(bins, (n,), dtype=torch.int32, device="cuda"), bins


def ours(x, bins):
    return histogram(x, bins)


@triton.autotune(CONFIGS, ["n", "bins"], reset_to_zero=["counts"])
@triton.jit
def histogram_kernel(x, counts, n, bins, BINS: tl.constexpr, BLOCK: tl.constexpr, PER_SM: tl.constexpr):
    total = tl.zeros([BINS], tl.int32)
    for i in range(tl.program_id(0), tl.cdiv(n, BLOCK), tl.num_programs(0)):
        offsets = i * BLOCK + tl.arange(0, BLOCK)
        values = tl.load(x + offsets, mask=offsets < n, other=-1)
        total += tl.histogram(values, BINS, mask=(values >= 0) & (values < bins))
    tl.atomic_add(counts + tl.arange(0, BINS), total, mask=tl.arange(0, BINS) < bins, sem="relaxed")


def twin(x, bins):
    counts = x.new_zeros(bins)
    sms = torch.cuda.get_device_properties(x.device).multi_processor_count

    def grid(config):
        return (min(triton.cdiv(len(x), config["BLOCK"]), sms * config["PER_SM"]),)

    histogram_kernel[grid](x, counts, len(x), bins, triton.next_power_of_2(bins))
    return counts


def eager(x, bins):
    """`torch.bincount` waits for the GPU, so no CUDA graph can hold it."""
    is_inside = (x >= 0) & (x < bins)
    return x.new_zeros(bins).index_add_(0, torch.where(is_inside, x, 0), is_inside.int())


def check(result, x, bins):
    torch.testing.assert_close(result.long(), torch.bincount(x, minlength=bins), rtol=0, atol=0)
