"""Runs a prompt on the GEMM and exact attention, and fills the cache.

Both operators choose their kernels by the shapes. So the batch's tokens are laid end to end and cut into pieces of a
few sizes, and attention gets a rounded number of queries. `warmup` compiles the kernels for all of those.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from lanewise import ops
from lanewise.models.generation import sizes
from lanewise.models.generation.decoder import Decoder
from lanewise.models.generation.network import Layer, Network
from lanewise.models.generation.request import Request


def attend(layer: Layer, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """`q` and the result are [B, L, H, D]. The last query belongs to the last key."""
    band = (None if layer.window is None else layer.window - 1, 0)
    q = q.transpose(1, 2)
    mixed = ops.scaled_dot_product_attention(q, k, v, scale=layer.scale, enable_gqa=True, window=band)
    return mixed.transpose(1, 2)


def attend_past_padding(
    layer: Layer, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, padding: Sequence[int]
) -> torch.Tensor:
    """Each sequence alone, from its first real key. A mask would take other kernels, which vary with its length."""
    rows = zip(q.split(1), k.split(1), v.split(1), padding, strict=True)
    return torch.cat([attend(layer, q, k[:, :, first:], v[:, :, first:]) for q, k, v, first in rows])


def run(network: Network, decoder: Decoder, request: Request, past: int) -> None:
    """Of the tokens after the first `past`. It leaves the last one's hidden states in the decoder."""
    batch, length = request.prompts.shape
    rounding = sizes.on(decoder.device)
    if batch > 1 or past or length > rounding.graphed:
        _launch(network, decoder, past, length - past, request.padding)
        return
    # The GPU would wait for these launches. One sequence can run on past its end, so a few graphs serve all lengths.
    rounded = rounding.pieces(length)[-1].stop
    launch = functools.partial(_launch, network, decoder, 0, rounded, request.padding)
    decoder.graphs.run((rounded, any(request.padding)), launch)


def _launch(network: Network, decoder: Decoder, past: int, length: int, padding: Sequence[int]) -> None:
    """Without a `past`, the launches depend only on whether there is any `padding`."""
    shape = network.shape
    batch = len(decoder.hidden)
    rows = batch * length
    rounding = sizes.on(decoder.device)
    pieces = rounding.pieces(rows)
    queries = rounding.padded_queries(length)
    keys = past + queries
    arange = functools.partial(torch.arange, device=decoder.device)

    new_zeros = network.embedding.new_zeros
    x = new_zeros(pieces[-1].stop, shape.hidden)
    qkv = new_zeros(max(len(x), rows - length + queries), shape.qkv_width)
    mixed = new_zeros(len(x), shape.heads * shape.head_dim)
    gated = new_zeros(pieces[0].stop, shape.intermediate)
    views = [(x[piece], qkv[piece], mixed[piece], gated[: piece.stop - piece.start]) for piece in pieces]
    # A sequence's extra queries and keys are the rows that follow it. Causality hides them from its own.
    q, k, v = shape.split_heads(
        qkv.as_strided((batch, queries, shape.qkv_width), (length * qkv.stride(0), *qkv.stride()))
    )
    mixed_heads = mixed[:rows].view(batch, length, shape.heads, shape.head_dim)

    # Causality also hides padding on the right, where a mask would take other kernels. So a first turn's rows are moved
    # to the left for their attention, and then written to the cache again, in their own slots.
    is_moved = any(padding) and not past
    first_slots = decoder.first_slots
    moves = first_slots if is_moved else torch.zeros_like(first_slots)
    attention = functools.partial(attend_past_padding, padding=padding) if any(padding) and past else attend
    starts = torch.full_like(first_slots, past)
    moved_first_slots = first_slots - moves
    slots = arange(past, keys) + moves[:, None]
    last_slots = decoder.positions[:, None]
    tokens = decoder.tokens.T.gather(1, slots[:, :length].minimum(last_slots))  # and none of an earlier call's
    is_extra = (slots > last_slots).view(batch, 1, queries, 1)
    last_rows = arange(-past, rows - past, length) + decoder.positions - moves
    cos, sin = decoder.angles

    def write(layer: Layer, cache: Sequence[torch.Tensor], starts: torch.Tensor, firsts: torch.Tensor) -> torch.Tensor:
        """Returns the rotated queries."""
        return ops.rope_and_cache(
            *(q, k, v, cache[0], cache[1], starts, cos, sin),
            q_weight=layer.q_norm.weight,
            k_weight=layer.k_norm.weight,
            eps=layer.q_norm.eps,
            first_slots=firsts,
        )

    torch.index_select(network.embedding, 0, tokens.flatten(), out=x[:rows])
    for layer, cache in zip(network.layers, decoder.cache, strict=True):
        for x_piece, qkv_piece, _, _ in views:
            layer.qkv(x_piece, qkv_piece)
        rotated = write(layer, cache, starts, moved_first_slots)
        cache[1][:, :, past:keys].masked_fill_(is_extra, 0)  # a weight of 0 would not hide an infinity
        mixed_heads.copy_(attention(layer, rotated, cache[0][:, :, :keys], cache[1][:, :, :keys])[:, :length])
        if is_moved:
            write(layer, cache, first_slots, first_slots)
        for x_piece, _, mixed_piece, gated_piece in views:
            layer.output(mixed_piece, x_piece, adds_to_out=True)
            layer.gate_up(x_piece, gated_piece)
            layer.down(gated_piece, x_piece, adds_to_out=True)
    torch.index_select(x, 0, last_rows, out=decoder.hidden)
