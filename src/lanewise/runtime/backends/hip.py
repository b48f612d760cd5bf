"""AMD's HIP runtime, loaded on first use, with a `Device` like that of `cuda.py`.

Streams and memory are PyTorch's, so the library must be the very copy that PyTorch has loaded.
"""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import POINTER, c_char_p, c_float, c_int, c_size_t, c_ubyte, c_uint, c_void_p
from dataclasses import replace
from pathlib import Path
from typing import Any

from lanewise.codegen.nvrtc_library import UnavailableError
from lanewise.ir.nodes import Array as Bytes
from lanewise.ir.targets import CDNA, TARGETS, Target
from lanewise.runtime.backends.devices import Device, DriverError

_LIBRARY = "libamdhip64.so"
_NO_DEVICE = 100
_CAPTURE_RELAXED = 2
_EVENT_DISABLE_TIMING = 2


class Properties(ctypes.Structure):
    """What we read of hipDeviceProp_tR0600, whose layout is fixed from ROCm 6.0 on."""

    _fields_ = (
        ("name", ctypes.c_char * 256),
        ("", ctypes.c_uint32 * 33),
        ("multiProcessorCount", c_int),
        ("", ctypes.c_uint64 * 96),
        ("gcnArchName", ctypes.c_char * 256),
        ("", ctypes.c_uint64 * 7),
    )


_HANDLE = c_void_p
_NEW = POINTER(c_void_p)
# Each returns a hipError_t.
SIGNATURES: dict[str, Sequence[Any]] = {
    "hipRuntimeGetVersion": [POINTER(c_int)],
    "hipGetDeviceCount": [POINTER(c_int)],
    "hipGetDevice": [POINTER(c_int)],
    "hipSetDevice": [c_int],
    "hipGetDevicePropertiesR0600": [POINTER(Properties), c_int],
    "hipGetLastError": [],
    "hipModuleLoadData": [_NEW, c_char_p],
    "hipModuleGetFunction": [_NEW, _HANDLE, c_char_p],
    "hipModuleLaunchKernel": [_HANDLE, *[c_uint] * 7, _HANDLE, c_void_p, c_void_p],
    "hipStreamIsCapturing": [_HANDLE, POINTER(c_int)],
    "hipStreamSynchronize": [_HANDLE],
    "hipStreamWaitEvent": [_HANDLE, _HANDLE, c_uint],
    "hipThreadExchangeStreamCaptureMode": [POINTER(c_int)],
    "hipEventCreateWithFlags": [_NEW, c_uint],
    "hipEventRecord": [_HANDLE, _HANDLE],
    "hipEventElapsedTime": [POINTER(c_float), _HANDLE, _HANDLE],
    "hipEventDestroy": [_HANDLE],
    "hipMalloc": [_NEW, c_size_t],
    "hipFree": [c_void_p],
    "hipMemsetD8Async": [c_void_p, c_ubyte, c_size_t, _HANDLE],
    "hipMemcpyDtoHAsync": [c_void_p, c_void_p, c_size_t, _HANDLE],
    "hipMemcpyHtoDAsync": [c_void_p, c_void_p, c_size_t, _HANDLE],
}


def in_use() -> bool:
    """Whether this process's GPU arrays are on AMD's GPUs, as they are once a ROCm build of PyTorch is imported."""
    return bool(getattr(sys.modules.get("torch.version"), "hip", None))


def find_library() -> str:
    """The copy that this process has loaded, or else the one that PyTorch would load, or else the system's."""
    with suppress(OSError):
        maps = Path("/proc/self/maps").read_text(errors="surrogateescape")
        if loaded := re.search(rf" (/.*/{re.escape(_LIBRARY)}[.\d]*)$", maps, re.M):
            return loaded[1]
    torch = importlib.util.find_spec("torch")
    roots = [*((torch and torch.submodule_search_locations) or ()), os.environ.get("ROCM_PATH") or "/opt/rocm"]
    return next((str(path) for root in roots if (path := Path(root, "lib", _LIBRARY)).is_file()), _LIBRARY)


@functools.cache
def api() -> ctypes.CDLL:
    path = find_library()
    try:
        library = ctypes.CDLL(path)
    except OSError as error:
        raise UnavailableError(f"{_LIBRARY} did not load; for an AMD GPU, install a ROCm build of PyTorch") from error
    try:
        for name, parameters in SIGNATURES.items():
            getattr(library, name).argtypes = parameters
    except AttributeError as error:
        raise UnavailableError(f"{path} lacks {name}; Lanewise needs ROCm 6.0 or later") from error
    for describe in (library.hipGetErrorName, library.hipGetErrorString):
        describe.argtypes = [c_int]
        describe.restype = c_char_p
    return library


