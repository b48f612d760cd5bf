"""`lanewise bench rms-norm-linear`."""

from __future__ import annotations

import functools
import importlib.util
import operator
from collections.abc import Callable
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table

import lanewise as lw
from lanewise import nv, ops
from lanewise.bench import harness

STANDARD_SHAPES = ((2560, 2560), (6144, 4096), (12800, 2560), (28672, 4096), (128256, 4096))
LAYERS = 32
HIDDEN = 2560
MLP = 6400
EPS = 1e-6
TOLERANCE = 8e-3
OURS = {
    "lanewise": functools.partial(ops.rms_norm_linear, eps=EPS),
    "lanewise, constant": functools.partial(ops.rms_norm_linear, eps=EPS, constant_weights=True),
}
_READERS = (256, 16), (512, 32)  # threads, and words for each; the yardstick is the faster


@lw.kernel
def read(words: lw.Tensor, sink: lw.Tensor, COUNT: lw.Const, PDL: lw.Const) -> None:
    """Loads every word, waits for no other kernel, and hardly ever writes."""
    if PDL:
        nv.griddepcontrol_launch_dependents()
    mixed = functools.reduce(operator.xor, lw.block.load(words.tile(COUNT, lw.block_idx.x)).regs)
    if mixed == 0x7FFF7FFF:
        sink[0] = mixed


