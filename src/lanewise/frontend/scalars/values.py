"""Run-time values: one number, or a fixed-length vector of numbers, in each lane.

A value is *weak* if it stands for a Python number, as a loop index or a carried `0` does. Like a Python number it
takes the type of the other operand; until then it is held as i32, i64 or f32. If a float that nobody gave a type turns
out to need more than f32, as on meeting an f64, the kernel is traced again with all of those held as f64.
"""

from __future__ import annotations

import dis
import enum
import functools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FrameType, GenericAlias
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias, TypeVar, cast, overload

import numpy as np

from lanewise.frontend.scalars.composite import Composite as Composite
from lanewise.frontend.scalars.strings import marked
from lanewise.frontend.trace import builder, current, tracing
from lanewise.ir import dispatch
from lanewise.ir.builder import constant
from lanewise.ir.facts import fits
from lanewise.ir.nodes import Node
from lanewise.ir.source import CompileError
from lanewise.ir.types import BY_HOST_NAME, DType, bool_, f32, f64, i32, i64, u32, u64

if TYPE_CHECKING:
    from lanewise.tiles.tile.core import Tile

Function = TypeVar("Function", bound=Callable[..., Any])
SameValue = TypeVar("SameValue", bound="Value")  # a scalar gives a scalar, and a vector a vector
Like = TypeVar("Like", bound="Value | Tile")  # and a tile a tile


class Origin(enum.Enum):
    """Where a value got its type."""

    TYPED = "from an array, a conversion or an annotation"
    WEAK = "nowhere yet: it stands for a Python number"
    DEFAULT = "a float argument, or a float made from integers: it counts as f32, but is as precise as an f64 needs"


TYPED, WEAK, DEFAULT = Origin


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


class _ScalarOperator(Protocol):
    @overload
    def __call__(self, other: Vector, /) -> Vector: ...
    @overload
    def __call__(self, other: Scalar, /) -> Value: ...


class _Operator(Protocol):
    """A binary operator's method, for type checkers: the result is a vector if either operand is."""

    @overload
    def __get__(self, value: Vector, owner: type[Value] | None = None, /) -> Callable[[Scalar], Vector]: ...
    @overload
    def __get__(self, value: Value, owner: type[Value] | None = None, /) -> _ScalarOperator: ...


def _binary(function: Callable[[Any, Any], Any]) -> tuple[_Operator, _Operator]:
    """An operator's method and its reflection."""

    def forward(self: Value, other: Any) -> Any:
        return function(self, other) if is_numeric(other) else NotImplemented

    def reflected(self: Value, other: Any) -> Any:
        return function(other, self) if is_numeric(other) else NotImplemented

    return cast("tuple[_Operator, _Operator]", (forward, reflected))


def _divmod(a: Any, b: Any) -> tuple[Any, Any]:
    return a // b, a % b


def sum_type(dtype: DType) -> DType:
    """The type in which many numbers of `dtype` are added up."""
    return dtype if dtype.bits >= 32 else f32 if dtype.is_float else u32 if dtype.kind == "uint" else i32


def _refuse_builtin_sum(first: Value, caller: FrameType) -> None:
    """Python's own `sum` starts with `0 + first`, in the middle of a call. It would add up in the narrow type."""
    steps = (step for step in dis.get_instructions(caller.f_code) if step.offset <= caller.f_lasti)
    if "sum" in caller.f_code.co_names and "CALL" in [*steps][-1].opname:
        raise CompileError(
            f"Python's sum would add up in {first.dtype}, which is too narrow for a sum",
            f"decorate this function with @lw.device, or convert the terms with lw.{sum_type(first.dtype)}",
        )


