"""Dropout of attention's weights, which the backward pass makes again from the same seeds.

Each head has its own Philox seed, so a weight's fate depends on neither the tiles nor how the heads are sharded. One
counter gives 16 bits to each of the eight weights that a lane holds of a *patch*: 16 queries by 16 keys, laid out as in
an MMA's accumulator.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, TypeGuard, cast

import numpy as np

import lanewise as lw
from lanewise.ops.common.results import AnyArray
from lanewise.ops.common.structs import pack

if TYPE_CHECKING:
    from torch import Tensor

_PATCH = 16
_LEVELS = 2**16


@lw.asm("movmatrix.sync.aligned.m8n8.trans.b16 $out, $pair;", effects={}, together=32)
def _transposed_8x8(pair: lw.u32) -> lw.u32:  # type: ignore[valid-type]
    """The lanes of a warp hold a matrix of 16-bit numbers in row-major order, two each."""
    matrices = np.ascontiguousarray(pair).view(np.uint16).reshape(-1, 8, 8)
    return np.ascontiguousarray(matrices.swapaxes(1, 2)).view(np.uint32).reshape(np.shape(pair))


class Dropout(NamedTuple):
    seeds: lw.Tensor  # i64 [batch, head]
    threshold: int  # a weight is dropped if its 16 bits are less
    factor: float  # of those that are kept

    @classmethod
    def of(cls, p: float, seeds: lw.Array) -> Dropout:
        """The factor is that of the rounded probability, so that the result has no bias."""
        threshold = round(p * _LEVELS)
        factor = _LEVELS / (_LEVELS - threshold) if threshold < _LEVELS else 0.0
        return pack(cls, seeds=seeds, threshold=threshold, factor=factor)

    def kept(
        self,
        like: lw.Tile,
        batch: lw.Scalar,
        head: lw.Scalar,
        first_query: lw.Scalar,
        first_key: lw.Scalar,
        is_transposed: bool = False,
    ) -> lw.Tile:
        """Flags for an accumulator of queries by keys, or of keys by queries, in which each warp has 16 whole rows."""
        seed = self.seeds[batch, head]
        own_row = like.coords(0).regs[0]
        words = []
        for column in range(0, like.shape[1], _PATCH):
            query, key = (column, own_row) if is_transposed else (own_row, column)
            query_patch = lw.u64(lw.u32(first_query + query) // _PATCH)
            key_patch = lw.u32(first_key + key) // _PATCH
            counter = query_patch << 32 | lw.u64(key_patch * lw.warp.size + lw.u32(lw.lane_idx))
            quadrants = lw.random.bits(seed, 4 * counter + lw.vector(range(4), lw.u64))
            words += [_transposed_8x8(quadrants[i]) for i in (0, 2, 1, 3)] if is_transposed else [quadrants]
        return lw.Tile(lw.i32(lw.vector(words).view(lw.u16)) >= self.threshold, like.layout, like.group)

    def applied(self, tile: lw.Tile, is_kept: lw.Tile) -> lw.Tile:
        return lw.where(is_kept, tile * self.factor, 0.0)


def _is_tensor(x: object) -> TypeGuard[Tensor]:
    """It imports PyTorch only for what looks like one."""
    if not hasattr(x, "requires_grad"):
        return False
    import torch

    return isinstance(x, torch.Tensor)


def draw_seeds(query: AnyArray, heads: Sequence[int]) -> AnyArray:
    """By an ordinary random operator, so that checkpointing, CUDA graphs and `torch.compile` treat it as one."""
    if not _is_tensor(query):
        raise TypeError(
            f"dropout draws from PyTorch's generator, so query must be a tensor; found a {type(query).__name__}"
        )
    import torch

    seeds = torch.randint(2**63 - 1, tuple(heads), device=query.device)
    mesh = getattr(query, "device_mesh", None)  # of a DTensor, whose ranks each keep the seeds of their own heads
    return cast(AnyArray, seeds if mesh is None else type(query).from_local(seeds, mesh))
