"""Races with other launches: those that a dependent launch overlaps until `griddepcontrol_wait`, and other streams'."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.source import Location
from lanewise.sim.checker.epochs import Site
from lanewise.sim.checker.reports import Reporter, line_of
from lanewise.sim.checker.vector_clocks import VectorClocks
from lanewise.sim.memory import Allocation, Touch

MOST_KEPT = 256  # footprints
_WAIT = "call nv.griddepcontrol_wait() first, in this thread or in one that it then syncs with"


class Footprint(NamedTuple):
    """The addresses that one line of a launch has accessed in one array, from the lowest to the highest."""

    low: int
    high: int
    writes: bool
    kernel: str
    location: Location
    owner: Callable[[], object]  # gives None once the array is freed

    def meets(self, low: int, high: int, writes: bool) -> bool:
        return self.low < high and low < self.high and (writes or self.writes)


class Neighbours(NamedTuple):
    """What else may be running when a launch starts."""

    is_dependent: bool = False
    earlier: Sequence[Footprint] = ()  # of the launches before a dependent one
    is_earlier_known: bool = True  # or anything may come before it
    constant_args: Collection[str] = ()  # the parameters that even then nothing writes
    other_streams: Sequence[Footprint] = ()


class DependentLaunch:
    def __init__(self, clocks: VectorClocks, reporter: Reporter, neighbours: Neighbours) -> None:
        self._clocks = clocks
        self._reporter = reporter
        self._neighbours = neighbours
        self._reached: dict[tuple[Allocation, int], tuple[int, int]] = {}
        self._has_waited = self._triggers = self._triggers_early = False

    def wait(self, lanes: Array) -> None:
        self._has_waited = True
        self._clocks.own[lanes, self._clocks.columns.previous_grid.number] = 1

    def trigger(self) -> None:
        self._triggers = True
        self._triggers_early |= not self._has_waited

    def touch(self, touch: Touch, number: int) -> None:
        """`number` is the site's."""
        low = touch.allocation.address + touch.low
        high = touch.allocation.address + touch.high
        lowest, highest = self._reached.get((touch.allocation, number), (low, high))
        self._reached[touch.allocation, number] = min(low, lowest), max(high, highest)
        if self._neighbours.is_dependent:
            self._hold_to_wait(touch, self._clocks.epochs.sites[number], low, high)

    def _hold_to_wait(self, touch: Touch, site: Site, low: int, high: int) -> None:
        neighbours = self._neighbours
        allocation = touch.allocation
        writes = touch.verb != "read"
        # A freed array's memory is soon another's. Whatever filled that one for reading came in between.
        rivals = [x for x in neighbours.earlier if x.meets(low, high, writes) and (writes or x.owner() is not None)]
        is_recycled = writes and allocation.is_new
        is_unknown = not neighbours.is_earlier_known and allocation.name not in neighbours.constant_args
        if not (rivals or is_recycled or is_unknown):
            return
        columns = self._clocks.columns.previous_grid.start + np.zeros_like(touch.lanes)
        if not len(early := self._clocks.unknown(touch.lanes, columns, np.ones_like(columns))):
            return

        def access(row: int) -> tuple[str, str]:
            thread = self._reporter.through(site, self._reporter.thread(int(touch.lanes[row])))
            return f"{thread} {self._reporter.verb(site)}", allocation.element(int(touch.offsets[row]))

        addresses = allocation.address + touch.offsets[early]
        for other in rivals:
            for row in early[(addresses < other.high) & (addresses + touch.nbytes > other.low)][:1]:
                doer, element = access(row)
                element += "" if other.owner() is not None else ", as an array that has since been freed"
                message = (
                    f"the earlier launch of {other.kernel} {'writes' if other.writes else 'reads'} {element} "
                    f"({line_of(other.location)}) and {doer} it ({line_of(site.location)}), "
                    "with pdl=True and no wait for that launch"
                )
                self._reporter.add("race", message, (other.location, site.location), _WAIT)
        doing = f"{' '.join(access(early[0]))} with pdl=True and no wait"
        if is_recycled and not rivals:
            message = f"{doing}, but lw.empty may have given it memory that the launch before still uses"
            self._reporter.add("race", message, (site.location,), _WAIT)
        elif is_unknown and not rivals:
            message = f"{doing}, and the launch before it, which may still use that, is not known"
            promise = "" if writes else f', or promise that nothing writes it with constant_args=["{allocation.name}"]'
            self._reporter.add("unchecked", message, (site.location,), _WAIT + promise)

    def reached(self) -> list[Footprint]:
        name = self._clocks.columns.function.name
        sites = self._clocks.epochs.sites
        return [
            Footprint(low, high, sites[number].verb != "read", name, sites[number].location, allocation.owner)
            for (allocation, number), (low, high) in self._reached.items()
        ]

    def finish(self) -> None:
        """Events and waits between streams are made by other libraries, so we cannot see them."""
        for own in self.reached() if self._neighbours.other_streams else ():
            for other in self._neighbours.other_streams:
                if other.meets(own.low, own.high, own.writes) and other.owner() is not None:
                    message = (
                        f"a launch of {other.kernel} on another stream {'writes' if other.writes else 'reads'} memory "
                        f"({line_of(other.location)}) that this one {'writes' if own.writes else 'reads'} "
                        f"({line_of(own.location)}), and the order of streams cannot be checked"
                    )
                    fix = "see that this stream waits for the other, and check the launches on one stream"
                    self._reporter.add("unchecked", message, (other.location, own.location), fix)

    def footprints(self) -> list[Footprint]:
        """What may still be going on when the next launch starts, if that is a dependent one."""
        own = [footprint for footprint in self.reached() if self._triggers or footprint.writes]
        return own + (
            list(self._neighbours.earlier[:MOST_KEPT]) if self._triggers_early or not self._has_waited else []
        )
