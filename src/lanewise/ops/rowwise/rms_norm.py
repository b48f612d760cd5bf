"""RMSNorm, alone or fused with the addition of a residual, and its gradients."""

from __future__ import annotations

from collections.abc import Callable, Collection

import lanewise as lw
from lanewise.ops.common.checks import output, require_array, require_finite
from lanewise.ops.common.results import AnyArray, empty
from lanewise.ops.registry import backward, implementation, operator
from lanewise.ops.rowwise import backward as row_backward
from lanewise.ops.rowwise import forward
from lanewise.ops.rowwise.backward import Elements, Formula, GradientRow, Gradients
from lanewise.ops.rowwise.forward import Row, RowArgs
from lanewise.ops.rowwise.rows import require_norm


def normalizer(row: Row, eps: float) -> Callable[[lw.Tile], lw.Tile]:
    """The function that gives the row a mean square of 1. It takes one of the row's terms."""
    (mean_square,) = row.means(lambda x: x**2)
    inv_rms = lw.rsqrt(mean_square + eps)
    return lambda x: x * inv_rms


@lw.kernel
def rms_norm_kernel(
    args: RowArgs, eps: float, weight_offset: float | None, *, CONFIG: lw.Const, ROUND_BEFORE_WEIGHT: lw.Const
) -> None:
    row = Row(args, CONFIG, terms=1)
    divide_by_rms = normalizer(row, eps)

    def normalize(x: lw.Tile, weight: lw.Tile | None) -> lw.Tile:
        normalized = divide_by_rms(x)
        if weight is None:
            return normalized
        if ROUND_BEFORE_WEIGHT:
            normalized = lw.f32(args.x.dtype(normalized))
        return normalized * (weight if weight_offset is None else weight + weight_offset)

    row.store(normalize)


def _row_gradients(row: GradientRow) -> Gradients:
    mean_square, mean_product = row.means(lambda own: (own.x * own.x, own.x * own.weighted_grad))
    inv_rms = row.inverse_root(mean_square)
    slope = mean_product * inv_rms

    def gradients(own: Elements) -> tuple[lw.Tile, tuple[lw.Tile]]:
        normalized = own.x * inv_rms
        return (own.weighted_grad - normalized * slope) * inv_rms, (own.grad * normalized,)

    return gradients


def _require_rms_norm(x: lw.ArrayLike, weight: lw.ArrayLike | None, eps: float, weight_offset: float) -> None:
    require_norm(x, eps, weight=weight)
    require_finite("weight_offset", weight_offset)
    if weight is None and weight_offset:
        raise ValueError("weight_offset is added to weight, which is None")


@operator(in_place="x", rows=("x",))
def rms_norm(
    x: AnyArray,
    weight: AnyArray | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out: AnyArray | None = None,
) -> AnyArray:
    """`x / sqrt(mean(x², axis=-1) + eps) * (weight + weight_offset)`, computed in f32 and returned in the type of `x`.

    `round_before_weight` rounds the normalised value to the type of `x` before the weight, as Llama does. `out` may
    be `x` itself, but may not overlap an input in any other way.
    """
    _require_rms_norm(x, weight, eps, weight_offset)
    return output(out, x.shape, x.dtype, like=x)


@operator(rows=("x", "residual"))
def add_rms_norm(
    x: AnyArray,
    residual: AnyArray,
    weight: AnyArray | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> tuple[AnyArray, AnyArray]:
    """`rms_norm(x + residual, ...)` and `x + residual`, with the same bits as those two steps give, in one launch."""
    _require_rms_norm(x, weight, eps, weight_offset)
    require_array("residual", residual, [x.dtype], x.shape)
    return empty(x.shape, x.dtype, like=x), empty(x.shape, x.dtype, like=x)


@implementation(rms_norm)
@implementation(add_rms_norm)
def _launch_rms_norm(
    x: lw.Array,
    weight: lw.Array | None,
    eps: float,
    weight_offset: float,
    round_before_weight: bool,
    result: lw.Array | tuple[lw.Array, lw.Array],
    residual: lw.Array | None = None,
) -> None:
    y, total = result if isinstance(result, tuple) else (result, None)
    settings = {"eps": eps, "weight_offset": weight_offset or None, "ROUND_BEFORE_WEIGHT": round_before_weight}
    forward.launch(rms_norm_kernel, x, y, (weight,), settings, residual=residual, total=total)


@operator(rows=("grad", "x", "grad_sum"), int_flags=("frozen_weight",))
def rms_norm_backward(
    grad: AnyArray,
    x: AnyArray,
    weight: AnyArray | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    grad_sum: AnyArray | None = None,
    frozen_weight: bool = False,
) -> tuple[AnyArray, AnyArray | None]:
    """The gradients of `x` and `weight`, given that of `rms_norm(x, weight, eps)`. Equal inputs give equal bits.

    The second is None if `weight` is None or `frozen_weight`. For `add_rms_norm`, `x` is the sum that it returned and
    `grad_sum` the gradient of that sum; the first result is then the gradient of both its `x` and its `residual`.
    """
    _require_rms_norm(x, weight, eps, weight_offset)
    require_array("grad", grad, [x.dtype], x.shape)
    require_array("grad_sum", grad_sum, [x.dtype], x.shape)
    grad_x = empty(x.shape, x.dtype, like=x)
    return grad_x, None if weight is None or frozen_weight else empty(weight.shape, weight.dtype, like=x)


@implementation(rms_norm_backward)
def _launch_backward(
    grad: lw.Array,
    x: lw.Array,
    weight: lw.Array | None,
    eps: float,
    weight_offset: float,
    grad_sum: lw.Array | None,
    result: tuple[lw.Array, lw.Array | None],
) -> None:
    formula = Formula(_row_gradients, passes=(2,))
    row_backward.launch(formula, grad, x, weight, eps, result, grad_total=grad_sum, weight_offset=weight_offset)


@backward(rms_norm)
def _rms_norm_gradients(
    grad: AnyArray, needs: Collection[str], x: AnyArray, weight: AnyArray | None, eps: float, weight_offset: float
) -> dict[str, AnyArray | None]:
    is_frozen = "weight" not in needs
    grad_x, grad_weight = rms_norm_backward(grad, x, weight, eps, weight_offset=weight_offset, frozen_weight=is_frozen)
    return {"x": grad_x, "weight": grad_weight}


@backward(add_rms_norm, saves=lambda result: {"total": result[1]})
def _add_rms_norm_gradients(
    grad: tuple[AnyArray | None, AnyArray | None],
    needs: Collection[str],
    total: AnyArray,
    weight: AnyArray | None,
    eps: float,
    weight_offset: float,
) -> dict[str, AnyArray | None]:
    grad_y, grad_sum = grad
    if grad_y is None:
        return {"x": grad_sum, "residual": grad_sum}
    grad_x, grad_weight = rms_norm_backward(
        grad_y, total, weight, eps, weight_offset=weight_offset, grad_sum=grad_sum, frozen_weight="weight" not in needs
    )
    return {"x": grad_x, "residual": grad_x, "weight": grad_weight}
