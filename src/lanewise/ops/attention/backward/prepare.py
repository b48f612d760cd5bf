"""Finds what the backward kernels need of each query: its log-sum-exp in units of log2, and its delta."""

from __future__ import annotations

import math

import lanewise as lw
from lanewise.layout import blocked
from lanewise.ops.attention.backward.arguments import DELTA, LSE, BackwardArgs
from lanewise.ops.attention.config import padded
from lanewise.ops.attention.masks import LOG2_E, MASK_BLOCK
from lanewise.ops.common import pdl
from lanewise.ops.common.structs import on_host

_THREADS = 256
_QUERIES = 64  # of a block of threads


def new_rows(q: lw.Array) -> lw.Array:
    return lw.empty((*q.shape[:2], 2, (lw.cdiv(q.shape[2], MASK_BLOCK) + 1) * MASK_BLOCK), lw.f32, like=q)


@lw.kernel
def prepare_rows(
    out: lw.Tensor,
    grad_out: lw.Tensor,
    lse: lw.Unaligned,
    grad_lse: lw.Unaligned | None,
    rows: lw.Tensor,
    zeroed: lw.Tensor | None,
    *,
    WIDTH: lw.Const,
) -> None:
    """A query that sees no key, or is past the end, gets +inf and 0. Its weights are then zeros with no mask."""
    rest, block = divmod(lw.block_idx.x, rows.shape[3] // _QUERIES)
    own = divmod(rest, rows.shape[1])
    layout = blocked((_QUERIES, WIDTH), lw.block.size, vector=8)
    pdl.wait_and_launch_dependents()
    result, grad = (lw.block.load(x[own].tile((_QUERIES, WIDTH), (block, 0)), layout) for x in (out, grad_out))
    delta = (lw.f32(result) * lw.f32(grad)).sum(axis=1)
    own_lse = lw.block.load(lse[own].tile(_QUERIES, block), delta, fill=-math.inf)
    if grad_lse is not None:
        delta -= lw.block.load(grad_lse[own].tile(_QUERIES, block), delta)
    sees_nothing = own_lse == -math.inf
    lw.where(sees_nothing, math.inf, own_lse * LOG2_E).store(rows[own][LSE].tile(_QUERIES, block))
    lw.where(sees_nothing, 0.0, delta).store(rows[own][DELTA].tile(_QUERIES, block))
    if zeroed is not None:
        for i in range(lw.grid.rank, lw.cdiv(len(zeroed), 4), lw.grid.size):
            zeroed.tile(4, i).store(0)


def launch(args: BackwardArgs, zeroed: lw.Array | None = None) -> None:
    """It fills in `args.rows`, and clears the contiguous array `zeroed`."""
    rows = on_host(args.rows)
    grid = math.prod(rows.shape[:2]) * (rows.shape[3] // _QUERIES)
    width = 1 << (padded(args.out.shape[3]) - 1).bit_length()
    pdl.launch(prepare_rows, lw.target_of(rows), grid, _THREADS)(
        args.out, args.grad_out, args.lse, args.grad_lse, rows, zeroed and zeroed.reshape(-1), WIDTH=width
    )
