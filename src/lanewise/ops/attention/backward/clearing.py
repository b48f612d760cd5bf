"""Zeros for gradients that no kernel writes, and for what hidden keys may hold that a weight of 0 would not hide."""

from __future__ import annotations

import math

import lanewise as lw
from lanewise.layout import blocked
from lanewise.ops.attention.block_lists import as_bias
from lanewise.ops.attention.masks import BlockMask
from lanewise.ops.common.copies import padded_empty
from lanewise.ops.rowwise.rows import row_tile

_TILE = (32, 64)
_THREADS = 256  # each of which has 8 channels of one row
_HUGE = 2.0**64  # a value whose product with dO may overflow


@lw.kernel
def copy_finite(src: lw.Tensor | None, dst: lw.Tensor) -> None:
    """With zeros for what is not finite, or with no `src` for everything."""
    rows, j = divmod(lw.block_idx.x, lw.cdiv(dst.shape[-1], _TILE[1]))
    layout = blocked(_TILE, lw.block.size, vector=8)
    values = (
        lw.block.full(0, dst.dtype, layout) if src is None else lw.block.load(row_tile(src, _TILE, rows, j), layout)
    )
    lw.where(abs(lw.f32(values)) < math.inf, values, 0).store(row_tile(dst, _TILE, rows, j))


@lw.device
def _is_seen(mask: BlockMask, batch: lw.Scalar, first_head: lw.Value, heads: int, key: lw.Scalar) -> lw.Value:
    """Whether `attn_mask` shows the key to any query of these heads."""
    assert mask.attn_mask is not None
    is_seen = lw.bool_(False)
    for head in range(first_head, first_head + heads):
        own = mask.attn_mask[batch, head]
        column = own[:, key] if mask.has_dense_array else own[None, key]
        for query in range(len(column)):
            is_seen |= ~(as_bias(column.tile(1, query).load())[0] <= mask.hiding_bias)
    return is_seen


@lw.kernel
def copy_values(src: lw.Tensor, dst: lw.Tensor, mask: BlockMask, group: int) -> None:
    """With zeros for what is not finite, and for what is huge if its key is hidden from its `group` of heads."""
    rest, j = divmod(lw.block_idx.x, lw.cdiv(dst.shape[3], _TILE[1]))
    rest, i = divmod(rest, lw.cdiv(dst.shape[2], _TILE[0]))
    batch, head = divmod(rest, dst.shape[1])
    values = lw.block.load(src[batch, head].tile(_TILE, (i, j)), blocked(_TILE, lw.block.size, vector=8))
    values = lw.where(abs(lw.f32(values)) < math.inf, values, 0)
    key = i * _TILE[0] + values.coords(0).regs[0]
    is_cleared = max(abs(lw.f32(values.regs))) >= _HUGE and not _is_seen(mask, batch, head * group, group, key)
    lw.where(is_cleared, 0, values).store(dst[batch, head].tile(_TILE, (i, j)))


def _grid(dst: lw.Array) -> int:
    *leading, rows, columns = dst.shape
    return math.prod(leading) * lw.cdiv(rows, _TILE[0]) * lw.cdiv(columns, _TILE[1])


def clear(*arrays: lw.Array) -> None:
    for array in arrays:
        if array.size:
            copy_finite[_grid(array), _THREADS](None, array)


def harmless_copies(k: lw.Array, v: lw.Array, mask: BlockMask, group: int) -> tuple[lw.Array, lw.Array]:
    """What is not finite goes even if it is seen, since it has then spoilt the forward pass's results."""
    new_k, new_v = (padded_empty(x.shape, x.dtype, like=x) for x in (k, v))
    copy_finite[_grid(k), _THREADS](k, new_k)
    copy_values[_grid(v), _THREADS](v, new_v, mask, group)
    return new_k, new_v
