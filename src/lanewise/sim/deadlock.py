"""Says who waits for what, when no thread can go on."""

from __future__ import annotations

import math

import numpy as np

from lanewise.ir.nodes import Array, Op
from lanewise.ir.source import Location
from lanewise.isa.nvidia.grid import GRID_BARRIER
from lanewise.isa.nvidia.mbarrier import State
from lanewise.isa.record import BarrierAccess, Register
from lanewise.sim.checker.core import Checker
from lanewise.sim.checker.keys import distinct
from lanewise.sim.findings import Finding
from lanewise.sim.lanes import Registers
from lanewise.sim.machine import Machine
from lanewise.sim.memory import Touch, gather


class Deadlock:
    def __init__(self, machine: Machine, registers: Registers, checker: Checker | None) -> None:
        self._machine = machine
        self._lanes = machine.lanes
        self._registers = registers
        self._checker = checker
        self._parts: list[str] = []
        self._places: list[Location] = []
        self._signals: list[Location] = []
        self._fixes: list[str] = []

    def at_gate(self, op: Op, lanes: Array) -> None:
        form = op.attrs["form"]
        lane = int(lanes[0])
        everyone = self._lanes
        wait = next((sync for sync in form.syncs if sync.kind == "wait"), None)
        if form.members and wait and wait.on == "cta":
            reason = "on the block's barrier, which counts a wave when all of its running lanes are at the same one"
        elif form.members:
            reason = "for the other lanes in its mask of members"
        elif wait and isinstance(form.operands.get(wait.on), Register):
            number, count = (int(self._registers.read(node, lanes[:1])[0]) for node in op.operands)
            reason = f"on barrier {number}, which has {everyone.named_arrivals(lane, number)} of {count} arrivals"
        elif wait and wait.on == GRID_BARRIER:
            arrived = everyone.blocks_arrived(lanes[:1])[0]
            reason = f"on the grid's barrier, which {arrived} of its {math.prod(everyone.grid)} blocks have reached"
            self._fixes.append("have thread 0 of every block pass each lw.grid.sync(), even with no work to do")
        elif wait and (tally := everyone.tally(wait.on, lane))[0] < tally[1]:
            scope = "block" if wait.on == "cta" else wait.on
            reason = f"on the {scope}'s barrier, which {tally[0]} of its {tally[1]} running threads have reached"
        elif wanted := self._machine.pool.shortfall(lane):
            reason = f"for {wanted[0]} registers, and the block has {wanted[1]} to spare"
            self._fixes.append('have the other warpgroups give up as many with action="dec", or ask for fewer')
        elif form.until and form.cta_group:
            reason = "for a warp of the other block of its pair to execute this too"
        else:
            reason = f"for all {form.together} threads that execute this together"
        self._add(op.location, lanes, "wait", reason)

    def behind_their_warp(self, op: Op, lanes: Array) -> None:
        self._add(op.location, lanes, "wait", "for the rest of the warp, since this barrier counts whole warps")
        self._fixes.append("have every running thread of the warp arrive, or use an mbarrier, which counts threads")

    def in_loop(self, loop: Op, lanes: Array) -> None:
        touch = self._machine.last_poll(lanes[:1], loop)
        if touch is None:
            self._add(loop.location, lanes, "spin", "")
            return
        element = touch.allocation.element(int(touch.offsets[0]))
        octets = gather(touch.allocation.data, touch.places, touch.nbytes)
        if isinstance(touch.access, BarrierAccess):
            self._add(loop.location, lanes, "wait", f"on {element}, {self._phase(touch, octets)}")
        else:
            value = int.from_bytes(octets.tobytes(), "little", signed=True)
            self._add(loop.location, lanes, "spin", f"on {element}, which stays {value}")

    def behind_their_wave(self, lanes: Array) -> None:
        who = self._lanes.describe(lanes[0]) + f" and {len(lanes) - 1} more" * (len(lanes) > 1)
        self._parts.append(f"{who} cannot go past such a loop while another lane of the wave is in it")
        self._fixes.append("a wave's lanes run in step: let one lane wait for them all, and only for another wave")

    def _phase(self, touch: Touch, octets: Array) -> str:
        state = State(*map(int, State.unpack(octets.view(np.int64)[0, 0])))
        arrivals = f"{state.expected - state.pending} of {state.expected} arrivals"
        text = f"whose open phase has parity {state.phase} and {arrivals}"
        if state.tx:
            self._fixes.append("expect exactly the bytes that are copied; a box counts whole, even where it overhangs")
        elif state.pending == state.expected:
            self._fixes.append("if the phase was meant to be over, check the parity: use u of a barrier has u % 2")
        if self._checker is None or (barriers := self._checker.phases.find(touch)) is None:
            return text
        phases = self._checker.phases
        barrier = int(barriers[0])
        if site := phases.last_signal(barrier):
            self._signals.append(site.location)
        if phases.expected[barrier] or phases.delivered[barrier]:
            text += f", with {phases.expected[barrier]} bytes expected and {phases.delivered[barrier]} delivered"
        ended = int(phases.phase[barrier])
        return text + (f", after {ended} complete phase{'s' * (ended > 1)}" if ended else "")

    def _add(self, location: Location, lanes: Array, verb: str, reason: str) -> None:
        blocks = len(distinct(self._lanes.slot[lanes])[0])
        others = f" and {len(lanes) - 1} more" * (len(lanes) > 1) + f" in {blocks} blocks" * (blocks > 1)
        who = f"{self._lanes.describe(lanes[0])}{others} {verb}{'s' * (len(lanes) == 1)}"
        self._parts.append(f"{who} at line {location.user.line} {reason}".rstrip())
        self._places.append(location)

    def finding(self, unstarted: int) -> Finding:
        """Its lines are those of the waits, and then those of the last signals on the mbarriers that they await."""
        function = self._lanes.function
        parts = self._parts
        if unstarted:
            capacity = f"{function.target.name} holds {self._lanes.slots} at once"
            parts = [*parts, f"{unstarted} more of the grid's blocks cannot start, since {capacity}"]
        message = "no thread can go on:" + ("\n  - " if len(parts) > 1 else " ") + "\n  - ".join(parts)
        places = tuple(dict.fromkeys([*self._places, *self._signals]))
        return Finding("deadlock", message, function.name, places, "; ".join(dict.fromkeys(self._fixes)))
