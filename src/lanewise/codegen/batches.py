"""Finds the instructions that go into one `asm` statement: a register fence, its MMAs, their commit and its wait.

NVRTC spends some 70 ms on every statement that changes 128 registers, however many instructions are in it.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from lanewise.codegen.ownership import REGISTER_FENCE, Registers, registers_of
from lanewise.ir.nodes import Buffer, Op
from lanewise.ir.types import DType
from lanewise.isa.record import Memory

_DESCRIPTOR_BYTES = 8


def held_by(op: Op) -> Iterator[tuple[Registers, bool]]:
    """The registers of local arrays that a call names, and whether it changes them."""
    for operand, node in zip(op.attrs["form"].operands.values(), op.operands, strict=True):
        if isinstance(operand, Memory) and node.dtype.name == "local":
            yield registers_of(operand, node), operand.access.kind != "read"


def has_sync(op: Op, kind: str, on: str | None = None) -> bool:
    return op.kind == "call" and any(x.kind == kind and on in (None, x.on) for x in op.attrs["form"].syncs)


def _only_prepares(op: Op) -> bool:
    """Whether it may move ahead of the fence. Vector arithmetic stays where the author has it overlap the MMAs."""
    is_pure = op.kind not in ("call", "load") and not op.regions and bool(op.results)
    return is_pure and all(node.dtype.kind == "pointer" or node.nbytes <= _DESCRIPTOR_BYTES for node in op.results)


def _batch(ops: Sequence[Op], start: int) -> int:
    """Where the batch that starts at a fence ends."""
    end = start + 1
    types = dict[Buffer, DType]()
    for i in range(start + 1, len(ops)):
        op = ops[i]
        if _only_prepares(op):
            continue
        if op.kind != "call" or op.results:
            break
        if has_sync(op, "commit"):
            waits = i + 1 < len(ops) and has_sync(ops[i + 1], "drain") and not ops[i + 1].results
            return i + 1 + waits
        held = [registers for registers, _ in held_by(op)]
        if not held or any(types.setdefault(x.buffer, x.dtype) is not x.dtype for x in held):
            break
        end = i + 1
    return end


def in_batches(ops: Sequence[Op]) -> Iterator[list[Op]]:
    """The operations in the order to write them. Most are alone."""
    start = 0
    while start < len(ops):
        end = _batch(ops, start) if has_sync(ops[start], "fence", REGISTER_FENCE) else start + 1
        yield from ([op] for op in ops[start:end] if op.kind != "call")
        if calls := [op for op in ops[start:end] if op.kind == "call"]:
            yield calls
        start = end
