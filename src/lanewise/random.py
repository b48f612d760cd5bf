"""Counter-based random numbers, on Philox4x32-10.

A number depends only on its `seed` and its `offset`, both taken as 64 bits. The seed is Philox's key, `offset // 4` its
counter, and `offset % 4` picks one of the four words. So a thread whose offsets are provably adjacent runs Philox once
for every four numbers.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from lanewise.frontend.intrinsics.functions import cos, log, sin, sqrt, vector, where
from lanewise.frontend.scalars.values import (
    Composite,
    Like,
    Operand,
    Scalar,
    Value,
    Vector,
    coerce,
    common_length,
    is_numeric,
    lift,
    plain,
    wrap,
)
from lanewise.frontend.tensors.adjacency import adjacent_runs
from lanewise.frontend.trace import current
from lanewise.ir.source import CompileError
from lanewise.ir.types import f32, u32, u64
from lanewise.isa.maths import multiply_wide

if TYPE_CHECKING:
    pass

__all__ = ["bits", "normal", "uniform"]

_ROUNDS = 10
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85

Shaping = Callable[[Sequence[Vector]], Sequence[Vector]]  # from the four words of each counter to its four numbers


def _product(word: Vector, multiplier: int) -> Vector:
    return u64(word) * multiplier if current().target.is_amd else multiply_wide(word, multiplier)


def _philox(seed: Vector, counter: Vector) -> Sequence[Vector]:
    zero = vector([0] * len(counter), u32)
    words = [u32(counter), u32(counter >> 32), zero, zero]
    key = [u32(seed), u32(seed >> 32)]
    for _ in range(_ROUNDS):
        first = _product(words[0], _MULTIPLIERS[0])
        second = _product(words[2], _MULTIPLIERS[1])
        words = [u32(second >> 32) ^ words[1] ^ key[0], u32(second), u32(first >> 32) ^ words[3] ^ key[1], u32(first)]
        key = [half + step for half, step in zip(key, _KEY_STEPS, strict=True)]
    return words


def _integers(name: str, x: Scalar, length: int) -> Vector:
    x = plain(x)
    if not is_numeric(x) or not lift(x).dtype.is_integer:
        raise CompileError(f"the {name} must be an integer of up to 64 bits; found {x!r}")
    spread: Vector = wrap(coerce(x, lift(x).dtype, length))
    return spread


def _shifted(numbers: Vector, by: Value, length: int) -> Vector:
    """`numbers[by : by + length]` for a run-time `by` below 4."""
    by_pairs = where(by & 2 != 0, numbers[2 : length + 3], numbers[: length + 1])
    return where(by & 1 != 0, by_pairs[1:], by_pairs[:-1])


def _draw(shaping: Shaping, seed: Scalar, offset: Scalar) -> Value:
    length = common_length((seed, offset))
    seeds = _integers("seed", seed, max(length, 1))
    offsets = _integers("offset", offset, max(length, 1))
    runs = adjacent_runs(offsets, [seeds])

    # Each run needs the counters of every fourth element, and of its last if that may lie beyond them.
    sources: list[int] = []
    starts = []
    for elements, align, phase in runs:
        latest_start = phase % 4 if align >= 4 else 4 - align + phase
        spills = (latest_start + len(elements) - 1) // 4 > (len(elements) - 1) // 4
        starts.append(4 * len(sources))
        sources += elements[::4] + elements[-1:] * spills
    by_word = vector(shaping(_philox(u64(seeds[sources]), u64(offsets[sources]) >> 2)))
    in_order = [word * len(sources) + counter for counter in range(len(sources)) for word in range(4)]
    numbers = by_word[in_order + in_order[:3]]  # the last three are never chosen

    pieces = []
    for (elements, align, phase), start in zip(runs, starts, strict=True):
        if align >= 4:
            pieces.append(numbers[start + phase % 4 :][: len(elements)])
        else:
            pieces.append(_shifted(numbers[start:], offsets[elements[0]], len(elements)))
    order: list[int] = np.argsort([i for run in runs for i in run.elements]).tolist()
    drawn = vector(pieces)[order]
    return drawn if length else drawn[0]


def _each(shaping: Shaping, seed: Operand, offset: Operand) -> Any:
    draw: Callable[..., Any] = functools.partial(_draw, shaping)
    for item in (offset, seed):
        if isinstance(item, Composite):
            return item._elementwise(draw, (seed, offset))
    return draw(seed, offset)


def _unit_interval(words: Sequence[Vector]) -> list[Vector]:
    return [f32(word >> 8) * 2.0**-24 for word in words]


def _box_muller(words: Sequence[Vector]) -> list[Vector]:
    normals = []
    for first, second in (words[:2], words[2:]):
        above_zero = (f32(first) + 0.5) * 2.0**-32
        radius = sqrt(-2 * log(above_zero), fast=True)
        angle = (f32(second >> 8) - 2.0**23) * (math.pi * 2.0**-23)
        normals += [radius * cos(angle, fast=True), radius * sin(angle, fast=True)]
    return normals


@overload
def bits(seed: Operand, offset: Like) -> Like: ...
@overload
def bits(seed: Operand, offset: int) -> Any: ...  # of the seed's kind
def bits(seed: Operand, offset: Operand) -> Any:
    """A random u32 for each `offset` in the stream of `seed`."""
    return _each(lambda words: words, seed, offset)


@overload
def uniform(seed: Operand, offset: Like) -> Like: ...
@overload
def uniform(seed: Operand, offset: int) -> Any: ...
def uniform(seed: Operand, offset: Operand) -> Any:
    """A random f32 from 0 up to but not including 1: the high 24 of the same `bits`, times 2^-24."""
    return _each(_unit_interval, seed, offset)


@overload
def normal(seed: Operand, offset: Like) -> Like: ...
@overload
def normal(seed: Operand, offset: int) -> Any: ...
def normal(seed: Operand, offset: Operand) -> Any:
    """A random f32 of mean 0 and variance 1, by the Box–Muller transform of an even offset's `bits` and the next."""
    return _each(_box_muller, seed, offset)
