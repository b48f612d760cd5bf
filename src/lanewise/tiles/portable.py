"""Conversions that take the fastest form for the target. Over its stated range, every form gives the same bits.

Before sm_86 the conversion instructions share a slow pipe with `exp2`, and ordinary arithmetic beats them. It rests on
the floats from 2^23 to 2^24, whose last place is worth 1: adding an integer to the bits of one adds it to the number.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, overload

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.scalars.values import Like, Operand, Value, Vector, elementwise, lift
from lanewise.frontend.trace import builder, current
from lanewise.frontend.tracer.interpreter import device
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, f32, i8, i32, u8, u32
from lanewise.isa.nvidia.packed import cvt_pack, prmt
from lanewise.isa.record import require_one_of

if TYPE_CHECKING:
    from lanewise.tiles.tile.core import Tile

FORMS = {"native": "sm_86+", "arithmetic": "sm_75 sm_80"}  # and the targets on which each is the faster
_MAGIC = 1.5 * 2**23  # midway through those floats
_MAGIC_BITS = 0x4B400000
_LIMIT = 2**22


def _is_native(form: str | None) -> bool:
    require_one_of("form", form, (None, *FORMS))
    return form == "native" if form else current().target.matches(FORMS["native"])


@device
def _check_range(x: Value, lowest: float, end: float) -> None:
    """NaN passes."""
    message = f"{{}} is outside the range of this conversion, from {lowest} up to but not including {end}"
    extremes = (min(x), max(x)) if isinstance(x, Vector) else (x,)
    for extreme in extremes:
        is_outside = (extreme < lowest) | (extreme >= end)
        builder().check((~is_outside)._node, "overflow", message, extreme._node)


@overload
def small_to_f32(x: Like, /, *, form: str | None = None) -> Like: ...
@overload
def small_to_f32(x: float, /, *, form: str | None = None) -> Value: ...
@elementwise
def small_to_f32(x: Operand, /, *, form: str | None = None) -> Value | Tile:
    """`lw.f32(x)` for an i32 with -2^22 <= x < 2^22. Any other is an `overflow` finding, on every target.

    `form` insists on "native" or "arithmetic".
    """
    x = lift(x)
    if x.dtype is not i32:
        raise CompileError(f"small_to_f32 takes i32; found {x!r}", "convert it with lw.i32")
    _check_range(x, -_LIMIT, _LIMIT)
    if _is_native(form):
        return f32(x)
    biased: Value = (u32(x) + _MAGIC_BITS).view(f32)
    return biased - _MAGIC


@overload
def round_to_bytes(x: Vector, /, *, dtype: DType = u8, form: str | None = None) -> Vector: ...
@overload
def round_to_bytes(x: Tile, /, *, dtype: DType = u8, form: str | None = None) -> Tile: ...
@elementwise
def round_to_bytes(x: Vector | Tile, /, *, dtype: DType = u8, form: str | None = None) -> Vector | Tile:
    """`dtype(x, round="nearest")` for u8 or i8, and a vector or tile with a multiple of four f32 in each thread.

    A number that rounds to one outside the type is an `overflow` finding, on every target, and NaN gives any byte.
    `form` insists on "native" or "arithmetic".
    """
    require_one_of("dtype", dtype, (u8, i8))
    if not isinstance(x, Vector) or x.dtype is not f32 or len(x) % 4:
        problem = f"round_to_bytes takes a multiple of four f32; found {lift(x)!r}"
        raise CompileError(problem, "use lw.u8 or lw.i8 for others")
    _check_range(x, dtype.lowest - 0.5, dtype.highest + 0.5)
    if _is_native(form) and not current().target.is_amd:
        return _pack_by_cvt(i32(x, round="nearest"), dtype)
    bits = (x + _MAGIC).view(u32)  # the check is a second use of `x`, so a product is rounded before this sum
    if current().target.is_amd:
        return u8(bits).view(dtype)
    return _pack_by_prmt(bits, dtype)


def _pack_by_cvt(integers: Vector, dtype: DType) -> Vector:
    second = integers[1::4]
    first = integers[::4]
    high_pairs = cvt_pack(integers[3::4], integers[2::4], dtype=dtype)
    words = cvt_pack(second, first, high_pairs, dtype=dtype)
    return vector(words).view(dtype)


def _pack_by_prmt(bits: Vector, dtype: DType) -> Vector:
    """The low byte of each word."""
    low_pairs = prmt(bits[::4], bits[1::4], 0x40)
    high_pairs = prmt(bits[2::4], bits[3::4], 0x40)
    words = prmt(low_pairs, high_pairs, 0x5410)
    return vector(words).view(dtype)
