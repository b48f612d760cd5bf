"""Finds a function's source text, and makes sure that it is the text from which Python made the function."""

from __future__ import annotations
import __future__

import ast
import functools
import importlib.machinery
import inspect
import linecache
import os
import re
from collections.abc import Callable
from types import CodeType, FunctionType

from lanewise.frontend.libraries import file_of
from lanewise.frontend.tracer.bytecode import fingerprint, nested_code
from lanewise.frontend.tracer.syntax import Definition
from lanewise.ir.source import PACKAGE, CompileError, Location


@functools.lru_cache(maxsize=16)
def _all_code(text: str, file: str, flags: int) -> list[CodeType]:
    try:
        return list(nested_code(compile(text, file, "exec", flags, dont_inherit=True)))
    except SyntaxError:  # it is being edited
        return []


def _is_compiled_as_written(function: FunctionType) -> bool:
    """Not so in a notebook's cell, or under an import hook such as pytest's, which rewrites `assert`."""
    file = file_of(function)
    loader = function.__globals__.get("__loader__")
    is_plain = loader is None or type(loader) is importlib.machinery.SourceFileLoader
    return is_plain and os.path.isfile(file)


def _first_line(code: CodeType, file: str, lines: list[str]) -> int:
    """Where a file has this very function now, which after an edit may be another line."""
    everything = _all_code("".join(lines), file, code.co_flags & __future__.annotations.compiler_flag)
    namesakes = [other for other in everything if other.co_name == code.co_name]
    if code in namesakes:
        return code.co_firstlineno
    if starts := [other.co_firstlineno for other in namesakes if fingerprint(other) == fingerprint(code)]:
        return min(starts, key=lambda start: abs(start - code.co_firstlineno))
    raise CompileError(
        f"the file has changed since Python read {code.co_name} from it, so its source is lost",
        "reload the module, or restart the process",
        Location(file, code.co_firstlineno),
    )


def _mangle(tree: ast.AST, owner: str) -> None:
    """Rename a method's private names and attributes as Python's compiler does."""
    for node in ast.walk(tree):
        if field := {ast.Attribute: "attr", ast.Name: "id", ast.arg: "arg"}.get(type(node)):
            name = getattr(node, field)
            if name.startswith("__") and not name.endswith("__"):
                setattr(node, field, f"_{owner.lstrip('_')}{name}")


def _parse(block: list[str], here: Location, name: str) -> ast.FunctionDef:
    indented = bool(block and re.match(r"\s", block[0]))
    body = ast.parse("if 1:\n" * indented + "".join(block)).body
    tree = body[0].body[0] if indented and isinstance(body[0], ast.If) else next(iter(body), None)
    if not isinstance(tree, ast.FunctionDef) or tree.name != name:
        raise CompileError(
            f"cannot read the source of {name} as a plain `def`",
            "define it in a file or a notebook cell, not through exec, standard input or a magic such as %%time",
            here,
        )
    return ast.increment_lineno(tree, here.line - 1 - indented)


def capture(function: FunctionType) -> Callable[[], Definition]:
    """Take a function's source now, before its file can change, and return the means to parse it when needed."""
    code = function.__code__
    file = file_of(function)
    linecache.checkcache(file)
    lines = linecache.getlines(file, function.__globals__)

    @functools.cache
    def parse() -> Definition:
        is_checked = not file.startswith(PACKAGE) and _is_compiled_as_written(function)
        line = _first_line(code, file, lines) if is_checked else code.co_firstlineno
        block = inspect.getblock(lines[line - 1 :]) if len(lines) >= line else []
        tree = _parse(block, Location(file, line), code.co_name)
        owners = function.__qualname__.split(".")[:-1]
        if owners and owners[-1] != "<locals>":
            _mangle(tree, owners[-1])
        return Definition(tree, file, "".join(block))

    return parse
