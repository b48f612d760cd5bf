"""`@lw.operator`: host code that runs once for each kind of call, and is then replayed.

The function checks its arguments, makes arrays with `lw.empty` and launches kernels. It sees arrays only as `Array`
descriptions, so what it does depends on nothing but their layouts, how they overlap, and its other arguments. For
PyTorch's GPU tensors we record the allocations and launches, and repeat just those when the same call comes again.

Recording costs several times what the host code does, and a server may never see a shape twice. So once an operator
has a few recordings, it records only the calls that come back.
"""

from __future__ import annotations

import enum
import functools
import inspect
import sys
import warnings
from collections.abc import Callable, Hashable
from numbers import Number
from types import FunctionType
from typing import Any, ParamSpec, cast

import numpy as np

from lanewise.frontend.tracer.annotations import NOTHING, Declared, reading
from lanewise.frontend.tracer.guards import always, guard
from lanewise.frontend.tracer.keys import identities
from lanewise.frontend.tracer.state import ATOMS, is_fixed, is_inert
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType
from lanewise.runtime.arrays.array import (
    Array,
    all_plain_torch,
    common_device,
    describe,
    is_array_type,
    is_torch,
)
from lanewise.runtime.arrays.torch_internals import has_tangent, may_have_tangents, needs_dispatcher
from lanewise.runtime.compilation.compiled import PerformanceWarning
from lanewise.runtime.launch.arguments import checked_number, named_parameters
from lanewise.runtime.launch.entry_points import (
    Launcher,
    Launchers,
    caller,
    describes_its_arrays,
    operator_entry_point,
    remember,
    watched,
)
from lanewise.runtime.launch.numbers import RunTimeNumber
from lanewise.runtime.launch.queue import LaunchQueue
from lanewise.runtime.launch.recording import Recording, active_recording, sequence_maker
from lanewise.runtime.launch.shortcuts import operator_launcher
from lanewise.runtime.launch.structs import Flattened, Leaf

P = ParamSpec("P")
Attacher = Callable[..., Callable[..., object] | None]

_RECORDED_AT_ONCE = 8  # kinds of call


def _is_settled(key: Hashable) -> bool:
    """Whether it holds no object that the next call is likely to have another of, such as a tensor in a tuple."""
    lasting = DType, np.dtype, getattr(sys.modules.get("torch"), "dtype", DType), enum.Enum, type, FunctionType
    return all(isinstance(x, lasting) for x in identities(key))


def _for_operator(declared: Declared) -> Declared:
    """An operator's annotations only pick out its run-time numbers. Any other argument is the host code's to check."""
    if declared.dtype:
        return declared
    return NOTHING._replace(is_const=declared.is_const, items=tuple(map(_for_operator, declared.items)))


def _described(name: str, leaf: Leaf) -> object:
    """A calling operator's run-time number stays one only where it is annotated as one here too."""
    if isinstance(leaf.value, RunTimeNumber):
        return leaf.value if leaf.declared.dtype else leaf.value.read()
    return describe(name, leaf.value) or leaf.value


def _run_time_numbers(call: Flattened, recording: Recording) -> dict[str, RunTimeNumber]:
    found = {}
    for name, (given, declared) in call.leaves.items():
        if declared.dtype and given is not None and not (declared.allows_array and is_array_type(type(given))):
            _, value = checked_number(name, given, declared)
            variable = f"a{call.number[name]}"
            expression = f"{variable}.item()" if isinstance(given, np.generic) else variable
            found[name] = RunTimeNumber(value, expression, recording.require)
            recording.require_fit(found[name], declared.dtype)
    return found


