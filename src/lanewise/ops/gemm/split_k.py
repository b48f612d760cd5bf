"""The second kernel of a split-K GEMM, which adds the partial results in order and applies the epilogue."""

from __future__ import annotations

import lanewise as lw
from lanewise.layout import blocked
from lanewise.ops.common import pdl
from lanewise.ops.common.epilogue import Epilogue, wrapping_add
from lanewise.ops.common.scheduler import WorkTile

_TILE = (4, 128)
_THREADS = 128


@lw.kernel
def split_k_reduce(partials: lw.Tensor | None, epilogue: Epilogue, c: lw.Tensor) -> None:
    """`partials` is [batch, split, M, N]. With none, K is 0."""
    layout = blocked(_TILE, lw.block.size, vector=4)
    rest, n = divmod(lw.block_idx.x, lw.cdiv(c.shape[2], _TILE[1]))
    batch, m = divmod(rest, lw.cdiv(c.shape[1], _TILE[0]))
    pdl.wait_and_launch_dependents()
    sum_dtype = c.dtype if partials is None else partials.dtype
    wraps = sum_dtype.is_integer and not epilogue.is_scaled
    acc = lw.block.full(0, lw.i64 if sum_dtype.is_integer and not wraps else sum_dtype, layout)
    if partials is not None:
        for split in range(partials.shape[1]):
            partial = lw.block.load(partials[batch, split].tile(_TILE, (m, n)), layout)
            acc = wrapping_add(acc, partial) if wraps else acc + partial
    epilogue.load_and_apply(c.dtype, acc, WorkTile(batch, m, n)).store(c[batch].tile(_TILE, (m, n)))


def reduce(partials: lw.Array | None, epilogue: Epilogue, c: lw.Array) -> None:
    batch, m, n = c.shape
    grid = batch * lw.cdiv(m, _TILE[0]) * lw.cdiv(n, _TILE[1])
    pdl.launch(split_k_reduce, lw.target_of(c), grid, _THREADS)(partials, epilogue, c)
