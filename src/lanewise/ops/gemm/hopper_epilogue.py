"""Keeps an epilogue's loads and its tail out of the way of Hopper's tensor cores.

They are idle while the consumers turn an accumulator into its head, so all that the head needs is at hand by then. The
tail waits, and is applied to one subtile during each of the next tile's first MMAs.
"""

from __future__ import annotations

from collections.abc import Callable

import lanewise as lw
from lanewise import nv
from lanewise.layout import Layout, blocked
from lanewise.ops.common.epilogue import Epilogue, load_tile
from lanewise.ops.common.scheduler import WorkTile

_WARPGROUP = 128
_LINE_BYTES = 128  # of the L2 cache

Fetched = tuple[lw.Tile | None, list[lw.Tile]]


class Head:
    """A thread needs a quarter of the columns' scales and biases: too many for its registers.

    So the warpgroup loads each of them once as a tile starts, and shares them through shared memory as it ends.
    """

    def __init__(self, epilogue: Epilogue, consumers: lw.Group, block_n: int) -> None:
        self._epilogue = epilogue
        self._block_n = block_n
        if epilogue.scale_b is not None:
            warpgroups = consumers.size // _WARPGROUP
            columns, strides = (2, 4, 2, block_n // 16), (1, 4, 2, 16)  # four of a thread's columns are adjacent
            self._stages = lw.shared(lw.f32, Layout((warpgroups, 2, columns), (2 * block_n, block_n, strides)))

    def fetch(self, like: lw.Tile, place: WorkTile) -> Fetched:
        """As a tile starts: its rows' scales, and this thread's few of the columns' scales and biases."""
        epilogue = self._epilogue
        scale_a = epilogue.load_scale_a(like.group, like, like.shape[0], place)
        if epilogue.scale_b is None:
            return scale_a, []
        layout = blocked((self._block_n,), _WARPGROUP, vector=2)
        vectors = [x for x in (epilogue.scale_b[place.layer], epilogue.bias) if x is not None]
        return scale_a, [like.group.load(x.tile(self._block_n, place.n), layout) for x in vectors]

    def prepare(self, fetched: Fetched, like: lw.Tile, place: WorkTile) -> Callable[[lw.Tile], lw.Tile]:
        """During a tile's last MMA. It gives the function from the accumulator to its head."""
        epilogue = self._epilogue
        warpgroup = like.group
        scale_a, vectors = fetched
        if not vectors:
            bias = epilogue.load_bias(warpgroup, like, self._block_n, place.n)
            return lambda acc: epilogue.head(like.dtype, acc, bias, scale_a)
        stages = self._stages[warpgroup.index]
        warpgroup.sync()  # every warp has read those of the tile before
        for i, vector in enumerate(vectors):
            vector.store(stages[i])
        warpgroup.sync()

        def head_of(acc: lw.Tile) -> lw.Tile:
            scale_b = warpgroup.load(stages[0], like)
            bias = None if epilogue.bias is None else warpgroup.load(stages[1], like)
            return epilogue.head(like.dtype, acc, bias, scale_a, scale_b)

        return head_of


class Tail:
    """It loads a subtile's gate and residual one step ahead, into registers. `like` has the whole tile's layout."""

    def __init__(self, epilogue: Epilogue, like: lw.Tile, subtile_n: int) -> None:
        self._epilogue = epilogue
        self._tile_shape = like.shape
        self._subtiles = like.shape[1] // subtile_n
        self._like = like.tile((like.shape[0], subtile_n), (0, 0))
        self._tensors = epilogue.gate, epilogue.residual
        self._loaded = [x if x is None else self._registers_for(x) for x in self._tensors]

    def _registers_for(self, tensor: lw.Tensor) -> lw.Tensor:
        registers = lw.local(tensor.dtype, len(self._like.regs))
        registers.store(0)
        return registers

    @lw.device
    def prefetch(self, place: WorkTile) -> None:
        """Into the L2 cache, since a step is too short for a load from memory."""
        rows, columns = self._tile_shape
        threads_per_row = self._like.group.size // rows
        own_row, part = divmod(self._like.group.rank, threads_per_row)
        row = place.m * rows + own_row
        for tensor in self._tensors:
            if tensor is not None and tensor.ndim == 3:
                line = _LINE_BYTES // tensor.dtype.itemsize
                for first in lw.unroll(0, columns, threads_per_row * line):
                    column = place.n * columns + first + part * line
                    if row < tensor.shape[1] and column < tensor.shape[2]:
                        nv.prefetch(tensor[place.layer, row, column:])

    def load(self, place: WorkTile, j: lw.Scalar) -> None:
        for tensor, registers in zip(self._tensors, self._loaded, strict=True):
            tile = load_tile(tensor, self._like, place._replace(n=place.n * self._subtiles + j))
            if tile is not None and registers is not None:
                registers.store(tile.regs)

    @lw.device
    def apply(self, heads: lw.Tile, j: lw.Scalar) -> lw.Tile:
        """To the `j`-th subtile, whose arrays were loaded last."""
        subtile = heads.tile(self._like.shape, (0, 0))
        for i in lw.unroll(1, self._subtiles):  # registers cannot be indexed at run time
            if i == j:
                subtile = heads.tile(self._like.shape, (0, i))
        gate, residual = (x if x is None else lw.Tile(x.load(), subtile, subtile.group) for x in self._loaded)
        return self._epilogue.tail(heads.dtype, subtile, gate=gate, residual=residual)
