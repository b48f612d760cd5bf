"""What a launch's arguments mean: which code they select, and the numbers that it is passed."""

from __future__ import annotations

import dataclasses
import enum
import inspect
import struct
import sys
from collections.abc import Hashable, Mapping
from types import FunctionType
from typing import Annotated, Any, NamedTuple

import numpy as np

from lanewise.frontend.entry import NARROW_LIMIT, ScalarType, TensorType
from lanewise.ir import types
from lanewise.ir.types import DType
from lanewise.runtime.arrays import Array, describe
from lanewise.runtime.tensor_map import MapLayout, TensorMap, opened

Const = Annotated[Any, "known while compiling"]
"""Annotates a kernel's parameter that stays a Python object. Each of its values gets its own code."""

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


class _Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.value is self.value


def constant_key(value: Any) -> Hashable:
    """Equal keys compile alike: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    kind: Any = type(value)
    if kind is int or value is None:
        return value  # type: ignore[no-any-return]
    if kind is bool or kind is str:
        return kind, value
    if isinstance(value, float):
        return kind, struct.pack("d", value)
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, tuple | list | set | frozenset):
        return kind, *map(constant_key, value)
    if isinstance(value, dict):
        return kind, *map(constant_key, value.items())
    if hasattr(kind, "__dataclass_params__") and kind.__dataclass_params__.eq:
        return kind, *(constant_key(getattr(value, field.name)) for field in dataclasses.fields(value))
    return (kind, repr(value)) if kind in (range, bytes, complex) else _Identity(value)


def is_settled(key: Hashable) -> bool:
    """Whether the values behind a key cannot change while it stays the same."""
    if isinstance(key, tuple):
        return all(map(is_settled, key))
    fixed = DType, np.dtype, getattr(sys.modules.get("torch"), "dtype", DType), enum.Enum, type, FunctionType
    return not isinstance(key, _Identity) or isinstance(key.value, fixed)


def named_parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    parameters = inspect.signature(function, follow_wrapped=False).parameters
    for parameter in parameters.values():
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            raise TypeError(f"{function.__name__} takes {parameter}; its parameters must each have a name")
    return parameters


def roles(function: Any) -> dict[str, Any]:
    """For each parameter: Const, the DType that it is annotated with, or None."""
    found = {}
    for name, parameter in named_parameters(function).items():
        role = parameter.annotation
        if isinstance(role, str):
            try:
                role = eval(role, function.__globals__)
            except (NameError, AttributeError):  # it names something local to an enclosing function
                last = role.rpartition(".")[2]
                role = Const if last == "Const" else next((d for d in types.NUMBERS if d.name == last), None)
        if isinstance(role, DType) and role not in FORMATS:
            raise TypeError(f"{function.__name__}'s parameter {name} cannot be {role}; take an f32 and convert it")
        found[name] = role if role is Const or isinstance(role, DType) else None
    return found


def _scalar(name: str, value: Any, declared: DType | None) -> tuple[DType, Any]:
    value = value.item() if isinstance(value, np.generic) else value
    if not isinstance(value, int | float):
        if declared:
            raise TypeError(f"{name} is annotated {declared}, but is a {type(value).__name__}")
        raise TypeError(f"{name} is a {type(value).__name__}: pass an array or a number, or annotate it as lw.Const")
    dtype = declared or (types.bool_ if isinstance(value, bool) else types.i32 if isinstance(value, int) else types.f32)
    if isinstance(value, float) and not dtype.is_float:
        raise TypeError(f"{name} is annotated {dtype}, but is the float {value}")
    try:
        struct.pack(f"={FORMATS[dtype]}", value)
    except (struct.error, OverflowError):
        raise OverflowError(
            f"{name} is {value}, which does not fit in {dtype}; annotate it with a wider type"
        ) from None
    return dtype, value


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


def classify(declared: Mapping[str, Any], given: tuple[Any, ...]) -> Arguments:
    kinds: dict[str, Any] = {}
    sizes: list[int] = []
    keys, arrays, maps, values = [], {}, {}, {}
    for (name, role), value in zip(declared.items(), given, strict=True):
        if role is Const or value is None or (role is None and isinstance(value, DType)):
            kinds[name] = value
            keys.append(constant_key(value))
            continue
        if role is None and isinstance(value, TensorMap):
            arrays[name], maps[name] = opened(name, value)
            kinds[name], values[name] = maps[name].type, arrays[name].address
            sizes += arrays[name].shape
        elif role is None and (array := describe(name, value)):
            kinds[name], arrays[name], values[name] = _tensor_type(array), array, array.address
            sizes += [*array.shape, *(stride for stride in array.strides if stride != 1)]
        else:
            dtype, values[name] = _scalar(name, value, role)
            kinds[name] = ScalarType(dtype)
        keys.append(kinds[name])
    wide = any(max(x.shape) >= NARROW_LIMIT if name in maps else _is_huge(x) for name, x in arrays.items())
    return Arguments(kinds, (wide, *keys), wide, arrays, maps, values, sizes)
