"""Keys for compile-time values. Values with equal keys compile alike: 1, 1.0 and True differ, and so do 0.0 and -0.0.

Numbers, containers, arrays and dataclasses are keyed by their whole state, so an equal copy finds the same code. Any
other object is keyed by its identity, and the kernel's guard watches its state.
"""

from __future__ import annotations

import functools
import struct
from collections.abc import Hashable

import numpy as np

from lanewise.frontend.tracer.state import ATOMS, access_to, state_of

_BY_STATE = (tuple, list, set, frozenset, dict, np.ndarray)


class Identity:
    def __init__(self, value: object) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.value is self.value


@functools.lru_cache(maxsize=4096)
def _is_plain_tuple(kind: type) -> bool:
    """Also a named tuple, which has nothing but its items."""
    return issubclass(kind, tuple) and not access_to(kind).has_dict


def constant_key(value: object, outer: tuple[int, ...] = ()) -> Hashable:
    """`outer` has the ids of the objects that hold this one, which it may hold in turn."""
    kind: type = type(value)
    if kind is int or value is None:
        return value
    if kind is bool or kind is str:
        return kind, value
    if kind is float:
        return kind, struct.pack("d", value)
    if isinstance(value, tuple) and _is_plain_tuple(kind):
        return kind, *[item if type(item) is int else constant_key(item, outer) for item in value]
    if kind in ATOMS:
        return kind, repr(value)
    if isinstance(value, np.generic):
        return value.dtype, value.tobytes()
    compares_fields = getattr(getattr(kind, "__dataclass_params__", None), "eq", False)
    if not (compares_fields or isinstance(value, _BY_STATE)) or id(value) in outer:
        return Identity(value)
    held, data, attributes = state_of(value)
    outer = *outer, id(value)
    return kind, data, *attributes, *[constant_key(part, outer) for part in (*held, *attributes.values())]


def identities(key: Hashable) -> list[object]:
    """The objects that a key holds by identity, whose state may change while it stays the same."""
    if isinstance(key, tuple):
        return [x for part in key for x in identities(part)]
    return [key.value] if isinstance(key, Identity) else []
