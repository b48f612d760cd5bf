"""`lanewise cache`: shows, clears and fills the disk cache of machine code."""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from lanewise.cli.calls import calls, operator_named
from lanewise.cli.common import counted, fail, named_target, plain_errors
from lanewise.cli.scripts import Script, ScriptArguments, run_script
from lanewise.runtime.compilation import cache
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.tools import tuning_cache
from lanewise.runtime.watchers.dry_run import DryRun
from lanewise.runtime.watchers.simulation import simulate

app = typer.Typer(help="Show, clear or fill the disk cache of machine code.")
_TUNING_FILE = re.compile(r"[0-9a-f]{32}\.v\d+\.json(\..*\.part)?")

Targets = Annotated[list[str], typer.Option(help="Repeat it for several.")]
SmCounts = Annotated[
    list[int] | None, typer.Option(min=1, help="The GPU's number of SMs, by which operators choose their tiles.")
]


def _tunings() -> list[Path]:
    return [path for path in tuning_cache.directory().glob("*") if _TUNING_FILE.fullmatch(path.name)]


@app.callback(invoke_without_command=True)
def show(context: typer.Context) -> None:
    if context.invoked_subcommand is None:
        with plain_errors():
            entries = cache.entries()
            limit = cache.limit()
            used = f"{sum(size for _, size, _ in entries) / 2**20:,.1f} MiB"
            cap = f"of at most {limit / 2**20:,.1f} MiB" if limit else "with the cache turned off"
            typer.echo(f"{counted(cache.kernels_among(entries), 'kernel')} in {cache.directory()}: {used} {cap}")
            typer.echo(f"{counted(len(_tunings()), 'tuning result')} in {tuning_cache.directory()}")


@app.command()
def clear(
    tuning: Annotated[bool, typer.Option("--tuning", help="Also remove the times that tuning measured.")] = False,
) -> None:
    """Remove the compiled kernels. Files that Lanewise did not write are left."""
    with plain_errors():
        entries = cache.entries()
        kernels = [Path(path) for *_, path in entries]
        tunings = _tunings()
        for path in kernels + tunings if tuning else kernels:
            path.unlink(missing_ok=True)
    verb = "and" if tuning else "and kept"
    typer.echo(
        f"Removed {counted(cache.kernels_among(entries), 'kernel')} {verb} {counted(len(tunings), 'tuning result')}."
    )


def _stored(specialization: Specialization) -> bytes:
    """A specialization that was built before the cache was cleared would not write itself again."""
    specialization.build()
    return cache.build(specialization.source, specialization.function.target).binary


def _require_kept(binaries: Iterable[bytes]) -> None:
    """The cache ignores a failed write or an eviction, but warming has to report them."""
    missing = set(binaries)
    for *_, path in reversed(cache.entries()):
        if missing:
            entry = Path(path).read_bytes()
            missing -= {binary for binary in missing if entry.endswith(binary)}
    if missing:
        fail(
            f"{counted(len(missing), 'kernel')} could not be kept in {cache.directory()}; "
            f"check that it is writable and has room, and that LANEWISE_CACHE_BYTES ({cache.limit()}) is enough"
        )


def _warm(name: object, works: Callable[[], Iterable[Callable[[], object]]], targets: list[str], sms: SmCounts) -> None:
    """Compile all that each of the `works` would launch."""
    named = [named_target(target) for target in targets]
    chips = [replace(chip, sm_count=count) for chip in named for count in sms or [chip.sm_count]]
    binaries: list[bytes] = []
    with plain_errors():
        if not cache.limit():
            fail("the cache is turned off, since LANEWISE_CACHE_BYTES is 0")
        for chip in chips:
            with simulate(chip):
                specializations = {pending.specialization for work in works() for pending in DryRun(work).launches}
            if not specializations:
                fail(f"{name} launched no kernel")
            pool = ThreadPoolExecutor()
            try:
                binaries += pool.map(_stored, specializations)
            finally:
                pool.shutdown(cancel_futures=True)
            count = len({specialization.source for specialization in specializations})
            typer.echo(f"{chip.name} with {chip.sm_count} SMs: {counted(count, 'kernel')}")
        _require_kept(binaries)
    typer.echo(f"They are in {cache.directory()}")


@app.command()
def warm(script: Script, target: Targets, arguments: ScriptArguments = None, sm_count: SmCounts = None) -> None:
    """Compile all that a script would launch on these targets. Nothing is launched, and no GPU is needed."""
    _warm(script, lambda: [functools.partial(run_script, script, arguments)], target, sm_count)


@app.command()
def warm_operator(
    operator: Annotated[str, typer.Argument(help="One of lanewise.ops, or module:function.")],
    arguments: Annotated[list[str], typer.Argument(help="Each as a=bf16\\[M,4096], b=f16\\[8,64].T or eps=1e-5.")],
    target: Targets,
    size: Annotated[
        list[str] | None, typer.Option(help="A range, as M=1:4096 or M=16:4096:16. Both ends count.")
    ] = None,
    sm_count: SmCounts = None,
) -> None:
    """Compile all that an operator would launch for these ranges of sizes. No GPU is needed."""

    def works() -> Iterator[Callable[[], object]]:
        function = operator_named(operator)
        for given in calls(arguments, size or []):
            bound = inspect.signature(function).bind(**given)
            yield functools.partial(function, *bound.args, **bound.kwargs)

    try:
        _warm(operator, works, target, sm_count)
    except (TypeError, MemoryError) as error:  # which are about the arguments here
        fail(error)
