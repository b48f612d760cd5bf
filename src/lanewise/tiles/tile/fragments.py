"""Moves a tile between shared memory and registers by `ldmatrix` and `stmatrix`, where the layouts allow.

Those instructions move rows of 16 bytes, and each lane names one row. So the addresses are a second spread of the same
tile, made by rearranging the digits of the first: what the four lanes of a quad hold becomes one lane's row.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from lanewise.frontend.intrinsics.functions import vector
from lanewise.frontend.scalars.values import known
from lanewise.frontend.tensors.runs import Elements
from lanewise.frontend.tensors.tensor import Tensor
from lanewise.frontend.trace import current
from lanewise.frontend.tracer.interpreter import device
from lanewise.isa.nvidia.matrix_moves import ldmatrix, stmatrix
from lanewise.tiles.distribution import Digit, Digits, Distribution, count, cut, merged

_ROW_BYTES = 16
_MOST_MATRICES = 4


class Moves(NamedTuple):
    rows: list[Tensor]  # the one that this lane names, for each instruction
    matrices: int  # in each instruction
    trans: bool
    spread: Distribution  # with its values in the order of the instructions' registers


def _divide(digits: Sequence[Digit], low: int) -> tuple[Digits, Digits] | None:
    """The first digits, which count to `low`, and the rest."""
    for i, digit in enumerate(digits):
        needed, remainder = divmod(low, count(digits[:i]))
        if not remainder and digit.extent % needed == 0:
            first, second = cut(digit, needed)
            return merged([*digits[:i], first]), merged([second, *digits[i + 1 :]])
    return ((), ()) if low == 1 else None


def _arrange(
    spread: Distribution, axis: int, per_word: int, trans: bool
) -> tuple[Distribution, Distribution, int] | None:
    """The spreads of the addresses and of the registers, for memory that is adjacent along `axis`."""
    warp = _divide(spread.threads, 32)
    lanes = warp and _divide(warp[0], 4)
    at = next((i for i, digit in enumerate(spread.values) if trans or digit[1:] == (axis, 1)), 0)
    word = _divide(spread.values[at:], per_word)
    if not (warp and lanes and word):
        return None
    quad, eight = lanes
    others = spread.values[:at] + word[1]
    along, across = (eight, word[0] + quad) if trans else (word[0] + quad, eight)
    n = math.gcd(count(others), _MOST_MATRICES)
    matrices = _divide(others, n)
    if merged(along) != (Digit(4 * per_word, axis, 1),) or not matrices or any(d.axis is None for d in across):
        return None
    threads = (*across, *matrices[0], Digit(_MOST_MATRICES // n), *warp[1])
    return (
        Distribution(threads, along + matrices[1], spread.shape),
        Distribution(spread.threads, word[0] + others, spread.shape),
        n,
    )


def plan(view: Any, spread: Distribution, share: Callable[[Distribution], Tensor], storing: bool) -> Moves | None:
    """`share` gives the calling thread's part of the view under a spread."""
    if not (isinstance(view, Tensor) and view.space == "shared" and view.dtype.is_float | view.dtype.is_integer):
        return None
    if view._limits or view.shape != spread.extents or view.dtype.itemsize > 4:
        return None
    if not current().target.matches((stmatrix if storing else ldmatrix).targets):
        return None
    per_word = 4 // view.dtype.itemsize
    for axis in (axis for axis, stride in enumerate(view.strides) if known(stride) == 1):
        for trans in (False, True)[: 1 + (per_word == 2)]:
            if (found := _arrange(spread, axis, per_word, trans)) and (rows := _rows(share(found[0]))):
                return Moves(rows, found[2], trans, found[1])
    return None


def _rows(mine: Tensor) -> list[Tensor] | None:
    elements = Elements(mine)
    length = _ROW_BYTES // mine.dtype.itemsize
    rows = []
    for first in range(0, elements.count, length):
        run = range(first, first + length)
        row, piece = mine._pieces(elements, run)[0]
        if len(piece) < length or row._start.facts.align < _ROW_BYTES or not all(map(elements.follows, run[1:], run)):
            return None
        rows.append(row)
    return rows


def load(moves: Moves, spread: Distribution) -> Any:
    words = vector(ldmatrix(row, moves.matrices, trans=moves.trans) for row in moves.rows)
    return words.view(moves.rows[0].dtype)[moves.spread.picks(spread)]


@device
def store(moves: Moves, spread: Distribution, regs: Any, writes: Any) -> None:
    ordered = moves.rows[0].dtype(regs[spread.picks(moves.spread)])
    length = len(ordered) // len(moves.rows)
    if writes:
        for i, row in enumerate(moves.rows):
            stmatrix(row, ordered[i * length : (i + 1) * length], trans=moves.trans)
