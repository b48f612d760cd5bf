"""The state of a Python object: all that a kernel could learn from it while compiling.

Three things are built on it. A `lw.Const` argument's key holds it, a guard compares it at each launch, and the
mutation check compares it around a statement. An object is its attributes, plus whatever its native base class keeps:

    class Table(dict): ...              State(held=(*keys, *values), attributes=vars(table))

Where that part cannot be read, the data is `OPAQUE`. Such an object never counts as unchanged; a kernel that reads it
is refused.
"""

from __future__ import annotations

import array
import collections
import contextvars
import functools
import itertools
import logging
import operator
import pickle
import sys
import threading
import types
import weakref
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any, NamedTuple

import numpy as np

from lanewise.frontend.libraries import file_of, is_fixed_file, is_fixed_module
from lanewise.frontend.scalars.values import Composite, Fixed, Value
from lanewise.frontend.tensors.views import View
from lanewise.frontend.tracer.bytecode import reads
from lanewise.ir.source import CompileError
from lanewise.ir.targets import Target
from lanewise.ir.types import DType
from lanewise.isa.record import Instruction
from lanewise.layout import Layout

MOST_OBJECTS = 10_000
OPAQUE = "state that cannot be read"
ATOMS: set[type] = {int, float, complex, bool, str, bytes, range, type(None), type(...), type(NotImplemented)}
_POINTER_BYTES = tuple.__itemsize__
_HEAP_TYPE = 1 << 9  # of `type.__flags__`


class State(NamedTuple):
    held: tuple[object, ...]  # compared by identity
    data: Hashable  # compared by equality
    attributes: dict[str, object]


Contents = tuple[tuple[object, ...], Hashable]  # the first two of those
_NOTHING: Contents = (), None


class Launchable:
    """The base of kernels and their launches. They guard themselves, so whoever calls them need not."""


class Namespace(dict[str, object]):
    """The base of a traced call's scope, which the lambdas made in that call have as their globals."""

    def peek(self, names: Collection[str]) -> Iterator[object]:
        """The values of those names that have one."""
        raise NotImplementedError


_OURS = (Value, View, Composite, Fixed, Layout, DType, Instruction, Target, Launchable)
_INERT = (*_OURS, np.dtype, logging.Logger, type(threading.Lock()), type(threading.RLock()))


def is_inert(x: object) -> bool:
    """Whether an object neither changes nor holds anything that does."""
    return type(x) in ATOMS or isinstance(x, _INERT) or type(x) is getattr(sys.modules.get("torch"), "dtype", None)


def too_many_objects() -> CompileError:
    return CompileError(
        f"the kernel can reach more than {MOST_OBJECTS:,} Python objects, too many to watch for changes",
        "pass the values that it needs as lw.Const arguments, or keep them in a NumPy array",
    )


# What native classes keep


def _items(mapping: Any) -> Contents:
    return (*mapping, *mapping.values()), None


def _cell(cell: types.CellType) -> Contents:
    try:
        return (cell.cell_contents,), None
    except ValueError:  # it is empty
        return _NOTHING


def _function(function: types.FunctionType) -> Contents:
    if is_fixed(function):
        return (vars(function).get("__wrapped__"),), None
    named = (function.__globals__.get(path[0]) for path in reads(function.__code__).paths)
    own = function.__code__, function.__defaults__, function.__kwdefaults__
    return (*own, *(function.__closure__ or ()), *named), None


def _generator(generator: Any) -> Contents:
    frame = generator.gi_frame
    return (tuple(frame.f_locals.values()), frame.f_lasti) if frame else _NOTHING


def _ndarray(x: Any) -> Contents:
    return tuple(x.flat) if x.dtype == object else (), (x.shape, x.dtype, x.tobytes())


def _torch_tensor(x: Any) -> Contents:
    """Reading a device's memory would make every launch wait for it."""
    torch = sys.modules["torch"]
    if type(x) not in (torch.Tensor, torch.nn.Parameter) or not x.is_cpu or x.layout is not torch.strided:
        return (), OPAQUE
    octets = x.detach().resolve_neg().resolve_conj().contiguous().reshape(-1).view(torch.uint8)
    return (), (x.dtype, x.shape, x.stride(), octets.numpy().tobytes())


def _iterator(x: Any) -> Contents:
    """One of Python's own, such as `zip`, which tells `copy` what it walks over and how far it is."""
    _, sources, *position = x.__reduce__()
    is_copy = type(x).__name__.startswith(("dict", "set"))  # these give a new list of what is left
    held = tuple(source for source in sources if not is_copy and type(source) not in ATOMS and source != ())
    return held, (*position, *(source for source in sources if type(source) in ATOMS), operator.length_hint(x))


def _pickled(x: object) -> Contents:
    try:
        return (), pickle.dumps(x)
    except Exception:  # its type is up to the object's library
        return (), OPAQUE


