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
from lanewise.ops.attention.checks import mask_blocks
from lanewise.ops.attention.int8.config import padded_head_dim
from lanewise.ops.attention.masks import MASK_BLOCK, BlockMask
from lanewise.ops.attention.schedule import Schedule, Work
from lanewise.ops.common.divisor import Divisor
from lanewise.ops.common.results import AnyArray, empty, round_up

BLOCK_N = MASK_BLOCK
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
    k_scales: lw.Tensor  # f32 [K heads, blocks, 4], one for each group
    v_scales: lw.Tensor  # f32 [K heads, 2, D]: each channel's step and base; a value is `base + step * byte`


def new_operands(
    q: AnyArray, k: AnyArray, batch: int | None = None
) -> tuple[AnyArray, AnyArray, AnyArray, AnyArray, AnyArray, AnyArray]:
    """The fields of a `QuantizedQKV`, by default for the whole batch."""
    batch = q.shape[0] if batch is None else batch
    heads = batch * q.shape[1]
    kv_heads = batch * k.shape[1]
    queries = round_up(q.shape[2], GROUP)
    blocks = mask_blocks(k.shape[2])
    head_dim = padded_head_dim(q.shape[3])
    return (
        empty((heads, queries, head_dim), lw.i8, like=q),
        empty((kv_heads, blocks * BLOCK_N, head_dim), lw.i8, like=q),
        empty((kv_heads, blocks * head_dim, BLOCK_N), lw.u8, like=q),
        empty((heads, queries), lw.f32, like=q),
        empty((kv_heads, blocks, GROUPS), lw.f32, like=q),
        empty((kv_heads, 2, head_dim), lw.f32, like=q),
    )


class Int8Args(NamedTuple):
    qkv: QuantizedQKV
    group: Divisor  # heads for each K head
    mask: BlockMask  # with no `lowest`, and at most a key mask
    out: lw.Tensor
    schedule: Schedule

    def heads_of(self, work: Work) -> tuple[lw.Scalar, lw.Scalar]:
        """The first index of the queries' arrays, and that of the keys'."""
        head = work.batch * self.schedule.heads_per_batch.value + work.head
        return head, self.group.divmod(head)[0]

    def k_scales_of(self, kv_head: lw.Scalar, block: lw.Scalar) -> lw.Tensor:
        """A step past the keys takes the first block's."""
        if self.mask.lists is not None:
            block = lw.where(block * BLOCK_N < self.mask.keys, block, 0)
        return self.qkv.k_scales[kv_head, block, :GROUPS]
