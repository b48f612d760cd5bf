"""`lanewise bench overheads`: what launching, first calls, compiling and simulating cost the host.

The rows that compare with Triton and PyTorch import them on need, so that the others work without them.
"""

from __future__ import annotations

import multiprocessing
import os
import sys
import tempfile
import tracemalloc
from collections.abc import Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
from rich.table import Table

import lanewise as lw
from lanewise import ops
from lanewise.bench import first_calls, harness, internals
from lanewise.bench.harness import Contender, Report, Row

if TYPE_CHECKING:
    import torch

ROWS = 64
COLUMNS = 4096
EPS = 1e-6
_GEMM_TOLERANCE = 2**-8

Contenders = dict[str, Contender]  # ours and then one peer, which take no arguments


@contextmanager
def _environment(**variables: str) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _row(measure: str, figures: Mapping[str, float], unit: str) -> Row:
    (_, ours), (peer, theirs) = figures.items()
    return {"measure": measure, "unit": unit, "lanewise": ours, "peer": peer, "theirs": theirs}


def _check_rms_norm(found: torch.Tensor, x: torch.Tensor, weight: torch.Tensor) -> None:
    import torch

    exact = torch.nn.functional.rms_norm(x.double(), weight.shape, weight.double(), EPS)
    torch.testing.assert_close(found.double(), exact, rtol=2**-7, atol=1e-6)


def _check_gemm(contenders: Contenders, a: torch.Tensor, b: torch.Tensor) -> None:
    error_of = harness.error_against(a.double() @ b.double())
    for name, contender in contenders.items():
        harness.require_accurate(f"the GEMM by {name}", error_of(contender()), _GEMM_TOLERANCE)


# Launching


@lw.kernel
def add(x: lw.Tensor, y: lw.Tensor, z: lw.Tensor) -> None:
    i = lw.block_idx.x * lw.block_dim.x + lw.thread_idx.x
    z[i] = x[i] + y[i]


def _launch_row(measure: str, contenders: Contenders, calls: int = 500) -> Row:
    import torch

    times = harness.host_microseconds(contenders, calls, rounds=41, synchronize=torch.cuda.synchronize)
    return _row(measure, times, "µs")


def _launch_kernel() -> Row:
    import torch

    from lanewise.bench import peers

    x, y, z = (harness.randn(1024, dtype=torch.float32) for _ in range(3))
    triton_add = peers.jit(peers.add_kernel)
    contenders: Contenders = {
        "lanewise": lambda: add[4, 256](x, y, z),
        "triton": lambda: triton_add[(4,)](x, y, z, 256),
    }
    for launch in contenders.values():
        z.zero_()
        launch()
        torch.testing.assert_close(z, x + y)
    return _launch_row("launch with three tensors", contenders)


def _launch_rms_norm() -> Row:
    import torch

    x = harness.randn(1, 1024)
    weight = harness.randn(1024)
    _check_rms_norm(ops.rms_norm(x, weight, EPS), x, weight)
    contenders: Contenders = {
        "lanewise": lambda: ops.rms_norm(x, weight, EPS),
        "F.rms_norm": lambda: torch.nn.functional.rms_norm(x, (1024,), weight, EPS),
    }
    return _launch_row("eager RMSNorm, 1 × 1024", contenders)


def _pytorch_rows() -> list[Row]:
    from lanewise.bench import pytorch_calls

    return [_launch_row(*case) for case in pytorch_calls.cases()]


# New shapes and new processes


def _first_call_rows() -> list[Row]:
    """The cache must be empty."""

    def row(measure: str, peer: str, seconds: tuple[float, float], unit: str = "ms") -> Row:
        ours, theirs = (time * {"ms": 1e3, "µs": 1e6}[unit] for time in seconds)
        return _row(measure, {"lanewise": ours, peer: theirs}, unit)

    with first_calls.new_processes(4) as processes:
        cold, warm = (process.submit(first_calls.new_row_counts).result() for process in processes[:2])
        linear = processes[1].submit(first_calls.new_linear_row_counts).result()
        cold_int8, int8 = (process.submit(first_calls.new_int8_lengths).result() for process in processes[2:])
        exact = processes[-1].submit(first_calls.new_exact_lengths).result()
    row_counts = f"{len(cold.ours)} new row counts for matmul"
    their_matmul = warm.medians()[1]
    their_attention = "F.scaled_dot_product_attention"
    return [
        row(f"{row_counts}, empty cache", "torch.matmul", cold.totals()),
        row(f"{row_counts}, warm cache", "torch.matmul", warm.totals()),
        row("a new row count, median", "torch.matmul", warm.medians(), "µs"),
        row(f"{len(linear.ours)} new row counts for INT8 linear, empty cache", "F.linear", linear.totals()),
        row("a new row count for INT8 linear, median", "F.linear", linear.medians(), "µs"),
        row("a new length of exact attention, median", "torch.matmul", (exact.medians()[0], their_matmul), "µs"),
        row("a new length of INT8 attention, median", "torch.matmul", (int8.medians()[0], their_matmul), "µs"),
        row("first int8_attention, empty cache", their_attention, cold_int8.firsts()),
        row("first int8_attention, warm cache", their_attention, int8.firsts()),
    ]


# Compiling


def _slow_row(measure: str, contenders: Contenders, rounds: int = 9) -> Row:
    """For calls that take milliseconds, and so are timed one at a time."""
    times = harness.host_microseconds(contenders, calls=1, rounds=rounds)
    return _row(measure, {name: microseconds / 1000 for name, microseconds in times.items()}, "ms")


