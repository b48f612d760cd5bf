"""C++ for `print` and `assert`."""

from __future__ import annotations

from collections.abc import Callable

from lanewise.codegen import spelling
from lanewise.ir.nodes import Node, Op
from lanewise.ir.types import bool_

_PRINTF_ARGUMENTS = 32


def printing(op: Op, values: list[Node], spell: Callable[[Node], str]) -> str:
    calls: list[list[str]] = [[""]]
    remaining = iter(values)
    for text, conversion in op.attrs["pieces"]:
        calls[-1][0] += text.replace("%", "%%")
        if conversion:
            node = next(remaining)
            calls[-1][0] += f"{conversion[:-1]}{'ll' * node.dtype.is_integer}{conversion[-1]}"
            calls[-1].append(spell(node) + ' ? "True" : "False"' * (node.dtype is bool_))
            if len(calls[-1]) > _PRINTF_ARGUMENTS:
                calls.append([""])
    return " ".join(f"printf({', '.join([spelling.string(text), *rest])});" for text, *rest in calls if text)


def asserting(op: Op, kernel: str, spell: Callable[[Node], str]) -> str:
    condition, *values = op.operands
    place = op.location.user
    message = "".join(text + "?" * bool(conversion) for text, conversion in op.attrs["pieces"])
    where = f"{spelling.string(place.file)}, {place.line}, {spelling.string(kernel)}"
    details = f'{printing(op, values, spell)} printf("\\n"); ' if values else ""
    return f"if (!{spell(condition)}) {{ {details}__assertfail({spelling.string(message)}, {where}, 1); }}"
