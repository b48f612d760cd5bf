"""A block's shared memory exists from its start until its last thread exits. Peers and copies must keep within that."""

from __future__ import annotations

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.source import Location
from lanewise.sim.checker.epochs import Site
from lanewise.sim.checker.keys import distinct, run_starts
from lanewise.sim.checker.reports import Reporter, line_of, wait_advice
from lanewise.sim.checker.vector_clocks import VectorClocks
from lanewise.sim.lanes import Lanes
from lanewise.sim.memory import Touch


class Lifetime:
    def __init__(self, lanes: Lanes, clocks: VectorClocks, reporter: Reporter) -> None:
        self._lanes = lanes
        self._clocks = clocks
        self._epochs = clocks.epochs
        self._reporter = reporter
        self._uses = np.zeros((lanes.slots, clocks.columns.width), np.int64)  # the last epoch in each column
        self._at_exit = clocks.holder(lanes.slots)  # what the threads that have exited knew
        self._exits: dict[int, Location] = {}  # of the blocks that have ended
        self._names: dict[int, str] = {}  # of the buffer that each site reaches

    def start(self, slots: Array) -> None:
        self._uses[slots] = self._at_exit[slots] = 0
        for slot in slots.tolist():
            self._exits.pop(slot, None)

    def touch(self, touch: Touch, number: int, epochs: Array) -> None:
        """`number` is the site's."""
        clocks = self._clocks
        columns = self._clocks.columns
        site = self._epochs.sites[number]
        outlasts = site.completion == "mbarrier" or (site.in_async_proxy and not site.group_size)
        if touch.owners is None or not (outlasts or touch.is_remote):
            return
        firsts = run_starts(touch.lanes, touch.owners).nonzero()[0]
        lanes = touch.lanes[firsts]
        owners = touch.owners[firsts]
        epochs = epochs[firsts]
        remote = owners != self._lanes.slot[lanes]
        if not outlasts:
            lanes = lanes[remote]
            owners = owners[remote]
            remote = remote[remote]
            epochs = clocks.epoch(lanes, columns.ran, number)
        self._names[number] = touch.allocation.name
        self._uses[owners, self._epochs.column(epochs)] = epochs
        if not remote.any():
            return
        lanes = lanes[remote]
        owners = owners[remote]
        epochs = epochs[remote]
        started = columns.started.start + owners % columns.function.cluster_size
        for first in clocks.unknown(lanes, started, np.ones(len(lanes), np.int64))[:1]:
            self._too_early(site, int(lanes[first]), int(owners[first]), touch.allocation.name)
        for owner in self._exits.keys() & owners.tolist() if self._exits else ():
            self._too_late(int(epochs[owners == owner][0]), owner)

    def leave(self, lanes: Array, location: Location) -> None:
        """After these lanes have stopped running."""
        slots = self._lanes.slot[lanes]
        self._clocks.pour(self._at_exit, slots, self._clocks.source(lanes))
        slots = slots[distinct(slots)[0]]
        ended = slots[~self._lanes.running.reshape(self._lanes.slots, -1)[slots].any(axis=1)]
        self._exits.update(dict.fromkeys(ended.tolist(), location))
        uses = self._uses[ended]
        which, columns = (self._epochs.time(uses) > self._clocks.table[self._at_exit[ended]]).nonzero()
        for first in self._epochs.firsts(epochs := uses[which, columns]):
            self._too_late(int(epochs[first]), int(ended[which[first]]))

    def _too_early(self, site: Site, lane: int, owner: int, name: str) -> None:
        message = (
            f"{self._reporter.through(site, self._reporter.thread(lane))} {self._reporter.verb(site)} {name} of "
            f"{self._lanes.describe_slot(owner)}, with no cluster barrier before it to show that this block has started"
        )
        fix = "pass lw.cluster.sync() first; a relaxed arrival and its wait will do"
        self._reporter.add("lifetime", message, (site.location, self._lanes.function.location), fix)

    def _too_late(self, epoch: int, owner: int) -> None:
        site = self._epochs.site(epoch)
        block = self._lanes.describe_slot(owner)
        missing = "no cluster barrier"
        fix = "end the kernel with lw.cluster.sync(); a relaxed arrival will do"
        if barrier := self._reporter.barrier_of(epoch):
            missing = "no wait for it"
            fix = f"wait for {barrier} before the end; in another block, then sync the cluster"
        elif site.completion:
            missing = "no wait for it"
            fix = wait_advice(site.completion)
        message = (
            f"{self._reporter.actor(epoch)} {self._reporter.verb(site)} {self._names[self._epochs.site_number(epoch)]} "
            f"of {block} ({line_of(site.location)}), and that block exits with {missing} between them"
        )
        self._reporter.add("lifetime", message, (site.location, self._exits[owner]), fix)
