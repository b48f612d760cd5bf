"""Finds the tcgen05 instructions that move a tile from or to tensor memory, or a shared tensor into it."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lanewise.frontend.intrinsics import threads
from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.scalars.values import Vector
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.nodes import Array
from lanewise.ir.source import CompileError
from lanewise.isa.nvidia import tcgen05
from lanewise.isa.nvidia.tcgen05_operands import (
    BAND,
    COLUMNS,
    COPY_SHAPES,
    LANES,
    MOST_REGISTERS,
    MOVE_SHAPES,
    WARP,
    fragment,
)
from lanewise.tiles import descriptors
from lanewise.tiles.distribution import Digit, Distribution, coordinates, count, cut, with_places
from lanewise.tiles.groups import Group
from lanewise.tiles.tmem.tensor_memory import LANE_BYTES, WORD, TensorMemory


def _require_static(view: Tensor) -> None:
    numbers = [n for mode in view._modes for leaf in mode for n in leaf]
    if view._limits or view.dtype.bits > 32 or not view.ndim or not all(isinstance(n, int) and n >= 0 for n in numbers):
        raise CompileError(
            f"a move of tensor memory needs a shape known while compiling, no edge, and at most 32 bits; found {view!r}"
        )


def byte_offsets(view: Tensor) -> Array:
    _require_static(view)
    return np.broadcast_to(view.layout(*np.indices(view.shape)) * view.dtype.itemsize, view.shape)


def by_lanes(view: TensorMemory, size: int) -> Distribution:
    """A thread for each lane. Threads that are left over divide the columns."""
    _require_static(view)
    leaves = []
    for axis, mode in enumerate(view._modes):
        step = 1
        for extent, stride in mode:
            leaves += [(stride, Digit(extent, axis, step))] * (extent > 1)
            step *= extent
    leaves.sort(key=lambda leaf: leaf[0])
    values = [digit for stride, digit in leaves if stride < view._lane_stride]
    lanes = [(stride // view._lane_stride, digit) for stride, digit in leaves if stride >= view._lane_stride]

    def take(parts: int) -> list[Digit]:
        for i in reversed(range(len(values))):
            if parts and values[i].extent % parts == 0:
                values[i], taken = cut(values[i], values[i].extent // parts)
                return [taken]
        if parts == 1:
            return []
        raise CompileError(f"{size} threads cannot share {view!r}", "give each warp 16 or 32 of its own lanes")

    own = [digit for stride, digit in lanes if stride < WARP]
    halves = [] if count(own) != BAND else take(2) if count(values) > 1 else [Digit(2)]  # both hold a lone column
    found = own + halves + [digit for stride, digit in lanes if stride >= WARP]
    found += take(size // count(found) if size % count(found) == 0 else 0)
    return Distribution(tuple(found), tuple(values), view.shape)


class _Move(NamedTuple):
    address: Any
    options: dict[str, Any]
    repeats: int
    values: list[int]  # of the tile, in the order of the instruction's bytes


def _shape_for(steps: Array) -> dict[str, Any] | None:
    """From the address of each thread of a warp, relative to the first's."""
    for shape in MOVE_SHAPES:
        lanes, columns = (x[:, 0] for x in fragment(shape, 1))
        offset = int(steps[BAND]) if shape == "16x32bx2" else 0
        if offset < COLUMNS and np.array_equal(steps, (lanes << 16) + columns + np.arange(WARP) // BAND * offset):
            return {"shape": shape, "half_split_offset": offset if shape == "16x32bx2" else None}
    return None


def _plan(view: TensorMemory, spread: Distribution, group: Group, mask: Any) -> list[_Move]:
    offsets = byte_offsets(view)
    warps = group.size // WARP
    per_word = max(WORD // view.dtype.itemsize, 1)
    error = CompileError(
        f"no tcgen05 instruction moves {spread} from or to {view!r}",
        "use view.layout_for(group), in which each warp has its own lanes and each thread whole columns",
    )
    if mask is not True:
        raise CompileError("a move of tensor memory takes no mask")
    if group.size % WARP or group._first % WARP or group.blocks > 1 or not spread.shape == spread.extents == view.shape:
        raise error
    firsts = coordinates(spread.threads, np.arange(group.size)[:, None], view.ndim)
    table = offsets[tuple(first + held for first, held in zip(firsts, np.array(spread.held()).T, strict=True))]
    own = table[0]
    by_thread = table[:WARP, 0]
    by_warp = table[::WARP, 0]
    options = _shape_for(by_thread // WORD)
    if not options or len(own) % per_word or (table != (by_warp[:, None] + by_thread).reshape(-1, 1) + own).any():
        raise error
    order = np.argsort(own).reshape(-1, per_word)
    if (table[:, 0] % WORD).any() or (
        own[order] != own[order[:, :1]] // WORD * WORD + np.arange(0, WORD, view.dtype.itemsize)
    ).any():
        raise error
    if warps % 4 == 0 and (by_warp // LANE_BYTES // WARP != (group._first // WARP + np.arange(warps)) % 4).any():
        raise CompileError(
            f"warp w of a block can reach only lanes from w % 4 * 32 on, and {group!r} with {spread} needs others",
            "start the group on a multiple of 4 warps",
        )
    group._require_active()
    rank = (threads.warp_idx - group._first // WARP) % warps * WARP
    start = view.at(*coordinates(spread.threads, rank, view.ndim)).address
    left = dict(zip((own[order[:, 0]] // WORD).tolist(), order.tolist(), strict=True))
    moves = []
    if len(left) < len(order):
        raise error
    while left:
        first = min(left)
        registers = MOST_REGISTERS
        each = MOVE_SHAPES[options["shape"]][0]
        while True:
            lanes, columns = fragment(options["shape"], registers)
            if left.keys() >= set(words := (first + (lanes[0] << 16) + columns[0]).tolist()):
                break
            if (registers := registers // 2) < each:
                raise error
        moves.append(_Move(start + first, options, registers // each, [v for word in words for v in left.pop(word)]))
    return moves


def load(view: TensorMemory, spread: Distribution, group: Group, mask: Any) -> Any:
    moves = _plan(view, spread, group, mask)
    words = vector([tcgen05.tcgen05_ld(move.address, count=move.repeats, **move.options) for move in moves])
    tcgen05.tcgen05_wait("ld")
    return words.view(view.dtype)[np.argsort([value for move in moves for value in move.values]).tolist()]


def store(regs: Vector, view: TensorMemory, spread: Distribution, group: Group, mask: Any) -> None:
    copies = [(place, digit.extent) for place, digit in with_places(spread.threads) if digit.axis is None]
    if copies not in ([], [(BAND, 2)]):  # the halves of a warp write as one instruction
        raise CompileError(f"a tile with {spread} has copies in several threads, which would all be stored")
    converted = view.dtype(regs)
    for move in _plan(view, spread, group, mask):
        tcgen05.tcgen05_st(move.address, converted[move.values], **move.options)
    tcgen05.tcgen05_wait("st")


def copy(src: Any, dst: TensorMemory) -> None:
    """Where `src` broadcasts, the instruction repeats its rows in other lanes."""
    if not (isinstance(src, Tensor) and src.space == "shared" and src.dtype is dst.dtype):
        raise CompileError(f"tcgen05.cp copies to {dst!r} from shared memory of that type; found {src!r}")
    descriptors.require_placed("tcgen05", "the source", src)
    places = byte_offsets(dst).ravel()
    itemsize = dst.dtype.itemsize
    order = np.argsort(places)
    order = order.reshape(LANES, -1) if len(order) % LANES == 0 else order[None]
    columns = places[order[0]]
    if len(order) < LANES or (places[order] != np.arange(LANES)[:, None] * LANE_BYTES + columns).any():
        raise CompileError(f"tcgen05.cp fills the same columns of all {LANES} lanes; found {dst!r}")
    table = byte_offsets(src.broadcast_to(dst.shape)).ravel()[order]
    for shape, (nbytes, rows) in COPY_SHAPES.items():
        width = nbytes // itemsize
        sources = table[np.unique(rows, return_index=True)[1]]
        if len(columns) % width or (sources[rows] != table).any():
            continue
        pieces = columns.reshape(-1, width)
        found = descriptors.fit("tcgen05", src, sources.reshape(1, len(sources), -1, width).swapaxes(1, 2), False)
        if found and (pieces == pieces[:, :1] // WORD * WORD + np.arange(0, nbytes, itemsize)).all():
            for i, first in enumerate(pieces[:, 0].tolist()):
                tcgen05.tcgen05_cp(dst.address + first // WORD, found.of(0, i), shape=shape, cta_group=dst.cta_group)
            return
    raise CompileError(
        f"no tcgen05.cp copies {src!r}, whose layout is {src.layout}, to {dst!r}",
        "allocate it with lw.shared(..., swizzle=128), and copy multiples of 16 bytes of each row",
    )
