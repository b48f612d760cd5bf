"""A replay's launches as one CUDA graph, which costs the host about what two launches do.

A graph holds its arrays' addresses. PyTorch's allocator gives the same ones step after step, so a graph is made for
each set of addresses that keeps coming back. Other calls, and those that are being captured, launch one by one.
"""

from __future__ import annotations

import copy
import ctypes
import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Protocol

from lanewise.runtime.backends import cuda
from lanewise.runtime.launch.entry_points import MISS, Launcher, remember

FEWEST_LAUNCHES = 6  # with fewer, the GPU loses more between two graphs than the host gains
_CALLS_BEFORE = 8  # on one set of addresses: making a graph costs about what so many calls would save
_MOST_GRAPHS = 512  # in the process


class OnStream(Protocol):
    """What a graph needs of an `lw.Launch`."""

    _stream: int | None
    cooperative: bool


class _Graph:
    def __init__(self, executable: int) -> None:
        self.pointer = cuda.pointer(executable)
        weakref.finalize(self, cuda.api().cuGraphExecDestroy, executable).atexit = False  # it may still be running


_graphs: dict[Hashable, _Graph] = {}
_calls: dict[Hashable, int] = {}


class Graphs:
    """`launch_each(launches, *addresses)` makes the launches, which depend on nothing else."""

    def __init__(
        self,
        device: cuda.CudaDevice,
        launch_each: Launcher,
        launches: Sequence[OnStream],
        current_stream: Callable[[int], int],
    ) -> None:
        self._device = device
        self._launch_each = launch_each
        self._launches = launches
        self._current_stream = current_stream
        self._identity = object()  # for the tables, which would otherwise keep the recording alive
        self._ask_capturing = cuda.native("cuStreamIsCapturing")
        self._launch_graph = cuda.native("cuGraphLaunch")

    def launch(self, *addresses: int) -> object:
        key = self._identity, addresses
        graph = _graphs.get(key) or self._new_graph(key, addresses)
        if graph is None or not self._device.is_current():
            return self._launch_each(self._launches, *addresses)
        stream = cuda.pointer(self._current_stream(self._device.index))
        is_capturing = ctypes.c_int()
        if self._ask_capturing(stream, ctypes.byref(is_capturing)) or is_capturing:
            return self._launch_each(self._launches, *addresses)
        cuda.check(self._launch_graph(graph.pointer, stream), "launching an operator's graph")
        return None

    def _new_graph(self, key: Hashable, addresses: Sequence[int]) -> _Graph | None:
        calls = _calls.pop(key, 0) + 1
        if calls < _CALLS_BEFORE:
            remember(_calls, key, calls)
            return None
        try:
            executable = self._device.graph_of(functools.partial(self._launch_on, addresses))
        except cuda.DriverError:  # for want of memory, say. A fault of the launches themselves is raised by those.
            return None
        if len(_graphs) >= _MOST_GRAPHS:
            _graphs.clear()
        graph = _graphs[key] = _Graph(executable)
        return graph

    def _launch_on(self, addresses: Sequence[int], stream: int) -> None:
        launches = [copy.copy(launch) for launch in self._launches]
        for launch in launches:
            launch._stream = stream
        if self._launch_each(launches, *addresses) is MISS:
            raise cuda.DriverError("a kernel has changed during the capture")
