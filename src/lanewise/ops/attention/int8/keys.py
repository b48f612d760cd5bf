"""The caller's K and V, less the keys that a key mask hides from every query. Those *holes* touch no scale."""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise.layout import Layout, blocked, sliced
from lanewise.ops.attention.block_lists import USUAL_BIAS, as_bias
from lanewise.ops.attention.masks import BlockMask
from lanewise.ops.attention.schedule import unsigned_divmod
from lanewise.ops.common import pdl
from lanewise.ops.common.structs import on_host, pack

VECTOR = 8  # adjacent channels that a thread reads
_MARKING_THREADS = 1024
_MARKED_AT_ONCE = 8  # by a thread


class HeadKV(NamedTuple):
    k: lw.Tensor
    v: lw.Tensor
    is_seen: lw.Tensor | None
    length: lw.Value

    def read(
        self, array: lw.Tensor, keys: lw.Tile, layout: Layout, first_channel: lw.Scalar = 0
    ) -> tuple[lw.Tile, lw.Tile | bool]:
        """The rows of K or V for a column of keys, and which are no holes. The last key stands in for later ones."""
        keys = lw.minimum(keys, self.length - 1)
        if (is_seen := self.is_seen) is not None:
            keys = keys.map(lambda own: lw.vector(lw.where(is_seen[key], key, -1) for key in own))
        blank = lw.block.full(0, lw.i32, layout)
        own_keys = (blank + keys).regs[::VECTOR]
        own_channels = blank.coords(1).regs[::VECTOR] + first_channel
        vectors = (
            array[key].tile(VECTOR, channel // VECTOR).load(mask=is_seen is None or key >= 0)
            for key, channel in zip(own_keys, own_channels, strict=True)
        )
        return lw.f32(lw.Tile(lw.vector(vectors), layout, lw.block)), is_seen is None or keys >= 0


class KV(NamedTuple):
    """For every head. The arrays start with [batch, K head]."""

    k: lw.Tensor
    v: lw.Tensor
    is_seen: lw.Tensor | None

    def of_head(self, head: lw.Scalar) -> HeadKV:
        place = unsigned_divmod(head, self.k.shape[1])
        is_seen = None if self.is_seen is None else self.is_seen[place]
        return HeadKV(self.k[place], self.v[place], is_seen, lw.i32(self.k.shape[2]))


def row_numbers(layout: Layout) -> lw.Tile:
    """A column, for the rows of a tile with this layout."""
    return lw.block.full(0, lw.i32, sliced(layout, 1)).coords(0)[:, None]


@lw.kernel
def mark_seen_keys(key_mask: lw.Tensor, witnesses: int, hiding_bias: float, is_seen: lw.Tensor) -> None:
    """A block takes a K head, whose query heads are the third axis of `key_mask`.

    A finite bias hides a key only if one of the first so many `witnesses`, which every query sees, has a usual bias.
    """
    place = divmod(lw.block_idx.x, is_seen.shape[1])
    width = _MARKING_THREADS * _MARKED_AT_ONCE
    layout = blocked(width, _MARKING_THREADS, vector=_MARKED_AT_ONCE)
    scratch = lw.shared(lw.f32, lw.warp.count)
    pdl.wait_and_launch_dependents()
    for member in range(key_mask.shape[2]):
        own = key_mask[(*place, member)]
        limit = lw.f32(-math.inf)
        if key_mask.dtype is not lw.bool_:
            largest = lw.block.full(-math.inf, lw.f32, layout)
            for j in range(lw.cdiv(witnesses, width)):
                largest = lw.maximum(
                    largest, lw.f32(lw.block.load(own[:witnesses].tile(width, j), layout, fill=-math.inf))
                )
            limit = lw.where(largest.max(scratch=scratch) > USUAL_BIAS, hiding_bias, limit)
        for j in range(lw.cdiv(own.size, width)):
            marks = is_seen[place].tile(width, j)
            is_hidden = lw.block.load(own.tile(width, j), layout).map(as_bias) <= limit
            (~is_hidden | lw.block.load(marks, layout, mask=member > 0)).store(marks)


def with_holes(k: lw.Array, v: lw.Array, mask: BlockMask, is_sparse: bool) -> KV:
    if mask.attn_mask is None:
        return pack(KV, k=k, v=v, is_seen=None)
    key_mask = on_host(mask.attn_mask)
    key_mask = key_mask[: None if key_mask.strides[0] else 1, : None if key_mask.strides[1] else 1]
    batch, heads, keys = key_mask.shape
    kv_heads = min(heads, k.shape[1])
    is_seen = lw.empty((batch, kv_heads, keys), lw.bool_, like=k)
    witnesses = 0 if is_sparse else keys if mask.highest is None else 1
    launch = pdl.launch(mark_seen_keys, lw.target_of(k), batch * kv_heads, _MARKING_THREADS)
    launch(key_mask.reshape(batch, kv_heads, -1, keys), witnesses, mask.hiding_bias, is_seen)
    return pack(KV, k=k, v=v, is_seen=is_seen.broadcast_to(k.shape[:3]))
