"""`lanewise bench matmul`."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Callable
from enum import Enum
from typing import Annotated, Any, NamedTuple

import typer
from rich.console import Console
from rich.table import Table

import lanewise as lw
from lanewise import ops
from lanewise.bench import harness

STANDARD_SHAPES = (
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (128, 8192, 8192),
    (4000, 5000, 3000),
)
# These test the rule that picks a tiling, so they are kept out of the measurements that it is fitted to.
HELD_OUT_SHAPES = ((3072, 3072, 3072), (8192, 2560, 6400), (704, 9728, 3584), (16, 12288, 4096), (6000, 1000, 2000))
_TYPES = {"f16": ("float16", 1e-3), "bf16": ("bfloat16", 4e-3), "e4m3": ("float8_e4m3fn", 4e-3)}  # and tolerances
# A round lasts some 40 ms, so that all contenders see much the same heat.
_ROUND_FLOPS = 3e13
_MOST_ITERATIONS = 20


class Type(str, Enum):
    f16 = "f16"
    bf16 = "bf16"
    e4m3 = "e4m3"


class Case(NamedTuple):
    M: int
    N: int
    K: int
    dtype: str = "bf16"
    bias_relu: bool = False
    b_is_transposed: bool = True


def _contenders(torch: Any, case: Case) -> dict[str, Callable[..., Any]]:
    if case.bias_relu:
        return {
            "lanewise": lambda a, b, bias: ops.matmul(a, b, bias=bias, activation="relu"),
            "torch._addmm_activation": lambda a, b, bias: torch._addmm_activation(bias, a, b),
            "torch.addmm, relu_": lambda a, b, bias: torch.addmm(bias, a, b).relu_(),
        }
    if case.dtype != "e4m3":
        return {"lanewise": ops.matmul, "torch.matmul": torch.matmul}
    one = torch.ones((), device="cuda")
    scaled = functools.partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
    return {"lanewise": ops.matmul, "torch._scaled_mm": scaled}


def _measure(torch: Any, case: Case) -> list[dict[str, Any]]:
    m, n, k = case[:3]
    name, tolerance = _TYPES[case.dtype]

    def normal(*shape: int) -> Any:
        return torch.randn(shape, device="cuda").to(getattr(torch, name))

    inputs = normal(m, k), normal(n, k).T if case.b_is_transposed else normal(k, n), *[normal(n)] * case.bias_relu
    exact = inputs[0].double() @ inputs[1].double()
    exact = (exact + inputs[2].double()).relu() if case.bias_relu else exact
    contenders = _contenders(torch, case)
    scale = exact.norm().clamp_min(1e-300)
    errors = {name: ((function(*inputs) - exact).norm() / scale).item() for name, function in contenders.items()}
    harness.require_accurate(f"{m} × {n} × {k}", errors["lanewise"], tolerance)
    flops = 2 * m * n * k
    sets = harness.sets_for(sum(x.nbytes for x in inputs))
    iterations = min(math.ceil(_ROUND_FLOPS / (flops * sets)), _MOST_ITERATIONS)
    times = lw.benchmark(contenders, *inputs, warmup=lw.cdiv(iterations, 4), iterations=iterations, rounds=10)
    peer = min(time for name, time in times.items() if name != "lanewise")
    return [
        {**case._asdict(), "contender": name, "microseconds": time, "tflops": flops / time / 1e6}
        | {"of_best_peer": peer / time, "error": errors[name]}
        for name, time in times.items()
    ]


def _table(title: str, results: list[dict[str, Any]]) -> Table:
    table = Table("M × N × K", "", title=title)
    for heading in ("µs", "TFLOP/s", "of peer", "error"):
        table.add_column(heading, justify="right")
    for row in results:
        case = "{M} × {N} × {K} {dtype}".format(**row) + " + bias, ReLU" * row["bias_relu"]
        figures = "{microseconds:.1f} {tflops:.0f} {of_best_peer:.3f} {error:.2e}".format(**row).split()
        table.add_row(case if row["contender"] == "lanewise" else "", row["contender"], *figures)
    return table


def matmul(
    m: Annotated[int | None, typer.Option("--M", min=1, help="Rows. With no size or type, standard cases.")] = None,
    n: Annotated[int | None, typer.Option("--N", min=1, help="Columns.")] = None,
    k: Annotated[int | None, typer.Option("--K", min=1, help="Terms in each sum.")] = None,
    dtype: Annotated[Type | None, typer.Option(help="Of both operands; bf16 by default.")] = None,
    bias_relu: Annotated[bool, typer.Option("--bias-relu", help="Add a bias and apply ReLU.")] = False,
    row_major_b: Annotated[bool, typer.Option("--row-major-b", help="Keep b as [K, N], not as a weight.")] = False,
    as_json: harness.AsJson = False,
) -> None:
    """Check the matrix product against float64, then time it beside cuBLAS."""
    case = Case(m or 4096, n or 4096, k or 4096, (dtype or Type.bf16).value, bias_relu, not row_major_b)
    if dtype is Type.e4m3 and (bias_relu or row_major_b or case.N % 16 or case.K % 16):
        raise typer.BadParameter("PyTorch's fp8 product needs N and K in multiples of 16, and neither other option")
    cases = [case]
    if is_standard := not (m or n or k or dtype or bias_relu):
        cases = [case._replace(M=m, N=n, K=k) for m, n, k in STANDARD_SHAPES + HELD_OUT_SHAPES]
        cases += [case._replace(bias_relu=True), Case(8192, 8192, 8192, "e4m3")]
    torch = harness.torch_on_gpu()
    try:
        results = [row for case in cases for row in _measure(torch, case)]
    except torch.OutOfMemoryError:
        raise typer.BadParameter("the product and its float64 reference do not fit in the GPU's memory") from None
    if as_json:
        harness.print_json("matmul", torch.cuda.get_device_name(), {}, results)
        return
    Console().print(_table(f"Matrix products on {torch.cuda.get_device_name()}", results))
    if is_standard:
        ratios = [row["of_best_peer"] for row in results if row["contender"] == "lanewise"][: len(STANDARD_SHAPES)]
        typer.echo(f"Geometric mean of the first {len(ratios)}: {statistics.geometric_mean(ratios):.3f}")
