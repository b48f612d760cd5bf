"""Runs a user's script, for the commands that check, show, export and compile the kernels that it launches."""

from __future__ import annotations

import runpy
import sys
import threading
import traceback
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Annotated
from unittest import mock

import typer

from lanewise.cli.common import fail
from lanewise.ir.targets import Target
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.kernel import observing_specializations
from lanewise.runtime.watchers.children import everywhere
from lanewise.runtime.watchers.dry_run import Pending
from lanewise.runtime.watchers.simulation import Outcome, Run, in_every_thread, simulate
from lanewise.sim.findings import HazardError

Script = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="It runs as the main module.")]
ScriptArguments = Annotated[list[str] | None, typer.Argument(help="For the script. Put them after --.")]


@contextmanager
def _as_main(script: Path, arguments: list[str]) -> Iterator[list[str]]:
    """What `python script` would set up and wait for. The list gets the failures of its threads and processes."""
    failures: list[str] = []
    children: list[BaseProcess] = []
    earlier_threads = threading.enumerate()
    original_hook = threading.excepthook
    original_start = BaseProcess.start

    def note_failure(failure: threading.ExceptHookArgs) -> None:
        if failure.exc_type is not SystemExit:
            failures.append(f"one of its threads raised {failure.exc_type.__name__}")
        original_hook(failure)

    def start_child(child: BaseProcess) -> None:
        original_start(child)
        children.append(child)

    def running_threads() -> list[threading.Thread]:
        return [thread for thread in threading.enumerate() if thread not in earlier_threads and _is_awaited(thread)]

    with (
        mock.patch.multiple(sys, argv=[str(script), *arguments], path=[str(script.resolve().parent), *sys.path]),
        mock.patch.object(threading, "excepthook", note_failure),
        mock.patch.object(BaseProcess, "start", start_child),
    ):
        yield failures
        while threads := running_threads():
            threads[0].join()
        for child in children:
            with suppress(ValueError):  # the script has closed it, and so has seen its status
                if _is_awaited(child):
                    child.join()
                if (child.exitcode or 0) > 0:
                    failures.append(f"one of its processes exited with {child.exitcode}")


def _is_awaited(worker: threading.Thread | BaseProcess) -> bool:
    """Python waits for these at its exit. A pool's idle workers end only then."""
    modules = type(worker).__module__, getattr(getattr(worker, "_target", None), "__module__", "")
    return not worker.daemon and not any(module.startswith("concurrent.futures") for module in modules)


def outcomes_of(script: Path, arguments: list[str] | None, run: Run) -> tuple[list[Outcome], str | None]:
    """Run the script with all its launches simulated, and say why it did not reach its end, if it did not."""
    with everywhere(run) as outcomes, _as_main(script, arguments or []) as failures:
        failure = _run(script)
    failures += [f"an assert failed in {outcome.kernel}" for outcome in outcomes if outcome.has_failed_assert]
    return outcomes, failure or next(iter(failures), None)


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


def run_script(script: Path, arguments: list[str] | None, run: Run | None = None) -> None:
    """Its output goes to stderr. With a `run`, all its threads are simulated."""
    with redirect_stdout(sys.stderr), in_every_thread(run) if run else nullcontext():
        with _as_main(script, arguments or []) as failures:
            failure = _run(script)
        failure = failure or next(iter(failures), None)
    if failure:
        fail(f"{script} did not reach its end: {failure}")


def launches_of(script: Path, arguments: list[str] | None, target: Target, kernel: str | None) -> list[Pending]:
    """Each specialisation that the script launches or compiles, once.

    A `DryRun` would not do: its launches compute nothing, and a script may well test its results.
    """
    found: dict[tuple[Specialization, bool], Pending] = {}

    def note(pending: Pending) -> None:
        found.setdefault((pending.specialization, pending.launch.pdl), pending)

    with observing_specializations(note), simulate(target, strict=False, races=False) as run:
        run_script(script, arguments, run)
    if not found:
        fail(f"{script} launched no kernel")
    chosen = [pending for pending in found.values() if kernel in (None, pending.specialization.function.name)]
    if not chosen:
        names = kernel_names(found.values())
        fail(f"{script} launched no kernel named {kernel}; it launched {', '.join(names)}")
    return list({_identity(pending): pending for pending in chosen}.values())


def kernel_names(launches: Iterable[Pending]) -> list[str]:
    return list(dict.fromkeys(pending.specialization.function.name for pending in launches))


def _identity(pending: Pending) -> object:
    """All that selects the code, but the target."""
    launch = pending.launch
    if not pending.specialization.still_valid():
        return pending.specialization
    return launch.kernel, launch.block, launch.cluster, launch.pdl, pending.arguments.key


def require_current(specialization: Specialization) -> None:
    """Or else a new trace would not be of the kernel that was launched."""
    if not specialization.still_valid():
        name = specialization.function.name
        fail(f"a global that {name} reads changed after its launch; make it an lw.Const argument")
