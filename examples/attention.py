"""Attention in bf16 or f16 with an online softmax, by `mma.sync`, for sm_80 and later.

It is written to be read: its loads do not overlap its products. `python examples/attention.py` checks it in the
simulator. On PyTorch's GPU tensors it runs there.
"""

import math

import ml_dtypes
import numpy as np

import lanewise as lw
from lanewise import nv

# A block's queries, and the keys of one step.
ROWS = 64
KEYS = 64


@lw.kernel
def attend(q, k, v, out, scale, WIDTH: lw.Const, CAUSAL: lw.Const):
    head, m = divmod(lw.block.index, lw.cdiv(q.shape[1], ROWS))
    k_stage, v_stage = (lw.shared(q.dtype, (KEYS, WIDTH), swizzle=128) for _ in range(2))
    # Each warp holds whole rows. So a row's maximum needs no scratch, and the weights feed the second product in place.
    scores, sums = (
        lw.Accumulator(lw.block, lw.f32, (ROWS, n), using=nv.mma_sync, inputs=q.dtype, warps=(4, 1))
        for n in (KEYS, WIDTH)
    )
    queries = lw.block.load(q[head].tile((ROWS, WIDTH), (m, 0)), scores.a_layout(WIDTH))
    keys = min(k.shape[1], (m + 1) * ROWS) if CAUSAL else k.shape[1]
    row_max = -math.inf
    row_sum = 0.0
    sums.store(0)
    for n in range(lw.cdiv(keys, KEYS)):
        lw.block.sync()  # the last step has finished with the stages
        lw.block.load(k[head].tile((KEYS, WIDTH), (n, 0))).store(k_stage)
        lw.block.load(v[head].tile((KEYS, WIDTH), (n, 0))).store(v_stage)
        lw.block.sync()
        lw.mma(scores, queries, k_stage.T, accumulate=False)
        logits = scores.load() * scale
        query = m * ROWS + logits.coords(0)
        key = n * KEYS + logits.coords(1)
        logits = lw.where((key < keys) & (key <= query) if CAUSAL else key < keys, logits, -math.inf)
        new_max = lw.maximum(row_max, logits.max(1, keepdims=True))
        weights = lw.exp(logits - new_max, fast=True)
        decay = lw.exp(row_max - new_max, fast=True)
        row_max = new_max
        row_sum = row_sum * decay + weights.sum(1, keepdims=True)
        sums.store(sums.load() * decay)
        lw.mma(sums, q.dtype(weights), v_stage)
    (sums.load() / row_sum).store(out[head].tile((ROWS, WIDTH), (m, 0)))


@lw.operator
def attention(q, k, v, is_causal=False):
    """`softmax(q @ k.T / sqrt(D)) @ v` for each head. The arrays are [heads, tokens, D], with D up to 128."""
    heads, queries, width = q.shape
    if k.shape != v.shape or k.shape[::2] != (heads, width) or not k.shape[1] or not 0 < width <= 128:
        raise ValueError(f"cannot attend with the shapes {q.shape}, {k.shape} and {v.shape}")
    out = lw.empty(q.shape, q.dtype, like=q)
    if out.size:
        attend[heads * lw.cdiv(queries, ROWS), 128](q, k, v, out, width**-0.5, 64 * lw.cdiv(width, 64), is_causal)
    return out


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 2, 100, 64)).astype(ml_dtypes.bfloat16)
    weights = np.exp(q.astype(float) @ k.astype(float).swapaxes(1, 2) / 8)
    expected = weights / weights.sum(2, keepdims=True) @ v.astype(float)
    np.testing.assert_allclose(attention(q, k, v).astype(float), expected, atol=1e-2)
    print("attention agrees with NumPy's in float64")
