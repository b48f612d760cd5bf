"""Two ways for a block to get a source's runs, a block of K at a time: by `start`, and then `take` and `release`.

`take` gives a thread's own registers, a vector for each stream.
"""

from __future__ import annotations

from collections.abc import Iterable

import lanewise as lw
from lanewise import nv
from lanewise.ops.gemv.config import Stream
from lanewise.ops.gemv.sources import Source


def own_part(stream: Stream, rows: Iterable[lw.Tensor], k_block: lw.Scalar, group: lw.Group) -> lw.Vector:
    runs = (row.tile(stream.length, k_block) for row in rows)
    return lw.vector(run.partition(stream.layout, group.rank).T.load() for run in runs)


def k_blocks(source: Source) -> lw.Value:
    return lw.cdiv(source.arrays[0].shape[1], source.streams[0].length)


class InRegisters:
    """Each thread loads its own part of the next block of K. Any strides will do."""

    def __init__(self, source: Source, consumers: lw.Group) -> None:
        self.source = source
        self.consumers = consumers

    def start(self) -> None:
        loaded = self._load(lw.block_idx.y, 0)
        self.held = [lw.local(values.dtype, len(values)) for values in loaded]
        self._hold(loaded)

    def _load(self, tile: lw.Scalar, k_block: lw.Scalar) -> list[lw.Vector]:
        source = self.source
        streams = zip(source.streams, source.rows(tile, source.own_runs()), strict=True)
        return [own_part(stream, rows, k_block, self.consumers) for stream, rows in streams]

    def _hold(self, loaded: list[lw.Vector]) -> None:
        for held, values in zip(self.held, loaded, strict=True):
            held.store(values)

    def take(self, k_block: lw.Scalar) -> list[lw.Vector]:
        return [held.load() for held in self.held]

    @lw.device
    def release(self, tile: lw.Scalar, k_block: lw.Scalar) -> None:
        following = (tile + lw.grid_dim.y, 0) if k_block + 1 >= k_blocks(self.source) else (tile, k_block + 1)
        self._hold(self._load(*following))


class InPipeline:
    """A producer thread copies them into shared memory, far ahead of the consumers. Sync the block after making it."""

    def __init__(self, source: Source, consumers: lw.Group, stages: int) -> None:
        self.source = source
        self.consumers = consumers
        self.dtype = source.arrays[0].dtype
        shapes = [(stages, stream.runs, stream.length + stream.padding) for stream in source.streams]
        self.buffers = [lw.shared(self.dtype, shape, align=128) for shape in shapes]
        self.pipeline = lw.Pipeline(stages, readers=consumers)

    def _lengths(self, k_block: lw.Scalar) -> list[lw.Scalar]:
        streams = zip(self.source.streams, self.source.arrays, strict=True)
        return [lw.minimum(array.shape[1] - k_block * stream.length, stream.length) for stream, array in streams]

    def _rows(self, tile: lw.Scalar) -> list[list[lw.Tensor]]:
        return self.source.rows(tile, list(range(self.source.streams[0].runs)))

    def prefetch(self, nbytes: int) -> None:
        """The start of the first tile's rows, into L2."""
        for row in self._rows(lw.block_idx.y)[0]:
            nv.cp_async_bulk_prefetch(row, lw.minimum(row.shape[0] * self.dtype.itemsize, nbytes))

    @lw.device
    def produce(self, tiles: range, in_flight: int = 0, cache_hint: str | None = None) -> None:
        streams = self.source.streams
        issued = 0
        for tile in tiles:
            rows = self._rows(tile)
            for k_block in range(k_blocks(self.source)):
                if in_flight and issued >= in_flight:
                    self.pipeline.wait()  # only a throttle
                sizes = [length * self.dtype.itemsize for length in self._lengths(k_block)]
                stage, full = self.pipeline.acquire(streams[0].runs * sum(sizes))
                if issued >= self.pipeline.stages:
                    nv.fence_proxy_async("shared")
                for i, stream in enumerate(streams):
                    for run, row in enumerate(rows[i]):
                        source = row.at(k_block * stream.length)
                        nv.cp_async_bulk(
                            self.buffers[i][stage, run], source, sizes[i], full.cell, cache_hint=cache_hint
                        )
                issued += 1

    def start(self) -> None:
        pass

    def take(self, k_block: lw.Scalar) -> list[lw.Vector]:
        stage = self.pipeline.wait()
        return [
            own_part(stream, (buffer[stage, run, :length] for run in self.source.own_runs()), 0, self.consumers)
            for stream, buffer, length in zip(self.source.streams, self.buffers, self._lengths(k_block), strict=True)
        ]

    def release(self, tile: lw.Scalar, k_block: lw.Scalar) -> None:
        self.pipeline.release()


def loader(source: Source, consumers: lw.Group, stages: int) -> InPipeline | InRegisters:
    return InPipeline(source, consumers, stages) if stages else InRegisters(source, consumers)
