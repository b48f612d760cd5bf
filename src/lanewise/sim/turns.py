"""Other orders for a launch whose threads learn of each other through flags or atomics.

Whether an acquire reads a release depends on which came first, so one run can be clean by luck. A further run holds
threads back at their atomic writes, in one of two ways:

- `FromOneEnd` lets them through from one end of the grid: one alone, then two, then four. Each batch makes its atomic
  updates in that order, and then runs as far as it can. So the updates of any two threads come both ways round.
- `Split` lets some run freely, and the others only when those can go no further. Each split has a run of its own.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.sim.lanes import Lanes, join
from lanewise.sim.program import Block, Program

MOST_SIGNALLERS = 924  # threads with atomic writes, of which twelve splits part every two
_PATIENCE = 8  # rounds, after which the threads that still run are taken to be waiting for those that are held
_MOST_STEPS = 256  # in which a batch makes its updates
_MOST_RELEASES = 32  # of a split's late threads, which then run freely
_SPARE_WORK = 6000  # for a launch's optional runs, in the units of `Simulation.work`: about a fifth of a second


class Turns:
    starts_backwards = False

    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self.held: dict[int, Array] = {}  # by the program block that starts with the access
        self._is_admitted = np.zeros(lanes.count, bool)
        self._rounds = 0

    def admit(self, pc: int, block: Block, lanes: Array) -> list[Array]:
        """Those of the lanes whose turn it is, in groups that go one after another. The rest are held."""
        raise NotImplementedError

    def _release(self, ready: dict[int, Array]) -> None:
        raise NotImplementedError

    def _hold_others(self, pc: int, lanes: Array, may_go: Array) -> Array:
        self._is_admitted[lanes] = False
        join(self.held, pc, lanes[~may_go])
        going: Array = lanes[may_go]
        return going

    def end_round(self, ready: dict[int, Array]) -> None:
        """Let more lanes join those that are ready, once those have had their time."""
        self._rounds += 1
        if not ready or self._rounds >= _PATIENCE:
            self._rounds = 0
            self._release(ready)


class FromOneEnd(Turns):
    def __init__(self, lanes: Lanes, backwards: bool) -> None:
        super().__init__(lanes)
        self.starts_backwards = backwards
        self._batches = Counter[int]()

    def _places(self, lanes: Array) -> Array:
        """In the queue, which is the order of the grid's threads or its reverse."""
        return -self._lanes.grid_ranks(lanes) if self.starts_backwards else self._lanes.grid_ranks(lanes)

    def admit(self, pc: int, block: Block, lanes: Array) -> list[Array]:
        if not block.signals or (1 << self._batches[pc] > self._lanes.count and pc not in self.held):
            return [lanes]
        going = self._hold_others(pc, lanes, self._is_admitted[lanes])
        queue = going[np.argsort(self._places(going))]
        if not block.ops[0].results or np.array_equal(queue, going):
            return [going]
        return [np.sort(some) for some in np.array_split(queue, min(len(queue), _MOST_STEPS))]

    def _release(self, ready: dict[int, Array]) -> None:
        pc = min(self.held, key=lambda pc: int(self._places(self.held[pc]).min()))
        lanes = self.held.pop(pc)
        self._is_admitted[lanes[np.argsort(self._places(lanes))[: 1 << self._batches[pc]]]] = True
        self._batches[pc] += 1
        join(ready, pc, lanes)


class Split(Turns):
    """The threads that are not `early` are also held at a single look at a flag, and those looks go first."""

    def __init__(self, lanes: Lanes, early: Array) -> None:
        super().__init__(lanes)
        self._early = early
        self._looks: set[int] = set()
        self._releases = 0

    def admit(self, pc: int, block: Block, lanes: Array) -> list[Array]:
        if self._releases > _MOST_RELEASES:
            return [lanes]
        if block.looks:
            self._looks.add(pc)
        is_early = np.isin(self._lanes.grid_ranks(lanes), self._early)
        return [self._hold_others(pc, lanes, is_early | self._is_admitted[lanes])]

    def _release(self, ready: dict[int, Array]) -> None:
        self._releases += 1
        for pc in self._looks.intersection(self.held) or list(self.held):
            lanes = self.held.pop(pc)
            self._is_admitted[lanes] = True
            join(ready, pc, lanes)


class Order(NamedTuple):
    turns: Callable[[Lanes], Turns]
    condition: str  # for a finding's message


_ENDS = (
    Order(lambda lanes: FromOneEnd(lanes, backwards=True), "the grid's last threads reach their atomics first"),
    Order(lambda lanes: FromOneEnd(lanes, backwards=False), "the grid's first threads reach their atomics first"),
)


def _pair_splits(count: int) -> Iterator[Array]:
    """For any two threads, one of these has the first early and the second late.

    Each thread is early in half of the runs, and no two in the same half. So neither's runs include all the other's.
    """
    runs = next(n for n in itertools.count(2) if math.comb(n, n // 2) >= count)
    halves = list(itertools.islice(itertools.combinations(range(runs), runs // 2), count))
    return (np.array([run in half for half in halves]) for run in range(runs))


def _lone_splits(count: int) -> Iterator[Array]:
    """All threads before any look; then each thread as the very last, and as the very first."""
    yield np.ones(count, bool)
    for is_alone in np.eye(count, dtype=bool):
        yield from (~is_alone, is_alone)


def other_orders(
    program: Program, lanes: Lanes, signallers: Array, relied_on_order: bool, work: float
) -> Iterator[Order]:
    """For a launch whose first run was clean, and took so much `work`. `signallers` are ranks in the grid."""

    def split(is_early: Array) -> Order:
        fewer, when = (is_early, "before") if 2 * is_early.sum() <= len(is_early) else (~is_early, "after")
        names = [lanes.describe_thread(*divmod(int(rank), lanes.cluster_threads)) for rank in signallers[fewer][:1]]
        if not names:
            condition = f"the atomic writes come {'after' if when == 'before' else 'before'} the other threads' reads"
        elif fewer.sum() == 1:
            condition = f"{names[0]} reaches its atomics {when} the other threads"
        else:
            condition = f"{names[0]} and {fewer.sum() - 1} more reach their atomics {when} the other threads"
        return Order(lambda own: Split(own, signallers[is_early]), condition)

    if not (len(signallers) and (relied_on_order or program.reads_signals)):
        return
    spare_runs = int(_SPARE_WORK / work)
    if relied_on_order or spare_runs >= len(_ENDS):
        yield from _ENDS
        spare_runs -= 0 if relied_on_order else len(_ENDS)
    if len(signallers) > MOST_SIGNALLERS or not (spare_runs or program.only_looks):
        return
    pairs = list(_pair_splits(len(signallers)))
    splits = {x.tobytes(): x for x in itertools.chain(pairs, _lone_splits(len(signallers))) if x.any()}
    yield from map(split, itertools.islice(splits.values(), spare_runs + len(pairs) * program.only_looks))
