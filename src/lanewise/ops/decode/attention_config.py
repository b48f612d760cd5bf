"""The shape of a launch of `decode_attention`, from sizes that stay the same while a sequence grows."""

from __future__ import annotations

import math
from dataclasses import dataclass

import lanewise as lw
from lanewise.ops.common.copies import addressable
from lanewise.ops.decode.attention_merge import PAIR

BLOCK_M = 8  # heads in an MMA
BLOCK_N = 16  # keys in a warp's tile
PADDING = 8  # elements after a row in shared memory, against bank conflicts
_STAGE_BYTES = 96 * 1024  # of a block, which leaves half of an H100's SM to the kernels before and after it
_MOST_WARPS = 8
_MOST_STAGES = 4
_MOST_SPLITS = 8
_MOST_WIDE_SPLITS = 16  # clusters this wide find room late on a busy H100, unless they are few


@dataclass(frozen=True)
class DecodeAttentionConfig:
    head_dim: int
    group: int  # query heads for each KV head
    rows: int  # of those, in a block
    splits: int
    warps: int
    stages: int
    is_aligned: bool  # the caches, for `cp.async`
    loads_early: bool


def choose(
    q: lw.Array, caches: tuple[lw.Array, lw.Array], loads_early: bool, target: lw.Target
) -> DecodeAttentionConfig:
    batch, heads, head_dim = q.shape
    group = heads // caches[0].shape[1]
    rows = max(n for n in range(1, BLOCK_M + 1) if group % n == 0)
    room = max(target.sm_count // (batch * heads // rows), 1)
    splits = min(1 << room.bit_length() - 1, _MOST_SPLITS)
    if room >= 2 * _MOST_WIDE_SPLITS and target.max_cluster >= _MOST_WIDE_SPLITS:
        splits = math.gcd(_MOST_WIDE_SPLITS, rows * head_dim // PAIR)  # the blocks finish equal shares
    tile_bytes = 2 * BLOCK_N * (head_dim + PADDING) * q.dtype.itemsize
    tiles = min(_STAGE_BYTES, target.shared_bytes // 2) // tile_bytes
    warps = min(tiles, _MOST_WARPS)
    stages = min(tiles // warps, _MOST_STAGES)
    is_aligned = all(addressable(cache) for cache in caches)
    return DecodeAttentionConfig(head_dim, group, rows, splits, warps, stages, is_aligned, loads_early)
