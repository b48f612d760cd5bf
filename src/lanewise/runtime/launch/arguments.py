"""What a launch's arguments mean: which code they select, and the numbers that it is passed."""

from __future__ import annotations

import inspect
import struct
from collections.abc import Callable, Hashable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from lanewise.frontend.tracer.annotations import NOTHING, Declared, reading
from lanewise.frontend.tracer.entry import NARROW_LIMIT, ScalarType
from lanewise.frontend.tracer.keys import constant_key
from lanewise.ir import types
from lanewise.ir.types import DType
from lanewise.runtime.arrays.array import Array, describe, is_array_type
from lanewise.runtime.arrays.tensor_map import MapLayout, TensorMap, opened
from lanewise.runtime.launch.numbers import RunTimeNumber
from lanewise.runtime.launch.structs import Flattened

# The `struct` format of each type that a parameter can have.
FORMATS = {
    types.bool_: "?",
    **{types.SIGNED[bits]: letter for bits, letter in ((8, "b"), (16, "h"), (32, "i"), (64, "q"))},
    **{types.UNSIGNED[bits]: letter for bits, letter in ((8, "B"), (16, "H"), (32, "I"), (64, "Q"))},
    types.f16: "e",
    types.f32: "f",
    types.f64: "d",
}


def named_parameters(function: Callable[..., object]) -> Mapping[str, inspect.Parameter]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    for parameter in parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"{function.__name__} takes {parameter}; its parameters must each have a name")
    return parameters


def _require_passable(name: str, declared: Declared) -> None:
    if declared.dtype not in (None, *FORMATS):
        raise TypeError(f"{name} cannot be {declared.dtype}; take an f32 and convert it")


def declarations(function: FunctionType) -> dict[str, Declared]:
    """What each parameter's annotation says."""
    found = reading(function)()
    for name, declared in found.items():
        _require_passable(f"{function.__name__}'s parameter {name}", declared)
    return {name: found.get(name, NOTHING) for name in named_parameters(function)}


def _no_number(name: str, value: object, declared: Declared) -> TypeError:
    kind = type(value).__name__
    if not declared.allows_array:
        return TypeError(f"{name} is annotated {declared.text}, but is a {kind}")
    if isinstance(value, tuple):
        return TypeError(f"{name} is a {kind}, which may have attributes besides its items; give it `__slots__ = ()`")
    if isinstance(value, list) and any(is_array_type(type(item)) for item in value):
        return TypeError(f"{name} is a {kind} of arrays: pass a tuple")
    return TypeError(f"{name} is a {kind}: pass an array, a number or a tuple of them, or annotate it as lw.Const")


def checked_number(name: str, given: object, declared: Declared) -> tuple[ScalarType, int | float]:
    value = given.item() if isinstance(given, np.generic) else given
    if not isinstance(value, int | float):
        raise _no_number(name, given, declared)
    if not declared.is_readable:
        raise TypeError(
            f"{name} is annotated {declared.text}, which cannot be evaluated; define or import what it names"
        )
    if not declared.allows_number:
        raise TypeError(f"{name} is the number {value}, but is annotated {declared.text}; write a type such as lw.i64")
    _require_passable(name, declared)
    dtype = declared.dtype or (
        types.bool_ if isinstance(value, bool) else types.i32 if isinstance(value, int) else None
    )
    if isinstance(value, float) and dtype and not dtype.is_float:
        raise TypeError(f"{name} is annotated {dtype}, but is the float {value}")
    if not fits(FORMATS[dtype or types.f32], value):
        raise OverflowError(
            f"{name} is {value}, which does not fit in {dtype or types.f32}; annotate it with a wider type"
        )
    return ScalarType(dtype), value


def fits(letter: str, value: float) -> bool:
    """Whether it can be packed in one of the FORMATS."""
    try:
        struct.pack(f"={letter}", value)
    except (struct.error, OverflowError):
        return False
    return True


class Arguments(NamedTuple):
    """Each table is keyed by a parameter's name or, within a struct, by a path such as `args.mask.counts`."""

    kinds: dict[str, Any]  # one of `entry.RUN_TIME_KINDS`, a `StructType`, or a compile-time value
    key: Hashable
    wide: bool
    arrays: dict[str, Array]  # also those behind tensor maps
    maps: dict[str, MapLayout]
    values: dict[str, int | float]  # the addresses and scalars
    sizes: list[int]  # extents and strides, in the order in which `frontend.tracer.entry` declares them


def classify(call: Flattened) -> Arguments:
    kinds: dict[str, Any] = {}
    sizes: list[int] = []
    keys: list[Hashable] = []
    arrays = {}
    maps = {}
    values: dict[str, int | float] = {}
    for name, (value, declared) in call.leaves.items():
        if isinstance(value, RunTimeNumber):
            value = value.read() if declared.is_const else value.value
        if declared.is_const or value is None or (declared.allows_array and isinstance(value, DType)):
            kinds[name] = value
            keys.append(constant_key(value))
            continue
        if declared.allows_array and isinstance(value, TensorMap):
            arrays[name], maps[name] = opened(name, value)
            kinds[name] = maps[name].type
            sizes += arrays[name].shape
        elif declared.allows_array and (array := describe(name, value)):
            arrays[name] = array
            kinds[name] = array._tensor_type.unaligned() if declared.is_unaligned else array._tensor_type
            sizes += array._traits.sizes
        else:
            kinds[name], values[name] = checked_number(name, value, declared)
        if name in arrays:
            values[name] = arrays[name].address
            if declared.element not in (None, arrays[name].dtype):
                raise TypeError(f"{name} is annotated {declared.text}, but is an array of {arrays[name].dtype}")
        keys.append(kinds[name])
    wide = any(max(x.shape) >= NARROW_LIMIT if name in maps else x._traits.is_huge for name, x in arrays.items())
    key = wide, *keys, *call.structs.items()
    return Arguments(kinds | call.structs, key, wide, arrays, maps, values, sizes)
