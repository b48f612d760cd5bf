"""`ops.int8_attention` and its two steps: they check their arguments, allocate the operands and launch the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

import lanewise as lw
from lanewise.ops.attention import ampere, hopper, plans, quantise, selection
from lanewise.ops.attention.launches import start
from lanewise.ops.attention.operands import RUN, RUNS, TILE, WIDTHS, PrequantizedInt8Attention
from lanewise.ops.checks import FLOATS, require_array, require_number

LONGEST = 2**30  # of the queries and of the keys


def _broadcast(x: lw.Array, shape: Sequence[int]) -> lw.Array:
    own = [stride if n > 1 else 0 for n, stride in zip(x.shape, x.strides, strict=True)]
    return x.as_strided(shape, (*[0] * (len(shape) - x.ndim), *own))


def _check(q: Any, k: Any, v: Any, mask: Any, is_causal: Any) -> None:
    require_array("q", q, FLOATS)
    for name, x in {"q": q, "k": k, "v": v}.items():
        require_array(name, x, [q.dtype])
        if x.ndim != 4 or x.shape[2] > LONGEST:
            raise ValueError(f"{name} must be [batch, heads, length up to 2^30, head size]; found {x.shape}")
    (batch, heads, queries, size), (_, k_heads, keys, _) = q.shape, k.shape
    if not 1 <= size <= WIDTHS[-1]:
        raise ValueError(f"q must have a head size from 1 to {WIDTHS[-1]}; found {size}")
    require_array("k", k, [q.dtype], (batch, k_heads, keys, size))
    require_array("v", v, [q.dtype], k.shape)
    if heads % k_heads if k_heads else heads:
        raise ValueError(f"q's {heads} heads must be a multiple of k's {k_heads}")
    if not isinstance(is_causal, bool | np.bool_):
        raise TypeError(f"is_causal must be True or False; found a {type(is_causal).__name__}")
    if mask is not None:
        require_array("attn_mask", mask, (lw.bool_, *FLOATS))
        full = batch, heads, queries, keys
        if mask.ndim > 4 or any(n not in (1, most) for n, most in zip(mask.shape[::-1], full[::-1], strict=False)):
            raise ValueError(f"attn_mask must broadcast to {full}; found {mask.shape}")
    if not (target := lw.target_of(q)).matches("sm_80+"):
        raise ValueError(f"q is on an {target.name} GPU, and int8_attention needs sm_80 or later")


def _choose_keys(q: lw.Array, k: lw.Array, mask: Any, is_causal: bool) -> tuple[Any, Any, Any, Any]:
    """The keys' order, the lists of tiles, the counts of keys, and the mask that is left to apply. Each may be None."""
    (batch, heads, queries, _), (_, k_heads, keys, _) = q.shape, k.shape
    full = mask and _broadcast(mask, (batch, heads, queries, keys))
    if full is None or not full.size or (queries > 1 and full.strides[2]):
        return None, None, None, mask
    own = tuple(n if stride else 1 for n, stride in zip(full.shape[:2], full.strides, strict=False))
    rows = full.as_strided((*own, keys), (*full.strides[:2], full.strides[3]))
    order = lw.empty((own[0], min(own[1], k_heads), keys), lw.i32, like=q)
    if is_causal or own[1] > k_heads:
        grid = order.size // keys * lw.cdiv(keys, selection.THREADS)
        start(selection.mark_keys, grid, selection.THREADS, rows, order)
        tiles = lw.cdiv(keys, TILE)
        ranges, lists = lw.empty((*own, tiles, 2), lw.f32, like=q), lw.empty((*own, 2, 2, tiles + 1), lw.i32, like=q)
        start(selection.measure_tiles, ranges.size // 2, 32, rows, ranges)
        start(selection.list_tiles, own[0] * own[1], 32, ranges, lists, CAUSAL=bool(is_causal))
        return order, lists, None, mask
    counts = lw.empty((*own, 2), lw.i32, like=q)
    biases = None if mask.dtype is lw.bool_ else lw.empty((*own, 1, keys), lw.f32, like=q)
    flat = biases and biases.as_strided(order.shape, order.strides)
    start(selection.select_keys, order.size // keys, selection.THREADS, rows, order, counts, flat)
    return order, None, counts, biases


@lw.operator
def prequantize_int8_attention(
    q: Any, k: Any, v: Any, *, scale: float | None = None, attn_mask: Any = None, is_causal: bool = False
) -> Any:
    """The first step of `int8_attention`. Its result holds nothing of `q`, `k` and `v`, which may then be freed.

    It may hold `attn_mask`, which must stay as it is until `int8_attention_from_prequantized` has run.
    """
    _check(q, k, v, attn_mask, is_causal)
    (batch, heads, queries, size), (_, k_heads, keys, _) = q.shape, k.shape
    scale = size**-0.5 if scale is None else require_number("scale", scale)
    width, tiles = next(n for n in WIDTHS if n >= size), max(lw.cdiv(keys, TILE), 1)

    def new(dtype: lw.DType, *shape: int) -> lw.Array:
        return lw.empty(shape, dtype, like=q)

    rows = queries + -queries % RUN
    q8, q_scales = new(lw.i8, batch * heads, rows, width), new(lw.f32, batch * heads, rows)
    k8, k_scales = new(lw.i8, batch * k_heads, tiles * TILE, width), new(lw.f32, batch * k_heads, tiles, 2, RUNS)
    v8, v_scales = new(lw.u8, batch * k_heads, tiles * width, TILE), new(lw.f32, batch * k_heads, 2, width)
    k_centres = new(lw.i8, batch * k_heads, tiles, RUNS, width)
    order, lists, counts, mask = _choose_keys(q, k, attn_mask, is_causal)
    if q.size:
        chosen = [x and _broadcast(x, (batch, k_heads, x.shape[2])) for x in (order, counts)]
        chunks = min(tiles, quantise.CHUNKS)
        parts = new(lw.f32, batch * k_heads, chunks, quantise.FIGURES, width)
        sums = new(lw.f32, batch * k_heads, chunks, width // 32, quantise.SUMS)
        centres, drifts = new(lw.f32, batch * k_heads, width), new(lw.bool_, batch * k_heads)
        start(quantise.survey, batch * k_heads * chunks, width, k, v, *chosen, parts, sums)
        start(quantise.settle, batch * k_heads, width, parts, sums, centres, drifts, v_scales)
        arrays: Any = q, k, v, *chosen, centres, drifts, v_scales, scale, q8, k8, v8, q_scales, k_scales, k_centres
        start(quantise.quantise, quantise.blocks_for(q8, k_scales), quantise.THREADS, *arrays, WIDTH=width)
    fields = q8, k8, v8, q_scales, k_scales, v_scales, k_centres, lists, counts, mask
    return PrequantizedInt8Attention._make([*fields, q.shape, keys, q.dtype, bool(is_causal)])


def configure(
    given: PrequantizedInt8Attention, out: lw.Array, use_wgmma: bool = True, plan: hopper.Plan | None = None
) -> tuple[lw.Launch, list[Any], dict[str, Any]]:
    """The launch that makes `out` from the quantised operands, and its arguments."""
    (heads, _, width), queries, target = given.q.shape, out.shape[2], lw.target_of(out)
    lists, counts = (x and _broadcast(x, (*out.shape[:2], *x.shape[2:])) for x in (given.lists, given.counts))
    mask = given.mask and _broadcast(given.mask, (*out.shape[:3], given.keys))
    rest = [*given[3:7], lists, counts, mask, out.as_strided((heads, *out.shape[2:]), out.strides[1:])]
    rest += [given.keys, heads // given.k.shape[0]]
    if not (use_wgmma and target.matches("sm_90a")):
        shape = *given.k_scales.shape[:2], TILE * width
        tiles = [x.as_strided(shape, (x.strides[0], shape[2], 1)) for x in (given.k, given.v)]
        grid = heads * lw.cdiv(queries, ampere.ROWS) * lw.cdiv(width, ampere.MOST_CHANNELS)
        launch = ampere.ampere_attention[grid, ampere.THREADS]
        return launch, [given.q, *tiles, *rest], {"CAUSAL": given.is_causal, "WIDTH": width}
    plan, span = plan or plans.choose(width, heads, queries, mask is not None, given.is_causal, target), min(width, 128)
    rows, (windows, clusters) = plan.teams * hopper.ROWS, plans.shares(plan, heads, queries, target)
    maps = [lw.TensorMap(x, (1, n, span), swizzle=span) for x, n in ((given.q, rows), (given.k, TILE))]
    maps.append(lw.TensorMap(given.v, (1, width, TILE), swizzle=TILE))
    threads = 128 * (1 + plan.teams)
    launch = hopper.hopper_attention.configure(clusters * plan.blocks, threads, cluster=plan.blocks, pdl=True)
    return launch, [*maps, *rest, windows, plans.band(windows, clusters)], {"CAUSAL": given.is_causal, "PLAN": plan}


@lw.operator
def attend(
    q: Any, k: Any, v: Any, q_scales: Any, k_scales: Any, v_scales: Any, k_centres: Any, lists: Any, counts: Any,
    mask: Any, shape: Any, keys: int, dtype: Any, is_causal: bool, use_wgmma: bool = True, plan: Any = None,
) -> Any:  # fmt: skip
    """The fields of a `PrequantizedInt8Attention`, one by one. The last two arguments are for tests and benchmarks."""
    given = PrequantizedInt8Attention(
        q, k, v, q_scales, k_scales, v_scales, k_centres, lists, counts, mask, shape, keys, dtype, is_causal
    )
    out = lw.empty(shape, dtype, like=q)
    if out.size:
        launch, arguments, settings = configure(given, out, use_wgmma, plan)
        launch(*arguments, **settings)
    return out


def int8_attention_from_prequantized(quantized: PrequantizedInt8Attention) -> Any:
    """The second step of `int8_attention`, on the result of `prequantize_int8_attention`. It gives the same bits."""
    if not isinstance(quantized, PrequantizedInt8Attention):
        raise TypeError(f"quantized must come from prequantize_int8_attention; found a {type(quantized).__name__}")
    return attend(*quantized)


@lw.operator
def int8_attention(
    q: Any, k: Any, v: Any, *, scale: float | None = None, attn_mask: Any = None, is_causal: bool = False
) -> Any:
    """`softmax(q @ k.T * scale + attn_mask) @ v` with both products in 8-bit integers, for arrays of [B, H, L, D].

    `k` and `v` may have fewer heads, which groups of adjacent query heads share. `scale` is by default D^-0.5, and D at
    most 256. `attn_mask` broadcasts to [B, H, Lq, Lk]: a boolean one is true where a query sees a key. With `is_causal`
    query i sees no key after i. A query that sees none gives zeros. The error is about 1.6% on normal inputs.
    """
    return attend(*prequantize_int8_attention(q, k, v, scale=scale, attn_mask=attn_mask, is_causal=is_causal))
