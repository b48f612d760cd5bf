"""`argmax` and `argmin`. Each thread finds its own best, and only that one is packed into a key with its index."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from lanewise.frontend.intrinsics.functions import isnan, maximum, minimum, vector, where
from lanewise.frontend.scalars.values import Value, Vector
from lanewise.ir.types import DType, f32, f64, i32
from lanewise.tiles.distribution import coordinates, inside, positions
from lanewise.tiles.scratch import Scratch
from lanewise.tiles.tile import keys, reductions
from lanewise.tiles.tile.combining import Axes, axes_of, reduced
from lanewise.tiles.tile.ranks import Roles

if TYPE_CHECKING:
    from lanewise.tiles.tile.core import Tile


def _working_type(dtype: DType) -> DType:
    return f32 if dtype.is_float and dtype is not f64 else keys.comparable(dtype)


def index_of_extreme(tile: Tile, axis: Axes, largest: bool, keepdims: bool, scratch: Scratch) -> Tile | Value:
    """Along several axes, the index counts through them in row-major order."""
    distribution = tile._distribution
    group = tile.group
    axes = axes_of(axis, tile.ndim)
    weights = {i: math.prod(tile.shape[j] for j in axes if j > i) for i in axes}
    length = math.prod(tile.shape[i] for i in axes)
    group._require_active()

    dtype = _working_type(tile.dtype)
    worst = (-math.inf, math.inf) if dtype.is_float else (dtype.lowest, dtype.highest)
    is_element = inside(distribution, group.rank, axes)
    regs = where(is_element, dtype(tile.regs), dtype(worst[not largest]))
    first = coordinates(distribution.threads, group.rank, tile.ndim)
    first_index = sum(first[i] * weight for i, weight in weights.items())
    offsets = [sum(place[i] * weight for i, weight in weights.items()) for place in distribution.held()]

    values = distribution.values
    kept = positions(values, [digit.axis is not None and digit.axis not in axes for digit in values])
    along = positions(values, [digit.axis in axes for digit in values])
    (found,) = reductions.fold([regs], kept, along, reductions.Single(maximum if largest else minimum))
    best = vector([found])
    offset: Vector = vector([length] * len(kept), i32)  # in a thread that holds no element, it loses every tie
    for step in sorted(along, key=lambda step: -offsets[step]):
        picks = [start + step for start in kept]
        is_best = (regs[picks] == best) | isnan(regs[picks])
        offset = where(is_best & is_element[picks], offsets[step], offset)

    # NaN wins either way. Negated, it stays at the top of the keys.
    if not largest and dtype.is_float:
        best = -best
    narrow = keys.comparable(tile.dtype) if tile.dtype.bits == 16 else dtype
    packing = keys.Packing(narrow, length + 1, descending=largest or dtype.is_float, keeps_values=False)
    records = packing.pack(narrow(best), minimum(offset + first_index, length))
    earliest = reductions.Single(minimum) if len(records) == 1 else _earlier
    winners = reductions.across_threads(records, Roles(distribution.threads, axes, group), earliest, scratch)
    indices = packing.indices(_as_records(winners))
    return reduced(tile, indices, reductions.collapsed(distribution, axes), () if keepdims else axes)


def _as_records(words: reductions.Vectors) -> keys.Records:
    return [vector([word]) for word in words]


def _earlier(a: reductions.Vectors, b: reductions.Vectors) -> reductions.Vectors:
    earlier, _ = keys.in_order(_as_records(a), _as_records(b))
    return earlier if isinstance(a[0], Vector) else [words[0] for words in earlier]
