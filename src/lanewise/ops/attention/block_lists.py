"""Sorts the blocks of keys, for each block of queries, into those that are hidden, need a mask, or need none."""

from __future__ import annotations

import math
from collections.abc import Callable

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.masks import FIRST_ENTRY, FULL_COUNT, MASK_BLOCK, PARTIAL_COUNT, BlockLists, BlockMask
from lanewise.ops.attention.schedule import Work
from lanewise.ops.common import pdl
from lanewise.ops.common.reduce import warp_any
from lanewise.ops.common.structs import on_host, pack

USUAL_BIAS = -100.0  # beside a key with more, one with `hiding_bias` has no weight
_WARPS = (4, 16, 32)  # that survey the blocks of one list. Each is a kernel.
_AT_ONCE = 8  # rows of `attn_mask` whose loads are in flight together
_KEYS_PER_LANE = MASK_BLOCK // 32
# What is found in a block of `attn_mask`, among the pairs that the band shows.
HAS_FINITE, HAS_SEEN, HAS_BIAS, HAS_UNSEEN_KEY = (1 << i for i in range(4))
HIDDEN, FULL, PARTIAL = range(3)  # the kinds of block
_MARKED = HAS_UNSEEN_KEY  # added to a kind, it sets its entry's lowest bit
KINDS = 4  # a listed block's *visit* is its kind, plus this times the number of lower blocks in its list


def as_bias(given: lw.Vector) -> lw.Vector:
    return lw.where(given, 0.0, -math.inf) if given.dtype is lw.bool_ else lw.f32(given)


