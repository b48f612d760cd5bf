"""The decode step, and the arrays that it works on.

A step is a chain of dependent launches: five for each layer, then the head and the choice of a token. All that changes
from one step to the next is in these arrays, so one CUDA graph serves every position and the host has no part in it.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch

from lanewise import ops
from lanewise.models.generation import sizes
from lanewise.models.generation.network import Network
from lanewise.models.generation.request import Request, Sampling
from lanewise.models.generation.streams import Graphs, SideStream


class Decoder:
    """For one batch size, and one call at a time. It holds no weights, so its methods take the network."""

    def __init__(self, network: Network, batch: int) -> None:
        shape = network.shape
        self.device = network.embedding.device
        self.side_stream = SideStream(self.device)
        self.graphs = Graphs(self.device)
        self._zeros = zeros = functools.partial(torch.zeros, dtype=network.embedding.dtype, device=self.device)

        self.hidden = zeros(batch, shape.hidden)
        """The residual stream. Between steps it is the embedding of the latest tokens."""
        self._qkv = zeros(batch, shape.qkv_width)
        self._mixed = zeros(batch, shape.heads, shape.head_dim)
        self._gated = zeros(batch, shape.intermediate)
        self.logits = zeros(batch, shape.vocabulary)
        self.noise = zeros(batch, shape.vocabulary, dtype=torch.float32)

        self.positions = zeros(batch, dtype=torch.int32)
        """The slot of the latest token."""
        self.first_slots = zeros(batch, dtype=torch.int32)
        self._eos_from = zeros(batch, dtype=torch.int32)
        self._finished = zeros(batch, dtype=torch.bool)
        self._seen = zeros(batch, shape.vocabulary, dtype=torch.bool)
        self._eos_ids: dict[tuple[int, ...], torch.Tensor] = {}

        # These grow with the sequences.
        self.tokens = zeros(0, batch, dtype=torch.int64)
        """A step's tokens are adjacent, so that reading them takes no kernel."""
        self.cache = [tuple(zeros(2, batch, shape.kv_heads, 0, shape.head_dim)) for _ in network.layers]
        self.angles = zeros(2, 0, shape.head_dim)

    @property
    def capacity(self) -> int:
        return len(self.tokens)

    @property
    def cache_bytes(self) -> int:
        return sum(x.nbytes for pair in self.cache for x in pair)

    def reserve(self, network: Network, length: int, kept: int) -> None:
        """Makes room for over `length` tokens. The size depends on nothing else, as it may decide the order of sums."""
        capacity = sizes.on(self.device).capacity(length)
        if capacity != self.capacity:
            self.graphs.clear()
            self.tokens = self._resized(self.tokens, 0, capacity, kept)
            self.angles = self._resized(self.angles, 1, capacity, 0)
            for index, pair in enumerate(self.cache):  # one at a time, so that the cache is never held twice
                self.cache[index] = tuple(self._resized(x, 2, capacity, kept) for x in pair)
        positions = torch.arange(capacity, device=self.device)[None]
        torch.cat(network.rotary(self.hidden, positions), out=self.angles)

    def _resized(self, old: torch.Tensor, axis: int, size: int, kept: int) -> torch.Tensor:
        new = self._zeros(*old.shape[:axis], size, *old.shape[axis + 1 :], dtype=old.dtype)
        if kept:
            new.narrow(axis, 0, kept).copy_(old.narrow(axis, 0, kept))
        return new

    def begin(self, network: Network, request: Request) -> None:
        """Sets up all but the cache and the hidden states."""
        batch, length = request.prompts.shape
        self.reserve(network, length, kept=0)
        self.tokens[:length] = request.prompts.T
        self.first_slots.copy_(torch.tensor(request.padding, dtype=torch.int32, device="cpu"))
        self._eos_from.fill_(min(request.min_length - 1, torch.iinfo(torch.int32).max))
        if (eos_ids := request.sampling.eos_ids) and eos_ids not in self._eos_ids:
            self._eos_ids[eos_ids] = torch.tensor(eos_ids, device=self.device)
        self.go_back(network, request, length, [False] * batch)

    def go_back(self, network: Network, request: Request, length: int, finished: Sequence[bool]) -> None:
        """To the state in which there were `length` tokens."""
        self.positions.fill_(length - 1)
        self._finished.copy_(torch.tensor(finished, device="cpu"))
        torch.index_select(network.embedding, 0, self.tokens[length - 1], out=self.hidden)
        if request.sampling.repetition_penalty != 1:
            first = torch.as_tensor(request.penalized_from, device=self.device).view(-1, 1)
            tokens = self.tokens[:length].T
            is_penalized = (torch.arange(length, device=self.device) >= first).expand_as(tokens)
            counts = torch.zeros_like(self._seen, dtype=torch.int32).scatter_add_(1, tokens, is_penalized.int())
            self._seen.copy_(counts)

    def choose(self, network: Network, sampling: Sampling) -> None:
        """From the last layer's hidden states to the next tokens and their embeddings."""
        network.head(self.hidden, self.logits, constant_weights=True)
        ops.sample_and_append(
            self.logits,
            self.tokens.T,
            self.positions,
            self._finished,
            noise=self.noise if sampling.is_random else None,
            eos_ids=self._eos_ids.get(sampling.eos_ids),
            pad_id=sampling.pad_id,
            suppress_until=self._eos_from if sampling.eos_ids else None,
            embedding=network.embedding,
            embedded=self.hidden,
            temperature=sampling.temperature,
            top_k=sampling.top_k,
            top_p=sampling.top_p,
            repetition_penalty=sampling.repetition_penalty,
            seen=self._seen if sampling.repetition_penalty != 1 else None,
        )

    def step(self, network: Network, sampling: Sampling) -> None:
        self.graphs.run(sampling, functools.partial(self._launch_step, network, sampling))

    def _launch_step(self, network: Network, sampling: Sampling) -> None:
        x = self.hidden
        q, k, v = network.shape.split_heads(self._qkv)
        mixed = self._mixed.flatten(1)
        cos, sin = self.angles
        for index, (layer, (keys, values)) in enumerate(zip(network.layers, self.cache, strict=True)):
            layer.qkv(x, self._qkv, constant_weights=True)
            ops.decode_attention(
                *(q, k, v, keys, values, self.positions, cos, sin),
                q_weight=layer.q_norm.weight,
                k_weight=layer.k_norm.weight,
                eps=layer.q_norm.eps,
                first_slots=self.first_slots,
                window=layer.window,
                scale=layer.scale,
                constant_cache=index > 0,  # the first waits for the step before, which moves the positions
                out=self._mixed,
            )
            layer.output(mixed, x, adds_to_out=True, constant_weights=True)
            layer.gate_up(x, self._gated, constant_weights=True)
            layer.down(self._gated, x, adds_to_out=True, constant_weights=True)
        self.choose(network, sampling)
