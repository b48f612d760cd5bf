"""The places that run-time control jumps to: the end of a branch, a loop or a helper, and the top of a loop."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any, NamedTuple

from lanewise.frontend.trace import Trace
from lanewise.frontend.tracer.carrying import UNBOUND, Merger, Slot
from lanewise.ir import facts
from lanewise.ir.nodes import Node, Op

Variables = dict[str, Any]
RESULT = "the result"  # the variable that carries a helper's or an expression's value


class Jump(NamedTuple):
    join: Join
    exit: Op
    variables: Variables


class Join:
    """Collects the jumps to one place while they are traced. Closing it merges their variables and aims them."""

    def __init__(self, trace: Trace, variables: Variables, final: bool = False) -> None:
        self.trace = trace
        self.before = dict(variables)
        # Lanes that jump to the end of the kernel observe nothing more, so such jumps start no new region.
        self._open = trace.departures if final else trace.jumps
        self._earlier = len(self._open)  # these lead to outer joins, which close after this one

    def jump(self, variables: Variables, *passed: Node) -> None:
        """End the current region. The label will get `passed`, and then the variables that it carries."""
        self._open.append(Jump(self, self.trace.builder.emit("exit", passed), dict(variables)))

    def take_jumps(self) -> list[Jump]:
        recent = self._open[self._earlier :]
        self._open[self._earlier :] = [jump for jump in recent if jump.join is not self]
        return [jump for jump in recent if jump.join is self]

    def connect(self, jumps: list[Jump], label: Op, slots: list[Slot], first: int = 0) -> None:
        """Aim the jumps at `label`, each passing its value for every slot."""
        for position, jump in enumerate(jumps, first):
            jump.exit.attrs["label"] = label
            with self.trace.builder.before(jump.exit):
                passed = [slot.source(position) for slot in slots]
                self.trace.builder.require_visible(passed)
            jump.exit.operands += passed

    def close(self, live: Collection[str] | None = None, label: Op | None = None) -> Variables | None:
        """Continue after the join with these variables; None if nothing reaches it.

        Names that are not `live` are dropped if they changed. Without a `label`, a block is made where one is needed.
        """
        jumps = self.take_jumps()
        builder = self.trace.builder
        if not jumps:
            return None
        if label is None:
            if len(jumps) == 1 and jumps[0].exit.region is builder.region:
                builder.region.ops.pop()
                return jumps[0].variables
            label = self._enclose(jumps[0].exit)
        merger = Merger()
        merged = {}
        for name in dict.fromkeys(name for jump in jumps for name in jump.variables):
            arrivals = [jump.variables.get(name, UNBOUND) for jump in jumps]
            if all(x is self.before.get(name, UNBOUND) for x in arrivals):
                merged[name] = arrivals[0]
            elif name == RESULT:
                merged[name] = merger.merge(name, arrivals)
            elif live is None or name in live:
                merged[name] = merger.variable(name, arrivals)
        self.connect(jumps, label, merger.slots)
        for position, slot in enumerate(merger.slots):
            node = label.add_result(slot.value._node)
            if node.dtype.is_integer:
                node.facts = facts.either(jump.exit.operands[position].facts for jump in jumps)
        return merged

    def _enclose(self, first_exit: Op) -> Op:
        """Wrap a block around everything from the first jump on. What came earlier stays usable after it."""
        builder = self.trace.builder
        op = first_exit
        while op.region is not builder.region:
            assert op.region.owner is not None
            op = op.region.owner
        ops = builder.cut(builder.region.ops.index(op))
        block = builder.emit("block")
        builder.move(ops, block.add_region())
        return block


def current_region(trace: Trace) -> tuple[object, object]:
    """What decides whether the next statement runs: its IR region, and the last jump that may have skipped it."""
    return trace.builder.region, trace.jumps[-1].exit if trace.jumps else None
