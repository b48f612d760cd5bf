"""`ops.scaled_dot_product_attention`."""

from __future__ import annotations

import math
from numbers import Integral
from typing import Literal, overload

import lanewise as lw
from lanewise.ops.attention import checks
from lanewise.ops.attention.launch import Inputs, attend
from lanewise.ops.common import copies
from lanewise.ops.common.checks import require_array, require_finite
from lanewise.ops.common.results import AnyArray, axis_order, broadcast_shapes, empty, surely
from lanewise.ops.registry import implementation, operator

HIDING_BIAS = -60000.0  # above the lowest f16
_NAMES = ("query", "key", "value")


def _leading_shape(query: lw.ArrayLike, key: lw.ArrayLike, value: lw.ArrayLike, enable_gqa: bool) -> tuple[int, ...]:
    """Of the result: all but its last two axes."""
    shape: tuple[int, ...] | None = query.shape[:-2]
    for name, x in (("key", key), ("value", value)):
        own = x.shape[:-2]
        if enable_gqa and own and query.ndim > 2:
            checks.require_grouped_heads(f"query {name}", query.shape[-3], own[-1])
            own = (*own[:-1], 1)
        if (shape := broadcast_shapes(shape or (), own)) is None:
            hint = "" if enable_gqa else "; for fewer heads of keys and values, pass enable_gqa=True"
            raise ValueError(f"query of shape {query.shape} does not broadcast with {name} of {x.shape}{hint}")
    return shape or ()


@operator(name="scaled_dot_product_attention", autocast=_NAMES, int_flags=("return_lse",))
def exact_attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    attn_mask: AnyArray | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    window_left: int,
    window_right: int,
    block_mask: AnyArray | None,
    return_lse: bool,
) -> tuple[AnyArray, AnyArray | None]:
    require_array("query", query, (lw.f16, lw.bf16))
    for name, x in zip(_NAMES, (query, key, value), strict=True):
        require_array(name, x, [query.dtype])
        if x.ndim < 2 or surely(x.shape[-2] > checks.LONGEST):
            raise ValueError(f"{name} must be [..., length up to 2^30, head size]; found {x.shape}")
        checks.require_head_size(name, x)
    require_array("key", key, [query.dtype], (*key.shape[:-1], query.shape[-1]))
    require_array("value", value, [query.dtype], (*value.shape[:-2], key.shape[-2], value.shape[-1]))
    require_finite("scale", scale)
    rows = (*_leading_shape(query, key, value, enable_gqa), query.shape[-2])
    checks.require_masks(attn_mask, block_mask, (*rows, key.shape[-2]))
    order = axis_order(query) if query.ndim == len(rows) + 1 else None
    out = empty((*rows, value.shape[-1]), query.dtype, like=query, order=order)
    return out, empty(rows, lw.f32, like=query) if return_lse else None


def _with_four_axes(x: lw.Array, batch: tuple[int, ...]) -> lw.Array:
    """[..., heads, rows, columns] with one axis for the whole batch. It is a copy if the strides allow no view."""
    if x.ndim == 4 and x.shape[:1] == batch:
        return x.reshape(x.shape)
    x = x[(None,) * max(3 - x.ndim, 0)]
    x = x.broadcast_to((*batch, *x.shape[-3:]))
    return copies.merged(x, len(batch)) or copies.padded_copy(x).reshape(-1, *x.shape[-3:])


@implementation(exact_attention)
def _launch_exact_attention(
    query: lw.Array,
    key: lw.Array,
    value: lw.Array,
    attn_mask: lw.Array | None,
    is_causal: bool,
    scale: float | None,
    window_left: int,
    window_right: int,
    block_mask: lw.Array | None,
    result: tuple[lw.Array, lw.Array | None],
) -> None:
    checks.require_chip("scaled_dot_product_attention", query)
    out, lse = result
    if not out.size:
        return
    batch = out.shape[:-3]
    heads = out.shape[-3] if out.ndim > 2 else 1
    shape = math.prod(batch), heads, *out.shape[-2:]
    flat_out = copies.merged(out if out.ndim > 2 else out[None], len(batch))
    staged = flat_out or lw.empty(shape, out.dtype, like=out)
    q = _with_four_axes(query, batch).broadcast_to((*shape[:3], query.shape[-1]))
    qkv = q, _with_four_axes(key, batch), _with_four_axes(value, batch)

    offset = key.shape[-2] - query.shape[-2]
    lowest = offset - window_left if window_left >= 0 else None
    highest = offset + window_right if window_right >= 0 else None
    if is_causal:
        highest = min(highest or 0, 0)
    attn_mask, block_mask = (x and _with_four_axes(x, batch) for x in (attn_mask, block_mask))
    attend(
        Inputs.of(qkv, scale, (lowest, highest), attn_mask, block_mask, HIDING_BIAS),
        staged,
        lse and lse.reshape(shape[:3]),
    )
    if flat_out is None:
        copies.copy(staged.reshape(out.shape), out)


def _window_sides(window: object) -> tuple[int, int]:
    """-1 is no limit."""
    if not (isinstance(window, (tuple, list)) and len(window) == 2):
        raise TypeError(f"window must be a pair (left, right); found {window!r}")
    left, right = (-1 if side is None else side for side in window)
    if not (isinstance(left, Integral) and isinstance(right, Integral) and min(int(left), int(right)) >= -1):
        raise ValueError(f"each side of window must be a number of keys, or -1 or None for no limit; found {window!r}")
    return int(left), int(right)


@overload
def scaled_dot_product_attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    attn_mask: AnyArray | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window: tuple[int | None, int | None] | None = None,
    block_mask: AnyArray | None = None,
    return_lse: Literal[False] = False,
) -> AnyArray: ...


@overload
def scaled_dot_product_attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    attn_mask: AnyArray | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window: tuple[int | None, int | None] | None = None,
    block_mask: AnyArray | None = None,
    return_lse: Literal[True],
) -> tuple[AnyArray, AnyArray]: ...


def scaled_dot_product_attention(
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    attn_mask: AnyArray | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    window: tuple[int | None, int | None] | None = None,
    block_mask: AnyArray | None = None,
    return_lse: bool = False,
) -> AnyArray | tuple[AnyArray, AnyArray | None]:
    """`softmax(query @ key.mT * scale + attn_mask) @ value` in f16 or bf16. The first eight arguments are PyTorch's.

    With `window=(left, right)`, query i sees the keys from `left` before to `right` after key `i + Lk - Lq`; -1 is no
    limit. `block_mask` is boolean, and keeps blocks of 128 queries by 128 keys. With `return_lse` the result is a pair,
    whose second is each query's log-sum-exp in f32. A query that sees no key gives zeros. There is no dropout.
    """
    if dropout_p != 0:
        raise ValueError(f"dropout_p must be 0, as scaled_dot_product_attention is for inference; found {dropout_p}")
    left, right = (-1, -1) if window is None else _window_sides(window)
    if (diagonal := checks.causal_diagonal(attn_mask, query, key)) is not None:
        if diagonal:
            right = 0
        else:
            is_causal = True
        attn_mask = None
    out, lse = exact_attention(
        query, key, value, attn_mask, is_causal, scale, enable_gqa, left, right, block_mask, return_lse
    )
    return (out, lse) if return_lse else out
