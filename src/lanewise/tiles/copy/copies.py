"""`lw.copy`: one thread copies a view."""

from __future__ import annotations

from lanewise.frontend.intrinsics.functions import maximum, minimum, where
from lanewise.frontend.scalars.values import Integer, Scalar, Value, fold_constant, known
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
from lanewise.isa.record import Instruction
from lanewise.tiles.copy import bulk
from lanewise.tiles.pipelines import Barrier
from lanewise.tiles.tmem import moves
from lanewise.tiles.tmem.tensor_memory import TensorMemory

_SIZES = (16, 8, 4)  # of one cp.async


def copy(
    src: View | Box,
    dst: Tensor | Box,
    *,
    using: Instruction[...] | None = None,
    mask: Scalar = True,
    fill: Scalar | None = None,
    barrier: Barrier | Tensor | None = None,
    multicast: Scalar | None = None,
    cache_hint: Scalar | str | None = None,
    cta_group: int = 1,
    op: str | None = None,
) -> None:
    """This thread copies `src`, which may broadcast, to `dst`, by the widest accesses that are provably safe.

    Where `mask` is false, `dst` gets `fill`, or with no `fill` stays as it is. Past the edge of `src` it gets `fill` or
    0. `using=nv.cp_async` starts asynchronous copies, for the caller to commit and await.

    A box of a tensor map goes by TMA, and with `using=nv.cp_async_bulk` so does a run of bytes. A load then counts on
    `barrier`, in each block of the mask `multicast`; a store joins the thread's bulk commit group. With
    `cta_group=2`, a box may count on a barrier of the other block of its pair. With `op`, such as "add", a store
    combines each element with that of `dst` atomically.

    From shared to tensor memory it starts `tcgen05.cp`, for the caller to commit.
    """
    is_masked = mask is not True or fill is not None
    has_tma_options = any(option is not None for option in (barrier, multicast, cache_hint, op))
    tma_misuse = "TMA takes no mask or fill, and a box no other instruction"

    if isinstance(dst, TensorMemory):
        if is_masked or has_tma_options or using not in (None, tcgen05_cp) or cta_group != 1:
            fix = "complete it with nv.tcgen05_commit(barrier)"
            raise CompileError("a copy to tensor memory takes no options", fix)
        return moves.copy(src, dst)

    if isinstance(src, Box) or isinstance(dst, Box):
        if is_masked or using not in (None, cp_async_bulk_tensor):
            raise CompileError(tma_misuse)
        return bulk.copy_box(src, dst, barrier, multicast, cache_hint, cta_group, op)

    if cta_group != 1:
        raise CompileError("cta_group is for a tensor map's box")
    source_kind = Tensor if using else View  # an instruction needs memory to read, which `lw.indices` lacks
    if not (isinstance(src, source_kind) and isinstance(dst, Tensor)):
        raise CompileError(f"lw.copy takes two tensors, or a box and a tensor; found {src!r} and {dst!r}")
    if using is cp_async_bulk and isinstance(src, Tensor):
        if is_masked:
            raise CompileError(tma_misuse)
        return bulk.copy_bytes(src, dst, barrier, multicast, cache_hint, op)

    if has_tma_options:
        raise CompileError(
            "op, barrier, multicast and cache_hint are for a tensor map's box, or using=nv.cp_async_bulk"
        )
    Elements(dst)  # which refuses a shape that one thread cannot hold
    src = src.broadcast_to(dst.shape)
    if using is cp_async and isinstance(src, Tensor):
        return _copy_async(src, dst, mask, fill)
    if using is not None:
        raise CompileError(f"lw.copy cannot use {using!r}", "pass nv.cp_async, nv.cp_async_bulk or nothing")
    return _copy_through_registers(src, dst, mask, fill)


def _copy_through_registers(src: View, dst: Tensor, mask: Scalar, fill: Scalar | None) -> None:
    if fill is None:
        dst.store(src.load(mask=mask), mask=mask)
    elif isinstance(src, Tensor) and src.dtype is dst.dtype:
        dst.store(src.load(mask=mask, fill=fill))
    else:  # the fill is in the type of `dst`, and that of `src` may not hold it
        is_loaded = runs.flags_of(src, mask)
        values = dst.dtype(src.load(mask=mask))
        dst.store(where(is_loaded, values, converted(fill, dst.dtype)))


@device
def _start(dst: Tensor, src: Tensor, size: int, src_size: Integer | None, is_wanted: Value | bool) -> None:
    if is_wanted:
        cp_async(dst, src, size, src_size)


def _is_positive_zero(fill: Scalar) -> bool:
    return isinstance(fill, int | float) and repr(float(fill)) == "0.0"


def _copy_async(src: Tensor, dst: Tensor, mask: Scalar, fill: Scalar | None) -> None:
    """The source's edge does not break runs, since each copy can be told how many of its bytes to read."""
    if src.space != "global" or dst.space != "shared" or src.dtype is not dst.dtype:
        raise CompileError(f"cp.async copies from global to shared memory, unconverted; found {src!r} and {dst!r}")
    if fill is not None and not _is_positive_zero(fill):
        raise CompileError(f"cp.async can fill only with zeros; found fill={fill!r}")
    src_elements = Elements(src)
    dst_elements = Elements(dst)
    flags = Mask(mask, dst.shape)
    itemsize = dst.dtype.itemsize
    src_edges = [Edge(limit) for limit in src._limits]
    dst_edges = [Edge(limit) for limit in dst._limits]
    adjacent_runs, _ = runs.plan([dst_elements, src_elements], [flags, *dst_edges])
    for run in adjacent_runs:
        while run:
            dst_place, adjacent = dst._pieces(dst_elements, run)[0]
            src_place, _ = src._pieces(src_elements, adjacent)[0]
            most = min(len(adjacent) * itemsize, dst_place._start.facts.align, src_place._start.facts.align)
            size = _widest_copy(itemsize, most)
            piece = run[: size // itemsize]
            run = run[size // itemsize :]

            src_size = _bytes_inside(src_edges, piece, itemsize)
            flag = flags.flag(piece[0])
            is_wanted = runs.flag_of(dst_edges, piece[0])
            if fill is None:
                is_wanted = is_wanted & flag
            else:
                src_size = where(flag, src_size, 0)
            is_whole = known(src_size) == size
            _start(dst_place, src_place, size, None if is_whole else fold_constant(src_size), is_wanted)


def _widest_copy(itemsize: int, most: int) -> int:
    for size in _SIZES:
        if itemsize <= size <= most:
            return size
    raise CompileError(
        f"cp.async moves at least 4 aligned bytes, but here only {most} are provably adjacent, aligned "
        "and under one flag",
        "give each thread a longer run, promise its alignment with lw.assume, or leave out `using`",
    )


def _bytes_inside(edges: list[Edge], piece: list[int], itemsize: int) -> Integer:
    """The hardware reads that many bytes of a piece, and makes the rest zeros."""
    nbytes: Integer = len(piece) * itemsize
    for edge in edges:
        offsets = [edge.offsets[i] for i in piece]
        first = offsets[0]
        if not runs.ragged([edge], [piece]):
            nbytes = where(edge.flag(piece[0]), nbytes, 0)
        elif offsets == list(range(first, first + len(piece))):
            room = maximum(edge.room - first, 0)
            elements_inside = minimum(room, len(piece))
            nbytes = minimum(nbytes, elements_inside * itemsize)
        else:
            raise CompileError("the source's edge may cut a run in a way that cp.async cannot", "leave out `using`")
    return nbytes
