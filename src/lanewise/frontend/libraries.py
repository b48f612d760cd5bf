"""Which code is not the author's: Lanewise, Python's standard library, NumPy and PyTorch.

Its lines are not shown in errors, and it is taken not to be edited. A module counts by where its file is, since an
author's own may be called `statistics` too.
"""

from __future__ import annotations

import functools
import os
import re
import sys
from types import FunctionType, ModuleType

from lanewise.ir.source import GENERATED, PACKAGE

_STANDARD = os.path.dirname(os.__file__) + os.sep
_ARRAY_LIBRARIES = ("numpy", "ml_dtypes", "torch")
# The standard modules whose functions depend on their arguments alone, or on an object that is bound to them.
_PURE = re.compile(
    r"_?(abc|array|bisect|builtins|cmath|collections|contextlib|contextvars|copy|dataclasses|decimal|enum|fractions"
    r"|functools|heapq|inspect|itertools|json|logging|math|numbers|operator|pprint|random|re|statistics|string|struct"
    r"|textwrap|traceback|types|typing|warnings|weakref)"
)
_AMBIENT = re.compile(
    r"builtins\.(open|input|globals|eval|exec|__import__)"
    r"|_?decimal\.(get|local)context"
    r"|numpy(\.\w+)*\.(load\w*|from(file|regex)|genfromtxt|\w*memmap|DataSource|get(err|bufsize|_printoptions))"
    r"|torch\.((get|is|are)_\w+|load|rand\w*|(accelerator|backends|cuda|distributed|random|serialization)\..*)"
)


@functools.cache
def is_foreign_file(file: str) -> bool:
    """Whether a file is part of Python or of an array library."""
    if file.startswith(_STANDARD) and not re.search(r"(site|dist)-packages", file):
        return True
    packages = (getattr(sys.modules.get(name), "__path__", ()) for name in _ARRAY_LIBRARIES)
    return file.startswith(("<frozen ", *(folder + os.sep for folders in packages for folder in folders)))


def is_fixed_file(file: str) -> bool:
    return file.startswith((PACKAGE, GENERATED)) or is_foreign_file(file)


def file_of(function: FunctionType) -> str:
    """IPython's `%autoreload` gives an edited helper the file name of its wrapper, which is ours."""
    file = function.__code__.co_filename
    return function.__globals__.get("__file__", file) if file.startswith(PACKAGE) else file


def is_fixed_module(name: object) -> bool:
    top = str(name).partition(".")[0]
    if file := getattr(sys.modules.get(top), "__file__", None):
        return is_fixed_file(file)
    return top in sys.stdlib_module_names


def is_ours(module: ModuleType) -> bool:
    return module.__name__.partition(".")[0] == "lanewise"


def is_exported_by_us(module: ModuleType, name: str) -> bool:
    """Kernels name dozens of these, too many to test at each launch. Any other attribute of a module may be set."""
    return is_ours(module) and name in getattr(module, "__all__", ())


def is_pure(module: str, name: str = "") -> bool:
    """Whether a fixed module, or a function or class of it, reads nothing ambient, such as files or the clock."""
    top = module.partition(".")[0]
    is_known = top in ("lanewise", *_ARRAY_LIBRARIES) or _PURE.fullmatch(top)
    return bool(is_known) and not _AMBIENT.fullmatch(f"{module}.{name}")
