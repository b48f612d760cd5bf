"""Machines for AMD's targets, of which we have no chip. They stand in for the `machine` fixture."""

import ctypes
import importlib.util
import platform
import re
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw
from lanewise.codegen import clang, signature
from lanewise.runtime.watchers.dry_run import DryRun

CDNA = ("gfx942", "gfx950")
needs_clang = pytest.mark.skipif(importlib.util.find_spec("ziglang") is None, reason="no ziglang")


def instructions(built):
    return [line.strip() for line in re.findall(r"^\t[a-z]+_[^;\n]*", built.assembly, re.MULTILINE)]


class Simulated:
    """Runs a launch under the checker, and builds it. `built` holds each result, which has no spills."""

    is_gpu = False

    def __init__(self, target):
        self.target, self.built = target, []

    def run(self, launch, *args, **kwargs):
        self.call(launch, *args, **kwargs)

    def call(self, function, *args, **kwargs):
        with lw.simulate(self.target, races=True, seed=1):
            self.built += [
                lw.Compiled(pending.specialization) for pending in DryRun(lambda: function(*args, **kwargs)).launches
            ]
            assert [built.local_bytes for built in self.built] == [0] * len(self.built)
            return function(*args, **kwargs)

    def has(self, pattern):
        return any(re.match(pattern, line) for built in self.built for line in instructions(built))


def shared_library(source, folder, name, *flags):
    """Built for this processor with no C library of its own. It may call the maths functions that Python has loaded."""
    zig, native = clang.find_tool(), ["-march=native"] * (platform.machine() == "x86_64")
    compiling = [zig, "clang", *flags, *native, "-fPIC", "-fno-stack-protector", "-S", "-Xclang", "-emit-obj", source]
    subprocess.run([*compiling, "-o", "object.o"], cwd=folder, check=True)
    subprocess.run([zig, "ld.lld", "-shared", "object.o", "-o", name], cwd=folder, check=True)
    return ctypes.CDLL(str(Path(folder, name)))


_ON_HOST = """
static unsigned thread, block;
#define __builtin_amdgcn_workitem_id_x() thread
#define __builtin_amdgcn_workgroup_id_x() block
#define address_space(n)
{source}
extern "C" void run(unsigned blocks, unsigned threads, const u64* p) {{
  for (block = 0; block < blocks; ++block) for (thread = 0; thread < threads; ++thread) {call};
}}
"""


class OnHost:
    """Runs the C++ for gfx942 on this processor, a thread at a time, so its lanes must not work together.

    That tests what the generator writes. It tells nothing about clang's AMD back end, or about the chip.
    """

    is_gpu = True  # so nothing is simulated

    def run(self, launch, *args):
        with lw.simulate("gfx942"):
            (pending,) = DryRun(lambda: launch(*args)).launches
        function, arguments = pending.specialization.function, pending.arguments
        source = re.sub(r'__attribute__\(\(global.*|asm\("" : "\+v"\(x\)\);', "", pending.specialization.source)
        values = [*arguments.values.values(), *arguments.sizes]
        call = f"{signature.symbol(function)}({', '.join(f'p[{i}]' for i in range(len(values)))})"
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cpp").write_text(_ON_HOST.format(source=source, call=call))
            flags = "-std=c++17", "-O1", "-w", "-ffp-contract=off", "-fno-strict-aliasing"
            library = shared_library("kernel.cpp", folder, "kernel.so", *flags)
        library.run(launch.grid[0], launch.block[0], np.array(values, np.int64).ctypes.data_as(ctypes.c_void_p))
