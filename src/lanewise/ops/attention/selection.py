"""What a key mask, which is the same for every query, does ahead of quantisation: it chooses the keys.

Hidden keys are left out, so they cost nothing and touch no scale. Those that remain fill the blocks from the first on.

Under `is_causal`, or where the heads that share the keys have different masks, keys must keep their places. Hidden ones
then become holes, and each head gets lists of the blocks in which it sees something.
"""

from __future__ import annotations

import math

import lanewise as lw
from lanewise import nv
from lanewise.layout import blocked
from lanewise.ops.attention.config import BLOCK_N
from lanewise.ops.attention.masks import BEFORE, FULL, INDICES, PARTIAL
from lanewise.ops.common import pdl

_THREADS = 1024
_NEGLIGIBLE = -9000.0  # a bias this far below the largest hides its key, as -10000 and a type's lowest number mean to


def _bias(mask: lw.Tensor, key: lw.Scalar) -> lw.Value:
    """Past the end it is -inf."""
    if mask.dtype is lw.bool_:
        return lw.where(mask.at(key).load(mask=key < mask.shape[0], fill=False), 0.0, -math.inf)
    return lw.f32(mask.at(key).load(mask=key < mask.shape[0], fill=-math.inf))


def _earlier_lanes(ballot: lw.Value) -> lw.Value:
    """How many of a ballot's lanes come before the caller."""
    return lw.i32(lw.popcount(ballot & (lw.u32(1) << lw.lane_idx) - 1))


@lw.kernel
def select_keys(mask: lw.Tensor, order: lw.Tensor, counts: lw.Tensor, biases: lw.Tensor | None) -> None:
    """List the visible keys of each [Lk] row: those with the largest bias, which softmax ignores, and then the rest."""
    place = divmod(lw.block_idx.x, mask.shape[1])
    row = mask[place]
    lane = lw.lane_idx
    warp_counts = lw.shared(lw.i32, (2, lw.warp.count))
    scratch = lw.shared(lw.f32, lw.warp.count)
    keys_per_warp = lw.cdiv(row.shape[0], _THREADS) * 32
    own_keys = range(lw.warp_idx * keys_per_warp + lane, (lw.warp_idx + 1) * keys_per_warp, 32)
    pdl.wait_and_launch_dependents()

    largest = lw.f32(0)
    if biases is not None:
        largest = lw.f32(-math.inf)
        for key in own_keys:
            largest = max(largest, _bias(row, key))
        largest = lw.block.full(largest, lw.f32, blocked(_THREADS, _THREADS)).max(scratch=scratch)

    def classify(key: lw.Scalar) -> tuple[lw.Value, lw.Vector]:
        """Its bias, and the ballots of the warp's keys that have none and that have one."""
        given = _bias(row, key)
        bias = given - largest
        is_hidden = (given == -math.inf) | (bias < _NEGLIGIBLE)
        return bias, lw.vector([nv.vote_sync(bias == 0), nv.vote_sync((bias != 0) & ~is_hidden)])

    own_counts = lw.vector([0, 0], lw.i32)
    for key in own_keys:
        own_counts += lw.i32(lw.popcount(classify(key)[1]))
    warp_counts[:, lw.warp_idx].store(own_counts, mask=lw.warp.leader)
    lw.block.sync()
    unbiased, biased = (nv.redux_sync(warp_counts[kind, lane], op="add") for kind in (0, 1))
    before = [nv.redux_sync(lw.where(lane < lw.warp_idx, warp_counts[kind, lane], 0), op="add") for kind in (0, 1)]
    counts[place][:2].store(lw.vector([unbiased, unbiased + biased]), mask=lw.block.leader)

    if biases is not None:  # the last block is read whole
        for unused in range(unbiased + biased + lw.thread_idx.x, row.shape[0], _THREADS):
            biases[(*place, unused)] = -math.inf
    next_slots = lw.vector([before[0], unbiased + before[1]])
    for key in own_keys:
        bias, ballots = classify(key)
        for first_slot, ballot in zip(next_slots, ballots, strict=True):
            if ballot >> lane & 1:
                slot = first_slot + _earlier_lanes(ballot)
                order[(*place, slot)] = key
                if biases is not None:
                    biases[(*place, slot)] = bias
        next_slots += lw.i32(lw.popcount(ballots))


