"""Ranges with run-time bounds, the counter of a `for` loop, and `lw.unroll`."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from typing import Any, NoReturn

from lanewise.frontend.scalars.arithmetic import select
from lanewise.frontend.scalars.text import device_assert
from lanewise.frontend.scalars.values import WEAK, Value, Vector, coerce, common_type, lift, plain, wrap
from lanewise.ir.facts import fits
from lanewise.ir.nodes import Facts, Node
from lanewise.ir.source import CompileError
from lanewise.ir.types import UNSIGNED, DType, i32, i64

MAX_UNROLL = 20_000


@dataclass(frozen=True, eq=False)
class RuntimeRange:
    start: Any
    stop: Any
    step: Any

    def __iter__(self) -> NoReturn:
        raise CompileError(
            "this range has run-time bounds, so it cannot be unrolled", "use it directly in a `for` statement"
        )

    def __reversed__(self) -> RuntimeRange:
        sign = select(self.step > 0, 1, -1)
        last = self.start + (self.stop - self.start - sign) // self.step * self.step
        return RuntimeRange(last, self.start - sign, -self.step)

    def __bool__(self) -> NoReturn:
        raise CompileError("this range has run-time bounds", "compare its bounds instead")


class _RangeType(type):
    def __instancecheck__(cls, instance: object) -> bool:
        return isinstance(instance, range | RuntimeRange)

    def __call__(cls, *bounds: Any) -> Any:
        if not any(isinstance(x, Value) for x in bounds):
            return range(*bounds)
        if len(bounds) > 3 or any(isinstance(x, Vector) or not lift(x).dtype.is_integer for x in bounds):
            raise CompileError(f"range takes one to three integers; found {bounds!r}", "convert with lw.i32")
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        if not isinstance(step, Value) and step == 0:
            raise CompileError("a range's step cannot be zero", "for an endless loop, write `while True`")
        return RuntimeRange(plain(start), plain(stop), plain(step))


class Range(metaclass=_RangeType):
    """What the name `range` means in a kernel."""


def _index_type(bounds: tuple[Any, ...]) -> DType:
    """The first of i32 and i64 that holds all the bounds, whatever their signedness."""
    nodes = [lift(x)._node for x in bounds]
    for dtype in (i32, i64):
        if all(fits(node.facts, dtype) and node.dtype.bits <= dtype.bits for node in nodes):
            return dtype
    return common_type(bounds)[0]


class Counter:
    """The index of a run-time loop. It never wraps: the step that would pass `stop` may land on it instead."""

    def __init__(self, bounds: range | RuntimeRange) -> None:
        given = bounds.start, bounds.stop, bounds.step
        dtype = _index_type(given)
        self.start, self.stop, self.step = (wrap(coerce(x, dtype)) for x in given)
        device_assert(self.step != 0, "a range's step is zero")
        start, stop, step = (x._node.facts for x in (self.start, self.stop, self.step))
        # The range of the index in the body, and of the one after it.
        lo = start.lo if step.lo >= 0 else min(start.lo, stop.lo + 1)
        hi = start.hi if step.hi <= 0 else max(start.lo if step.lo >= 0 else start.hi, stop.hi - 1)
        self.inside = Facts(lo, hi, min(start.align, step.align))
        self.can_wrap = not fits(Facts(lo + min(step.lo, 0), hi + max(step.hi, 0)), dtype)

    def new_index(self) -> Node:
        return Node(self.start.dtype)

    def running(self, index: Node) -> Any:
        return select(self.step >= 0, wrap(index) < self.stop, wrap(index) > self.stop)

    def enter(self, index: Node) -> Any:
        """The index as the body sees it. Only here, past the test, is its range known."""
        index.facts = self.inside
        return wrap(index, WEAK)

    def after(self, index: Node) -> Any:
        if not self.can_wrap:
            return wrap(index) + self.step
        unsigned = UNSIGNED[index.dtype.bits]
        now = unsigned(wrap(index))
        stop = unsigned(self.stop)
        step = unsigned(self.step)
        room = select(self.step >= 0, stop - now > step, now - stop > -step)
        return select(room, index.dtype(now + step), self.stop)


def unroll(*bounds: int) -> tuple[int, ...]:
    """Like `range`, but a `for` over it is unrolled, and its index is a Python integer."""
    indices = range(*map(operator.index, bounds))
    if indices[MAX_UNROLL:]:
        raise CompileError(f"cannot unroll {indices}: the limit is {MAX_UNROLL:,} trips", "use range, a run-time loop")
    return tuple(indices)
