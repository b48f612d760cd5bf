"""`print` and `assert` messages.

Formatting a run-time value leaves a numbered mark in the string, so f-strings work as usual. Here the marks become
operands, and the text a list of pieces: each is literal text and the C conversion, if any, that follows it.
"""

from __future__ import annotations

import re
from typing import Any

from lanewise.frontend.scalars.branches import either
from lanewise.frontend.scalars.strings import FORMAT_MARK, unsealed
from lanewise.frontend.scalars.values import Composite, Value, Vector, wrap
from lanewise.frontend.trace import builder, current
from lanewise.ir.nodes import Node
from lanewise.ir.source import CompileError
from lanewise.ir.types import bool_, f64, i64, u64

_MARK = re.compile(f"{FORMAT_MARK}([0-9]+){FORMAT_MARK}")
_SPEC = re.compile(r"([+ ]?0?\d*(?:\.\d+)?)([dxXeEfgG]?)")


def _conversion(value: Value, spec: str) -> tuple[str, Value]:
    """A C conversion, less any length modifier, and the value as it takes it: f64, i64, u64 or bool_."""
    dtype = value.dtype
    match = _SPEC.fullmatch(spec)
    if not match or (dtype.is_float and match[2] in ("d", "x", "X")):
        raise CompileError(f"cannot print {value!r} in the format {spec!r}", "use one such as 8.3f, .2e, 5d or 08x")
    flags, letter = match.groups()
    if dtype is bool_ and not spec:
        return "%s", value
    if dtype.is_float or letter not in ("", "d", "x", "X"):
        return "%.17g" if dtype is f64 and not spec else f"%{flags}{letter or 'g'}", f64(wrap(value._node))
    if letter in ("x", "X"):
        return f"%{flags}{letter}", u64(value) & (1 << dtype.bits) - 1
    return (f"%{flags}u", value) if dtype is u64 else (f"%{flags}d", i64(value))


def split(text: str) -> tuple[tuple[tuple[str, str], ...], list[Node]]:
    pieces: list[tuple[str, str]] = []
    operands = []
    for position, part in enumerate(_MARK.split(unsealed(text))):
        if position % 2 == 0:
            pieces.append((part.replace("\0", r"\x00"), ""))
            continue
        value, spec = current().formatted[int(part)]
        if isinstance(value, Composite):  # only `print` shows a tile's elements
            pieces.append((repr(value), ""))
            continue
        is_vector = isinstance(value, Vector)
        for i, element in enumerate(value if is_vector else [value]):
            conversion, shown = _conversion(element, spec)
            pieces.append((", " if i else "[" * is_vector, conversion))
            operands.append(shown._node)
        pieces.append(("]" * is_vector, ""))
    return tuple(pieces), operands


def without_values(text: str) -> str:
    """The text for a message that is shown while compiling, when run-time values are not known."""
    return _MARK.sub(lambda mark: f"<{current().formatted[int(mark[1])][0]!r}>", unsealed(text))


def as_repr(item: Any) -> str:
    """Like `repr`, but run-time values show their numbers, also inside tuples, lists and dicts."""
    if type(item) is dict:
        return "{" + ", ".join(f"{key!r}: {as_repr(value)}" for key, value in item.items()) + "}"
    if type(item) in (tuple, list):
        inner = ", ".join(map(as_repr, item))
        return f"[{inner}]" if isinstance(item, list) else f"({inner}{',' * (len(item) == 1)})"
    return str(item) if isinstance(item, Value | Composite) else repr(item)


def printable(item: Any) -> Any:
    """What to format in place of `item`. Python would show a container's run-time values by their `repr`."""
    return as_repr(item) if type(item) in (tuple, list, dict) else item


def as_text(item: Any) -> str:
    return str(printable(item))


def device_print(*items: Any, sep: str | None = None, end: str | None = None, flush: bool = False) -> None:
    """Print at run time, once for each lane that gets here, or once for each element of the tiles that it shows."""
    text = (" " if sep is None else sep).join(map(as_text, items)) + ("\n" if end is None else end)
    shown = {mark: current().formatted[int(mark)] for mark in _MARK.findall(unsealed(text))}
    tiles = {mark: value for mark, (value, _) in shown.items() if isinstance(value, Composite)}
    if not tiles:
        _emit_print(text)
        return
    first, *others = tiles.values()
    whole = first._elementwise(lambda regs, *_: regs, [first, *others])
    coordinates = whole._coordinates()

    def print_element(acts: Value, *scalars: Value) -> None:
        index = ", ".join(map(format, scalars[: len(coordinates)]))
        elements = dict(zip(tiles, scalars[len(coordinates) :], strict=True))

        def filled_in(mark: re.Match[str]) -> str:
            return format(elements[mark[1]], shown[mark[1]][1]) if mark[1] in elements else mark[0]

        either(acts, lambda: _emit_print(f"[{index}] {_MARK.sub(filled_in, unsealed(text))}"), list)

    whole._each_element(print_element, True, [*coordinates, first, *others], None)


def _emit_print(text: str) -> list[Value]:
    """It has no results."""
    pieces, operands = split(text)
    builder().emit("print", operands, pieces=pieces)
    return []


def device_assert(condition: Value, message: str) -> None:
    if condition._node.known != 1:
        pieces, operands = split(message)
        builder().emit("assert", [condition._node, *operands], pieces=pieces)
