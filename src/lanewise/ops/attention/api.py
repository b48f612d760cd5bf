"""`ops.scaled_dot_product_attention`."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator
from numbers import Integral
from typing import TYPE_CHECKING, Literal, overload

import lanewise as lw
from lanewise.ops.attention import checks
from lanewise.ops.attention.backward.launch import Results, clear, differentiate
from lanewise.ops.attention.checks import empty_as
from lanewise.ops.attention.dropout import Dropout, draw_seeds
from lanewise.ops.attention.launch import Inputs, attend
from lanewise.ops.common import copies
from lanewise.ops.common.checks import require_finite
from lanewise.ops.common.results import AnyArray, broadcast_shapes, empty
from lanewise.ops.registry import backward, implementation, operator

if TYPE_CHECKING:
    import torch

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


@operator(name="scaled_dot_product_attention", autocast=_NAMES, int_flags=("return_lse",), later=("dropout_p", "seeds"))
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
    dropout_p: float = 0.0,
    seeds: AnyArray | None = None,
) -> tuple[AnyArray, AnyArray | None]:
    """`seeds` are dropout's, one for each head of the result."""
    checks.require_operands(query, key, value)
    require_finite("scale", scale)
    rows = (*_leading_shape(query, key, value, enable_gqa), query.shape[-2])
    checks.require_masks(attn_mask, block_mask, (*rows, key.shape[-2]))
    checks.require_dropout(dropout_p, seeds, rows[:-1])
    out = empty_as(query, (*rows, value.shape[-1]))
    return out, empty(rows, lw.f32, like=query) if return_lse else None


def _with_four_axes(x: lw.Array, batch: tuple[int, ...]) -> lw.Array:
    """[..., heads, rows, columns] with one axis for the whole batch. It is a copy if the strides allow no view."""
    if x.ndim == 4 and x.shape[:1] == batch:
        return x.reshape(x.shape)
    x = x[(None,) * max(3 - x.ndim, 0)]
    x = x.broadcast_to((*batch, *x.shape[-3:]))
    return copies.merged(x, len(batch)) or copies.padded_copy(x).reshape(-1, *x.shape[-3:])


def _flat_shape(x: lw.Array) -> tuple[int, int, int, int]:
    return math.prod(x.shape[:-3]), x.shape[-3] if x.ndim > 2 else 1, x.shape[-2], x.shape[-1]


@contextlib.contextmanager
def _written_with_four_axes(result: lw.Array) -> Iterator[lw.Array]:
    """A view, or if the strides allow none, a new array that is copied to the result afterwards."""
    view = copies.merged(result if result.ndim > 2 else result[None], len(result.shape[:-3]))
    staged = view or lw.empty(_flat_shape(result), result.dtype, like=result)
    yield staged
    if view is None:
        copies.copy(staged.reshape(result.shape), result)


def _inputs(
    out: lw.Array,
    qkv: tuple[lw.Array, lw.Array, lw.Array],
    masks: tuple[lw.Array | None, lw.Array | None],
    is_causal: bool,
    scale: float | None,
    window: tuple[int, int],
    dropout_p: float,
    seeds: lw.Array | None,
) -> Inputs:
    batch = out.shape[:-3]
    shape = _flat_shape(out)
    q, k, v = (_with_four_axes(x, batch) for x in qkv)
    attn_mask, block_mask = (x and _with_four_axes(x, batch) for x in masks)

    offset = k.shape[2] - q.shape[2]
    lowest = offset - window[0] if window[0] >= 0 else None
    highest = offset + window[1] if window[1] >= 0 else None
    if is_causal:
        highest = min(highest or 0, 0)
    q = q.broadcast_to((*shape[:3], q.shape[3]))
    inputs = Inputs.of((q, k, v), scale, (lowest, highest), attn_mask, block_mask, HIDING_BIAS)
    if seeds is None:
        return inputs
    return inputs._replace(dropout=Dropout.of(dropout_p, _with_four_axes(seeds[..., None, None], batch)[..., 0, 0]))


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
    dropout_p: float,
    seeds: lw.Array | None,
    result: tuple[lw.Array, lw.Array | None],
) -> None:
    checks.require_chip("scaled_dot_product_attention", query)
    out, lse = result
    if not out.size:
        return
    window = window_left, window_right
    inputs = _inputs(out, (query, key, value), (attn_mask, block_mask), is_causal, scale, window, dropout_p, seeds)
    with _written_with_four_axes(out) as flat_out:
        attend(inputs, flat_out, lse and lse.reshape(flat_out.shape[:3]))


def _heads(x: lw.ArrayLike) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


