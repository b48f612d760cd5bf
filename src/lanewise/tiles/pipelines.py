"""mbarriers, and multi-stage pipelines between a producer and its consumers."""

from __future__ import annotations

from dataclasses import dataclass

from lanewise.frontend.intrinsics import threads
from lanewise.frontend.intrinsics.functions import where
from lanewise.frontend.scalars.assumptions import assume
from lanewise.frontend.scalars.values import Fixed, Scalar, Value
from lanewise.frontend.tensors.allocation import local, shared
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tracer.interpreter import device
from lanewise.frontend.tracer.ranges import unroll
from lanewise.ir.source import CompileError
from lanewise.ir.types import i32, u64
from lanewise.isa.nvidia import mbarrier
from lanewise.isa.nvidia.cluster import mapa
from lanewise.tiles import groups
from lanewise.tiles.groups import Group


@dataclass(frozen=True, eq=False, init=False)
class Barrier:
    """An mbarrier whose phases each await `count` arrivals; with `length`, an array of them to index.

    Thread 0 initialises it, so all who use it must first sync with that thread. `nv` calls take it as a barrier
    operand. `cell` is its u64 in shared memory, as for `nv.mapa`.
    """

    cell: Tensor

    def __init__(self, count: Scalar, length: int | None = None) -> None:
        shape = () if length is None else length
        object.__setattr__(self, "cell", shared(u64, shape))
        _initialise(self.cell.reshape(-1), count)

    def __getitem__(self, index: Scalar | slice) -> Barrier:
        one = object.__new__(Barrier)
        object.__setattr__(one, "cell", self.cell.at(index))
        return one

    def arrive(self, *, expect_tx: Scalar | None = None, block: Scalar | None = None, scope: str = "cta") -> None:
        """Arrive once, here or in that `block` of the cluster. `expect_tx` first adds bytes for the phase to await.

        To hand data that this thread wrote to another block, both sides say `scope="cluster"`.
        """
        place = self if block is None else mapa(mbarrier.cell_of(self), block)
        mbarrier.mbarrier_arrive(place, expect_tx=expect_tx, scope=scope)

    @device
    def wait(self, parity: Scalar, *, scope: str = "cta") -> None:
        """Wait for the end of a phase. The first has parity 0, the second 1, the third 0 again."""
        while not mbarrier.mbarrier_try_wait(self, parity, scope=scope):
            pass


@device
def _initialise(cells: Tensor, count: Scalar) -> None:
    """No proxy fence follows: by the PTX manual, bulk copies and commits reach an mbarrier in the generic proxy."""
    if threads.thread_rank() == 0:
        for i in unroll(len(cells)):
            mbarrier.mbarrier_init(cells.at(i), count)
        if groups.cluster.blocks > 1:
            mbarrier.fence_mbarrier_init()


class _Cursor:
    """Each thread's own place in a pipeline: a stage, and the phase parity, which flips on each lap."""

    def __init__(self, stages: int, parity: int = 0) -> None:
        self._stages = stages
        self._state = local(i32, 2)
        self._state[0] = 0
        self._state[1] = parity

    def advance(self) -> tuple[Value, Value]:
        """Move to the next stage, and return the stage and parity from before."""
        stage, parity = self._state
        assume((stage >= 0) & (stage < self._stages))
        wraps = stage == self._stages - 1
        next_stage = where(wraps, 0, stage + 1)
        next_parity = parity ^ i32(wraps)
        self._state[0] = next_stage
        self._state[1] = next_parity
        return stage + 0, parity  # a new value, which keeps what was just assumed


class Pipeline(Fixed):
    """The mbarriers of a producer-consumer pipeline of `stages` buffers, which the author allocates.

    All threads make it, and then sync. A stage is full after `writers` producer arrivals and the bytes that they
    expect. It is empty again when every consumer warp, those of `readers`, has released it in each block of `across`.
    Pass `across=lw.cluster` if the blocks fill one another's stages, as with TMA multicast.
    `full` and `empty` are the two arrays of `Barrier`s, and `stages` their length.
    """

    def __init__(self, stages: int, readers: Group, across: Group | None = None, *, writers: int = 1) -> None:
        if not isinstance(stages, int) or stages < 1:
            raise CompileError(f"stages must be a positive compile-time integer; found {stages!r}")
        if not isinstance(readers, Group) or readers.blocks > 1 or readers.size % groups.warp.size:
            raise CompileError(f"readers must be whole warps of one block; found {readers!r}", "use lw.warps")
        if across not in (None, groups.block, groups.cluster):
            raise CompileError(f"across must be lw.block or lw.cluster; found {across!r}")
        self._blocks = across.blocks if across else 1
        self.stages = stages
        self.full = Barrier(writers, stages)
        consumer_warps = readers.size // groups.warp.size
        self.empty = Barrier(consumer_warps * self._blocks, stages)
        self._producer = _Cursor(stages, parity=1)  # so that the first lap finds every stage empty
        self._consumer = _Cursor(stages)
        self._releasing = _Cursor(stages)

    def acquire(self, nbytes: Scalar | None = None) -> tuple[Value, Barrier]:
        """A producer waits until the next stage is empty, and gets its number and its full barrier.

        With `nbytes` this also arrives there, expecting that many from copies. Without, the producer arrives itself.
        """
        stage, parity = self._producer.advance()
        self.empty[stage].wait(parity)
        if nbytes is not None:
            self.full[stage].arrive(expect_tx=nbytes)
        return stage, self.full[stage]

    def wait(self) -> Value:
        """A consumer waits until the next stage is full, and gets its number."""
        stage, parity = self._consumer.advance()
        self.full[stage].wait(parity)
        return stage

    @device
    def release(self) -> None:
        """A consumer's whole warp frees the oldest stage that it holds.

        If it read the stage with ordinary loads and TMA will refill it, `nv.fence_proxy_async()` comes first.
        """
        stage, _ = self._releasing.advance()
        threads.sync_warp()
        if threads.lane_idx < self._blocks:
            block = threads.lane_idx if self._blocks > 1 else None  # lane i tells block i
            self.empty[stage].arrive(block=block)
