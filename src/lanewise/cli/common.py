"""What the commands share: how they read a target, count things and fail."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import typer

from lanewise.ir.source import CompileError
from lanewise.ir.targets import Target, find_target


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


def counted(count: int, noun: str, plural: str = "s") -> str:
    ending = "" if count == 1 else plural
    return f"{count:,} {noun}{ending}"
