"""Generates the Python functions that users call, so that a repeated call costs little more than its launch.

For `def scale(x, TILE: lw.Const)` the text is, in short:

    def call(launch, x, TILE):
        if (result := launchers.shortcut(launch, x, TILE)) is not MISS:    # just like the last call
            return result
        sizes = launch.key, x.numel() if type(x) in TORCH_TYPES else None
        for shortcut in launchers.by_sizes.get(sizes, ()):                 # just like an earlier one
            if (result := shortcut(launch, x, TILE)) is not MISS:
                launchers.shortcut = shortcut
                return result
        if type(x) in TORCH_TYPES:
            value0 = x.data_ptr(); key0 = x.dtype, x.shape, x.stride(), x.get_device(), value0 & 15, ...
        launcher = launchers.get((launch.key, key0, TILE))
        if launcher is not None and not watched and (result := launcher(sizes, launch, value0)) is not MISS:
            return result
        return first_call(launch, key, (x, TILE))

Our own names in that text start with `_lw_`, to keep clear of the author's parameters.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType, FunctionType, ModuleType
from typing import Any, TypeVar

from lanewise.frontend.tracer.annotations import Declared
from lanewise.frontend.tracer.keys import constant_key
from lanewise.ir.source import CompileError, hide_library_frames
from lanewise.ir.types import DType
from lanewise.runtime.arrays.array import TORCH_TYPES, Array, is_array_type
from lanewise.runtime.arrays.tensor_map import MapLayout, TensorMap
from lanewise.runtime.arrays.torch_internals import HAS_FUNCTION_MODE, WITHOUT_FUNCTION_MODES
from lanewise.runtime.launch.arguments import named_parameters
from lanewise.runtime.launch.structs import fields, is_struct
from lanewise.sim.findings import HazardError

K = TypeVar("K")
T = TypeVar("T")
Launcher = Callable[..., Any]  # repeats a call whose checks have been made

MISS = object()  # a launcher's answer when it no longer applies
MOST_REMEMBERED = 4096
_MOST_SHORTCUTS = 8  # for calls of the same sizes, which try them in turn

watched = ContextVar("watched", default=False)


class _Imported:
    """`sys.modules` as attributes. Dynamo goes through all of a dict that it reads, and fails if that imports more."""

    torch: ModuleType | None = None


imported = _Imported()
imported.__dict__ = sys.modules


@contextmanager
def watching(variable: ContextVar[T], watcher: T) -> Iterator[None]:
    """Set `variable` to a simulation, recording or timer. It must see every launch, so none is replayed meanwhile."""
    token = variable.set(watcher)
    flag = watched.set(True)
    try:
        yield
    finally:
        watched.reset(flag)
        variable.reset(token)


def remember(table: dict[K, T], key: K, value: T) -> None:
    if len(table) >= MOST_REMEMBERED:
        table.clear()
    table[key] = value


def no_shortcut(*given: object) -> object:
    return MISS


class Launchers:
    """A function's launchers by their keys. Each may have shortcuts, which test the call's arguments themselves."""

    def __init__(self) -> None:
        self.known: dict[Hashable, Launcher] = {}
        self.shortcut: Launcher = no_shortcut  # the one that was used last
        self.by_sizes: dict[Hashable, tuple[Launcher, ...]] = {}

    def add(self, key: Hashable, launcher: Launcher) -> None:
        remember(self.known, key, launcher)

    def add_shortcut(self, sizes: Hashable, shortcut: Launcher) -> None:
        self.shortcut = shortcut
        remember(self.by_sizes, sizes, (shortcut, *self.by_sizes.get(sizes, ()))[:_MOST_SHORTCUTS])


def describes_its_arrays(key: Hashable) -> bool:
    """Not so for an `Array`, nor in a process's first call, which comes before PyTorch's types are known."""
    return key is not None and not _has_array_type(key)


def _has_array_type(key: Hashable) -> bool:
    return any(map(_has_array_type, key)) if type(key) is tuple else key is Array or key in TORCH_TYPES


def listed(items: Iterable[str]) -> str:
    """With a comma after each, which suits a call or a tuple of any length."""
    return "".join(f"{item}, " for item in items)


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<lanewise launcher>", "exec")


def define(lines: list[str], names: dict[str, object]) -> Launcher:
    """The function that `lines` define, with `names` as its globals."""
    made: dict[str, Launcher] = {}
    exec(_compiled("\n".join(lines)), names, made)
    return made.popitem()[1]


def caller(like: FunctionType) -> Launcher:
    """`call(function, values)`, for a function with the parameters of `like` and a tuple with a value for each."""
    parameters = named_parameters(like).values()
    passed = listed(
        f"{p.name}=values[{i}]" if p.kind is p.KEYWORD_ONLY else f"values[{i}]" for i, p in enumerate(parameters)
    )
    return define(["def call(function, values):", f" return function({passed})"], {})


def _operator_key(value: object) -> Hashable:
    kind: type = type(value)
    if kind is bool or (kind is float and value):
        return kind, value
    if kind is float:
        return kind, repr(value)  # which tells 0.0 from -0.0
    return kind if is_array_type(kind) else constant_key(value)


def _layout_of(tensor: str) -> str:
    return f"{tensor}.dtype, {tensor}.shape, {tensor}.stride(), {tensor}.get_device()"


def _read_argument(name: str, otherwise: str, more: str = "", cases: Sequence[str] = ()) -> list[str]:
    """Lines that set an argument's value and key. `otherwise` is the key of what is no tensor, struct or other case."""
    return [
        f"_lw_kind = _lw_type({name})",
        f"_lw_value_{name} = {name}",
        "if _lw_kind is _lw_none:",
        f" _lw_key_{name} = None",
        *cases,
        "elif _lw_kind in _lw_torch:",
        f" _lw_value_{name} = {name}.data_ptr()",
        f" _lw_key_{name} = {_layout_of(name)}, _lw_value_{name} & 15, {name}.is_neg(), {more}",
        f"elif _lw_isinstance({name}, _lw_tuple):",
        f" _lw_value_{name}, _lw_key_{name} = _lw_readers_{name}[_lw_kind, _lw_len({name})]({name})",
        "else:",
        f" _lw_key_{name} = {otherwise}",
    ]


