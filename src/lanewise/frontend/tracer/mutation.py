"""Refuses changes to Python objects under run-time control.

Python runs a traced statement once, however often the lanes do. So an object may be changed only in the run-time
region that created it. We note the region in which each object is first seen, and compare the objects that a statement
names before and after it. Anything first seen as a statement's input comes from outside all regions.
"""

from __future__ import annotations

import functools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import TypeVar

from lanewise.frontend.trace import Trace
from lanewise.frontend.tracer.bytecode import Path, reads
from lanewise.frontend.tracer.joins import current_region
from lanewise.frontend.tracer.state import (
    MOST_OBJECTS,
    OPAQUE,
    Namespace,
    State,
    is_fixed,
    is_inert,
    is_same,
    state_of,
    too_many_objects,
)
from lanewise.ir.source import CompileError

T = TypeVar("T")
_FIX = "rebind a number, a tuple or a frozen dataclass, keep the state in lw.local, or loop with lw.unroll"


def _state(x: object) -> State:
    """Filling a cache, or importing a module's parts, changes nothing that code can tell."""
    state = state_of(x)
    for name, value in list(state.attributes.items()):
        is_import = isinstance(x, ModuleType) and (callable(value) or isinstance(value, ModuleType))
        if is_import or isinstance(getattr(type(x), name, None), functools.cached_property):
            del state.attributes[name]
    return state


def in_modules(find: Callable[[str], object], paths: Iterable[Path]) -> Iterator[object]:
    """What paths reach in modules, such as the generator behind `random.random`."""
    for root, *attributes in paths:
        value = find(root)
        for attribute in attributes:
            if not isinstance(value, ModuleType):
                break
            yield (value := vars(value).get(attribute))


def _also_reaches(x: object) -> Iterable[object]:
    """What an object can change without that being part of its own state."""
    if isinstance(x, FunctionType) and not is_fixed(x):
        paths = reads(x.__code__).paths
        names = x.__globals__
        return names.peek([path[0] for path in paths]) if isinstance(names, Namespace) else in_modules(names.get, paths)
    return () if is_fixed(type(x)) else (type(x),)


def _reachable(roots: Iterable[object]) -> Iterator[tuple[object, State]]:
    pending = deque(roots)
    seen: dict[int, object] = {}  # holding them keeps their ids from being reused
    while pending:
        x = pending.popleft()
        if is_inert(x) or id(x) in seen or (isinstance(x, type | ModuleType) and is_fixed(x)):
            continue
        seen[id(x)] = x
        if len(seen) > MOST_OBJECTS:
            raise too_many_objects()
        state = _state(x)
        pending += (*state.held, *state.attributes.values(), *_also_reaches(x))
        yield x, state


def note_births(trace: Trace, roots: Iterable[object]) -> None:
    """Take the objects not seen before to have been made in the current region."""
    region = current_region(trace)
    if trace.checks_mutation and region != (trace.function.body, None):
        for x, _ in _reachable(roots):
            trace.births.setdefault(id(x), (x, region))


def iterators(roots: Iterable[object]) -> list[object]:
    return [x for x, _ in _reachable(roots) if isinstance(x, Iterator)]


def watched(trace: Trace, named: Callable[[], Iterable[object]], action: Callable[[], T]) -> T:
    """Run `action`, which can reach the objects that `named` lists."""
    region = current_region(trace)
    outermost = (trace.function.body, None)
    if region == outermost or not trace.checks_mutation:
        return action()
    before = list(_reachable(named()))
    older = [(x, state) for x, state in before if trace.births.setdefault(id(x), (x, outermost))[1] != region]
    result = action()
    for x, state in older:
        # The guard refuses any other opaque object. Only an iterator can be made in the kernel without its noticing.
        may_have_moved = state.data is OPAQUE and isinstance(x, Iterator) and type(x).__module__ == "itertools"
        if may_have_moved or not is_same(_state(x), state):
            raise CompileError(
                f"this {'may change' if may_have_moved else 'changes'} a Python {type(x).__name__} under run-time "
                "control, but Python runs it just once, while compiling",
                _FIX,
            )
    note_births(trace, named())
    return result
