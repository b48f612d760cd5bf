"""Rotary position embedding, in Llama's form: each channel of a head's first half turns with its twin in the second."""

import numpy as np
import torch

import lanewise as lw

THREADS = 128
BLOCK = 2048  # pairs of channels


@lw.kernel
def rope_kernel(x, cos, sin, y, SHAPE: lw.Const):
    token, heads, batch = lw.block_idx.x, (lw.block_idx.y, 0), lw.block_idx.z
    first, second = (lw.block.load(x[batch, token, :, half].tile(SHAPE, heads)) for half in (0, 1))
    c, s = (lw.f32(lw.block.load(table[token].tile(SHAPE[1], 0), first)) for table in (cos, sin))
    (first * c - second * s).store(y[batch, token, :, 0].tile(SHAPE, heads))
    (second * c + first * s).store(y[batch, token, :, 1].tile(SHAPE, heads))


@lw.operator
def rope(x, cos, sin):
    """`x` is [batch, token, head, channel], and `cos` and `sin` are [token, channel / 2]."""
    if x.ndim != 4 or x.shape[3] % 2 or not cos.shape == sin.shape == (x.shape[1], x.shape[3] // 2):
        raise ValueError(f"expected [B, L, H, D] and [L, D / 2] twice; found {x.shape}, {cos.shape} and {sin.shape}")
    y = lw.empty(x.shape, x.dtype, like=x)
    if x.size:
        batch, tokens, heads, _ = x.shape
        halves = batch, tokens, heads, 2, cos.shape[1]
        width = 1 << (cos.shape[1] - 1).bit_length()
        rows = lw.cdiv(BLOCK, width)
        grid = tokens, lw.cdiv(heads, rows), batch
        rope_kernel[grid, THREADS](x.reshape(halves), cos, sin, y.reshape(halves), (rows, width))
    return y


def main():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x = torch.randn(2, 10, 12, 80, device=device)
    angles = torch.arange(10, device=device)[:, None] * 10000 ** -torch.linspace(0, 1, 40, device=device)
    y = rope(x, angles.cos(), angles.sin())
    turned = torch.complex(*x.chunk(2, -1)) * torch.exp(1j * angles)[:, None]
    np.testing.assert_allclose(y.cpu(), torch.cat([turned.real, turned.imag], -1).cpu(), atol=1e-5)
    print(f"the rotation agrees with complex multiplication on {device}")


if __name__ == "__main__":
    main()
