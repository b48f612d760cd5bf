"""The copies that one thread hands to TMA: boxes of tensor maps, and plain runs of bytes."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from functools import partial

from lanewise.frontend.scalars.values import Integer, Scalar, known
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.tensor_map import Box, MappedArray
from lanewise.frontend.tensors.views import View
from lanewise.frontend.trace import builder
from lanewise.ir.source import CompileError
from lanewise.isa.nvidia.bulk_copy import cp_async_bulk, cp_reduce_async_bulk
from lanewise.isa.nvidia.bulk_operands import require_no_barrier
from lanewise.isa.nvidia.tensor_copy import cp_async_bulk_tensor, cp_reduce_async_bulk_tensor
from lanewise.isa.record import require_one_of
from lanewise.layout import Layout, coalesce, concat
from lanewise.tiles.pipelines import Barrier


def _row_major(layout: Layout) -> Layout:
    """The offsets of the elements in row-major order."""
    return coalesce(concat(*reversed(layout.modes)))


def _squeezed(shape: Iterable[Integer]) -> list[int | None]:
    """Without extents of 1, and with None for those that are not known while compiling."""
    return [known(size) for size in shape if known(size) != 1]


def _pieces(stage: View | Box, box: Box) -> Iterator[tuple[Tensor, tuple[Scalar | MappedArray, ...]]]:
    """For each instruction, its shared side, and the map with the coordinates, which PTX takes innermost first."""
    kind = box.map._type
    shape = box.shape
    piece = kind.piece.shape
    matrices = shape if piece == shape else tuple(n for n in shape if n > 1)
    swizzle = box.map.swizzle
    swizzle_argument = f", swizzle={swizzle}" if swizzle else ""
    fix = f"allocate it as lw.shared(lw.{box.dtype}, {matrices}{swizzle_argument})"
    if not isinstance(stage, Tensor) or stage.space == "global" or stage.dtype is not box.dtype:
        problem = f"a box of {box.dtype} is copied to or from shared memory of that type; found {stage!r}"
        raise CompileError(problem, fix)
    if stage._limits:
        raise CompileError(f"the box has the shape {shape}; found {stage!r} with an edge", fix)
    if _squeezed(stage.shape) != _squeezed(shape):
        raise CompileError(f"the box has the shape {shape}; found {stage!r}", fix)
    if stage.swizzle != swizzle or (stage._swizzling and not swizzle):
        raise CompileError(f"the map's swizzle is {swizzle}, but that of {stage!r} is {stage.swizzle or 'not'}", fix)
    rows = math.prod(piece[:-1])
    columns = piece[-1]
    pitch = max(columns, (swizzle or 0) // box.dtype.itemsize)
    wanted = Layout((rows, columns), (pitch, 1))
    for index in itertools.product(*(range(n // each) for n, each in zip(shape, piece, strict=True))):
        part = stage if piece == shape else stage.reshape(shape).tile(piece, index)
        if str(_row_major(part.layout)) != str(_row_major(wanted)):  # as text, since a stride may be a run-time value
            raise CompileError(f"TMA lays the box out as {wanted}; found {part.layout}", fix)
        steps = zip(box.start, index, piece, kind.element_strides, strict=True)
        start = [first + i * n * stride for first, i, n, stride in steps]
        yield part.unswizzled(), (box.map, *reversed(start))


def copy_box(
    src: View | Box,
    dst: Tensor | Box,
    barrier: Barrier | Tensor | None,
    multicast: Scalar | None,
    cache_hint: Scalar | str | None,
    cta_group: int,
    op: str | None,
) -> None:
    """One of `src` and `dst` is a box."""
    start = partial(cp_async_bulk_tensor, cache_hint=cache_hint, cta_group=cta_group)
    if isinstance(src, Box):
        if op is not None:
            raise CompileError("TMA combines only what it stores", "leave out `op` for a load")
        for stage, place in _pieces(dst, src):
            start(stage, place, barrier, multicast)
    elif isinstance(dst, Box):
        for stage, place in _pieces(src, dst):
            if op is None:
                start(place, stage, barrier, multicast)
            else:
                require_no_barrier(barrier, multicast)
                require_one_of("cta_group", cta_group, (1,))
                cp_reduce_async_bulk_tensor(place, stage, op=op, cache_hint=cache_hint)


def _is_one_run(view: Tensor) -> bool:
    if view._limits or view._swizzling:
        return False
    strides = [known(stride) for _, stride in _row_major(view.layout).leaves]
    return strides == [1]


def copy_bytes(
    src: Tensor,
    dst: Tensor,
    barrier: Barrier | Tensor | None,
    multicast: Scalar | None,
    cache_hint: Scalar | str | None,
    op: str | None,
) -> None:
    if src.dtype is not dst.dtype or list(map(known, src.shape)) != list(map(known, dst.shape)):
        raise CompileError(f"a bulk copy is between tensors of one type and shape; found {src!r} and {dst!r}")
    for view in (src, dst):
        if not _is_one_run(view):
            raise CompileError(
                f"a bulk copy moves one run of bytes, with no edge or swizzle; found {view!r} with the layout "
                f"{view.layout}",
                "slice it, as in t[i : i + n], or use a lw.TensorMap",
            )
    if known(dst.nbytes) is None:
        builder().check((dst.size == src.size)._node, "out-of-bounds", "the two sides of this copy differ in size")
    if op is None:
        cp_async_bulk(dst, src, dst.nbytes, barrier, multicast, cache_hint=cache_hint)
    elif multicast is None:
        cp_reduce_async_bulk(dst, src, dst.nbytes, barrier, op=op, cache_hint=cache_hint)
    else:
        raise CompileError("a copy with `op` cannot be multicast", "copy to each block in turn")
