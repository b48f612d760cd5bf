"""Plans a lane's access to a small view: which elements move together, and under which conditions.

Elements that are adjacent in memory, and provably inside or outside together, form a *run*: one load or store, which
the code generator makes as wide as its alignment allows.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from lanewise.frontend.scalars.values import Value, Vector, as_flags, coerce, known, lift, wrap
from lanewise.frontend.tensors import masks
from lanewise.frontend.tensors.modes import Modes, Terms
from lanewise.frontend.tensors.views import Limit, View
from lanewise.frontend.trace import builder
from lanewise.ir.builder import split_constant
from lanewise.ir.facts import ANY_ALIGNMENT
from lanewise.ir.source import CompileError
from lanewise.ir.types import bool_

MAX_VECTOR = 1024


class Place(NamedTuple):
    """An element's offset: so many of each of the view's run-time strides, and a constant."""

    multiples: tuple[int, ...]
    constant: int


def _table(modes: Modes, weights: Sequence[int]) -> list[int]:
    """For each element in row-major order, the sum of its leaves' indices times their weights."""
    table = [0]
    remaining = iter(weights)
    for mode in modes:
        along = [0]
        for extent, _ in mode:
            weight = next(remaining)
            along = [i * weight + offset for i in range(extent) for offset in along]
        table = [outer + inner for outer in table for inner in along]
    return table


class Elements:
    """The elements of a view, numbered in row-major order."""

    def __init__(self, view: View) -> None:
        if not all(isinstance(n, int) for n in view.shape) or not 0 < view.size <= MAX_VECTOR:
            raise CompileError(
                f"a lane loads or stores from 1 to {MAX_VECTOR} elements at once, a number known while compiling; "
                f"found {view!r}",
                "index single elements, take a slice such as t[i:i + 8], or share it out by t.partition or group.load",
            )
        self.view = view
        self.count = view.size
        strides = [stride for mode in view._modes for _, stride in mode]
        self.strides = list({s._node: s for s in strides if known(s) is None}.values())
        columns = [[int(known(s) is None and s._node is moving._node) for s in strides] for moving in self.strides]
        *multiples, constants = (_table(view._modes, w) for w in (*columns, [known(s) or 0 for s in strides]))
        self.places = [Place(tuple(m[i] for m in multiples), constant) for i, constant in enumerate(constants)]

    def terms(self, element: int) -> Terms:
        multiples, constant = self.places[element]
        return [*zip(multiples, self.strides, strict=True), (constant, 1)]

    def follows(self, element: int, previous: int) -> bool:
        a = self.places[previous]
        b = self.places[element]
        return a.multiples == b.multiples and b.constant == a.constant + 1


class Edge:
    """One limit of a view. Element `i` is inside where `offsets[i] < room`."""

    def __init__(self, limit: Limit) -> None:
        self.room = Value(builder().refined(lift(limit.room)._node))
        self.offsets = _table(limit.modes, [operator.index(stride) for mode in limit.modes for _, stride in mode])
        lo, hi, _ = self.room._node.facts
        moving, fixed = split_constant(self.room._node)
        align = moving.facts.align if moving else ANY_ALIGNMENT
        self.keys: list[Hashable] = [(max(min(i, hi), lo - 1) - fixed) // align for i in self.offsets]

    def flag(self, element: int) -> Any:
        return self.room > self.offsets[element]

    def covers_all(self) -> Any:
        return self.room > max(self.offsets)


class Mask:
    """The author's flags: one, or a vector that broadcasts to the view's shape or has one for each element."""

    def __init__(self, mask: Any, shape: tuple[int, ...]) -> None:
        self.flags = as_flags(mask, "a mask")
        count = math.prod(shape)
        self.which = [0] * count
        self.keys: list[Hashable] = [0] * count
        if isinstance(self.flags, Vector):
            length = self.flags.length
            if length not in (1, *itertools.accumulate(reversed(shape), operator.mul)):
                raise CompileError(
                    f"a mask of {length} flags does not fit the shape {shape}",
                    "give one flag, one for each element, or one for each index of the last axis",
                )
            found = masks.classes(self.flags._node)
            self.which = [i % length for i in range(count)]
            self.keys = [found[i] for i in self.which]

    def flag(self, element: int) -> Any:
        return self.flags[self.which[element]] if isinstance(self.flags, Vector) else self.flags


Condition = Edge | Mask


def flag_of(conditions: Sequence[Condition], element: int) -> Any:
    flags = [flag for condition in conditions if (flag := condition.flag(element)) is not True]
    return functools.reduce(operator.and_, flags) if flags else True


def flags_of(view: View, mask: Any) -> Any:
    """For each element, whether it is inside the view's edge and `mask` holds; of one place, a scalar."""
    conditions: list[Condition] = [Mask(mask, view.shape), *map(Edge, view._limits)]
    flags = [coerce(flag_of(conditions, i), bool_) for i in range(view.size)]
    return wrap(builder().concat(flags) if view.ndim else flags[0])


def plan(views: Sequence[Elements], conditions: Sequence[Condition]) -> tuple[list[list[int]], list[int]]:
    """The runs that are adjacent in all the views. Also, for each element, the one in a run that it repeats."""
    count = views[0].count
    keys = [tuple(condition.keys[i] for condition in conditions) for i in range(count)]
    last = {(*(view.places[i] for view in views), keys[i]): i for i in range(count)}
    same = [last[(*(view.places[i] for view in views), keys[i])] for i in range(count)]
    runs: list[list[int]] = []
    for i in sorted(last.values(), key=views[0].places.__getitem__):
        if runs and keys[i] == keys[runs[-1][-1]] and all(view.follows(i, runs[-1][-1]) for view in views):
            runs[-1].append(i)
        else:
            runs.append([i])
    return runs, same


def ragged(edges: Sequence[Edge], runs: Sequence[Sequence[int]]) -> list[Edge]:
    """The edges that may pass through one of the runs."""
    return [edge for edge in edges if any(len({edge.keys[i] for i in run}) > 1 for run in runs)]
