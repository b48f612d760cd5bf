"""`lanewise demo`: compiles, runs and checks one operator, on whatever this machine has."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import numpy as np
import numpy.typing as npt
import typer

import lanewise as lw
from lanewise import ops
from lanewise.runtime.backends import cuda
from lanewise.runtime.watchers.dry_run import DryRun

ROWS = 64
COLUMNS = 4096
EPS = 1e-6
TOLERANCE = 1e-3


@contextmanager
def _on_gpu(gpu: cuda.Device, array: npt.NDArray[np.float16]) -> Iterator[SimpleNamespace]:
    """A copy of a NumPy array on the GPU, which is copied back afterwards. It needs no array library."""
    with gpu.current():
        address = gpu.allocate(array.nbytes)
        try:
            gpu.upload(address, array, 0)
            layout = {"shape": array.shape, "typestr": array.dtype.str, "data": (address, False), "version": 3}
            yield SimpleNamespace(__cuda_array_interface__=layout)
            gpu.download(array, address, 0)
        finally:
            gpu.free(address)


def demo() -> None:
    """Compile RMSNorm, run it on the GPU or else in the simulator, and check it against float64."""
    random = np.random.default_rng(0)
    x = random.standard_normal((ROWS, COLUMNS)).astype(np.float16)
    weight = random.standard_normal(COLUMNS).astype(np.float16)
    y = np.full_like(x, np.nan)
    typer.echo(f"RMSNorm of {ROWS} × {COLUMNS} f16 numbers")
    try:
        gpu = cuda.device(0)
        target = gpu.target
        place = f"on the GPU, {gpu.name}"
    except lw.UnavailableError as error:
        gpu = None
        target = lw.target_of(x)
        place = f"in the simulator, because {error}"

    with lw.simulate(target):  # which makes host arrays stand for that target's
        launches = DryRun(lambda: ops.rms_norm(x, weight, EPS, out=y)).launches
    try:
        for pending in launches:
            built = pending.specialization.build()
            typer.echo(f"compiled  for {target.name}: {built.registers} registers, {built.spill_bytes} bytes spilled")
    except lw.UnavailableError as error:
        typer.echo(f"compiled  nothing: {error}")
        gpu = None
        place = "in the simulator"

    with ExitStack() as stack:
        arrays = [stack.enter_context(_on_gpu(gpu, array)) if gpu else array for array in (x, weight, y)]
        ops.rms_norm(arrays[0], arrays[1], EPS, out=arrays[2])
    typer.echo(f"ran       {place}")

    exact = x.astype(np.float64)
    exact = exact / np.sqrt(np.mean(exact**2, axis=1, keepdims=True) + EPS) * weight
    relative_error = np.linalg.norm(y - exact) / np.linalg.norm(exact)
    is_correct = relative_error < TOLERANCE
    typer.echo(f"result    y[0, :4] = {y[0, :4]}")
    typer.echo(
        f"checked   against float64: relative error {relative_error:.1e}, {'correct' if is_correct else 'WRONG'}"
    )
    if not is_correct:
        raise typer.Exit(1)
