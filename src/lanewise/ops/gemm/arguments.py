"""What every chip's kernel takes. It sets `c[batch * splits + i]` to the i-th split of `a[batch] @ b[batch].T`."""

from __future__ import annotations

from typing import NamedTuple, TypeVar, cast

import lanewise as lw
from lanewise import nv
from lanewise.layout import Layout, blocked
from lanewise.ops.common import tma
from lanewise.ops.common.epilogue import Epilogue
from lanewise.ops.common.scheduler import Schedule, WorkTile
from lanewise.ops.gemm.config import SWIZZLE

T = TypeVar("T")


class Operand(NamedTuple):
    """[batch, M or N, K] if it is K-major, and otherwise [batch, K, M or N]. A batch of 1 serves every layer."""

    data: lw.Tensor | lw.TensorMap
    is_k_major: lw.Const

    @property
    def dtype(self) -> lw.DType:
        return self.data.dtype

    @property
    def block_k(self) -> int:
        return SWIZZLE // self.dtype.itemsize

    def in_memory_order(self, mn: T, k: T) -> tuple[T, T]:
        return (mn, k) if self.is_k_major else (k, mn)

    def stages(self, count: int, extent: int) -> lw.Tensor:
        """Shared memory for so many blocks of K, of `extent` along M or N."""
        return lw.shared(self.dtype, (count, *self.in_memory_order(extent, self.block_k)), swizzle=SWIZZLE)

    def k_last(self, stage: lw.Tensor) -> lw.Tensor:
        return stage if self.is_k_major else stage.T

    def _own_batch(self, batch: lw.Scalar) -> lw.Value:
        return lw.where(self.data.shape[0] > 1, batch, 0)

    def tile(self, stage: lw.Tensor, batch: lw.Scalar, mn: lw.Scalar, k_block: lw.Scalar) -> lw.Tensor:
        """What goes into a stage, of an operand that is a tensor."""
        assert isinstance(self.data, lw.Tensor)
        return self.data[self._own_batch(batch)].tile(stage.shape, self.in_memory_order(mn, k_block))

    def tma_load(
        self,
        stage: lw.Tensor,
        start: tuple[lw.Scalar, lw.Scalar, lw.Scalar],
        full: lw.Barrier,
        multicast_mask: lw.Scalar | None = None,
        part: lw.Scalar = 0,
    ) -> None:
        """For one that is a map. `start` is a batch, an element along M or N, and a block of K."""
        data = cast(lw.TensorMap, self.data)
        batch, mn, k_block = start
        corner = self._own_batch(batch), *self.in_memory_order(mn, k_block * self.block_k)
        is_shared = data.box_shape[1] < stage.shape[0]
        tma.load(data, corner, stage, full, multicast_mask if is_shared else None, part)


class GemmArgs(NamedTuple):
    a: Operand
    b: Operand
    c: lw.Tensor | lw.TensorMap
    epilogue: Epilogue
    schedule: Schedule

    def result_tile(self, shape: tuple[int, int], tile: WorkTile) -> lw.Tensor:
        """Of a result that is a tensor."""
        assert isinstance(self.c, lw.Tensor)
        return self.c[tile.layer].tile(shape, (tile.m, tile.n))

    def prefetch_tensor_maps(self) -> None:
        for array in (self.a.data, self.b.data, self.c):
            if not isinstance(array, lw.Tensor):
                nv.prefetch_tensormap(array)


def vector_layout(stage: lw.Tensor) -> Layout:
    """The block's threads take a stage 16 bytes at a time."""
    return blocked(stage.shape, lw.block.size, vector=16 // stage.dtype.itemsize)
