"""`and`, `or`, `not`, `is`, chained comparisons and conditional expressions on run-time values."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from lanewise.frontend.scalars import text
from lanewise.frontend.scalars.strings import sealed
from lanewise.frontend.scalars.values import Value, Vector, truth
from lanewise.frontend.trace import current
from lanewise.frontend.tracer import mutation, python_builtins
from lanewise.frontend.tracer.bytecode import reads
from lanewise.frontend.tracer.joins import RESULT
from lanewise.ir.source import CompileError

if TYPE_CHECKING:
    from lanewise.frontend.tracer.interpreter import Frame

Later = Callable[[], Any]  # an operand that may be skipped


class Hooks:
    """The meaning of the expressions that `syntax.py` rewrites. Operands that may be skipped arrive as lambdas."""

    as_repr = staticmethod(text.as_repr)
    printable = staticmethod(text.printable)
    sealed = staticmethod(sealed)
    identical = staticmethod(python_builtins.identical)
    type_of = staticmethod(python_builtins.type_of)

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    @staticmethod
    def truth(x: Any) -> Any:
        if isinstance(x, Vector):
            raise CompileError(f"{x!r} is neither true nor false", "test one element, or use &, |, ~ and lw.where")
        return truth(x)

    @staticmethod
    def negate(condition: Any) -> Any:
        return ~condition if isinstance(condition, Value) else not condition

    def bind(self, name: str, value: Any) -> Any:
        self._frame.scope[name] = value
        return value

    def _named_by(self, operands: Sequence[Later]) -> Iterator[Any]:
        for operand in operands:
            paths = reads(operand.__code__).paths
            yield from self._frame.scope.peek([path[0] for path in paths])
            yield from mutation.in_modules(self._frame.scope.find, paths)
            yield from operand.__closure__ or ()  # a comprehension's or a lambda's own variables

    def _branch(self, condition: Any, then: Later, otherwise: Later, operands: Sequence[Later]) -> Any:
        """The value of one of two arms, which between them may evaluate the author's `operands`."""
        if not isinstance(condition, Value):
            return then() if condition else otherwise()
        scope = self._frame.scope

        def arm(evaluate: Later) -> bool:
            value = mutation.watched(current(), lambda: self._named_by(operands), evaluate)
            scope.variables[RESULT] = value
            return True

        self._frame.branch(condition, lambda: arm(then), lambda: arm(otherwise))
        return scope.variables.pop(RESULT)

    def choose(self, condition: Any, then: Later, otherwise: Later) -> Any:
        return self._branch(condition, then, otherwise, (then, otherwise))

    def both(self, first: Any, *rest: Later) -> Any:
        if not rest:
            return first
        return self._branch(self.truth(first), lambda: self.both(rest[0](), *rest[1:]), lambda: first, rest)

    def either(self, first: Any, *rest: Later) -> Any:
        if not rest:
            return first
        return self._branch(self.truth(first), lambda: first, lambda: self.either(rest[0](), *rest[1:]), rest)

    def compare(self, left: Any, *links: tuple[Callable[[Any, Any], Any], Later]) -> Any:
        (test, operand), *rest = links
        right = operand()
        outcome = test(left, right)
        if not rest:
            return outcome
        operands = [later for _, later in rest]
        return self._branch(self.truth(outcome), lambda: self.compare(right, *rest), lambda: outcome, operands)
