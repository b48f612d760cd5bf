"""`lw.simulate`, and launches that run in the simulator."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lanewise.codegen.nvrtc_library import UnavailableError
from lanewise.frontend.trace import current, tracing
from lanewise.frontend.tracer.spans import LOG
from lanewise.ir.nodes import Array as Bytes
from lanewise.ir.targets import DEFAULT_TARGET, Target, find_target
from lanewise.runtime.arrays.array import Array, describe
from lanewise.runtime.backends import cuda
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.launch.arguments import Arguments
from lanewise.runtime.launch.entry_points import watching
from lanewise.runtime.launch.structs import is_within
from lanewise.runtime.watchers.progress import showing_progress
from lanewise.sim.checker.dependent_launch import MOST_KEPT, DependentLaunch, Footprint, Neighbours
from lanewise.sim.costs import Cost, Ledger
from lanewise.sim.findings import Finding, HazardError
from lanewise.sim.memory import HostArray
from lanewise.sim.scheduler import DEFAULT_MAX_STEPS, Progress, Simulation
from lanewise.sim.turns import Order

if TYPE_CHECKING:
    from lanewise.runtime.kernel import Launch

_STOPS = ("deadlock", "step-limit")  # which holding threads back can cause


class _Settings(NamedTuple):
    strict: bool = True
    seed: int = 0
    max_steps: int = DEFAULT_MAX_STEPS
    races: bool = True
    ledger: Ledger | None = None


class Outcome(NamedTuple):
    """Of one simulated launch."""

    kernel: str
    findings: list[Finding]
    has_failed_assert: bool


class _History:
    """What launches have touched, by stream. `is_whole` if nothing that we do not see comes between them."""

    def __init__(self, is_whole: bool) -> None:
        self._is_whole = is_whole
        self.overlapping: dict[int, list[Footprint]] = {}  # what a dependent launch would run beside
        self._recent: dict[int, list[Footprint]] = {}

    def neighbours(self, launch: Launch, stream: int, arrays: Mapping[str, Array]) -> Neighbours:
        earlier = self.overlapping.pop(stream, None)
        recent = self._recent.get(stream, [])
        others = [footprint for other, found in self._recent.items() if other != stream for footprint in found]
        if not launch.pdl:
            return Neighbours(other_streams=others)
        is_known = earlier is not None and (
            self._is_whole
            or any(x.meets(*array._span, True) and x.owner() is not None for x in recent for array in arrays.values())
        )
        constant = [name for name in arrays if any(is_within(name, outer) for outer in launch._constant_args)]
        return Neighbours(True, earlier or [], is_known, (*constant, LOG), others)

    def add(self, stream: int, grids: DependentLaunch) -> None:
        self.overlapping[stream] = grids.footprints()
        self._recent[stream] = [*grids.reached(), *self._recent.get(stream, ())][:MOST_KEPT]


class Run:
    """What `with lw.simulate(...)` gives. It fills as each launch ends."""

    def __init__(self, target: Target, settings: _Settings) -> None:
        self.target: Target = target
        """The chip that is simulated."""
        self.findings: list[Finding] = []
        """Of all the launches so far, in order."""
        self._settings = settings
        self._history = _History(is_whole=True)

    @property
    def costs(self) -> list[Cost]:
        """For each line that accesses memory or branches, with the most wasteful first. It needs `costs=True`."""
        if self._settings.ledger is None:
            raise ValueError("costs are counted only in lw.simulate(costs=True)")
        return sorted(self._settings.ledger.values(), key=lambda cost: -cost.wasted)


active_run: ContextVar[Run | None] = ContextVar("active_run", default=None)
_of_process: list[Run] = []  # for the threads that are in no `lw.simulate` block


def current_run() -> Run | None:
    return active_run.get() or (_of_process[-1] if _of_process else None)


@contextmanager
def in_every_thread(run: Run) -> Iterator[None]:
    _of_process.append(run)
    try:
        yield
    finally:
        _of_process.remove(run)


class _Outside(threading.local):
    """What launches outside any `lw.simulate` block leave for the next."""

    def __init__(self) -> None:
        self.history = _History(is_whole=False)


_outside = _Outside()
_observers: list[Callable[[Outcome], None]] = []


@contextmanager
def observing(observer: Callable[[Outcome], None]) -> Iterator[None]:
    """Tell it of every simulated launch, in any thread and any `simulate` block."""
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
    torch = sys.modules.get("torch")  # whose backward passes on a GPU would run in threads of its own
    with watching(active_run, run), torch.autograd.set_multithreading_enabled(False) if torch else nullcontext():
        yield run


def target_for(device: int | None) -> Target:
    run = current_run()
    return run.target if run else DEFAULT_TARGET if device is None else cuda.device(device).target


def target_of(array: object = None) -> Target:
    """Where a launch on this array would run, really or in simulation. In a kernel it needs no array.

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


