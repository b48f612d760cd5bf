"""The Hopper kernel's configurations, and a model of the time that each takes, so that a first call never tunes.

The model's constants are a least-squares fit to some 500 timings of 26 shapes on an H100, which it meets to about 5%.
The one for unaligned rows is the one that chose best among 1500 timings of 110 small, random shapes.
It works on arrays, with a row for each row count and a column for each configuration.
"""

from __future__ import annotations

import functools
import itertools
import math
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

import lanewise as lw
from lanewise.ops.gemm.config import SWIZZLE, GemmConfig, Problem, TileConfig, needs_promotion

Counts: TypeAlias = NDArray[np.int64]
Flags: TypeAlias = NDArray[np.bool_]
Times: TypeAlias = NDArray[np.float64]

WARPGROUP_M = 64  # rows of one wgmma
A_STRIP = 16  # rows of a ragged A that are loaded or left out together
VARYING_ROWS = 16384  # below which a server sees every row count, so they should share few kernels
_BARRIER_BYTES = 256
_MOST_STAGES = 16
_ENOUGH_STAGES = 5
_LARGEST_TILE = 192 * 192  # since one wgmma must fit in the registers that a thread starts with
_SPARE_REGISTERS = 36  # for all but the accumulator and the result
_SPILLS_WHEN_SCALED = (64, 256)  # if its result is stored from registers
_SECOND_MATRIX_REGISTERS = 32  # of a tail; the first fits among the spare ones


class Registers(NamedTuple):
    producer: int
    consumer: int


REGISTERS = {1: Registers(255, 255), 2: Registers(40, 232), 3: Registers(32, 160)}  # by consumer warpgroups


