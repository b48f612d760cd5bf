"""Shapes a GEMM for the chip's kernel, and launches it."""

from __future__ import annotations

import math
from typing import Protocol

import lanewise as lw
from lanewise import nv
from lanewise.ops.common import copies
from lanewise.ops.common.epilogue import Epilogue
from lanewise.ops.common.scheduler import Schedule
from lanewise.ops.common.structs import pack
from lanewise.ops.gemm import ampere, blackwell, cdna, hopper, operands, split_k
from lanewise.ops.gemm.arguments import GemmArgs
from lanewise.ops.gemm.config import GemmConfig, Problem, TileConfig, accumulator_dtype

LONGEST = 2**31 - 2**24  # of any axis
_WITHOUT_INTEGER_TCGEN05 = "sm_103a sm_107a"


class Backend(Protocol):
    """A chip's module."""

    def choose(self, problem: Problem, target: lw.Target) -> GemmConfig: ...

    def launch(self, args: GemmArgs, tile: TileConfig, clusters: int, target: lw.Target) -> None:
        """`args` has arrays, and `clusters` is how many would each take one tile."""


def backend_for(dtype: lw.DType, target: lw.Target) -> Backend:
    if target.is_amd:
        return cdna
    if target.supports(nv.tcgen05_mma) and not (dtype.is_integer and target.matches(_WITHOUT_INTEGER_TCGEN05)):
        return blackwell
    return hopper if target.supports(nv.wgmma_mma_async) else ampere


def gemm(a: lw.Array, b: lw.Array, c: lw.Array, epilogue: Epilogue) -> None:
    """`a` is [..., M, K], `b` is [..., N, K], and `c` has the whole batch."""
    layers = copies.merged(c, c.ndim - 2)
    if layers is None:
        staged = lw.empty(c.shape, c.dtype, like=c)
        gemm(a, b, staged, epilogue)
        copies.copy(staged, c)
        return
    if not a.shape[-1]:
        split_k.reduce(None, epilogue, layers)
        return
    if math.prod(b.shape[:-2]) == 1 < layers.shape[0]:  # then the batch is just more rows
        a_rows = copies.merged(a, a.ndim - 1)
        c_rows = copies.merged(layers, 2)
        if a_rows and c_rows and a_rows.shape[0] <= LONGEST:
            gemm(a_rows, b.reshape(b.shape[-2:]), c_rows, epilogue)
            return
    _launch(a, b, c.shape[:-2], layers, epilogue)


def _launch(a: lw.Array, b: lw.Array, batch_shape: tuple[int, ...], c: lw.Array, epilogue: Epilogue) -> None:
    left = operands.as_operand(a, batch_shape)
    right = operands.as_operand(b, batch_shape)
    batch, m, n = c.shape
    problem = Problem(batch, m, n, a.shape[-1], a.dtype, c.dtype, left.is_k_major, right.is_k_major)
    target = lw.target_of(a)
    backend = backend_for(a.dtype, target)
    config = backend.choose(problem, target)
    schedule = Schedule(lw.cdiv(problem.k_blocks, config.splits), config.splits, config.band)

    def launch(result: lw.Array, own_epilogue: Epilogue) -> None:
        args = pack(GemmArgs, a=left, b=right, c=result, epilogue=own_epilogue, schedule=schedule)
        backend.launch(args, config.tile, problem.clusters(config), target)

    if config.splits == 1:
        launch(c, epilogue)
    else:
        padded_n = n + -n % 4  # rows for TMA
        partials = lw.empty((batch, config.splits, m, padded_n), accumulator_dtype(a.dtype), like=a)
        launch(partials.reshape(-1, m, padded_n), Epilogue())
        split_k.reduce(partials, epilogue, c)
