"""From PyTorch's ranks and broadcasting to the [batch, head, token, channel] that the kernels take."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

import lanewise as lw
from lanewise.ops.attention import checks
from lanewise.ops.attention.dropout import Dropout
from lanewise.ops.attention.launch import Inputs
from lanewise.ops.common import copies
from lanewise.ops.common.results import AnyArray, axis_order, broadcast_shapes, empty

HIDING_BIAS = -60000.0  # above the lowest f16


def heads_of(x: lw.ArrayLike) -> int:
    return x.shape[-3] if x.ndim > 2 else 1


def leading_shape(query: lw.ArrayLike, key: lw.ArrayLike, value: lw.ArrayLike, enable_gqa: bool) -> tuple[int, ...]:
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


def empty_as(x: AnyArray, shape: Sequence[int]) -> AnyArray:
    """A result of the type of `x`, whose axes lie in the same order if they are as many."""
    return empty(shape, x.dtype, like=x, order=axis_order(x) if x.ndim == len(shape) else None)


def with_four_axes(x: lw.Array, batch: tuple[int, ...]) -> lw.Array:
    """[..., heads, rows, columns] with one axis for the whole batch. It is a copy if the strides allow no view."""
    if x.ndim == 4 and x.shape[:1] == batch:
        return x.reshape(x.shape)
    x = x[(None,) * max(3 - x.ndim, 0)]
    x = x.broadcast_to((*batch, *x.shape[-3:]))
    return copies.merged(x, len(batch)) or copies.padded_copy(x).reshape(-1, *x.shape[-3:])


def _flat_shape(x: lw.Array) -> tuple[int, int, int, int]:
    return math.prod(x.shape[:-3]), heads_of(x), x.shape[-2], x.shape[-1]


@contextlib.contextmanager
def written_with_four_axes(result: lw.Array) -> Iterator[lw.Array]:
    """A view, or if the strides allow none, a new array that is copied to the result afterwards."""
    view = copies.merged(result if result.ndim > 2 else result[None], len(result.shape[:-3]))
    staged = view or lw.empty(_flat_shape(result), result.dtype, like=result)
    yield staged
    if view is None:
        copies.copy(staged.reshape(result.shape), result)


def flat_inputs(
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
    q, k, v = (with_four_axes(x, batch) for x in qkv)
    attn_mask, block_mask = (x and with_four_axes(x, batch) for x in masks)

    offset = k.shape[2] - q.shape[2]
    lowest = offset - window[0] if window[0] >= 0 else None
    highest = offset + window[1] if window[1] >= 0 else None
    if is_causal:
        highest = min(highest or 0, 0)
    q = q.broadcast_to((*shape[:3], q.shape[3]))
    inputs = Inputs.of((q, k, v), scale, (lowest, highest), attn_mask, block_mask, HIDING_BIAS)
    if seeds is None:
        return inputs
    return inputs._replace(dropout=Dropout.of(dropout_p, with_four_axes(seeds[..., None, None], batch)[..., 0, 0]))
