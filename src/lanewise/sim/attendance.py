"""Finds a tile operation that only part of its group reaches, or reaches with different views.

Such an operation has no barrier, so its threads need not come at once. Where they do not, each keeps a sum over its
visits, and the sums of a group must agree when its block ends.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from lanewise.ir.nodes import Array, Op
from lanewise.sim.findings import Finding
from lanewise.sim.lanes import Lanes

_SKIPS = "have every thread of the group run this; guard elements with a window's edge or mask=, not with `if`"
_DIFFERS = "index the view by what the whole group shares, such as group.index, or load per thread with view.load()"


class Attendance:
    def __init__(self, lanes: Lanes, report: Callable[[Finding], None]) -> None:
        self._lanes = lanes
        self._report = report
        self._sums: dict[Op, Array] = {}  # of each lane: its visits, and a hash of its views
        self._faulty: set[Op] = set()

    def _span(self, op: Op) -> int:
        """The threads within which its groups are numbered."""
        return int(max(self._lanes.function.threads, op.attrs["group"][1]))

    def visit(self, op: Op, lanes: Array, places: Sequence[Array]) -> None:
        first, size, _ = op.attrs["group"]
        varying = [place for place in places if len(place) > 1]
        if op not in self._sums and len(lanes) % size == 0:
            leaders = lanes[::size]
            is_whole = len(lanes) == self._lanes.count or (
                (lanes[size - 1 :: size] - leaders == size - 1).all()
                and not ((leaders % self._span(op) - first) % size).any()
            )
            if is_whole and all((place.reshape(-1, size) == place[::size, None]).all() for place in varying):
                return
        if op not in self._sums:
            self._sums[op] = np.zeros((2, self._lanes.count), np.int64)
        visits, views = self._sums[op]
        visits[lanes] += 1
        for place in places:
            mixed = place.astype(np.int64) * 0x2545F4914F6CDD1D
            views[lanes] += mixed ^ mixed >> 29

    def close(self, slots: Array) -> None:
        """These blocks have ended."""
        lanes = (slots[:, None] * self._lanes.function.threads + np.arange(self._lanes.function.threads)).ravel()
        for op, sums in self._sums.items():
            first, size, total = op.attrs["group"]
            groups = lanes.reshape(-1, self._span(op))[:, first : first + total // size * size].reshape(-1, size)
            for is_skipped, counts in zip((True, False), sums[:, groups], strict=True):
                if op not in self._faulty and len(uneven := (counts != counts[:, :1]).any(axis=1).nonzero()[0]):
                    row = uneven[0]
                    self._fault(op, groups[row, counts[row].argmax()], groups[row, counts[row].argmin()], is_skipped)
            sums[:, lanes] = 0

    def _fault(self, op: Op, one: int, other: int, is_skipped: bool) -> None:
        self._faulty.add(op)
        how = (
            "runs this tile operation more often than" if is_skipped else "gives this tile operation another view than"
        )
        message = (
            f"{self._lanes.describe(one)} {how} {self._lanes.describe(other)}, but {op.attrs['name']} works as one"
        )
        fix = _SKIPS if is_skipped else _DIFFERS
        self._report(Finding("divergence", message, self._lanes.function.name, (op.location,), fix))
