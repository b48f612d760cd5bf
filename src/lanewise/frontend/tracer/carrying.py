"""What a name holds where run-time paths meet.

`Merger` walks the objects that arrive on each path side by side, through tuples and frozen dataclasses. Where numbers
differ it opens a `Slot`, which becomes a result of the IR's `if` or `block`, or a parameter of its `loop`.
"""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from lanewise.frontend.intrinsics.threads import Coordinate
from lanewise.frontend.scalars.values import (
    TYPED,
    Composite,
    Fixed,
    Origin,
    Value,
    Vector,
    coerce,
    common_length,
    common_type,
    is_numeric,
    is_typed,
    is_weak,
    natural_type,
    plain,
    wrap,
)
from lanewise.frontend.tensors.views import View
from lanewise.frontend.trace import builder
from lanewise.ir.builder import filled
from lanewise.ir.nodes import Facts, Node
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType, bool_, f64

UNBOUND: Any = object()


class MaybeBound(NamedTuple):
    """A name that only some paths have bound. The simulator reports a read where `flag` is false."""

    value: Any
    flag: Any


class Conflict(NamedTuple):
    """A name whose values cannot be joined. That is an error only if it is read."""

    problem: str
    fix: str


@dataclasses.dataclass
class Slot:
    path: str
    value: Value
    sources: Sequence[Any]  # one for each path

    def source(self, position: int) -> Node:
        """What one path passes, converted there."""
        node = self.value._node
        source = self.sources[position]
        return filled(0, node.dtype, node.length) if source is UNBOUND else coerce(source, node.dtype, node.length)


def _describe(x: Any) -> str:
    if isinstance(x, Value):
        return f"a Python {'float' if x.dtype.is_float else 'int'}" if x._weak else x._node.type
    if isinstance(x, tuple):
        return f"a tuple of {len(x)}"
    if isinstance(x, View | Composite):
        return repr(x)
    return f"a Python {type(x).__name__}" if x is not None else "None"


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, Value) and isinstance(b, Value) and Coordinate not in (type(a), type(b)):
        return a._node is b._node and a._origin is b._origin
    comparable = type(a) is type(b) and isinstance(a, int | float | str | bytes | range)
    return a is b or (comparable and repr(a) == repr(b))


def _may_change(x: Any) -> bool:
    """Whether to take it that an item of a tuple changes in the loop. Foreseeing that saves tracing again.

    An integer would lose its range and alignment, so it counts only if it looks like a sum's first value.
    """
    x = x.regs if isinstance(x, Composite) else x
    if type(x) in (Value, Vector):
        return x._node.constant is not None or x.dtype.is_float or x.dtype is bool_
    return isinstance(x, tuple)


def _is_frozen_dataclass(x: Any) -> bool:
    parameters = getattr(type(x), "__dataclass_params__", None)
    return parameters is not None and bool(parameters.frozen)


def _is_python_number(x: Any) -> bool:
    return is_numeric(x) and is_weak(x) and not isinstance(x, Vector)


def _filled_like(tile: Any, number: Any) -> Any:
    """A stand-in for a tile that has `number` everywhere. It emits nothing: each path converts its own number."""
    return _assembled(tile, vars(tile) | {"regs": number})


def _assembled(like: Any, fields: dict[str, Any]) -> Any:
    made = object.__new__(type(like))  # not a copy: that would keep cached properties
    for name, value in fields.items():
        object.__setattr__(made, name, value)
    return made


def _joint_type(items: list[Any]) -> tuple[DType, Origin]:
    """Stricter than arithmetic: nothing that has a type of its own may change it, except that integers widen."""
    has_f64 = any(is_typed(x) and x.dtype is f64 for x in items)
    strong = {f64 if has_f64 and not is_typed(x) else natural_type(x) for x in items if not is_weak(x)}
    loose = {natural_type(x) for x in items if is_weak(x)}
    kinds = {dtype.kind for dtype in strong}
    if len(strong) > 1 and kinds not in ({"int"}, {"uint"}):
        raise CompileError("", "convert so that every path gives one type")
    if "pointer" in kinds:
        return strong.pop(), TYPED
    dtype, origin = common_type(items)
    if bool_ in strong | loose and len(strong | loose) > 1:
        raise CompileError("", "convert so that every path gives one type, as in lw.i32(flag) or `n != 0`")
    if loose and dtype is not bool_ and (dtype.bits < 32 or (strong and dtype.is_float and kinds != {"float"})):
        narrowest = min(strong, key=lambda dtype: dtype.bits)
        raise CompileError("", f"give the number its type: lw.f32(0) to work in 32 bits, or lw.{narrowest}(0)")
    return dtype, origin


