"""Moves a tile's registers from and to memory."""

from __future__ import annotations

import functools
import math
import operator
from typing import Generic, TypeVar

import numpy as np

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.scalars.values import Scalar, Value, Vector, known, lift
from lanewise.frontend.tensors.modes import NoStridesError
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.views import Index, View
from lanewise.frontend.trace import current
from lanewise.ir.facts import alignment
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType
from lanewise.layout import blocked
from lanewise.tiles.distribution import Digit, Distribution, as_mode, coordinates, count, distribution_of
from lanewise.tiles.groups import Group
from lanewise.tiles.tile import fragments, prefetching, realignment
from lanewise.tiles.tmem import moves as tmem_moves
from lanewise.tiles.tmem.tensor_memory import TensorMemory

AnyView = TypeVar("AnyView", bound=View)

WIDEST_ACCESS = 16


def coalesced(view: View, threads: int) -> Distribution:
    """Adjacent threads take adjacent runs of up to 16 bytes. It depends on no alignment, which may vary by launch."""
    shape = view.shape
    if not shape or not all(isinstance(size, int) and size for size in shape):
        raise CompileError(
            f"a tile's shape must be known while compiling, and not empty; found {view!r}",
            "take a window with .tile(shape, index)",
        )
    if isinstance(view, TensorMemory):
        return tmem_moves.by_lanes(view, threads)
    adjacent_axes = [axis for axis in range(view.ndim) if _inner_stride(view, axis) in (1, -1) and shape[axis] > 1]
    itemsize = view.dtype.itemsize if isinstance(view, Tensor) else 4
    return _vectorised(shape, itemsize, adjacent_axes, threads)


def for_shape(shape: tuple[int, ...], dtype: DType, threads: int) -> Distribution:
    """The distribution of a tile that is loaded from a row-major view."""
    if not shape:
        raise CompileError("a tile needs at least one axis", "use a scalar")
    long_axes = [axis for axis, size in enumerate(shape) if size > 1]
    distribution = _vectorised(shape, dtype.itemsize, long_axes, threads)
    return distribution if distribution.shape == shape else distribution.sliced_to(shape)


def _inner_stride(view: View, axis: int) -> int | None:
    _, stride = view._modes[axis][0]
    return known(stride)


def _vectorised(shape: tuple[int, ...], itemsize: int, fast_axes: list[int], threads: int) -> Distribution:
    """A blocked layout with the widest vectors that leave no thread idle. Of `fast_axes`, the last is the fastest."""
    slow_axes = [axis for axis in range(len(shape)) if axis not in fast_axes]
    order = (*reversed(fast_axes), *reversed(slow_axes))
    width = WIDEST_ACCESS // itemsize
    while width > 1 and (shape[order[0]] % width or width * threads > math.prod(shape)):
        width //= 2
    layout = blocked(shape, threads, vector=width, order=order)
    return distribution_of(layout, threads, len(shape))


def fitted(distribution: Distribution, view: View) -> Distribution:
    """The distribution in the view's shape. Along an axis that the view lacks, or sizes at run time, its own stays."""
    distribution = distribution.of_rank(max(distribution.ndim, view.ndim))
    extents = distribution.extents
    missing_axes = (None,) * (distribution.ndim - view.ndim)
    sizes = (*missing_axes, *map(known, view.shape))
    if 0 in sizes:
        raise CompileError(f"a tile cannot be empty; found {view!r}", "take a window with .tile(shape, index)")
    if any(size and size > extent for size, extent in zip(sizes, extents, strict=True)):
        raise CompileError(
            f"{view!r} is larger than the {extents} that the layout {distribution.layout} covers",
            f"take a window with .tile({extents}, index)",
        )
    shape = tuple(size or own for size, own in zip(sizes, distribution.shape, strict=True))
    return distribution if shape == distribution.shape else distribution.sliced_to(shape)


def _broadcast(view: AnyView, distribution: Distribution) -> AnyView:
    missing_axes = (1,) * (distribution.ndim - view.ndim)
    pairs = list(zip(missing_axes + view.shape, distribution.shape, strict=True))
    stretches = any(known(size) == 1 and wanted > 1 for size, wanted in pairs)
    if not missing_axes and not stretches:
        return view
    return view.broadcast_to([wanted if known(size) == 1 else size for size, wanted in pairs])


def share(view: AnyView, distribution: Distribution, group: Group) -> AnyView:
    """The calling thread's elements, in the order of its registers."""
    view = _broadcast(view, distribution)
    if distribution.shape != distribution.extents:
        view._require_within(distribution.shape, "the tile")
        view = view.tile(distribution.shape, 0)
    ndim = distribution.ndim
    slowest_first = reversed(distribution.values or [Digit(1)])
    value_modes = tuple(as_mode([digit], ndim) for digit in slowest_first)
    return view._share(as_mode(distribution.threads, ndim), value_modes, group.rank)


