"""The product by `mma.sync` and `cp.async`, for every other chip from sm_80 on. One block makes one tile."""

from __future__ import annotations

from typing import Any

import lanewise as lw
from lanewise import nv
from lanewise.layout import blocked
from lanewise.ops.gemm.epilogue import finish
from lanewise.ops.gemm.tilings import SPAN


def fetch(source: Any, stage: Any, batch: Any, index: Any) -> None:
    share = blocked(stage.shape, lw.block.size, vector=16 // stage.dtype.itemsize)
    window = source[lw.where(source.shape[0] > 1, batch, 0)].tile(stage.shape, index)
    lw.copy(window.partition(share, lw.block.rank), stage.partition(share, lw.block.rank), using=nv.cp_async)


@lw.kernel
def ampere_matmul(
    a: Any, b: Any, bias: Any, c: Any, steps: int, splits: int, band: int, *, TILING: lw.Const, FORM: lw.Const
) -> None:
    """`c[batch * splits + i]` gets the i-th `steps` steps of `a[batch] @ b[batch]`."""
    team, (rows, columns), stages, depth = lw.block, TILING.tile, TILING.stages, SPAN // a.dtype.itemsize
    a_stage = lw.shared(a.dtype, (stages, *(rows, depth)[:: FORM.a_order]), swizzle=SPAN)
    b_stage = lw.shared(b.dtype, (stages, *(columns, depth)[:: FORM.b_order]), swizzle=SPAN)
    acc = lw.Accumulator(team, FORM.sums, (rows, columns), using=nv.mma_sync, inputs=(a.dtype, b.dtype))
    grid = lw.cdiv(c.shape[1], rows), lw.cdiv(c.shape[2], columns)
    layer, t = divmod(lw.block_idx.x, grid[0] * grid[1])
    (batch, split), (m, n) = divmod(layer, splits), lw.raster(t, grid, band)

    def start(k: Any) -> None:
        if k < steps:
            fetch(a, a_stage[k % stages], batch, (m, split * steps + k)[:: FORM.a_order])
            fetch(b, b_stage[k % stages], batch, (n, split * steps + k)[:: FORM.b_order])
        nv.cp_async_commit_group()

    acc.store(0)
    total = acc.load()
    for k in lw.unroll(stages - 1):
        start(k)
    for k in range(steps):
        nv.cp_async_wait_group(stages - 2)
        team.sync()  # step k has landed, and every warp is done with step k - 1, whose stage is filled next
        start(k + stages - 1)
        left, right = a_stage[k % stages], b_stage[k % stages]
        lw.mma(
            acc,
            left if FORM.a_order > 0 else left.T,
            right.T if FORM.b_order > 0 else right,
            accumulate=not FORM.promotes,
        )
        if FORM.promotes:  # Ada's tensor cores keep only 13 bits of a sum of fp8 products
            total += acc.load()
    offsets = None if bias is None else team.load(bias.tile(columns, n), acc.layout)
    finish(total if FORM.promotes else acc.load(), offsets, FORM.activation, c.dtype).store(
        c[layer].tile((rows, columns), (m, n))
    )
