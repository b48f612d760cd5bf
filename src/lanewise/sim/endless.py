"""Notices a loop that shows no sign of ending, after the same processor time whatever the size of the grid.

A loop is making progress if threads leave it, or if the two sides of an integer comparison that can end it are closing
in on each other fast enough to meet within the limit of trips.
"""

from __future__ import annotations

import math
import time
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from lanewise.ir.nodes import Array, Op
from lanewise.sim.program import Block

_SECONDS_PER_STEP = 8 / 250_000  # of `max_steps`
_FEWEST_SECONDS = 1.0
_FEWEST_TRIPS = 4  # so that a loop of a few very long trips is left alone


@dataclass
class _Stall:
    seconds: float = 0
    trips: int = 0


class Endless:
    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps
        self._patience = max(max_steps * _SECONDS_PER_STEP, _FEWEST_SECONDS)
        self._last = time.thread_time()
        self._stalls: dict[Op, _Stall] = defaultdict(_Stall)  # of each loop, since its last progress
        self._gaps: dict[Op, dict[Op, float]] = defaultdict(dict)  # the least so far of each loop's comparisons

    def ran(self, block: Block) -> None:
        before = self._last
        self._last = time.thread_time()
        for loop in block.loops:
            self._stalls[loop].seconds += self._last - before

    def progressed(self, loop: Op) -> None:
        """Threads have entered or left it."""
        self._stalls.pop(loop, None)
        self._gaps.pop(loop, None)

    def compared(self, loop: Op, comparison: Op, a: Array, b: Array) -> None:
        """Only a loop that has stalled for a while is looked at."""
        if self._stalls[loop].seconds < self._patience / 4:
            return
        gap = float(np.abs(a.astype(float) - b).min())
        least = self._gaps[loop].get(comparison, math.inf)
        self._gaps[loop][comparison] = min(gap, least)
        if not gap < least < math.inf:
            return
        step = least - gap
        steps_over = comparison.kind in ("eq", "ne") and gap % step != 0
        if gap <= step * self._max_steps and not steps_over:
            del self._stalls[loop]

    def has_stalled(self, loop: Op) -> bool:
        """At the end of a trip."""
        stall = self._stalls[loop]
        stall.trips += 1
        return stall.seconds > self._patience and stall.trips >= _FEWEST_TRIPS
