"""Shapes a GEMM for the chip's kernel, and launches it."""

from __future__ import annotations

import functools
import math
import os
from dataclasses import dataclass, field
from typing import Protocol

import lanewise as lw
from lanewise import nv
from lanewise.ops.common import copies
from lanewise.ops.common.epilogue import Epilogue
from lanewise.ops.common.scheduler import Schedule
from lanewise.ops.common.structs import pack
from lanewise.ops.gemm import ampere, blackwell, cdna, epilogue_arrays, hopper, hopper_choice, operands, split_k
from lanewise.ops.gemm.arguments import GemmArgs
from lanewise.ops.gemm.config import SWIZZLE, GemmConfig, Problem, TileConfig, accumulator_dtype

LONGEST = 2**31 - 2**24  # of any axis
_VARYING = 3  # row counts for one weight, after which more are to be expected
_ENOUGH_CORES = 4  # to compile kernels that may never be needed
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
    """`a` is [..., M, K], `b` is [..., N, K], and `c` has the whole batch. The epilogue's arrays broadcast to `c`."""
    layers = copies.merged(c, c.ndim - 2)
    if layers is None:
        staged = lw.empty(c.shape, c.dtype, like=c)
        gemm(a, b, staged, epilogue)
        copies.copy(staged, c)
        return
    epilogue = epilogue_arrays.in_layers(epilogue, c.shape)
    if not a.shape[-1]:
        split_k.reduce(None, epilogue_arrays.for_kernel(epilogue), layers)
        return
    if math.prod(b.shape[:-2]) == 1 < layers.shape[0]:  # then the batch is just more rows
        a_rows = copies.merged(a, a.ndim - 1)
        c_rows = copies.merged(layers, 2)
        of_rows = epilogue_arrays.in_rows(epilogue)
        if a_rows and c_rows and of_rows and a_rows.shape[0] <= LONGEST:
            gemm(a_rows, b.reshape(b.shape[-2:]), c_rows, of_rows)
            return
    _launch(a, b, c.shape[:-2], layers, epilogue_arrays.for_kernel(epilogue))


def _without_wrapping(config: GemmConfig, problem: Problem, b_dtype: lw.DType) -> GemmConfig:
    """With splits so short that no i32 sum can wrap, for integers that stand for real numbers."""
    largest_product = math.prod(max(-dtype.lowest, dtype.highest) for dtype in (problem.input_dtype, b_dtype))
    splits = lw.cdiv(problem.k_blocks, int(lw.i32.highest // largest_product) // SWIZZLE)
    if splits <= config.splits:
        return config
    return config._replace(splits=splits, tile=config.tile._replace(overlaps_epilogue=False))


def _launch(a: lw.Array, b: lw.Array, batch_shape: tuple[int, ...], c: lw.Array, epilogue: Epilogue) -> None:
    left = operands.as_operand(a, batch_shape)
    right = operands.as_operand(b, batch_shape)
    batch, m, n = c.shape
    problem = Problem(batch, m, n, a.shape[-1], a.dtype, c.dtype, left.is_k_major, right.is_k_major)
    problem = problem._replace(
        is_scaled=epilogue.is_scaled, has_tail=epilogue.rounds_head, tail_matrices=len(epilogue.matrices)
    )
    target = lw.target_of(a)
    backend = backend_for(a.dtype, target)
    config = backend.choose(problem, target)
    if epilogue.is_scaled and a.dtype.is_integer:
        config = _without_wrapping(config, problem, b.dtype)
    schedule = Schedule(lw.cdiv(problem.k_blocks, config.splits), config.splits, config.band)

    def arguments(splits: int, rows: int) -> tuple[GemmArgs, lw.Array | None]:
        """And the partial results, if K is split."""
        if splits == 1:
            return pack(GemmArgs, a=left, b=right, c=c, epilogue=epilogue, schedule=schedule), None
        padded_n = n + -n % 4  # rows for TMA
        partials = lw.empty((batch, splits, rows, padded_n), accumulator_dtype(a.dtype), like=a)
        layers = partials.reshape(-1, rows, padded_n)
        return pack(GemmArgs, a=left, b=right, c=layers, epilogue=Epilogue(), schedule=schedule), partials

    args, partials = arguments(config.splits, m)
    if backend is hopper and a.device is not None:
        others = _likely_next(problem, config, epilogue, target)
        if others and hopper.prepare(args, config.tile, target):  # the call has to wait for the compiler anyway
            for tile, is_split in others:
                hopper.prepare(arguments(splits=2 if is_split else 1, rows=1)[0], tile, target)
    backend.launch(args, config.tile, problem.clusters(config), target)
    if partials:
        split_k.reduce(partials, epilogue, c)


@dataclass
class _Use:
    """Of a weight, so far. It decides only when kernels are compiled."""

    row_counts: set[int] = field(default_factory=set)
    tiles: set[TileConfig] = field(default_factory=set)


@functools.lru_cache(maxsize=1024)
def _use_of(*weight: object) -> _Use:
    return _Use()


def _likely_next(
    problem: Problem, config: GemmConfig, epilogue: Epilogue, target: lw.Target
) -> list[tuple[TileConfig, bool]]:
    """A weight's whole menu, with whether each splits K, if its row count varies and this one needs another kernel."""
    use = _use_of(problem[2:], epilogue.activation, *(field is None for field in epilogue))
    if len(use.row_counts) < _VARYING:
        use.row_counts.add(problem.m)
    if config.tile in use.tiles:
        return []
    use.tiles.add(config.tile)
    is_worthwhile = len(use.row_counts) >= _VARYING and (os.cpu_count() or 1) >= _ENOUGH_CORES
    menu = hopper_choice.menu_for(problem, target) if is_worthwhile else None
    return list(dict.fromkeys((other.tile, other.splits > 1) for other in menu.configs)) if menu else []
