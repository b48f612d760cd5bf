"""The 64 lanes of a wave exchange registers. These order no memory."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import DType, bool_, f32, i32, u32, u64
from lanewise.isa.cdna.record import FULL_WAVE, WAVE, cpp, instruction
from lanewise.isa.machine import Machine
from lanewise.isa.record import Form, Register, require, require_between, require_one_of

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar

__all__ = ["ballot", "ds_bpermute", "mov_dpp", "permlane_swap", "readfirstlane", "readlane"]

_ROW = 16
_LANES = np.arange(WAVE)
_ROW_SHIFTS = {"row_shl": 0x100, "row_shr": 0x110, "row_ror": 0x120}
# Each fixed pattern's code, and the lane that each lane reads, or -1 for none.
_PATTERNS = {
    "wave_shl": (0x130, np.where(_LANES < WAVE - 1, _LANES + 1, -1)),
    "wave_rol": (0x134, (_LANES + 1) % WAVE),
    "wave_shr": (0x138, _LANES - 1),
    "wave_ror": (0x13C, (_LANES - 1) % WAVE),
    "row_mirror": (0x140, _LANES ^ 15),
    "row_half_mirror": (0x141, _LANES ^ 7),
}


def _word_type(value: Any) -> DType:
    dtype: Any = getattr(value, "dtype", None)
    require(dtype in (i32, u32, f32), f"value must be i32, u32 or f32; found {value!r}", "lw.shuffle takes any type")
    return dtype  # type: ignore[no-any-return]


def _scalar(name: str, value: Any, dtype: DType) -> Register:
    require(not getattr(value, "length", 0), f"{name} must be a scalar; found {value!r}")
    return Register(value, dtype)


def _everyone(machine: Machine) -> Array:
    return np.full(len(machine.lane), FULL_WAVE, np.uint64)


def require_uniform(machine: Machine, name: str, values: Array) -> None:
    """Of an operand that the hardware takes from one lane, in an instruction that whole waves execute."""
    waves = values.reshape(-1, WAVE)
    if (differs := (waves != waves[:, :1]).ravel()).any():
        machine.among(differs).report("divergence", f"{name} must be the same in all lanes of the wave")


@instruction()
def ds_bpermute(value: Scalar, lane: Scalar, *, members: Scalar = FULL_WAVE) -> Form:
    """A 32-bit `value` as lane `lane % 64` holds it. `members` is the mask of the lanes that are here together."""
    dtype = _word_type(value)

    def model(machine: Machine, value: Array, lane: Array, members: Array) -> Array:
        return machine.exchange(value, (lane % WAVE).astype(np.int32), members)

    return cpp(
        f"bits<{dtype}>(__builtin_amdgcn_ds_bpermute($lane << 2, bits<i32>($value)))",
        {
            "value": Register(value, dtype),
            "lane": _scalar("lane", lane, u32),
            "members": _scalar("members", members, u64),
        },
        {"out": dtype},
        model,
        members="members",
        elementwise=True,
    )


@instruction()
def ballot(flag: Scalar, *, members: Scalar = FULL_WAVE) -> Form:
    """The u64 mask of the members in which `flag` holds."""
    return cpp(
        "(__builtin_amdgcn_ballot_w64($flag) & $members)",
        {"flag": Register(flag, bool_), "members": _scalar("members", members, u64)},
        {"out": u64},
        lambda machine, flag, members: machine.ballot(flag, members),
        members="members",
    )


@instruction()
def readlane(value: Scalar, lane: Scalar) -> Form:
    """A 32-bit `value` as lane `lane % 64` holds it, in a scalar register. The whole wave names the same lane."""
    dtype = _word_type(value)

    def model(machine: Machine, value: Array, lane: Array) -> Array:
        require_uniform(machine, "lane", lane)
        return machine.exchange(value, (lane % WAVE).astype(np.int32), _everyone(machine))

    text = f"bits<{dtype}>(__builtin_amdgcn_readlane(bits<i32>($value), $lane & 63))"
    operands = {"value": Register(value, dtype), "lane": _scalar("lane", lane, u32)}
    return cpp(text, operands, {"out": dtype}, model, together=WAVE, elementwise=True)


@instruction()
def readfirstlane(value: Scalar) -> Form:
    """A 32-bit `value` as lane 0 holds it, for the whole wave. The compiler then keeps it in a scalar register."""
    dtype = _word_type(value)

    def model(machine: Machine, value: Array) -> Array:
        return machine.exchange(value, np.zeros_like(machine.lane), _everyone(machine))

    text = f"bits<{dtype}>(__builtin_amdgcn_readfirstlane(bits<i32>($value)))"
    return cpp(text, {"value": Register(value, dtype)}, {"out": dtype}, model, together=WAVE, elementwise=True)


def _pattern(pattern: str, by: Any) -> tuple[int, Array]:
    require_one_of("pattern", pattern, ("quad_perm", *_ROW_SHIFTS, *_PATTERNS))
    if pattern in _PATTERNS:
        require(by is None, f"{pattern} takes no `by`; found {by!r}")
        return _PATTERNS[pattern]
    if pattern == "quad_perm":
        is_valid = isinstance(by, tuple) and len(by) == 4 and all(isinstance(i, int) and 0 <= i < 4 for i in by)
        require(is_valid, f"for quad_perm, `by` must be four compile-time integers from 0 to 3; found {by!r}")
        return sum(source << 2 * i for i, source in enumerate(by)), _LANES & -4 | np.array(by)[_LANES % 4]
    require_between("by", by, 1, _ROW - 1, constant=True)
    place = _LANES % _ROW + (by if pattern == "row_shl" else -by)
    exists = (pattern == "row_ror") | ((place >= 0) & (place < _ROW))
    return _ROW_SHIFTS[pattern] + by, np.where(exists, _LANES & -_ROW | place % _ROW, -1)


@instruction()
def mov_dpp(value: Scalar, pattern: str, by: int | tuple[int, ...] | None = None, *, otherwise: Scalar = 0) -> Form:
    """A 32-bit `value` from another lane of the whole wave, by a fixed pattern. A row is 16 lanes.

    | `pattern` | Lane `i` reads |
    | --- | --- |
    | "quad_perm" | lane `by[i % 4]` of its own four |
    | "row_shl", "row_shr" | lane `i + by`, `i - by`, if that is in its row |
    | "row_ror" | lane `i - by`, round its row |
    | "row_mirror", "row_half_mirror" | lane `i ^ 15`, `i ^ 7` |
    | "wave_shl", "wave_shr" | lane `i + 1`, `i - 1`, if there is one |
    | "wave_rol", "wave_ror" | lane `i + 1`, `i - 1`, round the wave |

    A lane that has none to read gets `otherwise`.
    """
    dtype = _word_type(value)
    code, sources = _pattern(pattern, by)

    def model(machine: Machine, value: Array, otherwise: Array) -> Array:
        source = sources[machine.lane]
        moved = machine.exchange(value, np.maximum(source, 0), _everyone(machine))
        return np.where(source >= 0, moved.T, otherwise.T).T

    call = f"__builtin_amdgcn_update_dpp(bits<i32>($otherwise), bits<i32>($value), {code:#x}, 15, 15, false)"
    operands = {"value": Register(value, dtype), "otherwise": _scalar("otherwise", otherwise, dtype)}
    return cpp(f"bits<{dtype}>({call})", operands, {"out": dtype}, model, together=WAVE, elementwise=True)


@instruction("gfx950")
def permlane_swap(a: Scalar, b: Scalar, *, width: int) -> Form:
    """The whole wave trades two 32-bit scalars, and gets the new `a` and `b` as a vector.

    In runs of `width` lanes, 16 or 32, each odd run of `a` changes places with the even run of `b` before it.
    """
    require_one_of("width", width, (16, 32))
    dtype = _word_type(a)

    def model(machine: Machine, a: Array, b: Array) -> Array:
        is_odd = machine.lane & width != 0
        fetched = machine.exchange(np.where(is_odd, a, b), machine.lane ^ width, _everyone(machine))
        return np.stack([np.where(is_odd, fetched, a), np.where(is_odd, b, fetched)], axis=1)

    text = f"__builtin_amdgcn_permlane{width}_swap(bits<u32>($a), bits<u32>($b), false, false)"
    operands = {"a": _scalar("a", a, dtype), "b": _scalar("b", b, dtype)}
    return cpp(text, operands, {"out": (dtype, 2)}, model, together=WAVE)
