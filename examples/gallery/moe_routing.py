"""The router of a mixture of experts: each token's k best experts, their weights, and each expert's load.

A few lanes hold each token's logits, so `topk` and the softmax need only registers and shuffles.
"""

import math

import numpy as np
import torch

import lanewise as lw
from lanewise.layout import blocked

MOST_EXPERTS = 1024


@lw.kernel
def route_kernel(logits, weights, experts, counts, K: lw.Const, LAYOUT: lw.Const):
    i = lw.block.index
    tokens, width = LAYOUT.extents
    scores, chosen = lw.block.load(logits.tile((tokens, width), (i, 0)), LAYOUT, fill=-math.inf).topk(K)
    shares = lw.exp(lw.f32(scores) - scores[:, :1])
    (shares / shares.sum(1, keepdims=True)).store(weights.tile((tokens, K), (i, 0)))
    chosen.store(experts.tile((tokens, K), (i, 0)))
    loads = chosen.histogram(width, mask=i * tokens + chosen.coords(0) < len(logits), scratch=lw.shared(lw.i32, width))
    lw.atomic_add(counts, loads.coords(0), loads, mask=loads > 0)


@lw.operator
def route(logits, k):
    """For logits of (tokens, experts): the softmax of each token's `k` largest, their experts, and the loads."""
    tokens, n = logits.shape
    if not 1 <= k <= n <= MOST_EXPERTS:
        raise ValueError(f"k must be from 1 to the number of experts, at most {MOST_EXPERTS}; found {k} of {n}")
    weights = lw.empty((tokens, k), lw.f32, like=logits)
    experts = lw.empty((tokens, k), lw.i32, like=logits)
    counts = lw.zeros(n, lw.i32, like=logits)
    width = 1 << (n - 1).bit_length()
    # A large batch wants comparisons within threads and few atomics. A small one is done sooner if more lanes share it.
    per_lane, threads = (32, 512) if tokens * n > 2**20 else (8, 256)
    lanes = min(max(width // per_lane, 1), 32)
    layout = blocked((threads // lanes, width), threads, vector=width // lanes)
    route_kernel[lw.cdiv(tokens, threads // lanes), threads](logits, weights, experts, counts, k, layout)
    return weights, experts, counts


def main():
    logits = torch.randn(100, 64, device="cuda" if torch.cuda.is_available() else "cpu")
    weights, experts, counts = (result.cpu().numpy() for result in route(logits, 8))
    best = np.argsort(-logits.cpu().numpy(), axis=1, kind="stable")[:, :8]
    shares = np.exp(np.take_along_axis(logits.cpu().numpy(), best, 1))
    np.testing.assert_array_equal(experts, best)
    np.testing.assert_allclose(weights, shares / shares.sum(1, keepdims=True), rtol=1e-5)
    np.testing.assert_array_equal(counts, np.bincount(best.ravel(), minlength=64))
    print(f"the routing agrees with NumPy's on {logits.device}")


if __name__ == "__main__":
    main()
