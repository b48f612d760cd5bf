"""Finds a kernel's code for a launch: in this process, then on disk, and otherwise by tracing it."""

from __future__ import annotations

import enum
import threading
from collections.abc import Callable, Hashable

from lanewise.frontend.tracer.digests import Digest, digest
from lanewise.frontend.tracer.entry import RUN_TIME_KINDS, guard_of, trace_kernel
from lanewise.frontend.tracer.interpreter import DeviceFunction
from lanewise.ir.nodes import Function
from lanewise.ir.source import CompileError
from lanewise.runtime.compilation import cache, traces
from lanewise.runtime.compilation.compiled import Restored, Specialization
from lanewise.runtime.compilation.notice import waiting_for
from lanewise.runtime.launch.arguments import Arguments
from lanewise.runtime.launch.entry_points import remember
from lanewise.runtime.watchers.timeline import SpecializationWithSpans

_KEPT_PER_KEY = 4  # specializations that differ only in what their guards watch


class Purpose(enum.Enum):
    LAUNCH = enum.auto()  # on a GPU, which needs no IR
    BUILD = enum.auto()
    SIMULATE = enum.auto()  # which leaves nothing on disk


class Specializations:
    def __init__(self, body: DeviceFunction, fuse: bool) -> None:
        self._body = body
        self._fuse = fuse
        self._known: dict[Hashable, list[Specialization]] = {}
        self._lock = threading.RLock()

    def clear(self) -> None:
        self._known.clear()

    def find(
        self, key: Hashable, arguments: Arguments, new_function: Callable[[], Function], purpose: Purpose
    ) -> Specialization:
        """`key` tells the arguments' kinds and the empty function that `new_function` makes."""
        with self._lock:
            known = self._known.get(key, [])
            for found in known:
                if (purpose is Purpose.LAUNCH or not isinstance(found, Restored)) and found.still_valid():
                    return found
            function = new_function()
            with waiting_for(function.name):
                made = self._make(arguments, function, purpose)
            remember(self._known, key, [made, *known[: _KEPT_PER_KEY - 1]])
            return made

    def _make(self, arguments: Arguments, function: Function, purpose: Purpose) -> Specialization:
        uses_disk = purpose is not Purpose.SIMULATE and not function.wait_limit and cache.limit()
        settings = self._settings(arguments, function) if uses_disk else []
        before = digest(self._body, settings) if uses_disk else None
        if before and purpose is Purpose.LAUNCH and (restored := self._restore(before, arguments, function)):
            return restored
        traced = self._trace(arguments, function, purpose)
        if before and before == digest(self._body, settings):  # or the trace has changed what it read
            traced.digest = before.value
        return traced

    def _settings(self, arguments: Arguments, empty: Function) -> list[object]:
        """All that a trace depends on, besides what the kernel itself names."""
        fixed = {name: value for name, value in vars(empty).items() if name != "body"}
        kinds = {name: repr(x) for name, x in arguments.kinds.items() if isinstance(x, RUN_TIME_KINDS)}
        constants = {name: x for name, x in arguments.kinds.items() if name not in kinds}
        text = repr((fixed, list(arguments.kinds), kinds, arguments.wide, self._fuse))
        return [text, constants, traces.library_settings(self._body.function)]

    def _restore(self, found: Digest, arguments: Arguments, empty: Function) -> Restored | None:
        if (stored := traces.load(found.value, empty)) is None:
            return None
        try:
            return Restored(stored, guard_of(self._body, arguments.kinds, found.annotations))
        except CompileError:  # for an annotation that the trace does not reach
            return None

    def _trace(self, arguments: Arguments, function: Function, purpose: Purpose) -> Specialization:
        is_launch = purpose is Purpose.LAUNCH  # the tests simulate the library, and so check it in full
        try:
            still_valid, labels = trace_kernel(
                self._body, function, arguments.kinds, arguments.wide, self._fuse, is_launch
            )
        except CompileError as error:
            error._location = error._location or function.location
            raise error.with_traceback(None) from error.__cause__  # the interpreter's frames would tell nothing
        return (
            SpecializationWithSpans(function, still_valid, labels) if labels else Specialization(function, still_valid)
        )
