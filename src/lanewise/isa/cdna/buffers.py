"""Global memory through buffer resources, whose range the hardware checks, and loads that go straight to LDS."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.targets import CDNA
from lanewise.ir.types import bool_, i32, u8, u32, u64
from lanewise.isa.cdna.lanes import require_uniform
from lanewise.isa.cdna.record import IN_ORDER, WAVE, cpp, instruction
from lanewise.isa.machine import Cells, Machine
from lanewise.isa.operands import aligned_operand
from lanewise.isa.record import (
    Access,
    Form,
    Memory,
    Register,
    Sync,
    constant_of,
    require,
    require_between,
    require_one_of,
    space_of,
)

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar
    from lanewise.frontend.tensors.tensor import Tensor

__all__ = ["buffer_load", "buffer_load_lds", "buffer_store", "global_load_lds", "s_waitcnt"]

QUEUE = "vmcnt"
_WORD = 4
# A raw buffer: no stride, a length in bytes, and a last word that names 32-bit elements.
_RESOURCE = "__builtin_amdgcn_make_buffer_rsrc((void*)$buffer, 0, $extent, 0x27000)"
# Clang would move a constant term into the instruction, and the hardware fails the rest if that is negative.
_OFFSET = "opaque($offset)"
_COMMIT = (Sync("commit", on=QUEUE),)


def _buffer(buffer: Any, offset: Any, kind: Any, completion: str | None = None) -> dict[str, Register | Memory]:
    space_of("buffer", buffer, ("global",))
    is_run = buffer.ndim == 1 and not buffer._limits and constant_of(buffer.strides[0]) == 1
    fix = "slice the array, since a window from .tile may overhang it"
    require(
        is_run and len(buffer._modes[0]) == 1, f"buffer must be one axis of adjacent elements; found {buffer!r}", fix
    )
    require(buffer.dtype is not bool_, "buffer cannot be of type bool_", "view it as u8")
    is_integer = isinstance(offset, int) or getattr(getattr(offset, "dtype", None), "is_integer", False)
    require(is_integer, f"offset must be an integer number of bytes; found {offset!r}")
    if isinstance(offset, int):
        require_between("offset", offset, i32.lowest, u32.highest)
    else:
        require(offset.dtype.bits <= 32, f"offset has at most 32 bits; found {offset!r}", "convert it with lw.i32")
    return {
        "buffer": Memory(buffer, Access(kind, "global", completion=completion)),
        "extent": Register(u32(u64(buffer.shape[0]) * buffer.dtype.itemsize, saturate=True), u32),
        "offset": Register(u32(offset), u32),
    }


def _in_range(machine: Machine, buffer: Cells, extent: Array, offset: Array, nbytes: int) -> tuple[Cells, Array]:
    """The words of each lane's access that are in range, and which those are."""
    unit = min(nbytes, _WORD)
    places = offset[:, None].astype(np.int64) + np.arange(0, nbytes, unit)
    if (wraps := places[:, -1] > u32.highest).any():
        machine.among(wraps).report("out-of-bounds", "this access starts before the buffer and reaches into it")
    starts_inside = places < extent[:, None]
    inside = places + unit <= extent[:, None]
    if (askew := starts_inside.any(axis=1) & ((buffer.address + places[:, 0]) % unit != 0)).any():
        machine.among(askew).report("misaligned", f"this access must start at a multiple of {unit} bytes")
    if (is_cut := (starts_inside != inside).any(axis=1)).any():
        message = f"the buffer ends inside a {unit}-byte word of this access, and the hardware checks whole words"
        machine.among(is_cut).report("misaligned", message)
    return buffer.runs(places, unit, inside), inside


def _fetch(machine: Machine, buffer: Cells, extent: Array, offset: Array, nbytes: int) -> Array:
    cells, inside = _in_range(machine, buffer, extent, offset, nbytes)
    octets = np.zeros((*inside.shape, min(nbytes, _WORD)), np.uint8)
    if inside.any():
        octets[inside] = cells.read(u8)
    return octets.reshape(len(inside), nbytes)


def _width(buffer: Any, count: Any) -> int:
    require(isinstance(count, int), f"count must be known while compiling; found {count!r}")
    nbytes: int = max(count, 1) * buffer.dtype.itemsize
    require(count >= 0 and nbytes in (1, 2, 4, 8, 12, 16), f"an access is 1, 2, 4, 8, 12 or 16 bytes; found {nbytes}")
    return nbytes


@instruction()
def buffer_load(buffer: Tensor, offset: Scalar, count: int | None = None) -> Form:
    """The element `offset` bytes into `buffer`, or a vector of `count`: 1, 2, 4, 8, 12 or 16 bytes.

    `buffer` is one axis of adjacent elements in global memory, of which the first 4 GiB count. It is fastest if it is
    the same in all lanes. Each 4-byte word is checked by itself, and one outside the buffer is 0. An access of 4 bytes
    or more starts at a multiple of 4, the buffer may not end inside one of its words, and a negative `offset` must
    leave all of it outside.
    """
    operands = _buffer(buffer, offset, "read")
    length = 0 if count is None else count
    dtype = buffer.dtype
    nbytes = _width(buffer, length)

    def model(machine: Machine, buffer: Cells, extent: Array, offset: Array) -> Array:
        values: Array = _fetch(machine, buffer, extent, offset, nbytes).view(dtype.numpy)
        return values if length else values[:, 0]

    text = f"__builtin_amdgcn_raw_buffer_load_b{8 * nbytes}({_RESOURCE}, {_OFFSET}, 0, 0)"
    return cpp(text, operands, {"value": (dtype, length)}, model)


