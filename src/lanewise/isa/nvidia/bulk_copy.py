"""`cp.async.bulk`: one thread copies a run of bytes, and the copy counts them on an mbarrier or joins a commit group.

These copies go through the async proxy. Ordinary accesses that came first need `fence_proxy_async` before them.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import DType, u8, u32
from lanewise.isa.boxes import RUN
from lanewise.isa.machine import Cells, Machine
from lanewise.isa.nvidia.bulk_operands import (
    COMBINE,
    ON_BARRIER,
    QUEUE,
    bulk_access,
    receivers,
    require_no_barrier,
    require_reducible,
    with_barrier,
    with_hint,
)
from lanewise.isa.nvidia.mbarrier import signal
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
    space_of,
)

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar
    from lanewise.frontend.tensors.tensor import Tensor
    from lanewise.tiles.pipelines import Barrier

__all__ = [
    "cp_async_bulk",
    "cp_async_bulk_commit_group",
    "cp_async_bulk_prefetch",
    "cp_async_bulk_wait_group",
    "cp_reduce_async_bulk",
]

_SOURCES = {"shared": "global", "global": "shared", "cluster": "global shared"}  # of each kind of destination


def _bad_size(size: int) -> str:
    return f"size must be a multiple of {RUN} bytes; found {size}"


def _known_size(size: Any) -> int:
    """Or 0 if it is a run-time value."""
    known = constant_of(size) or 0
    require(known >= 0 and known % RUN == 0, _bad_size(known))
    return known


def _check_size(machine: Machine, size: Array) -> None:
    if (wrong := size % RUN != 0).any():
        machine.among(wrong).report("misaligned", _bad_size(size[wrong][0]))


def _by_size(size: Array, itemsize: int) -> Iterator[tuple[Array, int]]:
    whole = size - size % itemsize
    for nbytes in np.unique(whole[whole > 0]).tolist():
        yield np.flatnonzero(whole == nbytes), nbytes


def _whole(cells: Cells, nbytes: int) -> Cells:
    return cells.runs(np.zeros((1, 1), np.int64), nbytes)


def _copy(opcode: str, dst: Any, src: Any, size: Any, barrier: Any, multicast: Any, op: str = "") -> Form:
    """`opcode` has a place for the two spaces and the way of completing."""
    to = space_of("dst", dst, _SOURCES)
    source = space_of("src", src, _SOURCES[to].split())
    dtype = dst.dtype if op else u8
    between_blocks = source == "shared" and to == "cluster"

    def model(
        machine: Machine, dst: Cells, src: Cells, size: Array, barrier: Cells | None = None, **operands: Array
    ) -> None:
        _check_size(machine, size)
        if between_blocks and (own := dst.block == src.block).any():
            machine.among(own).report("out-of-bounds", "a copy from shared memory must go to another block's")
        for rows, nbytes in _by_size(size, dtype.itemsize):
            some = machine.among(rows)
            places = dst.among(rows)
            counter = None
            landing = slice(None)
            values = _whole(src.among(rows), nbytes).read(dtype)
            if barrier is not None:
                masks = operands["multicast"][rows] if "multicast" in operands else None
                landing, places, counter = receivers(some, places, barrier.among(rows), masks)
            if not len(values := values[landing]):
                continue
            if op:
                _whole(places, nbytes).update(dtype, COMBINE[op], values)
            else:
                _whole(places, nbytes).write(values)
            if counter is not None:
                signal(some.among(landing), counter, 0, -nbytes)

    nbytes = _known_size(size)
    counted = to != "global"
    operands: dict[str, Register | Memory] = {
        "dst": Memory(dst, bulk_access("atomic" if op else "write", to, nbytes, RUN, counted), RUN),
        "src": Memory(src, bulk_access("read", source, nbytes, RUN, counted), RUN),
        "size": Register(size, u32),
    }
    spell = {"global": "global", "shared": "shared::cta", "cluster": "shared::cluster"}
    route = f"{spell[to if multicast is None else 'cluster']}.{spell[source]}.{ON_BARRIER if counted else 'bulk_group'}"
    form = Form(f"{opcode.format(route)} [$dst], [$src], $size;", operands, model=model)
    if counted:
        return with_barrier(form, barrier, multicast)
    require_no_barrier(barrier, multicast)
    return form


def _hinted(form: Form, cache_hint: Any) -> Form:
    is_global = any(access.space == "global" for access in form.accesses.values())
    require(cache_hint is None or is_global, "cache_hint is for copies to or from global memory")
    return with_hint(form, cache_hint)


@instruction("sm_90+")
def cp_async_bulk(
    dst: Tensor,
    src: Tensor,
    size: Scalar,
    barrier: Barrier | Tensor | None = None,
    multicast: Scalar | None = None,
    *,
    cache_hint: Scalar | str | None = None,
) -> Form:
    """Start copying `size` bytes: global to shared, shared to global, or shared to another block's (see `mapa`).

    The size and both addresses are multiples of 16. A copy into shared memory counts its bytes on `barrier`, in the
    block that it lands in; with the mask `multicast`, one from global memory lands in each of those blocks. A copy to
    global memory joins the thread's commit group. `cache_hint` is "evict_first", "evict_normal", "evict_last" or a u64.
    """
    require(multicast is None or getattr(src, "space", None) != "shared", "only global memory can be multicast")
    return _hinted(_copy("cp.async.bulk.{}", dst, src, size, barrier, multicast), cache_hint)


def _reduction_type(op: str, dtype: DType) -> str:
    if op in ("and", "or", "xor"):
        return f"b{dtype.bits}"
    if dtype.is_integer:
        return f"{'s' if dtype.kind == 'int' and op != 'add' else 'u'}{dtype.bits}"
    return f"noftz.{dtype}" if op == "add" and dtype.bits == 16 else dtype.name


@instruction("sm_90+")
def cp_reduce_async_bulk(
    dst: Tensor,
    src: Tensor,
    size: Scalar,
    barrier: Barrier | Tensor | None = None,
    *,
    op: str,
    cache_hint: Scalar | str | None = None,
) -> Form:
    """Like `cp_async_bulk` from shared memory, but each element is combined with that of `dst` atomically.

    `op` is "add", "min", "max", "inc", "dec", "and", "or" or "xor". Another block's shared memory takes only integers.
    """
    space = space_of("dst", dst, ("global", "cluster"))
    space_of("src", src, ("shared",))
    require(src.dtype is dst.dtype, f"src is {src!r}, which is not of the type of {dst!r}")
    require_reducible(op, dst.dtype, space)
    opcode = f"cp.reduce.async.bulk.{{}}.{op}.{_reduction_type(op, dst.dtype)}"
    return _hinted(_copy(opcode, dst, src, size, barrier, None, op), cache_hint)


@instruction("sm_90+")
def cp_async_bulk_prefetch(src: Tensor, size: Scalar, *, cache_hint: Scalar | str | None = None) -> Form:
    """Start bringing `size` bytes of global memory into the L2 cache. The size and address are multiples of 16."""

    def model(machine: Machine, src: Cells, size: Array, **operands: Array) -> None:
        _check_size(machine, size)
        src.check_alignment()

    operands: dict[str, Register | Memory] = {
        "src": Memory(src, Access("none", "global", nbytes=_known_size(size), align=RUN)),
        "size": Register(size, u32),
    }
    text = "cp.async.bulk.prefetch.L2.global [$src], $size;"
    return with_hint(Form(text, operands, model=model, volatile=True), cache_hint)


@instruction("sm_90+")
def cp_async_bulk_commit_group() -> Form:
    """Close a group of this thread's bulk copies to global memory."""
    return Form(
        "cp.async.bulk.commit_group;", model=lambda machine: machine.commit(QUEUE), syncs=(Sync("commit", on=QUEUE),)
    )


@instruction("sm_90+")
def cp_async_bulk_wait_group(pending: int, *, read: bool = False) -> Form:
    """Wait until at most the newest `pending` of this thread's groups are unfinished.

    With `read`, wait only until the others have read their sources, which may then be written again.
    """
    require_between("pending", pending, 0, 63, constant=True)
    require_one_of("read", read, (False, True))
    return Form(
        f"cp.async.bulk.wait_group{'.read' * read} {pending:d};",
        model=lambda machine: machine.drain(QUEUE, pending, read),
        syncs=(Sync("drain", on=QUEUE, pending=pending, reads_only=read),),
    )
