"""What an annotation says about a parameter, a variable or a result. It is honoured or refused, and never dropped."""

from __future__ import annotations

import contextlib
import inspect
import numbers
import re
import sys
import typing
from collections.abc import Callable, Sequence
from types import FrameType, FunctionType, UnionType
from typing import Annotated, Any, NamedTuple

import numpy as np

from lanewise.frontend.scalars.values import (
    Composite,
    Value,
    Vector,
    as_dtype,
    coerce,
    common_type,
    is_numeric,
    is_typed,
    length_of,
    lift,
    wrap,
)
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, bool_

Const = Annotated[Any, "known while compiling"]
"""Annotates a kernel's parameter that stays a Python object. Each of its values gets its own code."""
Unaligned = Annotated[Tensor, "of any alignment"]
"""Annotates a kernel's tensor, or a struct's, whose alignment the code should not rely on. It then selects no code."""

# These allow a number, and leave its type to the usual rules.
_ANY_NUMBER = (Any, object, int, float, bool, Value, Vector, numbers.Number, numbers.Real, numbers.Integral)


class Declared(NamedTuple):
    text: str = ""  # the annotation, for messages
    is_const: bool = False
    dtype: DType | None = None  # of a number
    element: DType | None = None  # of a tensor
    is_unaligned: bool = False
    allows_number: bool = True
    allows_array: bool = True
    is_readable: bool = True
    classes: tuple[str, ...] = ("tuple",)  # a tuple must be of a class with one of these names
    items: tuple[Declared, ...] = ()  # of a plain tuple; they repeat if it is longer
    length: int | None = None  # of a plain tuple


NOTHING = Declared()


def declared(annotation: object, evaluate: Callable[[str], object]) -> Declared:
    """`evaluate` gives the value of an annotation that is written as a string."""
    annotation = annotation.__forward_arg__ if isinstance(annotation, typing.ForwardRef) else annotation
    if isinstance(annotation, str):
        try:
            annotation = evaluate(text := annotation)
        except Exception:  # it may name what is imported only for a type checker
            return Declared(text, is_readable=False)
        return declared(annotation, evaluate) if annotation != text else Declared(text, is_readable=False)
    origin = typing.get_origin(annotation)
    parts = typing.get_args(annotation)
    if annotation is Const or (origin is Annotated and annotation == Const):
        return Declared("lw.Const", is_const=True)
    if origin is Annotated and annotation == Unaligned:
        return Declared("lw.Unaligned", is_unaligned=True, allows_number=False, classes=())
    if origin is Annotated:
        return declared(parts[0], evaluate)
    if origin in (typing.Union, UnionType):
        return _either([declared(part, evaluate) for part in parts if part is not type(None)])
    if origin in (Tensor, Vector):
        dtype = as_dtype(parts[0])
        is_tensor = origin is Tensor
        text = f"lw.{origin.__name__}[{dtype}]"
        return Declared(
            text, dtype=None if is_tensor else dtype, element=dtype, allows_number=not is_tensor, classes=()
        )
    with contextlib.suppress(CompileError):
        return Declared(str(dtype := as_dtype(annotation)), dtype=dtype, allows_array=False, classes=())
    is_general = (
        annotation is inspect.Parameter.empty or isinstance(annotation, typing.TypeVar) or origin is typing.Literal
    )
    is_general = is_general or any(annotation is kind for kind in _ANY_NUMBER)
    if is_general:
        return NOTHING
    other = Declared(inspect.formatannotation(annotation), allows_number=False)
    kind = origin or annotation
    if kind in (tuple, Sequence):
        items = tuple(declared(part, evaluate) for part in parts if part is not ...)
        return other._replace(items=items, length=len(parts) if kind is tuple and items and ... not in parts else None)
    return other._replace(classes=(getattr(kind, "__qualname__", ""),))


def _either(options: list[Declared]) -> Declared:
    text = " | ".join(x.text for x in options)
    for_numbers = {x.dtype for x in options if x.allows_number}
    elements = {x.element for x in options if x.allows_array}
    for_tuples = [x for x in options if "tuple" in x.classes]
    if len({x.items for x in for_tuples}) > 1:  # which of them a tuple's numbers should follow is not known
        options = [x._replace(classes=()) if x in for_tuples else x for x in options]
    return Declared(
        text,
        is_const=any(x.is_const for x in options),
        dtype=next(iter(for_numbers)) if len(for_numbers) == 1 else None,
        element=next(iter(elements)) if len(elements) == 1 else None,
        is_unaligned=any(x.is_unaligned for x in options),
        allows_number=len(for_numbers) == 1,
        allows_array=bool(elements),
        is_readable=all(x.is_readable for x in options),
        classes=tuple(name for x in options for name in x.classes),
        items=for_tuples[0].items if for_tuples else (),
        length=for_tuples[0].length if len(for_tuples) == 1 else None,
    )


def _defining_frame(function: FunctionType) -> FrameType | None:
    frame: FrameType | None = sys._getframe()
    while frame and not any(constant is function.__code__ for constant in frame.f_code.co_consts):
        frame = frame.f_back
    return frame


def reading(function: FunctionType) -> Callable[[], dict[str, Declared]]:
    """The means to read a function's annotations. Take it while the function's maker runs, whose names they may use."""
    written = dict(function.__annotations__)
    words = set(re.findall(r"\w+", " ".join(text for text in written.values() if isinstance(text, str))))
    frame = _defining_frame(function) if words and "." in function.__qualname__ else None
    names = {name: value for name, value in frame.f_locals.items() if name in words} if frame else {}

    def read() -> dict[str, Declared]:
        found = {name: declared(x, lambda text: eval(text, function.__globals__, names)) for name, x in written.items()}
        return {name: declaration for name, declaration in found.items() if declaration != NOTHING}

    return read


def require_readable(name: str, declaration: Declared) -> None:
    if not declaration.is_readable:
        raise CompileError(
            f"{name} is annotated {declaration.text}, which cannot be evaluated, so its type is unknown",
            "define or import what the annotation names at run time, or leave it out",
        )


def conformed(name: str, value: object, declaration: Declared) -> object:
    """A value in its annotated type. A Python number takes that type, and a typed one may only be widened."""
    if isinstance(value, Composite) and declaration.dtype:
        return value._elementwise(lambda regs: conformed(name, regs, declaration), [value])
    if isinstance(value, Tensor) and declaration.element not in (None, value.dtype):
        raise CompileError(f"{name} is annotated {declaration.text}, but is {value!r}", "pass a tensor of that type")
    if not is_numeric(value):
        return value
    require_readable(name, declaration)
    if (dtype := declaration.dtype) is None:
        return value
    own = lift(value).dtype if not isinstance(value, float | np.floating) else None
    is_weak_integer = own is not None and own.is_integer and not is_typed(value)
    fits = own is dtype or (dtype is not bool_ and (is_weak_integer or _joins(value, dtype)))
    if not fits:
        fix = f"convert it with lw.{dtype}, or change the annotation"
        raise CompileError(f"{name} is annotated {dtype}, but is {value!r}", fix)
    return wrap(coerce(value, dtype, length_of(value)))


def _joins(value: object, dtype: DType) -> bool:
    """Whether arithmetic with a number of `dtype` would give that type."""
    try:
        return common_type([value, dtype(0)])[0] is dtype
    except CompileError:
        return False
