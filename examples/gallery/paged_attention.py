"""Attention for one new token of each sequence, over a paged KV cache, with grouped queries (GQA). For Hopper.

The keys of each sequence and KV head are split among blocks, as in Flash-Decoding. In a block, one thread follows the
page table and loads by TMA, and one warp attends with all the queries of the head. A second kernel combines the splits.

The unused slots of a page may hold NaN, which a weight of 0 would not hide. So a sequence's last box is moved back
until it ends with the last key. What then lies before the page is filled with zeros.

`python examples/gallery/paged_attention.py` checks it on the GPU, or else in the simulator.
"""

import math

import numpy as np
import torch

import lanewise as lw
from lanewise import nv

BLOCK_N = 16  # keys in each step, which lie in one page
STAGES = 4
MOST_SPLITS = 128
FEWEST_STEPS = 8  # of a split of the longest sequence
BLOCKS_PER_SM = 3  # to aim for, which keep enough loads in flight


@lw.kernel
def attend(q, k, v, page_table, lengths, partial, log_sums, scale, BLOCK_M: lw.Const, BLOCK_D: lw.Const):
    split, head, sequence = lw.block_idx.z, lw.block_idx.x % k.shape[2], lw.block_idx.x // k.shape[2]
    consumer = lw.warps(0, 1)
    pipeline = lw.TmaPipeline(STAGES, (k, v), readers=consumer)
    nv.griddepcontrol_wait()
    nv.griddepcontrol_launch_dependents()
    length = lengths[sequence]
    starts = range(split * BLOCK_N, length, lw.grid_dim.z * BLOCK_N)
    if consumer.active:
        scores = lw.Accumulator(consumer, lw.f32, (BLOCK_M, BLOCK_N), using=nv.mma_sync, inputs=q.dtype)
        acc = lw.Accumulator(consumer, lw.f32, (BLOCK_M, BLOCK_D), using=nv.mma_sync, inputs=q.dtype)
        queries = consumer.load(q[sequence, head].tile((BLOCK_M, BLOCK_D), 0), scores.a_layout(BLOCK_D))
        row_max, row_sum = -1e30, 1.0  # as if after one key with no weight, so a split with no keys gives zeros
        acc.store(0)
        for start in starts:
            keys, values = pipeline.wait()
            lw.mma(scores, queries, keys.T, accumulate=False)
            logits = scores.load() * scale
            logits = lw.where(logits.coords(1) >= start + BLOCK_N - length, logits, -math.inf)
            new_max = lw.maximum(row_max, logits.max(1, keepdims=True))
            p = lw.exp2(logits - new_max, fast=True)
            rescale = lw.exp2(row_max - new_max, fast=True)
            row_max, row_sum = new_max, row_sum * rescale + p.sum(1, keepdims=True)
            acc.store(acc.load() * rescale)
            lw.mma(acc, q.dtype(p), values)
            nv.fence_proxy_async("shared")
            pipeline.release()
        lw.divide(acc.load(), row_sum, fast=True).store(partial[sequence, head, :, split].tile((BLOCK_M, BLOCK_D), 0))
        (row_max + lw.log2(row_sum, fast=True)).store(log_sums[sequence, head, :, split, None].tile((BLOCK_M, 1), 0))
    elif nv.elect_sync():
        for start in starts:
            page = page_table[sequence, start // k.shape[1]]
            slot = start % k.shape[1] - max(start + BLOCK_N - length, 0)
            pipeline.load(k.at(page, slot, head, 0), v.at(page, slot, head, 0))


@lw.kernel
def combine(partial, log_sums, out, SPLITS: lw.Const, COLUMNS: lw.Const):
    row, chunk = lw.block_idx.x, lw.block_idx.y
    nv.griddepcontrol_launch_dependents()
    nv.griddepcontrol_wait()
    parts = lw.warp.load(partial[row].tile((SPLITS, COLUMNS), (0, chunk))).T
    logs = lw.warp.load(log_sums[row].tile(SPLITS, 0), parts, fill=-math.inf)
    weights = lw.exp2(logs - logs.max(1, keepdims=True), fast=True)
    ((parts * weights).sum(1) / weights.sum(1)).store(out[row].tile(COLUMNS, chunk))


@lw.operator
def paged_attention(q, k_cache, v_cache, page_table, lengths):
    """`softmax(q @ k.T / sqrt(D)) @ v` over each sequence's first `lengths[sequence]` keys; with none, zeros.

    `q` is [sequences, heads, D], and the caches [pages, page size, KV heads, D], all f16 or bf16. The page size is a
    multiple of 16, and D a multiple of 8. `page_table[sequence]` lists a sequence's pages in order.
    """
    sequences, heads, head_dim = q.shape
    _, page_size, kv_heads, _ = k_cache.shape
    fits = k_cache.shape == v_cache.shape and k_cache.shape[3] == head_dim and kv_heads and heads % kv_heads == 0
    if not fits or page_size % BLOCK_N or page_table.shape[:-1] != (sequences,) or lengths.shape != (sequences,):
        shapes = ", ".join(str(array.shape) for array in (q, k_cache, v_cache, page_table, lengths))
        raise ValueError(f"the shapes {shapes} do not go together, or a page is not a multiple of {BLOCK_N} keys")
    if not q.size or not k_cache.size:
        return lw.zeros(q.shape, q.dtype, like=q)
    group = heads // kv_heads
    block_m, block_d = 16 * lw.cdiv(group, 16), 64 * lw.cdiv(head_dim, 64)
    most_steps = page_table.shape[1] * page_size // BLOCK_N
    splits = lw.cdiv(BLOCKS_PER_SM * lw.target_of(q).sm_count, sequences * kv_heads)
    splits = max(min(splits, most_steps // FEWEST_STEPS, MOST_SPLITS), 1)

    partial = lw.empty((sequences, kv_heads, group, splits, head_dim), lw.f32, like=q)
    log_sums = lw.empty(partial.shape[:-1], lw.f32, like=q)
    k, v = (lw.TensorMap(cache, (1, BLOCK_N, 1, block_d), swizzle=128) for cache in (k_cache, v_cache))
    grouped = q.reshape(sequences, kv_heads, group, head_dim)
    scale = math.log2(math.e) / math.sqrt(head_dim)
    launch = attend.configure((sequences * kv_heads, 1, splits), 64, pdl=True)
    launch(grouped, k, v, page_table, lengths, partial, log_sums, scale, block_m, block_d)

    out = lw.empty(q.shape, q.dtype, like=q)
    padded_splits = 1 << (splits - 1).bit_length()
    columns = min(max(1024 // padded_splits, 8), 128)  # so that a lane loads at most 32 values
    rows = sequences * heads
    launch = combine.configure((rows, lw.cdiv(head_dim, columns)), 32, pdl=True)
    launch(partial.reshape(rows, splits, -1), log_sums.reshape(rows, -1), out.reshape(rows, -1), padded_splits, columns)
    return out


def main():
    random = np.random.default_rng(0)
    q = random.standard_normal((2, 8, 64)).astype(np.float16)
    k_cache, v_cache = random.standard_normal((2, 20, 16, 2, 64)).astype(np.float16)
    page_table = random.permutation(20).astype(np.int32).reshape(2, 10)
    lengths = np.array([150, 37], np.int32)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    arrays = (torch.from_numpy(array).to(device) for array in (q, k_cache, v_cache, page_table, lengths))
    found = paged_attention(*arrays).cpu()
    for sequence, (pages, length) in enumerate(zip(page_table, lengths, strict=True)):
        k, v = (np.concatenate(cache[pages])[:length].repeat(4, axis=1).astype(float) for cache in (k_cache, v_cache))
        weights = np.exp(np.einsum("hd,nhd->hn", q[sequence], k) / 8)
        expected = np.einsum("hn,nhd->hd", weights / weights.sum(1, keepdims=True), v)
        np.testing.assert_allclose(found[sequence], expected, atol=2e-3)
    print(f"paged attention agrees with NumPy's on {device}")


if __name__ == "__main__":
    main()
