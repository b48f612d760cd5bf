"""The words for a pair of accesses that nothing orders, and the rule that a pair of lines is reported once."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from lanewise.ir.source import Location
from lanewise.isa.record import BarrierAccess
from lanewise.sim.checker.columns import BLOCK, CLUSTER, space_of
from lanewise.sim.checker.epochs import WEAK, Site
from lanewise.sim.checker.vector_clocks import VectorClocks
from lanewise.sim.findings import Finding
from lanewise.sim.lanes import Lanes

_VERBS = {"read": "reads", "write": "writes", "update": "updates"}
_WAITS = {
    "cp.async": "nv.cp_async_commit_group() and nv.cp_async_wait_group(n)",
    "cp.async.bulk": "nv.cp_async_bulk_commit_group() and nv.cp_async_bulk_wait_group(n)",
    "wgmma": "nv.wgmma_commit_group() and nv.wgmma_wait_group(n)",
}
_SYNCS = (
    ("no barrier", "put lw.sync_threads() between them, or an mbarrier that the one arrives on and the other awaits"),
    ("no cluster barrier", 'put lw.cluster.sync() between them, or an mbarrier with scope="cluster" on both sides'),
    (
        "no release and acquire",
        'blocks are ordered only by a flag or an atomic with order="release" after the one and order="acquire" '
        'before the other, both with scope="gpu", or by separate launches',
    ),
)
_HAZARDS = ("race", "in-flight", "missing-fence")


def line_of(location: Location) -> str:
    return f"line {location.user.line}"


def wait_advice(queue: str | None) -> str:
    if queue == "tcgen05":
        return "have its thread call nv.tcgen05_commit(barrier), and wait for that barrier"
    if queue == "vmcnt":
        return "cover it first with amd.s_waitcnt(vmcnt=n), where n counts only the wave's later loads to LDS"
    calls = _WAITS.get(queue or "", f"a commit and a wait on {queue}")
    return f"cover it first with {calls}, where n counts only the groups committed after its own"


class Reporter:
    def __init__(self, lanes: Lanes, clocks: VectorClocks, findings: list[Finding]) -> None:
        self._lanes = lanes
        self._clocks = clocks
        self._findings = findings
        self._columns = clocks.columns
        self._epochs = clocks.epochs
        # For each pair of lines, how far apart its finding's threads are, and where that is in the list.
        self._reported: dict[tuple[str, frozenset[tuple[str, int]]], tuple[int, int]] = {}
        self.barrier_names: dict[int, str] = {}  # by their numbers within a block

    def add(self, kind: str, message: str, locations: Sequence[Location], fix: str, apart: int = 0) -> None:
        """Threads that are farther apart take the place of nearer ones: what orders those orders the rest."""
        key = "" if kind in _HAZARDS else kind, frozenset((place.user.file, place.user.line) for place in locations)
        finding = Finding(kind, message, self._lanes.function.name, tuple(locations), fix)
        before, place = self._reported.setdefault(key, (apart, len(self._findings)))
        if place == len(self._findings):
            self._findings.append(finding)
        elif apart > before and self._findings[place].kind == kind:
            self._reported[key] = (apart, place)
            self._findings[place] = finding

    def thread(self, lane: int) -> str:
        return self._lanes.describe(lane)

    def barrier_of(self, epoch: int) -> str | None:
        """The barrier that counts the epoch's bytes, if one does."""
        columns = self._columns
        place = self._epochs.column(epoch) - columns.delivered
        if not columns.mbarriers or not 0 <= place < columns.barriers * columns.function.cluster_size:
            return None
        block = self._lanes.describe_block(self._epochs.cluster(epoch), place // columns.barriers)
        return f"{self.barrier_names[place % columns.barriers]} of {block}"

    def actor(self, epoch: int) -> str:
        if barrier := self.barrier_of(epoch):
            return f"a copy that is counted on {barrier}"
        rank = int(self._columns.first_owner[self._epochs.column(epoch)])
        return self.through(self._epochs.site(epoch), self._lanes.describe_thread(self._epochs.cluster(epoch), rank))

    @staticmethod
    def through(site: Site, thread: str) -> str:
        if site.completion is None or isinstance(site.access, BarrierAccess):
            return thread
        return f"a {'copy' if site.completion == 'mbarrier' else site.completion} started by {thread}"

    @staticmethod
    def verb(site: Site) -> str:
        if isinstance(site.access, BarrierAccess):
            return "initialises or invalidates" if site.verb == "write" else "uses"
        return _VERBS[site.verb]

    def conflict(self, epoch: int, site: Site, lane: int, element: str, apart: int = 0) -> None:
        """`lane` has come to `element` at `site`, and does not know that the epoch's access is over."""
        earlier = self._epochs.site(epoch)
        kind, missing, fix = self._diagnose(epoch, earlier, site, lane)
        first = f"{self.actor(epoch)} {self.verb(earlier)} {element} ({line_of(earlier.location)})"
        second = f"{self.through(site, self.thread(lane))} {self.verb(site)} it ({line_of(site.location)})"
        self.add(kind, f"{first} and {second}, {missing}", (earlier.location, site.location), fix, apart)

    def _diagnose(self, epoch: int, earlier: Site, later: Site, lane: int) -> tuple[str, str, str]:
        clocks = self._clocks
        columns = self._columns
        epochs = np.array([epoch])
        lanes = np.array([lane])
        time = self._epochs.time(epoch)
        column = self._epochs.column(epoch)
        distance = int(clocks.distance(epochs, lanes)[0])
        rank = int(columns.first_owner[column])
        missing, fix = _SYNCS[distance]
        if not later.coherent:
            return "race", "through a cache that may hold an older value whatever comes between", "leave out nc=True"
        if later.in_async_proxy and not len(clocks.unordered(epochs, lanes, group_size=later.group_size)):
            assert later.access is not None
            fix = (
                f'call nv.fence_proxy_async("{space_of(later.access)}") in each thread that {self.verb(earlier)} it, '
                "after that and before the barrier that follows"
            )
            return "missing-fence", "but no proxy fence orders the ordinary access before the asynchronous one", fix
        if time == clocks.now and earlier == later and earlier.reach == WEAK:
            return "race", "in the same instruction", "give each thread its own element, or let one of them write"
        if barrier := self.barrier_of(epoch):
            missing = "but no wait for that phase of the barrier comes between them"
            return "in-flight", missing, f"first wait for {barrier}, or sync with a thread that has"
        owner = lane - int(clocks.rank[lane]) + rank
        if earlier.completion and not isinstance(earlier.access, BarrierAccess):
            if distance > CLUSTER or clocks.own[owner, columns.plane_of[column]] < time:
                then = "" if owner == lane else ", and then sync the two threads"
                missing = f"but no wait for the {earlier.completion} comes between them"
                return "in-flight", missing, wait_advice(earlier.completion) + then
            missing = f"with {missing} between the wait for the {earlier.completion} and the second access"
            return "in-flight", missing, "wait first, and only then arrive at the barrier that the other thread awaits"
        if earlier.mismatches(later):
            missing = "but they are not atomic to one another, since they differ in their width or their proxy"
            return "race", missing, "use one type, and one kind of instruction, for all the atomics on a location"
        if min(earlier.reach, later.reach) > WEAK:
            scope = '"cluster"' if distance == CLUSTER else '"gpu"'
            return "race", "but their scopes do not hold both threads", f"give both scope={scope}"
        if distance <= CLUSTER and columns.ran != columns.writes and not later.group_size:
            reached = columns.owned[rank : rank + 1, columns.ran.number]
            if not len(clocks.unknown(lanes, reached, np.array([time]))):
                scope = '"cluster"' if distance == CLUSTER else '"cta"'
                missing = "and what orders the two threads does not order their memory accesses"
                return "race", missing, f"make the arrival a release and the wait an acquire, both with scope={scope}"
        if distance == BLOCK and self._lanes.warp[owner] == self._lanes.warp[lane] and not later.group_size:
            missing = "no barrier"
            fix = "put lw.sync_warp() between them: running in step, shuffles and elect order nothing"
        return "race", f"with {missing} between them", fix
