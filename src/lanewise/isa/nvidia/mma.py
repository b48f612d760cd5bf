"""`mma.sync`: a warp's matrix multiply-accumulate, on fragments in its registers."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import DType, bf16, e4m3, e5m2, f16, f32, i8, i32, u8
from lanewise.isa.machine import Machine
from lanewise.isa.nvidia.matrices import TF32_BITS
from lanewise.isa.operands import fragment_operand, integer_name, packed_operand, unpacking
from lanewise.isa.record import Form, Memory, Register, require, require_one_of

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Scalar

__all__ = ["mma_sync"]

Shape = tuple[int, int, int]

# Input types that mix with one another: the types of their accumulators, and the targets of each shape.
_KINDS: dict[tuple[DType, ...], tuple[tuple[DType, ...], dict[Shape, str]]] = {
    (f16,): ((f32, f16), {(16, 8, 8): "sm_75+", (16, 8, 16): "sm_80+"}),
    (bf16,): ((f32,), {(16, 8, 8): "sm_80+", (16, 8, 16): "sm_80+"}),
    (f32,): ((f32,), {(16, 8, 4): "sm_80+", (16, 8, 8): "sm_80+"}),
    (i8, u8): ((i32,), {(8, 8, 16): "sm_75+", (16, 8, 16): "sm_80+", (16, 8, 32): "sm_80+"}),
    (e4m3, e5m2): ((f32, f16), {(16, 8, 16): "sm_89+", (16, 8, 32): "sm_89+"}),
}


@functools.cache
def _fragments(shape: Shape, per_word: int) -> list[tuple[Array, Array]]:
    """For A, B and C: where in the row-major matrix each lane's elements lie, and the inverse of that."""
    m, n, k = shape
    group, member = np.divmod(np.arange(32)[:, None], 4)
    word, part = np.divmod(np.arange(m * k // 32), per_word)
    a = (group + 8 * (word % 2)) * k + per_word * (4 * (word // 2) + member) + part
    word, part = np.divmod(np.arange(k * n // 32), per_word)
    b = (per_word * (4 * word + member) + part) * n + group
    element = np.arange(m * n // 32)
    c = (group + 8 * (element // 2)) * n + 2 * member + element % 2
    return [(places.ravel(), np.argsort(places.ravel())) for places in (a, b, c)]


def _elements(words: Array, dtype: DType) -> Array:
    return np.ascontiguousarray(words & TF32_BITS if dtype is f32 else words).view(dtype.numpy)


_SHORT_FP8_ACCUMULATOR = "sm_89"


def truncate_fp8_accumulator(total: Array) -> Array:
    """An f32 with the 13 bits of mantissa that some tensor cores keep when they accumulate 8-bit floats."""
    return (total.view(np.uint32) & np.uint32(0xFFFFFC00)).view(np.float32)


def _name(dtype: DType) -> str:
    return integer_name(dtype) if dtype.is_integer else dtype.name


@unpacking(like="c")
def mma_sync(
    a: Scalar, b: Scalar, c: Scalar, *, shape: Shape, atype: DType, btype: DType | None = None, satfinite: bool = False
) -> Form:
    """The whole warp computes `A @ B + C` for `shape` (m, n, k), and each lane gets its part as a vector like `c`.

    | `atype`, and `btype`, which is the same by default | `c` | Shapes |
    | --- | --- | --- |
    | f16 | f32, f16 | (16, 8, 8); from sm_80 (16, 8, 16) |
    | bf16 | f32 | from sm_80 (16, 8, 8), (16, 8, 16) |
    | f32, read as tf32: the low 13 bits are dropped | f32 | from sm_80 (16, 8, 4), (16, 8, 8) |
    | i8, u8 in any mix | i32 | (8, 8, 16); from sm_80 (16, 8, 16), (16, 8, 32) |
    | e4m3, e5m2 in any mix | f32, f16 | from sm_89 (16, 8, 16), (16, 8, 32) |

    `a` and `b` are vectors of their type, or of u32 words that hold p elements each. In lane 4g + t, element e of
    word w is `A[g + 8 (w % 2), p (4 (w // 2) + t) + e]` or `B[p (4w + t) + e, g]`, and element i of `c` is
    `C[g + 8 (i // 2), 2t + i % 2]`.

    Integer accumulation is exact, and wraps unless `satfinite`. The simulator rounds a float result once. The chip
    truncates as it adds, so the two differ by up to 2^-18 of `|A| @ |B| + |C|` with an f32 accumulator, and 2^-9 with
    f16. sm_89 is reported to accumulate 8-bit floats with only 13 bits of mantissa, and is simulated so.
    """
    require_one_of("atype", atype, [dtype for mixable in _KINDS for dtype in mixable])
    mixable = next(key for key in _KINDS if atype in key)
    btype = atype if btype is None else btype
    require_one_of("btype", btype, mixable)
    c_types, shapes = _KINDS[mixable]
    is_constant = isinstance(shape, tuple) and all(isinstance(extent, int | np.integer) for extent in shape)
    require(is_constant and shape in shapes, f"for {atype}, shape must be one of {list(shapes)}; found {shape!r}")
    require_one_of("satfinite", satfinite, (False, True) if atype.is_integer else (False,))
    m, n, k = shape
    dtype = getattr(c, "dtype", c_types[0])
    require_one_of("the type of c", dtype, c_types)
    (_, a_order), (_, b_order), (c_places, c_order) = _fragments(shape, 32 // atype.bits)

    def matrices(values: Array, order: Array, rows: int) -> Array:
        return values.reshape(-1, len(order))[:, order].astype(np.float64).reshape(-1, rows, len(order) // rows)

    def model(machine: Machine, a: Array, b: Array, c: Array) -> Any:
        d = matrices(_elements(a, atype), a_order, m) @ matrices(_elements(b, btype), b_order, k)
        d += matrices(np.ascontiguousarray(c).view(dtype.numpy), c_order, m)
        if atype.is_float and atype.bits == 8 and machine.target.matches(_SHORT_FP8_ACCUMULATOR):
            d = truncate_fp8_accumulator(d.astype(np.float32))
        if dtype is i32:
            d = (np.clip(d, i32.lowest, i32.highest) if satfinite else d).astype(np.int64)
        return d.reshape(-1, m * n)[:, c_places].astype(dtype.numpy, "C").view(c.dtype).reshape(c.shape)

    fragments = {"a": fragment_operand("a", a, atype, m * k // 32), "b": fragment_operand("b", b, btype, k * n // 32)}
    inputs = "tf32.tf32" if atype is f32 else f"{_name(atype)}.{_name(btype)}"
    lists = ", ".join(f"${key}" if x.length > 1 else f"{{${key}}}" for key, x in fragments.items())
    name = f"mma.sync.aligned.m{m}n{n}k{k}.row.col{'.satfinite' * satfinite}.{_name(dtype)}.{inputs}.{_name(dtype)}"
    total = packed_operand("c", c, dtype, m * n // 32)
    operands: dict[str, Register | Memory] = {**fragments, "c": total}
    results: dict[str, DType | tuple[DType, int]] = {"d": (total.dtype, total.length)}
    return Form(f"{name} $d, {lists}, $c;", operands, results, model, together=32, targets=shapes[shape])
