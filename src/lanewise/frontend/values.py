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

from lanewise.frontend.trace import builder, current, tracing
from lanewise.ir.builder import constant
from lanewise.ir.facts import fits
from lanewise.ir.nodes import Node
from lanewise.ir.source import CompileError
from lanewise.ir.types import BY_HOST_NAME, DType, bool_, f32, f64, i32, i64, u64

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
    """A typed number that each lane holds at run time.

    Loads, arithmetic and conversions such as `lw.f32(1)` give these. Do not call the class.
    """

    __array_ufunc__ = None  # so that NumPy's scalars leave arithmetic to us

    def __init__(self, node: Node, weak: bool = False) -> None:
        self._node = node
        self._weak = weak

    @property
    def dtype(self) -> DType:
        """Its type, or that of each element."""
        return self._node.dtype

    @property
    def length(self) -> int:
        """The number of elements of a vector; 0 for a scalar."""
        return self._node.length

    def view(self, dtype: DType) -> Any:
        """The same bits as another type. A scalar viewed as a narrower type is a vector, low bits first."""
        dtype, bits = as_dtype(dtype), self.dtype.bits * max(self.length, 1)
        if bool_ in (dtype, self.dtype) or bits % dtype.bits or bits % 8:
            raise CompileError(f"cannot view {self!r} as {dtype!r}", "both must fill the same whole number of bytes")
        count = bits // dtype.bits
        return wrap(builder().bitcast(self._node, dtype, count if self.length or count > 1 else 0))

    __add__, __radd__ = _binary(lambda a, b: arithmetic.calculate("add", a, b))
    __sub__, __rsub__ = _binary(lambda a, b: arithmetic.calculate("sub", a, b))
    __mul__, __rmul__ = _binary(lambda a, b: arithmetic.calculate("mul", a, b))
    __truediv__, __rtruediv__ = _binary(lambda a, b: arithmetic.calculate("div", a, b, floating=True))
    __floordiv__, __rfloordiv__ = _binary(lambda a, b: arithmetic.floored("floordiv", a, b))
    __mod__, __rmod__ = _binary(lambda a, b: arithmetic.floored("mod", a, b))
    __divmod__, __rdivmod__ = _binary(lambda a, b: (a // b, a % b))
    __pow__, __rpow__ = _binary(lambda a, b: arithmetic.power(a, b))
    __and__, __rand__ = _binary(lambda a, b: arithmetic.bitwise("and", a, b))
    __or__, __ror__ = _binary(lambda a, b: arithmetic.bitwise("or", a, b))
    __xor__, __rxor__ = _binary(lambda a, b: arithmetic.bitwise("xor", a, b))
    __lshift__, __rlshift__ = _binary(lambda a, b: arithmetic.shift("shl", a, b))
    __rshift__, __rrshift__ = _binary(lambda a, b: arithmetic.shift("shr", a, b))
    __lt__, __gt__ = _binary(lambda a, b: arithmetic.compare("lt", a, b))
    __le__, __ge__ = _binary(lambda a, b: arithmetic.compare("le", a, b))

    def __eq__(self, other: object) -> Any:
        return arithmetic.compare("eq", self, other) if is_numeric(other) else NotImplemented

    def __ne__(self, other: object) -> Any:
        return arithmetic.compare("ne", self, other) if is_numeric(other) else NotImplemented

    def __neg__(self) -> Any:
        return arithmetic.calculate("neg", self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return self if self.dtype.kind == "uint" else arithmetic.calculate("abs", self)

    def __invert__(self) -> Any:
        return arithmetic.bitwise("not", self)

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
        return f"a run-time {self._node.type}"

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
    """An immutable row of numbers in each lane's registers. Arithmetic is elementwise.

    `lw.vector` and `Tensor.load` give these. Do not call the class.
    """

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
        return wrap(builder().take(self._node, picked if isinstance(picked, int) else tuple(picked)), self._weak)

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

    def _elementwise(self, function: Callable[..., Any], items: Sequence[Any]) -> Any:
        """Call `function` on vectors in place of those `items` that are like this one."""
        raise NotImplementedError

    def store(self, view: Any, *, mask: Any = True) -> None:
        raise NotImplementedError


class Fixed:
    """A compile-time object that never changes, and that paths may join with only if it is equal on all."""

    def _mend(self, other: Any) -> str:
        """What to write where they are not."""
        return ""


def elementwise(function: Function) -> Function:
    """Let a function of scalars and vectors take composites too."""

    @functools.wraps(function)
    def wrapper(*items: Any, **options: Any) -> Any:
        for item in items:
            if isinstance(item, Composite):
                return item._elementwise(functools.partial(function, **options), items)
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
    return x._node.known if isinstance(x, Value) else int(x)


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
    return x._weak if isinstance(x, Value) else True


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
        node = constant(x, dtype) if dtype.is_integer else dtype(x)._node
    elif x.dtype is dtype:
        node = x._node
    else:
        if dtype.is_integer and x.dtype.is_integer and not fits(x._node.facts, dtype):
            inside = (x >= dtype.lowest) & (x <= dtype.highest)
            builder().check(inside._node, "overflow", f"{{}} does not fit in {dtype}", x._node)
        node = dtype(x)._node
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


from lanewise.frontend import arithmetic  # noqa: E402  # it needs the names above, and the operators need it
