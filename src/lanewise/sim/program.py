"""Flattens the IR's tree into a list of straight-line blocks, in source order.

The scheduler always runs the lowest block that has lanes, so lanes that split at a branch meet again where its arms
end. An instruction that can wait gets a gate at the start of a block.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from lanewise.ir.nodes import Function, Node, Op, Region
from lanewise.isa.nvidia.grid import syncs_grid
from lanewise.isa.record import BarrierAccess
from lanewise.sim.checker.columns import Columns


@dataclass(eq=False)
class Block:
    gate: tuple[Literal["members", "until"], Op] | None = None
    ops: list[Op] = field(default_factory=list)
    end: Op | None = None  # an `if`, a `loop` or an `exit`; without one, lanes go on to the next block
    inputs: list[Node] = field(default_factory=list)  # made in other blocks
    outputs: list[Node] = field(default_factory=list)  # needed by other blocks
    expired: dict[Op, list[Node]] = field(default_factory=dict)  # values to forget after an operation
    signals: bool = False  # it starts with an atomic write, and is only that if the write has a result
    looks: bool = False  # it starts with a read of a flag, outside any `while`
    loops: list[Op] = field(default_factory=list)  # that it is in
    tests: dict[Op, Op] = field(default_factory=dict)  # its comparisons of integers that can end a loop, and that loop


def _can_wait(op: Op) -> bool:
    form = op.attrs.get("form")
    return (op.kind == "loop" and not op.attrs["counted"]) or (
        form is not None and bool(form.until or form.members or form.together or form.gathers)
    )


def _strong_accesses(op: Op) -> set[str]:
    """Their kinds."""
    accesses = op.attrs["form"].accesses.values() if op.kind == "call" else ()
    return {x.kind for x in accesses if x.order != "weak" and not x.completion and not isinstance(x, BarrierAccess)}


def _loops_around(op: Op) -> list[Op]:
    return [region.owner for region in op.region.enclosing() if region.owner and region.owner.kind == "loop"]


def _comparisons(condition: Node) -> Iterator[Op]:
    """Those of integers that a condition is made of."""
    if (op := condition.op) is None or op.kind == "loop":
        return
    if op.kind in ("lt", "le", "eq", "ne") and op.operands[0].dtype.is_integer:
        yield op
    elif op.kind in ("not", "and", "or", "select", "if"):
        results = [node for region in op.regions for node in region.ops[-1].operands if node.dtype is condition.dtype]
        for node in (*op.operands, *results):
            yield from _comparisons(node) if node.dtype is condition.dtype else ()


class Program:
    def __init__(self, function: Function) -> None:
        self.blocks = [Block()]
        self.targets: dict[Op, int] = {}  # where an exit to each label goes
        self.otherwise: dict[Op, int] = {}  # the second arm of each `if`
        self._ends: dict[Op, int] = {}  # the first block after each loop
        self._flatten(function.body)
        self._link()
        self._function = function
        self.loops_left: dict[Op, list[Op]] = {}  # for each jump, those that it leaves or starts afresh
        self._follow_loops()
        self.signals = any(block.signals for block in self.blocks)
        self.returns = {op for op in function.body.walk() if op.kind == "exit" and self._is_return(op)}
        self.gatherings = {op.attrs["form"].gathers for op in function.body.walk() if op.kind == "call"} - {""}
        loops = [op for op in function.body.walk() if op.kind == "loop"]
        open_ended = [loop for loop in loops if not loop.attrs["counted"]]
        inside = {loop: list(loop.regions[0].walk()) for loop in loops}
        self.polling = {
            loop for loop in open_ended if any(op.kind == "call" and op.attrs["form"].polls for op in inside[loop])
        }
        # The blocks of the loops that a wave leaves only as a whole. NVIDIA's lanes can go on by themselves.
        self.in_step = [range(self.targets[loop], self._ends[loop]) for loop in self.polling if function.target.is_amd]
        # A counted loop inside a `while` starts afresh each time round, so its trips are no sign of progress.
        self.delays = {
            op
            for loop in open_ended
            for op in inside[loop]
            if op in inside and op.attrs["counted"] and not any(map(_can_wait, inside[op]))
        }
        used = {node for op in function.body.walk() for node in op.operands}
        self.reads_signals = any(used.intersection(op.results) for op in function.body.walk() if _strong_accesses(op))
        self.only_looks = not self.polling and any(block.looks for block in self.blocks)  # and waits for no flag
        self.has_open_loops = bool(open_ended)
        self.syncs_grid = syncs_grid(function)
        self.may_await_other_blocks = self.syncs_grid or any(
            op.kind in ("load", "call") and any(node.dtype.name == "global" for node in op.operands)
            for loop in open_ended
            for op in inside[loop]
        )

    @functools.cached_property
    def columns(self) -> Columns:
        return Columns(self._function)

    def _follow_loops(self) -> None:
        made_in = {op: block for block in self.blocks for op in block.ops}
        for pc, block in enumerate(self.blocks):
            block.loops = [loop for loop, end in self._ends.items() if self.targets[loop] <= pc < end]
            if (end := block.end) is None or end.kind == "if":
                continue
            label = end.attrs.get("label", end)
            staying = [*_loops_around(label), label]
            self.loops_left[end] = [end] if end is label else [x for x in _loops_around(end) if x not in staying]
            branch = end.region.owner
            if end.kind == "exit" and self.loops_left[end] and branch and branch.kind == "if":
                for comparison in _comparisons(branch.operands[0]):
                    made_in[comparison].tests[comparison] = self.loops_left[end][-1]

    def _is_return(self, jump: Op) -> bool:
        """Whether an exit is a `return` statement, of the kernel or of a helper after which the kernel ends."""
        label = jump.attrs["label"]
        place = jump.location
        if label.kind != "block" or jump.region.owner is label:
            return False
        if label.location == self._function.location:
            return bool(place != label.location)
        pc = self.targets[label]
        while not (block := self.blocks[pc]).ops and not block.gate and pc + 1 < len(self.blocks):
            if block.end and (block.end.kind != "exit" or block.end.attrs["label"].kind == "loop"):
                return False
            pc = self.targets[block.end.attrs["label"]] if block.end else pc + 1
        return not (block.ops or block.gate) and place.caller is not None and label.location in place.caller.stack()

    def _start(self, gate: tuple[Literal["members", "until"], Op] | None = None) -> int:
        self.blocks.append(Block(gate))
        return len(self.blocks) - 1

    def _flatten(self, region: Region) -> None:
        for op in region.ops:
            if op.kind in ("if", "loop", "exit"):
                self.blocks[-1].end = op
            if op.kind == "loop":
                self.targets[op] = self._start()
                self._flatten(op.regions[0])
                self._ends[op] = len(self.blocks)
            elif op.regions:
                for inner in op.regions:
                    if op.kind == "if":
                        self.otherwise[op] = self._start()  # the last one stays
                    self._flatten(inner)
                self.targets[op] = self._start()
            elif op.kind != "exit":
                form = op.attrs.get("form")
                if form and (form.members or form.together or form.gathers):
                    self._start(("members", op))
                kinds = _strong_accesses(op)
                signals = bool(kinds - {"read"})
                if signals:
                    self.blocks[self._start()].signals = True
                elif kinds and all(loop.attrs["counted"] for loop in _loops_around(op)):
                    self.blocks[self._start()].looks = True
                self.blocks[-1].ops.append(op)
                if signals and op.results:
                    self._start()
                if form and form.until:
                    self._start(("until", op))

    def _link(self) -> None:
        made_in = {node: block for block in self.blocks for op in block.ops for node in op.results}
        for block in self.blocks:
            users: Sequence[Op] = [*block.ops, block.end] if block.end else block.ops
            block.inputs = list(dict.fromkeys(n for op in users for n in op.operands if made_in.get(n) is not block))
            for node in (*block.inputs, *(block.gate[1].operands if block.gate else ())):
                if node in made_in and node not in made_in[node].outputs:
                    made_in[node].outputs.append(node)
        for block in self.blocks:
            kept = {*block.outputs, *(block.end.operands if block.end else ())}
            for op in reversed(block.ops):
                block.expired[op] = [node for node in dict.fromkeys(op.operands) if node not in kept]
                kept.update(op.operands)
