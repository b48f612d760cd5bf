"""Divides, which cut a layout into tiles, and products, which repeat one.

Both give two modes: where in a tile, and which tile. With a tuple for the tiler they do so for each mode, and the
variants only regroup the result:

    logical  ((tile_m, rest_m), (tile_n, rest_n))
    zipped   ((tile_m, tile_n), (rest_m, rest_n))
    tiled    ((tile_m, tile_n), rest_m, rest_n)
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, overload

from lanewise.layout.bitwise import LINEAR_FIX, as_xor, simplest
from lanewise.layout.composing import Tiler, as_layout, by_mode, compose, rearrange
from lanewise.layout.core import Layout, concat, from_leaves, kind_of, merged, require_layout, with_kind
from lanewise.layout.errors import LayoutError, operation
from lanewise.layout.inverses import complement
from lanewise.layout.scalars import is_static, multiply, product
from lanewise.layout.strides import is_zero, numbers_of
from lanewise.layout.swizzles import Swizzled


def _divide(layout: Layout, tiler: Tiler) -> Layout:
    if isinstance(tiler, tuple):
        return by_mode(_divide, layout, tiler)
    tile = as_layout(tiler)
    return compose(layout, concat(tile, _tile_starts(layout, tile)))


def _tile_starts(layout: Layout, tile: Layout) -> Layout:
    if kind_of(tile).axes is not None:
        return complement(tile, tuple(mode.size for mode in layout.modes))
    extents = [extent for extent, _ in merged(layout.leaves)]
    if len(extents) > 1 and is_static(*extents[:-1]) and not is_static(extents[-1]) and not kind_of(tile).xor:
        # Composition cannot cut a run-time count of tiles, so count those of the static leaves apart.
        inner = product(extents[:-1])
        starts = complement(tile, inner)
        filled = concat(tile, starts).cosize
        if is_static(filled) and filled == inner:
            return from_leaves([*starts.leaves, (extents[-1], inner)])
    return complement(tile, layout.size)


def _repeat(block: Layout, tiler: Tiler) -> Layout:
    if isinstance(tiler, tuple):
        return by_mode(_repeat, require_layout(block), tiler)
    block = require_layout(block)
    pattern = as_layout(tiler)
    if kind_of(pattern).xor and not kind_of(block).xor:
        block = as_xor(block)
        if kind_of(simplest(block)).xor:  # it would leave other places free than it did with ordinary strides
            raise LayoutError("the block's strides are not single bits", LINEAR_FIX)
    axes = kind_of(block).axes
    if axes != kind_of(pattern).axes and not all(is_zero(stride) for _, stride in pattern.leaves):
        raise LayoutError(f"{block} and {pattern} count different things", "give both offsets, or both the same axes")
    if any(is_static(x) and x < 0 for _, stride in pattern.leaves for x in numbers_of(stride)):
        raise LayoutError(f"{pattern} has a negative stride", "number the copies from 0 up")
    if kind_of(pattern).axes is None:
        room = multiply(block.size, pattern.cosize) if axes is None else None
    else:
        room = tuple(map(_room, block.extents, pattern.extents))
    return concat(block, compose(complement(block, room), pattern))


def _room(extent: int, copies: int) -> int:
    """Enough for that many copies, even of a block with gaps, which fills at most twice its extent."""
    return 2 * extent * copies


def _unzip(layout: Layout, tiler: Tiler) -> tuple[Layout, Layout]:
    if not isinstance(tiler, tuple):
        return layout[0], layout[1]
    pairs = list(map(_unzip, layout.modes, tiler))
    return concat(*(tile for tile, _ in pairs)), concat(*(rest for _, rest in pairs), *layout.modes[len(tiler) :])


def _zipped(logical: Layout, tiler: Tiler) -> Layout:
    return concat(*_unzip(logical, tiler))


def _tiled(logical: Layout, tiler: Tiler) -> Layout:
    tile, rest = _unzip(logical, tiler)
    return concat(tile, *rest.modes)


@overload
def logical_divide(layout: Layout, tiler: Tiler) -> Layout: ...
@overload
def logical_divide(layout: Swizzled, tiler: Tiler) -> Any: ...
@operation
def logical_divide(layout: Layout | Swizzled, tiler: Tiler) -> Any:
    """The elements that `tiler` picks, then the tiles. Their number rounds up, so the last tile may overhang."""
    return rearrange(layout, lambda inner: _divide(inner, tiler))


@overload
def zipped_divide(layout: Layout, tiler: Tiler) -> Layout: ...
@overload
def zipped_divide(layout: Swizzled, tiler: Tiler) -> Any: ...
@operation
def zipped_divide(layout: Layout | Swizzled, tiler: Tiler) -> Any:
    """`logical_divide` as two modes: the whole tile, and all the rest."""
    return rearrange(layout, lambda inner: _zipped(_divide(inner, tiler), tiler))


@overload
def tiled_divide(layout: Layout, tiler: Tiler) -> Layout: ...
@overload
def tiled_divide(layout: Swizzled, tiler: Tiler) -> Any: ...
@operation
def tiled_divide(layout: Layout | Swizzled, tiler: Tiler) -> Any:
    """`logical_divide` with the whole tile as the first mode, and each of the rest after it."""
    return rearrange(layout, lambda inner: _tiled(_divide(inner, tiler), tiler))


@operation
def logical_product(block: Layout, tiler: Tiler) -> Layout:
    """`block`, then its copies. They take the places that `block` leaves free, in the order that `tiler` gives."""
    return _repeat(block, tiler)


@operation
def zipped_product(block: Layout, tiler: Tiler) -> Layout:
    """`logical_product` as two modes: the whole block, and all the rest."""
    return _zipped(_repeat(block, tiler), tiler)


@operation
def tiled_product(block: Layout, tiler: Tiler) -> Layout:
    """`logical_product` with the whole block as the first mode, and each of the rest after it."""
    return _tiled(_repeat(block, tiler), tiler)


@operation
def blocked_product(block: Layout, pattern: Layout) -> Layout:
    """Copies of `block` side by side: each mode is (where in a copy, which copy)."""
    return _pair_modes(block, pattern, concat)


@operation
def raked_product(block: Layout, pattern: Layout) -> Layout:
    """Copies of `block` interleaved: each mode is (which copy, where in a copy)."""
    return _pair_modes(block, pattern, lambda within, copy: concat(copy, within))


def _pair_modes(block: Layout, pattern: Layout, pair: Callable[[Layout, Layout], Layout]) -> Layout:
    rank = max(require_layout(block).rank, require_layout(pattern).rank)
    padded = [concat(*x.modes, *[Layout(1, 0)] * (rank - x.rank)) for x in (block, pattern)]
    within, copies = _repeat(*padded).modes
    return with_kind(concat(*map(pair, within.modes, copies.modes)), kind_of(block))
