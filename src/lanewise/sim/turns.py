"""Other orders for a launch whose threads were ordered by flags or atomics.

Whether an acquire reads a release depends on which came first, so one run can be clean by luck. A further run holds
every atomic write back, and then lets the threads through from one end of the grid: one alone, then two, then four.
Each batch runs as far as it can. So the last block may finish before the first has signalled, and the other way round.
"""

from __future__ import annotations

from collections import Counter

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.sim.lanes import Lanes, join

_PATIENCE = 8  # rounds, after which the threads that still run are taken to be waiting for those that are held


class Turns:
    def __init__(self, lanes: Lanes, backwards: bool) -> None:
        self._lanes = lanes
        self.backwards = backwards
        self.held: dict[int, Array] = {}  # by the program block that starts with the write
        self._is_admitted = np.zeros(lanes.count, bool)
        self._batches = Counter[int]()
        self._rounds = 0

    def admit(self, pc: int, lanes: Array) -> Array:
        """Those of the lanes whose turn it is. The rest are held."""
        if 1 << self._batches[pc] > self._lanes.count and pc not in self.held:
            return lanes
        is_admitted = self._is_admitted[lanes]
        self._is_admitted[lanes] = False
        join(self.held, pc, lanes[~is_admitted])
        going: Array = lanes[is_admitted]
        return going

    def _places(self, lanes: Array) -> Array:
        """In the queue, which is the order of the grid's threads or its reverse."""
        size = self._lanes.function.threads * self._lanes.function.cluster_size
        places: Array = self._lanes.cluster_index[self._lanes.slot[lanes]] * size + lanes % size
        return -places if self.backwards else places

    def end_round(self, ready: dict[int, Array]) -> None:
        """Let the next batch join the lanes that are ready, once those have had their time."""
        self._rounds += 1
        if ready and self._rounds < _PATIENCE:
            return
        pc = min(self.held, key=lambda pc: int(self._places(self.held[pc]).min()))
        lanes = self.held.pop(pc)
        batch = lanes[np.argsort(self._places(lanes))[: 1 << self._batches[pc]]]
        self._is_admitted[batch] = True
        self._batches[pc] += 1
        self._rounds = 0
        join(ready, pc, lanes)
