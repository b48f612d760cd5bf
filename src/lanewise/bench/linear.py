"""`lanewise bench linear`. Weights are quantised beforehand, and activations within the timed call."""

from __future__ import annotations

import functools
import importlib
import math
import statistics
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F

import lanewise as lw
from lanewise import ops
from lanewise.bench import harness
from lanewise.bench.harness import Benchmark, Contender, ErrorMeter, Inputs, Maker, Ratio, Report, Timing

TOLERANCE = 0.015
_FP8 = torch.float8_e4m3fn
_8_BIT_PEERS = ("compiled fp8", "comfy-kitchen", "comfy-kitchen, one scale")
_CHECKED_ROWS = 512
_ROUND_OPERATIONS = 3e13  # some 20 ms, so that all contenders see much the same heat
_MOST_ITERATIONS = 20


class Case(NamedTuple):
    M: int = 4096
    N: int = 4096
    K: int = 4096

    def __str__(self) -> str:
        return f"{self.M} × {self.N} × {self.K}"

    @property
    def operations(self) -> int:
        return 2 * self.M * self.N * self.K


STANDARD_CASES = (
    Case(32760, 5120, 5120),  # Wan 14B
    Case(32760, 13824, 5120),
    Case(32760, 1536, 8960),  # Wan 1.3B
    Case(4608, 3072, 3072),  # Flux
    Case(4608, 12288, 3072),
    Case(512, 4096, 4096),  # a text encoder
)


def _make_inputs(case: Case) -> list[Inputs]:
    """Enough sets to pass the cache even where the operands have 8 bits."""
    sets = harness.sets_for((case.M + case.N) * case.K)
    return [(harness.randn(case.M, case.K), harness.randn(case.N, case.K), harness.randn(case.N)) for _ in range(sets)]


def _reference(case: Case, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> ErrorMeter:
    """The error is measured on a sample of the rows."""
    step = lw.cdiv(case.M, _CHECKED_ROWS)
    exact = F.linear(x[::step].double(), weight.double(), bias.double())
    return lambda y: harness.relative_error(y[::step], exact)


def _once(prepare: Callable[[torch.Tensor], object], layer: Contender) -> Contender:
    """`layer(x, prepare(weight), bias)`. Each set's weight is prepared at its first call, which is not timed."""
    prepared = functools.cache(prepare)  # a tensor's hash is its identity
    return lambda x, weight, bias: layer(x, prepared(weight), bias)


def _fp8_rows(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scales = x.abs().amax(1, keepdim=True).float().clamp_min(1e-12) / torch.finfo(_FP8).max
    return (x / scales).to(_FP8), scales


def _fp8_linear(x: torch.Tensor, weight: tuple[torch.Tensor, torch.Tensor], bias: torch.Tensor) -> torch.Tensor:
    """With a scale for each row and fast accumulation, as torchao's `PerRow` has."""
    codes, scales = _fp8_rows(x)
    weight_codes, weight_scales = weight
    return torch._scaled_mm(codes, weight_codes.T, scales, weight_scales.T, bias, None, x.dtype, use_fast_accum=True)


def _comfy_kitchen(quantizer: str) -> Contender:
    """Without its rotation, which would only slow it."""
    library = importlib.import_module("comfy_kitchen")
    return _once(getattr(library, quantizer), lambda x, weight, bias: library.int8_linear(x, *weight, bias))


def _contenders(compiles: bool, case: Case, *inputs: torch.Tensor) -> dict[str, Contender]:
    makers: dict[str, Maker] = {}
    if compiles and harness.is_installed("triton"):
        torch.compiler.reset()
        makers["compiled fp8"] = lambda: _once(_fp8_rows, torch.compile(_fp8_linear, dynamic=False))
    if harness.is_installed("comfy_kitchen"):
        makers["comfy-kitchen"] = lambda: _comfy_kitchen("quantize_int8_rowwise")
        makers["comfy-kitchen, one scale"] = lambda: _comfy_kitchen("quantize_int8_tensorwise")
    ours = _once(ops.quantize_weight, ops.linear)
    quantized = functools.cache(ops.quantize_activations)
    return {
        "lanewise": ours,
        "lanewise, GEMM alone": lambda x, weight, bias: ours(quantized(x), weight, bias),
        "cuBLAS bf16": F.linear,
        **harness.runnable(case, makers, *inputs),
    }


def _timing(case: Case, sets: int) -> Timing:
    iterations = min(math.ceil(_ROUND_OPERATIONS / (case.operations * sets)), _MOST_ITERATIONS)
    return Timing(warmup=lw.cdiv(iterations, 4), iterations=iterations, rounds=6)


def benchmark(cases: Sequence[Case], compiles: bool) -> Benchmark[Case]:
    return Benchmark(
        name="linear",
        title="Linear layers on bf16 inputs",
        cases=cases,
        case_heading="M × N × K",
        make_inputs=_make_inputs,
        reference=_reference,
        contenders=functools.partial(_contenders, compiles),
        tolerance=TOLERANCE,
        work=lambda case: case.operations,
        rate=harness.TOPS,
        ratios=(Ratio("of_bf16", "of bf16", ["cuBLAS bf16"]), Ratio("of_best_8_bit", "of 8-bit peer", _8_BIT_PEERS)),
        timing=_timing,
        prepares_sets=True,
    )


def summary(report: Report) -> str:
    ratios = [row["of_bf16"] for row in report.results if row["contender"] == "lanewise"]
    return f"Mean against cuBLAS bf16: {statistics.mean(ratios):.3f}"
