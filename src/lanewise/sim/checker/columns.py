"""The columns of a kernel's clocks. A kernel gets only those that its instructions call for.

A plane has a column for each thread of the cluster, or for each warpgroup that issues as one. Each column has a
strength, which is what a synchronisation needs in order to carry it to another thread:

    RAN       how far a thread has got. Any synchronisation tells that, even a relaxed one.
    READ      its reads are over. That takes a release and an acquire, of any scope.
    WRITTEN   its writes are visible. The scopes of both must also hold both threads.

A column of ordinary accesses has a twin for each space that the async proxy reaches. A proxy fence copies the column
into its twin, and accesses through that proxy look only there. The tensor map proxy has a twin too.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from lanewise.ir import passes
from lanewise.ir.nodes import Array, Buffer, Function, Node, Op, static_place
from lanewise.isa.nvidia.tensor_map import PROXY
from lanewise.isa.record import Access, BarrierAccess, Form, Memory

RAN = 0
READ = 1
WRITTEN = 2

# How far apart two threads are, and how far a scope reaches.
BLOCK = 0
CLUSTER = 1
GRID = 2

REACH = {"warp": BLOCK, "cta": BLOCK, "cluster": CLUSTER, "gpu": GRID, "sys": GRID}
RELEASES = ("release", "acq_rel", "sc")
ACQUIRES = ("acquire", "acq_rel", "sc")
MOST_MBARRIERS = 1024  # in one block


def space_of(access: Access) -> str:
    return {"cluster": "shared", "tensor_map": "global"}.get(access.space, access.space)


class Plane(NamedTuple):
    number: int
    start: int  # its first column
    width: int


class Queue(NamedTuple):
    """Asynchronous accesses that end in the order of their commit groups."""

    reads: Plane
    writes: Plane
    depth: int  # the groups that waits can tell apart
    group_size: int


class Twins(NamedTuple):
    of: Array  # for each column, the one that an access through the async proxy looks at
    columns: list[tuple[slice, slice]]  # what a fence copies, from and to
    planes: list[tuple[int, int]]


def _buffer_behind(pointer: Node) -> Buffer | None:
    while (op := pointer.op) is not None and op.kind in ("offset", "bound", "call"):
        pointer = op.operands[0]
    return static_place(pointer)[0]


def memory_operands(op: Op) -> Iterator[tuple[Access, Node]]:
    for operand, node in zip(op.attrs["form"].operands.values(), op.operands, strict=True):
        if isinstance(operand, Memory):
            yield operand.access, node


class Columns:
    def __init__(self, function: Function) -> None:
        self.function = function
        self.threads = function.threads * function.cluster_size
        self.ops = list(function.body.walk())
        self.calls = [op for op in self.ops if op.kind == "call"]
        self.written = passes.written_parameters(function)
        self.used = {node for op in self.ops for node in op.operands}
        forms: list[Form] = [op.attrs["form"] for op in self.calls]
        self.syncs = {sync for form in forms for sync in form.syncs}
        self.accesses = {(access, form.together) for form in forms for access in form.accesses.values()}
        self.width = 0
        self._strengths: list[Array] = []
        self._owned: list[Array] = []
        self._planes: list[Plane] = []

        clustered = function.cluster_size > 1
        self.mbarriers = self._count_mbarriers()
        self.converging = self._converging() if self.mbarriers else set()
        self.named = function.target.named_barriers * any(
            sync.on and sync.kind == "arrive" and not form.accesses and sync.on in form.operands and not form.members
            for form in forms
            for sync in form.syncs
        )
        self.writes = self._plane(WRITTEN)
        self.reads = self._plane(READ) if clustered and self.mbarriers else self.writes
        is_relaxed = any(sync.on == "cluster" and sync.order == "relaxed" for sync in self.syncs)
        self.ran = self._plane(RAN) if clustered or self.mbarriers or is_relaxed else self.writes
        self.started = self._plane(RAN, function.threads) if clustered else self.ran
        self.immediate = len(self._planes)  # a thread's own accesses in these planes are over as soon as they are made
        self.previous_grid = self._plane(READ, self.threads)
        queues = {access.completion for access, _ in self.accesses if access.completion} - {"mbarrier"}
        self.queues = {name: self._queue(name) for name in sorted(queues)}
        self.barriers = self.named + self.mbarriers  # of each block
        self.phases = self._span(RAN, self.barriers * function.cluster_size)
        self.delivered = self._span(READ, self.barriers * function.cluster_size if self.mbarriers else 0)
        spaces = {space_of(access) for access, _ in self.accesses if access.proxy == "async"} - {"local"}
        spaces |= {PROXY for sync in self.syncs if sync.on == PROXY}
        twins = {space: self._twins(space) for space in sorted(spaces)}
        self.twins = {space: self._finish(*parts) for space, parts in twins.items()}

        self.owned = np.stack(self._owned, axis=1)  # each thread's column in each plane
        self.plane_of, self.first_owner = np.zeros((2, self.width), np.int64)
        for plane in self._planes:
            self.plane_of[plane.start : plane.start + plane.width] = plane.number
            self.first_owner[self.owned[::-1, plane.number]] = np.arange(self.threads)[::-1]
        counters = np.arange(self.barriers * function.cluster_size if self.mbarriers else 0)
        self.first_owner[self.delivered + counters] = counters // max(self.barriers, 1) * function.threads
        strengths = np.concatenate(self._strengths)
        self.carried = [-(strengths <= strength).astype(np.int32) for strength in (RAN, READ)]  # masks of bits

    def _span(self, strength: int, width: int) -> int:
        self._strengths.append(np.full(width, strength))
        self.width += width
        return self.width - width

    def _plane(self, strength: int, group_size: int = 1) -> Plane:
        block, thread = np.divmod(np.arange(self.threads), self.function.threads)
        group_of_thread = (
            block * (-(-self.function.threads // group_size) if group_size < self.threads else 0) + thread // group_size
        )
        width = int(group_of_thread[-1]) + 1
        self._planes.append(Plane(len(self._planes), self._span(strength, width), width))
        self._owned.append(self._planes[-1].start + group_of_thread)
        return self._planes[-1]

    def _converging(self) -> set[Op]:
        """The shuffles, votes and the like after which a lane may still pass on what it learnt there."""
        forms: list[Form] = [op.attrs["form"] for op in self.calls]
        last_telling = max((i for i, form in enumerate(forms) if form.syncs or form.accesses), default=0)
        in_loops = {inner for op in self.ops if op.kind == "loop" for region in op.regions for inner in region.walk()}
        return {op for i, op in enumerate(self.calls) if forms[i].members and (i <= last_telling or op in in_loops)}

    def _count_mbarriers(self) -> int:
        """As many as fit in the buffers that barrier operands can lie in."""
        buffers = {
            _buffer_behind(node) for op in self.calls for a, node in memory_operands(op) if isinstance(a, BarrierAccess)
        }
        nbytes = sum(buffer.nbytes if buffer else self.function.bytes_in("shared") for buffer in buffers)
        return min(-(-nbytes // 8), MOST_MBARRIERS)

    def _queue(self, name: str) -> Queue:
        own = [(access, together) for access, together in self.accesses if access.completion == name]
        drains = [sync for sync in self.syncs if (sync.kind, sync.on) == ("drain", name)]
        group_size = max(min(together for _, together in own), 1)
        stores = any(access.kind != "read" and access.space != "local" for access, _ in own)
        writes = self._plane(WRITTEN if stores else READ, group_size)
        apart = any(sync.reads_only for sync in drains) or (stores and self.reads != self.writes)
        reads = self._plane(READ, group_size) if apart else writes
        return Queue(reads, writes, max((sync.pending for sync in drains), default=0) + 1, group_size)

    def _twins(self, space: str) -> tuple[list[tuple[int, int, int]], list[tuple[slice, slice]], list[tuple[int, int]]]:
        # A fenced write to shared memory has landed, so a peer that is told so in any scope may copy over it.
        strength, source = (READ, self.reads) if space == "shared" else (WRITTEN, self.writes)
        generic = {a.completion for a, _ in self.accesses if a.proxy == "generic" and not isinstance(a, BarrierAccess)}
        sources = [(source, 1, [self.reads, self.writes])]
        for name, queue in self.queues.items():
            if name in generic:
                sources.append((queue.writes, queue.group_size, [queue.reads, queue.writes]))
        aliases = []
        columns = []
        planes = []
        for plane, group_size, served in sources:
            twin = self._plane(strength, group_size)
            aliases += [(each.start, twin.start, twin.width) for each in served]
            columns.append((slice(plane.start, plane.start + plane.width), slice(twin.start, twin.start + twin.width)))
            planes.append((plane.number, twin.number))
        if "mbarrier" in generic and space == "shared":
            width = self.barriers * self.function.cluster_size
            start = self._span(READ, width)
            columns.append((slice(self.delivered, self.delivered + width), slice(start, start + width)))
            aliases.append((self.delivered, start, width))
        return aliases, columns, planes

    def _finish(
        self, aliases: list[tuple[int, int, int]], columns: list[tuple[slice, slice]], planes: list[tuple[int, int]]
    ) -> Twins:
        of = np.arange(self.width)
        for start, twin, width in aliases:
            of[start : start + width] = np.arange(twin, twin + width)
        return Twins(of, columns, planes)
