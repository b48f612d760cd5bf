"""`ops.rms_norm_linear`: one fused launch for a few rows, and `rms_norm` then `matmul` for more."""

from __future__ import annotations

import math
from typing import cast

import lanewise as lw
from lanewise.layout import blocked
from lanewise.ops.common import pdl
from lanewise.ops.common.checks import FLOATS, output, require_array, require_separate
from lanewise.ops.common.epilogue import Epilogue
from lanewise.ops.common.results import AnyArray, surely
from lanewise.ops.common.structs import pack
from lanewise.ops.gemm.api import can_multiply, matmul
from lanewise.ops.gemv.config import MOST_ROWS
from lanewise.ops.gemv.launch import Weight, project, takes_quantized
from lanewise.ops.layers.api import linear
from lanewise.ops.layers.int4 import Int4Weight, require_int4
from lanewise.ops.layers.quantized import QuantizedArray, require_int8
from lanewise.ops.registry import implementation, operator
from lanewise.ops.rowwise.rms_norm import rms_norm
from lanewise.ops.rowwise.rows import merged_rows, require_norm, row_tile

_MOST_WEIGHTS = 8
_PROJECTIONS = {None: 1, "swiglu": 2}  # that an activation takes
_EPILOGUE_TILE = (4, 512)
_EPILOGUE_THREADS = 256


def _require_activation(activation: str | None) -> None:
    if activation not in _PROJECTIONS:
        raise ValueError(f'activation must be None or "swiglu"; found {activation!r}')


def _require_floats(name: str, weight: lw.ArrayLike, x: lw.ArrayLike) -> None:
    require_array(name, weight, FLOATS)
    if weight.ndim != 2 or surely(weight.shape[1] != x.shape[-1]):
        raise ValueError(f"{name} must have shape (N, {x.shape[-1]}), as x has {x.shape}; found {weight.shape}")


def _suits_gemm(x: lw.Array, weight: Weight) -> bool:
    has_many_rows = math.prod(x.shape[:-1]) > MOST_ROWS
    if weight.scales is not None:
        return has_many_rows or not takes_quantized(x)
    return has_many_rows and x.dtype is weight.codes.dtype and can_multiply(x.dtype, lw.target_of(x))


def _normalized(x: lw.Array, gamma: lw.Array | None, eps: float) -> lw.Array:
    return x if gamma is None else rms_norm(x, gamma, eps, round_before_weight=True)


