"""Numbers that share a 32-bit register, and the integer instructions that take three operands.

These work on words: `value.view(lw.u32)` packs a vector of narrow elements, low bits first, and `word.view(dtype)`
unpacks it. On vectors of words they repeat for each element.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.arithmetic import bits_of
from lanewise.ir.nodes import Array
from lanewise.ir.types import FLOAT_FORMATS, DType, bf16, e4m3, e5m2, f16, f32, i8, i16, i32, u8, u16, u32
from lanewise.isa.machine import Machine
from lanewise.isa.nvidia.matrices import TF32_BITS
from lanewise.isa.operands import integer_name
from lanewise.isa.record import (
    Form,
    Memory,
    Register,
    instruction,
    require,
    require_between,
    require_one_of,
)

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar

__all__ = ["cvt_pack", "cvt_tf32", "cvt_x2", "dp2a", "dp4a", "fma_x2", "lop3", "max3", "min3", "prmt"]

_MODES = {"nearest": "rn", "zero": "rz", "away": "rna"}


def _for_each(
    text: str, operands: dict[str, Register | Memory], dtype: DType, compute: Callable[..., Any], targets: str
) -> Form:
    """A pure instruction. `compute` gets flat arrays of one length."""
    lengths = {getattr(operand.value, "length", 0) for operand in operands.values()} - {0}
    require(len(lengths) < 2, f"vectors of {' and '.join(map(str, sorted(lengths)))} elements do not combine")

    def model(machine: Machine, **arrays: Array) -> Any:
        columns = np.broadcast_arrays(*(x.reshape(len(x), -1) for x in arrays.values()))
        result = compute(*(x.ravel() for x in columns)).astype(dtype.numpy)
        return result.reshape(columns[0].shape) if lengths else result

    return Form(text, operands, {"out": dtype}, model, elementwise=True, targets=targets)


def _word_type(*values: Any) -> DType:
    """That of the first operand with a type of its own."""
    return next((x.dtype for x in values if not getattr(x, "_weak", True)), i32)


def _word(name: str, value: Any, default: DType = u32) -> Register:
    """An operand of which only the bits count. A Python number may be written with either sign."""
    if isinstance(value, int):
        require_between(name, value, i32.lowest, u32.highest)
        return Register(default.wrap(value), default)
    dtype: Any = getattr(value, "dtype", None)
    require(dtype in (i32, u32), f"{name} must be i32 or u32; found {value!r}", "reinterpret it with .view(lw.u32)")
    return Register(value, dtype)


def _split(words: Array, dtype: DType) -> Array:
    return words.view(dtype.numpy).reshape(len(words), -1)


# Floats


def _encode(x: Array, dtype: DType, round: str = "nearest", relu: bool = False, satfinite: bool = False) -> Any:
    """The codes, as u32, of float64 numbers rounded once to a narrow float."""
    mantissa_bits, lowest_exponent, largest = FLOAT_FORMATS[dtype]
    spacing = np.ldexp(1.0, np.maximum(np.frexp(x)[1] - 1, lowest_exponent) - mantissa_bits)
    result = (np.rint if round == "nearest" else np.trunc)(x / spacing) * spacing
    clamps = satfinite or (round == "zero" and np.isfinite(x))
    result = np.where(clamps, np.clip(result, -largest, largest), result)
    if relu:
        result = np.where(result > 0, result, 0.0)
    return np.where(np.isnan(x), (1 << dtype.bits - 1) - 1, bits_of(result.astype(dtype.numpy))).astype(np.uint32)


@instruction("sm_80+")
def cvt_x2(
    high: Scalar,
    low: Scalar,
    *,
    dtype: DType,
    round: str = "nearest",
    relu: bool = False,
    satfinite: bool | None = None,
) -> Form:
    """Round two f32 to f16, bf16, e4m3 or e5m2, side by side in a u32; 8-bit floats, from sm_89, fill its low half.

    `relu` turns negative results into 0, and `satfinite` clamps to the largest finite value. 8-bit floats are always
    clamped and rounded to "nearest"; 16-bit ones also round towards "zero".
    """
    require_one_of("dtype", dtype, (f16, bf16, e4m3, e5m2))
    is_wide = dtype.bits == 16
    saturates = not is_wide if satfinite is None else satfinite
    require_one_of("round", round, ("nearest", "zero") if is_wide else ("nearest",))
    require_one_of("relu", relu, (False, True))
    require_one_of("satfinite", saturates, (False, True) if is_wide else (True,))

    def compute(high: Array, low: Array) -> Any:
        upper, lower = (_encode(x.astype(np.float64), dtype, round, relu, saturates) for x in (high, low))
        return upper << dtype.bits | lower

    name = f"cvt.{_MODES[round]}{'.relu' * relu}{'.satfinite' * saturates}.{dtype}x2.f32"
    widened = f"{{ .reg .b16 pair; {name} pair, $high, $low; cvt.u32.u16 $out, pair; }}"
    text, targets = (f"{name} $out, $high, $low;", "sm_80+") if is_wide else (widened, "sm_89+")
    return _for_each(text, {"high": Register(high, f32), "low": Register(low, f32)}, u32, compute, targets)


@instruction("sm_80+")
def cvt_tf32(value: Scalar, *, round: str = "away") -> Form:
    """Round an f32 to the 10 mantissa bits that tensor cores read. The result is an f32 too.

    "away" rounds to nearest with ties away from zero. From sm_90 "nearest", with ties to even, and "zero" are faster.
    """
    require_one_of("round", round, _MODES)

    def compute(x: Array) -> Any:
        bits = bits_of(x)
        carry = {"away": 0x1000, "nearest": 0xFFF + (bits >> 13 & 1), "zero": 0}[round]
        nan = bits if round == "away" else 0x7FFFFFFF
        return (np.where(np.isnan(x), nan, bits + carry) & TF32_BITS).view(np.float32)

    targets = "sm_80+" if round == "away" else "sm_90+"
    text = f"{{ .reg .b32 bits; cvt.{_MODES[round]}.tf32.f32 bits, $x; mov.b32 $out, bits; }}"
    return _for_each(text, {"x": Register(value, f32)}, f32, compute, targets)


@instruction()
def fma_x2(a: Scalar, b: Scalar, c: Scalar, *, dtype: DType, relu: bool = False) -> Form:
    """`a * b + c`, rounded once, on both halves of words that hold two f16 or bf16. bf16 and `relu` need sm_80."""
    require_one_of("dtype", dtype, (f16, bf16))
    require_one_of("relu", relu, (False, True))

    def compute(*words: Array) -> Any:
        a, b, c = (_split(x, dtype).astype(np.float64) for x in words)
        product = a * b  # exact
        total = product + c
        # A sum that is rounded to odd can be rounded again.
        error = (product - (total - (total - product))) + (c - (total - product))
        inexact = np.isfinite(total) & (error != 0) & (bits_of(total) & 1 == 0)
        codes = _encode(np.where(inexact, np.nextafter(total, error * np.inf), total), dtype, relu=relu)
        return codes[:, 1] << 16 | codes[:, 0]

    loaded = ".reg .b32 a, b, c; mov.b32 a, $a; mov.b32 b, $b; mov.b32 c, $c;"  # it takes no immediate operands
    text = f"{{ {loaded} fma.rn{'.relu' * relu}.{dtype}x2 $out, a, b, c; }}"
    targets = "sm_80+" if relu or dtype is bf16 else "sm_75+"
    return _for_each(text, {"a": _word("a", a), "b": _word("b", b), "c": _word("c", c)}, u32, compute, targets)


# Integers


@instruction()
def cvt_pack(high: Scalar, low: Scalar, rest: Scalar | None = None, *, dtype: DType) -> Form:
    """Clamp two i32 to u8, i8, u16 or i16, side by side in a u32. Above two bytes goes the low half of `rest`.

    So `cvt_pack(b, a, cvt_pack(d, c, dtype=t), dtype=t)` packs the bytes a, b, c, d. From sm_86 each call also absorbs
    the conversions of operands that are `lw.i32(x, round="nearest")`.
    """
    require_one_of("dtype", dtype, (u8, i8, u16, i16))
    require(rest is None or dtype.bits == 8, f"two {dtype} fill the word, and leave no room for rest")
    operands: dict[str, Register | Memory] = {"high": Register(high, i32), "low": Register(low, i32)}
    text = f"cvt.pack.sat.{integer_name(dtype)}.s32 $out, $high, $low;"
    if dtype.bits == 8:
        operands["rest"] = _word("rest", 0 if rest is None else rest)
        text = f"cvt.pack.sat.{integer_name(dtype)}.s32.b32 $out, $high, $low, $rest;"

    def compute(high: Array, low: Array, rest: Any = 0) -> Any:
        upper, lower = (np.clip(x, dtype.lowest, dtype.highest) & (1 << dtype.bits) - 1 for x in (high, low))
        return rest << 16 | upper << dtype.bits | lower

    return _for_each(text, operands, u32, compute, "sm_75+")


def _dot(name: str, a: Any, b: Any, c: Any, a_types: tuple[DType, DType], b_bytes: slice) -> Form:
    left = _word("a", a, _word_type(b))
    right = _word("b", b, _word_type(a))
    natural = u32 if left.dtype is right.dtype is u32 else i32
    total = _word("c", c, natural)

    def compute(a: Array, b: Array, c: Array) -> Any:
        lefts = _split(a, a_types[left.dtype is u32])
        rights = _split(b, u8 if right.dtype is u32 else i8)
        return (lefts.astype(np.int64) * rights[:, b_bytes]).sum(axis=1) + c

    text = f"{name}.{integer_name(left.dtype)}.{integer_name(right.dtype)} $out, $a, $b, $c;"
    return _for_each(text, {"a": left, "b": right, "c": total}, total.dtype, compute, "sm_75+")


@instruction()
def dp4a(a: Scalar, b: Scalar, c: Scalar) -> Form:
    """`c` plus the dot product of the four bytes of `a` and of `b`, wrapping. An i32's bytes are signed; a u32's not.

    A Python number for `a` or `b` takes the other's type.
    """
    return _dot("dp4a", a, b, c, (i8, u8), slice(4))


@instruction()
def dp2a(a: Scalar, b: Scalar, c: Scalar, *, half: str = "lo") -> Form:
    """As `dp4a`, for the two 16-bit halves of `a` and the two bytes in the "lo" or "hi" half of `b`."""
    require_one_of("half", half, ("lo", "hi"))
    return _dot(f"dp2a.{half}", a, b, c, (i16, u16), slice(2) if half == "lo" else slice(2, 4))


@instruction()
def prmt(a: Scalar, b: Scalar, selector: Scalar) -> Form:
    """A u32 whose byte i is picked by hex digit i of `selector`: 0 to 3 from `a`, 4 to 7 from `b`.

    Adding 8 to a digit fills the byte with the sign bit of the one picked.
    """

    def compute(a: Array, b: Array, selector: Array) -> Any:
        digits = selector[:, None] >> np.arange(0, 16, 4) & 15
        picked = np.take_along_axis(np.hstack([_split(a, i8), _split(b, i8)]), digits & 7, axis=1)
        return np.where(digits & 8, picked >> 7, picked).view(np.uint32)[:, 0]

    operands: dict[str, Register | Memory] = {
        name: _word(name, x) for name, x in (("a", a), ("b", b), ("selector", selector))
    }
    return _for_each("prmt.b32 $out, $a, $b, $selector;", operands, u32, compute, "sm_75+")


@instruction()
def lop3(a: Scalar, b: Scalar, c: Scalar, table: int) -> Form:
    """Any bitwise function f of three words, as a u32. `table` is `f(0xF0, 0xCC, 0xAA) & 0xFF`."""
    require_between("table", table, 0, 255, constant=True)

    def compute(a: Array, b: Array, c: Array) -> Any:
        result = np.zeros(len(a), np.int64)
        for row in range(8):
            if table >> row & 1:
                result |= (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c)
        return result

    operands: dict[str, Register | Memory] = {"a": _word("a", a), "b": _word("b", b), "c": _word("c", c)}
    return _for_each(f"lop3.b32 $out, $a, $b, $c, {table:d};", operands, u32, compute, "sm_75+")


def _extreme(op: str, choose: np.ufunc, **values: Any) -> Form:
    dtype = _word_type(*values.values())
    require_one_of("the operands' type", dtype, (i32, u32))
    for key, value in values.items():
        require(getattr(value, "_weak", True) or value.dtype is dtype, f"{key} must be {dtype} too; found {value!r}")
    name = f"{op}.{integer_name(dtype)}"
    return _for_each(
        f"{{ .reg .b32 both; {name} both, $a, $b; {name} $out, both, $c; }}",
        {key: Register(value, dtype) for key, value in values.items()},
        dtype,
        lambda a, b, c: choose(choose(a, b), c),
        "sm_75+",
    )


@instruction()
def max3(a: Scalar, b: Scalar, c: Scalar) -> Form:
    """The largest of three i32 or u32. It is one machine instruction on sm_90."""
    return _extreme("max", np.maximum, a=a, b=b, c=c)


@instruction()
def min3(a: Scalar, b: Scalar, c: Scalar) -> Form:
    """The smallest of three i32 or u32. It is one machine instruction on sm_90."""
    return _extreme("min", np.minimum, a=a, b=b, c=c)
