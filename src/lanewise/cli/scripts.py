"""Runs a user's script to learn which kernels it launches, for the commands that show, export and compile them."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from lanewise.cli.check import _as_main, _run
from lanewise.ir.source import CompileError
from lanewise.ir.targets import Target, find_target
from lanewise.runtime.compiled import Variant
from lanewise.runtime.kernel import observing_variants
from lanewise.runtime.simulation import simulate
from lanewise.runtime.survey import Pending

Script = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="It runs as the main module.")]
ScriptArguments = Annotated[list[str] | None, typer.Argument(help="For the script. Put them after --.")]


def fail(problem: object) -> NoReturn:
    typer.echo(f"lanewise: {problem}", err=True)
    raise typer.Exit(1)


@contextmanager
def plain_errors() -> Iterator[None]:
    """These name their cause, so they need no traceback."""
    try:
        yield
    except BrokenPipeError:  # the pager was closed, which Typer takes quietly
        raise
    except (CompileError, ValueError, OSError) as error:
        fail(error)


def named_target(name: str, option: str = "--target") -> Target:
    try:
        return find_target(name)
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint=option) from None


def run_script(script: Path, arguments: list[str] | None) -> None:
    """Its output goes to stderr."""
    with redirect_stdout(sys.stderr), _as_main(script, arguments or []):
        failure = _run(script)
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
