"""Views with no memory behind them, whose elements are their own indices."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from lanewise.frontend.intrinsics.functions import vector, where
from lanewise.frontend.scalars.values import Integer, Scalar, lift, wrap
from lanewise.frontend.tensors import modes
from lanewise.frontend.tensors.modes import Modes, Terms
from lanewise.frontend.tensors.runs import Elements, flags_of
from lanewise.frontend.tensors.slices import as_index
from lanewise.frontend.tensors.views import Limit, RunTimeShape, Self, View, as_tuple
from lanewise.ir.source import CompileError


@dataclass(frozen=True, eq=False, repr=False)
class Indices(View):
    """What `lw.indices` gives: it is cut and loaded as a tensor is."""

    _first: Integer = 0

    def _moved(self, terms: Terms, new_modes: Modes, limits: tuple[Limit, ...]) -> Indices:
        return Indices(new_modes, limits, self._first + modes.total(terms))

    def _with_edge(self: Self, axis: int, start: Any, count: int, parent: Any) -> Self:
        return self  # counting goes on past the edge, which is what makes it useful for masks

    def load(self, *, mask: Scalar = True, fill: Scalar = 0) -> Any:
        """All the indices as a row-major vector, with `fill` where `mask` is false; of one place, a scalar."""
        found = self._first
        if self.ndim:
            elements = Elements(self)
            found = vector(modes.total(elements.terms(i)) for i in range(elements.count)) + found
        found = wrap(lift(found)._node)
        return found if mask is True else where(flags_of(self, mask), found, fill)

    def __repr__(self) -> str:
        return f"indices[{modes.shown(self.shape)}]"


def indices(shape: RunTimeShape) -> tuple[Indices, ...]:
    """For each axis, a view of `shape` that holds each element's index along it. Cut them as you cut the data."""
    extents = tuple(map(as_index, as_tuple(shape)))
    if any(isinstance(n, int) and n < 0 for n in extents):
        raise CompileError(f"an extent cannot be negative; found ({modes.shown(extents)})")
    axes = range(len(extents))
    return tuple(Indices(modes.flat(extents, (int(other == axis) for other in axes)), ()) for axis in axes)
