"""Places in the author's source, and the error that points at them."""

from __future__ import annotations

import linecache
import os
import time
from collections.abc import Iterator
from types import TracebackType
from typing import NamedTuple

PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
IMPORTED_AT = time.time()
GENERATED = "<lanewise "  # starts the file name of the Python code that we generate
_OPERATORS = PACKAGE + "ops" + os.sep


def is_library(file: str) -> bool:
    """Whether `file` is Lanewise's own. Operators count as user code: their lines are the ones worth showing."""
    return file.startswith(PACKAGE) and not file.startswith(_OPERATORS)


def hide_library_frames(error: BaseException) -> None:
    """Leave only the callers' frames in a traceback, as ours would tell nothing. Follow it with a bare `raise`."""
    entries = []
    entry = error.__traceback__
    while entry:
        if not entry.tb_frame.f_code.co_filename.startswith((PACKAGE, GENERATED)):
            entries.append(entry)
        entry = entry.tb_next
    error.__traceback__ = None
    for entry in reversed(entries):
        error.__traceback__ = TracebackType(error.__traceback__, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)


class Location(NamedTuple):
    """A line, and the line that called the helper which holds it."""

    file: str
    line: int
    caller: Location | None = None

    def stack(self) -> Iterator[Location]:
        place: Location | None = self
        while place is not None:
            yield place
            place = place.caller

    @property
    def user(self) -> Location:
        """The innermost line that is the author's own."""
        return next((place for place in self.stack() if not is_library(place.file)), self)

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def quote(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        return f"{self}\n    {text}" if text else str(self)

    def describe(self, most: int = 4) -> str:
        """The author's line, followed by the calls that led to it."""
        places = [place for place in self.stack() if not is_library(place.file)] or [self]
        if len(places) > most:
            places = [*places[: most - 1], places[-1]]
        return "\n  called from ".join(place.quote() for place in places)


class CompileError(Exception):
    """A kernel cannot be compiled. The text gives the cause, the author's line and what to write instead.

    `message`, `file`, `line` and `fix` hold those parts of it. Users catch these, and do not make them.
    """

    def __init__(self, message: str, fix: str = "", location: Location | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.fix = fix
        self._location = location

    @property
    def file(self) -> str | None:
        return self._location.user.file if self._location else None

    @property
    def line(self) -> int | None:
        return self._location.user.line if self._location else None

    def __str__(self) -> str:
        parts = [self.message]
        if self._location:
            parts.append(f"  at {self._location.describe()}")
        if self.fix:
            parts.append(f"  fix: {self.fix}")
        return "\n".join(parts)
