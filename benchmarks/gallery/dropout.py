"""Dropout of bf16, against a twin that also uses all four words of each round of Philox."""

import torch
import triton
import triton.language as tl

from examples.gallery.dropout import dropout

SIZES = {"small": (2**18,), "large": (2**26,), "odd": (10_000_019,)}


def inputs(n):
    return torch.rand(n, device="cuda").add(1).bfloat16(), 0.1, 1234


def ours(x, p, seed):
    return dropout(x, p, seed)


@triton.autotune(
    [triton.Config({"BLOCK": n}, num_warps=warps) for n, warps in ((1024, 4), (2048, 4), (4096, 8))], ["n"]
)
@triton.jit
def dropout_kernel(x, y, n, p, seed, BLOCK: tl.constexpr):
    i = tl.program_id(0)
    offsets = i * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(x + offsets, mask=offsets < n)
    a, b, c, d = tl.rand4x(seed, i * (BLOCK // 4) + tl.arange(0, BLOCK // 4))
    keep = tl.interleave(tl.interleave(a, c), tl.interleave(b, d)) >= p
    tl.store(y + offsets, tl.where(keep, values * (1 / (1 - p)), 0), mask=offsets < n)


def twin(x, p, seed):
    y = torch.empty_like(x)
    dropout_kernel[lambda config: (triton.cdiv(len(x), config["BLOCK"]),)](x, y, len(x), p, seed)
    return y


def eager(x, p, seed):
    return torch.nn.functional.dropout(x, p)


def check(result, x, p, seed):
    """Each contender has its own random numbers. No input is 0, so the zeros show what was dropped."""
    kept = result != 0
    torch.testing.assert_close(result, torch.where(kept, x.float() / (1 - p), 0).to(x.dtype))
    for flags, chance in ((kept, 1 - p), (kept[1:] & kept[:-1], (1 - p) ** 2)):
        torch.testing.assert_close(flags.double().mean().item(), chance, rtol=0, atol=4 / len(x) ** 0.5)
