"""Traces a function by interpreting its statements. CPython evaluates the expressions; see `syntax.py`.

A Python condition is decided here. A run-time one becomes an `if` with both branches traced, and the variables are
merged where they meet. Every method that traces statements returns whether control can run off their end.
"""

from __future__ import annotations

import ast
import functools
import inspect
import os
import traceback
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FunctionType
from typing import Any, TypeVar, cast

from lanewise.frontend.scalars.text import as_text, device_assert, without_values
from lanewise.frontend.scalars.values import Value
from lanewise.frontend.trace import Trace, current, tracing
from lanewise.frontend.tracer import mutation
from lanewise.frontend.tracer.advice import fix_for
from lanewise.frontend.tracer.annotations import Declared, conformed, declared, reading
from lanewise.frontend.tracer.bytecode import reads
from lanewise.frontend.tracer.capture import capture
from lanewise.frontend.tracer.expressions import Hooks
from lanewise.frontend.tracer.joins import RESULT, Join
from lanewise.frontend.tracer.loops import Loop, trace_for, trace_while
from lanewise.frontend.tracer.scope import Scope, surroundings
from lanewise.frontend.tracer.syntax import HOOKS, ITEM, Definition
from lanewise.ir.source import CompileError, Location
from lanewise.ir.types import bool_

F = TypeVar("F", bound=Callable[..., Any])
MAX_STATEMENTS = 100_000
MAX_DEPTH = 64
_UNSUPPORTED = {
    "Try": "nothing raises at run time; test the condition with `if`",
    "Raise": "name the exception to raise",
    "Match": "write `if` and `elif`",
    "Global": "return the value, or keep the state in lw.local",
    "Nonlocal": "return the value, or keep the state in lw.local",
}


class Raised(BaseException):
    """Carries the author's own `raise` past the handlers that turn exceptions into CompileErrors."""


