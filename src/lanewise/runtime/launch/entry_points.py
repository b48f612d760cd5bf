"""Generates the Python functions that users call, so that a repeated call costs little more than its launch.

For `def scale(x, TILE: lw.Const)` the text is, in short:

    def call(launch, x, TILE):
        if (result := launchers.shortcut(launch, x, TILE)) is not MISS:    # just like the last call
            return result
        if type(x) in TORCH_TYPES:
            value0 = x.data_ptr(); key0 = x.dtype, x.shape, x.stride(), x.get_device(), value0 & 15, ...
        launcher = launchers.get((launch.key, key0, TILE))
        if launcher is not None and not watched and (result := launcher(launch, value0)) is not MISS:
            return result
        return first_call(launch, key, (x, TILE))

Our own names in that text start with `_lw_`, to keep clear of the author's parameters.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from types import CodeType
from typing import Any, TypeVar

from lanewise.frontend.tracer.keys import constant_key
from lanewise.ir.source import CompileError, hide_library_frames
from lanewise.ir.types import DType
from lanewise.runtime.arrays.array import TORCH_TYPES, Array, is_array_type
from lanewise.runtime.arrays.tensor_map import TensorMap
from lanewise.runtime.arrays.torch_internals import interceptors, tensor_guard, version_incrementer
from lanewise.runtime.launch.arguments import named_parameters
from lanewise.sim.findings import HazardError

T = TypeVar("T")
Launcher = Callable[..., Any]  # repeats a call whose checks have been made

MISS = object()  # a launcher's answer when it no longer applies
MOST_REMEMBERED = 4096

_watched = ContextVar("watched", default=False)


@contextmanager
def watching(variable: ContextVar[T], watcher: T) -> Iterator[None]:
    """Set `variable` to a simulation, recording or timer. It must see every launch, so none is replayed meanwhile."""
    token = variable.set(watcher)
    flag = _watched.set(True)
    try:
        yield
    finally:
        _watched.reset(flag)
        variable.reset(token)


def remember(table: dict[Any, Any], key: Hashable, value: Any) -> None:
    if len(table) >= MOST_REMEMBERED:
        table.clear()
    table[key] = value


def _no_shortcut(*given: Any) -> object:
    return MISS


class Launchers:
    """A function's launchers by their keys. Each has a shortcut, which takes the call's arguments and tests them."""

    def __init__(self) -> None:
        self.known: dict[Hashable, tuple[Launcher, Launcher]] = {}
        self.shortcut: Launcher = _no_shortcut  # of the launcher that was used last

    def add(self, key: Hashable, launcher: Launcher, shortcut: Launcher) -> None:
        remember(self.known, key, (launcher, shortcut))
        self.shortcut = shortcut


def describes_its_arrays(key: Any) -> bool:
    """Not so for an `Array`, nor in a process's first call, which comes before PyTorch's types are known."""
    return key is not None and Array not in key and TORCH_TYPES.isdisjoint(key)


def listed(items: Iterable[str]) -> str:
    """With a comma after each, which suits a call or a tuple of any length."""
    return "".join(f"{item}, " for item in items)


@functools.lru_cache(maxsize=256)
def _compiled(text: str) -> CodeType:
    return compile(text, "<lanewise launcher>", "exec")


def define(lines: list[str], names: dict[str, Any]) -> Launcher:
    """The function that `lines` define, with `names` as its globals."""
    made: dict[str, Launcher] = {}
    exec(_compiled("\n".join(lines)), names, made)
    return made.popitem()[1]


def _operator_key(value: Any) -> Hashable:
    kind: Any = type(value)
    if kind is bool or (kind is float and value):
        return kind, value
    key: Hashable = kind if is_array_type(kind) else constant_key(value)
    return key


def _layout_of(tensor: str) -> str:
    return f"{tensor}.dtype, {tensor}.shape, {tensor}.stride(), {tensor}.get_device()"


def _read_argument(name: str, otherwise: str, more: str = "", cases: Sequence[str] = ()) -> list[str]:
    """Lines that set an argument's value and key. `otherwise` is the key of what neither is a tensor nor has a case."""
    return [
        f"if _lw_type({name}) in _lw_torch:",
        f" _lw_value_{name} = {name}.data_ptr()",
        f" _lw_key_{name} = {_layout_of(name)}, _lw_value_{name} & 15, {name}.is_neg(), {more}",
        *cases,
        "else:",
        f" _lw_value_{name} = {name}",
        f" _lw_key_{name} = {otherwise}",
    ]


