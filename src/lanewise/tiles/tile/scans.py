"""Scans: within each thread's registers, by shuffles within a warp, and through scratch across warps.

The digits of the axis, finest first, are the *levels* of a tree. In the usual layout they are a thread's run of 4
values, its lane, its warp, and then the thread's further runs. On the way up, each level scans the totals of the level
below. On the way down, each passes to that level what came before it. The order of the operands is kept throughout,
so the function need not commute, and a flag stands in for an identity where there is none.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from lanewise.frontend.intrinsics.functions import vector, where
from lanewise.frontend.intrinsics.threads import shuffle, shuffle_down, shuffle_up
from lanewise.frontend.scalars.branches import either
from lanewise.frontend.scalars.values import Integer, Value, Vector
from lanewise.ir.facts import is_power_of_two
from lanewise.tiles.distribution import Digit, Distribution, count, positions
from lanewise.tiles.groups import Group
from lanewise.tiles.scratch import Mailbox, Scratch, carve, publish
from lanewise.tiles.tile.ranks import Part, Roles, log2, number
from lanewise.tiles.tile.reductions import Combine, Vectors, as_words

_SERIAL_TOTALS = 8  # that each thread scans by itself, before lanes share the work

Item = Vectors  # one register of each of the tiles that are scanned together


class Prefix(NamedTuple):
    """What came before a register, in the threads where anything did."""

    item: Item
    exists: Value | bool


class Level(NamedTuple):
    """The scan along one digit. Each list but `totals` has an entry for each register."""

    inclusive: list[Item]
    exclusive: list[Prefix | None]
    parents: list[int]  # which of `totals` it went into
    totals: list[Item]


class Scanner:
    def __init__(self, group: Group, combine: Combine, identity: Item | None, reverse: bool, scratch: Scratch) -> None:
        self.group = group
        self.combine = combine
        self.identity = identity
        self.reverse = reverse
        self.scratch = scratch

    def scan(self, vectors: Sequence[Vector], distribution: Distribution, axis: int) -> list[Vector]:
        """The inclusive scan."""
        levels = self._up([*zip(*vectors, strict=True)], distribution, axis)
        if not levels:
            return list(vectors)
        finest, *coarser = levels
        before: list[Prefix | None] = [None] * len(levels[-1].totals)
        for level in reversed(coarser):
            pairs = zip(level.parents, level.exclusive, strict=True)
            before = [self._chained(before[parent], own) for parent, own in pairs]
        items = [self._after(before[parent], own) for parent, own in zip(finest.parents, finest.inclusive, strict=True)]
        return [vector(regs) for regs in zip(*items, strict=True)]

    def _up(self, items: list[Item], distribution: Distribution, axis: int) -> list[Level]:
        parts = Roles(distribution.threads, {axis}, self.group).parts
        by_digit = {part.digit: part for part in parts if part.digit.axis == axis}
        values = list(distribution.values)
        digits = sorted([*by_digit, *(digit for digit in values if digit.axis == axis)], key=lambda digit: digit.step)
        levels: list[Level] = []
        done: list[Part] = []
        for digit, following in itertools.zip_longest(digits, digits[1:]):
            part = by_digit.get(digit)
            if part is None:
                level = self._along_registers(items, values, digit)
                values.remove(digit)
            elif part.role == "shuffle":
                is_next_scratch = following in by_digit and by_digit[following].role == "scratch"
                level = self._along_lanes(items, part, bool(levels), following is not None and not is_next_scratch)
            else:
                level = self._across_warps(items, part, done, [other for other in parts if other not in (*done, part)])
            done += [part] if part else []
            levels.append(level)
            items = level.totals
        return levels

    # Prefixes

    def _prefix(self, item: Item, exists: Value) -> Prefix:
        if self.identity is None:
            return Prefix(item, exists)
        return Prefix([where(exists, x, fill) for x, fill in zip(item, self.identity, strict=True)], True)

    def _after(self, before: Prefix | None, own: Item) -> Item:
        """A branch and not a select, so that the simulator reports no overflow in what would be thrown away."""
        return own if before is None else either(before.exists, lambda: self.combine(before.item, own), lambda: own)

    def _chained(self, outer: Prefix | None, inner: Prefix | None) -> Prefix | None:
        if outer is None or inner is None:
            return outer or inner
        item = either(inner.exists, lambda: self._after(outer, inner.item), lambda: outer.item)
        return Prefix(item, outer.exists | inner.exists)

    # Registers

    def _along_registers(self, items: list[Item], values: list[Digit], digit: Digit) -> Level:
        offsets = positions(values, [other == digit for other in values])[:: -1 if self.reverse else 1]
        level = Level(list(items), [None] * len(items), [0] * len(items), [])
        for parent, first in enumerate(positions(values, [other != digit for other in values])):
            before = None
            for register in (first + offset for offset in offsets):
                level.inclusive[register] = self._after(before, items[register])
                level.exclusive[register] = before
                level.parents[register] = parent
                before = Prefix(level.inclusive[register], True)
            level.totals.append(level.inclusive[first + offsets[-1]])
        return level

    # Lanes

    def _turn(self, part: Part) -> Value:
        """The caller's place along a digit, in the order of the scan."""
        index = part.of(self.group.rank)
        return part.digit.extent - 1 - index if self.reverse else index

    def _from_lane(self, item: Item, part: Part, turn: Integer) -> Item:
        index = part.digit.extent - 1 - turn if self.reverse else turn
        lane = self.group.rank % part.place + index * part.place
        return [shuffle(x, lane, width=part.place * part.digit.extent, members=self.group.members) for x in item]

    def _from_earlier(self, item: Item, part: Part, distance: int) -> Prefix:
        shift = shuffle_down if self.reverse else shuffle_up
        width = part.place * part.digit.extent
        moved = [shift(x, distance * part.place, width=width, members=self.group.members) for x in item]
        return self._prefix(moved, self._turn(part) >= distance)

    def _kogge_stone(self, items: list[Item], part: Part) -> list[Item]:
        for step in range(log2(part.digit.extent)):
            earlier = [self._from_earlier(item, part, 1 << step) for item in items]  # all in flight together
            items = [self._after(before, item) for before, item in zip(earlier, items, strict=True)]
        return items

    def _along_lanes(self, items: list[Item], part: Part, needs_exclusive: bool, spreads_totals: bool) -> Level:
        """Shuffles are never dead code, so we leave out those that nothing needs. The last lane has the totals."""
        inclusive = self._kogge_stone(items, part)
        exclusive = [self._from_earlier(item, part, 1) if needs_exclusive else None for item in inclusive]
        last = part.digit.extent - 1
        totals = [self._from_lane(item, part, last) for item in inclusive] if spreads_totals else inclusive
        return Level(inclusive, exclusive, list(range(len(items))), totals)

    # Warps

    def _across_warps(self, items: list[Item], part: Part, done: list[Part], others: list[Part]) -> Level:
        """Scratch has a row for each thread that differs in `others`, and in it the totals along this digit."""
        group = self.group
        extent = part.digit.extent
        distinct = [other for other in others if other.role != "replica"]
        dtypes = [x.dtype for x in items[0]]
        shape = count(other.digit for other in distinct), len(items), extent
        tables = carve(self.scratch, group, [(as_words(dtype), shape) for dtype in dtypes], "this scan")
        if isinstance(self.scratch, Mailbox):
            self.scratch._claim(group)
        rows = [table[number(distinct, group.rank)] for table in tables]
        turn = self._turn(part)
        writes = number([other for other in others if other.role == "replica"], group.rank) == 0
        for finer in done:
            writes &= self._turn(finer) == finer.digit.extent - 1
        stores = [
            (row[:, turn], vector(own, row.dtype)) for row, own in zip(rows, zip(*items, strict=True), strict=True)
        ]
        publish(group, self.scratch, stores, writes, 0, 1, sum(table.nbytes for table in tables))

        def column(index: Integer | slice) -> list[Item]:
            loaded = [dtype(row[:, index].load()) for dtype, row in zip(dtypes, rows, strict=True)]
            return [*zip(*loaded, strict=True)]

        lanes = next((finer for finer in done if finer.role == "shuffle" and finer.digit.extent >= extent), None)
        if lanes and extent > _SERIAL_TOTALS and is_power_of_two(extent):
            lanes = lanes._replace(digit=Digit(extent))
            scanned = self._kogge_stone(column(self._turn(lanes)), lanes)
            earlier = [self._from_lane(item, lanes, (turn - 1) % extent) for item in scanned]
            totals = [self._from_lane(item, lanes, extent - 1) for item in scanned]
        else:
            table = column(slice(None))
            starts = range(0, len(table), extent)
            sums = [list(itertools.accumulate(table[start : start + extent], self.combine)) for start in starts]
            earlier = [_chosen(running[:-1], turn - 1) for running in sums]
            totals = [running[-1] for running in sums]
        exclusive: list[Prefix | None] = [self._prefix(item, turn > 0) for item in earlier]
        is_finest = not done and part.digit.step == 1
        inclusive = [self._after(*pair) for pair in zip(exclusive, items, strict=True)] if is_finest else []
        return Level(inclusive, exclusive, list(range(len(items))), totals)


def _chosen(options: Sequence[Item], index: Value) -> Item:
    chosen = options[0]
    for i, option in enumerate(options[1:], 1):
        chosen = [where(index >= i, new, old) for new, old in zip(option, chosen, strict=True)]
    return chosen
