"""The copies that one thread hands to TMA: boxes of tensor maps, and plain runs of bytes."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import partial

from lanewise.frontend.scalars.values import Integer, Scalar, known
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.tensor_map import Box
from lanewise.frontend.tensors.views import View
from lanewise.frontend.trace import builder
from lanewise.ir.source import CompileError
from lanewise.isa.nvidia.bulk_copy import cp_async_bulk
from lanewise.isa.nvidia.tensor_copy import cp_async_bulk_tensor
from lanewise.layout import Layout, coalesce, concat
from lanewise.tiles.pipelines import Barrier


def _row_major(layout: Layout) -> Layout:
    """The offsets of the elements in row-major order."""
    return coalesce(concat(*reversed(layout.modes)))


def _squeezed(shape: Iterable[Integer]) -> list[int | None]:
    """Without extents of 1, and with None for those that are not known while compiling."""
    return [known(size) for size in shape if known(size) != 1]


def _staged(stage: View | Box, box: Box) -> Tensor:
    """The shared side of a copy, once it is known to be laid out as TMA has the box."""
    shape = box.shape
    swizzle = box.map.swizzle
    swizzle_argument = f", swizzle={swizzle}" if swizzle else ""
    fix = f"allocate it as lw.shared(lw.{box.dtype}, {shape}{swizzle_argument})"
    if not isinstance(stage, Tensor) or stage.space == "global" or stage.dtype is not box.dtype:
        problem = f"a box of {box.dtype} is copied to or from shared memory of that type; found {stage!r}"
        raise CompileError(problem, fix)
    if stage._limits:
        raise CompileError(f"the box has the shape {shape}; found {stage!r} with an edge", fix)
    if _squeezed(stage.shape) != _squeezed(shape):
        raise CompileError(f"the box has the shape {shape}; found {stage!r}", fix)
    if stage.swizzle != swizzle or (stage._swizzling and not swizzle):
        raise CompileError(f"the map's swizzle is {swizzle}, but that of {stage!r} is {stage.swizzle or 'not'}", fix)
    rows = math.prod(shape[:-1])
    columns = shape[-1]
    pitch = max(columns, (swizzle or 0) // box.dtype.itemsize)
    wanted = Layout((rows, columns), (pitch, 1))
    if str(_row_major(stage.layout)) != str(_row_major(wanted)):  # as text, since a stride may be a run-time value
        raise CompileError(f"TMA lays the box out as {wanted}; found {stage.layout}", fix)
    return stage.unswizzled()


def _tensor_operand(box: Box) -> tuple[object, ...]:
    """The map and the box's coordinates, which PTX takes innermost first."""
    return box.map, *reversed(box.start)


def copy_box(
    src: View | Box,
    dst: Tensor | Box,
    barrier: Barrier | Tensor | None,
    multicast: Scalar | None,
    cache_hint: Scalar | str | None,
    cta_group: int,
) -> None:
    """One of `src` and `dst` is a box."""
    start = partial(cp_async_bulk_tensor, cache_hint=cache_hint, cta_group=cta_group)
    if isinstance(src, Box):
        start(_staged(dst, src), _tensor_operand(src), barrier, multicast)
    elif isinstance(dst, Box):
        start(_tensor_operand(dst), _staged(src, dst), barrier, multicast)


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
    cp_async_bulk(dst, src, dst.nbytes, barrier, multicast, cache_hint=cache_hint)
