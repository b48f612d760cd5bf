"""Attention by `mma.sync` and `cp.async`, for every other chip from sm_80 on. Each warp takes 16 queries.

V arrives while the scores are made, and the next K while V is used, so one buffer of each is enough.
"""

from __future__ import annotations

import functools
from typing import Any

import lanewise as lw
from lanewise import nv
from lanewise.layout import blocked
from lanewise.ops.attention import softmax
from lanewise.ops.attention.centres import Centres
from lanewise.ops.attention.launches import split
from lanewise.ops.attention.operands import RUNS, TILE
from lanewise.ops.attention.sight import Sight
from lanewise.ops.attention.softmax import Rows

ROWS, THREADS = 64, 128  # of a block
PART = 64  # channels of the second product at a time
MOST_CHANNELS = 128  # that registers hold beside the scores; two blocks share a wider result


def fetch(source: Any, index: Any, stage: Any) -> None:
    share = blocked(stage.shape, lw.block.size, vector=16)
    window = source.tile(stage.shape, (index, 0))
    lw.copy(window.partition(share, lw.block.rank), stage.partition(share, lw.block.rank), using=nv.cp_async)
    nv.cp_async_commit_group()


@lw.kernel(min_blocks=2)  # left to itself, the assembler spills a little to fit a third
def ampere_attention(
    q: Any, k: Any, v: Any, q_scales: Any, k_scales: Any, v_scales: Any, k_centres: Any, lists: Any, counts: Any,
    mask: Any, out: Any, keys: int, group: int, *, CAUSAL: lw.Const, WIDTH: lw.Const,
) -> None:  # fmt: skip
    team, warps, channels = lw.block, lw.warp.count, min(WIDTH, MOST_CHANNELS)
    q_stage, k_stage = (lw.shared(lw.i8, (n, WIDTH), swizzle=min(WIDTH, 128)) for n in (ROWS, TILE))
    v_stage = lw.shared(lw.u8, (channels, TILE), swizzle=TILE)
    qk = lw.Accumulator(team, lw.i32, (ROWS, TILE), using=nv.mma_sync, inputs=lw.i8, warps=(warps, 1))
    pv = lw.Accumulator(team, lw.i32, (ROWS, PART), using=nv.mma_sync, inputs=lw.u8, warps=(warps, 1))

    windows = lw.cdiv(out.shape[1], ROWS)
    block, half = divmod(lw.block_idx.x, WIDTH // channels)
    head, index = split(block, windows)
    index, k_head = windows - 1 - index, split(head, group)[0]  # causal windows: the dearest first
    sight = Sight.of(head, keys, counts, lists, mask, CAUSAL)
    whole, sweep = sight.whole(index * ROWS), sight.sweep((index + 1) * ROWS)
    rows = Rows.start(team, qk.layout, pv.layout, channels // PART)
    q_scale = team.load(q_scales[head].tile(ROWS, index)[:, None, None], rows.reference)
    centres = Centres.of(k_centres[k_head], k_scales[k_head], sight.keys)

    def tile_of(x: Any, j: Any, columns: int) -> Any:
        return x[k_head, j, : TILE * WIDTH].reshape(-1, columns)

    def land() -> None:
        nv.cp_async_wait_group(0)
        team.sync()  # and every warp is done with the other buffer

    def one_tile(rows: Any, step: Any, j: Any, fit: Any) -> Any:
        gain = q_scale * team.load(k_scales[k_head, j, 0, :RUNS, None], rows.denominator)
        land()
        fetch(tile_of(v, j, TILE), half, v_stage)
        qk.store(softmax.OFFSET_BITS)
        lw.mma(qk, q_stage, k_stage.T)
        scores, lines = fit(softmax.by_key(qk.load()), gain)
        p = nv.pin(softmax.probabilities(scores, lines, pv.a_layout(TILE)))
        land()
        if step + 1 < sweep.steps:
            fetch(tile_of(k, sweep.tile_at(step + 1), WIDTH), 0, k_stage)
        rows, weight = rows.weigh(lines.peak, p)
        for part in lw.unroll(channels // PART):
            values = v_stage.tile((PART, TILE), (part, 0))
            lw.mma(pv, lw.Tile(p, pv.a_layout(TILE), team), values.T, accumulate=False)
            rows = rows.add(pv.load(), weight, part)
        return rows

    def fit_any(step: Any, j: Any, scores: lw.Tile, gain: Any) -> Any:
        shift, window = centres.logits(j, q_stage, q_scale, gain), sight.window(ROWS, index, j)
        return sight.fit(window, index, j, shift, step < whole, step >= sweep.length)(scores, gain)

    if sweep.length > 0:
        fetch(q[head], index, q_stage)
        fetch(tile_of(k, sweep.tile_at(0), WIDTH), 0, k_stage)
    quick = lw.where(centres.exist, 0, whole)
    for step in range(quick):
        rows = one_tile(rows, step, sweep.tile_at(step), functools.partial(softmax.fit, curves=softmax.EXACT))
    for step in range(quick, sweep.steps):
        rows = one_tile(rows, step, j := sweep.tile_at(step), functools.partial(fit_any, step, j))
    rows.store(v_scales[k_head], out[head], index, half)
