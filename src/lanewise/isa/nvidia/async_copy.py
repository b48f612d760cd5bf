"""`cp.async`: a thread copies up to 16 bytes from global to shared memory, and waits for them later."""

from __future__ import annotations

from typing import TYPE_CHECKING

from lanewise.ir.nodes import Array
from lanewise.ir.types import u8, u32
from lanewise.isa.loads import with_l2_hints
from lanewise.isa.machine import Cells, Machine
from lanewise.isa.nvidia.mbarrier import own_barrier, signal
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
    from lanewise.frontend.scalars.values import Scalar
    from lanewise.frontend.tensors.tensor import Tensor
    from lanewise.tiles.pipelines import Barrier

__all__ = ["cp_async", "cp_async_commit_group", "cp_async_mbarrier_arrive", "cp_async_wait_all", "cp_async_wait_group"]

QUEUE = "cp.async"


@instruction("sm_80+")
def cp_async(
    dst: Tensor,
    src: Tensor,
    size: int,
    src_size: Scalar | None = None,
    *,
    cache: str | None = None,
    cache_hint: str | None = None,
    prefetch: int | None = None,
) -> Form:
    """Start copying `size` bytes (4, 8 or 16). With `src_size`, only that many are read and the rest become zeros.

    `cache` is "cg" to bypass L1, the default for 16 bytes, or "ca". `cache_hint` and `prefetch` are as for `ld`.
    """
    require_one_of("size", size, (4, 8, 16))
    cache = ("cg" if size == 16 else "ca") if cache is None else cache
    require_one_of("cache", cache, ("ca", "cg"))
    require(cache == "ca" or size == 16, f'cache="cg" copies 16 bytes; found size {size}')
    operands: dict[str, Register | Memory] = {
        "dst": aligned_operand("dst", dst, Access("write", "shared", nbytes=size, align=size, completion=QUEUE)),
        "src": aligned_operand("src", src, Access("read", "global", nbytes=size, align=size, completion=QUEUE)),
    }
    if src_size is not None:
        require_between("src_size", constant_of(src_size), 0, size)
        operands["src_size"] = Register(src_size, u32)

    def model(machine: Machine, dst: Cells, src: Cells, src_size: Array | None = None) -> None:
        if src_size is not None and (src_size > size).any():
            machine.report("out-of-bounds", f"src_size is {src_size.max()}, more than the copy's {size} bytes")
        dst.write(src.read(u8, src_size))

    rest = f" [$dst], [$src], {size}{'' if src_size is None else ', $src_size'}"
    return Form(with_l2_hints(f"cp.async.{cache}.shared.global", rest, cache_hint, prefetch), operands, model=model)


@instruction("sm_80+")
def cp_async_commit_group() -> Form:
    """Close a group of this thread's copies."""
    return Form(
        "cp.async.commit_group;", model=lambda machine: machine.commit(QUEUE), syncs=(Sync("commit", on=QUEUE),)
    )


@instruction("sm_80+")
def cp_async_wait_group(pending: int) -> Form:
    """Wait until at most the newest `pending` of this thread's groups are unfinished."""
    require_between("pending", pending, 0, 63, constant=True)
    return Form(
        f"cp.async.wait_group {pending:d};",
        model=lambda machine: machine.drain(QUEUE, pending),
        syncs=(Sync("drain", on=QUEUE, pending=pending),),
    )


@instruction("sm_80+")
def cp_async_wait_all() -> Form:
    """Close a group, and wait for all of this thread's copies."""

    def model(machine: Machine) -> None:
        machine.commit(QUEUE)
        machine.drain(QUEUE, 0)

    return Form("cp.async.wait_all;", model=model, syncs=(Sync("commit", on=QUEUE), Sync("drain", on=QUEUE)))


@instruction("sm_80+")
def cp_async_mbarrier_arrive(barrier: Barrier | Tensor, *, noinc: bool = False) -> Form:
    """Keep the phase of the block's own mbarrier open until this thread's earlier copies are done.

    With `noinc` their end is one of the arrivals that the barrier was made for; without, it is an extra one. A wait on
    the barrier makes the copies visible, but none of this thread's other writes.
    """
    require_one_of("noinc", noinc, (False, True))

    def model(machine: Machine, barrier: Cells) -> None:
        machine.drain(QUEUE, -1)  # the group that is still open too
        signal(machine, barrier, int(noinc), 0)

    return Form(
        f"cp.async.mbarrier.arrive{'.noinc' * noinc}.shared.b64 [$barrier];",
        {"barrier": own_barrier(barrier, "atomic", "relaxed", queue=QUEUE)},
        model=model,
        syncs=(Sync("arrive", "cta", "relaxed", "barrier"),),
    )
