"""NVIDIA's toolchain: NVRTC makes machine code with no GPU or driver, and nvdisasm reads it back."""

from __future__ import annotations

import ctypes
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from lanewise.codegen.nvrtc_library import UnavailableError, library, wheel_folders
from lanewise.ir.source import CompileError
from lanewise.ir.targets import Target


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


def version() -> tuple[int, int]:
    return library().version


def options(target: Target) -> list[str]:
    # Contraction is off because our own pass fuses, where the simulator sees it too.
    flags = [f"-arch={target.name}", "-std=c++17", "--fmad=false", "-lineinfo", "--minimal", "-w", "--ptxas-options=-v"]
    # NVRTC's own cache would repeat ours, and a hit in it has no register report.
    return flags + ["--no-cache"] * (version() >= (12, 9))


def build(source: str, target: Target) -> Artifact:
    if not supports(target):
        raise UnavailableError("NVRTC {}.{} does not know {}; install a newer one".format(*version(), target.name))
    api = library().api
    program = ctypes.c_void_p()
    api.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(api, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        getattr(api, f"nvrtcGet{what}")(program, buffer := ctypes.create_string_buffer(size.value))
        return buffer.raw

    try:
        flags = [flag.encode() for flag in options(target)]
        status = api.nvrtcCompileProgram(program, len(flags), (ctypes.c_char_p * len(flags))(*flags))
        log = fetch("ProgramLog").decode(errors="replace").rstrip("\0")
        if status:
            raise Refusal(f"NVRTC {'.'.join(map(str, version()))}", log, target)
        return Artifact(fetch("CUBIN"), fetch("PTX").decode(errors="replace").rstrip("\0"), log)
    finally:
        api.nvrtcDestroyProgram(ctypes.byref(program))


def supports(target: Target) -> bool:
    """Whether this version knows the chip."""
    api = library().api
    count = ctypes.c_int()
    api.nvrtcGetNumSupportedArchs(ctypes.byref(count))
    api.nvrtcGetSupportedArchs(generations := (ctypes.c_int * count.value)())
    return target.generation in generations


def find_disassembler() -> str | None:
    folders = (folder for root in wheel_folders() for folder in root.glob("*/bin"))
    return next(filter(None, (shutil.which("nvdisasm", path=folder) for folder in folders)), shutil.which("nvdisasm"))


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
