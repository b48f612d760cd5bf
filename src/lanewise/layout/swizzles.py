"""Swizzles, which spread a tile's rows over the banks of shared memory."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeVar

from lanewise.layout.binary import Span, set_bits
from lanewise.layout.core import Layout, Nest, kind_of, require_layout
from lanewise.layout.errors import LayoutError
from lanewise.layout.scalars import Number, add, is_run_time, is_static, multiply, plain, same, show


@dataclass(frozen=True)
class Swizzle:
    """XORs the `bits` bits of an offset from `base + shift` up into those from `base` up.

    A negative shift goes the other way, from `base` to `base - shift`. A swizzle undoes itself.
    """

    bits: int
    base: int
    shift: int

    def __post_init__(self) -> None:
        for name in ("bits", "base", "shift"):
            object.__setattr__(self, name, plain(getattr(self, name)))
        if not is_static(self.bits, self.base, self.shift) or self.bits < 0 or self.base < 0:
            raise LayoutError(f"{self} is not a swizzle", "use compile-time integers; only the shift may be negative")
        if abs(self.shift) < self.bits:
            raise LayoutError(f"{self} reads bits that it changes", f"shift by at least {self.bits}")
        if self.bits + self.base + abs(self.shift) > 64:
            raise LayoutError(f"{self} reaches past bit 63", "give the positions of bits, not their values")

    def __call__(self, offset: Number) -> Number:
        mask = ((1 << self.bits) - 1) << self.base
        if not mask:
            return offset
        return offset ^ ((offset >> self.shift) & mask if self.shift > 0 else (offset & mask) << -self.shift)

    def __str__(self) -> str:
        return f"Sw<{show(self.bits)},{show(self.base)},{show(self.shift)}>"


@dataclass(frozen=True, repr=False)
class Swizzled:
    """The function `swizzle(offset + layout(coordinate))`. The offset is inside, so that a slice keeps its phase."""

    swizzle: Swizzle
    offset: Number
    layout: Layout

    def __post_init__(self) -> None:
        object.__setattr__(self, "offset", plain(self.offset))
        if not isinstance(self.swizzle, Swizzle) or not (is_static(self.offset) or is_run_time(self.offset)):
            raise LayoutError(f"{self} is not a swizzled layout", "give a Swizzle, an integer and a Layout")
        kind = kind_of(require_layout(self.layout))
        if kind.axes is not None:
            raise LayoutError(f"{self} swizzles coordinates", "compose a memory layout with them first")
        if kind.xor:
            raise LayoutError(f"{self} swizzles Xor strides", "use composition(swizzle, layout), which gives a Layout")

    @property
    def shape(self) -> Nest:
        """That of its layout."""
        return self.layout.shape

    @property
    def rank(self) -> int:
        """The number of modes."""
        return self.layout.rank

    @property
    def size(self) -> Number:
        """The number of indices."""
        return self.layout.size

    @property
    def cosize(self) -> Number:
        """Storage, counted from 0, that holds every offset. It is exact if the layout leaves no gaps."""
        if same(self.size, 0):
            return 0
        last = self.offset
        for extent, stride in self.layout.leaves:
            rise = max(stride, 0) if is_static(stride) else abs(stride)  # a run-time sign cannot be tested
            last = add(last, multiply(extent - 1, rise))
        if not is_static(last):
            changed = self.swizzle.base + self.swizzle.bits + max(-self.swizzle.shift, 0)
            return ((last >> changed) + 1) << changed
        # Each set bit of `end` marks off an aligned block of the offsets below it, and a swizzle is linear on a block.
        end = max(last + 1, 0)
        tops = (
            Span(map(self.swizzle, set_bits(block - 1))).largest(self.swizzle(end & -2 * block))
            for block in set_bits(end)
        )
        return max(tops, default=-1) + 1

    def __call__(self, *coordinate: Nest) -> Number:
        return self.swizzle(add(self.offset, self.layout(*coordinate)))

    def slice(self, *coordinate: Nest) -> tuple[Swizzled, int]:
        """As `Layout.slice`. The offset stays inside the swizzle, so the one returned is 0."""
        rest, offset = self.layout.slice(*coordinate)
        return Swizzled(self.swizzle, add(self.offset, offset), rest), 0

    def __str__(self) -> str:
        return f"{self.swizzle} o {show(self.offset)} o {self.layout}"

    def __repr__(self) -> str:
        return f"Layout.parse('{self}')"

    def _repr_svg_(self) -> str | None:
        from lanewise.layout.svg import for_notebook

        return for_notebook(self)


AnyLayout = TypeVar("AnyLayout", Layout, Swizzled)
