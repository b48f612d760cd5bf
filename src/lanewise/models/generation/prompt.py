"""Runs a prompt on the GEMM and exact attention, and fills the cache.

Both operators choose their kernels by the shapes. So the batch's tokens are laid end to end and cut into pieces of a
few sizes, and attention gets a rounded number of queries. The kernels for all of those are compiled at the first call.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

import lanewise as lw
from lanewise import ops
from lanewise.models.generation import sizes
from lanewise.models.generation.decoder import Decoder
from lanewise.models.generation.network import Layer, Network, Projection
from lanewise.models.generation.request import Request
from lanewise.ops.attention import config as attention_config
from lanewise.ops.decode.attention_inputs import rope_and_cache

_FORESEEN_QUERIES = 8192  # longer prompts take the kernels of shorter ones
_FORESEEN_PASTS = (0, 1, 4096, 4097, 32768, 32769)
_MASK_ALIGNMENT = 16


def _attend(layer: Layer, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None) -> torch.Tensor:
    """`q` and the result are [B, L, H, D]. The last query belongs to the last key."""
    band = (None if layer.window is None else layer.window - 1, 0)
    q = q.transpose(1, 2)
    mixed = ops.scaled_dot_product_attention(q, k, v, mask, scale=layer.scale, enable_gqa=True, window=band)
    return mixed.transpose(1, 2)


def run(network: Network, decoder: Decoder, request: Request, past: int) -> None:
    """Of the tokens after the first `past`. It leaves the last one's hidden states in the decoder."""
    batch, length = request.prompts.shape
    is_padded = any(request.padding)
    rounding = sizes.on(decoder.device)
    if batch > 1 or past or length > rounding.graphed:
        _launch(network, decoder, past, length - past, is_padded)
        return
    # The GPU would wait for these launches. One sequence can run on past its end, so a few graphs serve all lengths.
    rounded = rounding.pieces(length)[-1].stop
    decoder.graphs.run((rounded, is_padded), functools.partial(_launch, network, decoder, 0, rounded, is_padded))


def _launch(network: Network, decoder: Decoder, past: int, length: int, is_padded: bool) -> None:
    shape = network.shape
    tokens = decoder.tokens[past : past + length].T
    batch = len(tokens)
    rows = batch * length
    rounding = sizes.on(decoder.device)
    pieces = rounding.pieces(rows)
    queries = rounding.padded_queries(length)
    keys = past + queries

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

    starts = torch.full_like(decoder.positions, past)
    cos, sin = decoder.angles
    mask = None
    if is_padded:
        mask = torch.arange(keys, device=decoder.device) >= decoder.first_slots.view(batch, 1, 1, 1)

    torch.index_select(network.embedding, 0, tokens.flatten(), out=x[:rows])
    for layer, (k_cache, v_cache) in zip(network.layers, decoder.cache, strict=True):
        for x_piece, qkv_piece, _, _ in views:
            layer.qkv(x_piece, qkv_piece)
        rotated = rope_and_cache(
            *(q, k, v, k_cache, v_cache, starts, cos, sin),
            q_weight=layer.q_norm.weight,
            k_weight=layer.k_norm.weight,
            eps=layer.q_norm.eps,
            first_slots=decoder.first_slots,
        )
        mixed_heads.copy_(_attend(layer, rotated, k_cache[:, :, :keys], v_cache[:, :, :keys], mask)[:, :length])
        for x_piece, _, mixed_piece, gated_piece in views:
            layer.output(mixed_piece, x_piece, adds_to_out=True)
            layer.gate_up(x_piece, gated_piece)
            layer.down(gated_piece, x_piece, adds_to_out=True)
    last_rows = torch.arange(-past, rows - past, length, device=decoder.device) + decoder.positions
    torch.index_select(x, 0, last_rows, out=decoder.hidden)


# Compiling ahead

Trials = Iterator[tuple[Hashable, Callable[[], object]]]  # calls on zeros. Those with one key run the same kernels.


def _projection_trials(network: Network) -> Trials:
    shape = network.shape
    new_zeros = network.embedding.new_zeros

    def trial(projection: Projection, rows: int, k: int, n: int) -> None:
        projection(new_zeros(rows, k), new_zeros(rows, n), adds_to_out=projection.norm.weight is None)

    for layer, rows in itertools.product(network.layers, sizes.on(network.embedding.device).rows):
        for projection, k, n in [
            (layer.qkv, shape.hidden, shape.qkv_width),
            (layer.output, shape.heads * shape.head_dim, shape.hidden),
            (layer.gate_up, shape.hidden, shape.intermediate),
            (layer.down, shape.intermediate, shape.hidden),
        ]:
            key = rows, k, n, projection.format, projection.activation, projection.biases is None
            yield key, functools.partial(trial, projection, rows, k, n)


def _attention_trials(network: Network, batch: int, is_padded: bool) -> Trials:
    _, _, _, heads, kv_heads, head_dim = network.shape
    new_zeros = network.embedding.new_zeros
    target = lw.target_of(network.embedding)
    step = sizes.on(network.embedding.device).queries

    def trial(layer: Layer, queries: int, keys: int) -> None:
        kv = new_zeros(batch, kv_heads, keys, head_dim)
        mask = ~new_zeros(batch, 1, 1, keys, dtype=torch.bool) if is_padded else None
        _attend(layer, new_zeros(batch, queries, heads, head_dim), kv, kv, mask)

    layers = {layer.window: layer for layer in network.layers}.values()
    for layer, past, queries in itertools.product(layers, _FORESEEN_PASTS, range(step, _FORESEEN_QUERIES + 1, step)):
        keys = past + queries
        problem = attention_config.Problem(batch * heads, queries, keys, head_dim, head_dim, has_mask_array=is_padded)
        config = attention_config.choose(problem, target)
        is_split = attention_config.splits(problem, config, target) > 1
        is_cut = layer.window is not None and keys > layer.window
        key = config, is_split, is_cut, is_padded and keys % _MASK_ALIGNMENT == 0
        yield key, functools.partial(trial, layer, queries, keys)


def compile_ahead(network: Network, batch: int, is_padded: bool) -> None:
    """Side by side, as NVRTC lets other threads run."""
    trials: dict[Hashable, Callable[[], object]] = {}
    for key, trial in itertools.chain(_attention_trials(network, batch, is_padded), _projection_trials(network)):
        trials.setdefault(key, trial)
    stream = torch.cuda.current_stream()

    def run_trial(trial: Callable[[], object]) -> None:
        with torch.no_grad(), torch.cuda.stream(stream):
            trial()

    with ThreadPoolExecutor() as pool:
        list(pool.map(run_trial, trials.values()))
