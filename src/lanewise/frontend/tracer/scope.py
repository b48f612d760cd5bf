"""The names of one call of a kernel or helper, as CPython sees them while it runs the call's expressions."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from types import FunctionType, ModuleType
from typing import Any

from lanewise.frontend.intrinsics.threads import Coordinate
from lanewise.frontend.scalars.values import Composite, Value, coerce
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.trace import builder, current
from lanewise.frontend.tracer.annotations import Declared, conformed
from lanewise.frontend.tracer.carrying import UNBOUND, Conflict, MaybeBound
from lanewise.frontend.tracer.python_builtins import BUILTINS
from lanewise.frontend.tracer.state import Namespace
from lanewise.ir.source import CompileError, Location
from lanewise.ir.types import bool_


def _name_buffers(name: str, holder: Any, depth: int = 2) -> None:
    """Reports call the arrays within a barrier, a pipeline or the like after the author's name for it."""
    if isinstance(holder, Tensor):
        if (op := holder._pointer._node.made_by("allocate")) and not op.attrs["buffer"].name:
            op.attrs["buffer"].name = name
    elif depth and not isinstance(holder, type | ModuleType | FunctionType):
        for field, part in getattr(holder, "__dict__", {}).items():
            _name_buffers(name if field in ("cell", "cells") else f"{name}.{field}", part, depth - 1)


def surroundings(function: FunctionType) -> Callable[[str], Any]:
    """How a function finds the names that are not its own."""
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))

    def find(name: str) -> Any:
        if name not in cells:
            return function.__globals__.get(name, BUILTINS.get(name, UNBOUND))
        try:
            return cells[name].cell_contents
        except ValueError:  # an empty cell
            return UNBOUND

    return find


class Scope(Namespace):
    """The dict itself holds only hooks, so that CPython asks `__missing__` for every one of the author's names."""

    def __init__(self, variables: dict[str, Any], local_names: Collection[str], outer: Callable[[str], Any]) -> None:
        super().__init__()
        self.variables = variables
        self._local_names = local_names
        self._outer = outer
        self._assigned_at: dict[str, Location] = {}
        self.declared: dict[str, Declared] = {}  # the variables that have been annotated

    def find(self, name: str) -> Any:
        if name in self.variables or name in self._local_names:
            return self.variables.get(name, UNBOUND)
        return self._outer(name)

    def peek(self, names: Collection[str]) -> Iterator[Any]:
        return (value for name in names if (value := self.find(name)) is not UNBOUND)

    def __missing__(self, name: str) -> Any:
        value = self.find(name)
        if value is UNBOUND:
            if name in self._local_names:
                raise CompileError(f"{name} is read before it is assigned", "assign it first, ahead of any loop")
            raise CompileError(f"{name} is not defined", "define or import it, or pass it as an argument")
        if isinstance(value, Conflict):
            here = current().locate()
            place = self._assigned_at.get(name, here)
            raise CompileError(f"{value.problem}, and is then read at line {here.line}", value.fix, place)
        if isinstance(value, MaybeBound):
            builder().check(coerce(value.flag, bool_), "uninitialized", f"{name} was not assigned on the path taken")
            return value.value
        return value

    def __setitem__(self, name: str, value: Any) -> None:
        if name in self.declared:
            value = conformed(name, value, self.declared[name])
        self.variables[name] = value
        self._assigned_at[name] = current().statement
        named = value._pointer if isinstance(value, Tensor) else value
        named = named.regs if isinstance(named, Composite) else named
        if isinstance(named, Value) and not isinstance(named, Coordinate) and not named._node.name:
            named._node.name = name
            if op := named._node.made_by("allocate"):
                op.attrs["buffer"].name = name
        elif not isinstance(named, Value):
            _name_buffers(name, value)

    def __delitem__(self, name: str) -> None:
        del self.variables[name]
