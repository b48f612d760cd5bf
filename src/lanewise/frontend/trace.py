"""The state of one kernel being traced, and the search for the author's line."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import CodeType, FrameType, FunctionType
from typing import TYPE_CHECKING, Any

from lanewise.frontend.libraries import is_foreign_file
from lanewise.ir.builder import Builder
from lanewise.ir.nodes import Function, Node
from lanewise.ir.source import PACKAGE, CompileError, Location
from lanewise.ir.targets import DEFAULT_TARGET
from lanewise.ir.types import DType, f32, f64

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Value
    from lanewise.frontend.tracer.joins import Jump
    from lanewise.frontend.tracer.loops import Settled
    from lanewise.frontend.tracer.spans import Label, Log

_INTERNAL = tuple(PACKAGE + folder for folder in ("frontend", "ir", "isa"))


@functools.cache
def _is_hidden(file: str) -> bool:
    return file.startswith(_INTERNAL) or is_foreign_file(file)


class NeedsDoubles(BaseException):
    """Ends a trace that holds Python's floats as f32, once that loses something. The next one holds them as f64."""


class Trace:
    statement_code: CodeType | None = None  # of the interpreter's method that runs one statement

    def __init__(self, function: Function) -> None:
        self.function = function
        self.target = function.target
        self.builder = Builder(function.body, self.locate)
        self.wide = False  # whether sizes and block indices are i64
        self.python_float: DType = f32  # holds the run-time floats that have yet to meet a type
        self.has_near_tie = False  # whether it holds a constant that a second rounding, to 16 bits, may get wrong
        self.statement = function.location
        self.statements = 0
        self.depth = 0  # of inlined helpers
        self.jumps: list[Jump] = []  # to joins that are still open
        self.departures: list[Jump] = []  # to the end of the kernel
        self.settled: Settled | None = None  # what earlier traces of the innermost run-time loop have learnt
        self.annotations: set[tuple[CodeType, FunctionType]] = set()  # those evaluated, each with its function
        self.checks_mutation = True
        self.births: dict[int, tuple[object, object]] = {}  # see mutation.py
        self.formatted: list[Any] = []  # see text.py
        self.span_labels: dict[Label, int] = {}  # numbered as they are met
        self.span_log: Log | None = None  # of a variant that times its spans
        self.steps: dict[Node, Value] = {}  # of each `for` loop's index
        self.library: dict[Any, Any] = {}  # what `tiles` keeps for one kernel, such as its barriers' numbers

    @property
    def open_jumps(self) -> int:
        return len(self.jumps) + len(self.departures)

    def require_doubles(self) -> None:
        if self.python_float is not f64:
            raise NeedsDoubles

    def place(self, frames: Iterable[tuple[FrameType, int]]) -> Location:
        """The location of Python frames, outermost first, that the current statement called."""
        location: Location | None = None
        for frame, line in frames:
            file = frame.f_code.co_filename
            repeats = location is not None and (location.file, location.line) == (file, line)
            if not repeats and not _is_hidden(file):
                location = Location(file, line, location or self.statement.caller)
        return location or self.statement

    def locate(self) -> Location:
        frames = []
        frame: FrameType | None = sys._getframe(2)
        while frame is not None and frame.f_code is not self.statement_code:
            frames.append((frame, frame.f_lineno))
            frame = frame.f_back
        return self.place(reversed(frames)) if frame else self.statement

    @contextmanager
    def activate(self) -> Iterator[None]:
        outer = _active.trace
        _active.trace = self
        try:
            yield
        finally:
            _active.trace = outer


class _Active(threading.local):
    trace: Trace | None = None


_active = _Active()


def tracing() -> bool:
    return _active.trace is not None


def current() -> Trace:
    if _active.trace is None:
        raise CompileError("this has a meaning only inside a kernel", "call it from a function under @lw.kernel")
    return _active.trace


def builder() -> Builder:
    return current().builder


def scratch() -> Trace:
    """A trace to fold constants in, outside any kernel."""
    trace = Trace(Function("constant", Location("", 0), DEFAULT_TARGET, (1, 1, 1), (1, 1, 1)))
    trace.python_float = f64
    return trace
