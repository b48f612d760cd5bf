"""Swizzles the scratch of a `convert_layout`, so that neither its stores nor its loads have bank conflicts.

Each bit of a byte's offset that picks its line of 128 bytes may flip some of those that pick its bank. The flips are
chosen bit by bit, by counting the passes that a warp would take. They keep whole the widest pieces that cost no more.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import numpy as np

from lanewise.frontend.scalars.values import Value
from lanewise.frontend.tensors.tensor import Swizzling, Tensor
from lanewise.ir.nodes import Array
from lanewise.tiles.distribution import Distribution, coordinates
from lanewise.tiles.tile import fragments

Offset = TypeVar("Offset", int, Value, Array)

_LINE_BITS = 7
_LINE = 1 << _LINE_BITS  # bytes: one word from each bank
_WORD = 4
_WIDEST = 16
_WARP = 32
_SAMPLED = 4  # of a thread's accesses; where extents are powers of two, all conflict alike


@dataclass(frozen=True)
class Flips:
    """Item i is what bit i of a line's number flips in an offset."""

    by_line_bit: tuple[int, ...]

    def __call__(self, offset: Offset) -> Offset:
        masks: dict[int, int] = {}  # by the shift that brings their sources down
        for source, flipped in enumerate(self.by_line_bit, _LINE_BITS):
            for bit in range(_LINE_BITS):
                if flipped >> bit & 1:
                    masks[source - bit] = masks.get(source - bit, 0) | 1 << bit
        place = offset
        for shift, mask in masks.items():
            place = place ^ (offset >> shift & mask)
        return place


class Accesses(NamedTuple):
    """Those of the first warp."""

    offsets: Array  # [phase, lane] of a sample of them, in bytes. The lanes of a phase are served together.
    unit: int  # bytes of the banks that one lane takes
    phases: int  # of them all

    def passes(self, flips: Flips) -> float:
        units = np.sort(flips(self.offsets) // self.unit, axis=1)
        is_new = np.diff(units, axis=1, prepend=-1) != 0
        banks = np.arange(_LINE // self.unit)
        by_bank = ((units % len(banks))[..., None] == banks) & is_new[..., None]
        return float(by_bank.sum(axis=1).max(axis=1).mean()) * self.phases


def _accesses(stage: Tensor, distribution: Distribution, granule: int, storing: bool) -> Accesses:
    """Where pieces of `granule` bytes stay whole."""
    itemsize = stage.dtype.itemsize
    last = stage.ndim - 1
    if granule == _WIDEST and stage.shape == distribution.extents:
        arrangement = next(fragments.arrangements(distribution, stage.dtype, last, storing), None)
        distribution = arrangement.addresses if arrangement else distribution
    adjacent = next((digit.extent for digit in distribution.values if (digit.axis, digit.step) == (last, 1)), 1)
    length = math.gcd(adjacent, stage.shape[-1], granule // itemsize)
    strides = np.array(stage.strides) * itemsize
    places = coordinates(distribution.threads, np.arange(_WARP), stage.ndim)
    by_lane = np.zeros(_WARP, int) + sum(place * stride for place, stride in zip(places, strides, strict=True))
    by_access = np.array([place for place in distribution.held() if place[last] % length == 0]) @ strides
    unit = max(length * itemsize, _WORD)
    offsets = (by_access[:_SAMPLED, None] + by_lane).reshape(-1, _LINE // unit)
    return Accesses(offsets, unit, len(by_access) * unit // _WORD)


def _best_flips(sides: Sequence[Accesses], granule: int, line_bits: int) -> tuple[float, Flips]:
    """It also gives their passes."""

    @functools.cache
    def passes(chosen: tuple[int, ...]) -> float:
        return sum(side.passes(Flips(chosen)) for side in sides)

    simplest_first = sorted(range(0, _LINE, granule), key=int.bit_count)
    chosen = (0,) * line_bits
    for i in 2 * list(range(line_bits)):
        if passes(chosen) > sum(side.phases for side in sides):
            chosen = min(((*chosen[:i], flipped, *chosen[i + 1 :]) for flipped in simplest_first), key=passes)
    return passes(chosen), Flips(chosen)


def against_conflicts(stage: Tensor, stored: Distribution, loaded: Distribution) -> Tensor:
    """`stage` is row-major."""
    if stage._swizzling or stage.nbytes % _LINE or stage._start.facts.align < _WIDEST:
        return stage
    line_bits = (stage.nbytes // _LINE - 1).bit_length()
    found = []
    for granule in (size for size in (_WIDEST, 8, _WORD) if size >= stage.dtype.itemsize):
        sides = _accesses(stage, stored, granule, storing=True), _accesses(stage, loaded, granule, storing=False)
        passes, flips = _best_flips(sides, granule, line_bits)
        found.append((passes, granule, flips))
        if passes == sum(side.phases for side in sides):
            break
    _, granule, flips = min(found, key=lambda choice: choice[0])
    used_bits = max((i + 1 for i, flipped in enumerate(flips.by_line_bit) if flipped), default=0)
    return replace(stage, _swizzling=Swizzling(flips, granule, period=_LINE << used_bits)) if used_bits else stage
