"""Moves a tile's registers from and to memory."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any, NamedTuple

import numpy as np

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.scalars.values import Vector, known, lift
from lanewise.frontend.tensors.modes import NoStridesError
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.views import View
from lanewise.ir.facts import alignment
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType
from lanewise.layout import blocked
from lanewise.tiles.distribution import Digit, Distribution, as_mode, coordinates, count, distribution_of
from lanewise.tiles.groups import Group
from lanewise.tiles.tile import fragments
from lanewise.tiles.tmem import moves as tmem_moves
from lanewise.tiles.tmem.tensor_memory import TensorMemory

WIDEST_ACCESS = 16


def coalesced(view: View, threads: int) -> Distribution:
    """Adjacent threads take adjacent runs of up to 16 bytes. It depends on no alignment, which may vary by launch."""
    if not all(isinstance(n, int) and n for n in view.shape) or not view.ndim:
        raise CompileError(
            f"a tile's shape must be known while compiling, and not empty; found {view!r}",
            "take a window with .tile(shape, index)",
        )
    if isinstance(view, TensorMemory):
        return tmem_moves.by_lanes(view, threads)
    strides = [known(mode[0][1]) for mode in view._modes]
    order = sorted(range(view.ndim), key=lambda axis: (strides[axis] not in (1, -1) or view.shape[axis] == 1, -axis))
    return _in_runs(view.shape, view.dtype.itemsize if isinstance(view, Tensor) else 4, order, threads)


def for_shape(shape: tuple[int, ...], dtype: DType, threads: int) -> Distribution:
    """The spread of a tile that is loaded from a row-major view."""
    if not shape:
        raise CompileError("a tile needs at least one axis", "use a scalar")
    order = sorted(range(len(shape)), key=lambda axis: (shape[axis] == 1, -axis))
    spread = _in_runs(shape, dtype.itemsize, order, threads)
    return spread if spread.shape == shape else spread.sliced_to(shape)


def _in_runs(shape: tuple[int, ...], itemsize: int, order: list[int], threads: int) -> Distribution:
    run = WIDEST_ACCESS // itemsize
    while run > 1 and (shape[order[0]] % run or run * threads > math.prod(shape)):
        run //= 2
    return distribution_of(blocked(shape, threads, vector=run, order=tuple(order)), threads, len(shape))


def fitted(spread: Distribution, view: Any) -> Distribution:
    """The spread in the view's shape. Along an axis that the view lacks, or sizes at run time, its own stays."""
    if not isinstance(view, View):
        raise CompileError(f"expected a tensor; found {view!r}")
    spread = spread.of_rank(max(spread.ndim, view.ndim))
    sizes = (None,) * (spread.ndim - view.ndim) + tuple(map(known, view.shape))
    if 0 in sizes:
        raise CompileError(f"a tile cannot be empty; found {view!r}", "take a window with .tile(shape, index)")
    if any(n and n > most for n, most in zip(sizes, spread.extents, strict=True)):
        raise CompileError(
            f"{view!r} is larger than the {spread.extents} that the layout {spread.layout} covers",
            f"take a window with .tile({spread.extents}, index)",
        )
    shape = tuple(n or own for n, own in zip(sizes, spread.shape, strict=True))
    return spread if shape == spread.shape else spread.sliced_to(shape)


def _broadcast(view: Any, spread: Distribution) -> Any:
    sizes = (1,) * (spread.ndim - view.ndim) + view.shape
    if view.ndim < spread.ndim or any(known(n) == 1 < own for n, own in zip(sizes, spread.shape, strict=True)):
        return view.broadcast_to([own if known(n) == 1 else n for n, own in zip(sizes, spread.shape, strict=True)])
    return view


