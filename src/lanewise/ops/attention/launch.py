"""Shapes exact attention for the chip's kernel, and launches it."""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise.ops.attention import ampere, block_lists, hopper, split_kv
from lanewise.ops.attention import config as attention_config
from lanewise.ops.attention.arguments import AttentionArgs, Operand, Scale
from lanewise.ops.attention.config import WARPGROUP_M, AttentionConfig, Problem
from lanewise.ops.attention.dropout import Dropout
from lanewise.ops.attention.masks import MASK_BLOCK, BlockMask
from lanewise.ops.attention.operands import as_operand
from lanewise.ops.attention.schedule import Schedule
from lanewise.ops.attention.split_kv import Partials
from lanewise.ops.common.divisor import Divisor
from lanewise.ops.common.structs import on_host, pack

Band = tuple[int | None, int | None]  # query i sees the keys from i plus the first to i plus the second


def masks_for(
    scores: tuple[int, ...], band: Band, attn_mask: lw.Array | None, block_mask: lw.Array | None, hiding_bias: float
) -> tuple[BlockMask, lw.Array | None]:
    """For scores of [B, H, Lq, Lk]. Keys past the band's end are left out, and so is a side that hides nothing."""
    batch, heads, queries, all_keys = scores
    lowest, highest = band
    keys = all_keys if highest is None else max(min(all_keys, queries + highest), 0)
    lowest = None if lowest is None or lowest + queries - 1 <= 0 else min(lowest, keys)
    highest = None if highest is None or highest >= keys - 1 else highest
    if attn_mask is not None:
        attn_mask = attn_mask.broadcast_to(scores)[..., :keys]
        attn_mask = attn_mask[:, :, 0] if queries == 1 or not attn_mask.strides[2] else attn_mask
    if block_mask is not None:
        block_mask = block_mask.broadcast_to(
            (batch, heads, lw.cdiv(queries, MASK_BLOCK), lw.cdiv(all_keys, MASK_BLOCK))
        )
    limits = {"queries": queries, "keys": keys, "lowest": lowest, "highest": highest}
    return pack(BlockMask, **limits, attn_mask=attn_mask, hiding_bias=hiding_bias), block_mask


class Inputs(NamedTuple):
    """Arrays of [B, H, L, D]. K and V may have fewer heads."""

    q: lw.Array
    k: lw.Array
    v: lw.Array
    scale: float
    mask: BlockMask
    block_mask: lw.Array | None
    dropout: Dropout | None = None

    @classmethod
    def of(
        cls,
        qkv: tuple[lw.Array, lw.Array, lw.Array],
        scale: float | None,
        band: Band,
        attn_mask: lw.Array | None,
        block_mask: lw.Array | None,
        hiding_bias: float,
    ) -> Inputs:
        q, k, v = qkv
        mask, block_mask = masks_for((*q.shape[:3], k.shape[2]), band, attn_mask, block_mask, hiding_bias)
        scale = q.shape[3] ** -0.5 if scale is None else scale
        if mask.keys < k.shape[2]:
            k, v = k[:, :, : mask.keys], v[:, :, : mask.keys]
        return cls(q, k, v, scale, mask, block_mask)


