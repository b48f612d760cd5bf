"""Derives the matrix descriptors of wgmma and tcgen05 from the layout of a shared tensor."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.scalars.values import Value, lift
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.nodes import Array
from lanewise.ir.source import CompileError
from lanewise.ir.types import u32, u64
from lanewise.isa.nvidia.tcgen05_operands import SWIZZLE_CODES, VERSION

K_BYTES = 32  # of one instruction, in each row
_UNIT = 16  # bytes, in which a descriptor counts its address and strides
_CORE_ROWS = 8  # of a core matrix
_WGMMA_SWIZZLE_CODES = {None: 0, 128: 1, 64: 2, 32: 3}
_FIX = "allocate it with lw.shared(..., swizzle=128), and cut it on multiples of 8 rows and of 32 bytes"


class Descriptors(NamedTuple):
    """For the blocks of an [MN, K] operand that single instructions take."""

    low: Value  # word, for the first block
    high: int
    steps: list[list[int]]  # what each block adds to the low word, by its place along MN and K
    transposed: bool  # MN-major, and not K-major

    def of(self, mn: int, k: int) -> Value:
        words = vector([self.low + self.steps[mn][k], u32(self.high)])
        return words.view(u64)[0]


def _strides(block: Array, itemsize: int, swizzle: int | None, transposed: bool) -> tuple[int, int] | None:
    """The leading and the stride byte offset with which the hardware finds `block`, a table of byte offsets."""
    mn, k = np.indices(block.shape)
    row = k if transposed else mn
    byte = (mn if transposed else k) * itemsize  # along a row, which is adjacent in memory
    width = swizzle or _UNIT  # of the pieces that a row is cut into

    # Read each stride from the first element that it reaches. One that reaches none may be anything.
    piece_stride = int(block[byte == width][0]) if byte.max() >= width else _UNIT
    rows_stride = int(block[row == _CORE_ROWS][0]) if row.max() >= _CORE_ROWS else _UNIT

    along_row = byte // width * piece_stride + byte % width
    down_rows = row // _CORE_ROWS * rows_stride + row % _CORE_ROWS * width
    if (block != along_row + down_rows).any():
        return None
    if any(stride < 0 or stride % _UNIT for stride in (piece_stride, rows_stride)):
        return None
    if transposed and not swizzle:
        return rows_stride, piece_stride
    return piece_stride, rows_stride


def require_placed(unit: str, name: str, matrix: Tensor) -> None:
    skew = lift(matrix._skew)._node.facts
    is_aligned = matrix.unswizzled()._start.facts.align >= _UNIT
    is_on_first_row = skew.lo >= 0 and skew.hi < (matrix.swizzle or 1)
    has_other_swizzle = bool(matrix._swizzling) != bool(matrix.swizzle)
    if matrix._limits or has_other_swizzle or not is_aligned or not is_on_first_row:
        raise CompileError(f"{unit} needs {name} to start on the first row of its swizzle, and to have no edge", _FIX)


def fit(unit: str, matrix: Tensor, blocks: Array, transposed: bool) -> Descriptors | None:
    """`blocks` has the byte offsets of each instruction's elements, by its place along MN and K, and then theirs."""
    first_block = blocks[0, 0]
    starts = blocks[:, :, 0, 0]
    strides = _strides(first_block, matrix.dtype.itemsize, matrix.swizzle, transposed)
    are_alike = (blocks - starts[..., None, None] == first_block).all()
    if strides is None or not are_alike or (starts % _UNIT).any():
        return None
    leading_offset, stride_offset = (stride // _UNIT for stride in strides)
    start_address = (matrix.address >> 4) & 0x3FFF
    if unit == "wgmma":
        mode = _WGMMA_SWIZZLE_CODES[matrix.swizzle] << 62
    else:
        mode = (SWIZZLE_CODES[matrix.swizzle] << 61) | VERSION
    low = start_address + (leading_offset << 16)
    high = stride_offset | (mode >> 32)
    steps = starts // _UNIT % 2**32
    return Descriptors(low, high, steps.tolist(), transposed)


def describe(name: str, matrix: Tensor, rows: int, unit: str = "wgmma") -> Descriptors:
    """`matrix` is [MN, K], and an instruction of `unit`, which is "wgmma" or "tcgen05", takes `rows` of it."""
    itemsize = matrix.dtype.itemsize
    transposed = matrix.strides[1] != 1
    transposable_sizes = (2,) if unit == "wgmma" else (1, 2)
    if transposed and itemsize not in transposable_sizes:
        raise CompileError(
            f"{unit} needs the elements of {name} to be adjacent along K, since they are {matrix.dtype}",
            "keep a as [M, K] and b as [N, K], and pass b.T",
        )
    require_placed(unit, name, matrix)
    offsets = matrix.layout(*np.indices(matrix.shape)) * itemsize
    atom_k = K_BYTES // itemsize
    blocks = offsets.reshape(-1, rows, matrix.shape[1] // atom_k, atom_k).swapaxes(1, 2)
    descriptors = fit(unit, matrix, blocks, transposed)
    if descriptors is None:
        raise CompileError(f"no {unit} descriptor describes {name}, whose layout is {matrix.layout}", _FIX)
    return descriptors
