"""Attention for one new token, made to add little to a chain of dependent launches.

Keys are counted by their *age*, back from the new one, and cut into tiles of 16. The tiles are dealt out to the warps
of the blocks that share a KV head, and each warp runs its own `cp.async` pipeline with the queries as the MMA's N.
So the new key is always the first row of the first warp's first stage. All else can be on its way before the kernel
waits for the projection, and only the oldest tile needs a mask.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise import nv
from lanewise.ops.common import pdl
from lanewise.ops.decode.attention_config import BLOCK_M, BLOCK_N, PADDING, DecodeAttentionConfig
from lanewise.ops.decode.attention_inputs import HeadShare, Inputs
from lanewise.ops.decode.attention_merge import Merge, Partial

_NO_LOGIT = -3e38
_VECTOR = 8


class DecodeAttentionArgs(NamedTuple):
    inputs: Inputs
    out: lw.Tensor
    parts: lw.Tensor | None  # takes the splits' results where there is no cluster
    window: int
    scale: float  # to units of log2


class Work(NamedTuple):
    """A block's: one split of the keys, for `config.rows` heads of one row of the batch."""

    batch: lw.Value
    first_head: lw.Value
    kv_head: lw.Value
    split: lw.Value
    appends: lw.Value  # of the blocks that share a KV head, one writes to the caches

    @classmethod
    def own(cls, heads: lw.Scalar, config: DecodeAttentionConfig) -> Work:
        rest, split = divmod(lw.block_idx.x, config.splits)
        batch, first_head = divmod(rest * config.rows, heads)
        kv_head, place_in_group = divmod(first_head, config.group)
        return cls(batch, first_head, kv_head, split, (split == 0) & (place_in_group == 0))


