"""Shows on standard error how far a long simulation has come."""

from __future__ import annotations

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from lanewise.sim.scheduler import Progress

QUIET_SECONDS = 2.0
# Between updates.
_TERMINAL_SECONDS = 0.25
_LOG_SECONDS = 15.0


@contextmanager
def showing_progress(kernel: str) -> Iterator[Progress]:
    start = time.monotonic()
    due = start + QUIET_SECONDS
    width = 0

    def update(finished: int, blocks: int, trips: int) -> None:
        nonlocal due, width
        now = time.monotonic()
        if now >= due and sys.stderr:
            done = f"{finished:,} of {blocks:,} blocks done, {trips:,} loop trips"
            text = f"simulating {kernel}: {done}, {now - start:.0f} s"
            terminal = sys.stderr.isatty()
            print(text, end="\r" if terminal else "\n", file=sys.stderr, flush=True)
            due, width = (now + _TERMINAL_SECONDS, len(text)) if terminal else (now + _LOG_SECONDS, 0)

    try:
        yield update
    finally:
        if width:
            print(" " * width, end="\r", file=sys.stderr, flush=True)
