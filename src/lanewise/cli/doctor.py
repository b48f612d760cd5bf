"""`lanewise doctor`: what this machine has, and what to install."""

from __future__ import annotations

import importlib.metadata
import os
import platform
from collections.abc import Callable

from rich.console import Console
from rich.table import Table
from rich.text import Text

import lanewise as lw
from lanewise.codegen import clang, nvrtc
from lanewise.codegen.nvrtc_library import library
from lanewise.ir.targets import CDNA, TARGETS
from lanewise.runtime.backends import cuda, hip
from lanewise.runtime.compilation import cache


def _devices() -> str:
    found = [cuda.cuda_device(index) for index in range(cuda.call("cuDeviceGetCount"))]
    return "\n".join(f"{gpu.index}: {gpu.name}, {gpu.target.name}, {gpu.target.sm_count} SMs" for gpu in found)


def _amd_devices() -> str:
    found = [hip.device(index) for index in range(hip.device_count())]
    return "\n".join(f"{gpu.index}: {gpu.name}, {gpu.target.name}, {gpu.target.sm_count} CUs; untried" for gpu in found)


def _hip() -> str:
    return f"{'.'.join(map(str, hip.version()))}, {hip.find_library()}"


def _driver() -> str:
    major, minor = cuda.version()
    if _has_nvrtc():
        cuda.require_new_enough()
    return f"for CUDA {major}.{minor}"


def _has_nvrtc() -> bool:
    try:
        return bool(nvrtc.version())
    except lw.UnavailableError:
        return False


def _compiler() -> str:
    known = " ".join(name for name, target in TARGETS.items() if not target.is_amd and nvrtc.supports(target))
    return f"{'.'.join(map(str, nvrtc.version()))}, for {known}\n{library().path}"


def _disassembler() -> str:
    tool = nvrtc.find_disassembler()
    if tool is None:
        raise lw.UnavailableError("needed only to read machine code: pip install nvidia-cuda-nvdisasm")
    return tool


def _package(name: str) -> str:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        raise lw.UnavailableError(f"needed only by `lanewise bench`: pip install {name}") from None


def _cache() -> str:
    if not cache.limit():
        return "off, since LANEWISE_CACHE_BYTES is 0"
    folder = cache.directory().absolute()
    entries = cache.entries()
    nearest_existing = next(filter(os.path.exists, (folder, *folder.parents)))
    if not os.access(nearest_existing, os.W_OK) or not nearest_existing.is_dir():
        raise lw.UnavailableError(f"{folder} cannot be written, so each process compiles anew: set LANEWISE_CACHE_DIR")
    used = sum(size for _, size, _ in entries)
    return f"{folder}: {cache.kernels_among(entries)} kernels, {used / 2**20:.1f} of {cache.limit() / 2**20:.0f} MiB"


def doctor() -> None:
    """Show the devices, the toolchains and the cache, and what to install."""
    probes: dict[str, Callable[[], str]] = {
        "Lanewise": lambda: f"{lw.__version__} on Python {platform.python_version()}",
        "Simulator": lambda: "runs every target on host arrays",
        "NVRTC": _compiler,
        "Disassembler": _disassembler,
        "Driver": _driver,
        "GPUs": _devices,
        "AMD compiler": lambda: f"{clang.version()}, for {CDNA}",
        "HIP runtime": _hip,
        "AMD GPUs": _amd_devices,
        "PyTorch": lambda: _package("torch"),
        "Triton": lambda: _package("triton"),
        "Cache": _cache,
    }
    table = Table.grid(padding=(0, 2))
    for _ in range(3):
        table.add_column(overflow="fold")
    for name, probe in probes.items():
        try:
            table.add_row(name, Text("ok", "green"), Text(probe()))
        except (lw.UnavailableError, lw.DriverError, ValueError) as error:
            status = "missing" if isinstance(error, lw.UnavailableError) else "error"
            table.add_row(name, Text(status, "yellow"), Text(str(error)))
    Console().print(table)
