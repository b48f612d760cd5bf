"""RMSNorm. Each element is read once, kept in a register while its row is summed, and written once."""

from __future__ import annotations

import math
from typing import Any

import lanewise as lw
from lanewise import nv
from lanewise.ops.checks import require_array, require_norm, require_output
from lanewise.ops.rows import Share, await_previous_kernel, merge_rows, pinned, power_of_two, window


def share_row(n: int, dtype: lw.DType, target: lw.Target) -> Share:
    run = math.gcd(n, 16 // dtype.itemsize)
    runs, per_access = n // run, 16 // (run * dtype.itemsize)
    # A thread takes 16 bytes while threads last, then up to 64 while blocks last, and at most 128.
    threads = min(max(power_of_two(lw.cdiv(runs, per_access)), 8), 256)
    many, most = (min(accesses * per_access, 24) for accesses in (4, 8))
    blocks = min(power_of_two(lw.cdiv(runs, threads * many)), target.max_cluster)
    steps = lw.cdiv(runs, threads * blocks)
    return Share(128 // threads if threads <= 32 else 1, blocks, threads, min(steps, most), run, steps > most)


@lw.kernel
def rms_norm_rows(
    x: lw.Tensor,
    weight: Any,
    y: lw.Tensor,
    eps: float,
    offset: Any = None,
    residual: Any = None,
    sums: Any = None,
    *,
    SHARE: lw.Const,
    PDL: lw.Const,
    ROUND: lw.Const = False,
    STAGE: lw.Const = False,
) -> None:
    team, n, layout = lw.cluster, x.shape[-1], SHARE.layout
    rows, width = layout.extents
    partials = lw.Mailbox(lw.f32, team.size // lw.warp.size)
    if PDL:
        await_previous_kernel()

    def piece(t: Any, j: Any) -> Any:
        return window(t, (rows, width), lw.block_idx.x // team.blocks, j)

    def read(j: Any) -> Any:
        values = team.load(piece(x, j), layout)
        return values if residual is None else values + team.load(piece(residual, j), layout)

    def gains(j: Any) -> Any:
        return None if weight is None else team.load(weight.tile(width, j), layout)

    def write(values: Any, scale: Any, gain: Any, j: Any) -> None:
        if sums is not None:
            values.store(piece(sums, j))
        result = lw.f32(values) * scale
        if gain is not None:
            gain = lw.f32(gain) if offset is None else lw.f32(gain) + offset
            result = (lw.f32(x.dtype(result)) if ROUND else result) * gain
        result.store(piece(y, j))

    head = read(0)
    if STAGE:  # in registers, so many weights would cost the SM a block
        stage = lw.shared(weight.dtype, (SHARE.steps, lw.block.size, SHARE.run))[:, lw.block.rank]
        lw.copy(weight[None].tile((1, width), (0, 0)).partition(layout, team.rank).T, stage, using=nv.cp_async)
        nv.cp_async_commit_group()
    else:
        gain = gains(0)
    squares = lw.f32(head) ** 2
    rest = range(1, lw.cdiv(n, width)) if SHARE.rereads else ()
    for j in rest:
        squares += lw.f32(read(j)) ** 2
    total = squares.sum(axis=1, keepdims=True, scratch=partials)
    scale = lw.rsqrt(total * lw.divide(1.0, lw.f32(n), fast=True) + eps)

    if STAGE:
        nv.cp_async_wait_group(0)
        gain = lw.Tile(stage.load(), layout, team)
    write(pinned(head), scale, gain, 0)
    for j in rest:
        write(read(j), scale, gains(j), j)


def configure(shape: tuple[int, ...], dtype: lw.DType, target: lw.Target) -> tuple[lw.Launch, dict[str, Any]]:
    """The kernel's launch for an `x` of two or more axes, and the compile-time arguments that go with it."""
    share, pdl = share_row(shape[-1], dtype, target), target.matches("sm_90+")
    grid = math.prod(shape[:-2]) * lw.cdiv(shape[-2], share.rows) * share.blocks
    launch = rms_norm_rows.configure(grid, share.rows * share.threads, cluster=share.blocks, pdl=pdl)
    return launch, {"SHARE": share, "PDL": pdl}


def _fetches_whole(weight: lw.Array | None, run: int) -> bool:
    """Whether each run of the weights is 16 aligned bytes."""
    return weight is not None and (run * weight.dtype.itemsize, weight.address % 16, weight.strides) == (16, 0, (1,))


def _normalise(x: Any, residual: Any, weight: Any, y: Any, total: Any, eps: float, offset: float, rounds: Any) -> None:
    if not x.size:
        return
    x, residual, y, total = merge_rows(x, residual, y, total)
    launch, settings = configure(x.shape, x.dtype, lw.target_of(x))
    share = settings["SHARE"]
    settings["STAGE"] = share.blocks > 1 and share.steps > 4 and _fetches_whole(weight, share.run)
    launch(x, weight, y, eps, offset or None, residual, total, ROUND=bool(rounds), **settings)


@lw.operator
def rms_norm(
    x: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
    out: Any = None,
) -> Any:
    """`x / sqrt(mean(x², axis=-1) + eps) * (weight + weight_offset)`, computed in f32 and returned in the type of `x`.

    `round_before_weight` rounds the normalised value to the type of `x` before the product, as Llama does. `out` may
    be `x` itself, but may not overlap an input in any other way.
    """
    eps, offset = require_norm(x, weight, eps, weight_offset)
    if out is None:
        out = lw.empty(x.shape, x.dtype, like=x)
    else:
        require_array("out", out, [x.dtype], x.shape)
        require_output(out, {"x": x, "weight": weight}, in_place="x")
    _normalise(x, None, weight, out, None, eps, offset, round_before_weight)
    return out


@lw.operator
def add_rms_norm(
    x: Any,
    residual: Any,
    weight: Any = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    round_before_weight: bool = False,
) -> Any:
    """`rms_norm(x + residual, ...)` and `x + residual`, with the same bits as those two steps give, in one launch."""
    eps, offset = require_norm(x, weight, eps, weight_offset)
    require_array("residual", residual, [x.dtype], x.shape)
    y, total = (lw.empty(x.shape, x.dtype, like=x) for _ in range(2))
    _normalise(x, residual, weight, y, total, eps, offset, round_before_weight)
    return y, total
