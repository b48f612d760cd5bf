"""`tcgen05`: allocating tensor memory, moving data into it and out of it, and ordering those moves."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import u16, u32
from lanewise.isa.machine import Area, Cells, Machine
from lanewise.isa.nvidia.bulk_operands import receivers
from lanewise.isa.nvidia.mbarrier import own_barrier, signal
from lanewise.isa.nvidia.tcgen05_operands import (
    ALLOCATIONS,
    BAND,
    COLUMNS,
    COPY_SHAPES,
    LANES,
    MOST_REGISTERS,
    MOVE_SHAPES,
    QUEUE,
    TARGETS,
    WARP,
    address_operand,
    descriptor_operand,
    fragment,
    from_shared,
    group_of,
    halves,
)
from lanewise.isa.operands import aligned_operand
from lanewise.isa.record import (
    Access,
    Form,
    Memory,
    Register,
    Sync,
    constant_of,
    instruction,
    require,
    require_between,
    require_one_of,
)

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar, Value
    from lanewise.frontend.tensors.tensor import Tensor
    from lanewise.tiles.pipelines import Barrier

__all__ = [
    "tcgen05_alloc",
    "tcgen05_commit",
    "tcgen05_cp",
    "tcgen05_dealloc",
    "tcgen05_fence",
    "tcgen05_ld",
    "tcgen05_relinquish_alloc_permit",
    "tcgen05_st",
    "tcgen05_wait",
]


def _warps(machine: Machine) -> range:
    """The first row of each."""
    return range(0, len(machine.lane), WARP)


def _addresses(machine: Machine, address: Array) -> Iterator[tuple[int, int]]:
    """The first row of each warp, and the address that its threads must agree on."""
    if (differs := address != address[::WARP].repeat(WARP)).any():
        machine.among(differs).report("divergence", "the address must be the same in all threads of a warp")
    return zip(_warps(machine), address[::WARP].tolist(), strict=True)


def _managing(verb: str, group: int, tail: str, operands: dict[str, Register | Memory], model: Any) -> Form:
    """In a pair, either warp may wait for the other."""
    return Form(
        f"tcgen05.{verb}.cta_group::{group}.sync.aligned{tail};",
        operands,
        model=model,
        until=(lambda machine, **_: machine.tensor_memory.peer_has_kept_up()) if group == 2 else None,
        syncs=(Sync("fence", on="tcgen05.allocation"),) if verb in ("alloc", "dealloc") else (),
        together=WARP,
        cta_group=group,
    )


@instruction(TARGETS)
def tcgen05_alloc(dst: Tensor, columns: int, *, cta_group: int = 1) -> Form:
    """A whole warp allocates 32, 64, 128, 256 or 512 columns, and writes their u32 address to shared memory at `dst`.

    It waits until the SM has them. No allocation may be larger than the block's one before, and all must be freed. With
    `cta_group=2`, one warp in each block of a pair does this. A kernel has one `cta_group` throughout.
    """
    require_one_of("columns", columns, ALLOCATIONS)

    def model(machine: Machine, dst: Cells) -> None:
        found = [machine.tensor_memory.allocate(row, columns) for row, _ in _addresses(machine, dst.address)]
        dst.among(slice(None, None, WARP)).write(np.array(found, np.uint32))

    place = aligned_operand("dst", dst, Access("write", "shared", nbytes=4, align=4))
    return _managing("alloc", group_of(cta_group), f".shared::cta.b32 [$dst], {columns}", {"dst": place}, model)


@instruction(TARGETS)
def tcgen05_dealloc(address: Tensor | Scalar, columns: int, *, cta_group: int | None = None) -> Form:
    """A whole warp frees an allocation, once every access to it is over."""
    require_one_of("columns", columns, ALLOCATIONS)

    def model(machine: Machine, address: Array) -> None:
        for row, start in _addresses(machine, address):
            machine.tensor_memory.free(row, start, columns)

    operands: dict[str, Register | Memory] = {"address": address_operand("address", address)}
    return _managing("dealloc", group_of(cta_group, address), f".b32 $address, {columns}", operands, model)


@instruction(TARGETS)
def tcgen05_relinquish_alloc_permit(*, cta_group: int = 1) -> Form:
    """A whole warp promises that its block will allocate no more. This orders no memory."""

    def model(machine: Machine) -> None:
        for row in _warps(machine):
            machine.tensor_memory.relinquish(row)

    return _managing("relinquish_alloc_permit", group_of(cta_group), "", {}, model)


class _Move:
    """What a load and a store have in common."""

    def __init__(self, verb: str, shape: str, count: int, is_packed: bool, offset: int | None) -> None:
        require_one_of("shape", shape, MOVE_SHAPES)
        each, width = MOVE_SHAPES[shape]
        require_one_of(f"with {shape}, count", count, [2**n for n in range(8) if each << n <= MOST_REGISTERS])
        require(
            (offset is None) != (shape == "16x32bx2"), "half_split_offset goes with the shape 16x32bx2, and no other"
        )
        require_between("half_split_offset", offset or 0, 0, COLUMNS - 1, constant=True)
        self.verb = verb
        self.shape = shape
        self.registers = each * count
        self.offset = offset
        self.is_packed = is_packed
        self.columns = width * count << is_packed
        packing = f".{'un' * (verb == 'st')}pack::16b" * is_packed
        self.opcode = f"tcgen05.{verb}.sync.aligned.{shape}.x{count}{packing}.b32"
        self.place = "[$address]" + (f", {offset}" if offset is not None else "")

    def parts(self, machine: Machine, address: Array) -> Iterator[tuple[int, Area, slice, tuple[Array, Array]]]:
        """The warp's first row, an area, the rows that move it, and the word of it that each of their registers is."""
        lanes, columns = fragment(self.shape, self.registers)
        height = WARP if self.shape == "32x32b" else BAND
        groups = [(0, WARP, 0)] if self.offset is None else [(0, BAND, 0), (BAND, WARP, self.offset)]
        for row, start in _addresses(machine, address):
            lane = start >> 16
            own = machine.tensor_memory.first_lane(row)
            if not own <= lane <= own + WARP - height:
                message = f"this warp can reach only lanes {own} to {own + WARP - 1} of tensor memory"
                machine.among([row]).report("out-of-bounds", f"{message}; found {lane} to {lane + height - 1}")
            elif lane % BAND:
                machine.among([row]).report("misaligned", f"the first lane must be a multiple of 16; found {lane}")
            else:
                for first, end, offset in groups:
                    area = Area(self.verb, np.arange(lane, lane + height), (start & 0xFFFF) + offset, self.columns)
                    yield row, area, slice(row + first, row + end), (lanes[first:end], columns[first:end])


