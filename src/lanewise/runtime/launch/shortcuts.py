"""The ways into a launcher that `Launchers.add` takes: by a call's key, and by a shortcut that tests the call.

In their text `a{i}` is a leaf or a struct, as `Flattened` numbers them, and `p{i}` is a tensor's address.
"""

from __future__ import annotations

import struct
import sys
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from lanewise.frontend.tracer.keys import Identity, constant_key
from lanewise.frontend.tracer.state import ATOMS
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
class _Shortcuts:
    """Those of one key."""

    known: Launchers
    make: Callable[[Callable[..., bool]], Launcher]  # from a guard of the tensors
    tensors: str  # the arguments of that guard
    misses: int = 0

    def note_miss(self, sizes: Hashable, *tensors: object) -> None:
        """A call has this key, yet no shortcut took it. It gets one, ever more rarely.

        PyTorch's guard tells more apart than a key does: a parameter from a tensor, and the thread's dispatch state,
        which differs within the dispatcher, for one.
        """
        self.misses += 1
        if self.misses.bit_count() == 1 and (guard := tensor_guard(list(tensors))):
            self.known.add_shortcut(sizes, self.make(guard))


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
    shortcuts = _shortcuts(known, f"{telling}launcher(launch, {values})", names, call, constants, launch_key)
    by_key = f"{telling}launcher(launch, {call.spelled('p', passed)})"
    return _keyed(by_key, names, call, "launch, ", shortcuts, autocast=False)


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
    sizes = listed(f"*{x}.shape" if name in arguments.maps else f"*{x}._traits.sizes" for name, x in arrays.items())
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
    head = f"def on_arrays(sizes, launch, {call.spelled('p')}{call.spelled('a')}):"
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
    return _keyed(expression, names, call, "", _shortcuts(known, expression, names, call, constants, None), autocast)


def _keyed(
    expression: str,
    used: Mapping[str, object],
    call: Flattened,
    receiver: str,
    shortcuts: _Shortcuts | None,
    autocast: bool,
) -> Launcher:
    """A trace would lack the launches, and a tensor under `torch.func` may give a null address. No key tells those."""
    tests = {f"intercepts{i}": test for i, test in enumerate(interceptors(autocast))}
    body = [
        f"if {' or '.join(f'{name}()' for name in tests)}: return MISS",
        *call.unpacking("p"),
        *call.unpacking("a"),
        *([f"note_miss(sizes, {shortcuts.tensors})"] if shortcuts else []),
        f"return {expression}",
    ]
    names = {**used, **tests, "note_miss": shortcuts and shortcuts.note_miss, "MISS": MISS}
    head = f"def keyed(sizes, {receiver}{call.spelled('p')}{call.spelled('a')}):"
    return define([head, *(f" {line}" for line in body)], names)


def _constant_test(i: int, value: object, names: dict[str, object]) -> str:
    """Whether `a{i}` has the key of this value."""
    key = names[f"k{i}"] = constant_key(value)
    names[f"c{i}"] = value if type(value) in ATOMS or isinstance(key, Identity) else None
    if value is None or type(value) is bool or isinstance(key, Identity):
        return f"a{i} is c{i}"
    if type(value) in (int, str) or (type(value) is float and value):
        return f"(a{i} is c{i} or type(a{i}) is {type(value).__name__} and a{i} == c{i})"
    if type(value) is float and value == 0:
        return f"(a{i} is c{i} or type(a{i}) is float and repr(a{i}) == '{value!r}')"  # which tells 0.0 from -0.0
    return f"(a{i} is c{i} or key_of(a{i}) == k{i})" if type(value) in ATOMS else f"key_of(a{i}) == k{i}"


def _shortcuts(
    known: Launchers,
    expression: str,
    used: Mapping[str, object],
    call: Flattened,
    constants: Collection[str],
    key: str | None,
) -> _Shortcuts | None:
    """They make the same distinctions as the key does, the cheapest first. `expression` has the names `used`."""
    given: dict[int, Any] = {call.number[name]: leaf.value for name, leaf in call.leaves.items()}
    fixed = {call.number[name] for name in constants}
    tensors = [i for i, x in given.items() if type(x) in TORCH_TYPES and i not in fixed]
    maps = [i for i, x in given.items() if type(x) is TensorMap and i not in fixed]
    guard = tensor_guard([given[i] for i in tensors] + [given[i]._source for i in maps])
    if guard is None:
        return None
    names: dict[str, object] = {**used, "watched": watched.get, "MISS": MISS, "key": key}
    names["has_modes"] = interceptors(False)[0]  # the guard notices dispatch modes, but not those of make_fx
    names |= {"key_of": constant_key, "TensorMap": TensorMap}
    tests = ["launch._key == key"] if key else []
    for i, x in given.items():
        if i in maps:
            names[f"k{i}"] = x._key
            tests.append(f"type(a{i}) is TensorMap and a{i}._key is k{i}")
        elif i in fixed or isinstance(x, DType | None):
            tests.append(_constant_test(i, x, names))
        elif i not in tensors:
            names[f"k{i}"] = type(x)
            tests.append(f"type(a{i}) is k{i}")
    guarded = listed(_tensor_in(given[i], f"a{i}") for i in tensors + maps)
    tests += [f"guard({guarded})", "not watched()", "not has_modes()"]
    tests += [f"(p{i} := a{i}.data_ptr()) & 15 == {given[i].data_ptr() & 15}" for i in tensors]
    body = [*call.tested_unpacking("a", names), f"return ({expression}) if {' and '.join(tests)} else MISS"]
    head = f" def shortcut({'launch, ' if key else ''}{call.spelled('a')}):"
    make = define(["def make(guard):", head, *(f"  {line}" for line in body), " return shortcut"], names)
    known.shortcut = make(guard)
    return _Shortcuts(known, make, guarded)
