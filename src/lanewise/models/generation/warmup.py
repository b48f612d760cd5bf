"""Compiles the kernels that a prompt of any length may take, by running its operators on zeros."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import torch

from lanewise.models.generation import prompt, sizes
from lanewise.models.generation.network import Network, Projection

# Attention's kernel depends on how its work fills the chip. Past these sizes, which overfill it, no new one comes.
_MOST_QUERIES = 8192  # of one head
_MOST_WORK = 2**17  # the queries of all heads
_FEWEST_LENGTHS = 3
_PASTS = (0, 4096, 32768)  # tokens in the cache, over which few queries are split
_THREADS = 64  # most of which wait for a kernel that another is building

Trial = Callable[[], object]


def _projection_trials(network: Network) -> Iterator[Trial]:
    shape = network.shape
    new_zeros = network.embedding.new_zeros

    def trial(projection: Projection, rows: int, k: int, n: int) -> None:
        projection(new_zeros(rows, k), new_zeros(rows, n), adds_to_out=projection.norm.weight is None)

    kinds = {
        (k, n, projection.format, projection.activation, projection.biases is None, len(projection.weights)): projection
        for layer in network.layers
        for projection, k, n in [
            (layer.qkv, shape.hidden, shape.qkv_width),
            (layer.output, shape.heads * shape.head_dim, shape.hidden),
            (layer.gate_up, shape.hidden, shape.intermediate),
            (layer.down, shape.intermediate, shape.hidden),
        ]
    }
    for ((k, n, *_), projection), rows in itertools.product(kinds.items(), sizes.on(network.embedding.device).rows):
        yield functools.partial(trial, projection, rows, k, n)


def _trials_of_batch(network: Network, batch: int) -> Iterator[Trial]:
    shape = network.shape
    step = sizes.on(network.embedding.device).queries
    longest = max(min(_MOST_WORK // (batch * shape.heads), _MOST_QUERIES), _FEWEST_LENGTHS * step)
    q = network.embedding.new_zeros(batch, longest, shape.heads, shape.head_dim)
    for window, layer in {layer.window: layer for layer in network.layers}.items():
        pasts = [past for past in _PASTS if batch * past <= _PASTS[-1]]
        if window is not None and window <= _MOST_QUERIES:
            pasts.append(window)
        kv = network.embedding.new_zeros(batch, shape.kv_heads, max(pasts) + longest, shape.head_dim)
        for queries in range(step, longest + 1, step):
            lengths = [past + queries for past in pasts]
            if window is not None and window < queries:
                lengths.append(window)  # padding that outlasts the cache leaves fewer keys than queries
            for keys in lengths:
                yield functools.partial(prompt.attend, layer, q[:, :queries], kv[:, :, :keys], kv[:, :, :keys])


def attention_trials(network: Network, batch: int) -> Iterator[Trial]:
    """A padded batch with a filled cache attends one sequence at a time."""
    for sequences in {1, batch}:
        yield from _trials_of_batch(network, sequences)


def compile_ahead(network: Network, batch: int) -> None:
    """Side by side, as NVRTC lets other threads run."""
    stream = torch.cuda.current_stream()

    def run(trial: Trial) -> None:
        with torch.no_grad(), torch.cuda.stream(stream):
            trial()

    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(run, itertools.chain(_projection_trials(network), attention_trials(network, batch))))
