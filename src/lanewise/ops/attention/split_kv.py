"""Merges the partial results of split-KV by their log-sum-exps."""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise.layout import blocked
from lanewise.ops.attention.config import padded
from lanewise.ops.common import pdl
from lanewise.ops.common.structs import pack

_WARPS = 4
_AT_ONCE = 8  # splits whose loads are in flight together


class Partials(NamedTuple):
    out: lw.Tensor  # f32 [batch, split, head, row, channel]
    lse: lw.Unaligned  # that, less the channels
    v_dim: lw.Const  # a multiple of 32 that holds the channels

    @lw.device
    def merged(self, batch: lw.Scalar, head: lw.Scalar, row: lw.Scalar) -> tuple[lw.Tile, lw.Value]:
        """By one warp: a row of the result, and its log-sum-exp."""
        layout = blocked(self.v_dim, lw.warp.size, vector=math.gcd(self.v_dim // lw.warp.size, 4))
        lse = self.lse[batch, :, head, row]
        out = self.out[batch, :, head, row]
        largest = lw.f32(-3e38)
        weight_sum = lw.f32(0)
        total = lw.warp.full(0, lw.f32, layout)
        for first in range(0, len(lse), _AT_ONCE):
            own_lse = lse[first:].tile(_AT_ONCE, 0).load(fill=-math.inf)
            parts = out[first:].tile((_AT_ONCE, self.v_dim), (0, 0))
            rows = [lw.warp.load(parts[i], layout) for i in lw.unroll(_AT_ONCE)]
            now_largest = lw.maximum(largest, max(own_lse))
            factor = lw.exp(largest - now_largest, fast=True)
            weights = lw.exp(own_lse - now_largest, fast=True)
            total = sum((part * weight for part, weight in zip(rows, weights, strict=True)), total * factor)
            weight_sum = weight_sum * factor + sum(weights)
            largest = now_largest
        return total * lw.where(weight_sum == 0, 0.0, 1 / weight_sum), largest + lw.log(weight_sum)


def new_partials(shape: tuple[int, ...], splits: int, like: lw.Array) -> Partials:
    """For a result of that shape."""
    out = lw.empty((shape[0], splits, *shape[1:]), lw.f32, like=like)
    return pack(Partials, out=out, lse=lw.empty(out.shape[:-1], lw.f32, like=like), v_dim=padded(shape[-1]))


@lw.kernel
def merge_splits(partials: Partials, out: lw.Tensor, lse: lw.Unaligned | None) -> None:
    """A warp takes a row."""
    rest, row = divmod(lw.block_idx.x * _WARPS + lw.warp_idx, out.shape[2])
    batch, head = divmod(rest, out.shape[1])
    pdl.wait_and_launch_dependents()
    if batch < out.shape[0]:
        result, own_lse = partials.merged(batch, head, row)
        result.store(out[batch, head, row].tile(partials.v_dim, 0))
        if lse is not None:
            lse.at(batch, head, row).store(own_lse, mask=lw.warp.leader)


def merge(partials: Partials, out: lw.Array, lse: lw.Array | None) -> None:
    grid = lw.cdiv(math.prod(out.shape[:3]), _WARPS)
    pdl.launch(merge_splits, lw.target_of(out), grid, 32 * _WARPS)(partials, out, lse)
