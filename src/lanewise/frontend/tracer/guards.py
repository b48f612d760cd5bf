"""Guards: a generated test that what a kernel read while it was traced is still the same.

    lambda: c0.__code__ is c1 and c2['SCALE'] is c3 and c4.cell_contents.width is c5 and is_same(state_of(c6), c7)

Names and attribute paths are found in the bytecode of the kernel and of every function that it can reach. Whatever a
path ends at is watched whole. If some of that cannot be watched, such as a tensor on the GPU or `os.environ`, the line
that reads it is refused. An attribute that none of the code names is not read, so it may hold anything.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType, CodeType, FunctionType, MethodType, ModuleType
from typing import NamedTuple, cast

import numpy as np

from lanewise.frontend.libraries import is_exported_by_us, is_fixed_module, is_pure
from lanewise.frontend.tracer.bytecode import Path, reads
from lanewise.frontend.tracer.keys import constant_key, identities
from lanewise.frontend.tracer.state import (
    MOST_OBJECTS,
    OPAQUE,
    State,
    access_to,
    identical,
    is_fixed,
    is_inert,
    is_native,
    is_same,
    state_of,
    too_many_objects,
)
from lanewise.ir.source import CompileError, Location

_IMMUTABLE = (tuple, frozenset, slice, MethodType, BuiltinFunctionType, property, staticmethod, classmethod)
_CONTAINERS = (tuple, list, set, dict, np.ndarray)
_ADDERS = ("append", "extend", "add")
_REFLECTION = ("getattr", "vars", "__dict__", "__getattribute__", "asdict", "astuple", "attrgetter")
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__", "__init_subclass__", "__del__")
# The modules whose classes read no attribute of the author's.
_TRANSPARENT_BASES = ("abc", "builtins", "enum", "lanewise", "types", "typing")


class Unwatchable(CompileError):
    """Code reads something whose changes a guard could not notice."""


class Reader(NamedTuple):
    """The name by which the code came to an object, and where."""

    name: str
    location: Location


def _library_name(x: object) -> tuple[str, str] | None:
    """The module and name of a function, class or module whose code we do not look into."""
    if isinstance(x, BuiltinFunctionType) and not isinstance(x.__self__, ModuleType | type | None):
        return None  # a method, whose object is watched
    if isinstance(x, BuiltinFunctionType):
        return x.__module__ or getattr(x.__self__, "__module__", "builtins"), x.__name__
    if not is_fixed(x):
        return None
    if isinstance(x, FunctionType):  # whose own names may be those of the function that it wraps
        return x.__globals__.get("__name__", "lanewise"), x.__code__.co_name
    return (x.__name__, "") if isinstance(x, ModuleType) else (x.__module__, getattr(x, "__name__", ""))


def _is_read_by_its_library(x: object) -> bool:
    """Whether methods that we do not look into, such as those of a `torch.nn.Module`, may read its attributes."""
    modules = (base.__module__ for base in type(x).__mro__ if is_fixed(base))
    return any(module.partition(".")[0] not in _TRANSPARENT_BASES for module in modules)


def _can_change(x: object, state: State) -> bool:
    kind: type = type(x)
    has_dict = access_to(kind).has_dict
    if kind in _IMMUTABLE or (isinstance(x, tuple) and not has_dict):
        return False
    return has_dict or hasattr(x, "__len__") or state != ((), None, {})


def is_output(x: object, attribute: str) -> bool:
    """Whether code that takes this attribute can only write to the object, as to a log."""
    return (x is sys and attribute in ("stdout", "stderr")) or (type(x) in (list, set) and attribute in _ADDERS)


class _Guards:
    def __init__(self) -> None:
        self.tests: dict[str, None] = {}  # expressions, in order and without repeats
        self.constants: dict[str, object] = {"is_same": is_same, "state_of": state_of, "key_of": constant_key}
        self._pending: list[tuple[object, Reader | None]] = []  # with no reader, it is only watched
        self._attributes: list[tuple[str, object]] = []  # that no code has named so far
        self._modules: list[tuple[ModuleType, Reader]] = []  # of libraries, which the code holds as values
        self._mentions: dict[str, Location] = {}
        self._expected: set[str] = set()  # of those modules' attributes
        self._seen: dict[int, object] = {}

    def walk(self, function: FunctionType, constants: Mapping[str, object]) -> None:
        """The function's own defaults are among its arguments already."""
        code = function.__code__
        if not is_fixed(function):
            self.tests[f"{self._name(function)}.__code__ is {self._name(code)}"] = None
            self.code(code, function)
        lines = reads(code).variables
        self._pending += [
            (x, Reader(name, Location(code.co_filename, lines[name]))) for name, x in constants.items() if name in lines
        ]
        while self._pending or self._take_named():
            self._visit(*self._pending.pop())
        while self._attributes or self._pending:
            self._visit(*self._pending.pop() if self._pending else (self._attributes.pop()[1], None))

    def _take_named(self) -> bool:
        reflects = next((self._mentions[name] for name in _REFLECTION if name in self._mentions), None)
        for module, reader in self._modules:
            self._expect_named(module, reader, bool(reflects))
        attributes = self._attributes
        self._attributes = []
        for name, value in attributes:
            is_data = not callable(value) and not isinstance(value, ModuleType) and not name.startswith("_")
            if location := self._mentions.get(name) or (is_data and reflects):
                self._pending.append((value, Reader(name, location)))
            else:
                self._attributes.append((name, value))
        return bool(self._pending)

    def _expect_named(self, module: ModuleType, reader: Reader, reflects: bool) -> None:
        """With reflection the code may read any attribute."""
        attributes = f"{self._name(module)}.__dict__"
        self.tests[f"len({attributes}) == {len(vars(module))}"] = None
        if reflects and attributes not in self._expected:
            self._expected.add(attributes)
            values = self._name(tuple(vars(module).values()))
            self.tests[f"{self._name(identical)}({attributes}.values(), {values})"] = None
        for name, value in vars(module).items():
            text = f"{attributes}[{name!r}]"
            is_read = name in self._mentions or (reflects and type(value) in _CONTAINERS and not name.startswith("_"))
            if is_read and text not in self._expected and not is_exported_by_us(module, name):
                self._expected.add(text)
                self._expect(text, value, reader if name in self._mentions else None)

    def _name(self, x: object) -> str:
        self.constants[f"c{id(x)}"] = x
        return f"c{id(x)}"

    def _expect(self, expression: str, value: object, reader: Reader | None) -> None:
        self.tests[f"{expression} is {self._name(value)}"] = None
        self._pending.append((value, reader))

    def _visit(self, x: object, reader: Reader | None) -> None:
        if id(x) in self._seen or is_inert(x):
            return
        self._seen[id(x)] = x
        if len(self._seen) > MOST_OBJECTS:
            raise too_many_objects()
        if library := _library_name(x):
            self._library(x, *library, reader)
        elif isinstance(x, FunctionType):
            self._function(x, reader)
        else:
            self._object(x, reader)

    def _library(self, x: object, module: str, name: str, reader: Reader | None) -> None:
        wrapped = vars(x).get("__wrapped__") if isinstance(x, FunctionType) else None
        if wrapped is not None and not _library_name(
            inspect.unwrap(wrapped, stop=lambda inner: not is_fixed(inner))
        ):  # such as a @lw.device helper
            self._expect(f"{self._name(x)}.__wrapped__", wrapped, reader)
        elif reader and not (is_fixed_module(module) and is_pure(module, name)):
            what = f"{module}.{name}" if name else f"the module {module}"
            raise Unwatchable(
                f"{reader.name} uses {what}, which may give something else another time",
                "work the value out before the launch, and pass it as an lw.Const argument",
                reader.location,
            )
        elif reader and isinstance(x, ModuleType):
            self._modules.append((x, reader))

    def _object(self, x: object, reader: Reader | None) -> None:
        state = state_of(x)
        if state.data is OPAQUE and reader:
            raise Unwatchable(
                f"{reader.name} is or holds a {type(x).__name__} whose state cannot be watched for changes",
                "pass an array as an ordinary argument; otherwise pass the numbers that the kernel needs as lw.Const",
                reader.location,
            )
        if state.data is not OPAQUE and _can_change(x, state):
            self.tests[f"is_same(state_of({self._name(x)}), {self._name(state)})"] = None
        self._pending += [(part, reader) for part in state.held]
        if not is_fixed(type(x)) or (state.attributes and not is_native(type(x))):
            self._pending.append((type(x), reader))
        is_open = _is_read_by_its_library(x)
        for name, value in state.attributes.items():
            is_implicit = name.startswith("__") and callable(value) and name not in _CONSTRUCTORS
            if is_open or is_implicit:
                self._pending.append((value, reader))
            else:
                self._attributes.append((name, value))

    def _function(self, function: FunctionType, reader: Reader | None) -> None:
        name = self._name(function)
        code = function.__code__
        self.tests[f"{name}.__code__ is {self._name(code)}"] = None
        if code.co_argcount:
            self._expect(f"{name}.__defaults__", function.__defaults__, reader)
        if code.co_kwonlyargcount:
            self._expect(f"{name}.__kwdefaults__", function.__kwdefaults__, reader)
        self._expect_attributes(function)
        self.code(code, function, is_read=reader is not None)

    def _expect_attributes(self, function: FunctionType) -> None:
        attributes = f"{self._name(function)}.__dict__"
        self.tests[f"len({attributes}) == {len(vars(function))}" if vars(function) else f"not {attributes}"] = None
        for key, value in vars(function).items():
            self.tests[f"{attributes}[{key!r}] is {self._name(value)}"] = None
            self._attributes.append((key, value))

    def code(self, code: CodeType, function: FunctionType, is_read: bool = True) -> None:
        """Watch what code reads of a function's surroundings."""

        def reader(name: str, line: int) -> Reader | None:
            return Reader(name, Location(code.co_filename, line)) if is_read else None

        found = reads(code)
        is_generated = code.co_filename == "<string>"  # as a dataclass's `__eq__` is, which names every field
        for name, line in found.attributes.items() if is_read and not is_generated else ():
            self._mentions.setdefault(name, Location(code.co_filename, line))
        for path, line in sorted(found.paths.items()):
            self._path(function, path, reader(".".join(path), line))
        for name, line in found.imports.items():
            for spelling in (name, f".{name}"):
                with contextlib.suppress(ImportError, KeyError):  # on a path that the trace did not take
                    full = importlib.util.resolve_name(spelling, function.__globals__.get("__package__"))
                    self._expect(f"{self._name(sys.modules)}[{full!r}]", sys.modules[full], reader(name, line))

    def _path(self, function: FunctionType, path: Path, reader: Reader | None) -> None:
        root, *attributes = path
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        if root in cells and state_of(cells[root]).held:
            text = f"{self._name(cells[root])}.cell_contents"
            value = cells[root].cell_contents
        elif root not in cells and root in function.__globals__:
            text = f"{self._name(function.__globals__)}[{root!r}]"
            value = function.__globals__[root]
        else:
            if root not in cells and hasattr(builtins, root):  # a global may yet hide it
                self.tests[f"{root!r} not in {self._name(function.__globals__)}"] = None
                self._pending.append((getattr(builtins, root), reader))
            return
        self._follow(text, value, attributes, reader)

    def _follow(self, text: str, value: object, attributes: list[str], reader: Reader | None) -> None:
        """Watch the end of a path alone. Past a name that Lanewise exports, nothing is tested."""
        is_tested = True
        for attribute in attributes:
            library = _library_name(value) if isinstance(value, ModuleType) else None
            if is_inert(value) or is_output(value, attribute):
                self.tests.update({f"{text} is {self._name(value)}": None} if is_tested else {})
                return
            try:
                inner = getattr(value, attribute)
                is_computed = inner is not getattr(value, attribute)  # a method, or a property
            except Exception:  # on a path that the trace did not take
                break
            if is_computed and state_of(value).data is OPAQUE and not identities(key := constant_key(inner)):
                self.tests[f"key_of({text}.{attribute}) == {self._name(key)}"] = None  # such as a tensor's shape
                return
            if is_computed:
                break
            if is_tested and library:
                self.tests[f"{text} is {self._name(value)}"] = None
            is_tested = not (library and is_exported_by_us(cast(ModuleType, value), attribute))
            text = f"{self._name(value) if library else text}.{attribute}"
            value = inner
        if reader and isinstance(value, type) and not is_fixed(value):
            self._mentions.update(dict.fromkeys(_CONSTRUCTORS, reader.location))
        self._expect(text, value, reader) if is_tested else self._pending.append((value, reader))


@functools.lru_cache(maxsize=256)
def _compiled(tests: str) -> CodeType:
    source = f"def holds():\n try:\n  return {tests}\n except Exception:\n  return False"
    return compile(source, "<lanewise guard>", "exec")


def always() -> bool:
    return True


def guard(
    function: FunctionType, constants: Mapping[str, object], more: Iterable[tuple[CodeType, FunctionType]] = ()
) -> Callable[[], bool]:
    """A test that nothing has changed that a function can read, given the compile-time arguments `constants`.

    `more` is code that was evaluated among a function's names but is not in its bytecode, as an annotation is.
    """
    guards = _Guards()
    for code, owner in more:
        if not is_fixed(owner):
            guards.code(code, owner)
    guards.walk(function, constants)
    if not guards.tests:
        return always
    made: dict[str, Callable[[], bool]] = {}
    exec(_compiled(" and ".join(guards.tests)), guards.constants, made)
    return made["holds"]
