"""What the centres of a drifting head's runs, which `quantise` took from its keys, add to the logits."""

from __future__ import annotations

from typing import Any, NamedTuple

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention.operands import RUNS


class Centres(NamedTuple):
    """Of one key head."""

    values: lw.Tensor
    scales: lw.Tensor
    exist: Any

    @classmethod
    def of(cls, k_centres: lw.Tensor, k_scales: lw.Tensor, keys: Any) -> Centres:
        return cls(k_centres, k_scales[:, 1], k_scales.at(0, 1, 0).load(mask=keys > 0) > 0)

    @lw.device
    def logits(self, j: Any, q: lw.Tensor, q_scale: lw.Tile, like: lw.Tile) -> lw.Tile:
        """[row, run, 1] for tile `j` and a team's queries, which are in shared memory."""
        found, team = lw.vector([0, 0], lw.f32), like.group
        if self.exist:
            # The pin keeps addresses from holding registers all through the caller's loop.
            warp, lane = divmod(nv.pin(lw.thread_idx.x) % team.size, lw.warp.size)
            line, run = divmod(lane, RUNS)
            # A thread gets column 2 * run and the next, so each centre stands twice. Channels may come in any order.
            given = q[16 * warp + line], q[16 * warp + line + 8], self.values[j, line // 2, : q.shape[1]]
            upper, lower, centre = (x.view(lw.u32).reshape(-1, RUNS, 4)[:, run].load() for x in given)
            sums = lw.vector([0] * 4, lw.i32)
            for i in lw.unroll(0, len(centre), 2):
                a = lw.vector([upper[i], lower[i], upper[i + 1], lower[i + 1]])
                sums = nv.mma_sync(a, centre[i : i + 2], sums, shape=(16, 8, 32), atype=lw.i8)
            found = lw.f32(sums[::2]) * (q_scale.regs * self.scales[j, run])
        return lw.Tile(found, like, team)
