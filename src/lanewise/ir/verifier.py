"""Checks that a function is well formed. A failure is a fault in Lanewise, not in the kernel."""

from __future__ import annotations

from lanewise.ir import arithmetic
from lanewise.ir.nodes import Function, Node, Op, Region
from lanewise.ir.types import bool_, u32

_REGIONS = {"if": 2, "block": 1, "loop": 1}


class MalformedIR(Exception):
    pass


def _types(nodes: list[Node]) -> list[str]:
    return [node.type for node in nodes]


def _is_well_typed(op: Op) -> bool:
    operands = op.operands
    kind = op.kind
    if kind in arithmetic.OPERATIONS:
        first = operands[1 if kind == "select" else 0].dtype
        result = op.results[0]
        wanted = {"select": [bool_, first, first], "shl": [first, u32], "shr": [first, u32]}
        return (
            [node.dtype for node in operands] == wanted.get(kind, [first] * len(operands))
            and all(node.length == result.length for node in operands)
            and result.dtype is (bool_ if kind in arithmetic.COMPARISONS else first)
            and (kind == "select" or not first.is_float or first.bits >= 32)
        )
    match kind:
        case "cast":
            return operands[0].length == op.results[0].length
        case "bitcast":
            return operands[0].nbytes == op.results[0].nbytes
        case "splat" | "concat" | "take":
            return all(node.dtype is op.results[0].dtype for node in operands)
        case "offset" | "bound" | "address":
            return operands[0].dtype.kind == "pointer" and all(
                n.dtype.is_integer and not n.length for n in operands[1:]
            )
        case "resolve":
            return operands[0].type == "u64" and all(node.dtype is op.results[0].dtype for node in operands[1:])
        case "load":
            return operands[0].dtype.kind == "pointer" and _types(operands[1:]) in ([], ["bool_", op.results[0].type])
        case "store":
            return operands[0].dtype.kind == "pointer" and _types(operands[2:]) in ([], ["bool_"])
        case "if" | "assert":
            return operands[0].type == "bool_"
        case "check":
            return operands[0].dtype is bool_
        case "exit" | "loop":
            return _types(operands) == _types(op.receivers)
    return kind in ("special", "allocate", "call", "print", "block", "together")


def _require(condition: bool, op: Op, problem: str) -> None:
    if not condition:
        raise MalformedIR(f"{op.kind}({', '.join(_types(op.operands))}) at {op.location}: {problem}")


def verify(function: Function) -> None:
    visible: set[Node | Op] = set(function.parameters)  # values, and the labels around the current operation
    jumped_to: set[Op] = set()

    def visit(region: Region, given: list[Node | Op]) -> bool:
        """Check a region, and say whether control can run off its end."""
        reachable = True
        own = list(given)
        visible.update(given)
        for op in region.ops:
            _require(reachable, op, "it is never reached")
            _require(op.region is region, op, "it names another region as its own")
            _require(all(n.constant is not None or n in visible for n in op.operands), op, "an operand is out of scope")
            if op.kind == "exit":
                _require(op.attrs.get("label") in visible, op, "its label does not enclose it")
                jumped_to.add(op.attrs["label"])
            _require(_is_well_typed(op), op, "the types are wrong")
            _require(len(op.regions) == _REGIONS.get(op.kind, 0), op, "it has the wrong number of regions")
            for inner in op.regions:
                falls_through = visit(inner, [op, *op.results] if op.kind == "loop" else [op])
                _require(not falls_through, op, "a region ends without an exit")
            reachable = op.kind not in ("exit", "loop") and (not op.regions or op in jumped_to)
            if reachable:
                own += op.results
                visible.update(op.results)
        visible.difference_update(own)
        return reachable

    visit(function.body, [])
