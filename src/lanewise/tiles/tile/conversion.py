"""`convert_layout`: the same tile under another layout, by renaming registers, by shuffles or through scratch."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lanewise.frontend.intrinsics.functions import vector, where
from lanewise.frontend.intrinsics.threads import lane_idx, shuffle, shuffle_xor
from lanewise.frontend.scalars.values import Value, Vector
from lanewise.frontend.tensors.tensor import Swizzling, Tensor
from lanewise.ir.facts import alignment, is_power_of_two
from lanewise.ir.source import CompileError
from lanewise.ir.types import e4m3, i8
from lanewise.isa.nvidia.cluster import mapa
from lanewise.layout import Layout, Swizzle
from lanewise.tiles import groups
from lanewise.tiles.distribution import (
    Digit,
    Digits,
    Distribution,
    count,
    positions,
    source,
    sources,
    stays_within,
    with_places,
)
from lanewise.tiles.groups import Group
from lanewise.tiles.scratch import carve
from lanewise.tiles.tile import transfers
from lanewise.tiles.tile.core import Tile, distribution_for

_LINE = 128  # bytes: one word from each bank
_CHUNK_BITS = 4  # a swizzle moves chunks of 16 bytes
_SHUFFLES_PER_VALUE = 3  # beyond which a store and a load, with their two barriers, cost less


class Swap(NamedTuple):
    """Lanes without `lane_bit` trade their `high` registers for the `low` ones of the lanes with it."""

    lane_bit: int
    low: list[int]
    high: list[int]


class Fetch(NamedTuple):
    """New values that come from the same lane, each with the old values that it may be."""

    choices: dict[int, list[int]]
    needs_shuffle: bool

    @property
    def needed(self) -> list[int]:
        return sorted({register for options in self.choices.values() for register in options})


def _bits(digits: Digits) -> list[Digit]:
    """The digits with their factors of two taken out one by one."""
    bits = []
    for extent, axis, step in digits:
        twos = alignment(extent)
        bits += [Digit(2, axis, step << i) for i in range(twos.bit_length() - 1)]
        if extent > twos:
            bits.append(Digit(extent // twos, axis, step * twos))
    return bits


def _lane_bits(threads: list[Digit], lanes: int) -> dict[Digit, int]:
    """The digits that move along an axis and are one bit of the lane's index, each with that bit."""
    found = {}
    for place, digit in with_places(threads):
        if digit.step and digit.extent == 2 and is_power_of_two(place) and place < lanes:
            found[digit] = place
    return found


def _plan_swaps(old: Distribution, new: Distribution, lanes: int) -> tuple[list[Swap], Distribution]:
    """Swap each bit of the lane that should be a bit of the value with one that should be a bit of the lane.

    A swap shuffles half the registers; without it, every lane would fetch both of the values that it might need.
    This gives the swaps, and the distribution after them all.
    """
    threads = _bits(old.threads)
    values = _bits(old.values)
    new_values = _bits(new.values)
    new_lane_bits = _lane_bits(_bits(new.threads), lanes)
    swaps = []
    for leaving, lane_bit in _lane_bits(threads, lanes).items():
        candidates = [digit for digit in values if digit in new_lane_bits]
        if not candidates or leaving not in new_values:
            continue
        belongs_here = (digit for digit in candidates if new_lane_bits[digit] == lane_bit)
        arriving = next(belongs_here, candidates[0])
        i = threads.index(leaving)
        j = values.index(arriving)
        low = positions(values, [k != j for k in range(len(values))])
        high = [register + count(values[:j]) for register in low]
        swaps.append(Swap(lane_bit, low, high))
        threads[i] = arriving
        values[j] = leaving
    return swaps, Distribution(tuple(threads), tuple(values), old.shape)


def _swap(regs: Vector, swap: Swap, group: Group) -> Vector:
    is_upper = (lane_idx & swap.lane_bit) != 0
    sent = where(is_upper, regs[swap.low], regs[swap.high])
    received = shuffle_xor(sent, swap.lane_bit, members=group.members)
    low = where(is_upper, received, regs[swap.low])
    high = where(is_upper, regs[swap.high], received)
    order: list[int] = np.argsort(swap.low + swap.high).tolist()
    return vector([low, high])[order]


def _plan_fetches(old: Distribution, new: Distribution) -> list[Fetch]:
    threads, values, inside = sources(old, new)
    receivers = np.arange(len(threads))
    fetches: dict[tuple[bytes, bool], Fetch] = {}
    for value, senders in enumerate(threads.T):
        is_element = inside[:, value]
        needs_shuffle = bool((senders != receivers)[is_element].any())
        fetch = fetches.setdefault((senders.tobytes(), needs_shuffle), Fetch({}, needs_shuffle))
        old_values = np.unique(values[is_element, value]).tolist()
        fetch.choices[value] = old_values or [0]  # any register will do for the overhang
    return list(fetches.values())