class Value:
    """A typed number that each lane holds at run time.

    Loads, arithmetic and conversions such as `lw.f32(1)` give these. Do not call the class.
    """

    __array_ufunc__ = None  # so that NumPy's scalars leave arithmetic to us

    def __init__(self, node: Node, origin: Origin = TYPED) -> None:
        self._node = node
        self._origin = origin

    @property
    def _weak(self) -> bool:
        return self._origin is WEAK

    @property
    def dtype(self) -> DType:
        """Its type, or that of each element."""
        dtype = self._node.dtype
        return f32 if dtype is f64 and self._origin is not TYPED else dtype  # however it is held

    @property
    def length(self) -> int:
        """The number of elements of a vector; 0 for a scalar."""
        return self._node.length

    @overload
    def view(self: Vector, dtype: DType) -> Vector: ...  # type: ignore[misc]  # self is a subclass
    @overload
    def view(self, dtype: DType) -> Any: ...
    def view(self, dtype: DType) -> Any:
        """The same bits as another type. A scalar viewed as a narrower type is a vector, low bits first."""
        if self.dtype is not self._node.dtype:
            return f32(self).view(dtype)
        dtype = as_dtype(dtype)
        bits = self.dtype.bits * max(self.length, 1)
        if bool_ in (dtype, self.dtype) or bits % dtype.bits or bits % 8:
            raise CompileError(f"cannot view {self!r} as {dtype!r}", "both must fill the same whole number of bytes")
        count = bits // dtype.bits
        return wrap(builder().bitcast(self._node, dtype, count if self.length or count > 1 else 0))

    def __radd__(self, other: Scalar) -> Any:  # Any, so that a type checker accepts `x = 0` and then `x += value`
        if type(other) is int and not other and sum_type(self.dtype) is not self.dtype and self.dtype is not bool_:
            _refuse_builtin_sum(self, sys._getframe(1))
        return dispatch.frontend.calculate("add", other, self) if is_numeric(other) else NotImplemented

    __add__ = _binary(lambda a, b: dispatch.frontend.calculate("add", a, b))[0]
    __sub__, __rsub__ = _binary(lambda a, b: dispatch.frontend.calculate("sub", a, b))
    __mul__, __rmul__ = _binary(lambda a, b: dispatch.frontend.calculate("mul", a, b))
    __truediv__, __rtruediv__ = _binary(lambda a, b: dispatch.frontend.calculate("div", a, b, floating=True))
    __floordiv__, __rfloordiv__ = _binary(lambda a, b: dispatch.frontend.floored("floordiv", a, b))
    __mod__, __rmod__ = _binary(lambda a, b: dispatch.frontend.floored("mod", a, b))
    __pow__, __rpow__ = _binary(lambda a, b: dispatch.frontend.power(a, b))
    __and__, __rand__ = _binary(lambda a, b: dispatch.frontend.bitwise("and", a, b))
    __or__, __ror__ = _binary(lambda a, b: dispatch.frontend.bitwise("or", a, b))
    __xor__, __rxor__ = _binary(lambda a, b: dispatch.frontend.bitwise("xor", a, b))
    __lshift__, __rlshift__ = _binary(lambda a, b: dispatch.frontend.shift("shl", a, b))
    __rshift__, __rrshift__ = _binary(lambda a, b: dispatch.frontend.shift("shr", a, b))
    __lt__, __gt__ = _binary(lambda a, b: dispatch.frontend.compare("lt", a, b))
    __le__, __ge__ = _binary(lambda a, b: dispatch.frontend.compare("le", a, b))
    __eq__ = _binary(lambda a, b: dispatch.frontend.compare("eq", a, b))[0]  # type: ignore[assignment]  # not a bool
    __ne__ = _binary(lambda a, b: dispatch.frontend.compare("ne", a, b))[0]  # type: ignore[assignment]

    def __divmod__(self: SameValue, other: Scalar) -> tuple[SameValue, SameValue]:
        return _divmod(self, other) if is_numeric(other) else NotImplemented

    def __rdivmod__(self: SameValue, other: Scalar) -> tuple[SameValue, SameValue]:
        return _divmod(other, self) if is_numeric(other) else NotImplemented

    def __neg__(self: SameValue) -> SameValue:
        negated: SameValue = dispatch.frontend.calculate("neg", self)
        return negated

    def __pos__(self: SameValue) -> SameValue:
        return self

    def __abs__(self: SameValue) -> SameValue:
        return self if self.dtype.kind == "uint" else dispatch.frontend.calculate("abs", self)

    def __invert__(self: SameValue) -> SameValue:
        inverted: SameValue = dispatch.frontend.bitwise("not", self)
        return inverted

    def __bool__(self) -> bool:  # not NoReturn: a kernel's `if value:` never calls this, and both its branches run
        raise CompileError(
            f"Python cannot tell whether {self!r} is true while compiling",
            "test it with `if`, `and`, `or` or `not` in a kernel or a @lw.device function, or use lw.where",
        )

    def __index__(self) -> NoReturn:
        raise CompileError(
            f"a compile-time integer is needed here; found {self!r}",
            "loop with lw.unroll, annotate the argument as lw.Const, index a lw.local array, use lw.pick(items, i), "
            "or convert with lw.i32",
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
        return marked(self, spec)

    def __str__(self) -> str:
        return format(self)


Scalar: TypeAlias = Value | int | float
"""For annotations in kernels: one number, known while compiling or at run time."""
Integer: TypeAlias = Value | int  # a Scalar that `range`, `<<` and `&` take
Operand: TypeAlias = "Scalar | Tile"  # of an elementwise operation; a vector is a Value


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

    def __iter__(self) -> Iterator[Value]:
        return (self[i] for i in range(self.length))

    @overload
    def __getitem__(self, index: int) -> Value: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int]) -> Vector: ...
    def __getitem__(self, index: int | slice | Sequence[int]) -> Any:
        """An element, or the vector of those that a slice or a list of compile-time indices picks."""
        parts = (index.start, index.stop, index.step) if isinstance(index, slice) else index
        if any(isinstance(i, Value) for i in (parts if isinstance(parts, Sequence) else [parts])):
            raise CompileError(
                "a vector is held in registers, so it takes no run-time index",
                "keep the elements in a lw.local array, or choose among them with lw.where",
            )
        positions = range(self.length)
        try:
            picked: Any = [positions[i] for i in index] if isinstance(index, Sequence) else positions[index]
        except IndexError:
            raise CompileError(f"index {index} is outside a vector of {self.length} elements") from None
        if not isinstance(picked, int) and not picked:
            raise CompileError(f"{index} picks no element of a vector of {self.length}")
        return wrap(builder().take(self._node, picked if isinstance(picked, int) else tuple(picked)), self._origin)

    def __eq__(self, other: Scalar) -> Vector:  # type: ignore[override]  # not a bool
        return super().__eq__(_no_sequence(other))

    def __ne__(self, other: Scalar) -> Vector:  # type: ignore[override]
        return super().__ne__(_no_sequence(other))

    __hash__ = Value.__hash__

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise CompileError("a vector cannot be changed", "make a new one with lw.vector, or use a lw.local array")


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


