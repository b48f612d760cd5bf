"""The arithmetic between the two products, which both kernels share. Logits are in units of log2.

A probability is a byte, with 255 for its row's largest in the same tile of keys. Each tile's product with V starts from
zero, and joins a float total with the weight 2^(that largest logit - a reference). No integer is converted on the way:

- Scores start from the bits of the float `OFFSET`, whose last place is worth 1. They then read as `OFFSET + score`.
- A sum of 128 products of unsigned bytes is below 2^23. Its bits read as the subnormal float `sum * 2^-149`, which a
  multiply-add takes at full speed. The factor is in the denominator too, and cancels.

A key that dominates its tile rounds the others to 0. Among many keys they are a small loss. Among few,
a second sweep over the tiles gathers just those faint keys, on a finer scale.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

import lanewise as lw
from lanewise import nv
from lanewise.layout import Layout
from lanewise.ops.attention.operands import CHANNELS, KEY_COLUMNS, POSITION_KEYS, RUN, RUNS, TILE

OFFSET, OFFSET_BITS = 1.5 * 2**23, 0x4B400000
LOG2_E = math.log2(math.e)
WORDS = range(16)  # that hold a thread's probabilities
_FAINT = math.log2(2 * 255)  # a logit that far below the peak rounds to 0
_LOWEST_LOGIT, _NO_LOGIT = -3e38, -3.4e38
_STEEPEST = 0.25  # a gain beyond this only sharpens the scores' rounding noise, which is tens of units
_LIFT, _HEADROOM = 40, 80  # of the weights' exponents: one keeps totals clear of underflow, both of overflow


class Curve(NamedTuple):
    """A way from logits to bytes: `function(top + slope * (logit - peak))`, where `top` gives 255."""

    top: float
    slope: float
    function: Callable[[Any], Any]


def exp2(x: Any) -> Any:
    return lw.exp2(x, fast=True)


def _cubic_to_the_fourth(x: Any) -> Any:
    """`(x³ + a x + b)⁴` for x from 0 up, two at a time in f16. Adding 1024 rounds each into its low byte."""

    def twice(number: float) -> int:
        return int(np.float16(number).view(np.uint16)) * 0x10001

    x, fma = nv.cvt_x2(x[1::2], x[::2], dtype=lw.f16, relu=True), functools.partial(nv.fma_x2, dtype=lw.f16)
    y = fma(fma(x, x, twice(1.431640625)), x, twice(0.78466796875))
    y = fma(y, y, 0)
    y = fma(y, y, twice(1024))
    return nv.prmt(y[::2], y[1::2], 0x6420).view(lw.u8)


# The cubic needs no special-function unit. Its bytes are off by 0.33 (root mean square), and rounding alone gives 0.29.
# It is fitted to the error of whole rows, flat and peaked, in which the many bytes near 0 count most.
EXPONENTIAL = Curve(math.log2(255), 1.0, lambda x: lw.round_to_bytes(exp2(x)))
CUBIC = Curve(1.158203125, 0.1262, _cubic_to_the_fourth)
EXACT, MIXED = (EXPONENTIAL, EXPONENTIAL), (CUBIC, EXPONENTIAL)  # for a thread's two rows


class Lines(NamedTuple):
    """For each of a thread's two rows, a curve and its argument `score * gain + bias`; and the rows' largest logits."""

    curves: tuple[Curve, Curve]
    gain: Any
    bias: Any
    peak: Any

    def pinned(self) -> Lines:
        return self._replace(bias=nv.pin(self.bias))


def by_key(scores: lw.Tile) -> lw.Tile:
    """A product of Q and K that started from `OFFSET`, as floats shaped [row, run, key]. A thread has whole runs."""
    return scores.view(lw.f32).take(KEY_COLUMNS, axis=1).reshape(-1, RUNS, RUN)


def fit(scores: lw.Tile, gain: Any, curves: tuple[Curve, Curve], shift: Any = None) -> tuple[lw.Tile, Lines]:
    """`scores`, whose logits are `(scores - OFFSET) * gain + shift`, and their lines."""
    best = scores.view(lw.i32).max(axis=2, keepdims=True).view(lw.f32)  # Hopper compares three integers at a time
    own = (best - OFFSET) * gain if shift is None else lw.fma(best - OFFSET, gain, shift)
    peak, (tops, slopes, _) = own.max(axis=1, keepdims=True), zip(*curves, strict=True)
    gain = lw.minimum(gain, _STEEPEST).regs * lw.vector(slopes)
    # The bias is rounded by less than the gain, so aiming one score higher keeps every result within a byte.
    bias = lw.fma(-1 - best.regs, gain, lw.fma((own - peak).regs, lw.vector(slopes), lw.vector(tops)))
    return scores, Lines(curves, gain, bias, peak)


def _masked_logits(scores: lw.Tile, gain: Any, shift: Any, room: Any, mask: Any) -> Any:
    """For the first `room` keys of each run that `mask`, if there is one, lets through. The others' are -inf."""
    logits, visible = lw.fma(scores - OFFSET, gain, shift), scores.coords(2) < room.map(nv.pin)
    if mask is not None:
        given: Any = mask if isinstance(mask, lw.Tile) else scores.group.load(mask, scores)
        if mask.dtype is lw.bool_:
            visible &= given
        else:
            visible &= given != -math.inf
            logits += lw.maximum(lw.f32(given) * LOG2_E, _LOWEST_LOGIT)
    return lw.where(visible, logits, -math.inf)


