"""Traces `for` and `while`: unrolled where Python decides the trips, and otherwise as a run-time loop.

A run-time loop's body is traced with a guess at what the loop carries: every number that it assigns, in the type that
it has on entry. If the body ends with other types, the trace is thrown away and made again with those.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from lanewise.frontend.scalars.values import Composite, Value, is_numeric
from lanewise.frontend.tracer import mutation
from lanewise.frontend.tracer.carrying import UNBOUND, Conflict, MaybeBound, Merger
from lanewise.frontend.tracer.joins import Join, Variables
from lanewise.frontend.tracer.ranges import MAX_UNROLL, Counter, RuntimeRange
from lanewise.ir.nodes import Op
from lanewise.ir.source import CompileError

if TYPE_CHECKING:
    from lanewise.frontend.tracer.interpreter import Frame

MAX_RETRACES = 16


@dataclass
class Loop:
    breaks: Join
    continues: Join
    managers: int  # how many `with` blocks were open outside it


def _trip(frame: Frame, node: ast.For | ast.While, breaks: Join) -> bool:
    """Trace the body once, up to the place that `continue` jumps to."""
    continues = Join(frame.trace, frame.scope.variables)
    frame.loops.append(Loop(breaks, continues, len(frame.managers)))
    if frame.block(node.body):
        continues.jump(frame.scope.variables)
    frame.loops.pop()
    return frame.resume(continues.close(frame.definition.liveness.at_head[node]))


def _whole(frame: Frame, node: ast.For | ast.While, trips: Callable[[Join], bool]) -> bool:
    """Trace the trips and the `else`, up to the place that `break` jumps to."""
    breaks = Join(frame.trace, frame.scope.variables)
    if trips(breaks) and frame.block(node.orelse):
        breaks.jump(frame.scope.variables)
    return frame.resume(breaks.close(frame.definition.liveness.after[node]))


def _too_many(fix: str) -> CompileError:
    return CompileError(f"this loop is unrolled, and has passed the limit of {MAX_UNROLL:,} trips", fix)


def _iterate(frame: Frame, node: ast.For, items: Iterable[Any]) -> Iterator[Any]:
    """Each step changes the iterators behind it. That matters for those with a name, which outlive the loop."""
    named = mutation.iterators(frame.scope.peek(frame.definition.names(node.iter)))
    step = functools.partial(next, iter(items), UNBOUND)
    while (item := mutation.watched(frame.trace, named.copy, step)) is not UNBOUND:
        yield item


def trace_for(frame: Frame, node: ast.For) -> bool:
    items = frame.evaluate(node.iter)
    if isinstance(items, range | RuntimeRange):
        return _whole(frame, node, lambda breaks: _run_time(frame, node, breaks, Counter(items)))
    if type(items) is Value:
        raise CompileError(f"cannot loop over {items!r}", "write `for i in range(n)`")

    def unrolled(breaks: Join) -> bool:
        for count, item in enumerate(_iterate(frame, node, items)):
            if count == MAX_UNROLL:
                raise _too_many("loop over a range, which is not unrolled")
            frame.assign(node.target, item)
            if not _trip(frame, node, breaks):
                return False
        return True

    return _whole(frame, node, unrolled)


def trace_while(frame: Frame, node: ast.While) -> bool:
    trace = frame.trace

    def trips(breaks: Join) -> bool:
        """Unroll while Python decides the condition and no lane can have left."""
        jumps = trace.open_jumps
        for _ in range(MAX_UNROLL):
            if trace.open_jumps > jumps or (isinstance(node.test, ast.Constant) and node.test.value):
                return _run_time(frame, node, breaks, None)
            variables = dict(frame.scope.variables)
            start = len(trace.builder.region.ops)
            condition = frame.test(node.test)
            if isinstance(condition, Value):
                trace.builder.cut(start)
                frame.resume(variables)
                return _run_time(frame, node, breaks, None)
            if not condition or not _trip(frame, node, breaks):
                return not condition
        raise _too_many("for a run-time loop, use range or give the counter a type, as in i = lw.i32(0)")

    return _whole(frame, node, trips)


class _Guess:
    """What the names hold at the top of a loop: the join of its entry and of the jumps back in the last trace."""

    def __init__(self, names: list[str], arrivals: list[Variables], previous: Variables) -> None:
        merger = Merger()
        self.slots = merger.slots
        self.variables: Variables = {}
        for name in names:
            values = [variables.get(name, UNBOUND) for variables in arrivals]
            earlier = previous.get(name, UNBOUND)
            # An object that only the body binds may be a new one in each trace. SyncBarrier its forerunner shows that.
            if values[0] is UNBOUND and not (isinstance(earlier, MaybeBound) and is_numeric(earlier.value)):
                values.append(earlier)
            if (value := merger.variable(name, values, force=True)) is not UNBOUND:
                self.variables[name] = value
        self.signature = merger.signature(), [n for n, x in self.variables.items() if isinstance(x, Conflict)]


def _emit_loop(
    frame: Frame, node: ast.For | ast.While, counter: Counter | None, guess: _Guess, joins: tuple[Join, Join, Join]
) -> Op:
    """Trace the test and the body, which jump to the loop's natural end, past its `else`, or back to its top."""
    builder = frame.trace.builder
    ends, breaks, again = joins

    def leave() -> bool:
        ends.jump(frame.scope.variables)
        return False

    initial = [slot.source(0) for slot in guess.slots]
    loop = builder.emit("loop", [counter.start._node, *initial] if counter else initial, counted=counter is not None)
    with builder.inside(loop.add_region()):
        if counter:
            loop.add_result(counter.new_index())
        for slot in guess.slots:
            loop.add_result(slot.value._node)
        if isinstance(node, ast.While):
            running = frame.test(node.test)
            finished = ~running if isinstance(running, Value) else not running
            if frame.branch(finished, leave, lambda: True) and _trip(frame, node, breaks):
                again.jump(frame.scope.variables)
        else:
            assert counter is not None
            index = loop.results[0]
            frame.branch(~counter.running(index), leave, lambda: True)
            frame.trace.steps[index] = counter.step
            frame.assign(node.target, counter.enter(index))
            if _trip(frame, node, breaks):
                again.jump(frame.scope.variables, counter.after(index)._node)
    return loop


