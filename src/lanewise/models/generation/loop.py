"""The loop over the tokens. The host keeps a few steps queued, and looks at each one's tokens while the next ones run.

Steps that turn out to be past the end are forgotten, with the random numbers that they drew. So the results are those
of a loop that waits for each token.
"""

from __future__ import annotations

import math
from collections import deque
from typing import NamedTuple

import torch
from transformers import StoppingCriteriaList

from lanewise.models.generation import caches, prompt, streams
from lanewise.models.generation.decoder import Decoder
from lanewise.models.generation.network import Network
from lanewise.models.generation.request import Request

# The queue outlasts a pause of the host, such as another thread's turn in Python, but the call's end waits for it.
_QUEUED_BYTES = 12e9  # of weights to read, which is some 4 ms
_FEWEST_QUEUED = 2
_MOST_QUEUED = 8


class Generated(NamedTuple):
    sequences: torch.Tensor
    scores: tuple[torch.Tensor, ...] | None
    logits: tuple[torch.Tensor, ...] | None


class _Step(NamedTuple):
    """One that was launched."""

    tokens: torch.Tensor
    """[length, B], ending with its own."""
    logits: torch.Tensor | None
    scores: torch.Tensor | None
    largest_logits: torch.Tensor | None
    """Of each row, if its token was drawn."""
    random_state: torch.Tensor | None
    mark: torch.cuda.Event | None


def _as_sequences(tokens: torch.Tensor) -> torch.Tensor:
    return tokens.T.clone(memory_format=torch.contiguous_format)


class _Loop:
    def __init__(self, network: Network, decoder: Decoder, request: Request) -> None:
        self.network = network
        self.decoder = decoder
        self.request = request
        self.queue: deque[_Step] = deque()
        self.length = request.prompts.shape[1]
        """Of the sequences, as far as the host has seen them."""
        self.scores: list[torch.Tensor] = []
        self.logits: list[torch.Tensor] = []

    def launch(self) -> None:
        network, decoder, request = self.network, self.decoder, self.request
        length = self.length + len(self.queue)
        if length == decoder.capacity:
            decoder.reserve(network, length, kept=length)
        random_state = streams.draw(decoder.noise) if request.sampling.is_random else None
        if length == request.prompts.shape[1]:
            decoder.choose(network, request.sampling)
        else:
            decoder.step(network, request.sampling)
        logits = scores = None
        if request.keeps_logits:
            logits = decoder.logits.float()
        if request.processors is not None:
            scores = request.processors(_as_sequences(decoder.tokens[:length]), decoder.logits.float())
        largest_logits = decoder.logits.amax(1) if request.sampling.is_random else None
        tokens = decoder.tokens[: length + 1]
        self.queue.append(_Step(tokens, logits, scores, largest_logits, random_state, decoder.side_stream.mark()))

    def receive(self, step: _Step) -> tuple[torch.Tensor, list[bool]]:
        """Its tokens on the host, and the rows that the host's criteria stop."""
        self.length += 1
        if step.logits is not None:
            self.logits.append(step.logits)
        if step.scores is not None:
            self.scores.append(step.scores)
        with self.decoder.side_stream.after(step.mark):
            tokens = step.tokens[-1].to("cpu", copy=True)
            if step.largest_logits is not None and not all(map(math.isfinite, step.largest_logits.tolist())):
                raise RuntimeError("the logits hold NaN or infinity, so no token can be drawn; in f16, try bf16")
        if self.request.streamer is not None:
            self.request.streamer.put(tokens.clone())
        if not self.request.criteria:
            return tokens, [False] * len(tokens)
        with self.decoder.side_stream.after(step.mark):
            criteria = StoppingCriteriaList(self.request.criteria)
            return tokens, criteria(_as_sequences(step.tokens), tuple(self.scores) or None).tolist()

    def forget_after(self, step: _Step) -> None:
        if self.queue and step.random_state is not None:
            streams.undo_draws(self.decoder.device, step.random_state, self.queue[-1].random_state)
        self.queue.clear()

    def run(self, queued: int) -> Generated:
        request = self.request
        eos_ids = request.sampling.eos_ids
        finished = [False] * len(request.prompts)
        while True:
            while len(self.queue) < min(queued, request.max_length - self.length):
                self.launch()
            step = self.queue.popleft()
            tokens, stopped = self.receive(step)
            known_to_gpu = [was or token in eos_ids for was, token in zip(finished, tokens.tolist(), strict=True)]
            finished = [is_known or is_stopped for is_known, is_stopped in zip(known_to_gpu, stopped, strict=True)]
            if all(finished) or self.length == request.max_length:
                break
            if eos_ids and finished != known_to_gpu:  # the queued steps had to pad a row, and did not know
                self.forget_after(step)
                self.decoder.go_back(self.network, request, self.length, finished)
        self.forget_after(step)
        return Generated(_as_sequences(step.tokens), tuple(self.scores) or None, tuple(self.logits) or None)


def generate(network: Network, decoder: Decoder, request: Request, bytes_read: int) -> Generated:
    decoder.begin(network, request)
    prompt.run(network, decoder, request, past=caches.load(request.cache, decoder.cache))
    queued = min(max(int(_QUEUED_BYTES / bytes_read), _FEWEST_QUEUED), _MOST_QUEUED)
    return _Loop(network, decoder, request).run(queued if decoder.device.type == "cuda" else _FEWEST_QUEUED)