def share(view: Any, spread: Distribution, group: Group) -> Any:
    """The calling thread's elements, in the order of its registers."""
    view = _broadcast(view, spread)
    if spread.shape != spread.extents:
        view._require_within(spread.shape, "the tile")
        view = view.tile(spread.shape, 0)
    values = tuple(as_mode([digit], spread.ndim) for digit in reversed(spread.values or [Digit(1)]))
    return view._share(as_mode(spread.threads, spread.ndim), values, group.rank)


class Piece(NamedTuple):
    view: Any
    values: list[int]  # the registers that go with its elements
    inside: Any = True

    def of(self, operand: Any) -> Any:
        return operand[self.values] if isinstance(operand, Vector) else operand

    def mask(self, mask: Any) -> Any:
        return self.of(mask) if self.inside is True else self.of(mask) & self.inside


def _pieces(view: Any, spread: Distribution, group: Group) -> list[Piece]:
    try:
        return [Piece(share(view, spread, group), list(range(count(spread.values))))]
    except NoStridesError:
        return _runs(_broadcast(view, spread), spread, group)


def _runs(view: Any, spread: Distribution, group: Group) -> list[Piece]:
    """Where a thread's elements have no strides in the view, each run of them gets its address from its coordinates."""
    view._require_within(spread.shape, "the tile")
    adjacent = (d for d in spread.values if d.step == 1 and known(view._modes[d.axis][0][1]) == 1)
    digit = next(adjacent, Digit(1, 0, 1))
    axis = digit.axis or 0
    extents = [known(own[axis][0][0]) or 1 for own in (view._modes, *(limit._modes for limit in view._limits))]
    length = alignment(math.gcd(digit.extent, known(view.shape[axis]) or 1, *extents))
    first = coordinates(spread.threads, group.rank, spread.ndim)
    held = spread.held()
    pieces = []
    runs: dict[tuple[int, ...], list[int]] = {}
    for value in sorted(range(len(held)), key=lambda value: held[value][axis]):
        place = list(held[value])
        place[axis] -= place[axis] % length
        runs.setdefault(tuple(place), []).append(value)
    for start, values in runs.items():
        at = [lift(own + offset) for own, offset in zip(first, start, strict=True)]
        inside = functools.reduce(operator.and_, (i < n for i, n in zip(at, view.shape, strict=True)))
        run = view.at(*(slice(i, i + length) if k == axis else i for k, i in enumerate(at)), None)
        pieces.append(Piece(run.broadcast_to((length, len(values) // length)), values, known(inside) == 1 or inside))
    return pieces


def _matrix_moves(view: View, spread: Distribution, group: Group, mask: Any, storing: bool) -> fragments.Moves | None:
    if mask is not True or group._lanes == 1 or not all(isinstance(n, int) for n in view.shape):
        return None
    try:
        return fragments.plan(view, spread, lambda rows: share(view, rows, group), storing)
    except NoStridesError:
        return None


def load(view: View, spread: Distribution, group: Group, mask: Any, fill: Any) -> Any:
    if isinstance(view, TensorMemory):
        return tmem_moves.load(view, spread, group, mask)
    group._require_active(view=view)
    if moves := _matrix_moves(view, spread, group, mask, storing=False):
        return fragments.load(moves, spread)
    pieces = _pieces(view, spread, group)
    order = np.argsort([value for piece in pieces for value in piece.values]).tolist()
    return vector(piece.view.load(mask=piece.mask(mask), fill=piece.of(fill)) for piece in pieces)[order]


def store(regs: Vector, view: Tensor, spread: Distribution, group: Group, mask: Any) -> None:
    if isinstance(view, TensorMemory):
        tmem_moves.store(regs, view, spread, group, mask)
        return
    group._require_active(view=view)
    first = spread.first_copy(group.rank)
    if moves := _matrix_moves(view, spread, group, mask, storing=True):
        fragments.store(moves, spread, regs, first)
    else:
        for piece in _pieces(view, spread, group):
            piece.view.store(piece.of(regs), mask=piece.mask(mask if first is True else first & mask))
