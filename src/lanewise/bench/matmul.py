"""`lanewise bench matmul`."""

from __future__ import annotations

import functools
import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch

import lanewise as lw
from lanewise import ops
from lanewise.bench import harness
from lanewise.bench.harness import Benchmark, Contender, ErrorMeter, Inputs, Report, Timing

STANDARD_SHAPES = (
    (2048, 2048, 2048),
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (4096, 14336, 4096),
    (4096, 4096, 14336),
    (128, 8192, 8192),
    (4000, 5000, 3000),
)
# These test the heuristic that picks a tile config, so they are kept out of the measurements that it is fitted to.
HELD_OUT_SHAPES = ((3072, 3072, 3072), (8192, 2560, 6400), (704, 9728, 3584), (16, 12288, 4096), (6000, 1000, 2000))
TOLERANCES = {"f16": 1e-3, "bf16": 4e-3, "e4m3": 4e-3}
_DTYPES = {"f16": torch.float16, "bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn}
_ROUND_FLOPS = 3e13  # some 40 ms, so that all contenders see much the same heat
_MOST_ITERATIONS = 20


class Case(NamedTuple):
    M: int
    N: int
    K: int
    dtype: str = "bf16"
    bias_relu: bool = False
    b_is_transposed: bool = True

    def __str__(self) -> str:
        epilogue = " + bias, ReLU" if self.bias_relu else ""
        return f"{self.M} × {self.N} × {self.K} {self.dtype}{epilogue}"

    @property
    def flops(self) -> int:
        return 2 * self.M * self.N * self.K


def standard_cases(b_is_transposed: bool) -> list[Case]:
    return [
        *(Case(m, n, k, b_is_transposed=b_is_transposed) for m, n, k in STANDARD_SHAPES + HELD_OUT_SHAPES),
        Case(4096, 4096, 4096, bias_relu=True, b_is_transposed=b_is_transposed),
        Case(8192, 8192, 8192, "e4m3"),  # PyTorch's FP8 GEMM takes no other layout of b
        Case(4096, 4096, 4096, "e4m3"),
        Case(32760, 5120, 5120, "e4m3"),
    ]


def _make_inputs(case: Case) -> list[Inputs]:
    """Copies of one set, as `lw.benchmark` makes them."""

    def normal(*shape: int) -> torch.Tensor:
        return harness.randn(*shape, dtype=torch.float32).to(_DTYPES[case.dtype])

    a = normal(case.M, case.K)
    b = normal(case.N, case.K).T if case.b_is_transposed else normal(case.K, case.N)
    inputs = (a, b, normal(case.N)) if case.bias_relu else (a, b)
    sets = harness.sets_for(sum(x.nbytes for x in inputs))
    return [tuple(map(harness.twin, inputs)) for _ in range(sets)]


def _reference(case: Case, a: torch.Tensor, b: torch.Tensor, bias: torch.Tensor | None = None) -> ErrorMeter:
    exact = a.double() @ b.double()
    if bias is not None:
        exact = (exact + bias.double()).relu()
    return harness.error_against(exact)


def _contenders(case: Case, *_: object) -> dict[str, Contender]:
    if case.bias_relu:
        return {
            "lanewise": lambda a, b, bias: ops.matmul(a, b, bias=bias, activation="relu"),
            "torch._addmm_activation": lambda a, b, bias: torch._addmm_activation(bias, a, b),
            "torch.addmm, relu_": lambda a, b, bias: torch.addmm(bias, a, b).relu_(),
        }
    if case.dtype == "e4m3":
        one = torch.ones((), device=harness.DEVICE)
        scaled_mm = functools.partial(torch._scaled_mm, scale_a=one, scale_b=one, out_dtype=torch.bfloat16)
        return {"lanewise": ops.matmul, "torch._scaled_mm": scaled_mm}
    return {"lanewise": ops.matmul, "torch.matmul": torch.matmul}


def _timing(case: Case, sets: int) -> Timing:
    iterations = min(math.ceil(_ROUND_FLOPS / (case.flops * sets)), _MOST_ITERATIONS)
    return Timing(warmup=lw.cdiv(iterations, 4), iterations=iterations, rounds=10)


def benchmark(cases: Sequence[Case]) -> Benchmark[Case]:
    return Benchmark(
        name="matmul",
        title="GEMM",
        cases=cases,
        case_heading="M × N × K",
        make_inputs=_make_inputs,
        reference=_reference,
        contenders=_contenders,
        tolerance=lambda case: TOLERANCES[case.dtype],
        failure_label="{case.M} × {case.N} × {case.K}",
        work=lambda case: case.flops,
        rate=harness.TFLOPS,
        timing=_timing,
    )


def summary(report: Report) -> str:
    """Of a run of the standard cases."""
    ours = [row for row in report.results if row["contender"] == "lanewise"]
    ratios = [row["of_best_peer"] for row in ours[: len(STANDARD_SHAPES)]]
    return f"Geometric mean of the first {len(ratios)}: {statistics.geometric_mean(ratios):.3f}"
