"""`lw.assume`: promises that sharpen the facts about integers, and that the simulator checks."""

from __future__ import annotations

from collections.abc import Iterator

from lanewise.frontend.scalars.values import Scalar, as_flags, coerce
from lanewise.frontend.trace import builder
from lanewise.ir.facts import alignment
from lanewise.ir.nodes import Facts, Node
from lanewise.ir.source import CompileError
from lanewise.ir.types import bool_


def assume(condition: Scalar) -> None:
    """Promise that `condition` holds from here on. The simulator reports it if not; the GPU does not look.

    The compiler learns from `x % c == 0`, from comparisons of integers, and from `and` and `&` of those.
    """
    node = coerce(as_flags(condition, "an assumption"), bool_)
    if node.known == 0 and not hasattr(condition, "_node"):
        raise CompileError("this assumption is false while compiling")
    builder().check(node, "assumption", "this assumption is false")
    for subject, facts in _lessons(node):
        builder().refine(subject, facts)


def _lessons(condition: Node) -> Iterator[tuple[Node, Facts]]:
    """What holds of other values wherever `condition` does."""
    op = condition.op
    if op is None:
        return
    if op.kind == "and":
        for operand in op.operands:
            yield from _lessons(operand)
    elif op.kind == "if" and all(region.ops[-1].attrs.get("label") is op for region in op.regions):
        then, otherwise = (region.ops[-1].operands[op.results.index(condition)] for region in op.regions)
        if otherwise is op.operands[0]:  # this is how `a and b` is traced
            yield from _lessons(otherwise)
            yield from _lessons(then)
    elif op.kind in ("lt", "le", "eq") and op.operands[0].dtype.is_integer:
        a, b = op.operands
        gap = int(op.kind == "lt")
        yield a, a.facts._replace(hi=b.facts.hi - gap)
        yield b, b.facts._replace(lo=a.facts.lo + gap)
        if op.kind == "eq":
            yield from ((a, b.facts), (b, a.facts))
            if b.known == 0 and a.op and a.op.kind in ("and", "mod") and (c := a.op.operands[1].known) and c > 0:
                subject = a.op.operands[0]
                yield subject, subject.facts._replace(align=alignment(c + (a.op.kind == "and")))