def _downloaded(arrays: dict[str, Array], device: cuda.Device, stream: int) -> dict[str, Bytes]:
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
    left = byte // itemsize
    index = [0] * len(shape)
    for axis in sorted(range(len(shape)), key=lambda axis: -abs(strides[axis])):
        steps = min(left // abs(strides[axis]), shape[axis] - 1) if strides[axis] else 0
        left -= steps * abs(strides[axis])
        index[axis] = steps if strides[axis] >= 0 else shape[axis] - 1 - steps
    return None if left else tuple(index)


def _owner(source: object) -> Callable[[], object]:
    """A weak reference to the array that a view is of."""
    for name in ("base", "_base"):
        while hasattr(base := getattr(source, name, None), "shape"):
            source = base
    try:
        return weakref.ref(source)
    except TypeError:
        return lambda: None


def _written(array: Array) -> Bytes | None:
    """The state of a view's bytes, if its array is from `lw.empty`."""
    storage = array._storage
    if storage.span is None:
        return None
    if storage.written is None:
        storage.written = np.zeros(storage.span[1] - storage.span[0], np.uint8)
    return storage.written[array._span[0] - storage.span[0] : array._span[1] - storage.span[0]]


def _for_simulator(arrays: dict[str, Array], data: dict[str, Bytes], maps: Collection[str]) -> dict[str, HostArray]:
    new = {name for name, array in arrays.items() if array._storage.span and array._storage.written is None}
    found = {}
    for name, array in arrays.items():
        strides = (*(stride * array.dtype.itemsize for stride in array.strides[:-1]), array.dtype.itemsize)
        found[name] = HostArray(
            data[name],
            origin=array.address - array._span[0],
            address=array.address,
            geometry=(array.shape, strides) if name in maps else (),
            element=functools.partial(_index_at, array.shape, array.strides, array.dtype.itemsize),
            owner=_owner(array._source),
            written=_written(array),
            is_new=name in new,
        )
    return found


def _registers(specialization: Specialization) -> int | None:
    with suppress(UnavailableError):
        return specialization.build(warn=False).registers
    return None


def _load(parts: list[Bytes], contents: list[Bytes]) -> None:
    for part, content in zip(parts, contents, strict=True):
        part[:] = content


def _in_other_orders(
    orders: list[Order],
    start: Callable[..., Simulation],
    values: list[HostArray | float],
    parts: list[Bytes],
    initial: list[Bytes],
    progress: Progress,
) -> list[Finding]:
    """The findings of the runs of `sim/turns.py`. `parts` is the memory that they change, and is left as it was."""
    final = [part.copy() for part in parts]
    try:
        for order in orders:
            _load(parts, initial)
            simulation = start(order=order)
            with suppress(AssertionError):  # such as that of a wait which gives up
                simulation.run(values, progress)
            if findings := [finding for finding in simulation.findings if finding.kind not in _STOPS]:
                return [replace(finding, message=f"{finding.message}, if {order.condition}") for finding in findings]
        return []
    finally:
        _load(parts, final)


def run_simulated(
    launch: Launch, specialization: Specialization, arguments: Arguments, gpu: cuda.Device | None, stream: int
) -> None:
    run = current_run()
    arrays = arguments.arrays
    settings, history = (run._settings, run._history) if run else (_Settings(), _outside.history)
    data = _downloaded(arrays, gpu, stream) if gpu else {name: _in_place(array) for name, array in arrays.items()}
    hosted = _for_simulator(arrays, data, arguments.maps)
    values = [*(hosted.get(name, value) for name, value in arguments.values.items()), *arguments.sizes]
    start = functools.partial(
        Simulation,
        specialization.function,
        specialization.program,
        launch.grid,
        settings.seed,
        settings.max_steps,
        races=settings.races,
        neighbours=history.neighbours(launch, stream, arrays),
        registers=functools.partial(_registers, specialization),
    )
    simulation = start(costs=settings.ledger)
    changing = (
        [hosted[name] for name in specialization.written] if settings.races and specialization.program.signals else []
    )
    parts = [part for array in changing for part in (array.data, array.written) if part is not None]
    initial = [part.copy() for part in parts]
    failure = None
    try:
        with showing_progress(specialization.function.name) as progress:
            simulation.run(values, progress)
            if orders := list(simulation.other_orders()):
                simulation.findings += _in_other_orders(orders, start, values, parts, initial, progress)
    except AssertionError as error:
        failure = error
        if not (settings.strict and simulation.findings):  # those came first, and are the likelier cause
            raise
    finally:
        if run:
            run.findings += simulation.findings
        for observer in _observers:
            observer(Outcome(specialization.function.name, simulation.findings, failure is not None))
    if simulation.checker:
        history.add(stream, simulation.checker.dependent_launch)
    for name in specialization.written:
        if gpu and arrays[name].size:
            gpu.upload(arrays[name]._span[0], data[name], stream)
    if settings.strict and simulation.findings:
        raise HazardError(simulation.findings)
