"""A model's only way to memory: the `Cells` protocol of `isa/machine.py`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import DType, bool_
from lanewise.isa.record import Access, BarrierAccess
from lanewise.sim.lanes import turns
from lanewise.sim.memory import Span, Touch, Verb, gather

if TYPE_CHECKING:
    from lanewise.sim.machine import Machine


def to_bytes(values: Array) -> Array:
    return np.ascontiguousarray(values).reshape(len(values), -1).view(np.uint8)


def from_bytes(octets: Array, dtype: DType) -> Array:
    return octets != 0 if dtype is bool_ else octets.view(dtype.numpy)


def in_turns(turn: Array) -> list[Array]:
    """The rows whose turn is 0, then those whose turn is 1, and so on."""
    return np.split(np.argsort(turn, kind="stable"), np.cumsum(np.bincount(turn))[:-1])


@dataclass(eq=False, slots=True)
class Cells:
    """Each row is a run of `nbytes` at a pointer, which one of `lanes` accesses."""

    machine: Machine
    access: Access
    lanes: Array
    pointer: Array
    nbytes: int
    align: int
    _reached: list[tuple[Any, Touch]] = field(default_factory=list, init=False)  # the rows and touches of mbarriers

    # Where they are

    @property
    def block(self) -> Any:
        return self.machine.memory.rank_of(self.lanes, self.pointer)

    @property
    def address(self) -> Any:
        return self.machine.memory.address(self.pointer)

    @property
    def geometry(self) -> tuple[Array, Array]:
        return self.machine.memory.geometry(self.pointer)

    def in_block(self, rank: Array) -> Any:
        return self.machine.memory.in_block(self.lanes, self.pointer, rank)

    def of_block(self, rank: Array) -> Cells:
        return replace(self, pointer=self.in_block(rank))

    def among(self, rows: Any) -> Cells:
        return Cells(self.machine, self.access, self.lanes[rows], self.pointer[rows], self.nbytes, self.align)

    def check_alignment(self) -> None:
        self.machine.memory.check_alignment(self.lanes, self.pointer, self.align)

    def runs(self, offsets: Array, nbytes: int, wanted: Array | None = None) -> Cells:
        self.check_alignment()
        pointer = self.machine.memory.offset(self.pointer[:, None], offsets, 1)
        every = Cells(self.machine, self.access, self.lanes.repeat(pointer.shape[1]), pointer.ravel(), nbytes, 1)
        return every if wanted is None or wanted.all() else every.among(wanted.ravel())

    # What they hold

    def _spans(self, verb: Verb, *kinds: str) -> Iterator[Span]:
        assert self.access.kind in kinds, f"the model's {verb} of memory is not among its declared effects"
        for span, touch in self.machine.memory.reach(
            verb, self.lanes, self.pointer, self.nbytes, self.align, self.access
        ):
            if isinstance(self.access, BarrierAccess):
                self._reached.append((span.rows, touch))
            yield span

    def read(self, dtype: DType, count: Array | None = None) -> Array:
        if count is None:
            spans = self._spans("read", "read", "modify", "atomic")
            return from_bytes(self.machine.memory.collect(spans, len(self.lanes), self.nbytes), dtype)
        octets = np.zeros((len(self.lanes), self.nbytes), np.uint8)
        for size in np.unique(np.minimum(count[count > 0], self.nbytes)).tolist():
            rows = np.minimum(count, self.nbytes) == size
            octets[rows, :size] = replace(self.among(rows), nbytes=size).read(dtype).view(np.uint8)
        return from_bytes(octets, dtype)

    def write(self, values: Array) -> None:
        octets = to_bytes(values)
        queue = self.access.completion
        is_async = self.access.proxy == "async"
        assert octets.shape[1] == self.nbytes, "the model writes more or fewer bytes than it declares"
        for span in self._spans("write", "write", "modify", "atomic"):
            if is_async or queue is None or queue == "mbarrier":
                self.machine.memory.put(span, octets[span.rows], surely_changes=is_async)
            else:
                self.machine.start_copy(queue, self.lanes[span.rows], span, octets[span.rows])

    def update(self, dtype: DType, combine: Callable[..., Any], *operands: Array) -> Array:
        old = np.zeros((len(self.lanes), self.nbytes // dtype.itemsize), dtype.numpy)
        size = dtype.itemsize
        for span in self._spans("update", "atomic"):
            places = (span.places[:, None] + np.arange(0, self.nbytes, size)).ravel()
            given = [operand[span.rows].reshape(len(places)) for operand in operands]
            distinct, which = np.unique(places, return_inverse=True)
            cells = gather(span.allocation.data, distinct, size).view(dtype.numpy)[:, 0]
            before = np.empty(len(places), dtype.numpy)
            groups: Any = [slice(None)] if len(distinct) == len(places) else in_turns(turns(which))
            for group in groups:
                before[group] = cells[which[group]]
                cells[which[group]] = combine(before[group], *(operand[group] for operand in given))
            old[span.rows] = before.reshape(-1, old.shape[1])
            self.machine.memory.put(span._replace(places=distinct), to_bytes(cells))
        return old[:, 0] if old.shape[1] == 1 else old

    # What became of mbarriers

    def _barriers(self) -> Iterator[tuple[Any, Touch]]:
        """The rows of the last access that lay in each buffer, in whichever blocks."""
        reached = self._reached
        self._reached = []
        if len(reached) == 1:
            yield reached[0]
            return
        for allocation in dict.fromkeys(touch.allocation for _, touch in reached):
            rows, touches = zip(*(pair for pair in reached if pair[1].allocation is allocation), strict=True)
            arrays = "lanes", "places", "offsets", "owners"
            joined: Any = {name: np.concatenate([getattr(touch, name) for touch in touches]) for name in arrays}
            low = min(touch.low for touch in touches)
            high = max(touch.high for touch in touches)
            yield np.concatenate(rows), touches[0]._replace(**joined, low=low, high=high, is_remote=True)

    def made_barrier(self, live: bool) -> None:
        for _, touch in self._barriers():
            if checker := self.machine.checker:
                checker.made(touch, live)

    def signalled(self, tx: Array, ends: Array) -> None:
        for rows, touch in self._barriers():
            if checker := self.machine.checker:
                checker.signalled(touch, tx[rows], ends[rows])

    def tested(self, passes: Array) -> None:
        for rows, touch in self._barriers():
            if (checker := self.machine.checker) and (some := passes[rows]).any():
                checker.passed(touch if some.all() else touch.among(some))
