"""Notices a loop that shows no sign of ending, after a bounded amount of work whatever the size of the grid.

A loop is making progress if threads leave it, or if the two sides of an integer comparison that can end it are closing
in on each other fast enough to meet within the limit of trips.
"""

from __future__ import annotations

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from lanewise.ir.nodes import Array, Op
from lanewise.sim.program import Block

_WORK_PER_STEP = 8  # of `max_steps`; a unit of work is about one NumPy call on a few lanes
_LANES_PER_CALL = 1000  # that take as long again as the call itself
_FEWEST_TRIPS = 16  # so that a loop of a few very long trips is left alone


@dataclass
class _Stall:
    work: float = 0
    trips: int = 0


class Endless:
    def __init__(self, max_steps: int) -> None:
        self._max_steps = max_steps
        self._stalls: dict[Op, _Stall] = defaultdict(_Stall)  # of each loop, since its last progress
        self._gaps: dict[Op, float] = {}  # of each comparison, when it was last looked at

    def ran(self, block: Block, lanes: int) -> None:
        work = block.calls * (1 + lanes / _LANES_PER_CALL)
        for loop in block.loops:
            self._stalls[loop].work += work

    def progressed(self, loop: Op) -> None:
        self._stalls.pop(loop, None)

    def compared(self, loop: Op, comparison: Op, a: Array, b: Array) -> None:
        """Only a loop that has stalled for a while is looked at."""
        if self._stalls[loop].work < self._max_steps * _WORK_PER_STEP / 4:
            return
        gap, before = float(np.abs(a.astype(float) - b).min()), self._gaps.get(comparison, math.nan)
        self._gaps[comparison] = gap
        if gap < before and gap <= (before - gap) * self._max_steps:
            del self._gaps[comparison]
            self.progressed(loop)

    def has_stalled(self, loop: Op) -> bool:
        """At the end of a trip."""
        stall = self._stalls[loop]
        stall.trips += 1
        return stall.work > self._max_steps * _WORK_PER_STEP and stall.trips >= _FEWEST_TRIPS
