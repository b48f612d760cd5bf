"""`lanewise bench attention`."""

from __future__ import annotations

import functools
import importlib
import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import lanewise as lw
from lanewise import ops
from lanewise.bench import harness, internals
from lanewise.bench.harness import Benchmark, Contender, ErrorMeter, Inputs, Ratio, Timing


class Case(NamedTuple):
    heads: int = 32
    queries: int = 16384
    keys: int = 16384
    head_size: int = 128
    causal: bool = False
    key_mask: bool = False  # also time one that hides nothing
    mma_sync: bool = False  # also time that kernel

    def __str__(self) -> str:
        lengths = f"{self.queries} × {self.keys}" if self.keys != self.queries else self.queries
        mask = " causal" if self.causal else ""
        return f"H{self.heads} L{lengths} D{self.head_size}{mask}"

    @property
    def operations(self) -> int:
        """Of the two GEMMs, over the pairs of a query and a key that it sees."""
        pairs = self.queries * self.keys
        if self.causal:
            diagonal = min(self.queries, self.keys)
            triangle = diagonal * (diagonal + 1) // 2
            pairs = triangle + (self.queries - diagonal) * self.keys
        return 4 * self.heads * self.head_size * pairs


STANDARD_CASES = (
    Case(queries=1024, keys=1024),
    Case(queries=2048, keys=2048),
    Case(queries=4096, keys=4096),
    Case(mma_sync=True),
    Case(queries=32768, keys=32768),
    Case(heads=56, queries=53730, keys=53730),
    Case(head_size=64),
    Case(causal=True, key_mask=True),
    Case(keys=32768, key_mask=True),
)
TOLERANCE = 0.02
_BF16_PEERS = {"cuDNN": "CUDNN_ATTENTION", "FlashAttention-2": "FLASH_ATTENTION"}  # and their names in SDPBackend
_ROUND_OPERATIONS = 6e13  # so that a round lasts long enough for the power limit to act
_MOST_ITERATIONS = 100
_UNROTATED_BYTES = 4e8  # one set of this size flushes the L2 cache by itself
_CHECKED_HEADS = 4
_CHECKED_ROWS = 512


def _make_inputs(case: Case) -> list[Inputs]:
    def one_set() -> tuple[torch.Tensor, ...]:
        lengths = case.queries, case.keys, case.keys
        return tuple(harness.randn(1, case.heads, length, case.head_size) for length in lengths)

    first = one_set()
    nbytes = sum(x.nbytes for x in first)
    sets = harness.sets_for(nbytes) if nbytes < _UNROTATED_BYTES else 1
    return [first, *(one_set() for _ in range(sets - 1))]


def _evenly_spaced(count: int, most: int) -> torch.Tensor:
    """Up to `most` of the indices below `count`."""
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64, device=harness.DEVICE).round().long()


def _reference(case: Case, *qkv: torch.Tensor) -> ErrorMeter:
    """The error is measured on a sample of the heads and queries."""
    heads = _evenly_spaced(case.heads, _CHECKED_HEADS)
    rows = _evenly_spaced(case.queries, _CHECKED_ROWS)
    q, k, v = (x[0, heads].double() for x in qkv)
    logits = q[:, rows] @ k.mT / math.sqrt(case.head_size)
    if case.causal:
        is_future = torch.arange(case.keys, device=harness.DEVICE) > rows[:, None]
        logits.masked_fill_(is_future, -math.inf)
    exact = logits.softmax(-1) @ v
    return lambda out: harness.relative_error(out[0, heads][:, rows], exact)


def _ours(case: Case, *qkv: torch.Tensor) -> dict[str, Contender]:
    attention = functools.partial(ops.int8_attention, is_causal=case.causal)
    quantize = functools.partial(ops.prequantize_int8_attention, is_causal=case.causal)
    quantized = quantize(*qkv)
    found: dict[str, Contender] = {
        "lanewise": attention,
        "lanewise, prequantised": lambda *_: ops.int8_attention_from_prequantized(quantized),
    }
    if case.key_mask:
        all_keys = torch.ones(case.keys, dtype=torch.bool, device=harness.DEVICE)
        found["lanewise, key mask"] = functools.partial(attention, attn_mask=all_keys)
    if case.mma_sync:
        found["lanewise, mma.sync"] = lambda *inputs: internals.attention_by_mma_sync(quantize(*inputs))
    return found


def _sdpa(backend: str, causal: bool, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    with sdpa_kernel(getattr(SDPBackend, backend)):
        return F.scaled_dot_product_attention(q, k, v, is_causal=causal)


def _comfy_kitchen(*qkv: torch.Tensor) -> torch.Tensor:
    return importlib.import_module("comfy_kitchen").int8_attention(*qkv)


def _peers(case: Case, *qkv: torch.Tensor) -> dict[str, Contender]:
    """Those that can run this case here."""
    candidates: dict[str, Contender] = {
        name: functools.partial(_sdpa, backend, case.causal) for name, backend in _BF16_PEERS.items()
    }
    if not case.causal and harness.is_installed("comfy_kitchen"):
        candidates["comfy-kitchen"] = _comfy_kitchen
    found = {}
    for name, peer in candidates.items():
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyTorch warns of each backend that it passes over
                peer(*qkv)
            found[name] = peer
        except (RuntimeError, AttributeError) as error:
            harness.warn(f"{name} does not run {case}: {error}")
    return found


def benchmark(cases: Sequence[Case], rounds: int) -> Benchmark[Case]:
    target = harness.target()
    if not target.matches("sm_80+"):
        raise lw.UnavailableError(f"INT8 attention needs sm_80 or later; this GPU is {target.name}")

    def timing(case: Case, sets: int) -> Timing:
        iterations = min(math.ceil(_ROUND_OPERATIONS / (case.operations * sets)), _MOST_ITERATIONS)
        return Timing(warmup=iterations // 3, iterations=iterations, rounds=rounds)

    return Benchmark(
        name="attention",
        title="Attention on bf16 inputs",
        cases=cases,
        make_inputs=_make_inputs,
        reference=_reference,
        contenders=lambda case, *qkv: _ours(case, *qkv) | _peers(case, *qkv),
        tolerance=TOLERANCE,
        failure_label="{case} by {contender}",
        work=lambda case: case.operations,
        rate=harness.TOPS,
        ratios=[Ratio("of_best_bf16", "of bf16", against=list(_BF16_PEERS))],
        timing=timing,
        settings={"dtype": "bf16", "rounds": rounds},
        skips_large_cases=True,
    )
