"""Records what an operator does, as the text of a function that does it again.

Array `i` is `a{i}` and its address `p{i}`; the operator's arguments come first, then the arrays that it made. For an
operator that makes `y` like `x` and launches one kernel on both, the text is

    def replay(p0, a0):
        a1 = c1(); p1 = a1.data_ptr()                  # c1 allocates
        if c2(c3, p0, p1) is MISS: return MISS         # c2 is the kernel's launcher, c3 its launch
        return a1

Every guard comes before the first launch, so a replay that answers MISS has written nothing.
"""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

from lanewise.frontend.tracer.guards import always
from lanewise.runtime.arrays.array import Array, is_torch
from lanewise.runtime.arrays.torch_internals import allocation, version_incrementer
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.launch.arguments import Arguments
from lanewise.runtime.launch.entry_points import MISS, Launcher, define, listed


class Recording:
    def __init__(self, given: Sequence[Any]) -> None:
        self.replayable = True
        self._given = len(given)
        self._arrays: list[Any] = list(given)  # an argument that is no array keeps its place, unused
        self._written: set[int] = set()  # of the arguments
        self._guards: list[str] = []
        self._steps: list[str] = []
        self._has_launched = False
        self._constants: dict[str, Any] = {"MISS": MISS}

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _value(self, value: Any) -> str:
        """A number that the operator passes on or returns. If it may be an address, a replay would need another."""
        spans = (array._span for array in self._arrays if isinstance(array, Array) and array.size)
        if isinstance(value, numbers.Integral) and any(low <= int(value) <= high for low, high in spans):
            self.replayable = False
        return self._constant(value)

    def _place(self, array: Array) -> int | None:
        """The number of the array that this is a view of. A replay could not find one that came from elsewhere."""
        for place, known in enumerate(self._arrays):
            if isinstance(known, Array) and known._storage is array._storage:
                return place
        self.replayable = False
        return None

    def whole(self, view: Array) -> Array:
        """The argument or new array that `view` was taken from."""
        place = self._place(view)
        return view if place is None else self._arrays[place]

    def note_allocation(self, array: Array) -> None:
        new = len(self._arrays)
        self._arrays.append(array)
        if not is_torch(array._source):
            self.replayable = False
            return
        self._steps.append(f"a{new} = {allocation(array._source, self._constant)}; p{new} = a{new}.data_ptr()")

    def note_write(self, array: Array) -> None:
        place = self._place(array)
        if place is not None and place < self._given and is_torch(array._source):
            self._written.add(place)

    def note_launch(
        self,
        launch: Any,
        launcher: Launcher,
        specialization: Specialization,
        arguments: Arguments,
        parameters: Sequence[str],
    ) -> None:
        if (
            self._has_launched and specialization.still_valid is not always
        ):  # its launcher would notice only after a launch
            self._guards.append(f"{self._constant(specialization.still_valid)}()")
        self._has_launched = True
        addresses = {name: f"p{self._place(array)}" for name, array in arguments.arrays.items()}
        values = listed(addresses.get(name) or self._value(arguments.values.get(name)) for name in parameters)
        self._steps.append(f"if {self._constant(launcher)}({self._constant(launch)}, {values}) is MISS: return MISS")

    def _overlap_guard(self, i: int, j: int) -> str:
        """Arrays that were apart must be apart again, and the others must overlap just as they did."""
        a = self._arrays[i]
        b = self._arrays[j]
        a_low, a_high = a._span
        b_low, b_high = b._span
        distance = a.address - b.address
        if a_low < b_high and b_low < a_high:
            return f"p{i} - p{j} == {distance}"
        just_below = distance + b_low - a_high
        just_above = distance + b_high - a_low
        return f"not {just_below} < p{i} - p{j} < {just_above}"

    def _expression(self, result: Any) -> str:
        if isinstance(result, Array):
            return f"a{self._place(result)}"
        if not isinstance(result, tuple | list):
            return self._value(result)
        items = f"({listed(map(self._expression, result))})"
        return items if type(result) is tuple else f"{self._constant(sequence_maker(result))}({items})"

    def replay(self, result: Any, needs_gradients_off: bool, still_valid: Callable[[], bool]) -> Launcher | None:
        """A function of each argument's address and then the arguments, or None if the call cannot be repeated."""
        torch = sys.modules["torch"]
        returned = self._expression(result)
        if not self.replayable or not hasattr(torch.autograd.forward_ad, "_current_level"):
            return None
        given = range(self._given)
        arrays = [i for i in given if isinstance(self._arrays[i], Array)]
        guards = self._guards + [self._overlap_guard(i, j) for i in self._written for j in arrays if i != j]
        if still_valid is not always:
            guards.append(f"{self._constant(still_valid)}()")
        guards.append(f"{self._constant(torch.autograd.forward_ad)}._current_level < 0")  # so no tensor has a tangent
        if needs_gradients_off:
            guards.append(f"not {self._constant(torch.is_grad_enabled)}()")
        body = [
            *(f"if not ({guard}): return MISS" for guard in guards),
            *self._steps,
            f"{self._constant(version_incrementer())}(({listed(f'a{i}' for i in self._written)}))"
            * bool(self._written),
            f"return {returned}",
        ]
        parameters = listed(f"{letter}{i}" for letter in "pa" for i in given)
        return define([f"def replay({parameters}):", *(f" {line}" for line in body)], self._constants)


def sequence_maker(sequence: Sequence[Any]) -> Any:
    """What makes a tuple, named tuple or list of the same type from an iterable."""
    return getattr(sequence, "_make", type(sequence))


active_recording: ContextVar[Recording | None] = ContextVar("active_recording", default=None)
