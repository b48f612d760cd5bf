"""Where a lane is in the grid, and the portable ways in which lanes cooperate."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from lanewise.frontend.intrinsics import signatures
from lanewise.frontend.intrinsics.functions import named, vector, where
from lanewise.frontend.scalars.values import TYPED, Fixed, Scalar, Value, lift, wrap
from lanewise.frontend.trace import builder, current, tracing
from lanewise.ir.nodes import Facts, Node
from lanewise.ir.types import UNSIGNED, DType, bool_, i32, i64, u8, u32
from lanewise.isa.cdna import lanes, ordering
from lanewise.isa.nvidia import barriers, warp
from lanewise.isa.record import require, require_one_of

Number = TypeVar("Number", int, Value)


def _special(name: str, lo: int, hi: int, align: int = 1) -> Value:
    return Value(builder().pure("special", [], i32, 0, Facts(lo, hi, align), name=name))


def _of_grid(name: str, axis: int, lo: int) -> Value:
    value = _special(f"{name}.{'xyz'[axis]}", lo, current().target.max_grid[axis] - 1 + lo)
    return i64(value) if current().wide else value


class Axes(Fixed, Generic[Number]):
    """Three coordinates, as `.x`, `.y` and `.z`."""

    def __init__(self, name: str, read: Callable[[int], Number]) -> None:
        self._name = name
        self._read: Callable[[int], Number] = read

    @property
    def x(self) -> Number:
        """Along the first, fastest axis."""
        return self._read(0)

    @property
    def y(self) -> Number:
        """Along the second axis."""
        return self._read(1)

    @property
    def z(self) -> Number:
        """Along the third axis."""
        return self._read(2)

    def __repr__(self) -> str:
        return f"lw.{self._name}, which has .x, .y and .z"


class Coordinate(Value):
    """A value that exists before any kernel does, and is read anew wherever it is used."""

    _origin = TYPED

    def __init__(self, read: Callable[[], Value]) -> None:
        self._read = read

    @property
    def _node(self) -> Node:  # type: ignore[override]
        return self._read()._node

    @property
    def dtype(self) -> DType:
        return i32

    @property
    def length(self) -> int:
        return 0

    def __repr__(self) -> str:
        return super().__repr__() if tracing() else "a coordinate of the running lane"


def thread_rank() -> Value:
    """The thread's index in its block, x fastest."""
    x, y, _ = current().function.block
    return thread_idx.x + x * (thread_idx.y + y * thread_idx.z)


thread_idx = Axes("thread_idx", lambda axis: _special(f"thread.{'xyz'[axis]}", 0, current().function.block[axis] - 1))
"""The thread's place in its block: run-time `.x`, `.y` and `.z`."""
block_idx = Axes("block_idx", lambda axis: _of_grid("block", axis, 0))
"""The block's place in the grid: run-time `.x`, `.y` and `.z`."""
block_dim = Axes("block_dim", lambda axis: current().function.block[axis])
"""The block's shape in threads: compile-time `.x`, `.y` and `.z`."""
grid_dim = Axes("grid_dim", lambda axis: _of_grid("grid", axis, 1))
"""The grid's shape in blocks: run-time `.x`, `.y` and `.z`."""
cluster_dim = Axes("cluster_dim", lambda axis: current().function.cluster[axis])
"""The cluster's shape in blocks: compile-time `.x`, `.y` and `.z`."""
lane_idx: Value = Coordinate(lambda: thread_rank() % current().target.warp_size)
"""The thread's place in its warp."""
warp_idx: Value = Coordinate(
    lambda: _special("warp", 0, (current().function.threads - 1) // current().target.warp_size)
)
"""The warp's place in its block."""
cluster_rank: Value = Coordinate(lambda: _special("cluster_rank", 0, current().function.cluster_size - 1))
"""The block's place in its cluster."""


def sync_threads() -> None:
    """Wait for every running thread of the block, and order their memory accesses."""
    ordering.sync_threads() if current().target.is_amd else barriers.bar_sync()


def full_warp() -> int:
    """The mask of all of a warp's lanes."""
    return (1 << current().target.warp_size) - 1


def sync_warp(members: Scalar | None = None) -> None:
    """Wait for the lanes of the warp, or those in the mask `members`, and order their memory accesses."""
    sync = ordering.sync_warp if current().target.is_amd else barriers.bar_warp_sync
    sync(full_warp() if members is None else members)


def _by_words(value: Value, move: Callable[[Any], Any]) -> Any:
    """Apply `move`, which takes 32-bit numbers, to a value of any type."""
    dtype = value.dtype
    bits = value.dtype.bits * max(value.length, 1)
    if dtype is bool_:
        return move(u32(value)) != 0
    if dtype.bits == 32:
        return move(value)
    if bits % 32 == 0:
        return move(value.view(u32)).view(dtype)
    if dtype.bits == 4 and bits % 8:
        padded = _by_words(vector([value, dtype(0)]), move)
        return padded[:-1]
    unit = UNSIGNED.get(dtype.bits, u8)
    return unit(move(u32(value.view(unit)))).view(dtype)


def _permute(value: Any, lane: Any, *, mode: str, width: int, members: Any) -> Any:
    """`nv.shfl_sync` for a wave, where each lane works out its own source."""
    require_one_of("width", width, (1, 2, 4, 8, 16, 32, 64))
    require(isinstance(lane, int) or lift(lane)._node.type == u32.name, f"lane must be one integer; found {lane!r}")
    own = lane_idx
    step = i32(lane & 63)
    first = own & -width
    if mode == "idx":
        source = first | step & (width - 1)
    elif mode == "up":
        source = where(own - step >= first, own - step, own)
    else:
        source = own + step if mode == "down" else own ^ step
        source = where(source < first + width, source, own)
    return lanes.ds_bpermute(value, source, members=members)


def _shuffler(name: str, mode: str, summary: str) -> signatures.Shuffle:
    def function(value: Any, lane: Any, /, *, width: int | None = None, members: Any = None) -> Any:
        origin = lift(value)._origin
        value = wrap(lift(value)._node)
        target = current().target
        move: Callable[..., Any] = _permute if target.is_amd else warp.shfl_sync
        width = target.warp_size if width is None else width
        members = full_warp() if members is None else members
        if isinstance(lane, Value) and lane.dtype.is_integer:
            lane = u32(lane)  # only its low bits count, so it may be negative
        moved = _by_words(value, lambda words: move(words, lane, mode=mode, width=width, members=members))
        return wrap((moved[0] if moved.length and not value.length else moved)._node, origin)

    return named(function, name, f"`value`, of any type, as {summary} holds it, within segments of `width` lanes.")


shuffle = _shuffler("shuffle", "idx", "lane `lane`")
shuffle_up = _shuffler("shuffle_up", "up", "the lane `lane` places lower")
shuffle_down = _shuffler("shuffle_down", "down", "the lane `lane` places higher")
shuffle_xor = _shuffler("shuffle_xor", "bfly", "the lane whose index is ours xor `lane`")
