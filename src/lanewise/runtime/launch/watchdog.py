"""The host's half of a debug build: it turns the trap of a wait that passed its limit into an error with the line."""

from __future__ import annotations

import atexit
import ctypes
import math
import os
import sys

from lanewise.codegen.waits import REPORT_WORDS, bounded_loops
from lanewise.ir.nodes import Function
from lanewise.runtime.backends import cuda

_LONGEST = 86_400  # seconds


def checked_limit(name: str, seconds: object) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 <= seconds <= _LONGEST:
        raise ValueError(f"{name} must be a number of seconds from 0 to {_LONGEST}; found {seconds!r}")
    return float(seconds)


def default_limit() -> float:
    text = os.environ.get("LANEWISE_WAIT_LIMIT") or "0"
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    return checked_limit("LANEWISE_WAIT_LIMIT", text if math.isnan(seconds) else seconds)


class Reports:
    """Host memory that a kernel's bounded loops write to. It can still be read once the GPU has trapped."""

    def __init__(self, function: Function, device: cuda.CudaDevice) -> None:
        self._function = function
        self._device = device
        self._loops = bounded_loops(function)
        layout = ctypes.c_uint32 * REPORT_WORDS * len(self._loops)
        self.address = device.mapped_host_memory(ctypes.sizeof(layout))
        self._reports = layout.from_address(self.address)
        self._clear()
        self._is_in_graph = False

    def _clear(self) -> None:
        ctypes.memset(self.address, 0, ctypes.sizeof(self._reports))

    def _describe(self) -> str:
        places = [
            f"\n  thread {thread - 1} of block {tuple(block)} waits at {loop.location.describe()}"
            for loop, (thread, *block) in zip(self._loops, self._reports, strict=True)
            if thread
        ]
        heading = f"{self._function.name} has waited for more than its limit of {self._function.wait_limit:g} seconds"
        return heading + "".join(places) if places else ""

    def _print(self) -> None:
        if text := self._describe():
            print(text, file=sys.stderr)

    def await_launch(self, stream: int) -> None:
        """A launch that is only being captured cannot be awaited, so its reports are shown when the process ends."""
        with self._device.current():
            if self._device.is_capturing(stream):
                if not self._is_in_graph:
                    atexit.register(self._print)
                self._is_in_graph = True
                return
            (status,) = cuda.api().cuStreamSynchronize(stream)
        text = self._describe()
        self._clear()
        if int(status) and text:
            raise cuda.DriverError(text)
        cuda.check(status, f"running {self._function.name}")
