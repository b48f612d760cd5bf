"""A layout is a function from indices to offsets, written as a nested shape and a stride of the same form.

    (4,(2,3)):(2,(1,8))

This one has two *modes*, 4:2 and (2,3):(1,8), and three *leaves*, 4:2, 2:1 and 3:8. To evaluate it at 13, write 13
with one digit for each leaf, first leaf fastest, which gives 1, 1, 1; then sum digit × stride, which gives 11. An index
may stand for any part of the nest, so 13, (1, 3) and (1, (1, 1)) are the same point. The last digit of an index has
no bound: past the end, the last leaf goes on.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from lanewise.layout.binary import Span, carryless_product, set_bits
from lanewise.layout.errors import LayoutError
from lanewise.layout.scalars import (
    Number,
    add,
    is_array,
    is_power_of_two,
    is_run_time,
    is_static,
    multiply,
    plain,
    product,
    same,
    show,
    xor,
)
from lanewise.layout.strides import Kind, Step, Stride, Xor, is_zero, numbers_of

Nest: TypeAlias = Any  # an item, or a tuple of nests
Leaf: TypeAlias = tuple[Number, Stride]


@dataclass(frozen=True, repr=False)
class Layout:
    """`Layout(shape, stride)`. With no stride it is compact, first leaf fastest."""

    shape: Nest
    """An extent, or a nested tuple of them."""
    stride: Nest = None
    """A stride for each extent: a number, a `Step` or an `Xor`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "shape", _tidy(self.shape))
        object.__setattr__(self, "stride", _tidy(self.stride))
        try:
            for extent in flatten(self.shape):
                _check_extent(extent)
            if self.stride is None:
                object.__setattr__(self, "stride", _compact(self.shape))
            _check_strides(self.shape, self.stride)
            kind_of(self)
        except LayoutError as error:
            raise LayoutError(f"{self} is not a layout: {error.message}", error.fix) from None

    @staticmethod
    def parse(text: str) -> Any:
        """The layout that `str` prints as `text`. If the text begins with a swizzle, that is a `Swizzled`."""
        from lanewise.layout.parsing import parse

        return parse(text)

    @property
    def leaves(self) -> tuple[Leaf, ...]:
        """Each (extent, stride), fastest first."""
        return tuple(zip(flatten(self.shape), flatten(self.stride), strict=True))

    @property
    def modes(self) -> tuple[Layout, ...]:
        """Its top-level parts."""
        return tuple(map(_part, self.shape, self.stride)) if isinstance(self.shape, tuple) else (self,)

    @property
    def rank(self) -> int:
        """The number of modes."""
        return len(self.shape) if isinstance(self.shape, tuple) else 1

    @property
    def depth(self) -> int:
        """The levels of nesting in its shape."""
        return _depth(self.shape)

    @property
    def size(self) -> Number:
        """The number of indices."""
        return product(flatten(self.shape))

    @property
    def cosize(self) -> Number:
        """The elements from the lowest offset to the highest."""
        return product(_reach(self))

    @property
    def extents(self) -> tuple[Number, ...]:
        """The shape that a layout of coordinates covers."""
        if kind_of(self).axes is None:
            raise LayoutError(f"{self} gives offsets, not coordinates", "use .cosize, or take strides from axes(n)")
        return _reach(self)

    def __getitem__(self, mode: int | slice) -> Layout:
        return concat(*self.modes[mode]) if isinstance(mode, slice) else self.modes[mode]

    def __call__(self, *coordinate: Nest) -> Any:
        kind = kind_of(self)
        combine = xor if kind.xor else add
        totals = [0] * kind.width
        for shape, stride, index in _match(self, coordinate[0] if len(coordinate) == 1 else coordinate):
            if is_array(index):  # the result has the index's shape even where no leaf moves it
                totals = [total + 0 * index for total in totals]
            elif not is_static(index) and not is_run_time(index):
                raise LayoutError(f"{index!r} is not an index of {self}", "give an integer; .slice takes None")
            for digit, bound, step in _digits(index, merged(zip(flatten(shape), flatten(stride), strict=True))):
                for axis, part in enumerate(kind.split(step)):
                    term = carryless_product(digit, part, bound) if kind.xor else multiply(digit, part)
                    totals[axis] = combine(totals[axis], term)
        return kind.result(totals)

    def slice(self, *coordinate: Nest) -> tuple[Layout, Any]:
        """Fix part of a coordinate. Returns the modes marked None and an offset to add, or with Xor strides to XOR."""
        point = coordinate[0] if len(coordinate) == 1 else coordinate
        kept = [Layout(shape, stride) for shape, stride, index in _match(self, point) if index is None]
        rest = self if point is None else with_kind(concat(*kept), kind_of(self))
        return rest, self(_map(lambda index: 0 if index is None else index, point))

    def __str__(self) -> str:
        return f"{show(self.shape)}:{show(self.stride)}"

    def __repr__(self) -> str:
        return f"Layout.parse('{self}')"

    def _repr_svg_(self) -> str | None:
        from lanewise.layout.svg import for_notebook

        return for_notebook(self)


