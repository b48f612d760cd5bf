import functools
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import lanewise as lw
from lanewise.codegen import nvrtc
from lanewise.runtime.arrays import array, streams, tensor_map
from lanewise.runtime.backends import cuda
from lanewise.runtime.compilation.compiled import Restored, Specialization

_BUILT = {}


@pytest.fixture
def built(monkeypatch):
    """Specializations by their binaries. This outlasts a test, as does the disk cache, whose kernels have no IR."""
    build = Specialization.build

    def build_and_register(specialization, warn=True):
        artifact = build(specialization, warn)
        if not isinstance(specialization, Restored):
            _BUILT[artifact.binary] = specialization
        return artifact

    monkeypatch.setattr(Specialization, "build", build_and_register)
    return _BUILT


@pytest.fixture
def fake(built, monkeypatch):
    """The fake driver. PyTorch's host tensors count as being on its GPU 0.

    Kernels and operators remember launches, so a test that uses this must make its own.
    """
    from runtime.backends.fake_driver import FakeDriver

    fake, from_torch = FakeDriver(built), array._from_torch
    monkeypatch.setattr(array, "_from_torch", lambda *args: replace(from_torch(*args), device=0))
    monkeypatch.setattr(streams, "torch_stream", lambda: lambda device: fake.torch_stream)
    monkeypatch.setattr(cuda, "api", lambda: fake)
    monkeypatch.setattr(cuda, "device", functools.cache(cuda.CudaDevice))
    monkeypatch.setattr(tensor_map, "_layouts", {})
    return fake


@pytest.fixture(params=["fake", pytest.param("gpu", marks=pytest.mark.gpu)])
def tensor(request):
    """Makes PyTorch tensors on the fake GPU, and on the real one."""
    import torch

    if request.param == "fake":
        request.getfixturevalue("fake")
    return lambda values, dtype=torch.float32: torch.tensor(
        values, dtype=dtype, device="cuda" if request.param == "gpu" else "cpu"
    )


@pytest.fixture
def scale():
    """A kernel that has never been launched."""

    @lw.kernel
    def scale(x, y, factor):
        i = lw.block_idx.x * lw.block_dim.x + lw.thread_idx.x
        if i < x.shape[0]:
            y[i] = x[i] * factor

    return scale


@pytest.fixture
def builds(monkeypatch, tmp_path):
    """The sources that reach NVRTC, from an empty cache in `tmp_path / "cache"`."""
    sources, build = [], nvrtc.build

    def build_and_note(source, target):
        sources.extend(
            [source] * ("void probe()" not in source)
        )  # not the empty kernel that asks a device for its limits
        return build(source, target)

    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("LANEWISE_CACHE_BYTES", raising=False)
    monkeypatch.setattr(nvrtc, "build", build_and_note)
    return sources


@pytest.fixture
def run_script(tmp_path):
    """Runs Python text in a new process, with this Lanewise, and returns what it printed."""

    def run(text, *args):
        script = tmp_path / "script.py"
        script.write_text(text)
        paths = os.pathsep.join(filter(None, [str(Path(lw.__file__).parents[1]), os.environ.get("PYTHONPATH")]))
        command, environment = [sys.executable, script, *args], {**os.environ, "PYTHONPATH": paths}
        return subprocess.run(
            command, env=environment, stdout=subprocess.PIPE, text=True, check=True, timeout=120
        ).stdout

    return run
