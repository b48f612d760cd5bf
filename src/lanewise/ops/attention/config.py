"""Chooses the exact kernel's tiles, and how the keys are split. That depends only on shapes and the chip."""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise import nv

WARPGROUP_M = 64  # queries of one warpgroup
CHANNEL_STEP = 64  # head sizes are padded to whole swizzles
_BARRIER_BYTES = 512
_FEWEST_STEPS = 4  # in a split
_THREE_CONSUMERS_TIME = 1.3  # of a step, against that of two


class AttentionConfig(NamedTuple):
    qk_dim: int
    v_dim: int
    block_n: int
    consumers: int = 1  # warpgroups
    stages: int = 1  # of K, and of V
    q_stages: int = 1
    ping_pong: bool = False  # consumers take turns to issue their MMAs
    uses_wgmma: bool = True
    qk_terms: int = 1  # bf16 numbers that stand for each element of Q and K
    q_in_registers: bool = False  # for wgmma, which then reads less shared memory

    @property
    def block_m(self) -> int:
        return self.consumers * WARPGROUP_M


class Problem(NamedTuple):
    heads: int  # of all batches
    rows: int
    keys: int  # that a block of rows may visit
    qk_dim: int
    v_dim: int
    is_f32: bool = False
    has_mask_array: bool = False  # `attn_mask` or `block_mask`
    has_dense_bias: bool = False
    has_dropout: bool = False
    is_packed: bool = False


def padded(dim: int) -> int:
    return lw.cdiv(dim, CHANNEL_STEP) * CHANNEL_STEP


def padded_for_wgmma(dim: int) -> int:
    """The common sizes from 72 to 96 take a narrower swizzle, in place of a third more work."""
    return 96 if 64 < dim <= 96 else padded(dim)


def swizzled_channels(dim: int) -> int:
    return math.gcd(dim, CHANNEL_STEP)


def with_stages(config: AttentionConfig, target: lw.Target) -> AttentionConfig:
    """Two of K and V come first, then a second of Q, and then more."""
    room = target.shared_bytes - _BARRIER_BYTES
    q_bytes = 2 * config.block_m * config.qk_dim
    kv_bytes = 2 * config.block_n * (config.qk_dim + config.v_dim)
    q_stages = 2 if 2 * q_bytes + 2 * kv_bytes <= room else 1
    return config._replace(q_stages=q_stages, stages=min((room - q_stages * q_bytes) // kv_bytes, 4))


def choose(problem: Problem, target: lw.Target) -> AttentionConfig:
    qk_dim = padded_for_wgmma(problem.qk_dim)
    v_dim = padded_for_wgmma(problem.v_dim)
    if problem.is_f32 or not target.supports(nv.wgmma_mma_async):
        return mma_sync_config(problem)
    is_wide = qk_dim + v_dim > 320 or v_dim > 128
    lacks_registers = is_wide or problem.has_dense_bias or (problem.has_dropout and problem.has_mask_array)
    config = AttentionConfig(qk_dim, v_dim, block_n=64 if lacks_registers else 128)
    if problem.rows <= WARPGROUP_M:
        return with_stages(config, target)
    is_plain = not (problem.has_mask_array or problem.has_dropout or problem.is_packed)
    if max(qk_dim, v_dim) == 64 and is_plain and _suits_three_consumers(problem, target):
        three = config._replace(consumers=3, ping_pong=True)
        if splits(problem, three, target) == 1:  # they lack the registers for partial results
            return with_stages(three, target)
    is_light = max(qk_dim, v_dim) <= 128 and not problem.has_mask_array
    q_in_registers = is_light and not problem.has_dropout
    return with_stages(config._replace(consumers=2, ping_pong=is_light, q_in_registers=q_in_registers), target)


def _suits_three_consumers(problem: Problem, target: lw.Target) -> bool:
    """They hide more of a narrow head's softmax, but may leave more rows and SMs idle."""

    def waves(consumers: int) -> int:
        return lw.cdiv(problem.heads * lw.cdiv(problem.rows, consumers * WARPGROUP_M), target.sm_count)

    return waves(3) * _THREE_CONSUMERS_TIME <= waves(2)


def mma_sync_config(problem: Problem) -> AttentionConfig:
    qk_dim = padded(problem.qk_dim)
    v_dim = padded(problem.v_dim)
    qk_terms = 2 if problem.is_f32 else 1
    block_n = (64 if max(qk_dim, v_dim) <= 128 else 32) // qk_terms
    return AttentionConfig(qk_dim, v_dim, block_n, uses_wgmma=False, qk_terms=qk_terms)


def splits(problem: Problem, config: AttentionConfig, target: lw.Target) -> int:
    """Split-KV, where there are too few blocks of queries to fill the chip."""
    blocks = problem.heads * lw.cdiv(problem.rows, config.block_m)
    slots = target.sm_count * (1 if config.uses_wgmma else 2)
    most = min(lw.cdiv(problem.keys, config.block_n) // _FEWEST_STEPS, slots)
    if blocks >= 2 * slots or most < 2:
        return 1

    def time(count: int) -> float:
        """In steps. Each piece of work costs about two more, and merging about three."""
        steps = lw.cdiv(problem.keys, config.block_n * count)
        return lw.cdiv(blocks * count, slots) * (steps + 2) + (3 if count > 1 else 0)

    return min(range(1, most + 1), key=time)
