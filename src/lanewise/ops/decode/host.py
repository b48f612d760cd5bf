"""`ops.rms_norm_linear`: checks its arguments, and chooses between one fused launch and `rms_norm` then `matmul`."""

from __future__ import annotations

import math
from typing import Any

import lanewise as lw
from lanewise.ops.checks import FLOATS, require_array, require_norm, require_output
from lanewise.ops.decode import kernel, plans
from lanewise.ops.gemm.host import matmul
from lanewise.ops.norm import rms_norm
from lanewise.ops.rows import merge_rows


def _normalised(x: lw.Array, gamma: lw.Array | None, eps: float) -> lw.Array:
    return x if gamma is None else rms_norm(x, gamma, eps, round_before_weight=True)


def _by_matmul(x: lw.Array, weight: lw.Array, parts: int, residual: lw.Array | None, out: lw.Array) -> None:
    transposed = weight.as_strided(weight.shape[::-1], weight.strides[::-1])
    if parts == 1 and residual is None:
        matmul(x, transposed, out=out)
        return
    sums, residual, out = merge_rows(matmul(x, transposed, out_dtype=lw.f32), residual, out)
    (rows, columns), pdl = kernel.FINISHED_AT_ONCE, lw.target_of(x).matches("sm_90+")
    grid = math.prod(out.shape[:-2]) * lw.cdiv(out.shape[-2], rows) * lw.cdiv(out.shape[-1], columns)
    kernel.finish_sums.configure(grid, 256, pdl=pdl)(sums, residual, out, PARTS=parts, PDL=pdl)


def _fused(
    x: lw.Array, gamma: Any, weight: lw.Array, eps: float, parts: int, residual: Any, out: lw.Array, is_constant: bool
) -> None:
    if not plans.stages_rows(x):
        x, gamma = _normalised(x, gamma, eps), None
    n, (x, residual, out) = out.shape[-1], merge_rows(x, residual, out)
    stacked = weight.as_strided((parts, n, x.shape[-1]), ((parts - 1) * n * weight.strides[0], *weight.strides))
    plan, grid = plans.choose(x, stacked, gamma is not None, is_constant, lw.target_of(x))
    launch = kernel.project.configure(grid, plan.threads, pdl=plan.pdl, constant_args=("gamma", "weight") * is_constant)
    launch(x, gamma, stacked, residual, out, eps, PLAN=plan)


@lw.operator
def rms_norm_linear(
    x: Any,
    gamma: Any,
    weight: Any,
    eps: float = 1e-6,
    *,
    residual: Any = None,
    activation: str | None = None,
    constant_weights: bool = False,
    out: Any = None,
) -> Any:
    """`activation(rms_norm(x, gamma, eps, round_before_weight=True) @ weight.T) + residual`, in the type of `x`.

    `weight` is [N, K], and up to 8 rows take one launch. `gamma=None` skips the norm. With `activation="swiglu"`,
    `weight` is the gate's [N, K] on top of the up projection's. Sums are in f32, and `out` may be `residual`.

    `constant_weights` promises that no kernel that may still be running writes `gamma` or `weight`. They are then
    loaded while the kernels ahead in the stream finish.
    """
    eps, _ = require_norm(x, gamma, eps, name="gamma")
    require_array("weight", weight, FLOATS)
    if weight.ndim != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(f"weight must have shape (N, {x.shape[-1]}), as x has {x.shape}; found {weight.shape}")
    if not isinstance(activation, str | None) or activation not in (None, "swiglu"):
        raise ValueError(f'activation must be None or "swiglu"; found {activation!r}')
    parts = 1 if activation is None else 2
    if weight.shape[0] % parts:
        raise ValueError(f"for swiglu, weight is gate and up stacked, so its rows are even; found {weight.shape}")
    shape = (*x.shape[:-1], weight.shape[0] // parts)
    if residual is not None:
        require_array("residual", residual, FLOATS, shape)
    if out is None:
        out = lw.empty(shape, x.dtype, like=x)
    else:
        require_array("out", out, [x.dtype], shape)
        require_output(out, {"x": x, "gamma": gamma, "weight": weight, "residual": residual}, in_place="residual")
    if not out.size:
        return out
    if math.prod(x.shape[:-1]) > plans.AT_ONCE and plans.suits_matmul(x, weight, lw.target_of(x)):
        _by_matmul(_normalised(x, gamma, eps), weight, parts, residual, out)
    else:
        _fused(x, gamma, weight, eps, parts, residual, out, bool(constant_weights))
    return out
