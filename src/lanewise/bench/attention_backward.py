"""`lanewise bench attention-backward`."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from lanewise import ops
from lanewise.bench import attention, harness
from lanewise.bench.harness import Benchmark, Contender, ErrorMeter, Inputs


class Case(NamedTuple):
    batch: int = 4
    heads: int = 16
    tokens: int = 4096
    head_size: int = 128
    causal: bool = False
    group: int = 1  # query heads for each of K and V
    deterministic: bool = False  # against the kernel that PyTorch picks under that setting

    @property
    def forward(self) -> attention.Case:
        sizes = self.heads, self.tokens, self.tokens, self.head_size
        return attention.Case(*sizes, causal=self.causal, batch=self.batch, group=self.group)

    @property
    def operations(self) -> float:
        """Five GEMMs to the forward pass's two."""
        return 2.5 * self.forward.operations

    def __str__(self) -> str:
        return f"{self.forward}{' deterministic' if self.deterministic else ''}"


STANDARD_CASES = (
    *(Case(16384 // n, 16, n, causal=causal) for causal in (False, True) for n in (512, 1024, 4096, 16384)),
    Case(4, 32, 4096, 64),
    Case(4, 8, 4096, 256),
    Case(4, 32, 2048, 64, causal=True, group=4),
    *(Case(16384 // n, 16, n, causal=causal, deterministic=True) for causal in (False, True) for n in (1024, 4096)),
)
TOLERANCE = 0.006
_REFERENCE_ROWS = 2048  # queries whose scores are held at once


def _make_inputs(case: Case) -> list[Inputs]:
    """Q, K, V and the gradient of the result."""
    kv_heads = case.heads // case.group

    def one_set() -> tuple[torch.Tensor, ...]:
        heads = case.heads, kv_heads, kv_heads, case.heads
        return tuple(harness.randn(case.batch, count, case.tokens, case.head_size) for count in heads)

    first = one_set()
    return [first, *(one_set() for _ in range(harness.sets_for(2 * sum(x.nbytes for x in first)) - 1))]


def _reference(case: Case, *inputs: torch.Tensor) -> ErrorMeter:
    """The largest error of the three gradients, on the last head of K and V and its queries."""
    counts = case.group, 1, 1, case.group
    q, k, v, grad = (
        x[-1, -count:].to(torch.float64, copy=True).requires_grad_() for x, count in zip(inputs, counts, strict=True)
    )
    tokens = torch.arange(case.tokens, device=harness.DEVICE)
    for rows in tokens.split(_REFERENCE_ROWS):
        logits = q[:, rows] @ k.mT / math.sqrt(case.head_size)
        if case.causal:
            logits = logits.masked_fill(tokens > rows[:, None], -math.inf)
        (logits.softmax(-1) @ v).backward(grad[:, rows].detach())
    exact = [x.grad for x in (q, k, v) if x.grad is not None]
    return lambda found: max(harness.relative_error(x[-1, -len(y) :], y) for x, y in zip(found, exact, strict=True))


@contextlib.contextmanager
def _determinism(is_wanted: bool) -> Iterator[None]:
    """Without PyTorch's filling of new tensors, which is no part of any contender's work."""
    settings = torch.utils.deterministic
    before = torch.are_deterministic_algorithms_enabled(), settings.fill_uninitialized_memory
    torch.use_deterministic_algorithms(is_wanted)
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0])
        settings.fill_uninitialized_memory = before[1]


def _backward_of(attend: Contender, case: Case) -> Contender:
    """The forward pass runs once for each set of inputs, and autograd then runs only the backward pass."""

    @functools.cache
    def forward(*qkv: torch.Tensor) -> tuple[torch.Tensor, list[torch.Tensor]]:
        leaves = [x.detach().requires_grad_() for x in qkv]
        with _off_the_default_stream():
            return attend(*leaves, is_causal=case.causal, enable_gqa=case.group > 1), leaves

    def backward(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, grad: torch.Tensor) -> tuple[torch.Tensor, ...]:
        with _determinism(case.deterministic):
            return tuple(torch.autograd.grad(*forward(q, k, v), grad, retain_graph=True))

    return backward


@contextlib.contextmanager
def _off_the_default_stream() -> Iterator[None]:
    """A backward pass runs on the stream of its forward pass, and a CUDA graph cannot capture the default one."""
    if harness.DEVICE == "cpu":
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        yield
    torch.cuda.synchronize()


def _contenders(case: Case, *inputs: torch.Tensor) -> dict[str, Contender]:
    backends = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "FlashAttention-2": SDPBackend.FLASH_ATTENTION}
    peers = {name: sdpa_kernel(backend)(F.scaled_dot_product_attention) for name, backend in backends.items()}
    if case.deterministic:
        peers = {"PyTorch's choice": F.scaled_dot_product_attention}
    makers = {name: functools.partial(_backward_of, peer, case) for name, peer in peers.items()}
    return {"lanewise": _backward_of(ops.scaled_dot_product_attention, case)} | harness.runnable(case, makers, *inputs)


def benchmark(cases: Sequence[Case], rounds: int) -> Benchmark[Case]:
    attention.require_chip()
    return Benchmark(
        name="attention-backward",
        title="Attention's backward pass on bf16 inputs",
        cases=cases,
        make_inputs=_make_inputs,
        reference=_reference,
        contenders=_contenders,
        tolerance=TOLERANCE,
        work=lambda case: case.operations,
        rate=harness.TFLOPS,
        timing=lambda case, sets: attention.timing(case.operations * sets, rounds),
        settings={"dtype": "bf16", "rounds": rounds},
        prepares_sets=True,
        skips_large_cases=True,
    )