def _part(shape: Nest, stride: Nest) -> Layout:
    """A mode of a valid layout needs no validation."""
    layout = object.__new__(Layout)
    vars(layout).update(shape=shape, stride=stride)
    return layout


def concat(*layouts: Layout) -> Layout:
    """The layout that has these as its modes."""
    return Layout(tuple(require_layout(x).shape for x in layouts), tuple(x.stride for x in layouts))


def require_layout(x: Any) -> Layout:
    if not isinstance(x, Layout):
        raise LayoutError(f"expected a Layout; found {show(x)}", "write Layout(shape, stride); a Swizzled has .layout")
    return x


def flatten(nest: Nest) -> list[Any]:
    return [x for item in nest for x in flatten(item)] if isinstance(nest, tuple) else [nest]


def kind_of(layout: Layout) -> Kind:
    return Kind.of(flatten(layout.stride))


def with_kind(layout: Layout, kind: Kind) -> Layout:
    """If every stride has become 0, make them steps of length 0, so that the layout still gives coordinates."""
    if kind.axes is None or kind_of(layout).axes is not None:
        return layout
    return Layout(layout.shape, _map(lambda _: Step((0,) * kind.width), layout.stride))


def from_leaves(leaves: Iterable[Leaf]) -> Layout:
    """A flat layout. Leaves of extent 1 are left out."""
    kept = [leaf for leaf in leaves if not same(leaf[0], 1)] or [(1, 0)]
    return Layout(*kept[0]) if len(kept) == 1 else Layout(*zip(*kept, strict=True))


def replace_leaves(layout: Layout, replacements: Iterable[Sequence[Leaf]]) -> Layout:
    """The same nest with one or more leaves in the place of each."""
    pieces = [leaves[0] if len(leaves) == 1 else tuple(zip(*leaves, strict=True)) for leaves in replacements]
    shapes = (shape for shape, _ in pieces)
    strides = (stride for _, stride in pieces)
    return Layout(_map(lambda _: next(shapes), layout.shape), _map(lambda _: next(strides), layout.shape))


def merged(leaves: Iterable[Leaf]) -> list[Leaf]:
    """The fewest leaves that are proven to be the same function. Of a single point, the last leaf stays to go on."""
    leaves = list(leaves)
    if any(same(extent, 0) for extent, _ in leaves):
        return [(0, leaves[-1][1])]
    kept: list[Leaf] = []
    for extent, stride in leaves:
        if same(extent, 1):
            continue
        if kept and _leads_to(*kept[-1], stride):
            kept[-1] = multiply(kept[-1][0], extent), kept[-1][1]
        else:
            kept.append((extent, stride))
    return kept or leaves[-1:]


