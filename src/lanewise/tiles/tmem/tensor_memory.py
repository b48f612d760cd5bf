"""Blackwell's tensor memory as a tensor, and its allocation.

The hardware's address, `lane << 16 | column`, counts words. So the memory is an array whose rows are 65536 words apart,
and every way of slicing or reinterpreting a tensor works on it unchanged.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NoReturn

from lanewise.frontend.intrinsics import threads
from lanewise.frontend.scalars.values import (
    Composite,
    Fixed,
    Integer,
    Operand,
    Scalar,
    Value,
    fold_constant,
    known,
    lift,
)
from lanewise.frontend.tensors import modes
from lanewise.frontend.tensors.allocation import shared
from lanewise.frontend.tensors.modes import Modes, Terms
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.tensors.views import Limit, Shape, View, static_shape
from lanewise.frontend.trace import builder
from lanewise.frontend.tracer.interpreter import device
from lanewise.ir.source import CompileError
from lanewise.ir.types import f32, u32
from lanewise.isa.nvidia import tcgen05
from lanewise.isa.nvidia.tcgen05_operands import BAND, LANES, WARP
from lanewise.layout import Layout
from lanewise.tiles import groups
from lanewise.tiles.groups import Group

WORD = 4
LANE_BYTES = WORD << 16
QUARTERS = LANES // WARP  # of the lanes, of which each warp reaches one

Leaves = list[tuple[int, int]]  # each (extent, stride) of an axis


def _needs_whole_warps() -> CompileError:
    return CompileError("only whole warps reach tensor memory", "write group.load(view), and tile.store(view)")


@dataclass(frozen=True, eq=False, repr=False)
class TensorMemory(Tensor):
    """A view of tensor memory. Whole warps load and store it, as tiles."""

    # `_pointer` is the u32 address of the allocation, and the first element is `_skew` bytes on.
    cta_group: int = 1
    """2 if a pair of blocks allocated it, and otherwise 1."""

    @property
    def space(self) -> str:
        return "tensor"

    @property
    def address(self) -> Value:
        """`lane << 16 | column`, as a u32."""
        if known(self._skew % WORD) != 0:
            raise CompileError(f"{self!r} must start on a whole column of tensor memory, which is 4 bytes")
        offset: Integer = self._skew // WORD
        return self._pointer + u32(offset)

    @property
    def _lane_stride(self) -> int:
        return LANE_BYTES // self.dtype.itemsize

    def _moved(self, terms: Terms, new_modes: Modes, limits: tuple[Limit, ...]) -> TensorMemory:
        skew = fold_constant(self._skew + modes.total(terms) * self.dtype.itemsize)
        return replace(self, _modes=new_modes, _limits=limits, _skew=skew)

    def _bounded(self, index: Integer, extent: Integer, axis: int) -> TensorMemory:
        index = lift(index)
        inside = (index >= 0) & (index < extent)
        message = f"index {{}} is outside axis {axis} of {self!r}"
        builder().check(inside._node, "out-of-bounds", message, index._node)
        return self

    def load(self, *, mask: Scalar = True, fill: Scalar = 0) -> NoReturn:
        raise _needs_whole_warps()

    def store(self, value: Operand | View, *, mask: Operand = True) -> None:
        if not isinstance(value, Composite):
            raise _needs_whole_warps()
        value.store(self, mask=mask)

    def layout_for(self, group: Group) -> Layout:
        """That of `group.load(self)`, in which a tile can also be stored here."""
        from lanewise.tiles.tmem.moves import by_lanes

        return by_lanes(self, group.size).layout

    def _laid_out(self, new_modes: list[Leaves], width: int) -> TensorMemory:
        """Other modes over the first `width` elements of every lane."""
        plain_columns = modes.flat((LANES, known(self.shape[-1])), (self._lane_stride, 1))
        if self._limits or self._modes != plain_columns:
            raise CompileError(f"this takes adjacent columns of all {LANES} lanes; found {self!r}")
        if width > self.shape[1]:
            need = width * self.dtype.itemsize // WORD
            have = self.shape[1] * self.dtype.itemsize // WORD
            raise CompileError(f"this needs {need} columns of tensor memory, but {self!r} has {have}")
        return replace(self, _modes=tuple(map(modes.tidy, new_modes)))

    def matrix(self, shape: Shape, block: Shape | None = None) -> TensorMemory:
        """The first columns as [..., M, N], in blocks of 128 or 64 rows, as tcgen05's MMAs take them.

        Blocks follow one another down M, then along N, then along the other axes. One of 64 rows takes half of each
        quarter of the lanes, and the next block the other half.
        """
        shape = static_shape(shape)
        *others, m, n = shape if len(shape) > 1 else (0, 0)
        default_rows = LANES if m % LANES == 0 else LANES // 2
        block_shape = static_shape(block) if block else (default_rows, n)
        if not m or not self._is_block_of(block_shape, m, n):
            raise CompileError(
                f"the shape {shape} cannot be cut into blocks of {block or block_shape}",
                "a block has 64 or 128 rows and whole columns, and divides the last two axes",
            )
        rows, columns = block_shape
        lane = self._lane_stride
        has_spare_lanes = rows < LANES
        row_mode = [(BAND, lane), (QUARTERS, WARP * lane)] if has_spare_lanes else [(LANES, lane)]
        column_mode = [(columns, 1)]
        other_modes: list[Leaves] = [[] for _ in others]

        repeats = [(row_mode, m // rows), (column_mode, n // columns)]
        repeats += zip(reversed(other_modes), reversed(others), strict=True)
        width = columns
        for mode, count in repeats:
            if has_spare_lanes and count % 2 == 0:
                mode.append((2, BAND * lane))
                count //= 2
                has_spare_lanes = False
            mode.append((count, width))
            width *= count
        return self._laid_out([*other_modes, row_mode, column_mode], width)

    def _is_block_of(self, block: tuple[int, ...], m: int, n: int) -> bool:
        if len(block) != 2:
            return False
        rows, columns = block
        is_whole_words = columns * self.dtype.bits % 32 == 0
        return rows in (LANES // 2, LANES) and is_whole_words and m % rows == 0 and n % columns == 0

    def scales(self, shape: Shape) -> TensorMemory:
        """The first columns as block scales of the shape (M or N, count): [4, M or N, count], once in each quarter."""
        shape = static_shape(shape)
        if self.dtype.bits != 8 or len(shape) != 2 or shape[0] % WARP or shape[1] % WORD:
            raise CompileError(
                f"scales are bytes, in multiples of {WARP} × {WORD}; found {self.dtype} and {shape}",
                "view the memory as lw.e8m0 or lw.e4m3 first",
            )
        rows, count = shape
        lane = self._lane_stride
        pitch = rows // WARP * WORD
        quarter_mode = [(QUARTERS, WARP * lane)]
        row_mode = [(WARP, lane), (rows // WARP, WORD)]
        scale_mode = [(WORD, 1), (count // WORD, pitch)]
        return self._laid_out([quarter_mode, row_mode, scale_mode], rows * count // WARP)

    def __repr__(self) -> str:
        return f"a {self.dtype}[{modes.shown(self.shape)}] tensor in tensor memory"


class tensor_memory(Fixed):
    """`with lw.tensor_memory(group, columns) as memory:` holds an f32[128, columns] tensor, uninitialised.

    The whole group enters and leaves, and syncs both times. With `pair`, so do both blocks of each pair of the cluster.
    Unless `last` is false, the block gives up its permit to allocate again.
    """

    def __init__(self, group: Group, columns: int, *, pair: bool = False, last: bool = True) -> None:
        if not isinstance(group, Group) or group.blocks > 1 or group.size % WARP or group._first % WARP:
            raise CompileError(f"tensor memory is allocated by whole warps of one block; found {group!r}")
        if group is not groups.block and (pair or group.count > 1):
            raise CompileError(f"{group!r} cannot allocate tensor memory here", "pass lw.block")
        if pair and groups.cluster.blocks % 2:
            raise CompileError("pairs need a cluster of an even size", "launch with configure(grid, block, cluster=2)")
        self._group = group
        self._columns = columns
        self._is_last = last
        self._cta_group = 2 if pair else 1
        self._slot = shared(u32, ())

    def _sync(self) -> None:
        tcgen05.tcgen05_fence("before_thread_sync")
        group = groups.cluster if self._cta_group == 2 else self._group
        group.sync()
        tcgen05.tcgen05_fence("after_thread_sync")

    @device
    def __enter__(self) -> TensorMemory:
        if self._cta_group == 2:
            groups.cluster.sync()  # the peer must have started
        if threads.warp_idx == self._group._first // WARP:
            tcgen05.tcgen05_alloc(self._slot, self._columns, cta_group=self._cta_group)
            if self._is_last:
                tcgen05.tcgen05_relinquish_alloc_permit(cta_group=self._cta_group)
        self._sync()
        whole = modes.flat((LANES, self._columns), (LANE_BYTES // WORD, 1))
        return TensorMemory(whole, (), self._slot[()], f32, cta_group=self._cta_group)

    @device
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        address = self._slot[()]  # ahead of the sync, since a loop's next allocation overwrites it
        self._sync()
        if threads.warp_idx == self._group._first // WARP:
            tcgen05.tcgen05_dealloc(address, self._columns, cta_group=self._cta_group)
