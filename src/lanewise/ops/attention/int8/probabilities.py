"""From a block's integer scores to its probabilities as bytes. Logits are in units of log2.

A probability is a byte, with 255 for its row's largest in the same block of keys. Scores start from the bits of the
float `OFFSET`, whose last place is worth 1, so they read as `OFFSET + score` with no conversion.

A key that dominates its block rounds the others to 0. Among many keys they are a small loss. Among few, a second pass
over the blocks gathers just those faint keys, on a finer scale.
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
from lanewise.ops.attention.config import BLOCK_N
from lanewise.ops.attention.int8.operands import GROUP, GROUPS, KEY_COLUMNS, POSITION_KEYS
from lanewise.ops.attention.masks import BlockMask, KeyBlocks

OFFSET = 1.5 * 2**23
OFFSET_BITS = 0x4B400000
LOG2_E = math.log2(math.e)
WORDS = range(16)  # that hold a thread's probabilities
NO_LOGIT = -3.4e38
_LOWEST_LOGIT = -3e38
_FEW_KEYS = 2048  # fewer take the second pass
_FAINT = math.log2(2 * 255)  # a logit that far below the row's maximum rounds to 0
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


def scale_scores(
    scores: lw.Tile, scale: lw.Tile, methods: Methods, shift: lw.Tile | None = None
) -> tuple[lw.Tile, ExpArguments]:
    """`scores`, whose logits are `(scores - OFFSET) * scale + shift`, and the arguments of their exponentials."""
    best = scores.view(lw.i32).max(axis=2, keepdims=True).view(lw.f32)  # Hopper compares three integers at a time
    group_max = (best - OFFSET) * scale if shift is None else lw.fma(best - OFFSET, scale, shift)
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


class Steps(NamedTuple):
    """The blocks of keys, in one pass or in two."""

    blocks: KeyBlocks
    length: lw.Value

    @classmethod
    def of(cls, mask: BlockMask, end_query: lw.Scalar) -> Steps:
        blocks = mask.key_blocks(end_query)
        return cls(blocks, lw.where(mask.keys < _FEW_KEYS, 2 * blocks.length, blocks.length))

    def block_at(self, step: lw.Scalar) -> lw.Scalar:
        return self.blocks.block_at(lw.where(step < self.blocks.length, step, step - self.blocks.length))


def mask_tile(mask: BlockMask, rows: int, q_block: lw.Scalar, block: lw.Scalar) -> lw.Tensor | None:
    """[row, group, key] of the mask's array, if there is one."""
    if mask.mask is None:
        return None
    return mask.mask.tile((rows, BLOCK_N), (q_block, block)).reshape(rows, GROUPS, GROUP)


def _masked_logits(logits: lw.Tile, visible_keys: lw.Tile, mask: lw.Tile | lw.Tensor | None) -> lw.Tile:
    """For the first `visible_keys` of each group that the mask lets through. The others' are -inf."""
    is_visible = logits.coords(2) < visible_keys.map(nv.pin)
    if mask is not None:
        given = mask if isinstance(mask, lw.Tile) else logits.group.load(mask, logits)
        if mask.dtype is lw.bool_:
            is_visible &= given
        else:
            is_visible &= given != -math.inf
            logits += lw.maximum(lw.f32(given) * LOG2_E, _LOWEST_LOGIT)
    return lw.where(is_visible, logits, -math.inf)


class AnyBlock(NamedTuple):
    """A block of keys that may have a mask, key means, or be in the second pass."""

    mask: BlockMask
    mask_tile: lw.Tile | lw.Tensor | None  # which may be loaded already
    q_block: lw.Scalar
    block: lw.Scalar
    shift: lw.Tile  # of the logits
    is_unmasked: lw.Scalar
    is_second_pass: lw.Scalar
    mask_parts: int = 1  # reading the mask in several, one after another, takes fewer registers

    def _logits(self, scores: lw.Tile, scale: lw.Tile) -> lw.Tile:
        query = scale.coords(0) + lw.i32(self.q_block) * scores.shape[0]
        visible_keys = self.mask.visible_keys(query) - self.block * BLOCK_N
        parts = 1 if self.mask_tile is None else self.mask_parts
        width = GROUP // parts
        found = []
        for i in range(parts):
            mask = None if self.mask_tile is None else self.mask_tile.tile((width,), i)
            in_part = visible_keys - GROUP * scale.coords(1) - i * width
            logits = lw.fma(scores.tile(width, i) - OFFSET, scale, self.shift)
            found.append(nv.pin(_masked_logits(logits, in_part, mask).regs))
            if i < parts - 1:
                nv.schedule_barrier()
        return lw.Tile(lw.vector(found), scores, scores.group)

    @lw.device
    def scale_scores(self, scores: lw.Tile, scale: lw.Tile) -> tuple[lw.Tile, ExpArguments]:
        if not self.mask.is_dense and self.is_unmasked:
            return scale_scores(scores, scale, ALL_HARDWARE, self.shift)
        logits = self._logits(scores, scale)
        row_max = lw.maximum(logits.max(axis=(1, 2), keepdims=True), NO_LOGIT)
        below_max = logits - row_max
        if self.is_second_pass:
            below_max = lw.where(below_max < -_FAINT, below_max + _FAINT, -math.inf)
            row_max = row_max - _FAINT
        ones = lw.vector([1.0] * 2, lw.f32)
        tops = lw.vector([HARDWARE.top] * 2, lw.f32)
        return below_max, ExpArguments(ALL_HARDWARE, ones, tops, row_max)