@lw.kernel
def mark_keys(mask: lw.Tensor, order: lw.Tensor) -> None:
    """Where keys must keep their places: -1 for each that all the query heads of its K head hide."""
    rest, part = divmod(lw.block_idx.x, lw.cdiv(order.shape[2], _THREADS))
    batch, kv_head = divmod(rest, order.shape[1])
    heads_per_kv_head = mask.shape[1] // order.shape[1]
    key = part * _THREADS + lw.thread_idx.x
    is_seen = lw.bool_(False)
    pdl.wait_and_launch_dependents()
    for member in range(heads_per_kv_head):
        is_seen |= _bias(mask[batch, kv_head * heads_per_kv_head + member], key) != -math.inf
    order.at(batch, kv_head, key).store(lw.where(is_seen, key, -1), mask=key < order.shape[2])


@lw.kernel
def measure_blocks(mask: lw.Tensor, ranges: lw.Tensor) -> None:
    """`ranges` [B, H, blocks, 2] gets the least and the greatest bias of each block of keys. A warp takes one."""
    rest, block = divmod(lw.block_idx.x, ranges.shape[2])
    place = divmod(rest, mask.shape[1])
    pdl.wait_and_launch_dependents()
    keys = lw.warp.full(0, lw.i32, blocked(BLOCK_N, lw.warp.size)).coords(0) + lw.i32(block) * BLOCK_N
    biases = keys.map(lambda own: lw.vector(_bias(mask[place], key) for key in own))
    ranges[(*place, block)][:2].store(lw.vector([biases.min(), biases.max()]), mask=lw.warp.leader)


@lw.kernel
def list_blocks(ranges: lw.Tensor, lists: lw.Tensor, *, CAUSAL: lw.Const) -> None:
    """Sort each row's blocks into the `lists` of `MaskArgs`. A warp takes a row.

    A bias is negligible only beside one that the same queries see, which under `is_causal` must come before it.
    """
    place = divmod(lw.block_idx.x, ranges.shape[1])
    row = ranges[place]
    own_lists = lists[place]
    blocks = lw.i32(ranges.shape[2])
    own_blocks = range(lw.lane_idx, (blocks // lw.warp.size + 1) * lw.warp.size, lw.warp.size)
    pdl.wait_and_launch_dependents()
    largest = lw.f32(-math.inf)
    for block in own_blocks:
        largest = max(largest, row.at(block, 1).load(mask=block < blocks, fill=-math.inf))
    largest = lw.warp.full(largest, lw.f32, blocked(lw.warp.size, lw.warp.size)).max()

    listed = lw.vector([0, 0], lw.i32)
    has_seen_largest = lw.bool_(not CAUSAL)
    for block in own_blocks:
        least, most = (row.at(block, i).load(mask=block < blocks, fill=-math.inf) for i in range(2))
        with_largest = nv.vote_sync(most == largest)
        follows_largest = has_seen_largest | (_earlier_lanes(with_largest) > 0)
        is_empty = (most == -math.inf) | (most - largest < _NEGLIGIBLE) & follows_largest
        is_full = (least == 0) & (most == 0)
        ballots = {FULL: nv.vote_sync(~is_empty & is_full), PARTIAL: nv.vote_sync(~is_empty & ~is_full)}
        for kind, ballot in ballots.items():
            slot = listed[kind] + _earlier_lanes(ballot)
            own_lists.at(kind, BEFORE, block).store(slot, mask=block <= blocks)
            own_lists.at(kind, INDICES, slot).store(block, mask=ballot >> lw.lane_idx & 1 == 1)
        listed += lw.i32(lw.popcount(lw.vector(ballots.values())))
        has_seen_largest |= with_largest != 0


def compact(mask: lw.Array, counts: lw.Array, biases: lw.Array | None) -> lw.Array:
    """Fill in `counts` and `biases` from a mask [B, H, Lk], and return each slot's key."""
    order = lw.empty(mask.shape, lw.i32, like=mask)
    launch = pdl.launch(select_keys, lw.target_of(mask), mask.shape[0] * mask.shape[1], _THREADS)
    launch(mask, order, counts, biases and biases[:, :, 0])
    return order


def list_in_place(mask: lw.Array, lists: lw.Array, kv_heads: int, is_causal: bool) -> lw.Array:
    """Fill in `lists` from a mask [B, H, Lk], and return each slot's key."""
    batch, heads, keys = mask.shape
    blocks = lists.shape[-1] - 1
    target = lw.target_of(mask)
    order = lw.empty((batch, min(heads, kv_heads), keys), lw.i32, like=mask)
    ranges = lw.empty((batch, heads, blocks, 2), lw.f32, like=mask)
    pdl.launch(mark_keys, target, batch * order.shape[1] * lw.cdiv(keys, _THREADS), _THREADS)(mask, order)
    pdl.launch(measure_blocks, target, batch * heads * blocks, 32)(mask, ranges)
    pdl.launch(list_blocks, target, batch * heads, 32)(ranges, lists, CAUSAL=is_causal)
    return order
