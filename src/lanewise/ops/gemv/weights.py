"""Two ways for a block to get its weights, a tile by a block of K at a time: by `take` and then `release`.

`take` gives a thread's own registers, a vector for each stream.
"""

from __future__ import annotations

import lanewise as lw
from lanewise import nv
from lanewise.ops.common import pdl
from lanewise.ops.gemv.config import MMA_ROWS, QUAD, GemvConfig, Stream
from lanewise.ops.gemv.operands import GemvArgs, Part


class Weights:
    def __init__(self, args: GemvArgs, consumers: lw.Group, config: GemvConfig) -> None:
        self.args = args
        self.consumers = consumers
        self.config = config
        self.streams = config.streams
        self.first = args.parts[0].projections[0]
        self.k_blocks = lw.cdiv(self.first.values.shape[1], self.streams[0].length)

    def row(self, stream: Stream, part: Part, tile: lw.Scalar, run: lw.Scalar) -> lw.Tensor:
        """The one that a tile's run is from. Past the last row, that one repeats."""
        runs = self.config.runs // self.config.projections
        array = lw.pick([getattr(matrix, stream.field) for matrix in part.projections], run // runs)
        return array[lw.minimum(tile * runs + run % runs, array.shape[0] - 1)]

    def own_runs(self) -> list[lw.Scalar]:
        """A run of int4 has something for every lane. Any other is one quad's."""
        return list(range(self.config.runs)) if self.config.format == "int4" else [lw.lane_idx // QUAD % MMA_ROWS]

    def own_part(self, stream: Stream, row: lw.Tensor, k_block: lw.Scalar) -> lw.Vector:
        return row.tile(stream.length, k_block).partition(stream.layout, self.consumers.rank).T.load()


class InRegisters(Weights):
    """Each thread loads its own part of the next block of K. Any strides will do."""

    def start(self) -> None:
        loaded = self._load(lw.block_idx.y, 0)
        self.held = [lw.local(values.dtype, len(values)) for values in loaded]
        self._hold(loaded)

    def _load(self, tile: lw.Scalar, k_block: lw.Scalar) -> list[lw.Vector]:
        part, tile = self.args.locate(tile, self.config.block_n)
        return [
            lw.vector(self.own_part(stream, self.row(stream, part, tile, run), k_block) for run in self.own_runs())
            for stream in self.streams
        ]

    def _hold(self, loaded: list[lw.Vector]) -> None:
        for held, values in zip(self.held, loaded, strict=True):
            held.store(values)

    def take(self, k_block: lw.Scalar) -> list[lw.Vector]:
        return [held.load() for held in self.held]

    @lw.device
    def release(self, tile: lw.Scalar, k_block: lw.Scalar) -> None:
        following = (tile + lw.grid_dim.y, 0) if k_block + 1 >= self.k_blocks else (tile, k_block + 1)
        self._hold(self._load(*following))


class InPipeline(Weights):
    """A producer thread copies them into shared memory, far ahead of the consumers."""

    def __init__(self, args: GemvArgs, consumers: lw.Group, config: GemvConfig) -> None:
        super().__init__(args, consumers, config)
        dtype = self.first.values.dtype
        shapes = [(config.stages, config.runs, stream.length + stream.padding) for stream in self.streams]
        self.buffers = [lw.shared(dtype, shape, align=128) for shape in shapes]
        self.pipeline = lw.Pipeline(config.stages, readers=consumers)
        lw.block.sync()

    def _length(self, stream: Stream, k_block: lw.Scalar) -> lw.Scalar:
        return lw.minimum(getattr(self.first, stream.field).shape[1] - k_block * stream.length, stream.length)

    def _rows(self, tile: lw.Scalar) -> list[list[lw.Tensor]]:
        """For each stream."""
        part, tile = self.args.locate(tile, self.config.block_n)
        return [[self.row(stream, part, tile, run) for run in range(self.config.runs)] for stream in self.streams]

    @lw.device
    def produce(self) -> None:
        config = self.config
        itemsize = self.first.values.dtype.itemsize
        if not config.loads_early:
            if config.prefetch_bytes:  # L2 is never stale, so this needs no promise
                for row in self._rows(lw.block_idx.y)[0]:
                    nv.cp_async_bulk_prefetch(row, lw.minimum(row.shape[0] * itemsize, config.prefetch_bytes))
            pdl.wait()
        issued = 0
        for tile in self.args.own_tiles(config.block_n):
            rows = self._rows(tile)
            for k_block in range(self.k_blocks):
                if config.in_flight and issued >= config.in_flight:
                    self.pipeline.wait()  # only a throttle
                sizes = [self._length(stream, k_block) * itemsize for stream in self.streams]
                stage, full = self.pipeline.acquire(config.runs * sum(sizes))
                if issued >= config.stages:
                    nv.fence_proxy_async("shared")
                for i, stream in enumerate(self.streams):
                    for run, row in enumerate(rows[i]):
                        source = row.at(k_block * stream.length)
                        destination = self.buffers[i][stage, run]
                        nv.cp_async_bulk(destination, source, sizes[i], full.cell, cache_hint="evict_first")
                issued += 1

    def take(self, k_block: lw.Scalar) -> list[lw.Vector]:
        stage = self.pipeline.wait()
        filled = [
            x[stage, :, : self._length(stream, k_block)] for stream, x in zip(self.streams, self.buffers, strict=True)
        ]
        return [
            lw.vector(self.own_part(stream, runs[run], 0) for run in self.own_runs())
            for stream, runs in zip(self.streams, filled, strict=True)
        ]

    def release(self, tile: lw.Scalar, k_block: lw.Scalar) -> None:
        self.pipeline.release()
