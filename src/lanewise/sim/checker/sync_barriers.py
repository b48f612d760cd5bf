"""The barriers of a whole warp, block, cluster or grid."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.source import Location
from lanewise.isa.record import Sync
from lanewise.sim.checker.columns import ACQUIRES, RAN, REACH, RELEASES, WRITTEN
from lanewise.sim.checker.keys import distinct
from lanewise.sim.checker.release_acquire import Fences, Relay
from lanewise.sim.checker.reports import Reporter, line_of
from lanewise.sim.checker.vector_clocks import UNKNOWN, Known, VectorClocks
from lanewise.sim.lanes import Lanes

_POOLS = 4  # three uses can be open, as a lane may arrive again and exit before another has passed
_NEVER = np.iinfo(np.int64).max


class SyncBarrier:
    """The barrier of one scope. Its uses go round a few pools, since one lane can be ahead of another."""

    def __init__(self, scope: str, lanes: Lanes, clocks: VectorClocks, fences: Fences, reporter: Reporter) -> None:
        self._scope = scope
        self._lanes = lanes
        self._clocks = clocks
        self._fences = fences
        self._reporter = reporter
        self._group = {"warp": lanes.warp, "cta": lanes.slot, "cluster": lanes.slot // lanes.function.cluster_size}[
            scope
        ]
        groups = int(self._group[-1]) + 1
        self._pools = clocks.holder(_POOLS * groups)
        self._uses = np.zeros(_POOLS * groups, np.int64)
        self._relay = Relay(clocks, fences, _POOLS * groups, REACH[scope])
        self._arrivals = np.zeros(lanes.count, np.int64)
        self._open = np.full(lanes.count, -1)  # of a barrier in two halves: the arrival that awaits its wait
        self._places: dict[Location, int] = {}
        self._skipped = np.full(groups, _NEVER)  # the fewest arrivals of a thread that ran to the kernel's end
        self._skipper = np.zeros(groups, np.int64)

    def start(self, lanes: Array) -> None:
        groups = self._group[lanes]
        self._arrivals[lanes], self._open[lanes], self._skipped[groups] = 0, -1, _NEVER
        self._uses.reshape(-1, _POOLS)[groups] = 0

    def _count(self, lanes: Array) -> Array:
        self._arrivals[lanes] = arrivals = self._arrivals[lanes] + 1
        places: Array = _POOLS * self._group[lanes] + (arrivals & _POOLS - 1)
        stale = places[self._uses[places] != arrivals]
        self._pools[stale] = 0
        self._relay.clear(stale)
        self._uses[places] = arrivals
        return places

    def arrive(self, sync: Sync, lanes: Array, location: Location, waits: bool) -> None:
        if not waits:
            if (again := self._open[lanes] >= 0).any():
                lane = lanes[again][0]
                first = list(self._places)[self._open[lane]]
                message = (
                    f"{self._reporter.thread(lane)} arrives at the {self._scope}'s barrier ({line_of(first)}) and "
                    f"again ({line_of(location)}), with no wait between"
                )
                self._reporter.add("barrier", message, (first, location), "follow each arrival with its wait")
            self._open[lanes] = self._places.setdefault(location, len(self._places))
        places = self._count(lanes)
        reach = REACH[sync.scope]
        if sync.order in RELEASES:
            self._relay.give(places, lanes)
        else:
            self._clocks.pour(self._pools, places, self._clocks.source(lanes), RAN)
        for far, some, source in self._fences.released(lanes, sync.order, reach):
            if far == reach or self._lanes.function.cluster_size == 1:
                self._clocks.pour(self._pools, places[some], source)

    def wait(self, sync: Sync, lanes: Array, location: Location, arrived: bool) -> None:
        """`arrived` if the same instruction has released all that the lanes know."""
        groups = self._group[lanes]
        arrivals = self._arrivals[lanes]
        places = _POOLS * groups + (arrivals & _POOLS - 1)
        rows = self._pools[places]
        self._relay.take(places, lanes)
        if arrived and sync.order in ACQUIRES:
            self._clocks.row[lanes] = rows
        else:
            if not arrived and (early := self._open[lanes] < 0).any():
                message = (
                    f"{self._reporter.thread(lanes[early][0])} waits at the {self._scope}'s barrier without arriving"
                )
                self._reporter.add("barrier", message, (location,), "every thread arrives, and then waits")
            self._open[lanes] = -1
            self._clocks.learn(lanes, rows)
        if self._scope == "cta" and (short := self._skipped[groups] < arrivals).any():
            first = int(short.argmax())
            message = (
                f"{self._reporter.thread(lanes[first])} waits at this block barrier, but "
                f"{self._reporter.thread(self._skipper[groups[first]])} passes fewer barriers and ends the kernel"
            )
            fix = "move the barrier to where all threads of the block pass it, or have the others return before it"
            self._reporter.add("divergence", message, (location,), fix)

    def leave(self, lanes: Array, returned: Array) -> None:
        """A thread that has exited is not waited for. It orders none of its accesses, but it is known to be gone."""
        if self._scope == "cluster" and self._lanes.function.cluster_size > 1:
            self._clocks.pour(self._pools, self._count(lanes), self._clocks.source(lanes), RAN)
        elif self._scope == "cta" and len(lanes := lanes[~returned]):
            groups = self._group[lanes]
            arrivals = self._arrivals[lanes]
            np.minimum.at(self._skipped, groups, arrivals)
            fewest = (arrivals == self._skipped[groups]).nonzero()[0][::-1]
            self._skipper[groups[fewest]] = lanes[fewest]


class GridBarrier:
    """One lane of each block arrives and waits, and learns what all the others knew."""

    def __init__(self, lanes: Lanes, clocks: VectorClocks) -> None:
        self._lanes = lanes
        self._clocks = clocks
        self._known: dict[int, Known] = {}  # of the last two uses, since a block can be one ahead of another

    def _by_use(self, lanes: Array) -> Iterator[tuple[int, Array]]:
        uses = self._lanes.grid_arrivals[self._lanes.slot[lanes]]
        return ((use, lanes[uses == use]) for use in np.unique(uses).tolist())

    def arrive(self, lanes: Array) -> None:
        clocks = self._clocks
        for use, some in self._by_use(lanes):
            rows = clocks.pooled(np.zeros(len(some), np.int64), np.arange(len(some)), clocks.source(some))
            self._known[use] = self._known.get(use, UNKNOWN).union(clocks.export_all(rows, clocks.cluster[some]))
            self._known.pop(use - 2, None)

    def wait(self, lanes: Array) -> None:
        clocks = self._clocks
        for use, some in self._by_use(lanes):
            news = self._known.get(use, UNKNOWN)
            clocks.learn(some, clocks.imported([news] * len(some), clocks.cluster[some].tolist()))


def meet(clocks: VectorClocks, lanes: Array, warps: Array, members: Array, strength: int = WRITTEN) -> None:
    """The lanes of each mask of members, which are all here, tell one another what they know."""
    masks = np.unique(members, return_inverse=True)[1]
    firsts, which = distinct(warps * len(lanes) + masks)
    had = clocks.row[lanes]
    if strength < WRITTEN and np.array_equal(had[firsts][which], had):  # one new row for each mask, and not two
        clocks.row[lanes] = clocks.pooled(had[firsts], which, clocks.source(lanes), strength)[which]
        return
    rows = clocks.pooled(np.zeros(len(firsts), np.int64), which, clocks.source(lanes), strength)[which]
    clocks.row[lanes] = rows if strength == WRITTEN else clocks.joined(had, rows)
