"""What a layout leaves out, and the ways back from its results to its indices.

For a layout of coordinates each axis is treated on its own, and the answer has one mode for each.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from lanewise.layout.binary import Span
from lanewise.layout.bitwise import as_xor, bases_of, leaves_of
from lanewise.layout.core import Layout, Leaf, concat, from_leaves, kind_of, merged, require_layout, with_kind
from lanewise.layout.errors import LayoutError, operation
from lanewise.layout.scalars import Number, ceil_div, is_run_time, is_static, log2, multiply, plain, same, show
from lanewise.layout.strides import Kind, is_zero
from lanewise.layout.swizzles import Swizzled

_INDEX_BITS = Kind(None, xor=True)


class _Run(NamedTuple):
    """A leaf that moves along one axis."""

    step: Number
    extent: Number
    weight: Number  # the index at which it takes its first step


def _runs(layout: Layout, straight: bool = True) -> list[list[_Run]]:
    """The leaves of each axis. Those that move along several are refused, or if not `straight` left out."""
    kind = kind_of(layout)
    if same(layout.size, 0):
        raise LayoutError(f"{layout} is empty", "give every leaf an extent of at least 1")
    runs: list[list[_Run]] = [[] for _ in range(kind.width)]
    weight = 1
    for extent, stride in merged(layout.leaves):
        moves = [(axis, step) for axis, step in enumerate(kind.split(stride)) if not same(step, 0)]
        if len(moves) == 1 and not same(extent, 1):
            runs[moves[0][0]].append(_Run(moves[0][1], extent, weight))
        elif len(moves) > 1 and straight and not same(extent, 1):
            raise LayoutError(f"the stride {stride} moves along several axes", "compose a memory layout with it first")
        weight = multiply(weight, extent)
    return runs


def _in_order(runs: list[_Run]) -> list[_Run]:
    """By rising step. Only the last may have a run-time extent."""
    if not all(is_static(run.step) and run.step > 0 for run in runs):
        raise LayoutError("a stride is negative, or not known until run time", "use static strides of 0 or more")
    runs = sorted(runs, key=lambda run: run.step)
    if not is_static(*(run.extent for run in runs[:-1])):
        raise LayoutError("leaves may overlap at run time", "make every extent static but that of the largest stride")
    return runs


def _by_axis(modes: Sequence[Sequence[Leaf]], kind: Kind) -> Layout:
    layouts = [from_leaves(merged(leaves)) for leaves in modes]
    return layouts[0] if kind.axes is None else concat(*layouts)


class _Matrix:
    """The bases of an XOR-linear layout, each packed into one int in which an axis begins at its bit in `starts`."""

    def __init__(self, layout: Layout, reaching: Sequence[int] = ()) -> None:
        vectors = bases_of(layout)
        corner = reaching or (0,) * kind_of(layout).width
        widths = (max(column).bit_length() for column in zip(corner, *vectors, strict=True))
        self.starts = [0, *itertools.accumulate(widths)]
        self.columns = [sum(x << start for x, start in zip(basis, self.starts, strict=False)) for basis in vectors]

    def units(self) -> Iterator[list[int]]:
        """For each axis, its single bits."""
        return ([1 << k for k in range(low, high)] for low, high in itertools.pairwise(self.starts))

    def missing(self) -> list[list[int]]:
        """For each axis, the single bits to add so that the bases span everything."""
        rows = Span(self.columns).rows
        return [[unit for unit in units if log2(unit) not in rows] for units in self.units()]


@operation
def complement(layout: Layout, size: Number | tuple[Number, ...] | None = None) -> Layout:
    """The starts, in rising order, of the copies of `layout` that fill `range(size)` once. The last may overhang.

    By default only the layout's own gaps are filled. For a layout of coordinates, `size` is a shape.
    """
    kind = kind_of(require_layout(layout))
    sizes = [1] * kind.width if size is None else [*map(plain, size if isinstance(size, tuple) else (size,))]
    if len(sizes) != kind.width or not all(x >= 0 if is_static(x) else is_run_time(x) for x in sizes):
        raise LayoutError(f"{show(size)} is not the size of what {layout} lies in", f"give {kind.width} counts")
    if kind.xor:
        if not is_static(*sizes):
            raise LayoutError("Xor strides cannot fill a run-time size", "give a static size")
        moving = from_leaves(leaf for leaf in layout.leaves if not is_zero(leaf[1]))
        matrix = _Matrix(moving, [max(x - 1, 0) for x in sizes])
        if len(Span(matrix.columns).rows) < len(matrix.columns):
            raise LayoutError(f"{layout} overlaps itself", "use bases of which none is an XOR of others")
        gaps = [[(2, unit >> matrix.starts[axis]) for unit in units] for axis, units in enumerate(matrix.missing())]
    else:
        gaps = [_gaps(runs, x) for runs, x in zip(_runs(layout), sizes, strict=True)]
    modes = [[(extent, kind.along(axis, step)) for extent, step in leaves] for axis, leaves in enumerate(gaps)]
    return with_kind(_by_axis(modes, kind), kind)


def _gaps(runs: list[_Run], size: Number) -> list[Leaf]:
    gaps = []
    filled = 1
    for step, extent, _ in _in_order(runs):
        if step % filled:
            raise LayoutError(
                f"the stride {step} is not a multiple of {filled}, which the smaller strides fill, so copies overlap "
                "or leave holes",
                f"make it a multiple of {filled}",
            )
        gaps.append((step // filled, filled))
        filled = multiply(step, extent)
    return [*gaps, (1 if same(size, 1) else ceil_div(size, filled), filled)]


@operation
def right_inverse(layout: Layout | Swizzled) -> Layout:
    """A layout `r` with `layout(r(i)) == i`, for as long a run 0, 1, 2... as whole leaves give."""
    layout = as_xor(layout) if isinstance(layout, Swizzled) else require_layout(layout)
    kind = kind_of(layout)
    if not kind.xor:
        return _by_axis([list(_chain(runs)) for runs in _runs(layout, straight=False)], kind)
    matrix = _Matrix(layout)
    span = Span(matrix.columns)
    return _by_axis([_preimages(span, units) for units in matrix.units()], kind)


def _chain(runs: list[_Run]) -> Iterator[Leaf]:
    """The leaves that count 0, 1, 2... without a gap."""
    filled = 1
    while following := [position for position, run in enumerate(runs) if same(run.step, filled)]:
        run = runs.pop(following[0])
        yield run.extent, run.weight
        filled = multiply(filled, run.extent)
    if runs and not is_static(filled, *(run.step for run in runs)):
        raise LayoutError("it is not known until run time which leaves adjoin", "use static extents and strides")


def _preimages(span: Span, units: list[int], mask: int = -1) -> list[Leaf]:
    choices = itertools.takewhile(lambda choice: choice is not None, map(span.solve, units))
    return leaves_of([((choice or 0) & mask,) for choice in choices], _INDEX_BITS)


@operation
def left_inverse(layout: Layout | Swizzled) -> Layout:
    """A layout `l` with `l(layout(i)) == i` at every index."""
    layout = as_xor(layout) if isinstance(layout, Swizzled) else require_layout(layout)
    kind = kind_of(layout)
    repeats = LayoutError(f"{layout} gives some result twice", "use right_inverse, which picks one of the indices")
    if any(is_zero(stride) and not same(extent, 1) for extent, stride in layout.leaves):
        raise repeats
    if not kind.xor:
        return _by_axis([_digit_weights(runs) for runs in _runs(layout)], kind)
    matrix = _Matrix(layout)
    if len(Span(matrix.columns).rows) < len(matrix.columns):
        raise repeats
    span = Span(itertools.chain(matrix.columns, *matrix.missing()))
    return _by_axis([_preimages(span, units, layout.size - 1) for units in matrix.units()], kind)


def _digit_weights(runs: list[_Run]) -> list[Leaf]:
    if not runs:
        return []
    runs = _in_order(runs)
    leaves = [(runs[0].step, 0)]
    for run, following in itertools.pairwise(runs):
        if following.step % run.step or following.step < run.step * run.extent:
            raise LayoutError(
                f"the leaves {run.extent}:{run.step} and {show(following.extent)}:{following.step} interleave",
                f"make the larger stride a multiple of {run.step}, and at least {run.step * run.extent}",
            )
        leaves.append((following.step // run.step, run.weight))
    return [*leaves, (runs[-1].extent, runs[-1].weight)]
