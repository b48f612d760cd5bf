"""Chooses and loads NVRTC.

A driver loads the machine code of its own major version of CUDA and of earlier ones, so the choice is the newest that
the driver can use. It is loaded by its path: by its name, we would get whichever copy PyTorch had loaded first.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

OLDEST = 12, 8  # earlier ones lack instructions that the library uses, such as a bulk copy to `shared::cta`
INSTALL = {13: "pip install nvidia-cuda-nvrtc", 12: "in Lanewise's folder, pip install '.[cu12]'"}
_IS_WINDOWS = sys.platform == "win32"


class UnavailableError(RuntimeError):
    """A GPU, a driver or a tool is missing. The message says which, and how to get it."""


class Library(NamedTuple):
    api: ctypes.CDLL
    version: tuple[int, int]
    path: str


def wheel_folders() -> list[Path]:
    """Where pip puts NVIDIA's packages."""
    wheels = importlib.util.find_spec("nvidia")
    return [Path(root) for root in (wheels and wheels.submodule_search_locations) or ()]


def driver_major() -> int | None:
    """Asking does not start CUDA, so the process may still fork."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if _IS_WINDOWS else "libcuda.so.1")
    except OSError:
        return None
    number = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(number))
    return number.value // 1000 or None


def _paths(major: int) -> Iterator[str]:
    """Pip's copy, then that of conda or a toolkit."""
    name = f"nvrtc64_{major}0_0.dll" if _IS_WINDOWS else f"libnvrtc.so.{major}"
    roots = [root / part for root in wheel_folders() for part in (f"cu{major}", "cuda_nvrtc")]
    roots += [Path(root) for root in (sys.prefix, os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")) if root]
    folders = ("bin/x86_64", "bin", "Library/bin") if _IS_WINDOWS else ("lib", "lib64")
    yield from (str(path) for root in roots for folder in folders if (path := root / folder / name).exists())
    yield name


def _open(path: str) -> Library:
    api = ctypes.CDLL(path)
    major = ctypes.c_int()
    minor = ctypes.c_int()
    api.nvrtcVersion(ctypes.byref(major), ctypes.byref(minor))
    name = "nvrtc-builtins64_{}{}.dll" if _IS_WINDOWS else "libnvrtc-builtins.so.{}.{}"
    builtins = Path(path).with_name(name.format(major.value, minor.value))
    if builtins.is_absolute() and builtins.exists():
        ctypes.CDLL(str(builtins))  # not every build looks beside itself for these
    return Library(api, (major.value, minor.value), path)


def _majors() -> list[int]:
    if chosen := os.environ.get("LANEWISE_CUDA"):
        if chosen not in map(str, INSTALL):
            raise ValueError(f"LANEWISE_CUDA must be {' or '.join(map(str, INSTALL))}; found {chosen!r}")
        return [int(chosen)]
    newest = driver_major() or max(INSTALL)
    if newest < OLDEST[0]:
        raise UnavailableError(f"the driver is for CUDA {newest}, and Lanewise needs {OLDEST[0]} or later; update it")
    return [major for major in INSTALL if major <= newest]


@functools.cache
def library() -> Library:
    majors = _majors()
    too_old = ""
    for path in (path for major in majors for path in _paths(major)):
        with contextlib.suppress(OSError):
            if (found := _open(path)).version >= OLDEST:
                return found
            too_old = "; {} is {}.{}, and {}.{} is the oldest that will do".format(path, *found.version, *OLDEST)
    raise UnavailableError(
        f"NVRTC, NVIDIA's compiler library, was not found for CUDA {majors[0]}{too_old}: {INSTALL[majors[0]]}"
    )
