"""Ordering through memory: releases and acquires on flags and atomics, and the fences that stand in for them.

A location keeps what has been released into it, by how far each release reaches. An atomic update adds to that, and any
store starts it afresh. A release fence keeps what its thread knew, for its later relaxed writes to release; what
relaxed reads find is kept for a later acquire fence. Both pass through hardware barriers, so that all threads may fence
while one of them signals.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.isa.record import BarrierAccess, Sync
from lanewise.sim.checker.columns import ACQUIRES, GRID, REACH, RELEASES
from lanewise.sim.checker.keys import distinct
from lanewise.sim.checker.races import Visit
from lanewise.sim.checker.shadow import Shadow
from lanewise.sim.checker.vector_clocks import UNKNOWN, Known, Source, VectorClocks
from lanewise.sim.lanes import Lanes


class Fences:
    def __init__(self, lanes: Lanes, clocks: VectorClocks) -> None:
        self._clocks = clocks
        fences = [sync for sync in clocks.columns.syncs if sync.kind == "fence" and not sync.on]
        self.kept = {
            reach: (clocks.holder(lanes.count), np.zeros_like(clocks.own))
            for reach in sorted({REACH[fence.scope] for fence in fences if fence.order in RELEASES})
        }
        self.found = {
            reach: clocks.holder(lanes.count)
            for reach in sorted({REACH[fence.scope] for fence in fences if fence.order in ACQUIRES})
        }

    def start(self, lanes: Array) -> None:
        for rows, own in self.kept.values():
            rows[lanes] = own[lanes] = 0
        for rows in self.found.values():
            rows[lanes] = 0

    def fence(self, sync: Sync, lanes: Array) -> None:
        if sync.order in ACQUIRES:
            found = self.found[REACH[sync.scope]]
            self._clocks.learn(lanes, found[lanes])
            found[lanes] = 0
        if sync.order in RELEASES:
            rows, own = self.kept[REACH[sync.scope]]
            _, rows[lanes], own[lanes] = self._clocks.source(lanes)

    def released(self, lanes: Array, order: str, reach: int) -> list[tuple[int, Array, Source]]:
        """What a write or an arrival releases: how far it reaches, the positions of the lanes, and what they tell."""
        if order in RELEASES:
            return [(reach, np.arange(len(lanes)), self._clocks.source(lanes))]
        fenced = [
            (far, (rows[lanes] + own[lanes, 0]).nonzero()[0], rows, own) for far, (rows, own) in self.kept.items()
        ]
        return [
            (min(far, reach), some, Source(lanes[some], rows[lanes[some]], own[lanes[some]]))
            for far, some, rows, own in fenced
            if len(some)
        ]

    def listeners(self, order: str, reach: int) -> list[tuple[int, Array]]:
        """Where a read or a wait puts what it finds: how far that reaches, and the holder of each lane's row."""
        if order in ACQUIRES:
            return [(reach, self._clocks.row)]
        return [(min(far, reach), rows) for far, rows in self.found.items()]


class Relay:
    """Takes what fences keep through `size` barriers that reach so far."""

    def __init__(self, clocks: VectorClocks, fences: Fences, size: int, reach: int) -> None:
        nothing = np.broadcast_to(np.int32(0), clocks.own.shape)
        held = [*fences.kept.items(), *((far, (rows, nothing)) for far, rows in fences.found.items())]
        self._clocks = clocks
        self._parts = [(clocks.holder(size), *part) for far, part in held if far >= reach]

    def clear(self, places: Array) -> None:
        for pools, _, _ in self._parts:
            pools[places] = 0

    def give(self, places: Array, lanes: Array) -> None:
        for pools, rows, own in self._parts:
            some = (rows[lanes] + own[lanes, 0]).nonzero()[0]
            self._clocks.pour(pools, places[some], Source(lanes[some], rows[lanes[some]], own[lanes[some]]))

    def take(self, places: Array, lanes: Array) -> None:
        for pools, rows, _ in self._parts:
            rows[lanes] = self._clocks.joined(rows[lanes], pools[places])


class _Released(NamedTuple):
    since: int  # the location's last plain write
    known: dict[tuple[int, int], Known]  # by reach, and the block, the cluster or the grid that this then means


class ReleaseAcquire:
    def __init__(self, lanes: Lanes, clocks: VectorClocks, fences: Fences) -> None:
        self._lanes = lanes
        self._clocks = clocks
        self._fences = fences
        self.has_acquired = False
        self._locations: dict[Shadow, dict[int, _Released]] = {}
        strong = [
            access
            for access, _ in clocks.columns.accesses
            if access.order != "weak" and not isinstance(access, BarrierAccess)
        ]
        self._reaches = {far for a in strong for far, _ in fences.listeners(a.order, REACH[a.scope])}

    def exchange(self, visit: Visit, origin: int) -> None:
        """For an access that is not weak. `origin` is where its allocation starts in the shadow."""
        touch = visit.touch
        site = visit.site
        clocks = self._clocks
        assert site.access is not None
        order = site.access.order
        lanes = touch.lanes
        locations = self._locations.setdefault(visit.shadow, {})
        releases = self._fences.released(lanes, order, site.reach) if site.verb != "read" and self._reaches else []
        acquires = site.verb != "write" and (site.observes or order in ACQUIRES)
        listeners = self._fences.listeners(order, site.reach) if acquires else []
        restarts = site.verb == "write" and site.access.kind != "atomic"
        if not releases and not (locations and (listeners or restarts)):
            return
        # Lanes of one block act as one at each location, unless each can hear from those before it.
        places = touch.places + origin
        keys = places * self._lanes.slots + self._lanes.slot[lanes]
        firsts, groups = (np.arange(len(lanes)),) * 2 if releases and (listeners or restarts) else distinct(keys)
        leaders = lanes[firsts]
        clusters = clocks.cluster[leaders].tolist()
        told: list[list[tuple[int, Known]]] = [[] for _ in clusters]
        for reach, some, source in releases:
            tellers, which = distinct(groups[some])
            rows = clocks.pooled(np.zeros(len(tellers), np.int64), which, source)
            for group, row in zip(groups[some][tellers].tolist(), rows.tolist(), strict=True):
                told[group].append((reach, clocks.export(row, clusters[group])))

        heard: list[list[Known]] = [[] for _ in listeners]
        size = self._lanes.function.cluster_size
        blocks = (clocks.cluster[leaders] * size + self._lanes.slot[leaders] % size).tolist()
        writers = visit.shadow.writer[visit.granules[firsts * visit.each]].tolist()
        for group, place in enumerate(places[firsts].tolist()):
            circles = (blocks[group], clusters[group], 0)
            if restarts or place not in locations or locations[place].since != writers[group]:
                locations[place] = _Released(writers[group], {})
            known = locations[place].known
            for news, (reach, _) in zip(heard, listeners, strict=True):
                found = UNKNOWN
                for far in range(reach + 1):
                    found = found.union(known.get((far, circles[far]), UNKNOWN))
                news.append(found)
            for reach, telling in told[group]:
                for far in range(GRID + 1):
                    if far == reach or (far < reach and far in self._reaches):
                        known[far, circles[far]] = known.get((far, circles[far]), UNKNOWN).union(telling)
        for news, (_, holder) in zip(heard, listeners, strict=True):
            if any(found is not UNKNOWN for found in news):
                self.has_acquired = True
                holder[lanes] = clocks.joined(holder[lanes], clocks.imported(news, clusters)[groups])
