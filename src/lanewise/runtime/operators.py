"""`@lw.operator`: host code that runs once for each kind of call, and is then replayed.

The function checks its arguments, makes arrays with `lw.empty` and launches kernels. It sees arrays only as `Array`
descriptions, so what it does depends on nothing but their layouts, how they overlap, and its other arguments. For
PyTorch's GPU tensors we record the allocations and launches, and repeat just those when the same call comes again.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import inspect
import numbers
import sys
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from types import FunctionType
from typing import Any, ParamSpec

import numpy as np

from lanewise.frontend.scalars.values import as_dtype
from lanewise.frontend.tracer.guards import guard
from lanewise.frontend.tracer.keys import identities
from lanewise.frontend.tracer.state import is_fixed
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType
from lanewise.runtime.arrays.array import Array, all_plain_torch, allocate, common_device, describe, is_torch
from lanewise.runtime.arrays.torch_internals import has_tangent, may_have_tangents, needs_dispatcher
from lanewise.runtime.compilation.compiled import PerformanceWarning
from lanewise.runtime.launch.arguments import named_parameters
from lanewise.runtime.launch.entry_points import (
    Launcher,
    Launchers,
    describes_its_arrays,
    operator_entry_point,
    operator_shortcut,
    unless_intercepted,
    watching,
)
from lanewise.runtime.launch.recording import Recording, active_recording, sequence_maker

P = ParamSpec("P")


def empty(shape: int | Sequence[int], dtype: Any, *, like: Array) -> Array:
    """Inside an operator, a new row-major array of the same library and device as `like`. It is not initialised.

    `dtype` is one of our types, or NumPy's or PyTorch's name for it.
    """
    if not isinstance(like, Array):
        raise TypeError(f"like must be an lw.Array, as an @lw.operator receives; found a {type(like).__name__}")
    with contextlib.suppress(CompileError):  # `allocate` has the error for the host
        dtype = as_dtype(dtype)
    array = allocate(tuple(shape) if isinstance(shape, Iterable) else (shape,), dtype, like)
    if recording := active_recording.get():
        recording.note_allocation(array)
    return array


def _is_settled(key: Hashable) -> bool:
    """Whether it holds no object that the next call is likely to have another of, such as a tensor in a tuple."""
    lasting = DType, np.dtype, getattr(sys.modules.get("torch"), "dtype", DType), enum.Enum, type, FunctionType
    return all(isinstance(x, lasting) for x in identities(key))


class _Operator:
    def __init__(self, function: Callable[..., Any], custom_op: Launcher | None = None, autocast: bool = False) -> None:
        self.launchers = Launchers()
        self._function = function
        self._name = function.__name__
        self._parameters = named_parameters(function)
        self._keywords = [name for name, p in self._parameters.items() if p.kind is p.KEYWORD_ONLY]
        self._custom_op = custom_op
        self._autocast = autocast

    def entry_point(self) -> Any:
        def outside_graph(*args: Any, **kwargs: Any) -> Any:
            """Or `torch.compile` would trace its way through our compiler."""
            return sys.modules["torch"].compiler.disable(call)(*args, **kwargs)

        call = operator_entry_point(self._function, self.launchers, self.first_call, self._custom_op or outside_graph)
        return functools.wraps(self._function)(call)

    def first_call(self, key: Hashable, given: tuple[Any, ...]) -> Any:
        if may_have_tangents():  # a custom op would give zeros for them
            for name, value in zip(self._parameters, given, strict=True):
                if is_torch(value) and has_tangent(value):
                    raise ValueError(f"{name} has a forward-mode derivative, which {self._name} does not give")
        if self._custom_op and needs_dispatcher(given, self._autocast):
            return self._call(self._custom_op, given)
        values = {name: describe(name, value) or value for name, value in zip(self._parameters, given, strict=True)}
        arrays = {name: value for name, value in values.items() if isinstance(value, Array)}
        device = common_device(arrays)
        needs_gradients_off = self._check_gradients(arrays)
        if active_recording.get():  # called by another operator, whose recording takes in ours
            return self._call(self._function, tuple(values.values()))
        recording = Recording(list(values.values()))
        with watching(active_recording, recording):
            result = self._call(self._function, tuple(values.values()))
        returned = self._for_caller(result, recording)
        repeats = device is not None and all_plain_torch(arrays) and describes_its_arrays(key) and _is_settled(key)
        if not repeats or not recording.replayable or not (still_valid := self._guard(values)):
            return returned
        if replay := recording.replay(result, needs_gradients_off, still_valid):
            # The shortcut's test of the tensors also notices PyTorch's modes; the key does not.
            self.launchers.add(key, unless_intercepted(replay, self._autocast), operator_shortcut(replay, given))
        return returned

    def _guard(self, values: dict[str, Any]) -> Callable[[], bool] | None:
        """A test that the host code would do the same again, if there can be one."""
        function = inspect.unwrap(self._function, stop=lambda outer: not is_fixed(outer))
        try:
            return guard(function, {name: x for name, x in values.items() if not isinstance(x, Array)})
        except CompileError as error:
            message = f"{self._name} runs its host code at every call: {error.message}"
            warnings.warn_explicit(message, PerformanceWarning, error.file or self._name, error.line or 0)
            return None

    def _call(self, function: Launcher, values: tuple[Any, ...]) -> Any:
        count = len(values) - len(self._keywords)
        return function(*values[:count], **dict(zip(self._keywords, values[count:], strict=True)))

    def _check_gradients(self, arrays: dict[str, Array]) -> bool:
        """Whether this call is allowed only because gradients are off."""
        tracked = [name for name, array in arrays.items() if getattr(array._source, "requires_grad", False)]
        if tracked and sys.modules["torch"].is_grad_enabled():
            raise ValueError(
                f"{tracked[0]} requires a gradient, which {self._name} does not give; call it under torch.no_grad()"
            )
        return bool(tracked)

    def _for_caller(self, result: Any, recording: Recording) -> Any:
        """The result with the caller's kind of array in place of each description."""
        if isinstance(result, tuple | list):
            return sequence_maker(result)(self._for_caller(item, recording) for item in result)
        if isinstance(result, Array):
            whole = recording.whole(result)
            if (result.shape, result.strides) != (whole.shape, whole.strides):
                raise ValueError(f"{self._name} returns a view; return the array that it was taken from")
            return result._source
        if not isinstance(result, numbers.Number | str | DType | None):
            raise TypeError(
                f"{self._name} returns a {type(result).__name__}; "
                "an operator returns lw.Arrays, numbers, strings, types or None, alone or in tuples or lists"
            )
        return result