@lw.device
def _survey_block(mask: BlockMask, work: Work, block: lw.Scalar, is_full: lw.Value) -> tuple[lw.Value, lw.Value]:
    """By one warp. It gives what it found, and in bit i of each lane whether row `32 * i + lane` has a usual key."""
    assert mask.attn_mask is not None and mask.lists is not None and mask.lists.unseen is not None
    own = mask.attn_mask[work.batch, work.head]
    part = block * 32 + lw.lane_idx
    keys = lw.vector(range(_KEYS_PER_LANE), lw.i32) + lw.i32(part) * _KEYS_PER_LANE
    first_query = lw.i32(work.q_block) * MASK_BLOCK
    are_rows_alike = is_full if own.ndim == 1 else lw.bool_(False)
    is_finite = is_seen = is_biased = keys < 0
    usual_rows = lw.i32(0)
    for first_row in range(0, 1 if are_rows_alike else lw.minimum(mask.queries - first_query, MASK_BLOCK), _AT_ONCE):
        rows = [first_row + i for i in lw.unroll(_AT_ONCE)]
        queries = [lw.minimum(first_query + row, mask.queries - 1) for row in rows]
        loaded = [(own if own.ndim == 1 else own[query]).tile(_KEYS_PER_LANE, part).load() for query in queries]
        for row, query, bias in zip(rows, queries, map(as_bias, loaded), strict=True):
            in_band = keys < mask.end_of_keys(query)
            if mask.lowest is not None:
                in_band &= keys >= query + mask.lowest
            is_finite |= in_band & (bias != -math.inf)
            is_seen |= in_band & ~(bias <= mask.hiding_bias)
            is_biased |= in_band & (bias != 0)
            if mask.is_additive and warp_any(in_band & (bias > USUAL_BIAS)):
                usual_rows |= 0b1111 if are_rows_alike else lw.where(row % 32 == lw.lane_idx, 1 << row // 32, 0)
    is_unseen = ~is_seen & (keys < mask.keys)
    mask.lists.unseen[work.batch, work.head, work.q_block].tile(_KEYS_PER_LANE, part).store(is_unseen)
    found = {HAS_FINITE: is_finite, HAS_SEEN: is_seen, HAS_BIAS: is_biased, HAS_UNSEEN_KEY: is_unseen}
    return lw.i32(sum(lw.where(warp_any(flags), bit, 0) for bit, flags in found.items())), usual_rows


@lw.device
def _write_list(
    entries: lw.Tensor,
    first: lw.Value | int,
    end: lw.Value,
    kind_of: Callable[[lw.Value], lw.Value],
    visits: lw.Tensor | None = None,
) -> None:
    """By one warp. Past the `end`, a block's kind must be `HIDDEN`."""
    counts = lw.vector([0, 0], lw.i32)
    earlier_lanes = (lw.u32(1) << lw.lane_idx) - 1
    for start in range(first, end, 32):
        block = start + lw.lane_idx
        kind = kind_of(block)
        is_full = kind & FULL != 0
        ballots = lw.vector([nv.vote_sync(is_full), nv.vote_sync(kind & PARTIAL != 0)])
        before = counts + lw.i32(lw.popcount(ballots & earlier_lanes))
        place = lw.where(is_full, FIRST_ENTRY + before[FULL_COUNT], len(entries) - 1 - before[PARTIAL_COUNT])
        entries.at(place).store(2 * block + lw.i32(kind & _MARKED != 0), mask=kind != HIDDEN)
        if visits is not None:
            visits.at(block).store(sum(before) * KINDS + kind % KINDS, mask=kind != HIDDEN)
        counts += lw.i32(lw.popcount(ballots))
    entries[:FIRST_ENTRY].store(counts, mask=lw.warp.leader)


@lw.kernel
def list_blocks(
    mask: BlockMask, block_mask: lw.Unaligned | None, findings: lw.Unaligned | None, visits: lw.Unaligned | None
) -> None:
    """A block of threads fills in one of `mask.lists`, and in its row of `visits` the blocks that it lists."""
    assert mask.lists is not None
    rest, q_block = divmod(lw.block_idx.x, mask.lists.entries.shape[2])
    batch, head = divmod(rest, mask.lists.entries.shape[1])
    work = Work(batch, head, q_block, 0)
    first_query = lw.i32(q_block) * MASK_BLOCK
    first, end = mask.seen_range(first_query, MASK_BLOCK, MASK_BLOCK)
    first_full, end_full = mask.full_range(first_query, MASK_BLOCK, MASK_BLOCK)
    pdl.wait_and_launch_dependents()

    def is_kept(block: lw.Scalar) -> lw.Value:
        is_inside = block < end
        return is_inside if block_mask is None else block_mask[work[:3]].at(block).load(mask=is_inside)

    def is_in_band(block: lw.Scalar) -> lw.Value:
        return (first_full <= block) & (block < end_full)

    needed = lw.i32(HAS_FINITE)
    if findings is not None:
        usual_rows = lw.i32(0)
        for block in range(first + lw.warp_idx, end, lw.warp.count):
            if is_kept(block):
                found, rows = _survey_block(mask, work, block, is_in_band(block))
                findings[work[:3]].at(block).store(found, mask=lw.warp.leader)
                usual_rows |= rows
        by_warp = lw.shared(lw.i32, (lw.warp.count, 32))
        by_warp[lw.warp_idx, lw.lane_idx] = usual_rows
        lw.block.sync()
        for other in by_warp[:, lw.lane_idx].load():
            usual_rows |= other
        own_rows = lw.vector(range(0, MASK_BLOCK, 32), lw.i32) + lw.lane_idx
        lacks_usual_key = (usual_rows >> own_rows // 32 & 1 == 0) & (first_query + own_rows < mask.queries)
        needed = lw.where(warp_any(lacks_usual_key), HAS_FINITE, HAS_SEEN)

    def kind_of(block: lw.Value) -> lw.Value:
        is_listed = is_kept(block)
        found = lw.i32(0)
        if findings is not None:
            found = findings[work[:3]].at(block).load(mask=is_listed)
            is_listed &= found & needed != 0
        is_full = is_in_band(block) & (found & HAS_BIAS == 0)
        return lw.where(is_listed, lw.where(is_full, FULL, PARTIAL) | found & HAS_UNSEEN_KEY, HIDDEN)

    if lw.warp_idx == 0:
        _write_list(mask.lists.entries[work[:3]], first, end, kind_of, None if visits is None else visits[work[:3]])


@lw.kernel
def list_query_blocks(visits: lw.Unaligned, entries: lw.Unaligned) -> None:
    """A warp fills in a block of keys' list. It is in order, as if all were full, and marks those that need a mask."""
    rest, key_block = divmod(lw.block_idx.x, entries.shape[2])
    batch, head = divmod(rest, entries.shape[1])
    column = visits[batch, head, :, key_block]
    pdl.wait_and_launch_dependents()

    def kind_of(block: lw.Value) -> lw.Value:
        kind = column.at(block).load(mask=block < len(column), fill=HIDDEN) % KINDS
        return lw.where(kind == PARTIAL, FULL | _MARKED, kind)

    _write_list(entries[batch, head, key_block], 0, lw.i32(len(column)), kind_of)


def _own_extents(*arrays: lw.Array | None) -> list[int]:
    """Of the batch and the heads: 1 where every array repeats along that axis."""
    given = [array for array in arrays if array is not None]
    return [max(array.shape[axis] if array.strides[axis] else 1 for array in given) for axis in (0, 1)]


def _listed(mask: BlockMask, block_mask: lw.Array | None, keeps_visits: bool) -> tuple[BlockMask, lw.Array | None]:
    attn_mask = None if mask.attn_mask is None else on_host(mask.attn_mask)
    like = attn_mask or block_mask
    if like is None:
        return mask, None
    q_blocks = lw.cdiv(mask.queries, MASK_BLOCK)
    blocks = lw.cdiv(mask.keys, MASK_BLOCK)
    shape = (*_own_extents(attn_mask, block_mask), q_blocks if varies_by_query(mask, block_mask) else 1)
    entries = lw.empty((*shape, FIRST_ENTRY + blocks), lw.i32, like=like)
    findings = attn_mask and lw.empty((*shape, blocks), lw.i32, like=like)
    unseen = attn_mask and lw.empty((*shape, blocks * MASK_BLOCK), lw.bool_, like=like)
    visits = lw.zeros((*shape, blocks), lw.i32, like=like) if keeps_visits else None
    warps = next((n for n in _WARPS if n >= blocks), _WARPS[-1]) if attn_mask else 1
    launch = pdl.launch(list_blocks, lw.target_of(like), math.prod(shape), 32 * warps)
    launch(mask._replace(lists=pack(BlockLists, entries=entries, unseen=unseen)), block_mask, findings, visits)
    every_list = *like.shape[:2], q_blocks
    entries = entries.broadcast_to((*every_list, entries.shape[-1]))
    unseen = unseen and unseen.broadcast_to((*every_list, unseen.shape[-1]))
    visits = visits and visits.broadcast_to((*shape[:2], q_blocks, blocks))
    return mask._replace(lists=pack(BlockLists, entries=entries, unseen=unseen)), visits


def with_lists(mask: BlockMask, block_mask: lw.Array | None) -> BlockMask:
    """The mask with its lists, if it has an array to give them. `block_mask` is [B, H, queries, keys] in blocks."""
    return _listed(mask, block_mask, keeps_visits=False)[0]


def with_lists_of_keys(
    mask: BlockMask, block_mask: lw.Array | None
) -> tuple[BlockMask, BlockLists | None, lw.Array | None]:
    """That; each block of keys' list of blocks of queries; and the visits, [B, H, queries, keys] in blocks."""
    mask, visits = _listed(mask, block_mask, keeps_visits=True)
    if visits is None or mask.lists is None:
        return mask, None, None
    *own_extents, q_blocks, blocks = visits.shape
    entries = lw.empty((*own_extents, blocks, FIRST_ENTRY + q_blocks), lw.i32, like=visits)
    pdl.launch(list_query_blocks, lw.target_of(visits), math.prod(entries.shape[:3]), 32)(visits, entries)
    entries, visits = (x.broadcast_to((*mask.lists.entries.shape[:2], *x.shape[2:])) for x in (entries, visits))
    return mask, pack(BlockLists, entries=entries, unseen=None), visits


def varies_by_query(mask: BlockMask, block_mask: lw.Array | None) -> bool:
    return mask.has_band or block_mask is not None or mask.has_dense_array
