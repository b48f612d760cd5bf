"""From a block's integer scores to its probabilities as bytes. Logits are in units of log2.

A probability is a byte, with 255 for its row's largest in the same block of keys. Scores start from the bits of the
float `OFFSET`, whose last place is worth 1, so they read as `OFFSET + score` with no conversion.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import lanewise as lw
from lanewise import nv
from lanewise.layout import Layout
from lanewise.ops.attention.int8.operands import BLOCK_N, GROUP, GROUPS, KEY_COLUMNS, POSITION_KEYS
from lanewise.ops.attention.masks import BlockMask
from lanewise.ops.attention.schedule import Work
from lanewise.ops.attention.softmax import NO_LOGIT

OFFSET = 1.5 * 2**23
OFFSET_BITS = 0x4B400000
WORDS = range(16)  # that hold a thread's probabilities
_STEEPEST = 0.25  # a scale beyond this only sharpens the scores' rounding noise, which is tens of units


class Exp2Method(NamedTuple):
    """A way from logits to bytes: `function(top + slope * (logit - row_max))`, where `top` gives 255."""

    top: float
    slope: float
    function: Callable[[lw.Vector], lw.Vector]


def _cubic_to_the_fourth(x: lw.Vector) -> lw.Vector:
    """`(x³ + a x + b)⁴` for x from 0 up, two at a time in f16. Adding 1024 rounds each into its low byte."""

    def twice(number: float) -> int:
        return int(np.float16(number).view(np.uint16)) * 0x10001

    fma = functools.partial(nv.fma_x2, dtype=lw.f16)
    pairs = nv.cvt_x2(x[1::2], x[::2], dtype=lw.f16, relu=True)
    cubic = fma(fma(pairs, pairs, twice(1.431640625)), pairs, twice(0.78466796875))
    square = fma(cubic, cubic, 0)
    rounded = fma(square, square, twice(1024))
    return nv.prmt(rounded[::2], rounded[1::2], 0x6420).view(lw.u8)


HARDWARE = Exp2Method(math.log2(255), 1.0, lambda x: lw.round_to_bytes(lw.exp2(x, fast=True)))
# The cubic needs no special-function unit. Its bytes are off by 0.33 (root mean square), and rounding alone gives 0.29.
# It is fitted to the error of whole rows, flat and peaked, in which the many bytes near 0 count most.
CUBIC = Exp2Method(1.158203125, 0.1262, _cubic_to_the_fourth)

Methods = tuple[Exp2Method, Exp2Method]  # for a thread's two rows
ALL_HARDWARE = (HARDWARE, HARDWARE)
HALF_EMULATED = (CUBIC, HARDWARE)


class ExpArguments(NamedTuple):
    """For each of a thread's two rows, a method and its argument `score * scale + bias`; and the rows' maxima."""

    methods: Methods
    scale: lw.Vector
    bias: lw.Vector
    row_max: lw.Tile

    def pinned(self) -> ExpArguments:
        return self._replace(bias=nv.pin(self.bias))


ScaleScores = Callable[[lw.Tile, lw.Tile], tuple[lw.Tile, ExpArguments]]  # `scale_scores`, or what takes its place


def by_group(scores: lw.Tile) -> lw.Tile:
    """Q times K, from `OFFSET` on, as floats shaped [row, group, key]. A thread has whole groups."""
    return scores.view(lw.f32).take(KEY_COLUMNS, axis=1).reshape(-1, GROUPS, GROUP)


def scale_scores(scores: lw.Tile, scale: lw.Tile, methods: Methods) -> tuple[lw.Tile, ExpArguments]:
    """`scores`, whose logits are `(scores - OFFSET) * scale`, and the arguments of their exponentials."""
    best = scores.view(lw.i32).max(axis=2, keepdims=True).view(lw.f32)  # Hopper compares three integers at a time
    group_max = (best - OFFSET) * scale
    row_max = group_max.max(axis=1, keepdims=True)
    tops = lw.vector(method.top for method in methods)
    slopes = lw.vector(method.slope for method in methods)
    own_scale = lw.minimum(scale, _STEEPEST).regs * slopes
    # The bias is rounded by less than the scale, so aiming one score higher keeps every result within a byte.
    bias = lw.fma(-1 - best.regs, own_scale, lw.fma((group_max - row_max).regs, slopes, tops))
    return scores, ExpArguments(methods, own_scale, bias, row_max)


def to_bytes(scores: lw.Tile, arguments: ExpArguments, layout: Layout, words: range = WORDS) -> lw.Vector:
    """Those words of a thread's probabilities, under the layout of an MMA's A. They alternate between its rows."""
    x = lw.convert_layout(scores.reshape(-1, BLOCK_N).take(POSITION_KEYS, axis=1), layout, free=True).regs
    methods, scale, bias, _ = arguments
    return lw.vector(methods[i % 2].function(lw.fma(x[4 * i : 4 * i + 4], scale[i % 2], bias[i % 2])) for i in words)


def scale_masked_scores(
    mask: BlockMask, work: Work, row_block: lw.Scalar, block: lw.Scalar, parts: int, scores: lw.Tile, scale: lw.Tile
) -> tuple[lw.Tile, ExpArguments]:
    """Stands in for `scale_scores` where some keys are hidden. In several `parts` it takes fewer registers."""
    query = scale.coords(0) + lw.i32(row_block) * scores.shape[0]
    visible_in_group = mask.end_of_keys(query) - lw.i32(block) * BLOCK_N - GROUP * scale.coords(1)
    width = GROUP // parts
    found = []
    for i in range(parts):
        logits = (scores.tile(width, i) - OFFSET) * scale
        if mask.attn_mask is not None:
            key_mask = mask.tile(work, (1, BLOCK_N), row_block, block).reshape(1, GROUPS, GROUP).tile((width,), i)
            logits = mask.biased(logits, logits.group.load(key_mask, logits))
        is_visible = logits.coords(2) < (visible_in_group - i * width).map(nv.pin)
        found.append(nv.pin(lw.where(is_visible, logits, -math.inf).regs))
        if i < parts - 1:
            nv.schedule_barrier()
    logits = lw.Tile(lw.vector(found), scores, scores.group)
    row_max = lw.maximum(logits.max(axis=(1, 2), keepdims=True), NO_LOGIT)
    ones = lw.vector([1.0] * 2, lw.f32)
    tops = lw.vector([HARDWARE.top] * 2, lw.f32)
    return logits - row_max, ExpArguments(ALL_HARDWARE, ones, tops, row_max)
