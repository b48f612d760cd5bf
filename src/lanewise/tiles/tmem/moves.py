"""Finds the tcgen05 instructions that move a tile from or to tensor memory, or a shared tensor into it."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lanewise.frontend.intrinsics import threads
from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.scalars.values import Value, Vector
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.tensor_map import Box
from lanewise.frontend.tensors.views import View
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
from lanewise.tiles.tmem.tensor_memory import LANE_BYTES, QUARTERS, WORD, TensorMemory


class _Shape(NamedTuple):
    """Of a `tcgen05.ld` or `tcgen05.st`."""

    name: str
    half_split_offset: int | None


class _Move(NamedTuple):
    address: Value
    shape: _Shape
    repeats: int
    values: list[int]  # of the tile, in the order of the instruction's bytes


def _require_static(view: Tensor) -> None:
    numbers = [number for mode in view._modes for leaf in mode for number in leaf]
    is_static = all(isinstance(number, int) and number >= 0 for number in numbers)
    if view._limits or view.dtype.bits > 32 or not view.ndim or not is_static:
        raise CompileError(
            f"a move of tensor memory needs a shape known while compiling, no edge, and at most 32 bits; found {view!r}"
        )


def byte_offsets(view: Tensor) -> Array:
    _require_static(view)
    offsets = view.layout(*np.indices(view.shape))
    return np.broadcast_to(offsets * view.dtype.itemsize, view.shape)


def _digits_by_stride(view: TensorMemory) -> list[tuple[int, Digit]]:
    """Each leaf of its layout as a digit, with its stride, the smallest first."""
    leaves = []
    for axis, mode in enumerate(view._modes):
        step = 1
        for extent, stride in mode:
            if extent > 1:
                leaves.append((stride, Digit(extent, axis, step)))
            step *= extent
    return sorted(leaves, key=lambda leaf: leaf[0])


def by_lanes(view: TensorMemory, group_size: int) -> Distribution:
    """A thread for each lane. Threads that are left over divide the columns."""
    _require_static(view)
    columns: list[Digit] = []
    within_warp: list[Digit] = []
    across_warps: list[Digit] = []
    for stride, digit in _digits_by_stride(view):
        if stride < view._lane_stride:
            columns.append(digit)
        elif stride < WARP * view._lane_stride:
            within_warp.append(digit)
        else:
            across_warps.append(digit)
    problem = f"{group_size} threads cannot share {view!r}"
    fix = "give each warp 16 or 32 of its own lanes"

    def divide_columns(parts: int) -> Digit:
        """Take a digit for that many threads off the top of the columns."""
        for i in reversed(range(len(columns))):
            if columns[i].extent % parts == 0:
                columns[i], taken = cut(columns[i], columns[i].extent // parts)
                return taken
        if parts > 1:
            raise CompileError(problem, fix)
        return Digit(1)

    if count(within_warp) == BAND:  # the two halves of a warp then share its lanes, and both hold a lone column
        within_warp.append(divide_columns(2) if count(columns) > 1 else Digit(2))
    thread_digits = within_warp + across_warps
    parts, remainder = divmod(group_size, count(thread_digits))
    if remainder:
        raise CompileError(problem, fix)
    thread_digits.append(divide_columns(parts))
    return Distribution(tuple(thread_digits), tuple(columns), view.shape)


def _shape_for(addresses: Array) -> _Shape | None:
    """From the address of each thread of a warp, relative to the first's."""
    half = np.arange(WARP) // BAND
    for name in MOVE_SHAPES:
        lanes, columns = fragment(name, 1)
        is_split = name == "16x32bx2"
        offset = int(addresses[BAND]) if is_split else 0
        expected = (lanes[:, 0] << 16) + columns[:, 0] + half * offset
        if offset < COLUMNS and np.array_equal(addresses, expected):
            return _Shape(name, offset if is_split else None)
    return None


def _offsets_by_thread(offsets: Array, distribution: Distribution) -> Array:
    """A table of `offsets` by thread and value."""
    ranks = np.arange(count(distribution.threads))[:, None]
    firsts = coordinates(distribution.threads, ranks, distribution.ndim)
    held = np.array(distribution.held()).T
    places = tuple(first + steps for first, steps in zip(firsts, held, strict=True))
    return np.asarray(offsets[places])


