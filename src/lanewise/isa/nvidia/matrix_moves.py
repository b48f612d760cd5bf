"""A warp moves 8 × 8 matrices of 16-bit elements between shared memory and the registers that tensor cores use.

Lanes 8j to 8j + 7 name the eight rows of matrix j. In registers, word j of lane l holds columns 2 (l % 4) and
2 (l % 4) + 1 of row l // 4 of that matrix, or of its transpose.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from lanewise.ir.nodes import Array
from lanewise.ir.types import u16, u32
from lanewise.isa.machine import Cells, Machine
from lanewise.isa.operands import aligned_operand
from lanewise.isa.record import Access, Form, Memory, Register, instruction, require, require_one_of

if TYPE_CHECKING:
    from lanewise.frontend.scalars.values import Value
    from lanewise.frontend.tensors.tensor import Tensor

__all__ = ["ldmatrix", "stmatrix"]

_ROW_BYTES = 16


def _places(count: int, trans: bool) -> tuple[Array, Array]:
    """For each lane, word and half: the lane that names the element's row, and its column in that row."""
    lane, word, half = np.indices((32, count, 2))
    row = lane // 4
    column = 2 * (lane % 4) + half
    return (8 * word + column, row) if trans else (8 * word + row, column)


def _spelling(verb: str, count: int, trans: bool) -> tuple[str, str]:
    """The instruction, and its list of registers."""
    require_one_of("trans", trans, (False, True))
    return f"{verb}.sync.aligned.m8n8.x{count:d}{'.trans' * trans}.shared.b16", "$words" if count > 1 else "{$words}"


@instruction()
def ldmatrix(row: Tensor, count: int = 1, *, trans: bool = False) -> Form:
    """The whole warp loads 1, 2 or 4 matrices of 8 × 8 16-bit elements. Each lane gets a u32 vector of `count`.

    `row` starts at 16 aligned bytes of shared memory: in lane 8j + r, row r of matrix j. That of the lanes from
    8 × `count` on is ignored, though on sm_75 it must still be valid. Word j of lane l holds columns 2 (l % 4) and
    2 (l % 4) + 1 of row l // 4 of matrix j, or with `trans` of its transpose.
    """
    require_one_of("count", count, (1, 2, 4))
    name, registers = _spelling("ldmatrix", count, trans)
    owners, columns = _places(count, trans)

    def model(machine: Machine, row: Cells) -> Array:
        rows = row.among(machine.lane < 8 * count).read(u16).reshape(-1, 8 * count, 8)
        return np.ascontiguousarray(rows[:, owners, columns]).view(np.uint32).reshape(-1, count)

    memory = aligned_operand("row", row, Access("read", "shared", nbytes=_ROW_BYTES, align=_ROW_BYTES))
    return Form(f"{name} {registers}, [$row];", {"row": memory}, {"words": (u32, count)}, model, together=32)


@instruction("sm_90+")
def stmatrix(row: Tensor, value: Value, *, trans: bool = False) -> Form:
    """The reverse of `ldmatrix`. `value` is 1, 2 or 4 u32, or a vector of any type that fills as many registers.

    Lanes read what it wrote after a `lw.sync_warp()`.
    """
    bits = getattr(getattr(value, "dtype", None), "bits", 0) * max(getattr(value, "length", 0), 1)
    require(bits in (32, 64, 128) and hasattr(value, "length"), f"value must fill 1, 2 or 4 registers; found {value!r}")
    count = bits // 32
    name, registers = _spelling("stmatrix", count, trans)
    owners, columns = _places(count, trans)

    def model(machine: Machine, row: Cells, words: Array) -> None:
        rows = np.empty((len(words) // 32, 8 * count, 8), np.uint16)
        rows[:, owners, columns] = np.ascontiguousarray(words).view(np.uint16).reshape(-1, 32, count, 2)
        row.among(machine.lane < 8 * count).write(rows.reshape(-1, 8))

    operands: dict[str, Register | Memory] = {
        "row": aligned_operand("row", row, Access("write", "shared", nbytes=_ROW_BYTES, align=_ROW_BYTES)),
        "words": Register(value.view(u32), u32, count),
    }
    return Form(f"{name} [$row], {registers};", operands, model=model, together=32)
