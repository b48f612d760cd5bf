"""Q, K and V as the exact kernels read them."""

from __future__ import annotations

import math

import lanewise as lw
from lanewise.layout import blocked
from lanewise.ops.attention.arguments import Operand
from lanewise.ops.attention.config import padded
from lanewise.ops.common import copies
from lanewise.ops.common.divisor import Divisor
from lanewise.ops.common.structs import pack
from lanewise.ops.rowwise.rows import row_tile

_SPLIT_TILE = (32, 64)
_SPLIT_THREADS = 256


@lw.kernel
def split_into_bf16(x: lw.Tensor, terms: lw.Tensor) -> None:
    """`terms` is [2, ..., padded row]: each f32 rounded, and what that lost."""
    rows, j = divmod(lw.block_idx.x, terms.shape[-1] // _SPLIT_TILE[1])
    values = lw.block.load(row_tile(x, _SPLIT_TILE, rows, j), blocked(_SPLIT_TILE, lw.block.size, vector=8))
    rounded = lw.bf16(values)
    rounded.store(row_tile(terms[0], _SPLIT_TILE, rows, j))
    (values - lw.f32(rounded)).store(row_tile(terms[1], _SPLIT_TILE, rows, j))


def _in_two_terms(x: lw.Array) -> lw.Array:
    dim = padded(x.shape[-1])
    terms = lw.empty((*x.shape[:-1], 2, dim), lw.bf16, like=x)
    grid = math.prod(x.shape[:2]) * lw.cdiv(x.shape[2], _SPLIT_TILE[0]) * dim // _SPLIT_TILE[1]
    split_into_bf16[grid, _SPLIT_THREADS](x, terms.permute(3, 0, 1, 2, 4))
    return terms.reshape(*x.shape[:-1], 2 * dim)


def as_operand(x: lw.Array, heads: int, is_value: bool = False) -> Operand:
    """For a result with so many `heads`. What repeats along the batch or the heads is read, or copied, just once."""
    if not all(x.strides[:2]):
        x = x[: None if x.strides[0] else 1, : None if x.strides[1] else 1]
    if x.dtype is lw.f32:
        x = copies.padded_copy(x, lw.bf16) if is_value else _in_two_terms(x)
    return pack(Operand, data=copies.made_addressable(x), group=Divisor.of(heads // x.shape[1]))
