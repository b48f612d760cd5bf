"""Two ways for a block to get its weights, in chunks of eight rows. For each chunk it calls `take`, then `release`."""

from __future__ import annotations

from typing import Any

import lanewise as lw
from lanewise import nv
from lanewise.ops.decode.plans import AT_ONCE, Plan


@lw.device
def own_tiles(weight: Any, plan: Plan) -> range:
    """Blocks take turns, so at any time they all read from one small part of the weight."""
    return range(lw.block_idx.y, lw.cdiv(weight.shape[1], plan.outputs), max(lw.grid_dim.y, 1))


class InRegisters:
    """Each thread loads its own part of the next chunk. Any strides will do."""

    def __init__(self, weight: Any, team: lw.Group, plan: Plan) -> None:
        self.weight, self.team, self.plan = weight, team, plan
        self.held = lw.local(weight.dtype, plan.steps * plan.run)

    def fetch(self, tile: Any, chunk: Any) -> None:
        plan = self.plan
        window = self.weight.tile((plan.parts, plan.outputs, plan.width), (0, tile, chunk)).reshape(AT_ONCE, -1)
        self.held.store(self.team.load(window, plan.layout(AT_ONCE)).regs)

    def take(self, chunk: Any) -> lw.Tile:
        return lw.Tile(self.held.load(), self.plan.layout(AT_ONCE), self.team)

    @lw.device
    def release(self, tile: Any, chunk: Any) -> None:
        is_last = (chunk + 1) * self.plan.width >= self.weight.shape[2]
        self.fetch(*((tile + lw.grid_dim.y, 0) if is_last else (tile, chunk + 1)))


class InRing:
    """One thread copies chunks into a ring in shared memory, far ahead of the warps that multiply."""

    def __init__(self, weight: Any, team: lw.Group, plan: Plan) -> None:
        self.weight, self.team, self.plan = weight, team, plan
        self.stages = lw.shared(weight.dtype, (plan.stages, AT_ONCE, plan.width + plan.padding), align=128)
        self.ring = lw.Pipeline(plan.stages, readers=team)
        lw.block.sync()

    def _length(self, chunk: Any) -> Any:
        return lw.minimum(self.weight.shape[2] - chunk * self.plan.width, self.plan.width)

    def _rows(self, tile: Any) -> list[Any]:
        """Past the weight's last row, that one repeats."""
        last, outputs = self.weight.shape[1] - 1, self.plan.outputs
        return [self.weight[i // outputs, lw.minimum(tile * outputs + i % outputs, last)] for i in range(AT_ONCE)]

    @lw.device
    def feed(self) -> None:
        plan, weight, count = self.plan, self.weight, 0
        if not plan.loads_early:
            if plan.prefetched:  # L2 is never stale, so this needs no promise
                nbytes = min(weight.shape[2] * weight.dtype.itemsize, plan.prefetched)
                for row in self._rows(lw.block_idx.y):
                    nv.cp_async_bulk_prefetch(row, nbytes)
            nv.griddepcontrol_wait()
        for tile in own_tiles(weight, plan):
            rows = self._rows(tile)
            for chunk in range(lw.cdiv(weight.shape[2], plan.width)):
                if plan.in_flight and count >= plan.in_flight:
                    self.ring.wait()
                nbytes = self._length(chunk) * weight.dtype.itemsize
                stage, full = self.ring.acquire(AT_ONCE * nbytes)
                if count >= plan.stages:
                    nv.fence_proxy_async("shared")
                for i, row in enumerate(rows):
                    source = row.at(chunk * plan.width)
                    nv.cp_async_bulk(self.stages[stage, i], source, nbytes, full.cell, cache_hint="evict_first")
                count += 1

    def take(self, chunk: Any) -> lw.Tile:
        stage = self.stages[self.ring.wait(), :, : self._length(chunk)]
        return self.team.load(stage.tile((AT_ONCE, self.plan.width), (0, 0)), self.plan.layout(AT_ONCE))

    def release(self, tile: Any, chunk: Any) -> None:
        self.ring.release()
