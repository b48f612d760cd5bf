"""Runs a user's script, for the commands that check, show, export and compile the kernels that it launches."""

from __future__ import annotations

import functools
import runpy
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from contextvars import copy_context
from pathlib import Path
from typing import Annotated, Any

import typer

from lanewise.cli.common import fail
from lanewise.ir.targets import Target
from lanewise.runtime.compiled import Variant
from lanewise.runtime.kernel import observing_variants
from lanewise.runtime.simulation import simulate
from lanewise.runtime.survey import Pending
from lanewise.sim.findings import HazardError

Script = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="It runs as the main module.")]
ScriptArguments = Annotated[list[str] | None, typer.Argument(help="For the script. Put them after --.")]
_POOLS = "concurrent.futures.thread"


@contextmanager
def _as_main(script: Path, arguments: list[str]) -> Iterator[None]:
    """What `python script` would set up. Threads that it starts are simulated too."""
    argv, path, start, started = sys.argv, list(sys.path), threading.Thread.start, []

    def start_in_context(thread: Any) -> None:
        thread.run = functools.partial(copy_context().run, thread.run)
        started.append(thread)
        start(thread)

    sys.argv, threading.Thread.start = [str(script), *arguments], start_in_context  # type: ignore[method-assign, assignment]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        yield
    finally:
        for thread in started:  # as Python does at its exit; a pool's idle workers end only then
            if not thread.daemon and getattr(getattr(thread, "_target", None), "__module__", "") != _POOLS:
                thread.join()
        sys.argv, sys.path[:], threading.Thread.start = argv, path, start  # type: ignore[method-assign]


def failure_of(script: Path, arguments: list[str] | None) -> str | None:
    """Run the script, and say why it did not reach its end, if it did not."""
    with _as_main(script, arguments or []):
        return _run(script)


def _run(script: Path) -> str | None:
    try:
        runpy.run_path(str(script), run_name="__main__")
    except SystemExit as stop:
        return f"it exited with {stop.code!r}" if stop.code else None
    except HazardError:
        return "a launch within its own lw.simulate raised HazardError"
    except Exception as error:
        frames = error.__traceback__
        while frames and frames.tb_frame.f_code.co_filename != str(script):
            frames = frames.tb_next
        traceback.print_exception(type(error), error, frames)
        return f"it raised {type(error).__name__}"
    return None


def run_script(script: Path, arguments: list[str] | None) -> None:
    """Its output goes to stderr."""
    with redirect_stdout(sys.stderr):
        failure = failure_of(script, arguments)
    if failure:
        fail(f"{script} did not reach its end: {failure}")


def launches_of(script: Path, arguments: list[str] | None, target: Target, kernel: str | None) -> list[Pending]:
    """Each specialisation that the script launches or compiles, once.

    A `Survey` would not do: its launches compute nothing, and a script may well test its results.
    """
    found: dict[tuple[Variant, bool], Pending] = {}

    def note(pending: Pending) -> None:
        found.setdefault((pending.variant, pending.launch.pdl), pending)

    with observing_variants(note), simulate(target, strict=False, races=False):
        run_script(script, arguments)
    if not found:
        fail(f"{script} launched no kernel")
    chosen = [pending for pending in found.values() if kernel in (None, pending.variant.function.name)]
    if not chosen:
        names = dict.fromkeys(pending.variant.function.name for pending in found.values())
        fail(f"{script} launched no kernel named {kernel}; it launched {', '.join(names)}")
    return list({_identity(pending): pending for pending in chosen}.values())


def _identity(pending: Pending) -> object:
    """All that selects the code, but the target."""
    launch = pending.launch
    if not pending.variant.still_valid():
        return pending.variant
    return launch.kernel, launch.block, launch.cluster, launch.pdl, pending.arguments.key


def require_current(variant: Variant) -> None:
    """Or else a new trace would not be of the kernel that was launched."""
    if not variant.still_valid():
        fail(f"a global that {variant.function.name} reads changed after its launch; make it an lw.Const argument")
