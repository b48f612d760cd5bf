"""`cp.async.bulk.tensor`: one thread copies a box of a tensor map to or from shared memory."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.targets import TENSOR_MEMORY
from lanewise.ir.types import i32, u8
from lanewise.isa import boxes
from lanewise.isa.boxes import RUN, MapType
from lanewise.isa.machine import Cells, Machine
from lanewise.isa.nvidia.bulk_operands import (
    COMBINE,
    ON_BARRIER,
    bulk_access,
    receivers,
    require_no_barrier,
    require_reducible,
    with_barrier,
    with_hint,
)
from lanewise.isa.nvidia.mbarrier import signal
from lanewise.isa.nvidia.tensor_map import descriptor_operand, geometry_in
from lanewise.isa.record import (
    Access,
    Form,
    Memory,
    Register,
    constant_of,
    instruction,
    require,
    require_one_of,
    space_of,
)

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar
    from lanewise.frontend.tensors.tensor import Tensor
    from lanewise.frontend.tensors.tensor_map import MappedArray
    from lanewise.tiles.pipelines import Barrier

__all__ = ["cp_async_bulk_prefetch_tensor", "cp_async_bulk_tensor", "cp_reduce_async_bulk_tensor", "prefetch_tensormap"]

_SHARED_ALIGN = 128
_NO_ACCESS = Access("none", "tensor_map")


def _map_operands(tensor_map: MappedArray, access: Access) -> tuple[dict[str, Register | Memory], str]:
    """The operands, and the text of the map's address. A descriptor in memory is read for as long as its copy lasts."""
    operands: dict[str, Register | Memory] = {"tensor_map": Memory(tensor_map, access)}
    descriptor = getattr(tensor_map, "_descriptor", None)
    if descriptor is None:
        return operands, "$tensor_map"
    reading = Access("read" if access.completion else "none", "", completion=access.completion, proxy="tensormap")
    return operands | {"descriptor": descriptor_operand("descriptor", descriptor, reading)}, "$descriptor"


