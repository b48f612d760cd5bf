"""Online softmax over blocks of keys whose probabilities are bytes. Logits are in units of log2.

Each block's MMA with V starts from zero, and joins a float total with the weight 2^(its largest logit - a reference).
Its integers are never converted: a sum of 128 products of unsigned bytes is below 2^23, so its bits read as the
subnormal float `sum * 2^-149`, which a multiply-add takes at full speed. The factor is in the row sum too, and cancels.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import lanewise as lw
from lanewise import nv
from lanewise.layout import Layout
from lanewise.ops.attention.int8.operands import CHANNELS
from lanewise.ops.attention.int8.probabilities import by_group
from lanewise.ops.attention.softmax import NO_LOGIT

# Of the weights' exponents: the first keeps totals clear of underflow, and both of overflow.
_LIFT = 40
_HEADROOM = 80


@dataclass(frozen=True)
class ByteSoftmax:
    """What some queries have gathered so far."""

    reference: lw.Tile  # [row, 1, 1], which lags behind the rows' maxima
    row_sum: lw.Tile  # [row, group, 1]: each thread sums its own keys
    totals: tuple[lw.Tile, ...]  # [row, channel], in parts of equal width

    @classmethod
    def start(cls, group: lw.Group, qk_layout: Layout, pv_layout: Layout, parts: int) -> ByteSoftmax:
        groups = by_group(group.full(0, lw.i32, qk_layout)).tile(1, 0)
        reference = group.full(NO_LOGIT, lw.f32, groups.max(axis=1, keepdims=True))
        return cls(reference, group.full(0, lw.f32, groups), (group.full(0, lw.f32, pv_layout),) * parts)

    @lw.device
    def weigh(self, row_max: lw.Tile, p: lw.Vector) -> tuple[ByteSoftmax, lw.Tile]:
        """Count a block's bytes `p`, and give its weight. The totals are rescaled only when a weight would overflow."""
        state = self
        rise = row_max - self.reference
        if nv.vote_sync(max(rise.regs) > _HEADROOM, mode="any"):
            reference = lw.maximum(state.reference, row_max)
            factor = lw.exp2(state.reference - reference, fast=True)
            rise = row_max - reference
            totals = tuple(total * factor.reshape(-1, 1) for total in state.totals)
            state = ByteSoftmax(reference, state.row_sum * factor, totals)
        words = p.view(lw.u32)
        weight = lw.exp2(rise + _LIFT, fast=True)
        byte_sums = nv.dp4a(words[:2], 0x01010101, 0)  # words alternate between a thread's two rows
        for i in lw.unroll(2, len(words), 2):
            byte_sums = nv.dp4a(words[i : i + 2], 0x01010101, byte_sums)
        block_sum = lw.Tile(byte_sums.view(lw.f32), state.row_sum, row_max.group)
        return replace(state, row_sum=lw.fma(block_sum, weight, state.row_sum)), weight.reshape(-1, 1)

    def add(self, pv: lw.Tile, weight: lw.Tile, part: int = 0) -> ByteSoftmax:
        total = lw.fma(pv.view(lw.f32), weight, self.totals[part]).map(nv.pin)  # now, to free the accumulator
        return replace(self, totals=(*self.totals[:part], total, *self.totals[part + 1 :]))

    def store(self, v_scales: lw.Tensor, out: lw.Tensor, q_block: lw.Scalar, half: lw.Scalar = 0) -> None:
        """Write a block of queries, or one `half` of its channels. A row that saw no key is zero."""
        row_sum = self.row_sum.sum(axis=1, keepdims=True).reshape(-1, 1)
        inverse = lw.divide(1.0, row_sum, fast=True)
        rows, part_width = self.totals[0].shape
        channels = len(self.totals) * part_width
        width = CHANNELS.size
        for first in range(0, channels, width):
            part, within = divmod(first, part_width)
            mean = self.totals[part].tile(width, within // width).take(CHANNELS, axis=1) * inverse
            j = (half * channels + first) // width
            step, base = (mean.group.load(x[None, j * width : (j + 1) * width], mean) for x in v_scales[:2])
            result = lw.where(row_sum == 0, 0.0, lw.fma(mean, step, base))
            result.store(out.tile((rows, width), (q_block, j)))
