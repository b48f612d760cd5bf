"""A bitonic network that sorts records, or keeps only the first of them, wherever a layout has put them.

Records carry their own indices, so it does not matter where each starts. We are therefore free to choose which *wire*,
a bit of a register's number or of a thread's, stands for each bit of the position in a sorted run. The low bits are
compared most often, so they get the registers, then the lanes, and only then the warps.

Every comparison puts the earlier record at the lower position: a merge starts by pairing each position with its mirror
image. So a thread that does not exist, as the fourth of three warps, acts as one that holds only padding.

To keep the first k, runs grow only to k. Two runs are then *pruned* to one, the earlier of each mirrored pair, which is
bitonic and needs only the rest of a merge. Two lanes share that work, and each is left with half the registers.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.intrinsics.threads import shuffle_xor
from lanewise.frontend.scalars.values import lift
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.facts import is_power_of_two
from lanewise.tiles.distribution import Digit, Distribution, positions
from lanewise.tiles.groups import Group
from lanewise.tiles.scratch import carve, publish
from lanewise.tiles.tile import keys
from lanewise.tiles.tile.keys import Records
from lanewise.tiles.tile.ranks import Roles, log2
from lanewise.tiles.tile.transfers import WIDEST_ACCESS


class Wire(NamedTuple):
    """Bits of a register's number within its row, of the lane's index, and of the thread's number across scratch."""

    register: int = 0
    lane: int = 0
    far: int = 0


def _all_of(wires: Iterable[Wire]) -> Wire:
    return Wire(*(functools.reduce(operator.or_, bits) for bits in zip(Wire(), *wires, strict=True)))


def _power_of_two(n: int) -> int:
    """Rounded up."""
    return 1 << (n - 1).bit_length()


