import os

import numpy as np
import pytest

import lanewise as lw
from lanewise.ir.targets import TARGETS
from lanewise.ops.common.epilogue import Epilogue
from lanewise.ops.gemm import hopper_choice, launch
from lanewise.ops.gemm.config import Problem
from lanewise.ops.gemm.hopper_config import Candidates

HOPPER = TARGETS["sm_90a"]


def problem(m, n=3584, k=3584):
    return Problem(1, m, n, k, lw.bf16, lw.bf16)


def loss(problem, config):
    """By the model, at this very row count."""
    candidates = Candidates(problem, HOPPER, [problem.m])
    (losses,) = hopper_choice._losses(candidates)
    close = np.flatnonzero(losses < 0.2)
    (column,) = [column for column in close if candidates.config(0, column, serves_more_rows=True) == config]
    return losses[column]


@pytest.mark.parametrize(("n", "k"), [(3584, 3584), (1024, 4096), (14336, 4096), (768, 3072), (5000, 3000)])
def test_a_weight_needs_few_kernels_and_loses_little(n, k):
    problems = [problem(int(m), n, k) for m in np.random.default_rng(0).integers(33, 4096, 100) if m % 128]
    configs = [hopper_choice.choose(x, HOPPER) for x in problems]
    assert len({(config.tile, config.splits > 1) for config in configs}) <= 17
    losses = list(map(loss, problems, configs))
    assert np.mean(losses) <= 0.02 and max(losses) <= 0.1


def test_many_rows_lose_at_most_two_percent_and_steady_ones_nothing():
    assert max(loss(x, hopper_choice.choose(x, HOPPER)) for x in map(problem, range(4101, 40000, 997))) <= 0.02
    for m in (1, 17, 32, 128, 2048, 8192):
        assert hopper_choice.choose(problem(m), HOPPER) == hopper_choice.fastest(problem(m), HOPPER)


def test_the_menu_is_offered_when_a_third_row_count_needs_another_kernel(monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    launch._use_of.cache_clear()
    before = [hopper_choice.choose(problem(m), HOPPER) for m in range(33, 4096, 50)]
    problems = map(problem, (1, 100, 100, 1, 300, 301))
    prepared = [launch._likely_next(x, hopper_choice.choose(x, HOPPER), Epilogue(), HOPPER) for x in problems]
    assert [bool(menu) for menu in prepared] == [False, False, False, False, True, False]
    assert {(config.tile, config.splits > 1) for config in before} <= set(prepared[4])
    assert before == [hopper_choice.choose(problem(m), HOPPER) for m in range(33, 4096, 50)]
