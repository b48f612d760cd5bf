"""Picks the Hopper kernel's configuration by a model of the time that each takes, so a first call never tunes.

The model's constants are a least-squares fit to some 500 timings of 26 shapes on an H100, which it meets to about 5%.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import lanewise as lw
from lanewise.ops.gemm.config import SWIZZLE, GemmConfig, Problem, TileConfig, needs_promotion

WARPGROUP_M = 64  # rows of one wgmma
_BARRIER_BYTES = 256
_MOST_STAGES = 16
_ENOUGH_STAGES = 5
_LARGEST_TILE = 192 * 192  # since one wgmma must fit in the registers that a thread starts with
_SPARE_REGISTERS = 36  # for all but the accumulator and the result


class Registers(NamedTuple):
    producer: int
    consumer: int


REGISTERS = {1: Registers(255, 255), 2: Registers(40, 232), 3: Registers(32, 160)}  # by consumer warpgroups


def _needed_registers(problem: Problem, block_n: int) -> int:
    accumulators = 2 if needs_promotion(problem.input_dtype) else 1
    return accumulators * block_n // 2 + _SPARE_REGISTERS


def config_for(
    problem: Problem, target: lw.Target, shape: tuple[int, int], cluster: tuple[int, int], splits: int
) -> GemmConfig:
    """With as many stages as fit."""
    block_m, block_n = shape
    row_bytes = block_n * (problem.result_dtype.itemsize if splits == 1 else 4)

    def stages(subtile_bytes: int) -> int:
        room = target.shared_bytes - _BARRIER_BYTES - 2 * block_m * subtile_bytes
        return min(room // ((block_m + block_n) * SWIZZLE), _MOST_STAGES)

    has_room = stages(SWIZZLE) >= min(stages(SWIZZLE // 2), _ENOUGH_STAGES)
    subtile_bytes = math.gcd(row_bytes, SWIZZLE if has_room else SWIZZLE // 2)
    a_rows = next((rows for rows in (16, 32) if problem.m <= rows and problem.a_is_k_major), None)
    tile = TileConfig(block_m, block_n, stages(subtile_bytes), *cluster, subtile_bytes, a_rows=a_rows)
    config = GemmConfig(tile, splits, band=16 // tile.cluster_m)

    holds_result = _needed_registers(problem, block_n) + row_bytes // 8 <= REGISTERS[block_m // WARPGROUP_M].consumer
    has_k_block_for_each_subtile = problem.k_blocks >= splits * row_bytes // subtile_bytes
    has_next_tile = problem.clusters(config) * tile.cluster_size > target.sm_count
    overlaps = holds_result and has_k_block_for_each_subtile and has_next_tile
    return config._replace(tile=tile._replace(overlaps_epilogue=overlaps))


def candidates(problem: Problem, target: lw.Target) -> Iterator[GemmConfig]:
    n_step = 16 if problem.b_is_k_major else 64  # an N-major operand comes in whole swizzles
    for shape in itertools.product((128, 192, 64), range(256, 0, -n_step)):
        block_m, block_n = shape
        fits = _needed_registers(problem, block_n) <= REGISTERS[block_m // WARPGROUP_M].consumer
        if not fits or block_m * block_n > _LARGEST_TILE or block_m >= problem.m + WARPGROUP_M:
            continue
        for cluster in ((1, 1), (2, 1), (1, 2)):
            unsplit = config_for(problem, target, shape, cluster, 1)
            if block_n % 32 and (block_n < 128 or not unsplit.tile.overlaps_epilogue):
                continue  # so many narrow stores must be hidden
            yield unsplit
            splits = problem.most_splits(problem.clusters(unsplit) * unsplit.tile.cluster_size, target)
            if splits > 1:
                yield config_for(problem, target, shape, cluster, splits)


def _slowest(*times: float, power: int) -> float:
    """Of things that go on at once. The lower the power, the more the others get in its way."""
    return math.pow(sum(time**power for time in times), 1 / power)


def _k_block_nanoseconds(problem: Problem, tile: TileConfig, blocks: int, target: lw.Target) -> float:
    block_m, block_n = tile.shape
    a_rows = tile.a_rows or block_m
    waves = math.ceil(blocks / target.sm_count)
    rows_from_l2 = min(block_m, problem.m) / tile.cluster_n + block_n / tile.cluster_m
    a_length = problem.k if problem.a_is_k_major else problem.m
    b_length = problem.k if problem.b_is_k_major else problem.n
    straddles_lines = any(length * problem.input_dtype.itemsize % SWIZZLE for length in (a_length, b_length))
    past_m = min(-problem.m % (block_m * tile.cluster_m) - block_m + a_rows, a_rows / tile.cluster_n)
    past_n = min(-problem.n % (block_n * tile.cluster_n), block_n / tile.cluster_m)

    tensor_cores = 0.0183 * block_m * block_n + 0.148 * block_m / 64 * (64 + block_n)  # with their reads
    l2 = (0.0205 if straddles_lines else 0.00337) * rows_from_l2 * min(blocks, target.sm_count)
    tma = 1.22 * (a_rows + block_n) + 1.89 * math.sqrt(max(past_m, past_n)) / waves
    latency = 1450 / tile.stages
    heat = 0.14 * rows_from_l2 if waves > 1 else 0  # a long GEMM runs at the power limit
    return heat + _slowest(tensor_cores, l2, tma, latency, power=6)


def _dram_nanoseconds(problem: Problem, tile: TileConfig) -> float:
    """An operand comes from memory a little slower for each doubling of the clusters that ask for it."""
    along_m = lw.cdiv(problem.m, tile.block_m * tile.cluster_m)
    along_n = lw.cdiv(problem.n, tile.block_n * tile.cluster_n)
    rows = problem.m * (1 + 0.125 * math.log2(along_n)) + problem.n * (1 + 0.125 * math.log2(along_m))
    return problem.batch * rows * problem.k_blocks * SWIZZLE / 3080


def nanoseconds(problem: Problem, config: GemmConfig, target: lw.Target) -> float:
    """Less what every configuration takes."""
    tile = config.tile
    blocks = problem.clusters(config) * tile.cluster_size
    waves = math.ceil(blocks / target.sm_count)
    busy_waves = waves - 0.359 * (waves - blocks / target.sm_count)  # idle SMs leave power for the others
    k_blocks = lw.cdiv(problem.k_blocks, config.splits)
    mainloop = busy_waves * k_blocks * _k_block_nanoseconds(problem, tile, blocks, target)
    epilogue = 0.0219 * math.prod(tile.shape) * (1 if tile.overlaps_epilogue else waves)
    reduction = 2460 + 0.00216 * problem.batch * problem.m * problem.n * config.splits if config.splits > 1 else 0
    cluster_launch = 409 if tile.cluster_size > 1 else 0
    return _slowest(mainloop + epilogue, _dram_nanoseconds(problem, tile), power=3) + reduction + cluster_launch


@functools.lru_cache(maxsize=4096)
def fastest(problem: Problem, target: lw.Target) -> GemmConfig:
    return min(candidates(problem, target), key=lambda config: nanoseconds(problem, config, target))
