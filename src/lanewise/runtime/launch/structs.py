"""Struct arguments: tuples, named or plain, taken apart into the arrays and numbers that they hold.

The rest of the runtime sees only those leaves, each under its path:

    attend(Args(q, Mask(counts, None)), (1, 2))     args.q, args.mask.counts, args.mask.bias, window[0], window[1]

So a struct costs a launch what its fields would cost as loose arguments. The tracer puts it together again.
"""

from __future__ import annotations

import functools
import inspect
import itertools
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from lanewise.frontend.tracer.annotations import NOTHING, Declared, declared
from lanewise.frontend.tracer.entry import StructType, assembled
from lanewise.frontend.tracer.state import access_to


class Leaf(NamedTuple):
    value: object
    declared: Declared


def is_struct(kind: type, annotation: Declared) -> bool:
    """Not so for a subclass of tuple whose instances can have attributes besides their items."""
    return issubclass(kind, tuple) and not annotation.is_const and not access_to(kind).has_dict


@functools.lru_cache(maxsize=1024)
def _named_fields(kind: type) -> dict[str, Declared]:
    owner = next(base for base in kind.__mro__ if "_fields" in vars(base))
    annotations = inspect.get_annotations(owner)
    names = getattr(sys.modules.get(owner.__module__), "__dict__", {})
    return {
        f".{field}": declared(annotations.get(field, object), lambda text: eval(text, names))
        for field in vars(owner)["_fields"]
    }


def fields(kind: type, length: int, annotation: Declared) -> dict[str, Declared]:
    """What each field adds to the struct's path, and its own annotation."""
    if hasattr(kind, "_fields"):
        return _named_fields(kind)
    items = annotation.items or (NOTHING if annotation.is_readable else annotation,)
    return {f"[{i}]": items[i % len(items)] for i in range(length)}


@functools.lru_cache(maxsize=1024)
def _paths(name: str, kind: type, length: int, annotation: Declared) -> dict[str, Declared]:
    """Of a struct's fields. Classes are compared by name, since a notebook defines them again and again."""
    if not any(base.__qualname__ in annotation.classes for base in kind.__mro__):
        raise TypeError(f"{name} is annotated {annotation.text}, but is a {kind.__name__}")
    if annotation.length not in (None, length):
        raise TypeError(f"{name} is annotated {annotation.text}, but has {length} items")
    return {name + suffix: field for suffix, field in fields(kind, length, annotation).items()}


class Flattened:
    """A call's arguments as leaves. In generated code, `number[path]` tells the variable of a leaf or a struct."""

    def __init__(self, parameters: Mapping[str, Declared], given: Sequence[object]) -> None:
        self.parameters = tuple(parameters)
        self.leaves: dict[str, Leaf] = {}
        self.structs: dict[str, StructType] = {}  # the inner before the outer
        self._add(parameters, given)
        self.number = dict(zip([*self.leaves, *self.structs], itertools.count()))

    def _add(self, annotations: Mapping[str, Declared], values: Sequence[object]) -> None:
        for (name, annotation), value in zip(annotations.items(), values, strict=True):
            if isinstance(value, tuple) and is_struct(type(value), annotation):
                own = _paths(name, type(value), len(value), annotation)
                self._add(own, value)
                self.structs[name] = StructType(type(value), tuple(own))
            else:
                self.leaves[name] = Leaf(value, annotation)

    def rebuilt(self, leaves: Mapping[str, object]) -> tuple[object, ...]:
        """The arguments, with other values for their leaves."""
        whole = assembled({**leaves, **self.structs}) if self.structs else leaves
        return tuple(map(whole.__getitem__, self.parameters))

    def spelled(self, letter: str, names: Sequence[str] | None = None) -> str:
        """The variables of the parameters or of `names`, each with a comma after it."""
        return "".join(f"{letter}{self.number[name]}, " for name in (self.parameters if names is None else names))

    def unpacking(self, letter: str) -> list[str]:
        """Lines that take the structs apart, given that they are like these."""
        return [self._unpacked(letter, name) for name in reversed(self.structs)]

    def tested_unpacking(self, letter: str, names: dict[str, object]) -> list[str]:
        """Such lines for any arguments, which return MISS for others. What they use is added to `names`."""
        lines = []
        for name, struct in reversed(self.structs.items()):
            variable = f"{letter}{self.number[name]}"
            names[f"type_of_{variable}"] = struct.kind
            differs = f"type({variable}) is not type_of_{variable}"
            if not hasattr(struct.kind, "_fields"):
                differs += f" or len({variable}) != {len(struct.fields)}"
            lines += [f"if {differs}: return MISS", self._unpacked(letter, name)]
        return lines

    def _unpacked(self, letter: str, name: str) -> str:
        return f"({self.spelled(letter, self.structs[name].fields)}) = {letter}{self.number[name]}"


def is_within(path: str, outer: str) -> bool:
    return path == outer or path.startswith((f"{outer}.", f"{outer}["))
