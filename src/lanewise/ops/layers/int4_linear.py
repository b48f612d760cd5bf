"""`ops.linear` with an int4 weight: the GEMV for a few rows, and the GEMM on dequantised slabs for more."""

from __future__ import annotations

import lanewise as lw
from lanewise.ops.common.checks import output
from lanewise.ops.common.copies import padded_copy
from lanewise.ops.common.results import AnyArray, round_up, surely
from lanewise.ops.gemm.api import require_mma
from lanewise.ops.gemm.launch import gemm
from lanewise.ops.gemv.launch import Weight
from lanewise.ops.layers import int4
from lanewise.ops.layers.quantized import require_rows
from lanewise.ops.layers.tail import Tail, require_tail
from lanewise.ops.registry import implementation, operator

_GEMV_ROWS = 160  # up to which a pass over the codes for each 16 rows beats dequantising, on an H100
_SLAB_BYTES = 64 << 20  # of a dequantised weight that exist at once
_SLAB_UNIT = 256  # rows, which is the GEMM's widest tile


@operator(in_place="residual", autocast=("x",))
def linear_int4(
    x: AnyArray,
    codes: AnyArray,
    scales: AnyArray,
    rows: int,
    columns: int,
    bias: AnyArray | None,
    activation: str | None,
    gate: AnyArray | None,
    residual: AnyArray | None,
    *,
    out: AnyArray | None = None,
) -> AnyArray:
    require_rows("x", x)
    if surely(x.shape[-1] != columns):
        raise ValueError(f"x has {x.shape[-1]} columns but weight has {columns}")
    int4.require_int4(("weight.codes", "weight.scales"), codes, scales, rows, columns)
    return output(out, require_tail(x, rows, bias, activation, gate, residual), x.dtype, like=x)


def _by_gemm(x: lw.Array, codes: lw.Array, scales: lw.Array, tail: Tail, result: lw.Array) -> None:
    n, k = result.shape[-1], x.shape[-1]
    padded = int4.padded_columns(k)
    slabs = max(lw.cdiv(n * padded * x.dtype.itemsize, _SLAB_BYTES), 1)
    slab_rows = round_up(lw.cdiv(n, slabs), _SLAB_UNIT)
    slab = lw.empty((min(slab_rows, n), padded), x.dtype, like=x)
    for first in range(0, n, slab_rows):
        end = min(first + slab_rows, n)
        tiles = slice(first // int4.TILE_ROWS, lw.cdiv(end, int4.TILE_ROWS))
        weight = slab[: end - first]
        int4.launch_dequantize(codes[tiles], scales[tiles], weight)
        gemm(x, weight[:, :k], result[..., first:end], tail.of_columns(first, end).epilogue())


@implementation(linear_int4)
def _launch_linear_int4(
    x: lw.Array,
    codes: lw.Array,
    scales: lw.Array,
    bias: lw.Array | None,
    activation: str | None,
    gate: lw.Array | None,
    residual: lw.Array | None,
    result: lw.Array,
) -> None:
    if not result.size:
        return
    if x.ndim == 1:
        x, result, residual = x.unsqueeze(0), result.unsqueeze(0), residual and residual.unsqueeze(0)
    if x.dtype is lw.f32:  # which the tensor cores do not take. Rounding it costs a fiftieth of the weight's error.
        x = padded_copy(x, lw.bf16)
    require_mma("x", x)
    tail = Tail(bias, activation, gate, residual)
    if tail.suits_gemv(x, _GEMV_ROWS):
        tail.after_gemv(x, Weight(codes, scales, result.shape[-1]), result)
    else:
        _by_gemm(x, codes, scales, tail, result)