def mma_parts(input_dtype: lw.DType, block_m: int, block_n: int) -> int:
    """A tile whose sums are promoted takes its columns in halves, if the registers cannot hold it twice."""
    fits_twice = block_n + _SPARE_REGISTERS <= REGISTERS[block_m // WARPGROUP_M].consumer
    return 2 if needs_promotion(input_dtype) and not fits_twice else 1


def _needed_registers(problem: Problem, block_m: int, block_n: int) -> int:
    dtype = problem.input_dtype
    unpromoted = block_n // mma_parts(dtype, block_m, block_n) if needs_promotion(dtype) else 0
    second_matrix = _SECOND_MATRIX_REGISTERS if problem.tail_matrices > 1 else 0
    return (block_n + unpromoted) // 2 + _SPARE_REGISTERS + second_matrix


def _loader_bytes(problem: Problem, block_m: int, block_n: int) -> int:
    """The most that the epilogue's loader holds: two scales, a bias, a gate, and its barriers."""
    if not (problem.is_scaled or problem.has_tail):
        return 0
    return 4 * (problem.is_scaled * (block_m + block_n) + block_n + problem.has_tail * block_n) + 128


def _tile_for(
    problem: Problem, target: lw.Target, shape: tuple[int, int], cluster: tuple[int, int], is_split: bool
) -> TileConfig:
    """With as many stages as fit. It overlaps its epilogue if the registers allow; the sizes play no part."""
    block_m, block_n = shape
    row_bytes = block_n * (4 if is_split else problem.result_dtype.itemsize)

    def stages(subtile_bytes: int) -> int:
        room = target.shared_bytes - _BARRIER_BYTES - _loader_bytes(problem, *shape) - 2 * block_m * subtile_bytes
        return min(room // ((block_m + block_n) * SWIZZLE), _MOST_STAGES)

    has_room = stages(SWIZZLE) >= min(stages(SWIZZLE // 2), _ENOUGH_STAGES)
    is_wide = has_room and not (problem.has_tail and not is_split)  # a narrow subtile's tail fits beside one MMA
    subtile_bytes = math.gcd(row_bytes, SWIZZLE if is_wide else SWIZZLE // 2)
    holds_result = _needed_registers(problem, *shape) + row_bytes // 8 <= REGISTERS[block_m // WARPGROUP_M].consumer
    return TileConfig(block_m, block_n, stages(subtile_bytes), *cluster, subtile_bytes, holds_result)


def _subtiles(problem: Problem, tile: TileConfig, is_split: bool) -> int:
    return tile.block_n * (4 if is_split else problem.result_dtype.itemsize) // tile.subtile_bytes


def _loaded_rows(problem: Problem) -> int | None:
    return next((rows for rows in (16, 32) if problem.m <= rows and problem.a_is_k_major), None)


def config_for(
    problem: Problem,
    target: lw.Target,
    shape: tuple[int, int],
    cluster: tuple[int, int],
    splits: int,
    serves_more_rows: bool = False,
) -> GemmConfig:
    """A kernel that `serves_more_rows` can overlap its epilogue even if no block has a next tile in this problem."""
    tile = _tile_for(problem, target, shape, cluster, splits > 1)
    band_tiles = 16 // mma_parts(problem.input_dtype, *shape)  # the narrower band was measured to suit those halves
    config = GemmConfig(tile, splits, band=band_tiles // tile.cluster_m)
    has_k_block_for_each_subtile = problem.k_blocks >= splits * _subtiles(problem, tile, splits > 1)
    has_next_tile = problem.clusters(config) * tile.cluster_size > target.sm_count or (serves_more_rows and splits == 1)
    overlaps = tile.overlaps_epilogue and has_k_block_for_each_subtile and has_next_tile
    return config._replace(tile=tile._replace(overlaps_epilogue=overlaps, a_rows=_loaded_rows(problem)))


class _Tiles(NamedTuple):
    block_m: Counts
    block_n: Counts
    cluster_m: Counts
    cluster_n: Counts
    stages: Counts
    subtiles: Counts
    holds_result: Counts
    is_split: Counts
    parts: Counts


@functools.lru_cache(maxsize=256)
def _all_tiles(problem: Problem, target: lw.Target) -> _Tiles:
    """Of a problem with no sizes."""
    input_dtype = problem.input_dtype
    n_step = 16 if problem.b_is_k_major else 64  # an N-major operand comes in whole swizzles
    found = []
    for shape in itertools.product((128, 192, 64), range(256, 0, -n_step)):
        heads = shape[1] // 4 if problem.tail_matrices else 0  # the tail's first loads start beside the accumulator
        fits = _needed_registers(problem, *shape) + heads <= REGISTERS[shape[0] // WARPGROUP_M].consumer
        if not fits or math.prod(shape) > _LARGEST_TILE or (problem.is_scaled and shape == _SPILLS_WHEN_SCALED):
            continue
        parts = mma_parts(input_dtype, *shape)
        clusters = [(1, 1), (2, 1)] + [(1, 2)] * (parts == 1 or shape[0] > shape[1])
        for cluster, is_split in itertools.product(clusters, (False, True)):
            tile = _tile_for(problem, target, shape, cluster, is_split)
            subtiles = _subtiles(problem, tile, is_split)
            found.append((*shape, *cluster, tile.stages, subtiles, tile.overlaps_epilogue, is_split, parts))
    return _Tiles(*np.array(found, np.int64).T.copy())


def _cdiv(a: Counts | int, b: Counts | int) -> Counts:
    return -np.floor_divide(-a, b)


def _slowest(*times: Times | Counts, power: int) -> Times:
    """Of things that go on at once. The lower the power, the more the others get in its way."""
    return np.power(sum(time**power for time in times), 1 / power)


class Candidates:
    """Every configuration, for a problem with each of `row_counts` as its M. Either all are over 32, or it is one."""

    def __init__(self, problem: Problem, target: lw.Target, row_counts: list[int]) -> None:
        self._problem = problem
        self._target = target
        self._row_counts = row_counts
        self._tiles = tiles = _all_tiles(problem._replace(batch=0, m=0, n=0, k=0, a_is_k_major=True), target)
        self._m = np.array(row_counts, np.int64)[:, None]
        self._along_m = _cdiv(self._m, tiles.block_m * tiles.cluster_m)
        self._along_n = _cdiv(problem.n, tiles.block_n * tiles.cluster_n)
        unsplit_blocks = problem.batch * self._along_m * self._along_n * tiles.cluster_m * tiles.cluster_n
        self._splits = np.where(tiles.is_split, problem.most_splits(unsplit_blocks, target), 1)
        self._blocks = unsplit_blocks * self._splits
        self._overlaps = (tiles.holds_result > 0) & (problem.k_blocks >= tiles.subtiles)
        self._overlaps = self._overlaps & (self._blocks > target.sm_count)

    def config(self, row: int, column: int, serves_more_rows: bool = False) -> GemmConfig:
        block_m, block_n, cluster_m, cluster_n = (int(field[column]) for field in self._tiles[:4])
        problem = self._problem._replace(m=self._row_counts[row])
        splits = int(self._splits[row, column])
        return config_for(problem, self._target, (block_m, block_n), (cluster_m, cluster_n), splits, serves_more_rows)

    def _is_sensible(self) -> Flags:
        tiles = self._tiles
        hides_its_stores = (tiles.block_n % 32 == 0) | ((tiles.block_n >= 128) & self._overlaps)  # many narrow ones
        return hides_its_stores & (tiles.block_m < self._m + WARPGROUP_M) & (self._splits > tiles.is_split)

    def _k_block_nanoseconds(self, waves: Counts) -> Times:
        problem = self._problem
        m = self._m
        block_m, block_n, cluster_m, cluster_n, stages, *_ = self._tiles
        a_rows = _loaded_rows(problem._replace(m=self._row_counts[0])) or block_m
        rows_from_l2 = np.minimum(block_m, m) / cluster_n + block_n / cluster_m
        a_length = problem.k if problem.a_is_k_major else m
        b_length = problem.k if problem.b_is_k_major else problem.n
        straddles_lines = (a_length | b_length) * problem.input_dtype.itemsize % SWIZZLE
        past_m = np.minimum(-m % (block_m * cluster_m) - block_m + a_rows, a_rows / cluster_n)
        past_m = np.where(block_m > WARPGROUP_M, np.minimum(past_m, A_STRIP - 1), past_m)
        past_n = np.minimum(-problem.n % (block_n * cluster_n), block_n / cluster_m)
        rows_from_shared = block_m / WARPGROUP_M * (WARPGROUP_M * self._tiles.parts + block_n)

        tensor_cores = 0.0183 * block_m * block_n + 0.148 * rows_from_shared
        l2 = np.where(straddles_lines, 0.016, 0.00337) * rows_from_l2 * np.minimum(self._blocks, self._target.sm_count)
        tma = 1.22 * (a_rows + block_n) + 1.89 * np.sqrt(np.maximum(past_m, past_n)) / waves
        latency = 1450 / stages
        rereads_of_a = block_m * (self._tiles.parts - 1)
        heat = np.where(waves > 1, 0.14 * (rows_from_l2 + rereads_of_a), 0)  # a long GEMM runs at the power limit
        return heat + _slowest(tensor_cores, l2, tma, latency, power=6)

    def _dram_nanoseconds(self) -> Times:
        """An operand comes from memory a little slower for each doubling of the clusters that ask for it."""
        problem = self._problem
        rows = self._m * (1 + 0.125 * np.log2(self._along_n)) + problem.n * (1 + 0.125 * np.log2(self._along_m))
        return rows * (problem.batch * problem.k_blocks * SWIZZLE / 3080)

    def nanoseconds(self) -> Times:
        """Less what every configuration takes. It is infinite for those that make no sense."""
        problem = self._problem
        tiles = self._tiles
        waves = _cdiv(self._blocks, self._target.sm_count)
        busy_waves = waves - 0.359 * (waves - self._blocks / self._target.sm_count)  # idle SMs leave power for others
        mainloop = busy_waves * _cdiv(problem.k_blocks, self._splits) * self._k_block_nanoseconds(waves)
        passes = 1 + (problem.has_tail & (tiles.is_split == 0))  # an estimate from the tail's instructions, not a fit
        epilogue = 0.0219 * passes * tiles.block_m * tiles.block_n * np.where(self._overlaps, 1, waves)
        reduction = tiles.is_split * (2460 + 0.00216 * problem.batch * problem.n * self._m * self._splits)
        cluster_launch = 409 * (tiles.cluster_m * tiles.cluster_n > 1)
        total = _slowest(mainloop + epilogue, self._dram_nanoseconds(), power=3) + reduction + cluster_launch
        return np.where(self._is_sensible(), total, np.inf)
