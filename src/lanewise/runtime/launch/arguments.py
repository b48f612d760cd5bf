"""What a launch's arguments mean: which code they select, and the numbers that it is passed."""

from __future__ import annotations

import inspect
import struct
from collections.abc import Hashable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from lanewise.frontend.tracer.annotations import NOTHING, Declared, reading
from lanewise.frontend.tracer.entry import NARROW_LIMIT, ScalarType, TensorType
from lanewise.frontend.tracer.keys import constant_key
from lanewise.ir import types
from lanewise.ir.types import DType
from lanewise.runtime.arrays.array import Array, describe, is_array_type
from lanewise.runtime.arrays.tensor_map import MapLayout, TensorMap, opened

# The `struct` format of each type that a parameter can have.
FORMATS = {
    types.bool_: "?",
    **{types.SIGNED[bits]: letter for bits, letter in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))},
    **{types.UNSIGNED[bits]: letter for bits, letter in ((8, "B"), (16, "H"), (32, "I"), (64, "Q"))},
    types.f16: "e",
    types.f32: "f",
    types.f64: "d",
}
_WIDEST = 16  # bytes in one access


def named_parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    for parameter in parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"{function.__name__} takes {parameter}; its parameters must each have a name")
    return parameters


def declarations(function: FunctionType) -> dict[str, Declared]:
    """What each parameter's annotation says."""
    found = reading(function)()
    for name, declared in found.items():
        if declared.dtype not in (None, *FORMATS):
            raise TypeError(
                f"{function.__name__}'s parameter {name} cannot be {declared.dtype}; take an f32 and convert it"
            )
    return {name: found.get(name, NOTHING) for name in named_parameters(function)}


def _scalar(name: str, value: Any, declared: Declared) -> tuple[ScalarType, Any]:
    value, kind = value.item() if isinstance(value, np.generic) else value, type(value).__name__
    if not isinstance(value, int | float):
        if not declared.allows_array:
            raise TypeError(f"{name} is annotated {declared.text}, but is a {kind}")
        if isinstance(value, tuple | list) and any(is_array_type(type(item)) for item in value):
            raise TypeError(f"{name} is a {kind} of arrays: pass each array as an argument of its own")
        raise TypeError(f"{name} is a {kind}: pass an array or a number, or annotate it as lw.Const")
    if not declared.is_readable:
        raise TypeError(
            f"{name} is annotated {declared.text}, which cannot be evaluated; define or import what it names"
        )
    if not declared.allows_number:
        raise TypeError(f"{name} is the number {value}, but is annotated {declared.text}; write a type such as lw.i64")
    dtype = declared.dtype or (
        types.bool_ if isinstance(value, bool) else types.i32 if isinstance(value, int) else None
    )
    if isinstance(value, float) and dtype and not dtype.is_float:
        raise TypeError(f"{name} is annotated {dtype}, but is the float {value}")
    try:
        struct.pack(f"={FORMATS[dtype or types.f32]}", value)
    except (struct.error, OverflowError):
        raise OverflowError(
            f"{name} is {value}, which does not fit in {dtype or types.f32}; annotate it with a wider type"
        ) from None
    return ScalarType(dtype), value


def _tensor_type(array: Array) -> TensorType:
    size = array.dtype.itemsize

    def align(elements: int) -> int:
        return _WIDEST // size if elements * size % _WIDEST == 0 else 1

    strides = tuple(0 if stride == 1 else align(stride) for stride in array.strides)
    return TensorType(
        array.dtype, size if array.address % _WIDEST else _WIDEST, align(array.shape[-1] if array.shape else 1), strides
    )


def _is_huge(array: Array) -> bool:
    span = (array._span[1] - array._span[0]) // array.dtype.itemsize
    return max(span, array.size, *array.shape, *map(abs, array.strides)) >= NARROW_LIMIT


class Arguments(NamedTuple):
    kinds: dict[str, Any]  # for each parameter, one of `frontend.entry.RUN_TIME_KINDS` or a compile-time value
    key: Hashable
    wide: bool
    arrays: dict[str, Array]  # also those behind tensor maps
    maps: dict[str, MapLayout]
    values: dict[str, Any]  # the addresses and scalars
    sizes: list[int]  # extents and strides, in the order in which `frontend.entry` declares them


def classify(parameters: Mapping[str, Declared], given: tuple[Any, ...]) -> Arguments:
    kinds: dict[str, Any] = {}
    sizes: list[int] = []
    keys = []
    arrays = {}
    maps = {}
    values = {}
    for (name, declared), value in zip(parameters.items(), given, strict=True):
        if declared.is_const or value is None or (declared.allows_array and isinstance(value, DType)):
            kinds[name] = value
            keys.append(constant_key(value))
            continue
        if declared.allows_array and isinstance(value, TensorMap):
            arrays[name], maps[name] = opened(name, value)
            kinds[name], values[name] = maps[name].type, arrays[name].address
            sizes += arrays[name].shape
        elif declared.allows_array and (array := describe(name, value)):
            kinds[name], arrays[name], values[name] = _tensor_type(array), array, array.address
            sizes += [*array.shape, *(stride for stride in array.strides if stride != 1)]
        else:
            kinds[name], values[name] = _scalar(name, value, declared)
        if name in arrays and declared.element not in (None, arrays[name].dtype):
            raise TypeError(f"{name} is annotated {declared.text}, but is an array of {arrays[name].dtype}")
        keys.append(kinds[name])
    wide = any(max(x.shape) >= NARROW_LIMIT if name in maps else _is_huge(x) for name, x in arrays.items())
    return Arguments(kinds, (wide, *keys), wide, arrays, maps, values, sizes)
