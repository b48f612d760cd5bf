"""Which registers to pin at each fence and wait.

To the C++ compiler an asynchronous instruction is over when it starts. It would happily read an accumulator before the
wait, or put off writing one until after the fence. An empty `asm` that claims to change the registers stops both. We
follow the program to see which MMAs come after each fence and which may end at each wait, and pin only theirs.
"""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from lanewise.ir.nodes import Buffer, Function, Node, Op, Region, static_place
from lanewise.ir.types import DType, u32
from lanewise.isa.record import Memory

REGISTER_FENCE = "async.local"


class Registers(NamedTuple):
    """Adjacent registers of a `lw.local` array."""

    buffer: Buffer
    dtype: DType  # of one register
    first: int
    length: int


def registers_of(operand: Memory, pointer: Node) -> Registers:
    buffer, offset = static_place(pointer)
    dtype = operand.value.dtype
    assert buffer is not None and offset is not None
    dtype = dtype if dtype.bits >= 32 else u32
    if dtype.bits == buffer.dtype.bits and buffer.dtype.is_integer:
        dtype = buffer.dtype  # PTX takes those as any type; a move to floats between two MMAs would serialise them
    return Registers(buffer, dtype, offset // dtype.itemsize, operand.access.nbytes // dtype.itemsize)


class _InFlight(NamedTuple):
    registers: Registers
    queue: str
    commits: int  # since it started, up to the most that any wait tells apart


State = frozenset[Op | _InFlight]  # what may hold at a point: the last fence, and the writes that have not ended


class Pins:
    """`at[op]` are the registers to pin before the fence, or after the wait, `op`."""

    def __init__(self, function: Function) -> None:
        self.at: dict[Op, dict[Registers, None]] = defaultdict(dict)
        forms = [op.attrs["form"] for op in function.body.walk() if op.kind == "call"]
        self._most = max((sync.pending for form in forms for sync in form.syncs), default=0) + 1
        self._arriving: dict[Op, State] = defaultdict(frozenset)
        self._order: dict[Registers, int] = {}  # so that the text does not depend on hashing
        if any(access.space == "local" and access.completion for form in forms for access in form.accesses.values()):
            self._follow(function.body, frozenset())

    def of(self, op: Op) -> list[Registers]:
        return sorted(self.at.get(op, ()), key=self._order.__getitem__)

    def _follow(self, region: Region, state: State) -> None:
        for op in region.ops:
            if op.kind == "exit":
                self._arriving[op.attrs["label"]] |= state
            elif op.kind == "loop":
                self._arriving[op] |= state
                traced = None
                while traced != self._arriving[op]:
                    self._follow(op.regions[0], traced := self._arriving[op])
            elif op.regions:
                for inner in op.regions:
                    self._follow(inner, state)
                state = self._arriving[op]
            elif op.kind == "call":
                state = self._after(op, state)

    def _after(self, op: Op, state: State) -> State:
        form = op.attrs["form"]
        for operand, node in zip(form.operands.values(), op.operands, strict=True):
            if isinstance(operand, Memory) and operand.access.space == "local" and operand.access.completion:
                registers = registers_of(operand, node)
                self._order.setdefault(registers, len(self._order))
                for fence in state:
                    if isinstance(fence, Op):
                        self.at[fence][registers] = None
                if operand.access.kind != "read":
                    state |= {_InFlight(registers, operand.access.completion, 0)}
        for sync in form.syncs:
            queued = {x for x in state if isinstance(x, _InFlight) and x.queue == sync.on}
            if (sync.kind, sync.on) == ("fence", REGISTER_FENCE):
                state = frozenset({op, *(x for x in state if isinstance(x, _InFlight))})
            elif sync.kind == "commit":
                state = state - queued | {x._replace(commits=min(x.commits + 1, self._most)) for x in queued}
            elif sync.kind == "drain":
                ended = {x for x in queued if x.commits > sync.pending}
                self.at[op].update(dict.fromkeys(x.registers for x in ended))
                state -= ended
        return state
