"""What the backward kernels take, and the parts that they share.

With the weights P = exp2(logits - lse), which each kernel makes again, and delta = rowsum(dO * O) - dLSE:

    dV = P^T dO        dS = P * (dO V^T - delta)        dQ = scale * dS K        dK = scale * dS^T Q

A kernel that owns a block of keys holds its scores transposed, keys by queries. It then treats the queries as the
forward kernel treats the keys, by the same code, on the transposed mask.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise.ops.attention.arguments import Scale
from lanewise.ops.attention.backward.shifts import shifted
from lanewise.ops.attention.dropout import Dropout
from lanewise.ops.attention.masks import BlockMask, KeyBlocks
from lanewise.ops.attention.schedule import Work
from lanewise.ops.common.divisor import Divisor

LSE, DELTA = range(2)  # the planes of `rows`


class ScoreTile(NamedTuple):
    """Where some scores lie. The blocks count in the tile's own extents."""

    batch: lw.Scalar
    head: lw.Scalar  # of the queries
    key_block: lw.Scalar
    query_block: lw.Scalar


class QueryBlocks(NamedTuple):
    """The steps in which some keys go through one head's queries, in order. There is one at least, if past the end."""

    blocks: KeyBlocks
    first_unmasked: lw.Value
    end_unmasked: lw.Value

    @property
    def first(self) -> lw.Value:
        return self.blocks.first

    @property
    def end(self) -> lw.Value:
        return self.blocks.end

    def block_at(self, step: lw.Scalar) -> lw.Scalar:
        return self.blocks.block_at(step)

    def is_masked(self, step: lw.Scalar) -> lw.Value:
        is_outside = (self.first_unmasked > step) | (self.end_unmasked <= step)
        return is_outside if self.blocks.entries is None else is_outside | (self.blocks.entry(step) & 1 != 0)


class BackwardArgs(NamedTuple):
    """Operands and gradients are [batch, head, token, channel], not empty, and have the strides that TMA takes."""

    q: lw.Tensor | lw.TensorMap
    k: lw.Tensor | lw.TensorMap
    v: lw.Tensor | lw.TensorMap
    grad_out: lw.Tensor | lw.TensorMap
    out: lw.Tensor
    lse: lw.Unaligned  # [batch, head, query]
    shifts: lw.Unaligned | None  # likewise, if the mask is additive: what `masked_logits` subtracts
    grad_lse: lw.Unaligned | None
    rows: lw.Tensor  # f32 [batch, head, plane, query], from `prepare`. Whole blocks of 128 queries, and one more.
    group: Divisor  # heads of Q for each of K and V
    scaling: Scale
    query_mask: BlockMask  # the forward kernel's
    key_mask: BlockMask  # that, transposed
    visits: lw.Unaligned | None  # if the masks have lists: see `block_lists.KINDS`
    dropout: Dropout | None
    grad_q: lw.Tensor | lw.TensorMap
    grad_k: lw.Tensor | lw.TensorMap
    grad_v: lw.Tensor | lw.TensorMap

    @property
    def scale(self) -> float:
        return self.scaling.value

    @property
    def softmax_scale(self) -> lw.Scalar:
        """What is still to make logits of `masked_logits`, in units of log2."""
        return self.scaling.after_mask

    def query_blocks(
        self, batch: lw.Scalar, head: lw.Scalar, first_key: lw.Scalar, keys: int, block_m: int
    ) -> QueryBlocks:
        blocks = self.key_mask.key_blocks(Work(batch, head, 0, 0), first_key, keys, block_m)
        first_unmasked, end_unmasked = self.key_mask.unmasked_steps(blocks, first_key, keys, block_m)
        are_all_keys = first_key + keys <= self.key_mask.queries
        return QueryBlocks(blocks, first_unmasked, lw.where(are_all_keys, end_unmasked, 0))

    @lw.device
    def masked_logits(self, scores: lw.Tile, place: ScoreTile, is_masked: lw.Scalar) -> lw.Tile:
        """Of keys by queries, with -inf for what is hidden."""
        logits = self.scaling.before_mask(scores)
        if is_masked:
            work = Work(place.batch, place.head, 0, 0)
            logits = self.key_mask.applied(logits, work, place.key_block, place.query_block)
            if self.shifts is not None:
                shifts = self.shifts[place.batch, place.head].tile(logits.shape[1], place.query_block)
                logits = shifted(logits, logits.group.load(shifts, logits))
            keys_left = self.key_mask.queries - lw.i32(place.key_block) * logits.shape[0]
            logits = lw.where(logits.coords(0) < keys_left, logits, -math.inf)
        return logits

    def kept(self, scores: lw.Tile, place: ScoreTile) -> lw.Tile:
        """Which of these keys by queries dropout keeps."""
        assert self.dropout is not None
        keys, queries = scores.shape
        first_query = place.query_block * queries
        return self.dropout.kept(
            scores, place.batch, place.head, first_query, place.key_block * keys, is_transposed=True
        )
