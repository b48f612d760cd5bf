"""Counts, by source line, the work that a warp's accesses and branches waste. It is no model of time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from lanewise.ir.nodes import Array, Op
from lanewise.isa.record import BarrierAccess
from lanewise.sim.checker.keys import run_starts
from lanewise.sim.lanes import Lanes
from lanewise.sim.memory import Touch

BANKS = 32
WORD = 4
SECTOR = 32
_WIDEST = 16  # bytes that a lane moves in one request
_PLACES = 1 << 40  # more than any offset

Kind = Literal["shared-load", "shared-store", "global-load", "global-store", "branch"]


@dataclass
class Cost:
    """What the warps did at one line: `requests` instructions took `used` units, where `needed` would do.

    The units are passes over the banks of shared memory, 32-byte sectors of global memory, or paths through a branch.
    """

    kind: Kind
    kernel: str
    file: str
    line: int
    requests: int = 0
    used: int = 0
    needed: int = 0

    @property
    def wasted(self) -> int:
        """How much more was `used` than `needed`."""
        return self.used - self.needed


Ledger = dict[tuple[str, str, str, int], Cost]


def _pieces(touch: Touch) -> Iterator[tuple[int, int]]:
    """The offset and the width of each request. A vector moves in the widest that its proven alignment allows."""
    offset = 0
    width = _WIDEST
    if touch.access is None:
        value = touch.op.results[0] if touch.op.results else touch.op.operands[1]
        width = min(max(touch.op.attrs["align"], value.dtype.itemsize), _WIDEST)
    while offset < touch.nbytes:
        while offset + width > touch.nbytes:
            width //= 2
        yield offset, width
        offset += width


class Costs:
    def __init__(self, lanes: Lanes, ledger: Ledger) -> None:
        self._lanes = lanes
        self._ledger = ledger

    def _add(self, kind: Kind, op: Op, requests: int, used: int, needed: int) -> None:
        place = op.location.user
        key = kind, self._lanes.function.name, place.file, place.line
        cost = self._ledger.setdefault(key, Cost(*key))
        cost.requests = cost.requests + requests
        cost.used = cost.used + used
        cost.needed = cost.needed + needed

    def branch(self, op: Op, lanes: Array, taken: Array) -> None:
        warps = self._lanes.warp[lanes]
        count = int(run_starts(warps).sum())
        self._add("branch", op, count, len(np.unique(2 * warps + taken)) if len(taken) > 1 else count, count)

    def touch(self, touch: Touch) -> None:
        access = touch.access
        space = touch.allocation.space
        if space == "local" or touch.is_remote or (access and (access.proxy == "async" or access.kind == "atomic")):
            return
        if isinstance(access, BarrierAccess):
            return
        warps = self._lanes.warp[touch.lanes]
        reads = touch.verb == "read"
        requests = int(run_starts(warps).sum())
        for offset, width in _pieces(touch):
            addresses = touch.offsets + (touch.allocation.address + offset)
            if space == "shared":
                counts = self._passes(touch, addresses, width)
                self._add("shared-load" if reads else "shared-store", touch.op, requests, *counts)
            else:
                places = np.unique(warps * _PLACES + addresses % _PLACES)
                needed = int((-(-np.bincount(places // _PLACES) * width // SECTOR)).sum())
                used = int(run_starts(places // SECTOR).sum())
                self._add("global-load" if reads else "global-store", touch.op, requests, used, needed)

    def _passes(self, touch: Touch, addresses: Array, width: int) -> tuple[int, int]:
        """The banks serve 128 bytes of requests at a time, and pass again for each further word in one bank."""
        unit = max(width, WORD)
        size = self._lanes.warp_size
        warps = self._lanes.warp[touch.lanes]
        lanes = self._lanes.lane[touch.lanes]
        served = np.full(len(lanes), BANKS * WORD // unit)  # lanes at a time
        if width > WORD and touch.verb == "read" and not (touch.access and touch.op.attrs["form"].together):
            served <<= self._in_pairs(warps, lanes, addresses)
        places = np.unique((warps * size + lanes // served) * _PLACES + addresses // unit)
        turns = run_starts(places // _PLACES).cumsum() - 1
        banks = BANKS * WORD // unit
        depths = np.bincount(turns * banks + places % banks, minlength=(turns[-1] + 1) * banks).reshape(-1, banks)
        return int(depths.max(axis=1).sum()), len(depths)

    def _in_pairs(self, warps: Array, lanes: Array, addresses: Array) -> Array:
        """Whether each lane's warp loads in pairs of equal addresses, 1 or 2 lanes apart, which are served as one."""
        rows = run_starts(warps).cumsum() - 1
        table = np.full((rows[-1] + 1, self._lanes.warp_size), -1)
        table[rows, lanes] = addresses
        paired = np.zeros(len(table), bool)
        for step in (1, 2):
            partners = table[:, np.arange(self._lanes.warp_size) ^ step]
            paired |= ((table == partners) | (table < 0) | (partners < 0)).all(axis=1)
        found: Array = paired[rows]
        return found
