"""The GEMV's host code."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

import lanewise as lw
from lanewise.ops.common import pdl, rotation
from lanewise.ops.common.copies import padded_copy
from lanewise.ops.common.epilogue import Epilogue
from lanewise.ops.common.results import round_up
from lanewise.ops.common.structs import on_host, pack
from lanewise.ops.gemv.config import can_stage_rows, choose, has_mma
from lanewise.ops.gemv.kernel import KERNELS
from lanewise.ops.gemv.operands import GemvArgs, Matrix, Part
from lanewise.ops.gemv.staging import rotated
from lanewise.ops.rowwise.rms_norm import rms_norm
from lanewise.ops.rowwise.rows import merged_rows, row_tile

_ROTATION_THREADS = 128
_ROTATION_TILE = (1, 8 * _ROTATION_THREADS)


def _has_flat_tiles(x: lw.Array) -> bool:
    return not x.size or x.shape[1] == 1 or x.strides[1] == x.shape[2] * x.strides[2]


class Weight(NamedTuple):
    """Floats of [N, K] with no scales, or the codes and scales of INT8 or int4."""

    codes: lw.Array
    scales: lw.Array | None
    rows: int

    def with_flat_tiles(self) -> Weight:
        """Itself, unless it is int4 and needs a copy for the tiles along K to follow one another."""
        if self.scales is None or self.codes.dtype is lw.i8 or all(map(_has_flat_tiles, (self.codes, self.scales))):
            return self
        return Weight(padded_copy(self.codes), padded_copy(self.scales), self.rows)

    def matrix(self, bias: lw.Array | None) -> Matrix:
        if self.scales is None or self.codes.dtype is lw.i8:
            return pack(Matrix, values=self.codes, groups=None, scales=self.scales, bias=bias)
        codes, groups = (x.reshape(x.shape[0], math.prod(x.shape[1:])) for x in (self.codes, self.scales))
        return pack(Matrix, values=codes, groups=groups, scales=None, bias=bias)


def takes_quantized(x: lw.Array) -> bool:
    """Whether `project` can multiply these rows by quantised weights. It can multiply any by floats."""
    return has_mma(x.dtype, lw.target_of(x)) and x.shape[-1] > 0


@lw.kernel
def rotate_rows(x: lw.Tensor, y: lw.Tensor) -> None:
    pdl.wait_and_launch_dependents()
    layout = lw.layout.blocked(_ROTATION_TILE, lw.block.size, vector=8)
    values = lw.block.load(row_tile(x, _ROTATION_TILE, lw.block_idx.x, lw.block_idx.y), layout)
    rotated(values).store(row_tile(y, _ROTATION_TILE, lw.block_idx.x, lw.block_idx.y))


def _rotated_copy(x: lw.Array) -> lw.Array:
    y = lw.empty((*x.shape[:-1], round_up(x.shape[-1], rotation.GROUP)), x.dtype, like=x)
    grid = math.prod(x.shape[:-1]), lw.cdiv(y.shape[-1], _ROTATION_TILE[1])
    pdl.launch(rotate_rows, lw.target_of(x), grid, _ROTATION_THREADS)(x, y)
    return y


def arguments(
    x: lw.Array,
    weights: Sequence[Weight],
    result: lw.Array,
    gamma: lw.Array | None,
    eps: float,
    biases: Sequence[lw.Array],
    activation: str | None,
    residual: lw.Array | None,
) -> GemvArgs:
    x, y, [residual] = merged_rows(x, result, residual)
    matrices = tuple(weight.matrix(bias) for weight, bias in itertools.zip_longest(weights, biases))
    if activation == "swiglu":
        parts = [pack(Part, projections=matrices, residual=residual, y=y)]
    else:
        edges = itertools.pairwise(itertools.accumulate((weight.rows for weight in weights), initial=0))
        parts = [
            pack(Part, projections=(matrix,), residual=residual and residual[..., first:end], y=y[..., first:end])
            for matrix, (first, end) in zip(matrices, edges, strict=True)
            if end > first
        ]
    return pack(GemvArgs, x=x, gamma=gamma, parts=tuple(parts), epilogue=Epilogue(activation=activation), eps=eps)


def project(
    x: lw.Array,
    weights: Sequence[Weight],
    result: lw.Array,
    *,
    gamma: lw.Array | None = None,
    eps: float = 0.0,
    biases: Sequence[lw.Array] = (),
    activation: str | None = None,
    residual: lw.Array | None = None,
    is_constant: bool = False,
) -> None:
    """`activation(norm(x) @ weights.T + biases) + residual`. It reads the weights once for each 16 rows.

    The weights have one format, and act as if stacked along N. For "swiglu" they are the gate and the up projection.
    """
    if not result.size:
        return
    if gamma is not None and not can_stage_rows(x):
        x = rms_norm(x, gamma, eps, round_before_weight=True)
        gamma = None
    target = lw.target_of(x)
    flat = [weight.with_flat_tiles() for weight in weights]
    is_constant = is_constant and all(map(operator.is_, flat, weights))  # a copy has only just been written
    args = arguments(x, flat, result, gamma, eps, biases, activation, residual)
    config, grid = choose(args, is_constant, target)
    if config.format == "int8" and not config.staged_k:
        args = pack(args._replace, x=_rotated_copy(on_host(args.x)))
    constant_args = ["args.gamma", *(f"args.parts[{i}].projections" for i in range(len(args.parts)))]
    kernel = KERNELS[config.min_blocks]
    launch = pdl.launch(kernel, target, grid, config.threads, constant_args=constant_args if is_constant else ())
    launch(args, CONFIG=config)