_DESCRIPTORS = (
    types.GetSetDescriptorType,
    types.MemberDescriptorType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
    type(State.held),
)
_NATIVE: dict[type, Callable[[Any], Contents]] = {
    **dict.fromkeys((object, *ATOMS, *_DESCRIPTORS, types.CodeType, np.ufunc), lambda x: _NOTHING),
    **dict.fromkeys((types.SimpleNamespace, types.ModuleType, threading.local), lambda x: _NOTHING),
    **dict.fromkeys((types.GenericAlias, types.UnionType), lambda x: _NOTHING),
    **dict.fromkeys((tuple, list, set, frozenset, collections.deque), lambda x: (tuple(x), None)),
    **dict.fromkeys((type({}.keys()), type({}.values())), lambda x: (tuple(x), None)),
    **dict.fromkeys((dict, collections.OrderedDict, types.MappingProxyType), _items),
    **dict.fromkeys((bytearray, array.array, memoryview), lambda x: ((), bytes(x))),
    **dict.fromkeys((types.BuiltinMethodType, types.MethodWrapperType), lambda x: ((x.__self__,), None)),
    **dict.fromkeys((staticmethod, classmethod), lambda x: ((x.__func__,), None)),
    **dict.fromkeys((itertools.count, itertools.repeat), lambda x: ((), repr(x))),
    type({}.items()): lambda x: _items(x.mapping),
    type(functools.cache(len)): lambda x: ((x.__wrapped__,), None),
    collections.defaultdict: lambda x: ((*_items(x)[0], x.default_factory), None),
    contextvars.ContextVar: lambda x: ((x.get(OPAQUE),), None),
    functools.partial: lambda x: ((x.func, *x.args, *_items(x.keywords)[0]), None),
    property: lambda x: ((x.fget, x.fset), None),
    slice: lambda x: ((x.start, x.stop, x.step), None),
    type: lambda x: (x.__bases__, None),
    types.CellType: _cell,
    types.FunctionType: _function,
    types.GeneratorType: _generator,
    types.MethodType: lambda x: ((x.__self__, x.__func__), None),
    weakref.ref: lambda x: ((x(),), None),
    np.ndarray: _ndarray,
}


def _slots(kind: type) -> list[str]:
    members = vars(kind).items() if "__slots__" in vars(kind) else ()
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def is_native(kind: type) -> bool:
    """Whether its instances have room for more than those of its base, their slots, a dict and weak references."""
    if (base := kind.__base__) is None or not kind.__flags__ & _HEAP_TYPE:
        return True
    has_own_dict = not base.__dictoffset__ and (kind.__dictoffset__ > 0 or bool(base.__itemsize__))
    has_own_weaklist = not base.__weakrefoffset__ and kind.__weakrefoffset__ > 0
    pointers = len(_slots(kind)) + has_own_dict + has_own_weaklist
    return kind.__basicsize__ > base.__basicsize__ + pointers * _POINTER_BYTES


class Access(NamedTuple):
    """How to read the instances of one class."""

    contents: Callable[[Any], Contents]
    slots: tuple[str, ...]
    has_dict: bool


@functools.lru_cache(maxsize=4096)
def access_to(kind: type) -> Access:
    native = next(base for base in kind.__mro__ if (base in _NATIVE and base is not object) or is_native(base))
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        contents: Callable[[Any], Contents] = _torch_tensor
    elif issubclass(kind, getattr(sys.modules.get("jax"), "Array", ())):  # which never changes
        return Access(_NATIVE[object], (), False)
    elif native in _NATIVE:
        contents = _NATIVE[native]
    elif issubclass(native, np.generic):  # to which newer NumPy gives `__dlpack__`
        contents = _pickled
    elif issubclass(native, Iterator) and native.__module__ == "builtins":
        contents = _iterator
    elif issubclass(native, Iterator) or hasattr(native, "__dlpack__") or hasattr(native, "__cuda_array_interface__"):
        contents = lambda x: ((), OPAQUE)  # noqa: E731
    else:
        contents = _pickled
    slots = tuple(name for base in kind.__mro__ for name in _slots(base))
    return Access(contents, slots, any("__dict__" in vars(base) for base in kind.__mro__) or native is threading.local)


def is_fixed(x: object) -> bool:
    """Whether it is a module, class or function that is not the author's."""
    if isinstance(x, types.FunctionType):
        return is_fixed_file(file_of(x))
    if isinstance(x, types.ModuleType):
        return sys.modules.get(x.__name__) is x and is_fixed_module(x.__name__)
    return isinstance(x, type) and (not x.__flags__ & _HEAP_TYPE or is_fixed_module(x.__module__))


def state_of(x: object) -> State:
    """One level of an object's state. Its class is not part of it."""
    kind: type = type(x)
    contents, slots, has_dict = access_to(kind)
    if isinstance(x, type | types.ModuleType | types.FunctionType) and is_fixed(x):
        return State(*contents(x), {})
    attributes = dict(vars(x)) if has_dict else {}
    if slots:
        attributes.update((name, getattr(x, name)) for name in slots if hasattr(x, name))
    if isinstance(x, type | types.ModuleType):  # Python keeps its own records here, and adds to them
        attributes = {name: y for name, y in attributes.items() if not name.startswith("__") or callable(y)}
    return State(*contents(x), attributes)


def identical(some: Collection[object], others: Collection[object]) -> bool:
    return len(some) == len(others) and all(map(operator.is_, some, others))


def is_same(now: State, before: State) -> bool:
    return (
        identical(now.held, before.held)
        and now.data == before.data
        and now.attributes.keys() == before.attributes.keys()
        and identical(now.attributes.values(), before.attributes.values())
    )
