"""An epoch is an int64 that says when an access was made, at which site, in which cluster and in which column.

The time is in the highest bits, and 0 is no access at all.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from lanewise.ir.nodes import Array, Op
from lanewise.ir.source import Location
from lanewise.isa.record import Access, BarrierAccess, Memory
from lanewise.sim.checker.columns import GRID, REACH, Columns

WEAK = -1  # the reach of an access that is not atomic


@dataclass(frozen=True)
class Site:
    """A line, and what it does to memory."""

    location: Location
    verb: str
    access: Access | None
    observes: bool  # it is atomic or strong, and the thread looks at what it read
    group_size: int  # the threads that make one asynchronous access together
    width: int  # the bytes in each element, if it is atomic or strong

    @property
    def reach(self) -> int:
        if self.access is None or self.access.order == "weak":
            return WEAK
        return GRID if isinstance(self.access, BarrierAccess) else REACH[self.access.scope]

    def mismatches(self, other: Site) -> bool:
        """Whether two strong accesses race nonetheless. Only updates are atomic to those of another width."""
        if not (self.width and other.width):
            return False
        are_updates = self.verb == other.verb == "update"
        return self.in_async_proxy != other.in_async_proxy or (self.width != other.width and not are_updates)

    @property
    def completion(self) -> str | None:
        return self.access.completion if self.access else None

    @property
    def coherent(self) -> bool:
        return self.access is None or self.access.coherent

    @property
    def in_async_proxy(self) -> bool:
        return self.access is not None and self.access.proxy == "async"


class Epochs:
    def __init__(self, columns: Columns, clusters: int) -> None:
        self._used = columns.used
        places = {(op.location, None) for op in columns.ops if op.kind in ("load", "store", "call")}
        places |= {(op.location, a) for op in columns.calls for a in op.attrs["form"].accesses.values()}
        most_sites = 6 * len(places)  # with any verb, observing or not
        self.cluster_shift = columns.width.bit_length()
        self._site_shift = self.cluster_shift + clusters.bit_length()
        self._time_shift = self._site_shift + most_sites.bit_length()
        self.last_time = min(2 ** (63 - self._time_shift), 2**31) - 2
        self.identity = (1 << self._time_shift) - 1  # the mask of all but the time
        self.sites: list[Site] = []
        self.reach = np.zeros(most_sites, np.int64)
        self.observes = np.zeros(most_sites, bool)
        self.in_async_proxy, self.is_remote_store = np.zeros((2, most_sites), bool)
        self.has_mismatches = False
        self._numbers: dict[Site, int] = {}
        self._of_op: dict[tuple[Op, str, int], int] = {}

    def number(self, op: Op, verb: str, access: Access | None = None) -> int:
        """Of the site."""
        key = op, verb, id(access)
        if key not in self._of_op:
            is_strong = access is not None and access.order != "weak" and not isinstance(access, BarrierAccess)
            observes = is_strong and verb != "write" and any(node in self._used for node in op.results)
            group_size = op.attrs["form"].together if access is not None and access.completion else 0
            if access is not None and access.proxy == "generic" and access.space in ("global", "shared"):
                group_size = 0  # each lane has its own address
            operands = op.attrs["form"].operands.values() if is_strong else ()
            width = next((x.value.dtype.itemsize for x in operands if isinstance(x, Memory) and x.access is access), 0)
            site = Site(op.location, verb, access, observes, group_size, width)
            number = self._of_op[key] = self._numbers.setdefault(site, len(self.sites))
            if number == len(self.sites):
                self.sites.append(site)
                self.reach[number] = site.reach
                self.observes[number] = observes
                self.in_async_proxy[number] = site.in_async_proxy
                is_remote = any(node.dtype.name == "cluster" for node in op.operands)
                self.is_remote_store[number] = is_remote and verb == "write" and not site.completion
                self.has_mismatches |= any(map(site.mismatches, self.sites))
        return self._of_op[key]

    def reach_towards(self, site: Site) -> Array:
        """Of each site, as far as this one is concerned."""
        if not self.has_mismatches:
            return self.reach
        return np.array([WEAK if site.mismatches(other) else other.reach for other in self.sites])

    def make(self, time: Any, site: Any = 0) -> Any:
        """Adding an actor completes it."""
        return time << self._time_shift | site << self._site_shift

    def time(self, epochs: Any) -> Any:
        return epochs >> self._time_shift

    def site_number(self, epochs: Any) -> Any:
        return (epochs & self.identity) >> self._site_shift

    def site(self, epoch: Any) -> Site:
        return self.sites[int(self.site_number(epoch))]

    def cluster(self, epochs: Any) -> Any:
        return (epochs & (1 << self._site_shift) - 1) >> self.cluster_shift

    def column(self, epochs: Any) -> Any:
        return epochs & (1 << self.cluster_shift) - 1

    def firsts(self, epochs: Array) -> list[int]:
        """A position for each different site."""
        found: list[int] = np.unique(self.site_number(epochs), return_index=True)[1].tolist()
        return found
