"""Blackwell's tensor memory: the `TensorMemory` protocol of `isa/machine.py`.

Each block has all 512 columns to itself. Allocations are made from the top, so a kernel cannot rely on address 0.
"""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.source import Location
from lanewise.isa.machine import Area
from lanewise.isa.nvidia.tcgen05_operands import BAND, COLUMNS, LANES, WARP
from lanewise.sim.findings import Finding
from lanewise.sim.lanes import Lanes

if TYPE_CHECKING:
    from lanewise.sim.machine import Machine

_POISON = 0xFFFFFFFF


class _Block:
    def __init__(self) -> None:
        self.words = np.empty((LANES, COLUMNS), np.uint32)
        self.written = np.zeros((LANES // BAND, COLUMNS), bool)
        self.taken = np.zeros(COLUMNS, bool)
        self.allocations: dict[int, tuple[int, Location]] = {}  # the columns and the line, by the first column
        self.largest = COLUMNS
        self.may_allocate = True


class Blocks:
    """The tensor memory of the resident blocks, by their slots."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self.at: dict[int, _Block] = defaultdict(_Block)
        self.managed = np.zeros(lanes.slots, np.int64)  # the instructions that a pair must execute together
        self._reported: set[Location] = set()

    def unfreed(self) -> list[Finding]:
        """Forget the blocks that have ended, and report what they still held."""
        if not self.at:
            return []
        running = self._lanes.running.reshape(self._lanes.slots, -1)
        found = []
        for slot in [slot for slot in self.at if not running[slot].any()]:
            for columns, location in self.at.pop(slot).allocations.values():
                message = f"{self._lanes.describe_slot(slot)} ends without freeing {columns} columns of tensor memory"
                fix = "call nv.tcgen05_dealloc on every path, or allocate in a `with lw.tensor_memory(...)`"
                if location not in self._reported:
                    self._reported.add(location)
                    found.append(Finding("lifetime", message, self._lanes.function.name, (location,), fix))
        return found


class TensorMemory:
    """As the lanes that are executing an instruction see it."""

    def __init__(self, machine: Machine, blocks: Blocks) -> None:
        self._machine = machine
        self._blocks = blocks
        self._lanes = machine.lanes
        self._active = machine.active
        self._order = machine.checker.tensor_order if machine.checker else None

    def _report(self, row: int, kind: str, message: str) -> None:
        self._machine.among([row]).report(kind, message)

    def _slot(self, row: int, half: int | None = None) -> int:
        slot = int(self._lanes.slot[self._active[row]])
        return slot if half is None else slot // 2 * 2 + half

    def _note(self, row: int, area: Area, writes: bool) -> None:
        self._machine.memory.changes += writes
        if self._order:
            self._order.access(self._machine.op, int(self._active[row]), self._slot(row, area.half), area, writes)

    def first_lane(self, row: int) -> int:
        return int(self._lanes.thread[self._active[row]]) // WARP * WARP % LANES

    # Allocations

    def _manage(self, row: int) -> _Block:
        self._blocks.managed[self._slot(row)] += 1
        self._machine.memory.changes += 1
        return self._blocks.at[self._slot(row)]

    def peer_has_kept_up(self) -> Any:
        slots = self._lanes.slot[self._active]
        managed = self._blocks.managed
        if self._lanes.function.cluster_size % 2:
            return np.zeros(len(slots), bool)
        return managed[slots ^ 1] >= managed[slots]

    def allocate(self, row: int, columns: int) -> int:
        block = self._manage(row)
        if not block.may_allocate:
            self._report(row, "lifetime", "this block has given up its permit to allocate tensor memory")
        elif columns > block.largest:
            message = f"an allocation of {columns} columns follows one of {block.largest}, but they may not grow"
            self._report(row, "lifetime", message)
        free = np.flatnonzero(~block.taken.reshape(-1, columns).any(axis=1))
        if not len(free):
            message = f"this waits for {columns} columns, but its own block holds {block.taken.sum()} of the {COLUMNS}"
            self._report(row, "deadlock", message)
        start = int(free[-1]) * columns if len(free) else 0
        span = slice(start, start + columns)
        block.words[:, span] = _POISON
        block.written[:, span] = False
        block.taken[span] = True
        block.allocations[start] = (columns, self._machine.op.location)
        block.largest = columns
        self._note(row, Area("alloc", np.arange(LANES), start, columns), writes=True)
        return start

    def free(self, row: int, address: int, columns: int) -> None:
        block = self._manage(row)
        held, _ = block.allocations.pop(address, (0, None))
        if held != columns:
            found = f"the allocation there has {held}" if held else "no allocation starts there"
            self._report(row, "lifetime", f"this frees {columns} columns of tensor memory at {address:#x}, but {found}")
        if held:
            self._note(row, Area("dealloc", np.arange(LANES), address, held), writes=True)
            block.taken[address : address + held] = False

    def relinquish(self, row: int) -> None:
        self._manage(row).may_allocate = False

    # Accesses

    def _reach(self, row: int, area: Area) -> _Block | None:
        block = self._blocks.at[self._slot(row, area.half)]
        first = area.lanes[0]
        last = area.lanes[-1]
        if last >= LANES or area.span.stop > COLUMNS:
            self._report(row, "out-of-bounds", f"{area} leave the {LANES} lanes and {COLUMNS} columns that there are")
        elif first % BAND:
            self._report(row, "misaligned", f"the first lane must be a multiple of {BAND}; found {first}")
        elif not block.taken[area.span].all():
            kind = "out-of-bounds" if block.allocations else "lifetime"
            self._report(row, kind, f"{self._lanes.describe_slot(self._slot(row, area.half))} does not hold {area}")
        else:
            return block
        return None

    def read(self, row: int, area: Area) -> Array:
        if (block := self._reach(row, area)) is None:
            return np.zeros((len(area.lanes), area.columns), np.uint32)
        self._note(row, area, writes=False)
        if not block.written[area.lanes[::BAND] // BAND, area.span].all():
            self._report(row, "uninitialized", f"{area} are read before something is written to all of them")
        return block.words[area.lanes, area.span]

    def write(self, row: int, area: Area, words: Array) -> None:
        if block := self._reach(row, area):
            self._note(row, area, writes=True)
            block.words[area.lanes, area.span] = words
            block.written[area.lanes[::BAND] // BAND, area.span] = True

    def wait(self, operation: str) -> None:
        if self._order:
            self._order.wait(self._active, operation)

    def fence(self, when: str) -> None:
        if self._order:
            self._order.fence(self._active, is_before=when == "before_thread_sync")
