"""Says on a terminal what is being compiled, once the wait has passed a second. The line is cleared afterwards."""

from __future__ import annotations

import shutil
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

QUIET_SECONDS = 1.0
_PAUSE_SECONDS = 0.2  # a shorter one between two kernels is part of one wait


class _Notice:
    def __init__(self) -> None:
        self._names: list[str] = []
        self._due = 0.0
        self._ended = -_PAUSE_SECONDS
        self._is_shown = False
        self._lock = threading.Lock()

    def begin(self, name: str) -> threading.Timer:
        with self._lock:
            now = time.monotonic()
            if not self._names and now - self._ended >= _PAUSE_SECONDS:
                self._due = now + QUIET_SECONDS
            self._names.append(name)
            timer = threading.Timer(self._due - now, self._show)
        timer.start()
        return timer

    def _show(self) -> None:
        with self._lock:
            if self._names:
                self._print(f"lanewise: compiling {', '.join(dict.fromkeys(self._names))}")

    def end(self, name: str) -> None:
        with self._lock:
            self._names.remove(name)
            self._ended = time.monotonic()
            if self._is_shown and not self._names:
                self._print("")

    def _print(self, text: str) -> None:
        print(f"\x1b[K{text[: shutil.get_terminal_size().columns - 1]}", end="\r", file=sys.stderr, flush=True)
        self._is_shown = bool(text)


_notice = _Notice()


@contextmanager
def waiting_for(kernel: str) -> Iterator[None]:
    if not (sys.stderr and sys.stderr.isatty()):
        yield
        return
    timer = _notice.begin(kernel)
    try:
        yield
    finally:
        timer.cancel()
        _notice.end(kernel)
