"""The hardware that instruction models act on: the `Machine` protocol of `isa/machine.py`."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from copy import copy as shallow_copy
from typing import Any, NamedTuple

import numpy as np

from lanewise.ir.nodes import Array, Op
from lanewise.ir.targets import Target
from lanewise.isa.nvidia.grid import GRID_BARRIER
from lanewise.isa.record import Access
from lanewise.isa.record import Memory as MemoryOperand
from lanewise.sim.cells import Cells, in_turns
from lanewise.sim.checker.core import Checker
from lanewise.sim.lanes import Lanes
from lanewise.sim.memory import Memory, Report, Span, Touch
from lanewise.sim.pool import RegisterPool
from lanewise.sim.tensor_memory import Blocks, TensorMemory


class _Copy(NamedTuple):
    """Asynchronous writes that have been started."""

    lanes: Array
    groups: Array  # of each lane's commit groups, the one that it belongs to
    span: Span
    octets: Array

    def only(self, rows: Array) -> _Copy:
        return _Copy(
            self.lanes[rows], self.groups[rows], self.span._replace(places=self.span.places[rows]), self.octets[rows]
        )


class Machine:
    """`active` holds the lanes that are executing the current instruction, `op`."""

    op: Op

    def __init__(self, lanes: Lanes, memory: Memory, report: Report, checker: Checker | None) -> None:
        self.lanes = lanes
        self.memory = memory
        self._report = report
        self.checker = checker
        self.pool = RegisterPool(lanes)
        self.tensor_blocks = Blocks(lanes)
        self._polls: dict[Op, tuple[Access, Array]] = {}  # each lane's last pointer; the latest instruction is last
        self.active: Array = np.arange(0)
        self._committed: dict[str, Array] = defaultdict(lambda: np.zeros(lanes.count, np.int64))
        self._copies: dict[str, list[_Copy]] = defaultdict(list)

    def call(self, op: Op, function: Callable[..., Any], values: list[Array]) -> Any:
        """Run a record's `model` or `until`."""
        self.op = self.memory.op = op
        operands: dict[str, Any] = {}
        for (name, operand), value in zip(op.attrs["form"].operands.items(), values, strict=True):
            if len(value) != len(self.active):
                value = np.broadcast_to(value, (len(self.active), *value.shape[1:]))
            operands[name] = value
            if isinstance(operand, MemoryOperand):
                access = operand.access
                operands[name] = Cells(self, access, self.active, value, access.nbytes, access.align)
                if op.attrs["form"].polls:
                    pointers = self._polls.pop(op)[1] if op in self._polls else np.zeros(self.lanes.count, np.int64)
                    pointers[self.active] = value
                    self._polls[op] = access, pointers
        return function(self, **operands)

    def last_poll(self, lanes: Array, loop: Op) -> Touch | None:
        """What one lane was looking at in a loop."""
        inside = set(loop.regions[0].walk())
        for op, (access, pointers) in reversed(self._polls.items()):
            if op in inside and pointers[lanes].all():
                found = self.memory.resolve("read", lanes, pointers[lanes], access.nbytes, access.align, access)
                return next((touch for _, touch in found), None)
        return None

    def among(self, rows: Any) -> Machine:
        some = shallow_copy(self)
        some.active = self.active[rows]
        return some

    def report(self, kind: str, message: str) -> None:
        self._report(kind, message, self.active[0])

    # Memory

    @property
    def tensor_memory(self) -> TensorMemory:
        return TensorMemory(self, self.tensor_blocks)

    @property
    def target(self) -> Target:
        return self.lanes.function.target

    @property
    def cluster_size(self) -> int:
        return self.lanes.function.cluster_size

    def described(self, operand: str, address: Array) -> Cells:
        form = self.op.attrs["form"]
        access = form.accesses[operand]
        pointer = self.memory.at_address(self.active, address, self.op.operands[list(form.operands).index(operand)])
        return Cells(self, access, self.active, pointer, 0, access.align)

    def turns(self, operands: Sequence[Cells]) -> list[Array]:
        granule = math.gcd(*(n for cells in operands for n in (cells.nbytes, cells.align)))
        claims = []
        for cells in operands:
            first = cells.address
            if cells.access.space != "global":  # negative numbers, which tell the blocks apart
                slot = self.lanes.slot[self.active] // self.cluster_size * self.cluster_size + cells.block
                first = first % (1 << 24) - (slot + 1 << 24)
            claims.append((first[:, None] + np.arange(0, cells.nbytes, granule)) // granule)
        turn = []
        free_from = defaultdict[int, int](int)
        for claimed in np.concatenate(claims, axis=1).tolist():
            turn.append(max(free_from[place] for place in claimed))
            free_from.update(dict.fromkeys(claimed, turn[-1] + 1))
        return in_turns(np.array(turn))

    # Warps

    @property
    def lane(self) -> Array:
        return self.lanes.lane[self.active]

    def converged(self, members: Array) -> Any:
        """Whether all the running lanes of each mask are here."""
        strangers = members >> self.lane.astype(members.dtype) & 1 == 0
        if strangers.any():
            self._report(
                "divergence",
                "a lane executes this although its mask of members leaves it out",
                self.active[strangers][0],
            )
        missing = self.lanes.warp_masks(self.lanes.running) & ~self.lanes.mask_of(self.active)
        return missing[self.lanes.warp[self.active]] & members == 0

    def assembled(self, size: int) -> Any:
        """Whether all `size` threads of each lane's warp or warpgroup are here."""
        group = self.lanes.slot[self.active] * self.lanes.function.threads + self.lanes.thread[self.active] // size
        return np.bincount(group)[group] == size

    def exchange(self, values: Array, source: Array, members: Array) -> Array:
        own = np.arange(len(self.active))
        seats = self.lanes.seat[self.active]
        row_at = np.full(self.lanes.seats, -1)
        row_at[seats] = own
        rows = row_at[seats - self.lane + source]
        absent = (rows < 0) | (members >> source.astype(members.dtype) & 1 == 0)
        if absent.any():
            first = int(absent.argmax())
            self._report("divergence", f"this reads lane {source[first]}, which does not take part", self.active[first])
        return values[np.where(absent, own, rows)]

    def ballot(self, flags: Array, members: Array) -> Any:
        return self.lanes.mask_of(self.active[flags])[self.lanes.warp[self.active]] & members

    # Barriers

    def arrive(self, scope: str) -> None:
        if scope == GRID_BARRIER:
            self.lanes.grid_arrivals[self.lanes.slot[self.active]] += 1
        else:
            self.lanes.arrive(scope, self.active)

    def all_arrived(self, scope: str) -> Array:
        if scope == GRID_BARRIER:
            return np.equal(self.lanes.blocks_arrived(self.active), math.prod(self.lanes.grid))
        return self.lanes.all_arrived(scope, self.active)

    def arrive_named(self, barrier: Array, count: Array) -> None:
        limit = self.lanes.function.target.named_barriers
        warp = self.lanes.warp_size
        if (barrier >= limit).any() or (count % warp).any() or not count.all():
            self.report("barrier", f"a barrier's number must be below {limit}, and its count a multiple of {warp}")
        completes, strays = self.lanes.arrive_named(self.active, barrier % limit, np.maximum(count, 1))
        if strays.any():
            message = "the threads of a warp arrive at different named barriers, but those count whole warps"
            self.among(strays).report("divergence", message)
        if self.checker:
            self.checker.arrived_named(self.op, self.active, barrier % limit, count, completes)

    def named_complete(self, barrier: Array) -> Array:
        return self.lanes.named_complete(self.active, barrier % self.lanes.function.target.named_barriers)

    # Registers

    def resize_registers(self, change: int, grows: bool) -> None:
        gained = self.pool.gained[self.active]
        if (wrong := gained > change if grows else gained < change).any():
            message = f"this is to {'raise' if grows else 'lower'} the count of registers, but moves it the other way"
            self.among(wrong).report("barrier", message)
        self.pool.request(self.active, change, self.op.attrs["form"].together)

    def has_registers(self) -> Array:
        return self.pool.grant(self.active)

    # Asynchronous copies

    def start_copy(self, queue: str, lanes: Array, span: Span, octets: Array) -> None:
        self.memory.mark_written(span, octets.shape[1])  # so that a read too soon has one finding, and not two
        self._copies[queue].append(_Copy(lanes, self._committed[queue][lanes], span, octets))

    def commit(self, queue: str) -> None:
        self._committed[queue][self.active] += 1

    def drain(self, queue: str, keep: int, reads_only: bool = False) -> None:
        if reads_only or not self._copies[queue]:
            return
        covered = np.zeros(self.lanes.count, np.int64)
        covered[self.active] = self._committed[queue][self.active] - keep
        for copy in self._take(queue, lambda copy: copy.groups < covered[copy.lanes]):
            self.memory.put(copy.span, copy.octets)

    def forget_copies(self) -> None:
        """Drop the copies of lanes that have exited."""
        for queue in self._copies:
            self._take(queue, lambda copy: ~self.lanes.running[self.lanes.seat[copy.lanes]])

    def _take(self, queue: str, choose: Callable[[_Copy], Array]) -> list[_Copy]:
        chosen = [(copy, choose(copy)) for copy in self._copies[queue]]
        self._copies[queue] = [copy.only(~rows) if rows.any() else copy for copy, rows in chosen if not rows.all()]
        return [copy if rows.all() else copy.only(rows) for copy, rows in chosen if rows.any()]
