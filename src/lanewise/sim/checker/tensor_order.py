"""The order of accesses to tensor memory, which has rules of its own.

    a load or a store     is over at its warp's tcgen05.wait, and other threads can learn that after a fence::before
    an MMA or a copy      is over when a phase ends that a later commit of its thread arrives in
    either                is known to a later access only from that thread's last fence::after

An MMA also follows a copy, or an MMA of its own shape and accumulator, that is merely ordered before it. Any
synchronisation carries all this, even a relaxed one. Accesses are rectangles, and a block has few different ones.
"""

from __future__ import annotations

import bisect
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from lanewise.ir.nodes import Array, Op
from lanewise.isa.machine import Area
from lanewise.isa.nvidia.tcgen05_operands import BAND, WARP
from lanewise.sim.checker.reports import Reporter, line_of
from lanewise.sim.checker.vector_clocks import VectorClocks
from lanewise.sim.lanes import Lanes

_NEVER = np.iinfo(np.int32).max
_COMMITTED = ("mma", "cp")
_AWAITED = ("ld", "st")  # any other operation is over at once
_BEFORE, _AFTER = (f'nv.tcgen05_fence(when="{side}_thread_sync")' for side in ("before", "after"))


@dataclass(eq=False, slots=True)
class _Use:
    op: Op
    area: Area
    bands: int  # a mask
    writes: bool
    lanes: Array  # that issue it
    time: int
    released: Array  # for each of them, the time from which a synchronisation tells of it
    is_awaited: bool = False
    is_superseded: bool = False

    def meets(self, other: _Use) -> bool:
        mine = self.area
        theirs = other.area
        return bool(self.bands & other.bands) and -mine.columns < mine.column - theirs.column < theirs.columns

    def covers(self, other: _Use) -> bool:
        mine = self.area
        theirs = other.area
        return not other.bands & ~self.bands and 0 <= theirs.column - mine.column <= mine.columns - theirs.columns

    def repeats(self, other: _Use) -> bool:
        return self.op is other.op and self.lanes[0] == other.lanes[0] and self.area.chain == other.area.chain

    def follows(self, other: _Use) -> bool:
        """Whether the two form a pipeline."""
        return self.area.operation == "mma" and (other.area.operation == "cp" or self.area.chain == other.area.chain)