@operator(
    name="rms_norm_linear", in_place="residual", autocast=("x", "weight"), promises={"weight": "constant_weights"}
)
def single_projection(
    x: AnyArray,
    gamma: AnyArray | None,
    weight: AnyArray,
    eps: float,
    residual: AnyArray | None,
    activation: str | None,
    constant_weights: bool,
    *,
    out: AnyArray | None = None,
) -> AnyArray:
    """Of one array of floats, with no bias."""
    require_norm(x, eps, gamma=gamma)
    _require_floats("weight", weight, x)
    _require_activation(activation)
    if surely(weight.shape[0] % _PROJECTIONS[activation] != 0):
        raise ValueError(f"for swiglu, weight is gate and up stacked, so its rows are even; found {weight.shape}")
    shape = (*x.shape[:-1], weight.shape[0] // _PROJECTIONS[activation])
    require_array("residual", residual, FLOATS, shape)
    return output(out, shape, x.dtype, like=x)


@lw.kernel
def apply_epilogue(acc: lw.Tensor, epilogue: Epilogue, y: lw.Tensor) -> None:
    """`acc` is the f32 result of `matmul`, with the projections side by side."""
    n = y.shape[-1]
    layout = blocked(_EPILOGUE_TILE, lw.block.size, vector=8)
    row_group, j = divmod(lw.block_idx.x, lw.cdiv(n, _EPILOGUE_TILE[1]))

    def load(tensor: lw.Tensor) -> lw.Tile:
        return lw.block.load(row_tile(tensor, _EPILOGUE_TILE, row_group, j), layout)

    pdl.wait_and_launch_dependents()
    projections = [load(acc[..., i * n : (i + 1) * n]) for i in lw.unroll(_PROJECTIONS[epilogue.activation])]
    residual = None if epilogue.residual is None else load(epilogue.residual)
    epilogue.apply(y.dtype, *projections, residual=residual).store(row_tile(y, _EPILOGUE_TILE, row_group, j))


def _by_matmul(x: lw.Array, weight: lw.Array, residual: lw.Array | None, activation: str | None, y: lw.Array) -> None:
    if activation is None and residual is None:
        matmul(x, weight.mT, out=y)
        return
    acc, y, [residual] = merged_rows(matmul(x, weight.mT, out_dtype=lw.f32), y, residual)
    *batch, m, n = y.shape
    grid = math.prod(batch) * lw.cdiv(m, _EPILOGUE_TILE[0]) * lw.cdiv(n, _EPILOGUE_TILE[1])
    epilogue = pack(Epilogue, activation=activation, residual=residual)
    pdl.launch(apply_epilogue, lw.target_of(x), grid, _EPILOGUE_THREADS)(acc, epilogue, y)


@implementation(single_projection)
def _launch_single(
    x: lw.Array,
    gamma: lw.Array | None,
    weight: lw.Array,
    eps: float,
    residual: lw.Array | None,
    activation: str | None,
    constant_weights: bool,
    result: lw.Array,
) -> None:
    if not result.size:
        return
    if _suits_gemm(x, Weight(weight, None, weight.shape[0])):
        _by_matmul(_normalized(x, gamma, eps), weight, residual, activation, result)
        return
    n = result.shape[-1]
    weights = [Weight(weight[i * n : (i + 1) * n], None, n) for i in range(_PROJECTIONS[activation])]
    project(
        x, weights, result, gamma=gamma, eps=eps, activation=activation, residual=residual, is_constant=constant_weights
    )


@operator(in_place="residual")
def stacked_projection(
    x: AnyArray,
    gamma: AnyArray | None,
    weights: tuple[AnyArray, ...],
    scales: tuple[AnyArray, ...],
    rows: tuple[int, ...],
    biases: tuple[AnyArray, ...],
    eps: float,
    residual: AnyArray | None,
    activation: str | None,
    constant_weights: bool,
    *,
    out: AnyArray | None = None,
) -> AnyArray:
    """Weights that have scales are codes: i8 of INT8, or i32 of int4. `rows` has each one's N."""
    require_norm(x, eps, gamma=gamma)
    _require_activation(activation)
    if not 1 <= len(weights) <= _MOST_WEIGHTS or len(rows) != len(weights):
        raise ValueError(f"weight must be 1 to {_MOST_WEIGHTS} matrices; found {len(weights)}")
    for name, arrays in (("scales", scales), ("bias", biases)):
        if arrays and len(arrays) != len(weights):
            raise ValueError(f"{name} must have an array for each of the {len(weights)} weights; found {len(arrays)}")
    for i, (weight, n) in enumerate(zip(weights, rows, strict=True)):
        names = f"weight[{i}]", f"weight[{i}].scales"
        require_array(names[0], weight, [weights[0].dtype])
        if not scales:
            _require_floats(names[0], weight, x)
        elif weight.dtype is lw.i8:
            require_int8(names, weight, scales[i], x.shape[-1])
        else:
            require_int4(names, weight, scales[i], n, x.shape[-1])
            require_array(names[1], scales[i], [lw.i32], (weight.shape[0], *scales[0].shape[1:]))
        if weight.dtype is not lw.i32:
            require_array(names[0], weight, [weight.dtype], (n, weight.shape[-1]))
        if biases:
            require_array("bias[0]", biases[0], FLOATS)
            require_array(f"bias[{i}]", biases[i], [biases[0].dtype], (n,))
    if activation and (len(rows) != 2 or surely(rows[0] != rows[1])):
        raise ValueError(f"for swiglu, weight must be a gate and an up projection of one size; found {rows} rows")
    shape = (*x.shape[:-1], rows[0] if activation else sum(rows))
    require_array("residual", residual, FLOATS, shape)
    return output(out, shape, x.dtype, like=x)


def _for_linear(weight: Weight, x: lw.Array) -> lw.Array | QuantizedArray | Int4Weight:
    if weight.scales is None:
        return weight.codes
    if weight.codes.dtype is lw.i8:
        return QuantizedArray(weight.codes, weight.scales, x.shape[-1], x.dtype)
    return Int4Weight(weight.codes, weight.scales, weight.rows, x.shape[-1], x.dtype)


def _by_linear(
    x: lw.Array,
    weights: list[Weight],
    biases: tuple[lw.Array, ...],
    residual: lw.Array | None,
    activation: str | None,
    y: lw.Array,
) -> None:
    layers = [(_for_linear(weight, x), biases[i] if biases else None) for i, weight in enumerate(weights)]
    if activation:
        linear(x, *layers[1], gate=linear(x, *layers[0], activation="silu"), residual=residual, out=y)
        return
    first = 0
    for weight, layer in zip(weights, layers, strict=True):
        columns = slice(first, first + weight.rows)
        linear(x, *layer, residual=residual and residual[..., columns], out=y[..., columns])
        first += weight.rows


@implementation(stacked_projection)
def _launch_stacked(
    x: lw.Array,
    gamma: lw.Array | None,
    weights: tuple[lw.Array, ...],
    scales: tuple[lw.Array, ...],
    rows: tuple[int, ...],
    biases: tuple[lw.Array, ...],
    eps: float,
    residual: lw.Array | None,
    activation: str | None,
    constant_weights: bool,
    result: lw.Array,
) -> None:
    for name, arrays in (("weight", weights), ("scales", scales), ("bias", biases)):
        require_separate(result, {f"{name}[{i}]": array for i, array in enumerate(arrays)}, None)
    stack = [Weight(codes, scales[i] if scales else None, rows[i]) for i, codes in enumerate(weights)]
    if _suits_gemm(x, stack[0]):
        _by_linear(_normalized(x, gamma, eps), stack, biases, residual, activation, result)
        return
    project(
        x,
        stack,
        result,
        gamma=gamma,
        eps=eps,
        biases=biases,
        activation=activation,
        residual=residual,
        is_constant=constant_weights,
    )


def _flattened(weight: object, columns: int) -> tuple[lw.ArrayLike, lw.ArrayLike | None, int]:
    """Its array, its scales and its N."""
    if isinstance(weight, (QuantizedArray, Int4Weight)):
        if weight.columns != columns:
            raise ValueError(f"x has {columns} columns but weight has {weight.columns}")
        rows = weight.rows if isinstance(weight, Int4Weight) else weight.codes.shape[0]
        return weight.codes, weight.scales, rows
    if not getattr(weight, "ndim", 0):
        raise TypeError(f"weight must be an array of [N, K], or quantised; found a {type(weight).__name__}")
    array = cast("lw.ArrayLike", weight)
    return array, None, array.shape[0]


def rms_norm_linear(
    x: AnyArray,
    gamma: AnyArray | None,
    weight: AnyArray | QuantizedArray | Int4Weight | tuple[AnyArray | QuantizedArray | Int4Weight, ...],
    eps: float = 1e-6,
    *,
    bias: AnyArray | tuple[AnyArray, ...] | None = None,
    residual: AnyArray | None = None,
    activation: str | None = None,
    constant_weights: bool = False,
    out: AnyArray | None = None,
) -> AnyArray:
    """`activation(rms_norm(x, gamma, eps, round_before_weight=True) @ weight.T + bias) + residual`, in the type of `x`.

    Up to 16 rows take one launch. `gamma=None` skips the norm. It accumulates in f32, and `out` may be `residual`.

    `weight` is [N, K], as floats or from `quantize_weight`. A tuple of weights in one format acts as if they were
    stacked along N, and `bias` is then a tuple too. With `activation="swiglu"` they are the gate and the up projection,
    or with no bias one array of floats may have the gate's rows on top of the other's.

    `constant_weights` promises that no kernel that may still be running writes `gamma`, `weight` or `bias`. They are
    then loaded while the kernels ahead in the stream finish.
    """
    if bias is None and not isinstance(weight, tuple):
        return single_projection(x, gamma, weight, eps, residual, activation, constant_weights, out=out)
    if not getattr(x, "ndim", 0):
        raise TypeError(f"x must be an array with at least one axis; found a {type(x).__name__}")
    stack = weight if type(weight) is tuple else (weight,)
    biases = () if bias is None else bias if isinstance(bias, tuple) else (bias,)
    if not all(hasattr(array, "shape") for array in biases):
        raise TypeError("bias must be an array, or a tuple with an array for each weight")
    parts = [_flattened(matrix, x.shape[-1]) for matrix in stack]
    arrays = tuple(cast("AnyArray", array) for array, _, _ in parts)
    scales = tuple(cast("AnyArray", array) for _, array, _ in parts if array is not None)
    rows = tuple(n for _, _, n in parts)
    if scales and len(scales) != len(arrays):
        raise TypeError("the weights must have one format, but only some are quantised")
    return stacked_projection(
        x, gamma, arrays, scales, rows, biases, eps, residual, activation, constant_weights, out=out
    )
