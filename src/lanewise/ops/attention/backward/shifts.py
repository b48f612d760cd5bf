"""Gradients for a query whose every key has a huge negative bias, as left padding has under an additive mask.

In f32 the bias swallows the scores, so the keys with the highest bias share the weight evenly. It swallows their number
in the log-sum-exp too, which cannot then give the weights back. Such a query gets that bias as its *shift*, and the
logarithm of that number as its log-sum-exp.
"""

from __future__ import annotations

import math

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.masks import MASK_BLOCK, BlockMask, in_log2_units
from lanewise.ops.common import pdl
from lanewise.ops.common.reduce import butterfly, warp_sum

_HUGE_BIAS = -(2.0**24)  # in units of log2
_WARPS = 4


def shifted(logits: lw.Tile, shifts: lw.Tile) -> lw.Tile:
    return lw.where(shifts < 0, lw.minimum(logits - shifts, 0.0), logits)


@lw.device
def _highest_bias(
    mask: BlockMask, block_mask: lw.Tensor | None, head: tuple[lw.Value, lw.Value], query: lw.Value
) -> tuple[lw.Value, lw.Value]:
    """By a warp: that of the keys that the query sees, and how many have it."""
    assert mask.attn_mask is not None
    biases = mask.attn_mask[head][query] if mask.has_dense_array else mask.attn_mask[head]
    first = 0 if mask.lowest is None else lw.maximum(query + mask.lowest, 0)
    highest = lw.f32(-math.inf)
    count = lw.i32(0)
    for key in range(first + lw.lane_idx, lw.i32(mask.end_of_keys(query)), lw.warp.size):
        if block_mask is None or block_mask[head][query // MASK_BLOCK, key // MASK_BLOCK]:
            bias = in_log2_units(biases[key])
            count = lw.where(bias > highest, 0, count) + lw.i32(bias >= highest)
            highest = lw.maximum(highest, bias)
    of_warp = butterfly(highest, lw.maximum, lw.warp.size)
    return of_warp, warp_sum(lw.where(highest == of_warp, count, 0))


@lw.kernel
def find_shifts(
    mask: BlockMask, block_mask: lw.Unaligned | None, lse: lw.Unaligned, shifted_lse: lw.Unaligned, shifts: lw.Unaligned
) -> None:
    """A thread takes a query, and its warp helps if that may need a shift."""
    rest, block = divmod(lw.block_idx.x, lw.cdiv(lse.shape[2], lw.block.size))
    head = divmod(rest, lse.shape[1])
    query = lw.i32(block) * lw.block.size + lw.block.rank
    is_query = query < lse.shape[2]
    pdl.wait_and_launch_dependents()
    own_lse = lse[head].at(query).load(mask=is_query)
    shift = lw.f32(0)
    waiting = nv.vote_sync((own_lse < _HUGE_BIAS / 2) & (own_lse > -math.inf))
    while waiting != 0:
        lane = lw.i32(lw.ctz(waiting))
        highest, count = _highest_bias(mask, block_mask, head, lw.shuffle(query, lane))
        if lane == lw.lane_idx and highest < _HUGE_BIAS:
            shift = highest
            own_lse = lw.log(lw.f32(count))
        waiting &= waiting - 1
    shifted_lse[head].at(query).store(own_lse, mask=is_query)
    shifts[head].at(query).store(shift, mask=is_query)


def with_shifts(mask: BlockMask, block_mask: lw.Array | None, lse: lw.Array) -> tuple[lw.Array, lw.Array | None]:
    """The log-sum-exp of the shifted logits, and the shifts if the mask is additive."""
    if not mask.is_additive:
        return lse, None
    shifted_lse, shifts = (lw.empty(lse.shape, lw.f32, like=lse) for _ in range(2))
    grid = math.prod(lse.shape[:2]) * lw.cdiv(lse.shape[2], 32 * _WARPS)
    pdl.launch(find_shifts, lw.target_of(lse), grid, 32 * _WARPS)(mask, block_mask, lse, shifted_lse, shifts)
    return shifted_lse, shifts
