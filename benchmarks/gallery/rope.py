"""RoPE on bf16 queries, with tables in f32."""

import torch
import triton
import triton.language as tl

from examples.gallery.rope import rope

# Batch, tokens, heads and channels.
SIZES = {"small": (1, 256, 32, 128), "large": (8, 4096, 32, 128), "odd": (3, 3001, 28, 80)}


def inputs(batch, tokens, heads, channels):
    angles = torch.rand(tokens, channels // 2, device="cuda") * 100
    return torch.randn(batch, tokens, heads, channels, device="cuda").bfloat16(), angles.cos(), angles.sin()


def ours(x, cos, sin):
    return rope(x, cos, sin)


@triton.autotune(
    [triton.Config({"ROWS": n}, num_warps=warps) for n, warps in ((8, 2), (16, 4), (32, 4), (32, 8))], ["tokens"]
)
@triton.jit
def rope_kernel(x, cos, sin, y, tokens, heads, HALF: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None]
    channel = tl.arange(0, WIDTH)[None, :]
    offsets = (row * heads + head) * 2 * HALF + channel
    mask = (head < heads) & (channel < HALF)
    first = tl.load(x + offsets, mask)
    second = tl.load(x + offsets + HALF, mask)
    c = tl.load(cos + tl.program_id(0) % tokens * HALF + channel, channel < HALF)
    s = tl.load(sin + tl.program_id(0) % tokens * HALF + channel, channel < HALF)
    tl.store(y + offsets, first * c - second * s, mask)
    tl.store(y + offsets + HALF, second * c + first * s, mask)


def twin(x, cos, sin):
    batch, tokens, heads, _ = x.shape
    y = torch.empty_like(x)
    half = cos.shape[1]
    launch = rope_kernel[lambda config: (batch * tokens, triton.cdiv(heads, config["ROWS"]))]
    launch(x, cos, sin, y, tokens, heads, half, triton.next_power_of_2(half))
    return y


def eager(x, cos, sin):
    first, second = x.chunk(2, -1)
    c, s = cos[:, None], sin[:, None]
    return torch.cat([first * c - second * s, second * c + first * s], -1).to(x.dtype)


def check(result, x, cos, sin):
    turned = torch.complex(*x.float().chunk(2, -1)) * torch.complex(cos, sin)[:, None]
    torch.testing.assert_close(result, torch.cat([turned.real, turned.imag], -1).to(x.dtype))
