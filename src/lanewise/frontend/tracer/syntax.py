"""A function's source, parsed and prepared for the interpreter.

CPython itself runs expressions and simple statements. The forms whose meaning Python does not let a class overload
(`and`, `or`, `not`, `is`, chained comparisons, conditional expressions, `:=`) are first rewritten to calls on `HOOKS`:

    a and b        ->  __lw__.both(a, lambda: b)
    a if c else b  ->  __lw__.choose(c, lambda: a, lambda: b)
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Callable
from types import CodeType
from typing import Any

from lanewise.frontend.tracer.liveness import Liveness, names_in
from lanewise.ir.source import CompileError

HOOKS = "__lw__"
ITEM = "__lw_item__"


def _no_arguments(*names: str) -> ast.arguments:
    return ast.arguments(posonlyargs=[], args=[ast.arg(n) for n in names], kwonlyargs=[], kw_defaults=[], defaults=[])


def _hook(name: str, like: ast.AST, *arguments: ast.expr) -> ast.expr:
    function = ast.Attribute(ast.Name(HOOKS, ast.Load()), name, ast.Load())
    return ast.copy_location(ast.Call(function, list(arguments), []), like)


def _item() -> ast.expr:
    return ast.Name(ITEM, ast.Load())


def _later(expression: ast.expr) -> ast.expr:
    return ast.copy_location(ast.Lambda(_no_arguments(), expression), expression)


def _comparison(like: ast.AST, left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    if not isinstance(op, ast.Is | ast.IsNot) or (isinstance(right, ast.Constant) and right.value is None):
        return ast.copy_location(ast.Compare(left, [op], [right]), like)
    identical = _hook("identical", like, left, right)
    return identical if isinstance(op, ast.Is) else _hook("negate", like, identical)


class _Rewriter(ast.NodeTransformer):
    def __init__(self, first_parameter: str | None) -> None:
        self.first_parameter = first_parameter
        self.lambdas = 0

    def condition(self, node: ast.expr) -> ast.expr:
        """Where only truth matters, the operands of `and` and `or` may differ in type."""
        if isinstance(node, ast.BoolOp):
            return self._chain(node, [self.condition(value) for value in node.values])
        return _hook("truth", node, self.visit(node))

    def _chain(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        return _hook("both" if isinstance(node.op, ast.And) else "either", node, values[0], *map(_later, values[1:]))

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.expr:
        return self._chain(node, [self.visit(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _hook("negate", node, self.condition(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.expr:
        return _hook(
            "choose", node, self.condition(node.test), _later(self.visit(node.body)), _later(self.visit(node.orelse))
        )

    def visit_Compare(self, node: ast.Compare) -> ast.expr:
        self.generic_visit(node)
        if len(node.ops) == 1:
            return _comparison(node, node.left, node.ops[0], node.comparators[0])
        links: list[ast.expr] = []
        for op, right in zip(node.ops, node.comparators, strict=True):
            test = _comparison(node, ast.Name("a", ast.Load()), op, ast.Name("b", ast.Load()))
            links.append(ast.Tuple([ast.Lambda(_no_arguments("a", "b"), test), _later(right)], ast.Load()))
        return _hook("compare", node, node.left, *links)

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        self.lambdas += 1
        self.generic_visit(node)
        self.lambdas -= 1
        return node

    def visit_NamedExpr(self, node: ast.NamedExpr) -> ast.expr:
        if self.lambdas:
            raise CompileError("`:=` inside a lambda is not supported", "make it a nested function")
        return _hook("bind", node, ast.Constant(node.target.id), self.visit(node.value))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        """Have f"{x=}" and f"{pair}" show run-time numbers, which a `repr` does not."""
        node.value = self.visit(node.value)
        if node.format_spec:  # which has to stay an f-string
            self.generic_visit(node.format_spec)
        if node.conversion == ord("r"):
            node.value = _hook("as_repr", node.value, node.value)
            node.conversion = -1
        else:
            node.value = _hook("printable", node.value, node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if isinstance(node.func, ast.Name) and node.func.id == "super" and not node.args and self.first_parameter:
            node.args = [ast.Name("__class__", ast.Load()), ast.Name(self.first_parameter, ast.Load())]
        if isinstance(node.func, ast.Name) and node.func.id == "type" and len(node.args) == 1:
            node.func, node.args = (
                ast.Attribute(ast.Name(HOOKS, ast.Load()), "type_of", ast.Load()),
                [node.func, *node.args],
            )
        self.generic_visit(node)
        may_make_text = isinstance(node.func, ast.Attribute) and node.func.attr in ("format", "join")
        return _hook("sealed", node, node) if may_make_text else node

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        self.generic_visit(node)
        return _hook("sealed", node, node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        is_format = (
            isinstance(node.op, ast.Mod) and isinstance(node.left, ast.Constant) and type(node.left.value) is str
        )
        return _hook("sealed", node, node) if is_format else node

    def _refuse(self, node: ast.AST) -> ast.AST:
        raise CompileError("a kernel or helper cannot yield or await", "return a tuple, or use a generator expression")

    visit_Yield = visit_YieldFrom = visit_Await = _refuse


class Definition:
    """One `def`, with its parts compiled on first use."""

    def __init__(self, tree: ast.FunctionDef, file: str, source: str = "") -> None:
        self.tree = tree  # whose expressions are rewritten in place
        self.file = file
        self.source = source  # unless it is nested
        self.liveness = Liveness(tree)
        positional = tree.args.posonlyargs + tree.args.args
        self._first = positional[0].arg if positional else None
        self._prepared: dict[tuple[ast.AST, str], Any] = {}

    def _once(self, node: ast.AST, role: str, make: Callable[[], Any]) -> Any:
        if (node, role) not in self._prepared:
            self._prepared[node, role] = make()
        return self._prepared[node, role]

    def _compile(self, node: Any, role: str, make: Callable[[_Rewriter, Any], Any]) -> CodeType:
        def build() -> CodeType:
            part = ast.copy_location(make(_Rewriter(self._first), node), node)
            tree = ast.Module([part], []) if isinstance(part, ast.stmt) else ast.Expression(part)
            mode = "exec" if isinstance(part, ast.stmt) else "eval"
            code: CodeType = compile(ast.fix_missing_locations(tree), self.file, mode, dont_inherit=True)
            return code.replace(co_name=self.tree.name)

        code: CodeType = self._once(node, role, build)
        return code

    def code(self, node: ast.expr | ast.stmt) -> CodeType:
        """An expression or a simple statement."""
        return self._compile(node, "code", lambda rewriter, node: rewriter.visit(node))

    def annotation(self, node: ast.expr) -> CodeType:
        """One that is a string gives the code of that string."""

        def make(rewriter: _Rewriter, node: ast.expr) -> ast.expr:
            is_text = isinstance(node, ast.Constant) and isinstance(node.value, str)
            return ast.parse(ast.literal_eval(node), mode="eval").body if is_text else node

        return self._compile(node, "annotation", make)

    def condition(self, node: ast.expr) -> CodeType:
        return self._compile(node, "condition", lambda rewriter, node: rewriter.condition(node))

    def assignment(self, target: ast.expr) -> CodeType:
        """`target = ITEM`."""
        return self._compile(target, "assign", lambda rewriter, node: ast.Assign([rewriter.visit(node)], _item()))

    def raising(self, node: ast.Raise) -> CodeType:
        """`raise ITEM`."""
        return self._compile(node, "raise", lambda rewriter, node: ast.Raise(_item(), None))

    def stub(self, node: ast.FunctionDef) -> CodeType:
        """A lambda with the parameters and defaults of a nested function."""

        def make(rewriter: _Rewriter, node: ast.FunctionDef) -> ast.expr:
            parameters = copy.deepcopy(node.args)
            for parameter in ast.walk(parameters):
                if isinstance(parameter, ast.arg):
                    parameter.annotation = None
            return ast.Lambda(rewriter.visit(parameters), ast.Constant(None))

        return self._compile(node, "stub", make)

    def nested(self, node: ast.FunctionDef) -> Definition:
        definition: Definition = self._once(node, "nested", lambda: Definition(node, self.file))
        return definition

    def names(self, node: ast.AST) -> frozenset[str]:
        """Every name that a node mentions."""
        found: frozenset[str] = self._once(node, "names", lambda: names_in(node, ast.Load) | names_in(node, ast.Store))
        return found

    def text(self, node: ast.expr) -> str:
        found: str = self._once(node, "text", lambda: ast.unparse(node))
        return found
