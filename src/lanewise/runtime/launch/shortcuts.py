"""The ways into a launcher that `Launchers.add` takes: by a call's key, and by a shortcut that tests the call.

In their text `a{i}` is a leaf or a struct, as `Flattened` numbers them, and `p{i}` is a tensor's address.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lanewise.frontend.tracer.keys import constant_key
from lanewise.ir.types import DType
from lanewise.runtime.arrays import streams
from lanewise.runtime.arrays.array import TORCH_TYPES, Array
from lanewise.runtime.arrays.tensor_map import TensorMap
from lanewise.runtime.arrays.torch_internals import interceptors, tensor_guard, version_incrementer
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.launch.arguments import Arguments
from lanewise.runtime.launch.entry_points import MISS, Launcher, Launchers, define, listed, watched
from lanewise.runtime.launch.launcher import sizes_format
from lanewise.runtime.launch.numbers import RunTimeNumber
from lanewise.runtime.launch.structs import Flattened


@dataclass
class _Shortcut:
    known: Launchers
    function: Launcher
    names: dict[str, object]  # its globals
    tensors: str  # the arguments of its guard
    misses: int = 0

    def take(self, *tensors: object) -> None:
        """For the next call, after one that had this shortcut's key.

        If it was the one in use, it has turned down a call of its own kind. PyTorch's guard also compares the thread's
        dispatch state, which differs within the dispatcher, for one. So it is renewed, ever more rarely.
        """
        if self.known.shortcut is self.function:
            self.misses += 1
            if self.misses.bit_count() == 1:
                self.names["guard"] = tensor_guard(list(tensors)) or self.names["guard"]
        self.known.shortcut = self.function


def _tensor_in(value: object, variable: str) -> str:
    return f"{variable}._source" if type(value) is TensorMap else variable


def kernel_launcher(
    known: Launchers,
    launcher: Launcher,
    launch_key: str,
    call: Flattened,
    passed: Sequence[str],
    written: Collection[str],
) -> Launcher:
    """`launcher` takes the leaves `passed`. Both ways also tell autograd of those that are `written`."""
    names = {"launcher": launcher, "increment_version": version_incrementer()}
    tensors = listed(_tensor_in(call.leaves[name].value, f"a{call.number[name]}") for name in written)
    telling = f"increment_version(({tensors})) or " if written else ""
    spellings = {**dict.fromkeys(TORCH_TYPES, "p{}"), TensorMap: "a{}._source.data_ptr()"}
    values = listed(spellings.get(type(call.leaves[name].value), "a{}").format(call.number[name]) for name in passed)
    constants = [name for name, leaf in call.leaves.items() if leaf.declared.is_const]
    shortcut = _shortcut(known, f"{telling}launcher(launch, {values})", names, call, constants, launch_key)
    by_key = f"{telling}launcher(launch, {call.spelled('p', passed)})"
    return _keyed(by_key, names, call, "launch, ", shortcut, autocast=False)


def is_of_descriptions(call: Flattened, arguments: Arguments) -> bool:
    """Whether its arrays are all `lw.Array`s, and its numbers plain, as in host code that is not being recorded."""
    given = [leaf.value for leaf in call.leaves.values()]
    sources = (x._source if type(x) is TensorMap else x for x in (call.leaves[name].value for name in arguments.arrays))
    return all(type(x) is Array for x in sources) and not any(isinstance(x, RunTimeNumber) for x in given)


def array_launcher(
    make: Callable[..., Launcher], call: Flattened, arguments: Arguments, specialization: Specialization
) -> Launcher:
    """For `lw.Array`s, whose keys tell the code but not the sizes. So it serves shapes that it has never seen."""
    variables = {name: f"a{call.number[name]}" for name in arguments.values}
    arrays = {name: _tensor_in(call.leaves[name].value, variables[name]) for name in arguments.arrays}
    sizes = listed(f"*{x}.shape" if name in arguments.maps else f"*{x}._sizes" for name, x in arrays.items())
    encoders = listed(f"{variables[name]}._layout.encoded" for name in arguments.maps)
    values = listed(f"{arrays[name]}.address" if name in arrays else x for name, x in variables.items())
    written = [arrays[name] for name in sorted(specialization.written)]
    body = [
        *call.unpacking("a"),
        *(f"{x}._storage.span = None" for x in written),
        f"increment_version(({listed(f'{x}._source' for x in written)}))",
        f"return make(pack({sizes}), current_stream, still_valid, {encoders})(launch, {values})",
    ]
    names: dict[str, object] = {
        "make": make,
        "pack": struct.Struct(sizes_format(arguments)).pack,
        "current_stream": streams.torch_stream(),
        "still_valid": specialization.still_valid,
        "increment_version": version_incrementer(),
    }
    head = f"def on_arrays(launch, {call.spelled('p')}{call.spelled('a')}):"
    return define([head, *(f" {line}" for line in body)], names)


def operator_launcher(
    known: Launchers,
    replay: Launcher,
    call: Flattened,
    numbers: Collection[str],
    autocast: bool,
    attach: Launcher | None,
) -> Launcher:
    """`replay` takes each leaf's address, and then the leaves. `numbers` are those that may change."""
    tensors = [name for name, leaf in call.leaves.items() if type(leaf.value) in TORCH_TYPES]
    addresses = listed(f"p{call.number[name]}" if name in tensors else "None" for name in call.leaves)
    expression = f"replay({addresses}{call.spelled('a', list(call.leaves))})"
    constants = [name for name in call.leaves if name not in tensors and name not in numbers]
    names: dict[str, object] = {"replay": replay}
    if attach:
        attached = f"attach(result, {call.spelled('a')})"
        expression = f"{attached} if (result := {expression}) is not MISS and is_grad_enabled() else result"
        names |= {"attach": attach, "is_grad_enabled": sys.modules["torch"].is_grad_enabled}
    return _keyed(expression, names, call, "", _shortcut(known, expression, names, call, constants, None), autocast)


