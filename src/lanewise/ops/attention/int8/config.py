"""Whether INT8 pays, and with which kernel and configuration. That depends only on shapes and the chip."""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.config import WARPGROUP_M, padded_for_wgmma
from lanewise.ops.common.results import at_least, at_most

HEAD_DIMS = (64, 128, 256)


class Int8Config(NamedTuple):
    consumers: int  # warpgroups
    cluster_size: int
    overlaps_softmax: bool  # with the next block's MMA, which takes two accumulators of scores
    emulates_exp2: bool  # by a polynomial for half the rows, to relieve the special-function unit
    uses_wgmma: bool = True

    @property
    def block_m(self) -> int:
        """Queries of one cluster."""
        return self.cluster_size * self.consumers * WARPGROUP_M

    def resident_clusters(self, target: lw.Target) -> int:
        return max(target.sm_count // self.cluster_size, 1) * (1 if self.uses_wgmma else 2)


MMA_SYNC = Int8Config(1, 1, overlaps_softmax=False, emulates_exp2=False, uses_wgmma=False)
TWO = Int8Config(2, 2, overlaps_softmax=True, emulates_exp2=True)
THREE = Int8Config(3, 1, overlaps_softmax=False, emulates_exp2=True)
FOUR = Int8Config(4, 1, overlaps_softmax=False, emulates_exp2=True)
WIDE = Int8Config(2, 2, overlaps_softmax=False, emulates_exp2=False)

# For each padded head size: the microseconds that a block of an H100 takes for a block of keys.
_MICROSECONDS = {64: {TWO: 0.89, THREE: 1.12, FOUR: 1.40}, 128: {TWO: 1.0, THREE: 1.45}, 256: {WIDE: 1.77}}

# Femtoseconds of a whole H100. The first two are for a query and a key, by the padded head size.
_EXACT_PAIR = {64: 500, 96: 620, 128: 770, 192: 1150, 256: 1460}
_INT8_PAIR = {64: 360, 128: 490, 256: 850}
_KEY_CHANNEL = 4800  # for its statistics, its quantisation and the check
_QUERY_CHANNEL = 1300
_LAUNCHES = 30 * 10**9
_LONG_WORK = 10**12
_SPARSE = 4  # a block mask is taken to keep one block in so many


def padded_head_dim(head_size: int) -> int:
    return next(dim for dim in HEAD_DIMS if dim >= head_size)


def pays(q_shape: tuple[int, ...], k_shape: tuple[int, ...], is_causal: bool, is_sparse: bool) -> int:
    """1 if INT8 is likely to be faster than the exact kernel, and otherwise 0. The lengths may be symbols."""
    batch, heads, queries, head_size = q_shape
    _, kv_heads, keys, _ = k_shape
    head_dim = padded_head_dim(head_size)
    pairs = heads * queries * (at_most(keys, queries) // 2 if is_causal else keys) // (_SPARSE if is_sparse else 1)
    saved = pairs * (_EXACT_PAIR[padded_for_wgmma(int(head_size))] - _INT8_PAIR[head_dim])
    spent = head_dim * (heads * queries * _QUERY_CHANNEL + kv_heads * keys * _KEY_CHANNEL)
    return at_most(at_least(batch * (saved - spent) - _LAUNCHES, 0), 1)


def choose(
    head_dim: int, heads: int, queries: int, *, has_lists: bool, lists_vary: bool, is_causal: bool, target: lw.Target
) -> Int8Config:
    """More consumers are faster, but leave more of the chip idle in the last wave, and have fewer registers to mask."""
    if not target.supports(nv.wgmma_mma_async):
        return MMA_SYNC

    def time(config: Int8Config) -> float:
        waves = lw.cdiv(heads * lw.cdiv(queries, config.block_m), config.resident_clusters(target))
        return _MICROSECONDS[head_dim][config] * waves

    most_consumers = 2 if has_lists else 3 if is_causal else 4
    fastest = min((config for config in _MICROSECONDS[head_dim] if config.consumers <= most_consumers), key=time)
    return fastest._replace(cluster_size=1) if lists_vary else fastest


def parts(config: Int8Config, q_shape: tuple[int, ...], keys: int, is_sparse: bool, target: lw.Target) -> list[range]:
    """The blocks of each head's queries, in the launches that take them. A bad head is given up after the first.

    That has from a sixteenth to a quarter, and fills its last wave as well as may be. Short work is all in one.
    """
    heads, queries, head_dim = q_shape
    q_blocks = lw.cdiv(queries, config.block_m)
    clusters = config.resident_clusters(target)
    fewest = lw.cdiv(max(queries // 16, 384), config.block_m)
    counts = range(fewest, min(q_blocks // 4, fewest + clusters) + 1)
    if not counts or heads * queries * keys * _INT8_PAIR[head_dim] // (_SPARSE if is_sparse else 1) < _LONG_WORK:
        return [range(q_blocks)]

    def waves(early: int) -> int:
        return lw.cdiv(heads * early, clusters) + lw.cdiv(heads * (q_blocks - early), clusters)

    late = q_blocks - min(counts, key=waves)
    return [range(late, q_blocks), range(late)]
