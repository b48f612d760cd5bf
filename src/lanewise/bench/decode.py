"""`lanewise bench rms-norm-linear`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import lanewise as lw
from lanewise import nv, ops
from lanewise.bench import harness
from lanewise.bench.harness import Baseline, Benchmark, Contender, ErrorMeter, Inputs, Ratio, Timing

STANDARD_SHAPES = ((2560, 2560), (6144, 4096), (12800, 2560), (28672, 4096), (128256, 4096))  # N and K
EPS = 1e-6
TOLERANCE = 8e-3


def _normal(*shape: int, std: float = 1.0) -> torch.Tensor:
    return torch.empty(shape, dtype=torch.bfloat16, device=harness.DEVICE).normal_(std=std)


# The inputs of both kinds of case are x, the norm's weights, and the projection's weights. `model` turns a function
# like `ops.rms_norm_linear` into a function of those three.


class Projection(NamedTuple):
    M: int
    N: int
    K: int

    def __str__(self) -> str:
        return f"{self.M} × {self.N} × {self.K}"

    @property
    def weight_bytes(self) -> int:
        return 2 * self.N * self.K

    @property
    def tolerance(self) -> float:
        return TOLERANCE

    def make_inputs(self) -> list[Inputs]:
        sets = harness.sets_for(self.weight_bytes)
        return [(_normal(self.M, self.K), _normal(self.K), _normal(self.N, self.K)) for _ in range(sets)]

    def model(self, project: Contender) -> Contender:
        return project


class Layers(NamedTuple):
    """A transformer's projections, each fed by the one before. The queries stand in for the attention's output."""

    M: int
    layers: int = 32
    hidden: int = 2560
    mlp: int = 6400

    def __str__(self) -> str:
        return f"{self.layers} layers"

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """Of a layer's QKV, output, gate and up, and down projections."""
        hidden = self.hidden
        return [(3 * hidden, hidden), (hidden, hidden), (2 * self.mlp, hidden), (hidden, self.mlp)]

    @property
    def sizes(self) -> list[int]:
        return [n * k for n, k in self.shapes]

    @property
    def weight_bytes(self) -> int:
        return 2 * self.layers * sum(self.sizes)

    @property
    def tolerance(self) -> float:
        return float(TOLERANCE * self.layers**0.5)

    def make_inputs(self) -> list[Inputs]:
        """One set will do, since the weights are far larger than the L2 cache."""
        weights = _normal(self.layers, sum(self.sizes), std=0.01)
        gammas = _normal(self.layers, 2, self.hidden)
        return [(_normal(self.M, self.hidden), gammas, weights)]

    def model(self, project: Contender) -> Contender:
        def forward(x: torch.Tensor, gammas: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
            for layer, (attention_gamma, mlp_gamma) in zip(weights, gammas, strict=True):
                qkv, output, gate_up, down = map(torch.Tensor.view, layer.split(self.sizes), self.shapes)
                queries = project(x, attention_gamma, qkv)[:, : self.hidden]
                x = project(queries, None, output, residual=x)
                gated = project(x, mlp_gamma, gate_up, activation="swiglu")
                x = project(gated, None, down, residual=x)
            return x

        return forward


Case = Projection | Layers


def standard_cases(m: int) -> list[Case]:
    return [*(Projection(m, n, k) for n, k in STANDARD_SHAPES), Layers(m)]


def _in_pytorch(
    x: torch.Tensor,
    gamma: torch.Tensor | None,
    weight: torch.Tensor,
    residual: torch.Tensor | None = None,
    activation: str | None = None,
) -> torch.Tensor:
    y = F.linear(x if gamma is None else F.rms_norm(x, x.shape[-1:], gamma, EPS), weight)
    if activation:
        gate, up = y.chunk(2, dim=-1)
        y = F.silu(gate) * up
    return y if residual is None else y + residual


def _reference(case: Case, x: torch.Tensor, gammas: torch.Tensor, weights: torch.Tensor) -> ErrorMeter:
    def in_float64(x: torch.Tensor, gamma: torch.Tensor | None, weight: torch.Tensor, **options: Any) -> torch.Tensor:
        """Widens one projection at a time, since all the layers' weights would take 20 GB."""
        return _in_pytorch(x, None if gamma is None else gamma.double(), weight.double(), **options)

    return harness.error_against(case.model(in_float64)(x.double(), gammas, weights))


def _contenders(case: Case, compiles: bool) -> dict[str, Contender]:
    found = {
        "lanewise": case.model(functools.partial(ops.rms_norm_linear, eps=EPS)),
        "lanewise, constant": case.model(functools.partial(ops.rms_norm_linear, eps=EPS, constant_weights=True)),
        "eager PyTorch": case.model(_in_pytorch),
    }
    if compiles and isinstance(case, Projection) and harness.is_installed("triton"):
        torch.compiler.reset()  # or the shapes before this one would count towards its limit on recompiling
        found["torch.compile"] = torch.compile(_in_pytorch, dynamic=False, options={"coordinate_descent_tuning": True})
    return found


@lw.kernel
def read(words: lw.Tensor, sink: lw.Tensor, COUNT: lw.Const, PDL: lw.Const) -> None:
    """Loads every word, waits for no other kernel, and hardly ever writes."""
    if PDL:
        nv.griddepcontrol_launch_dependents()
    mixed = functools.reduce(operator.xor, lw.block.load(words.tile(COUNT, lw.block_idx.x)).regs)
    if mixed == 0x7FFF7FFF:
        sink[0] = mixed


def _weight_reader(threads: int, words_per_thread: int) -> Contender:
    sink = torch.zeros(1, dtype=torch.int32, device=harness.DEVICE)
    pdl = lw.target_of(sink).matches("sm_90+")
    words_per_block = threads * words_per_thread

    def read_weights(x: torch.Tensor, gammas: torch.Tensor, weights: torch.Tensor) -> None:
        words = weights.view(-1)[: weights.numel() // 2 * 2].view(torch.int32)
        grid = lw.cdiv(len(words), words_per_block)
        read.configure(grid, threads, pdl=pdl)(words, sink, words_per_block, pdl)

    return read_weights


def benchmark(cases: Sequence[Case], compiles: bool) -> Benchmark[Case]:
    """The cases all have the same M."""
    return Benchmark(
        name="rms-norm-linear",
        title="RMSNorm and projection",
        cases=cases,
        case_heading="M × N × K",
        case_keys=lambda case: {"case": str(case)},
        make_inputs=lambda case: case.make_inputs(),
        reference=_reference,
        contenders=lambda case, *inputs: _contenders(case, compiles),
        tolerance=lambda case: case.tolerance,
        work=lambda case: case.weight_bytes,
        baseline=Baseline("read only", [_weight_reader(256, 16), _weight_reader(512, 32)]),
        ratios=[harness.OF_BEST_PEER, Ratio("of_read", "of read", against=["read only"])],
        timing=Timing(warmup=2, iterations=10),
        settings={"M": cases[0].M},
    )
