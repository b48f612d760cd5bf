"""The maths functions. Each takes Python numbers, scalars, vectors and tiles alike."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, overload

from lanewise.frontend.intrinsics import signatures
from lanewise.frontend.scalars.arithmetic import apply, calculate, in_common_type, select
from lanewise.frontend.scalars.elementary import high_half
from lanewise.frontend.scalars.maths import accurate, approximate
from lanewise.frontend.scalars.values import (
    Function,
    Like,
    Operand,
    SameValue,
    Scalar,
    Value,
    Vector,
    as_dtype,
    as_flags,
    coerce,
    common_type,
    elementwise,
    length_of,
    lift,
)
from lanewise.frontend.tensors.views import View
from lanewise.frontend.trace import builder
from lanewise.ir.source import CompileError
from lanewise.ir.types import UNSIGNED, DType, bool_, f32, i64, u64

if TYPE_CHECKING:
    from lanewise.tiles.tile.core import Tile


def vector(items: Iterable[Scalar] | View, dtype: DType | None = None) -> Vector:
    """A per-lane vector of numbers and of the elements of other vectors, or of all of a small tensor's elements."""
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(items, View):
        items = [items.load()]
    parts: list[Scalar] = [items] if isinstance(items, Vector) else list(items)
    if not parts:
        raise CompileError("a vector needs at least one element")
    parts = [dtype(x) for x in parts] if dtype else parts
    dtype, origin = common_type(parts)
    return Vector(builder().concat([coerce(x, dtype, length_of(x)) for x in parts]), origin)


@signatures.ternary
@elementwise
def where(condition: Operand, a: Operand, b: Operand, /) -> Any:
    """`a` where `condition` holds and `b` elsewhere. Both are evaluated."""
    condition = as_flags(condition, "the condition")
    if any(isinstance(x, Value) for x in (condition, a, b)):
        return select(condition, a, b)
    return a if condition else b


def _extreme(kind: str, choose: Callable[..., Any], a: Any, b: Any) -> Any:
    if not isinstance(a, Value) and not isinstance(b, Value):
        return math.nan if a != a or b != b else choose(a, b, key=lambda x: (x, x == 0 and math.copysign(1, x)))
    if common_type((a, b))[0] is bool_:
        return a & b if kind == "min" else a | b
    return calculate(kind, a, b)


@signatures.extreme
@elementwise
def minimum(a: Operand, b: Operand, /) -> Any:
    """The smaller one. NaN wins, and -0.0 is less than 0.0."""
    return _extreme("min", min, a, b)


@signatures.extreme
@elementwise
def maximum(a: Operand, b: Operand, /) -> Any:
    """The larger one. NaN wins, and 0.0 is more than -0.0."""
    return _extreme("max", max, a, b)


@overload
def cdiv(a: int, b: int) -> int: ...
@overload
def cdiv(a: Operand, b: Tile) -> Tile: ...
@overload
def cdiv(a: Like, b: Scalar) -> Like: ...
@overload
def cdiv(a: float, b: SameValue) -> SameValue: ...
@overload
def cdiv(a: float, b: float) -> float: ...  # so that a `lw.Scalar` passes
def cdiv(a: Any, b: Any) -> Any:
    """`a / b` rounded up, for integers with `b > 0`. It works outside kernels too."""
    return a // b + (a % b != 0)


@signatures.ternary
@elementwise
def fma(a: Operand, b: Operand, c: Operand, /) -> Any:
    """`a * b + c` with the product not rounded. 16-bit floats round the sum to f32 first."""
    return calculate("fma", a, b, c, floating=True)


@signatures.binary
@elementwise
def copysign(x: Operand, sign: Operand, /) -> Any:
    """The magnitude of `x` with the sign of `sign`."""
    return calculate("copysign", x, sign, floating=True)


def _classifiable(x: Any) -> Any:
    """Integers and 8-bit floats as f32, which keeps them finite, infinite or NaN."""
    return f32(x) if isinstance(x, Value) and (not x.dtype.is_float or x.dtype.bits < 16) else x


@signatures.unary
@elementwise
def isnan(x: Operand, /) -> Any:
    """Whether `x` is NaN."""
    x = _classifiable(x)
    return x != x


@signatures.unary
@elementwise
def isinf(x: Operand, /) -> Any:
    """Whether `x` is an infinity."""
    return abs(_classifiable(x)) == math.inf


def _to_whole(kind: str, summary: str) -> signatures.Unary:
    @elementwise
    def function(x: Any, /) -> Any:
        return calculate(kind, x) if lift(x).dtype.is_float else x

    return named(function, kind, f"{summary}, in the type of `x`.")


def _count_bits(kind: str, summary: str) -> signatures.Unary:
    @elementwise
    def function(x: Any, /) -> Any:
        if not lift(x).dtype.is_integer:
            raise CompileError(f"lw.{kind} needs an integer; found {x!r}")
        return calculate(kind, x)

    return named(function, kind, summary)


