"""Picks the Hopper kernel's configuration, so that one weight needs few kernels for all its row counts.

The fastest for each row count would be some thirty kernels, many of them no faster than a neighbour. So a weight has a
menu: about half as many, which between them come close everywhere. Row counts over 4096 have a second, shorter one. The
choice depends on the shapes alone, and never on what has been compiled, since it decides the order of the sums.

Row counts that tend to stay the same get the very fastest: a decoder's few, and multiples of 128.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

import lanewise as lw
from lanewise.ops.gemm.config import GemmConfig, Problem
from lanewise.ops.gemm.hopper_config import VARYING_ROWS, WARPGROUP_M, Candidates, Times

_FEW_ROWS = 32
_ROUND_ROWS = 128
_COMMON_NANOSECONDS = 3000  # that every configuration takes
# The time that a menu may lose against the fastest, as a fraction.
MEAN_LOSS = 0.01
_LOSS_BEYOND_STEPS = 0.01
# With few rows, an H100 lost about five times what the model foresaw.
_UNSURE_BELOW = 768
_UNSURE_FACTOR = 5


class RowRange(NamedTuple):
    """The row counts of one menu. Those within a step of 64 have the same tiles."""

    first_step: int
    judged: tuple[int, ...]  # a row count for each step: its middle, or the very first's upper half's
    worst_loss: float  # at one step


_SHORT = RowRange(0, (48, *range(WARPGROUP_M * 3 // 2, 4096, WARPGROUP_M)), 0.05)
_LONG = RowRange(len(_SHORT.judged), tuple(range(4096 + WARPGROUP_M // 2, VARYING_ROWS, WARPGROUP_M)), 0.02)


@functools.lru_cache(maxsize=4096)
def fastest(problem: Problem, target: lw.Target) -> GemmConfig:
    candidates = Candidates(problem, target, [problem.m])
    return candidates.config(0, int(candidates.nanoseconds().argmin()))


def _losses(candidates: Candidates) -> Times:
    times = candidates.nanoseconds() + _COMMON_NANOSECONDS
    return np.minimum(times / times.min(axis=1, keepdims=True) - 1, 10)


def _is_close(losses: Times, worst_loss: float) -> bool:
    return bool(losses.max() <= worst_loss and losses.mean() <= MEAN_LOSS)


def _cover(losses: Times, worst_loss: float) -> list[int]:
    """Few columns that are close in every row. It adds the most helpful until they are, and then drops the needless."""
    penalties = losses + (losses > worst_loss)
    chosen: list[int] = []
    lowest = np.full((len(losses), 1), np.inf)
    while not chosen or not _is_close(lowest, worst_loss):
        chosen.append(int(np.minimum(penalties, lowest).sum(axis=0).argmin()))
        lowest = np.minimum(lowest, penalties[:, chosen[-1], None])
    for column in chosen.copy():
        others = [other for other in chosen if other != column]
        if others and _is_close(losses[:, others].min(axis=1), worst_loss):
            chosen = others
    return chosen


class Menu:
    """For a problem with any M."""

    def __init__(self, problem: Problem, target: lw.Target, rows: RowRange) -> None:
        self._problem = problem
        self._target = target
        self._first_step = rows.first_step
        candidates = Candidates(problem, target, list(rows.judged))
        losses = _losses(candidates) * np.where(np.array(rows.judged) < _UNSURE_BELOW, _UNSURE_FACTOR, 1)[:, None]
        self._columns = np.array(_cover(losses, rows.worst_loss))
        best = self._columns[losses[:, self._columns].argmin(axis=1)]
        self.configs = [candidates.config(step, column, serves_more_rows=True) for step, column in enumerate(best)]
        """For each step."""

    def config(self, m: int) -> GemmConfig:
        step = (m - 1) // WARPGROUP_M
        if step - self._first_step < len(self.configs):
            return self.configs[step - self._first_step]
        return self._config_beyond_steps(step * WARPGROUP_M + WARPGROUP_M // 2)

    @functools.lru_cache(maxsize=4096)  # noqa: B019, as it is bounded
    def _config_beyond_steps(self, m: int) -> GemmConfig:
        candidates = Candidates(self._problem, self._target, [m])
        (losses,) = _losses(candidates)
        own = self._columns[losses[self._columns].argmin()]
        column = own if losses[own] <= _LOSS_BEYOND_STEPS else losses.argmin()
        return candidates.config(0, column, serves_more_rows=True)


@functools.lru_cache(maxsize=256)
def _menu(problem: Problem, target: lw.Target, is_long: bool) -> Menu:
    return Menu(problem, target, _LONG if is_long else _SHORT)


def menu_for(problem: Problem, target: lw.Target) -> Menu | None:
    """None if the problem gets the very fastest."""
    is_ragged = problem.m > _FEW_ROWS and problem.m % _ROUND_ROWS and problem.batch == 1 and problem.a_is_k_major
    is_long = problem.m > _LONG.first_step * WARPGROUP_M
    return _menu(Problem(1, 0, *problem[2:]), target, is_long) if is_ragged else None


def choose(problem: Problem, target: lw.Target) -> GemmConfig:
    menu = menu_for(problem, target)
    return menu.config(problem.m) if menu else fastest(problem, target)
