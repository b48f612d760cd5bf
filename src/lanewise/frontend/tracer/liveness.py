"""Which names may still be read after each statement. Only those are carried where paths join."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

Names = frozenset[str]
_NOTHING: Names = frozenset()
_DRAINS = ("tuple", "list", "sum", "min", "max")


def names_in(node: ast.AST | None, context: type[ast.expr_context]) -> Names:
    nodes = ast.walk(node) if node else ()
    return frozenset(n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, context))


def bound_in(node: ast.AST) -> Iterator[str]:
    """The names that a node binds or deletes in its own function's scope."""
    if isinstance(node, ast.FunctionDef):
        yield node.name
    elif isinstance(node, ast.Name):
        if not isinstance(node.ctx, ast.Load):
            yield node.id
    elif not isinstance(node, ast.Lambda):
        for child in ast.iter_child_nodes(node):
            if not (isinstance(node, ast.comprehension) and child is node.target):
                yield from bound_in(child)


def _reads(node: ast.AST | None) -> Names:
    """The names of the enclosing scope that a node uses, and so not an inner function's or a comprehension's own."""
    match node:
        case None | ast.Name(ctx=ast.Store()):
            return _NOTHING
        case ast.Name():
            return frozenset([node.id])
        case ast.FunctionDef() | ast.Lambda():
            body: Sequence[ast.AST] = node.body if isinstance(node, ast.FunctionDef) else [node.body]
            inside = _NOTHING.union(*map(_reads, body)).difference(*map(bound_in, body))
            inside -= {inner.arg for inner in ast.iter_child_nodes(node.args) if isinstance(inner, ast.arg)}
            return inside.union(*(_reads(child) for child in ast.iter_child_nodes(node) if child not in body))
        case ast.GeneratorExp() | ast.ListComp() | ast.SetComp() | ast.DictComp():
            inside = _NOTHING.union(*map(_reads, ast.iter_child_nodes(node)))
            targets = (_assigned(loop.target) for loop in node.generators)
            return inside.difference(*targets) | _reads(node.generators[0].iter)
    return _NOTHING.union(*map(_reads, ast.iter_child_nodes(node)))


def _drains(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id=name)):
            return name in _DRAINS
        case ast.Assign(targets=[ast.Tuple() | ast.List()]) | ast.Starred():
            return True
    return False


def _captured(node: ast.AST, is_drained: bool = False) -> Names:
    """The names used by closures, which may run at any time. A generator that is summed or unpacked runs at once."""
    if isinstance(node, ast.FunctionDef | ast.Lambda) or (isinstance(node, ast.GeneratorExp) and not is_drained):
        return _reads(node)
    return _NOTHING.union(*(_captured(child, _drains(node)) for child in ast.iter_child_nodes(node)))


class Liveness:
    def __init__(self, function: ast.FunctionDef) -> None:
        self.after: dict[ast.stmt, Names] = {}
        self.at_head: dict[ast.stmt, Names] = {}  # of a loop
        self.rebound: dict[ast.stmt, Names] = {}  # in a loop
        self.locals = frozenset(name for statement in function.body for name in bound_in(statement))
        self._uses: dict[ast.AST | None, Names] = {}
        self.captured = _NOTHING.union(*map(_captured, function.body))
        self._block(function.body, _NOTHING, _NOTHING, _NOTHING)

    def _read(self, node: ast.AST | None) -> Names:
        if node not in self._uses:
            self._uses[node] = _reads(node)
        return self._uses[node]

    def _block(self, statements: list[ast.stmt], live: Names, on_break: Names, on_continue: Names) -> Names:
        for statement in reversed(statements):
            self.after[statement] = live | self.captured
            live = self._before(statement, live, on_break, on_continue)
        return live

    def _before(self, node: ast.stmt, live: Names, on_break: Names, on_continue: Names) -> Names:
        match node:
            case ast.Break():
                return on_break
            case ast.Continue():
                return on_continue
            case ast.Return():
                return self._read(node)
            case ast.If():
                branches = (self._block(body, live, on_break, on_continue) for body in (node.body, node.orelse))
                return self._read(node.test).union(*branches)
            case ast.With():
                return self._block(node.body, live, on_break, on_continue).union(*map(self._read, node.items))
            case ast.For() | ast.While():
                return self._loop(node, live, self._block(node.orelse, live, on_break, on_continue))
            case ast.Assign():
                return live.difference(*map(_assigned, node.targets)) | self._read(node)
            case ast.AnnAssign(value=ast.expr()):
                return live - _assigned(node.target) | self._read(node)
            case ast.AugAssign():
                return live | self._read(node) | _assigned(node.target)
        return live | self._read(node)

    def _loop(self, node: ast.For | ast.While, on_break: Names, on_end: Names) -> Names:
        each_trip = node.target if isinstance(node, ast.For) else node.test
        assigned = _assigned(node.target) if isinstance(node, ast.For) else _NOTHING
        head = on_end | self._read(each_trip)
        while not (entry := self._block(node.body, head, on_break, head) - assigned) <= head:
            head |= entry
        self.at_head[node] = head | self.captured
        self.rebound[node] = frozenset(name for part in (each_trip, *node.body) for name in bound_in(part))
        return head | self._read(node.iter) if isinstance(node, ast.For) else head


def _assigned(target: ast.expr) -> Names:
    """The names that assigning to `target` is sure to bind."""
    if isinstance(target, ast.Tuple | ast.List):
        return _NOTHING.union(*map(_assigned, target.elts))
    return frozenset([target.id]) if isinstance(target, ast.Name) else _NOTHING
