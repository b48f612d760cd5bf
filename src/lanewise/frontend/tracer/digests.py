"""Digests: what a guard watches by identity within a process, as a hash that another process can compare.

A kernel's digest covers its text, its compile-time arguments, and whatever its bytecode and annotations name, by
value and to any depth. Library code counts by its name alone, so whoever stores a digest adds the libraries' versions.

Only the kinds of object that are listed here are described. A kernel that reaches any other has no digest.
"""

from __future__ import annotations

import ast
import builtins
import enum
import functools
import hashlib
import marshal
import struct
import sys
import types
import typing
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import NamedTuple

import numpy as np

from lanewise.frontend.libraries import is_exported_by_us, is_ours
from lanewise.frontend.tracer.bytecode import reads
from lanewise.frontend.tracer.guards import is_output
from lanewise.frontend.tracer.interpreter import DeviceFunction, device, is_helper
from lanewise.frontend.tracer.state import ATOMS, MOST_OBJECTS, OPAQUE, State, is_fixed, is_native, state_of
from lanewise.ir.source import GENERATED, CompileError
from lanewise.ir.types import DType

_MARSHAL_VERSION = 2  # later ones depend on reference counts
_PUBLIC_MODULES = ("lanewise", "lanewise.nv", "lanewise.amd")
# The native classes whose instances are nothing but their `State`.
_TOLD_BY_STATE = (
    *(tuple, list, set, frozenset, dict, types.MappingProxyType, slice, np.ndarray),
    *(functools.partial, type(functools.cache(len))),
    *(property, staticmethod, classmethod, types.CellType, types.MethodType, types.SimpleNamespace),
)
_TOLD_BY_REPR = (
    *(types.GetSetDescriptorType, types.MemberDescriptorType, types.MethodDescriptorType, types.WrapperDescriptorType),
    *(np.dtype, DType),
)
_SPELLINGS: dict[type, Callable[..., object]] = {
    int: hex,
    float: struct.Struct("d").pack,
}  # whatever their size or bits
_FIELD = type(State.held)  # of a named tuple


class Digest(NamedTuple):
    value: str
    annotations: list[tuple[CodeType, FunctionType]]  # all that a trace might evaluate, as `guard` takes them


class _Indescribable(Exception):
    """Another process could not tell whether it has the same."""


def _annotations_in(tree: ast.FunctionDef) -> Iterator[ast.expr]:
    """Those of its body."""
    for node in (node for statement in tree.body for node in ast.walk(statement)):
        if annotation := getattr(node, "annotation", None) or getattr(node, "returns", None):
            yield annotation


def _is_found_by_name(kind: type) -> bool:
    module: object = sys.modules.get(kind.__module__)
    return (
        functools.reduce(lambda outer, name: getattr(outer, name, None), kind.__qualname__.split("."), module) is kind
    )


def _public_name(x: object) -> str | None:
    """Of an object that Lanewise exports, such as `lw.block` or an instruction."""
    modules = filter(None, map(sys.modules.get, _PUBLIC_MODULES))
    return next((f"{m.__name__}.{name}" for m in modules for name, value in vars(m).items() if value is x), None)


def _is_of_pytorch(x: object) -> bool:
    """Other kernels do not depend on its version, so a process without it can fill the cache for one that has it."""
    module = x.__name__ if isinstance(x, ModuleType) else getattr(x if callable(x) else type(x), "__module__", "")
    return str(module).partition(".")[0] == "torch"


