"""AMD's toolchain: the clang and lld of the `ziglang` wheel make code objects with no GPU and no ROCm."""

from __future__ import annotations

import functools
import importlib.metadata
import importlib.util
import shutil
import subprocess
import tempfile
from pathlib import Path

from lanewise.codegen import nvrtc
from lanewise.codegen.nvrtc import Refusal
from lanewise.codegen.nvrtc_library import UnavailableError
from lanewise.ir.targets import Target

_INSTALL = "pip install 'lanewise[amd]'"


class Artifact(nvrtc.Artifact):
    """There is no PTX. The log is the assembly that the binary was made from, which ends with its metadata."""

    @property
    def registers(self) -> int:
        return self._figure(r"\.vgpr_count: +(\d+)")

    @property
    def spill_bytes(self) -> int:
        """A register that is only parked in an accumulation register takes no memory."""
        return min(4 * self._figure(r"\.vgpr_spill_count: +(\d+)"), self.stack_bytes)

    @property
    def stack_bytes(self) -> int:
        return self._figure(r"\.private_segment_fixed_size: +(\d+)")


def find_tool() -> str:
    wheel = importlib.util.find_spec("ziglang")
    for folder in (wheel and wheel.submodule_search_locations) or ():
        if tool := shutil.which("zig", path=folder):
            return tool
    raise UnavailableError(f"compiling for AMD GPUs needs the clang of the ziglang package: {_INSTALL}")


@functools.cache
def version() -> str:
    find_tool()
    return f"ziglang {importlib.metadata.version('ziglang')}"


def options(target: Target) -> list[str]:
    device = ["-x", "hip", "--offload-device-only", f"--offload-arch={target.name}", "-mcode-object-version=5"]
    alone = ["-nogpuinc", "-nogpulib", "--no-gpu-bundle-output", "-fuse-cuid=none"]
    # Contraction is off because our own pass fuses, where the simulator sees it too.
    return [*device, *alone, "-std=c++17", "-O3", "-ffp-contract=off", "-fno-strict-aliasing", "-w"]


def _run(target: Target, folder: str, *arguments: str) -> None:
    try:
        done = subprocess.run([find_tool(), *arguments], cwd=folder, capture_output=True, check=False)
    except OSError as error:
        raise UnavailableError(f"ziglang's clang did not start ({error}): {_INSTALL}") from error
    if done.returncode:
        raise Refusal(f"the clang of {version()}", done.stderr.decode(errors="replace").strip(), target)


def build(source: str, target: Target) -> Artifact:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.hip").write_bytes(source.encode())
        _run(target, folder, "clang", *options(target), "-S", "kernel.hip", "-o", "kernel.s")
        assembler = ["-cc1as", "-triple", "amdgcn-amd-amdhsa", "-target-cpu", target.name, "-filetype", "obj"]
        _run(target, folder, "clang", *assembler, "-mrelocation-model", "pic", "kernel.s", "-o", "kernel.o")
        _run(target, folder, "ld.lld", "-shared", "--no-undefined", "kernel.o", "-o", "kernel.hsaco")
        assembly = Path(folder, "kernel.s").read_bytes().decode(errors="replace")
        return Artifact(Path(folder, "kernel.hsaco").read_bytes(), "", assembly)
