"""Copies keys and values between transformers' `DynamicCache` and a decoder's own cache, whose address is fixed."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from lanewise.models.generation.network import Declined, Network

Slots = Sequence[Sequence[torch.Tensor]]  # for each layer the keys and the values, as [B, KV heads, slots, D]


def require_readable(cache: Cache, network: Network, prompts: torch.Tensor) -> None:
    """Raises `Declined`."""
    if type(cache) is not DynamicCache or cache.offloading:
        raise Declined(f"the cache is a {type(cache).__name__}, or is offloaded")
    past = cache.get_seq_length()
    if past >= prompts.shape[1]:
        raise Declined("input_ids does not go on from the tokens in the cache")
    if len(cache.layers) not in (0, len(network.layers)):
        raise Declined("the cache has another number of layers than the model")
    for held, layer in zip(cache.layers, network.layers, strict=False):
        slides_alike = type(held) is DynamicSlidingWindowLayer and held.sliding_window == layer.window
        if type(held) is not DynamicLayer and not slides_alike:
            raise Declined(f"the cache has a {type(held).__name__} that does not match the model's layer")
        if held.get_seq_length() != past:
            raise Declined("the cache's layers differ in their lengths")
        expected = len(prompts), network.shape.kv_heads, network.shape.head_dim, network.embedding.dtype
        if past and (*held.keys.shape[:2], held.keys.shape[3], held.keys.dtype) != expected:
            raise Declined("the cache has another batch size or type than the call")


def load(cache: Cache | None, slots: Slots) -> int:
    """Returns the number of tokens that it holds."""
    past = 0 if cache is None else int(cache.get_seq_length())
    if cache is None or not past:
        return 0
    for held, pair in zip(cache.layers, slots, strict=True):
        for source, target in zip((held.keys, held.values), pair, strict=True):
            forgotten = past - source.shape[2]  # by a sliding window
            target[:, :, forgotten:past] = source
            if forgotten:
                target[:, :, :forgotten] = 0
    return past


def extend(cache: Cache, slots: Slots, length: int) -> None:
    past = cache.get_seq_length()
    for index, (keys, values) in enumerate(slots):
        cache.update(keys[:, :, past:length], values[:, :, past:length], index)
