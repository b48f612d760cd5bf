"""Top-k and top-p sampling of the next token, without sorting the vocabulary.

The k largest logits lie in the k groups of adjacent tokens that have the largest maxima. So one kernel streams the
logits and keeps each group's maximum. A second, with a block for each row, picks the k groups, and then the k tokens
among theirs. Of 151936 logits, it ranks about 5600.
"""

import math

import numpy as np
import torch

import lanewise as lw

BLOCK = 2048
THREADS = 256
LARGEST_K = 128


@lw.kernel
def group_maxima(logits, maxima, GROUP: lw.Const):
    row, i = lw.block_idx.x, lw.block_idx.y
    scores = lw.f32(lw.block.load(logits[row].tile(BLOCK, i), fill=-math.inf))
    scores.reshape(-1, GROUP).max(1).store(maxima[row].tile(BLOCK // GROUP, i))


@lw.kernel
def sample_kernel(logits, maxima, tokens, p, temperature, seed: lw.u64, K: lw.Const, GROUP: lw.Const, GROUPS: lw.Const):
    row = lw.block.index
    scratch = lw.shared(lw.u64, 4 * THREADS)
    _, groups = lw.block.load(maxima[row].tile(GROUPS, 0), fill=-math.inf).topk(K, scratch=scratch)
    groups = groups.sort(scratch=scratch)  # so that ties go to the lowest token
    slots = lw.block.arange(K * GROUP)
    candidates = groups.gather(slots // GROUP, scratch=scratch) * GROUP + slots % GROUP
    scores, best = logits[row].tile(GROUPS * GROUP, 0).at(candidates).load(fill=-math.inf).topk(K, scratch=scratch)
    weights = lw.exp((lw.f32(scores) - scores.max(scratch=scratch)) / temperature)
    starts = weights.cumsum(scratch=scratch) - weights
    weights = lw.where(starts < p * weights.sum(scratch=scratch), weights, 0)
    target = lw.random.uniform(seed, row) * weights.sum(scratch=scratch)
    choice = lw.where((weights > 0) & (starts <= target), best.coords(0), 0).max(scratch=scratch)
    slot = best.gather(choice, scratch=scratch)
    tokens.at(row).store(groups.gather(slot // GROUP, scratch=scratch) * GROUP + slot % GROUP, mask=lw.block.leader)


@lw.operator
def sample(logits, k, p: lw.f32, temperature: lw.f32, seed: lw.u64):
    """A token for each row, from the fewest of its `k` likeliest that have the share `p` of their probability."""
    rows, vocabulary = logits.shape
    if not 1 <= k <= min(vocabulary, LARGEST_K):
        raise ValueError(f"k must be from 1 to {min(vocabulary, LARGEST_K)}; found {k}")
    if not (0 < p <= 1 and temperature > 0):
        raise ValueError(f"p must be above 0 and at most 1, and the temperature above 0; found {p} and {temperature}")
    group = min(1 << math.isqrt(vocabulary // k).bit_length(), 128)  # so that the two rankings are about as long
    groups = lw.cdiv(vocabulary, group)
    maxima = lw.empty((rows, groups), logits.dtype, like=logits)
    tokens = lw.empty(rows, lw.i32, like=logits)
    group_maxima[(rows, lw.cdiv(vocabulary, BLOCK)), 128](logits, maxima, group)
    sample_kernel[rows, THREADS](logits, maxima, tokens, p, temperature, seed, k, group, max(groups, k))
    return tokens


def main():
    logits = 3 * torch.randn(4, 32000, device="cuda" if torch.cuda.is_available() else "cpu")
    tokens = sample(logits, 50, 0.9, 1.0, seed=1).tolist()
    for row, token in zip(logits.cpu().numpy(), tokens, strict=True):
        likeliest = np.exp(np.sort(row)[-50:])
        assert likeliest[likeliest > np.exp(row[token])].sum() < 0.9 * likeliest.sum()
    print(f"the tokens {tokens} are in their nuclei on {logits.device}")


if __name__ == "__main__":
    main()
