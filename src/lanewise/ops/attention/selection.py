"""What a mask that is the same for every query does ahead of quantisation: it chooses the keys.

Hidden keys are left out, so they cost nothing and touch no scale. Those that remain fill the tiles from the first on.

Under `is_causal`, or where the heads that share the keys have different masks, keys must keep their places. Hidden ones
then become holes, and each head gets lists of the tiles in which it sees something.
"""

from __future__ import annotations

import math
from typing import Any

import lanewise as lw
from lanewise import nv
from lanewise.layout import blocked
from lanewise.ops.attention.launches import follow
from lanewise.ops.attention.operands import TILE
from lanewise.ops.attention.sight import BEFORE, MEMBERS, MIXED, PLAIN

THREADS = 1024
NEGLIGIBLE = -9000.0  # a bias this far below the largest hides its key, as -10000 and a type's lowest number mean to


def _bias(mask: Any, key: Any) -> Any:
    """Past the end it is -inf."""
    if mask.dtype is lw.bool_:
        return lw.where(mask.at(key).load(mask=key < mask.shape[0], fill=False), 0.0, -math.inf)
    return lw.f32(mask.at(key).load(mask=key < mask.shape[0], fill=-math.inf))


def _earlier(lanes: Any) -> Any:
    """How many of a mask of lanes come before the caller."""
    return lw.i32(lw.popcount(lanes & (lw.u32(1) << lw.lane_idx) - 1))


@lw.kernel
def select_keys(mask: Any, order: Any, counts: Any, biases: Any, *, PDL: lw.Const) -> None:
    """List the visible keys of each [Lk] row: those with the largest bias, which softmax ignores, and then the rest."""
    place = divmod(lw.block_idx.x, mask.shape[1])
    row, warps, lane = mask[place], lw.warp.count, lw.lane_idx
    found, peaks = lw.shared(lw.i32, (2, warps)), lw.shared(lw.f32, warps)
    share = lw.cdiv(row.shape[0], THREADS) * 32
    own = range(lw.warp_idx * share + lane, (lw.warp_idx + 1) * share, 32)
    follow(PDL)

    top = lw.f32(0)
    if biases is not None:
        top = lw.f32(-math.inf)
        for key in own:
            top = max(top, _bias(row, key))
        top = lw.block.full(top, lw.f32, blocked(THREADS, THREADS)).max(scratch=peaks)

    def classify(key: Any) -> tuple[Any, Any, Any]:
        """Its bias, and the masks of the warp's lanes whose keys are of the first kind and of the second."""
        given = _bias(row, key)
        is_hidden = (given == -math.inf) | (given - top < NEGLIGIBLE)
        return given - top, nv.vote_sync(given - top == 0), nv.vote_sync((given - top != 0) & ~is_hidden)

    numbers = lw.vector([0, 0], lw.i32)
    for key in own:
        numbers += lw.i32(lw.popcount(lw.vector(classify(key)[1:])))
    found[:, lw.warp_idx].store(numbers, mask=lw.warp.leader)
    lw.block.sync()
    totals = [nv.redux_sync(found[kind, lane], op="add") for kind in (0, 1)]
    before = [nv.redux_sync(lw.where(lane < lw.warp_idx, found[kind, lane], 0), op="add") for kind in (0, 1)]
    counts[place][:2].store(lw.vector([totals[0], sum(totals)]), mask=lw.block.leader)

    if biases is not None:  # the last tile is read whole
        for slot in range(sum(totals) + lw.thread_idx.x, row.shape[0], THREADS):
            biases[(*place, slot)] = -math.inf
    slots = lw.vector([before[0], totals[0] + before[1]])
    for key in own:
        bias, *kinds = classify(key)
        for first, lanes in zip(slots, kinds, strict=True):
            if lanes >> lane & 1:
                slot = first + _earlier(lanes)
                order[(*place, slot)] = key
                if biases is not None:
                    biases[(*place, slot)] = bias
        slots += lw.i32(lw.popcount(lw.vector(kinds)))


@lw.kernel
def mark_keys(mask: Any, order: Any, *, PDL: lw.Const) -> None:
    """Where keys must keep their places: -1 for each that all the query heads of its group hide."""
    rest, i = divmod(lw.block_idx.x, lw.cdiv(order.shape[2], THREADS))
    (batch, head), group = divmod(rest, order.shape[1]), mask.shape[1] // order.shape[1]
    key, is_seen = i * THREADS + lw.thread_idx.x, False
    follow(PDL)
    for member in range(group):
        is_seen |= _bias(mask[batch, head * group + member], key) != -math.inf
    order.at(batch, head, key).store(lw.where(is_seen, key, -1), mask=key < order.shape[2])


@lw.kernel
def measure_tiles(mask: Any, ranges: Any, *, PDL: lw.Const) -> None:
    """`ranges` [B, H, tiles, 2] gets the least and the greatest bias of each tile. A warp takes one."""
    rest, tile = divmod(lw.block_idx.x, ranges.shape[2])
    place, layout = divmod(rest, mask.shape[1]), blocked(TILE, lw.warp.size)
    follow(PDL)
    keys = lw.warp.full(0, lw.i32, layout).coords(0) + lw.i32(tile) * TILE
    biases = keys.map(lambda own: lw.vector(_bias(mask[place], key) for key in own))
    ranges[(*place, tile)][:2].store(lw.vector([biases.min(), biases.max()]), mask=lw.warp.leader)


@lw.kernel
def list_tiles(ranges: Any, lists: Any, *, CAUSAL: lw.Const, PDL: lw.Const) -> None:
    """Sort each row's tiles into `lists` [B, H, kind, 2, tiles + 1], as `sight` reads them. A warp takes a row.

    A bias is negligible only beside one that the same queries see, which under `is_causal` must come before it.
    """
    place = divmod(lw.block_idx.x, ranges.shape[1])
    row, own, tiles = ranges[place], lists[place], lw.i32(ranges.shape[2])
    rounds = range(lw.lane_idx, (tiles // lw.warp.size + 1) * lw.warp.size, lw.warp.size)
    follow(PDL)
    top = lw.f32(-math.inf)
    for tile in rounds:
        top = max(top, row.at(tile, 1).load(mask=tile < tiles, fill=-math.inf))
    top = lw.warp.full(top, lw.f32, blocked(lw.warp.size, lw.warp.size)).max()

    before, has_seen_top = lw.vector([0, 0], lw.i32), lw.bool_(not CAUSAL)
    for tile in rounds:
        least, most = (row.at(tile, i).load(mask=tile < tiles, fill=-math.inf) for i in range(2))
        tops = nv.vote_sync(most == top)
        is_empty = (most == -math.inf) | (most - top < NEGLIGIBLE) & (has_seen_top | (_earlier(tops) > 0))
        is_plain = (least == 0) & (most == 0)
        kinds = {PLAIN: nv.vote_sync(~is_empty & is_plain), MIXED: nv.vote_sync(~is_empty & ~is_plain)}
        for kind, lanes in kinds.items():
            slot = before[kind] + _earlier(lanes)
            own.at(kind, BEFORE, tile).store(slot, mask=tile <= tiles)
            own.at(kind, MEMBERS, slot).store(tile, mask=lanes >> lw.lane_idx & 1 == 1)
        before, has_seen_top = before + lw.i32(lw.popcount(lw.vector(kinds.values()))), has_seen_top | (tops != 0)
