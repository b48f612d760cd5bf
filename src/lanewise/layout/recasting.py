"""The same bytes as elements of another width."""

from __future__ import annotations

import math

from lanewise.layout.core import Layout, kind_of, replace_leaves, require_layout, with_kind
from lanewise.layout.distributed import counts_of
from lanewise.layout.errors import LayoutError, operation
from lanewise.layout.scalars import Number, is_power_of_two, is_static, log2, multiply, same, show
from lanewise.layout.swizzles import AnyLayout, Swizzle, Swizzled


@operation
def recast(layout: AnyLayout, old_bits: int, new_bits: int) -> AnyLayout:
    """The leaf of stride 1 grows or shrinks, and the other strides follow. Coordinates change along the last axis."""
    old_bits, new_bits = counts_of("the widths", (old_bits, new_bits), 2)
    common = math.gcd(old_bits, new_bits)
    split = old_bits // common
    join = new_bits // common
    inner = layout.layout if isinstance(layout, Swizzled) else require_layout(layout)
    if (isinstance(layout, Swizzled) or kind_of(inner).xor) and not is_power_of_two(split * join):
        raise LayoutError("bits of an offset cannot be scaled by that ratio", "change the width by a power of two")
    if not isinstance(layout, Swizzled):
        return _join(_split(inner, split), join)
    base = layout.swizzle.base + log2(split) - log2(join)
    if base < 0 and layout.swizzle.bits:
        raise LayoutError(
            f"{layout.swizzle} would break up the new elements", f"use at most {old_bits << layout.swizzle.base} bits"
        )
    swizzle = Swizzle(layout.swizzle.bits, max(base, 0), layout.swizzle.shift)
    return Swizzled(swizzle, _exact(multiply(layout.offset, split), join, "offset"), _join(_split(inner, split), join))


def _exact(x: Number, factor: int, name: str) -> Number:
    if factor == 1:
        return x
    if not is_static(x) or x % factor:
        raise LayoutError(
            f"the {name} {show(x)} is not known to be a whole number of new elements",
            f"make it a static multiple of {factor}",
        )
    return x // factor


def _find(layout: Layout, step: int) -> int:
    """Which leaf takes exactly this step along the last axis. One that has a second element is preferred."""
    kind = kind_of(layout)
    wanted = (0,) * (kind.width - 1) + (step,)
    found = [
        (same(extent, 1), position)
        for position, (extent, stride) in enumerate(layout.leaves)
        if kind.width and all(map(same, kind.split(stride), wanted))
    ]
    if not found:
        raise LayoutError(f"no leaf has the stride {step}", "recast a layout whose elements are adjacent in one mode")
    return min(found)[1]


def _split(layout: Layout, factor: int) -> Layout:
    if factor == 1:
        return layout
    kind = kind_of(layout)
    unit = _find(layout, 1)
    leaves = []
    for position, (extent, stride) in enumerate(layout.leaves):
        *others, last = kind.split(stride)
        if position == unit:
            leaves.append([(multiply(extent, factor), stride)])
        else:
            leaves.append([(extent, kind.stride([*others, multiply(last, factor)]))])
    return replace_leaves(layout, leaves)


def _join(layout: Layout, factor: int) -> Layout:
    if factor == 1:
        return layout
    kind = kind_of(layout)
    inside: dict[int, Number] = {}  # the leaves that make up one new element, and the extent that is left of each
    filled = 1
    while filled < factor:
        position = _find(layout, filled)
        extent = layout.leaves[position][0]
        needed = factor // filled
        taken = extent if is_static(extent) and extent > 1 and needed % extent == 0 else needed
        inside[position] = _exact(extent, taken, "extent")
        filled *= taken
    leaves = []
    for position, (extent, stride) in enumerate(layout.leaves):
        *others, last = kind.split(stride)
        if position in inside:  # only the outermost keeps a stride, so that recasting back finds it
            leaves.append([(inside[position], kind.along(kind.width - 1, int(position == list(inside)[-1])))])
        else:
            leaves.append([(extent, 0 if same(extent, 1) else kind.stride([*others, _exact(last, factor, "stride")]))])
    return with_kind(replace_leaves(layout, leaves), kind)
