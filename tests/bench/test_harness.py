import math
from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from lanewise.bench import harness
from lanewise.bench.harness import Baseline, Benchmark, Ratio, Timing


class Case(NamedTuple):
    N: int

    def __str__(self):
        return f"{self.N} numbers"


def doubling(contenders):
    return Benchmark(
        name="double",
        title="Doubling",
        cases=[Case(100), Case(200)],
        make_inputs=lambda case: [(harness.randn(case.N),) for _ in range(3)],
        reference=lambda case, x: harness.error_against(2 * x.double()),
        contenders=lambda case, x: contenders,
        tolerance=0.01,
        work=lambda case: 1000 * case.N,
    )


def right(x):
    return x + x


def test_the_figures_of_a_row(timed):
    benchmark = replace(
        doubling({"lanewise": right, "lanewise, other": right, "wrong peer": lambda x: x, "peer": right}),
        baseline=Baseline("copy", [torch.clone, torch.neg]),
        ratios=[harness.OF_BEST_PEER, Ratio("of_copy", "", against=["copy"]), Ratio("of_absent", "", against=["?"])],
        timing=lambda case, sets: Timing(case.N, sets),
    )
    rows = benchmark.run().results
    assert [call.timing for call in timed] == [(100, 3, 5), (200, 3, 5)]
    assert rows[0] == {
        "N": 100,
        "contender": "lanewise",
        "microseconds": 10,
        "gb_per_second": 10,
        "of_best_peer": 3,
        "of_copy": 5,
        "of_absent": None,
        "error": 0,
    }
    assert [(row["contender"], row["microseconds"], row["error"]) for row in rows[2:5]] == [
        ("wrong peer", 30, 0.5),
        ("peer", 40, 0),
        ("copy", 50, None),
    ]


@pytest.mark.parametrize("name", ["lanewise", "lanewise, other"])
@pytest.mark.parametrize(("factor", "error"), [(1, "5.0e-01"), (math.nan, "nan")])
def test_a_wrong_result_of_ours_is_not_timed(timed, name, factor, error):
    with pytest.raises(harness.AccuracyError, match=f"^the error at 100 numbers is {error}, over the tolerance$"):
        doubling({"lanewise": right} | {name: lambda x: x * factor}).run()
    assert not timed


def test_a_case_that_is_too_large_is_an_error_or_is_skipped(timed, capsys):
    def needs_memory(x):
        if len(x) == 100:
            raise torch.OutOfMemoryError
        return right(x)

    benchmark = doubling({"lanewise": right, "peer": needs_memory})
    with pytest.raises(harness.OutOfMemoryError, match="100 numbers does not fit"):
        benchmark.run()
    assert {row["N"] for row in replace(benchmark, skips_large_cases=True).run().results} == {200}
    assert "lanewise: 100 numbers does not fit" in capsys.readouterr().err
