"""Which elements of an integer vector provably count up by one, so that they can share an access or a Philox round.

Each element is read as a run-time base plus a constant. In `row * 128 + tile.coords(1)`, the elements of one row have
the same base, and their constants tell which are neighbours.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from lanewise.frontend.scalars.values import Vector
from lanewise.frontend.tensors import masks
from lanewise.ir.facts import ANY_ALIGNMENT, alignment, is_power_of_two
from lanewise.ir.nodes import Node

_DEPTH = 12


class Term(NamedTuple):
    base: Hashable  # equal keys stand for equal numbers
    align: int  # a power of two that divides the base
    constant: int


class Run(NamedTuple):
    """Elements that count up by one. The first is `phase` more than a multiple of `align`."""

    elements: list[int]
    align: int
    phase: int


def _terms(root: Node) -> list[Term]:
    @functools.cache
    def of(node: Node, depth: int) -> list[Term]:
        if node.constant is not None:
            return [Term(None, ANY_ALIGNMENT, n) for n in node.constant.ravel().tolist()]
        op = node.op
        if op is not None and node.length and depth:
            first = op.operands[0] if op.operands else node
            if op.kind == "splat":
                return of(first, depth - 1) * node.length
            if op.kind == "concat":
                return [term for part in op.operands for term in of(part, depth - 1)]
            if op.kind == "take":
                return [of(first, depth - 1)[i] for i in op.attrs["indices"]]
            # An unsigned sum may be meant to wrap, which its wider copy would not.
            if op.kind == "cast" and first.dtype.kind == "int" and first.dtype.bits <= node.dtype.bits:
                return of(first, depth - 1)
            if op.kind == "mul" and (factor := op.operands[1].known):
                return [_scaled(term, factor) for term in of(first, depth - 1)]
            if op.kind == "and" and is_power_of_two(modulus := (op.operands[1].known or 0) + 1):
                return [_remainder(term, modulus) for term in of(first, depth - 1)]
            if op.kind == "shr" and (bits := op.operands[1].known):
                return [_quotient(term, 1 << bits) for term in of(first, depth - 1)]
            if op.kind in ("add", "sub"):
                sign = 1 if op.kind == "add" else -1
                pairs = zip(of(first, depth - 1), of(op.operands[1], depth - 1), strict=True)
                return [_added(a, _scaled(b, sign)) for a, b in pairs]
        return [Term(key, node.facts.align, 0) for key in masks.classes(node)]

    return of(root, _DEPTH)


def _scaled(term: Term, factor: int) -> Term:
    return Term((term.base, "*", factor), term.align * alignment(factor), term.constant * factor)


def _added(a: Term, b: Term) -> Term:
    return Term((a.base, "+", b.base), min(a.align, b.align), a.constant + b.constant)


def _remainder(term: Term, modulus: int) -> Term:
    """The part of the constant that is below the base's alignment cannot carry."""
    align = min(term.align, modulus)
    high, low = divmod(term.constant % modulus, align)
    return Term((term.base, high, "%", modulus), align, low)


def _quotient(term: Term, divisor: int) -> Term:
    return Term((term.base, term.constant // min(term.align, divisor), "//", divisor), 1, 0)


def equal_classes(items: Sequence[object], length: int) -> list[Hashable]:
    """A key for each element. Those with equal keys are provably equal in every vector among `items`."""
    vectors = [x._node for x in items if isinstance(x, Vector)]
    classes = [_terms(node) if node.dtype.is_integer else masks.classes(node) for node in vectors]
    return [tuple(keys[i] for keys in classes) for i in range(length)]


def adjacent_runs(numbers: Vector, constants: Sequence[object] = ()) -> list[Run]:
    """All the elements, in runs. Along a run, each vector among `constants` is provably the same."""
    terms = _terms(numbers._node)
    classes = equal_classes(constants, len(terms))
    runs: list[Run] = []
    awaiting: dict[Hashable, Run] = {}  # by the number that would extend it
    for i in sorted(range(len(terms)), key=lambda i: terms[i].constant):
        base, align, constant = terms[i]
        family = base, classes[i]
        run = awaiting.pop((family, constant), None)
        if run is None:
            run = Run([], align, constant % align)
            runs.append(run)
        run.elements.append(i)
        awaiting[family, constant + 1] = run
    return runs