@instruction(TARGETS)
def tcgen05_ld(
    address: Tensor | Scalar, *, shape: str, count: int = 1, pack: bool = False, half_split_offset: int | None = None
) -> Form:
    """A whole warp starts loading from its own 32 lanes, and gets a vector of u32. Warp w's start at `w % 4 * 32`.

    `shape` is "32x32b", "16x64b", "16x128b", "16x256b" or "16x32bx2", repeated `count` times along the columns. For the
    last, threads 16 to 31 start `half_split_offset` columns further on. `pack` joins the low halves of two columns.
    The result can be used at once, but the columns are in use until `tcgen05_wait("ld")`.
    """
    require_one_of("pack", pack, (False, True))
    move = _Move("ld", shape, count, pack, half_split_offset)

    def model(machine: Machine, address: Array) -> Array:
        words = np.zeros((len(address), move.registers), np.uint32)
        for row, area, rows, places in move.parts(machine, address):
            found = machine.tensor_memory.read(row, area)
            words[rows] = (found.astype(np.uint16).view(np.uint32) if pack else found)[places]
        return words

    words = "$words" if move.registers > 1 else "{$words}"
    operands: dict[str, Register | Memory] = {"address": address_operand("address", address)}
    return Form(
        f"{move.opcode} {words}, {move.place};", operands, {"words": (u32, move.registers)}, model, together=WARP
    )


