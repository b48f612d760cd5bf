"""`convert_layout`: the same tile under another layout, by renaming registers, by shuffles or through scratch."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lanewise.frontend.intrinsics.functions import vector, where
from lanewise.frontend.intrinsics.threads import lane_idx, shuffle, shuffle_xor
from lanewise.frontend.tensors.tensor import Swizzling, Tensor
from lanewise.ir.facts import alignment, is_power_of_two
from lanewise.ir.source import CompileError
from lanewise.ir.types import e2m1, e4m3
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
_SHUFFLES_PER_VALUE = 3  # beyond which a store and a load, with their two barriers, cost less


def _bits(digits: Digits) -> list[Digit]:
    """The digits with their factors of two taken out one by one."""
    found = []
    for extent, axis, step in digits:
        twos = alignment(extent)
        found += [Digit(2, axis, step << i) for i in range(twos.bit_length() - 1)]
        found += [Digit(extent // twos, axis, step * twos)] * (extent > twos)
    return found


def _trades(
    old: Distribution, new: Distribution, lanes: int
) -> tuple[list[tuple[int, list[int], list[int]]], Distribution]:
    """Swap each bit of the lane that should be a bit of the value with one that should be a bit of the lane.

    A swap shuffles half the registers; without it, every lane would fetch both of the values that it might need.
    This gives each swap's lane bit and its two halves of the values, and the spread after them all.
    """
    threads = _bits(old.threads)
    values = _bits(old.values)
    swaps = []
    lane_bits = [place for place in range(lanes) if is_power_of_two(place)]
    own, wanted = (
        {d: place for place, d in with_places(bits) if d.step and d.extent == 2 and place in lane_bits}
        for bits in (threads, _bits(new.threads))
    )
    for digit, bit in own.items():
        arriving = sorted((d for d in values if d in wanted), key=lambda d: wanted[d] != bit)
        if arriving and digit in _bits(new.values):
            i = threads.index(digit)
            j = values.index(arriving[0])
            low = positions(values, [k != j for k in range(len(values))])
            swaps.append((bit, low, [position + count(values[:j]) for position in low]))
            threads[i], values[j] = values[j], threads[i]
    return swaps, Distribution(tuple(threads), tuple(values), old.shape)


def _swap(regs: Any, bit: int, low: list[int], high: list[int], group: Group) -> Any:
    """Lanes without `bit` trade their `high` values for the `low` ones of the lanes with it."""
    upper = lane_idx & bit != 0
    fetched = shuffle_xor(where(upper, regs[low], regs[high]), bit, members=group.members)
    both = vector([where(upper, fetched, regs[low]), where(upper, regs[high], fetched)])
    return both[np.argsort(low + high).tolist()]


class Fetch(NamedTuple):
    """New values that come from the same lane, each with the old values that it may be."""

    choices: dict[int, list[int]]
    moves: bool

    @property
    def needed(self) -> list[int]:
        return sorted(set().union(*self.choices.values()))


def _fetches(old: Distribution, new: Distribution) -> list[Fetch]:
    threads, values, inside = sources(old, new)
    found: dict[tuple[bytes, bool], Fetch] = {}
    for value, column in enumerate(threads.T):
        moves = bool((column != np.arange(len(column)))[inside[:, value]].any())
        fetch = found.setdefault((column.tobytes(), moves), Fetch({}, moves))
        fetch.choices[value] = np.unique(values[inside[:, value], value]).tolist() or [0]
    return list(found.values())


def _fetch(regs: Any, fetches: list[Fetch], old: Distribution, new: Distribution, group: Group) -> Any:
    """A lane sends every value that any lane may want of it, and the receiver selects."""
    held = new.held()
    found = {}
    width = groups.warp.size if isinstance(group.members, int) else group.size
    for fetch in fetches:
        needed = fetch.needed
        fetched = regs[needed]
        if fetch.moves:
            thread = source(old, new, group.rank, held[next(iter(fetch.choices))])[0]
            if new.extents != new.shape:  # a place in the overhang may name a thread of another warp
                thread = where(thread // width == group.rank // width, thread, group.rank)
            fetched = shuffle(fetched, thread, width=width, members=group.members)
        for value, (first, *others) in fetch.choices.items():
            found[value] = fetched[needed.index(first)]
            for other in others:
                is_other = source(old, new, group.rank, held[value])[1] == other
                found[value] = where(is_other, fetched[needed.index(other)], found[value])
    return vector(found[value] for value in range(len(held)))


def _against_conflicts(stage: Tensor) -> Tensor:
    """Swizzle, so that a column's 16-byte pieces fall in different banks."""
    shift = max(alignment(stage.shape[-1] * stage.dtype.itemsize), _LINE).bit_length() - 5
    if stage._swizzling or stage.nbytes % _LINE or stage._start.facts.align < 16:
        return stage
    return replace(stage, _swizzling=Swizzling(Swizzle(3, 4, shift), 16, _LINE << shift))


def _through_scratch(tile: Tile, new: Distribution, scratch: Any) -> Any:
    group = tile.group
    purpose = f"converting from the layout {tile.layout} to {new.layout}"
    if scratch is not None and not isinstance(scratch, Tensor):
        raise CompileError(f"scratch must be a lw.shared array; found {scratch!r}")
    if tile.dtype is e2m1:  # which has no place of its own in memory
        return e2m1(_through_scratch(e4m3(tile), new, scratch))
    stage = _against_conflicts(carve(scratch, group, [(tile.dtype, tile.shape)], purpose)[0])
    group.sync()
    for block in range(group.blocks):
        tile.store(mapa(stage, block) if group.blocks > 1 else stage)
    group.sync()
    return Tile(transfers.load(stage, new, group, True, 0), new, group)


def _target(tile: Tile, layout: Layout | Tile) -> Distribution:
    new = distribution_for(layout, tile.group, tile.ndim)
    missing = new.ndim - tile.ndim
    if missing < 0 or any(n > most for n, most in zip(tile.shape, new.extents[missing:], strict=True)):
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
    if (picks := old.picks(new)) is not None:
        return Tile(tile.regs[picks], new, group)
    if free:
        raise CompileError(
            f"this conversion is not free, since the layouts give elements to different threads:\n"
            f"    {old.layout}\n    {new.layout}",
            "leave out free=True",
        )
    group._require_active()
    if stays_within(old, new, group._lanes):
        swaps, traded = _trades(old, new, group._lanes)
        fetches = _fetches(traded, new)
        shuffles = sum(len(low) for _, low, _ in swaps) + sum(len(fetch.needed) for fetch in fetches if fetch.moves)
        if scratch is None or shuffles <= _SHUFFLES_PER_VALUE * count(new.values):
            regs = tile.regs
            for swap in swaps:
                regs = _swap(regs, *swap, group)
            return Tile(_fetch(regs, fetches, traded, new, group), new, group)
    result: Tile = _through_scratch(tile, new, scratch)
    return result
