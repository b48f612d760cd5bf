"""Memory as bytes, and pointers that remember what they point into.

A pointer is an int64: a biased byte offset in the low 42 bits, the number of its allocation above that, and for
another block's shared memory that block's rank plus one from bit 56. A failed bounds check makes it the negative number
of that check, and the finding waits until something is accessed through it.

Every load, store and model finds its bytes by `Memory.reach`, which shows each of them to `Memory.touch`, and that
to the watchers: the checker, and the count of costs.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from lanewise.ir import passes
from lanewise.ir.nodes import Array, Buffer, Function, Node, Op
from lanewise.isa.record import Access
from lanewise.sim.lanes import Lanes

_OFFSET_BITS = 42
_RANK_SHIFT = 56
_BIAS = 1 << _OFFSET_BITS - 1
_NOWHERE = _BIAS  # the pointer for an address that is in no array
UNWRITTEN = 0
WRITTEN = 1
_POISON = 0xFF  # NaN in most float types

Report = Callable[[str, str, int], None]  # kind, message, lane
Verb = Literal["read", "write", "update"]


class HostArray(NamedTuple):
    """An argument's bytes, from its lowest address to its highest."""

    data: Array
    origin: int  # where in `data` its first element is
    address: int  # of that element, as the kernel sees it
    geometry: tuple[tuple[int, ...], ...] = ()  # of a tensor map: the extents, and the strides in bytes
    element: Callable[[int], tuple[int, ...] | None] = lambda byte: None  # the index at a byte of `data`
    owner: Callable[[], object] = lambda: None  # gives what keeps the array alive, and None once it is freed
    written: Array | None = None  # of an array from `lw.empty`, the state of each byte of `data`
    is_new: bool = False  # from `lw.empty`, and not yet used by any launch


@dataclass(eq=False)
class Allocation:
    name: str
    space: str
    index: Callable[[int], tuple[int, ...] | None]  # of the element that holds a byte
    data: Array  # of the whole space, for shared and local memory
    state: Array | None
    start: int  # within one block's or lane's share of `data`
    nbytes: int
    address: int  # of its first byte
    owner: Callable[[], object] = lambda: None
    is_new: bool = False
    overlay: tuple[Allocation, ...] = ()  # of a buffer that may share bytes: itself and the others

    @property
    def mark(self) -> int:
        """The state of a byte that was last written through it."""
        return WRITTEN + self.overlay.index(self) % 255 if self.overlay else WRITTEN

    def element(self, byte: int) -> str:
        index = self.index(byte)
        if index is None:
            return f"byte {byte} of {self.name}"
        text = f"[{', '.join(map(str, index))}]" if index else ""
        return self.name + text if " " not in self.name or not text else f"element {text} of {self.name}"

    def elements_at(self, byte: int) -> list[str]:
        """Its own, and those of the buffers that share this byte."""
        offsets = {buffer: self.start + byte - buffer.start for buffer in self.overlay or (self,)}
        return [buffer.element(offset) for buffer, offset in offsets.items() if 0 <= offset < buffer.nbytes]


class Touch(NamedTuple):
    """Runs of `nbytes` that lanes access together: `lanes[i]` the one at `places[i]` of the allocation's `data`.

    A lane appears once for each of its runs. What a whole warpgroup reads as one is listed under its first lane.
    """

    verb: Verb
    access: Access | None  # as the instruction declares it; None for an ordinary load or store
    allocation: Allocation
    lanes: Array
    places: Array
    nbytes: int
    op: Op
    offsets: Array  # of the runs within the array, or within the owner's copy of the buffer
    owners: Array | None  # in shared memory, the slot of the block that each run lies in
    low: int  # the least offset
    high: int  # past the last byte at any offset
    is_remote: bool  # whether the pointers name a block of the cluster

    def among(self, rows: Any) -> Touch:
        owners = None if self.owners is None else self.owners[rows]
        return self._replace(
            lanes=self.lanes[rows], places=self.places[rows], offsets=self.offsets[rows], owners=owners
        )


class Span(NamedTuple):
    """Where some lanes' accesses lie. `rows` picks them from all the lanes of the access."""

    allocation: Allocation
    rows: Any
    places: Array


def _windows(data: Array, nbytes: int) -> Array:
    """Every run of `nbytes` in `data`, as one item."""
    kind = f"u{nbytes}" if nbytes in (1, 2, 4, 8) else f"V{nbytes}"
    return np.ndarray((len(data) - nbytes + 1,), kind, data.data, strides=(1,))


def _number(pointer: Any) -> Any:
    return (pointer & (1 << _RANK_SHIFT) - 1) >> _OFFSET_BITS


def gather(data: Array, places: Array, nbytes: int) -> Array:
    return _windows(data, nbytes)[places].view(np.uint8).reshape(-1, nbytes)