class _Place:
    """The operand `(map, x, y, ...)`."""

    def __init__(self, name: str, place: Any, access: Access) -> None:
        is_place = isinstance(place, tuple) and place and getattr(place[0], "space", None) == "tensor_map"
        require(is_place, f"{name} must be a tuple of a tensor map and its coordinates; found {place!r}")
        tensor_map, *given = place
        kind = tensor_map._type
        settings = (*kind.box, *kind.element_strides, kind.swizzle or 0, kind.interleave or 0, kind.nan_fill)
        require(all(isinstance(n, int) for n in settings), "a run-time choice is between maps that are made alike")
        self.kind: MapType = kind.piece
        self.rank = len(self.kind.box)
        self.writes = access.kind in ("write", "atomic")
        require(len(given) == self.rank, f"the map takes {self.rank} coordinates, innermost first; found {len(given)}")
        given = [x.item() if isinstance(x, np.generic) else x for x in given]
        self.multiple = (kind.interleave or RUN) // kind.dtype.itemsize
        known = [constant_of(x) or 0 for x in given]
        require(known[0] % self.multiple == 0, self._misaligned(known[0]))
        require(not self.writes or min(known) >= 0, self._negative(min(known)))
        self.operands, address = _map_operands(tensor_map, access)
        self.operands |= {f"c{axis}": Register(x, i32) for axis, x in enumerate(given)}
        names = [f"$c{axis}" for axis in range(self.rank)]
        if kind.interleave:
            self.operands["slice"] = Register(given[0] // kind.unit, i32)
            names[0] = "$slice"
        self.text = f"[{address}, {{{', '.join(names)}}}]"

    def _misaligned(self, x: int) -> str:
        nbytes = self.multiple * self.kind.dtype.itemsize
        return f"the innermost coordinate must be a multiple of {self.multiple}, which is {nbytes} bytes; found {x}"

    @staticmethod
    def _negative(x: int) -> str:
        return f"a box that is stored cannot start at a negative coordinate; found {x}"

    def start(self, machine: Machine, operands: dict[str, Array]) -> Array:
        """Each lane's coordinates, in the array's order."""
        start = np.stack([operands[f"c{axis}"] for axis in reversed(range(self.rank))], axis=1).astype(np.int64)
        if (wrong := start[:, -1] % self.multiple != 0).any():
            machine.among(wrong).report("misaligned", self._misaligned(start[wrong][0, -1]))
        if self.writes and (wrong := start.min(axis=1) < 0).any():
            machine.among(wrong).report("out-of-bounds", self._negative(start[wrong][0].min()))
        return start

    def inside(
        self, machine: Machine, tensor_map: Cells, descriptor: Cells | None, start: Array
    ) -> Iterator[tuple[Array, int, Cells]]:
        if descriptor is None:
            geometry = boxes.Geometry(np.zeros(len(start), np.int64), *tensor_map.geometry)
        else:
            geometry = geometry_in(machine, descriptor, tensor_map, self.kind, self.writes)
        return boxes.inside(self.kind, tensor_map, geometry, start)

    def in_shared(self, tensor: Any, kind: str, space: str) -> Memory:
        access = bulk_access(kind, space, self.kind.shared_bytes, _SHARED_ALIGN, has_barrier=not self.writes)
        return Memory(tensor, access, buffer_align=max(8 * (self.kind.swizzle or 0), _SHARED_ALIGN))


def _load(dst: Any, src: Any, barrier: Any, multicast: Any, is_paired: bool) -> Form:
    space = space_of("dst", dst, ("shared", "cluster"))
    place = _Place("src", src, bulk_access("read", "tensor_map", 0, 1, has_barrier=True))
    kind = place.kind

    def model(
        machine: Machine,
        dst: Cells,
        tensor_map: Cells,
        barrier: Cells,
        descriptor: Cells | None = None,
        **operands: Array,
    ) -> None:
        start = place.start(machine, operands)
        octets = np.full((len(start), kind.nbytes // RUN, RUN), boxes.NAN_FILL if kind.nan_fill else 0, np.uint8)
        for runs, length, cells in place.inside(machine, tensor_map, descriptor, start):
            octets[runs, :length] = cells.read(u8)
        rows: Any = slice(None)
        if not is_paired:
            rows, dst, barrier = receivers(machine, dst, barrier, operands.get("multicast"))
        elif (dst.block // 2 != barrier.block // 2).any():
            machine.report("barrier", "the barrier must be in the same pair of blocks as the destination")
        if len(landing := octets[rows]):
            dst.runs(boxes.shared_offsets(kind, dst), RUN).write(landing.reshape(-1, RUN))
            signal(machine.among(rows), barrier, 0, -kind.nbytes)

    reach = "cta" if space == "shared" and multicast is None and not is_paired else "cluster"
    text = f"cp.async.bulk.tensor.{place.rank}d.shared::{reach}.global.{ON_BARRIER} [$dst], {place.text};"
    operands = {"dst": place.in_shared(dst, "write", space), **place.operands}
    if not is_paired:
        return with_barrier(Form(text, operands, model=model), barrier, multicast)
    require(multicast is None, "cta_group=2 takes no multicast")
    form = Form(text.replace(" ", ".cta_group::2 ", 1), operands, model=model, targets=TENSOR_MEMORY, cta_group=2)
    return with_barrier(form, barrier, None)


def _store(dst: Any, src: Any, op: str | None) -> Form:
    place = _Place("dst", dst, bulk_access("atomic" if op else "write", "tensor_map", 0, 1, has_barrier=False))
    kind = place.kind

    def model(
        machine: Machine, tensor_map: Cells, src: Cells, descriptor: Cells | None = None, **operands: Array
    ) -> None:
        offsets = boxes.shared_offsets(kind, src)
        for runs, length, cells in place.inside(machine, tensor_map, descriptor, place.start(machine, operands)):
            values = src.runs(offsets, length, runs).read(kind.dtype if op else u8)
            if op:
                cells.update(kind.dtype, COMBINE[op], values)
            else:
                cells.write(values)

    opcode = f"cp{'.reduce' * bool(op)}.async.bulk.tensor.{place.rank}d.global.shared::cta{f'.{op}' * bool(op)}"
    operands = {**place.operands, "src": place.in_shared(src, "read", "shared")}
    return Form(f"{opcode}.bulk_group {place.text}, [$src];", operands, model=model)


@instruction("sm_90+")
def cp_async_bulk_tensor(
    dst: Any,
    src: Any,
    barrier: Barrier | Tensor | None = None,
    multicast: Scalar | None = None,
    *,
    cache_hint: Scalar | str | None = None,
    cta_group: int = 1,
) -> Form:
    """Start copying a box. One side is `(map, x, y, ...)`, innermost coordinate first, and the other shared memory.

    A load counts the whole box on `barrier`, and fills what overhangs the array; with the mask `multicast` it does so
    in each of those blocks. A store drops the overhang, cannot start below 0, and joins the thread's commit group.
    `x` must fall on 16 bytes, and the shared side on 128. `cache_hint` is as for `cp_async_bulk`. On sm_100a, a load
    with `cta_group=2` may count on a barrier of the other block of its pair. Of a box that is wider than its swizzle,
    one instruction moves one matrix of the swizzle's width; `lw.copy` moves them all.
    """
    require_one_of("cta_group", cta_group, (1,) if isinstance(dst, tuple) else (1, 2))
    if not isinstance(dst, tuple):
        return with_hint(_load(dst, src, barrier, multicast, cta_group == 2), cache_hint)
    require_no_barrier(barrier, multicast)
    return with_hint(_store(dst, src, None), cache_hint)


@instruction("sm_90+")
def cp_reduce_async_bulk_tensor(dst: Any, src: Any, *, op: str, cache_hint: Scalar | str | None = None) -> Form:
    """Like a store by `cp_async_bulk_tensor`, but each element is combined with the array's atomically.

    `op` is "add", "min", "max", "inc", "dec", "and", "or" or "xor", in the map's type.
    """
    require_one_of("op", op, COMBINE)
    form = _store(dst, src, op)
    require_reducible(op, dst[0].dtype, "tensor_map")
    return with_hint(form, cache_hint)


@instruction("sm_90+")
def cp_async_bulk_prefetch_tensor(src: Any, *, cache_hint: Scalar | str | None = None) -> Form:
    """Start bringing the box at `(map, x, y, ...)` into the L2 cache."""
    place = _Place("src", src, _NO_ACCESS)

    def model(machine: Machine, **operands: Array) -> None:
        place.start(machine, operands)

    text = f"cp.async.bulk.prefetch.tensor.{place.rank}d.L2.global {place.text};"
    return with_hint(Form(text, place.operands, model=model, volatile=True), cache_hint)


@instruction("sm_90+")
def prefetch_tensormap(tensor_map: Any) -> Form:
    """Start fetching the map itself, so that the first copy through it need not wait for that."""
    operands, address = _map_operands(tensor_map, _NO_ACCESS)
    return Form(f"prefetch.tensormap [{address}];", operands, volatile=True)
