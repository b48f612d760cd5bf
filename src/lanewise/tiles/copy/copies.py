"""`lw.copy`: one thread copies a view."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from lanewise.frontend.intrinsics.functions import maximum, minimum, where
from lanewise.frontend.scalars.values import fold_constant, known
from lanewise.frontend.tensors import runs
from lanewise.frontend.tensors.runs import Edge, Elements, Mask
from lanewise.frontend.tensors.tensor import Tensor, converted
from lanewise.frontend.tensors.tensor_map import Box
from lanewise.frontend.tensors.views import View
from lanewise.frontend.tracer.interpreter import device
from lanewise.ir.source import CompileError
from lanewise.isa.nvidia.async_copy import cp_async
from lanewise.isa.nvidia.bulk_copy import cp_async_bulk
from lanewise.isa.nvidia.tcgen05 import tcgen05_cp
from lanewise.isa.nvidia.tensor_copy import cp_async_bulk_tensor
from lanewise.tiles.copy import bulk
from lanewise.tiles.tmem import moves
from lanewise.tiles.tmem.tensor_memory import TensorMemory

_SIZES = (16, 8, 4)  # of one cp.async


def copy(
    src: Any,
    dst: Any,
    *,
    using: Any = None,
    mask: Any = True,
    fill: Any = None,
    barrier: Any = None,
    multicast: Any = None,
    cache_hint: Any = None,
    cta_group: int = 1,
) -> None:
    """This thread copies `src`, which may broadcast, to `dst`, by the widest accesses that are provably safe.

    Where `mask` is false, `dst` gets `fill`, or with no `fill` stays as it is. Past the edge of `src` it gets `fill` or
    0. `using=nv.cp_async` starts asynchronous copies, for the caller to commit and await.

    A box of a tensor map goes by TMA, and with `using=nv.cp_async_bulk` so does a run of bytes. A load then counts on
    `barrier`, in each block of the mask `multicast`; a store joins the thread's bulk commit group. With
    `cta_group=2`, a box may count on a barrier of the other block of its pair.

    From shared to tensor memory it starts `tcgen05.cp`, for the caller to commit.
    """
    if isinstance(dst, TensorMemory):
        options = fill, barrier, multicast, cache_hint
        if mask is not True or using not in (None, tcgen05_cp) or cta_group != 1 or any(x is not None for x in options):
            raise CompileError(
                "a copy to tensor memory takes no options", "complete it with nv.tcgen05_commit(barrier)"
            )
        return moves.copy(src, dst)
    is_box = isinstance(src, Box) or isinstance(dst, Box)
    if cta_group != 1 and not is_box:
        raise CompileError("cta_group is for a tensor map's box")
    if not is_box and not (isinstance(src, Tensor if using else View) and isinstance(dst, Tensor)):
        raise CompileError(f"lw.copy takes two tensors, or a box and a tensor; found {src!r} and {dst!r}")
    if is_box or using is cp_async_bulk:
        if mask is not True or fill is not None or (is_box and using not in (None, cp_async_bulk_tensor)):
            raise CompileError("the copy engine takes no mask or fill, and a box no other instruction")
        start: Callable[..., None] = partial(bulk.copy_box, cta_group=cta_group) if is_box else bulk.copy_bytes
        return start(src, dst, barrier, multicast=multicast, cache_hint=cache_hint)
    if any(option is not None for option in (barrier, multicast, cache_hint)):
        raise CompileError("barrier, multicast and cache_hint are for a tensor map's box, or using=nv.cp_async_bulk")
    Elements(dst)  # which refuses a shape that one thread cannot hold
    src = src.broadcast_to(dst.shape)
    if using is cp_async:
        return _copy_async(src, dst, mask, fill)
    if using is not None:
        raise CompileError(f"lw.copy cannot use {using!r}", "pass nv.cp_async, nv.cp_async_bulk or nothing")
    if fill is None:
        dst.store(src.load(mask=mask), mask=mask)
    elif isinstance(src, Tensor) and src.dtype is dst.dtype:
        dst.store(src.load(mask=mask, fill=fill))
    else:
        dst.store(where(runs.flags_of(src, mask), dst.dtype(src.load(mask=mask)), converted(fill, dst.dtype)))
    return None


@device
def _start(dst: Tensor, src: Tensor, size: int, count: Any, wanted: Any) -> None:
    if wanted:
        cp_async(dst, src, size, None if known(count) == size else count)


def _copy_async(src: Tensor, dst: Tensor, mask: Any, fill: Any) -> None:
    """The source's edge does not break runs, since each copy can be told how many of its bytes to read."""
    if (src.space, dst.space, src.dtype) != ("global", "shared", dst.dtype):
        raise CompileError(f"cp.async copies from global to shared memory, unconverted; found {src!r} and {dst!r}")
    if fill is not None and (not isinstance(fill, int | float) or repr(float(fill)) != "0.0"):
        raise CompileError(f"cp.async can fill only with zeros; found fill={fill!r}")
    source = Elements(src)
    target = Elements(dst)
    flags = Mask(mask, dst.shape)
    itemsize = dst.dtype.itemsize
    src_edges, dst_edges = ([Edge(limit) for limit in view._limits] for view in (src, dst))
    for run in runs.plan([target, source], [flags, *dst_edges])[0]:
        while run:
            to, piece = dst._pieces(target, run)[0]
            start = src._pieces(source, piece)[0][0]
            most = min(len(piece) * itemsize, to._start.facts.align, start._start.facts.align)
            size = next((size for size in _SIZES if itemsize <= size <= most), None)
            if size is None:
                raise CompileError(
                    f"cp.async moves at least 4 aligned bytes, but here only {most} are provably adjacent, aligned "
                    "and under one flag",
                    "give each thread a longer run, promise its alignment with lw.assume, or leave out `using`",
                )
            piece = run[: size // itemsize]
            run = run[size // itemsize :]
            count = _bytes_inside(src_edges, piece, itemsize)
            flag = flags.flag(piece[0])
            wanted = runs.flag_of(dst_edges, piece[0])
            count, wanted = (count, wanted & flag) if fill is None else (where(flag, count, 0), wanted)
            _start(to, start, size, fold_constant(count), wanted)


def _bytes_inside(edges: list[Edge], piece: list[int], itemsize: int) -> Any:
    """The hardware reads that many bytes of a piece, and makes the rest zeros."""
    count: Any = len(piece) * itemsize
    for edge in edges:
        offsets = [edge.offsets[i] for i in piece]
        if not runs.ragged([edge], [piece]):
            count = where(edge.flag(piece[0]), count, 0)
        elif offsets == list(range(offsets[0], offsets[0] + len(piece))):
            count = minimum(count, minimum(maximum(edge.room - offsets[0], 0), len(piece)) * itemsize)
        else:
            raise CompileError("the source's edge may cut a run in a way that cp.async cannot", "leave out `using`")
    return count
