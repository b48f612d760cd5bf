"""Times the launches of a dry run on the caller's own arrays, and leaves those as they were."""

from __future__ import annotations

import copy
import statistics
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from lanewise.frontend.intrinsics import threads
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.types import UNSIGNED
from lanewise.runtime.arrays.array import Array
from lanewise.runtime.arrays.views import row_major
from lanewise.runtime.backends import cuda
from lanewise.runtime.kernel import kernel
from lanewise.runtime.launch.entry_points import MISS
from lanewise.runtime.launch.launcher import make_launcher
from lanewise.runtime.watchers.dry_run import DryRun, Pending

FLUSHED_BYTES = 1 << 27  # more than an L2 cache holds. While the GPU clears them, the host queues the launches.
RUNS = 5
_THREADS = 256


@kernel
def copy_elements(src: Tensor, dst: Tensor) -> None:
    """Element by element, because what lies between those of a view may be changing."""
    rest = threads.block_idx.x * _THREADS + threads.thread_idx.x
    index = list[Any]()
    for extent in reversed(src.shape):
        rest, place = divmod(rest, extent)
        index.insert(0, place)
    if rest == 0:
        dst[tuple(index)] = src[tuple(index)]


class Trials:
    """A stream of one GPU, and the memory with which its cache is flushed. `resources` frees that."""

    def __init__(self, gpu: cuda.Device, stream: int, resources: ExitStack) -> None:
        self._gpu = gpu
        self._stream = stream
        resources.enter_context(gpu.current())
        resources.enter_context(gpu.beside_captures())
        self._flush = self._allocate(FLUSHED_BYTES, resources)

    def _allocate(self, nbytes: int, resources: ExitStack) -> int:
        address = self._gpu.allocate(nbytes)
        resources.callback(self._gpu.free, address)
        resources.callback(self._gpu.synchronize, self._stream)
        return address

    def _prepared(self, pending: Pending) -> Callable[[], None]:
        launch = copy.copy(pending.launch)
        launch._stream = self._stream
        launcher = make_launcher(pending.specialization, self._gpu, pending.arguments, int)

        def run() -> None:
            if launcher(launch, *pending.arguments.values.values()) is MISS:
                raise RuntimeError(
                    f"something that {pending.specialization.function.name} reads changed during its tuning"
                )

        return run

    def _copier(self, src: Array, dst: Array) -> Callable[[], None]:
        launch = copy_elements[-(-src.size // _THREADS), _THREADS]
        return self._prepared(*DryRun(lambda: launch(src, dst)).launches)

    def _save(self, array: Array, resources: ExitStack) -> Callable[[], None]:
        """Returns what restores the array. That happens too when `resources` closes."""
        bits = replace(array, dtype=UNSIGNED[8 * array.dtype.itemsize])
        address = self._allocate(array.size * array.dtype.itemsize, resources)
        saved = Array(None, address, bits.dtype, array.shape, row_major(array.shape), array.device)
        restore = self._copier(saved, bits)
        self._copier(bits, saved)()
        resources.callback(restore)
        return restore

    def _event(self, resources: ExitStack) -> Any:
        event = self._gpu.mark(self._stream)
        resources.callback(self._gpu.forget, event)
        return event

    def microseconds(self, dry_run: DryRun) -> float:
        """The median of a few runs, each from the same data and a cold cache."""
        launches = [self._prepared(pending) for pending in dry_run.launches]
        spans = []
        with ExitStack() as resources:
            restores = [self._save(array, resources) for array in dry_run.overwritten]
            for _ in range(RUNS):
                for restore in restores:
                    restore()
                self._gpu.clear(self._flush, FLUSHED_BYTES, self._stream)
                start = self._event(resources)
                for launch in launches:
                    launch()
                spans.append((start, self._event(resources)))
            self._gpu.synchronize(self._stream)
            return 1000 * float(statistics.median(self._gpu.milliseconds(*span) for span in spans))