class _Description:
    def __init__(self) -> None:
        self.words: list[object] = []
        self.annotations: list[tuple[CodeType, FunctionType]] = []
        self._seen: dict[int, tuple[int, object]] = {}  # which keeps each alive, and so its id its own

    def add_all(self, objects: Iterable[object]) -> None:
        for x in objects:
            self.add(x)
        self.words.append(")")

    def add(self, x: object) -> None:
        kind: type = type(x)
        if kind in ATOMS:
            self.words.append((kind.__name__, _SPELLINGS.get(kind, repr)(x)))
        elif id(x) in self._seen:
            self.words.append(("again", self._seen[id(x)][0]))
        elif len(self._seen) > MOST_OBJECTS:
            raise _Indescribable
        else:
            self._seen[id(x)] = len(self._seen), x
            self._add_new(x)

    def _add_new(self, x: object) -> None:
        if _is_of_pytorch(x):
            self.words.append(str(sys.modules["torch"].__version__))
        if isinstance(x, _TOLD_BY_REPR):
            self.words.append((type(x).__name__, repr(x)))
        elif isinstance(x, np.ufunc) and vars(np).get(x.__name__) == x:
            self.words.append(("ufunc", x.__name__))
        elif isinstance(x, types.GenericAlias | types.UnionType):
            self.add_all((type(x).__name__, typing.get_origin(x), x.__args__))
        elif type(x) is _FIELD:
            self.words.append(("field", x.__reduce__()[1]))
        elif isinstance(x, FunctionType):
            self.add_traced(DeviceFunction.of(x)) if is_helper(x) else self._add_function(x)
        elif isinstance(x, types.BuiltinFunctionType):
            self.words.append(("builtin", x.__qualname__))
            self.add(x.__self__.__name__ if isinstance(x.__self__, ModuleType) else x.__self__)
        elif isinstance(x, ModuleType) and is_fixed(x):
            if not is_ours(x):  # the code may read any attribute, and the author may have set it
                raise _Indescribable
            self.words.append(("module", x.__name__))
        elif isinstance(x, type):
            self._add_class(x)
        elif isinstance(x, enum.Enum):
            self.add_all((type(x), x.name, x.value, vars(x)))
        elif not isinstance(x, tuple) and is_fixed(type(x)) and (name := _public_name(x)):
            self.words.append(("public", name))
        else:
            self._add_instance(x)

    def _add_class(self, kind: type) -> None:
        self.words.append(("class", kind.__module__, kind.__qualname__, kind.__name__))
        if not is_fixed(kind):
            self.add_all((type(kind), kind.__bases__, dict(vars(kind))))
        elif kind.__module__ != "builtins" and not _is_found_by_name(kind):
            raise _Indescribable

    def _add_instance(self, x: object) -> None:
        native = next(base for base in type(x).__mro__ if base in _TOLD_BY_STATE or is_native(base))
        is_plain = native is object and type(x) is not object
        is_pickled = isinstance(x, np.generic) or (type(x).__module__, type(x).__name__) == ("torch", "dtype")
        if not (is_plain or is_pickled or native in _TOLD_BY_STATE):
            raise _Indescribable
        held, data, attributes = state_of(x)
        if data is OPAQUE:
            raise _Indescribable
        self.words.append(("state", data, *attributes))
        self.add_all((type(x), *held, *attributes.values()))

    def add_traced(self, traced: DeviceFunction) -> None:
        """Its text says more than its bytecode, which lacks the annotations."""
        function = traced.function
        self.add(function)
        if not is_fixed(function):
            definition = traced.definition()
            self.words.append((definition.source, definition.tree.lineno, traced.annotations()))
            for code in map(definition.annotation, _annotations_in(definition.tree)):
                self.annotations.append((code, function))
                self._add_reads(code, function)

    def _add_function(self, function: FunctionType) -> None:
        code = function.__code__
        if code.co_filename.startswith(GENERATED) or function is device:  # which traces text that we have not seen
            raise _Indescribable
        self.words.append(("function", function.__qualname__, function.__name__))
        self.add_all((function.__defaults__, function.__kwdefaults__, function.__closure__, vars(function)))
        self.words.append(marshal.dumps(code, _MARSHAL_VERSION))
        if not is_fixed(function):
            self._add_reads(code, function)

    def _add_reads(self, code: CodeType, function: FunctionType) -> None:
        found = reads(code)
        if found.imports:
            raise _Indescribable
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for root, *attributes in sorted(found.paths):
            if root in cells:
                values = state_of(cells[root]).held
            else:
                values = tuple(names[root] for names in (function.__globals__, vars(builtins)) if root in names)
            self.add_all(self._end_of_path(value, attributes) for value in values[:1])

    def _end_of_path(self, value: object, attributes: list[str]) -> object:
        """A path is followed through modules, but for what Lanewise exports. Any other object counts whole."""
        for attribute in attributes:
            if is_output(value, attribute):  # which a process that did not trace would never write to
                raise _Indescribable
            if not isinstance(value, ModuleType):
                break
            if (
                value.__name__ in _PUBLIC_MODULES
                and is_exported_by_us(value, attribute)
                and attribute != device.__name__
            ):
                break
            value = getattr(value, attribute, ("missing", attribute))
        return value


def digest(body: DeviceFunction, settings: Iterable[object]) -> Digest | None:
    """Equal in two processes only if the kernel traces alike in both, with these arguments and other `settings`."""
    description = _Description()
    try:
        description.add_traced(body)
        description.add_all(settings)
    except (_Indescribable, RecursionError, CompileError):  # the trace will report the last
        return None
    return Digest(hashlib.sha256(repr(description.words).encode()).hexdigest(), description.annotations)
