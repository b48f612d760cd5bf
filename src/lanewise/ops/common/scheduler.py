"""The tile scheduler of a GEMM: which tile of the result, and which part of K, each piece of work is."""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw


class Schedule(NamedTuple):
    """Run-time numbers, so that one kernel serves any size."""

    k_blocks: int  # in each split
    splits: int  # of K
    band: int  # rows of tiles that are walked together, which then share operands in L2


class WorkTile(NamedTuple):
    layer: lw.Scalar  # of the result: `batch * splits + split`
    m: lw.Scalar
    n: lw.Scalar


class TileScheduler:
    """For a result [layer, M, N] in tiles of `tile`. The blocks of a `cluster` take adjacent tiles, down M first."""

    @lw.device
    def __init__(
        self, shape: tuple[int, ...], schedule: Schedule, tile: tuple[int, int], cluster: tuple[int, int] = (1, 1)
    ) -> None:
        self._layers = shape[0]
        self._schedule = schedule
        self._cluster = cluster
        self.rank_m: lw.Value | int
        self.rank_n: lw.Value | int
        self.rank_n, self.rank_m = divmod(lw.cluster_rank, cluster[0]) if cluster != (1, 1) else (0, 0)
        self._grid = lw.cdiv(shape[1], tile[0] * cluster[0]), lw.cdiv(shape[2], tile[1] * cluster[1])
        self._tiles = self._grid[0] * self._grid[1]
        lw.assume(self._tiles > 0 and schedule.splits > 0 and schedule.k_blocks > 0)

    @lw.device
    def persistent_work(self) -> range:
        """The indices that this cluster takes, if the grid is only as large as the chip."""
        return range(lw.cluster.index, self._layers * self._tiles, lw.cluster.count)

    @lw.device
    def locate(self, work_index: lw.Value | int) -> WorkTile:
        layer, within = divmod(work_index, self._tiles)
        cluster_m, cluster_n = lw.raster(within, self._grid, self._schedule.band)
        m = cluster_m * self._cluster[0] + self.rank_m
        n = cluster_n * self._cluster[1] + self.rank_n
        return WorkTile(layer, m, n)

    @lw.device
    def batch_and_first_k_block(self, tile: WorkTile) -> tuple[lw.Scalar, lw.Scalar]:
        batch, split = divmod(tile.layer, self._schedule.splits)
        return batch, split * self._schedule.k_blocks

    def mask_along_n(self) -> lw.Scalar:
        """The cluster's blocks that have the same rows as this one, and so share A."""
        cluster_m, cluster_n = self._cluster
        return sum(1 << n * cluster_m for n in range(cluster_n)) << self.rank_m

    def mask_along_m(self) -> lw.Scalar:
        """Those that have the same columns, and share B."""
        cluster_m = self._cluster[0]
        return (2**cluster_m - 1) << self.rank_n * cluster_m
