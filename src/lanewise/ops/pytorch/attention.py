"""INT8 attention and its two steps, for inference. Under autocast `q`, `k` and `v` take its type."""

from __future__ import annotations

from typing import Any

import torch

from lanewise.ops.attention import host
from lanewise.ops.attention.operands import RUN, RUNS, TILE, WIDTHS, PrequantizedInt8Attention
from lanewise.ops.pytorch.op import OURS, THEIRS, Op, autocast

_INPUTS = "Tensor q, Tensor k, Tensor v, float? scale, Tensor? attn_mask, bool is_causal"


def _attention(q: Any, k: Any, v: Any, scale: float | None, attn_mask: Any, is_causal: bool) -> Any:
    return host.int8_attention(q, k, v, scale=scale, attn_mask=attn_mask, is_causal=is_causal)


def _quantise(q: Any, k: Any, v: Any, scale: float | None, attn_mask: Any, is_causal: bool) -> Any:
    """A custom op cannot return an argument, so the caller's own mask is left out."""
    found = host.prequantize_int8_attention(q, k, v, scale=scale, attn_mask=attn_mask, is_causal=is_causal)
    return (*found[:9], None if found.counts is None else found.mask)


def _fake_selection(q: Any, k: Any, mask: Any, is_causal: bool, tiles: Any) -> tuple[Any, Any, Any]:
    """The lists, counts and biases, some of which there are when a mask is the same for every query."""
    full = None if mask is None else mask.expand(*q.shape[:3], k.shape[2])
    if full is None or full.numel() == 0 or (q.shape[2] > 1 and full.stride(2) != 0):
        return None, None, None
    own = [full.shape[axis] if full.stride(axis) != 0 else 1 for axis in (0, 1)]
    if is_causal or own[1] > k.shape[1]:
        return q.new_empty((*own, 2, 2, tiles + 1), dtype=torch.int32), None, None
    biases = None if mask.dtype == torch.bool else q.new_empty((*own, 1, k.shape[2]), dtype=torch.float32)
    return None, q.new_empty((*own, 2), dtype=torch.int32), biases


def _fake_quantise(q: Any, k: Any, v: Any, scale: float | None, attn_mask: Any, is_causal: bool) -> Any:
    (batch, heads, queries, size), (_, k_heads, keys, _) = q.shape, k.shape
    width, tiles = next((n for n in WIDTHS if n >= size), size), torch.sym_max((keys + TILE - 1) // TILE, 1)
    heads, k_heads, rows = batch * heads, batch * k_heads, (queries + RUN - 1) // RUN * RUN
    return (
        q.new_empty((heads, rows, width), dtype=torch.int8),
        q.new_empty((k_heads, tiles * TILE, width), dtype=torch.int8),
        q.new_empty((k_heads, tiles * width, TILE), dtype=torch.uint8),
        q.new_empty((heads, rows), dtype=torch.float32),
        q.new_empty((k_heads, tiles, 2, RUNS), dtype=torch.float32),
        q.new_empty((k_heads, 2, width), dtype=torch.float32),
        q.new_empty((k_heads, tiles, RUNS, width), dtype=torch.int8),
        *_fake_selection(q, k, attn_mask, is_causal, tiles),
    )


def _attend(
    q: Any, k: Any, v: Any, q_scales: Any, k_scales: Any, v_scales: Any, k_centres: Any, lists: Any, counts: Any,
    mask: Any, shape: Any, keys: int, dtype: Any, is_causal: bool,
) -> Any:  # fmt: skip
    arrays = q, k, v, q_scales, k_scales, v_scales, k_centres, lists, counts, mask
    return host.attend(*arrays, tuple(shape), keys, OURS[dtype], is_causal)


def _fake_attend(*fields: Any) -> Any:
    given = PrequantizedInt8Attention(*fields)
    return given.q.new_empty(given.shape, dtype=given.dtype)


_ATTENTION = Op(f"int8_attention({_INPUTS}) -> Tensor", _attention, lambda q, *_: q.new_empty(q.shape))
_QUANTISE = Op(
    f"prequantize_int8_attention({_INPUTS}) -> ({'Tensor, ' * 7}Tensor?, Tensor?, Tensor?)", _quantise, _fake_quantise
)
_ATTEND = Op(
    "int8_attention_from_prequantized(Tensor q, Tensor k, Tensor v, Tensor q_scales, Tensor k_scales, Tensor v_scales, "
    "Tensor k_centres, Tensor? lists, Tensor? counts, Tensor? mask, "
    "SymInt[] shape, SymInt keys, ScalarType dtype, bool is_causal) -> Tensor",
    _attend,
    _fake_attend,
)


def int8_attention(q: Any, k: Any, v: Any, *, scale: float | None, attn_mask: Any, is_causal: bool) -> Any:
    return _ATTENTION(*autocast(q, k, v), scale, attn_mask, is_causal)


def prequantize_int8_attention(q: Any, k: Any, v: Any, *, scale: float | None, attn_mask: Any, is_causal: bool) -> Any:
    q, k, v = autocast(q, k, v)
    *arrays, counts, biases = _QUANTISE(q, k, v, scale, attn_mask, is_causal)
    mask = attn_mask if counts is None else biases
    fields: Any = *arrays, counts, mask, tuple(q.shape), k.shape[2], OURS[q.dtype], bool(is_causal)
    return PrequantizedInt8Attention(*fields)


def attend(*fields: Any) -> Any:
    *rest, dtype, is_causal = fields[: len(PrequantizedInt8Attention._fields)]
    return _ATTEND(*rest, THEIRS[dtype.name], is_causal)
