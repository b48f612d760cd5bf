"""From a kernel and a description of its arguments to a finished IR function."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from lanewise.frontend.scalars.values import DEFAULT, TYPED, Value
from lanewise.frontend.tensors.tensor import strided
from lanewise.frontend.tensors.tensor_map import MappedArray
from lanewise.frontend.trace import NeedsDoubles, Trace
from lanewise.frontend.tracer.guards import always, guard
from lanewise.frontend.tracer.interpreter import DeviceFunction, Frame, Raised
from lanewise.frontend.tracer.spans import LOG, LOG_SHAPE, Label, Log
from lanewise.frontend.tracer.state import is_fixed
from lanewise.ir import passes
from lanewise.ir.nodes import Facts, Function, Node, Region
from lanewise.ir.types import POINTERS, DType, f32, f64, i32, i64
from lanewise.ir.verifier import verify
from lanewise.isa.boxes import MapType

# Sizes and offsets are i32 below this. The margin lets an index run a tile past the end without wrapping.
NARROW_LIMIT = 2**31 - 2**24
_PYTHON_FRAMES = 5000  # enough for helpers nested as deeply as we allow
_lock = threading.RLock()


class TensorType(NamedTuple):
    """What code is specialised on. Alignments are in elements; a stride's is 0 if the stride is 1."""

    dtype: DType
    address_bytes: int
    row_align: int
    stride_aligns: tuple[int, ...]

    def unaligned(self) -> TensorType:
        return TensorType(self.dtype, self.dtype.itemsize, 1, tuple(min(align, 1) for align in self.stride_aligns))


class ScalarType(NamedTuple):
    dtype: DType | None  # None for a Python float with no annotation, which the trace gives f32 or f64


class StructType(NamedTuple):
    kind: type
    fields: tuple[str, ...]  # the paths under which they are listed, before it


class Traced(NamedTuple):
    still_valid: Callable[[], bool]  # whether all that the kernel read from Python is as it was
    span_labels: list[Label]


RUN_TIME_KINDS = (TensorType, ScalarType, MapType)


def assembled(arguments: Mapping[str, object]) -> dict[str, object]:
    """With a tuple in the place of each `StructType` and its fields."""
    whole = dict(arguments)
    for name, struct in arguments.items():
        if isinstance(struct, StructType):
            items = [whole.pop(field) for field in struct.fields]
            whole[name] = tuple.__new__(struct.kind, items) if hasattr(struct.kind, "_fields") else tuple(items)
    return whole


def _bind(trace: Trace, arguments: Mapping[str, object]) -> dict[str, Any]:
    """Declare the parameters: each pointer, map or scalar; then the extents, and each tensor's strides other than 1."""
    sizes: list[Node] = []
    function = trace.function
    dtype, limit = (i64, 2**48) if trace.wide else (i32, NARROW_LIMIT)

    def size(name: str, lowest: int, align: int) -> Value:
        sizes.append(Node(dtype, 0, Facts(lowest, limit, align), name))
        return Value(sizes[-1])

    variables = dict(arguments)
    for name, kind in arguments.items():
        if isinstance(kind, ScalarType):
            function.parameters.append(Node(kind.dtype or trace.python_float, name=name))
            variables[name] = Value(function.parameters[-1], TYPED if kind.dtype else DEFAULT)
        elif isinstance(kind, TensorType):
            pointer = Node(POINTERS["global"], 0, Facts(0, 2**64 - 1, kind.address_bytes), name)
            function.parameters.append(pointer)
            rank = len(kind.stride_aligns)
            shape = tuple(size(f"{name}_shape{i}", 0, kind.row_align if i == rank - 1 else 1) for i in range(rank))
            strides = tuple(size(f"{name}_stride{i}", -limit, a) if a else 1 for i, a in enumerate(kind.stride_aligns))
            variables[name] = strided(Value(pointer), kind.dtype, shape, strides)
        elif isinstance(kind, MapType):
            function.parameters.append(Node(POINTERS["tensor_map"], name=name))
            shape = tuple(size(f"{name}_shape{i}", 1, 1) for i in range(len(kind.box)))
            variables[name] = MappedArray(Value(function.parameters[-1]), shape, kind)
    function.parameters += sizes
    for node in function.parameters:
        node.region = function.body
    return assembled(variables)


@contextmanager
def _room_to_trace() -> Iterator[None]:
    with _lock:
        frames = sys.getrecursionlimit()
        collects = gc.isenabled()
        sys.setrecursionlimit(frames + _PYTHON_FRAMES)
        gc.disable()  # so many new objects would start a full collection, which beside PyTorch takes longer than we do
        try:
            yield
        finally:
            sys.setrecursionlimit(frames)
            if collects:
                gc.enable()


def _trace(
    body: DeviceFunction,
    function: Function,
    arguments: Mapping[str, object],
    wide: bool,
    floats: DType,
    checks_mutation: bool,
) -> Trace:
    function.parameters = []
    function.body = Region()
    trace = Trace(function)
    trace.wide = wide
    trace.checks_mutation = checks_mutation
    trace.python_float = floats
    with trace.activate():
        variables = _bind(trace, arguments)
        if LOG in variables:
            trace.span_log = Log(variables.pop(LOG), variables.pop(LOG_SHAPE))
        try:
            Frame(trace, body, variables, None).run()
        except Raised as raised:
            raise raised.args[0] from None
    return trace


def trace_kernel(
    body: DeviceFunction,
    function: Function,
    arguments: Mapping[str, object],
    wide: bool,
    fuse: bool,
    trusts_library: bool = False,
) -> Traced:
    """Fill in `function`. An argument that is neither a struct nor of the RUN_TIME_KINDS is a compile-time value.

    With `trusts_library`, a kernel that reaches only our own code is spared the mutation check, a third of its trace.
    """
    with _room_to_trace():
        is_ours = trusts_library and is_fixed(body.function) and guard_of(body, arguments, ()) is always
        checks_mutation = not is_ours
        trace = None
        with suppress(NeedsDoubles):
            trace = _trace(body, function, arguments, wide, f32, checks_mutation)
        trace = trace or _trace(body, function, arguments, wide, f64, checks_mutation)
        passes.optimise(function, fuse)
        verify(function)
        return Traced(guard_of(body, arguments, trace.annotations), list(trace.span_labels))


def guard_of(
    body: DeviceFunction, arguments: Mapping[str, object], annotations: Iterable[tuple[CodeType, FunctionType]]
) -> Callable[[], bool]:
    constants = assembled({name: None if isinstance(x, RUN_TIME_KINDS) else x for name, x in arguments.items()})
    return guard(body.function, constants, annotations)
