"""Run-time values: one number, or a fixed-length vector of numbers, in each lane.

A value is *weak* if it stands for a Python number, as a loop index or a carried `0` does. Like a Python number it
takes the type of the other operand; until then it is held as i32, i64 or f32.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import GenericAlias
from typing import Any, NoReturn, TypeVar, cast

import numpy as np

from lanewise.frontend.maths import accurate
from lanewise.frontend.trace import builder, current, tracing
from lanewise.ir.builder import constant
from lanewise.ir.facts import fits
from lanewise.ir.nodes import Node
from lanewise.ir.source import CompileError
from lanewise.ir.types import BY_HOST_NAME, DType, bool_, f32, f64, i32, i64, u32, u64

Function = TypeVar("Function", bound=Callable[..., Any])
FORMAT_MARK = "\ufdd0"  # a noncharacter; see text.py


def plain(x: Any) -> Any:
    """NumPy's scalars count as Python numbers."""
    return x.item() if isinstance(x, np.generic) else x


def is_numeric(x: Any) -> bool:
    return isinstance(x, (Value, int, float, np.generic))


def as_dtype(given: Any) -> DType:
    """One of our types, named as we, NumPy, ml_dtypes or PyTorch name it."""
    if isinstance(given, DType):
        return given
    if isinstance(given, np.dtype):
        name = given.name if given.isnative else ""
    elif isinstance(given, type) and issubclass(given, np.generic):
        name = given.__name__.removesuffix("_")  # NumPy 1 has `bool_`
    else:
        name = str(given).removeprefix("torch.") if type(given).__module__ == "torch" else ""
    if name not in BY_HOST_NAME:
        fix = "the type comes first, and then the shape" if isinstance(given, int | tuple | list) else ""
        raise CompileError(f"expected a type such as lw.f32; found {given!r}", fix)
    return BY_HOST_NAME[name]


def _binary(function: Callable[[Any, Any], Any]) -> tuple[Callable[[Value, Any], Any], Callable[[Value, Any], Any]]:
    def forward(self: Value, other: Any) -> Any:
        return function(self, other) if is_numeric(other) else NotImplemented

    def reflected(self: Value, other: Any) -> Any:
        return function(other, self) if is_numeric(other) else NotImplemented

    return forward, reflected


