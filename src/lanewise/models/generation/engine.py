"""What one model keeps between calls: the verdict of its check, and an idle decoder with its CUDA graphs."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Hashable, Iterator

import torch

from lanewise.models.generation import caches, loop, warmup
from lanewise.models.generation.decoder import Decoder
from lanewise.models.generation.loop import Generated
from lanewise.models.generation.network import Declined, Network
from lanewise.models.generation.request import Request
from lanewise.models.patches import switched_off

# Of the logits' relative error. With 32 layers of random weights, two runs in bf16 differ by 0.05. In INT8 they differ
# by 0.14, since the model's own code rounds the activations too. Unrelated logits differ by 1.4.
TOLERANCE = 0.15
INT8_TOLERANCE = 0.4
_PROBE = (11, 263, 290, 13, 310, 257)  # common tokens in most vocabularies
_PROBE_STEPS = 2
_LARGEST_IDLE_CACHE = 2**30  # bytes


class Engine:
    """For a network with one signature. Calls may come from several threads at once."""

    def __init__(self, network: Network, signature: object) -> None:
        self.signature = signature
        self._bytes_read = sum(array.nbytes for array in network.arrays)
        self._is_on_gpu = network.embedding.is_cuda
        is_int8 = any(layer.gate_up.format == "int8" for layer in network.layers)
        self._tolerance = INT8_TOLERANCE if is_int8 else TOLERANCE
        self._checking = threading.Lock()
        self._error: float | None = None
        self._compiled: set[int] = set()
        self._idle: dict[Hashable, Decoder] = {}
        idle = self._idle  # a model that leaves the GPU leaves nothing there
        self._watch = weakref.ref(network.embedding.untyped_storage(), lambda _: idle.clear())

    def prepare(self, model: torch.nn.Module, network: Network, batch: int) -> None:
        """Compiles and checks, the first time. Raises `Declined`."""
        with self._checking, self._on_device(network):
            if self._is_on_gpu and batch not in self._compiled:
                warmup.compile_ahead(network, batch)
                self._compiled.add(batch)
            if self._error is None:
                self._error = self._measure_error(model, network, batch)
        self.require_trusted()

    def require_trusted(self) -> None:
        if self._error is not None and not self._error <= self._tolerance:
            raise Declined(f"the decode step's logits differ from the model's own, by {self._error:.2g} of their size")

    def _measure_error(self, model: torch.nn.Module, network: Network, batch: int) -> float:
        """Of a prompt and of a step. The batch is the call's, whose kernels are needed anyway."""
        prompts = torch.tensor([_PROBE] * batch, device=network.embedding.device) % network.shape.vocabulary
        request = Request(prompts, [0] * batch, len(_PROBE) + _PROBE_STEPS, keeps_logits=True)
        sequences, _, logits = self.generate(network, request, fills_cache=False)
        with switched_off(model.model):
            own = model(sequences[:1, :-1], use_cache=False, return_dict=True).logits[0, -_PROBE_STEPS:].float()
        found = torch.stack(logits)[:, 0]
        return float(((found - own).norm(dim=1) / own.norm(dim=1).clamp_min(1e-30)).max())

    def _on_device(self, network: Network) -> contextlib.AbstractContextManager[object]:
        return torch.cuda.device(network.embedding.device) if self._is_on_gpu else contextlib.nullcontext()

    @contextlib.contextmanager
    def _decoder(self, network: Network, batch: int) -> Iterator[Decoder]:
        """Its last steps may still be running when it falls idle, so only the same stream can take it over."""
        key = batch, self._is_on_gpu and torch.cuda.current_stream().cuda_stream, torch.is_inference_mode_enabled()
        decoder = self._idle.pop(key, None)
        self._idle.clear()
        decoder = decoder or Decoder(network, batch)
        yield decoder
        if decoder.cache_bytes <= _LARGEST_IDLE_CACHE:
            self._idle.clear()
            self._idle[key] = decoder

    def generate(self, network: Network, request: Request, fills_cache: bool) -> Generated:
        with self._on_device(network), self._decoder(network, len(request.prompts)) as decoder:
            generated = loop.generate(network, decoder, request, self._bytes_read)
            if fills_cache and request.cache is not None:
                caches.extend(request.cache, decoder.cache, generated.sequences.shape[1] - 1)
        return generated
