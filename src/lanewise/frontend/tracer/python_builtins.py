"""Python's built-in functions, and `is`, as they act on run-time values."""

from __future__ import annotations

import builtins
import functools
from collections.abc import Callable, Iterable
from typing import Any

from lanewise.frontend.intrinsics.functions import maximum, minimum
from lanewise.frontend.scalars.text import device_print
from lanewise.frontend.scalars.values import Composite, Value, is_numeric, is_weak, sum_type
from lanewise.frontend.tensors.views import View
from lanewise.frontend.tracer.ranges import Range
from lanewise.ir.source import CompileError
from lanewise.ir.types import bool_


def _extreme(builtin: Callable[..., Any], pairwise: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def function(*items: Any, **options: Any) -> Any:
        candidates = list(items[0]) if len(items) == 1 else items
        if candidates and "key" not in options and all(is_numeric(x) or isinstance(x, Composite) for x in candidates):
            return functools.reduce(pairwise, candidates)
        return builtin(candidates, **options)

    return function


def _sum(items: Iterable[Any], /, start: Any = 0) -> Any:
    """As `Tile.sum`: narrow floats are added in f32 and rounded once, and narrow integers give a 32-bit sum."""
    terms = [start, *items]
    own = [x.dtype for x in terms if isinstance(x, Value | Composite) and x.dtype is not bool_ and x.dtype.bits < 32]
    if not own:
        return sum(terms[1:], start)
    first, *rest = (sum_type(x.dtype)(x) if getattr(x, "dtype", None) in own else x for x in terms)
    total = sum(rest, first)
    is_one_type = all(x.dtype is own[0] for x in terms if isinstance(x, Composite) or not is_weak(x))
    return own[0](total) if own[0].is_float and own[0].bits == 16 and is_one_type else total


def _python_type(x: object) -> type | None:
    """What a run-time value would be if Python ran the kernel, where that is one of its own numbers."""
    if not isinstance(x, Value) or x.length or not (is_weak(x) or x.dtype is bool_):
        return None
    return bool if x.dtype is bool_ else float if x.dtype.is_float else int


def _undecided(x: object, kind: type) -> CompileError:
    return CompileError(
        f"this is {x!r} here, where Python would have a {kind.__name__}, so its class cannot be asked",
        "to tell run-time numbers from compile-time ones, write isinstance(x, lw.Value); otherwise look at x.dtype",
    )


def _isinstance(x: object, classes: Any, /) -> bool:
    found = isinstance(x, classes)
    if not found and (kind := _python_type(x)) and issubclass(kind, classes):
        raise _undecided(x, kind)
    return found


def type_of(function: Callable[[object], object], x: object) -> object:
    """A call of whatever is named `type`."""
    if function is type and (kind := _python_type(x)):
        raise _undecided(x, kind)
    return function(x)


def identical(a: object, b: object) -> Any:
    """`a is b`. Python has one True and one False, so flags are compared by value."""
    if a is b or not (isinstance(a, Value) or isinstance(b, Value)) or not (is_numeric(a) and is_numeric(b)):
        return a is b
    flags = [isinstance(x, bool) or _python_type(x) is bool for x in (a, b)]
    if all(flags):
        return a == b
    if any(flags):
        return False
    raise CompileError("`is` cannot tell whether two numbers are one object at run time", "compare them with ==")


BUILTINS = vars(builtins) | {
    "range": Range,
    "print": device_print,
    "min": _extreme(min, minimum),
    "max": _extreme(max, maximum),
    "sum": _sum,
    "isinstance": _isinstance,
    "len": lambda x: x.shape[0] if isinstance(x, View) and x.ndim else len(x),
}