def _odd_even_layers(n: int) -> Iterator[list[tuple[int, int]]]:
    """Batcher's merge exchange, which needs fewer comparisons than a bitonic sort: 63 and not 80 for 16 registers."""
    for half in (1 << i for i in range(log2(n))):
        yield [(i, i + half) for i in range(n) if not i & half]
        for gap in (half >> i for i in range(1, log2(half) + 1)):
            yield [(i, i + gap) for i in range(n) if i & gap and i // (2 * half) == (i + gap) // (2 * half)]


def _take(records: Records, picks: Sequence[int]) -> Records:
    return [words[picks] for words in records]


def _padding(like: Records) -> Records:
    return [vector([words.dtype.highest] * len(words), words.dtype) for words in like]


class Network:
    """Each thread has `rows` rows of `width` records. `wires` spell the position in a run that is already sorted."""

    def __init__(self, records: Records, distribution: Distribution, axis: int, group: Group, scratch: Tensor | None):
        self.group = group
        self.scratch = scratch
        self.distribution = distribution
        self.axis = axis
        self.roles = Roles(distribution.threads, {axis}, group)
        self.wires: list[Wire] = []

        values = distribution.values
        self.kept = tuple(digit for digit in values if digit.axis not in (None, axis))
        starts = positions(values, [digit in self.kept for digit in values])
        along = positions(values, [digit.axis == axis for digit in values])
        self.rows = len(starts)
        self.width = _power_of_two(len(along))
        spare = [len(records[0])] * (self.width - len(along))
        padded = [vector(pair) for pair in zip(records, _padding(records), strict=True)]
        self.records = _take(padded, [i for start in starts for i in (*(start + step for step in along), *spare)])

    def sort(self, k: int) -> tuple[Records, Distribution]:
        """The first `k` records along the axis, in order, and where they now are."""
        longest = log2(_power_of_two(k))
        self._sort_registers(min(self.width, 1 << longest))
        while self.width > 1 << longest:
            self._prune_registers()
        far_bits = range(log2(_power_of_two(self.roles.extent("scratch"))))
        for wire in (*(Wire(lane=bit) for bit in self.roles.lane_bits), *(Wire(far=1 << i) for i in far_bits)):
            if len(self.wires) < longest:
                self._merge(wire)
            elif wire.lane and self.width > 1:
                self._prune_and_share(wire)
            else:
                self._prune(wire)
        return self.records, self._result(k)

    # Steps

    def _registers(self, within_row: Iterable[int]) -> list[int]:
        columns = list(within_row)
        return [row * self.width + column for row in range(self.rows) for column in columns]

    def _order_pairs(self, pairs: Sequence[tuple[int, int]]) -> None:
        low, high = (self._registers(side) for side in zip(*pairs, strict=True))
        rest = sorted(set(range(self.rows * self.width)) - {*low, *high})
        parts = [*keys.in_order(_take(self.records, low), _take(self.records, high))]
        parts += [_take(self.records, rest)] if rest else []
        order: list[int] = np.argsort(low + high + rest).tolist()
        self.records = [vector(words)[order] for words in zip(*parts, strict=True)]

    def _partners(self, across: Wire, columns: Iterable[int]) -> Records:
        """For these registers of each row, the records at the other end of some wires."""
        sent = _take(self.records, self._registers(column ^ across.register for column in columns))
        if across.far:
            return self._through_scratch(sent, across)
        if across.lane:
            return [shuffle_xor(words, across.lane, members=self.group.members) for words in sent]
        return sent

    def _through_scratch(self, sent: Records, across: Wire) -> Records:
        """Each thread has a slot for each 16 bytes, next to its neighbours', so that no banks conflict."""
        roles = self.roles
        lanes = roles.extent("shuffle")
        extent = roles.extent("scratch")
        run = math.gcd(len(sent[0]), WIDEST_ACCESS // sent[0].dtype.itemsize)
        shape = len(sent[0]) // run, roles.extent("kept"), extent, lanes, run
        tables = carve(self.scratch, self.group, [(words.dtype, shape) for words in sent], "this sort")
        row = roles.index("kept")
        far = lift(roles.index("scratch"))
        lane = roles.index("shuffle")
        stores = [(table[:, row, far, lane], words) for table, words in zip(tables, sent, strict=True)]
        publish(self.group, self.scratch, stores, roles.index("replica") == 0, 0, 1, 0)
        other_lane = lane ^ sum(1 << i for i, bit in enumerate(roles.lane_bits) if across.lane & bit)
        other_far = far ^ across.far
        places = [table[:, row, other_far, other_lane] for table in tables]
        return [place.load(mask=other_far < extent, fill=place.dtype.highest) for place in places]

    def _compare(self, wire: Wire, mirrored: Iterable[Wire] = ()) -> None:
        """Order each record and the one across `wire`, whose position is also flipped in the `mirrored` wires."""
        across = _all_of([wire, *mirrored])
        columns = range(self.width)
        if wire.register and not across.lane:
            self._order_pairs([(i, i ^ across.register) for i in columns if not i & wire.register])
            return
        partners = self._partners(across, columns)
        is_upper = ((self.group.rank & wire.lane) | (self.roles.index("scratch") & wire.far)) != 0
        self.records = keys.choose(keys.precedes(partners, self.records) ^ is_upper, partners, self.records)

    def _clean(self, wires: Sequence[Wire]) -> None:
        """Sort runs that are bitonic."""
        for wire in reversed(wires):
            self._compare(wire)

    # Stages

    def _sort_registers(self, length: int) -> None:
        for layer in _odd_even_layers(length):
            self._order_pairs([(first + i, first + j) for first in range(0, self.width, length) for i, j in layer])
        self.wires = [Wire(register=1 << i) for i in range(log2(length))]

    def _merge(self, wire: Wire) -> None:
        self._compare(wire, mirrored=self.wires)
        self._clean(self.wires)
        self.wires.append(wire)

    def _keep_earlier(self, wire: Wire, width: int) -> None:
        """Each of a row's first `width` registers meets its mirror image in the run across `wire`. The rest go."""
        partners = self._partners(_all_of([wire, *self.wires]), range(width))
        self.records, _ = keys.in_order(_take(self.records, self._registers(range(width))), partners)
        self.width = width

    def _prune_registers(self) -> None:
        self._keep_earlier(Wire(register=self.width // 2), self.width // 2)
        self._clean(self.wires)

    def _prune(self, wire: Wire) -> None:
        self._keep_earlier(wire, self.width)
        self._clean(self.wires)

    def _prune_and_share(self, wire: Wire) -> None:
        """`wire` takes the place of the registers' highest bit. The upper lane holds its half in mirror image."""
        place = self.wires.index(Wire(register=self.width // 2))
        self._keep_earlier(wire, self.width // 2)
        self.wires[place] = wire
        self._clean(self.wires[place + 1 :])
        self._compare(wire, mirrored=self.wires[:place])
        self._clean(self.wires[:place])

    def _result(self, k: int) -> Distribution:
        """Threads that were pruned hold copies. If some had no partner, they overhang instead."""
        steps = {wire: 1 << i for i, wire in enumerate(self.wires)}
        far_step = 1 << sum(not wire.far for wire in self.wires)
        far_are_copies = Wire(far=1) not in steps and is_power_of_two(self.roles.extent("scratch"))
        threads: list[Digit] = []
        for role, digit, place in self.roles.parts:
            if role == "shuffle":
                wires = (Wire(lane=place << i) for i in range(log2(digit.extent)))
                threads += [Digit(2, self.axis, steps[wire]) if wire in steps else Digit(2) for wire in wires]
            elif role == "scratch":
                threads.append(Digit(digit.extent) if far_are_copies else Digit(digit.extent, self.axis, far_step))
                far_step *= digit.extent
            else:
                threads.append(digit)
        shape = tuple(k if axis == self.axis else size for axis, size in enumerate(self.distribution.shape))
        return Distribution(tuple(threads), (Digit(self.width, self.axis, 1), *self.kept), shape)
