"""The shared memory through which a tile operation moves values from one warp to another."""

from __future__ import annotations

import math
from collections.abc import Sequence

from lanewise.frontend.intrinsics import threads
from lanewise.frontend.intrinsics.functions import cdiv
from lanewise.frontend.scalars.values import Fixed, Integer, Value, Vector, known
from lanewise.frontend.tensors.allocation import shared
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.views import Shape
from lanewise.frontend.trace import current
from lanewise.frontend.tracer.interpreter import device
from lanewise.frontend.tracer.joins import current_region
from lanewise.frontend.tracer.ranges import unroll
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, u8, u64
from lanewise.isa.nvidia import barriers, mbarrier
from lanewise.isa.nvidia.cluster import mapa, st_async
from lanewise.tiles import groups
from lanewise.tiles.groups import OPEN_CLUSTER_BARRIER, Group


class Mailbox(Fixed):
    """Scratch for one reduction over the block or the cluster, which then needs half the synchronisation.

    All threads make it together, as early as they can, and later pass it once as `scratch=`. In a cluster, making it
    arrives at the cluster's barrier, and the reduction waits there and then sends with `st.async`.
    """

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self._cells = shared(dtype, shape)
        self._barrier = shared(u64, 1) if groups.cluster.blocks > 1 else None
        library = current().library
        library[self] = current_region(current())
        if self._barrier is not None:
            if library.get(OPEN_CLUSTER_BARRIER):
                raise CompileError("a cluster can have only one unused Mailbox at a time")
            library[OPEN_CLUSTER_BARRIER] = True
            _announce(self._barrier)

    def _claim(self, group: Group) -> None:
        trace = current()
        in_loop = any(region.owner and region.owner.kind == "loop" for region in trace.builder.region.enclosing())
        made_in = trace.library.pop(self, None)  # None if it has been used
        if made_in != current_region(trace) or in_loop or group != groups.cluster:
            raise CompileError(
                "a Mailbox serves one reduction by all of lw.cluster, outside loops and in the branch that made it",
                "pass a lw.shared array as scratch, which can be used again and again",
            )
        trace.library[OPEN_CLUSTER_BARRIER] = False


Scratch = Tensor | Mailbox | None


@device
def _announce(barrier: Tensor) -> None:
    if threads.thread_rank() == 0:
        mbarrier.mbarrier_init(barrier, 1)
        mbarrier.fence_mbarrier_init()
    barriers.barrier_cluster_arrive(order="relaxed")


def as_array(scratch: Scratch) -> Tensor | None:
    """For an operation that a Mailbox does not serve."""
    if scratch is not None and not isinstance(scratch, Tensor):
        raise CompileError(f"scratch must be a lw.shared array; found {scratch!r}")
    return scratch


def advice(group: Group, dtype: DType, length: int) -> str:
    """The argument that gives each group like this one its own scratch."""
    if group in (groups.block, groups.cluster) or group.count == 1:
        return f"scratch=lw.shared(lw.{dtype}, {length})"
    return f"scratch=lw.shared(lw.{dtype}, ({group.count}, {length}))[group.index]"


def carve(
    scratch: Scratch, group: Group, arrays: Sequence[tuple[DType, tuple[int, ...]]], purpose: str
) -> list[Tensor]:
    """Row-major arrays within the author's scratch, the widest types first."""
    cells = scratch._cells if isinstance(scratch, Mailbox) else scratch
    sizes = [math.prod(shape) * dtype.itemsize for dtype, shape in arrays]
    widest = max((dtype for dtype, _ in arrays), key=lambda dtype: dtype.itemsize)
    nbytes = sum(sizes)
    fix = f"pass {advice(group, widest, cdiv(nbytes, widest.itemsize))}"
    if not isinstance(cells, Tensor) or cells.space != "shared" or (known(cells.nbytes) or 0) < nbytes:
        given = "" if cells is None else f"; found {cells!r}"
        raise CompileError(f"{purpose} leaves the warp, so it needs {nbytes} bytes of shared scratch{given}", fix)
    flat = cells.reshape(-1)
    has_gaps = len(flat._modes[0]) > 1 or (flat.size > 1 and known(flat.strides[0]) != 1)
    if cells._limits or has_gaps:
        raise CompileError(f"scratch must be adjacent elements with no edge; found the layout {cells.layout}", fix)
    as_bytes = flat.view(u8)
    widest_first = sorted(range(len(arrays)), key=lambda i: -arrays[i][0].itemsize)
    carved = {}
    start = 0
    for i in widest_first:
        dtype, shape = arrays[i]
        carved[i] = as_bytes[start : start + sizes[i]].view(dtype).reshape(shape)
        start += sizes[i]
    return [carved[i] for i in range(len(arrays))]


@device
def publish(
    group: Group,
    scratch: Scratch,
    parts: Sequence[tuple[Tensor, Vector]],
    writes: Value | bool,
    turn: Integer,
    turns: int,
    nbytes: int,
) -> None:
    """Store each (place, values) of `parts` in every block of the group, and wait until all `nbytes` are here.

    The threads for which `writes` holds come in sets of `turns` with equal parts, which share out the blocks.
    """
    barrier = scratch._barrier if isinstance(scratch, Mailbox) else None
    if not isinstance(scratch, Mailbox):
        group.sync()
    elif barrier is not None:
        if threads.thread_rank() == 0:
            mbarrier.mbarrier_arrive(barrier, expect_tx=nbytes)
        barriers.barrier_cluster_wait()
    for first in unroll(0, group.blocks, turns):
        block = first + turn
        if writes & (block < group.blocks):
            for place, values in parts:
                if barrier is not None:
                    for i, value in enumerate(values):
                        st_async(mapa(place.at(i), block), value, mapa(barrier, block))
                elif group.blocks > 1:
                    mapa(place, block).store(values)
                else:
                    place.store(values)
    if barrier is None:
        group.sync()
    else:
        while not mbarrier.mbarrier_try_wait(barrier, 0, scope="cluster"):
            pass
