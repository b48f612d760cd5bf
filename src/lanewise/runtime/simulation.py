"""`lw.simulate`, and launches that run in the simulator."""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from lanewise.frontend.trace import current, tracing
from lanewise.ir.nodes import Array as Bytes
from lanewise.ir.nodes import Dim3
from lanewise.ir.targets import DEFAULT_TARGET, Target, find_target
from lanewise.runtime import driver
from lanewise.runtime.arguments import Arguments
from lanewise.runtime.arrays import Array, describe
from lanewise.runtime.compiled import Variant
from lanewise.runtime.entry_points import watching
from lanewise.runtime.progress import showing_progress
from lanewise.sim.checker.grids import Footprint
from lanewise.sim.costs import Cost, Ledger
from lanewise.sim.findings import Finding, HazardError
from lanewise.sim.memory import HostArray
from lanewise.sim.scheduler import DEFAULT_MAX_STEPS, Simulation


class _Settings(NamedTuple):
    strict: bool = True
    seed: int = 0
    max_steps: int = DEFAULT_MAX_STEPS
    races: bool = True
    ledger: Ledger | None = None


class Run:
    """What `with lw.simulate(...)` gives. It fills as each launch ends."""

    def __init__(self, target: Target, settings: _Settings) -> None:
        self.target: Target = target
        """The chip that is simulated."""
        self.findings: list[Finding] = []
        """Of all the launches so far, in order."""
        self._settings = settings
        self._footprints: dict[int, list[Footprint]] = {}  # of each stream's last launch

    @property
    def costs(self) -> list[Cost]:
        """For each line that accesses memory or branches, with the most wasteful first. It needs `costs=True`."""
        if self._settings.ledger is None:
            raise ValueError("costs are counted only in lw.simulate(costs=True)")
        return sorted(self._settings.ledger.values(), key=lambda cost: -cost.wasted)


active_run: ContextVar[Run | None] = ContextVar("active_run", default=None)


class _Outside(threading.local):
    """What launches outside any `lw.simulate` block leave for the next."""

    def __init__(self) -> None:
        self.footprints: dict[int, list[Footprint]] = {}


_outside = _Outside()
_observers: list[Callable[[str, list[Finding]], None]] = []


@contextmanager
def observing(observer: Callable[[str, list[Finding]], None]) -> Iterator[None]:
    """Tell it the kernel's name and the findings of every simulated launch, in any thread and any `simulate` block."""
    _observers.append(observer)
    try:
        yield
    finally:
        _observers.remove(observer)


@contextmanager
def simulate(
    target: str | Target = DEFAULT_TARGET.name,
    *,
    strict: bool = True,
    seed: int = 0,
    max_steps: int = DEFAULT_MAX_STEPS,
    races: bool = True,
    costs: bool = False,
) -> Iterator[Run]:
    """Run this thread's launches in the simulator, as `target`, even those on device arrays.

    With `strict`, a launch that has findings raises HazardError. `seed` varies the order in which blocks take their
    turns. A thread whose loops make more than `max_steps` trips is a `step-limit` finding. Without `races`, the
    order of accesses is not checked, which is faster. With `costs`, `run.costs` counts bank conflicts, global sectors
    and divergent branches.
    """
    for name, value, lowest in (("seed", seed, 0), ("max_steps", max_steps, 1)):
        if not isinstance(value, int | np.integer) or value < lowest:
            raise ValueError(f"{name} must be an integer of at least {lowest}; found {value!r}")
    run = Run(find_target(target), _Settings(strict, seed, max_steps, bool(races), {} if costs else None))
    with watching(active_run, run):
        yield run


def target_for(device: int | None) -> Target:
    run = active_run.get()
    return run.target if run else DEFAULT_TARGET if device is None else driver.device(device).target


