"""Quantised weights and activations, and the operators that make and undo them."""

from __future__ import annotations

from typing import Literal, NamedTuple, Protocol, cast, overload

import numpy as np

import lanewise as lw
from lanewise.ops.common import rotation
from lanewise.ops.common.checks import FLOATS, require_array, require_choice
from lanewise.ops.common.epilogue import ACTIVATIONS, UNGATED
from lanewise.ops.common.results import AnyArray, empty, round_up
from lanewise.ops.layers import int8
from lanewise.ops.layers.int4 import Int4Weight, quantize_int4
from lanewise.ops.registry import DTypeLike, implementation, operator
from lanewise.ops.rowwise import forward
from lanewise.ops.rowwise.forward import Row, RowArgs

FORMATS = ("int8",)  # of a `QuantizedArray`
WEIGHT_FORMATS = (*FORMATS, "int4")
DEFAULT_GROUP = 128


class _Sliceable(lw.ArrayLike, Protocol):
    def __getitem__(self, index: slice | tuple[slice, ...]) -> _Sliceable: ...


class QuantizedArray(NamedTuple):
    """Rows of floats in a quantised format: a weight, or activations that several calls of `linear` may share."""

    codes: _Sliceable
    """For "int8", the rotated rows as i8, padded to a multiple of 64 columns."""
    scales: _Sliceable
    """For "int8", an f32 for each row."""
    columns: int
    """The length of a row before it was padded."""
    dtype: object
    """The type that it had."""
    format: str = "int8"
    """The format's name."""

    def dequantize(self) -> lw.ArrayLike:
        """The array that it stands for, in its old shape and type."""
        require_choice("format", self.format, FORMATS)
        return dequantize_int8(self.codes, self.scales, self.columns, self.dtype)


def standing_for(x: lw.ArrayLike, parts: tuple[lw.ArrayLike, lw.ArrayLike], format: str) -> QuantizedArray:
    codes, scales = cast("tuple[_Sliceable, _Sliceable]", parts)
    return QuantizedArray(codes, scales, x.shape[-1], x.dtype, format)


def require_rows(name: str, x: lw.ArrayLike) -> None:
    require_array(name, x, FLOATS)
    if not x.ndim:
        raise ValueError(f"{name} must have at least one axis")


def require_int8(
    names: tuple[str, str],
    codes: lw.ArrayLike,
    scales: lw.ArrayLike,
    columns: int,
    scale_dtypes: tuple[lw.DType, ...] = (lw.f32,),
) -> None:
    require_array(names[0], codes, [lw.i8], (*codes.shape[:-1], round_up(columns, rotation.GROUP)))
    require_array(names[1], scales, scale_dtypes, codes.shape[:-1])


@lw.kernel
def quantize_rows(args: RowArgs, scales: lw.Tensor, *, CONFIG: lw.Const, ACTIVATION: lw.Const) -> None:
    int8.store_quantized(Row(args, CONFIG, terms=1), ACTIVATIONS[ACTIVATION], args, scales, CONFIG)


@operator()
def quantize_int8(x: AnyArray, activation: str | None) -> tuple[AnyArray, AnyArray]:
    require_rows("x", x)
    require_choice("activation", activation, UNGATED)
    return int8.new_rows(x)


@implementation(quantize_int8)
def launch_quantize(x: lw.Array, activation: str | None, result: tuple[lw.Array, lw.Array]) -> None:
    codes, scales = result
    config = int8.row_config(x.shape[-1], lw.target_of(x))
    settings = {"ACTIVATION": activation}
    forward.launch_with(config, quantize_rows, x, codes, (), settings, scales=scales.unsqueeze(-1))


@lw.kernel
def dequantize_rows(args: RowArgs, scales: lw.Tensor, *, CONFIG: lw.Const) -> None:
    row = Row(args, CONFIG, terms=1)
    scale = lw.cluster.load(row.tile(scales, 0)[:, :1], CONFIG.layout) * (1 / rotation.GAIN)
    row.store(lambda codes: rotation.rotate(codes) * scale)


@operator()
def dequantize_int8(codes: AnyArray, scales: AnyArray, columns: int, dtype: DTypeLike) -> AnyArray:
    require_int8(("codes", "scales"), codes, scales, columns)
    if dtype not in FLOATS:
        raise TypeError(f"dtype must be {' or '.join(map(str, FLOATS))}; found {dtype}")
    return empty((*codes.shape[:-1], columns), dtype, like=codes)


@implementation(dequantize_int8)
def _launch_dequantize(codes: lw.Array, scales: lw.Array, result: lw.Array) -> None:
    config = int8.row_config(codes.shape[-1], lw.target_of(codes))
    forward.launch_with(config, dequantize_rows, codes, result, (), {}, scales=scales.unsqueeze(-1))


def quantize_activations(x: lw.ArrayLike, format: str = "int8", *, activation: str | None = None) -> QuantizedArray:
    """`activation(x)`, quantised as `linear` would do it, so that several layers can share the work.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu", and is applied in f32 in the same pass.
    """
    require_choice("format", format, FORMATS)
    return standing_for(x, quantize_int8(x, activation), format)


def group_size_for(format: str, group_size: int | None) -> int | None:
    """With its default filled in. None is for a format that has no groups."""
    require_choice("format", format, WEIGHT_FORMATS)
    if format != "int4":
        if group_size is not None:
            raise ValueError(f"group_size is for 'int4'; {format!r} has one scale for each row")
        return None
    if isinstance(group_size, bool) or not isinstance(group_size, int | np.integer | None):
        raise TypeError(f"group_size must be an integer; found a {type(group_size).__name__}")
    return DEFAULT_GROUP if group_size is None else int(group_size)


@overload
def quantize_weight(weight: lw.ArrayLike, format: Literal["int8"] = "int8") -> QuantizedArray: ...
@overload
def quantize_weight(weight: lw.ArrayLike, format: Literal["int4"], *, group_size: int | None = None) -> Int4Weight: ...
@overload
def quantize_weight(
    weight: lw.ArrayLike, format: str, *, group_size: int | None = None
) -> QuantizedArray | Int4Weight: ...
def quantize_weight(
    weight: lw.ArrayLike, format: str = "int8", *, group_size: int | None = None
) -> QuantizedArray | Int4Weight:
    """A weight of [N, K], quantised for `linear`. It needs no calibration, and no gradient passes through it.

    "int8" rotates each 64 input channels, and has a scale for each output channel. "int4" has a scale and a zero for
    each `group_size` input channels: 128 by default, any multiple of 32, or -1 for a whole row.
    """
    group_size = group_size_for(format, group_size)
    if not hasattr(weight, "shape"):
        raise TypeError(f"weight must be an array; found a {type(weight).__name__}")
    if weight.ndim != 2:
        raise ValueError(f"weight must have shape (N, K); found {tuple(weight.shape)}")
    if str(weight.dtype).removeprefix("torch.") not in ("float16", "bfloat16", "float32", *map(str, FLOATS)):
        raise TypeError(f"weight must be {' or '.join(map(str, FLOATS))}; found {weight.dtype}")
    if hasattr(weight, "detach"):
        weight = weight.detach()
    if group_size is None:
        return quantize_activations(weight, format)
    codes, scales = quantize_int4(weight, group_size)
    return Int4Weight(codes, scales, weight.shape[0], weight.shape[1], weight.dtype)
