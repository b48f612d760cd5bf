"""Holds each access to shared or global memory against the earlier ones that it conflicts with."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.sim.checker.columns import BLOCK, CLUSTER, GRID
from lanewise.sim.checker.epochs import WEAK, Site
from lanewise.sim.checker.keys import distinct, ends, matches, run_starts
from lanewise.sim.checker.reports import Reporter, line_of
from lanewise.sim.checker.shadow import WIDEST, Log, Shadow
from lanewise.sim.checker.vector_clocks import VectorClocks
from lanewise.sim.lanes import Lanes
from lanewise.sim.memory import Allocation, Touch

_FEW_PAIRS = 1 << 14  # of lanes and logged accesses, which are then compared one by one


class Visit(NamedTuple):
    """An access by granules. `lanes` and `epochs` have an entry for each."""

    touch: Touch
    site: Site
    shadow: Shadow
    granules: Array
    each: int  # granules in one of the touch's runs
    lanes: Array
    epochs: Array
    low: int
    high: int


class Races:
    def __init__(self, lanes: Lanes, clocks: VectorClocks, reporter: Reporter) -> None:
        self._lanes = lanes
        self._clocks = clocks
        self._epochs = clocks.epochs
        self._reporter = reporter
        self._shadows: dict[Allocation, tuple[Shadow, int]] = {}  # with where in it the allocation starts
        self._farthest = {"shared": CLUSTER if lanes.function.cluster_size > 1 else BLOCK, "global": GRID}
        self.has_observed = False
        # When each block last had a proxy fence for its own shared memory, and one for that of its peers too.
        self._own_fences, self._peer_fences = np.zeros((2, lanes.slots), np.int64)

    def shadow_arguments(self, arguments: list[Allocation], written: set[Allocation]) -> None:
        """Arrays that overlap share a shadow. Those that nothing can write need none."""
        groups: list[list[Allocation]] = []
        end = 0
        for array in sorted(arguments, key=lambda array: array.address):
            if not groups or array.address >= end:
                groups.append([])
            groups[-1].append(array)
            end = max(end, array.address + array.nbytes)
        for group in groups:
            if written.intersection(group):
                base = group[0].address // WIDEST * WIDEST
                shadow = Shadow(max(array.address + array.nbytes for array in group) - base, 1, self._epochs)
                self._shadows.update((array, (shadow, array.address - base)) for array in group)

    def _shadow_buffers(self, overlay: tuple[Allocation, ...]) -> None:
        """Buffers that may share bytes share a shadow."""
        base = min(buffer.start for buffer in overlay)
        end = max(buffer.start + buffer.nbytes for buffer in overlay)
        shadow = Shadow(end - base, self._lanes.slots, self._epochs)
        self._shadows.update((buffer, (shadow, buffer.start - base)) for buffer in overlay)

    def watches(self, allocation: Allocation) -> bool:
        return allocation.space == "shared" or allocation in self._shadows

    def fenced(self, lanes: Array, space: str) -> None:
        """These lanes have made a proxy fence for one space, or with "" for all."""
        if space != "global" and self._farthest["shared"] > BLOCK:
            self._own_fences[self._lanes.slot[lanes]] = self._clocks.now
            if not space:
                self._peer_fences[self._lanes.slot[lanes]] = self._clocks.now

    def forget(self, slots: Array) -> None:
        for allocation, (shadow, _) in self._shadows.items():
            if allocation.space == "shared":
                shadow.forget(slots)

    def visit(self, touch: Touch, site: Site, epochs: Array) -> Visit:
        if touch.allocation not in self._shadows:
            self._shadow_buffers(touch.allocation.overlay or (touch.allocation,))
        shadow, start = self._shadows[touch.allocation]
        offsets = touch.offsets + start if start else touch.offsets
        lanes = touch.lanes
        granules, each = shadow.granules(offsets, touch.owners, touch.nbytes)
        if each > 1:
            lanes = lanes.repeat(each)
            epochs = epochs.repeat(each)
        return Visit(touch, site, shadow, granules, each, lanes, epochs, start + touch.low, start + touch.high)

    def origin(self, allocation: Allocation) -> int:
        """Where it starts in its shadow."""
        return self._shadows[allocation][1]

    def note(self, visit: Visit) -> None:
        """Keep an access that only a plain write can conflict with."""
        visit.shadow.reads.add(visit.granules, visit.epochs, visit.low, visit.high, visit.site.reach)

    def check(self, visit: Visit) -> None:
        site = visit.site
        shadow = visit.shadow
        granules = visit.granules
        written = shadow.writer[granules]
        if written.any():
            if site.completion or visit.each > 1:
                positions = run_starts(written, visit.lanes).nonzero()[0]
                self._hold(visit, positions, written[positions])
            else:
                self._hold(visit, None, written)
            if site.in_async_proxy and visit.touch.owners is not None and self._farthest["shared"] > BLOCK:
                self._hold_to_peers(visit, written)
        if site.verb == "read":
            self._against(visit, shadow.updates)
            self.note(visit)
        elif site.reach > WEAK:
            shadow.updates.add(granules, visit.epochs, visit.low, visit.high, site.reach)
            self._against(visit, shadow.updates)
            self._against(visit, shadow.reads)
        else:
            self._overwrite(visit)

    def _hold_to_peers(self, visit: Visit, written: Array) -> None:
        """A fence of "shared" does not reach what its thread wrote in another block."""
        assert visit.touch.owners is not None
        epochs = self._epochs
        size = self._lanes.function.cluster_size
        if not len(rows := epochs.is_remote_store[epochs.site_number(written)].nonzero()[0]):
            return
        written = written[rows]
        owners = visit.touch.owners[rows // visit.each]
        writers = (
            owners
            - owners % size
            + self._clocks.columns.first_owner[epochs.column(written)] // self._lanes.function.threads
        )
        fenced = np.maximum(self._own_fences[owners], self._peer_fences[writers])
        for first in (fenced < epochs.time(written)).nonzero()[0][:1]:
            earlier = epochs.site(written[first]).location
            name = visit.touch.allocation.name
            message = (
                f"{self._reporter.actor(int(written[first]))} writes {name} of another block ({line_of(earlier)}), "
                "but no proxy fence for that block's memory orders it before the asynchronous access "
                f"({line_of(visit.site.location)})"
            )
            fix = 'follow the write by nv.fence_proxy_async() with no space, or fence "shared" in the block written'
            self._reporter.add("missing-fence", message, (earlier, visit.site.location), fix)

    def _overwrite(self, visit: Visit) -> None:
        shadow = visit.shadow
        granules = visit.granules
        # The updates come first, since a read that has observed one vouches for it.
        self._against(visit, shadow.updates)
        shadow.updates.find(granules, visit.low, visit.high, remove=True)
        self._against(visit, shadow.reads, remove=True)
        shadow.writer[granules] = visit.epochs
        if len(granules) > 1 and not (granules[1:] > granules[:-1]).all():
            rivals = shadow.claim(granules)[granules]
            if len(losers := (visit.lanes[rivals] != visit.lanes).nonzero()[0]):
                self._report(visit, rivals[losers], visit.epochs[losers])

    def _against(self, visit: Visit, log: Log, remove: bool = False) -> None:
        reach = min(log.narrowest, visit.site.reach)
        if reach >= self._farthest[visit.touch.allocation.space] and not self._epochs.has_mismatches:
            return
        granules, epochs = log.find(visit.granules, visit.low, visit.high, remove)
        for positions, found in self._pairs(visit, granules) if len(granules) else ():
            self._hold(visit, positions, epochs[found])

    def _pairs(self, visit: Visit, granules: Array) -> Iterator[tuple[Array, Array | slice]]:
        """The positions of the visit and of `granules` that are in one granule."""
        claims = visit.shadow.claim(visit.granules)
        if (visit.lanes[claims[visit.granules]] == visit.lanes).all():
            yield claims[granules], slice(None)
            return
        positions = np.arange(len(visit.lanes))
        if len(positions) * len(granules) > _FEW_PAIRS:  # of lanes with one clock, two tell as much as all
            positions = ends(visit.granules * len(self._clocks.table) + self._clocks.row[visit.lanes])
        for ours, theirs in matches(visit.granules[positions], granules):
            yield positions[ours], theirs

    def _unordered(self, visit: Visit, epochs: Array, lanes: Array) -> Array:
        site = visit.site
        if not site.coherent:
            return epochs.nonzero()[0]
        twins = self._clocks.columns.twins[visit.touch.allocation.space].of if site.in_async_proxy else None
        return self._clocks.unordered(epochs, lanes, twins, site.group_size)

    def _hold(self, visit: Visit, positions: Array | None, epochs: Array) -> None:
        """Report the epochs that are not ordered before the visit's accesses at `positions`."""
        lanes = visit.lanes if positions is None else visit.lanes[positions]
        if positions is not None and visit.site.completion:
            heads = run_starts(epochs, lanes).nonzero()[0]
            if not len(self._unordered(visit, epochs[heads], lanes[heads])):
                return
        doubts = self._unordered(visit, epochs, lanes)
        if not len(doubts):
            return
        epochs = epochs[doubts]
        positions = doubts if positions is None else positions[doubts]
        reach = self._epochs.reach_towards(visit.site)[self._epochs.site_number(epochs)]
        faulty = self._clocks.distance(epochs, visit.lanes[positions]) > np.minimum(reach, visit.site.reach)
        if (atomic := (faulty & (reach > WEAK) & visit.site.coherent).nonzero()[0]).size:
            faulty[atomic] = ~(observed := self._observed(visit, positions[atomic], epochs[atomic]))
            self.has_observed |= bool(observed.any())
        self._report(visit, positions[faulty], epochs[faulty])

    def _observed(self, visit: Visit, positions: Array, epochs: Array) -> Array:
        """Which of these atomic writes a thread has seen, by an atomic read that is ordered before the visit.

        That is how the last block may reset a counter with a plain store.
        """
        firsts, which = distinct(positions)
        granules = visit.granules[positions[firsts]]
        lanes = visit.lanes[positions[firsts]]
        latest = np.zeros(len(firsts), np.int64)
        for log in (visit.shadow.reads, visit.shadow.updates):
            places, reads = log.find(granules, visit.low, visit.high)
            looked = self._epochs.observes[self._epochs.site_number(reads)] & (
                self._epochs.time(reads) < self._clocks.now
            )
            places = places[looked]
            reads = reads[looked]
            for ours, theirs in matches(granules, places):
                turns = self._turn(reads[theirs])
                turns[self._unordered(visit, reads[theirs], lanes[ours])] = 0
                np.maximum.at(latest, ours, turns)
        writes = np.array([site.verb != "read" for site in self._epochs.sites])[self._epochs.site_number(epochs)]
        seen: Array = writes & (self._turn(epochs) <= latest[which])
        return seen

    def _turn(self, epochs: Array) -> Array:
        """The order in which the accesses reached memory: by time, and within an instruction by lane."""
        rank = self._clocks.columns.first_owner[self._epochs.column(epochs)]
        lane = self._lanes.first_slot[self._epochs.cluster(epochs)] * self._lanes.function.threads + rank
        turns: Array = self._epochs.time(epochs) * self._lanes.count + lane
        return turns

    def _report(self, visit: Visit, positions: Array, epochs: Array) -> None:
        """For each earlier site, the two threads that are farthest apart: what orders those orders the rest."""
        if not len(epochs):
            return
        touch = visit.touch
        lanes = visit.lanes[positions]
        owners = lanes - self._clocks.rank[lanes] + self._clocks.columns.first_owner[self._epochs.column(epochs)]
        apart = 2 * self._clocks.distance(epochs, lanes) + (self._lanes.warp[owners] != self._lanes.warp[lanes])
        order = np.argsort(-apart, kind="stable")
        for first in order[self._epochs.firsts(epochs[order])]:
            run, part = divmod(int(positions[first]), visit.each)
            lane = int(touch.lanes[run])
            byte = int(touch.offsets[run]) + part * touch.nbytes // visit.each
            element = " or ".join(touch.allocation.elements_at(byte))
            if touch.owners is not None and touch.owners[run] != self._lanes.slot[lane]:
                element += f" of {self._lanes.describe_slot(touch.owners[run])}"
            self._reporter.conflict(int(epochs[first]), visit.site, lane, element, int(apart[first]))
