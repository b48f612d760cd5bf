"""`lw.grid`: all the threads of a launch."""

from __future__ import annotations

from lanewise.frontend.intrinsics.functions import where
from lanewise.frontend.intrinsics.threads import sync_threads
from lanewise.frontend.scalars.values import Fixed, Value
from lanewise.frontend.trace import current
from lanewise.frontend.tracer.interpreter import device
from lanewise.ir.source import CompileError
from lanewise.ir.types import u32
from lanewise.isa.nvidia.grid import ALL_ARRIVALS, grid_arrive, grid_try_wait
from lanewise.tiles.groups import block


class Grid(Fixed):
    """All the threads of a launch. Their number is known only at run time, so unlike a `Group` they hold no tiles."""

    @property
    def size(self) -> Value:
        """Its number of threads."""
        threads: Value = block.count * block.size
        return threads

    @property
    def rank(self) -> Value:
        """The caller's place in it."""
        return block.index * block.size + block.rank

    @property
    def leader(self) -> Value:
        """Whether the caller has rank 0."""
        return block.leader & (block.index == 0)

    def sync(self) -> None:
        """Wait for every block, and order the memory accesses of all. The launch needs `cooperative=True`."""
        if current().target.is_amd:
            raise CompileError(
                "on an AMD GPU the grid's barrier is part of ROCm's device library, which Lanewise does not link",
                "split the kernel into two launches",
            )
        _sync()

    def __repr__(self) -> str:
        return "lw.grid"


@device
def _sync() -> None:
    sync_threads()
    if block.leader:
        rest = ALL_ARRIVALS - u32(block.count - 1)
        use = grid_arrive(where(block.index == 0, rest, 1))
        while not grid_try_wait(use):
            pass
    sync_threads()


grid = Grid()
"""All the threads of the launch: `.size`, `.rank`, `.leader` and `.sync()`."""