class Value:
    """A typed number that each lane holds at run time."""

    __array_ufunc__ = None  # so that NumPy's scalars leave arithmetic to us

    def __init__(self, node: Node, weak: bool = False) -> None:
        self.node = node
        self.weak = weak

    @property
    def dtype(self) -> DType:
        return self.node.dtype

    @property
    def length(self) -> int:
        """The number of elements of a vector; 0 for a scalar."""
        return self.node.length

    def view(self, dtype: DType) -> Any:
        """The same bits as another type. A scalar viewed as a narrower type is a vector, low bits first."""
        dtype, bits = as_dtype(dtype), self.dtype.bits * max(self.length, 1)
        if bool_ in (dtype, self.dtype) or bits % dtype.bits or bits % 8:
            raise CompileError(f"cannot view {self!r} as {dtype!r}", "both must fill the same whole number of bytes")
        count = bits // dtype.bits
        return wrap(builder().bitcast(self.node, dtype, count if self.length or count > 1 else 0))

    __add__, __radd__ = _binary(lambda a, b: calculate("add", a, b))
    __sub__, __rsub__ = _binary(lambda a, b: calculate("sub", a, b))
    __mul__, __rmul__ = _binary(lambda a, b: calculate("mul", a, b))
    __truediv__, __rtruediv__ = _binary(lambda a, b: calculate("div", a, b, floating=True))
    __floordiv__, __rfloordiv__ = _binary(lambda a, b: _divide("floordiv", a, b))
    __mod__, __rmod__ = _binary(lambda a, b: _divide("mod", a, b))
    __divmod__, __rdivmod__ = _binary(lambda a, b: (a // b, a % b))
    __pow__, __rpow__ = _binary(lambda a, b: _power(a, b))
    __and__, __rand__ = _binary(lambda a, b: _bitwise("and", a, b))
    __or__, __ror__ = _binary(lambda a, b: _bitwise("or", a, b))
    __xor__, __rxor__ = _binary(lambda a, b: _bitwise("xor", a, b))
    __lshift__, __rlshift__ = _binary(lambda a, b: _shift("shl", a, b))
    __rshift__, __rrshift__ = _binary(lambda a, b: _shift("shr", a, b))
    __lt__, __gt__ = _binary(lambda a, b: _compare("lt", a, b))
    __le__, __ge__ = _binary(lambda a, b: _compare("le", a, b))

    def __eq__(self, other: object) -> Any:
        return _compare("eq", self, other) if is_numeric(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return _compare("ne", self, other) if is_numeric(other) else NotImplemented

    def __neg__(self) -> Any:
        return calculate("neg", self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self if self.dtype.kind == "uint" else calculate("abs", self)

    def __invert__(self) -> Any:
        return _bitwise("not", self)

    def __bool__(self) -> NoReturn:
        raise CompileError(
            f"Python cannot tell whether {self!r} is true while compiling",
            "test it with `if`, `and`, `or` or `not` in a kernel or a @lw.device function, or use lw.where",
        )

    def __index__(self) -> NoReturn:
        raise CompileError(
            f"a compile-time integer is needed here; found {self!r}",
            "loop with lw.unroll, annotate the argument as lw.Const, index a lw.local array, or convert with lw.i32",
        )

    def __float__(self) -> NoReturn:
        raise CompileError(
            f"a compile-time number is needed here; found {self!r}",
            "convert with lw.f32, and use lw.sqrt, lw.exp and so on in place of Python's math",
        )

    def __round__(self, digits: int | None = None) -> NoReturn:
        raise CompileError(f"Python cannot round {self!r}", 'use lw.rint(x), or lw.i32(x, round="nearest")')

    def __hash__(self) -> NoReturn:
        raise CompileError(f"{self!r} cannot be looked up in a set or a dict", "compare it with == instead")

    def __repr__(self) -> str:
        return f"a run-time {self.node.type}"

    def __format__(self, spec: str) -> str:
        if not tracing():
            return repr(self)
        current().formatted.append((self, spec))
        return f"{FORMAT_MARK}{len(current().formatted) - 1}{FORMAT_MARK}"

    def __str__(self) -> str:
        return format(self)


def _no_sequence(x: Any) -> Any:
    """Python would find it unequal to a vector, whatever their elements."""
    if isinstance(x, list | tuple | np.ndarray):
        raise CompileError(f"a vector does not compare with a Python {type(x).__name__}", "convert it with lw.vector")
    return x


class Vector(Value):
    """An immutable row of numbers in each lane's registers. Arithmetic is elementwise."""

    __class_getitem__ = classmethod(GenericAlias)  # type: ignore[var-annotated]  # lw.Vector[lw.f32, 4], for lw.asm

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(self.length))

    def __getitem__(self, index: int | slice | Sequence[int]) -> Any:
        """An element, or the vector of those that a slice or a list of compile-time indices picks."""
        positions = range(self.length)
        try:
            picked: Any = [positions[i] for i in index] if isinstance(index, Sequence) else positions[index]
        except IndexError:
            raise CompileError(f"index {index} is outside a vector of {self.length} elements") from None
        if not isinstance(picked, int) and not picked:
            raise CompileError(f"{index} picks no element of a vector of {self.length}")
        return wrap(builder().take(self.node, picked if isinstance(picked, int) else tuple(picked)), self.weak)

    def __eq__(self, other: object) -> Any:
        return super().__eq__(_no_sequence(other))

    def __ne__(self, other: object) -> Any:
        return super().__ne__(_no_sequence(other))

    __hash__ = Value.__hash__

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise CompileError("a vector cannot be changed", "make a new one with lw.vector, or use a lw.local array")


class Composite:
    """Values held in a vector with more structure, such as a tile. The maths functions see through it."""

    regs: Vector

    def elementwise(self, function: Callable[..., Any], items: Sequence[Any]) -> Any:
        """Call `function` on vectors in place of those `items` that are like this one."""
        raise NotImplementedError

    def store(self, view: Any, mask: Any = True) -> None:
        raise NotImplementedError


class Fixed:
    """A compile-time object that never changes, and that paths may join with only if it is equal on all."""

    def mend(self, other: Any) -> str:
        """What to write where they are not."""
        return ""


def elementwise(function: Function) -> Function:
    """Let a function of scalars and vectors take composites too."""

    @functools.wraps(function)
    def wrapper(*items: Any, **options: Any) -> Any:
        for item in items:
            if isinstance(item, Composite):
                return item.elementwise(functools.partial(function, **options), items)
        return function(*items, **options)

    return cast(Function, wrapper)


def wrap(node: Node, weak: bool = False) -> Any:
    return (Vector if node.length else Value)(node, weak)


def lift(x: Any) -> Value:
    """A Python number as a weak value."""
    if isinstance(x, Value):
        return x
    dtype, weak = common_type([x])
    return Value(constant(plain(x), dtype), weak)


def known(x: Any) -> int | None:
    """The integer that `x` is proven to equal, if any."""
    return x.node.known if isinstance(x, Value) else int(x)


def settle(x: Any) -> Any:
    """A Python integer where the value is proven, or else the value."""
    return x if known(x) is None else known(x)


def _natural_type(x: Any) -> DType:
    if isinstance(x, Value):
        return x.dtype
    if isinstance(x, bool | float):
        return bool_ if isinstance(x, bool) else f32
    if not isinstance(x, int):
        fix = "index it, as in t[i], or load it with lw.vector(t)" if hasattr(x, "strides") else ""
        raise CompileError(f"expected a number; found {x!r}", fix)
    for dtype in (i32, i64, u64):
        if dtype.holds(x):
            return dtype
    raise CompileError(f"{x} does not fit in 64 bits")


def is_weak(x: Any) -> bool:
    return x.weak if isinstance(x, Value) else True


def _wider(a: DType, b: DType) -> DType:
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.kind != b.kind:
        raise CompileError(f"{a} and {b} differ in signedness", f"convert one of them, as in lw.{a}(value)")
    if a.bits == b.bits:
        return a if a is b else f32
    return a if a.bits > b.bits else b


def common_type(items: Iterable[Any]) -> tuple[DType, bool]:
    """The type in which numbers meet, and whether it is still weak."""
    typed = [(_natural_type(x), x) for x in map(plain, items)]
    numbers = [(dtype, x) for dtype, x in typed if dtype is not bool_]
    if not numbers:
        return bool_, False
    strong = None
    for dtype, x in numbers:
        if not is_weak(x):
            strong = _wider(strong or dtype, dtype)
    if strong is not None and strong.is_float:
        return strong, False
    if any(dtype.is_float for dtype, _ in numbers):
        return f32, strong is None
    if strong is None:
        kinds = {dtype for dtype, _ in numbers}
        if len(kinds) == 1:
            return kinds.pop(), True
        return u64 if u64 in kinds else i64, True
    if any(isinstance(x, Value) and dtype.bits == 64 for dtype, x in numbers):  # an index into a huge array
        return i64 if strong.kind == "int" else u64, False
    return strong, False


def coerce(x: Any, dtype: DType, length: int = 0) -> Node:
    """Convert implicitly. An integer must keep its value."""
    x = plain(x)
    if not isinstance(x, Value):
        if dtype.is_integer and not dtype.holds(x):
            raise CompileError(f"{x} does not fit in {dtype}", f"widen the other operand, or write {dtype.wrap(x)}")
        node = constant(x, dtype) if dtype.is_integer else dtype(x).node
    elif x.dtype is dtype:
        node = x.node
    else:
        if dtype.is_integer and x.dtype.is_integer and not fits(x.node.facts, dtype):
            inside = (x >= dtype.lowest) & (x <= dtype.highest)
            builder().check(inside.node, "overflow", f"{{}} does not fit in {dtype}", x.node)
        node = dtype(x).node
    if node.length and node.length != length:
        raise CompileError(f"expected {f'a vector of {length}' if length else 'a scalar'}; found {x!r}")
    return builder().splat(node, length) if length else node


def length_of(x: Any) -> int:
    return x.length if isinstance(x, Value) else 0


def common_length(items: Iterable[Any]) -> int:
    lengths = {x.length for x in items if isinstance(x, Vector)}
    if len(lengths) > 1:
        raise CompileError(f"vectors of {' and '.join(map(str, sorted(lengths)))} elements do not combine")
    return lengths.pop() if lengths else 0


def _working_type(dtype: DType) -> DType:
    if dtype.is_float and dtype.bits < 16:
        raise CompileError(f"{dtype} is for storage and has no arithmetic", "convert it first, as in lw.f32(value)")
    return f32 if dtype.is_float and dtype.bits == 16 else dtype


def in_common_type(function: Callable[..., Any], *items: Any, floating: bool = False) -> Any:
    """Call `function` on `items` brought to one type and length. 16-bit floats go through f32 and round once."""
    dtype, weak = common_type(items)
    if dtype is bool_:
        dtype, weak = i32, True
    if floating and not dtype.is_float:
        dtype = f32
    working, length = _working_type(dtype), common_length(items)
    if working is not dtype:
        items = tuple(wrap(coerce(x, dtype, length_of(x))) for x in items)
    result = function(*(wrap(coerce(x, working, length)) for x in items))
    return result if result.dtype is bool_ else wrap(coerce(result, dtype, length), weak)


def apply(kind: str, *operands: Value) -> Any:
    return wrap(builder().apply(kind, *(x.node for x in operands)))


def _on_indices(kind: str, a: Any, b: Any) -> Any:
    """A short way for i32 scalars and Python integers that fit, which most of tracing is spent on. Else None."""
    nodes, weak = [], True
    for x in (a, b):
        if type(x) is int and i32.lowest <= x <= i32.highest:
            nodes.append(constant(x, i32))
        elif type(x) is Value and x.node.dtype is i32:
            nodes.append(x.node)
            weak &= x.weak
        else:
            return None
    node = builder().apply(kind, *nodes)
    return Value(node, weak and node.dtype is i32)


def calculate(kind: str, *items: Any, floating: bool = False) -> Any:
    if len(items) == 2 and not floating and (found := _on_indices(kind, *items)) is not None:
        return found
    return in_common_type(lambda *operands: apply(kind, *operands), *items, floating=floating)


def truth(x: Any) -> Any:
    """Python's truth: a bool, or a run-time bool_."""
    if not isinstance(x, Value):
        return bool(x)
    if x.dtype is bool_:
        return x
    return (f32(x) if x.dtype.is_float and x.dtype is not f64 else x) != 0


def as_flags(x: Any, name: str) -> Any:
    """The truth of a number. Python's truth of anything else would mislead: `[False]` is true, and None false."""
    if not is_numeric(x):
        fix = "where it always holds, pass True" if x is None else "gather a lane's flags with lw.vector"
        raise CompileError(f"{name} must be a flag or a vector of flags; found {x!r}", fix)
    return truth(x)


def select(condition: Any, a: Any, b: Any) -> Any:
    (dtype, weak), length = common_type((a, b)), common_length((condition, a, b))
    nodes = coerce(truth(condition), bool_, length), coerce(a, dtype, length), coerce(b, dtype, length)
    return wrap(builder().apply("select", *nodes), weak)


def _compare(kind: str, a: Any, b: Any) -> Any:
    """Weak integers are compared by their true value, even where the other operand's type could not hold it."""
    if (found := _on_indices(kind, a, b)) is not None:
        return found
    a, b = plain(a), plain(b)
    dtype, _ = common_type((a, b))
    if not dtype.is_integer or all(_fits(x, dtype) for x in (a, b)):
        return calculate(kind, a, b)
    for wide in (i32, i64):
        if _fits(a, wide) and _fits(b, wide):
            return calculate(kind, wide(a), wide(b))
    # One is beyond i64. Where the other is negative that decides, and elsewhere both fit in u64.
    a_is_negative, b_is_negative = (lift(x) < 0 if _fits(x, i64) else False for x in (a, b))
    by_sign = {"eq": False, "ne": True}.get(kind, a_is_negative)
    return select(a_is_negative | b_is_negative, by_sign, calculate(kind, u64(a), u64(b)))


def _fits(x: Any, dtype: DType) -> bool:
    return fits(x.node.facts, dtype) if isinstance(x, Value) else dtype.holds(x)


def _require_integers(kind: str, dtype: DType) -> None:
    if dtype.is_float:
        raise CompileError(f"bitwise `{kind}` needs integers; found {dtype}", "reinterpret with .view(lw.u32)")


def _bitwise(kind: str, *items: Any) -> Any:
    if len(items) == 2 and (found := _on_indices(kind, *items)) is not None:
        return found
    (dtype, weak), length = common_type(items), common_length(items)
    _require_integers(kind, dtype)
    if dtype.is_integer:  # a mask such as 0x80000000, or its complement, suits either signedness
        items = tuple(
            dtype.wrap(x) if isinstance(x, int) and x >> dtype.bits in (0, -1) else x for x in map(plain, items)
        )
    return wrap(builder().apply(kind, *(coerce(x, dtype, length) for x in items)), weak)


def _shift(kind: str, a: Any, count: Any) -> Any:
    if not isinstance(count, Value) and count < 0:
        raise CompileError(f"the shift count {count} is negative")
    count = lift(count)
    _require_integers(kind, count.dtype)
    own_type = not is_weak(a) and a.dtype is not bool_
    dtype, weak = common_type([a] if own_type else [a, count, 0])
    _require_integers(kind, dtype)
    length = common_length((a, count))
    count = u32(u64(count), saturate=True) if count.dtype.bits == 64 else u32(count)
    return wrap(builder().apply(kind, coerce(a, dtype, length), coerce(count, u32, length)), weak)


def _divide(kind: str, a: Any, b: Any) -> Any:
    """`//` or `%`. Floats take the steps that CPython takes, and so get its results."""

    def floats(a: Any, b: Any) -> Any:
        zero = wrap(coerce(0, a.dtype, a.length))
        remainder = apply("fmod", a, b)
        adjust = (remainder != 0) & ((b < 0) != (remainder < 0))
        if kind == "mod":
            return select(remainder == 0, apply("copysign", zero, b), select(adjust, remainder + b, remainder))
        quotient = (a - remainder) / b - adjust  # a whole number, but for rounding
        whole = apply("floor", quotient)
        whole = select(quotient == 0, apply("copysign", zero, a / b), whole + (quotient - whole > 0.5))
        return select(b == 0, a / b, whole)

    if (found := _on_indices(kind, a, b)) is not None:
        return found
    return in_common_type(lambda a, b: floats(a, b) if a.dtype.is_float else apply(kind, a, b), a, b)


def _power(base: Any, exponent: Any) -> Any:
    def repeated(x: Any, n: int) -> Any:
        if n < 2:
            return x if n else wrap(coerce(1, x.dtype, x.length))
        half = repeated(x, n // 2)
        return half * half * x if n % 2 else half * half

    exponent, is_float = plain(exponent), common_type((base, exponent))[0].is_float
    if isinstance(exponent, int) and 0 <= exponent <= (4 if is_float else 64):
        return in_common_type(lambda x: repeated(x, exponent), base)
    if not is_float:
        raise CompileError(
            f"an integer's power needs a compile-time exponent from 0 to 64; found {exponent!r}",
            "convert the base with lw.f32, or write 1 << n for a power of two",
        )
    return in_common_type(lambda x, y: accurate("pow", x, y), base, exponent)
