"""Layouts as matrices of bits.

A layout is *XOR-linear* if `a(i ^ j) == a(i) ^ a(j)`. Its *bases*, the results at 1, 2, 4 and so on, then say all there
is to say about it. Xor strides are linear by construction. Ordinary strides are if no sum carries: (4,8):(8,1) is, with
the bases 8, 16, 1, 2, 4, but (4,8):(9,1) is not.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from lanewise.layout.binary import set_bits
from lanewise.layout.core import Layout, Leaf, kind_of, merged, replace_leaves, require_layout, with_kind
from lanewise.layout.errors import LayoutError
from lanewise.layout.scalars import is_power_of_two, is_static, same
from lanewise.layout.strides import Kind, is_zero
from lanewise.layout.swizzles import Swizzled

Basis: TypeAlias = tuple[int, ...]  # a number for each axis; an offset has one

LINEAR_FIX = "to mix with Xor strides or bases, use static powers of two for extents and strides, with no padding"


def leaf_bases(leaf: Leaf, kind: Kind) -> list[Basis]:
    extent = leaf[0]
    parts = kind.split(leaf[1])
    if not is_power_of_two(extent) or not is_static(*parts):
        raise LayoutError(f"the leaf {Layout(*leaf)} is not a whole number of static bits", LINEAR_FIX)
    return [tuple(bit * part for part in parts) for bit in set_bits(extent - 1)]


def never_carry(vectors: Iterable[Basis]) -> bool:
    """Whether adding any of these is the same as XORing them."""
    for column in zip(*vectors, strict=True):
        seen = 0
        for x in column:
            if not is_static(x) or x < 0 or x & seen:
                return False
            seen |= x
    return True


def bases_of(layout: Layout | Swizzled) -> list[Basis]:
    layout = as_xor(layout)
    kind = kind_of(layout)
    return [basis for leaf in layout.leaves for basis in leaf_bases(leaf, kind)]


def leaves_of(vectors: Iterable[Sequence[int]], kind: Kind) -> list[Leaf]:
    return merged((2, kind.stride(vector)) for vector in vectors) or [(1, 0)]


def as_xor(layout: Layout | Swizzled) -> Layout:
    """The same function, inside its shape, with Xor strides."""
    if isinstance(layout, Swizzled):
        if not same(layout.offset, 0):
            raise LayoutError(f"{layout} has an offset, so it is not XOR-linear", "slice it afterwards")
        swizzle = layout.swizzle
        return map_bases(as_xor(layout.layout), Kind(None, True), lambda basis: (swizzle(basis[0]),))
    kind = kind_of(require_layout(layout))
    if kind.xor:
        return layout
    if not never_carry(basis for leaf in _moving(layout) for basis in leaf_bases(leaf, kind)):
        raise LayoutError(f"the strides of {layout} share bits, so it is not XOR-linear", LINEAR_FIX)
    return map_bases(layout, kind._replace(xor=True), lambda basis: basis)


def simplest(layout: Layout) -> Layout:
    """Ordinary strides in the place of Xor strides, if the bases are distinct single bits or zero."""
    kind = kind_of(layout)
    if not kind.xor:
        return layout
    vectors = [basis for leaf in _moving(layout) for basis in leaf_bases(leaf, kind)]
    if never_carry(vectors) and all(sum(x.bit_count() for x in basis) == 1 for basis in vectors):
        return map_bases(layout, kind._replace(xor=False), lambda basis: basis)
    return layout


def map_bases(layout: Layout, kind: Kind, function: Callable[[Basis], Sequence[int]]) -> Layout:
    """The layout of the same nest, with strides of `kind`, whose bases are `function` of these."""
    own = kind_of(layout)
    replacements = (
        leaves_of(map(function, leaf_bases(leaf, own)), kind) if _moves(leaf) else [(leaf[0], 0)]
        for leaf in layout.leaves
    )
    return with_kind(replace_leaves(layout, replacements), kind)


def _moves(leaf: Leaf) -> bool:
    return not is_zero(leaf[1]) and not same(leaf[0], 1)


def _moving(layout: Layout) -> list[Leaf]:
    return list(filter(_moves, layout.leaves))
