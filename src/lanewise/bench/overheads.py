"""`lanewise bench overheads`: what launching, compiling and simulating cost the host."""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
import typer
from rich.console import Console
from rich.table import Table

import lanewise as lw
from lanewise import ops
from lanewise.bench import harness
from lanewise.ops import norm
from lanewise.ops.gemm import hopper

ROWS = 64
COLUMNS = 4096
EPS = 1e-6
Row = dict[str, Any]
Contenders = dict[str, Callable[[], Any]]


@lw.kernel
def add(x: lw.Tensor, y: lw.Tensor, z: lw.Tensor) -> None:
    i = lw.block_idx.x * lw.block_dim.x + lw.thread_idx.x
    z[i] = x[i] + y[i]


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _row(measure: str, times: dict[str, float], unit: str = "µs") -> Row:
    (_, ours), (peer, theirs) = times.items()
    scale = 1000 if unit == "ms" else 1
    return {"measure": measure, "unit": unit, "lanewise": ours / scale, "peer": peer, "theirs": theirs / scale}


def _agree(torch: Any, found: Any, x: Any, weight: Any) -> None:
    exact = torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), EPS)
    torch.testing.assert_close(found.double(), exact, rtol=2**-7, atol=1e-6)


def _on_gpu(torch: Any, peers: Any) -> Iterator[Row]:
    x, y, z = (torch.randn(1024, device="cuda") for _ in range(3))
    theirs = peers.jit(peers.add)
    launches: Contenders = {"lanewise": lambda: add[4, 256](x, y, z), "triton": lambda: theirs[(4,)](x, y, z, 256)}
    for launch in launches.values():
        z.zero_()
        launch()
        torch.testing.assert_close(z, x + y)
    yield _row("launch with three tensors", harness.host_microseconds(launches, 500, 41, torch.cuda.synchronize))

    row, weight = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in ((1, 1024), (1024,)))
    _agree(torch, ops.rms_norm(row, weight, EPS), row, weight)
    calls = {
        "lanewise": lambda: ops.rms_norm(row, weight, EPS),
        "F.rms_norm": lambda: torch.nn.functional.rms_norm(row, (1024,), weight, EPS),
    }
    yield _row("eager RMSNorm, 1 × 1024", harness.host_microseconds(calls, 500, 41, torch.cuda.synchronize))

    rows, weight = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in ((ROWS, COLUMNS), (COLUMNS,)))
    out = torch.empty_like(rows)

    def ours() -> None:
        launch, settings = norm.configure((ROWS, COLUMNS), lw.bf16, lw.target_of(rows))
        fresh = lw.kernel(norm.rms_norm_rows.__wrapped__)  # type: ignore[attr-defined]
        fresh.configure(launch.grid, launch.block, pdl=settings["PDL"])(rows, weight, out, EPS, **settings)

    builds = {"lanewise": ours, "triton": lambda: peers.rms_norm(peers.jit(peers.normalise), rows, weight, EPS)}
    times = _uncached(builds, 9)
    _agree(torch, out, rows, weight)
    yield _row(f"compile RMSNorm, N = {COLUMNS}", times, "ms")

    if (target := lw.target_of(rows)).matches("sm_90a"):
        a, b = (torch.randn(COLUMNS, COLUMNS, dtype=torch.bfloat16, device="cuda") for _ in range(2))

        def our_product() -> Any:
            hopper.hopper_matmul._specializations.clear()
            return lw.operator(ops.matmul.__wrapped__)(a, b.T)  # type: ignore[attr-defined]

        builds = {
            "lanewise": our_product,
            "triton": lambda: peers.matmul(peers.jit(peers.multiply), a, b.T, target.sm_count),
        }
        _multiply_rightly(builds, a, b.T)
        yield _row(f"compile matmul, {COLUMNS}³", _uncached(builds, 3), "ms")


