"""The hardware that models act on. The simulator implements these protocols.

A model runs once for all the lanes that have reached its instruction. Every array has one row for each of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from lanewise.ir.nodes import Array
from lanewise.ir.targets import Target
from lanewise.ir.types import DType


class Cells(Protocol):
    """The bytes that one memory operand declares, for each lane."""

    def read(self, dtype: DType, count: Array | None = None) -> Array:
        """Their contents, shaped [lanes, elements]. With `count`, bytes from that many on are not touched and are 0."""

    def write(self, values: Array) -> None:
        """Overwrite them. A `cp.async` lands at the wait that covers it, and every other write at once."""

    def update(self, dtype: DType, combine: Callable[..., Any], *operands: Array) -> Array:
        """Replace each element by `combine(old, *operands)` and return the old ones. Lanes that collide take turns.

        Where a lane has only one element, the operands and the result have no second axis.
        """

    def in_block(self, rank: Array) -> Array:
        """The pointer to the same place in another block of the cluster."""

    def of_block(self, rank: Array) -> Cells:
        """The same bytes of another block of the cluster."""

    def among(self, rows: Any) -> Cells:
        """Those of the rows that an index picks. A row may be picked more than once."""

    def runs(self, offsets: Array, nbytes: int, wanted: Array | None = None) -> Cells:
        """A footprint that only the model can work out: `nbytes` at each of a lane's `offsets` from the operand.

        `offsets` and the mask `wanted` are shaped [lanes, runs]. The result has a row for each wanted run.
        """

    def check_alignment(self) -> None:
        """Report a misaligned operand, without touching it."""

    def made_barrier(self, live: bool) -> None:
        """After `write`: the bytes are a new mbarrier, or unless `live`, no longer one."""

    def signalled(self, tx: Array, ends: Array) -> None:
        """After `update` of mbarriers: the bytes that each row added to those awaited, and whether it ended a phase."""

    def tested(self, passes: Array) -> None:
        """After `read` of mbarriers: whether each row found its phase complete."""

    @property
    def address(self) -> Array:
        """The raw address of the first byte."""

    @property
    def block(self) -> Array:
        """The rank, in the cluster, of the block whose shared memory this is."""

    @property
    def geometry(self) -> tuple[Array, Array]:
        """Of a tensor map: the extents, and the strides in bytes, each shaped [lanes, axes]."""


class Area(NamedTuple):
    """The part of tensor memory that a tcgen05 `operation` reaches."""

    operation: str
    lanes: Array
    column: int
    columns: int
    half: int | None = None  # the even or the odd block of the pair, rather than the thread's own
    chain: object = None  # MMAs of one chain happen in order

    @property
    def span(self) -> slice:
        return slice(self.column, self.column + self.columns)

    def __str__(self) -> str:
        return f"columns {self.column} to {self.span.stop - 1} of lanes {self.lanes[0]} to {self.lanes[-1]}"


class TensorMemory(Protocol):
    """`row` is the thread that acts, or the first of the warp."""

    def first_lane(self, row: int) -> int:
        """Of the 32 that the warp can load and store."""

    def allocate(self, row: int, columns: int) -> int:
        """Returns the address."""

    def free(self, row: int, address: int, columns: int) -> None: ...

    def relinquish(self, row: int) -> None: ...

    def peer_has_kept_up(self) -> Array:
        """Whether the other block of each lane's pair has executed as many of those three."""

    def read(self, row: int, area: Area) -> Array:
        """The u32 words, shaped [lanes, columns]."""

    def write(self, row: int, area: Area, words: Array) -> None: ...

    def wait(self, operation: str) -> None: ...

    def fence(self, when: str) -> None: ...


class Machine(Protocol):
    @property
    def tensor_memory(self) -> TensorMemory:
        """Blackwell's."""

    @property
    def target(self) -> Target: ...

    @property
    def cluster_size(self) -> int:
        """The number of blocks in a cluster."""

    def among(self, rows: Any) -> Machine:
        """The machine as it is for the rows that an index picks. A row may be picked more than once."""

    def described(self, operand: str, address: Array) -> Cells:
        """Shared memory from a raw address on, which the descriptor `operand` holds."""

    def turns(self, operands: Sequence[Cells]) -> list[Array]:
        """The rows in groups, first to last, such that no two rows of a group share a byte of these operands."""

    @property
    def lane(self) -> Array:
        """Each lane's index in its warp."""

    def exchange(self, values: Array, source: Array, members: Array) -> Array:
        """For each lane, the value of lane `source` of its warp."""

    def ballot(self, flags: Array, members: Array) -> Array:
        """The u32 mask of the warp's members whose flag is set."""

    def arrive(self, scope: str) -> None:
        """Arrive at the barrier of the whole "warp", "cta" or "cluster", or for the block at that of the grid."""

    def all_arrived(self, scope: str) -> Array:
        """Whether every running thread of the scope has arrived as often as this one."""

    def arrive_named(self, barrier: Array, count: Array) -> None:
        """Arrive at a named barrier of the block, which completes after `count` threads, in whole warps."""

    def named_complete(self, barrier: Array) -> Array:
        """Whether the use of the barrier that this lane last arrived at is complete."""

    def resize_registers(self, change: int, grows: bool) -> None:
        """Give or ask for registers, so that each thread has `change` more than it started with."""

    def has_registers(self) -> Array:
        """Whether the block had enough to spare for what each lane asked for."""

    def commit(self, queue: str) -> None:
        """Close a group of this lane's asynchronous accesses."""

    def drain(self, queue: str, keep: int, reads_only: bool = False) -> None:
        """Complete all but the newest `keep` groups, or only their reads."""

    def report(self, kind: str, message: str) -> None:
        """Record a finding at the current instruction."""