def scatter(data: Array, places: Array, octets: Array) -> None:
    windows = _windows(data, octets.shape[1])
    windows[places] = np.ascontiguousarray(octets).view(windows.dtype)[:, 0]


class Memory:
    op: Op  # that is being executed

    def __init__(self, function: Function, lanes: Lanes, report: Report) -> None:
        self._lanes = lanes
        self._report = report
        self._cluster_size = function.cluster_size
        self._allocations: list[Allocation] = []
        self._pointers: dict[Buffer, Array] = {}
        self._geometries: dict[int, Array] = {}  # of tensor maps, by the number of their allocation
        self._failed_bounds: dict[Op, Array] = {}  # the pointer, index and extent of each lane's last failure
        self._share = {space: function.bytes_in(space) for space in ("shared", "local")}
        owners = {"shared": lanes.slots, "local": lanes.count}
        self._spaces = {space: np.zeros((2, owners[space], size), np.uint8) for space, size in self._share.items()}
        self.changes = 0
        self.compares_writes = False  # so that a write of what is already there is no change
        self.watchers: list[Callable[[Touch], None]] = []
        self.arguments: dict[Node, Allocation] = {}
        made = {op.attrs["buffer"]: op.location for op in function.body.walk() if op.kind == "allocate"}
        for buffer in function.buffers:
            data, state = (part.reshape(-1) for part in self._spaces[buffer.space])
            made_at = made[buffer].user.line
            name = buffer.name or f"the {buffer.space} array of line {made_at}"
            place = Allocation(
                name, buffer.space, buffer.index_at, data, state, buffer.offset, buffer.nbytes, buffer.offset
            )
            self._pointers[buffer] = self._register(place, 0)
        for buffers in function.overlays:
            overlay = tuple(map(self.allocation_of, buffers)) if len(buffers) > 1 else ()
            for allocation in overlay:
                allocation.overlay = overlay
        self._buffers_behind = functools.cache(functools.partial(passes.buffers_behind, function))

    def allocation_of(self, buffer: Buffer) -> Allocation:
        return self._allocations[int(_number(self._pointers[buffer][0])) - 1]

    def _register(self, allocation: Allocation, origin: int) -> Array:
        self._allocations.append(allocation)
        return np.array([(len(self._allocations) << _OFFSET_BITS) + _BIAS + origin])

    def argument(self, node: Node, array: HostArray) -> Array:
        address = array.address - array.origin
        place = Allocation(
            node.name,
            "global",
            array.element,
            array.data,
            array.written,
            0,
            len(array.data),
            address,
            array.owner,
            array.is_new,
        )
        self.arguments[node] = place
        pointer = self._register(place, array.origin)
        if array.geometry:
            self._geometries[len(self._allocations)] = np.array(array.geometry)
        return pointer

    def reset_shared(self, slots: Array) -> None:
        self._spaces["shared"][0, slots] = _POISON
        self._spaces["shared"][1, slots] = UNWRITTEN

    def allocate(self, buffer: Buffer, lanes: Array) -> Array:
        if buffer.space == "local":
            span = slice(buffer.offset, buffer.offset + buffer.nbytes)
            self._spaces["local"][0, lanes, span] = _POISON
            self._spaces["local"][1, lanes, span] = UNWRITTEN
        return self._pointers[buffer]

    # Pointers

    def offset(self, pointer: Array, count: Array, scale: int) -> Any:
        moved = pointer + count.astype(np.int64) * scale
        return np.where(pointer < 0, pointer, moved) if self._failed_bounds and pointer.min() < 0 else moved

    def bound(self, op: Op, lanes: Array, pointer: Array, index: Array, extent: Array) -> Any:
        outside = (index < 0) | (index >= extent)
        if not outside.any():
            return pointer
        if op not in self._failed_bounds:
            self._failed_bounds[op] = np.zeros((3, self._lanes.count), np.int64)
        for row, values in zip(self._failed_bounds[op], (pointer, index, extent), strict=True):
            row[lanes] = np.where(outside, values, row[lanes])
        return np.where(outside & (pointer >= 0), -1 - list(self._failed_bounds).index(op), pointer)

    def _allocation(self, pointer: int) -> Allocation | None:
        number = _number(pointer)
        return self._allocations[number - 1] if pointer >= 0 and 0 < number <= len(self._allocations) else None

    def address(self, pointer: Array) -> Any:
        bases = np.array([0, *(allocation.address for allocation in self._allocations)])
        number = np.minimum(_number(pointer), len(self._allocations))
        rank = np.maximum((pointer >> _RANK_SHIFT) - 1, 0)
        return bases[number] + (pointer & (1 << _OFFSET_BITS) - 1) - _BIAS + (rank << 24)

    def at_address(self, lanes: Array, address: Array, operand: Node) -> Any:
        """Pointers for raw addresses in the block's own shared memory. One that is in no buffer leads nowhere.

        Of buffers that share the byte, the one that `operand` is computed from is meant, or else the last written.
        """
        pointer = np.zeros(len(lanes), np.int64)
        best = np.zeros(len(lanes), np.int64)
        for buffer, start in self._pointers.items():
            if buffer.space == "shared":
                offset = address - buffer.offset
                score = ((offset >= 0) & (offset < buffer.nbytes)).astype(np.int64)
                if (allocation := self.allocation_of(buffer)).overlay:
                    is_latest = self._spaces["shared"][1, self._lanes.slot[lanes], address * score] == allocation.mark
                    score *= 1 + is_latest + 2 * (buffer in self._buffers_behind(operand))
                pointer = np.where(score > best, start + offset, pointer)
                best = np.maximum(score, best)
        if not pointer.all():
            first = int(pointer.argmin())
            self._report("out-of-bounds", f"the address {address[first]} is in no shared buffer", lanes[first])
        return pointer

    def in_arrays(self, address: Array, arrays: Sequence[Array]) -> Any:
        """Pointers for raw global addresses. Of the `arrays` that hold one, that which reaches farthest is meant."""
        address = address.astype(np.int64)
        pointer = np.full(len(address), _NOWHERE)
        best = np.zeros(len(address), np.int64)
        for number in np.unique(_number(np.concatenate([array[array > 0] for array in arrays]))).tolist():
            allocation = self._allocations[number - 1]
            offset = address - allocation.address
            room = np.where(offset >= 0, allocation.nbytes - offset, 0)
            pointer = np.where(room > best, (number << _OFFSET_BITS) + _BIAS + offset, pointer)
            best = np.maximum(room, best)
        return pointer

    def geometry(self, pointer: Array) -> tuple[Array, Array]:
        found = np.array([self._geometries[number] for number in _number(pointer).tolist()])
        return found[:, 0], found[:, 1]

    def rank_of(self, lanes: Array, pointer: Array) -> Any:
        named = pointer >> _RANK_SHIFT
        return np.where(named > 0, named - 1, self._lanes.slot[lanes] % self._cluster_size)

    def check_alignment(self, lanes: Array, pointer: Array, align: int) -> None:
        if align > 1 and (crooked := (self.address(pointer) & align - 1 != 0) & (pointer > 0)).any():
            first = int(pointer[crooked][0])
            name = getattr(self._allocation(first), "name", "a tensor")
            byte = first % (1 << _OFFSET_BITS) - _BIAS
            message = f"an access at byte {byte} of {name} must be aligned to {align} bytes"
            self._report("misaligned", message, lanes[crooked][0])

    def in_block(self, lanes: Array, pointer: Array, rank: Array) -> Any:
        outside = rank >= self._cluster_size
        if outside.any():
            first = int(outside.argmax())
            self._report("out-of-bounds", f"a cluster of {self._cluster_size} has no block {rank[first]}", lanes[first])
        return np.where(pointer < 0, pointer, pointer | (rank % self._cluster_size).astype(np.int64) + 1 << _RANK_SHIFT)

    def _stray(self, pointer: int, lane: int) -> None:
        message = "an access through a pointer that has left its array"
        if _NOWHERE // 2 < pointer < 2 * _NOWHERE:
            message = "an access at an address that is in none of the arrays that lw.from_address has as `within`"
        if -len(self._failed_bounds) <= pointer < 0:
            op, records = list(self._failed_bounds.items())[-1 - pointer]
            original, index, extent = records[:, lane].tolist()
            name = getattr(self._allocation(original), "name", "a tensor")
            message = f"index {index} is outside axis {op.attrs['axis']} of {name}, which has {extent} elements"
        self._report("out-of-bounds", message, lane)

    def resolve(
        self, verb: Verb, lanes: Array, pointer: Array, nbytes: int, align: int, access: Access | None = None
    ) -> Iterator[tuple[Any, Touch]]:
        """The rows that lie in each allocation, and where. Any out of bounds or misaligned are reported instead."""
        if not len(lanes):
            return
        pointer = np.broadcast_to(pointer, lanes.shape) if len(pointer) != len(lanes) else pointer
        lowest = int(pointer.min())
        highest = int(pointer.max())
        if lowest >> _OFFSET_BITS == highest >> _OFFSET_BITS:
            groups: Any = [slice(None)]
        else:
            groups = [np.flatnonzero(pointer >> _OFFSET_BITS == key) for key in np.unique(pointer >> _OFFSET_BITS)]
        for rows in groups:
            some = lanes[rows]
            first = int(pointer[rows][0])
            allocation = self._allocation(first)
            if allocation is None:
                self._stray(first, some[0])
                continue
            base = (first >> _OFFSET_BITS << _OFFSET_BITS) + _BIAS
            offsets = pointer[rows] - base
            low, high = (
                (lowest - base, highest - base) if len(groups) == 1 else (int(offsets.min()), int(offsets.max()))
            )
            crooked = (offsets + allocation.address) & (align - 1) != 0
            if low < 0 or high > allocation.nbytes - nbytes or crooked.any():
                outside = (offsets < 0) | (offsets > allocation.nbytes - nbytes)
                for kind, wrong, problem in (
                    ("out-of-bounds", outside, f"leaves its {allocation.nbytes} bytes"),
                    ("misaligned", crooked, f"must be aligned to {align} bytes"),
                ):
                    if wrong.any():
                        at = int(wrong.argmax())
                        what = f"an access of {nbytes} bytes at byte {offsets[at]} of {allocation.name}"
                        self._report(kind, f"{what} {problem}", some[at])
                good = ~(outside | crooked)
                rows = np.arange(len(lanes))[rows][good]
                some = some[good]
                offsets = offsets[good]
                if not len(offsets):
                    continue
                low = int(offsets.min())
                high = int(offsets.max())
            places = offsets
            owners = None
            rank = first >> _RANK_SHIFT
            if allocation.space == "shared":
                owners = self._lanes.slot[some]
                owners = owners - owners % self._cluster_size + (rank - 1) if rank else owners
            if allocation.space != "global":
                places = offsets + (
                    (some if owners is None else owners) * self._share[allocation.space] + allocation.start
                )
            where = offsets, owners, low, high + nbytes, rank > 0
            yield rows, Touch(verb, access, allocation, some, places, nbytes, self.op, *where)

    # Bytes

    def reach(
        self, verb: Verb, lanes: Array, pointer: Array, nbytes: int, align: int, access: Access | None = None
    ) -> Iterator[tuple[Span, Touch]]:
        """Find the bytes of an access, and have it checked."""
        for rows, touch in self.resolve(verb, lanes, pointer, nbytes, align, access):
            self.touch(touch)
            yield Span(touch.allocation, rows, touch.places), touch

    def touch(self, touch: Touch) -> None:
        """Tell the watchers, and report a read of bytes that were never written."""
        for watcher in self.watchers:
            watcher(touch)
        allocation = touch.allocation
        if allocation.state is None or touch.verb == "write":
            return
        state = gather(allocation.state, touch.places, touch.nbytes)
        if allocation.overlay and (is_taken := (state != UNWRITTEN) & (state != allocation.mark)).any():
            row, column = np.unravel_index(is_taken.argmax(), state.shape)
            element = allocation.element(int(touch.offsets[row] + column))
            other = allocation.overlay[state[row, column] - WRITTEN].name
            message = f"{element} is read, but it shares its bytes with {other}, which was written there last"
            self._report("lifetime", message, int(touch.lanes[row]))
        if not state.all():
            row, column = np.unravel_index(state.argmin(), state.shape)
            element = allocation.element(int(touch.offsets[row] + column))
            self._report("uninitialized", f"{element} is read before anything is written there", int(touch.lanes[row]))

    @staticmethod
    def collect(spans: Iterable[Span], count: int, nbytes: int) -> Array:
        """The bytes of `count` rows. Those that no span covers are 0."""
        octets = None
        for span in spans:
            found = gather(span.allocation.data, span.places, nbytes)
            if len(found) == count:
                return found
            octets = np.zeros((count, nbytes), np.uint8) if octets is None else octets
            octets[span.rows] = found
        return np.zeros((count, nbytes), np.uint8) if octets is None else octets

    def read(self, lanes: Array, pointer: Array, nbytes: int, align: int) -> Array:
        return self.collect((span for span, _ in self.reach("read", lanes, pointer, nbytes, align)), len(lanes), nbytes)

    def write(self, lanes: Array, pointer: Array, octets: Array, align: int) -> None:
        for span, _ in self.reach("write", lanes, pointer, octets.shape[1], align):
            self.put(span, octets if len(octets) == 1 else octets[span.rows])

    def mark_written(self, span: Span, nbytes: int) -> None:
        if span.allocation.state is not None:
            scatter(span.allocation.state, span.places, np.full((1, nbytes), span.allocation.mark, np.uint8))

    def put(self, span: Span, octets: Array, surely_changes: bool = False) -> None:
        data = span.allocation.data
        nbytes = octets.shape[1]
        before = gather(data, span.places, nbytes) if self.compares_writes and not surely_changes else None
        scatter(data, span.places, octets)
        self.changes += before is None or not np.array_equal(before, gather(data, span.places, nbytes))
        self.mark_written(span, nbytes)