class Settled:
    """What a run-time loop's last trace ended with, and the same for the loops in it, in the order in which they came.

    When a loop is traced again, those in it start from these types. Else each level would double the traces.
    """

    def __init__(self, node: ast.stmt) -> None:
        self.node = node
        self.arrivals: list[Variables] = []
        self._inner: list[Settled] = []
        self._met = 0

    def restart(self) -> None:
        self._met = 0

    def next_inner(self, node: ast.stmt) -> Settled:
        if self._met == len(self._inner) or self._inner[self._met].node is not node:
            self._inner[self._met :] = [Settled(node)]
        self._met += 1
        return self._inner[self._met - 1]

    def guess(self, names: list[str], entry: Variables) -> _Guess:
        """Only numbers and tiles are taken over, since other objects may be new ones in each trace."""
        numbers = [name for name in names if name in entry]
        earlier = [
            entry | {name: found[name] for name in numbers if isinstance(found.get(name), Value | Composite)}
            for found in self.arrivals
        ]
        guess = _Guess(names, [entry, *earlier], {})
        return _Guess(names, [entry], {}) if earlier and guess.signature[1] else guess


def _run_time(frame: Frame, node: ast.For | ast.While, breaks: Join, counter: Counter | None) -> bool:
    trace = frame.trace
    outer = frame.trace.settled
    trace.settled = outer.next_inner(node) if outer else Settled(node)
    try:
        return _settle(frame, node, breaks, counter, trace.settled)
    finally:
        trace.settled = outer


def _settle(frame: Frame, node: ast.For | ast.While, breaks: Join, counter: Counter | None, settled: Settled) -> bool:
    trace = frame.trace
    liveness = frame.definition.liveness
    entry = dict(frame.scope.variables)
    fixed = {name: value for name, value in entry.items() if name not in liveness.rebound[node]}
    carried = sorted(liveness.rebound[node] & liveness.at_head[node])
    ends = Join(trace, entry) if node.orelse else breaks
    again = Join(trace, entry)
    earlier_ops = len(trace.builder.region.ops)
    earlier_jumps = len(trace.jumps)
    departures = len(trace.departures)
    counts = trace.builder.count, trace.statements
    guess = settled.guess(carried, entry)
    for _ in range(MAX_RETRACES):
        settled.restart()
        frame.resume(fixed | guess.variables)
        loop = _emit_loop(frame, node, counter, guess, (ends, breaks, again))
        jumps = again.take_jumps()
        settled.arrivals = [jump.variables for jump in jumps]
        found = _Guess(carried, [entry, *settled.arrivals], guess.variables)
        if found.signature == guess.signature or not jumps:
            again.connect(jumps, loop, found.slots, first=1)
            return bool(node.orelse) and frame.resume(ends.close())
        guess = found
        trace.builder.cut(earlier_ops)
        trace.builder.count, trace.statements = counts
        del trace.jumps[earlier_jumps:], trace.departures[departures:]
    raise CompileError("the types that this loop carries do not settle", "give each variable a type before the loop")
