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
from lanewise.ops.decode.attention_merge import PAIR, PART, Inbox, merged, store_result

_NO_LOGIT = -3e38
_VECTOR = 8


class DecodeAttentionArgs(NamedTuple):
    inputs: Inputs
    out: lw.Tensor
    parts: lw.Tensor | None  # takes the splits' results where there is no cluster
    window: int
    scale: float  # to units of log2


class KeyPipeline:
    """A warp's tiles of old keys and values."""

    def __init__(self, caches: list[lw.Tensor], slot: lw.Value, count: lw.Value, config: DecodeAttentionConfig) -> None:
        self._caches = caches
        self._slot = slot
        self._count = count
        self._config = config
        shape = config.warps, config.stages, len(caches), BLOCK_N, config.head_dim + PADDING
        self.memory = lw.shared(caches[0].dtype, shape)
        self.stages = self.memory[..., : config.head_dim]

    @lw.device
    def fetch(self, stage: lw.Scalar, first_age: lw.Value, may_have_new: bool = False) -> None:
        """Rows past the oldest key become zeros, since a weight of 0 would not hide what their slots hold."""
        config = self._config
        lanes = math.gcd(config.head_dim // _VECTOR, 8)  # along a row
        own_row, lane = divmod(lw.lane_idx, lanes)
        if first_age < self._count:
            for first_row in lw.unroll(0, BLOCK_N, lw.warp.size // lanes):
                row = first_row + own_row
                age = first_age + row
                if not (may_have_new and first_row == 0) or age > 0:
                    for i, cache in enumerate(self._caches):
                        for first in lw.unroll(0, config.head_dim, lanes * _VECTOR):
                            start = first + lane * _VECTOR
                            lw.copy(
                                cache[self._slot - age, start : start + _VECTOR],
                                self.stages[lw.warp_idx, stage, i, row].tile(_VECTOR, start // _VECTOR),
                                mask=age < self._count,
                                fill=0,
                                using=nv.cp_async if config.is_aligned else None,
                            )
        nv.cp_async_commit_group()

    def wait(self) -> None:
        nv.cp_async_wait_group(self._config.stages - 1)
        lw.warp.sync()


@lw.kernel(min_blocks=1)
def decode_attention_kernel(args: DecodeAttentionArgs, *, CONFIG: lw.Const) -> None:
    """The grid's x counts the splits of each `CONFIG.rows` heads of each row of the batch."""
    inputs = args.inputs
    dtype = inputs.q.dtype
    rows, head_dim = CONFIG.rows, CONFIG.head_dim
    rest, split = divmod(lw.block_idx.x, CONFIG.splits)
    batch, first_head = divmod(rest * rows, inputs.q.shape[1])
    kv_head, place_in_group = divmod(first_head, CONFIG.group)
    pairs = head_dim // PAIR
    if lw.cluster.blocks > 1:
        inbox = Inbox(rows * pairs)
    if not CONFIG.loads_early:
        pdl.wait()
    pdl.launch_dependents()

    slot = inputs.position(batch)
    has_slot = inputs.has_slot(slot)
    count = lw.where(has_slot, lw.clamp(slot + 1 - inputs.first_slot(batch), 1, args.window), 1)
    caches = [inputs.k_cache[batch, kv_head], inputs.v_cache[batch, kv_head]]
    pipeline = KeyPipeline(caches, slot, count, CONFIG)
    own_age = lw.i32(lw.warp_idx * CONFIG.splits + split) * BLOCK_N
    stride = CONFIG.warps * CONFIG.splits * BLOCK_N
    share = HeadShare(inputs, batch, slot)
    for stage in range(CONFIG.stages):
        pipeline.fetch(stage, own_age + stage * stride, may_have_new=True)
    q_shared = lw.shared(dtype, (BLOCK_M, head_dim + PADDING))
    if rows < BLOCK_M:
        lw.block.full(0, dtype, q_shared[rows:].shape).store(q_shared[rows:])
    if lw.cluster.blocks > 1:
        inbox.open()
    if CONFIG.loads_early:
        pdl.wait()

    for first in lw.unroll(0, rows + 1, share.heads_at_once):
        head = first + share.head
        is_query = head < rows
        is_key = head == rows and split == 0
        if nv.vote_sync(is_query or is_key, mode="any"):
            query = share.load(inputs.q[batch, first_head + head], is_query)
            key = share.load(inputs.k[batch, kv_head], is_key)
            value = share.load(inputs.v[batch, kv_head], is_key)
            rotated = share.rotated(lw.where(is_key, key, query), is_key)
            share.store(rotated, q_shared[head], is_query)
            for i, new in enumerate((rotated, value)):
                share.store(new, pipeline.stages[0, 0, i, 0], is_key)
                share.store(new, caches[i][slot], is_key and has_slot and place_in_group == 0)
    lw.block.sync()

    scores = lw.Accumulator(lw.warp, lw.f32, (BLOCK_N, BLOCK_M), using=nv.mma_sync, inputs=dtype)
    acc = lw.Accumulator(lw.warp, lw.f32, (head_dim, BLOCK_M), using=nv.mma_sync, inputs=dtype)
    queries = lw.warp.load(q_shared[:, :head_dim].T, scores.b_layout(head_dim))
    scale = lw.where(has_slot, args.scale, math.nan)
    head_max = lw.warp.full(_NO_LOGIT, lw.f32, lw.warp.full(0, lw.f32, scores.layout).max(0, keepdims=True))
    head_sum = lw.warp.full(0, lw.f32, head_max)
    acc.store(0)
    stage = 0
    for age in range(own_age, count, stride):
        pipeline.wait()
        keys, values = pipeline.stages[lw.warp_idx, stage]
        lw.mma(scores, keys, queries, accumulate=False)
        logits = scores.load() * scale
        logits = lw.where(logits.coords(0) < count - age, logits, -math.inf)
        new_max = lw.maximum(head_max, logits.max(0, keepdims=True))
        weights = lw.exp2(logits - new_max, fast=True)
        factor = lw.exp2(head_max - new_max, fast=True)
        head_max, head_sum = new_max, head_sum * factor + weights.sum(0, keepdims=True)
        acc.store(acc.load() * factor)
        lw.mma(acc, values.T, lw.convert_layout(dtype(weights), acc.b_layout(BLOCK_N)))
        lw.warp.sync()
        pipeline.fetch(stage, age + CONFIG.stages * stride)
        stage = lw.where(stage == CONFIG.stages - 1, 0, stage + 1)

    floats = pipeline.memory.reshape(CONFIG.warps, -1).view(lw.f32)  # each warp is done with its own stages
    results = floats[:, : BLOCK_M * (head_dim + 4)].reshape(CONFIG.warps, BLOCK_M, -1)
    sums, statistics = results[..., :head_dim], results[..., head_dim : head_dim + 2]
    acc.load().T.store(sums[lw.warp_idx])
    head_max.T.store(statistics[lw.warp_idx, :, :1])
    head_sum.T.store(statistics[lw.warp_idx, :, 1:])
    lw.block.sync()
    out = args.out[batch, first_head : first_head + rows]
    for number in range(lw.block.rank, rows * pairs, lw.block.size):
        row, pair = divmod(number, pairs)
        part = merged(
            [
                lw.vector([sums[warp, row].tile(PAIR, pair).load(), statistics[warp, row].load()])
                for warp in lw.unroll(CONFIG.warps)
            ]
        )
        if lw.cluster.blocks > 1:
            inbox.send(part, number)
        elif args.parts is not None:
            args.parts[batch, first_head + row, split, pair].tile(PART, 0).store(part)
        else:
            store_result(part, out[row], pair)
    if lw.cluster.blocks > 1:
        for place in range(lw.block.rank, inbox.share, lw.block.size):
            row, pair = divmod(lw.cluster_rank * inbox.share + place, pairs)
            store_result(inbox.receive(place), out[row], pair)
