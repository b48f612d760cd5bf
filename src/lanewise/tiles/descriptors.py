"""Derives the matrix descriptors of wgmma and tcgen05 from the layout of a shared tensor."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.scalars.values import lift
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.ir.source import CompileError
from lanewise.ir.types import u32, u64
from lanewise.isa.nvidia.tcgen05_operands import SWIZZLE_CODES, VERSION

K_BYTES = 32
_UNIT = 16
_CORE_ROWS = 8
_MODES = {None: 0, 128: 1, 64: 2, 32: 3}
_FIX = "allocate it with lw.shared(..., swizzle=128), and cut it on multiples of 8 rows and of 32 bytes"


class Descriptors(NamedTuple):
    """For the blocks of an [MN, K] operand that single instructions take."""

    low: Any  # word, for the first block
    high: int
    steps: list[list[int]]  # what each block adds to the low word, by its place along MN and K
    transposed: bool

    def of(self, mn: int, k: int) -> Any:
        return vector([self.low + self.steps[mn][k], u32(self.high)]).view(u64)[0]


def _strides(block: Any, itemsize: int, span: int | None, transposed: bool) -> tuple[int, int] | None:
    """The leading and the stride byte offset with which the hardware finds `block`, a table of byte offsets."""
    fast, slow = np.indices(block.shape)[:: 1 if transposed else -1]
    piece = span or _UNIT
    fast = fast * itemsize
    along = int(block[fast == piece][0]) if fast.max() >= piece else _UNIT
    across = int(block[slow == _CORE_ROWS][0]) if slow.max() >= _CORE_ROWS else _UNIT
    expected = fast // piece * along + fast % piece + slow // _CORE_ROWS * across + slow % _CORE_ROWS * piece
    if (block != expected).any() or any(n < 0 or n % _UNIT for n in (along, across)):
        return None
    return (across, along) if transposed and not span else (along, across)


def require_placed(unit: str, name: str, matrix: Tensor) -> None:
    lo, hi, _ = lift(matrix._skew)._node.facts
    is_placed = matrix.unswizzled()._start.facts.align >= _UNIT and lo >= 0 and hi < (matrix.swizzle or 1)
    if matrix._limits or bool(matrix._swizzling) != bool(matrix.swizzle) or not is_placed:
        raise CompileError(f"{unit} needs {name} to start on the first row of its swizzle, and to have no edge", _FIX)


def fit(unit: str, matrix: Tensor, blocks: Any, transposed: bool) -> Descriptors | None:
    """`blocks` has the byte offsets of each instruction's elements, by its place along MN and K, and then theirs."""
    starts = blocks[:, :, 0, 0]
    span = matrix.swizzle
    found = _strides(blocks[0, 0], matrix.dtype.itemsize, span, transposed)
    if found is None or (blocks - starts[..., None, None] != blocks[0, 0]).any() or (starts % _UNIT).any():
        return None
    leading, stride = (n // _UNIT for n in found)
    low = (matrix.address >> 4 & 0x3FFF) + (leading << 16)
    mode = _MODES[span] << 62 if unit == "wgmma" else SWIZZLE_CODES[span] << 61 | VERSION
    return Descriptors(low, stride | mode >> 32, (starts // _UNIT % 2**32).tolist(), transposed)


def describe(name: str, matrix: Tensor, rows: int, unit: str = "wgmma") -> Descriptors:
    """`matrix` is [MN, K], and an instruction of `unit`, which is "wgmma" or "tcgen05", takes `rows` of it."""
    itemsize = matrix.dtype.itemsize
    transposed = matrix.strides[1] != 1
    if transposed and itemsize not in ((2,) if unit == "wgmma" else (1, 2)):
        raise CompileError(
            f"{unit} needs the elements of {name} to be adjacent along K, since they are {matrix.dtype}",
            "keep a as [M, K] and b as [N, K], and pass b.T",
        )
    require_placed(unit, name, matrix)
    offsets = matrix.layout(*np.indices(matrix.shape)) * itemsize
    blocks = offsets.reshape(-1, rows, matrix.shape[1] * itemsize // K_BYTES, K_BYTES // itemsize).swapaxes(1, 2)
    if (found := fit(unit, matrix, blocks, transposed)) is None:
        raise CompileError(f"no {unit} descriptor describes {name}, whose layout is {matrix.layout}", _FIX)
    return found