@contextmanager
def _without_disk_caches() -> Iterator[None]:
    with (
        tempfile.TemporaryDirectory() as folder,
        _environment(LANEWISE_CACHE_BYTES="0", TRITON_ALWAYS_COMPILE="1", TRITON_CACHE_DIR=folder),
    ):
        yield


def _compile_rms_norm() -> Row:
    from lanewise.bench import peers

    x = harness.randn(ROWS, COLUMNS)
    weight = harness.randn(COLUMNS)
    out = x.new_empty(x.shape)
    contenders: Contenders = {
        "lanewise": lambda: internals.recompiled_rms_norm(x, weight, out, EPS),
        "triton": lambda: peers.rms_norm(peers.jit(peers.rms_norm_kernel), x, weight, EPS),
    }
    with _without_disk_caches():
        row = _slow_row(f"compile RMSNorm, N = {COLUMNS}", contenders)
    _check_rms_norm(out, x, weight)
    return row


def _compile_matmul(target: lw.Target) -> Row:
    from lanewise.bench import peers

    a = harness.randn(COLUMNS, COLUMNS)
    b = harness.randn(COLUMNS, COLUMNS).T
    contenders: Contenders = {
        "lanewise": lambda: internals.recompiled_matmul(a, b),
        "triton": lambda: peers.persistent_matmul(peers.jit(peers.persistent_matmul_kernel), a, b, target.sm_count),
    }
    _check_gemm(contenders, a, b)
    with _without_disk_caches():
        return _slow_row(f"compile matmul, {COLUMNS}³", contenders, rounds=3)


def _gpu_rows() -> list[Row]:
    rows = [_launch_kernel(), _launch_rms_norm(), _compile_rms_norm()]
    target = harness.target()
    if target.matches("sm_90a"):
        rows.append(_compile_matmul(target))
    return rows


# Simulating


def _simulate_rms_norm() -> Row:
    import torch

    from lanewise.bench import peers

    x = torch.randn(ROWS, COLUMNS, dtype=torch.float16)
    weight = torch.randn(COLUMNS, dtype=torch.float16)
    kernel = peers.jit(peers.rms_norm_kernel)
    contenders: Contenders = {
        "lanewise": lambda: ops.rms_norm(x, weight, EPS),
        "triton": lambda: peers.rms_norm(kernel, x, weight, EPS),
    }
    for contender in contenders.values():
        _check_rms_norm(contender(), x, weight)
    return _slow_row(f"simulate RMSNorm, {ROWS} × {COLUMNS}", contenders)


def _simulate_matmul() -> Row:
    import torch

    from lanewise.bench import peers

    a = torch.randn(256, 256, dtype=torch.float16)
    b = torch.randn(256, 256, dtype=torch.float16).T
    kernel = peers.jit(peers.square_matmul_kernel)
    contenders: Contenders = {
        "lanewise": lambda: ops.matmul(a, b),
        "triton": lambda: peers.square_matmul(kernel, a, b),
    }
    _check_gemm(contenders, a, b)
    return _slow_row("simulate matmul, 256³", contenders)


def _simulator_rows() -> list[Row]:
    """In a process of their own, because Triton chooses its interpreter when it is imported."""
    with _environment(TRITON_INTERPRET="1"), ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return [process.submit(measure).result() for measure in (_simulate_rms_norm, _simulate_matmul)]


def _peak_megabytes(contender: Contender) -> float:
    tracemalloc.start()
    contender()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def _scaling_rows() -> list[Row]:
    """How the simulator's time and memory grow with ten times the rows."""
    random = np.random.default_rng(0)
    weight = np.ones(COLUMNS, np.float16)
    large = random.standard_normal((10 * ROWS, COLUMNS)).astype(np.float16)
    small = random.standard_normal((ROWS, COLUMNS)).astype(np.float16)
    contenders: Contenders = {
        "lanewise": lambda: ops.rms_norm(large, weight),
        f"{ROWS} rows": lambda: ops.rms_norm(small, weight),
    }
    time_row = _slow_row(f"simulate {len(large)} rows: time", contenders)
    peaks = {name: _peak_megabytes(contender) for name, contender in contenders.items()}
    return [time_row, _row(f"simulate {len(large)} rows: peak memory", peaks, "MB")]


def _table(results: list[Row]) -> Table:
    table = Table("", "Lanewise", "against", "", "ratio")
    for row in results:
        ours = f"{row['lanewise']:.1f} {row['unit']}"
        theirs = f"{row['theirs']:.1f} {row['unit']}"
        table.add_row(row["measure"], ours, row["peer"], theirs, f"{row['lanewise'] / row['theirs']:.2f}")
    return table


def _rows_against_pytorch() -> list[Row]:
    with (
        tempfile.TemporaryDirectory() as folder,
        _environment(LANEWISE_CACHE_DIR=folder, LANEWISE_CACHE_BYTES=str(2**30)),
    ):
        return _first_call_rows() + _pytorch_rows()


def run(pytorch_only: bool = False) -> Report:
    results = []
    device = None
    if pytorch_only:
        device = harness.gpu_name()
        results = _rows_against_pytorch()
        return Report("overheads", device, {}, results, _table(results))
    if missing := [name for name in ("torch", "triton") if not harness.is_installed(name)]:
        print(f"The peers are left out: pip install {' '.join(missing)}", file=sys.stderr)
    else:
        try:
            device = harness.gpu_name()
        except lw.UnavailableError as error:
            print(f"The GPU's rows are left out: {error}", file=sys.stderr)
        else:
            results += _gpu_rows() + _rows_against_pytorch()
        results += _simulator_rows()
    results += _scaling_rows()
    return Report("overheads", device, {}, results, _table(results))
