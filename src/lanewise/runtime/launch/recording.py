"""Records what an operator does, as the text of a function that does it again.

Array `i` is `a{i}` and its address `p{i}`; the leaves of the operator's arguments come first, then the arrays that it
made. For an operator that makes `y` like `x` and launches one kernel on both, the text is

    def replay(p0, a0):
        a1 = c1(); p1 = a1.data_ptr()                  # c1 allocates
        if c2(c3, p0, p1) is MISS: return MISS         # c2 is the kernel's launcher, c3 its launch
        return a1

Every guard comes before the first launch, so a replay that answers MISS has written nothing. The arrays that are not
returned share one allocation. Sizes are constants and not literals, so that one compiled text serves many shapes.
A long run of launches goes through `graphs`.
"""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import NamedTuple

import numpy as np

from lanewise.frontend.tracer.guards import always
from lanewise.ir.types import DType
from lanewise.runtime.arrays import streams
from lanewise.runtime.arrays.array import Array, is_torch
from lanewise.runtime.arrays.torch_internals import allocator, no_tangents, version_incrementer
from lanewise.runtime.backends import cuda
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.launch.arguments import FORMATS, Arguments, fits
from lanewise.runtime.launch.entry_points import MISS, Launcher, define, listed
from lanewise.runtime.launch.graphs import FEWEST_LAUNCHES, Graphs, OnStream
from lanewise.runtime.launch.numbers import RunTimeNumber
from lanewise.runtime.launch.queue import LaunchQueue
from lanewise.runtime.launch.structs import Flattened

_LOWEST_ADDRESS = 2**32
_SCRATCH_ALIGN = 512  # bytes, as PyTorch aligns a tensor


class _Step(NamedTuple):
    launcher: Launcher
    launch: OnStream
    values: str
    still_valid: Callable[[], bool]