def _uncached(builds: Contenders, rounds: int) -> dict[str, float]:
    with (
        tempfile.TemporaryDirectory() as folder,
        _environment(LANEWISE_CACHE_BYTES="0", TRITON_ALWAYS_COMPILE="1", TRITON_CACHE_DIR=folder),
    ):
        return harness.host_microseconds(builds, 1, rounds)


def _multiply_rightly(contenders: Contenders, a: Any, b: Any) -> None:
    exact = a.double() @ b.double()
    for name, run in contenders.items():
        if not (run() - exact).norm() < 2**-8 * exact.norm():
            raise AssertionError(f"the product by {name} is wrong")


def _interpreted() -> list[Row]:
    import torch

    from lanewise.bench import peers

    x, weight = (torch.randn(shape, dtype=torch.float16) for shape in ((ROWS, COLUMNS), (COLUMNS,)))
    theirs = peers.jit(peers.normalise)
    runs: Contenders = {
        "lanewise": lambda: ops.rms_norm(x, weight, EPS),
        "triton": lambda: peers.rms_norm(theirs, x, weight, EPS),
    }
    for run in runs.values():
        _agree(torch, run(), x, weight)
    normalising = _row(f"simulate RMSNorm, {ROWS} × {COLUMNS}", harness.host_microseconds(runs, 1, 9), "ms")

    a, b = (torch.randn(256, 256, dtype=torch.float16) for _ in range(2))
    product = peers.jit(peers.multiply_squares)
    runs = {"lanewise": lambda: ops.matmul(a, b.T), "triton": lambda: peers.square_matmul(product, a, b.T)}
    _multiply_rightly(runs, a, b.T)
    return [normalising, _row("simulate matmul, 256³", harness.host_microseconds(runs, 1, 9), "ms")]


def _simulated() -> list[Row]:
    """In a process of its own, because Triton chooses its interpreter when it is imported."""
    with _environment(TRITON_INTERPRET="1"), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_interpreted).result()


def _growth() -> Iterator[Row]:
    random = np.random.default_rng(0)
    weight = np.ones(COLUMNS, np.float16)
    large, small = (random.standard_normal((rows, COLUMNS)).astype(np.float16) for rows in (10 * ROWS, ROWS))
    runs: Contenders = {
        "lanewise": lambda: ops.rms_norm(large, weight),
        f"{ROWS} rows": lambda: ops.rms_norm(small, weight),
    }
    yield _row(f"simulate {10 * ROWS} rows: time", harness.host_microseconds(runs, 1, 9), "ms")
    peaks = {}
    for name, run in runs.items():
        tracemalloc.start()
        run()
        peaks[name] = tracemalloc.get_traced_memory()[1] / 1e6
        tracemalloc.stop()
    yield _row(f"simulate {10 * ROWS} rows: peak memory", peaks, "MB")


def overheads(as_json: harness.AsJson = False) -> None:
    """Time launching, compiling and simulating beside Triton and PyTorch. The simulator's rows need no GPU."""
    results = []
    device = None
    if missing := [name for name in ("torch", "triton") if not importlib.util.find_spec(name)]:
        typer.echo(f"The peers are left out: pip install {' '.join(missing)}", err=True)
    else:
        import torch

        from lanewise.bench import peers

        try:
            device = harness.torch_on_gpu().cuda.get_device_name()
        except lw.UnavailableError as error:
            typer.echo(f"The GPU's rows are left out: {error}", err=True)
        results += [*(_on_gpu(torch, peers) if device else ()), *_simulated()]
    results += _growth()
    if as_json:
        harness.print_json("overheads", device, {}, results)
        return
    table = Table("", "Lanewise", "against", "", "ratio")
    for row in results:
        ours, theirs = (f"{row[key]:.1f} {row['unit']}" for key in ("lanewise", "theirs"))
        table.add_row(row["measure"], ours, row["peer"], theirs, f"{row['lanewise'] / row['theirs']:.2f}")
    Console().print(table)