def kernel_entry_point(function: Any, constants: Collection[str], launchers: Launchers, first: Launcher) -> Launcher:
    """A method of `Launch`. A launcher gets the launch, each argument's address or number, and the arguments."""
    names = list(named_parameters(function))
    reading = []
    for name in names:
        if name in constants:
            is_own_key = f"_lw_type({name}) is _lw_int or {name} is None"
            reading.append(f"_lw_key_{name} = {name} if {is_own_key} else _lw_constant_key({name})")
        else:
            is_map = [
                f"elif _lw_type({name}) is _lw_map:",
                f" _lw_key_{name} = _lw_value_{name} = {name}._key",
                f" if _lw_key_{name} is not _lw_array:",
                f"  _lw_value_{name} = {name}._source.data_ptr()",
                f"  _lw_key_{name} = {name}._key, {_layout_of(f'{name}._source')}",
            ]
            otherwise = f"{name} if _lw_type({name}) is _lw_dtype else _lw_type({name})"
            reading += _read_argument(name, otherwise, cases=is_map)
    reading.append(f"_lw_key = (_lw_launch._key, {listed(f'_lw_key_{name}' for name in names)})")
    passed = [f"_lw_value_{name}" for name in names if name not in constants]
    return _entry_point(function, "_lw_launch, ", reading, [*passed, *names], launchers, first)


def operator_entry_point(function: Any, launchers: Launchers, first: Launcher, traced: Launcher) -> Launcher:
    """Every argument that is no array counts as a constant. A launcher gets the addresses, then the arguments.

    `torch.compile` sees only a call of `traced`.
    """
    names = list(named_parameters(function))
    reading = []
    for name in names:
        otherwise = f"None if {name} is None else _lw_operator_key({name})"
        reading += _read_argument(name, otherwise, more=f"{name}.requires_grad")
    reading.append(f"_lw_key = ({listed(f'_lw_key_{name}' for name in names)})")
    return _entry_point(
        function, "", reading, [*(f"_lw_value_{name}" for name in names), *names], launchers, first, traced
    )


def _entry_point(
    function: Any,
    receiver: str,
    reading: list[str],
    passed: list[str],
    launchers: Launchers,
    first: Launcher,
    traced: Launcher | None = None,
) -> Launcher:
    parameters = named_parameters(function)
    forwarded = listed(f"{name}={name}" if p.kind is p.KEYWORD_ONLY else name for name, p in parameters.items())
    diverting = [
        " _lw_library = _lw_modules.get('torch')",
        " if _lw_library is not None and _lw_library.compiler.is_dynamo_compiling():",
        f"  return _lw_traced({forwarded})",
    ]
    bare = inspect.Signature([p.replace(annotation=p.empty, default=p.empty) for p in parameters.values()])
    lines = [
        f"def call({receiver}{str(bare)[1:-1]}):",
        *(diverting if traced else ()),
        f" _lw_result = _lw_launchers.shortcut({receiver}{listed(parameters)})",
        " if _lw_result is not _lw_miss:",
        "  return _lw_result",
        " try:",
        *(f"  {line}" for line in reading),
        " except _lw_unreadable:",  # a tensor with no storage; the first call names it
        "  _lw_key = None",
        " _lw_found = _lw_find_launcher(_lw_key)",
        " if _lw_found is not None and not _lw_watched():",
        "  _lw_launcher, _lw_launchers.shortcut = _lw_found",
        f"  _lw_result = _lw_launcher({receiver}{listed(passed)})",
        "  if _lw_result is not _lw_miss:",
        "   return _lw_result",
        " try:",
        f"  return _lw_first_call({receiver}_lw_key, ({listed(parameters)}))",
        " except _lw_reports as _lw_error:",
        "  _lw_hide_frames(_lw_error)",
        "  raise",
    ]
    helpers = {
        "type": type,
        "int": int,
        "dtype": DType,
        "map": TensorMap,
        "array": Array,
        "torch": TORCH_TYPES,
        "constant_key": constant_key,
        "operator_key": _operator_key,
        "unreadable": RuntimeError,
        "reports": (CompileError, HazardError),
        "hide_frames": hide_library_frames,
        "launchers": launchers,
        "find_launcher": launchers.known.get,
        "watched": _watched.get,
        "miss": MISS,
        "first_call": first,
        "modules": sys.modules,
        "traced": traced,
    }
    call = define(lines, {f"_lw_{name}": helper for name, helper in helpers.items()})
    call.__defaults__ = function.__defaults__
    call.__kwdefaults__ = function.__kwdefaults__
    call.__qualname__ = function.__name__
    return call


