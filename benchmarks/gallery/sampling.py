"""Top-k and top-p sampling from bf16 logits, against a twin that also ranks the groups' maxima first."""

import math

import torch
import triton
import triton.language as tl

from examples.gallery.sampling import sample

SIZES = {"small": (4, 32000), "large": (256, 151936), "odd": (33, 50257)}


def inputs(rows, vocabulary):
    return (3 * torch.randn(rows, vocabulary, device="cuda")).bfloat16(), 50, 0.9, 0.8, 1234


def ours(logits, k, p, temperature, seed):
    return sample(logits, k, p, temperature, seed)


@triton.jit
def topk(x, K: tl.constexpr):
    """`tl.topk` gives no indices, so each goes into the low bits of its bf16's key."""
    bits = x.to(tl.uint16, bitcast=True).to(tl.uint32)
    keys = tl.where(bits >= 0x8000, bits ^ 0xFFFF, bits | 0x8000) << 16
    best = tl.topk(keys | (0xFFFF - tl.arange(0, x.shape[0])).to(tl.uint32), K)
    bits = tl.where(best >> 16 >= 0x8000, best >> 16 ^ 0x8000, best >> 16 ^ 0xFFFF)
    return bits.to(tl.uint16).to(tl.bfloat16, bitcast=True).to(tl.float32), 0xFFFF - (best & 0xFFFF).to(tl.int32)


@triton.autotune([triton.Config({"BLOCK": n}, num_warps=4) for n in (2048, 8192)], ["vocabulary"])
@triton.jit
def group_maxima(logits, maxima, vocabulary, groups, GROUP: tl.constexpr, BLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.program_id(1)
    offsets = i * BLOCK + tl.arange(0, BLOCK)
    scores = tl.load(logits + row * vocabulary + offsets, mask=offsets < vocabulary, other=-math.inf)
    own = i * (BLOCK // GROUP) + tl.arange(0, BLOCK // GROUP)
    tl.store(maxima + row * groups + own, tl.max(scores.reshape(BLOCK // GROUP, GROUP), 1), mask=own < groups)


@triton.autotune([triton.Config({}, num_warps=warps) for warps in (8, 16)], ["vocabulary"])
@triton.jit
def sample_kernel(
    logits,
    maxima,
    tokens,
    vocabulary,
    n,
    k,
    p,
    temperature,
    seed,
    K: tl.constexpr,
    GROUP: tl.constexpr,
    GROUPS: tl.constexpr,
):
    row = tl.program_id(0)
    offsets = tl.arange(0, GROUPS)
    _, groups = topk(tl.load(maxima + row * n + offsets, mask=offsets < n, other=-math.inf), K)
    groups = tl.sort(groups)
    candidates = groups[:, None] * GROUP + tl.arange(0, GROUP)
    scores = tl.load(logits + row * vocabulary + candidates, mask=candidates < vocabulary, other=-math.inf)
    scores, best = topk(scores.reshape(K * GROUP), K)
    ranks = tl.arange(0, K)
    weights = tl.where(ranks < k, tl.exp((scores - tl.max(scores)) / temperature), 0)
    starts = tl.cumsum(weights) - weights
    weights = tl.where(starts < p * tl.sum(weights), weights, 0)
    target = tl.rand(seed, row) * tl.sum(weights)
    choice = tl.max(tl.where((weights > 0) & (starts <= target), ranks, 0))
    slot = tl.sum(tl.where(ranks == choice, best, 0))
    tl.store(tokens + row, tl.sum(tl.where(ranks == slot // GROUP, groups, 0)) * GROUP + slot % GROUP)


def twin(logits, k, p, temperature, seed):
    rows, vocabulary = logits.shape
    group = min(1 << math.isqrt(vocabulary // k).bit_length(), 128)
    groups = triton.cdiv(vocabulary, group)
    maxima = logits.new_empty(rows, groups)
    tokens = logits.new_empty(rows, dtype=torch.int32)

    def grid(config):
        return rows, triton.cdiv(vocabulary, config["BLOCK"])

    group_maxima[grid](logits, maxima, vocabulary, groups, group)
    padded = triton.next_power_of_2(k), group, triton.next_power_of_2(max(groups, k))
    sample_kernel[(rows,)](logits, maxima, tokens, vocabulary, groups, k, p, temperature, seed, *padded)
    return tokens


def eager(logits, k, p, temperature, seed):
    scores, tokens = logits.topk(k)
    weights = (scores.float() / temperature).softmax(1)
    weights = torch.where(weights.cumsum(1) - weights < p, weights, 0)
    choice = (weights / torch.empty_like(weights).exponential_()).argmax(1, keepdim=True)
    return tokens.gather(1, choice)[:, 0]


def check(result, logits, k, p, temperature, seed):
    """Each contender has its own random numbers. Every token must be in its nucleus, and not always the likeliest."""
    scores = logits.double().topk(k).values
    chosen = logits.double().gather(1, result.long()[:, None])
    weights = (scores / temperature).softmax(1)
    ahead = torch.where(scores > chosen, weights, 0).sum(1)
    if not ((chosen[:, 0] >= scores[:, -1]) & (ahead < p + 1e-5)).all():
        raise AssertionError("a token is outside its nucleus")
    if len(result) >= 32 and not (ahead > 0).any():
        raise AssertionError("every token is the likeliest")
