"""A run-time `if` for library code that is not traced."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from lanewise.frontend.scalars.values import Value, known, lift, wrap
from lanewise.frontend.trace import builder
from lanewise.ir.nodes import Node

Arm = Callable[[], Sequence[Value]]


def either(condition: Value | bool, then: Arm, otherwise: Arm) -> Sequence[Value]:
    """The values of the arm that each thread takes. Both arms give the same types."""
    if known(condition) is not None:
        return then() if known(condition) else otherwise()
    op = builder().emit("if", [lift(condition)._node])
    for arm in (then, otherwise):
        with builder().inside(op.add_region()):
            nodes = [value._node for value in arm()]
            builder().emit("exit", nodes, label=op)
    return [wrap(op.add_result(Node(node.dtype, node.length))) for node in nodes]