def _read_constant(name: str) -> list[str]:
    is_own_key = f"_lw_type({name}) is _lw_int or {name} is None"
    return [f"_lw_value_{name} = None", f"_lw_key_{name} = {name} if {is_own_key} else _lw_constant_key({name})"]


def _read_for_kernel(name: str, declared: Declared) -> list[str]:
    if declared.is_const:
        return _read_constant(name)
    cases = [
        "elif _lw_kind is _lw_int:",
        f" _lw_key_{name} = _lw_kind",
        "elif _lw_kind is _lw_array:",
        f" _lw_key_{name} = {name}._key",
        "elif _lw_kind is _lw_map:",
        f" _lw_key_{name} = _lw_value_{name} = {name}._key",
        f" if _lw_type(_lw_key_{name}) is _lw_layout:",
        f"  _lw_value_{name} = {name}._source.data_ptr()",
        f"  _lw_key_{name} = {name}._key, {_layout_of(f'{name}._source')}",
    ]
    return _read_argument(name, f"{name} if _lw_kind is _lw_dtype else _lw_kind", cases=cases)


def _read_for_operator(name: str, declared: Declared) -> list[str]:
    """Whatever is neither an array nor annotated with a number's type counts as a constant."""
    if declared.is_const:
        return _read_constant(name)
    otherwise = "_lw_kind" if declared.dtype else f"_lw_operator_key({name})"
    return _read_argument(name, otherwise, more=f"{name}.requires_grad")


_Read = Callable[[str, Declared], list[str]]
_HELPERS = {
    "type": type,
    "int": int,
    "none": type(None),
    "tuple": tuple,
    "len": len,
    "isinstance": isinstance,
    "dtype": DType,
    "map": TensorMap,
    "layout": MapLayout,
    "array": Array,
    "torch": TORCH_TYPES,
    "constant_key": constant_key,
    "operator_key": _operator_key,
}


def _reading(read: _Read, parameters: Mapping[str, Declared]) -> tuple[list[str], dict[str, object]]:
    """Lines that set each parameter's value and key, and the globals that they use."""
    lines = [line for name, declared in parameters.items() for line in read(name, declared)]
    readers = {f"readers_{name}": _StructReaders(read, declared) for name, declared in parameters.items()}
    return lines, {f"_lw_{name}": helper for name, helper in (_HELPERS | readers).items()}


class _StructReaders(dict[tuple[type, int], Launcher]):
    """For each class and length of tuple that a parameter has had, a function from it to its values and its key."""

    def __init__(self, read: _Read, declared: Declared) -> None:
        self._read = read
        self._declared = declared

    def __missing__(self, key: tuple[type, int]) -> Launcher:
        if not is_struct(key[0], self._declared):
            return lambda value: (None, constant_key(value))
        items = {f"item{i}": declared for i, declared in enumerate(fields(*key, self._declared).values())}
        reading, names = _reading(self._read, items)
        values = listed(f"_lw_value_{name}" for name in items)
        keys = listed(f"_lw_key_{name}" for name in items)
        body = [f"({listed(items)}) = struct", *reading, f"return ({values}), (_lw_type(struct), {keys})"]
        remember(self, key, reader := define(["def read(struct):", *(f" {line}" for line in body)], names))
        return reader


