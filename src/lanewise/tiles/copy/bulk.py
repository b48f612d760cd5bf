"""The copies that one thread hands to the copy engine: boxes of tensor maps, and plain runs of bytes."""

from __future__ import annotations

import math
from typing import Any

from lanewise.frontend.scalars.values import known
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.tensor_map import Box
from lanewise.frontend.trace import builder
from lanewise.ir.source import CompileError
from lanewise.isa.nvidia.bulk_copy import cp_async_bulk
from lanewise.isa.nvidia.tensor_copy import cp_async_bulk_tensor
from lanewise.layout import Layout, coalesce, concat


def _in_order(layout: Layout) -> Any:
    """The offsets of the elements in row-major order."""
    return coalesce(concat(*reversed(layout.modes)))


def _staged(stage: Any, box: Box) -> Tensor:
    """The shared side of a copy, once it is known to be laid out as the engine has the box."""
    shape = box.shape
    swizzle = box.map.swizzle
    fix = f"allocate it as lw.shared(lw.{box.dtype}, {shape}" + f", swizzle={swizzle}" * bool(swizzle) + ")"
    if not isinstance(stage, Tensor) or stage.space == "global" or stage.dtype is not box.dtype:
        raise CompileError(
            f"a box of {box.dtype} is copied to or from shared memory of that type; found {stage!r}", fix
        )
    if stage._limits or [known(n) for n in stage.shape if known(n) != 1] != [n for n in shape if n != 1]:
        raise CompileError(
            f"the box has the shape {shape}; found {stage!r}" + " with an edge" * bool(stage._limits), fix
        )
    if stage.swizzle != swizzle or (stage._swizzling and not swizzle):
        raise CompileError(f"the map's swizzle is {swizzle}, but that of {stage!r} is {stage.swizzle or 'not'}", fix)
    pitch = max(shape[-1], (swizzle or 0) // box.dtype.itemsize)
    wanted = Layout((math.prod(shape[:-1]), shape[-1]), (pitch, 1))
    if str(_in_order(stage.layout)) != str(_in_order(wanted)):
        raise CompileError(f"the copy engine lays the box out as {wanted}; found {stage.layout}", fix)
    return stage.unswizzled()


def copy_box(src: Any, dst: Any, barrier: Any, **options: Any) -> None:
    if isinstance(src, Box):
        cp_async_bulk_tensor(_staged(dst, src), (src.map, *reversed(src.start)), barrier, **options)
    else:
        cp_async_bulk_tensor((dst.map, *reversed(dst.start)), _staged(src, dst), barrier, **options)


def copy_bytes(src: Any, dst: Any, barrier: Any, **options: Any) -> None:
    if src.dtype is not dst.dtype or list(map(known, src.shape)) != list(map(known, dst.shape)):
        raise CompileError(f"a bulk copy is between tensors of one type and shape; found {src!r} and {dst!r}")
    for view in (src, dst):
        if view._limits or view._swizzling or [known(stride) for _, stride in _in_order(view.layout).leaves] != [1]:
            raise CompileError(
                f"a bulk copy moves one run of bytes, with no edge or swizzle; found {view!r} with the layout "
                f"{view.layout}",
                "slice it, as in t[i : i + n], or use a lw.TensorMap",
            )
    if known(dst.nbytes) is None:
        builder().check((dst.size == src.size)._node, "out-of-bounds", "the two sides of this copy differ in size")
    cp_async_bulk(dst, src, dst.nbytes, barrier, **options)
