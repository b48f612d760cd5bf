"""Barriers that count arrivals and are used again and again: mbarriers, and a block's named barriers.

Which phase an arrival or a wait falls into must not depend on timing. So each is held to the phases around it:

    an arrival     comes after a wait has seen the phase before it end
    a wait         comes after the end of the phase before the one it names, or it could pass on an older one
    a phase's end  comes after every wait for the phase before it, or that wait could miss its turn
"""

from __future__ import annotations

from typing import Any

import numpy as np

from lanewise.ir.nodes import Array, Op
from lanewise.sim.checker.columns import ACQUIRES, BLOCK, RAN, READ, RELEASES
from lanewise.sim.checker.epochs import Site
from lanewise.sim.checker.keys import distinct
from lanewise.sim.checker.release_acquire import Fences, Relay
from lanewise.sim.checker.reports import Reporter, line_of
from lanewise.sim.checker.vector_clocks import VectorClocks
from lanewise.sim.lanes import Lanes
from lanewise.sim.memory import Touch

_WAIT_BETWEEN = "have the arriving thread wait until the other side has taken the phase before, as on an empty barrier"


class Phases:
    """Every array has an entry for each barrier of each resident block. A block's named barriers come first."""

    def __init__(self, lanes: Lanes, clocks: VectorClocks, fences: Fences, reporter: Reporter) -> None:
        self._lanes = lanes
        self._clocks = clocks
        self._fences = fences
        self._reporter = reporter
        self._columns = clocks.columns
        self._epochs = clocks.epochs
        self._each = self._columns.barriers
        self._in_cluster = self._each * lanes.function.cluster_size
        count = lanes.slots * self._each
        # The far pools have what other blocks release for waits of cluster scope alone.
        self._pools = clocks.holder((4, count))
        self._open, self._ended, self._open_far, self._ended_far = self._pools
        self._state = np.zeros((10, count), np.int64)
        self._made, self._published, self._last, self._end, self._end_before = self._state[:5]
        self.phase, self.expected, self.delivered, self._count, self._met_expectation = self._state[5:]
        self._waits = np.zeros((count, lanes.function.threads), np.int64)  # the epoch of each thread's last wait
        self.has_untold_waits = np.zeros(lanes.count, bool)  # since the lane last converged with its warp
        self._numbers = np.full(lanes.function.bytes_in("shared") // 8 + 1, -1)  # of mbarriers, by address
        self._awaited = np.full(lanes.count, -1)
        self._inbox = clocks.holder(lanes.count)
        self._relay = Relay(clocks, fences, count, BLOCK)
        reporter.barrier_names.update((number, f"barrier {number}") for number in range(self._columns.named))

    def start(self, slots: Array) -> None:
        self._clear((slots[:, None] * self._each + np.arange(self._each)).reshape(-1))

    def _clear(self, barriers: Array) -> None:
        self._pools[:, barriers] = self._state[:, barriers] = self._waits[barriers] = 0
        self._relay.clear(barriers)

    def find(self, touch: Touch) -> Array | None:
        """The mbarriers that a touch is of."""
        assert touch.owners is not None
        words = (touch.offsets + touch.allocation.start) >> 3
        names = self._reporter.barrier_names
        if (numbers := self._numbers[words]).min() < 0:
            for word in np.unique(words[numbers < 0]).tolist():
                if len(names) == self._each:
                    message = f"a block can have only {self._columns.mbarriers} mbarriers checked"
                    self._reporter.add("unchecked", message, (touch.op.location,), "use them again, phase after phase")
                    return None
                self._numbers[word] = len(names)
                names[len(names)] = touch.allocation.element(8 * word - touch.allocation.start)
            numbers = self._numbers[words]
        barriers: Array = touch.owners * self._each + numbers
        return barriers

    def last_signal(self, barrier: int) -> Site | None:
        return self._epochs.site(self._last[barrier]) if self._last[barrier] else None

    def delivery_column(self, barriers: Array) -> Any:
        return self._columns.delivered + barriers % self._in_cluster

    def _name(self, barrier: int) -> str:
        slot, number = divmod(int(barrier), self._each)
        block = f" of {self._lanes.describe_slot(slot)}" if self._lanes.function.cluster_size > 1 else ""
        return self._reporter.barrier_names[number] + block

    def _unaware(self, lanes: Array, barriers: Array, ends: Array) -> Array:
        """The positions at which a lane does not know of a phase's end, which is an epoch."""
        return self._clocks.unknown(lanes, self._columns.phases + barriers % self._in_cluster, self._epochs.time(ends))

    def _fault(self, first: int, site: Site, message: str, fix: str) -> None:
        """`message` has places for the two lines."""
        places = self._epochs.site(first).location, site.location
        self._reporter.add(
            "barrier", message.replace("{0}", line_of(places[0])).replace("{1}", line_of(places[1])), places, fix
        )

    # An mbarrier's life

    def make(self, barriers: Array, lanes: Array, site: int, live: bool) -> None:
        if live and len(again := self._made[barriers].nonzero()[0]):
            barrier = barriers[again[0]]
            lane = lanes[again[0]]
            thread = self._reporter.thread(lane)
            message = f"{self._name(barrier)} is an mbarrier ({{0}}), and {thread} initialises it again ({{1}})"
            fix = "call nv.mbarrier_inval first, once all threads are done with it, or go on with its next phase"
            self._fault(self._made[barrier], self._epochs.sites[site], message, fix)
        self._clear(barriers)
        if live:
            self._made[barriers] = self._clocks.epoch(lanes, self._columns.writes, site)

    def publish(self, lanes: Array) -> None:
        """These lanes fence the mbarriers that they have made, which any synchronisation then carries."""
        barriers = ((self._made != 0) & (self._published == 0)).nonzero()[0]
        ranks = self._columns.first_owner[self._epochs.column(self._made[barriers])]
        makers = barriers // self._in_cluster * self._columns.threads + ranks
        self._published[barriers[np.isin(makers, lanes)]] = self._clocks.now

    def require_made(self, barriers: Array, lanes: Array, site: Site) -> None:
        made = self._made[barriers]
        columns = self._columns
        doubts = self._clocks.unknown(lanes, self._epochs.column(made), self._epochs.time(made))
        if len(doubts):
            barriers = barriers[doubts]
            lanes = lanes[doubts]
            made = made[doubts]
            ran = self._epochs.column(made) - columns.writes.start + columns.ran.start
            published = np.where(self._published[barriers], self._published[barriers], self._clocks.now + 1)
            for first in self._clocks.unknown(lanes, ran, published)[:1]:
                epoch = int(made[first])
                lane = int(lanes[first])
                places = self._epochs.site(epoch).location, site.location
                message = (
                    f"{self._reporter.actor(epoch)} initialises {self._name(barriers[first])} ({line_of(places[0])}) "
                    f"and {self._reporter.thread(lane)} uses it ({line_of(places[1])}), "
                )
                if len(self._clocks.unknown(lanes[[first]], ran[[first]], self._epochs.time(made[[first]]))):
                    scope = "lw.cluster.sync()" if self._clocks.distance(made, lanes)[first] else "lw.sync_threads()"
                    self._reporter.add("race", message + "with no barrier between them", places, f"put {scope} there")
                else:
                    fix = "call nv.fence_mbarrier_init() after initialising it, or make the arrival a release"
                    self._reporter.add(
                        "missing-fence", message + "with only a relaxed barrier between them", places, fix
                    )

    # Arrivals

    def release(self, barriers: Array, lanes: Array, order: str, reach: int, least: int = RAN) -> None:
        """What arrivals tell. With no `order`, they tell only the columns of the strength `least`."""
        clocks = self._clocks
        if order not in RELEASES:
            clocks.pour(self._open, barriers, clocks.source(lanes), least)
        for far, some, source in self._fences.released(lanes, order, reach) if order else ():
            places = barriers[some]
            remote = places // self._each != self._lanes.slot[source.lanes]
            if not remote.any():
                clocks.pour(self._open, places, source)
                continue
            clocks.pour(self._open, places[~remote], source.among(~remote))
            clocks.pour(self._open, places[remote], source.among(remote), READ)
            if far > BLOCK:
                clocks.pour(self._open_far, places[remote], source.among(remote))

    def count(self, barriers: Array, lanes: Array, site: int, tx: Array, ends: Array) -> None:
        """After `release`. `ends` says which of the arrivals, or counts of bytes, end a phase."""
        self._require_seen(barriers, lanes, site, np.broadcast_to(tx, lanes.shape), ends)
        self._last[barriers] = self._clocks.epoch(lanes, self._columns.ran, site)
        if tx.any():
            np.add.at(self.expected, barriers, np.maximum(tx, 0))
            np.add.at(self.delivered, barriers, np.maximum(-tx, 0))
        if ends.any():
            self._end_phase(barriers[ends], self._last[barriers[ends]])

    def hand_over(self, barriers: Array, lanes: Array, planes: list[int]) -> None:
        """The phase that is open will not end before these lanes' accesses in these planes of a queue are over."""
        source = self._clocks.source(lanes)
        source.rows[:] = 0
        source.own[:] = 0
        source.own[:, planes] = self._clocks.now
        self._clocks.pour(self._open, barriers, source)

    def pass_on(self, barriers: Array, lanes: Array) -> None:
        """An MMA that is over came after all that its thread had learnt, though not after its own accesses."""
        clocks = self._clocks
        source = self._clocks.source(lanes)
        remote = barriers // self._each != self._lanes.slot[lanes]
        if remote.any():
            source.rows[remote] = clocks.weakened(source.rows[remote], READ)
        source.own[:] = 0
        clocks.pour(self._open, barriers, source)

    def _require_seen(self, barriers: Array, lanes: Array, site: int, tx: Array, ends: Array) -> None:
        earlier = self._end[barriers]
        early = self._unaware(lanes, barriers, earlier)
        if not len(early) and len(lanes) > 1 and ends.any():  # a phase may also end among the lanes of one instruction
            last = len(lanes) - 1 - distinct(barriers[::-1])[0]
            early = last[np.bincount(distinct(barriers)[1], ends) > ends[last]]
            earlier = self._clocks.epoch(lanes, self._columns.ran, site)
        for first in early[:1]:
            if tx[first] < 0 and self._met_expectation[barriers[first]] and not self.expected[barriers[first]]:
                self._surplus(int(barriers[first]), int(earlier[first]), site)
                continue
            message = (
                f"a phase of {self._name(barriers[first])} ends ({{0}}) and {self._reporter.thread(lanes[first])} "
                "arrives or counts bytes for the next ({1}), with no wait for the first phase between them; one side "
                "can lap the other, or the barrier's count is too low"
            )
            self._fault(earlier[first], self._epochs.sites[site], message, _WAIT_BETWEEN)

    def _surplus(self, barrier: int, ended: int, site: int) -> None:
        message = (
            f"a phase of {self._name(barrier)} ends ({{0}}) with the {self._met_expectation[barrier]} bytes that it "
            "expected, and a copy then counts more on it ({1}), so expect_tx is too small"
        )
        fix = "expect the bytes of all the copies that the phase counts; a box counts whole, even where it overhangs"
        self._fault(ended, self._epochs.sites[site], message, fix)

    def _end_phase(self, barriers: Array, epochs: Array) -> None:
        clocks = self._clocks
        columns = self._columns
        rows = self._open[barriers]  # just made, so nothing shares them yet
        self._require_waited(barriers, rows, epochs)
        clocks.table[rows, columns.phases + barriers % self._in_cluster] = clocks.now
        if columns.mbarriers:
            clocks.table[rows, self.delivery_column(barriers)] = clocks.now
        self._ended[barriers], self._ended_far[barriers] = rows, self._open_far[barriers]
        self._end_before[barriers] = self._end[barriers]
        self._end[barriers] = epochs
        np.add.at(self.phase, barriers, 1)
        self._met_expectation[barriers] = self.expected[barriers]
        self.expected[barriers] = self.delivered[barriers] = self._waits[barriers] = 0

    def _require_waited(self, barriers: Array, rows: Array, epochs: Array) -> None:
        """A warpgroup counts as one here if its later asynchronous work is known to be over."""
        which, waiters = self._waits[barriers].nonzero()
        if not len(which):
            return
        columns = self._columns
        waits = self._waits[barriers[which], waiters]
        ranks = barriers[which] % self._in_cluster // self._each * self._lanes.function.threads + waiters
        late = np.arange(len(waits))
        warpgroup_planes = [queue.reads for queue in columns.queues.values() if queue.group_size > 1]
        for plane in (columns.ran, *warpgroup_planes):
            known = self._clocks.table[rows[which[late]], columns.owned[ranks[late], plane.number]]
            if not len(late := late[known < self._epochs.time(waits[late])]):
                return
        wait = int(waits[late[0]])
        barrier = which[late[0]]
        message = (
            f"{self._reporter.actor(wait)} waits for a phase of {self._name(barriers[barrier])} ({{0}}), and nothing "
            "keeps the next phase from ending first ({1}); the waiter would then be lapped, and wait for ever"
        )
        self._fault(wait, self._epochs.site(epochs[barrier]), message, _WAIT_BETWEEN)

    # Waits

    def passed(self, barriers: Array, lanes: Array, site: int, order: str, reach: int) -> None:
        clocks = self._clocks
        before = self._end_before[barriers]
        for first in self._unaware(lanes, barriers, before)[:1]:
            phase = self.phase[barriers[first]] - 1
            message = (
                f"{self._reporter.thread(lanes[first])} passes phase {phase} of {self._name(barriers[first])} ({{1}}), "
                f"but is not ordered after the end of phase {phase - 1} ({{0}}), before which that parity passes too"
            )
            fix = "wait for every phase in turn: use number u of a barrier has the parity u % 2"
            self._fault(before[first], self._epochs.sites[site], message, fix)
        self._waits[barriers, self._lanes.thread[lanes]] = clocks.epoch(lanes, self._columns.ran, site)
        self.has_untold_waits[lanes] = True
        near = self._ended[barriers]
        if order not in ACQUIRES:
            clocks.learn(lanes, clocks.weakened(near, RAN))
        for far, holder in self._fences.listeners(order, reach):
            holder[lanes] = clocks.joined(
                holder[lanes], clocks.joined(near, self._ended_far[barriers]) if far else near
            )

    # Numbered barriers

    def arrive_named(self, op: Op, lanes: Array, numbers: Array, counts: Array, ends: Array) -> None:
        barriers = self._lanes.slot[lanes] * self._each + numbers
        site = self._epochs.number(op, "update")
        awaited = self._count[barriers]
        self._count[barriers] = counts
        awaited = np.where(awaited, awaited, self._count[barriers])
        for first in (awaited != counts).nonzero()[0][:1]:
            message = (
                f"{self._name(barriers[first])} awaits {awaited[first]} threads ({{0}}), but "
                f"{self._reporter.thread(lanes[first])} arrives with a count of {counts[first]} ({{1}})"
            )
            earlier = self._last[barriers[first]] or self._epochs.make(0, site)
            self._fault(
                earlier, self._epochs.sites[site], message, "give all arrivals the count of both sides together"
            )
        if op.attrs["form"].until:
            self._awaited[lanes] = barriers
        self.release(barriers, lanes, "release", BLOCK)
        self._relay.give(barriers, lanes)
        self.count(barriers, lanes, site, np.zeros(1, np.int64), ends)
        if ends.any():
            self._count[barriers[ends]] = 0
            has_ended = np.zeros(len(self._count) + 1, bool)
            has_ended[barriers[ends]] = True
            freed = has_ended[self._awaited].nonzero()[0]
            if len(freed):
                self._relay.take(self._awaited[freed], freed)
            self._inbox[freed], self._awaited[freed] = self._ended[self._awaited[freed]], -1

    def pass_named(self, lanes: Array) -> None:
        self._clocks.learn(lanes, self._inbox[lanes])
