"""FlashAttention's forward pass in bf16 or f16, with an online softmax and `mma.sync`, for sm_80 and later.

It is written to be read, so its loads are not pipelined with its MMAs. `python examples/attention.py` checks it in
the simulator. Given PyTorch's GPU tensors, it runs on the GPU.
"""

import math

import ml_dtypes
import numpy as np

import lanewise as lw
from lanewise import nv

BLOCK_M = 64  # queries in each thread block
BLOCK_N = 64  # keys in each step of its loop


@lw.kernel
def attend(q, k, v, out, scale, BLOCK_D: lw.Const, CAUSAL: lw.Const):
    head, m = divmod(lw.block.index, lw.cdiv(q.shape[1], BLOCK_M))
    k_shared = lw.shared(q.dtype, (BLOCK_N, BLOCK_D), swizzle=128)
    v_shared = lw.shared(q.dtype, (BLOCK_N, BLOCK_D), swizzle=128)
    # Each warp holds whole rows. So a row's maximum needs no shared memory, and P stays in registers for P @ V.
    scores = lw.Accumulator(lw.block, lw.f32, (BLOCK_M, BLOCK_N), using=nv.mma_sync, inputs=q.dtype, warps=(4, 1))
    acc = lw.Accumulator(lw.block, lw.f32, (BLOCK_M, BLOCK_D), using=nv.mma_sync, inputs=q.dtype, warps=(4, 1))
    q_tile = lw.block.load(q[head].tile((BLOCK_M, BLOCK_D), (m, 0)), scores.a_layout(BLOCK_D))
    key_end = min(k.shape[1], (m + 1) * BLOCK_M) if CAUSAL else k.shape[1]
    row_max = -math.inf
    row_sum = 0.0
    acc.store(0)
    for n in range(lw.cdiv(key_end, BLOCK_N)):
        lw.block.sync()  # every warp has finished reading the previous K and V
        lw.block.load(k[head].tile((BLOCK_N, BLOCK_D), (n, 0))).store(k_shared)
        lw.block.load(v[head].tile((BLOCK_N, BLOCK_D), (n, 0))).store(v_shared)
        lw.block.sync()

        lw.mma(scores, q_tile, k_shared.T, accumulate=False)
        logits = scores.load() * scale
        query = m * BLOCK_M + logits.coords(0)
        key = n * BLOCK_N + logits.coords(1)
        is_visible = (key < key_end) & (key <= query) if CAUSAL else key < key_end
        logits = lw.where(is_visible, logits, -math.inf)

        # Online softmax: when a row's maximum rises, rescale what has been summed so far.
        new_max = lw.maximum(row_max, logits.max(1, keepdims=True))
        p = lw.exp(logits - new_max, fast=True)
        rescale = lw.exp(row_max - new_max, fast=True)
        row_max = new_max
        row_sum = row_sum * rescale + p.sum(1, keepdims=True)
        acc.store(acc.load() * rescale)
        lw.mma(acc, q.dtype(p), v_shared)
    (acc.load() / row_sum).store(out[head].tile((BLOCK_M, BLOCK_D), (m, 0)))


@lw.operator
def attention(q, k, v, is_causal=False):
    """`softmax(q @ k.T / sqrt(D)) @ v` for each head. The arrays are [heads, tokens, D], with D up to 128."""
    heads, queries, head_dim = q.shape
    if k.shape != v.shape or k.shape[::2] != (heads, head_dim) or not k.shape[1] or not 0 < head_dim <= 128:
        raise ValueError(f"cannot attend with the shapes {q.shape}, {k.shape} and {v.shape}")
    out = lw.empty(q.shape, q.dtype, like=q)
    if out.size:
        grid = heads * lw.cdiv(queries, BLOCK_M)
        block_d = 64 * lw.cdiv(head_dim, 64)  # a swizzled row is a multiple of 128 bytes
        attend[grid, 128](q, k, v, out, head_dim**-0.5, block_d, is_causal)
    return out


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 100, 64)).astype(ml_dtypes.bfloat16)
    weights = np.exp(q.astype(float) @ k.astype(float).swapaxes(1, 2) / 8)
    expected = weights / weights.sum(2, keepdims=True) @ v.astype(float)
    np.testing.assert_allclose(attention(q, k, v).astype(float), expected, atol=1e-2)
    print("attention agrees with NumPy's in float64")
