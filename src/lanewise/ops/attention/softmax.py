"""Online softmax in f32, for the exact kernels. Logits are in units of log2."""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import lanewise as lw
from lanewise.layout import Layout
from lanewise.ops.common.reduce import butterfly, warp_any

NO_LOGIT = -3.4e38
_SLACK = 8.0  # a row's maximum moves only when it is passed by more, so its totals are seldom rescaled
_HUGE = 2.0**24


def _by_lane(tile: lw.Tile) -> lw.Tile:
    """[row, 4]: the sums of the keys that each of a row's four threads holds in an accumulator."""
    return tile.reshape(tile.shape[0], -1, 4, 2).sum(axis=(1, 3), keepdims=True).reshape(-1, 4)


def _own_max(regs: lw.Vector) -> lw.Vector:
    """Of each of a thread's two rows, which alternate in pairs through an accumulator's registers."""
    chains = [functools.reduce(lw.maximum, (regs[[i, i + 2]] for i in range(odd, len(regs), 4))) for odd in (0, 1)]
    return lw.maximum(*chains)


def _row_max(regs: lw.Vector) -> lw.Vector:
    """Unlike a tile's `max`, one warp may take it alone."""
    return butterfly(_own_max(regs), lw.maximum, lanes=4)


def _next_power_of_two(scale: lw.Scalar) -> lw.Value:
    return (lw.f32(scale).view(lw.u32) + 0x7FFFFF & 0x7F800000).view(lw.f32)


class OnlineSoftmax(NamedTuple):
    row_max: lw.Tile  # [row, 1]
    row_sum: lw.Tile  # [row, thread]

    @classmethod
    def start(cls, group: lw.Group, scores: Layout) -> OnlineSoftmax:
        zeros = group.full(0, lw.f32, scores)
        row_max = group.full(NO_LOGIT, lw.f32, zeros.max(axis=1, keepdims=True))
        return cls(row_max, group.full(0, lw.f32, _by_lane(zeros)))

    def _may_move(self, scores: lw.Tile, scale: lw.Scalar) -> lw.Value:
        """Whether any of this warp's maxima may. Positive floats keep their order as integers, which compare faster."""
        bound = lw.maximum(_own_max(scores.regs.view(lw.i32)), 0).view(lw.f32) * scale
        stays = (bound <= self.row_max.regs + _SLACK) & (self.row_max.regs < _HUGE / 2)
        return warp_any(~stays)

    @lw.device
    def step(self, scores: lw.Tile, scale: lw.Scalar, is_first: bool = False) -> tuple[OnlineSoftmax, lw.Tile, lw.Tile]:
        """Take in the logits `scores * scale`. It gives their weights, and the factor for what was gathered before.

        Rounding a huge logit would lose more than `exp2` can span. So those take a scale that needs no rounding.
        """
        row_max, row_sum = self
        own_scale = row_max.group.full(scale, lw.f32, row_max)
        factor = row_max.group.full(1, lw.f32, row_max)
        if is_first or self._may_move(scores, scale):
            best = lw.Tile(_row_max(scores.regs), row_max.layout, row_max.group)
            own_scale = lw.where(abs(best * scale) < _HUGE, scale, _next_power_of_two(scale))
            block_max = best * own_scale
            row_max = lw.where(block_max <= row_max + _SLACK, row_max, block_max)
            factor = lw.exp2(self.row_max - row_max, fast=True)
        weights = lw.exp2(lw.fma(scores, own_scale, -row_max), fast=True)
        return OnlineSoftmax(row_max, lw.fma(row_sum, factor, _by_lane(weights))), weights, factor

    def finish(self, scale: lw.Scalar) -> tuple[lw.Tile, lw.Tile]:
        """The factor that normalises the result, and the natural log-sum-exp. A row that saw no key has 0 and -inf."""
        row_sum = self.row_sum.sum(axis=1, keepdims=True)
        inverse = lw.where(row_sum == 0, 0.0, lw.divide(1.0, row_sum, fast=True))
        row_max = self.row_max * lw.where(abs(self.row_max) < _HUGE, 1.0, scale / _next_power_of_two(scale))
        return inverse, (row_max + lw.log2(row_sum, fast=True)) * math.log(2)


@lw.device
def rescale(acc: lw.Accumulator, factor: lw.Tile) -> None:
    if warp_any((factor != 1).regs):
        acc.store(acc.load() * factor)
