"""Runs a launch: keeps blocks resident, moves groups of lanes through the program, and notices when they are stuck.

Work goes in rounds. Within one, the lowest program block that has lanes runs next. Lanes that must wait, at a gate or
at the back edge of a polling loop, are parked until the next round. If rounds repeat while no memory and no loop
variable changes, and no further block can start, that is a deadlock.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from lanewise.ir.nodes import Array, Dim3, Function, Node, Op
from lanewise.ir.source import Location
from lanewise.sim.attendance import Attendance
from lanewise.sim.cells import to_bytes
from lanewise.sim.checker.core import Checker
from lanewise.sim.checker.dependent_launch import Neighbours
from lanewise.sim.costs import Costs, Ledger
from lanewise.sim.deadlock import Deadlock
from lanewise.sim.endless import Endless
from lanewise.sim.findings import Finding
from lanewise.sim.lanes import Lanes, Registers, join, merged
from lanewise.sim.machine import Machine
from lanewise.sim.memory import HostArray, Memory
from lanewise.sim.operations import Operations
from lanewise.sim.program import Block, Program
from lanewise.sim.residency import resident_blocks
from lanewise.sim.turns import MOST_SIGNALLERS, Order, other_orders

DEFAULT_MAX_STEPS = 250_000
_TRIPS_PER_TURN = 256  # after which a loop lets the other lanes run
_REPEATS = 3  # a value read just before the last change can take this many rounds to show

_SETUP_WORK = 40
_LANES_PER_WORK = 2048  # on which an operation takes twice as long as on one

_ALONE = Neighbours()

Progress = Callable[[int, int, int], None]  # blocks finished, blocks in all, loop trips so far


class _Stop(Exception):
    pass


class Simulation:
    """One launch. `findings` fills as it runs.

    With an `order` it is one of the further runs of `turns.py`, which prints nothing.
    """

    def __init__(
        self,
        function: Function,
        program: Program,
        grid: Dim3,
        seed: int,
        max_steps: int,
        *,
        races: bool = True,
        neighbours: Neighbours = _ALONE,
        registers: Callable[[], int | None] = lambda: None,
        order: Order | None = None,
        costs: Ledger | None = None,
    ) -> None:
        self.findings: list[Finding] = []
        self._function = function
        self._program = program
        self._max_steps = max_steps
        self._random = np.random.default_rng(seed) if seed else None
        self._clusters = math.prod(grid) // function.cluster_size
        self._started = 0
        blocks, self._is_residency_unknown = resident_blocks(function, program, math.prod(grid), registers)
        slots = min(self._clusters, max(blocks // function.cluster_size, 1)) * function.cluster_size
        self._lanes = Lanes(function, grid, slots, program.gatherings)
        self._registers = Registers(self._lanes.count)
        self._memory = Memory(function, self._lanes, self._report)
        self._memory.compares_writes = program.has_open_loops
        self.checker = Checker(program.columns, self._lanes, self._memory, self.findings, neighbours) if races else None
        self._costs = None if costs is None else Costs(self._lanes, costs)
        self._memory.watchers += [watcher.touch for watcher in (self.checker, self._costs) if watcher]
        self._machine = Machine(self._lanes, self._memory, self._report, self.checker)
        self._returns = {op: number for number, op in enumerate(program.returns, 1)}
        self._returned = np.zeros(self._lanes.count, np.int64)  # the number of the return that each lane has taken
        self._attendance = Attendance(self._lanes, self.findings.append)
        self._operations = Operations(self._machine, self._report, self._attendance, prints=order is None)
        self._turns = order and order.turns(self._lanes)
        self._signallers = np.zeros(0, np.int64)  # the threads with atomic writes, until there are too many
        self.work = float(_SETUP_WORK)  # in operations on a few lanes. Unlike time, it is the same on any machine.
        self._endless = Endless(max_steps)
        self._ready: dict[int, Array] = {}
        self._parked: dict[int, Array] = {}
        self._held: dict[int, Array] = {}  # behind lanes of their wave that are still in a polling loop
        self._steps = np.zeros(self._lanes.count, np.int64)
        self._trips = self._turn_began = 0  # of all loops; a group of lanes that goes round together counts once
        self._advances = 0  # signs of progress other than a change to memory
        self._finished = 0  # threads
        self._progress: Progress = lambda *_: None
        self._location = function.location
        self._reported: set[tuple[str, Location]] = set()

    def _report(self, kind: str, message: str, lane: int) -> None:
        if (kind, self._location) not in self._reported:
            self._reported.add((kind, self._location))
            self.findings.append(
                Finding(kind, f"{message} ({self._lanes.describe(lane)})", self._function.name, (self._location,))
            )

    def run(self, arguments: Sequence[HostArray | float], progress: Progress) -> None:
        self._progress = progress
        everyone = np.arange(self._lanes.count)
        with np.errstate(all="ignore"):
            for node, given in zip(self._function.parameters, arguments, strict=True):
                value = (
                    self._memory.argument(node, given)
                    if isinstance(given, HostArray)
                    else np.array([given], node.dtype.numpy)
                )
                self._registers.write(node, everyone, value)
            if self.checker:
                self.checker.begin()
            try:
                self._rounds()
            except _Stop:
                return
        if self.checker:
            self.checker.dependent_launch.finish()

    def other_orders(self) -> Iterator[Order]:
        """In which to run the launch again, once this run has found nothing."""
        if self.checker and not self.findings:
            is_lucky = self.checker.relied_on_order
            yield from other_orders(self._program, self._lanes, self._signallers, is_lucky, self.work)

    def _show_progress(self) -> None:
        blocks = self._clusters * self._function.cluster_size
        self._progress(self._finished // self._function.threads, blocks, self._trips)

    def _rounds(self) -> None:
        last_change = (0, 0)
        repeats = Counter[Hashable]()
        while self._ready or self._start_blocks():
            finished = self._finished
            while self._ready:
                pc = min(self._ready)
                self._run_block(pc, self._ready.pop(pc))
            self._show_progress()
            # Whole waves are fastest, but a lane that is still here may be waiting for a block that has yet to start.
            if self._program.may_await_other_blocks and self._finished > finished:
                self._start_blocks()
            self._advances += bool(self._turns and self._turns.held)
            if (change := (self._memory.changes, self._advances)) != last_change:
                last_change = change
                repeats.clear()
            state = tuple((pc, hash(lanes.tobytes())) for pc, lanes in sorted(self._parked.items()))
            repeats[state] += 1
            if repeats[state] > _REPEATS and self._parked and not self._start_blocks():
                self._deadlock()
            self._ready = self._ready | self._parked
            self._parked = {}
            while self._held:
                join(self._ready, *self._held.popitem())
            if self._turns and self._turns.held:
                self._turns.end_round(self._ready)

    def _start_blocks(self) -> bool:
        size = self._function.cluster_size
        self._attendance.close(free := self._lanes.free_slots())
        slots = free[: (self._clusters - self._started) * size]
        clusters = np.arange(self._started, self._started + len(slots) // size)
        if self._turns and self._turns.starts_backwards and not self._program.may_await_other_blocks:
            clusters = self._clusters - 1 - clusters  # blocks that wait may rely on the earlier ones having started
        if len(slots):
            self._started += len(clusters)
            self._advances += 1
            self._machine.forget_copies()
            self._memory.reset_shared(slots)
            lanes = self._lanes.start(slots, clusters if self._random is None else self._random.permutation(clusters))
            self._steps[lanes] = self._returned[lanes] = 0
            self._machine.pool.start(slots, lanes)
            if self.checker:
                self.checker.start(slots, lanes)
            self._ready[0] = lanes
        return bool(len(slots))

    def _pass_gate(self, pc: int, block: Block, lanes: Array) -> Array:
        assert block.gate is not None
        kind, op = block.gate
        if pc in self._parked:
            lanes = merged(lanes, self._parked.pop(pc))
        self._machine.active = lanes
        self._location = op.location
        form = op.attrs["form"]
        if kind == "members" and form.gathers:
            may_go = self._lanes.gather(form.gathers, lanes)
        elif kind == "members" and form.together:
            may_go = self._machine.assembled(form.together)
        elif kind == "members":
            members = op.operands[list(form.operands).index(form.members)]
            may_go = self._machine.converged(self._registers.read(members, lanes))
        else:
            may_go = self._machine.call(op, form.until, [self._registers.read(node, lanes) for node in op.operands])
        if not may_go.all():
            self._parked[pc], lanes = lanes[~may_go], lanes[may_go]
        if self.checker and kind == "until" and len(lanes):
            self.checker.released(op, lanes)
        return lanes

    def _keep_in_step(self, pc: int, lanes: Array) -> Array:
        loops = [loop for loop in self._program.in_step if loop.stop <= pc]
        behind = [others for at, others in self._parked.items() if any(at in loop for loop in loops)]
        if not behind:
            return lanes
        is_held = np.isin(self._lanes.warp[lanes], self._lanes.warp[np.concatenate(behind)])
        join(self._held, pc, lanes[is_held])
        going: Array = lanes[~is_held]
        return going

    def _run_block(self, pc: int, lanes: Array) -> None:
        block = self._program.blocks[pc]
        if self._program.in_step and not len(lanes := self._keep_in_step(pc, lanes)):
            return
        if block.gate and not len(lanes := self._pass_gate(pc, block, lanes)):
            return
        if self._turns and (block.signals or block.looks):
            for going in filter(len, self._turns.admit(pc, block, lanes)):
                self._execute(pc, block, going)
            return
        if block.signals and len(self._signallers) <= MOST_SIGNALLERS:
            self._signallers = np.union1d(self._signallers, self._lanes.grid_ranks(lanes))
        self._execute(pc, block, lanes)

    def _execute(self, pc: int, block: Block, lanes: Array) -> None:
        registers = self._registers
        self.work += (1 + len(block.ops)) * (1 + len(lanes) / _LANES_PER_WORK)
        self._machine.active = lanes
        values = {node: registers.read(node, lanes) for node in block.inputs}
        for op in block.ops:
            self._location = op.location
            if op in block.tests:
                self._endless.compared(block.tests[op], op, *(values[node] for node in op.operands))
            result = self._operations.execute(op, [values[node] for node in op.operands])
            if op.results:
                values.update(zip(op.results, result if len(op.results) > 1 else (result,), strict=True))
            for node in block.expired[op]:
                del values[node]
        for node in block.outputs:
            registers.write(node, lanes, values[node])
        self._endless.ran(block)
        self._leave(pc, block.end, lanes, values)

    def _leave(self, pc: int, end: Op | None, lanes: Array, values: dict[Node, Array]) -> None:
        program = self._program
        if end is None and pc + 1 == len(program.blocks):
            self._lanes.exit(lanes)
            self.findings += self._machine.tensor_blocks.unfreed()
            if self.checker:
                returned = self._returned[lanes]
                last = list(self._returns)[returned[-1] - 1].location if returned[-1] else self._function.location
                self.checker.leave(lanes, returned > 0, last)
            self._finished += len(lanes)
            self._advances += 1
        elif end is None:
            join(self._ready, pc + 1, lanes)
        elif end.kind == "if":
            taken = values[end.operands[0]]
            if self._costs:
                self._costs.branch(end, lanes, taken)
            if taken.all() or not taken.any():
                join(self._ready, pc + 1 if taken[0] else program.otherwise[end], lanes)
            else:
                join(self._ready, pc + 1, lanes[taken])
                join(self._ready, program.otherwise[end], lanes[~taken])
        else:
            label = end.attrs.get("label", end)
            passed = [values[node] for node in end.operands]
            if end in self._returns:
                self._returned[lanes] = self._returns[end]
            for loop in program.loops_left[end]:
                self._endless.progressed(loop)
            waits = end.kind == "exit" and label.kind == "loop" and self._back_edge(label, lanes, passed)
            for node, value in zip(label.results, passed, strict=True):
                self._registers.write(node, lanes, value)
            join(self._parked if waits else self._ready, program.targets[label], lanes)

    def _back_edge(self, loop: Op, lanes: Array, passed: list[Array]) -> bool:
        """Count a trip, and say whether the lanes should let others run first."""
        self._trips += 1
        self._steps[lanes] += 1
        if self._trips > self._max_steps and (steps := self._steps[lanes]).max() > self._max_steps:
            self._location = loop.location
            message = f"loops have made {self._max_steps:,} trips; if they do end, raise max_steps in lw.simulate"
            self._report("step-limit", message, lanes[steps.argmax()])
            raise _Stop
        if self._endless.has_stalled(loop):
            self._location = loop.location
            message = "this loop shows no sign of ending; if it does end, raise max_steps in lw.simulate"
            self._report("step-limit", message, lanes[0])
            raise _Stop
        if self._trips % _TRIPS_PER_TURN == 0:
            self._show_progress()
        if loop in self._program.delays:
            return False
        changed = loop.attrs["counted"] or any(
            (to_bytes(self._registers.read(node, lanes)) != to_bytes(value)).any()
            for node, value in zip(loop.results, passed, strict=True)
        )
        self._advances += changed
        if changed and loop not in self._program.polling and self._trips - self._turn_began < _TRIPS_PER_TURN:
            return False
        self._turn_began = self._trips
        return True

    def _deadlock(self) -> None:
        heads = {pc: op for op, pc in self._program.targets.items() if op.kind == "loop"}
        deadlock = Deadlock(self._machine, self._registers, self.checker)
        for pc, lanes in sorted(self._parked.items()):
            gate = self._program.blocks[pc].gate
            if gate and gate[0] == "members" and gate[1].attrs["form"].gathers:
                deadlock.behind_their_warp(gate[1], lanes)
            elif gate:
                deadlock.at_gate(gate[1], lanes)
            else:
                deadlock.in_loop(heads[pc], lanes)
        if self._held:
            deadlock.behind_their_wave(np.concatenate(list(self._held.values())))
        finding = deadlock.finding(unstarted := (self._clusters - self._started) * self._function.cluster_size)
        if unstarted and self._is_residency_unknown:
            message = f"with no compiler to count its registers, it may use the most; and then {finding.message}"
            finding = replace(
                finding, kind="unchecked", message=message, fix="give @lw.kernel min_blocks or max_registers"
            )
        self.findings.append(finding)
        raise _Stop