def _drops(scores: lw.Tile, gain: Any, shift: Any, room: Any, mask: Any, pieces: int) -> tuple[Any, Any]:
    """Logits less their peak, and that peak. A row sees only its first `room` keys, through the window `mask` if any.

    Reading the mask in several `pieces`, one after another, takes fewer registers.
    """
    n, found = RUN // pieces, []
    for i in range(pieces):
        window = None if mask is None else mask.tile((n,), i)
        logits = _masked_logits(scores.tile(n, i), gain, shift, room - RUN * gain.coords(1) - i * n, window)
        found.append(nv.pin(logits.regs))
        if i < pieces - 1:
            nv.schedule_barrier()
    logits = lw.Tile(lw.vector(found), scores, scores.group)
    peak = lw.maximum(logits.max(axis=(1, 2), keepdims=True), _NO_LOGIT)
    return logits - peak, peak


@lw.device
def fit_masked(
    scores: lw.Tile, gain: Any, shift: Any, room: Any, mask: Any, is_second: Any, pieces: int
) -> tuple[lw.Tile, Lines]:
    """What takes the place of `fit` where some keys are hidden, in either sweep. The rest is as for `_drops`."""
    drops, peak = _drops(scores, gain, shift, room, mask, pieces)
    if is_second:
        drops, peak = lw.where(drops < -_FAINT, drops + _FAINT, -math.inf), peak - _FAINT
    return drops, Lines(EXACT, lw.vector([1.0] * 2, lw.f32), lw.vector([EXPONENTIAL.top] * 2, lw.f32), peak)


def probabilities(scores: lw.Tile, lines: Lines, layout: Layout, words: range = WORDS) -> Any:
    """Those words of a thread's bytes, under the layout of a product's first operand. They alternate between rows."""
    x = lw.convert_layout(scores.reshape(-1, TILE).take(POSITION_KEYS, axis=1), layout, free=True).regs
    curves, gain, bias, _ = lines
    return lw.vector(curves[i % 2].function(lw.fma(x[4 * i : 4 * i + 4], gain[i % 2], bias[i % 2])) for i in words)


@dataclass(frozen=True)
class Rows:
    """What some queries have gathered so far."""

    reference: Any  # [row, 1, 1]
    denominator: Any  # [row, run, 1]: each thread sums its own keys
    totals: tuple[Any, ...]  # [row, channel], in parts of equal width

    @classmethod
    def start(cls, team: lw.Group, scores: Layout, sums: Layout, parts: int) -> Rows:
        """The layouts are those of the first product, and of a part of the second."""
        runs = by_key(team.full(0, lw.i32, scores)).tile(1, 0)
        reference = team.full(_NO_LOGIT, lw.f32, runs.max(axis=1, keepdims=True))
        return cls(reference, team.full(0, lw.f32, runs), (team.full(0, lw.f32, sums),) * parts)

    @lw.device
    def weigh(self, peak: Any, p: Any) -> tuple[Rows, Any]:
        """Count a tile's bytes `p`, and give its weight. The reference moves only when a weight would overflow."""
        rows, rise = self, peak - self.reference
        if nv.vote_sync(max(rise.regs) > _HEADROOM, mode="any"):
            reference = lw.maximum(rows.reference, peak)
            factor, rise = exp2(rows.reference - reference), peak - reference
            totals = tuple(total * factor.reshape(-1, 1) for total in rows.totals)
            rows = Rows(reference, rows.denominator * factor, totals)
        words, weight = p.view(lw.u32), exp2(rise + _LIFT)
        pairs = [words[i : i + 2] for i in range(0, len(words), 2)]  # words alternate between a thread's two rows
        sums: Any = functools.reduce(lambda total, pair: nv.dp4a(pair, 0x01010101, total), pairs, 0)
        counted = lw.Tile(sums.view(lw.f32), rows.denominator, peak.group)
        return replace(rows, denominator=lw.fma(counted, weight, rows.denominator)), weight.reshape(-1, 1)

    def add(self, sums: lw.Tile, weight: Any, part: int = 0) -> Rows:
        total = lw.fma(sums.view(lw.f32), weight, self.totals[part]).map(nv.pin)  # now, to free the sums' registers
        return replace(self, totals=(*self.totals[:part], total, *self.totals[part + 1 :]))

    def store(self, v_scales: Any, out: Any, index: Any, across: Any = 0) -> None:
        """Write the window (`index`, `across`) of `out`. A row that saw no key is zero."""
        denominator = self.denominator.sum(axis=1, keepdims=True).reshape(-1, 1)
        inverse, (rows, width) = lw.divide(1.0, denominator, fast=True), self.totals[0].shape
        for first in range(0, len(self.totals) * width, run := CHANNELS.size):
            mean = self.totals[first // width].tile(run, first % width // run).take(CHANNELS, axis=1) * inverse
            j = (across * len(self.totals) * width + first) // run
            step, base = (mean.group.load(x[None, j * run : (j + 1) * run], mean) for x in v_scales[:2])
            result = lw.where(denominator == 0, 0.0, lw.fma(mean, step, base))
            result.store(out.tile((rows, run), (index, j)))
