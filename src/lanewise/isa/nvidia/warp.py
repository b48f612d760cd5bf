"""Shuffles, votes and reductions: the lanes of a warp exchange registers. They order no memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.arithmetic import bits_of
from lanewise.ir.nodes import Array
from lanewise.ir.types import bool_, f32, i32, u32
from lanewise.isa.machine import Machine
from lanewise.isa.nvidia.barriers import FULL_WARP
from lanewise.isa.record import Form, Register, instruction, require, require_one_of

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar

__all__ = ["elect_sync", "match_sync", "redux_sync", "shfl_sync", "vote_sync"]

_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


@instruction()
def shfl_sync(value: Scalar, lane: Scalar, *, mode: str = "idx", width: int = 32, members: Scalar = FULL_WARP) -> Form:
    """A 32-bit `value` as another lane holds it, within segments of `width` lanes.

    The source is `lane` itself ("idx"), or the caller's lane minus it ("up"), plus it ("down") or xor it ("bfly").
    Where that is past the segment, the caller gets its own value.
    """
    require_one_of("mode", mode, ("idx", "up", "down", "bfly"))
    require_one_of("width", width, (1, 2, 4, 8, 16, 32))
    dtype = getattr(value, "dtype", None)
    require(dtype in (i32, u32, f32), f"value must be i32, u32 or f32; found {value!r}", "lw.shuffle takes any type")
    assert dtype is not None
    for name, operand in (("lane", lane), ("members", members)):
        require(not getattr(operand, "length", 0), f"{name} must be a scalar; found {operand!r}")

    def model(machine: Machine, value: Array, lane: Array, members: Array) -> Array:
        own = machine.lane
        step = (lane & 31).astype(np.int32)
        first = own & -width
        if mode == "idx":
            source = first | step & (width - 1)
        elif mode == "up":
            source = np.where(own - step >= first, own - step, own)
        else:
            source = own + step if mode == "down" else own ^ step
            source = np.where(source < first + width, source, own)
        return machine.exchange(value, source, members)

    clamp = (32 - width) << 8 | (0 if mode == "up" else 31)
    return Form(
        f"shfl.sync.{mode}.b32 $out, $value, $lane, {clamp}, $members;",
        {"value": Register(value, dtype), "lane": Register(lane, u32), "members": Register(members, u32)},
        {"out": dtype},
        model,
        members="members",
        elementwise=True,
    )


@instruction()
def vote_sync(flag: Scalar, *, mode: str = "ballot", members: Scalar = FULL_WARP) -> Form:
    """Whether `flag` holds in "any" or "all" of the members, or with "ballot" the u32 mask of those where it does."""
    require_one_of("mode", mode, ("ballot", "any", "all"))

    def model(machine: Machine, flag: Array, members: Array) -> Any:
        if mode == "all":
            return machine.ballot(~flag, members) == 0
        mask = machine.ballot(flag, members)
        return mask != 0 if mode == "any" else mask

    return Form(
        f"vote.sync.{mode}.{'b32' if mode == 'ballot' else 'pred'} $out, $flag, $members;",
        {"flag": Register(flag, bool_), "members": Register(members, u32)},
        {"out": u32 if mode == "ballot" else bool_},
        model,
        members="members",
    )


def _present(machine: Machine, members: Array) -> Array:
    """The mask of the members that are running."""
    return machine.ballot(np.ones(len(members), bool), members)


def _gather(machine: Machine, value: Array, members: Array) -> tuple[Array, Array]:
    """For each lane, the 32 values of its warp, and which of them take part. The others repeat its own."""
    taking_part = _present(machine, members)[:, None] >> np.arange(32, dtype=np.uint32) & 1 != 0
    sources = np.where(taking_part, np.arange(32), machine.lane[:, None])
    return np.stack([machine.exchange(value, source, members) for source in sources.T], axis=1), taking_part


@instruction("sm_90+")
def elect_sync(members: Scalar = FULL_WARP) -> Form:
    """True in one of the members, the same one each time. The simulator elects the lowest."""

    def model(machine: Machine, members: Array) -> Any:
        present = _present(machine, members)
        return present & -present == np.uint32(1) << machine.lane.astype(np.uint32)

    text = "elect.sync _|$elected, $members;"
    return Form(text, {"members": Register(members, u32)}, {"elected": bool_}, model, members="members")


@instruction()
def match_sync(value: Scalar, *, mode: str = "any", members: Scalar = FULL_WARP) -> Form:
    """The u32 mask of the members whose 32- or 64-bit `value` has the same bits; with "all", 0 unless all do."""
    require_one_of("mode", mode, ("any", "all"))
    dtype: Any = getattr(value, "dtype", None)
    require(getattr(dtype, "bits", 0) in (32, 64), f"value must be of a 32- or 64-bit type; found {value!r}")

    def model(machine: Machine, value: Array, members: Array) -> Any:
        values, taking_part = _gather(machine, bits_of(value), members)
        same = values == bits_of(value)[:, None]
        if mode == "all":
            same = same.all(axis=1, keepdims=True)
        return np.packbits(same & taking_part, axis=1, bitorder="little").view(np.uint32)[:, 0]

    return Form(
        f"match.{mode}.sync.b{dtype.bits} $out, $value, $members;",
        {"value": Register(value, dtype), "members": Register(members, u32)},
        {"out": u32},
        model,
        members="members",
    )


@instruction("sm_80+")
def redux_sync(value: Scalar, *, op: str, members: Scalar = FULL_WARP) -> Form:
    """Reduce an i32 or u32 over the members by "add", which wraps, "min", "max", "and", "or" or "xor"."""
    require_one_of("op", op, _REDUCTIONS)
    dtype: Any = getattr(value, "dtype", None)
    require(dtype in (i32, u32), f"value must be i32 or u32; found {value!r}")

    def model(machine: Machine, value: Array, members: Array) -> Any:
        values, taking_part = _gather(machine, value, members)
        if op in ("add", "xor"):  # the others are not changed by a repeated value
            values = np.where(taking_part, values, 0)
        return _REDUCTIONS[op].reduce(values, axis=1, dtype=value.dtype)

    kind = "b" if op in ("and", "or", "xor") else "s" if dtype is i32 else "u"
    return Form(
        f"redux.sync.{op}.{kind}32 $out, $value, $members;",
        {"value": Register(value, dtype), "members": Register(members, u32)},
        {"out": dtype},
        model,
        members="members",
    )
