"""`lw.mainloop`: the consumers' side of a GEMM's loop over K."""

from __future__ import annotations

from lanewise.frontend.scalars.assumptions import assume
from lanewise.frontend.scalars.values import Integer
from lanewise.frontend.tracer.interpreter import device
from lanewise.ir.source import CompileError
from lanewise.isa.nvidia.barriers import fence_proxy_async
from lanewise.isa.nvidia.wgmma import wgmma_wait_group
from lanewise.tiles.copy.staging import TmaPipeline
from lanewise.tiles.mma.accumulator import Accumulator, mma
from lanewise.tiles.mma.mma_sync import MmaSync
from lanewise.tiles.mma.wgmma import Wgmma
from lanewise.tiles.tile.core import Tile


def mainloop(acc: Accumulator, pipeline: TmaPipeline, steps: Integer) -> Tile:
    """The sum of `a @ b.T` over the pipeline's next `steps` stages `(a, b)`, of which there is at least one.

    It overwrites `acc`, which uses wgmma or `mma_sync`, and releases each stage as soon as it has been read.
    """
    if not isinstance(acc, Accumulator) or not isinstance(acc._backend, Wgmma | MmaSync):
        raise CompileError(f"mainloop takes an accumulator that uses nv.wgmma_mma_async or nv.mma_sync; found {acc!r}")
    if not isinstance(pipeline, TmaPipeline) or len(pipeline.buffers) != 2:
        raise CompileError(f"mainloop takes a lw.TmaPipeline of two maps; found {pipeline!r}")
    assume(steps > 0)
    acc.store(0)  # which also tells the assembler that the registers were free until here
    has_spare_stage = len(pipeline.buffers[0]) > 1
    (_overlapped if isinstance(acc._backend, Wgmma) and has_spare_stage else _one_by_one)(acc, pipeline, steps)
    return acc.load()


@device
def _overlapped(acc: Accumulator, pipeline: TmaPipeline, steps: Integer) -> None:
    """Each wgmma is issued before the last one is awaited, so the tensor cores never idle."""
    for k in range(steps):
        a, b = pipeline.wait()
        mma(acc, a, b.T)
        wgmma_wait_group(1)
        if k > 0:
            pipeline.release()
    wgmma_wait_group(0)
    pipeline.release()


@device
def _one_by_one(acc: Accumulator, pipeline: TmaPipeline, steps: Integer) -> None:
    for _ in range(steps):
        a, b = pipeline.wait()
        mma(acc, a, b.T)
        if isinstance(acc._backend, Wgmma):
            wgmma_wait_group(0)
        else:
            fence_proxy_async("shared")
        pipeline.release()
