"""The `asm` statement for an instruction, or for several in a row."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lanewise.codegen import spelling
from lanewise.ir.nodes import Node
from lanewise.ir.types import DType, bool_, f32, f64, u32
from lanewise.isa.record import Form


class Operand(NamedTuple):
    """What `$name` stands for: a value, and the C++ of each register that it takes."""

    name: str
    node: Node
    registers: Sequence[str]
    held: DType | None = None  # if they are those of a local array, their type
    changes: bool = False  # whether it also writes those


class Call(NamedTuple):
    form: Form
    text: str
    results: Sequence[Operand]
    operands: Sequence[Operand]


def constraint(dtype: DType) -> str:
    return {f32: "f", f64: "d"}.get(dtype) or {16: "h", 64: "l"}.get(dtype.bits, "r")


def substitute(text: str, spell: Callable[[str], str]) -> str:
    return re.sub(r"\$(\w+)", lambda match: spell(match[1]), text)


def pinning(registers: Sequence[str], dtype: DType) -> str:
    """What comes before must have written the registers, and what comes after must read them anew."""
    operands = ", ".join(f'"+{constraint(dtype)}"({register})' for register in registers)
    return f'asm volatile("" : {operands});'


def statement(calls: Sequence[Call]) -> str:
    """One `asm` for the calls, which name each register of a local array once between them."""
    everything = [operand for call in calls for operand in (*call.results, *call.operands)]
    results = {id(operand) for call in calls for operand in call.results}
    outputs: dict[str, str] = {}
    inputs: list[str] = []
    for operand in everything:
        if mode := "=" if id(operand) in results else "+" * operand.changes:
            outputs |= {r: f'"{mode}{constraint(operand.held or operand.node.dtype)}"({r})' for r in operand.registers}
    numbers = {register: number for number, register in enumerate(outputs)}

    def slot(operand: Operand, register: str) -> str:
        if register in numbers:
            return f"%{numbers[register]}"
        dtype = operand.held or operand.node.dtype
        inputs.append(f'"{constraint(dtype)}"({"(u32)" * (dtype is bool_)}{register})')
        return f"%{len(outputs) + len(inputs) - 1}"

    text = " ".join(_instruction(call, slot) for call in calls)
    sections = [spelling.string(text), ", ".join(outputs.values()), ", ".join(inputs)]
    if any(call.form.accesses or call.form.syncs for call in calls):
        sections.append('"memory"')
    return f"{'asm' if all(call.form.pure for call in calls) else 'asm volatile'}({' : '.join(sections)});"


def _instruction(call: Call, slot: Callable[[Operand, str], str]) -> str:
    """A vector becomes a list in braces. No constraint names a predicate, so a bool_ crosses over as a u32."""
    slots = {}
    before = ""
    after = ""
    for operand in (*call.results, *call.operands):
        name = operand.name
        node = operand.node
        if node.constant is not None and node.type == u32.name:
            slots[name] = str(node.known)
            continue
        numbers = ", ".join(slot(operand, register) for register in operand.registers)
        slots[name] = "{" + numbers + "}" if len(operand.registers) > 1 else numbers
        if node.dtype is bool_:
            slots[name] = predicate = f"p_{name}"
            before += f".reg .pred {predicate}; "
            if name in call.form.results:
                after += f" selp.u32 {numbers}, 1, 0, {predicate};"
            else:
                before += f"setp.ne.u32 {predicate}, {numbers}, 0; "
    text = substitute(call.text.replace("%", "%%"), slots.__getitem__)
    return f"{{ {before}{text}{after} }}" if before else text
