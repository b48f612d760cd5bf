"""Boxes on their way through shared memory: in by a pipeline that owns its stages, and out from a tile's registers."""

from __future__ import annotations

from collections.abc import Sequence

from lanewise.frontend.intrinsics.threads import cluster_rank
from lanewise.frontend.scalars.values import Fixed, Scalar
from lanewise.frontend.tensors.allocation import shared
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.tensor_map import Box, MappedArray
from lanewise.frontend.tracer.interpreter import device
from lanewise.frontend.tracer.ranges import unroll
from lanewise.ir.source import CompileError
from lanewise.isa.nvidia.barriers import barrier_cluster_arrive, barrier_cluster_wait, fence_proxy_async
from lanewise.isa.nvidia.bulk_copy import cp_async_bulk_commit_group, cp_async_bulk_wait_group
from lanewise.isa.nvidia.tensor_copy import prefetch_tensormap
from lanewise.tiles import groups
from lanewise.tiles.copy.copies import copy
from lanewise.tiles.groups import Group
from lanewise.tiles.pipelines import Pipeline
from lanewise.tiles.tile.core import Tile


def _matrix_axes(tensor_map: MappedArray) -> tuple[int, int, int]:
    """The axis of a box's rows, their number, and their length."""
    *outer, columns = tensor_map._type.shape
    axes = [axis for axis, extent in enumerate(outer) if extent > 1] or [0]
    if not outer or len(axes) > 1:
        raise CompileError(f"the boxes must be matrices; found {tensor_map!r}", "make them 1 along all but two axes")
    return axes[0], outer[axes[0]], columns


def _moved(box: Box, axis: int, distance: Scalar) -> Box:
    start = list(box.start)
    start[axis] += distance * box.map._type.element_strides[axis]
    return Box(box.map, tuple(start))


def _sync_cluster_relaxed() -> None:
    """Which is enough for new mbarriers and for lifetimes, and saves a fence of the whole GPU."""
    barrier_cluster_arrive(order="relaxed")
    barrier_cluster_wait()


class TmaPipeline(Fixed):
    """A `Pipeline` with its own buffers, in which each of the `stages` holds one box of each of the `maps`.

    All threads make it together, which syncs them. `readers` is the group of consumers. The boxes are matrices: 1 along
    all but the last axis and one other. For a map that is also in `multicast`, a stage is as many boxes tall as the
    cluster has blocks, and each block loads one of those for all.
    """

    def __init__(
        self, stages: int, maps: Sequence[object], readers: Group, *, multicast: Sequence[object] = ()
    ) -> None:
        self._maps = [x for x in maps if isinstance(x, MappedArray)] if isinstance(maps, Sequence) else []
        if not self._maps or len(self._maps) != len(maps):
            raise CompileError(f"maps must be a tuple of tensor maps; found {maps!r}")
        if not isinstance(multicast, Sequence) or not all(x in self._maps for x in multicast):
            raise CompileError(f"multicast must be a tuple of some of the maps; found {multicast!r}")
        self._is_multicast = [x in multicast and groups.cluster.blocks > 1 for x in self._maps]
        self._pipeline = Pipeline(stages, readers, groups.cluster if any(self._is_multicast) else None)
        self.buffers: tuple[Tensor, ...] = tuple(map(self._allocate, self._maps, self._is_multicast))
        """For each map, a shared array of (stages, rows, columns)."""
        _prefetch(self._maps)
        _sync_cluster_relaxed() if any(self._is_multicast) else groups.block.sync()

    def _allocate(self, tensor_map: MappedArray, is_multicast: bool) -> Tensor:
        _, rows, columns = _matrix_axes(tensor_map)
        shape = self._pipeline.stages, rows * (groups.cluster.blocks if is_multicast else 1), columns
        return shared(tensor_map.dtype, shape, swizzle=tensor_map.swizzle)

    def load(self, *boxes: Box) -> None:
        """One thread waits until the next stage is empty, and starts to fill it with a box for each map.

        For a multicast map, all blocks name the stage's first box.
        """
        if len(boxes) != len(self._maps) or not all(isinstance(box, Box) for box in boxes):
            raise CompileError(f"load takes a box for each of the pipeline's {len(self._maps)} maps; found {boxes!r}")
        stage, full = self._pipeline.acquire(sum(buffer[0].nbytes for buffer in self.buffers))
        for box, buffer, is_multicast in zip(boxes, self.buffers, self._is_multicast, strict=True):
            if is_multicast:
                axis, rows, columns = _matrix_axes(box.map)
                part = buffer[stage].tile((rows, columns), (cluster_rank, 0))
                everyone = (1 << groups.cluster.blocks) - 1
                copy(_moved(box, axis, cluster_rank * rows), part, barrier=full, multicast=everyone)
            else:
                copy(box, buffer[stage], barrier=full)

    def wait(self) -> tuple[Tensor, ...]:
        """A consumer waits until the next stage is full, and gets its matrices."""
        stage = self._pipeline.wait()
        return tuple(buffer[stage] for buffer in self.buffers)

    def release(self) -> None:
        """As `Pipeline.release`. After ordinary loads from the stage, `nv.fence_proxy_async("shared")` comes first."""
        self._pipeline.release()

    def close(self) -> None:
        """All threads end with this. It waits until no peer, and no `lw.tma_store`, uses the block's shared memory."""
        cp_async_bulk_wait_group(0, read=True)
        if any(self._is_multicast):
            _sync_cluster_relaxed()