class DeviceFunction:
    """A function that is traced where it is called. A nested one has a `definition`, and a stub for its `function`."""

    def __init__(
        self,
        function: FunctionType,
        outer: Callable[[str], Any],
        annotations: Callable[[], dict[str, Declared]],
        definition: Callable[[], Definition] | None = None,
    ) -> None:
        self.function = function
        self.owner = function  # the outermost function that its text is in
        self.outer = outer
        self.annotations = functools.cache(annotations)
        self._code = function.__code__
        self._parse = definition or capture(function)

    @classmethod
    def of(cls, function: Callable[..., Any]) -> DeviceFunction:
        if is_helper(function):
            return cast(DeviceFunction, vars(function)["_traced"])
        if not isinstance(function, FunctionType) or function.__name__ == "<lambda>":
            raise TypeError(f"expected a function made by `def`; found {function!r}")
        return cls(function, surroundings(function), reading(function))

    def definition(self) -> Definition:
        if self.function.__code__ is not self._code:  # as after a reload
            self._code = self.function.__code__
            self._parse = capture(self.function)
            self.annotations = functools.cache(reading(self.function))
        return self._parse()

    def _bind(self, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        code = self.function.__code__
        is_simple = not code.co_kwonlyargcount and not code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)
        if is_simple and not kwargs and len(args) == code.co_argcount:
            return dict(zip(code.co_varnames, args, strict=False))  # the usual call, and much faster than `bind`
        signature = inspect.signature(self.function, follow_wrapped=False)
        try:
            bound = signature.bind(*args, **kwargs)
        except TypeError as error:
            fix = f"call it as {name}({', '.join(signature.parameters)})"
            raise CompileError(f"{name}(): {error}", fix) from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def inline(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        trace = current()
        name = self.definition().tree.name
        arguments = self._bind(name, args, kwargs)
        if trace.depth == MAX_DEPTH:
            raise CompileError(
                f"{name} is called {MAX_DEPTH} helpers deep, which is the limit",
                "helpers are inlined, so recursion must end on a compile-time condition; otherwise write a loop",
            )
        for parameter, declaration in self.annotations().items():
            if parameter in arguments:
                arguments[parameter] = conformed(f"{name}'s {parameter}", arguments[parameter], declaration)
        mutation.note_births(trace, arguments.values())
        trace.depth += 1
        try:
            return Frame(trace, self, arguments, trace.locate()).run()
        finally:
            trace.depth -= 1


def _as_helper(traced: DeviceFunction) -> Callable[..., Any]:
    """A real function, whose state is all in its `__dict__`. So `%autoreload` can update it where it was imported."""

    @functools.wraps(traced.function)
    def helper(*args: Any, **kwargs: Any) -> Any:
        traced = vars(helper)["_traced"]
        return traced.inline(args, kwargs) if tracing() else traced.function(*args, **kwargs)

    vars(helper)["_traced"] = traced
    return helper


def is_helper(function: object) -> bool:
    return isinstance(function, FunctionType) and function.__code__ in _as_helper.__code__.co_consts


def device(function: F) -> F:
    """Make a helper for kernels. It is inlined, and may branch, loop and return early on run-time values."""
    return function if is_helper(function) else cast(F, _as_helper(DeviceFunction.of(function)))


class Frame:
    """One call of a kernel (which has no caller) or of a helper."""

    def __init__(self, trace: Trace, function: DeviceFunction, arguments: dict[str, Any], caller: Location | None):
        self.trace = trace
        self.function = function
        self.definition = function.definition()
        self.caller = caller
        self.scope = Scope(arguments, self.definition.liveness.locals, function.outer)
        self.scope.update({HOOKS: Hooks(self)})
        self.returns = Join(trace, {}, final=caller is None)
        self.loops: list[Loop] = []
        self.managers: list[Any] = []  # of the open `with` blocks
        self._entry = trace.builder.region, trace.open_jumps

    def run(self) -> Any:
        if self.block(self.definition.tree.body):
            self._return(None)
        try:
            variables = self.returns.close()
        except CompileError as error:
            error._location = error._location or Location(
                self.definition.file, self.definition.tree.lineno, self.caller
            )
            raise
        if self.resume(variables):
            return self.scope.variables.pop(RESULT)
        if self.caller:
            raise CompileError(f"{self.definition.tree.name} never returns", "give its loop a way out")
        return None

    def _return(self, result: Any) -> None:
        """A helper's closures may outlive it, so the variables that they read are carried out with the result."""
        variables = self.scope.variables
        captured = self.definition.liveness.captured if self.caller else ()
        self.returns.jump({name: variables[name] for name in sorted(captured) if name in variables} | {RESULT: result})

    def _is_under_run_time_control(self) -> bool:
        """Whether some lanes that began this call may not get here, or get here more than once."""
        return self._entry != (self.trace.builder.region, self.trace.open_jumps)

    def resume(self, variables: dict[str, Any] | None) -> bool:
        """Go on with the variables of a join, if anything reaches it."""
        if variables is not None:
            self.scope.variables = dict(variables)
        return variables is not None

    def block(self, statements: list[ast.stmt]) -> bool:
        return all(self.statement(statement) for statement in statements)

    def statement(self, node: ast.stmt) -> bool:
        trace = self.trace
        outer = self.trace.statement
        trace.statement = Location(self.definition.file, node.lineno, self.caller)
        trace.statements += 1
        try:
            if trace.statements > MAX_STATEMENTS:
                raise CompileError(
                    f"tracing has run {MAX_STATEMENTS:,} statements, which is the limit",
                    "helpers are inlined, and loops that Python decides are unrolled; loop over a range instead",
                )
            return self._dispatch(node)
        except Exception as cause:
            text = f"{type(cause).__name__}: {cause}"
            error = cause if isinstance(cause, CompileError) else CompileError(text, fix_for(cause))
            error._location = error._location or trace.place(traceback.walk_tb(cause.__traceback__))
            if error is cause:
                raise
            raise error from (cause if os.environ.get("LANEWISE_TRACEBACK") else None)
        finally:
            trace.statement = outer

    def _dispatch(self, node: ast.stmt) -> bool:
        match node:
            case ast.Pass() | ast.Expr(value=ast.Constant()):
                pass
            case ast.Assign() | ast.AugAssign() | ast.Expr() | ast.Delete():
                self.evaluate(node)
            case ast.AnnAssign():
                self._annotated(node)
            case ast.If():
                then, otherwise = (functools.partial(self.block, body) for body in (node.body, node.orelse))
                return self.branch(self.test(node.test), then, otherwise, self.definition.liveness.after[node])
            case ast.For():
                return trace_for(self, node)
            case ast.While():
                return trace_while(self, node)
            case ast.Break() | ast.Continue():
                loop = self.loops[-1]
                self._leave(loop.managers)
                (loop.breaks if isinstance(node, ast.Break) else loop.continues).jump(self.scope.variables)
                return False
            case ast.Return():
                result = node.value and self.evaluate(node.value)
                if result is not None and self.caller is None:
                    raise CompileError("a kernel cannot return a value", "store it in a tensor argument")
                if declaration := self.function.annotations().get("return"):
                    result = conformed("the result", result, declaration)
                self._leave(0)
                self._return(result)
                return False
            case ast.With():
                return self._with(node, node.items)
            case ast.Assert():
                self._assert(node)
            case ast.Raise(exc=ast.expr() as exception):
                self._raise(node, exception)
            case ast.FunctionDef():
                self._define(node)
            case _:
                fix = _UNSUPPORTED.get(type(node).__name__.removesuffix("Star"), "move it to module level")
                raise CompileError("this statement is not supported in a kernel", fix)
        return True

    # Expressions

    def _run(self, node: ast.AST, prepare: Callable[[Any], CodeType]) -> Any:
        names = self.definition.names(node)  # before the rewriting that `prepare` does
        code = prepare(node)

        def named() -> Iterator[object]:
            yield from self.scope.peek(names)
            yield from mutation.in_modules(self.scope.find, reads(code).paths)

        return mutation.watched(self.trace, named, lambda: eval(code, self.scope))

    def evaluate(self, node: ast.expr | ast.stmt) -> Any:
        return self._run(node, self.definition.code)

    def test(self, node: ast.expr) -> Any:
        return self._run(node, self.definition.condition)

    def assign(self, target: ast.expr, value: Any) -> None:
        self.scope.update({ITEM: value})
        self._run(target, self.definition.assignment)

    # Statements

    def _declared(self, annotation: ast.expr) -> Declared:
        code = self.definition.annotation(annotation)
        self.trace.annotations.add((code, self.function.owner))
        return declared(self.definition.text(annotation), lambda _: eval(code, self.scope))

    def _annotated(self, node: ast.AnnAssign) -> None:
        """A variable keeps its annotated type through later assignments."""
        declaration = self._declared(node.annotation)
        if isinstance(node.target, ast.Name):
            self.scope.declared[node.target.id] = declaration
        if node.value:
            self.assign(
                node.target, conformed(self.definition.text(node.target), self.evaluate(node.value), declaration)
            )

    def branch(
        self,
        condition: Any,
        then: Callable[[], bool],
        otherwise: Callable[[], bool],
        live: Collection[str] | None = None,
    ) -> bool:
        """Trace an `if`. Each branch is a function that traces it and says whether control runs off its end."""
        if not isinstance(condition, Value):
            return then() if condition else otherwise()
        builder = self.trace.builder
        join = Join(self.trace, self.scope.variables)
        op = builder.emit("if", [condition._node])
        with builder.inside(op.add_region()):
            if continues := then():
                join.jump(self.scope.variables)
        self.resume(join.before)
        with builder.inside(op.add_region()):
            if not continues or otherwise():
                join.jump(self.scope.variables)
        reached = self.resume(join.close(live, op))
        return reached if continues else otherwise()  # only the lanes of the second branch get past the `if`

    def _with(self, node: ast.With, items: list[ast.withitem]) -> bool:
        if not items:
            return self.block(node.body)
        manager = self.evaluate(items[0].context_expr)
        if not hasattr(manager, "__enter__"):
            raise CompileError(f"{manager!r} is not a context manager", "give its class __enter__ and __exit__")
        mutation.note_births(self.trace, [manager])
        entered = mutation.watched(self.trace, lambda: [manager], manager.__enter__)
        if items[0].optional_vars:
            self.assign(items[0].optional_vars, entered)
        self.managers.append(manager)
        if continues := self._with(node, items[1:]):
            self._leave(len(self.managers) - 1)
        self.managers.pop()
        return continues

    def _leave(self, depth: int) -> None:
        """Trace the ends of the `with` blocks that a jump leaves."""
        for manager in reversed(self.managers[depth:]):
            mutation.watched(self.trace, [manager].copy, functools.partial(manager.__exit__, None, None, None))

    def _assert(self, node: ast.Assert) -> None:
        text = self.definition.text(node.test)
        condition = self.test(node.test)

        def fail() -> bool:
            message = as_text(self.evaluate(node.msg)) if node.msg else text
            marks_unreachable_code = isinstance(node.test, ast.Constant) and self._is_under_run_time_control()
            if condition is False and not marks_unreachable_code:
                raise CompileError(f"assertion failed while compiling: {without_values(message)}")
            device_assert(bool_(False), message)
            return True

        if not isinstance(condition, Value) or condition._node.known != 1:
            self.branch(condition, lambda: True, fail, live=self.definition.liveness.after[node])

    def _raise(self, node: ast.Raise, exception: ast.expr) -> None:
        if self._is_under_run_time_control():
            raise CompileError("cannot raise an exception under run-time control", "use assert")
        self.scope.update({ITEM: self.evaluate(exception)})
        try:
            eval(self.definition.raising(node), self.scope)
        except Exception as error:  # its traceback is this frame and then the author's line
            raise Raised(error.with_traceback(error.__traceback__ and error.__traceback__.tb_next)) from None

    def _define(self, node: ast.FunctionDef) -> None:
        decorators = [self.evaluate(decorator) for decorator in node.decorator_list]
        stub = eval(self.definition.stub(node), self.scope)
        stub.__name__ = stub.__qualname__ = node.name
        written = {part.arg: part.annotation for part in ast.walk(node.args) if isinstance(part, ast.arg)}
        annotations = {name: self._declared(x) for name, x in {**written, "return": node.returns}.items() if x}
        traced = DeviceFunction(stub, self.scope.find, annotations.copy, lambda: self.definition.nested(node))
        traced.owner = self.function.owner
        function = _as_helper(traced)
        for decorator in reversed(decorators):
            function = decorator(function)
        self.scope[node.name] = function


Trace.statement_code = Frame.statement.__code__
