"""`lanewise bench decode-attention` and `lanewise bench sample`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lanewise import ops
from lanewise.bench import harness
from lanewise.bench.harness import Benchmark, Contender, ErrorMeter, Inputs, Timing, randn

_TIMING = Timing(warmup=2, iterations=5)


class Step(NamedTuple):
    B: int
    keys: int  # with the new one
    H: int = 32
    Hkv: int = 8
    D: int = 64

    def __str__(self) -> str:
        return f"{self.B} × {self.keys} × {self.H}/{self.Hkv} × {self.D}"

    @property
    def cache_bytes(self) -> int:
        return 4 * self.B * self.keys * self.Hkv * self.D


STANDARD_STEPS = [
    Step(1, 256),
    Step(8, 256),
    Step(1, 8192),
    Step(1, 256, H=16, D=128),
    Step(1, 8192, D=128),
    Step(16, 2048, D=128),
]


def _step_inputs(case: Step) -> list[Inputs]:
    angles = randn(case.keys, case.D // 2).repeat(1, 2)
    positions = torch.full((case.B,), case.keys - 1, dtype=torch.int32, device=harness.DEVICE)
    tables = angles.cos(), angles.sin()

    def one_set() -> Inputs:
        qkv = randn(case.B, case.H + 2 * case.Hkv, case.D).split([case.H, case.Hkv, case.Hkv], dim=1)
        return *qkv, *randn(2, case.B, case.Hkv, case.keys, case.D), positions, *tables

    return [one_set() for _ in range(harness.sets_for(case.cache_bytes))]


def _sdpa(q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q[:, :, None], k_cache, v_cache, enable_gqa=True)[:, :, 0]


def _sdpa_by_group(q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor) -> torch.Tensor:
    """A group's heads go in as one head's queries."""
    return F.scaled_dot_product_attention(q.unflatten(1, (k_cache.shape[1], -1)), k_cache, v_cache).flatten(1, 2)


def _flash(q: torch.Tensor, k_cache: torch.Tensor, v_cache: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return _sdpa(q, k_cache, v_cache)


def _alone(attend: Contender) -> Contender:
    return lambda q, k, v, k_cache, v_cache, *_: attend(q, k_cache, v_cache)


def _step_in_pytorch(*inputs: torch.Tensor, attend: Contender = _sdpa_by_group) -> torch.Tensor:
    q, k, v, k_cache, v_cache, _, cos, sin = inputs

    def rotated(x: torch.Tensor) -> torch.Tensor:
        first, second = x.chunk(2, dim=-1)
        return x * cos[-1] + torch.cat([-second, first], dim=-1) * sin[-1]

    k_cache[:, :, -1] = rotated(k)
    v_cache[:, :, -1] = v
    return attend(rotated(q), k_cache, v_cache)


def _step_contenders(case: Step, *inputs: torch.Tensor) -> dict[str, Contender]:
    return {
        "lanewise": functools.partial(ops.decode_attention, constant_cache=True),
        "PyTorch": functools.partial(_step_in_pytorch, attend=_sdpa),
        "PyTorch, flash": functools.partial(_step_in_pytorch, attend=_flash),
    }


def attention_benchmark(cases: Sequence[Step]) -> Benchmark[Step]:
    return Benchmark(
        name="decode-attention",
        title="RoPE, append and attention for one token",
        cases=cases,
        case_heading="B × keys × H/Hkv × D",
        make_inputs=_step_inputs,
        reference=lambda case, *inputs: harness.error_against(_step_in_pytorch(*(x.double() for x in inputs))),
        contenders=_step_contenders,
        tolerance=8e-3,
        work=lambda case: case.cache_bytes,
        baseline=harness.Baseline("SDPA alone", [_alone(attend) for attend in (_sdpa, _sdpa_by_group, _flash)]),
        ratios=[harness.OF_BEST_PEER, harness.Ratio("of_sdpa", "of SDPA", against=["SDPA alone"])],
        timing=_TIMING,
    )


class Choice(NamedTuple):
    B: int
    V: int
    top_k: int | None = None
    top_p: float = 1.0
    is_greedy: bool = False

    def __str__(self) -> str:
        limits = [f"top-k {self.top_k}"] * bool(self.top_k) + [f"top-p {self.top_p}"] * (self.top_p < 1)
        return f"{self.B} × {self.V}, {'greedy' if self.is_greedy else ' and '.join(limits) or 'all'}"


def standard_choices(rows: int, vocabulary: int) -> list[Choice]:
    choice = functools.partial(Choice, rows, vocabulary)
    return [choice(is_greedy=True), choice(), choice(top_k=50), choice(top_p=0.9), choice(top_k=50, top_p=0.9)]


def _choice_inputs(case: Choice) -> list[Inputs]:
    """Two sets will do: in a model the logits have just been written, so they lie in the L2 cache."""
    return [(3 * randn(case.B, case.V), randn(case.B, case.V, dtype=torch.float32).exponential_()) for _ in range(2)]


def _choose_in_pytorch(case: Choice, logits: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    if case.is_greedy:
        return logits.argmax(-1)
    scores = logits.to(noise.dtype)
    if case.top_k:
        scores = scores.masked_fill(scores < scores.topk(min(case.top_k, case.V)).values[:, -1:], -torch.inf)
    if case.top_p < 1:
        ascending, order = scores.sort(stable=True)
        is_dropped = ascending.softmax(-1).cumsum(-1) <= 1 - case.top_p
        scores = scores.masked_fill(is_dropped.scatter(1, order, is_dropped), -torch.inf)
    return (scores.softmax(-1) / noise).argmax(-1)


def _share_of_wrong_tokens(case: Choice, logits: torch.Tensor, noise: torch.Tensor) -> ErrorMeter:
    wanted = _choose_in_pytorch(case, logits.double(), noise.double())
    return lambda found: float((found != wanted).double().mean())


def _choice_contenders(case: Choice, *inputs: torch.Tensor) -> dict[str, Contender]:
    def ours(logits: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        return ops.sample(logits, noise=None if case.is_greedy else noise, top_k=case.top_k, top_p=case.top_p)

    return {"lanewise": ours, "eager PyTorch": functools.partial(_choose_in_pytorch, case)}


def sampling_benchmark(cases: Sequence[Choice]) -> Benchmark[Choice]:
    return Benchmark(
        name="sample",
        title="The choice of a token",
        cases=cases,
        case_heading="B × V",
        make_inputs=lambda case: _choice_inputs(case) * 8,  # so that the graph's own launch counts for little
        reference=_share_of_wrong_tokens,
        contenders=_choice_contenders,
        tolerance=0.0,
        work=lambda case: 2 * case.B * case.V,
        timing=_TIMING,
    )
