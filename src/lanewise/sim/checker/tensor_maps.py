"""The fences between a write to a descriptor and a copy through it: a release, and an acquire in the copy's block."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.isa.nvidia.tensor_map import PROXY
from lanewise.sim.checker.races import Races
from lanewise.sim.checker.reports import Reporter, line_of
from lanewise.sim.checker.vector_clocks import VectorClocks
from lanewise.sim.lanes import Lanes
from lanewise.sim.memory import Touch


class _Acquired(NamedTuple):
    write: int  # the epoch of the descriptor's last write, or 0 if an earlier launch made it
    fences: dict[int, int]  # the epoch of each lane's first acquire since then


class TensorMaps:
    def __init__(self, lanes: Lanes, clocks: VectorClocks, races: Races, reporter: Reporter) -> None:
        self._lanes = lanes
        self._clocks = clocks
        self._races = races
        self._reporter = reporter
        self._acquired: dict[int, dict[int, _Acquired]] = {}  # by slot, and then by address

    def start(self, slots: Array) -> None:
        for slot in self._acquired.keys() & slots.tolist() if self._acquired else ():
            del self._acquired[slot]

    def touch(self, touch: Touch, number: int) -> None:
        """A read of descriptors, by a fence that acquires them or by a copy. `number` is the site's."""
        site = self._clocks.epochs.sites[number]
        epochs = self._clocks.epoch(touch.lanes, self._clocks.columns.ran, number)
        writes = np.zeros((len(epochs), 1), np.int64)
        if self._races.watches(touch.allocation):
            visit = self._races.visit(touch, site, epochs)
            writes = visit.shadow.writer[visit.granules].reshape(len(epochs), -1)
        for row, (lane, offset) in enumerate(zip(touch.lanes.tolist(), touch.offsets.tolist(), strict=True)):
            of_block = self._acquired.setdefault(int(self._lanes.slot[lane]), {})
            address = touch.allocation.address + offset
            last_write = int(writes[row].max())
            if address not in of_block or of_block[address].write != last_write:
                of_block[address] = _Acquired(last_write, {})
            if site.completion:
                self._require_acquired(touch.among([row]), of_block[address])
            else:
                self._require_released(touch.among([row]), writes[row])
                of_block[address].fences.setdefault(lane, int(epochs[row]))

    def _require_released(self, touch: Touch, writes: Array) -> None:
        lanes = touch.lanes.repeat(len(writes))
        if len(self._clocks.unordered(writes, lanes)):
            return  # which is a race, and has its own finding
        for first in self._clocks.unordered(writes, lanes, self._clocks.columns.twins[PROXY].of)[:1]:
            earlier = self._clocks.epochs.site(writes[first]).location
            message = (
                f"{self._reporter.actor(int(writes[first]))} writes {self._name(touch)} ({line_of(earlier)}) and "
                f"{self._reporter.thread(lanes[0])} acquires it ({line_of(touch.op.location)}), with no release between"
            )
            fix = 'call nv.fence_proxy_tensormap(order="release") in the thread that writes it'
            self._reporter.add("missing-fence", message, (earlier, touch.op.location), fix)

    def _require_acquired(self, touch: Touch, acquired: _Acquired) -> None:
        fences = np.array(list(acquired.fences.values()), np.int64)
        if len(self._clocks.unordered(fences, touch.lanes.repeat(len(fences)))) < len(fences):
            return
        earlier = [self._clocks.epochs.site(acquired.write).location] if acquired.write else []
        message = (
            f"{self._reporter.thread(touch.lanes[0])} copies through {self._name(touch)} "
            f"({line_of(touch.op.location)}), but no acquire of it in that block is ordered before the copy"
        )
        message += "".join(f" and after its change ({line_of(location)})" for location in earlier)
        fix = 'call nv.fence_proxy_tensormap(descriptor, order="acquire") in this thread, or in one that it syncs with'
        self._reporter.add("missing-fence", message, (*earlier, touch.op.location), fix)

    @staticmethod
    def _name(touch: Touch) -> str:
        return f"the descriptor at {touch.allocation.element(int(touch.offsets[0]))}"
