"""The caller's K and V, read in the order that a key mask has chosen."""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise.layout import Layout, sliced
from lanewise.ops.attention.schedule import unsigned_divmod

VECTOR = 8  # adjacent channels that a thread reads


class HeadKV(NamedTuple):
    """One head's keys and values, in `length` slots."""

    k: lw.Tensor
    v: lw.Tensor
    order: lw.Tensor | None  # each slot's key; None if that is the slot's own number
    length: lw.Value
    has_holes: bool  # slots whose key is -1

    def read(
        self, array: lw.Tensor, slots: lw.Tile, layout: Layout, first_channel: lw.Scalar = 0
    ) -> tuple[lw.Tile, lw.Tile | bool]:
        """The rows of K or V for a column of slots, and which are no holes. The last slot stands in for later ones."""
        keys = lw.minimum(slots, self.length - 1)
        if (order := self.order) is not None:
            keys = keys.map(lambda own: lw.vector(order[slot] for slot in own))
        blank = lw.block.full(0, lw.i32, layout)
        own_keys = (blank + keys).regs[::VECTOR]
        own_channels = blank.coords(1).regs[::VECTOR] + first_channel
        vectors = (
            array[key].tile(VECTOR, channel // VECTOR).load(mask=not self.has_holes or key >= 0)
            for key, channel in zip(own_keys, own_channels, strict=True)
        )
        return lw.f32(lw.Tile(lw.vector(vectors), layout, lw.block)), not self.has_holes or keys >= 0


class KV(NamedTuple):
    """For every head. The arrays start with [batch, K head]."""

    k: lw.Tensor
    v: lw.Tensor
    order: lw.Tensor | None
    counts: lw.Tensor | None  # as in `MaskArgs`

    def of_head(self, head: lw.Scalar) -> HeadKV:
        place = unsigned_divmod(head, self.k.shape[1])
        length = lw.i32(self.k.shape[2] if self.counts is None else self.counts[(*place, 1)])
        order = None if self.order is None else self.order[place]
        return HeadKV(self.k[place], self.v[place], order, length, has_holes=order is not None and self.counts is None)


def row_numbers(layout: Layout) -> lw.Tile:
    """A column, for the rows of a tile with this layout."""
    return lw.block.full(0, lw.i32, sliced(layout, 1)).coords(0)[:, None]
