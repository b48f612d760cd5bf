"""The shared memory of the other blocks of a cluster."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lanewise.ir.nodes import Array
from lanewise.ir.types import POINTERS, i32, u32
from lanewise.isa.atomics import REDUCTIONS, UPDATES, update_name
from lanewise.isa.machine import Cells, Machine
from lanewise.isa.nvidia.mbarrier import barrier_operand, signal
from lanewise.isa.operands import aligned_operand
from lanewise.isa.record import (
    Access,
    Form,
    Memory,
    Register,
    Sync,
    instruction,
    require,
    require_one_of,
    space_of,
)

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar
    from lanewise.frontend.tensors.tensor import Tensor
    from lanewise.tiles.pipelines import Barrier

__all__ = ["mapa", "red_async", "st_async"]


@instruction("sm_90+")
def mapa(tensor: Tensor, rank: Scalar) -> Form:
    """The same shared tensor in block `rank` of the cluster. That block must be running while it is used.

    The result can be indexed, and given to `ld`, `st`, `atom`, `red` and the mbarrier instructions that do not wait.
    """
    return Form(
        "mapa.shared::cluster.u32 $remote, $tensor, $rank;",
        {"tensor": Memory(tensor, Access("none", "shared")), "rank": Register(rank, u32)},
        {"remote": POINTERS["cluster"]},
        lambda machine, tensor, rank: tensor.in_block(rank),
    )


def _counted(name: str, tail: str, dst: Memory, value: Register, barrier: Any, land: Callable[..., Any]) -> Form:
    """An access whose bytes count on an mbarrier. That publishes the access, but no earlier one of the thread."""

    def model(machine: Machine, dst: Cells, value: Array, barrier: Cells) -> None:
        if (apart := dst.block != barrier.block).any():
            machine.among(apart).report("barrier", "the barrier must be in the same block as the destination")
        land(dst, value)
        signal(machine, barrier, 0, -nbytes)

    nbytes = dst.access.nbytes
    return Form(
        f"{name}.shared::cluster.mbarrier::complete_tx::bytes.{tail} [$dst], $value, [$barrier];",
        {"dst": dst, "value": value, "barrier": barrier_operand(barrier, "release", "cluster")},
        model=model,
        needs_cluster=True,
        syncs=(Sync("arrive", "cluster", "release", "barrier"),),
    )


@instruction("sm_90+")
def st_async(dst: Tensor, value: Scalar, barrier: Barrier | Tensor) -> Form:
    """Store 4, 8 or 16 bytes into a block of the cluster, and count them on an mbarrier of that same block."""
    dtype = getattr(value, "dtype", None)
    length = getattr(value, "length", 0)
    require(dtype is not None and dtype.bits in (32, 64), f"value must be of a 32- or 64-bit type; found {value!r}")
    assert dtype is not None
    require(dtype is getattr(dst, "dtype", dtype), f"value is {value!r}, which is not the type of {dst!r}")
    nbytes = dtype.itemsize * max(length, 1)
    require(nbytes in (4, 8, 16), f"value must be 4, 8 or 16 bytes; found {nbytes}")
    shape = f"v{length}.b{dtype.bits}" if length > 1 else f"b{dtype.bits}"
    memory = aligned_operand("dst", dst, Access("write", "cluster", nbytes=nbytes, align=nbytes, completion="mbarrier"))
    return _counted("st.async.weak", shape, memory, Register(value, dtype, length), barrier, lambda at, x: at.write(x))


@instruction("sm_90+")
def red_async(dst: Tensor, value: Scalar, barrier: Barrier | Tensor, *, op: str) -> Form:
    """As `red` on an integer in another block, and count its bytes on an mbarrier of that same block.

    64-bit integers have only "add".
    """
    require_one_of("op", op, REDUCTIONS)
    space_of("dst", dst, ("cluster",))
    dtypes, combine = UPDATES[op]
    dtype = dst.dtype
    size = dst.dtype.itemsize
    require_one_of("the type of dst", dtype, [x for x in dtypes if x in (i32, u32) or (x.is_integer and op == "add")])
    return _counted(
        "red.async.relaxed.cluster",
        update_name(op, dtype),
        aligned_operand(
            "dst",
            dst,
            Access(
                "atomic", "cluster", nbytes=size, align=size, order="relaxed", scope="cluster", completion="mbarrier"
            ),
        ),
        Register(value, dtype),
        barrier,
        lambda at, x: at.update(dtype, combine, x),
    )
