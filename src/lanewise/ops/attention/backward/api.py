"""The backward pass of `ops.scaled_dot_product_attention`, as an operator that `torch.compile` can trace."""

from __future__ import annotations

import contextlib

import lanewise as lw
from lanewise.ops.attention import checks
from lanewise.ops.attention.backward.clearing import clear
from lanewise.ops.attention.backward.launch import Results, differentiate
from lanewise.ops.attention.shapes import (
    empty_as,
    flat_inputs,
    heads_of,
    leading_shape,
    with_four_axes,
    written_with_four_axes,
)
from lanewise.ops.common.checks import require_finite
from lanewise.ops.common.results import AnyArray
from lanewise.ops.registry import implementation, operator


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
    leading = leading_shape(query, key, value, enable_gqa=heads_of(query) != 1)
    rows = (*leading, query.shape[-2])
    checks.require_results(grad, grad_lse, output, lse, query.dtype, (*rows, value.shape[-1]), rows)
    checks.require_masks(attn_mask, block_mask, (*rows, key.shape[-2]))
    checks.require_dropout(dropout_p, seeds, leading)
    kv_leading = (*leading[:-1], heads_of(key)) if leading and heads_of(key) == heads_of(value) else leading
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
    inputs = flat_inputs(
        output, (query, key, value), (attn_mask, block_mask), is_causal, scale, window, dropout_p, seeds
    )
    results = Results(
        with_four_axes(output, batch),
        with_four_axes(lse[..., None], batch)[..., 0],
        grad and with_four_axes(grad, batch),
        grad_lse and with_four_axes(grad_lse[..., None], batch)[..., 0],
    )
    with contextlib.ExitStack() as stack:
        differentiate(inputs, results, *(stack.enter_context(written_with_four_axes(x)) for x in result))
