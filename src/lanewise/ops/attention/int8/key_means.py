"""K smoothing for a head whose keys drift: what the groups' means, which `quantize` subtracted, add to the logits."""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.int8.operands import GROUPS, QuantizedQKV


class KeyMeans(NamedTuple):
    """Of one key head."""

    values: lw.Tensor
    scales: lw.Tensor
    exist: lw.Value

    @classmethod
    def of(cls, qkv: QuantizedQKV, kv_head: lw.Scalar, keys: lw.Scalar) -> KeyMeans:
        values = qkv.key_means[kv_head]
        scales = qkv.k_scales[kv_head][:, 1]
        return cls(values, scales, exist=scales.at(0, 0).load(mask=keys > 0) > 0)

    @lw.device
    def logits(self, block: lw.Scalar, q: lw.Tensor, q_scale: lw.Tile, like: lw.Tile) -> lw.Tile:
        """[row, group, 1] for a block of keys and a warpgroup's queries, which are in shared memory."""
        found = lw.vector([0, 0], lw.f32)
        if self.exist:
            # The pin keeps addresses from holding registers all through the caller's loop.
            warp, lane = divmod(nv.pin(lw.thread_idx.x) % like.group.size, lw.warp.size)
            row, group = divmod(lane, GROUPS)
            # A thread gets column 2 * group and the next, so each mean stands twice. Channels may come in any order.
            rows = q[16 * warp + row], q[16 * warp + row + 8], self.values[block, row // 2, : q.shape[1]]
            upper, lower, mean = (x.view(lw.u32).reshape(-1, GROUPS, 4)[:, group].load() for x in rows)
            acc = lw.vector([0] * 4, lw.i32)
            for i in lw.unroll(0, len(mean), 2):
                a = lw.vector([upper[i], lower[i], upper[i + 1], lower[i + 1]])
                acc = nv.mma_sync(a, mean[i : i + 2], acc, shape=(16, 8, 32), atype=lw.i8)
            found = lw.f32(acc[::2]) * (q_scale.regs * self.scales[block, group])
        return lw.Tile(found, like, like.group)
