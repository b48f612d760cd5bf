"""`lanewise export`: writes the kernel that a script launches as a fatbin, its source and a C header."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

from lanewise.cli.common import fail, named_target, plain_errors
from lanewise.cli.scripts import Script, ScriptArguments, kernel_names, launches_of, require_current
from lanewise.ir.targets import DEFAULT_TARGET
from lanewise.runtime.tools.export import export_classified, fatbin_library, nvidia_targets


def export(
    script: Script,
    to: Annotated[Path, typer.Option(file_okay=False, help="The folder for the files.")],
    arguments: ScriptArguments = None,
    kernel: Annotated[str | None, typer.Option(help="Which one, if the script launches several.")] = None,
    name: Annotated[str | None, typer.Option(help="For the files and C functions. By default the kernel's.")] = None,
    target: Annotated[
        list[str] | None, typer.Option(help="Repeat it for several. By default all of NVIDIA's that can run it.")
    ] = None,
) -> None:
    """Write the kernel that a script launches as a fatbin, its source and a C header. No GPU is needed."""
    chips = [named_target(each) for each in target or ()]
    with plain_errors():
        targets = nvidia_targets(chips) if chips else None
        fatbin_library()  # before the script takes its time
        launches = launches_of(script, arguments, chips[0] if chips else DEFAULT_TARGET, kernel)
        names = kernel_names(launches)
        if len(names) > 1:
            fail(f"{script} launches {', '.join(names)}; choose one with --kernel")
        if len(launches) > 1:
            fail(f"{script} launches {len(launches)} specialisations of {names[0]}; export each with lw.export")
        (pending,) = launches
        require_current(pending.specialization)
        done = export_classified(pending.launch, pending.arguments, to, name, targets)
    for chip, reason in done.skipped.items():
        typer.echo(f"Left out {chip}: {reason}")
    typer.echo(f"Exported {names[0]} for {', '.join(done.targets)}:")
    for path in (done.header, done.fatbin, done.source, done.manifest):
        typer.echo(f"  {path}")
