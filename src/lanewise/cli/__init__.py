"""The `lanewise` command."""

from __future__ import annotations

import sys

import typer

import lanewise as lw
from lanewise.cli import bench, cache, check, demo, doctor, export, layout, show

app = typer.Typer(help=lw.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(check.check)
app.command()(demo.demo)
app.command()(doctor.doctor)
app.command()(export.export)
app.command()(layout.layout)
app.command()(show.show)
app.add_typer(cache.app, name="cache")
app.add_typer(bench.app, name="bench")


def main() -> None:
    try:
        app()
    except (lw.UnavailableError, lw.DriverError) as error:
        sys.exit(f"lanewise: {error}")
