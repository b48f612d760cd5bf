"""`lanewise bench rms-norm` and `lanewise bench layer-norm`."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

from lanewise import ops
from lanewise.bench import harness
from lanewise.bench.harness import Baseline, Benchmark, Contender, ErrorMeter, Inputs, Ratio, Timing


class Case(NamedTuple):
    M: int = 8192
    N: int = 4096

    def __str__(self) -> str:
        return f"{self.M} × {self.N}"


STANDARD_CASES = (
    Case(2048, 4096),
    Case(32768, 1024),
    Case(32768, 4096),
    Case(16384, 5120),
    Case(8192, 8192),
    Case(2048, 32768),
    Case(2048, 131072),
    Case(1024, 262144),
    Case(262144, 128),
    Case(8192, 4099),
    Case(16384, 768),
    Case(32768, 384),
)
TOLERANCES = {"f16": 1e-3, "bf16": 8e-3, "f32": 1e-5}
_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "f32": torch.float32}
_CHECKED_AT_ONCE = 1 << 26  # elements in float64
# The driver's copy and an elementwise kernel, either of which may be the faster.
_COPY = Baseline("copy", [lambda x, *_: x.clone(), lambda x, *_: -x])


class Settings(NamedTuple):
    dtype: str
    weight: bool
    eps: float
    tolerance: float
    warmup: int
    iterations: int


class Norm(NamedTuple):
    """What tells one norm from another. Its parameters are the weight and perhaps a bias, and may be None."""

    name: str
    title: str
    parameter_count: int
    ours: Callable[..., torch.Tensor]  # (x, *parameters, eps)
    exact: Callable[..., torch.Tensor]  # the same, for x in float64
    pytorch: Callable[..., torch.Tensor]  # (x, shape, *parameters, eps)
    has_triton_peer: bool = False


def _exact_rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor:
    normalized = x * (x.square().mean(1, keepdim=True) + eps).rsqrt()
    return normalized if weight is None else normalized * weight.double()


def _exact_layer_norm(
    x: torch.Tensor, weight: torch.Tensor | None, bias: torch.Tensor | None, eps: float
) -> torch.Tensor:
    scaled = _exact_rms_norm(x - x.mean(1, keepdim=True), weight, eps)
    return scaled if bias is None else scaled + bias.double()


RMS_NORM = Norm(
    name="rms-norm",
    title="RMSNorm",
    parameter_count=1,
    ours=lambda x, weight, eps: ops.rms_norm(x, weight, eps),
    exact=_exact_rms_norm,
    pytorch=F.rms_norm,
    has_triton_peer=True,
)
LAYER_NORM = Norm(
    name="layer-norm",
    title="LayerNorm",
    parameter_count=2,
    ours=lambda x, weight, bias, eps: ops.layer_norm(x, weight, bias, eps),
    exact=_exact_layer_norm,
    pytorch=F.layer_norm,
)
NORMS = {norm.name: norm for norm in (RMS_NORM, LAYER_NORM)}


def _contenders(norm: Norm, n: int, eps: float) -> dict[str, Contender]:
    pytorch = norm.pytorch

    def eager(x: torch.Tensor, *parameters: torch.Tensor | None) -> torch.Tensor:
        return pytorch(x, (n,), *parameters, eps)

    torch.compiler.reset()  # or the shapes before this one would count towards its limit on recompiling
    found: dict[str, Contender] = {"lanewise": lambda *inputs: norm.ours(*inputs, eps), f"F.{pytorch.__name__}": eager}
    if harness.is_installed("triton"):
        from lanewise.bench import peers

        found["torch.compile"] = torch.compile(eager, dynamic=False)
        if norm.has_triton_peer and n <= peers.LONGEST_ROW:
            found["triton"] = functools.partial(peers.rms_norm, peers.jit(peers.rms_norm_kernel), eps=eps)
    return found


def _reference(norm: Norm, eps: float, x: torch.Tensor, *parameters: torch.Tensor | None) -> ErrorMeter:
    """The error is the largest relative error of any row. NaN counts as infinite."""
    chunk_rows = max(_CHECKED_AT_ONCE // x.shape[1], 1)

    def worst_error(y: torch.Tensor) -> float:
        worst = 0.0
        for x_chunk, y_chunk in zip(x.split(chunk_rows), y.split(chunk_rows), strict=True):
            exact = norm.exact(x_chunk.double(), *parameters, eps)
            errors = (y_chunk - exact).norm(dim=1) / exact.norm(dim=1).clamp_min(1e-300)
            worst = max(worst, errors.nan_to_num(math.inf).max().item())
        return worst

    return worst_error


def benchmark(norm: Norm, cases: Sequence[Case], settings: Settings) -> Benchmark[Case]:
    dtype = _DTYPES[settings.dtype]

    def bytes_moved(case: Case) -> int:
        return int(2 * case.M * case.N * dtype.itemsize)

    def make_inputs(case: Case) -> list[Inputs]:
        """All the sets share one weight and bias."""
        parameters = [
            harness.randn(case.N, dtype=dtype) if settings.weight else None for _ in range(norm.parameter_count)
        ]
        sets = harness.sets_for(bytes_moved(case))
        return [(harness.randn(case.M, case.N, dtype=dtype), *parameters) for _ in range(sets)]

    return Benchmark(
        name=norm.name,
        title=f"{norm.title} in {settings.dtype}",
        cases=cases,
        case_heading="M × N",
        make_inputs=make_inputs,
        reference=lambda case, *inputs: _reference(norm, settings.eps, *inputs),
        contenders=lambda case, *inputs: _contenders(norm, case.N, settings.eps),
        tolerance=settings.tolerance,
        work=bytes_moved,
        baseline=_COPY,
        ratios=[Ratio("of_copy", "of copy", against=["copy"])],
        timing=Timing(settings.warmup, settings.iterations),
        settings=settings._asdict(),
    )
