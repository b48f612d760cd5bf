"""Extends a simulation to every thread of this process and of the processes that it starts, and gathers the outcomes.

They meet in a temporary folder, which the environment names. It holds the settings, and a file for each process.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path

from lanewise.runtime.watchers.simulation import Outcome, Run, in_every_thread, observing

_VARIABLE = "LANEWISE_CHECK_FOLDER"
_SETTINGS = "settings"
_for_good = contextlib.ExitStack()


@contextlib.contextmanager
def _reporting(run: Run, folder: Path, main: int | None) -> Iterator[None]:
    """`main` is the process whose main thread's errors are seen by whoever started the simulation."""

    def write(outcome: Outcome) -> None:
        if os.getpid() == main and threading.current_thread() is threading.main_thread():
            outcome = outcome._replace(has_failed_assert=False)
        with contextlib.suppress(FileNotFoundError), open(folder / f"{os.getpid():010}.log", "ab", 0) as file:
            file.write(pickle.dumps(outcome))  # unless this process has outlived the check

    with in_every_thread(run), observing(write):
        yield


def _read(path: Path) -> Iterator[Outcome]:
    with open(path, "rb") as file:
        while file.peek(1):
            yield pickle.load(file)


@contextlib.contextmanager
def everywhere(run: Run) -> Iterator[list[Outcome]]:
    """The list fills when the block ends."""
    outcomes: list[Outcome] = []
    with tempfile.TemporaryDirectory(prefix="lanewise-check-") as name:
        folder = Path(name)
        outer = os.environ.get(_VARIABLE)
        (folder / _SETTINGS).write_bytes(pickle.dumps((run.target, run._settings._replace(ledger=None))))
        os.environ[_VARIABLE] = name
        try:
            with _reporting(run, folder, os.getpid()):
                yield outcomes
        finally:
            os.environ.pop(_VARIABLE) if outer is None else os.environ.update({_VARIABLE: outer})
        outcomes += (outcome for path in sorted(folder.glob("*.log")) for outcome in _read(path))


def join_parent() -> None:
    """On import, in a process that was started within `everywhere`."""
    if (name := os.environ.get(_VARIABLE)) and (settings := Path(name, _SETTINGS)).exists():
        _for_good.enter_context(_reporting(Run(*pickle.loads(settings.read_bytes())), Path(name), None))
