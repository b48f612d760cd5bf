"""The resident threads: where each one sits, what it holds, and the hardware barriers that it meets."""

from __future__ import annotations

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from lanewise.ir.nodes import Array, Dim3, Function, Node

_EXITED = np.iinfo(np.int64).max
_COUNTED = "counted"  # the scope in which a lane keeps the number of its arrivals at named barriers


def _coordinates(index: Any, shape: Dim3) -> tuple[Any, Any, Any]:
    return index % shape[0], index // shape[0] % shape[1], index // (shape[0] * shape[1])


def _spell(index: Any, shape: Dim3) -> str:
    return str(index[0]) if shape[1:] == (1, 1) else str(tuple(map(int, index)))


def merged(some: Array, others: Array) -> Array:
    return np.sort(np.concatenate([some, others]), kind="stable")


def join(groups: dict[int, Array], pc: int, lanes: Array) -> None:
    """Add lanes to those that are at a block of the program."""
    if len(lanes):
        groups[pc] = merged(groups[pc], lanes) if pc in groups else lanes


class Lanes:
    """`slots` places for a block, each with a lane for every thread. Clusters take adjacent slots."""

    def __init__(self, function: Function, grid: Dim3, slots: int, gatherings: Collection[str]) -> None:
        self.function = function
        self.grid = grid
        self.slots = slots
        self.count = slots * function.threads
        self.cluster_threads = function.threads * function.cluster_size
        self.warp_size = function.target.warp_size
        self.slot, self.thread = np.divmod(np.arange(self.count), function.threads)
        self.lane = (self.thread % self.warp_size).astype(np.int32)
        # Seats pad each block to whole warps, so that warps, blocks and clusters are rows of equal length.
        block_seats = -(-function.threads // self.warp_size) * self.warp_size
        self.seat = self.slot * block_seats + self.thread
        self.seats = slots * block_seats
        self.warp = self.seat // self.warp_size
        self._widths = {"warp": self.warp_size, "cta": block_seats, "cluster": block_seats * function.cluster_size}
        self._widths |= dict.fromkeys((*sorted(gatherings), _COUNTED) if gatherings else (), self.warp_size)
        self._arrivals = {scope: np.full(self.seats, _EXITED) for scope in self._widths}
        self._named = np.zeros((2, slots * function.target.named_barriers), np.int64)  # uses completed; arrivals since
        self._is_gathering = np.zeros(self.count, bool)
        self._partly_at = np.full(self.seats // self.warp_size, -1)  # the barrier that some of a warp's lanes are at
        self._awaited = np.zeros(self.count, np.int64)
        self.block_index = np.zeros((3, slots), np.int32)
        self._counts: Any = tuple(n // c for n, c in zip(grid, function.cluster, strict=True))  # of clusters
        self.cluster_index = np.zeros(slots, np.int64)
        self.first_slot = np.zeros(math.prod(self._counts), np.int32)  # of each cluster that has started
        self.grid_arrivals = np.zeros(slots, np.int64)
        self.running = np.zeros(self.seats, bool)

    def start(self, slots: Array, clusters: Array) -> Array:
        """Put these clusters of the grid into `slots`, and return their lanes."""
        size = self.function.cluster_size
        self.cluster_index[slots], self.first_slot[clusters] = np.repeat(clusters, size), slots[::size]
        self.block_index[:, slots] = self._block_index(self.cluster_index[slots], slots % size)
        self._named.reshape(2, self.slots, -1)[:, slots] = self.grid_arrivals[slots] = 0
        lanes: Array = (slots[:, None] * self.function.threads + np.arange(self.function.threads)).ravel()
        self._set_running(lanes, True)
        return lanes

    def _block_index(self, cluster: Any, rank: Any) -> list[Any]:
        shape = self.function.cluster
        outer = _coordinates(cluster, self._counts)
        inner = _coordinates(rank, shape)
        return [o * c + i for o, c, i in zip(outer, shape, inner, strict=True)]

    def exit(self, lanes: Array) -> None:
        self._set_running(lanes, False)

    def _set_running(self, lanes: Array, running: bool) -> None:
        seats = self.seat[lanes]
        self.running[seats] = running
        for arrivals in self._arrivals.values():
            arrivals[seats] = 0 if running else _EXITED

    def free_slots(self) -> Array:
        idle = ~self.running.reshape(-1, self._widths["cluster"]).any(axis=1)
        return np.flatnonzero(np.repeat(idle, self.function.cluster_size))

    def special(self, name: str, lanes: Array) -> Array:
        kind, _, letter = name.partition(".")
        if kind == "cluster_rank":
            found = self.slot[lanes] % self.function.cluster_size
        elif kind == "warp":
            found = self.thread[lanes] // self.warp_size
        elif kind == "thread":
            found = _coordinates(self.thread[lanes], self.function.block)["xyz".index(letter)]
        else:
            axis = "xyz".index(letter)
            found = self.block_index[axis][self.slot[lanes]] if kind == "block" else np.array([self.grid[axis]])
        return np.asarray(found, np.int32)

    def describe_block(self, cluster: int, rank: int) -> str:
        return f"block {_spell(self._block_index(cluster, rank), self.grid)}"

    def describe_slot(self, slot: int) -> str:
        return self.describe_block(self.cluster_index[slot], slot % self.function.cluster_size)

    def describe_thread(self, cluster: int, rank: int) -> str:
        """`rank` counts the threads of the whole cluster."""
        block, thread = divmod(rank, self.function.threads)
        shape = self.function.block
        return f"thread {_spell(_coordinates(thread, shape), shape)} of {self.describe_block(cluster, block)}"

    def describe(self, lane: int) -> str:
        return self.describe_thread(self.cluster_index[self.slot[lane]], lane % self.cluster_threads)

    def grid_ranks(self, lanes: Array) -> Array:
        """Their threads' numbers in the whole grid, cluster by cluster."""
        ranks: Array = self.cluster_index[self.slot[lanes]] * self.cluster_threads + lanes % self.cluster_threads
        return ranks

    def warp_masks(self, seated: Array) -> Array:
        """For each warp, the bits of the seats that are set."""
        return np.packbits(seated, bitorder="little").view(f"<u{self.warp_size // 8}")

    def mask_of(self, lanes: Array) -> Array:
        seated = np.zeros(self.seats, bool)
        seated[self.seat[lanes]] = True
        return self.warp_masks(seated)

    # A barrier of a whole scope: a lane passes once no running lane has arrived less often than it has.

    def arrive(self, scope: str, lanes: Array) -> None:
        self._arrivals[scope][self.seat[lanes]] += 1

    def all_arrived(self, scope: str, lanes: Array) -> Array:
        arrivals = self._arrivals[scope]
        width = self._widths[scope]
        seats = self.seat[lanes]
        passed: Array = arrivals.reshape(-1, width).min(axis=1)[seats // width] >= arrivals[seats]
        return passed

    def tally(self, scope: str, lane: int) -> tuple[int, int]:
        """The running threads of a lane's scope that have arrived as often as it has, and all of them."""
        arrivals = self._arrivals[scope]
        width = self._widths[scope]
        seat = self.seat[lane]
        others = arrivals.reshape(-1, width)[seat // width]
        running = others[others != _EXITED]
        return int((running >= arrivals[seat]).sum()), len(running)

    def blocks_arrived(self, lanes: Array) -> Array:
        """How many have come to the grid's barrier as often as each lane's block, which may since have ended."""
        ahead: Array = self.slots - np.sort(self.grid_arrivals).searchsorted(self.grid_arrivals[self.slot[lanes]])
        return ahead

    def gather(self, kind: str, lanes: Array) -> Array:
        """Whether all the running lanes of each one's warp have come to a barrier of this kind. Ask until they have."""
        self.arrive(kind, lanes[~self._is_gathering[lanes]])
        passed = self.all_arrived(kind, lanes)
        self._is_gathering[lanes] = ~passed
        return passed

    # A named barrier completes after so many warps, whichever they are. A warp arrives with its last running lane.

    def _barrier(self, lanes: Array, barrier: Array) -> Any:
        return self.slot[lanes] * self.function.target.named_barriers + barrier

    def arrive_named(self, lanes: Array, barrier: Array, count: Array) -> tuple[Array, Array]:
        """Returns whether each arrival completes a use, and whether it is at another barrier than its warp's."""
        warps = self.warp[lanes]
        self._partly_at[warps] = np.where(self._partly_at[warps] < 0, barrier, self._partly_at[warps])
        strays = self._partly_at[warps] != barrier
        self.arrive(_COUNTED, lanes)
        is_last = self.all_arrived(_COUNTED, lanes) & np.append(warps[1:] != warps[:-1], True)
        self._partly_at[warps[is_last]] = -1
        which = self._barrier(lanes, barrier)
        uses, arrived = self._named
        before = arrived[which] + self.warp_size * turns(which, is_last)
        self._awaited[lanes] = uses[which] + before // count + 1
        total = arrived[which] + self.warp_size * np.bincount(which[is_last], minlength=len(uses))[which]
        uses[which], arrived[which] = uses[which] + total // count, total % count
        return is_last & ((before + self.warp_size) // count > before // count), strays

    def named_arrivals(self, lane: int, barrier: int) -> int:
        return int(
            self._named[1].reshape(self.slots, -1)[self.slot[lane], barrier % self.function.target.named_barriers]
        )

    def named_complete(self, lanes: Array, barrier: Array) -> Array:
        passed: Array = self._named[0][self._barrier(lanes, barrier)] >= self._awaited[lanes]
        return passed


def turns(keys: Array, counted: Array | None = None) -> Array:
    """For each key, how many equal ones come before it: of all, or of those that are `counted`."""
    order = np.argsort(keys, kind="stable")
    before = np.arange(len(keys)) if counted is None else np.cumsum(counted[order]) - counted[order]
    result = np.empty(len(keys), np.int64)
    result[order] = before - before[np.searchsorted(keys[order], keys[order])]
    return result


class Registers:
    """The values that outlive a block of the program. One that is the same in every lane is kept as one row."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._values: dict[Node, Array] = {}
        self._private: set[Node] = set()  # no other array shares their memory, so they can be changed in place

    def read(self, node: Node, lanes: Array) -> Array:
        value = self._values[node] if node.constant is None else node.constant
        if len(value) == 1 or len(lanes) == self._count:
            self._private.discard(node)
            return value
        return value[lanes]

    def write(self, node: Node, lanes: Array, value: Array) -> None:
        old = self._values.get(node)
        if len(lanes) == self._count or (
            len(value) == 1 and (old is None or (len(old) == 1 and old.tobytes() == value.tobytes()))
        ):
            self._values[node] = value
            self._private.discard(node)
            return
        if node not in self._private:
            self._values[node] = np.zeros((self._count, *value.shape[1:]), value.dtype)
            self._values[node][:] = 0 if old is None else old
            self._private.add(node)
        self._values[node][lanes] = value
