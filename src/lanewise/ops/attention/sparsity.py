"""`ops.select_blocks`: a `block_mask` from the attention between the means of each 64 queries and of each 64 keys."""

from __future__ import annotations

import math

import lanewise as lw
from lanewise import nv
from lanewise.layout import blocked
from lanewise.ops.attention import checks
from lanewise.ops.attention.int8.config import padded_head_dim
from lanewise.ops.attention.masks import MASK_BLOCK
from lanewise.ops.common import pdl
from lanewise.ops.common.checks import require_finite
from lanewise.ops.common.reduce import total, warp_sum
from lanewise.ops.common.results import AnyArray, empty
from lanewise.ops.gemm.api import matmul
from lanewise.ops.registry import implementation, operator

_POOL = 64  # tokens in a mean
_POOLS = MASK_BLOCK // _POOL  # in a block
_WARPS = 4


@lw.kernel
def pool_tokens(x: lw.Tensor, means: lw.Tensor, *, HEAD_DIM: lw.Const, IS_KEY: lw.Const) -> None:
    """`means` is bf16 [batch, head, pool, 2, channel]. A warp takes a pool.

    A key's second term is what the first one's rounding lost, since keys often share a large offset. A query's repeats.
    """
    rest, pool = divmod(lw.block_idx.x * _WARPS + lw.warp_idx, means.shape[2])
    batch, head = divmod(rest, means.shape[1])
    shape = 2048 // HEAD_DIM, HEAD_DIM
    layout = blocked(shape, lw.warp.size, vector=8)
    pdl.wait_and_launch_dependents()
    if batch < means.shape[0]:
        tokens = x[batch, head, pool * _POOL :]
        tiles = [lw.warp.load(tokens.tile(shape, (i, 0)), layout) for i in lw.unroll(_POOL // shape[0])]
        mean = total(lw.f32(tile) for tile in tiles).sum(axis=0) / lw.f32(lw.minimum(tokens.shape[0], _POOL))
        rounded = lw.f32(lw.bf16(mean))
        for i, term in enumerate([rounded, mean - rounded if IS_KEY else rounded]):
            term.store(means[batch, head, pool, i, :HEAD_DIM])


@lw.device
def _add_masses(scores: lw.Tensor, scale: float, keys: int, masses: lw.Tensor) -> None:
    """By one warp: the share of one pool's attention that each block gets. A pool of keys weighs as many as it has."""
    own_blocks = range(lw.lane_idx, len(masses), lw.warp.size)

    def logits(block: lw.Scalar) -> lw.Vector:
        sizes = keys - lw.i32(block) * MASK_BLOCK - lw.vector(range(0, MASK_BLOCK, _POOL), lw.i32)
        weights = lw.f32(lw.minimum(lw.maximum(sizes, 0), _POOL))
        return scores.tile(_POOLS, block).load() * scale + lw.log(weights, fast=True)

    largest = lw.f32(-math.inf)
    for block in own_blocks:
        largest = lw.maximum(largest, max(logits(block)))
    largest = lw.warp.full(largest, lw.f32, blocked(lw.warp.size, lw.warp.size)).max()
    row_sum = lw.f32(0)
    for block in own_blocks:
        row_sum += total(lw.exp(logits(block) - largest, fast=True))
    inverse = 1 / warp_sum(row_sum)
    for block in own_blocks:
        masses[block] += total(lw.exp(logits(block) - largest, fast=True)) * inverse


@lw.device
def _keep_largest(masses: lw.Tensor, count: int, kept: lw.Tensor) -> None:
    """By one warp. It finds the least mass that is kept bit by bit; of equal ones, the earliest stay. So do NaNs."""
    bits = masses.view(lw.u32)

    @lw.device
    def how_many_reach(threshold: lw.Value) -> lw.Value:
        found = lw.i32(0)
        for i in range(lw.lane_idx, lw.cdiv(len(bits), 8), lw.warp.size):
            found += total(lw.i32(bits.tile(8, i).load() >= threshold))
        return warp_sum(found)

    least = lw.u32(0)
    for bit in range(30, -1, -1):
        raised = least | lw.u32(1) << bit
        least = lw.where(how_many_reach(raised) >= count, raised, least)
    spare = count - how_many_reach(least + 1)
    for first in range(0, len(bits), lw.warp.size):
        block = first + lw.lane_idx
        own = bits.at(block).load(mask=block < len(bits))
        ties = nv.vote_sync(own == least)
        earlier_ties = lw.i32(lw.popcount(ties & (lw.u32(1) << lw.lane_idx) - 1))
        is_kept = (own > least) | (own == least) & (earlier_ties < spare) | lw.isnan(own.view(lw.f32))
        kept.at(block).store(is_kept, mask=block < len(bits))
        spare -= lw.i32(lw.popcount(ties))


@lw.kernel
def keep_heaviest(
    scores: lw.Unaligned, scale: float, keys: int, count: int, masses: lw.Tensor, kept: lw.Unaligned
) -> None:
    """A warp takes a row of `kept`, and keeps the `count` blocks that get most of its pools' attention."""
    rest, q_block = divmod(lw.block_idx.x * _WARPS + lw.warp_idx, kept.shape[2])
    batch, head = divmod(rest, kept.shape[1])
    pdl.wait_and_launch_dependents()
    if batch < kept.shape[0]:
        own_masses = masses[batch, head, q_block]
        for block in range(lw.lane_idx, len(own_masses), lw.warp.size):
            own_masses[block] = 0
        for pool in range(q_block * _POOLS, lw.minimum((q_block + 1) * _POOLS, scores.shape[2])):
            _add_masses(scores[batch, head, pool], scale, keys, own_masses)
        lw.warp.sync()
        _keep_largest(own_masses, count, kept[batch, head, q_block])


@operator(autocast=("q", "k"))
def select_blocks(q: AnyArray, k: AnyArray, keep: float = 0.25, *, scale: float | None = None) -> AnyArray:
    """A `block_mask` for arrays of [B, H, L, D], in which each block of queries keeps that share of the keys.

    It keeps those that pooled queries and keys attend to most. Attention under it is lossy: check your model's outputs.
    """
    checks.require_queries_and_keys(q, k)
    require_finite("scale", scale)
    if not 0 < keep <= 1:
        raise ValueError(f"keep must be a share above 0 and at most 1; found {keep}")
    return empty((*q.shape[:2], checks.mask_blocks(q.shape[2]), checks.mask_blocks(k.shape[2])), lw.bool_, like=q)


def _pooled(x: lw.Array, is_key: bool) -> lw.Array:
    head_dim = padded_head_dim(x.shape[3])
    shape = *x.shape[:2], lw.cdiv(x.shape[2], _POOL)
    means = lw.empty((*shape, 2, head_dim), lw.bf16, like=x)
    launch = pdl.launch(pool_tokens, lw.target_of(x), lw.cdiv(math.prod(shape), _WARPS), 32 * _WARPS)
    launch(x, means, HEAD_DIM=head_dim, IS_KEY=is_key)
    return means.reshape(*shape, -1)


@implementation(select_blocks)
def _launch_select_blocks(q: lw.Array, k: lw.Array, keep: float, scale: float | None, result: lw.Array) -> None:
    checks.require_chip("select_blocks", q)
    if not result.size:
        return
    q_means = _pooled(q, is_key=False)
    k_means = _pooled(k, is_key=True)
    by_kv_head = q_means.reshape(*k.shape[:2], -1, q_means.shape[3])
    scores = matmul(by_kv_head, k_means.mT, out_dtype=lw.f32).reshape(*q_means.shape[:3], -1)
    blocks = result.shape[3]
    masses = lw.empty((*result.shape[:3], blocks + -blocks % 8), lw.f32, like=q)[..., :blocks]
    count = math.ceil(round(keep * blocks, 6))
    launch = pdl.launch(keep_heaviest, lw.target_of(q), lw.cdiv(math.prod(result.shape[:3]), _WARPS), 32 * _WARPS)
    launch(scores, q.shape[3] ** -0.5 if scale is None else scale, k.shape[2], max(count, 1), masses, result)