def check(status: int, doing: str) -> None:
    if status:
        api().hipGetLastError()  # which clears it, so that PyTorch does not blame its own next launch
        name = api().hipGetErrorName(status).decode()
        text = api().hipGetErrorString(status).decode()
        raise DriverError(f"{doing} failed with {name}: {text}")


def call(name: str, *args: Any) -> None:
    check(getattr(api(), name)(*args), name)


def _ask(name: str, *args: Any) -> Any:
    """Call a function whose first parameter points to its result."""
    result = SIGNATURES[name][0]._type_()
    call(name, result, *args)
    return getattr(result, "value", result)


def version() -> tuple[int, int]:
    number = _ask("hipRuntimeGetVersion")
    return number // 10_000_000, number // 100_000 % 100


def device_count() -> int:
    status = api().hipGetDeviceCount(count := c_int())
    if status == _NO_DEVICE or not (status or count.value):
        raise UnavailableError("the HIP runtime finds no GPU; check HIP_VISIBLE_DEVICES")
    check(status, "hipGetDeviceCount")
    return count.value


class HipDevice(Device):
    def __init__(self, index: int) -> None:
        self.index = index
        self._properties = _ask("hipGetDevicePropertiesR0600", index)
        self.architecture: str = self._properties.gcnArchName.decode().partition(":")[0]  # features follow
        self.name = self._properties.name.decode(errors="replace") or self.architecture
        self._functions: dict[bytes, int] = {}  # which also keeps each binary, since HIP may read it again later
        self._lock = threading.Lock()

    @functools.cached_property
    def target(self) -> Target:
        if self.architecture not in CDNA.split():
            raise UnavailableError(f"{self.name} is {self.architecture}; Lanewise needs {' or '.join(CDNA.split())}")
        return replace(TARGETS[self.architecture], sm_count=self._properties.multiProcessorCount)

    @contextmanager
    def current(self) -> Iterator[None]:
        if (previous := _ask("hipGetDevice")) != self.index:
            call("hipSetDevice", self.index)
        try:
            yield
        finally:
            if previous != self.index:
                api().hipSetDevice(previous)

    @contextmanager
    def beside_captures(self) -> Iterator[None]:
        call("hipThreadExchangeStreamCaptureMode", mode := c_int(_CAPTURE_RELAXED))
        try:
            yield
        finally:
            call("hipThreadExchangeStreamCaptureMode", mode)

    def load(self, binary: bytes, symbol: str) -> int:
        """Modules are never unloaded, since a graph may still launch them."""
        with self._lock, self.current(), self.beside_captures():
            if binary not in self._functions:
                module = _ask("hipModuleLoadData", binary)
                self._functions[binary] = _ask("hipModuleGetFunction", module, symbol.encode())
            return self._functions[binary]

    def is_capturing(self, stream: int) -> bool:
        with self.current():
            call("hipStreamIsCapturing", stream, status := c_int())
            return bool(status.value)

    def synchronize(self, stream: int) -> None:
        with self.current():
            call("hipStreamSynchronize", stream)

    def download(self, data: Bytes, address: int, stream: int) -> None:
        with self.current():
            call("hipMemcpyDtoHAsync", data.ctypes.data, address, data.nbytes, stream)
            call("hipStreamSynchronize", stream)

    def upload(self, address: int, data: Bytes, stream: int) -> None:
        with self.current():
            call("hipMemcpyHtoDAsync", address, data.ctypes.data, data.nbytes, stream)
            call("hipStreamSynchronize", stream)

    def allocate(self, nbytes: int) -> int:
        return int(_ask("hipMalloc", nbytes))

    def free(self, address: int) -> None:
        call("hipFree", address)

    def clear(self, address: int, nbytes: int, stream: int) -> None:
        call("hipMemsetD8Async", address, 0, nbytes, stream)

    def mark(self, stream: int, *, is_timed: bool = True) -> object:
        event = _ask("hipEventCreateWithFlags", 0 if is_timed else _EVENT_DISABLE_TIMING)
        call("hipEventRecord", event, stream)
        return event

    def wait_for(self, mark: object, stream: int) -> None:
        call("hipStreamWaitEvent", stream, mark, 0)

    def forget(self, mark: object) -> None:
        call("hipEventDestroy", mark)

    def milliseconds(self, start: object, end: object) -> float:
        return float(_ask("hipEventElapsedTime", start, end))


@functools.cache
def device(index: int) -> HipDevice:
    return HipDevice(index)


class LaunchBuffers(threading.local):
    """Where a launch's parameters are packed, and a table of their addresses. Each thread has its own."""

    def __init__(self, nbytes: int, offsets: Sequence[int]) -> None:
        data = ctypes.create_string_buffer(nbytes)
        table = (c_void_p * len(offsets))(*(ctypes.addressof(data) + offset for offset in offsets))
        self.parts = data, table if offsets else None, c_int()
