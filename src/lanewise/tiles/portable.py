"""Conversions that take the fastest form for the target. Over its stated range, every form gives the same bits.

Before sm_86 the conversion instructions share a slow pipe with `exp2`, and ordinary arithmetic beats them. It rests on
the floats from 2^23 to 2^24, whose last place is worth 1: adding an integer to the bits of one adds it to the number.
"""

from __future__ import annotations

from typing import Any

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.scalars.values import elementwise, lift
from lanewise.frontend.trace import builder, current
from lanewise.frontend.tracer.interpreter import device
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, f32, i8, i32, u8, u32
from lanewise.isa.nvidia.packed import cvt_pack, prmt
from lanewise.isa.record import require_one_of

FORMS = {"native": "sm_86+", "arithmetic": "sm_75 sm_80"}  # and the targets on which each is the faster
_MIDDLE = 1.5 * 2**23
_MIDDLE_BITS = 0x4B400000
_REACH = 2**22


def _is_native(form: str | None) -> bool:
    require_one_of("form", form, (None, *FORMS))
    return form == "native" if form else current().target.matches(FORMS["native"])


@device
def _check_range(x: Any, lowest: float, end: float) -> None:
    """NaN passes."""
    message = f"{{}} is outside the range of this conversion, from {lowest} up to but not including {end}"
    for extreme in (min(x), max(x)) if x.length else (x,):
        builder().check((~((extreme < lowest) | (extreme >= end)))._node, "overflow", message, extreme._node)


@elementwise
def small_to_f32(x: Any, /, *, form: str | None = None) -> Any:
    """`lw.f32(x)` for an i32 with -2^22 <= x < 2^22. Any other is an `overflow` finding, on every target.

    `form` insists on "native" or "arithmetic".
    """
    if (x := lift(x)).dtype is not i32:
        raise CompileError(f"small_to_f32 takes i32; found {x!r}", "convert it with lw.i32")
    _check_range(x, -_REACH, _REACH)
    return f32(x) if _is_native(form) else (u32(x) + _MIDDLE_BITS).view(f32) - _MIDDLE


@elementwise
def round_to_bytes(x: Any, /, *, dtype: DType = u8, form: str | None = None) -> Any:
    """`dtype(x, round="nearest")` for u8 or i8, and a vector or tile with a multiple of four f32 in each thread.

    A number that rounds to one outside the type is an `overflow` finding, on every target, and NaN gives any byte.
    `form` insists on "native" or "arithmetic".
    """
    require_one_of("dtype", dtype, (u8, i8))
    if (x := lift(x)).dtype is not f32 or not x.length or x.length % 4:
        raise CompileError(f"round_to_bytes takes a multiple of four f32; found {x!r}", "use lw.u8 or lw.i8 for others")
    _check_range(x, dtype.lowest - 0.5, dtype.highest + 0.5)
    if _is_native(form) and not current().target.is_amd:
        whole = i32(x, round="nearest")
        words = cvt_pack(whole[1::4], whole[::4], cvt_pack(whole[3::4], whole[2::4], dtype=dtype), dtype=dtype)
    else:
        bits = (x + _MIDDLE).view(u32)  # the check is a second use of `x`, so a product is rounded before this sum
        if current().target.is_amd:
            return u8(bits).view(dtype)
        words = prmt(prmt(bits[::4], bits[1::4], 0x40), prmt(bits[2::4], bits[3::4], 0x40), 0x5410)
    return vector(words).view(dtype)