@device
def _prefetch(maps: Sequence[MappedArray]) -> None:
    if groups.block.leader:
        for tensor_map in maps:
            prefetch_tensormap(tensor_map)


def tma_store(tile: Tile, box: Box, scratch: Tensor, *, op: str | None = None) -> None:
    """The tile's group converts it and stores it by TMA, to `box` and as many further ones along the last axis.

    `scratch` is a shared array for one box, or for several along a first axis, which take turns. `op` is as for
    `lw.copy`. With several boxes, each thread must hold its share of each, as it does of an accumulator.

    The stores are not awaited: before the block ends or writes to `scratch` in another way, the group's
    leader calls `nv.cp_async_bulk_wait_group(0, read=True)`, as `TmaPipeline.close` does.
    """
    if not (isinstance(tile, Tile) and isinstance(box, Box) and tile.ndim == 2 and tile.group.blocks == 1):
        raise CompileError(
            f"tma_store takes a matrix that is held within one block, and a box; found {tile!r} and {box!r}"
        )
    _, rows, columns = _matrix_axes(box.map)
    if tile.shape[0] != rows or tile.shape[1] % columns:
        raise CompileError(f"{tile!r} is not a row of boxes of {(rows, columns)}", "give the map a box that divides it")
    if not isinstance(scratch, Tensor) or scratch.space != "shared" or scratch.shape[-2:] != (rows, columns):
        fix = f"pass lw.shared(lw.{box.dtype}, {(2, rows, columns)}, swizzle={box.map.swizzle})"
        raise CompileError(f"scratch must be shared memory for boxes of {(rows, columns)}; found {scratch!r}", fix)
    _store_boxes(tile, box, scratch if scratch.ndim > 2 else scratch[None], op)


@device
def _store_boxes(tile: Tile, box: Box, buffers: Tensor, op: str | None) -> None:
    group = tile.group
    turns, rows, columns = buffers.shape
    count = tile.shape[1] // columns
    for j in unroll(count):
        follows_a_part_round = j == 0 and count % turns != 0  # of the call before, which may have ended in any buffer
        if group.leader:
            cp_async_bulk_wait_group(0 if follows_a_part_round else turns - 1, read=True)
        group.sync()
        tile.tile((rows, columns), (0, j)).store(buffers[j % turns])
        fence_proxy_async("shared")
        group.sync()
        if group.leader:
            copy(buffers[j % turns], _moved(box, -1, j * columns), op=op)
            cp_async_bulk_commit_group()