class Merger:
    def __init__(self) -> None:
        self.slots: list[Slot] = []

    def signature(self) -> list[Any]:
        """Equal signatures mean that a loop's types have settled."""
        return [(s.path, s.value._node.type, s.value._origin, s.value._node.facts.align) for s in self.slots]

    def variable(self, name: str, arrivals: Sequence[Any], force: bool = False) -> Any:
        """Join one name. `force` opens a slot for a number or a tile even if it is the same on every path."""
        if all(x is UNBOUND for x in arrivals):
            return UNBOUND
        for x in arrivals:
            if isinstance(x, Conflict):
                return x
        kept = len(self.slots)
        try:
            value = self.merge(name, [x.value if isinstance(x, MaybeBound) else x for x in arrivals], force)
        except CompileError as error:
            del self.slots[kept:]
            return Conflict(error.message, error.fix)
        flags = [x.flag if isinstance(x, MaybeBound) else x is not UNBOUND for x in arrivals]
        if all(flag is True for flag in flags):
            return value
        return MaybeBound(value, self.merge(f"{name} is bound", flags))

    def merge(self, path: str, arrivals: Sequence[Any], force: bool = False) -> Any:
        """Join one part of a variable, or raise. `path` names that part, as in "state.count"."""
        present = [plain(x) for x in arrivals if x is not UNBOUND]
        first = present[0]
        alike = all(_same(first, x) for x in present)
        if all(is_numeric(x) for x in present):
            visible = not isinstance(first, Value) or isinstance(first, Coordinate) or builder().sees(first._node)
            return first if alike and visible and not force else self._slot(path, arrivals, present)
        if isinstance(first, Fixed):
            for other in present:
                if other != first:
                    owner = path.rpartition(".")[0] or path
                    problem = f"{owner} has {first} on one run-time path and {other} on another"
                    raise CompileError(problem, first._mend(other))
            return first
        if all(type(x) is type(first) for x in present):
            if isinstance(first, tuple) and all(len(x) == len(first) for x in present):
                return self._items(path, arrivals, first, force)
            if isinstance(first, View):
                return self._view(path, arrivals, present)
            if _is_frozen_dataclass(first):
                return self._fields(path, arrivals, first, force and isinstance(first, Composite))
        if alike:
            return first
        like = next((x for x in present if isinstance(x, Composite)), None)
        if like is not None and {_is_python_number(x) for x in present if not isinstance(x, Composite)} == {True}:
            if like.regs.dtype.bits < 32 and like.regs.dtype is not bool_:
                raise self._mismatch(path, present, "work in 32 bits, as in lw.f32(tile), or start from group.full")
            return self.merge(path, [_filled_like(like, x) if _is_python_number(x) else x for x in arrivals], force)
        fix = (
            "only numbers, tuples of equal length and frozen dataclasses can differ between paths; "
            "keep other changing state in lw.local"
        )
        if like is not None:
            fix = "make it a Python number, or a tile as in group.full(0, lw.f32, layout), on every path"
        raise self._mismatch(path, present, fix)

    def _view(self, path: str, arrivals: Sequence[Any], present: list[Any]) -> Any:
        try:
            return self._fields(path, arrivals, present[0])
        except CompileError:
            fix = (
                "views must agree in memory, type, axes, edges and swizzle; carry an index and cut the view afterwards"
            )
            raise self._mismatch(path, present, fix) from None

    def _items(self, path: str, arrivals: Sequence[Any], first: tuple[Any, ...], force: bool) -> Any:
        items = [
            self.merge(f"{path}[{i}]", [x if x is UNBOUND else x[i] for x in arrivals], force and _may_change(item))
            for i, item in enumerate(first)
        ]
        if all(map(operator.is_, items, first)):
            return first
        return getattr(type(first), "_make", type(first))(items)  # a named tuple has `_make`

    def _fields(self, path: str, arrivals: Sequence[Any], first: Any, force: bool = False) -> Any:
        fields = {
            field.name: self.merge(
                f"{path}.{field.name.lstrip('_')}",
                [x if x is UNBOUND else getattr(x, field.name) for x in arrivals],
                force,
            )
            for field in dataclasses.fields(first)
        }
        if all(value is getattr(first, name) for name, value in fields.items()):
            return first
        return _assembled(first, fields)

    def _slot(self, path: str, arrivals: Sequence[Any], present: list[Any]) -> Value:
        try:
            dtype, origin = _joint_type(present)
            length = common_length(present)
            if any(not is_weak(x) and x.length != length for x in present):
                raise CompileError("", "make it a vector on every path, with lw.vector")
            for x in present:
                if not isinstance(x, Value) and (isinstance(x, int) or dtype.is_float):
                    coerce(x, dtype)  # it must fit
        except CompileError as error:
            raise self._mismatch(path, present, error.fix) from None
        align = min(x._node.facts.align for x in present) if dtype.kind == "pointer" else 1
        value: Value = wrap(Node(dtype, length, Facts(dtype.lowest, dtype.highest, align), path), origin)
        self.slots.append(Slot(path, value, arrivals))
        return value

    @staticmethod
    def _mismatch(path: str, present: list[Any], fix: str) -> CompileError:
        first, *others = dict.fromkeys(map(_describe, present))
        return CompileError(
            f"{path} is {first} on one run-time path and {others[0] if others else 'a different one'} on another", fix
        )
