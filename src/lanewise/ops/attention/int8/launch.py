"""The launches of INT8 attention, with and without its check."""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise.ops.attention import block_lists
from lanewise.ops.attention.config import padded
from lanewise.ops.attention.int8 import ampere, check, hopper, keys, quantize
from lanewise.ops.attention.int8 import config as int8_config
from lanewise.ops.attention.int8.check import Check
from lanewise.ops.attention.int8.config import Int8Config
from lanewise.ops.attention.int8.operands import Int8Args, QuantizedQKV
from lanewise.ops.attention.launch import Attention, Inputs
from lanewise.ops.attention.masks import BlockMask
from lanewise.ops.attention.schedule import Schedule
from lanewise.ops.common.divisor import Divisor
from lanewise.ops.common.structs import on_host, pack


class Int8Attention(NamedTuple):
    """A launch of an INT8 kernel, but for which heads and queries it takes."""

    qkv: QuantizedQKV
    mask: BlockMask
    out: lw.Array
    config: Int8Config

    @classmethod
    def of(cls, qkv: QuantizedQKV, mask: BlockMask, block_mask: lw.Array | None, out: lw.Array) -> Int8Attention:
        heads, _, head_dim = qkv.q.shape
        has_lists = mask.lists is not None
        config = int8_config.choose(
            head_dim,
            heads,
            mask.queries,
            has_lists=has_lists,
            lists_vary=has_lists and block_lists.varies_by_query(mask, block_mask),
            is_causal=mask.highest is not None,
            target=lw.target_of(out),
        )
        return cls(qkv, mask, out, config)

    @property
    def q_blocks(self) -> range:
        return range(lw.cdiv(self.mask.queries, self.config.block_m))

    def launch(self, q_blocks: range, chosen: lw.Array | None = None) -> None:
        target = lw.target_of(self.out)
        heads = self.qkv.q.shape[0]
        clusters = heads * len(q_blocks)
        resident = min(clusters, self.config.resident_clusters(target))
        is_causal = self.mask.highest is not None
        is_uneven = (
            self.config.uses_wgmma and self.config.cluster_size == 1 and (is_causal or self.mask.lists is not None)
        )
        schedule = Schedule.of(self.out, q_blocks, resident, is_causal=is_causal, is_uneven=is_uneven, chosen=chosen)
        group = Divisor.of(heads // self.qkv.k.shape[0])
        args = pack(Int8Args, qkv=self.qkv, group=group, mask=self.mask, out=self.out, schedule=schedule)
        if self.config.uses_wgmma:
            hopper.launch(args, self.config, resident, target)
        else:
            ampere.launch(args, clusters, target)


def quantize_inputs(inputs: Inputs, qkv: QuantizedQKV, coarse_from: float | None = None) -> lw.Array | None:
    kv = keys.with_holes(inputs.k, inputs.v, inputs.mask, is_sparse=inputs.block_mask is not None)
    return quantize.launch(inputs.q, kv, inputs.scale, qkv, coarse_from)


def attend_unchecked(qkv: QuantizedQKV, mask: BlockMask, block_mask: lw.Array | None, out: lw.Array) -> None:
    attention = Int8Attention.of(qkv, block_lists.with_lists(mask, block_mask), block_mask, out)
    attention.launch(attention.q_blocks)


def _fitted_to_idle_sms(sample: Attention, config: Int8Config, clusters: int, target: lw.Target) -> Attention:
    """With fewer splits, if it then fits beside the last wave of an INT8 launch of so many clusters."""
    idle_sms = -clusters % config.resident_clusters(target) * config.cluster_size
    batch, heads, rows, _ = sample.shape
    splits = idle_sms // (batch * heads * lw.cdiv(rows, sample.config.block_m))
    return sample._replace(splits=splits) if 0 < splits < sample.splits else sample


def attend_checked(inputs: Inputs, qkv: QuantizedQKV, tolerance: float, out: lw.Array, is_exact: lw.Array) -> None:
    """In long work the last blocks of queries go first, and a head that fails on those is spared the rest."""
    q = inputs.q
    target = lw.target_of(q)
    heads, _, head_dim = qkv.q.shape
    mask = block_lists.with_lists(inputs.mask, inputs.block_mask)
    exact = Attention.of(inputs, q, mask)
    attention = Int8Attention.of(qkv, mask, inputs.block_mask, out)

    sample, rows = check.sample_of(mask.queries)
    sampled_q = lw.empty((*q.shape[:2], rows, padded(q.shape[3])), q.dtype, like=q)
    lists = None if block_lists.varies_by_query(mask, inputs.block_mask) else mask.lists
    sample_mask = pack(mask._replace, sample=sample, lists=lists, block_mask=inputs.block_mask)
    exact_sample = Attention.of(inputs, sampled_q, sample_mask, kv=exact.kv)
    config = attention.config
    parts = int8_config.parts(config, qkv.q.shape, mask.keys, inputs.block_mask is not None, target)
    if inputs.block_mask is None:  # or the last wave is too short to hide the sample
        exact_sample = _fitted_to_idle_sms(exact_sample, config, heads * len(parts[0]), target)
    passing, failing = (lw.empty(1 + heads, lw.i32, like=q) for _ in range(2))
    args = pack(
        Check,
        tolerance=tolerance,
        sample=sample,
        q=q,
        sampled_q=sampled_q,
        exact=exact_sample.new_partials(),
        out=out,
        q_scales=qkv.q_scales,
        k_scales=on_host(qkv.k_scales).reshape(qkv.k_scales.shape[0], -1),
        coarse_values=quantize_inputs(inputs, qkv, coarse_from=check.GROSS * tolerance),
        keys=mask.keys,
        charges=lw.empty((heads, rows), lw.f32, like=q),
        errors=lw.empty((heads, rows), lw.f32, like=q),
        is_exact=is_exact.reshape(-1),
        passing=passing,
        failing=failing,
    )
    check.screen(args, head_dim, target)
    for q_blocks in parts:
        attention.launch(q_blocks, passing)
        if q_blocks is parts[0]:
            exact_sample.launch_splits(args.exact, passing, is_independent=True)
        check.compare(args, range(q_blocks.start * config.block_m, q_blocks.stop * config.block_m), target)
    exact.launch(out, None, chosen=failing)
