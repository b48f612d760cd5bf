"""Tensor maps that a kernel changes. A *descriptor* is a tensor that holds the 128 bytes of one.

TMA reads descriptors through a proxy and a cache of their own. So a change needs a release in the thread that made it,
and then an acquire in each block that copies through it.

The hardware's encoding is not published. The models use `_FIELDS`, which only they can read.
"""

from __future__ import annotations

import zlib
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.targets import TENSOR_MEMORY
from lanewise.ir.types import u8, u32, u64
from lanewise.isa.boxes import RUN, Geometry, MapType
from lanewise.isa.machine import Cells, Machine
from lanewise.isa.operands import aligned_operand
from lanewise.isa.record import (
    Access,
    Form,
    Memory,
    Register,
    Sync,
    instruction,
    require,
    require_between,
    require_one_of,
    space_of,
)

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar
    from lanewise.frontend.tensors.tensor import Tensor
    from lanewise.frontend.tensors.tensor_map import MappedArray

__all__ = ["fence_proxy_tensormap", "tensormap_copy", "tensormap_cp_fenceproxy", "tensormap_replace"]

DESCRIPTOR_BYTES = 128
PROXY = "tensormap"
_MOST_AXES = 5
_SCOPES = ("gpu", "sys")
_SPACES = {"global": "global", "shared": "shared::cta"}
# Axes are innermost first, and the innermost has no stride.
_FIELDS = np.dtype(
    {
        "names": ["settings", "global_address", "global_stride", "global_dim"],
        "formats": ["<u8", "<u8", ("<u8", _MOST_AXES - 1), ("<u4", _MOST_AXES)],
        "itemsize": DESCRIPTOR_BYTES,
    }
)
_RELEASE = Sync("fence", "gpu", "release", PROXY)


def _settings(kind: MapType) -> int:
    return zlib.crc32(repr(kind.piece).encode())


def descriptor_operand(name: str, tensor: Tensor, access: Access, spaces: tuple[str, ...] = ("global",)) -> Memory:
    """`access` gives the kind of access, the proxy and the completion."""
    space = space_of(name, tensor, spaces)
    fix = "pass a row of an array from lw.descriptors"
    require(tensor.ndim == 1, f"{name} must be one run of {DESCRIPTOR_BYTES} bytes; found {tensor!r}", fix)
    is_short = isinstance(tensor.nbytes, int) and tensor.nbytes < DESCRIPTOR_BYTES
    require(not is_short, f"{name} must have {DESCRIPTOR_BYTES} bytes; found {tensor!r}", fix)
    whole = replace(access, space=space, nbytes=DESCRIPTOR_BYTES, align=DESCRIPTOR_BYTES)
    return replace(aligned_operand(name, tensor, whole), buffer_align=DESCRIPTOR_BYTES)


def geometry_in(machine: Machine, descriptor: Cells, array: Cells, kind: MapType, is_stored: bool) -> Geometry:
    """What a copy finds in its descriptor. Where the hardware could not use that, the array is empty."""
    fields = descriptor.read(u8).view(_FIELDS)[:, 0]
    rank = len(kind.box)
    itemsize = kind.dtype.itemsize
    align = max(kind.interleave or 0, RUN)
    address = fields["global_address"].astype(np.int64)
    extents = fields["global_dim"][:, :rank].astype(np.int64)
    extents[:, 0] *= kind.unit
    outer_strides = fields["global_stride"][:, : rank - 1].astype(np.int64)
    is_usable = np.ones(len(fields), bool)
    for finding, is_wrong, problem in (
        ("uninitialized", fields["settings"] != _settings(kind), "holds no tensor map with this type, box and swizzle"),
        ("out-of-bounds", ((extents < 1) | (extents > 2**31)).any(axis=1), "has an extent outside 1 to 2^31"),
        ("out-of-bounds", (outer_strides >> 40 != 0).any(axis=1), "has a stride outside 0 to 2^40 bytes"),
        ("misaligned", address % align != 0, f"has an address that is no multiple of {align} bytes"),
        ("misaligned", (outer_strides % align).any(axis=1), f"has a stride that is no multiple of {align} bytes"),
        (
            "misaligned",
            is_stored & (extents[:, 0] * itemsize % RUN != 0),
            f"is for a store, but its rows end inside {RUN} bytes",
        ),
    ):
        if (is_wrong & is_usable).any():
            machine.among(is_wrong & is_usable).report(finding, f"the descriptor {problem}")
            is_usable &= ~is_wrong
    strides = np.insert(outer_strides, 0, itemsize, axis=1)
    return Geometry(address - array.address, extents[:, ::-1] * is_usable[:, None], strides[:, ::-1])