@instruction(TARGETS)
def tcgen05_st(
    address: Tensor | Scalar, value: Value, *, shape: str, unpack: bool = False, half_split_offset: int | None = None
) -> Form:
    """The reverse of `tcgen05_ld`, for a vector of whole words. It ends at `tcgen05_wait("st")`."""
    require_one_of("unpack", unpack, (False, True))
    require_one_of("shape", shape, MOVE_SHAPES)
    bits = getattr(value, "length", 0) and value.length * value.dtype.bits
    unit = 32 * MOVE_SHAPES[shape][0]
    require(bits and bits % unit == 0, f"value must be a vector of a multiple of {unit // 8} bytes; found {value!r}")
    move = _Move("st", shape, bits // unit, unpack, half_split_offset)
    if half_split_offset:  # with 0, the halves of a warp store to the same place, and must hold the same values
        require(half_split_offset >= move.columns, f"the two halves of {move.columns} columns would overlap")

    def model(machine: Machine, address: Array, words: Array) -> None:
        if half_split_offset == 0 and np.diff(words.reshape(-1, 2, BAND * move.registers), axis=1).any():
            machine.report("race", "the halves of a warp store different values to one place of tensor memory")
        for row, area, rows, places in move.parts(machine, address):
            if half_split_offset == 0 and rows.start > row:
                continue
            found = np.empty((len(area.lanes), area.columns >> unpack), np.uint32)
            found[places] = words[rows]
            machine.tensor_memory.write(row, area, found.view(np.uint16) if unpack else found)

    return Form(
        f"{move.opcode} {move.place}, {'$words' if move.registers > 1 else '{$words}'};",
        {"address": address_operand("address", address), "words": Register(value.view(u32), u32, move.registers)},
        model=model,
        together=WARP,
    )


@instruction(TARGETS)
def tcgen05_wait(operation: str) -> Form:
    """A whole warp waits until its earlier loads ("ld") or stores ("st") of tensor memory are over."""
    require_one_of("operation", operation, ("ld", "st"))
    return Form(
        f"tcgen05.wait::{operation}.sync.aligned;",
        model=lambda machine: machine.tensor_memory.wait(operation),
        syncs=(Sync("fence", on=f"tcgen05.{operation}"),),
        together=WARP,
    )


@instruction(TARGETS)
def tcgen05_fence(when: str) -> Form:
    """Tie this thread's tcgen05 instructions to a barrier: "before_thread_sync" ahead, "after_thread_sync" behind.

    A commit includes the first. The second is needed after every wait that a tcgen05 instruction depends on.
    """
    require_one_of("when", when, ("before_thread_sync", "after_thread_sync"))
    return Form(
        f"tcgen05.fence::{when};",
        model=lambda machine: machine.tensor_memory.fence(when),
        syncs=(Sync("fence", on=f"tcgen05.{when}"),),
    )


@instruction(TARGETS)
def tcgen05_commit(barrier: Barrier | Tensor, multicast: Scalar | None = None, *, cta_group: int = 1) -> Form:
    """Arrive once on an mbarrier when all of this thread's earlier MMAs and copies are over.

    With the mask `multicast`, it arrives on that barrier in each of those blocks of the cluster.
    """
    group = group_of(cta_group)
    operands: dict[str, Register | Memory] = {"barrier": own_barrier(barrier, "atomic", "release", "cluster", QUEUE)}
    if multicast is not None:
        require_between("multicast", constant_of(multicast), 1, 0xFFFF)
        operands["multicast"] = Register(multicast, u16)

    def model(machine: Machine, barrier: Cells, multicast: Array | None = None) -> None:
        machine.tensor_memory.fence("before_thread_sync")
        rows, _, barriers = receivers(machine, barrier, barrier, multicast)
        signal(machine.among(rows), barriers, 1, 0)

    tail = ".b64 [$barrier]" if multicast is None else ".multicast::cluster.b64 [$barrier], $multicast"
    return Form(
        f"tcgen05.commit.cta_group::{group}.mbarrier::arrive::one.shared::cluster{tail};",
        operands,
        model=model,
        syncs=(Sync("arrive", "cluster", "release", "barrier"),),
        cta_group=group,
        needs_cluster=multicast is not None,
        highest_rank=(constant_of(multicast) or 1).bit_length() - 1,
    )


@instruction(TARGETS)
def tcgen05_cp(address: Tensor | Scalar, src: Scalar, *, shape: str, cta_group: int | None = None) -> Form:
    """One thread starts copying the K-major matrix that the descriptor `src` describes into all 128 lanes.

    `shape` is rows by bits: "128x256b" or "128x128b"; or, with rows that repeat in the four quarters of the lanes,
    "64x128b.warpx2::02_13", "64x128b.warpx2::01_23" or "32x128b.warpx4". In a pair, each block copies its own matrix.
    It ends at a commit, and this thread's later MMAs wait for it.
    """
    require_one_of("shape", shape, COPY_SHAPES)
    nbytes, rows = COPY_SHAPES[shape]
    group = group_of(cta_group, address)

    def model(machine: Machine, address: Array, src: Array) -> None:
        for half in halves(group):
            matrices = from_shared(machine, "src", src, int(rows.max()) + 1, nbytes, 0, half).view(np.uint32)
            for row, start in enumerate(address.tolist()):
                area = Area("cp", np.arange(LANES) + (start >> 16), start & 0xFFFF, nbytes // 4, half)
                machine.tensor_memory.write(row, area, matrices[row, rows])

    return Form(
        f"tcgen05.cp.cta_group::{group}.{shape} [$address], $src;",
        {"address": address_operand("address", address), "src": descriptor_operand("src", src)},
        model=model,
        cta_group=group,
    )
