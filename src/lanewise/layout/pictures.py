"""What a picture of a layout shows: a grid of labelled cells, each in a colour group. Renderers only draw it.

A thread-value layout is drawn as the tile that it covers, with the holder of each element. Any other is drawn as a
table of its results: the first mode runs down and the others across.
"""

from __future__ import annotations

import colorsys
import itertools
from dataclasses import dataclass
from typing import NamedTuple

from lanewise.layout.core import Layout, flatten, from_leaves, kind_of
from lanewise.layout.errors import LayoutError
from lanewise.layout.scalars import is_static, show
from lanewise.layout.strides import is_zero, numbers_of
from lanewise.layout.swizzles import Swizzled

MOST_ROWS = 64
MOST_COLUMNS = 64
MOST_POINTS = 1 << 15  # of a thread-value layout, all of which must be visited to find who holds an element
BANKS = 32
BANK_BITS = 32


class Cell(NamedTuple):
    lines: tuple[str, ...]
    colour: str | None  # as #rrggbb; None where there is nothing


@dataclass(frozen=True)
class Picture:
    title: str
    legend: str
    shape: tuple[int, int]  # before cropping
    cells: list[list[Cell]]

    def cropped(self, rows: int, columns: int) -> Picture:
        return Picture(self.title, self.legend, self.shape, [row[:columns] for row in self.cells[:rows]])

    @property
    def notes(self) -> list[str]:
        rows = len(self.cells)
        columns = len(self.cells[0])
        cropping = f"The first {rows} × {columns} of {self.shape[0]} × {self.shape[1]}."
        return [self.legend] if (rows, columns) == self.shape else [self.legend, cropping]

    @property
    def characters(self) -> int:
        """The longest text of a cell or a column's heading."""
        texts = (line for row in self.cells for cell in row for line in cell.lines)
        return max(map(len, [str(len(self.cells[0]) - 1), *texts]))


def picture(layout: Layout | Swizzled, bits: int | None = None) -> Picture:
    """Offsets are coloured by bank if the layout is swizzled or `bits`, an element's width, is given."""
    inner = layout.layout if isinstance(layout, Swizzled) else layout
    numbers = [*flatten(inner.shape), *(x for stride in flatten(inner.stride) for x in numbers_of(stride))]
    if not is_static(*numbers, layout.offset if isinstance(layout, Swizzled) else 0):
        raise LayoutError(f"{layout} is not known until run time, so it cannot be drawn", "put in example numbers")
    if inner.size == 0:
        raise LayoutError(f"{layout} is empty, so there is nothing to draw", "give every leaf an extent of at least 1")
    kind = kind_of(inner)
    if kind.axes is not None and bits is not None:
        raise LayoutError(f"{layout} gives coordinates, which have no banks", "leave out the width of an element")
    if kind.axes is not None and inner.rank == 2:
        return _holders(inner)
    if bits is None and isinstance(layout, Swizzled):
        bits = max(128 >> layout.swizzle.base, 1)  # the hardware's swizzles move 16 bytes at a time
    return _table(layout, inner, bits)


def _table(layout: Layout | Swizzled, inner: Layout, bits: int | None) -> Picture:
    rows = inner[0].size if inner.rank > 1 else 1
    shape = rows, inner.size // rows
    kind = kind_of(inner)
    down = [inner(row) for row in range(min(rows, MOST_ROWS))]
    across = [inner(rows * column) for column in range(min(shape[1], MOST_COLUMNS))]
    results = [[a ^ b if kind.xor else a + b for b in across] for a in down]
    if isinstance(layout, Swizzled):
        results = [[layout.swizzle(layout.offset + x) for x in row] for row in results]
    if kind.axes is not None:
        legend = "The coordinates at each index."
        cells = [[Cell((show(x.parts),), _colour(0.6, 0.9)) for x in row] for row in results]
    elif bits is not None:
        legend = f"Offsets of {bits}-bit elements, coloured by bank."
        cells = [[Cell((str(x),), _bank_colour(x * bits // BANK_BITS % BANKS)) for x in row] for row in results]
    else:
        legend = "Offsets, darker as they rise."
        low = min(map(min, results))
        high = max(map(max, results))
        cells = [
            [Cell((str(x),), _colour(0.58, 0.96 - 0.3 * ((x - low) / max(high - low, 1)))) for x in row]
            for row in results
        ]
    return Picture(str(layout), legend, shape, cells)


def _holders(layout: Layout) -> Picture:
    extents = layout.extents
    if len(extents) > 2:
        raise LayoutError(f"{layout} has {len(extents)} axes, and a picture two", "drop one with sliced")
    if any(x < 0 for _, stride in layout.leaves for x in numbers_of(stride)):
        raise LayoutError(f"{layout} gives negative coordinates", "use strides of 0 or more")
    shape = (1, 1, *extents)[-2], (1, 1, *extents)[-1]
    rows = min(shape[0], MOST_ROWS)
    columns = min(shape[1], MOST_COLUMNS)
    window = (rows, columns)[2 - len(extents) :]
    threads, values = (_within(mode, window, kind_of(layout).xor) for mode in layout.modes)
    if threads[0].size * values[0].size > MOST_POINTS:
        raise LayoutError(f"{layout} has too many points to draw", "draw a part of it")
    places = [[(index(i), mode(i)) for i in range(mode.size)] for mode, index in (threads, values)]
    holders: dict[tuple[int, ...], list[tuple[int, int]]] = {}
    kind = kind_of(layout)
    for (thread, here), (value, step) in itertools.product(*places):
        point = kind.split(here ^ step if kind.xor else here + step)
        holders.setdefault((0, 0, *point)[-2:], []).append((thread, value))
    copied = any(is_zero(stride) and extent > 1 for extent, stride in layout.leaves)
    cells = [[_holder(holders.get((row, column), []), copied) for column in range(columns)] for row in range(rows)]
    legend = "The thread and value of each element, coloured by thread."
    if copied or any(len(found) > 1 for found in holders.values()):
        legend += " + marks the first of several."
    return Picture(str(layout), legend, shape, cells)


def _within(mode: Layout, window: tuple[int, ...], xor: bool) -> tuple[Layout, Layout]:
    """The part of a mode that can land in the window, without copies, and the index of each of its points."""
    leaves = []
    indices = []
    weight = 1
    for extent, stride in mode.leaves:
        if not is_zero(stride):
            limits = [-(-size // step) for size, step in zip(window, numbers_of(stride), strict=True) if step]
            kept = extent if xor else min(extent, *limits)
            leaves.append((kept, stride))
            indices.append((kept, weight))
        weight *= extent
    return from_leaves(leaves), from_leaves(indices)


def _holder(found: list[tuple[int, int]], copied: bool) -> Cell:
    if not found:
        return Cell(("", ""), None)
    thread, value = min(found)
    # Threads a power of two apart get different hues, and each lane of a warp its own colour.
    colour = _colour((3 * thread + thread // 8 + thread // 64) % 8 / 8, 0.88 - 0.06 * (thread // 8 % 4))
    return Cell((f"T{thread}{'+' * (copied or len(found) > 1)}", f"V{value}"), colour)


def _bank_colour(bank: int) -> str:
    """One hue for the four banks of a 16-byte access."""
    return _colour(bank // 4 / 8, 0.88 - 0.05 * (bank % 4))


def _colour(hue: float, lightness: float) -> str:
    return "#" + "".join(f"{round(255 * x):02x}" for x in colorsys.hls_to_rgb(hue, lightness, 0.75))
