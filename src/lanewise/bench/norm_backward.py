"""`lanewise bench rms-norm-backward`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from lanewise import ops
from lanewise.bench import harness
from lanewise.bench.harness import Baseline, Benchmark, Contender, ErrorMeter, Inputs, Ratio
from lanewise.bench.norm import Case

STANDARD_CASES = (
    Case(32768, 4096),
    Case(8192, 8192),
    Case(2048, 32768),
    Case(4096, 2048),
    Case(16384, 768),
    Case(262144, 128),
    Case(512, 4096),
    Case(8192, 4099),
)
EPS = 1e-6
TOLERANCE = 4e-3


def _bytes_moved(case: Case) -> int:
    """Two bf16 matrices are read and one is written, as in an addition."""
    return 6 * case.M * case.N


def _make_inputs(case: Case) -> list[Inputs]:
    weight = harness.randn(case.N)

    def one_set() -> Inputs:
        x = harness.randn(case.M, case.N)
        grad = harness.randn(case.M, case.N)
        inv_rms = (x.float().square().mean(1, keepdim=True) + EPS).rsqrt()  # which PyTorch's forward pass saves
        return grad, x, weight, inv_rms

    return [one_set() for _ in range(harness.sets_for(_bytes_moved(case)))]


def _reference(case: Case, grad: torch.Tensor, x: torch.Tensor, weight: torch.Tensor, *_: object) -> ErrorMeter:
    """The error is the larger of the two gradients' errors."""
    x = x.double().requires_grad_()
    weight = weight.double().requires_grad_()
    exact = torch.autograd.grad(F.rms_norm(x, (case.N,), weight, EPS), (x, weight), grad.double())

    def worst_error(gradients: Sequence[torch.Tensor]) -> float:
        errors = [harness.relative_error(*pair) for pair in zip(gradients, exact, strict=True)]
        return float(np.max(errors))  # Python's `max` can lose a NaN

    return worst_error


def _contenders(case: Case, *_: object) -> dict[str, Contender]:
    found: dict[str, Contender] = {"lanewise": lambda grad, x, weight, _: ops.rms_norm_backward(grad, x, weight, EPS)}
    if fused := getattr(torch.ops.aten, "_fused_rms_norm_backward", None):  # what autograd calls for F.rms_norm
        found["PyTorch"] = lambda grad, x, weight, inv_rms: fused(grad, x, [case.N], inv_rms, weight, [True, True])
    return found


def benchmark(cases: Sequence[Case]) -> Benchmark[Case]:
    return Benchmark(
        name="rms-norm-backward",
        title="RMSNorm's gradients",
        cases=cases,
        case_heading="M × N",
        make_inputs=_make_inputs,
        reference=_reference,
        contenders=_contenders,
        tolerance=TOLERANCE,
        work=_bytes_moved,
        baseline=Baseline("torch.add", [lambda grad, x, *_: grad + x]),
        ratios=[Ratio("of_add", "of add", against=["torch.add"])],
    )