def kernel_entry_point(
    function: FunctionType, parameters: Mapping[str, Declared], launchers: Launchers, first: Launcher
) -> Launcher:
    """A method of `Launch`. A launcher gets the sizes, the launch, each address or number, and the arguments."""
    return _entry_point(function, parameters, _read_for_kernel, launchers, first, receiver="_lw_launch, ")


def operator_entry_point(
    function: FunctionType, parameters: Mapping[str, Declared], launchers: Launchers, first: Launcher, traced: Launcher
) -> Launcher:
    """A launcher gets the sizes, the addresses, then the arguments. `torch.compile` sees only a call of `traced`."""
    return _entry_point(function, parameters, _read_for_operator, launchers, first, traced=traced)


def _by_shortcut(arguments: str, sizes: str) -> list[str]:
    """Lines that return the result if a shortcut takes the call, and otherwise set `_lw_sizes`."""
    return [
        f"_lw_result = _lw_launchers.shortcut({arguments})",
        "if _lw_result is not _lw_miss:",
        " return _lw_result",
        "try:",
        f" _lw_shortcuts = _lw_find_shortcuts(_lw_sizes := {sizes}, ())",
        "except _lw_unhashable:",  # a size that is a symbol
        " _lw_shortcuts = _lw_sizes = ()",
        "for _lw_shortcut in _lw_shortcuts:",
        f" _lw_result = _lw_shortcut({arguments})",
        " if _lw_result is not _lw_miss:",
        "  _lw_launchers.shortcut = _lw_shortcut",
        "  return _lw_result",
    ]


def _entry_point(
    function: FunctionType,
    declarations: Mapping[str, Declared],
    read: _Read,
    launchers: Launchers,
    first: Launcher,
    receiver: str = "",
    traced: Launcher | None = None,
) -> Launcher:
    parameters = named_parameters(function)
    reading, names = _reading(read, declarations)
    launch_key = "_lw_launch._key, " if receiver else ""
    reading.append(f"_lw_key = ({launch_key}{listed(f'_lw_key_{name}' for name in parameters)})")
    may_be_arrays = (name for name, declared in declarations.items() if declared.allows_array and not declared.is_const)
    sizes = listed(f"{name}.numel() if _lw_type({name}) in _lw_torch else None" for name in may_be_arrays)
    passed = [*(f"_lw_value_{name}" for name in parameters), *parameters]
    forwarded = listed(f"{name}={name}" if p.kind is p.KEYWORD_ONLY else name for name, p in parameters.items())
    by_shortcut = _by_shortcut(f"{receiver}{listed(parameters)}", f"({launch_key}{sizes})")
    diverting = [
        " _lw_library = _lw_imported.torch",
        " if _lw_library is not None:",
        "  if _lw_library.compiler.is_dynamo_compiling():",
        f"   return _lw_traced({forwarded})",
        f"  if {HAS_FUNCTION_MODE.format('_lw_library')}:",
        f"   with {WITHOUT_FUNCTION_MODES.format('_lw_library')}:",
        *(f"    {line}" for line in by_shortcut),
    ]
    bare = inspect.Signature([p.replace(annotation=p.empty, default=p.empty) for p in parameters.values()])
    lines = [
        f"def call({receiver}{str(bare)[1:-1]}):",
        *(diverting if traced else ()),
        *(f" {line}" for line in by_shortcut),
        " try:",
        *(f"  {line}" for line in reading),
        " except _lw_unreadable:",  # a tensor with no storage; the first call names it
        "  _lw_key = None",
        " _lw_launcher = _lw_find_launcher(_lw_key)",
        " if _lw_launcher is not None and not _lw_watched():",
        f"  _lw_result = _lw_launcher(_lw_sizes, {receiver}{listed(passed)})",
        "  if _lw_result is not _lw_miss:",
        "   return _lw_result",
        " try:",
        f"  return _lw_first_call({receiver}_lw_key, ({listed(parameters)}))",
        " except _lw_reports as _lw_error:",
        "  _lw_hide_frames(_lw_error)",
        "  raise",
    ]
    helpers = {
        "unhashable": TypeError,
        "unreadable": RuntimeError,
        "reports": (CompileError, HazardError),
        "hide_frames": hide_library_frames,
        "launchers": launchers,
        "find_shortcuts": launchers.by_sizes.get,
        "find_launcher": launchers.known.get,
        "watched": watched.get,
        "miss": MISS,
        "first_call": first,
        "imported": imported,
        "traced": traced,
    }
    call = define(lines, names | {f"_lw_{name}": helper for name, helper in helpers.items()})
    call.__defaults__ = function.__defaults__
    call.__kwdefaults__ = function.__kwdefaults__
    call.__qualname__ = function.__name__
    return call