def _leads_to(extent: Number, stride: Stride, following: Stride) -> bool:
    if is_zero(stride) or is_zero(following):
        return is_zero(stride) and is_zero(following)
    return all(
        (is_static(extent, a) or same(a, 0) or same(a, 1)) and same(multiply(extent, a), b)
        for a, b in zip(numbers_of(stride), numbers_of(following), strict=True)
    )


def _digits(index: Number, leaves: list[Leaf]) -> Iterator[tuple[Number, Number, Stride]]:
    """The digit, its bound and the stride of each leaf that moves."""
    passed: list[Number] = []
    for position, (extent, stride) in enumerate(() if same(index, 0) else leaves, 1):
        if not is_zero(stride):
            index = index // product(passed) if passed else index
            passed = []
            yield (index, None, stride) if position == len(leaves) else (index % extent, extent, stride)
        passed.append(extent)


def _match(layout: Layout, coordinate: Nest) -> Iterator[tuple[Nest, Nest, Any]]:
    """The shape and stride that each index of a coordinate stands for."""

    def walk(shape: Nest, stride: Nest, point: Nest) -> Iterator[tuple[Nest, Nest, Any]]:
        if not isinstance(point, tuple | list | Step):
            yield shape, stride, plain(point)
            return
        shapes, strides = (shape, stride) if isinstance(shape, tuple) else ((shape,), (stride,))
        if len(point) != len(shapes):
            raise LayoutError(
                f"the coordinate {show(coordinate)} does not fit {layout}", "give one index, or one for each mode"
            )
        for inner in zip(shapes, strides, point, strict=True):
            yield from walk(*inner)

    return walk(layout.shape, layout.stride, coordinate)


def _reach(layout: Layout) -> tuple[Number, ...]:
    kind = kind_of(layout)
    if any(same(extent, 0) for extent in flatten(layout.shape)):
        return (0,) * kind.width
    moving = [(extent, kind.split(stride)) for extent, stride in layout.leaves if not is_zero(stride)]
    reach = []
    for axis in range(kind.width):
        if kind.xor:
            last = Span(parts[axis] * bit for extent, parts in moving for bit in set_bits(extent - 1)).largest()
        else:
            last = 0
            for extent, parts in moving:
                last = add(last, multiply(extent - 1, abs(parts[axis])))
        reach.append(last + 1)
    return tuple(reach)


def _map(function: Callable[[Any], Any], nest: Nest) -> Nest:
    return tuple(_map(function, item) for item in nest) if isinstance(nest, tuple | list) else function(nest)


def _tidy(nest: Nest) -> Nest:
    return _map(plain, nest)


def _depth(nest: Nest) -> int:
    return 1 + max(map(_depth, nest), default=0) if isinstance(nest, tuple) else 0


def _compact(shape: Nest) -> Nest:
    strides = [1]
    for extent in flatten(shape)[:-1]:
        strides.append(multiply(strides[-1], extent))
    return _map(lambda _: strides.pop(0), shape)


def _check_extent(extent: Any) -> None:
    if not (extent >= 0 if is_static(extent) else is_run_time(extent)):
        raise LayoutError(f"the extent {extent!r} is not a count", "use integers that are not negative")


def _check_strides(shape: Nest, stride: Nest) -> None:
    if isinstance(shape, tuple) and isinstance(stride, tuple) and len(shape) == len(stride):
        for pair in zip(shape, stride, strict=True):
            _check_strides(*pair)
    elif isinstance(shape, tuple) or isinstance(stride, tuple):
        raise LayoutError("the shape and the stride are nested differently", "give one stride for each extent")
    elif not all(is_static(x) or is_run_time(x) for x in numbers_of(stride)):
        raise LayoutError(f"{stride!r} is not a stride", "use an integer, a step from axes(n), or an Xor")
    elif isinstance(stride, Xor) and not is_power_of_two(shape):
        raise LayoutError(f"the stride {stride} has the extent {show(shape)}", "give an Xor a static power of two")
