"""Where tcgen05 instructions find their data: in tensor memory, in a warp's registers, and through descriptors.

Tensor memory has 128 lanes of 512 columns of 32 bits, and an address is `lane << 16 | column`. The lane maps come
from the hardware's formulas, and not from layouts, so that each can check the other.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.targets import TENSOR_MEMORY
from lanewise.ir.types import u8, u32, u64
from lanewise.isa.boxes import RUN
from lanewise.isa.machine import Machine
from lanewise.isa.nvidia.matrices import run_offsets, start_addresses
from lanewise.isa.record import Access, Register, require

TARGETS = TENSOR_MEMORY
QUEUE = "tcgen05"  # of the MMAs and copies, which end at a commit
LANES = 128
COLUMNS = 512
WARP = 32
BAND = 16  # lanes, of which every instruction takes all or none
ALLOCATIONS = (32, 64, 128, 256, 512)
SWIZZLE_CODES = {None: 0, 128: 2, 64: 4, 32: 6}  # in bits 61 to 63 of a descriptor
_SPANS = {code: span for span, code in SWIZZLE_CODES.items()}
VERSION = 1 << 46

# Of loads and stores: a thread's registers and the columns of one repeat.
MOVE_SHAPES = {"32x32b": (1, 1), "16x256b": (4, 8), "16x128b": (2, 4), "16x64b": (1, 2), "16x32bx2": (1, 1)}
MOST_REGISTERS = 128
# Of copies: the bytes of a row, and the row that each lane gets.
_LANE = np.arange(LANES)
COPY_SHAPES = {
    "128x256b": (32, _LANE),
    "128x128b": (16, _LANE),
    "64x128b.warpx2::02_13": (16, _LANE % 64),
    "64x128b.warpx2::01_23": (16, _LANE // 64 * 32 + _LANE % 32),
    "32x128b.warpx4": (16, _LANE % 32),
}


@functools.cache
def fragment(shape: str, registers: int) -> tuple[Array, Array]:
    """The lane and the column of each [thread, register]. The second half of a 16x32bx2 has its own offset besides."""
    t, i = np.indices((WARP, registers))
    return {
        "32x32b": (t, i),
        "16x256b": (t // 4 + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * (t % 4) + i % 2),
        "16x128b": (t // 4 + 8 * (i % 2), 4 * (i // 2) + t % 4),
        "16x64b": (t // 4 + 8 * (t % 2), 2 * i + t // 2 % 2),
        "16x32bx2": (t % 16, i),
    }[shape]


def is_address(value: Any) -> bool:
    return getattr(value, "space", None) == "tensor" or (
        not hasattr(value, "space") and getattr(value, "dtype", None) is u32
    )


def address_operand(name: str, value: Any) -> Register:
    require(is_address(value), f"{name} must be a tensor in tensor memory, or a u32 address; found {value!r}")
    return Register(getattr(value, "address", value), u32)


def descriptor_operand(name: str, value: Any) -> Register:
    is_descriptor = isinstance(value, int) or getattr(value, "dtype", None) is u64
    require(is_descriptor and not hasattr(value, "space"), f"{name} must be a u64 descriptor; found {value!r}")
    return Register(
        value, u64, describes=Access("read", "shared", nbytes=0, align=RUN, completion=QUEUE, proxy="async")
    )


def group_of(cta_group: Any, *operands: Any) -> int:
    """By default, that of the allocation which a tensor among the operands lies in."""
    groups = {x.cta_group for x in operands if hasattr(x, "cta_group")}
    group = next(iter(groups), 1) if cta_group is None else cta_group
    require(isinstance(group, int) and group in (1, 2), f"cta_group must be 1 or 2; found {group!r}")
    require(groups <= {group}, f"cta_group is {group}, but the tensor memory was allocated with {3 - group}")
    return int(group)


def halves(cta_group: int) -> tuple[int | None, ...]:
    """The blocks that an instruction works in: its own, or the even and the odd one of its pair."""
    return (None,) if cta_group == 1 else (0, 1)


def from_shared(
    machine: Machine, name: str, descriptors: Array, rows: int, nbytes: int, turned: int, half: int | None
) -> Array:
    """Each thread's matrix, shaped [threads, rows, nbytes]. `turned` is the element size if it is MN-major, or 0."""
    own = descriptors.tolist()
    if any(x >> 46 & 7 != 1 or x >> 52 & 0x1FF or x >> 61 in (3, 5, 7) for x in own):
        message = f"{name} is no tcgen05 descriptor: bits 46 to 48 must hold 1, and the swizzle is in bits 61 to 63"
        machine.report("out-of-bounds", message)
    elif any(x >> 61 == 1 for x in own):
        machine.report("unchecked", "the swizzle with 32-byte atoms has no model")
    cells = machine.described(name, start_addresses(own))
    if half is not None:
        cells = cells.of_block(cells.block // 2 * 2 + half)
    offsets = [run_offsets(x, _SPANS.get(x >> 61), rows, nbytes, turned) for x in own]
    octets = cells.runs(np.array(offsets), RUN).read(u8)
    if turned:
        octets = octets.reshape(len(own), -1, rows, turned).swapaxes(1, 2)
    return np.ascontiguousarray(octets).reshape(len(own), rows, nbytes)
