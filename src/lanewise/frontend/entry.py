"""From a kernel and a description of its arguments to a finished IR function."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple

from lanewise.frontend.interpreter import DeviceFunction, Frame, Raised
from lanewise.frontend.spans import LOG, LOG_SHAPE, Label, Log
from lanewise.frontend.tensor import strided
from lanewise.frontend.tensor_map import MappedArray
from lanewise.frontend.trace import Trace
from lanewise.frontend.values import Value
from lanewise.ir import passes
from lanewise.ir.nodes import Facts, Function, Node
from lanewise.ir.types import POINTERS, DType, i32, i64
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


class ScalarType(NamedTuple):
    dtype: DType


RUN_TIME_KINDS = (TensorType, ScalarType, MapType)


def _bind(function: Function, arguments: Mapping[str, Any], wide: bool) -> dict[str, Any]:
    """Declare the parameters: each pointer, map or scalar; then the extents, and each tensor's strides other than 1."""
    sizes: list[Node] = []
    dtype, limit = (i64, 2**48) if wide else (i32, NARROW_LIMIT)

    def size(name: str, lowest: int, align: int) -> Value:
        sizes.append(Node(dtype, 0, Facts(lowest, limit, align), name))
        return Value(sizes[-1])

    variables = dict(arguments)
    for name, kind in arguments.items():
        if isinstance(kind, ScalarType):
            function.parameters.append(Node(kind.dtype, name=name))
            variables[name] = Value(function.parameters[-1])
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
    return variables


def trace_kernel(
    body: DeviceFunction, function: Function, arguments: Mapping[str, Any], wide: bool, fuse: bool
) -> list[Label]:
    """Fill in `function`, and list its spans. An argument that is not of the RUN_TIME_KINDS is a compile-time value."""
    trace = Trace(function)
    trace.wide = wide
    with _lock, trace.activate():
        frames, collects = sys.getrecursionlimit(), gc.isenabled()
        sys.setrecursionlimit(frames + _PYTHON_FRAMES)
        gc.disable()  # so many new objects would start a full collection, which beside PyTorch takes longer than we do
        try:
            variables = _bind(function, arguments, wide)
            if LOG in variables:
                trace.span_log = Log(variables.pop(LOG), variables.pop(LOG_SHAPE))
            Frame(trace, body, variables, None).run()
            passes.optimise(function, fuse)
            verify(function)
        except Raised as raised:
            raise raised.args[0] from None
        finally:
            sys.setrecursionlimit(frames)
            if collects:
                gc.enable()
    return list(trace.span_labels)
