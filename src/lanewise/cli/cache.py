"""`lanewise cache`: shows, clears and fills the disk cache of machine code."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from lanewise.cli.common import counted, fail, named_target, plain_errors
from lanewise.cli.scripts import Script, ScriptArguments, run_script
from lanewise.runtime.compilation import cache
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.tools import tuning_cache
from lanewise.runtime.watchers.dry_run import DryRun
from lanewise.runtime.watchers.simulation import simulate

app = typer.Typer(help="Show, clear or fill the disk cache of machine code.")
_TUNING_FILE = re.compile(r"[0-9a-f]{32}\.v\d+\.json(\..*\.part)?")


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
            typer.echo(f"{counted(len(entries), 'kernel')} in {cache.directory()}: {used} {cap}")
            typer.echo(f"{counted(len(_tunings()), 'tuning result')} in {tuning_cache.directory()}")


@app.command()
def clear(
    tuning: Annotated[bool, typer.Option("--tuning", help="Also remove the times that tuning measured.")] = False,
) -> None:
    """Remove the compiled kernels. Files that Lanewise did not write are left."""
    with plain_errors():
        kernels = [Path(path) for *_, path in cache.entries()]
        tunings = _tunings()
        for path in kernels + tunings if tuning else kernels:
            path.unlink(missing_ok=True)
    verb = "and" if tuning else "and kept"
    typer.echo(f"Removed {counted(len(kernels), 'kernel')} {verb} {counted(len(tunings), 'tuning result')}.")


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


@app.command()
def warm(
    script: Script,
    target: Annotated[list[str], typer.Option(help="Repeat it for several.")],
    arguments: ScriptArguments = None,
    sm_count: Annotated[
        list[int] | None, typer.Option(min=1, help="The GPU's number of SMs, by which operators choose their tiles.")
    ] = None,
) -> None:
    """Compile all that a script would launch on these targets. Nothing is launched, and no GPU is needed."""
    named = [named_target(name) for name in target]
    chips = [replace(chip, sm_count=count) for chip in named for count in sm_count or [chip.sm_count]]
    binaries: list[bytes] = []
    with plain_errors():
        if not cache.limit():
            fail("the cache is turned off, since LANEWISE_CACHE_BYTES is 0")
        for chip in chips:
            with simulate(chip):
                launches = DryRun(functools.partial(run_script, script, arguments)).launches
            if not launches:
                fail(f"{script} launched no kernel")
            specializations = {pending.specialization.source: pending.specialization for pending in launches}
            pool = ThreadPoolExecutor()
            try:
                binaries += pool.map(_stored, specializations.values())
            finally:
                pool.shutdown(cancel_futures=True)
            typer.echo(f"{chip.name} with {chip.sm_count} SMs: {counted(len(specializations), 'kernel')}")
        _require_kept(binaries)
    typer.echo(f"They are in {cache.directory()}")
