"""Indices and slices, whose bounds may be run-time values."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

from lanewise.frontend.scalars.arithmetic import calculate
from lanewise.frontend.scalars.values import Value, Vector, fold_constant, lift, plain
from lanewise.frontend.trace import builder
from lanewise.ir.builder import split_constant, unrefined
from lanewise.ir.nodes import Node
from lanewise.ir.source import CompileError
from lanewise.ir.types import i32, i64


class Picked(NamedTuple):
    start: Any
    length: Any
    step: int
    ends: tuple[Any, ...] = ()  # indices that were not clipped, and must lie inside the axis


def as_index(x: Any) -> Any:
    """A Python integer, or a signed value of at least 32 bits."""
    x = plain(x)
    if isinstance(x, Vector | bool) or not (x.dtype.is_integer if isinstance(x, Value) else isinstance(x, int)):
        fix = "convert it with lw.i32" if isinstance(x, Value | int | float) else ""
        raise CompileError(f"an index must be an integer or a slice; found {x!r}", fix)
    if not isinstance(x, Value) or x.dtype in (i32, i64):
        return x
    return i32(x) if x._node.facts.hi <= i32.highest else i64(x)


def _least(a: Any, b: Any) -> Any:
    return fold_constant(calculate("min", a, b))


def _most(a: Any, b: Any) -> Any:
    return fold_constant(calculate("max", a, b))


def resolve(item: slice, extent: Any) -> Picked:
    step = 1 if item.step is None else operator.index(item.step)
    if step == 0:
        raise CompileError("a slice's step cannot be zero")
    if item.start is None and item.stop is None and step == 1:
        return Picked(0, extent, 1)
    start, stop = (None if x is None else as_index(x) for x in (item.start, item.stop))
    if not any(isinstance(x, Value) for x in (start, stop, extent)):
        picked = range(extent)[start:stop:step]
        return Picked(picked.start if picked else 0, len(picked), step)
    length = _window_length(0 if start is None and step > 0 else start, stop)
    if length is not None and (count := len(range(0, length, step))):
        start = 0 if start is None else start
        return Picked(start, count, step, (start, start + (count - 1) * step)[: 1 + (count > 1)])

    def clip(x: Any, default: Any) -> Any:
        if x is None:
            return default
        if isinstance(x, Value):
            message = "a run-time slice bound cannot be negative; found {}"
            builder().check((x >= 0)._node, "out-of-bounds", message, x._node)
        x = x + extent if isinstance(x, int) and x < 0 else x
        return _most(_least(x, extent - (step < 0)), -(step < 0))

    first, end = (clip(start, 0), clip(stop, extent)) if step > 0 else (clip(start, extent - 1), clip(stop, -1))
    span = _most(end - first if step > 0 else first - end, 0)
    return Picked(first, fold_constant((span + (abs(step) - 1)) // abs(step)), step)


def _window_length(start: Any, stop: Any) -> int | None:
    """`stop - start` where that is a constant and neither counts from the end."""
    if any(x is None or (isinstance(x, int) and x < 0) for x in (start, stop)):
        return None
    (x, i), (y, j) = (_linear(lift(bound)._node) for bound in (start, stop))
    return j - i if x == y else None


def _linear(node: Node) -> tuple[Any, int]:
    """An integer as a run-time term and a constant, seeing through `(i + 1) * 8`."""
    moving, fixed = split_constant(unrefined(node))
    if moving is not None and (op := moving.made_by("mul")) and (factor := op.operands[1].known) is not None:
        term, inner = _linear(op.operands[0])
        return (term, factor), fixed + inner * factor
    return moving and unrefined(moving), fixed