class Attention(NamedTuple):
    """A launch of the exact kernel, but for where its results go."""

    q: lw.Array
    kv: tuple[Operand, Operand]
    scale: float
    mask: BlockMask
    shape: tuple[int, int, int, int]  # of the result
    config: AttentionConfig
    splits: int
    dropout: Dropout | None

    @classmethod
    def of(cls, inputs: Inputs, q: lw.Array, mask: BlockMask, kv: tuple[Operand, Operand] | None = None) -> Attention:
        """`q` has the rows that `mask` describes. `kv` are the operands of an earlier launch."""
        batch, heads, rows, qk_dim = q.shape
        v_dim = inputs.v.shape[3]
        kv = kv or (as_operand(inputs.k, heads), as_operand(inputs.v, heads, is_value=True))
        problem = Problem(
            batch * heads,
            rows,
            mask.keys if mask.ranges is None else lw.cdiv(mask.keys, lw.cdiv(rows, MASK_BLOCK)),
            qk_dim,
            v_dim,
            is_f32=q.dtype is lw.f32,
            has_mask_array=inputs.block_mask is not None or mask.attn_mask is not None,
            has_dense_bias=mask.is_additive and mask.has_dense_array,
            has_dropout=inputs.dropout is not None,
            is_packed=mask.ranges is not None,
        )
        target = lw.target_of(q)
        config = attention_config.choose(problem, target)
        splits = attention_config.splits(problem, config, target)
        return cls(q, kv, inputs.scale, mask, (batch, heads, rows, v_dim), config, splits, inputs.dropout)

    def launch(
        self,
        out: lw.Array,
        lse: lw.Array | None,
        *,
        splits: int = 1,
        chosen: lw.Array | None = None,
        is_independent: bool = False,
    ) -> None:
        config = self.config
        target = lw.target_of(out)
        batch, heads, rows, _ = self.shape
        q_blocks = range(lw.cdiv(rows, config.block_m))
        blocks = batch * heads * len(q_blocks) * splits
        resident = min(blocks, target.sm_count)
        is_causal = self.mask.highest is not None and self.mask.lowest is None and len(q_blocks) > 1
        depends_on_data = self.mask.lists is not None or self.mask.ranges is not None
        is_uneven = config.uses_wgmma and (is_causal or depends_on_data) and not is_independent
        schedule = Schedule.of(
            out, q_blocks, resident, splits=splits, is_causal=is_causal, is_uneven=is_uneven, chosen=chosen
        )
        q, k, v = as_operand(self.q, heads), *self.kv
        softmax = {"scale": Scale.of(self.scale, self.mask), "mask": self.mask, "dropout": self.dropout}
        results = {"out": out, "lse": lse, "is_independent": is_independent}
        args = pack(AttentionArgs, q=q, k=k, v=v, **softmax, **results, schedule=schedule)
        if config.uses_wgmma:
            hopper.launch(args, config, resident, target)
        else:
            ampere.launch(args, config, blocks, target)

    def new_partials(self) -> Partials:
        return split_kv.new_partials(self.shape, self.splits, like=self.q)

    def launch_splits(self, partials: Partials, chosen: lw.Array | None = None, is_independent: bool = False) -> None:
        out, lse = (on_host(x).reshape(-1, *x.shape[2:]) for x in (partials.out, partials.lse))
        self.launch(out, lse, splits=self.splits, chosen=chosen, is_independent=is_independent)


def _by_kv_head(x: lw.Array, group: int) -> lw.Array:
    """A view in which the rows of each `group` of heads follow one another. It raises if the strides do not allow."""
    return x.reshape(x.shape[0], x.shape[1] // group, group * x.shape[2], *x.shape[3:])


def _packed(inputs: Inputs, out: lw.Array, lse: lw.Array | None) -> tuple[Inputs, lw.Array, lw.Array | None] | None:
    """Pack-GQA: the few queries of the heads that share K and V become the rows of one, which reads those once."""
    q, k, v, _, mask, block_mask, dropout = inputs
    if dropout is not None or mask.ranges is not None:
        return None
    group = q.shape[1] // math.lcm(*(x.shape[1] if x.strides[1] else 1 for x in (k, v)))
    attn_mask = mask.attn_mask and on_host(mask.attn_mask)
    masks = [x for x in (attn_mask, block_mask) if x is not None]
    if group == 1 or mask.queries > WARPGROUP_M or any(x.strides[1] for x in masks) or mask.has_dense_array:
        return None
    try:
        q, out, lse = _by_kv_head(q, group), _by_kv_head(out, group), lse and _by_kv_head(lse, group)
    except ValueError:
        return None
    mask = pack(mask._replace, attn_mask=attn_mask and attn_mask[:, ::group], packed=Divisor.of(mask.queries))
    return inputs._replace(q=q, mask=mask, block_mask=block_mask and block_mask[:, ::group]), out, lse


def attend(inputs: Inputs, out: lw.Array, lse: lw.Array | None = None) -> None:
    if not inputs.mask.keys:
        split_kv.merge(split_kv.new_partials(out.shape, 0, like=out), out, lse)
        return
    inputs, out, lse = _packed(inputs, out, lse) or (inputs, out, lse)
    attention = Attention.of(inputs, inputs.q, block_lists.with_lists(inputs.mask, inputs.block_mask))
    if attention.splits > 1:
        partials = attention.new_partials()
        attention.launch_splits(partials)
        split_kv.merge(partials, out, lse)
    else:
        attention.launch(out, lse)
