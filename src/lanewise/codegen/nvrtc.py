"""NVIDIA's toolchain: NVRTC makes machine code with no GPU or driver, and nvdisasm reads it back."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import re
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from lanewise.ir.source import CompileError
from lanewise.ir.targets import Target


class UnavailableError(RuntimeError):
    """A GPU, a driver or a tool is missing. The message says which, and how to get it."""


class Refusal(CompileError):
    """A toolchain did not build the code."""

    def __init__(self, tool: str, log: str, target: Target) -> None:
        super().__init__(f"{tool} refused the code for {target.name}:\n{log}")
        self.reasons = list(dict.fromkeys(re.findall(r"(?:error|fatal) *: (?!Ptx assembly aborted)(.*)", log)))


class Artifact(NamedTuple):
    binary: bytes
    ptx: str
    log: str

    def _figure(self, pattern: str) -> int:
        return max(map(int, re.findall(pattern, self.log)), default=0)

    @property
    def registers(self) -> int:
        return self._figure(r"Used (\d+) registers")

    @property
    def spill_bytes(self) -> int:
        return self._figure(r"(\d+) bytes spill stores")

    @property
    def stack_bytes(self) -> int:
        return self._figure(r"(\d+) bytes stack frame")

    @property
    def why_wgmma_is_serialised(self) -> str | None:
        found = re.search(
            r"wgmma.mma_async instructions are serialized(.*?)(?: (?:in|for) (?:the )?function '|$)", self.log, re.M
        )
        return found and (found[1].strip() or "for no stated reason")


@functools.cache
def _library() -> tuple[Any, tuple[int, int]]:
    try:
        from cuda.bindings import nvrtc
    except ImportError as error:
        raise UnavailableError(
            "compiling needs the cuda-bindings package, which exists for Linux and Windows: pip install cuda-bindings"
        ) from error
    try:
        _, major, minor = nvrtc.nvrtcVersion()
    except Exception as error:  # its type depends on the version of the bindings
        is_12 = importlib.metadata.version("cuda-bindings").startswith("12.")  # which loads only its own major version
        raise UnavailableError(
            f"NVRTC, NVIDIA's compiler library, was not found: pip install nvidia-cuda-nvrtc{'-cu12' * is_12}"
        ) from error
    return nvrtc, (major, minor)


def version() -> tuple[int, int]:
    return _library()[1]


def options(target: Target) -> list[str]:
    # Contraction is off because our own pass fuses, where the simulator sees it too.
    flags = [f"-arch={target.name}", "-std=c++17", "--fmad=false", "-lineinfo", "--minimal", "-w", "--ptxas-options=-v"]
    # NVRTC's own cache would repeat ours, and a hit in it has no register report.
    return flags + ["--no-cache"] * (version() >= (12, 9))


def build(source: str, target: Target) -> Artifact:
    nvrtc = _library()[0]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])

    def fetch(size: Callable[..., Any], get: Callable[..., Any]) -> bytes:
        buffer = bytearray(size(program)[1])
        get(program, buffer)
        return bytes(buffer)

    try:
        flags = [flag.encode() for flag in options(target)]
        (status,) = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = fetch(nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).decode(errors="replace").rstrip("\0")
        if int(status):
            raise Refusal(f"NVRTC {'.'.join(map(str, version()))}", log, target)
        ptx = fetch(nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX).decode(errors="replace").rstrip("\0")
        return Artifact(fetch(nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), ptx, log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def find_disassembler() -> str | None:
    wheels = importlib.util.find_spec("nvidia")
    for root in (wheels and wheels.submodule_search_locations) or ():
        for folder in Path(root).glob("*/bin"):
            if tool := shutil.which("nvdisasm", path=folder):
                return tool
    return shutil.which("nvdisasm")


def disassemble(binary: bytes) -> str:
    tool = find_disassembler()
    if tool is None:
        raise UnavailableError("reading machine code needs nvdisasm: pip install nvidia-cuda-nvdisasm")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "kernel.cubin")
        path.write_bytes(binary)
        done = subprocess.run(
            [tool, "--print-code", path], capture_output=True, text=True, errors="replace", check=False
        )
    if done.returncode:
        raise UnavailableError(f"{tool} failed ({done.stderr.strip()}): pip install --upgrade nvidia-cuda-nvdisasm")
    return done.stdout
