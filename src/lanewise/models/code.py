"""Reads a model's code: whether it is code that we know, and whether it reaches attention."""

from __future__ import annotations

import ast
import contextlib
import dis
import functools
import hashlib
import inspect
import itertools
import re
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType, MethodType, ModuleType

import torch

from lanewise.models.torch_internals import pytorch_attention

# The last two are where diffusers and transformers look their attention up.
_ATTENTION_NAMES = {"scaled_dot_product_attention", "dispatch_attention_fn", "ALL_ATTENTION_FUNCTIONS"}
_DEEPEST_CALL = 5


def digest(function: object) -> str | None:
    """Of a function's parameters and statements, whatever its comments, annotations and formatting."""
    return _digest(function.__code__) if isinstance(function, FunctionType) else None


@functools.cache
def _digest(code: CodeType) -> str | None:
    try:
        (definition,) = ast.parse(textwrap.dedent(inspect.getsource(code))).body
    except (OSError, SyntaxError, ValueError):
        return None
    if not isinstance(definition, ast.FunctionDef):
        return None
    if ast.get_docstring(definition) is not None:
        del definition.body[0]
    for node in ast.walk(definition):
        if isinstance(node, ast.arg):
            node.annotation = None
        elif isinstance(node, ast.FunctionDef):
            node.returns = None
    return hashlib.sha256(_spelled(definition).encode()).hexdigest()[:12]


def _spelled(node: object) -> str:
    """As `ast.dump`, without the empty fields, in which versions of Python differ."""
    if isinstance(node, list):
        return f"[{','.join(map(_spelled, node))}]"
    if isinstance(node, ast.AST):
        fields = [f"{name}={_spelled(value)}" for name, value in ast.iter_fields(node) if value not in (None, [])]
        return f"{type(node).__name__}({','.join(fields)})"
    return repr(node)


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)


def _names(code: CodeType) -> Iterator[str]:
    return (name for each in _with_inner_code(code) for name in each.co_names)


def _mentions(function: FunctionType, module: torch.nn.Module) -> Iterator[object]:
    """The globals, free variables and attributes of `self` that a function may use."""
    names = list(_names(function.__code__))
    for name in names:
        found = function.__globals__.get(name)
        if isinstance(found, ModuleType):
            yield from (vars(found).get(attribute) for attribute in names)
        yield found
        yield vars(module).get(name)
        yield from (vars(owner).get(name) for owner in type(module).__mro__)
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # not yet assigned
            yield cell.cell_contents


def _function_of(thing: object) -> object:
    """What runs when it is called."""
    if isinstance(thing, (MethodType, staticmethod, classmethod)):
        return thing.__func__
    if isinstance(thing, functools.partial):
        return _function_of(thing.func)
    if callable(thing) and not isinstance(thing, (FunctionType, type, torch.nn.Module)):
        call = inspect.getattr_static(type(thing), "__call__", None)
        return call if isinstance(call, FunctionType) else thing
    return thing


def _reachable(module: torch.nn.Module) -> Iterator[object]:
    """The functions that a module's `forward` may call, short of other modules and of the insides of PyTorch and us."""
    seen: set[int] = set()
    level: list[object] = [type(module).forward]
    for _ in range(_DEEPEST_CALL):
        following: list[object] = []
        for function in map(_function_of, level):
            if callable(function) and id(function) not in seen:
                seen.add(id(function))
                yield function
                if isinstance(function, FunctionType) and not _is_library(function):
                    following += _mentions(function, module)
        level = following


def _is_library(function: FunctionType) -> bool:
    """A decorator's wrapper is not, wherever it comes from."""
    home = function.__globals__.get("__name__", "")
    return bool(re.match(r"(torch|lanewise)\.", home)) and not hasattr(function, "__wrapped__")


def names_used(module: torch.nn.Module) -> set[str]:
    """The globals and attributes that a module's own code mentions."""
    names: set[str] = set()
    for function in _reachable(module):
        if function is pytorch_attention:
            names.add("scaled_dot_product_attention")
        elif isinstance(function, FunctionType) and not _is_library(function):
            names.update(_names(function.__code__))
    return names


def _weight_owners(code: CodeType) -> Iterator[str | None]:
    """The `proj` of each `.proj.weight`, and None for a `.weight` of anything but an attribute."""
    for each in _with_inner_code(code):
        if "weight" in each.co_names:
            instructions = (x for x in dis.get_instructions(each) if x.opname != "EXTENDED_ARG")
            for owner, read in itertools.pairwise(instructions):
                if (read.opname, read.argval) == ("LOAD_ATTR", "weight"):
                    yield owner.argval if owner.opname == "LOAD_ATTR" else None


def may_read_weight_of(module: torch.nn.Module, attribute: str) -> bool:
    """The `weight` of a variable or an element may be that of any attribute that the module's code mentions."""
    functions = [x for x in _reachable(module) if isinstance(x, FunctionType) and not _is_library(x)]
    owners = {owner for function in functions for owner in _weight_owners(function.__code__)}
    return attribute in owners or (None in owners and attribute in names_used(module))


def may_call_attention(module: torch.nn.Module) -> bool:
    """Whether its own code may, and not only its children's. A processor can be exchanged later for one that does."""
    return hasattr(module, "set_processor") or not _ATTENTION_NAMES.isdisjoint(names_used(module))
