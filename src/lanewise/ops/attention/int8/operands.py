"""The quantised operands, as `quantize` writes them and the attention kernels read them.

Batch and head are one axis, and the head size is padded to a D of 64, 128 or 256. A block of 128 keys is four groups of
32, each with its own scale.

The orders undo the tensor cores' own, in which the four threads of a row take turns. So a thread's scores are those of
one group of adjacent keys, they feed the second MMA with no shuffle, and its results are eight adjacent channels.
"""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise.layout import Layout
from lanewise.ops.attention.config import BLOCK_N
from lanewise.ops.attention.masks import MaskArgs

HEAD_DIMS = (64, 128, 256)
GROUP = 32  # keys that share a scale
GROUPS = BLOCK_N // GROUP

KEY_COLUMNS = Layout((2, 16, 4), (1, 8, 2))  # from a key to its column of the scores
POSITION_KEYS = Layout((4, 4, 8), (1, 32, 4))  # from a position along the second MMA's K to its key
CHANNELS = Layout((2, 4, 4), (1, 8, 2))  # from a channel to its column of the result, and back


class QuantizedQKV(NamedTuple):
    """On Hopper the attention kernel gets the first three as tensor maps."""

    q: lw.Tensor  # i8 [heads, Lq padded to 32, D], rotated
    k: lw.Tensor  # i8 [K heads, blocks × 128, D], smoothed and rotated, each block in the order of KEY_COLUMNS
    v: lw.Tensor  # u8 [K heads, blocks × D, 128], each block transposed, in the orders CHANNELS and POSITION_KEYS
    q_scales: lw.Tensor  # f32 [heads, Lq padded to 32], times the softmax scale and log2(e)
    k_scales: lw.Tensor  # f32 [K heads, blocks, 2, 4]: of each group's keys, and of its mean, or 0 with no drift
    v_scales: lw.Tensor  # f32 [K heads, 2, D]: each channel's step and base; a value is `base + step * byte`
    key_means: lw.Tensor  # i8 [K heads, blocks, 4, D]: where a head's keys drift, what was also taken from each group


class AttentionArgs(NamedTuple):
    qkv: QuantizedQKV
    mask: MaskArgs
    out: lw.Tensor  # [heads, Lq, head size]
    heads_per_kv_head: int
