"""`lanewise bench attention`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

import lanewise as lw
from lanewise import ops
from lanewise.bench import attention_peers, harness, internals
from lanewise.bench.harness import Benchmark, Contender, ErrorMeter, Inputs, Ratio, Timing


class Case(NamedTuple):
    heads: int = 32
    queries: int = 16384
    keys: int = 16384
    head_size: int = 128
    causal: bool = False
    key_mask: bool = False  # also time one that hides nothing
    mma_sync: bool = False  # also time those kernels
    batch: int = 1
    group: int = 1  # query heads for each of K and V
    keep: float | None = None  # of the blocks, as `select_blocks` chooses them

    def __str__(self) -> str:
        lengths = f"{self.queries} × {self.keys}" if self.keys != self.queries else self.queries
        batch = f"B{self.batch} " if self.batch > 1 else ""
        group = f"/{self.heads // self.group}" if self.group > 1 else ""
        mask = " causal" if self.causal else f" keep {self.keep}" if self.keep else ""
        return f"{batch}H{self.heads}{group} L{lengths} D{self.head_size}{mask}"

    @property
    def operations(self) -> int:
        """Of the two GEMMs, over the pairs of a query and a key that it sees."""
        pairs = self.queries * self.keys
        if self.causal:
            diagonal = min(self.queries, self.keys)
            triangle = diagonal * (diagonal + 1) // 2
            pairs = triangle + (self.queries - diagonal) * self.keys
        return round(4 * self.batch * self.heads * self.head_size * pairs * (self.keep or 1))


STANDARD_CASES = (
    Case(16, 512, 512, batch=32),
    *(Case(16, n, n, causal=causal, batch=16384 // n) for causal in (False, True) for n in (1024, 4096, 16384)),
    Case(32, 4096, 4096, 64, batch=4),
    Case(8, 4096, 4096, 256, batch=4),
    Case(12, 32760, 512),
    Case(32, 4096, 77),
    Case(32, 1, 32768, group=4),
    Case(32, 2048, 2048),
    Case(32, 4096, 4096),
    Case(32, 4608, 4608),
    Case(32, 16384, 16384, key_mask=True, mma_sync=True),
    Case(32, 32768, 32768),
    *(Case(24, 32768, 32768, keep=keep) for keep in (0.5, 0.25, 0.1)),
)
TOLERANCE = 0.02
_UNREACHABLE = 0.001  # a tolerance that INT8 fails
_ROUND_OPERATIONS = 6e13  # so that a round lasts long enough for the power limit to act
_MOST_ITERATIONS = 100
_UNROTATED_BYTES = 4e8  # one set of this size flushes the L2 cache by itself
_CHECKED_HEADS = 4
_CHECKED_ROWS = 512
_BLOCK = 128  # of a block mask


def _make_inputs(case: Case) -> list[Inputs]:
    def one_set() -> tuple[torch.Tensor, ...]:
        shapes = (case.heads, case.queries), *[(case.heads // case.group, case.keys)] * 2
        return tuple(harness.randn(case.batch, *shape, case.head_size) for shape in shapes)

    first = one_set()
    nbytes = sum(x.nbytes for x in first)
    sets = harness.sets_for(nbytes) if nbytes < _UNROTATED_BYTES else 1
    sets = 1 if case.keep else sets  # whose mask is of the first
    return [first, *(one_set() for _ in range(sets - 1))]


def _evenly_spaced(count: int, most: int) -> torch.Tensor:
    """Up to `most` of the indices below `count`."""
    return torch.linspace(0, count - 1, min(count, most), dtype=torch.float64, device=harness.DEVICE).round().long()


def _block_mask(case: Case, q: torch.Tensor, k: torch.Tensor) -> torch.Tensor | None:
    return None if case.keep is None else ops.select_blocks(q, k, case.keep)


def _reference(case: Case, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> ErrorMeter:
    """The error is measured on a sample of the last batch's heads and queries."""
    heads = _evenly_spaced(case.heads, _CHECKED_HEADS)
    rows = _evenly_spaced(case.queries, _CHECKED_ROWS)
    keys = torch.arange(case.keys, device=harness.DEVICE)
    logits = q[-1, heads][:, rows].double() @ k[-1, heads // case.group].double().mT / math.sqrt(case.head_size)
    if case.causal:
        logits.masked_fill_(keys > rows[:, None], -math.inf)
    if (block_mask := _block_mask(case, q, k)) is not None:
        logits.masked_fill_(~block_mask[-1, heads][:, rows // _BLOCK][..., keys // _BLOCK], -math.inf)
    exact = logits.softmax(-1) @ v[-1, heads // case.group].double()
    return lambda out: harness.relative_error(out[-1].double()[heads][:, rows], exact)


def _int8_variants(case: Case, *qkv: torch.Tensor) -> dict[str, Contender]:
    attention = functools.partial(ops.int8_attention, is_causal=case.causal)
    quantized = ops.prequantize_int8_attention(*qkv, is_causal=case.causal, tolerance=None)
    return {
        "lanewise, unchecked": functools.partial(attention, tolerance=None),
        "lanewise, prequantised": lambda *_: ops.int8_attention_from_prequantized(quantized),
        "lanewise, all fall back": functools.partial(attention, tolerance=_UNREACHABLE),
    }


def _contenders(case: Case, *qkv: torch.Tensor) -> dict[str, Contender]:
    block_mask = _block_mask(case, *qkv[:2])
    attention = functools.partial(ops.int8_attention, is_causal=case.causal, block_mask=block_mask)
    exact = functools.partial(ops.scaled_dot_product_attention, **attention.keywords, enable_gqa=True)
    has_8_bits = internals.int8_pays(qkv[0], qkv[1], case.causal)
    ours: dict[str, Contender] = {"lanewise": attention}
    if block_mask is not None:
        ours["lanewise, with select_blocks"] = lambda q, k, v: attention(q, k, v, block_mask=_block_mask(case, q, k))
    elif has_8_bits:
        ours |= _int8_variants(case, *qkv)
    if case.key_mask:
        all_keys = torch.ones(case.keys, dtype=torch.bool, device=harness.DEVICE)
        ours["lanewise, key mask"] = functools.partial(attention, attn_mask=all_keys)
        ours["lanewise, exact, key mask"] = functools.partial(exact, attn_mask=all_keys)
    if case.mma_sync:
        by_mma_sync = functools.partial(internals.attention_by_mma_sync, is_causal=case.causal)
        ours["lanewise, mma.sync"] = functools.partial(by_mma_sync, is_int8=True)
        ours["lanewise, exact, mma.sync"] = functools.partial(by_mma_sync, is_int8=False)
    ours["lanewise, exact"] = exact
    return ours | harness.runnable(case, attention_peers.makers(case.causal, block_mask, has_8_bits, *qkv), *qkv)


def require_chip() -> None:
    target = harness.target()
    if not target.matches("sm_80+"):
        raise lw.UnavailableError(f"attention needs sm_80 or later; this GPU is {target.name}")


def timing(operations: float, rounds: int) -> Timing:
    """For a replay of so many operations."""
    iterations = min(math.ceil(_ROUND_OPERATIONS / operations), _MOST_ITERATIONS)
    return Timing(warmup=iterations // 3, iterations=iterations, rounds=rounds)


def benchmark(cases: Sequence[Case], rounds: int) -> Benchmark[Case]:
    require_chip()
    return Benchmark(
        name="attention",
        title="Attention on bf16 inputs",
        cases=cases,
        make_inputs=_make_inputs,
        reference=_reference,
        contenders=_contenders,
        tolerance=TOLERANCE,
        failure_label="{case} by {contender}",
        work=lambda case: case.operations,
        rate=harness.TOPS,
        ratios=[Ratio("of_best_bf16", "of bf16", against=attention_peers.BF16)],
        timing=lambda case, sets: timing(case.operations * sets, rounds),
        settings={"dtype": "bf16", "rounds": rounds},
        skips_large_cases=True,
    )
