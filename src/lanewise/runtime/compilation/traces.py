"""The disk cache of traces, by which a new process launches a kernel without tracing it.

An entry has what a launch needs besides the machine code, and that code's key. Its own key is the kernel's digest,
with Lanewise's source files, the versions of Python and NumPy, and the toolchain. Where any of those is
in doubt there is no key, and the kernel is traced.
"""

from __future__ import annotations

import functools
import hashlib
import json
import os
import sys
from dataclasses import replace
from pathlib import Path
from types import FunctionType
from typing import NamedTuple

import ml_dtypes
import numpy as np

from lanewise.codegen.nvrtc import Artifact
from lanewise.ir import types
from lanewise.ir.nodes import Buffer, Function, Node
from lanewise.ir.source import IMPORTED_AT, PACKAGE
from lanewise.runtime.compilation import cache

_DTYPES = {x.name: x for x in (*vars(types).values(), *types.POINTERS.values()) if isinstance(x, types.DType)}

Problem = tuple[str, str, int]  # a warning's message, file and line


class Stored(NamedTuple):
    function: Function  # which is loaded with no body
    written: set[str]
    syncs_grid: bool
    problems: list[Problem]
    artifact: Artifact


@functools.cache
def _source_files() -> list[Path]:
    return sorted(Path(PACKAGE).rglob("*.py"))


def _is_as_imported() -> bool:
    """A file that was edited since then may not be the code that is running."""
    try:
        return bool(_source_files()) and all(os.stat(path).st_ctime < IMPORTED_AT for path in _source_files())
    except OSError:
        return False


@functools.cache
def _source_digest() -> str | None:
    try:
        texts = [(str(path), hashlib.sha256(path.read_bytes()).digest()) for path in _source_files()]
    except OSError:
        return None
    return hashlib.sha256(repr(texts).encode()).hexdigest() if _is_as_imported() else None


def library_settings(kernel: FunctionType) -> list[object]:
    """The numbers and functions in the package of one of our own kernels, which someone may be trying others for."""
    if not kernel.__code__.co_filename.startswith(PACKAGE):
        return []
    family = ".".join(kernel.__module__.split(".")[:3])
    modules = sorted(name for name in list(sys.modules) if name.startswith(family))
    values = (value for name in modules for value in vars(sys.modules[name]).values())
    return [
        (x.__code__.co_filename, x.__code__.co_firstlineno) if isinstance(x, FunctionType) else x
        for x in values
        if isinstance(x, int | float | FunctionType) or (type(x) is tuple and all(type(n) is int for n in x))
    ]


def _entry_name(digest: str, function: Function) -> str:
    versions = np.__version__, ml_dtypes.__version__
    return (
        cache.key_of((digest, _source_digest(), sys.version, sys.flags.optimize, versions), function.target) + ".trace"
    )


def store(digest: str, stored: Stored, source: str) -> None:
    function = stored.function
    entry = {
        "code": cache.key_of(source, function.target),
        "parameters": [(node.name, node.dtype.name) for node in function.parameters],
        "shared_bytes": function.bytes_in("shared"),
        "written": sorted(stored.written),
        "syncs_grid": stored.syncs_grid,
        "problems": stored.problems,
    }
    if _source_digest() and _is_as_imported():
        cache.write(_entry_name(digest, function), json.dumps(entry).encode())


def load(digest: str, empty: Function) -> Stored | None:
    """`empty` is the function that a trace would fill in."""
    entry = json.loads(cache.read(_entry_name(digest, empty)) or "{}")
    artifact = entry and cache.artifact(entry["code"], empty.target)
    if not artifact:
        return None
    parameters = [Node(_DTYPES[dtype], name=name) for name, dtype in entry["parameters"]]
    function = replace(empty, parameters=parameters, buffers=[Buffer("shared", types.u8, entry["shared_bytes"], 1)])
    del function.body  # so that whatever would read it fails, and does not take it to be empty
    return Stored(function, set(entry["written"]), entry["syncs_grid"], list(map(tuple, entry["problems"])), artifact)