def _keyed(
    expression: str,
    used: Mapping[str, object],
    call: Flattened,
    receiver: str,
    shortcut: _Shortcut | None,
    autocast: bool,
) -> Launcher:
    """A trace would lack the launches, and a tensor under `torch.func` may give a null address. No key tells those."""
    tests = {f"intercepts{i}": test for i, test in enumerate(interceptors(autocast))}
    body = [
        f"if {' or '.join(f'{name}()' for name in tests)}: return MISS",
        *call.unpacking("p"),
        *call.unpacking("a"),
        *([f"take_shortcut({shortcut.tensors})"] if shortcut else []),
        f"return {expression}",
    ]
    names = {**used, **tests, "take_shortcut": shortcut and shortcut.take, "MISS": MISS}
    head = f"def keyed({receiver}{call.spelled('p')}{call.spelled('a')}):"
    return define([head, *(f" {line}" for line in body)], names)


def _shortcut(
    known: Launchers,
    expression: str,
    used: Mapping[str, object],
    call: Flattened,
    constants: Collection[str],
    key: str | None,
) -> _Shortcut | None:
    """It makes the same distinctions as the key does. `expression` has the names `used`."""
    given: dict[int, Any] = {call.number[name]: leaf.value for name, leaf in call.leaves.items()}
    fixed = {call.number[name] for name in constants}
    tensors = [i for i, x in given.items() if type(x) in TORCH_TYPES and i not in fixed]
    maps = [i for i, x in given.items() if type(x) is TensorMap and i not in fixed]
    guard = tensor_guard([given[i] for i in tensors] + [given[i]._source for i in maps])
    if guard is None:
        return None
    names: dict[str, object] = {**used, "guard": guard, "watched": watched.get, "MISS": MISS, "key": key}
    names["has_modes"] = interceptors(False)[0]  # the guard notices dispatch modes, but not those of make_fx
    names |= {"key_of": constant_key, "TensorMap": TensorMap} | {f"k{i}": given[i]._key for i in maps}
    tests = [f"type(a{i}) is TensorMap and a{i}._key is k{i}" for i in maps]
    guarded = listed(_tensor_in(given[i], f"a{i}") for i in tensors + maps)
    tests.append(f"guard({guarded})")
    tests += ["not watched()", "not has_modes()"]
    if key:
        tests.append("launch._key == key")
    for i, x in given.items():
        if i in tensors:
            tests.append(f"(p{i} := a{i}.data_ptr()) & 15 == {x.data_ptr() & 15}")
        elif i in maps:
            continue
        elif i in fixed and type(x) is float and x:
            names[f"c{i}"] = x
            tests.append(f"(a{i} is c{i} or type(a{i}) is float and a{i} == c{i})")
        elif isinstance(x, DType | None) or (i in fixed and type(x) in (bool, int, float, str)):
            names[f"c{i}"] = x
            names[f"k{i}"] = constant_key(x)
            tests.append(f"(a{i} is c{i} or key_of(a{i}) == k{i})" if i in fixed else f"a{i} is c{i}")
        else:
            names[f"k{i}"] = constant_key(x) if i in fixed else type(x)
            tests.append(f"key_of(a{i}) == k{i}" if i in fixed else f"type(a{i}) is k{i}")
    body = [*call.tested_unpacking("a", names), f"return ({expression}) if {' and '.join(tests)} else MISS"]
    head = f"def shortcut({'launch, ' if key else ''}{call.spelled('a')}):"
    known.shortcut = define([head, *(f" {line}" for line in body)], names)
    return _Shortcut(known, known.shortcut, names, guarded)