def named(function: Function, name: str, doc: str) -> Function:
    """Give a function that a factory made its public name and docstring."""
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _evaluate(name: str, fast: Callable[..., Any] | None, *arguments: Any) -> Any:
    def compute(*xs: Value) -> Any:
        if fast and xs[0].dtype is f32:
            return fast(*xs)
        return apply(name, *xs) if name in ("sqrt", "div") else accurate(name, *xs)

    return in_common_type(compute, *arguments, floating=True)


def _with_fast_form(name: str, summary: str, form: Callable[[Any], Any] | None = None) -> signatures.FastUnary:
    @elementwise
    def function(x: Any, /, *, fast: bool = False) -> Any:
        return _evaluate(name, (form or (lambda x: approximate(name, x))) if fast else None, x)

    return named(function, name, f"{summary}. `fast=True` uses the special-function unit, except on f64.")


def _accurate_only(name: str, summary: str) -> signatures.Unary:
    @elementwise
    def function(x: Any, /) -> Any:
        return _evaluate(name, None, x)

    return named(function, name, f"{summary}.")


@signatures.fast_binary
@elementwise
def divide(a: Operand, b: Operand, /, *, fast: bool = False) -> Any:
    """`a / b`. `fast=True` multiplies by an approximate reciprocal, except on f64."""
    return _evaluate("div", (lambda a, b: a * approximate("reciprocal", b)) if fast else None, a, b)


@signatures.binary
@elementwise
def atan2(y: Operand, x: Operand, /) -> Any:
    """The angle of the point (x, y), in radians."""
    return _evaluate("atan2", None, y, x)


@overload
def sigmoid(x: Like, /, *, fast: bool = False) -> Like: ...
@overload
def sigmoid(x: float, /, *, fast: bool = False) -> Value: ...
@elementwise
def sigmoid(x: Operand, /, *, fast: bool = False) -> Value | Tile:
    """`1 / (1 + exp(-x))`. `fast=True` uses the special-function unit, except on f64."""

    def compute(x: Value) -> Value:
        if fast and x.dtype is f32:
            return divide(1, exp(-x, fast=True) + 1, fast=True)
        small = exp(-abs(x))  # which cannot overflow, so the lower tail keeps its precision
        return where(x < 0, small, 1) / (small + 1)

    result: Value = in_common_type(compute, x, floating=True)
    return result


@signatures.ternary
def clamp(x: Operand, lowest: Operand, highest: Operand, /) -> Any:
    """`minimum(maximum(x, lowest), highest)`, so NaN wins."""
    return minimum(maximum(x, lowest), highest)


@signatures.unary
@elementwise
def ctz(x: Scalar, /) -> Value:
    """The number of zero bits below the lowest set one."""
    dtype = lift(x).dtype
    if not dtype.is_integer:
        raise CompileError(f"lw.ctz needs an integer; found {x!r}")
    bits = UNSIGNED[dtype.bits](lift(x))
    return dtype(popcount(~bits & bits - 1))


@signatures.binary
@elementwise
def mulhi(a: Scalar, b: Scalar, /) -> Value:
    """The high half of the product of two integers, which is twice as wide as their type."""
    dtype, _ = common_type((a, b))
    if not dtype.is_integer:
        raise CompileError(f"lw.mulhi needs integers; found {a!r} and {b!r}")

    def compute(a: Value, b: Value) -> Value:
        if dtype.bits < 64:
            wide = i64 if dtype.kind == "int" else u64
            return dtype(wide(a) * wide(b) >> dtype.bits)
        unsigned: Value = high_half(u64(a), u64(b))
        return dtype(unsigned - where(a < 0, u64(b), 0) - where(b < 0, u64(a), 0))

    result: Value = in_common_type(compute, a, b)
    return result


floor = _to_whole("floor", "The largest whole number not above `x`")
ceil = _to_whole("ceil", "The smallest whole number not below `x`")
trunc = _to_whole("trunc", "`x` without its fraction")
rint = _to_whole("rint", "The nearest whole number, or of two the even one")
popcount = _count_bits("popcount", "The number of set bits.")
clz = _count_bits("clz", "The number of zero bits above the highest set one.")
sqrt = _with_fast_form("sqrt", "The square root")
rsqrt = _with_fast_form("rsqrt", "One over the square root")
exp = _with_fast_form("exp", "e to the power `x`", lambda x: approximate("exp2", x * math.log2(math.e)))
exp2 = _with_fast_form("exp2", "2 to the power `x`")
log = _with_fast_form("log", "The natural logarithm", lambda x: approximate("log2", x) * math.log(2))
log2 = _with_fast_form("log2", "The logarithm to base 2")
sin = _with_fast_form("sin", "The sine of `x` radians")
cos = _with_fast_form("cos", "The cosine of `x` radians")
tanh = _with_fast_form("tanh", "The hyperbolic tangent")
tan = _accurate_only("tan", "The tangent of `x` radians")
expm1 = _accurate_only("expm1", "`exp(x) - 1`, accurate near 0")
log1p = _accurate_only("log1p", "`log(1 + x)`, accurate near 0")
erf = _accurate_only("erf", "The error function")
