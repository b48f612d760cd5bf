"""Groups: the threads that hold a tile together."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from lanewise.frontend.intrinsics import threads
from lanewise.frontend.intrinsics.functions import cdiv, maximum
from lanewise.frontend.intrinsics.indices import indices
from lanewise.frontend.scalars.assumptions import assume
from lanewise.frontend.scalars.values import Fixed, Integer, Operand, Scalar, Value, lift, plain
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.views import Shape, View, static_shape
from lanewise.frontend.trace import builder, current, tracing
from lanewise.ir.facts import is_power_of_two
from lanewise.ir.source import CompileError
from lanewise.ir.types import UNSIGNED, DType
from lanewise.isa.nvidia import barriers
from lanewise.layout import Layout

if TYPE_CHECKING:
    from lanewise.tiles.tile.core import Tile

OPEN_CLUSTER_BARRIER = "a Mailbox has arrived at the cluster's barrier"


class Parts(NamedTuple):
    """`total` threads from thread `first` on, in groups of `size`."""

    first: int
    size: int
    total: int


class Group(Fixed):
    """The caller's own set of cooperating threads, among `count` like it.

    `lw.warp`, `lw.block`, `lw.cluster`, `lw.warps` and `split` give these. Do not call the class.
    """

    def __init__(self, name: str, find: Callable[[], Parts]) -> None:
        self._name = name
        self._find = find

    @property
    def size(self) -> int:
        """Its number of threads."""
        return self._find().size

    @property
    def _first(self) -> int:
        """The first thread of the first of these groups."""
        return self._find().first

    @property
    def blocks(self) -> int:
        """How many blocks it spans."""
        return cdiv(self.size, current().function.threads) if self is cluster else 1

    def _position(self) -> Value:
        """The caller's place among the threads of all such groups, which is negative ahead of the first."""
        offset = threads.cluster_rank * current().function.threads if self.blocks > 1 else -self._first
        return threads.thread_rank() + offset

    def _coarse_position(self) -> tuple[Value, int]:
        """The same and its unit, which is a warp where it can be, so that it is plainly the same in all lanes."""
        is_whole_warps = all(n % warp.size == 0 for n in self._find())
        if self.blocks > 1 or not is_whole_warps:
            return self._position(), 1
        return threads.warp_idx - self._first // warp.size, warp.size

    @property
    def rank(self) -> Value:
        """The caller's place in its group."""
        return self._position() % self.size

    @property
    def index(self) -> Value:
        """The place of the caller's group among those like it."""
        position, unit = self._coarse_position()
        if self.count == 1:
            return 0 * self.rank  # a run-time zero
        return position // (self.size // unit)

    @property
    def count(self) -> Any:
        """How many groups are like it. Blocks and clusters count in the grid, at run time; others in the block."""
        return cdiv(self._find().total, self.size)

    @property
    def active(self) -> Value:
        """Whether the caller is in one of these groups."""
        position, unit = self._coarse_position()
        return (position >= 0) & (position < self._find().total // unit)

    @property
    def leader(self) -> Value:
        """Whether the caller has rank 0."""
        if self._find().total == self.size:
            return self._position() == 0
        return self.active & (self.rank == 0)

    @property
    def members(self) -> Integer:
        """The mask of the lanes that the caller's warp has in its group."""
        if self.size >= warp.size or self.size == current().function.threads or self.blocks > 1:
            return threads.full_warp()
        lowest_lanes = UNSIGNED[warp.size]((1 << self.size) - 1)
        first_lane = threads.lane_idx & -self.size
        return lowest_lanes << first_lane

    @property
    def _lanes(self) -> int:
        """Ranks in the same run of this many can shuffle. In a cluster of odd blocks, warps are no such runs."""
        has_partial_warp = current().function.threads % warp.size != 0
        return 1 if self.blocks > 1 and has_partial_warp else warp.size

    def _shares(self, space: str) -> bool:
        """Whether an address in that memory space is the same place to all the group's threads."""
        return space == "global" or (space != "local" and self.blocks == 1)

    def _require_active(self, whole: bool = True, view: View | None = None) -> None:
        """Have the simulator report a caller outside the group.

        With `whole` it also reports a warp that is cut short, and threads that skip this or have another `view`.
        """
        first, size, total = self._find()
        if whole and size > 1:
            must_agree = []
            if isinstance(view, Tensor) and self._shares(view.space):
                must_agree = [view._pointer._node, lift(view._skew)._node]
            builder().emit("together", must_agree, group=(first, size, total), name=self._name)
        if first or total < current().function.threads:
            builder().check(self.active._node, "divergence", f"a thread outside {self._name} works as one of it")
        if whole and total % size:
            message = f"the block's last warp has only {total % size} threads, so it cannot hold a tile of lw.warp"
            builder().check((self.index < total // size)._node, "divergence", message)

    def split(self, size: int) -> Group:
        """The caller's part of `size` threads: a power of two within a warp, or a whole number of warps."""
        first, whole, total = self._find()
        size = plain(size)
        if not isinstance(size, int) or size < 1 or whole % size or total % size or self.blocks > 1:
            raise CompileError(
                f"{self!r} cannot be split into parts of {size!r}",
                "split threads of one block, by a compile-time number that divides theirs",
            )
        is_whole_warps = size % warp.size == 0
        is_within_warp = size < warp.size and is_power_of_two(size)
        if size != whole and not is_whole_warps and not is_within_warp:
            raise CompileError(f"a part must be a power of two within a warp, or whole warps; found {size} threads")
        return Group(f"{self._name}.split({size})", lambda: Parts(first, size, total))

    def sync(self) -> None:
        """Wait for the whole group, and order its memory accesses."""
        self._require_active(whole=False)
        if self.blocks > 1:
            if current().library.get(OPEN_CLUSTER_BARRIER):
                raise CompileError("the cluster cannot sync between the making of a Mailbox and its use")
            barriers.barrier_cluster_arrive()
            barriers.barrier_cluster_wait()
        elif self.size <= warp.size:
            threads.sync_warp(self.members)
        elif self.size == current().function.threads:
            threads.sync_threads()
        elif current().target.is_amd:
            problem = f"{self!r} cannot sync, since {current().target.name} has only the barrier of the whole block"
            raise CompileError(problem, "work as lw.block, or as groups within one wave")
        else:
            barriers.bar_sync(self._first_barrier() + self.index, self.size)

    def _first_barrier(self) -> int:
        """Numbers are given out from the highest down, which leaves the low ones for the author's own."""
        taken: dict[Parts, int] = current().library.setdefault("named barriers", {})
        if self._find() not in taken:
            lowest_taken = min(taken.values(), default=current().target.named_barriers)
            first = lowest_taken - self.count
            if first < 1:
                raise CompileError(
                    f"the groups that sync need more than the block's {current().target.named_barriers} barriers",
                    "sync fewer, larger groups",
                )
            taken[self._find()] = first
        return taken[self._find()]

    def load(self, view: View, layout: Layout | Tile | None = None, *, mask: Operand = True, fill: Operand = 0) -> Tile:
        """A tile of the view's elements, with `fill` past its edge and where `mask` is false.

        `layout` is a (thread, value) layout or a tile to match. By default adjacent threads read adjacent memory.
        """
        from lanewise.tiles.tile import creation

        return creation.load(self, view, layout, mask, fill)

    def full(self, value: Scalar, dtype: DType, layout: Layout | Tile | Shape) -> Tile:
        """A tile whose elements all equal the calling thread's `value`.

        `layout` is a (thread, value) layout, a tile to match, or a shape. A shape gets the layout that `load` gives a
        row-major view of that shape and type.
        """
        from lanewise.tiles.tile import creation

        return creation.full(self, value, dtype, layout)

    def arange(self, length: int, layout: Layout | Tile | None = None) -> Tile:
        """A tile of the i32 from 0 up to `length`, under `layout` or that of another tile, or else as `load` has it."""
        return self.load(indices(static_shape(length))[0], layout)

    def __eq__(self, other: object) -> bool:
        """Equal groups are the same threads to any caller that is in both."""
        if not isinstance(other, Group) or not tracing():
            return self is other
        mine = self._find()
        theirs = other._find()
        if mine.size != theirs.size or self.blocks != other.blocks:
            return False
        return (mine.first - theirs.first) % mine.size == 0

    def __hash__(self) -> int:
        return 0

    def __repr__(self) -> str:
        return f"{self._name} ({self.size} threads)" if tracing() else self._name

    def _mend(self, other: Group) -> str:
        return "use one group on every path"


class _OfGrid(Group):
    """A block or a cluster. Those of a grid are numbered with x fastest."""

    def _counts(self) -> list[Value]:
        grid = threads.grid_dim.x, threads.grid_dim.y, threads.grid_dim.z
        return [n // own for n, own in zip(grid, self._shape(), strict=True)]

    def _shape(self) -> tuple[int, int, int]:
        return current().function.cluster if self is cluster else (1, 1, 1)

    @property
    def index(self) -> Value:
        places = threads.block_idx.x, threads.block_idx.y, threads.block_idx.z
        x, y, z = (i // own for i, own in zip(places, self._shape(), strict=True))
        count_x, count_y, _ = self._counts()
        return _not_negative(x + count_x * (y + count_y * z))

    @property
    def count(self) -> Value:
        return maximum(lift(math.prod(self._counts())), 1)  # so that a range with this step needs no check


def _not_negative(number: Value) -> Value:
    assume(number >= 0)
    return number + 0  # a new value, which keeps what was just assumed


def _whole(size: int) -> Parts:
    return Parts(0, size, size)


warp = Group("lw.warp", lambda: Parts(0, current().target.warp_size, current().function.threads))
"""The caller's warp, as a `Group`."""
block = _OfGrid("lw.block", lambda: _whole(current().function.threads))
"""The caller's block, as a `Group`."""
cluster = _OfGrid("lw.cluster", lambda: _whole(current().function.threads * current().function.cluster_size))
"""The caller's cluster, as a `Group`. With no cluster in the launch, it is the block."""


def warps(first: int, end: int) -> Group:
    """The block's warps from `first` up to `end`. Only the threads for which `.active` holds may work as the group."""
    first = plain(first)
    end = plain(end)
    if not (isinstance(first, int) and isinstance(end, int) and 0 <= first < end):
        raise CompileError(f"lw.warps takes compile-time numbers with 0 <= first < end; found {first!r} and {end!r}")

    def find() -> Parts:
        if end * warp.size > block.size:
            raise CompileError(f"lw.warps({first}, {end}) needs {end * warp.size} threads; the block has {block.size}")
        size = (end - first) * warp.size
        return Parts(first * warp.size, size, size)

    return Group(f"lw.warps({first}, {end})", find)
