"""The registers that the threads of a block hand to one another."""

from __future__ import annotations

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.sim.lanes import Lanes


class RegisterPool:
    """It counts changes from the number that every thread starts with."""

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self.gained, self._wanted = np.zeros((2, lanes.count), np.int64)
        self._group_sizes = np.ones(lanes.count, np.int64)
        self._spare = np.zeros(lanes.slots, np.int64)

    def start(self, slots: Array, lanes: Array) -> None:
        self._spare[slots] = self.gained[lanes] = self._wanted[lanes] = 0

    def request(self, lanes: Array, gain: int, group_size: int) -> None:
        """What is given up is spare at once."""
        self._wanted[lanes] = gain - self.gained[lanes]
        self._group_sizes[lanes] = group_size
        np.add.at(self._spare, self._lanes.slot[lanes], np.maximum(-self._wanted[lanes], 0))
        self._wanted[lanes] = np.maximum(self._wanted[lanes], 0)
        self.gained[lanes] = gain

    def grant(self, lanes: Array) -> Array:
        """Serve whole warpgroups in order, as far as the spare registers go, and say which lanes are served."""
        group_size = int(self._group_sizes[lanes[0]])
        for first in lanes[::group_size][self._wanted[lanes[::group_size]] > 0].tolist():
            slot = self._lanes.slot[first]
            wanted = self._wanted[first] * group_size
            if wanted <= self._spare[slot]:
                self._spare[slot] -= wanted
                self._wanted[first : first + group_size] = 0
        served: Array = self._wanted[lanes] == 0
        return served

    def shortfall(self, lane: int) -> tuple[int, int] | None:
        """The registers that a lane's warpgroup waits for, and those that are spare."""
        wanted = int(self._wanted[lane] * self._group_sizes[lane])
        return (wanted, int(self._spare[self._lanes.slot[lane]])) if wanted else None