@instruction()
def buffer_store(buffer: Tensor, offset: Scalar, value: Scalar) -> Form:
    """Write a scalar or vector of the buffer's type, as `buffer_load` reads one. Words outside it are dropped."""
    operands = _buffer(buffer, offset, "write")
    length = getattr(value, "length", 0)
    nbytes = _width(buffer, length)

    def model(machine: Machine, buffer: Cells, extent: Array, offset: Array, value: Array) -> None:
        cells, inside = _in_range(machine, buffer, extent, offset, nbytes)
        if inside.any():
            cells.write(np.ascontiguousarray(value).view(np.uint8).reshape(*inside.shape, -1)[inside])

    kind = f"Wide<u32, {nbytes // _WORD}>" if nbytes > _WORD else f"u{8 * nbytes}"
    text = f"__builtin_amdgcn_raw_buffer_store_b{8 * nbytes}(bits<{kind}>($value), {_RESOURCE}, {_OFFSET}, 0, 0);"
    return cpp(text, operands | {"value": Register(value, buffer.dtype, length)}, model=model)


def _lds(dst: Any, size: int) -> Memory:
    require_one_of("size", size, (4, 16))
    space_of("dst", dst, ("shared",))
    fix = "the wave writes one plain run; to swizzle it, pass dst.unswizzled() and permute what the lanes read"
    require(dst._swizzling is None, f"dst cannot be swizzled; found {dst!r}", fix)
    if dst.ndim:
        require(constant_of(dst.strides[-1]) == 1, f"dst must have a last axis of adjacent elements; found {dst!r}")
    return aligned_operand("dst", dst, Access("write", "shared", align=size, completion=QUEUE))


def _land(machine: Machine, dst: Cells, octets: Array) -> None:
    require_uniform(machine, "dst", dst.address)
    size = octets.shape[1]
    dst.runs(machine.lane[:, None] * size, size).write(octets)
    machine.commit(QUEUE)


def _to_lds(call: str, operands: dict[str, Register | Memory], model: Any, size: int) -> Form:
    """The compiler must keep these in order, since they are counted."""
    targets = CDNA if size == _WORD else "gfx950"
    return cpp(f"{call}; {IN_ORDER}", operands, model=model, syncs=_COMMIT, together=WAVE, targets=targets)


@instruction()
def buffer_load_lds(dst: Tensor, buffer: Tensor, offset: Scalar, size: int) -> Form:
    """As `global_load_lds`, with each lane's bytes found as `buffer_load` finds them. Zeros land for those outside."""
    operands = {"dst": _lds(dst, size), **_buffer(buffer, offset, "read", QUEUE)}

    def model(machine: Machine, dst: Cells, buffer: Cells, extent: Array, offset: Array) -> None:
        _land(machine, dst, _fetch(machine, buffer, extent, offset, size))

    call = f"__builtin_amdgcn_raw_ptr_buffer_load_lds({_RESOURCE}, (LDS void*)$dst, {size}, {_OFFSET}, 0, 0, 0)"
    return _to_lds(call, operands, model, size)


@instruction()
def global_load_lds(dst: Tensor, src: Tensor, size: int) -> Form:
    """The whole wave starts copying `size` bytes a lane to shared memory: 4, or on gfx950 also 16.

    `dst` is the same in all lanes, and lane `i` fills the `size` bytes from byte `i * size` of it. Only `src`, in
    global memory, is the lane's own. Wait with `s_waitcnt`; other waves then need a barrier too.
    """
    operands: dict[str, Register | Memory] = {
        "dst": _lds(dst, size),
        "src": aligned_operand("src", src, Access("read", "global", nbytes=size, align=_WORD, completion=QUEUE)),
    }
    call = f"__builtin_amdgcn_global_load_lds((GLOBAL void*)$src, (LDS void*)$dst, {size}, 0, 0)"
    return _to_lds(call, operands, lambda machine, dst, src: _land(machine, dst, src.read(u8)), size)


@instruction()
def s_waitcnt(*, vmcnt: int) -> Form:
    """The whole wave waits until at most the newest `vmcnt` of its loads to LDS, up to 63, are unfinished.

    The hardware counts the wave's other accesses to global memory too, which can only make it wait for more. The
    compiler adds the waits that those need.
    """
    require_between("vmcnt", vmcnt, 0, 63, constant=True)
    code = vmcnt & 15 | vmcnt >> 4 << 14 | 0xF70  # the other two counts are at their most
    return cpp(
        f"{IN_ORDER} __builtin_amdgcn_s_waitcnt({code:#x}); {IN_ORDER}",
        model=lambda machine: machine.drain(QUEUE, vmcnt),
        syncs=(Sync("drain", on=QUEUE, pending=vmcnt),),
        together=WAVE,
    )
