"""Two ways for a block to get its weights, eight rows by a block of K at a time: by `take` and then `release`."""

from __future__ import annotations

import lanewise as lw
from lanewise import nv
from lanewise.ops.common import pdl
from lanewise.ops.decode.config import MMA_ROWS, DecodeConfig


@lw.device
def own_tiles(weight: lw.Tensor, config: DecodeConfig) -> range:
    """Blocks take turns, so at any time they all read from one small part of the weight."""
    return range(lw.block_idx.y, lw.cdiv(weight.shape[1], config.block_n), lw.maximum(lw.grid_dim.y, 1))


class InRegisters:
    """Each thread loads its own part of the next block of K. Any strides will do."""

    def __init__(self, weight: lw.Tensor, consumers: lw.Group, config: DecodeConfig) -> None:
        self.weight = weight
        self.consumers = consumers
        self.config = config
        self.held = lw.local(weight.dtype, config.vectors_per_thread * config.vector)

    def load(self, tile: lw.Scalar, k_block: lw.Scalar) -> None:
        config = self.config
        rows = self.weight.tile((config.projections, config.block_n, config.block_k), (0, tile, k_block))
        self.held.store(self.consumers.load(rows.reshape(MMA_ROWS, -1), config.layout(MMA_ROWS)).regs)

    def take(self, k_block: lw.Scalar) -> lw.Tile:
        return lw.Tile(self.held.load(), self.config.layout(MMA_ROWS), self.consumers)

    @lw.device
    def release(self, tile: lw.Scalar, k_block: lw.Scalar) -> None:
        is_last = (k_block + 1) * self.config.block_k >= self.weight.shape[2]
        following = (tile + lw.grid_dim.y, 0) if is_last else (tile, k_block + 1)
        self.load(*following)


class InPipeline:
    """A producer thread copies them into shared memory, far ahead of the consumers."""

    def __init__(self, weight: lw.Tensor, consumers: lw.Group, config: DecodeConfig) -> None:
        self.weight = weight
        self.consumers = consumers
        self.config = config
        self.stages = lw.shared(weight.dtype, (config.stages, MMA_ROWS, config.block_k + config.padding), align=128)
        self.pipeline = lw.Pipeline(config.stages, readers=consumers)
        lw.block.sync()

    def _length(self, k_block: lw.Scalar) -> lw.Scalar:
        return lw.minimum(self.weight.shape[2] - k_block * self.config.block_k, self.config.block_k)

    def _rows(self, tile: lw.Scalar) -> list[lw.Tensor]:
        """Past the weight's last row, that one repeats."""
        block_n = self.config.block_n
        last = self.weight.shape[1] - 1
        return [self.weight[i // block_n, lw.minimum(tile * block_n + i % block_n, last)] for i in range(MMA_ROWS)]

    @lw.device
    def produce(self) -> None:
        config = self.config
        weight = self.weight
        if not config.loads_early:
            if config.prefetch_bytes:  # L2 is never stale, so this needs no promise
                nbytes = min(weight.shape[2] * weight.dtype.itemsize, config.prefetch_bytes)
                for row in self._rows(lw.block_idx.y):
                    nv.cp_async_bulk_prefetch(row, nbytes)
            pdl.wait()
        issued = 0
        for tile in own_tiles(weight, config):
            rows = self._rows(tile)
            for k_block in range(lw.cdiv(weight.shape[2], config.block_k)):
                if config.in_flight and issued >= config.in_flight:
                    self.pipeline.wait()  # only a throttle
                nbytes = self._length(k_block) * weight.dtype.itemsize
                stage, full = self.pipeline.acquire(MMA_ROWS * nbytes)
                if issued >= config.stages:
                    nv.fence_proxy_async("shared")
                for i, row in enumerate(rows):
                    source = row.at(k_block * config.block_k)
                    nv.cp_async_bulk(self.stages[stage, i], source, nbytes, full.cell, cache_hint="evict_first")
                issued += 1

    def take(self, k_block: lw.Scalar) -> lw.Tile:
        stage = self.stages[self.pipeline.wait(), :, : self._length(k_block)]
        return self.consumers.load(stage.tile((MMA_ROWS, self.config.block_k), (0, 0)), self.config.layout(MMA_ROWS))

    def release(self, tile: lw.Scalar, k_block: lw.Scalar) -> None:
        self.pipeline.release()