def unless_intercepted(launcher: Launcher, autocast: bool = False) -> Launcher:
    """A trace would lack a launcher's launches, and a tensor under `torch.func` may give a null address."""
    names = {f"test{i}": test for i, test in enumerate(interceptors(autocast))}
    lines = [
        "def guarded(*given):",
        f" return MISS if {' or '.join(f'{name}()' for name in names)} else launcher(*given)",
    ]
    return define(lines, {**names, "launcher": launcher, "MISS": MISS})


def kernel_launchers(
    launcher: Launcher, launch_key: str, given: Sequence[Any], constants: Sequence[bool], written: Sequence[int]
) -> tuple[Launcher, Launcher]:
    """For `Launchers.add`. Both also tell autograd of the arguments at the places `written`."""
    tensors = listed(f"a{i}._source" if type(given[i]) is TensorMap else f"a{i}" for i in written)
    telling = f"increment_version(({tensors})) or " * bool(written)
    run_time = [i for i, is_constant in enumerate(constants) if not is_constant]
    names = {"launcher": launcher, "increment_version": version_incrementer()}
    values = listed(f"v{i}" for i in run_time)
    head = f"def keyed(launch, {values}{listed(f'a{i}' for i in range(len(given)))}):"
    keyed = define([head, f" return {telling}launcher(launch, {values})"], names)
    spell = {**dict.fromkeys(TORCH_TYPES, "p{}"), TensorMap: "a{}._source.data_ptr()"}
    passed = listed(spell.get(type(given[i]), "a{}").format(i) for i in run_time)
    return unless_intercepted(keyed), _shortcut(
        f"{telling}launcher(launch, {passed})", names, given, constants, launch_key
    )


def operator_shortcut(launcher: Launcher, given: Sequence[Any]) -> Launcher:
    addresses = [f"p{i}" if type(x) in TORCH_TYPES else "None" for i, x in enumerate(given)]
    constants = [type(x) not in TORCH_TYPES for x in given]
    passed = listed([*addresses, *(f"a{i}" for i in range(len(given)))])
    return _shortcut(f"launcher({passed})", {"launcher": launcher}, given, constants, None)


def _shortcut(
    call: str, used: Mapping[str, Any], given: Sequence[Any], constants: Sequence[bool], key: str | None
) -> Launcher:
    """`call` is its expression, with the names `used`. It makes the same distinctions as the key does."""
    tensors = [i for i, x in enumerate(given) if type(x) in TORCH_TYPES and not constants[i]]
    maps = [i for i, x in enumerate(given) if type(x) is TensorMap and not constants[i]]
    guard = tensor_guard([given[i] for i in tensors] + [given[i]._source for i in maps])
    if guard is None:
        return _no_shortcut
    names: dict[str, Any] = {**used, "guard": guard, "watched": _watched.get, "MISS": MISS, "key": key}
    names["has_modes"] = interceptors(False)[0]  # the guard notices dispatch modes, but not those of make_fx
    names |= {"key_of": constant_key, "TensorMap": TensorMap} | {f"k{i}": given[i]._key for i in maps}
    tests = [f"type(a{i}) is TensorMap and a{i}._key is k{i}" for i in maps]
    tests.append(f"guard({listed(f'a{i}' for i in tensors)}{listed(f'a{i}._source' for i in maps)})")
    tests += ["not watched()", "not has_modes()", *["launch._key == key"] * bool(key)]
    for i, x in enumerate(given):
        if i in tensors:
            tests.append(f"(p{i} := a{i}.data_ptr()) & 15 == {x.data_ptr() & 15}")
        elif i in maps:
            continue
        elif isinstance(x, DType | None) or (constants[i] and type(x) in (bool, int, float, str)):
            names[f"c{i}"], names[f"k{i}"] = x, constant_key(x)
            tests.append(f"(a{i} is c{i} or key_of(a{i}) == k{i})" if constants[i] else f"a{i} is c{i}")
        else:
            names[f"k{i}"] = constant_key(x) if constants[i] else type(x)
            tests.append(f"key_of(a{i}) == k{i}" if constants[i] else f"type(a{i}) is k{i}")
    parameters = "launch, " * bool(key) + listed(f"a{i}" for i in range(len(given)))
    return define([f"def shortcut({parameters}):", f" return ({call}) if {' and '.join(tests)} else MISS"], names)
