"""Shapes attention's backward pass for the chip's kernel, and launches it."""

from __future__ import annotations

from typing import NamedTuple

import lanewise as lw
from lanewise import nv
from lanewise.ops.attention import block_lists
from lanewise.ops.attention.arguments import Scale
from lanewise.ops.attention.backward import ampere, hopper_launch, prepare
from lanewise.ops.attention.backward.arguments import BackwardArgs
from lanewise.ops.attention.backward.clearing import clear, harmless_copies
from lanewise.ops.attention.backward.shifts import with_shifts
from lanewise.ops.attention.launch import Inputs
from lanewise.ops.common import copies
from lanewise.ops.common.divisor import Divisor
from lanewise.ops.common.structs import pack


class Results(NamedTuple):
    """Of the forward pass, and their gradients. None stands for zeros."""

    out: lw.Array
    lse: lw.Array
    grad_out: lw.Array | None
    grad_lse: lw.Array | None


def _new_addressable(like: lw.Array) -> lw.Array:
    return copies.padded_empty(like.shape, like.dtype, like)


def _with_heads(x: lw.Array, heads: int) -> lw.Array:
    """Each of its heads repeated, to make so many."""
    batch, own_heads, *matrix = x.shape
    if own_heads in (1, heads):
        return x.broadcast_to((batch, heads, *matrix))
    repeated = x[:, :, None].broadcast_to((batch, own_heads, heads // own_heads, *matrix))
    return copies.padded_copy(repeated).reshape(batch, heads, *matrix)


def launch_kernels(args: BackwardArgs, target: lw.Target) -> None:
    launch = hopper_launch.launch if target.supports(nv.wgmma_mma_async) else ampere.launch
    launch(args, target)


def differentiate(
    inputs: Inputs,
    results: Results,
    grad_q: lw.Array,
    grad_k: lw.Array,
    grad_v: lw.Array,
    key_ranges: lw.Array | None = None,
) -> None:
    """`key_ranges` are each key's queries, if the mask has ranges."""
    keys = inputs.mask.keys
    if not keys:
        clear(grad_q, grad_k, grad_v)
        return
    if keys < grad_k.shape[2]:
        clear(grad_k[:, :, keys:], grad_v[:, :, keys:])
    gradients = {"grad_q": grad_q, "grad_k": grad_k[:, :, :keys], "grad_v": grad_v[:, :, :keys]}
    staged = {name: _new_addressable(x) for name, x in gradients.items() if copies.addressable(x) is None}

    k, v = (_with_heads(x, grad_k.shape[1]) for x in (inputs.k, inputs.v))
    group = grad_q.shape[1] // grad_k.shape[1]
    if inputs.mask.attn_mask is not None:
        k, v = harmless_copies(k, v, inputs.mask, group)
    grad_out = results.grad_out
    if grad_out is None:
        grad_out = _new_addressable(results.out)
        clear(grad_out)
    arrays = {"q": inputs.q, "k": k, "v": v, "out": results.out, "grad_out": grad_out} | gradients | staged

    query_mask, key_lists, visits = block_lists.with_lists_of_keys(inputs.mask, inputs.block_mask)
    lse, shifts = with_shifts(inputs.mask, inputs.block_mask, results.lse)
    args = pack(
        BackwardArgs,
        **{name: copies.made_addressable(x) for name, x in arrays.items()},
        lse=lse,
        shifts=shifts,
        grad_lse=results.grad_lse,
        rows=prepare.new_rows(inputs.q),
        group=Divisor.of(group),
        scaling=Scale.of(inputs.scale, query_mask),
        query_mask=query_mask,
        key_mask=query_mask.transposed(key_lists, key_ranges),
        visits=visits,
        dropout=inputs.dropout,
    )
    launch_kernels(args, lw.target_of(grad_q))
    for name, x in staged.items():
        copies.copy(x, gradients[name])