@instruction("sm_90+")
def tensormap_copy(descriptor: Tensor, tensor_map: MappedArray) -> Form:
    """Write a `lw.TensorMap` argument to `descriptor`: 128 bytes of global or shared memory, aligned to 128.

    PTX has no one instruction for this. It is eight loads and stores.
    """
    target = descriptor_operand("descriptor", descriptor, Access("write", ""), tuple(_SPACES))
    is_argument = getattr(tensor_map, "_descriptor", descriptor) is None
    require(is_argument, f"tensor_map must be a lw.TensorMap argument; found {tensor_map!r}")
    kind = tensor_map._type

    def model(machine: Machine, descriptor: Cells, tensor_map: Cells) -> None:
        extents, strides = tensor_map.geometry
        rank = len(kind.box)
        fields = np.zeros(len(extents), _FIELDS)
        fields["settings"] = _settings(kind)
        fields["global_address"] = tensor_map.address
        fields["global_dim"][:, :rank] = extents[:, ::-1]
        fields["global_dim"][:, 0] //= kind.unit
        fields["global_stride"][:, : rank - 1] = np.where(extents == 1, 0, strides)[:, :-1][:, ::-1]
        descriptor.write(fields.view(np.uint8).reshape(-1, DESCRIPTOR_BYTES))

    parts = {offset: f"{{w{offset // 8}, w{offset // 8 + 1}}}" for offset in range(0, DESCRIPTOR_BYTES, 16)}
    loads = " ".join(f"ld.v2.b64 {words}, [$tensor_map + {offset}];" for offset, words in parts.items())
    store = f"st.{target.access.space}.v2.b64"
    stores = " ".join(f"{store} [$descriptor + {offset}], {words};" for offset, words in parts.items())
    operands: dict[str, Register | Memory] = {
        "descriptor": target,
        "tensor_map": Memory(tensor_map, Access("none", "tensor_map")),
    }
    return Form(f"{{ .reg .b64 w<16>; {loads} {stores} }}", operands, model=model)


@instruction(f"sm_90a {TENSOR_MEMORY}")
def tensormap_replace(descriptor: Tensor, value: Scalar, *, field: str, axis: int | None = None) -> Form:
    """Change one `field` of a descriptor in global or shared memory. `axis` counts from the innermost.

    "global_address" takes a u64 such as `t.address`, and no axis. "global_dim" is an extent. "global_stride" is in
    bytes, and its axis 0 is the second innermost. The other fields stay, since code is specialised on them.
    """
    require_one_of("field", field, ("global_address", "global_dim", "global_stride"))
    if field == "global_address":
        require(axis is None, "an address has no axis")
    else:
        require_between("axis", axis, 0, _FIELDS[field].shape[0] - 1, constant=True)
    target = descriptor_operand("descriptor", descriptor, Access("modify", ""), tuple(_SPACES))
    dtype = u32 if field == "global_dim" else u64

    def model(machine: Machine, descriptor: Cells, value: Array) -> None:
        octets = descriptor.read(u8)
        octets.view(_FIELDS)[field].reshape(len(octets), -1)[:, axis or 0] = value
        descriptor.write(octets)

    opcode = f"tensormap.replace.tile.{field}.{_SPACES[target.access.space]}.b1024.b{dtype.bits}"
    ordinal = "" if axis is None else f"{axis:d}, "
    operands: dict[str, Register | Memory] = {"descriptor": target, "value": Register(value, dtype)}
    return Form(f"{opcode} [$descriptor], {ordinal}$value;", operands, model=model)


@instruction("sm_90+")
def tensormap_cp_fenceproxy(dst: Tensor, src: Tensor, *, scope: str = "gpu") -> Form:
    """A whole warp copies a descriptor from shared to global memory, and releases it. `scope` is "gpu" or "sys".

    The warp must sync after one of its lanes has changed `src`.
    """
    require_one_of("scope", scope, _SCOPES)

    def model(machine: Machine, dst: Cells, src: Cells) -> None:
        is_first = machine.lane == 0
        dst.among(is_first).write(src.read(u8)[is_first])
        machine.arrive("warp")

    opcode = f"tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.{scope}.sync.aligned"
    return Form(
        f"{opcode} [$dst], [$src], {DESCRIPTOR_BYTES};",
        {
            "dst": descriptor_operand("dst", dst, Access("write", "")),
            "src": descriptor_operand("src", src, Access("read", ""), ("shared",)),
        },
        model=model,
        until=lambda machine, dst, src: machine.all_arrived("warp"),
        syncs=(_RELEASE, Sync("arrive", "warp", "release", "warp"), Sync("wait", "warp", "acquire", "warp")),
        together=32,
    )


@instruction("sm_90+")
def fence_proxy_tensormap(descriptor: Tensor | None = None, *, order: str, scope: str = "gpu") -> Form:
    """With `order="release"`, publish the descriptors that this thread has written. With "acquire", take up one.

    A block needs an acquire before it copies through a descriptor, even one from an earlier launch, and again after
    each change. One thread's serves those that then sync with it. `scope` is "gpu" or "sys".
    """
    require_one_of("order", order, ("release", "acquire"))
    require_one_of("scope", scope, _SCOPES)
    opcode = f"fence.proxy.tensormap::generic.{order}.{scope}"
    require((descriptor is None) == (order == "release"), "an acquire names its descriptor, and a release names none")
    if descriptor is None:
        return Form(f"{opcode};", syncs=(_RELEASE,))

    def model(machine: Machine, descriptor: Cells) -> None:
        descriptor.read(u8)

    operand = descriptor_operand("descriptor", descriptor, Access("read", "", proxy="tensormap"))
    syncs = (Sync("fence", scope, "acquire", PROXY),)
    return Form(f"{opcode} [$descriptor], {DESCRIPTOR_BYTES};", {"descriptor": operand}, model=model, syncs=syncs)
