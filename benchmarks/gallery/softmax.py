"""A softmax of bf16 rows, each of which both kernels hold in one block."""

import torch
import triton
import triton.language as tl

from examples.softmax import forward, launch_forward

SIZES = {"small": (512, 1024), "large": (16384, 8192), "odd": (8191, 4099)}
KERNELS = [forward]  # the example has a backward pass too


def inputs(rows, columns):
    return (torch.randn(rows, columns, device="cuda").bfloat16(),)


def ours(x):
    return launch_forward(x)


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (2, 4, 8, 16)], ["columns"])
@triton.jit
def softmax_kernel(x, y, columns, BLOCK: tl.constexpr):
    start = tl.program_id(0).to(tl.int64) * columns
    column = tl.arange(0, BLOCK)
    scores = tl.load(x + start + column, column < columns, other=-float("inf")).to(tl.float32)
    numerator = tl.exp(scores - tl.max(scores))
    tl.store(y + start + column, numerator * (1 / tl.sum(numerator)), column < columns)


def twin(x):
    y = torch.empty_like(x)
    softmax_kernel[(len(x),)](x, y, x.shape[1], triton.next_power_of_2(x.shape[1]))
    return y


def eager(x):
    return torch.softmax(x, -1)


def check(result, x):
    torch.testing.assert_close(result.float(), torch.softmax(x.float(), -1), rtol=2**-7, atol=0)