class Piece(Generic[AnyView]):
    """A part of a thread's share that one view covers."""

    def __init__(self, view: AnyView, registers: list[int], inside: Value | bool = True) -> None:
        self.view = view
        self.registers = registers  # those that go with its elements
        self.inside = inside

    def of(self, operand: Scalar) -> Scalar:
        return operand[self.registers] if isinstance(operand, Vector) else operand

    def mask(self, mask: Value | bool) -> Value | bool:
        own = mask[self.registers] if isinstance(mask, Vector) else mask
        return own if self.inside is True else own & self.inside


def _pieces(view: AnyView, distribution: Distribution, group: Group) -> list[Piece[AnyView]]:
    try:
        all_registers = list(range(count(distribution.values)))
        return [Piece(share(view, distribution, group), all_registers)]
    except NoStridesError:
        return _runs(_broadcast(view, distribution), distribution, group)


def _longest_run(view: View, distribution: Distribution) -> tuple[int, int]:
    """The axis and the length of the runs of a thread's elements that are adjacent in memory."""
    for digit in distribution.values:
        if digit.axis is not None and digit.step == 1 and _inner_stride(view, digit.axis) == 1:
            axis = digit.axis
            break
    else:
        return 0, 1
    # A run must not cross from one piece of the axis to the next, in the view or in any of its edges.
    layouts = (view._modes, *(limit.modes for limit in view._limits))
    piece_sizes = [known(modes[axis][0][0]) or 1 for modes in layouts]
    size = known(view.shape[axis]) or 1
    return axis, alignment(math.gcd(digit.extent, size, *piece_sizes))


def _runs(view: AnyView, distribution: Distribution, group: Group) -> list[Piece[AnyView]]:
    """Where a thread's elements have no strides in the view, each run of them gets its address from its coordinates."""
    view._require_within(distribution.shape, "the tile")
    axis, length = _longest_run(view, distribution)
    first = coordinates(distribution.threads, group.rank, distribution.ndim)
    held = distribution.held()

    registers_by_run: dict[tuple[int, ...], list[int]] = {}
    for register in sorted(range(len(held)), key=lambda register: held[register][axis]):
        run_start = list(held[register])
        run_start[axis] -= run_start[axis] % length
        registers_by_run.setdefault(tuple(run_start), []).append(register)

    pieces = []
    for offsets, registers in registers_by_run.items():
        start = [lift(own + offset) for own, offset in zip(first, offsets, strict=True)]
        in_bounds = (i < size for i, size in zip(start, view.shape, strict=True))
        inside = functools.reduce(operator.and_, in_bounds)
        index: list[Index] = list(start)
        index[axis] = slice(start[axis], start[axis] + length)
        copies = len(registers) // length
        run = view.at(*index, None).broadcast_to((length, copies))
        pieces.append(Piece(run, registers, True if known(inside) == 1 else inside))
    return pieces


def _matrix_moves(
    view: View, distribution: Distribution, group: Group, mask: Value | bool, storing: bool
) -> fragments.Moves | None:
    if not isinstance(view, Tensor) or mask is not True or group._lanes == 1:
        return None
    if not all(isinstance(size, int) for size in view.shape):
        return None
    try:
        return fragments.plan(view, distribution, lambda rows: share(view, rows, group), storing)
    except NoStridesError:
        return None


def _global_share(pieces: list[Piece[AnyView]], mask: Value | bool) -> Tensor | None:
    """The thread's share, if it is one unmasked view of an NVIDIA chip's global memory."""
    first = pieces[0]
    is_plain = len(pieces) == 1 and mask is True and first.inside is True and not current().target.is_amd
    return first.view if is_plain and isinstance(first.view, Tensor) and first.view.space == "global" else None


def load(view: View, distribution: Distribution, group: Group, mask: Value | bool, fill: Scalar) -> Vector:
    if isinstance(view, TensorMemory):
        return tmem_moves.load(view, distribution, group, mask)
    group._require_active(view=view)
    if moves := _matrix_moves(view, distribution, group, mask, storing=False):
        return fragments.load(moves, distribution)
    pieces = _pieces(view, distribution, group)
    if (own := _global_share(pieces, mask)) is not None:
        prefetching.prefetch_later_trips(own)
        if runs := realignment.plan(own, distribution):
            return realignment.load(runs, fill)
    loaded = vector(piece.view.load(mask=piece.mask(mask), fill=piece.of(fill)) for piece in pieces)
    registers = [register for piece in pieces for register in piece.registers]
    order: list[int] = np.argsort(registers).tolist()
    return loaded[order]


def store(regs: Vector, view: Tensor, distribution: Distribution, group: Group, mask: Value | bool) -> None:
    if isinstance(view, TensorMemory):
        tmem_moves.store(regs, view, distribution, group, mask)
        return
    group._require_active(view=view)
    is_first_copy = distribution.first_copy(group.rank)
    if moves := _matrix_moves(view, distribution, group, mask, storing=True):
        fragments.store(moves, distribution, regs, is_first_copy)
        return
    pieces = _pieces(view, distribution, group)
    if (own := _global_share(pieces, mask)) is not None and (runs := realignment.plan(own, distribution)):
        realignment.store(runs, regs, distribution, group, is_first_copy)
        return
    for piece in pieces:
        values = piece.of(regs)
        writes = mask if is_first_copy is True else is_first_copy & mask
        piece.view.store(values, mask=piece.mask(writes))
