"""`ops.scaled_dot_product_attention`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal, cast, overload

import lanewise as lw
from lanewise.ops.attention import checks
from lanewise.ops.attention.backward.api import exact_attention_backward
from lanewise.ops.attention.dropout import draw_seeds
from lanewise.ops.attention.launch import attend
from lanewise.ops.attention.shapes import empty_as, flat_inputs, heads_of, leading_shape, written_with_four_axes
from lanewise.ops.common.checks import require_finite
from lanewise.ops.common.results import AnyArray, empty
from lanewise.ops.registry import backward, implementation, operator

if TYPE_CHECKING:
    import torch

_NAMES = ("query", "key", "value")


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
    rows = (*leading_shape(query, key, value, enable_gqa), query.shape[-2])
    checks.require_masks(attn_mask, block_mask, (*rows, key.shape[-2]))
    checks.require_dropout(dropout_p, seeds, rows[:-1])
    out = empty_as(query, (*rows, value.shape[-1]))
    return out, empty(rows, lw.f32, like=query) if return_lse else None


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
    inputs = flat_inputs(out, (query, key, value), (attn_mask, block_mask), is_causal, scale, window, dropout_p, seeds)
    with written_with_four_axes(out) as flat_out:
        attend(inputs, flat_out, lse and lse.reshape(flat_out.shape[:3]))


def _saved(attn_mask: torch.Tensor | None, result: tuple[torch.Tensor, torch.Tensor | None]) -> dict[str, object]:
    if attn_mask is not None and attn_mask.requires_grad:
        raise ValueError("attn_mask requires a gradient, which scaled_dot_product_attention does not give")
    return {"out": result[0], "lse": result[1]}


def _summed_over_groups(gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Autograd itself sums over the axes that were broadcast."""
    return gradient if heads_of(x) in (1, heads_of(gradient)) else gradient.unflatten(-3, (heads_of(x), -1)).sum(-3)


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
    grad_out, grad_lse = grad
    grad_query, grad_key, grad_value = exact_attention_backward(
        grad_out, grad_lse, out, cast("torch.Tensor", lse), *operands, *masks, dropout_p, seeds
    )
    return {
        "query": grad_query,
        "key": _summed_over_groups(grad_key, key),
        "value": _summed_over_groups(grad_value, value),
    }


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
    seeds = None if dropout_p == 0 else draw_seeds(query, leading_shape(query, key, value, enable_gqa))
    left, right = (-1, -1) if window is None else checks.window_sides("window", window)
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
