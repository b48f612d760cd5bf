"""`lanewise bench sweep`: each operator on shapes that are drawn at random, to find what tuning has missed."""

from __future__ import annotations

import dataclasses
import math
import random
import statistics
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rich.table import Table

from lanewise.bench import attention, attention_peers, decode, harness, linear, matmul, norm, norm_backward
from lanewise.bench.harness import Benchmark, Contender, Report, Row, Timing

_NORM_SETTINGS = norm.Settings("bf16", True, 1e-6, norm.TOLERANCES["bf16"], warmup=1, iterations=4)
_ROUNDS = 3


def _between(draws: random.Random, lowest: float, highest: float, multiple: int = 1) -> int:
    """Each doubling is as likely as the next."""
    size: float = lowest * (highest / lowest) ** draws.random()
    return multiple * math.ceil(size / multiple)


def _norm_case(draws: random.Random) -> norm.Case:
    n = _between(draws, 128, 16384, draws.choice([1, 8, 64, 128]))
    return norm.Case(_between(draws, 2**21 / n, 2**26 / n), n)


def _matmul_case(draws: random.Random) -> matmul.Case:
    n, k = (_between(draws, 512, 16384, draws.choice([16, 128])) for _ in range(2))
    return matmul.Case(_between(draws, 1, 16384), n, k, draws.choice(["bf16", "bf16", "e4m3"]))


def _linear_case(draws: random.Random) -> linear.Case:
    n, k = (_between(draws, 512, 16384, draws.choice([16, 128])) for _ in range(2))
    return linear.Case(_between(draws, 64, 32768), n, k)


def _projection(draws: random.Random) -> decode.Projection:
    return decode.Projection(
        _between(draws, 0.5, 16), _between(draws, 1024, 32768, 64), _between(draws, 1024, 8192, 64)
    )


def _attention_case(draws: random.Random, fewest_tokens: int) -> attention.Case:
    tokens = _between(draws, fewest_tokens, 12000)
    group = draws.choice([1, 1, 4])
    heads = _between(draws, 8, 40, group)
    batch = _between(draws, 0.5, max(12000 / tokens, 1))
    causal = draws.random() < 0.5
    return attention.Case(heads, tokens, tokens, draws.choice([64, 96, 128, 128]), causal, batch=batch, group=group)


class Swept(NamedTuple):
    """An operator. The `peers` are some of its benchmark's contenders, or its baseline, and the fastest counts."""

    draw: Callable[[random.Random], Any]
    benchmark: Callable[[Sequence[Any]], Benchmark[Any]]
    peers: Sequence[str]
    ours: str = "lanewise"


def _attention(cases: Sequence[attention.Case]) -> Benchmark[attention.Case]:
    return attention.benchmark(cases, _ROUNDS)


OPERATORS = {
    "rms_norm": Swept(_norm_case, lambda cases: norm.benchmark(norm.RMS_NORM, cases, _NORM_SETTINGS), ["copy"]),
    "layer_norm": Swept(_norm_case, lambda cases: norm.benchmark(norm.LAYER_NORM, cases, _NORM_SETTINGS), ["copy"]),
    "rms_norm_backward": Swept(_norm_case, norm_backward.benchmark, ["torch.add"]),
    "rms_norm_linear": Swept(_projection, lambda cases: decode.benchmark(cases, compiles=False), ["eager PyTorch"]),
    "matmul": Swept(_matmul_case, matmul.benchmark, ["torch.matmul", "torch._scaled_mm"]),
    "linear": Swept(_linear_case, lambda cases: linear.benchmark(cases, compiles=False), ["cuBLAS bf16"]),
    "scaled_dot_product_attention": Swept(
        lambda draws: _attention_case(draws, 200), _attention, attention_peers.BF16, ours="lanewise, exact"
    ),
    "int8_attention": Swept(lambda draws: _attention_case(draws, 3000), _attention, attention_peers.BF16),
}


def shortened(name: str, seed: int, shapes: int) -> Benchmark[Any]:
    """The operator's own benchmark on its drawn cases, with fewer contenders and rounds."""
    swept = OPERATORS[name]
    draws = random.Random(f"{name} {seed}")
    whole = swept.benchmark([swept.draw(draws) for _ in range(shapes)])

    def contenders(*arguments: object) -> dict[str, Contender]:
        return {key: x for key, x in whole.contenders(*arguments).items() if key in (swept.ours, *swept.peers)}

    def timing(case: object, sets: int) -> Timing:
        full = whole.timing(case, sets) if callable(whole.timing) else whole.timing
        return Timing(math.ceil(full.warmup / 2), math.ceil(full.iterations / 2), _ROUNDS)

    baseline = whole.baseline if whole.baseline and whole.baseline.name in swept.peers else None
    return dataclasses.replace(whole, contenders=contenders, timing=timing, baseline=baseline, skips_large_cases=False)


def _rows(name: str, benchmark: Benchmark[Any]) -> list[Row]:
    rows = []
    for case in benchmark.cases:
        results = dataclasses.replace(benchmark, cases=[case]).run().results
        times = {row["contender"]: row["microseconds"] for row in results}
        ours = times.pop(OPERATORS[name].ours)
        peer = min(times, key=times.__getitem__)
        rows.append(
            {"operator": name, "case": str(case), "microseconds": ours, "peer": peer, "ratio": times[peer] / ours}
        )
    return rows


def run(names: Sequence[str], seed: int, shapes: int) -> Report:
    device = harness.gpu_name()
    title = f"Speed against the fastest peer on {device}: {shapes} shapes each, from seed {seed}"
    table = Table("operator", "median", "worst", "at", "against", title=title)
    results = []
    for name in names:
        rows = _rows(name, shortened(name, seed, shapes))
        worst = min(rows, key=lambda row: row["ratio"])
        median = statistics.median(row["ratio"] for row in rows)
        table.add_row(name, f"{median:.2f}", f"{worst['ratio']:.2f}", worst["case"], worst["peer"])
        results += rows
    return Report("sweep", device, {"seed": seed, "shapes": shapes}, results, table)
