"""Composition: the layout `r` with `r(i) == a(b(i))`.

`a` reads its index as digits, and is linear for as long as no digit carries into the next. So write each stride of `b`
in those digits, cut each leaf of `b` where its multiples would first carry, and check that the pieces cannot carry
together either. Then `a` of the sum is the sum of `a` of each piece.

    a = (4,6):(10,1)    b = 6:2

The stride 2 has the digits (2, 0), and twice that carries. So 6:2 is cut into 2:2 and 3:4, whose digits are (0, 1).
The first digit reaches 2 at most, so `r` is (2,3):(a(2),a(4)), which is (2,3):(20,1).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, overload

from lanewise.layout.binary import set_bits
from lanewise.layout.bitwise import LINEAR_FIX, Basis, as_xor, leaf_bases, map_bases, never_carry, simplest
from lanewise.layout.core import (
    Layout,
    Leaf,
    Nest,
    concat,
    from_leaves,
    kind_of,
    merged,
    replace_leaves,
    require_layout,
    with_kind,
)
from lanewise.layout.errors import LayoutError, operation
from lanewise.layout.scalars import Number, is_power_of_two, is_static, multiply, same, show
from lanewise.layout.strides import Kind, is_zero
from lanewise.layout.swizzles import AnyLayout, Swizzle, Swizzled

Tiler: TypeAlias = Any  # a layout; a number n, for n:1; or a tuple of tilers, one for each mode


@operation
def coalesce(layout: AnyLayout, profile: Nest = None) -> AnyLayout:
    """The same function of one index, with the fewest leaves. A `profile` such as (1, 1) keeps those modes apart."""
    coalesced: AnyLayout = rearrange(layout, lambda inner: with_kind(_coalesce(inner, profile), kind_of(inner)))
    return coalesced


def _coalesce(layout: Layout, profile: Nest) -> Layout:
    if isinstance(profile, tuple):
        return by_mode(_coalesce, layout, profile)
    return from_leaves(merged(layout.leaves))


def by_mode(function: Callable[[Layout, Any], Layout], layout: Layout, items: tuple[Any, ...]) -> Layout:
    """Apply `function` to each mode and its item. Modes past the last item stay as they are."""
    modes = layout.modes
    if len(items) > len(modes):
        raise LayoutError(f"{show(items)} has more modes than {layout}", f"give at most {len(modes)}")
    if not kind_of(layout).xor and any(map(_flips_bits, items)):  # the modes' results would no longer add
        raise LayoutError("a tuple cannot hold Xor strides or swizzles here", "give one layout for all the modes")
    return with_kind(concat(*map(function, modes, items), *modes[len(items) :]), kind_of(layout))


def _flips_bits(x: Any) -> bool:
    if isinstance(x, tuple):
        return any(map(_flips_bits, x))
    return isinstance(x, Swizzled) or (isinstance(x, Layout) and kind_of(x).xor)


def as_layout(tiler: Tiler) -> Layout:
    if isinstance(tiler, Swizzled):
        return as_xor(tiler)
    return tiler if isinstance(tiler, Layout) else Layout(tiler, 1)


@overload
def composition(a: Layout, b: Tiler) -> Layout: ...
@overload
def composition(a: Swizzle | Swizzled, b: Tiler) -> Any: ...  # a Swizzled, or with Xor strides a Layout
@operation
def composition(a: Layout | Swizzle | Swizzled, b: Tiler) -> Any:
    """The layout shaped like `b` that gives `a(b(i))`. If `b` gives coordinates, each axis indexes its mode of `a`."""
    if isinstance(a, Swizzle):
        if kind_of(require_layout(b)) == Kind(None, xor=True):
            return map_bases(b, kind_of(b), lambda basis: (a(basis[0]),))
        return Swizzled(a, 0, b)
    return rearrange(a, lambda inner: compose(inner, b))


def rearrange(a: Layout | Swizzled, function: Callable[[Layout], Layout]) -> Any:
    """Rename indices, which commutes with a swizzle. If that brings in Xor strides, the swizzle joins them."""
    if not isinstance(a, Swizzled):
        return function(require_layout(a))
    inner = function(a.layout)
    if not kind_of(inner).xor:
        return Swizzled(a.swizzle, a.offset, inner)
    if not same(a.offset, 0):
        raise LayoutError(f"{a} has an offset, so it is not XOR-linear", "slice it afterwards")
    return composition(a.swizzle, inner)


def compose(a: Layout, tiler: Tiler) -> Layout:
    if isinstance(tiler, tuple):
        return by_mode(compose, a, tiler)
    b = simplest(as_layout(tiler))
    outer = kind_of(a)
    inner = kind_of(b)
    if inner.axes not in (None, a.rank):
        raise LayoutError(
            f"{b} gives {inner.axes} coordinates, but {a} has {a.rank} modes", "group the modes with concat"
        )
    # For each axis, the extents of the leaves whose digits can carry: all but the last.
    radices = [[extent for extent, _ in merged(mode.leaves)[:-1]] for mode in ((a,) if inner.axes is None else a.modes)]
    if outer.xor or inner.xor:
        return _compose_bits(a, as_xor(b), radices)

    pieces = [list(_cut(extent, inner.split(stride), radices)) for extent, stride in b.leaves]
    _check_no_carry([piece for leaf in pieces for piece in leaf], radices)
    replacements = (
        [(extent, outer.stride(outer.split(a(inner.result(parts))))) for extent, parts in leaf] for leaf in pieces
    )
    return with_kind(replace_leaves(b, replacements), outer)


def _bounded_digits(parts: tuple[Number, ...], radices: list[list[Number]]) -> list[tuple[int, int]]:
    """Each digit of a stride that could carry, and the extent at which it would."""
    digits = []
    for part, extents in zip(parts, radices, strict=True):
        for extent in extents:
            if same(part, 0):
                digits.append((0, extent))
            elif is_static(part, extent):
                digits.append((part % extent, extent))
                part //= extent
            else:
                raise LayoutError(
                    f"it is not known until run time where steps of {show(part)} leave a leaf of extent {show(extent)}",
                    "give a tuple, to work mode by mode, or make the inner extents and the steps static",
                )
    return digits


def _cut(extent: Number, parts: tuple[Number, ...], radices: list[list[Number]]) -> Iterator[Leaf]:
    """A leaf as pieces, none of which carries on its own."""
    while not same(extent, 0) and not same(extent, 1):
        limits = [(-(-bound // digit), bound) for digit, bound in _bounded_digits(parts, radices) if digit]
        if not limits or (is_static(extent) and extent <= min(limits)[0]):
            break
        run, bound = min(limits)
        if not is_static(extent) or extent % run:
            raise LayoutError(
                f"{show(extent)} steps of {show(parts[0] if len(parts) == 1 else parts)} leave a leaf of extent "
                f"{bound} after {run}, so they are not evenly spaced",
                f"take at most {run} of them or a static multiple of {run}, or give a tuple, to work mode by mode",
            )
        yield run, parts
        extent = extent // run
        parts = tuple(multiply(run, part) for part in parts)
    yield extent, parts


def _check_no_carry(pieces: list[Leaf], radices: list[list[Number]]) -> None:
    if any(same(extent, 0) for extent, _ in pieces):
        return
    moving = [(extent, parts) for extent, parts in pieces if not same(extent, 1)]
    for column in zip(*(_bounded_digits(parts, radices) for _, parts in moving), strict=True):
        reach = sum((extent - 1) * digit for (extent, _), (digit, _) in zip(moving, column, strict=True) if digit)
        bound = column[0][1]
        if reach and reach >= bound:
            raise LayoutError(
                f"the steps add up to {reach} in a leaf of extent {bound}, and carry into the next leaf",
                f"use extents and strides that divide {bound} or are multiples of it, and that do not overlap",
            )


def _compose_bits(a: Layout, b: Layout, radices: list[list[Number]]) -> Layout:
    """`a` need be XOR-linear only on the bits that `b` can set."""
    outer = kind_of(a)
    inner = kind_of(b)

    def image(basis: Basis) -> Basis:
        return outer.split(a(inner.result(basis)))

    reached = [basis for leaf in b.leaves if not is_zero(leaf[1]) for basis in leaf_bases(leaf, inner)]
    single_bits = {(axis, bit) for basis in reached for axis, x in enumerate(basis) for bit in set_bits(x)}
    is_linear = all(is_power_of_two(extent) for axis, _ in single_bits for extent in radices[axis]) and (
        outer.xor or never_carry(image(inner.split(inner.along(axis, bit))) for axis, bit in single_bits)
    )
    if not is_linear:
        raise LayoutError(f"{a} is not XOR-linear", LINEAR_FIX)
    return map_bases(b, outer._replace(xor=True), image)
