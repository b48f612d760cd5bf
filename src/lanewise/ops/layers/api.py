"""`ops.linear`. Its gradients are in `ops.pytorch.linear`."""

from __future__ import annotations

import dataclasses
from typing import cast

import lanewise as lw
from lanewise.ops.common.checks import FLOATS, output, require_array, require_choice
from lanewise.ops.common.results import AnyArray
from lanewise.ops.gemm.api import require_mma
from lanewise.ops.gemm.launch import gemm
from lanewise.ops.gemv.launch import Weight
from lanewise.ops.layers import int8
from lanewise.ops.layers.int4 import Int4Weight
from lanewise.ops.layers.int4_linear import linear_int4
from lanewise.ops.layers.quantized import FORMATS, QuantizedArray, launch_quantize, require_int8, require_rows
from lanewise.ops.layers.tail import Tail, require_tail
from lanewise.ops.registry import DTypeLike, implementation, operator

_GEMV_ROWS = 4  # up to which the GEMV beats quantising `x` for the INT8 GEMM, on an H100


def _require_weight(weight: lw.ArrayLike, weight_scales: lw.ArrayLike | None, x: lw.ArrayLike, columns: int) -> None:
    if weight.ndim != 2:
        raise ValueError(f"weight must have shape (N, K); found {weight.shape}")
    if weight_scales is not None:
        require_int8(("weight", "weight_scales"), weight, weight_scales, columns, (lw.f32, lw.i32))
        return
    if x.dtype not in (lw.f16, lw.bf16):
        raise TypeError(f"x must be f16 or bf16 unless the weight is quantised; found {x.dtype}")
    require_array("weight", weight, [x.dtype], (weight.shape[0], columns))


@operator(name="linear", in_place="residual", autocast=("x", "weight"))
def flat_linear(
    x: AnyArray,
    weight: AnyArray,
    bias: AnyArray | None,
    activation: str | None,
    gate: AnyArray | None,
    residual: AnyArray | None,
    x_scales: AnyArray | None,
    weight_scales: AnyArray | None,
    dtype: DTypeLike | None,
    *,
    out: AnyArray | None = None,
) -> AnyArray:
    """An operand that has scales is INT8 codes. `dtype` is the result's, by default that of `x`.

    `weight_scales` may be the i32 bits that a `QuantizedLinear` stores, which saves it a view at each call.
    """
    if x_scales is None:
        require_rows("x", x)
        if dtype not in (None, x.dtype):
            raise TypeError(f"out must be {x.dtype}; found {dtype}")
    else:
        require_int8(("x", "x_scales"), x, x_scales, x.shape[-1])
        if dtype not in FLOATS:
            raise TypeError(f"dtype must be {' or '.join(map(str, FLOATS))}; found {dtype}")
    _require_weight(weight, weight_scales, x, x.shape[-1])
    shape = require_tail(x, weight.shape[0], bias, activation, gate, residual)
    return output(out, shape, dtype or x.dtype, like=x)


@implementation(flat_linear)
def _launch_linear(
    x: lw.Array,
    weight: lw.Array,
    bias: lw.Array | None,
    activation: str | None,
    gate: lw.Array | None,
    residual: lw.Array | None,
    x_scales: lw.Array | None,
    weight_scales: lw.Array | None,
    result: lw.Array,
) -> None:
    require_mma("weight", weight)
    if not result.size:
        return
    weight_scales = weight_scales and dataclasses.replace(weight_scales, dtype=lw.f32)
    if x.ndim == 1:
        x, result, residual = x.unsqueeze(0), result.unsqueeze(0), residual and residual.unsqueeze(0)
    tail = Tail(bias, activation, gate, residual)
    if weight_scales is not None and x_scales is None:
        if tail.suits_gemv(x, _GEMV_ROWS):
            tail.after_gemv(x, Weight(weight, weight_scales, weight.shape[0]), result)
            return
        codes, x_scales = int8.new_rows(x)
        launch_quantize(x, None, (codes, x_scales))
        x = codes
    gemm(x, weight, result, tail.epilogue(x_scales and x_scales.unsqueeze(-1), weight_scales))


def linear(
    x: AnyArray | QuantizedArray,
    weight: AnyArray | QuantizedArray | Int4Weight,
    bias: AnyArray | None = None,
    *,
    activation: str | None = None,
    gate: AnyArray | None = None,
    residual: AnyArray | None = None,
    out: AnyArray | None = None,
) -> AnyArray:
    """`activation(x @ weight.T + bias) * gate + residual`, in the type of `x`.

    `weight` is [N, K]: from `quantize_weight`, or an array of the 16-bit type of `x`. With an INT8 weight `x` is
    quantised too, unless it is a `QuantizedArray` already or has at most four rows. With int4 it stays in 16 bits.
    `activation` is "relu", "gelu", "gelu_tanh" or "silu". `gate` broadcasts to the result, and `out` may be `residual`.
    """
    if isinstance(weight, Int4Weight):
        if isinstance(x, QuantizedArray):
            raise TypeError("x is quantised, but an int4 weight takes floats; pass x.dequantize()")
        codes, scales = cast("tuple[AnyArray, AnyArray]", (weight.codes, weight.scales))
        return linear_int4(x, codes, scales, weight.rows, weight.columns, bias, activation, gate, residual, out=out)
    if not isinstance(weight, QuantizedArray):
        if isinstance(x, QuantizedArray):
            raise TypeError("x is quantised but weight is not; pass quantize_weight(weight), or x.dequantize()")
        return flat_linear(x, weight, bias, activation, gate, residual, None, None, None, out=out)
    require_choice("weight.format", weight.format, FORMATS)
    codes, scales = cast("tuple[AnyArray, AnyArray]", (weight.codes, weight.scales))
    if isinstance(x, QuantizedArray):
        require_choice("x.format", x.format, FORMATS)
        _require_columns(x.columns, weight)
        x_codes, x_scales = cast("tuple[AnyArray, AnyArray]", (x.codes, x.scales))
        return flat_linear(x_codes, codes, bias, activation, gate, residual, x_scales, scales, x.dtype, out=out)
    if getattr(x, "ndim", 0):
        _require_columns(x.shape[-1], weight)
    return flat_linear(x, codes, bias, activation, gate, residual, None, scales, None, out=out)


def _require_columns(columns: int, weight: QuantizedArray) -> None:
    """The codes are padded, so their shapes could agree all the same."""
    if columns != weight.columns:
        raise ValueError(f"x has {columns} columns but weight has {weight.columns}")
