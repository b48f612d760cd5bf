"""What the exact kernels take."""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise.layout import Layout, axes
from lanewise.ops.attention.dropout import Dropout
from lanewise.ops.attention.masks import LOG2_E, BlockMask, KeyBlocks
from lanewise.ops.attention.schedule import Schedule, Work
from lanewise.ops.attention.softmax import OnlineSoftmax
from lanewise.ops.common.divisor import Divisor

ROW, COL = axes(2)
_STORED_AT_ONCE = 32  # channels; more would take registers


class Operand(NamedTuple):
    """[batch, head, token, channel]. A batch of 1 serves them all, and each head serves `group` of the result's."""

    data: lw.Tensor | lw.TensorMap
    group: Divisor

    def place(self, work: Work) -> tuple[lw.Scalar, lw.Scalar]:
        return lw.where(self.data.shape[0] > 1, work.batch, 0), self.group.divmod(work.head)[0]


class Scale(NamedTuple):
    """Makes logits of scores. Where it can, it waits for the multiply-add that comes before `exp2` anyway."""

    value: float
    comes_first: lw.Const  # before the mask

    @classmethod
    def of(cls, value: float, mask: BlockMask) -> Scale:
        return cls(value, mask.is_additive or not value > 2**-100)

    def before_mask(self, scores: lw.Tile) -> lw.Tile:
        return scores * (self.value * LOG2_E) if self.comes_first else scores

    @property
    def after_mask(self) -> lw.Scalar:
        """It is positive."""
        return 1.0 if self.comes_first else self.value * LOG2_E


class AttentionArgs(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    scale: Scale
    mask: BlockMask
    dropout: Dropout | None
    out: lw.Tensor  # [batch * splits + split, head, row, channel]
    lse: lw.Unaligned | None  # that, less the channels
    is_independent: lw.Const  # of the launch before, whose idle SMs it may then take
    schedule: Schedule

    @property
    def softmax_scale(self) -> lw.Scalar:
        """What is still to make logits of `masked_scores`."""
        return self.scale.after_mask

    @lw.device
    def masked_scores(
        self,
        scores: lw.Tile,
        work: Work,
        row_block: lw.Scalar,
        blocks: KeyBlocks,
        step: lw.Scalar,
        is_masked: lw.Scalar,
    ) -> lw.Tile:
        scores = self.scale.before_mask(scores)
        if is_masked:
            scores = self.mask.applied(scores, work, row_block, blocks.block_at(step))
        return scores

    def dropped(
        self, weights: lw.Tile, work: Work, row_block: lw.Scalar, blocks: KeyBlocks, step: lw.Scalar
    ) -> lw.Tile:
        """With zeros for what dropout leaves out. `finish` makes up for them."""
        if self.dropout is None:
            return weights
        rows, keys = weights.shape
        is_kept = self.dropout.kept(weights, work.batch, work.head, row_block * rows, blocks.block_at(step) * keys)
        return lw.where(is_kept, weights, 0.0)

    def _place(self, work: Work) -> tuple[lw.Scalar, lw.Scalar]:
        splits = self.schedule.splits
        return work.batch if splits is None else work.batch * splits.value + work.split, work.head

    def finish(self, softmax: OnlineSoftmax, work: Work, row_block: lw.Scalar) -> lw.Tile:
        """It stores the log-sum-exp, and gives the factor for `store`."""
        inverse, lse = softmax.finish(self.softmax_scale)
        if self.lse is not None:
            lse.store(self.lse[self._place(work)].tile(lse.shape[0], row_block)[:, None])
        return inverse if self.dropout is None else inverse * self.dropout.factor

    def store(self, acc: lw.Tile, factor: lw.Tile, work: Work, row_block: lw.Scalar) -> None:
        store_rows(acc, factor, self.out[self._place(work)], row_block)


def store_rows(acc: lw.Tile, factor: lw.Tile | lw.Scalar, matrix: lw.Tensor, row_block: lw.Scalar) -> None:
    """An accumulator times `factor`, from warps that each hold 16 whole rows."""
    shape = acc.shape[0], _STORED_AT_ONCE
    for j in range(acc.shape[1] // _STORED_AT_ONCE):
        result = matrix.dtype(acc.tile(shape, (0, j)) * factor)
        if result.dtype.bits == 16:
            result = _eight_adjacent(result)
        result.store(matrix.tile(shape, (row_block, j)))


def _eight_adjacent(tile: lw.Tile) -> lw.Tile:
    """An accumulator's 16-bit values, moved among each row's four threads so that each can store 16 bytes at once."""
    words = tile.regs.view(lw.u32)  # of two channels each, and alternating between the thread's two rows
    lane = lw.lane_idx % 4
    for bit in (1, 2):
        lower = [i for i in range(len(words)) if not i // 2 & bit]
        upper = [i + 2 * bit for i in lower]
        has_bit = lane & bit != 0
        received = lw.shuffle_xor(lw.where(has_bit, words[lower], words[upper]), bit)
        kept = lw.vector([lw.where(has_bit, received, words[lower]), lw.where(has_bit, words[upper], received)])
        words = kept[[(lower + upper).index(i) for i in range(len(words))]]
    rows, channels = tile.shape
    layout = Layout(
        ((4, 8, rows // 16), (2, 2, 4, channels // 32)),
        ((8 * COL, ROW, 16 * ROW), (COL, 8 * ROW, 2 * COL, 32 * COL)),
    )
    return lw.Tile(words.view(tile.dtype), layout, tile.group)
