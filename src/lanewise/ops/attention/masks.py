"""Which keys a query sees, and so which blocks of keys a kernel visits and which of those it must mask.

Logits are in units of log2.
"""

from __future__ import annotations

import math
from typing import NamedTuple, TypeVar

import lanewise as lw
from lanewise.ops.attention.schedule import Work
from lanewise.ops.common.divisor import Divisor
from lanewise.ops.common.structs import on_host, pack

MASK_BLOCK = 128  # queries and keys in a block of `block_mask`, and of the lists
LOG2_E = math.log2(math.e)
LOWEST_LOGIT = -3e38
FULL_COUNT, PARTIAL_COUNT, FIRST_ENTRY = range(3)  # places in a list

Rows = TypeVar("Rows", lw.Value, lw.Tile)


def in_log2_units(bias: Rows) -> Rows:
    """What is finite stays so."""
    bias = lw.f32(bias)
    return lw.where(bias == -math.inf, bias, lw.maximum(bias * LOG2_E, LOWEST_LOGIT))


class Sample(NamedTuple):
    """One query from each of some runs of nearly equal length, at a place that depends on the run and the head."""

    run: int
    longer_runs: int  # the first so many have one more

    def start(self, row: Rows) -> Rows:
        return row * self.run + lw.minimum(row, self.longer_runs)

    def query(self, row: Rows, batch: lw.Scalar, head: lw.Scalar) -> Rows:
        bits = lw.u32(row) * 0x9E3779B1 + (lw.u32(batch) * 0x632BE5AB + lw.u32(head)) * 0x85EBCA77
        for multiplier in (0x7FEB352D, 0x846CA68B):
            bits = (bits ^ bits >> 15) * multiplier
        length = lw.where(row < self.longer_runs, self.run + 1, self.run)
        return self.start(row) + (lw.i32(bits >> 16) * length >> 16)


class BlockLists(NamedTuple):
    """For each [batch, head, block of queries]. An entry is twice a block of keys, plus 1 if it has `unseen` ones.

    After the two counts come the entries that need no mask. Those that do are stored from the end backwards.
    """

    entries: lw.Unaligned
    unseen: lw.Tensor | None  # [..., key], where an entry says so: whether none of these queries sees it


class KeyBlocks(NamedTuple):
    """The steps in which some queries go through their keys. There is at least one, if need be past the keys' end."""

    first: lw.Value
    end: lw.Value
    past_the_keys: lw.Value  # a block
    entries: lw.Tensor | None
    full_entries: lw.Value | None
    all_entries: lw.Value | None
    steps_per_entry: int

    def entry(self, step: lw.Scalar) -> lw.Value:
        assert self.entries is not None and self.full_entries is not None and self.all_entries is not None
        i = step // self.steps_per_entry
        place = lw.where(i < self.full_entries, FIRST_ENTRY + i, self.entries.size - 1 - (i - self.full_entries))
        return self.entries.at(place).load(mask=i < self.all_entries, fill=2 * self.past_the_keys)

    def block_at(self, step: lw.Scalar) -> lw.Scalar:
        if self.entries is None:
            return step
        return (self.entry(step) >> 1) * self.steps_per_entry + step % self.steps_per_entry