def _fetch(regs: Vector, fetches: list[Fetch], old: Distribution, new: Distribution, group: Group) -> Vector:
    """A lane sends every value that any lane may want of it, and the receiver selects."""
    held = new.held()
    width = groups.warp.size if isinstance(group.members, int) else group.size
    new_regs: dict[int, Value] = {}
    for fetch in fetches:
        needed = fetch.needed
        fetched = regs[needed]
        if fetch.needs_shuffle:
            any_value = next(iter(fetch.choices))
            sender, _ = source(old, new, group.rank, held[any_value])
            if new.extents != new.shape:  # a place in the overhang may name a thread of another warp
                is_own_warp = sender // width == group.rank // width
                sender = where(is_own_warp, sender, group.rank)
            fetched = shuffle(fetched, sender, width=width, members=group.members)
        for value, (first, *others) in fetch.choices.items():
            chosen = fetched[needed.index(first)]
            for other in others:
                _, old_value = source(old, new, group.rank, held[value])
                chosen = where(old_value == other, fetched[needed.index(other)], chosen)
            new_regs[value] = chosen
    return vector(new_regs[value] for value in range(len(held)))


def _count_shuffles(swaps: list[Swap], fetches: list[Fetch]) -> int:
    swapped = sum(len(swap.low) for swap in swaps)
    fetched = sum(len(fetch.needed) for fetch in fetches if fetch.needs_shuffle)
    return swapped + fetched


def _against_conflicts(stage: Tensor) -> Tensor:
    """Swizzle, so that a column's 16-byte chunks fall in different banks."""
    chunk = 1 << _CHUNK_BITS
    if stage._swizzling or stage.nbytes % _LINE or stage._start.facts.align < chunk:
        return stage
    row_bytes = stage.shape[-1] * stage.dtype.itemsize
    row_bits = max(alignment(row_bytes), _LINE).bit_length() - 1
    shift = row_bits - _CHUNK_BITS
    swizzling = Swizzling(Swizzle(3, _CHUNK_BITS, shift), granule=chunk, period=_LINE << shift)
    return replace(stage, _swizzling=swizzling)


def _through_scratch(tile: Tile, new: Distribution, scratch: Tensor | None) -> Tile:
    group = tile.group
    if scratch is not None and not isinstance(scratch, Tensor):
        raise CompileError(f"scratch must be a lw.shared array; found {scratch!r}")
    if tile.dtype.bits == 4:  # which has no place of its own in memory
        as_bytes = e4m3(tile) if tile.dtype.is_float else i8(tile)
        return tile.dtype(_through_scratch(as_bytes, new, scratch))
    purpose = f"converting from the layout {tile.layout} to {new.layout}"
    (stage,) = carve(scratch, group, [(tile.dtype, tile.shape)], purpose)
    stage = _against_conflicts(stage)
    group.sync()
    if group.blocks > 1:
        for block in range(group.blocks):
            tile.store(mapa(stage, block))
    else:
        tile.store(stage)
    group.sync()
    regs = transfers.load(stage, new, group, mask=True, fill=0)
    return Tile(regs, new, group)


def _target(tile: Tile, layout: Layout | Tile) -> Distribution:
    new = distribution_for(layout, tile.group, tile.ndim)
    extra_axes = new.ndim - tile.ndim
    if extra_axes < 0 or any(size > most for size, most in zip(tile.shape, new.extents[extra_axes:], strict=True)):
        raise CompileError(f"the layout {new.layout} covers the shape {new.extents}, which does not hold {tile!r}")
    return new.sliced_to(tile.shape)


def convert_layout(tile: Tile, layout: Layout | Tile, *, scratch: Tensor | None = None, free: bool = False) -> Tile:
    """The same elements under `layout`, or under that of another tile, by the cheapest route.

    That is a renaming of registers, shuffles within each warp, or a pass through `scratch`, which must hold the whole
    tile. `free=True` refuses all but the first.
    """
    if not isinstance(tile, Tile):
        raise CompileError(f"convert_layout takes a tile; found {tile!r}")
    old = tile._distribution
    new = _target(tile, layout)
    group = tile.group
    picks = old.picks(new)
    if picks is not None:
        return Tile(tile.regs[picks], new, group)
    if free:
        raise CompileError(
            f"this conversion is not free, since the layouts give elements to different threads:\n"
            f"    {old.layout}\n    {new.layout}",
            "leave out free=True",
        )
    group._require_active()
    if not stays_within(old, new, group._lanes):
        return _through_scratch(tile, new, scratch)
    swaps, swapped = _plan_swaps(old, new, group._lanes)
    fetches = _plan_fetches(swapped, new)
    if scratch is not None and _count_shuffles(swaps, fetches) > _SHUFFLES_PER_VALUE * count(new.values):
        return _through_scratch(tile, new, scratch)
    regs = tile.regs
    for swap in swaps:
        regs = _swap(regs, swap, group)
    regs = _fetch(regs, fetches, swapped, new, group)
    return Tile(regs, new, group)
