"""Strings that show run-time values. Such a string has a mark where each value goes, so its text is not yet known."""

from __future__ import annotations

from typing import NoReturn

from lanewise.frontend.trace import current, tracing
from lanewise.ir.source import CompileError

FORMAT_MARK = "\ufdd0"  # a noncharacter; see text.py


def _refuse(*_: object, **__: object) -> NoReturn:
    raise CompileError(
        "this string shows a run-time value, so its text is not known while compiling",
        "test the value itself; such a string can only be joined to others, printed, or be an assert's message",
    )


class RunTimeString(str):
    """It refuses whatever would look at its characters."""

    __slots__ = ()

    def __add__(self, other: str) -> RunTimeString:
        return RunTimeString(str.__add__(self, other))

    def __radd__(self, other: str) -> RunTimeString:
        return RunTimeString(str.__add__(other, self))

    def __str__(self) -> RunTimeString:
        return self

    def __bool__(self) -> bool:
        return True


_SPECIAL = ("eq", "ne", "lt", "le", "gt", "ge", "hash", "len", "contains", "getitem", "iter", "int", "float")
for _name in (*(f"__{name}__" for name in _SPECIAL), *(name for name in vars(str) if not name.startswith("_"))):
    if _name not in ("join", "format"):
        setattr(RunTimeString, _name, _refuse)


def sealed(x: object) -> object:
    """For the result of anything that may have put strings together."""
    return RunTimeString(x) if type(x) is str and FORMAT_MARK in x else x


def unsealed(text: str) -> str:
    return str.__str__(text)


def marked(x: object, spec: str) -> str:
    """Text with a mark in place of a run-time value; see text.py."""
    if not tracing():
        return repr(x)
    current().formatted.append((x, spec))
    return RunTimeString(f"{FORMAT_MARK}{len(current().formatted) - 1}{FORMAT_MARK}")
