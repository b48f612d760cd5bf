"""Registers that an asynchronous instruction owns from its start until the wait that covers it."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from lanewise.ir.nodes import Array, Buffer, Op, static_place
from lanewise.isa.record import Access
from lanewise.sim.checker.columns import memory_operands
from lanewise.sim.checker.reports import Reporter, line_of, wait_advice
from lanewise.sim.checker.vector_clocks import VectorClocks
from lanewise.sim.lanes import Lanes
from lanewise.sim.memory import Allocation, Memory, Touch

_FENCE = "call nv.wgmma_fence() after the last other use of these registers, and before the wgmma"


@dataclass(eq=False)
class _Operand:
    """Adjacent registers, and the epochs of each lane's last asynchronous and last ordinary access to them."""

    allocation: Allocation
    start: int
    access: Access
    issued: Array
    touched: Array

    @property
    def end(self) -> int:
        return self.start + self.access.nbytes

    @property
    def writes(self) -> bool:
        return self.access.kind != "read"


class Registers:
    def __init__(self, lanes: Lanes, memory: Memory, clocks: VectorClocks, reporter: Reporter) -> None:
        self._clocks = clocks
        self._epochs = clocks.epochs
        self._reporter = reporter
        self._fenced = np.zeros(lanes.count, np.int64)
        self._of_op: dict[Op, list[_Operand]] = defaultdict(list)
        self._in: dict[Allocation, list[_Operand]] = defaultdict(list)
        operands: dict[tuple[Buffer, int, Access], _Operand] = {}
        for op in clocks.columns.calls:
            for access, pointer in memory_operands(op):
                if access.space == "local" and access.completion in clocks.columns.queues:
                    buffer, start = static_place(pointer)
                    assert buffer is not None and start is not None
                    if (key := (buffer, start, access)) not in operands:
                        allocation = memory.allocation_of(buffer)
                        operands[key] = _Operand(allocation, start, access, *np.zeros((2, lanes.count), np.int64))
                        self._in[allocation].append(operands[key])
                    self._of_op[op].append(operands[key])

    def start(self, lanes: Array) -> None:
        self._fenced[lanes] = 0
        for operands in self._in.values():
            for operand in operands:
                operand.issued[lanes] = operand.touched[lanes] = 0

    def fence(self, lanes: Array) -> None:
        self._fenced[lanes] = self._epochs.make(self._clocks.now)

    def touch(self, touch: Touch) -> None:
        for operand in self._in.get(touch.allocation, ()):
            conflicts = operand.writes or touch.verb != "read"
            is_issue = touch.access is not None and touch.access.completion
            if conflicts and not is_issue and touch.low < operand.end and operand.start < touch.high:
                inside = (touch.offsets < operand.end) & (touch.offsets + touch.nbytes > operand.start)
                lanes = touch.lanes[inside]
                site = self._epochs.number(touch.op, touch.verb)
                self._require_over(operand, lanes, site, max(touch.low, operand.start))
                operand.touched[lanes] = self._epochs.make(self._clocks.now, site)

    def issue(self, op: Op, lanes: Array) -> None:
        for operand in self._of_op.get(op, ()):
            site = self._epochs.number(op, "write" if operand.writes else "read")
            latest = operand.touched[lanes]
            for other in self._in[operand.allocation]:
                in_chain = other is operand and operand.access.chain
                overlaps = other.start < operand.end and operand.start < other.end
                if overlaps and not in_chain and (operand.writes or other.writes):
                    if not (operand.access.chain and other.access.chain):  # between two chains, a fence is enough
                        self._require_over(other, lanes, site, max(operand.start, other.start))
                    latest = np.maximum(latest, other.issued[lanes])
            if operand.access.proxy == "async" and (unfenced := latest >= self._fenced[lanes]).any():
                self._report_unfenced(operand, op, int(lanes[unfenced][0]), int(latest[unfenced][0]))
            operand.issued[lanes] = self._epochs.make(self._clocks.now, site)

    def _require_over(self, operand: _Operand, lanes: Array, site: int, byte: int) -> None:
        name = str(operand.access.completion)
        issued = operand.issued[lanes]
        queue = self._clocks.columns.queues[name]
        plane = queue.writes if operand.writes else queue.reads
        if (pending := self._epochs.time(issued) > self._clocks.own[lanes, plane.number]).any():
            first = self._epochs.site(issued[pending][0])
            second = self._epochs.sites[site]
            message = (
                f"a {name} {self._reporter.verb(first)} {operand.allocation.element(byte)} ({line_of(first.location)}) "
                f"and {self._reporter.thread(lanes[pending][0])} {self._reporter.verb(second)} it "
                f"({line_of(second.location)}), but no wait for the {name} comes between them"
            )
            self._reporter.add("in-flight", message, (first.location, second.location), wait_advice(name))

    def _report_unfenced(self, operand: _Operand, op: Op, lane: int, epoch: int) -> None:
        thread = self._reporter.thread(lane)
        element = operand.allocation.element(operand.start)
        name = operand.access.completion
        if not epoch:
            message = f"{thread} starts its first {name}, on {element}, with no fence before it"
            self._reporter.add("missing-fence", message, (op.location,), _FENCE)
            return
        first = self._epochs.site(epoch)
        message = (
            f"{thread} {self._reporter.verb(first)} {element} ({line_of(first.location)}) and hands it to a {name} "
            f"({line_of(op.location)}), with no fence between them"
        )
        self._reporter.add("missing-fence", message, (first.location, op.location), _FENCE)
