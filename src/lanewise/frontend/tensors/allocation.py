"""Arrays in a block's shared memory and in a lane's registers."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lanewise.frontend.scalars.values import Value, known
from lanewise.frontend.tensors import modes
from lanewise.frontend.tensors.tensor import Swizzling, Tensor, storable
from lanewise.frontend.tensors.views import Shape, static_shape
from lanewise.frontend.trace import builder
from lanewise.ir.facts import alignment, is_power_of_two
from lanewise.ir.nodes import Buffer, static_place
from lanewise.ir.source import CompileError
from lanewise.ir.types import DType
from lanewise.layout import Layout, Swizzle, Swizzled, Xor, concat

SPANS = (32, 64, 128)
ROWS_PER_PERIOD = 8


def _row_major(shape: tuple[int, ...]) -> Layout:
    return Layout(shape, tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape))))


def _in_bytes(swizzle: Swizzle, itemsize: int) -> Swizzling:
    bits = swizzle.bits
    base = swizzle.base + itemsize.bit_length() - 1
    shift = swizzle.shift
    span = 16 << bits if (base, shift) == (4, 3) and 16 << bits in SPANS else None
    return Swizzling(Swizzle(bits, base, shift), 1 << base, 1 << (base + abs(shift) + bits), span)


def _in_boxes(shape: tuple[int, ...], span: int, dtype: DType) -> tuple[Layout, Swizzling]:
    """Rows that are wider than the span are kept as TMA leaves them: one box of columns after another."""
    if span not in SPANS:
        raise CompileError(f"swizzle must be one of {', '.join(map(str, SPANS))} bytes; found {span!r}")
    width = span // dtype.itemsize
    layout = _row_major(shape)
    if len(shape) > 1 and shape[-1] > width:
        if shape[-1] % width:
            raise CompileError(f"rows of {shape[-1]} {dtype} are not a whole number of {span}-byte spans")
        rows = shape[-2]
        columns = Layout((width, shape[-1] // width), (1, rows * width))
        layout = concat(*layout.modes[:-2], Layout(rows, width), columns)
    return layout, _in_bytes(Swizzle(span.bit_length() - 5, 4, 3), 1)


@dataclass(frozen=True)
class _XorPlace:
    """Where an XOR layout keeps the byte that a compact one would have at this offset."""

    layout: Layout
    itemsize: int

    def __call__(self, byte: Any) -> Any:
        period = self.layout.size * self.itemsize
        return (byte & -period) + byte % self.itemsize + self.layout(byte % period // self.itemsize) * self.itemsize


def _by_xor(layout: Layout, itemsize: int) -> tuple[Layout, Swizzling]:
    """A compact layout, and the shuffle that makes it this one. Its modes keep the order of their lowest strides."""
    if not is_power_of_two(layout.size) or layout.cosize > layout.size:
        raise CompileError(f"an XOR layout for an array must fill a power of two of elements; found {layout}")
    order = sorted(range(layout.rank), key=lambda axis: layout[axis](1) if layout[axis].size > 1 else 0)
    ordered = concat(*(layout[axis] for axis in order))
    sizes = [mode.size for mode in layout.modes]
    strides = tuple(math.prod(sizes[inner] for inner in order[: order.index(axis)]) for axis in range(layout.rank))
    images = [ordered(1 << bit) for bit in range(layout.size.bit_length() - 1)]
    whole = min((min(1 << bit, alignment(x)) for bit, x in enumerate(images) if x != 1 << bit), default=layout.size)
    shuffle = Swizzling(_XorPlace(ordered, itemsize), whole * itemsize, layout.size * itemsize)
    return Layout(tuple(sizes), strides), shuffle


def _index_at(layout: Layout, shuffle: Swizzling | None, skew: int, itemsize: int, byte: int) -> tuple[int, ...] | None:
    """The element that is kept at a byte of the buffer, if one is."""
    byte -= byte % itemsize
    if shuffle:
        first = byte - byte % shuffle.period
        byte = next((b for b in range(first, first + shuffle.period, itemsize) if shuffle.place(b) == byte), -1)
    left = (byte - skew) // itemsize
    index = [0] * len(layout.modes)
    digits = []
    for axis, mode in enumerate(layout.modes):
        extents = [extent for extent, _ in mode.leaves]
        digits += [(stride, extent, axis, math.prod(extents[:i])) for i, (extent, stride) in enumerate(mode.leaves)]
    for stride, extent, axis, weight in sorted(digits, reverse=True):
        digit = min(max(left, 0) // stride, extent - 1) if stride else 0
        left = left - digit * stride
        index[axis] = index[axis] + digit * weight
    return None if left else tuple(index)


def _allocate(
    space: str,
    dtype: DType,
    shape: Shape | Layout | Swizzled,
    swizzle: int | None,
    align: int,
    reuses: tuple[Buffer, ...] = (),
) -> Tensor:
    dtype = storable(dtype)
    if not isinstance(align, int) or align not in [2**n for n in range(11)]:
        raise CompileError(f"align must be a power of two up to 1024; found {align!r}")
    shuffle = None
    skew = 0
    if not isinstance(shape, Layout | Swizzled):
        extents = static_shape(shape)
        layout, shuffle = (_row_major(extents), None) if swizzle is None else _in_boxes(extents, swizzle, dtype)
        nbytes = layout.size * dtype.itemsize
        nbytes += -nbytes % 128 if swizzle else 0  # bytes trade places within a line of 128
    else:
        layout = shape.layout if isinstance(shape, Swizzled) else shape
        static_shape([extent for extent, _ in layout.leaves])
        numbers = [getattr(shape, "offset", 0), *(s.bits if isinstance(s, Xor) else s for _, s in layout.leaves)]
        if swizzle is not None or not all(isinstance(n, int) and n >= 0 for n in numbers):
            raise CompileError(
                f"cannot allocate {shape}" + " with a further swizzle" * (swizzle is not None),
                "give a shape, or a layout whose strides are compile-time numbers of elements and not negative",
            )
        nbytes = shape.cosize * dtype.itemsize
        if isinstance(shape, Swizzled):
            shuffle = _in_bytes(shape.swizzle, dtype.itemsize)
            skew = shape.offset * dtype.itemsize
        elif any(isinstance(stride, Xor) for _, stride in layout.leaves):
            layout, shuffle = _by_xor(layout, dtype.itemsize)
    align = max(align, dtype.itemsize, ROWS_PER_PERIOD * (shuffle.span or 0) if shuffle else 0)
    index_at = functools.partial(_index_at, layout, shuffle, skew, dtype.itemsize)
    pointer = Value(
        builder().allocate(
            Buffer(
                space,
                dtype,
                nbytes,
                align,
                index_at=index_at,
                reuses=reuses,
                element_bytes=layout.size * dtype.itemsize,
            )
        )
    )
    return Tensor(modes.of_layout(layout), (), pointer, dtype, shuffle, skew)


def _reused(array: Tensor) -> Buffer:
    buffer = static_place(array._pointer._node)[0] if isinstance(array, Tensor) else None
    if buffer is None or buffer.space != "shared":
        raise CompileError(f"reuses takes arrays from lw.shared; found {array!r}", "pass what that call returned")
    if known(array.nbytes) != buffer.element_bytes:
        raise CompileError(f"reuses takes whole arrays; found {array!r}, which is a part of one", "allocate it apart")
    return buffer


def shared(
    dtype: DType,
    shape: Shape | Layout | Swizzled,
    *,
    swizzle: int | None = None,
    align: int = 16,
    reuses: Tensor | Sequence[Tensor] = (),
) -> Tensor:
    """An uninitialised array in the block's shared memory. Each traced call makes its own.

    `shape` is row-major, or a layout. `swizzle` is a span of 32, 64 or 128 bytes, as TMA and wgmma have it.
    `reuses` names the arrays that are never in use while this one is. It may then lie in their bytes.
    """
    others = reuses if isinstance(reuses, Sequence) else [reuses]
    return _allocate("shared", dtype, shape, swizzle, align, tuple(map(_reused, others)))


def local(dtype: DType, shape: Shape | Layout) -> Tensor:
    """An uninitialised array of each lane's own. It stays in registers while its indices are compile-time numbers."""
    return _allocate("local", dtype, shape, None, 16)
