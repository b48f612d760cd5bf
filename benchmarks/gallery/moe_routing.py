"""The router of a mixture of experts, on bf16 logits."""

import math

import torch
import triton
import triton.language as tl

from examples.gallery.moe_routing import route

SIZES = {"small": (256, 128, 8), "large": (32768, 256, 8), "odd": (4099, 60, 4)}
CONFIGS = [triton.Config({"TOKENS": n}, num_warps=warps) for n, warps in ((4, 4), (16, 4), (64, 8), (128, 16))]


def inputs(tokens, experts, k):
    return torch.randn(tokens, experts, device="cuda").bfloat16(), k


def ours(logits, k):
    return route(logits, k)


@triton.autotune(CONFIGS, ["tokens", "n"], reset_to_zero=["counts"])
@triton.jit
def route_kernel(
    logits, weights, experts, counts, tokens, n, K: tl.constexpr, WIDTH: tl.constexpr, TOKENS: tl.constexpr
):
    rows = tl.program_id(0) * TOKENS + tl.arange(0, TOKENS)[:, None]
    columns = tl.arange(0, WIDTH)
    scores = tl.load(logits + rows * n + columns, mask=(rows < tokens) & (columns < n), other=-math.inf)
    # `tl.topk` gives no indices, so each goes into the low bits of its bf16's key.
    bits = scores.to(tl.uint16, bitcast=True).to(tl.uint32)
    keys = tl.where(bits >= 0x8000, bits ^ 0xFFFF, bits | 0x8000) << 16
    best = tl.topk(keys | (0xFFFF - columns).to(tl.uint32), K)
    bits = tl.where(best >> 16 >= 0x8000, best >> 16 ^ 0x8000, best >> 16 ^ 0xFFFF)
    scores = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True).to(tl.float32)
    chosen = 0xFFFF - (best & 0xFFFF).to(tl.int32)
    shares = tl.exp(scores - tl.max(scores, 1, keep_dims=True))
    tl.store(weights + rows * K + tl.arange(0, K), shares / tl.sum(shares, 1, keep_dims=True), mask=rows < tokens)
    tl.store(experts + rows * K + tl.arange(0, K), chosen, mask=rows < tokens)
    loads = tl.histogram(chosen.ravel(), WIDTH, mask=tl.broadcast_to(rows < tokens, TOKENS, K).ravel())
    tl.atomic_add(counts + columns, loads, mask=loads > 0, sem="relaxed")


def twin(logits, k):
    tokens, n = logits.shape
    weights = logits.new_empty(tokens, k, dtype=torch.float32)
    experts = logits.new_empty(tokens, k, dtype=torch.int32)
    counts = experts.new_zeros(n)

    def grid(config):
        return (triton.cdiv(tokens, config["TOKENS"]),)

    route_kernel[grid](logits, weights, experts, counts, tokens, n, k, triton.next_power_of_2(n))
    return weights, experts, counts


def eager(logits, k):
    scores, experts = logits.topk(k)
    counts = logits.new_zeros(logits.shape[1], dtype=torch.int32)
    counts.index_add_(0, experts.ravel(), counts.new_ones(experts.numel()))
    return scores.float().softmax(1), experts.int(), counts


def check(result, logits, k):
    """`torch.topk` breaks ties as it likes, so the experts are checked by their logits."""
    weights, experts, counts = result
    scores = logits.double().topk(k).values
    torch.testing.assert_close(logits.double().gather(1, experts.long()), scores, rtol=0, atol=0)
    if (experts.sort(1).values.diff(dim=1) == 0).any():
        raise AssertionError("a token has the same expert twice")
    torch.testing.assert_close(weights.double(), scores.softmax(1), rtol=1e-5, atol=0)
    loads = torch.bincount(experts.ravel(), minlength=logits.shape[1])
    torch.testing.assert_close(counts.long(), loads, rtol=0, atol=0)
