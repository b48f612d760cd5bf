"""Finds the f16 and bf16 arithmetic that one instruction does on both halves of a register.

The IR widens each operand to f32, operates and rounds. For these operations that equals a single rounding of the exact
result, since f32 has more than twice the digits, so the packed instructions give the simulator's bits. It is not so for
`fma`, which stays in f32.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from lanewise.ir.builder import constant
from lanewise.ir.nodes import Function, Node, Op
from lanewise.ir.targets import CDNA, Target
from lanewise.ir.types import DType, bf16, f16, f32

_ANYWHERE = f"sm_75+ {CDNA}"
_OF_BOTH = {"neg": _ANYWHERE, "abs": _ANYWHERE, "min": "sm_80+", "max": "sm_80+"}
_TARGETS = {
    f16: _OF_BOTH | dict.fromkeys(("add", "sub", "mul"), _ANYWHERE),
    bf16: _OF_BOTH | dict.fromkeys(("add", "sub", "mul"), "sm_80+"),
}


class Paired(NamedTuple):
    kind: str
    operands: list[Node]  # in the narrow type; a scalar stands for all the elements


def _before_widening(node: Node, dtype: DType) -> Node | None:
    if splat := node.made_by("splat"):
        node = splat.operands[0]
    if node.constant is not None:
        narrow = constant(node.constant[0], dtype)
        assert narrow.constant is not None
        return narrow if np.array_equal(narrow.constant.astype(np.float32), node.constant) else None
    cast = node.made_by("cast")
    return cast.operands[0] if cast and cast.operands[0].dtype is dtype else None


def _paired(rounding: Op, target: Target) -> Paired | None:
    dtype = rounding.results[0].dtype
    exact = rounding.operands[0]
    if exact.dtype is not f32 or exact.op is None or not target.matches(_TARGETS[dtype].get(exact.op.kind, "")):
        return None
    operands = [narrow for node in exact.op.operands if (narrow := _before_widening(node, dtype))]
    return Paired(exact.op.kind, operands) if len(operands) == len(exact.op.operands) else None


def find(function: Function) -> dict[Op, Paired]:
    """By the conversion that rounds each result."""
    roundings = (op for op in function.body.walk() if op.kind == "cast" and op.results[0].dtype in _TARGETS)
    return {op: paired for op in roundings if (paired := _paired(op, function.target))}
