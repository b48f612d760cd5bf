"""`ops.rms_norm_linear`: one fused launch for a few rows, and `rms_norm` then `matmul` for more."""

from __future__ import annotations

import math

import lanewise as lw
from lanewise.layout import blocked
from lanewise.ops.common import pdl
from lanewise.ops.common.checks import FLOATS, output, require_array
from lanewise.ops.common.epilogue import Epilogue
from lanewise.ops.common.results import AnyArray, surely
from lanewise.ops.common.structs import pack
from lanewise.ops.decode import config as decode_config
from lanewise.ops.decode.gemv import GemvArgs, norm_gemv
from lanewise.ops.gemm.api import matmul
from lanewise.ops.registry import implementation, operator
from lanewise.ops.rowwise.rms_norm import rms_norm
from lanewise.ops.rowwise.rows import merged_rows, require_norm, row_tile

_PROJECTIONS = {None: 1, "swiglu": 2}  # that an activation takes
_EPILOGUE_TILE = (4, 512)
_EPILOGUE_THREADS = 256


@operator(in_place="residual", autocast=("x", "weight"), promises={"weight": "constant_weights"})
def rms_norm_linear(
    x: AnyArray,
    gamma: AnyArray | None,
    weight: AnyArray,
    eps: float = 1e-6,
    *,
    residual: AnyArray | None = None,
    activation: str | None = None,
    constant_weights: bool = False,
    out: AnyArray | None = None,
) -> AnyArray:
    """`activation(rms_norm(x, gamma, eps, round_before_weight=True) @ weight.T) + residual`, in the type of `x`.

    `weight` is [N, K], and up to 8 rows take one launch. `gamma=None` skips the norm. With `activation="swiglu"`,
    `weight` is the gate's [N, K] on top of the up projection's. It accumulates in f32, and `out` may be `residual`.

    `constant_weights` promises that no kernel that may still be running writes `gamma` or `weight`. They are then
    loaded while the kernels ahead in the stream finish.
    """
    require_norm(x, eps, gamma=gamma)
    require_array("weight", weight, FLOATS)
    if weight.ndim != 2 or surely(weight.shape[1] != x.shape[-1]):
        raise ValueError(f"weight must have shape (N, {x.shape[-1]}), as x has {x.shape}; found {weight.shape}")
    if activation not in _PROJECTIONS:
        raise ValueError(f'activation must be None or "swiglu"; found {activation!r}')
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


@implementation(rms_norm_linear)
def _launch_rms_norm_linear(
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
    target = lw.target_of(x)
    has_many_rows = math.prod(x.shape[:-1]) > decode_config.MMA_ROWS
    uses_matmul = has_many_rows and decode_config.suits_matmul(x, weight, target)
    if gamma is not None and (uses_matmul or not decode_config.can_stage_rows(x)):
        x = rms_norm(x, gamma, eps, round_before_weight=True)
        gamma = None
    if uses_matmul:
        _by_matmul(x, weight, residual, activation, result)
        return

    x, y, [residual] = merged_rows(x, result, residual)
    stacked = weight.reshape(_PROJECTIONS[activation], y.shape[-1], x.shape[-1])
    config, grid = decode_config.choose(x, stacked, gamma is not None, constant_weights, target)
    epilogue = pack(Epilogue, activation=activation, residual=residual)
    constant_args = ("args.gamma", "args.weight") if constant_weights else ()
    launch = pdl.launch(norm_gemv, target, grid, config.threads, constant_args=constant_args)
    launch(pack(GemvArgs, x=x, gamma=gamma, weight=stacked, epilogue=epilogue, y=y, eps=eps), CONFIG=config)