def operator(function: Callable[P, Any]) -> Callable[P, Any]:
    """Make a function of `lw.Array`s callable on any library's arrays, for little more than its launches cost.

    It checks its arguments, makes arrays with `lw.empty`, launches kernels, and returns arrays, numbers, strings,
    types or None, alone or in tuples or lists. On PyTorch's GPU tensors it runs once for each kind of call, and later
    calls repeat only its allocations and launches. It runs again if a global or an object that it reads changes.
    """
    call: Callable[P, Any] = _Operator(function).entry_point()
    return call


def with_custom_op(
    operator: Callable[P, Any], custom_op: Callable[..., Any], *, autocast: bool = True
) -> Callable[P, Any]:
    """An `@lw.operator` that hands its arguments to `custom_op` whenever PyTorch has to see the call.

    That is for gradients, tracing, tensor subclasses, dispatch modes and, unless `autocast` is false, under autocast.
    Other calls skip PyTorch's dispatcher, which costs more than a launch.
    """
    if not hasattr(operator, "__wrapped__") or not callable(custom_op):
        raise TypeError(f"with_custom_op takes an @lw.operator and a function; found {operator!r} and {custom_op!r}")
    call: Callable[P, Any] = _Operator(operator.__wrapped__, custom_op, autocast).entry_point()
    return call