class TensorOrder:
    def __init__(self, lanes: Lanes, clocks: VectorClocks, reporter: Reporter, tick: Callable[[], None]) -> None:
        self._lanes = lanes
        self._clocks = clocks
        self._reporter = reporter
        self._tick = tick
        self._uses: dict[int, list[_Use]] = defaultdict(list)  # by the slot whose memory it is
        self._unreleased: dict[int, list[_Use]] = defaultdict(list)  # by the warp that issues them
        self._commits: dict[int, dict[int, list[int]]] = defaultdict(dict)  # the times, by lane and by phase column

    @functools.cached_property
    def _fenced(self) -> Array:
        """Each lane's row at its last fence::after. One that an earlier block has left knows of no access to come."""
        return self._clocks.holder(self._lanes.count)

    def _pending(self, lanes: Array) -> list[list[_Use]]:
        return [self._unreleased[warp] for warp in np.unique(self._lanes.warp[lanes]).tolist()]

    def wait(self, lanes: Array, operation: str) -> None:
        for uses in self._pending(lanes):
            for use in uses:
                use.is_awaited |= use.area.operation == operation

    def fence(self, lanes: Array, is_before: bool) -> None:
        self._tick()
        if not is_before:
            self._fenced[lanes] = self._clocks.row[lanes]
            return
        times = np.full(self._lanes.count, _NEVER)
        times[lanes] = self._clocks.now
        for uses in self._pending(lanes):
            for use in uses:
                if use.is_awaited or use.area.operation in _COMMITTED:
                    use.released = np.minimum(use.released, times[use.lanes])
            uses[:] = [use for use in uses if use.released.max() == _NEVER]

    def committed(self, lanes: Array, barriers: Array) -> None:
        columns = self._clocks.columns
        phases = columns.phases + barriers % (columns.barriers * columns.function.cluster_size)
        for lane, column in zip(lanes.tolist(), phases.tolist(), strict=True):
            self._commits[lane].setdefault(column, []).append(self._clocks.now)

    def access(self, op: Op, lane: int, slot: int, area: Area, writes: bool) -> None:
        """`lane` is the thread that issues it, or the first of the warp."""
        self._tick()
        lanes = lane + np.arange(WARP if area.operation in (*_AWAITED, "dealloc") else 1)
        now = self._clocks.now
        is_async = area.operation in _COMMITTED + _AWAITED
        bands = sum(1 << first // BAND for first in area.lanes[::BAND].tolist())
        use = _Use(op, area, bands, writes, lanes, now, np.full(len(lanes), _NEVER if is_async else now))
        kept = []
        for other in self._uses[slot]:
            if use.meets(other):
                if (writes or other.writes) and area.operation != "alloc":
                    self._hold(other, use)
                if not is_async or (use.covers(other) and (writes or (not other.writes and use.repeats(other)))):
                    other.is_superseded = True
                    continue
            kept.append(other)
        self._uses[slot] = kept if area.operation == "dealloc" else [*kept, use]
        if is_async:
            pending = self._unreleased[int(self._lanes.warp[lane])]
            pending[:] = [*(other for other in pending if not other.is_superseded), use]

    def _reached(self, use: _Use, times: Array, later: _Use, rows: Array) -> bool:
        """Whether the rows know that the use's threads got as far as `times`. Those of `later` need not be told."""
        clocks = self._clocks
        others = (use.lanes < later.lanes[0]) | (use.lanes > later.lanes[-1])
        columns = clocks.columns.owned[clocks.rank[use.lanes[others]], clocks.columns.ran.number]
        return bool((clocks.table[rows[:, None], columns] >= times[others]).all())

    def _is_known(self, use: _Use, later: _Use, rows: Array) -> bool:
        if use.area.operation not in _COMMITTED:
            is_over = use.is_awaited or use.area.operation not in _AWAITED
            return is_over and self._reached(use, use.released, later, rows)
        if later.follows(use) and self._reached(use, use.released, later, rows):
            return True
        seen = np.zeros(len(rows), bool)
        for column, times in self._commits[int(use.lanes[0])].items():
            if (first := bisect.bisect(times, use.time)) < len(times):
                seen |= self._clocks.table[rows, column] >= times[first]
        return bool(seen.all())

    def _hold(self, use: _Use, later: _Use) -> None:
        operation = use.area.operation
        rows = self._clocks.row[later.lanes]
        needs_fence = operation != "alloc" and later.area.operation != "dealloc"
        if self._is_known(use, later, self._fenced[later.lanes] if needs_fence else rows):
            return
        if self._is_known(use, later, rows):
            kind = "missing-fence"
            missing = "no tcgen05 fence follows the synchronisation between them"
            fix = f"call {_AFTER} after the wait or the barrier, in the threads that make the second access"
        elif operation in _AWAITED and not use.is_awaited:
            kind = "in-flight"
            missing = f"no wait for the tcgen05.{operation} comes between them"
            fix = f'call nv.tcgen05_wait("{operation}") after the first'
        elif operation in _COMMITTED and not later.follows(use):
            kind = "in-flight"
            missing = "no wait for a commit of the first comes between them"
            fix = f"have its thread call nv.tcgen05_commit(barrier); wait for that barrier, and call {_AFTER}"
        elif self._reached(use, np.full(len(use.lanes), use.time), later, rows):
            kind = "missing-fence"
            missing = "no tcgen05 fence comes before the synchronisation between them"
            fix = f"call {_BEFORE} in every thread that makes the first access, after its wait and before the barrier"
        else:
            kind = "race"
            missing = "no barrier comes between them"
            fix = f"put {_BEFORE}, a barrier and {_AFTER} between them; one thread alone issues an MMA or a copy"
        first, second = (
            f"a tcgen05.{x.area.operation} of {self._reporter.thread(int(x.lanes[0]))} "
            f"{'writes' if x.writes else 'reads'} {x.area} ({line_of(x.op.location)})"
            for x in (use, later)
        )
        self._reporter.add(kind, f"{first} and {second}, but {missing}", (use.op.location, later.op.location), fix)
