"""What the bulk copies have in common: cache hints, reductions, and completion on an mbarrier or in a commit group."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import DType, bf16, f16, f32, f64, i32, i64, u16, u32, u64
from lanewise.isa.atomics import REDUCTIONS, UPDATES
from lanewise.isa.machine import Cells, Machine
from lanewise.isa.nvidia.mbarrier import barrier_operand, cell_of
from lanewise.isa.record import (
    Access,
    Form,
    Register,
    Sync,
    constant_of,
    require,
    require_between,
    require_one_of,
    space_of,
)

QUEUE = "cp.async.bulk"
ON_BARRIER = "mbarrier::complete_tx::bytes"
CACHE_HINTS = {"evict_normal": 0x1000 << 48, "evict_first": 0x12F0 << 48, "evict_last": 0x14F0 << 48}

COMBINE = {op: UPDATES[op][1] for op in REDUCTIONS} | {"min": np.fmin, "max": np.fmax}  # which also take floats
_WORDS = (i32, u32)
_INTEGERS = (i32, u32, i64, u64)
# For each kind of destination, the types of "add", of "min" and "max", and of the bitwise operations.
_REDUCIBLE = {
    "global": ((*_INTEGERS, f16, bf16, f32, f64), (*_INTEGERS, f16, bf16), _INTEGERS),
    "cluster": (_INTEGERS, _WORDS, _WORDS),
    "tensor_map": ((*_WORDS, u64, f16, bf16, f32), (*_INTEGERS, f16, bf16), (*_WORDS, u64)),
}


def require_reducible(op: str, dtype: DType, space: str) -> None:
    require_one_of("op", op, COMBINE)
    sums, extremes, bitwise = _REDUCIBLE[space]
    allowed = {"add": sums, "min": extremes, "max": extremes, "inc": (u32,), "dec": (u32,)}.get(op, bitwise)
    require(dtype in allowed, f'op="{op}" into this destination takes {", ".join(map(str, allowed))}; found {dtype}')


def bulk_access(kind: Any, space: str, nbytes: int, align: int, has_barrier: bool) -> Access:
    order, scope = ("relaxed", "gpu") if kind == "atomic" else ("weak", "cta")
    return Access(
        kind,
        space,
        nbytes=nbytes,
        align=align,
        order=order,
        scope=scope,
        completion="mbarrier" if has_barrier else QUEUE,
        proxy="async",
    )


def _extended(form: Form, qualifier: str, name: str, operand: Register) -> Form:
    """With a qualifier at the end of the opcode, and its operand after the others."""
    opcode, operands = form.text.removesuffix(";").split(" ", 1)
    return replace(form, text=f"{opcode}.{qualifier} {operands}, ${name};", operands={**form.operands, name: operand})


def with_hint(form: Form, cache_hint: Any) -> Form:
    if cache_hint is None:
        return form
    if getattr(cache_hint, "dtype", None) is not u64:  # a policy that the author has made
        require_one_of("cache_hint", cache_hint, CACHE_HINTS)
        cache_hint = CACHE_HINTS[cache_hint]
    return _extended(form, "L2::cache_hint", "policy", Register(cache_hint, u64))


def with_barrier(form: Form, barrier: Any, multicast: Any) -> Form:
    """Finish a copy into shared memory: its text lacks the barrier, and its model takes `barrier` and `multicast`."""
    require(barrier is not None, "a copy into shared memory needs the barrier that counts its bytes")
    space = space_of(
        "barrier", cell_of(barrier), ("shared", "cluster") if form.cta_group else [form.accesses["dst"].space]
    )
    form = replace(
        form,
        text=f"{form.text.removesuffix(';')}, [$barrier];",
        operands={**form.operands, "barrier": barrier_operand(barrier, "release", "cluster")},
        syncs=(Sync("arrive", "cluster", "release", "barrier"),),
        needs_cluster=space == "cluster" or multicast is not None,
    )
    if multicast is None:
        return form
    require(space == "shared", "with multicast, dst and barrier are the block's own; the mask names the others")
    require_between("multicast", constant_of(multicast), 1, 0xFFFF)
    form = _extended(form, "multicast::cluster", "multicast", Register(multicast, u16))
    return replace(form, highest_rank=(constant_of(multicast) or 1).bit_length() - 1)


def require_no_barrier(barrier: Any, multicast: Any) -> None:
    fix = "complete it with nv.cp_async_bulk_commit_group and nv.cp_async_bulk_wait_group"
    require(barrier is None and multicast is None, "a copy to global memory takes no barrier and no multicast", fix)


def receivers(machine: Machine, dst: Cells, barrier: Cells, multicast: Array | None) -> tuple[Any, Cells, Cells]:
    """A row for each block that a copy lands in: the row that issues it, the destination and the barrier."""
    if multicast is None:
        if (dst.block != barrier.block).any():
            machine.report("barrier", "the barrier must be in the same block as the destination")
        return slice(None), dst, barrier
    size = machine.cluster_size
    if (wrong := (multicast == 0) | (multicast.astype(np.int32) >> size != 0)).any():
        message = f"the multicast mask {multicast[wrong][0]:#b} must name blocks of a cluster of {size}"
        machine.among(wrong).report("out-of-bounds", message)
    rows, ranks = np.nonzero(multicast[:, None] >> np.arange(size) & 1)
    return rows, dst.among(rows).of_block(ranks), barrier.among(rows).of_block(ranks)