class KeyPipeline:
    """A warp's tiles of keys and values, which start at the ages `first_age`, `first_age + stride` and so on."""

    def __init__(self, args: DecodeAttentionArgs, work: Work, config: DecodeAttentionConfig) -> None:
        inputs = args.inputs
        self._config = config
        self.caches = inputs.k_cache[work.batch, work.kv_head], inputs.v_cache[work.batch, work.kv_head]
        self.slot = inputs.position(work.batch)
        self.has_slot = inputs.has_slot(self.slot)
        visible = lw.clamp(self.slot + 1 - inputs.first_slot(work.batch), 1, args.window)
        self.count = lw.where(self.has_slot, visible, 1)
        self.first_age = lw.i32(lw.warp_idx * config.splits + work.split) * BLOCK_N
        self.stride = config.warps * config.splits * BLOCK_N
        self.memory = lw.shared(inputs.q.dtype, (config.warps, config.stages, 2, BLOCK_N, config.head_dim + PADDING))
        self.stages = self.memory[..., : config.head_dim]

    def _copy_row(self, stage: lw.Scalar, row: lw.Value, age: lw.Value, lanes: int) -> None:
        """Rows past the oldest key become zeros, since a weight of 0 would not hide what their slots hold."""
        using = nv.cp_async if self._config.is_aligned else None
        for i, cache in enumerate(self.caches):
            for first in range(0, self._config.head_dim // _VECTOR, lanes):
                vector = first + lw.lane_idx % lanes
                source = cache[self.slot - age, vector * _VECTOR : vector * _VECTOR + _VECTOR]
                place = self.stages[lw.warp_idx, stage, i, row].tile(_VECTOR, vector)
                lw.copy(source, place, mask=age < self.count, fill=0, using=using)

    @lw.device
    def _fetch(self, stage: lw.Scalar, first_age: lw.Scalar, may_have_new_key: bool) -> None:
        lanes = math.gcd(self._config.head_dim // _VECTOR, 8)  # along a row
        if first_age < self.count:
            for first_row in lw.unroll(0, BLOCK_N, lw.warp.size // lanes):
                row = first_row + lw.lane_idx // lanes
                is_new = may_have_new_key and first_row == 0 and first_age + row == 0
                if not is_new:
                    self._copy_row(stage, row, first_age + row, lanes)
        nv.cp_async_commit_group()

    @lw.device
    def start(self) -> None:
        for stage in range(self._config.stages):
            self._fetch(stage, self.first_age + stage * self.stride, may_have_new_key=True)

    def wait(self, stage: lw.Scalar) -> lw.Tensor:
        nv.cp_async_wait_group(self._config.stages - 1)
        lw.warp.sync()
        return self.stages[lw.warp_idx, stage]

    def refill(self, stage: lw.Scalar, age: lw.Scalar) -> None:
        """The stage that held the tile of that age."""
        lw.warp.sync()
        self._fetch(stage, age + self._config.stages * self.stride, may_have_new_key=False)


@lw.device
def _stage_new_token(inputs: Inputs, work: Work, share: HeadShare, keys: KeyPipeline, queries: lw.Tensor) -> None:
    """The rotated queries go to shared memory, and the key and value to the first split's pipeline and the caches."""
    rows = len(queries)
    for first in lw.unroll(0, rows + 1, share.heads_at_once):
        head = first + share.head
        is_query = head < rows
        is_key = (head == rows) & (work.split == 0)
        if nv.vote_sync(is_query or is_key, mode="any"):
            query = share.load(inputs.q[work.batch, work.first_head + head], is_query)
            key = share.load(inputs.k[work.batch, work.kv_head], is_key)
            value = share.load(inputs.v[work.batch, work.kv_head], is_key)
            rotated = share.rotated(lw.where(is_key, key, query), is_key)
            share.store(rotated, queries[head], is_query)
            for i, new in enumerate((rotated, value)):
                share.store(new, keys.stages[0, 0, i, 0], is_key)
                share.store(new, keys.caches[i][keys.slot], is_key & keys.has_slot & work.appends)
    lw.block.sync()


@lw.device
def _attend(q_shared: lw.Tensor, pipeline: KeyPipeline, scale: lw.Scalar, config: DecodeAttentionConfig) -> Partial:
    """A warp's online softmax, transposed."""
    dtype = q_shared.dtype
    scores = lw.Accumulator(lw.warp, lw.f32, (BLOCK_N, BLOCK_M), using=nv.mma_sync, inputs=dtype)
    acc = lw.Accumulator(lw.warp, lw.f32, (config.head_dim, BLOCK_M), using=nv.mma_sync, inputs=dtype)
    queries = lw.warp.load(q_shared.T, scores.b_layout(config.head_dim))
    head_max = lw.warp.full(_NO_LOGIT, lw.f32, lw.warp.full(0, lw.f32, scores.layout).max(0, keepdims=True))
    head_sum = lw.warp.full(0, lw.f32, head_max)
    acc.store(0)
    stage: lw.Scalar = 0
    for age in range(pipeline.first_age, pipeline.count, pipeline.stride):
        keys, values = pipeline.wait(stage)
        lw.mma(scores, keys, queries, accumulate=False)
        logits = scores.load() * scale
        logits = lw.where(logits.coords(0) < pipeline.count - age, logits, -math.inf)
        new_max = lw.maximum(head_max, logits.max(0, keepdims=True))
        weights = lw.exp2(logits - new_max, fast=True)
        factor = lw.exp2(head_max - new_max, fast=True)
        head_max, head_sum = new_max, head_sum * factor + weights.sum(0, keepdims=True)
        acc.store(acc.load() * factor)
        lw.mma(acc, values.T, lw.convert_layout(dtype(weights), acc.b_layout(BLOCK_N)))
        pipeline.refill(stage, age)
        stage = lw.where(stage == config.stages - 1, 0, stage + 1)
    return Partial(acc.load().T, head_max.T, head_sum.T)


@lw.kernel(min_blocks=1)
def decode_attention_kernel(args: DecodeAttentionArgs, *, CONFIG: lw.Const) -> None:
    inputs = args.inputs
    work = Work.own(inputs.q.shape[1], CONFIG)
    heads = slice(work.first_head, work.first_head + CONFIG.rows)
    merge = Merge(CONFIG.rows, CONFIG.head_dim)
    if not CONFIG.loads_early:
        pdl.wait()
    pdl.launch_dependents()

    pipeline = KeyPipeline(args, work, CONFIG)
    share = HeadShare(inputs, work.batch, pipeline.slot)
    pipeline.start()
    q_shared = lw.shared(inputs.q.dtype, (BLOCK_M, CONFIG.head_dim + PADDING))[:, : CONFIG.head_dim]
    if CONFIG.rows < BLOCK_M:
        q_shared[CONFIG.rows :] = lw.block.full(0, q_shared.dtype, q_shared[CONFIG.rows :].shape)
    merge.open()
    if CONFIG.loads_early:
        pdl.wait()

    _stage_new_token(inputs, work, share, pipeline, q_shared[: CONFIG.rows])
    partial = _attend(q_shared, pipeline, lw.where(pipeline.has_slot, args.scale, math.nan), CONFIG)
    parts = None if args.parts is None else args.parts[work.batch, heads, work.split]
    merge.finish(partial, pipeline.memory, args.out[work.batch, heads], parts)