def _reader(torch: Any) -> Callable[..., None]:
    sink = torch.zeros(1, dtype=torch.int32, device="cuda")
    pdl = lw.target_of(sink).matches("sm_90+")

    def run(weight: Any, threads: int, each: int) -> None:
        words = weight.view(-1)[: weight.numel() // 2 * 2].view(torch.int32)
        read.configure(lw.cdiv(len(words), threads * each), threads, pdl=pdl)(words, sink, threads * each, pdl)

    return run


def _in_pytorch(x: Any, gamma: Any, weight: Any, residual: Any = None, activation: str | None = None) -> Any:
    import torch.nn.functional as F

    y = F.linear(x if gamma is None else F.rms_norm(x, x.shape[-1:], gamma, EPS), weight)
    if activation:
        gate, up = y.chunk(2, dim=-1)
        y = F.silu(gate) * up
    return y if residual is None else y + residual


def compiled_peer(torch: Any) -> Any:
    torch.compiler.reset()  # or the shapes before this one would count towards its limit on recompiling
    return torch.compile(_in_pytorch, dynamic=False, options={"coordinate_descent_tuning": True})


def _normal(torch: Any, *shape: int, std: float = 1.0) -> Any:
    return torch.empty(shape, dtype=torch.bfloat16, device="cuda").normal_(std=std)


def _compare(
    case: str, contenders: dict[str, Any], reader: Any, inputs: list[Any], exact: Any, nbytes: int, tolerance: float
) -> list[dict[str, Any]]:
    errors = {name: ((run(*inputs[0]) - exact).norm() / exact.norm()).item() for name, run in contenders.items()}
    for name in OURS:
        harness.require_accurate(case, errors[name], tolerance)
    readers = {str(shape): functools.partial(reader, shape) for shape in _READERS}
    times = harness.gpu_microseconds(contenders | readers, inputs, warmup=2, iterations=10)
    times["read only"] = min(times.pop(name) for name in readers)
    peer = min(times[name] for name in contenders if name not in OURS)
    return [
        {"case": case, "contender": name, "microseconds": time, "gb_per_second": nbytes / time / 1000}
        | {"of_best_peer": peer / time, "of_read": times["read only"] / time, "error": errors.get(name)}
        for name, time in times.items()
    ]


def _projection(torch: Any, m: int, n: int, k: int, compiles: bool) -> list[dict[str, Any]]:
    shapes = ((m, k), (k,), (n, k))
    nbytes = 2 * n * k
    reader = _reader(torch)
    inputs = [[_normal(torch, *shape) for shape in shapes] for _ in range(harness.sets_for(nbytes))]
    contenders = {**OURS, "eager PyTorch": _in_pytorch} | ({"torch.compile": compiled_peer(torch)} if compiles else {})
    exact = _in_pytorch(*(x.double() for x in inputs[0]))
    return _compare(
        f"{m} × {n} × {k}", contenders, lambda how, x, _, w: reader(w, *how), inputs, exact, nbytes, TOLERANCE
    )


def _layers(torch: Any, m: int) -> list[dict[str, Any]]:
    """A transformer's projections, each fed by the one before. The queries stand in for the attention's output."""
    shapes = (3 * HIDDEN, HIDDEN), (HIDDEN, HIDDEN), (2 * MLP, HIDDEN), (HIDDEN, MLP)
    sizes = [n * k for n, k in shapes]
    reader = _reader(torch)
    pool = _normal(torch, LAYERS, sum(sizes), std=0.01)
    gammas = _normal(torch, LAYERS, 2, HIDDEN)

    def run(project: Any, x: Any) -> Any:
        for weights, (first, second) in zip(pool, gammas, strict=True):
            qkv, output, gate_up, down = map(torch.Tensor.view, weights.split(sizes), shapes)
            x = project(project(x, first, qkv)[:, :HIDDEN], None, output, residual=x)
            x = project(project(x, second, gate_up, activation="swiglu"), None, down, residual=x)
        return x

    def in_float64(x: Any, gamma: Any, weight: Any, **options: Any) -> Any:
        return _in_pytorch(x, None if gamma is None else gamma.double(), weight.double(), **options)

    x = _normal(torch, m, HIDDEN)
    contenders = {name: functools.partial(run, each) for name, each in {**OURS, "eager PyTorch": _in_pytorch}.items()}
    exact = run(in_float64, x.double())
    tolerance = TOLERANCE * LAYERS**0.5
    return _compare(
        f"{LAYERS} layers", contenders, lambda how, _: reader(pool, *how), [[x]], exact, pool.nbytes, tolerance
    )


def _table(title: str, results: list[dict[str, Any]]) -> Table:
    table = Table("M × N × K", "", title=title)
    for heading in ("µs", "GB/s", "of peer", "of read", "error"):
        table.add_column(heading, justify="right")
    for row in results:
        figures = "{microseconds:.1f} {gb_per_second:.0f} {of_best_peer:.3f} {of_read:.3f}".format(**row).split()
        case = row["case"] if row["contender"] == "lanewise" else ""
        error = "" if row["error"] is None else f"{row['error']:.1e}"
        table.add_row(case, row["contender"], *figures, error, end_section=row["contender"] == "read only")
    return table


def rms_norm_linear(
    m: Annotated[int, typer.Option("--M", min=1, help="Rows of x.")] = 1,
    n: Annotated[int | None, typer.Option("--N", min=1, help="Outputs. With no --N or --K, standard cases.")] = None,
    k: Annotated[int | None, typer.Option("--K", min=1, help="Columns of x.")] = None,
    no_compile: Annotated[bool, typer.Option("--no-compile", help="Skip torch.compile, which tunes slowly.")] = False,
    as_json: harness.AsJson = False,
) -> None:
    """Check the fused projection in bf16 against float64, then time it beside PyTorch and a read of its weights."""
    torch = harness.torch_on_gpu()
    compiles = not no_compile and bool(importlib.util.find_spec("triton"))
    shapes = [(n or 4096, k or 4096)] if n or k else STANDARD_SHAPES
    try:
        results = [row for shape in shapes for row in _projection(torch, m, *shape, compiles)]
        results += [] if n or k else _layers(torch, m)
    except torch.OutOfMemoryError:
        raise typer.BadParameter("the weights and their float64 copy do not fit in the GPU's memory") from None
    if as_json:
        harness.print_json("rms-norm-linear", torch.cuda.get_device_name(), {"M": m}, results)
    else:
        Console().print(_table(f"RMSNorm and projection on {torch.cuda.get_device_name()}", results))
