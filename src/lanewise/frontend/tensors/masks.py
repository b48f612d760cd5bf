"""Which elements of a vector of flags are provably equal, so that they can share one wide access."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from lanewise.ir import arithmetic
from lanewise.ir.facts import ANY_ALIGNMENT, alignment
from lanewise.ir.nodes import Node

_DEPTH = 12


def classes(node: Node) -> list[Hashable]:
    """A key for each element. In every lane, elements with equal keys are equal."""
    found: dict[Node, list[Hashable]] = {}

    def of(node: Node, depth: int) -> list[Hashable]:
        if node not in found:
            found[node] = _keys(node, lambda operand: of(operand, depth - 1), depth)
        return found[node]

    return of(node, _DEPTH)


def _keys(node: Node, of: Callable[[Node], list[Hashable]], depth: int) -> list[Hashable]:
    op = node.op
    count = max(node.length, 1)
    if node.constant is not None:
        return [element.tobytes() for element in node.constant.ravel()]
    if not node.length or op is None or not depth:
        return [(node, i) for i in range(count)]
    if op.kind == "splat":
        return of(op.operands[0]) * count
    if op.kind == "concat":
        return [key for part in op.operands for key in of(part)]
    if op.kind == "take":
        return [of(op.operands[0])[i] for i in op.attrs["indices"]]
    if op.kind in ("lt", "le") and op.operands[0].dtype.kind == "int":
        (left, a), (right, b) = (_as_offsets(operand, depth) for operand in op.operands)
        if left is not None and right is not None:
            # A multiple of `align` plus d is negative for the same multiples as it plus d rounded down.
            return [(node, (i - j - (op.kind == "le")) // min(a, b)) for i, j in zip(left, right, strict=True)]
    if op.kind == "cast" or op.kind in arithmetic.OPERATIONS:
        first: dict[Hashable, int] = {}
        return [(node, first.setdefault(keys, i)) for i, keys in enumerate(zip(*map(of, op.operands), strict=True))]
    return [(node, i) for i in range(count)]


def _as_offsets(node: Node, depth: int) -> tuple[list[int] | None, int]:
    """An integer vector as constants plus one run-time scalar, and a power of two that divides that scalar."""
    op = node.op
    if node.constant is not None:
        return node.constant.ravel().tolist(), ANY_ALIGNMENT
    if op is None or not depth or node.dtype.kind != "int":
        return None, 1
    if op.kind == "splat":
        return [0] * node.length, op.operands[0].facts.align
    if op.kind == "cast" and op.operands[0].dtype.bits <= node.dtype.bits:
        return _as_offsets(op.operands[0], depth - 1)
    if op.kind == "take":
        found, align = _as_offsets(op.operands[0], depth - 1)
        return found and [found[i] for i in op.attrs["indices"]], align
    if op.kind == "mul" and (factor := op.operands[1].known):
        found, align = _as_offsets(op.operands[0], depth - 1)
        return found and [i * factor for i in found], align * alignment(factor)
    if op.kind in ("add", "sub"):
        (left, a), (right, b) = (_as_offsets(operand, depth - 1) for operand in op.operands)
        if left is not None and right is not None:
            return [i + j if op.kind == "add" else i - j for i, j in zip(left, right, strict=True)], min(a, b)
    return None, 1
