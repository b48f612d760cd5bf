"""MFMA: a wave's matrix multiply-accumulate, on fragments in its registers."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.arithmetic import bitcast
from lanewise.ir.nodes import Array
from lanewise.ir.targets import CDNA
from lanewise.ir.types import DType, bf16, e2m1, e4m3, e4m3fnuz, e5m2, e5m2fnuz, e8m0, f16, f32, i8, i32, u8, u32
from lanewise.isa.cdna.record import WAVE, cpp, instruction
from lanewise.isa.machine import Machine
from lanewise.isa.operands import fragment_operand
from lanewise.isa.record import Form, Register, require, require_one_of

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar

__all__ = ["mfma", "mfma_scale"]

Shape = tuple[int, int, int]

# Types that mix with one another. For each number of elements that a lane holds of an operand: the targets, the end of
# the builtin's name, and the type in which it takes them.
KINDS: dict[tuple[DType, ...], dict[int, tuple[str, str, str]]] = {
    (f32,): {1: (CDNA, "f32", "f32")},
    (f16,): {4: (CDNA, "f16", "Wide<_Float16, 4>"), 8: ("gfx950", "_f16", "Wide<_Float16, 8>")},
    (bf16,): {4: (CDNA, "bf16_1k", "Wide<i16, 4>"), 8: ("gfx950", "_bf16", "Wide<__bf16, 8>")},
    (i8,): {8: (CDNA, "_i8", "i64"), 16: ("gfx950", "_i8", "Wide<i32, 4>")},
    (e4m3fnuz, e5m2fnuz): {8: ("gfx942", "_{}_{}", "i64")},
    (e4m3, e5m2): {8: ("gfx950", "_{}_{}", "i64")},
}
_FP8 = {e4m3: "fp8", e4m3fnuz: "fp8", e5m2: "bf8", e5m2fnuz: "bf8"}
SCALED_FORMATS = {e4m3: 0, e5m2: 1, e2m1: 4}
SCALED_ITEMS = 32  # of each lane, and of K under one scale
SIDES = (32, 16)


def shape_of(side: int, items: int) -> Shape:
    return side, side, items * WAVE // side


def _require_shape(shape: Any, shapes: list[Shape], purpose: str) -> None:
    is_constant = isinstance(shape, tuple) and all(isinstance(extent, int | np.integer) for extent in shape)
    require(is_constant and shape in shapes, f"{purpose}shape must be one of {shapes}; found {shape!r}")


@functools.cache
def _input_order(side: int, items: int, bits: int) -> Array:
    """For each element of the row-major A, or of B transposed, its place among the wave's."""
    depth = items * WAVE // side
    lane, item = np.indices((WAVE, items))
    k = items * (lane // side) + item
    if (items, bits) == (SCALED_ITEMS, 8):
        k = depth // 2 * (item // 16) + 16 * (lane // side) + item % 16
    return np.argsort((lane % side * depth + k).ravel())


@functools.cache
def _accumulator_places(side: int) -> Array:
    """Where in the row-major C each lane's registers lie."""
    lane, register = np.indices((WAVE, side * side // WAVE))
    places: Array = ((8 * (register // 4) + 4 * (lane // side) + register % 4) * side + lane % side).ravel()
    return places


def _matrices(words: Array, dtype: DType, side: int) -> Array:
    elements = bitcast(words, u32, dtype)
    order = _input_order(side, elements.shape[1], dtype.bits)
    return elements.reshape(-1, len(order))[:, order].astype(np.float64).reshape(-1, side, len(order) // side)


def _added(a: Array, b: Array, c: Array) -> Array:
    side = a.shape[1]
    total = (a @ b.swapaxes(1, 2)).reshape(-1, side * side)[:, _accumulator_places(side)].reshape(c.shape) + c
    result: Array = (total.astype(np.int64) if c.dtype.kind == "i" else total).astype(c.dtype)
    return result


def _accumulator(c: Any, dtype: DType, side: int) -> tuple[Register, str]:
    length = side * side // WAVE
    fits = getattr(c, "length", 0) in (0, length)
    require(fits, f"for this shape c must be {length} {dtype}; found {c!r}")
    return Register(c, dtype, length), f"bits<Wide<{dtype}, {length}>>($c)"


@instruction()
def mfma(a: Scalar, b: Scalar, c: Scalar, *, shape: Shape, atype: DType, btype: DType | None = None) -> Form:
    """The whole wave computes `A @ B + C` for `shape` (S, S, K), and each lane gets its part as a vector like `c`.

    | `atype`, and `btype`, which is the same by default | `c` | Shapes | Also on gfx950 |
    | --- | --- | --- | --- |
    | f32 | f32 | (32, 32, 2), (16, 16, 4) | |
    | f16, or bf16 | f32 | (32, 32, 8), (16, 16, 16) | (32, 32, 16), (16, 16, 32) |
    | i8 | i32 | (32, 32, 16), (16, 16, 32) | (32, 32, 32), (16, 16, 64) |
    | on gfx942 e4m3fnuz, e5m2fnuz in any mix | f32 | (32, 32, 16), (16, 16, 32) | |
    | on gfx950 e4m3, e5m2 in any mix | f32 | (32, 32, 16), (16, 16, 32) | |

    `a` and `b` are vectors of L = S K / 64 elements, or of the u32 words that hold them. In lane l, element e is
    `A[l % S, L (l // S) + e]` or `B[L (l // S) + e, l % S]`, and element r of `c` is
    `C[8 (r // 4) + 4 (l // S) + r % 4, l % S]`.

    Integer accumulators wrap. The simulator rounds a float result once; the chip may round more often, and flush
    subnormals.
    """
    require_one_of("atype", atype, [dtype for mixable in KINDS for dtype in mixable])
    mixable = next(key for key in KINDS if atype in key)
    btype = atype if btype is None else btype
    require_one_of("btype", btype, mixable)
    _require_shape(shape, [shape_of(side, items) for items in KINDS[mixable] for side in SIDES], f"for {atype}, ")
    side, _, depth = shape
    dtype = f32 if atype.is_float else i32
    items = side * depth // WAVE
    targets, ending, kind = KINDS[mixable][items]
    total, c_text = _accumulator(c, dtype, side)

    def model(machine: Machine, a: Array, b: Array, c: Array) -> Array:
        return _added(_matrices(a, atype, side), _matrices(b, btype, side), c)

    name = f"__builtin_amdgcn_mfma_{dtype}_{side}x{side}x{depth}{ending.format(_FP8.get(atype), _FP8.get(btype))}"
    operands = {"a": fragment_operand("a", a, atype, items), "b": fragment_operand("b", b, btype, items), "c": total}
    text = f"{name}(bits<{kind}>($a), bits<{kind}>($b), {c_text}, 0, 0, 0)"
    return cpp(text, operands, {"d": (dtype, total.length)}, model, together=WAVE, targets=targets)


def _scale(name: str, scale: Any) -> Register:
    if scale is None:
        return Register(127, u32)
    is_valid = getattr(scale, "dtype", None) is e8m0 and not scale.length
    require(is_valid, f"{name} must be one e8m0, or None; found {scale!r}", "convert it with lw.e8m0, or view its byte")
    return Register(u32(scale.view(u8)), u32)


@instruction("gfx950")
def mfma_scale(
    a: Scalar,
    b: Scalar,
    c: Scalar,
    a_scale: Scalar | None = None,
    b_scale: Scalar | None = None,
    *,
    shape: Shape,
    atype: DType,
    btype: DType | None = None,
) -> Form:
    """As `mfma` for (32, 32, 64) or (16, 16, 128), where each 32 adjacent k of a row of A or a column of B has a scale.

    The types are e4m3, e5m2 and e2m1 in any mix, and `c` is f32. Lane l gives the e8m0 scale of row or column `l % S`
    for block `l // S` of K; None is 1. A lane holds 32 elements. Those of e2m1 lie as for `mfma`, but 8-bit ones are
    two runs: element e is at `k = K / 2 (e // 16) + 16 (l // S) + e % 16`. So there a lane's scale is not for its own
    elements.
    """
    btype = atype if btype is None else btype
    require_one_of("atype", atype, SCALED_FORMATS)
    require_one_of("btype", btype, SCALED_FORMATS)
    _require_shape(shape, [shape_of(side, SCALED_ITEMS) for side in SIDES], "")
    side, _, depth = shape
    total, c_text = _accumulator(c, f32, shape[0])

    def scaled(words: Array, dtype: DType, codes: Array) -> Array:
        scales = np.where(codes == 255, np.nan, 2.0 ** (codes.astype(np.int64) - 127)).reshape(-1, WAVE // side, side)
        scaled: Array = _matrices(words, dtype, side) * scales.swapaxes(1, 2).repeat(SCALED_ITEMS, axis=2)
        return scaled

    def model(machine: Machine, a: Array, b: Array, c: Array, a_scale: Array, b_scale: Array) -> Array:
        return _added(scaled(a, atype, a_scale), scaled(b, btype, b_scale), c)

    operands = {
        "a": fragment_operand("a", a, atype, SCALED_ITEMS),
        "b": fragment_operand("b", b, btype, SCALED_ITEMS),
        "c": total,
    }
    operands |= {"a_scale": _scale("a_scale", a_scale), "b_scale": _scale("b_scale", b_scale)}
    # To the compiler two scales of 0 mean none, and then it picks the unscaled instruction. Other constants are hidden.
    scales = "0, 0, 0, 0" if a_scale is None and b_scale is None else "0, opaque($a_scale), 0, opaque($b_scale)"
    inputs = (
        f"bits<Wide<i32, 8>>($a), bits<Wide<i32, 8>>($b), {c_text}, {SCALED_FORMATS[atype]}, {SCALED_FORMATS[btype]}"
    )
    text = f"__builtin_amdgcn_mfma_scale_f32_{side}x{side}x{depth}_f8f6f4({inputs}, {scales})"
    return cpp(text, operands, {"d": (f32, total.length)}, model, together=WAVE)
