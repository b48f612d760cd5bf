"""Keeps an epilogue's loads and its tail out of the way of Hopper's tensor cores.

They are idle while the consumers turn an accumulator into its head, so a loader has put all that the head needs in
shared memory by then. The tail waits, and is applied to one subtile during each of the next tile's first MMAs.
"""

from __future__ import annotations

import lanewise as lw
from lanewise import nv
from lanewise.layout import Layout, blocked
from lanewise.ops.common import pdl
from lanewise.ops.common.epilogue import Epilogue, load_tile
from lanewise.ops.common.scheduler import TileScheduler, WorkTile
from lanewise.ops.gemm.config import TileConfig

_LINE_BYTES = 128  # of the L2 cache


def needs_loader(epilogue: Epilogue) -> bool:
    """A bias alone fits in the consumers' registers."""
    return epilogue.is_scaled or bool(epilogue.rounds_head)


def _copy(source: lw.Tensor | None, layer: lw.Scalar, index: lw.Scalar, stage: lw.Tensor | None) -> None:
    """A warp copies the `index`-th tile of a vector, which may have layers."""
    if source is not None and stage is not None:
        vector = source[layer] if source.ndim == 2 else source
        layout = blocked(stage.shape, lw.warp.size, vector=2)
        lw.warp.load(vector.tile(stage.shape, index), layout).store(stage)


class Loader:
    """One tile's scales, bias and gate as f32 in shared memory, where the producer's three spare warps put them."""

    def __init__(self, epilogue: Epilogue, consumers: lw.Group, config: TileConfig) -> None:
        self._epilogue = epilogue
        self._config = config
        self.holds_gate = epilogue.gate is not None and epilogue.gate.ndim == 2
        # A release right after the head would draw all of its loads together, and leave no registers for a matrix.
        self.is_released_by_tail = self.holds_gate or bool(epilogue.matrices)
        by_thread = Layout(((2, 4, 2, config.block_n // 16),), ((1, 4, 2, 16),))  # 16 bytes hold one thread's columns
        self._scale_a = None if epilogue.scale_a is None else lw.shared(lw.f32, config.block_m)
        self._scale_b = None if epilogue.scale_b is None else lw.shared(lw.f32, by_thread)
        self._bias = None if epilogue.bias is None else lw.shared(lw.f32, by_thread)
        self._gate = lw.shared(lw.f32, config.block_n) if self.holds_gate else None
        self._first_warp = consumers.size // lw.warp.size + 1
        self.pipeline = lw.Pipeline(1, readers=consumers, writers=3 * lw.warp.size)

    @lw.device
    def run(self, scheduler: TileScheduler, work: range) -> None:
        """Each warp has a loop of its own, since one loop for all the jobs would need more registers than they have."""
        for i, job in enumerate((self._copy_scales, self._copy_bias_and_gate, self._prefetch)):
            if lw.warp_idx == self._first_warp + i:
                pdl.wait()
                for work_index in work:
                    tile = scheduler.locate(work_index)
                    _, full = self.pipeline.acquire()
                    job(tile)
                    full.arrive()

    def _copy_scales(self, tile: WorkTile) -> None:
        _copy(self._epilogue.scale_a, tile.layer, tile.m, self._scale_a)
        _copy(self._epilogue.scale_b, tile.layer, tile.n, self._scale_b)

    def _copy_bias_and_gate(self, tile: WorkTile) -> None:
        _copy(self._epilogue.bias, tile.layer, tile.n, self._bias)
        _copy(self._epilogue.gate, tile.layer, tile.n, self._gate)

    @lw.device
    def _prefetch(self, tile: WorkTile) -> None:
        """Into the L2 cache, since one step of the tail is too short for a load from memory."""
        rows, columns = self._config.shape
        for matrix in self._epilogue.matrices:
            line = _LINE_BYTES // matrix.dtype.itemsize
            lines_per_row = lw.cdiv(columns, line)
            for i in range(lw.lane_idx, rows * lines_per_row, lw.warp.size):
                row = tile.m * rows + i // lines_per_row
                column = tile.n * columns + i % lines_per_row * line
                if row < matrix.shape[1] and column < matrix.shape[2]:
                    nv.prefetch(matrix[tile.layer, row, column:])

    def apply(self, dtype: lw.DType, acc: lw.Tile) -> lw.Tile:
        """A consumer's, once it has waited for the pipeline. A head that is rounded is left for `Tail`."""
        warpgroup = acc.group
        own_rows = None if self._scale_a is None else self._scale_a.tile(acc.shape[0], warpgroup.index)[:, None]
        vectors = (x if x is None else warpgroup.load(x, acc) for x in (self._bias, own_rows, self._scale_b))
        heads = self._epilogue.head(dtype, acc, *vectors)
        if not self.is_released_by_tail:
            self.pipeline.release()
        return heads if self._epilogue.rounds_head else self._epilogue.tail(dtype, heads)

    def gate(self, like: lw.Tile, j: lw.Scalar) -> lw.Tile | None:
        """Of the `j`-th subtile."""
        return None if self._gate is None else like.group.load(self._gate.tile(like.shape[1], j), like)


class Tail:
    """It loads what the loader does not hold one subtile ahead, into registers. `like` has the whole tile's layout."""

    def __init__(self, epilogue: Epilogue, loader: Loader, like: lw.Tile, subtile_n: int) -> None:
        self._epilogue = epilogue
        self._loader = loader
        self._subtiles = like.shape[1] // subtile_n
        self._like = like.tile((like.shape[0], subtile_n), (0, 0))
        self._tensors = None if loader.holds_gate else epilogue.gate, epilogue.residual
        self._loaded = [x if x is None else self._registers_for(x) for x in self._tensors]

    def _registers_for(self, tensor: lw.Tensor) -> lw.Tensor:
        """As words, or the compiler would give each 16-bit element a register."""
        words = lw.local(lw.u32, len(self._like.regs) * tensor.dtype.itemsize // 4)
        words.store(0)
        return words

    def load(self, place: WorkTile, j: lw.Scalar) -> None:
        # The pins keep the addresses from being worked out early, and then held in registers that are not there.
        own = WorkTile(*(nv.pin(lw.i32(index)) for index in (place.layer, place.m, place.n * self._subtiles + j)))
        for tensor, words in zip(self._tensors, self._loaded, strict=True):
            tile = load_tile(tensor, self._like, own)
            if tile is not None and words is not None:
                words.store(tile.regs.view(lw.u32))

    @lw.device
    def apply(self, heads: lw.Tile, j: lw.Scalar) -> lw.Tile:
        """To the `j`-th subtile, whose arrays were loaded last."""
        like = self._like
        subtile = heads.tile(like.shape, (0, 0))
        for i in lw.unroll(1, self._subtiles):  # registers cannot be indexed at run time
            if i == j:
                subtile = heads.tile(like.shape, (0, i))
        gate, residual = (
            None if words is None or x is None else lw.Tile(words.load().view(x.dtype), like, like.group)
            for x, words in zip(self._tensors, self._loaded, strict=True)
        )
        gate = self._loader.gate(like, j) if gate is None else gate
        result = self._epilogue.tail(heads.dtype, subtile.map(nv.pin), gate=gate, residual=residual)
        if self._loader.is_released_by_tail and j + 1 == self._subtiles:
            self._loader.pipeline.release()
        return result