def _values_by_column(own: Array, itemsize: int) -> Array | None:
    """From a thread's byte offsets: a row of its values for each word. None unless they fill whole words."""
    per_word = max(WORD // itemsize, 1)
    if len(own) % per_word:
        return None
    order = np.argsort(own).reshape(-1, per_word)
    word_starts = own[order[:, :1]] // WORD * WORD
    is_whole = (own[order] == word_starts + np.arange(0, WORD, itemsize)).all()
    return order if is_whole else None


def _cover(words: dict[int, list[int]], shape: _Shape, start: Value) -> list[_Move] | None:
    """The widest instructions that together move the values at each of a thread's `words`, by its address."""
    registers_per_repeat, _ = MOVE_SHAPES[shape.name]
    left = dict(words)
    moves = []
    while left:
        first = min(left)
        registers = MOST_REGISTERS
        while True:
            lanes, columns = fragment(shape.name, registers)
            addresses = (first + (lanes[0] << 16) + columns[0]).tolist()
            if all(address in left for address in addresses):
                break
            registers //= 2
            if registers < registers_per_repeat:
                return None
        values = [value for address in addresses for value in left.pop(address)]
        moves.append(_Move(start + first, shape, registers // registers_per_repeat, values))
    return moves


def _plan(view: TensorMemory, distribution: Distribution, group: Group, mask: Value | bool) -> list[_Move]:
    offsets = byte_offsets(view)
    no_instruction = CompileError(
        f"no tcgen05 instruction moves {distribution} from or to {view!r}",
        "use view.layout_for(group), in which each warp has its own lanes and each thread whole columns",
    )
    if mask is not True:
        raise CompileError("a move of tensor memory takes no mask")
    is_whole_warps = group.size % WARP == 0 and group._first % WARP == 0 and group.blocks == 1
    if not is_whole_warps or not distribution.shape == distribution.extents == view.shape:
        raise no_instruction

    # An instruction adds up three offsets: the warp's, the thread's within it, and the register's.
    table = _offsets_by_thread(offsets, distribution)
    by_warp = table[::WARP, 0]
    by_thread = table[:WARP, 0]
    by_value = table[0]
    thread_starts = (by_warp[:, None] + by_thread).reshape(-1, 1)
    is_separable = (table == thread_starts + by_value).all()
    is_aligned = not (table[:, 0] % WORD).any()
    shape = _shape_for(by_thread // WORD)
    values = _values_by_column(by_value, view.dtype.itemsize)
    if shape is None or values is None or not is_separable or not is_aligned:
        raise no_instruction

    warps = group.size // WARP
    first_warp = group._first // WARP
    needed_quarters = by_warp // LANE_BYTES // WARP
    own_quarters = (first_warp + np.arange(warps)) % QUARTERS
    if warps % QUARTERS == 0 and (needed_quarters != own_quarters).any():
        raise CompileError(
            f"warp w of a block can reach only lanes from w % 4 * 32 on, and {group!r} with {distribution} "
            "needs others",
            "start the group on a multiple of 4 warps",
        )

    group._require_active()
    first_rank_of_warp = (threads.warp_idx - first_warp) % warps * WARP
    start = view.at(*coordinates(distribution.threads, first_rank_of_warp, view.ndim)).address
    addresses = by_value[values[:, 0]] // WORD
    words = dict(zip(addresses.tolist(), values.tolist(), strict=True))
    has_copies = len(words) < len(values)
    moves = None if has_copies else _cover(words, shape, start)
    if moves is None:
        raise no_instruction
    return moves


def load(view: TensorMemory, distribution: Distribution, group: Group, mask: Value | bool) -> Vector:
    moves = _plan(view, distribution, group, mask)
    parts = []
    for address, (shape, offset), repeats, _ in moves:
        parts.append(tcgen05.tcgen05_ld(address, shape=shape, count=repeats, half_split_offset=offset))
    words = vector(parts)
    tcgen05.tcgen05_wait("ld")
    values = [value for move in moves for value in move.values]
    order: list[int] = np.argsort(values).tolist()
    return words.view(view.dtype)[order]


def store(regs: Vector, view: TensorMemory, distribution: Distribution, group: Group, mask: Value | bool) -> None:
    copies = [(place, digit.extent) for place, digit in with_places(distribution.threads) if digit.axis is None]
    if copies not in ([], [(BAND, 2)]):  # the halves of a warp write as one instruction
        raise CompileError(f"a tile with {distribution} has copies in several threads, which would all be stored")
    converted = view.dtype(regs)
    for address, (shape, offset), _, values in _plan(view, distribution, group, mask):
        tcgen05.tcgen05_st(address, converted[values], shape=shape, half_split_offset=offset)
    tcgen05.tcgen05_wait("st")


def _elements_by_lane(dst: TensorMemory) -> tuple[Array, Array]:
    """The row-major numbers of the elements, a row for each lane, and the byte offsets that they have in any lane."""
    offsets = byte_offsets(dst).ravel()
    if len(offsets) % LANES == 0:
        elements = np.argsort(offsets).reshape(LANES, -1)
        within_lane = offsets[elements[0]]
        lane_starts = np.arange(LANES)[:, None] * LANE_BYTES
        if (offsets[elements] == lane_starts + within_lane).all():
            return elements, within_lane
    raise CompileError(f"tcgen05.cp fills the same columns of all {LANES} lanes; found {dst!r}")


def copy(src: View | Box, dst: TensorMemory) -> None:
    """Where `src` broadcasts, the instruction repeats its rows in other lanes."""
    if not (isinstance(src, Tensor) and src.space == "shared" and src.dtype is dst.dtype):
        raise CompileError(f"tcgen05.cp copies to {dst!r} from shared memory of that type; found {src!r}")
    descriptors.require_placed("tcgen05", "the source", src)
    itemsize = dst.dtype.itemsize
    elements, dst_offsets = _elements_by_lane(dst)
    src_offsets = byte_offsets(src.broadcast_to(dst.shape)).ravel()[elements]
    for shape, (nbytes, row_of_lane) in COPY_SHAPES.items():
        width = nbytes // itemsize  # the elements that one instruction gives each lane
        _, first_lane_of_row = np.unique(row_of_lane, return_index=True)
        src_rows = src_offsets[first_lane_of_row]
        if len(dst_offsets) % width or (src_rows[row_of_lane] != src_offsets).any():
            continue
        blocks = src_rows.reshape(1, len(src_rows), -1, width).swapaxes(1, 2)
        source = descriptors.fit("tcgen05", src, blocks, transposed=False)
        pieces = dst_offsets.reshape(-1, width)
        first_columns = pieces[:, :1] // WORD
        are_adjacent = (pieces == first_columns * WORD + np.arange(0, nbytes, itemsize)).all()
        if source and are_adjacent:
            for i, column in enumerate(first_columns.ravel().tolist()):
                tcgen05.tcgen05_cp(dst.address + column, source.of(0, i), shape=shape, cta_group=dst.cta_group)
            return
    raise CompileError(
        f"no tcgen05.cp copies {src!r}, whose layout is {src.layout}, to {dst!r}",
        "allocate it with lw.shared(..., swizzle=128), and copy multiples of 16 bytes of each row",
    )
