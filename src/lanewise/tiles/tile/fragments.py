"""Moves a tile between shared memory and registers by `ldmatrix` and `stmatrix`, where the layouts allow.

Those instructions move rows of 16 bytes, and each lane names one row. So the addresses are a second distribution of the
same tile, made by rearranging the digits of the first: what the four lanes of a quad hold becomes one lane's row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.scalars.values import Value, Vector, known
from lanewise.frontend.tensors.runs import Elements
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.trace import current
from lanewise.frontend.tracer.interpreter import device
from lanewise.ir.types import DType
from lanewise.isa.nvidia.matrix_moves import ldmatrix, stmatrix
from lanewise.tiles.distribution import Digit, Digits, Distribution, count, cut, merged

_WARP = 32
_QUAD = 4  # lanes that hold one row, a word each
_WORD_BYTES = 4
_ROW_BYTES = 16
_MOST_MATRICES = 4


class Moves(NamedTuple):
    rows: list[Tensor]  # the one that this lane names, for each instruction
    matrices: int  # in each instruction
    trans: bool
    registers: Distribution  # with its values in the order of the instructions' registers


class Arrangement(NamedTuple):
    addresses: Distribution  # gives each lane the rows that it names
    registers: Distribution
    matrices: int
    trans: bool


def _divide(digits: Sequence[Digit], low: int) -> tuple[Digits, Digits] | None:
    """The first digits, which count to `low`, and the rest."""
    for i, digit in enumerate(digits):
        needed, remainder = divmod(low, count(digits[:i]))
        if not remainder and digit.extent % needed == 0:
            first, second = cut(digit, needed)
            return merged([*digits[:i], first]), merged([second, *digits[i + 1 :]])
    return ((), ()) if low == 1 else None


def _arrange(distribution: Distribution, axis: int, per_word: int, trans: bool) -> Arrangement | None:
    if not (by_warp := _divide(distribution.threads, _WARP)):
        return None
    lanes, warps = by_warp
    if not (by_quad := _divide(lanes, _QUAD)):
        return None
    within_quad, quads = by_quad

    values = distribution.values
    adjacent = (i for i, digit in enumerate(values) if digit.axis == axis and digit.step == 1)
    word_start = 0 if trans else next(adjacent, 0)
    if not (by_word := _divide(values[word_start:], per_word)):
        return None
    within_word, later_words = by_word
    words = values[:word_start] + later_words

    if trans:
        within_row = quads
        rows = within_word + within_quad
    else:
        within_row = within_word + within_quad
        rows = quads
    is_row_adjacent = merged(within_row) == (Digit(_QUAD * per_word, axis, 1),)
    if not is_row_adjacent or any(digit.axis is None for digit in rows):
        return None

    matrices = math.gcd(count(words), _MOST_MATRICES)
    if not (by_instruction := _divide(words, matrices)):
        return None
    within_instruction, instructions = by_instruction
    idle_lanes = Digit(_MOST_MATRICES // matrices)  # whose addresses the hardware ignores
    naming_threads = (*rows, *within_instruction, idle_lanes, *warps)
    addresses = Distribution(naming_threads, within_row + instructions, distribution.shape)
    registers = Distribution(distribution.threads, within_word + words, distribution.shape)
    return Arrangement(addresses, registers, matrices, trans)


def arrangements(distribution: Distribution, dtype: DType, axis: int, storing: bool) -> Iterator[Arrangement]:
    """Those that the target's instructions allow, for memory that is adjacent along `axis`."""
    instruction = stmatrix if storing else ldmatrix
    is_movable = (dtype.is_float or dtype.is_integer) and dtype.itemsize <= _WORD_BYTES
    if is_movable and current().target.matches(instruction.targets):
        per_word = _WORD_BYTES // dtype.itemsize
        transpositions = (False, True) if per_word == 2 else (False,)  # `.trans` is for 16-bit elements
        yield from filter(None, (_arrange(distribution, axis, per_word, trans) for trans in transpositions))


def plan(
    view: Tensor, distribution: Distribution, share: Callable[[Distribution], Tensor], storing: bool
) -> Moves | None:
    """`share` gives the calling thread's part of the view under a distribution."""
    if view.space != "shared" or view._limits or view.shape != distribution.extents:
        return None
    for axis, stride in enumerate(view.strides):
        for arrangement in arrangements(distribution, view.dtype, axis, storing) if known(stride) == 1 else ():
            if rows := _rows(share(arrangement.addresses)):
                return Moves(rows, arrangement.matrices, arrangement.trans, arrangement.registers)
    return None


def _rows(own: Tensor) -> list[Tensor] | None:
    """The place of each of the rows that this lane names. None unless each is 16 aligned, adjacent bytes."""
    elements = Elements(own)
    length = _ROW_BYTES // own.dtype.itemsize
    rows = []
    for first in range(0, elements.count, length):
        run = range(first, first + length)
        row, piece = own._pieces(elements, run)[0]
        if len(piece) < length or row._start.facts.align < _ROW_BYTES:
            return None
        if not all(elements.follows(i, i - 1) for i in run[1:]):
            return None
        rows.append(row)
    return rows


def _reordered(regs: Vector, old: Distribution, new: Distribution) -> Vector:
    picks = old.picks(new)
    assert picks is not None  # they differ only in the order of their values
    return regs[picks]


def load(moves: Moves, distribution: Distribution) -> Vector:
    words = vector(ldmatrix(row, moves.matrices, trans=moves.trans) for row in moves.rows)
    elements = words.view(moves.rows[0].dtype)
    return _reordered(elements, moves.registers, distribution)


@device
def store(moves: Moves, distribution: Distribution, regs: Vector, writes: Value | bool) -> None:
    dtype = moves.rows[0].dtype
    ordered = dtype(_reordered(regs, distribution, moves.registers))
    length = len(ordered) // len(moves.rows)
    if writes:
        for i, row in enumerate(moves.rows):
            stmatrix(row, ordered[i * length : (i + 1) * length], trans=moves.trans)