def target_of(array: Any) -> Target:
    """Where a launch on this array would run, really or in simulation. In a kernel, that kernel's target.

    For a host array outside `lw.simulate` that is sm_90a.
    """
    if tracing():
        return current().target
    found = describe("array", array)
    if found is None:
        raise TypeError(f"array must be an array; found a {type(array).__name__}")
    return target_for(found.device)


def _in_place(array: Array) -> Bytes:
    low, high = array._span
    if low == high:
        return np.zeros(0, np.uint8)
    return np.frombuffer(memoryview((ctypes.c_uint8 * (high - low)).from_address(low)), np.uint8)


def _downloaded(arrays: dict[str, Array], device: driver.Device, stream: int) -> dict[str, Bytes]:
    """Host copies of device arrays. Those that overlap there overlap here."""
    extents: list[list[int]] = []
    for low, high in sorted(array._span for array in arrays.values()):
        if extents and low <= extents[-1][1]:
            extents[-1][1] = max(extents[-1][1], high)
        else:
            extents.append([low, high])
    copies = {}
    for low, high in extents:
        data = np.zeros(high - low, np.uint8)
        for name, array in arrays.items():
            if low <= array._span[0] <= high:
                copies[name] = data[array._span[0] - low : array._span[1] - low]
                if array.size:  # one by one: neighbours may be separate allocations
                    device.download(copies[name], array._span[0], stream)
    return copies


def _index_at(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int, byte: int) -> tuple[int, ...] | None:
    """The element at so many bytes from an array's lowest address."""
    left, index = byte // itemsize, [0] * len(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])):
        steps = min(left // abs(strides[axis]), shape[axis] - 1) if strides[axis] else 0
        left -= steps * abs(strides[axis])
        index[axis] = steps if strides[axis] >= 0 else shape[axis] - 1 - steps
    return None if left else tuple(index)


def _owner(source: Any) -> Callable[[], object]:
    """A weak reference to the array that a view is of."""
    for name in ("base", "_base"):
        while hasattr(base := getattr(source, name, None), "shape"):
            source = base
    try:
        return weakref.ref(source)
    except TypeError:
        return lambda: None


def _for_simulator(array: Array, data: Bytes, is_mapped: bool) -> HostArray:
    strides = (*(stride * array.dtype.itemsize for stride in array.strides[:-1]), array.dtype.itemsize)
    geometry = (array.shape, strides) if is_mapped else ()
    element = functools.partial(_index_at, array.shape, array.strides, array.dtype.itemsize)
    return HostArray(data, array.address - array._span[0], array.address, geometry, element, _owner(array._source))


def run_simulated(
    variant: Variant, grid: Dim3, arguments: Arguments, gpu: driver.Device | None, stream: int, pdl: bool
) -> None:
    run, arrays = active_run.get(), arguments.arrays
    settings, footprints = (run._settings, run._footprints) if run else (_Settings(), _outside.footprints)
    data = _downloaded(arrays, gpu, stream) if gpu else {name: _in_place(array) for name, array in arrays.items()}
    values = [
        _for_simulator(arrays[name], data[name], name in arguments.maps) if name in arrays else value
        for name, value in arguments.values.items()
    ]
    earlier = footprints.pop(stream, [])
    simulation = Simulation(
        variant.function,
        variant.program,
        grid,
        settings.seed,
        settings.max_steps,
        races=settings.races,
        earlier=earlier if pdl else (),
        costs=settings.ledger,
    )
    try:
        with showing_progress(variant.function.name) as progress:
            simulation.run([*values, *arguments.sizes], progress)
    except AssertionError:
        if not (settings.strict and simulation.findings):  # those came first, and are the likelier cause
            raise
    finally:
        if run:
            run.findings += simulation.findings
        for observer in _observers:
            observer(variant.function.name, simulation.findings)
    if simulation.checker:
        footprints[stream] = simulation.checker.grids.footprints()
    for name in variant.written:
        if gpu and arrays[name].size:
            gpu.upload(arrays[name]._span[0], data[name], stream)
    if settings.strict and simulation.findings:
        raise HazardError(simulation.findings)