def wrap(node: Node, origin: Origin = TYPED) -> Any:
    return (Vector if node.length else Value)(node, origin)


def lift(x: Any) -> Value:
    """A Python number as a weak value."""
    if isinstance(x, Value):
        return x
    dtype, origin = common_type([x])
    return Value(constant(plain(x), dtype), origin)


def known(x: Any) -> int | None:
    """The integer that `x` is proven to equal, if any."""
    return x._node.known if isinstance(x, Value) else int(x)


def fold_constant(x: Any) -> Any:
    """A Python integer where the value is proven, or else the value."""
    return x if known(x) is None else known(x)


def natural_type(x: Any) -> DType:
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


def is_typed(x: Any) -> bool:
    return isinstance(x, Value) and x._origin is TYPED


def _wider(a: DType, b: DType) -> DType:
    if a.is_float != b.is_float:
        return a if a.is_float else b
    if a.kind != b.kind:
        raise CompileError(f"{a} and {b} differ in signedness", f"convert one of them, as in lw.{a}(value)")
    if a.bits == b.bits:
        return a if a is b else f32
    return a if a.bits > b.bits else b


def _python_float(items: Iterable[Any]) -> DType:
    """The type that holds a float which has met no type, given the numbers that it is made of."""
    if not tracing():
        return f32
    trace = current()
    for x in items:
        if type(x) is float and x and math.isfinite(x):
            if not 2.0**-126 <= abs(x) <= f32.highest:
                trace.require_doubles()
            elif float(single := np.float32(x)) != x and not single.view(np.uint32) & 0xFFF:
                trace.has_near_tie = True
    return trace.python_float