class Recording:
    def __init__(self, given: Mapping[str, object], queue: LaunchQueue, replayable: bool = True) -> None:
        """`given` has the leaves of the operator's arguments. If not `replayable`, it only keeps track of arrays."""
        self.replayable = replayable
        self.queue = queue
        self._given = len(given)
        self._arrays = {i: x for i, x in enumerate(given.values()) if isinstance(x, Array)}
        self._spans = [x._span for x in self._arrays.values() if x.size] if replayable else []
        self._next_place = len(given)
        self._written: set[int] = set()  # of the arguments
        self._guards: dict[str, None] = {}  # in order, and without repeats
        self._launches: list[_Step] = []
        self._fits_graph = True
        self._returned: set[int | None] = set()
        self._used: set[int] = set()
        self._constants: dict[str, object] = {"MISS": MISS}

    def require(self, test: str) -> None:
        """The replay applies only if this expression is true."""
        self._guards[test] = None

    def _constant(self, value: object) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _value(self, value: object) -> str:
        """A number that the operator passes on or returns. If it may be an address, a replay would need another."""
        if isinstance(value, RunTimeNumber):
            self.replayable &= value.require == self.require  # or it has been kept from another call
            return value.expression
        if isinstance(value, numbers.Integral) and any(low <= int(value) <= high for low, high in self._spans):
            self.replayable = False
        return self._constant(value)

    def _place(self, array: Array) -> int | None:
        """The number of the array that this is a view of. A replay could not find one that came from elsewhere."""
        for place, known in self._arrays.items():
            if known._storage is array._storage:
                self._used.add(place)
                return place
        self.replayable = False
        return None

    def _address(self, view: Array) -> str:
        offset = view.address - self.whole(view).address
        return f"p{self._place(view)} + {self._constant(offset)}" if offset else f"p{self._place(view)}"

    def whole(self, view: Array) -> Array:
        """The argument or new array that `view` was taken from."""
        place = self._place(view)
        return view if place is None else self._arrays[place]

    def may_put_off(self, specialization: Specialization, arguments: Arguments) -> bool:
        """Not a launch on memory from elsewhere, which the host code may be about to read. A number may point there."""
        if not self.queue.takes(specialization):
            return False
        scalars = (value for name, value in arguments.values.items() if name not in arguments.arrays)
        has_address = any(isinstance(value, int) and value >= _LOWEST_ADDRESS for value in scalars)
        return not has_address and all(self._place(array) is not None for array in arguments.arrays.values())

    def note_allocation(self, array: Array) -> None:
        new = self._next_place
        self._next_place += 1
        self._arrays[new] = array
        if self.replayable:
            self.replayable = is_torch(array._source)
            self._spans += [array._span] if array.size else []

    def note_write(self, array: Array) -> None:
        place = self._place(array)
        if place is not None and place < self._given and is_torch(array._source):
            self._written.add(place)

    def note_launch(
        self,
        launch: OnStream,
        launcher: Launcher,
        specialization: Specialization,
        arguments: Arguments,
        call: Flattened,
    ) -> None:
        self._fits_graph &= launch._stream is None and not (launch.cooperative or specialization.function.wait_limit)
        values = []
        for name, node in zip(arguments.values, specialization.function.parameters, strict=False):
            given = call.leaves[name].value
            values.append(self._address(arguments.arrays[name]) if name in arguments.arrays else self._value(given))
            self._fits_graph &= not isinstance(given, RunTimeNumber)
            if self._launches and isinstance(given, RunTimeNumber):
                self.require_fit(given, node.dtype)
        self._launches.append(_Step(launcher, launch, listed(values), specialization.still_valid))

    def require_fit(self, number: RunTimeNumber, dtype: DType) -> None:
        if dtype.is_integer:
            limits = np.iinfo(dtype.numpy)
            self.require(f"{limits.min} <= {number.expression} <= {limits.max}")
        else:
            self.require(f"{self._constant(fits)}('{FORMATS[dtype]}', {number.expression})")

    def _overlap_guard(self, i: int, j: int) -> str:
        """Arrays that were apart must be apart again, and the others must overlap just as they did."""
        a = self._arrays[i]
        b = self._arrays[j]
        a_low, a_high = a._span
        b_low, b_high = b._span
        distance = a.address - b.address
        if a_low < b_high and b_low < a_high:
            return f"p{i} - p{j} == {self._constant(distance)}"
        just_below = distance + b_low - a_high
        just_above = distance + b_high - a_low
        return f"not {self._constant(just_below)} < p{i} - p{j} < {self._constant(just_above)}"

    def _expression(self, result: object) -> str:
        if isinstance(result, Array):
            self._returned.add(place := self._place(result))
            return f"a{place}"
        if not isinstance(result, tuple | list):
            return self._value(result)
        items = f"({listed(map(self._expression, result))})"
        return items if type(result) is tuple else f"{self._constant(sequence_maker(result))}({items})"

    def _allocation(self, device: object, *layout: object) -> str:
        return f"{self._constant(allocator(device))}({listed(map(self._constant, layout))})"

    def _allocations(self) -> tuple[list[str], list[str]]:
        """The lines that allocate, and those that then find each array in the scratch memory from its `start`."""
        made = {i: x for i, x in self._arrays.items() if i >= self._given and i in self._used}
        lines = []
        offsets = {}
        nbytes = 0
        for i, x in made.items():
            if i in self._returned:
                new = self._allocation(x._source.device, x.shape, x.strides, x._source.dtype)
                lines.append(f"a{i} = {new}; p{i} = a{i}.data_ptr()")
            else:
                offsets[i] = nbytes
                nbytes += -(-x.size * x.dtype.itemsize // _SCRATCH_ALIGN) * _SCRATCH_ALIGN
        if offsets:
            device = next(iter(made.values()))._source.device
            new = self._allocation(device, (nbytes,), (1,), sys.modules["torch"].uint8)
            lines.append(f"scratch = {new}; start = scratch.data_ptr()")
        return lines, [f"p{i} = start + {self._constant(offset)}" for i, offset in offsets.items()]

    def _launching(self, placing: list[str]) -> list[str]:
        """Lines that make the launches. A launcher tests its guard too, but only the first does so in time."""
        gpu = self._gpu_for_graphs()
        for step in self._launches[0 if gpu else 1 :]:
            if step.still_valid is not always:
                self.require(f"{self._constant(step.still_valid)}()")
        lines = [*placing]
        for i, (launcher, launch, values, _) in enumerate(self._launches):
            launch_name = f"launches[{i}]" if gpu else self._constant(launch)
            lines.append(f"if {self._constant(launcher)}({launch_name}, {values}) is MISS: return MISS")
        if gpu is None:
            return lines
        addresses = listed(f"p{i}" for i in sorted(self._used) if i < self._given or i in self._returned)
        addresses += "start" if placing else ""
        each = define([f"def launch_each(launches, {addresses}):", *(f" {line}" for line in lines)], self._constants)
        graphs = Graphs(gpu, each, [step.launch for step in self._launches], streams.torch_stream())
        return [f"if {self._constant(graphs.launch)}({addresses}) is MISS: return MISS"]

    def _gpu_for_graphs(self) -> cuda.CudaDevice | None:
        if not self._fits_graph or len(self._launches) < FEWEST_LAUNCHES:
            return None
        gpu = cuda.device(next(x.device for x in self._arrays.values() if x.device is not None))
        return gpu if isinstance(gpu, cuda.CudaDevice) else None

    def replay(self, result: object, needs_gradients_off: bool, still_valid: Callable[[], bool]) -> Launcher | None:
        """A function of each leaf's address and then the leaves, or None if the call cannot be repeated."""
        returned = self._expression(result)
        if not self.replayable or not (without_tangents := no_tangents(self._constant)):
            return None
        given = range(self._given)
        allocating, placing = self._allocations()
        launching = self._launching(placing)
        guards = [*self._guards, without_tangents]
        guards += [self._overlap_guard(i, j) for i in self._written for j in self._arrays if i != j and j in given]
        if still_valid is not always:
            guards.append(f"{self._constant(still_valid)}()")
        if needs_gradients_off:
            guards.append(f"not {self._constant(sys.modules['torch'].is_grad_enabled)}()")
        body = [f"if not ({guard}): return MISS" for guard in guards]
        body += [*allocating, *launching]
        if self._written:
            body.append(f"{self._constant(version_incrementer())}(({listed(f'a{i}' for i in self._written)}))")
        body.append(f"return {returned}")
        parameters = listed(f"{letter}{i}" for letter in "pa" for i in given)
        return define([f"def replay({parameters}):", *(f" {line}" for line in body)], self._constants)


def sequence_maker(sequence: Sequence[object]) -> Callable[[Iterable[object]], object]:
    """What makes a tuple, named tuple or list of the same type from an iterable."""
    return getattr(sequence, "_make", type(sequence))


active_recording: ContextVar[Recording | None] = ContextVar("active_recording", default=None)
