"""Routes what the simulator does to the parts of the checker, by the effects that each record declares."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lanewise.ir.nodes import Array, Op
from lanewise.ir.source import Location
from lanewise.isa.nvidia.grid import GRID_BARRIER
from lanewise.isa.nvidia.tcgen05_operands import QUEUE as TENSOR_QUEUE
from lanewise.isa.nvidia.tensor_map import PROXY
from lanewise.isa.record import BarrierAccess, Form, Register, Sync
from lanewise.sim.checker.columns import RAN, REACH, READ, Columns, Queue
from lanewise.sim.checker.dependent_launch import DependentLaunch, Neighbours
from lanewise.sim.checker.epochs import WEAK, Epochs
from lanewise.sim.checker.lifetime import Lifetime
from lanewise.sim.checker.phases import Phases
from lanewise.sim.checker.races import Races
from lanewise.sim.checker.registers import Registers
from lanewise.sim.checker.release_acquire import Fences, ReleaseAcquire
from lanewise.sim.checker.reports import Reporter
from lanewise.sim.checker.sync_barriers import GridBarrier, SyncBarrier, meet
from lanewise.sim.checker.tensor_maps import TensorMaps
from lanewise.sim.checker.tensor_order import TensorOrder
from lanewise.sim.checker.vector_clocks import VectorClocks
from lanewise.sim.findings import Finding
from lanewise.sim.lanes import Lanes
from lanewise.sim.memory import Memory, Touch

_WHOLE = ("warp", "cta", "cluster")


class Checker:
    """Of one launch."""

    def __init__(
        self, columns: Columns, lanes: Lanes, memory: Memory, findings: list[Finding], neighbours: Neighbours
    ) -> None:
        self._columns = columns
        self._lanes = lanes
        self._memory = memory
        self._epochs = Epochs(columns, len(lanes.first_slot))
        self._clocks = clocks = VectorClocks(columns, lanes, self._epochs)
        self._reporter = reporter = Reporter(lanes, clocks, findings)
        self._races = Races(lanes, clocks, reporter)
        self._tensor_maps = TensorMaps(lanes, clocks, self._races, reporter)
        self._fences = Fences(lanes, clocks)
        self._release_acquire = ReleaseAcquire(lanes, clocks, self._fences)
        self._registers = Registers(lanes, memory, clocks, reporter)
        self.dependent_launch = DependentLaunch(clocks, reporter, neighbours)
        self.phases = Phases(lanes, clocks, self._fences, reporter)
        self.tensor_order = TensorOrder(lanes, clocks, reporter, self._tick)
        scopes = {sync.on for sync in columns.syncs}.intersection(_WHOLE)
        self._sync_barriers = {
            scope: SyncBarrier(scope, lanes, clocks, self._fences, reporter) for scope in sorted(scopes)
        }
        self._grid_barrier = GridBarrier(lanes, clocks)
        can_outlive = lanes.function.cluster_size > 1 or "shared" in columns.twins
        self._lifetime = Lifetime(lanes, clocks, reporter) if can_outlive else None
        self._commits = {name: np.zeros((lanes.count, q.depth), np.int32) for name, q in columns.queues.items()}
        self._undelivered: list[Touch] = []  # accesses whose barrier the model has yet to signal

    @property
    def relied_on_order(self) -> bool:
        """Whether threads were ordered because a flag or an atomic was written before it was read."""
        return self._release_acquire.has_acquired or self._races.has_observed

    def _tick(self) -> None:
        self._clocks.collect()
        if self._clocks.now < self._epochs.last_time:
            self._clocks.now += 1
        else:
            message = f"the order of no more than {self._epochs.last_time:,} operations can be checked in this launch"
            self._reporter.add("unchecked", message, (self._lanes.function.location,), "check a smaller problem")

    # Blocks

    def begin(self) -> None:
        """Once the memory has the arguments."""
        arrays = self._memory.arguments
        self._races.shadow_arguments(list(arrays.values()), {arrays[node] for node in self._columns.written})

    def start(self, slots: Array, lanes: Array) -> None:
        self._clocks.start(lanes, self._lanes.cluster_index[self._lanes.slot[lanes]])
        self._races.forget(slots)
        self._tensor_maps.start(slots)
        self.phases.start(slots)
        self._fences.start(lanes)
        self._registers.start(lanes)
        for barrier in self._sync_barriers.values():
            barrier.start(lanes)
        for commits in self._commits.values():
            commits[lanes] = 0
        if self._lifetime:
            self._lifetime.start(slots)

    def leave(self, lanes: Array, returned: Array, location: Location) -> None:
        self._tick()
        for barrier in self._sync_barriers.values():
            barrier.leave(lanes, returned)
        if self._lifetime:
            self._lifetime.leave(lanes, location)

    # Accesses

    def touch(self, touch: Touch) -> None:
        access = touch.access
        space = touch.allocation.space
        if space == "local":
            if self._columns.queues:
                self._tick()
                self._registers.touch(touch)
            return
        if isinstance(access, BarrierAccess) and touch.verb != "write":
            return  # the model says what became of it
        site = self._epochs.number(touch.op, touch.verb, access)
        if space == "global":
            self.dependent_launch.touch(touch, site)
            if access is not None and access.proxy == PROXY:
                self._tick()
                self._tensor_maps.touch(touch, site)
            if not self._races.watches(touch.allocation):
                return
        if access is not None and access.completion == "mbarrier":
            self._undelivered.append(touch)
            return
        self._tick()
        planes: Queue | Columns = (
            self._columns.queues[access.completion] if access and access.completion else self._columns
        )
        self._access(
            touch, site, self._clocks.epoch(touch.lanes, planes.reads if touch.verb == "read" else planes.writes, site)
        )

    def _access(self, touch: Touch, number: int, epochs: Array) -> None:
        site = self._epochs.sites[number]
        visit = self._races.visit(touch, site, epochs)
        self._races.check(visit)
        if site.reach > WEAK and not site.completion:
            self._release_acquire.exchange(visit, self._races.origin(touch.allocation))
        if self._lifetime:
            self._lifetime.touch(touch, number, epochs)

    # mbarriers

    def _use(self, touch: Touch) -> tuple[Array, int] | None:
        """The barriers, and the site's number."""
        self._tick()
        if (barriers := self.phases.find(touch)) is None:
            return None
        number = self._epochs.number(touch.op, touch.verb, touch.access)
        if touch.verb != "write":
            site = self._epochs.sites[number]
            epochs = self._clocks.epoch(touch.lanes, self._columns.ran, number)
            self.phases.require_made(barriers, touch.lanes, site)
            self._races.note(self._races.visit(touch, site, epochs))
            if self._lifetime and not self._undelivered:
                self._lifetime.touch(touch, number, epochs)
        return barriers, number

    def made(self, touch: Touch, live: bool) -> None:
        if use := self._use(touch):
            self.phases.make(use[0], touch.lanes, use[1], live)

    def signalled(self, touch: Touch, tx: Array, ends: Array) -> None:
        assert touch.access is not None
        if not (use := self._use(touch)):
            return
        barriers, site = use
        access = touch.access
        order = access.order
        strength = RAN
        if counted := [a for a in touch.op.attrs["form"].accesses.values() if a.completion == "mbarrier"]:
            order = ""
            strength = READ if counted[0].proxy == "generic" else RAN
            self._deliver(touch, barriers)
        elif access.completion:
            order = ""
            queue = self._columns.queues[access.completion]
            self.phases.hand_over(barriers, touch.lanes, [queue.reads.number, queue.writes.number])
            if access.completion == TENSOR_QUEUE:
                self.phases.pass_on(barriers, touch.lanes)
                self.tensor_order.committed(touch.lanes, barriers)
        self.phases.release(barriers, touch.lanes, order, REACH[access.scope], strength)
        self.phases.count(barriers, touch.lanes, site, tx, ends)

    def _deliver(self, signal: Touch, barriers: Array) -> None:
        """Each access is over with the phase of the barrier where it lands, or for a source, of one of the copy's."""
        assert signal.owners is not None
        signalled = np.zeros(self._lanes.count, np.int64)
        signalled[signal.lanes] = barriers
        at_home = signal.owners == self._lanes.slot[signal.lanes]
        signalled[signal.lanes[at_home]] = barriers[at_home]
        each = self._columns.barriers
        touches = self._undelivered
        self._undelivered = []
        for touch in touches:
            counters = signalled[touch.lanes]
            if touch.verb != "read" and touch.owners is not None and not touch.op.attrs["form"].cta_group:
                counters = touch.owners * each + counters % each
            site = self._epochs.number(touch.op, touch.verb, touch.access)
            actors = (self._clocks.cluster[touch.lanes] << self._epochs.cluster_shift) + self.phases.delivery_column(
                counters
            )
            self._access(touch, site, actors + self._epochs.make(self._clocks.now, site))

    def passed(self, touch: Touch) -> None:
        """The lanes have seen a phase's end."""
        assert touch.access is not None
        if use := self._use(touch):
            self.phases.passed(use[0], touch.lanes, use[1], touch.access.order, REACH[touch.access.scope])

    def arrived_named(self, op: Op, lanes: Array, numbers: Array, counts: Array, ends: Array) -> None:
        self._tick()
        self.phases.arrive_named(op, lanes, numbers, counts, ends)

    # Other ordering effects

    def executed(self, op: Op, lanes: Array, values: Sequence[Array]) -> None:
        """After an instruction's model. One that waits at a gate has yet to pass it."""
        form: Form = op.attrs["form"]
        if self._undelivered and not any(isinstance(access, BarrierAccess) for access in form.accesses.values()):
            message = "this declares an access that ends on an mbarrier, but its model cannot signal one"
            self._reporter.add("unchecked", message, (op.location,), "use the nv instruction for this copy")
        self._undelivered.clear()
        if self._columns.queues:
            self._tick()
            self._registers.issue(op, lanes)
        if op in self._columns.converging and self.phases.has_untold_waits[lanes].any():
            self._converge(form, lanes, values)
        for sync in form.syncs:
            self._tick()
            if sync.kind == "fence":
                self._fence(sync, lanes)
            elif sync.kind in ("commit", "drain"):
                self._queue(sync, lanes)
            elif sync.on == "grid":
                self.dependent_launch.wait(lanes) if sync.kind == "wait" else self.dependent_launch.trigger()
            elif (sync.kind, sync.on) == ("arrive", GRID_BARRIER):
                self._grid_barrier.arrive(lanes)
            elif sync.on == form.members:
                if sync.kind == "arrive":
                    members = np.broadcast_to(values[list(form.operands).index(sync.on)], lanes.shape)
                    meet(self._clocks, lanes, self._lanes.warp[lanes], members)
            elif sync.on in _WHOLE and sync.kind == "arrive":
                self._sync_barriers[sync.on].arrive(sync, lanes, op.location, waits=form.until is not None)
            elif sync.kind == "wait" and not form.until and not form.polls:
                message = "this declares a wait, but its model cannot hold a thread back"
                self._reporter.add("unchecked", message, (op.location,), "use the nv instruction for this barrier")

    def _converge(self, form: Form, lanes: Array, values: Sequence[Array]) -> None:
        """Lanes that execute a shuffle, a vote or the like order no memory, but have all got past their waits."""
        self.phases.has_untold_waits[lanes] = False
        if form.members and not any(sync.on == form.members for sync in form.syncs):  # which tells that and more
            self._tick()
            members = values[list(form.operands).index(form.members)]
            meet(self._clocks, lanes, self._lanes.warp[lanes], np.broadcast_to(members, lanes.shape), RAN)

    def released(self, op: Op, lanes: Array) -> None:
        """The lanes have passed an instruction's gate."""
        form: Form = op.attrs["form"]
        self._tick()
        for sync in form.syncs:
            if sync.kind == "wait" and sync.on in _WHOLE:
                self._sync_barriers[sync.on].wait(sync, lanes, op.location, arrived=len(form.syncs) > 1)
            elif (sync.kind, sync.on) == ("wait", GRID_BARRIER):
                self._grid_barrier.wait(lanes)
            elif sync.kind == "wait" and isinstance(form.operands.get(sync.on), Register):
                self.phases.pass_named(lanes)

    def _fence(self, sync: Sync, lanes: Array) -> None:
        proxy, _, space = sync.on.partition(".")
        if not sync.on:
            self._fences.fence(sync, lanes)
        elif sync.on == "mbarrier_init":
            self.phases.publish(lanes)
        elif sync.on == PROXY:
            self._clocks.fence_proxy(lanes, [PROXY] * (sync.order == "release"))
        elif space == "local":
            self._registers.fence(lanes)
        elif proxy == "async" and (spaces := [x for x in self._columns.twins if x != PROXY and space in ("", x)]):
            self._clocks.fence_proxy(lanes, spaces)
            self._races.fenced(lanes, space)

    def _queue(self, sync: Sync, lanes: Array) -> None:
        if (queue := self._columns.queues.get(sync.on)) is None:
            return
        commits = self._commits[sync.on]  # the times of each lane's commits, the newest first
        own = self._clocks.own
        if sync.kind == "commit":
            commits[lanes, 1:] = commits[lanes, :-1]
            commits[lanes, 0] = self._clocks.now
            return
        for plane in {queue.reads} if sync.reads_only else {queue.reads, queue.writes}:
            own[lanes, plane.number] = np.maximum(own[lanes, plane.number], commits[lanes, sync.pending])