def common_type(items: Iterable[Any], floating: bool = False) -> tuple[DType, Origin]:
    """The type in which numbers meet, which with `floating` is a float."""
    typed = [(natural_type(x), x) for x in map(plain, items)]
    numbers = [(dtype, x) for dtype, x in typed if dtype is not bool_]
    if not numbers and not floating:
        return bool_, TYPED
    strong = None
    for dtype, x in numbers:
        if not is_weak(x):
            strong = _wider(strong or dtype, dtype)
    if strong is not None and any(dtype.is_float and is_typed(x) for dtype, x in numbers):
        return strong, TYPED
    if floating or any(dtype.is_float for dtype, _ in numbers):
        return _python_float(x for _, x in numbers), WEAK if strong is None else DEFAULT
    if strong is None:
        kinds = {dtype for dtype, _ in numbers}
        if len(kinds) == 1:
            return kinds.pop(), WEAK
        return u64 if u64 in kinds else i64, WEAK
    if any(isinstance(x, Value) and dtype.bits == 64 for dtype, x in numbers):  # an index into a huge array
        return i64 if strong.kind == "int" else u64, TYPED
    return strong, TYPED


def _implicit_number(x: Any, dtype: DType) -> Node:
    if dtype.is_integer:
        if not dtype.holds(x):
            raise CompileError(f"{x} does not fit in {dtype}", f"widen the other operand, or write {dtype.wrap(x)}")
        return constant(x, dtype)
    if dtype.is_float and dtype.highest < abs(x) < math.inf and (dtype.bits < 16 or _is_infinite(dtype(x))):
        fix = "widen the other operand, or for an infinity write math.inf"
        raise CompileError(f"{x} does not fit in {dtype}, whose largest number is {dtype.highest:g}", fix)
    node: Node = dtype(x)._node
    return node


def _is_infinite(x: Value) -> bool:
    assert x._node.constant is not None
    return math.isinf(x._node.constant.item())


def _implicit_value(x: Value, dtype: DType) -> Node:
    converted = dtype(x)
    if x.dtype.is_integer and dtype.is_integer and not fits(x._node.facts, dtype):
        inside = (x >= dtype.lowest) & (x <= dtype.highest)
        builder().check(inside._node, "overflow", f"{{}} does not fit in {dtype}", x._node)
    elif dtype.is_float and dtype.bits >= 16 and not fits(x._node.facts, dtype) and (x.dtype.is_integer or is_weak(x)):
        inside = (abs(f32(converted)) != math.inf) | (abs(x) == math.inf if x.dtype.is_float else False)
        builder().check(inside._node, "overflow", f"{{}} does not fit in {dtype}", x._node)
    node: Node = converted._node
    return node


def coerce(x: Any, dtype: DType, length: int = 0) -> Node:
    """Convert implicitly. An integer must keep its value in an integer type, and no number may become infinite."""
    x = plain(x)
    if not isinstance(x, Value):
        node = _implicit_number(x, dtype)
    else:
        node = x._node if x._node.dtype is dtype else _implicit_value(x, dtype)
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


def truth(x: object) -> Value | bool:
    """Python's truth: a bool, or a run-time bool_."""
    if not isinstance(x, Value):
        return bool(x)
    if x.dtype is bool_:
        return x
    return (f32(x) if x.dtype.bits < (64 if x.dtype.is_float else 8) else x) != 0


def as_flags(x: object, name: str) -> Value | bool:
    """The truth of a number. Python's truth of anything else would mislead: `[False]` is true, and None false."""
    if not is_numeric(x):
        fix = "where it always holds, pass True" if x is None else "gather a lane's flags with lw.vector"
        raise CompileError(f"{name} must be a flag or a vector of flags; found {x!r}", fix)
    return truth(x)
