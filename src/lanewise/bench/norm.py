"""`lanewise bench rms-norm`."""

from __future__ import annotations

import functools
import importlib.util
import math
from collections.abc import Callable
from enum import Enum
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

from lanewise import ops
from lanewise.bench import harness

STANDARD_SHAPES = (
    (2048, 4096),
    (32768, 1024),
    (32768, 4096),
    (16384, 5120),
    (8192, 8192),
    (2048, 32768),
    (2048, 131072),
    (1024, 262144),
    (262144, 128),
    (8192, 4099),
)
_TYPES = {"f16": ("float16", 1e-3), "bf16": ("bfloat16", 8e-3), "f32": ("float32", 1e-5)}  # and their tolerances
_CHECKED_AT_ONCE = 1 << 26  # elements in float64


class Type(str, Enum):
    f16 = "f16"
    bf16 = "bf16"
    f32 = "f32"


def _contenders(torch: Any, n: int, eps: float) -> dict[str, Callable[..., Any]]:
    def eager(x: Any, weight: Any) -> Any:
        return torch.nn.functional.rms_norm(x, (n,), weight, eps)

    torch.compiler.reset()  # or the shapes before this one would count towards its limit on recompiling
    found = {"lanewise": lambda x, weight: ops.rms_norm(x, weight, eps), "F.rms_norm": eager}
    if importlib.util.find_spec("triton"):
        from lanewise.bench import peers

        found["torch.compile"] = torch.compile(eager, dynamic=False)
        if n <= peers.LONGEST_ROW:
            found["triton"] = functools.partial(peers.rms_norm, peers.jit(peers.normalise), eps=eps)
    return found


def _worst_error(y: Any, x: Any, weight: Any, eps: float) -> float:
    """The largest relative error of any row, against float64. NaN counts as infinite."""
    rows = max(_CHECKED_AT_ONCE // x.shape[1], 1)
    worst = 0.0
    for found, given in zip(y.split(rows), x.split(rows), strict=True):
        exact = given.double()
        exact = (
            exact * (exact.square().mean(1, keepdim=True) + eps).rsqrt() * (1 if weight is None else weight.double())
        )
        errors = (found - exact).norm(dim=1) / exact.norm(dim=1).clamp_min(1e-300)
        worst = max(worst, errors.nan_to_num(math.inf).max().item())
    return worst


def _measure(torch: Any, m: int, n: int, settings: dict[str, Any]) -> list[dict[str, Any]]:
    dtype = getattr(torch, _TYPES[settings["dtype"]][0])
    eps = settings["eps"]
    nbytes = 2 * m * n * dtype.itemsize
    weight = torch.randn(n, dtype=dtype, device="cuda") if settings["weight"] else None
    inputs = [(torch.randn(m, n, dtype=dtype, device="cuda"), weight) for _ in range(harness.sets_for(nbytes))]
    contenders = _contenders(torch, n, eps)
    errors = {name: _worst_error(function(*inputs[0]), *inputs[0], eps) for name, function in contenders.items()}
    harness.require_accurate(f"{m} × {n}", errors["lanewise"], settings["tolerance"])
    # The yardstick is the faster of the driver's copy and an elementwise kernel.
    copies = {"copy": lambda x, _: x.clone(), "negate": lambda x, _: -x}
    times = harness.gpu_microseconds(contenders | copies, inputs, settings["warmup"], settings["iterations"])
    times["copy"] = min(times["copy"], times.pop("negate"))
    return [
        {"M": m, "N": n, "contender": name, "microseconds": time, "gb_per_second": nbytes / time / 1000}
        | {"of_copy": times["copy"] / time, "error": errors.get(name)}
        for name, time in times.items()
    ]


def bandwidth_table(title: str, results: list[dict[str, Any]], yardstick: str) -> Table:
    """Rows give their speed as a share `of_<yardstick>`. A shape ends with the yardstick, which has no error."""
    table = Table("M × N", "", title=title)
    for heading in ("µs", "GB/s", f"of {yardstick}", "error"):
        table.add_column(heading, justify="right")
    for row in results:
        figures = f"{row['microseconds']:.1f}", f"{row['gb_per_second']:.0f}", f"{row['of_' + yardstick]:.3f}"
        shape = f"{row['M']} × {row['N']}" if row["contender"] == "lanewise" else ""
        error = "" if row["error"] is None else f"{row['error']:.1e}"
        table.add_row(shape, row["contender"], *figures, error, end_section=row["error"] is None)
    return table


def rms_norm(
    m: Annotated[int | None, typer.Option("--M", min=1, help="Rows. With no --M or --N, ten standard shapes.")] = None,
    n: Annotated[int | None, typer.Option("--N", min=1, help="Columns.")] = None,
    dtype: Annotated[Type, typer.Option(help="Of the input and the weight.")] = Type.bf16,
    no_weight: Annotated[bool, typer.Option("--no-weight", help="Normalise without a weight.")] = False,
    eps: Annotated[float, typer.Option(min=0, max=1e30, help="Added to the mean square.")] = 1e-6,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="Of a row's relative error; by default set by the type.")
    ] = None,
    warmup: Annotated[int, typer.Option(min=0, help="Untimed replays before each round.")] = 3,
    iterations: Annotated[int, typer.Option(min=1, help="Timed replays in each round.")] = 20,
    as_json: harness.AsJson = False,
) -> None:
    """Check RMSNorm against float64, then time it beside its peers and a copy of the same size."""
    tolerance = _TYPES[dtype.value][1] if tolerance is None else tolerance
    if math.isnan(eps) or not math.isfinite(tolerance):
        raise typer.BadParameter("--eps and --tolerance must be finite")
    torch = harness.torch_on_gpu()
    settings = {"dtype": dtype.value, "weight": not no_weight, "eps": eps, "tolerance": tolerance}
    settings |= {"warmup": warmup, "iterations": iterations}
    results = []
    for rows, columns in [(m or 8192, n or 4096)] if m or n else STANDARD_SHAPES:
        try:
            results += _measure(torch, rows, columns, settings)
        except torch.OutOfMemoryError:
            raise typer.BadParameter(
                f"{rows} × {columns} does not fit in the GPU's memory for every contender"
            ) from None
    if as_json:
        harness.print_json("rms-norm", torch.cuda.get_device_name(), settings, results)
    else:
        Console().print(bandwidth_table(f"RMSNorm in {dtype.value} on {torch.cuda.get_device_name()}", results, "copy"))
