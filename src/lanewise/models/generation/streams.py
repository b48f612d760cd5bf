"""CUDA graphs, and reading a step's results while later steps run. On the host all of it happens at once."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator

import torch

# PyTorch refuses to draw random numbers in one thread while another captures a graph.
_CAPTURING = threading.Lock()
_MOST_GRAPHS = 16


@functools.cache
def _capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class Graphs:
    """Runs functions that launch kernels on arrays at fixed addresses."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._latest: torch.cuda.CUDAGraph | None = None  # keeps the memory pool that they share

    def run(self, key: Hashable, function: Callable[[], None]) -> None:
        """The first call with a key runs the function, which compiles its kernels, and captures it for the next."""
        if graph := self._graphs.get(key):
            graph.replay()
            return
        function()
        if self._device.type == "cuda":
            if len(self._graphs) == _MOST_GRAPHS:
                self.clear()
            self._graphs[key] = self._latest = self._captured(function)

    def clear(self) -> None:
        self._graphs.clear()

    def _captured(self, function: Callable[[], None]) -> torch.cuda.CUDAGraph:
        """Not by `torch.cuda.graph`, which waits for the GPU, and empties the allocator's cache."""
        graph = torch.cuda.CUDAGraph()
        with _CAPTURING, torch.cuda.stream(_capture_stream(self._device)):
            graph.capture_begin(self._latest and self._latest.pool(), capture_error_mode="relaxed")
            try:
                function()
            finally:
                graph.capture_end()
        return graph


class SideStream:
    """Work in it waits for one marked step, and not for the steps queued behind that."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def mark(self) -> torch.cuda.Event | None:
        if self._stream is None:
            return None
        event = torch.cuda.Event()
        event.record()
        return event

    @contextlib.contextmanager
    def after(self, mark: torch.cuda.Event | None) -> Iterator[None]:
        if mark is None:
            yield
            return
        mark.synchronize()
        with torch.cuda.stream(self._stream):
            yield


def _generator(device: torch.device) -> torch.Generator:
    return torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator


def draw(noise: torch.Tensor) -> torch.Tensor:
    """Fills it as `torch.multinomial` fills its own, and returns the generator's state after that."""
    with _CAPTURING:
        noise.exponential_()
        return _generator(noise.device).get_state()


def undo_draws(device: torch.device, state: torch.Tensor, latest: torch.Tensor) -> None:
    """Goes back from `latest` to `state`, unless someone else has drawn since, whose numbers would then come again."""
    with _CAPTURING:
        if torch.equal(_generator(device).get_state(), latest):
            _generator(device).set_state(state)
