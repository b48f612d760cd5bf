"""A norm, its modulation and, if asked, the quantisation of the result, in one pass."""

from __future__ import annotations

import lanewise as lw
from lanewise.ops.common.checks import require_broadcast, require_choice
from lanewise.ops.common.results import AnyArray, empty
from lanewise.ops.layers import int8
from lanewise.ops.layers.quantized import FORMATS, QuantizedArray, standing_for
from lanewise.ops.registry import implementation, operator
from lanewise.ops.rowwise import forward
from lanewise.ops.rowwise.config import forward_config
from lanewise.ops.rowwise.forward import Row, RowArgs
from lanewise.ops.rowwise.layer_norm import standardizer
from lanewise.ops.rowwise.rms_norm import normalizer
from lanewise.ops.rowwise.rows import require_norm


@lw.kernel
def modulated_norm_kernel(
    args: RowArgs,
    weight: lw.Tensor | None,
    bias: lw.Tensor | None,
    scale: lw.Tensor | None,
    shift: lw.Tensor | None,
    row_scales: lw.Tensor | None,
    eps: float,
    *,
    CONFIG: lw.Const,
    NORM: lw.Const,
    IS_PADDED: lw.Const,
) -> None:
    row = Row(args, CONFIG, terms=2 if NORM == "layer" else 1, operands=(weight, bias, scale, shift))
    normalize = standardizer(row, eps) if NORM == "layer" else normalizer(row, eps)

    def modulate(
        x: lw.Tile, weight: lw.Tile | None, bias: lw.Tile | None, scale: lw.Tile | None, shift: lw.Tile | None
    ) -> lw.Tile:
        y = normalize(x)
        y = y if weight is None else y * weight
        y = y if bias is None else y + bias
        y = y if scale is None else lw.fma(y, scale, y)
        return y if shift is None else y + shift

    if row_scales is None:
        row.store(modulate)
    else:
        int8.store_quantized(row, modulate, args, row_scales, CONFIG, clears_padding=IS_PADDED)


def _require_modulated_norm(x: lw.ArrayLike, scale: lw.ArrayLike | None, shift: lw.ArrayLike | None, norm: str) -> None:
    require_broadcast("scale", scale, x.shape)
    require_broadcast("shift", shift, x.shape)
    require_choice("norm", norm, ("layer", "rms"))


@operator(name="modulated_norm")
def plain_modulated_norm(
    x: AnyArray,
    scale: AnyArray | None,
    shift: AnyArray | None,
    weight: AnyArray | None,
    bias: AnyArray | None,
    eps: float,
    norm: str,
) -> AnyArray:
    require_norm(x, eps, weight=weight, bias=bias)
    _require_modulated_norm(x, scale, shift, norm)
    return empty(x.shape, x.dtype, like=x)


@operator()
def modulated_norm_int8(
    x: AnyArray,
    scale: AnyArray | None,
    shift: AnyArray | None,
    weight: AnyArray | None,
    bias: AnyArray | None,
    eps: float,
    norm: str,
) -> tuple[AnyArray, AnyArray]:
    require_norm(x, eps, weight=weight, bias=bias)
    _require_modulated_norm(x, scale, shift, norm)
    return int8.new_rows(x)


@implementation(plain_modulated_norm)
@implementation(modulated_norm_int8)
def _launch_modulated_norm(
    x: lw.Array,
    scale: lw.Array | None,
    shift: lw.Array | None,
    weight: lw.Array | None,
    bias: lw.Array | None,
    eps: float,
    norm: str,
    result: lw.Array | tuple[lw.Array, lw.Array],
) -> None:
    y, row_scales = result if isinstance(result, tuple) else (result, None)
    if row_scales is None and not y.size:
        return
    columns = x.shape[-1]
    target = lw.target_of(x)
    config = int8.row_config(columns, target) if row_scales else forward_config(columns, x.dtype, target)
    is_padded = row_scales is not None and (columns == 0 or columns % config.layout.extents[1] != 0)
    operands = {"weight": weight, "bias": bias, "scale": scale, "shift": shift}
    forward.launch_with(
        config,
        modulated_norm_kernel,
        x,
        y,
        (),
        {"eps": eps, "NORM": norm, "IS_PADDED": is_padded},
        **{name: array and array.broadcast_to(x.shape) for name, array in operands.items()},
        row_scales=row_scales and row_scales.unsqueeze(-1),
    )


def modulated_norm(
    x: AnyArray,
    scale: AnyArray | None = None,
    shift: AnyArray | None = None,
    *,
    weight: AnyArray | None = None,
    bias: AnyArray | None = None,
    eps: float = 1e-6,
    norm: str = "layer",
    quantize: str | None = None,
) -> AnyArray | QuantizedArray:
    """`(norm(x) * weight + bias) * (1 + scale) + shift` along the last axis, in f32: a diffusion model's AdaLN.

    `norm` is "layer" or "rms". `scale` and `shift` broadcast to `x`. The result has the type of `x`, or with
    `quantize="int8"` is a `QuantizedArray` for `linear`.
    """
    if quantize is None:
        return plain_modulated_norm(x, scale, shift, weight, bias, eps, norm)
    require_choice("quantize", quantize, (None, *FORMATS))
    return standing_for(x, modulated_norm_int8(x, scale, shift, weight, bias, eps, norm), quantize)
