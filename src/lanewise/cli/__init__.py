"""The `lanewise` command."""

from __future__ import annotations

import sys

import typer

import lanewise as lw
from lanewise.bench import attention, conversions, decode, matmul, norm, norm_backward, overheads
from lanewise.cli import cache, check, demo, doctor, export, layout, show

app = typer.Typer(help=lw.__doc__, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command()(check.check)
app.command()(demo.demo)
app.command()(doctor.doctor)
app.command()(export.export)
app.command()(layout.layout)
app.command()(show.show)
app.add_typer(cache.app, name="cache")

bench = typer.Typer(help="Check and time Lanewise beside its peers.", no_args_is_help=True)
bench.command("rms-norm")(norm.rms_norm)
bench.command("rms-norm-backward")(norm_backward.rms_norm_backward)
bench.command("rms-norm-linear")(decode.rms_norm_linear)
bench.command()(matmul.matmul)
bench.command()(attention.attention)
bench.command()(conversions.conversions)
bench.command()(overheads.overheads)
app.add_typer(bench, name="bench")


def main() -> None:
    try:
        app()
    except (lw.UnavailableError, lw.DriverError) as error:
        sys.exit(f"lanewise: {error}")
