"""`lw.timeline`: launches the timed specializations of kernels that have spans, and keeps what those record."""

from __future__ import annotations

import math
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np

from lanewise.frontend.tracer.spans import Label, LogShape
from lanewise.ir.nodes import Dim3, Function
from lanewise.runtime.backends import cuda
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.compilation.files import write_atomically
from lanewise.runtime.launch.arguments import Arguments
from lanewise.runtime.launch.entry_points import watching
from lanewise.runtime.watchers import span_logs, trace_events
from lanewise.runtime.watchers.trace_events import Span

MOST_SPANS = 1_000_000  # in a timeline, which make some 100 MB of JSON
_MICROSECONDS = "microseconds"
_STEPS = "steps"


class SpecializationWithSpans(Specialization):
    def __init__(self, function: Function, still_valid: Callable[[], bool], labels: Sequence[Label]) -> None:
        super().__init__(function, still_valid)
        self.labels = labels


def require_timeable(function: Function) -> None:
    if function.target.is_amd:
        raise ValueError(f"lw.timeline times only NVIDIA's chips; {function.name} is for {function.target.name}")


class Timeline:
    """What `with lw.timeline(...)` gives. It fills as each launch ends."""

    def __init__(self) -> None:
        self.spans: list[Span] = []
        """By launch, block, warp and start."""
        self.dropped = 0
        """How many spans of the timed blocks found no room."""
        self.unit = _MICROSECONDS
        """Of the spans' times: "microseconds", or from the simulator "steps", which give only an order."""


class Timer:
    """Fills a timeline. Threads that run in copies of one context share it."""

    def __init__(self, shape: LogShape) -> None:
        self.shape = shape
        self.timeline = Timeline()
        self._launches: list[dict[str, object]] = []
        self._origin: int | None = None  # the shared clock's nanoseconds when the first span started
        self._steps = 0
        self._lock = threading.Lock()

    @contextmanager
    def timing(
        self,
        specialization: SpecializationWithSpans,
        arguments: Arguments,
        grid: Dim3,
        gpu: cuda.Device | None,
        stream: int,
        simulated: bool,
    ) -> Iterator[Arguments]:
        """Gives the arguments with which the block is to make the launch, and waits for that to end."""
        function = specialization.function
        unit = _STEPS if simulated else _MICROSECONDS
        require_timeable(function)
        if gpu and gpu.is_capturing(stream):
            raise RuntimeError(f"lw.timeline waits for {function.name}, so it cannot be captured in a CUDA graph")
        with self._lock:
            if self._launches and unit != self.timeline.unit:
                raise ValueError("one lw.timeline cannot hold both simulated launches and real ones")
            self.timeline.unit = unit
        log = span_logs.new_log(self.shape, math.prod(grid), function.threads)
        if log.size:
            with span_logs.lent(log, gpu, stream) as array:
                yield span_logs.with_log(arguments, self.shape, array)
        else:
            yield arguments
        with self._lock:
            self._keep(log, specialization, math.prod(grid), None if simulated else gpu)

    def _keep(self, log: Any, specialization: SpecializationWithSpans, blocks: int, gpu: cuda.Device | None) -> None:
        timeline = self.timeline
        kernel = specialization.function.name
        launch = len(self._launches)
        records, dropped = span_logs.read(log, self.shape.capacity, MOST_SPANS - len(timeline.spans))
        timeline.dropped += dropped
        facts: dict[str, Any] = {"kernel": kernel, "device": gpu and gpu.name, "blocks": blocks}
        facts |= {"timed_blocks": len(log), "dropped": dropped}
        self._launches.append(facts)
        if not len(records.block):
            return
        if gpu:
            readings = [span_logs.readings_of(log, block) for block in range(len(log))]
            measured = span_logs.measured_gigahertz(readings)
            gigahertz = measured or span_logs.nominal_gigahertz(gpu)
            facts |= {"gigahertz": round(gigahertz, 4), "gigahertz_is_measured": bool(measured)}
            times = span_logs.in_nanoseconds(records, readings, gigahertz)
            self._origin = int(times.min()) if self._origin is None else self._origin
            starts = (times[0] - self._origin) / 1000
            durations = (times[1] - times[0]) / 1000
        else:
            times = span_logs.in_steps(records) + self._steps
            starts = times[0]
            durations = times[1] - times[0]
            self._steps = int(times.max()) + 1
        order = np.lexsort((records.start, records.warp, records.block))
        columns = records.label, records.block, records.warp, records.lane, starts, durations
        for label, block, *rest in zip(*(column[order].tolist() for column in columns), strict=True):
            name, role = specialization.labels[label]
            timeline.spans.append(Span(name, role, kernel, launch, self.shape.blocks[block], *rest))

    def write(self, path: Path) -> None:
        timeline = self.timeline
        remark = " (simulated: steps, not time)" * (timeline.unit == _STEPS)
        facts = {"unit": timeline.unit, "dropped": timeline.dropped, "launches": self._launches}
        write_atomically(path, trace_events.encoded(timeline.spans, remark, facts))

    def shortfall(self) -> str:
        if self.timeline.dropped:
            return (
                f"lw.timeline dropped {self.timeline.dropped:,} spans: it keeps capacity={self.shape.capacity} "
                f"from each warp of a launch, and {MOST_SPANS:,} in all"
            )
        if not self._launches:
            return "lw.timeline is empty: this thread launched no kernel that has an lw.span"
        return "" if self.timeline.spans else f"lw.timeline is empty: no block of {self.shape.blocks} met an lw.span"


active_timer: ContextVar[Timer | None] = ContextVar("active_timer", default=None)


def _destination(path: str | os.PathLike[str]) -> Path:
    """Checked before the work, and absolute, since that may change the folder."""
    found = Path(path).resolve()
    if not found.parent.is_dir():
        raise FileNotFoundError(f"cannot write {path}: there is no folder {found.parent}")
    if found.exists() and not found.is_file():
        raise ValueError(f"cannot write {path}: it is not an ordinary file")
    if not os.access(found.parent, os.W_OK):
        raise PermissionError(f"cannot write {path}: {found.parent} is not writable")
    return found


@contextmanager
def timeline(
    path: str | os.PathLike[str] | None = None, *, blocks: range = range(8), capacity: int = 4096
) -> Iterator[Timeline]:
    """Time the `lw.span`s of this thread's launches, and write them to `path` as a trace that Perfetto opens.

    It times the `blocks` of each grid, counted with x fastest, and keeps the first `capacity` spans that each warp
    ends. Others are counted in `dropped`, with a warning. It waits for each launch that has spans. If the `with` block
    raises an exception, nothing is written.
    """
    if not isinstance(blocks, range):
        raise TypeError(f"blocks must be a range, such as range(8); found {blocks!r}")
    if not blocks or blocks.start < 0 or blocks.step < 0 or max(blocks.stop, blocks.step) > 2**62:
        raise ValueError(f"blocks must count up from 0 or more, to at most 2^62, and not be empty; found {blocks!r}")
    if not isinstance(capacity, int | np.integer) or not 1 <= capacity <= MOST_SPANS:
        raise ValueError(f"capacity must be an integer from 1 to {MOST_SPANS:,}; found {capacity!r}")
    destination = None if path is None else _destination(path)
    timer = Timer(LogShape(blocks, int(capacity)))
    with watching(active_timer, timer):
        yield timer.timeline
    if destination:
        timer.write(destination)
    if problem := timer.shortfall():
        warnings.warn(problem, RuntimeWarning, stacklevel=3)
