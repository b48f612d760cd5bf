"""A GEMM's sizes, and the ways to tile it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import lanewise as lw

SWIZZLE = 128  # bytes, which is also the length of a block of K


class TileConfig(NamedTuple):
    """What a kernel is compiled for."""

    block_m: int
    block_n: int
    stages: int
    cluster_m: int = 1
    cluster_n: int = 1
    subtile_bytes: int = SWIZZLE  # of a row of the result, which the epilogue stores at once
    overlaps_epilogue: bool = False  # with the next tile's first blocks of K, of which there must be enough
    a_rows: int | None = None  # if M is small, only this many rows of A are loaded

    @property
    def shape(self) -> tuple[int, int]:
        return self.block_m, self.block_n

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n


class GemmConfig(NamedTuple):
    tile: TileConfig
    splits: int = 1  # of K
    band: int = 8  # rows of tiles that are walked together


class Problem(NamedTuple):
    batch: int
    m: int
    n: int
    k: int
    input_dtype: lw.DType
    result_dtype: lw.DType
    a_is_k_major: bool = True
    b_is_k_major: bool = True
    is_scaled: bool = False
    has_tail: bool = False  # of the epilogue, which may be put off
    tail_matrices: int = 0  # arrays of [M, N] that the tail loads

    @property
    def k_blocks(self) -> int:
        return lw.cdiv(self.k * self.input_dtype.itemsize, SWIZZLE)

    def clusters(self, config: GemmConfig) -> int:
        tile = config.tile
        along_m = lw.cdiv(self.m, tile.block_m * tile.cluster_m)
        along_n = lw.cdiv(self.n, tile.block_n * tile.cluster_n)
        return self.batch * config.splits * along_m * along_n

    def most_splits(self, blocks: int | NDArray[np.int64], target: lw.Target) -> NDArray[np.int64]:
        """As many as fill the chip. No split is empty, and each has at least 4 blocks of K."""
        most = np.maximum(np.minimum(target.sm_count // blocks, self.k_blocks // 4), 1)
        longest = (self.k_blocks + most - 1) // most
        return (self.k_blocks + longest - 1) // longest


def accumulator_dtype(input_dtype: lw.DType) -> lw.DType:
    return lw.f32 if input_dtype.is_float else lw.i32


def needs_promotion(input_dtype: lw.DType) -> bool:
    """Ada's and Hopper's tensor cores keep only 13 bits of a sum of FP8 products, so each block's moves to f32."""
    return input_dtype.is_float and input_dtype.bits == 8


def large_or_small(problem: Problem, target: lw.Target, large: TileConfig, small: TileConfig) -> GemmConfig:
    """Large tiles if there are enough to fill the chip, and split-K where even small ones are too few."""
    fills_chip = problem.clusters(GemmConfig(large)) >= target.sm_count and problem.m > small.block_m
    config = GemmConfig(large if fills_chip else small)
    return config._replace(splits=int(problem.most_splits(problem.clusters(config), target)))
