"""LayerNorm and its gradients.

One pass gives the variance as `mean(x²) - mean²`, which loses at most one bit while the mean is within the spread. Any
other row takes a second pass, around the first one's mean. That also finds the mean's own rounding error, so a row
keeps its accuracy however large its mean is.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

import lanewise as lw
from lanewise.ops.common.checks import output, require_array
from lanewise.ops.common.results import AnyArray, empty
from lanewise.ops.registry import backward, implementation, operator
from lanewise.ops.rowwise import backward as row_backward
from lanewise.ops.rowwise import forward
from lanewise.ops.rowwise.backward import Elements, Formula, GradientRow, Gradients
from lanewise.ops.rowwise.forward import Row, RowArgs
from lanewise.ops.rowwise.rows import require_norm


@lw.device
def standardizer(row: Row, eps: float) -> Callable[[lw.Tile], lw.Tile]:
    """The function that gives the row a mean of 0 and a variance of 1. It takes two of the row's terms."""
    mean, mean_square = row.means(lambda x: x, lambda x: x**2)
    variance = mean_square - mean**2
    mean_error = lw.f32(0)
    is_accurate = mean**2 <= variance
    if row.any(~is_accurate):
        error, mean_square = row.means_again(lambda x: x - mean, lambda x: (x - mean) ** 2, padding=mean)
        mean_error = lw.where(is_accurate, 0.0, error)
        variance = lw.where(is_accurate, variance, lw.maximum(mean_square - error**2, 0.0))
    inv_std = lw.rsqrt(variance + eps)
    correction = -mean_error * inv_std
    return lambda x: lw.fma(x - mean, inv_std, correction)


@lw.kernel
def layer_norm_kernel(args: RowArgs, eps: float, *, CONFIG: lw.Const) -> None:
    def normalize_row(row: Row) -> None:
        standardize = standardizer(row, eps)

        def normalize(x: lw.Tile, weight: lw.Tile | None, bias: lw.Tile | None) -> lw.Tile:
            y = standardize(x)
            y = y if weight is None else y * weight
            return y if bias is None else y + bias

        row.store(normalize)

    Row(args, CONFIG, terms=2).take_turns(normalize_row)


def _row_gradients(row: GradientRow) -> Gradients:
    mean, mean_grad = row.means(lambda own: (own.x, own.weighted_grad))

    def moments(own: Elements) -> tuple[lw.Tile, ...]:
        centered = lw.where(own.is_inside, own.x - mean, 0.0)
        return centered, centered * centered, centered * own.weighted_grad

    mean_error, mean_square, mean_product = row.means(moments)
    inv_std = row.inverse_root(lw.maximum(mean_square - mean_error**2, 0.0))
    slope = (mean_product - mean_error * mean_grad) * inv_std

    def gradients(own: Elements) -> tuple[lw.Tile, tuple[lw.Tile, lw.Tile]]:
        normalized = (own.x - mean - mean_error) * inv_std
        grad_x = (own.weighted_grad - mean_grad - normalized * slope) * inv_std
        return grad_x, (own.grad * normalized, own.grad)

    return gradients


@operator(in_place="x", rows=("x",))
def layer_norm(
    x: AnyArray,
    weight: AnyArray | None = None,
    bias: AnyArray | None = None,
    eps: float = 1e-5,
    *,
    out: AnyArray | None = None,
) -> AnyArray:
    """`(x - mean) / sqrt(variance + eps) * weight + bias` along the last axis, in f32, returned in the type of `x`.

    `out` may be `x` itself, but may not overlap an input in any other way.
    """
    require_norm(x, eps, weight=weight, bias=bias)
    return output(out, x.shape, x.dtype, like=x)


@implementation(layer_norm)
def _launch_layer_norm(
    x: lw.Array, weight: lw.Array | None, bias: lw.Array | None, eps: float, result: lw.Array
) -> None:
    forward.launch(layer_norm_kernel, x, result, (weight, bias), {"eps": eps})


@operator(rows=("grad", "x"), int_flags=("frozen_weight",))
def layer_norm_backward(
    grad: AnyArray, x: AnyArray, weight: AnyArray | None, bias: AnyArray | None, eps: float, frozen_weight: bool
) -> tuple[AnyArray, AnyArray | None, AnyArray | None]:
    """The gradients of `x`, `weight` and `bias`. The bias is not read: it gives the last one's type, or is None."""
    require_norm(x, eps, weight=weight, bias=bias)
    require_array("grad", grad, [x.dtype], x.shape)
    grad_weight = None if weight is None or frozen_weight else empty(weight.shape, weight.dtype, like=x)
    grad_bias = None if bias is None else empty(bias.shape, bias.dtype, like=x)
    return empty(x.shape, x.dtype, like=x), grad_weight, grad_bias


@implementation(layer_norm_backward)
def _launch_backward(
    grad: lw.Array, x: lw.Array, weight: lw.Array | None, eps: float, result: tuple[lw.Array | None, ...]
) -> None:
    row_backward.launch(Formula(_row_gradients, passes=(2, 3)), grad, x, weight, eps, result)


@backward(layer_norm)
def _layer_norm_gradients(
    grad: AnyArray, needs: Collection[str], x: AnyArray, weight: AnyArray | None, bias: AnyArray | None, eps: float
) -> dict[str, AnyArray | None]:
    found = layer_norm_backward(grad, x, weight, bias if "bias" in needs else None, eps, "weight" not in needs)
    return dict(zip(("x", "weight", "bias"), found, strict=True))
