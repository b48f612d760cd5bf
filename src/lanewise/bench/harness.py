"""How the benchmarks measure, and the frame of their JSON."""

from __future__ import annotations

import contextlib
import importlib.metadata
import json
import time
from collections.abc import Callable, Mapping
from typing import Annotated, Any, NoReturn

import typer

import lanewise as lw
from lanewise.runtime.tools.benchmark import gpu_microseconds as gpu_microseconds
from lanewise.runtime.tools.benchmark import interleaved
from lanewise.runtime.tools.benchmark import sets_for as sets_for
from lanewise.runtime.tools.benchmark import torch_on_gpu as torch_on_gpu

FORMAT = "lanewise-bench"
FORMAT_VERSION = 1
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]


def fail(problem: str) -> NoReturn:
    typer.echo(f"lanewise: {problem}", err=True)
    raise typer.Exit(1)


def require_accurate(case: str, error: float, tolerance: float) -> None:
    """A wrong result is not worth timing. NaN is one."""
    if not error <= tolerance:
        fail(f"the error at {case} is {error:.1e}, over the tolerance")


def host_microseconds(
    contenders: Mapping[str, Callable[[], Any]], calls: int, rounds: int, settle: Callable[[], Any] = lambda: None
) -> dict[str, float]:
    """The median time that the host spends in one call. `settle` runs between rounds, outside the time."""

    def measure(name: str) -> float:
        function = contenders[name]
        settle()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        return (time.perf_counter() - start) * 1e6 / calls

    for name in contenders:
        measure(name)
    return interleaved(measure, list(contenders), rounds)


def print_json(benchmark: str, device: str | None, settings: dict[str, Any], results: list[dict[str, Any]]) -> None:
    versions = {"lanewise": lw.__version__}
    for package in ("torch", "triton", "numpy"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    document = {"format": FORMAT, "version": FORMAT_VERSION, "benchmark": benchmark, "device": device}
    typer.echo(json.dumps(document | {"versions": versions, "settings": settings, "results": results}, indent=2))
