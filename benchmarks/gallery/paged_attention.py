"""Paged decode attention's contenders. The twin also splits the keys, and combines the splits in a second kernel."""

import math

import torch
import triton
import triton.language as tl

from examples.gallery.paged_attention import paged_attention

# Sequences, the longest one's keys, heads, KV heads, D and the page size. Lengths run from half the longest up to it.
SIZES = {"small": (4, 1024, 32, 8, 128, 16), "large": (64, 4096, 32, 8, 128, 16), "odd": (13, 3001, 28, 4, 128, 16)}


def inputs(sequences, longest, heads, kv_heads, head_dim, page_size):
    torch.manual_seed(0)
    pages = sequences * triton.cdiv(longest, page_size)
    q = torch.randn(sequences, heads, head_dim, device="cuda", dtype=torch.bfloat16)
    k_cache, v_cache = (torch.randn(pages, page_size, kv_heads, head_dim, device="cuda", dtype=q.dtype) for _ in "kv")
    page_table = torch.randperm(pages, device="cuda", dtype=torch.int32).view(sequences, -1)
    lengths = torch.randint(longest // 2, longest + 1, (sequences,), device="cuda", dtype=torch.int32)
    return q, k_cache, v_cache, page_table, lengths


def ours(q, k_cache, v_cache, page_table, lengths):
    return paged_attention(q, k_cache, v_cache, page_table, lengths)


CONFIGS = [
    triton.Config({"BLOCK_N": keys}, num_warps=warps, num_stages=stages)
    for keys, warps, stages in [(32, 2, 3), (64, 4, 3), (64, 4, 5), (128, 4, 3)]
]


@triton.autotune(CONFIGS, key=["table_width", "KV_HEADS", "GROUP", "D"])
@triton.jit
def attend(
    q, k, v, page_table, lengths, partial, log_sums, scale, table_width,
    KV_HEADS: tl.constexpr, GROUP: tl.constexpr, D: tl.constexpr, PAGE: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    sequence, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    split, splits = tl.program_id(1), tl.num_programs(1)
    length = tl.load(lengths + sequence)
    rows = tl.program_id(0) * GROUP + tl.arange(0, 16)
    is_query = tl.arange(0, 16) < GROUP
    dims = tl.arange(0, D)
    queries = tl.load(q + rows[:, None] * D + dims, is_query[:, None], other=0)
    row_max = tl.full((16,), -1e30, tl.float32)
    row_sum = tl.full((16,), 1.0, tl.float32)
    acc = tl.zeros((16, D), tl.float32)
    for start in range(split * BLOCK_N, length, splits * BLOCK_N):
        positions = start + tl.arange(0, BLOCK_N)
        is_key = positions < length
        pages = tl.load(page_table + sequence * table_width + positions // PAGE, is_key, other=0)
        offsets = ((pages.to(tl.int64) * PAGE + positions % PAGE) * KV_HEADS + head)[:, None] * D + dims
        keys = tl.load(k + offsets, is_key[:, None], other=0)
        values = tl.load(v + offsets, is_key[:, None], other=0)
        logits = tl.dot(queries, keys.T) * scale
        logits = tl.where(is_key, logits, -float("inf"))
        new_max = tl.maximum(row_max, tl.max(logits, 1))
        p = tl.exp2(logits - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum = new_max, row_sum * rescale + tl.sum(p, 1)
        acc = tl.dot(p.to(values.dtype), values, acc * rescale[:, None])
    places = rows * splits + split
    tl.store(partial + places[:, None] * D + dims, acc / row_sum[:, None], is_query[:, None])
    tl.store(log_sums + places, row_max + tl.log2(row_sum), is_query)


@triton.jit
def combine(partial, log_sums, out, splits, SPLITS: tl.constexpr, D: tl.constexpr):
    row = tl.program_id(0)
    places = row * splits + tl.arange(0, SPLITS)
    is_split = tl.arange(0, SPLITS) < splits
    dims = tl.arange(0, D)
    parts = tl.load(partial + places[:, None] * D + dims, is_split[:, None], other=0)
    logs = tl.load(log_sums + places, is_split, other=-float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    tl.store(out + row * D + dims, tl.sum(parts * weights[:, None], 0) / tl.sum(weights, 0))


BLOCKS_PER_SM = 4  # to aim for


def twin(q, k_cache, v_cache, page_table, lengths):
    sequences, heads, head_dim = q.shape
    _, page_size, kv_heads, _ = k_cache.shape
    width = page_table.shape[1]
    sm_count = torch.cuda.get_device_properties(q.device).multi_processor_count
    splits = min(triton.cdiv(BLOCKS_PER_SM * sm_count, sequences * kv_heads), triton.cdiv(width * page_size, 64))
    partial = q.new_empty(sequences, heads, splits, head_dim, dtype=torch.float32)
    log_sums = q.new_empty(sequences, heads, splits, dtype=torch.float32)
    out = torch.empty_like(q)
    scale = math.log2(math.e) / math.sqrt(head_dim)
    arrays = q, k_cache, v_cache, page_table, lengths, partial, log_sums
    attend[sequences * kv_heads, splits](*arrays, scale, width, kv_heads, heads // kv_heads, head_dim, page_size)
    combine[(sequences * heads,)](partial, log_sums, out, splits, triton.next_power_of_2(splits), head_dim)
    return out


def eager(q, k_cache, v_cache, page_table, lengths):
    k, v = (cache[page_table].flatten(1, 2).transpose(1, 2) for cache in (k_cache, v_cache))
    is_key = torch.arange(k.shape[2], device=q.device) < lengths[:, None]
    grouped = q.unflatten(1, (k.shape[1], -1))
    return torch.nn.functional.scaled_dot_product_attention(grouped, k, v, is_key[:, None, None]).flatten(1, 2)


def check(result, q, k_cache, v_cache, page_table, lengths):
    group = q.shape[1] // k_cache.shape[2]
    for found, queries, pages, length in zip(result, q, page_table, lengths.tolist(), strict=True):
        k, v = (cache[pages].flatten(0, 1)[:length].transpose(0, 1).float() for cache in (k_cache, v_cache))
        logits = queries.float().unflatten(0, (-1, group)) @ k.mT / math.sqrt(q.shape[2])
        torch.testing.assert_close(found.float(), (logits.softmax(-1) @ v).flatten(0, 1), rtol=2**-7, atol=1e-3)