class _Operator:
    def __init__(
        self,
        function: FunctionType,
        custom_op: Launcher | None = None,
        autocast: bool = False,
        attacher: Attacher | None = None,
    ) -> None:
        self.launchers = Launchers()
        self._function = function
        self._name = function.__name__
        self._author = inspect.unwrap(function, stop=lambda outer: not is_fixed(outer))  # past libraries' decorators
        parameters = named_parameters(function)
        annotated = reading(inspect.unwrap(function))() if isinstance(inspect.unwrap(function), FunctionType) else {}
        self._parameters = {name: _for_operator(annotated.get(name, NOTHING)) for name in parameters}
        self._call = caller(function)
        self._custom_op = custom_op
        self._autocast = autocast
        self._attacher = attacher
        self._seen_once: dict[int, None] = {}  # the hashes of keys, which keep no argument alive

    def entry_point(self) -> Launcher:
        def outside_graph(*args: object, **kwargs: object) -> object:
            """Or `torch.compile` would trace its way through our compiler."""
            import torch

            return torch.compiler.disable(call)(*args, **kwargs)

        traced = self._custom_op or outside_graph
        call = operator_entry_point(self._function, self._parameters, self.launchers, self.first_call, traced)
        return functools.wraps(self._function)(call)

    def first_call(self, key: Hashable, given: tuple[object, ...]) -> object:
        if may_have_tangents():  # a custom op would give zeros for them
            for name, (value, _) in Flattened(self._parameters, given).leaves.items():
                if is_torch(value) and has_tangent(value):
                    raise ValueError(f"{name} has a forward-mode derivative, which {self._name} does not give")
        attach = None
        if self._custom_op and needs_dispatcher(given, self._autocast):
            if self._attacher and not needs_dispatcher(given, self._autocast, gradients=False):
                attach = self._attacher(*given)
            if attach is None or active_recording.get():
                return self._call(self._custom_op, given)
        call = Flattened(self._parameters, given)
        values = {name: x.value if type(x.value) in ATOMS else _described(name, x) for name, x in call.leaves.items()}
        arrays = {name: value for name, value in values.items() if isinstance(value, Array)}
        device = common_device(arrays)
        needs_gradients_off = attach is None and self._check_gradients(arrays)
        if active_recording.get():  # called by another operator, whose recording takes in ours
            return self._call(self._function, call.rebuilt(values))

        is_on_gpu = device is not None and all_plain_torch(arrays)
        queue = LaunchQueue(lambda: is_on_gpu and _is_settled(key) and self._is_watchable(call, values))
        recording = Recording(values, queue, replayable=is_on_gpu and self._is_worth_recording(key))
        numbers = _run_time_numbers(call, recording)
        passed = numbers if recording.replayable else {name: number.value for name, number in numbers.items()}
        result = self._run(recording, call.rebuilt(values | passed))
        returned = self._for_caller(result, recording)
        if recording.replayable and describes_its_arrays(key) and _is_settled(key):
            still_valid = self._guard_or_warn(call, values | dict.fromkeys(numbers))
            if still_valid and (replay := recording.replay(result, needs_gradients_off, still_valid)):
                self.launchers.add(
                    key, operator_launcher(self.launchers, replay, call, numbers, self._autocast, attach)
                )
        return attach(returned, *given) if attach else returned

    def _is_worth_recording(self, key: Hashable) -> bool:
        if len(self.launchers.known) < _RECORDED_AT_ONCE or key in self.launchers.known:
            return True
        comes_back = (hashed := hash(key)) in self._seen_once
        remember(self._seen_once, hashed, None)
        return comes_back

    def _run(self, recording: Recording, arguments: tuple[object, ...]) -> object:
        """A recording must see every launch. Other runs leave theirs to the kernels' launchers."""
        token = active_recording.set(recording)
        flag = watched.set(recording.replayable or watched.get())
        try:
            result = self._call(self._function, arguments)
        except Exception:  # what it has launched so far must not depend on what had been compiled
            recording.queue.flush()
            raise
        else:
            recording.queue.flush()
            return result
        finally:
            watched.reset(flag)
            active_recording.reset(token)

    def _guard(self, call: Flattened, values: dict[str, object]) -> Callable[[], bool]:
        """A test that the host code would do the same again."""
        constants = call.rebuilt({name: None if isinstance(x, Array) else x for name, x in values.items()})
        if is_fixed(self._author) and all(map(is_inert, constants)):
            return always
        return guard(self._author, dict(zip(self._parameters, constants, strict=True)))

    def _is_watchable(self, call: Flattened, values: dict[str, object]) -> bool:
        try:
            return bool(self._guard(call, values))
        except CompileError:
            return False

    def _guard_or_warn(self, call: Flattened, values: dict[str, object]) -> Callable[[], bool] | None:
        try:
            return self._guard(call, values)
        except CompileError as error:
            message = f"{self._name} runs its host code at every call: {error.message}"
            warnings.warn_explicit(message, PerformanceWarning, error.file or self._name, error.line or 0)
            return None

    def _check_gradients(self, arrays: dict[str, Array]) -> bool:
        """Whether this call is allowed only because gradients are off."""
        tracked = [name for name, array in arrays.items() if getattr(array._source, "requires_grad", False)]
        if tracked and sys.modules["torch"].is_grad_enabled():
            raise ValueError(
                f"{tracked[0]} requires a gradient, which {self._name} does not give; call it under torch.no_grad()"
            )
        return bool(tracked)

    def _for_caller(self, result: object, recording: Recording) -> object:
        """The result with the caller's kind of array in place of each description."""
        if result is None:
            return None
        if isinstance(result, (tuple, list)):
            return sequence_maker(result)(self._for_caller(item, recording) for item in result)
        if isinstance(result, Array):
            whole = recording.whole(result)
            if (result.address, result.shape, result.strides) != (whole.address, whole.shape, whole.strides):
                raise ValueError(f"{self._name} returns a view; return the array that it was taken from")
            return result._source
        if isinstance(result, RunTimeNumber):
            return result.value
        if not isinstance(result, Number | str | DType):
            raise TypeError(
                f"{self._name} returns a {type(result).__name__}; "
                "an operator returns lw.Arrays, numbers, strings, types or None, alone or in tuples or lists"
            )
        return result


def operator(function: Callable[P, object]) -> Callable[P, Any]:
    """Make a function of `lw.Array`s callable on any library's arrays, for little more than its launches cost.

    It checks its arguments, makes arrays with `lw.empty`, launches kernels, and returns arrays, numbers, strings,
    types or None, alone or in tuples or lists. On PyTorch's GPU tensors it runs once for each kind of call, and later
    calls repeat only its allocations and launches. It runs again if a global or an object that it reads changes.
    A number is part of the kind of call unless its parameter has a type, as in `position: lw.i32`.
    """
    return _Operator(cast(FunctionType, function)).entry_point()


def with_custom_op(
    operator: Callable[P, Any],
    custom_op: Callable[..., object],
    *,
    autocast: bool = True,
    attacher: Attacher | None = None,
) -> Callable[P, Any]:
    """An `@lw.operator` that hands its arguments to `custom_op` whenever PyTorch has to see the call.

    That is for gradients, tracing, tensor subclasses, dispatch modes and, unless `autocast` is false, under autocast.
    Other calls skip PyTorch's dispatcher, which costs more than a launch.

    With an `attacher`, so do calls that only need gradients. `attacher(*arguments)` runs once for each kind of call,
    and gives a function `attach(result, *arguments)` that joins a result to autograd's graph, or None for `custom_op`.
    """
    if not hasattr(operator, "__wrapped__") or not callable(custom_op):
        raise TypeError(f"with_custom_op takes an @lw.operator and a function; found {operator!r} and {custom_op!r}")
    return _Operator(operator.__wrapped__, custom_op, autocast, attacher).entry_point()
