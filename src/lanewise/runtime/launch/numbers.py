"""An operator's run-time numbers, which a replay hands to its kernels without running the host code again.

The host code gets a stand-in that notes what is done with it, in the terms of `recording`:

    kernel(position + 1)        the replay passes `(a3 + 1)`
    if position < limit:        the replay tests that `(a3 < 4096)` is still true
    range(position)             any other use: the replay tests that `a3` has the same value
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

from lanewise.frontend.scalars.values import Fixed

Number = int | float
_OPERATIONS: dict[str, Callable[[Number, Number], Number]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": operator.truediv,
    "//": operator.floordiv,
    "%": operator.mod,
    "**": operator.pow,
    "<<": operator.lshift,
    ">>": operator.rshift,
    "&": operator.and_,
    "|": operator.or_,
    "^": operator.xor,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
    "==": operator.eq,
    "!=": operator.ne,
}
_COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")
_NEVER_RAISE = ("+", "-", "*", *_COMPARISONS)
_DIVISIONS = ("/", "//", "%")
_LONGEST = 200  # characters of an expression


def _is_literal(x: object) -> bool:
    return type(x) in (int, bool) or (type(x) is float and math.isfinite(x))


def _operation(sign: str, is_reflected: bool = False) -> Callable[[RunTimeNumber, Number], RunTimeNumber | Number]:
    def method(self: RunTimeNumber, other: Number) -> RunTimeNumber | Number:
        if other is None:  # so that `position == None` is false for every value
            return NotImplemented
        return self._combined(sign, other, self) if is_reflected else self._combined(sign, self, other)

    return method


class RunTimeNumber(Fixed):
    """A number's `value` in this call, and its `expression` in any call. `require` is told each test for the replay."""

    def __init__(self, value: Number, expression: str, require: Callable[[str], None]) -> None:
        self.value = value
        self.expression = expression
        self.require = require

    def read(self) -> Number:
        """The value, on which the replay then depends. Its text tells 0.0 from -0.0, and matches a NaN."""
        if isinstance(self.value, float):
            self.require(f"repr({self.expression}) == '{self.value!r}'")
        else:
            self.require(f"{self.expression} == {self.value}")
        return self.value

    def _combined(self, sign: str, *operands: RunTimeNumber | Number) -> RunTimeNumber | Number:
        is_safe = sign in _NEVER_RAISE or (sign in _DIVISIONS and _is_literal(operands[1]))
        is_spelled = all(isinstance(x, RunTimeNumber) or _is_literal(x) for x in operands)
        if not (is_safe and is_spelled) or len(self.expression) > _LONGEST:
            return _OPERATIONS[sign](*(x.read() if isinstance(x, RunTimeNumber) else x for x in operands))
        left, right = (x.expression if isinstance(x, RunTimeNumber) else repr(x) for x in operands)
        value = _OPERATIONS[sign](*(x.value if isinstance(x, RunTimeNumber) else x for x in operands))
        return RunTimeNumber(value, f"({left} {sign} {right})", self.require)

    def __bool__(self) -> bool:
        self.require(self.expression if self.value else f"not {self.expression}")
        return bool(self.value)

    def __neg__(self) -> RunTimeNumber:
        return RunTimeNumber(-self.value, f"(-{self.expression})", self.require)

    def __abs__(self) -> RunTimeNumber:
        return RunTimeNumber(abs(self.value), f"abs({self.expression})", self.require)

    def __index__(self) -> int:
        return operator.index(self.read())  # type: ignore[arg-type]  # a float gets Python's own error

    def __int__(self) -> int:
        return int(self.read())

    def __float__(self) -> float:
        return float(self.read())

    def __round__(self, digits: int | None = None) -> Number:
        return round(self.read(), digits)

    def __hash__(self) -> int:
        return hash(self.read())

    def __format__(self, spec: str) -> str:
        return format(self.read(), spec)

    def __repr__(self) -> str:
        return repr(self.read())

    __add__, __radd__ = _operation("+"), _operation("+", True)
    __sub__, __rsub__ = _operation("-"), _operation("-", True)
    __mul__, __rmul__ = _operation("*"), _operation("*", True)
    __truediv__, __rtruediv__ = _operation("/"), _operation("/", True)
    __floordiv__, __rfloordiv__ = _operation("//"), _operation("//", True)
    __mod__, __rmod__ = _operation("%"), _operation("%", True)
    __pow__, __rpow__ = _operation("**"), _operation("**", True)
    __lshift__, __rlshift__ = _operation("<<"), _operation("<<", True)
    __rshift__, __rrshift__ = _operation(">>"), _operation(">>", True)
    __and__, __rand__ = _operation("&"), _operation("&", True)
    __or__, __ror__ = _operation("|"), _operation("|", True)
    __xor__, __rxor__ = _operation("^"), _operation("^", True)
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_operation, _COMPARISONS)  # type: ignore[assignment]
