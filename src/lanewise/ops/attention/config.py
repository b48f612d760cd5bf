"""Chooses the attention kernel and its configuration. That depends only on shapes and the chip, so no call tunes."""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise import nv

BLOCK_N = 128  # keys in a block
WARPGROUP_M = 64  # queries of one warpgroup


class AttentionConfig(NamedTuple):
    consumers: int  # warpgroups
    cluster_size: int
    overlaps_softmax: bool  # with the next block's MMA, which takes two accumulators of scores
    emulates_exp2: bool  # by a polynomial for half the rows, to relieve the special-function unit
    uses_wgmma: bool = True

    @property
    def block_m(self) -> int:
        """Queries of one cluster."""
        return self.cluster_size * self.consumers * WARPGROUP_M

    def clusters(self, heads: int, queries: int, target: lw.Target) -> int:
        """How many to launch, if they are persistent."""
        return min(heads * lw.cdiv(queries, self.block_m), max(target.sm_count // self.cluster_size, 1))


MMA_SYNC = AttentionConfig(1, 1, overlaps_softmax=False, emulates_exp2=False, uses_wgmma=False)
TWO = AttentionConfig(2, 2, overlaps_softmax=True, emulates_exp2=True)
THREE = AttentionConfig(3, 1, overlaps_softmax=False, emulates_exp2=True)
FOUR = AttentionConfig(4, 1, overlaps_softmax=False, emulates_exp2=True)
WIDE = AttentionConfig(2, 2, overlaps_softmax=False, emulates_exp2=False)

# For each padded head size: the microseconds that a block of an H100 takes for a block of keys.
_MICROSECONDS = {64: {TWO: 0.89, THREE: 1.12, FOUR: 1.40}, 128: {TWO: 1.0, THREE: 1.45}, 256: {WIDE: 1.77}}


def choose(
    head_dim: int, heads: int, queries: int, has_mask: bool, is_causal: bool, target: lw.Target
) -> AttentionConfig:
    """More consumers are faster, but leave more of the chip idle in the last wave, and have fewer registers to mask."""
    if not target.supports(nv.wgmma_mma_async):
        return MMA_SYNC

    def time(config: AttentionConfig) -> float:
        waves = lw.cdiv(heads * lw.cdiv(queries, config.block_m), config.clusters(heads, queries, target))
        return _MICROSECONDS[head_dim][config] * waves

    most_consumers = 2 if has_mask else 3 if is_causal else 4
    return min((config for config in _MICROSECONDS[head_dim] if config.consumers <= most_consumers), key=time)
