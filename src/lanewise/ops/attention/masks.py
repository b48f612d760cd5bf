"""Which keys a head's queries see, and the order in which they go through the blocks of keys."""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise.ops.attention.config import BLOCK_N
from lanewise.ops.attention.schedule import unsigned_divmod

FULL, PARTIAL = range(2)  # blocks that a key mask leaves as they are, and those of which it hides or changes a part
INDICES, BEFORE = range(2)  # the blocks of a kind in order, and how many of them come before each block


class KeyBlocks(NamedTuple):
    """The blocks that any of some queries sees. Those that need no mask come first."""

    length: lw.Scalar
    full_count: lw.Value | None  # how many come from the first of the lists, if there are any
    lists: lw.Tensor | None

    def block_at(self, place: lw.Scalar) -> lw.Scalar:
        if self.lists is None or self.full_count is None:
            return place
        is_full = place < self.full_count
        return self.lists[lw.where(is_full, FULL, PARTIAL), INDICES, lw.where(is_full, place, place - self.full_count)]


class BlockMask(NamedTuple):
    """Which keys the queries of one head see."""

    unmasked_keys: lw.Scalar  # this many come first and need no mask, but for what the lists say
    keys: lw.Scalar
    lists: lw.Tensor | None
    mask: lw.Tensor | None
    is_causal: bool
    is_dense: bool  # whether every block needs the mask

    def unmasked_blocks(self, first_query: lw.Scalar) -> lw.Scalar:
        """How many of the `key_blocks` need no mask for the queries from this one on."""
        keys = lw.minimum(self.unmasked_keys, first_query + 1) if self.is_causal else self.unmasked_keys
        return keys // BLOCK_N if self.lists is None else self.lists[FULL, BEFORE, keys // BLOCK_N]

    def end_block(self, end_query: lw.Scalar) -> lw.Scalar:
        """The queries before this one see nothing from that block on."""
        return lw.cdiv(lw.minimum(self.keys, end_query) if self.is_causal else self.keys, BLOCK_N)

    def key_blocks(self, end_query: lw.Scalar) -> KeyBlocks:
        """For the queries before this one."""
        end_block = self.end_block(end_query)
        if self.lists is None:
            return KeyBlocks(end_block, None, None)
        full_count = self.lists[FULL, BEFORE, end_block]
        return KeyBlocks(full_count + self.lists[PARTIAL, BEFORE, end_block], full_count, self.lists)

    def visible_keys(self, query: lw.Tile) -> lw.Tile | lw.Scalar:
        """How many of the first keys each query may see, before the mask."""
        return lw.minimum(self.keys, query + 1) if self.is_causal else self.keys


class MaskArgs(NamedTuple):
    """For every head. The arrays start with [batch, head]."""

    lists: lw.Tensor | None  # [..., FULL or PARTIAL, INDICES or BEFORE, blocks + 1], if blocks of keys were listed
    counts: lw.Tensor | None  # [..., 2], if keys were selected: how many have no bias, and how many there are
    mask: lw.Tensor | None  # [..., query, key]: the caller's, or with `counts` the selected keys' biases
    keys: int
    is_causal: lw.Const

    def of_head(self, head: lw.Scalar) -> BlockMask:
        def own(array: lw.Tensor | None) -> lw.Tensor | None:
            return None if array is None else array[unsigned_divmod(head, array.shape[1])]

        is_dense = self.mask is not None and self.lists is None and self.counts is None
        if (counts := own(self.counts)) is not None:
            unmasked_keys, keys = counts[:2]
        else:
            unmasked_keys = 0 if is_dense else self.keys
            keys = self.keys
        return BlockMask(unmasked_keys, keys, own(self.lists), own(self.mask), self.is_causal, is_dense)