class BlockMask(NamedTuple):
    """A kernel's rows are the queries, unless they are `packed` or a `sample`. The arrays start with [batch, head]."""

    queries: int
    keys: int
    lowest: int | None  # query i sees the keys from i + lowest
    highest: int | None  # to i + highest
    attn_mask: lw.Tensor | None  # [..., query, key], or [..., key] if it is the same for every query
    hiding_bias: lw.Const  # a key with this bias or less may hold anything
    lists: BlockLists | None = None
    packed: Divisor | None = None  # the queries of several heads follow one another
    sample: Sample | None = None
    block_mask: lw.Unaligned | None = None  # for a sample, which has no lists
    ranges: lw.Unaligned | None = None  # in place of a band, [2, query]: its first key and their end, which never fall

    @property
    def is_additive(self) -> bool:
        return self.attn_mask is not None and self.attn_mask.dtype is not lw.bool_

    @property
    def has_dense_array(self) -> bool:
        return self.attn_mask is not None and self.attn_mask.ndim == 4

    @property
    def may_have_unseen_keys(self) -> bool:
        return self.lists is not None and self.lists.unseen is not None

    @property
    def has_band(self) -> bool:
        return self.lowest is not None or self.highest is not None

    def transposed(self, lists: BlockLists | None, ranges: lw.Array | None) -> BlockMask:
        """On the host: the mask whose rows are the keys. `lists` and `ranges` are those of the keys."""
        attn_mask = None if self.attn_mask is None else on_host(self.attn_mask)
        if attn_mask is not None:
            by_key = attn_mask.permute(0, 1, 3, 2) if self.has_dense_array else attn_mask[..., None]
            attn_mask = by_key.broadcast_to((*attn_mask.shape[:2], self.keys, self.queries))
        lowest, highest = (None if side is None else -side for side in (self.highest, self.lowest))
        limits = {"queries": self.keys, "keys": self.queries, "lowest": lowest, "highest": highest}
        return pack(self._replace, **limits, attn_mask=attn_mask, lists=lists, ranges=ranges)

    def _span(self, first_row: lw.Scalar, rows: int) -> tuple[lw.Scalar, lw.Scalar]:
        """The first and the last query that these rows may be."""
        if self.packed is None and self.sample is None:
            return first_row, lw.minimum(first_row + rows, self.queries) - 1
        return 0, self.queries - 1

    def end_of_keys(self, query: Rows | lw.Scalar) -> Rows | lw.Scalar:
        """The query sees none from this key on."""
        return self.keys if self.highest is None else lw.minimum(self.keys, query + (self.highest + 1))

    def _range_at(self, side: int, query: lw.Scalar) -> lw.Value:
        assert self.ranges is not None
        return lw.shuffle(self.ranges[side, lw.minimum(query, self.queries - 1)], 0)

    def seen_range(self, first_row: lw.Scalar, rows: int, block_n: int) -> tuple[lw.Value, lw.Value]:
        """The blocks in which the band shows any key to any of these rows."""
        first, last = self._span(first_row, rows)
        if self.ranges is not None:
            return self._range_at(0, first) // block_n, lw.cdiv(self._range_at(1, last), block_n)
        start = 0 if self.lowest is None else lw.maximum(first + self.lowest, 0) // block_n
        return lw.i32(start), lw.i32(lw.cdiv(lw.maximum(self.end_of_keys(last), 0), block_n))

    def full_range(self, first_row: lw.Scalar, rows: int, block_n: int) -> tuple[lw.Value, lw.Value]:
        """Those in which it shows every key to every row."""
        first, last = self._span(first_row, rows)
        if self.ranges is not None:
            return lw.cdiv(self._range_at(0, last), block_n), self._range_at(1, first) // block_n
        start = 0 if self.lowest is None else lw.cdiv(lw.maximum(last + self.lowest, 0), block_n)
        return lw.i32(start), lw.i32(lw.maximum(self.end_of_keys(first), 0) // block_n)

    def _list_of(self, work: Work, first_row: lw.Scalar) -> tuple[lw.Scalar, ...]:
        return work.batch, work.head, self._span(first_row, 1)[0] // MASK_BLOCK

    def key_blocks(
        self, work: Work, first_row: lw.Scalar, rows: int, block_n: int, splits: Divisor | None = None
    ) -> KeyBlocks:
        """With lists, the rows must lie in one of their blocks, unless those are all alike."""
        if self.lists is None:
            first, end = self.seen_range(first_row, rows, block_n)
            past = lw.i32(lw.cdiv(self.keys, block_n))
            blocks = KeyBlocks(first, end, past, None, None, None, 1)
            spare_step = past
        else:
            entries = self.lists.entries[self._list_of(work, first_row)]
            full, partial = (lw.shuffle(entries[place], 0) for place in (FULL_COUNT, PARTIAL_COUNT))
            steps_per_entry = MASK_BLOCK // block_n
            spare_step = (full + partial) * steps_per_entry
            past = lw.i32(lw.cdiv(self.keys, MASK_BLOCK))
            blocks = KeyBlocks(lw.i32(0), spare_step, past, entries, full, full + partial, steps_per_entry)
        first, end = blocks.first, blocks.end
        if splits is not None:
            share, longer_splits = splits.divmod(lw.maximum(end - first, 0))
            first += work.split * share + lw.minimum(work.split, longer_splits)
            end = first + lw.where(work.split < longer_splits, share + 1, share)
        is_empty = first >= end
        return blocks._replace(first=lw.where(is_empty, spare_step, first), end=lw.where(is_empty, spare_step + 1, end))

    def unmasked_steps(
        self, blocks: KeyBlocks, first_row: lw.Scalar, rows: int, block_n: int
    ) -> tuple[lw.Value, lw.Value]:
        """The range of the steps that need no mask for these rows, which may be fewer than those of `blocks`."""
        if blocks.full_entries is not None:
            return lw.i32(0), blocks.full_entries * blocks.steps_per_entry
        if self.attn_mask is not None or self.block_mask is not None:
            return lw.i32(0), lw.i32(0)
        return self.full_range(first_row, rows, block_n)

    def query_of(self, work: Work, row: lw.Tile) -> lw.Tile:
        if self.sample is not None:
            return self.sample.query(row, work.batch, work.head)
        if (packed := self.packed) is not None:
            return row.map(lambda own: lw.vector(packed.divmod(x)[1] for x in own))
        return row

    def tile(self, work: Work, shape: tuple[int, ...], row_block: lw.Scalar, block: lw.Scalar) -> lw.Tensor:
        """Of `attn_mask`. It has one axis if all the rows share it."""
        assert self.attn_mask is not None
        own = self.attn_mask[work.batch, work.head]
        return own.tile(shape[1], block) if own.ndim == 1 else own.tile(shape, (row_block, block))

    def biased(self, logits: lw.Tile, given: lw.Tile) -> lw.Tile:
        """With some of `attn_mask`. A hidden key's own logit counts only if it is far too small to undo the bias."""
        if given.dtype is lw.bool_:
            return lw.where(given, logits, -math.inf)
        bias = lw.f32(given)
        scaled = in_log2_units(bias)
        return lw.where((bias <= self.hiding_bias) & ~(abs(logits) < -self.hiding_bias / 2), 0.0, logits) + scaled

    def applied(self, logits: lw.Tile, work: Work, row_block: lw.Scalar, block: lw.Scalar) -> lw.Tile:
        """[row, key] of a block, with -inf for what is hidden. Unless the mask is additive, any units will do."""
        rows, block_n = logits.shape
        if self.attn_mask is not None:
            logits = self.biased(logits, logits.group.load(self.tile(work, logits.shape, row_block, block), logits))
        query = self.query_of(work, logits.tile(8, 0).max(axis=1, keepdims=True).coords(0) + lw.i32(row_block) * rows)
        # Counted from the thread's own first key, each key is a constant.
        own_first = logits.coords(1).regs[0]
        key = logits.coords(1) - own_first
        origin = lw.i32(block) * block_n + own_first
        if self.ranges is not None:
            start, end = (self.ranges[side][lw.minimum(query, self.queries - 1)] - origin for side in range(2))
            return lw.where((key >= start) & (key < end), logits, -math.inf)
        end = self.end_of_keys(query) - origin
        if self.block_mask is not None:
            column = self.block_mask[work.batch, work.head, :, block * block_n // MASK_BLOCK]
            is_past = block * block_n >= self.keys
            is_kept = query.map(lambda own: lw.vector(column.at(x // MASK_BLOCK).load(mask=~is_past) for x in own))
            end = lw.where(is_kept, end, 0)
        is_visible = key < end
        if self.lowest is not None:
            is_visible &= key >= query + (self.lowest - origin)
        return lw.where(is_visible, logits, -math.inf)

    @lw.device
    def clear_unseen_values(
        self, v: lw.Tensor, group: lw.Group, work: Work, first_row: lw.Scalar, block: lw.Scalar
    ) -> None:
        """In a block of V in shared memory, as 0 × NaN is NaN. Finite ones stay, for a row with every key hidden."""
        assert self.lists is not None and self.lists.unseen is not None
        block_n, width = v.shape
        unseen = self.lists.unseen[self._list_of(work, first_row)]
        for key in range(group.rank, block_n, group.size):
            if unseen[block * block_n + key]:
                for column in range(0, width, 8):
                    values = v[key, column : column + 8].load()
                    v[key, column : column + 8] = lw.where(abs(lw.f32(values)) < math.inf, values, 0)
