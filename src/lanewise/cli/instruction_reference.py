"""Writes the reference pages from the records. Each page has its own command."""

from __future__ import annotations

import inspect
import sys
import textwrap
from collections import defaultdict
from types import ModuleType
from typing import Any

from lanewise import amd, nv
from lanewise.isa.record import Instruction

COMMAND = "python -m lanewise.cli.instruction_reference > docs/instructions.md"
AMD_COMMAND = "python -m lanewise.cli.instruction_reference amd > docs/amd-instructions.md"
# The heading of each module's records, in the order of the page.
_FAMILIES = {
    "warp": "Warps",
    "barriers": "Barriers and fences",
    "mbarrier": "mbarriers",
    "atomics": "Loads, stores and atomics",
    "loads": "Loads, stores and atomics",
    "cluster": "Clusters",
    "async_copy": "Asynchronous copies",
    "bulk_copy": "Bulk and tensor copies",
    "tensor_copy": "Bulk and tensor copies",
    "tensor_map": "Changing tensor maps",
    "matrix_moves": "Warp MMA",
    "mma": "Warp MMA",
    "wgmma": "Warpgroup MMA",
    "tcgen05": "Tensor memory and its MMA",
    "tcgen05_mma": "Tensor memory and its MMA",
    "packed": "Packed numbers and three-operand integers",
    "scheduling": "Scheduling",
    "nv": "Scheduling",
    "dependent_launch": "Dependent launch",
    "lanes": "Waves",
    "ordering": "Ordering and scheduling",
    "buffers": "Buffers, and loads to LDS",
    "matrices": "MFMA",
}
_INTRODUCTION = f"""\
# NVIDIA instructions

`from lanewise import nv` has one call for each instruction: the PTX manual's name with `_` for `.`, operands in its
order and modifiers as keywords. Each runs in the simulator too.

- A memory operand is a tensor, and stands for the address of its first element. `t.at(i)` names one element's place.
- A word is an i32 or a u32. `value.view(lw.u32)` packs a vector of narrow elements, low bits first.
- Modifiers must be known while compiling. A form that the target lacks is a `CompileError` at its line.

This page is made from the records' docstrings by `{COMMAND}`.
"""
_AMD_INTRODUCTION = f"""\
# AMD instructions

`from lanewise import amd` has the instructions of [gfx942 and gfx950](amd.md), under the names in AMD's manuals less
what the operands imply. Each runs in the simulator and builds with clang. None has run on a chip.

Operands and modifiers follow the rules of [NVIDIA's instructions](instructions.md).

This page is made from the records' docstrings by
`{AMD_COMMAND}`.
"""


def _signature(record: Instruction[...]) -> str:
    parameters = inspect.signature(record.describe).parameters.values()
    bare = inspect.Signature([parameter.replace(annotation=inspect.Parameter.empty) for parameter in parameters])
    call = f"{record.namespace}{record.__name__}{bare}".replace("'", '"')
    return textwrap.fill(call, 116, subsequent_indent="    ")


def _entry(record: Instruction[...]) -> str:
    targets = " and ".join(record.targets.split()).replace("+", " and later")
    text = inspect.getdoc(record.describe)
    return f"### {record.__name__}\n\n```text\n{_signature(record)}\n```\n\nTargets: {targets}.\n\n{text}\n"


def page(vendor: ModuleType = nv) -> str:
    families: dict[str, list[Any]] = defaultdict(list, {title: [] for title in _FAMILIES.values()})
    for name in sorted(vendor.__all__):
        record = getattr(vendor, name)
        module = record.__module__.rpartition(".")[2]
        families[_FAMILIES.get(module, module)].append(record)

    index = ["| Family | Instructions |", "| --- | --- |"]
    sections = []
    for title, records in families.items():
        if records:
            links = ", ".join(f"[`{record.__name__}`](#{record.__name__})" for record in records)
            index.append(f"| {title} | {links} |")
            sections += [f"## {title}\n", *map(_entry, records)]
    return "\n".join([_AMD_INTRODUCTION if vendor is amd else _INTRODUCTION, *index, "", *sections])


if __name__ == "__main__":
    sys.stdout.buffer.write(page(amd if sys.argv[1:] == ["amd"] else nv).encode())