@operator(name="scaled_dot_product_attention_backward")
def exact_attention_backward(
    grad: AnyArray | None,
    grad_lse: AnyArray | None,
    output: AnyArray,
    lse: AnyArray,
    query: AnyArray,
    key: AnyArray,
    value: AnyArray,
    attn_mask: AnyArray | None,
    is_causal: bool,
    scale: float | None,
    window_left: int,
    window_right: int,
    block_mask: AnyArray | None,
    dropout_p: float,
    seeds: AnyArray | None,
) -> tuple[AnyArray, AnyArray, AnyArray]:
    """The gradients have the result's batch, and the last two as many heads as each other. The caller sums the rest."""
    checks.require_operands(query, key, value)
    require_finite("scale", scale)
    leading = _leading_shape(query, key, value, enable_gqa=_heads(query) != 1)
    rows = (*leading, query.shape[-2])
    checks.require_results(grad, grad_lse, output, lse, query.dtype, (*rows, value.shape[-1]), rows)
    checks.require_masks(attn_mask, block_mask, (*rows, key.shape[-2]))
    checks.require_dropout(dropout_p, seeds, leading)
    kv_leading = (*leading[:-1], _heads(key)) if leading and _heads(key) == _heads(value) else leading
    grad_key, grad_value = (empty_as(x, (*kv_leading, *x.shape[-2:])) for x in (key, value))
    return empty_as(query, (*rows, query.shape[-1])), grad_key, grad_value


@implementation(exact_attention_backward)
def _launch_exact_attention_backward(
    grad: lw.Array | None,
    grad_lse: lw.Array | None,
    output: lw.Array,
    lse: lw.Array,
    query: lw.Array,
    key: lw.Array,
    value: lw.Array,
    attn_mask: lw.Array | None,
    is_causal: bool,
    scale: float | None,
    window_left: int,
    window_right: int,
    block_mask: lw.Array | None,
    dropout_p: float,
    seeds: lw.Array | None,
    result: tuple[lw.Array, lw.Array, lw.Array],
) -> None:
    checks.require_chip("scaled_dot_product_attention", query)
    if not output.size:
        clear(*result)
        return
    batch = output.shape[:-3]
    window = window_left, window_right
    inputs = _inputs(output, (query, key, value), (attn_mask, block_mask), is_causal, scale, window, dropout_p, seeds)
    results = Results(
        _with_four_axes(output, batch),
        _with_four_axes(lse[..., None], batch)[..., 0],
        grad and _with_four_axes(grad, batch),
        grad_lse and _with_four_axes(grad_lse[..., None], batch)[..., 0],
    )
    with contextlib.ExitStack() as stack:
        differentiate(inputs, results, *(stack.enter_context(_written_with_four_axes(x)) for x in result))


def _saved(attn_mask: torch.Tensor | None, result: tuple[torch.Tensor, torch.Tensor | None]) -> dict[str, object]:
    if attn_mask is not None and attn_mask.requires_grad:
        raise ValueError("attn_mask requires a gradient, which scaled_dot_product_attention does not give")
    return {"out": result[0], "lse": result[1]}


def _summed_over_groups(gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Autograd itself sums over the axes that were broadcast."""
    return gradient if _heads(x) in (1, _heads(gradient)) else gradient.unflatten(-3, (_heads(x), -1)).sum(-3)


@backward(exact_attention, saves=_saved)
def _exact_attention_gradients(
    grad: tuple[torch.Tensor | None, torch.Tensor | None],
    out: torch.Tensor,
    lse: torch.Tensor | None,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
    window_left: int,
    window_right: int,
    block_mask: torch.Tensor | None,
    dropout_p: float,
    seeds: torch.Tensor | None,
) -> dict[str, torch.Tensor]:
    operands = query, key, value, attn_mask, is_causal, scale
    masks = window_left, window_right, block_mask
    if lse is None:  # in a program that was traced for inference
        lse = exact_attention(*operands, enable_gqa, *masks, True)[1]
    grad_query, grad_key, grad_value = exact_attention_backward(*grad, out, lse, *operands, *masks, dropout_p, seeds)
    return {
        "query": grad_query,
        "key": _summed_over_groups(grad_key, key),
        "value": _summed_over_groups(grad_value, value),
    }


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
    whose second is each query's log-sum-exp in f32. A query that sees no key gives zeros. Dropout draws from
    PyTorch's generator for the query's device.
    """
    seeds = None if dropout_p == 0 else draw_seeds(query, _leading_shape(query, key, value, enable_gqa))
    left, right = (-1, -1) if window is None else _window_sides(window)
    if (diagonal := checks.causal_diagonal(attn_mask, query, key)) is not None:
        if diagonal:
            right = 0
        else:
            is_causal = True
        attn_mask = None
    needs_lse = return_lse or checks.any_requires_grad(query, key, value)
    out, lse = exact_attention(
        query, key, value, attn_mask, is_causal, scale, enable_gqa, left, right, block_mask, needs_lse, dropout_p, seeds
    )
    return (out, lse) if return_lse else out
