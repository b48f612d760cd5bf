"""Contexts, devices and streams, as the fake driver sees them; and what is said when something is missing."""

import contextlib
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from runtime.backends.fake_driver import OnDevice, context_of, real

import lanewise as lw
from lanewise.runtime.arrays import dlpack
from lanewise.runtime.backends import cuda


def ones(**where):
    return OnDevice(np.ones(2, np.float32), **where)


@pytest.mark.parametrize("current", [0, context_of(0), context_of(1), 999])
def test_arrays_device_is_used_and_the_current_context_kept(fake, scale, current):
    fake.contexts.stack = [current]
    for device in (1, 0, 1):
        y = ones(device=device)
        scale[1, 2](ones(device=device), y, 3.0)
        assert y.host.tolist() == [3, 3]
        assert fake.launches[-1].context == context_of(device) and fake.contexts.stack == [current]
    assert len(fake.modules) == 2


def test_arrays_in_two_places(fake, scale):
    with pytest.raises(ValueError, match="x is on GPU 0 but y is on GPU 1"):
        scale[1, 2](ones(), ones(device=1), 3.0)
    with pytest.raises(ValueError, match="x is on GPU 0 but y is on the host"):
        scale[1, 2](ones(), np.ones(2, np.float32), 3.0)
    assert fake.launches == []


def test_empty_grid_launches_nothing(fake, scale):
    for grid in (0, (4, 0), (1, 1, 0)):
        scale[grid, 2](ones(), ones(), 3.0)
    assert fake.launches == fake.modules == []


def test_current_stream_is_read_at_each_launch(fake, scale):
    for fake.torch_stream in (0, 7, 8, 9):
        scale[1, 2](torch.ones(2), torch.ones(2), 3.0)
    assert fake.log == [("launch", stream) for stream in (0, 7, 8, 9)]


@pytest.mark.parametrize(
    "stream",
    [
        5,
        real.CUstream(5),
        SimpleNamespace(cuda_stream=5),
        SimpleNamespace(ptr=5),
        SimpleNamespace(__cuda_stream__=lambda: (0, 5)),
    ],
    ids=["handle", "bindings", "torch", "cupy", "protocol"],
)
def test_named_stream(fake, scale, stream):
    for _ in range(3):
        scale.configure(1, 2, stream=stream)(torch.ones(2), torch.ones(2), 3.0)
    assert fake.log == [("launch", 5)] * 3


def test_streams_of_two_libraries_are_ordered(fake, scale):
    fake.torch_stream = 7
    scale[1, 2](ones(stream=8), torch.ones(2), 3.0)
    assert fake.log == [(7, "awaits", 8), ("launch", 7), (8, "awaits", 7)]


class DLPackOnDevice:
    """An array of a library that we know only through DLPack, on GPU 0 in that protocol's `version`."""

    def __init__(self, version=1):
        self.host, self._version = np.ones(2, np.float32), version

    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, stream, max_version):
        capsule = self.host.__dlpack__(max_version=(1, 0))
        managed = dlpack._Versioned.from_address(dlpack._pointer(capsule, b"dltensor_versioned"))
        managed.version[0], managed.tensor.device_type = self._version, 2
        return capsule


def test_a_launch_on_dlpack_arrays_has_ended_when_it_returns_unless_its_stream_is_named(fake, scale):
    scale[1, 2](ones(), y := DLPackOnDevice(), 3.0)
    assert y.host.tolist() == [3, 3] and fake.synchronized == [0]
    scale.configure(1, 2, stream=5)(ones(), y, 3.0)
    assert fake.synchronized == [0]


def test_a_later_version_of_dlpack_is_not_read(fake, scale):
    with pytest.raises(TypeError, match="y comes in version 2 of DLPack"):
        scale[1, 2](ones(), DLPackOnDevice(version=2), 3.0)


def test_cupys_stream_is_that_of_the_arrays_device(fake, scale, monkeypatch):
    current = [8]

    @contextlib.contextmanager
    def own_device():
        current.append(9)
        yield
        current.pop()

    class Array:
        host, device = np.ones(2, np.float32), property(lambda self: own_device())
        __cuda_array_interface__ = property(lambda self: {**self.host.__array_interface__, "stream": current[-1]})

    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(ndarray=Array))
    scale[1, 2](Array(), Array(), 3.0)
    assert fake.log == [("launch", 9)]


@pytest.mark.parametrize("stream", [True, -1, 2**64, "0"])
def test_what_is_no_stream(scale, stream):
    with pytest.raises(TypeError, match="stream must be"):
        scale.configure(1, 2, stream=stream)


@pytest.mark.parametrize("nbytes", [48 * 1024, 100_000])
def test_shared_memory_that_the_binary_declares_counts_against_both_limits(fake, nbytes):
    @lw.kernel
    def relay(y):
        stage = lw.shared(lw.u8, nbytes)
        stage[nbytes - 1] = 7
        y[0] = stage[nbytes - 1]

    fake.fixed_shared_bytes = 1024
    relay[1, 1](y := ones())
    assert y.host[0] == 7


def test_a_driver_older_than_the_compiler(fake, scale):
    fake.version = 11080
    with pytest.raises(lw.UnavailableError, match=r"the driver is for CUDA 11\.8, but NVRTC needs one for 1[23]"):
        scale[1, 2](ones(), ones(), 3.0)


def test_a_forked_process_is_told_why(fake, scale):
    fake.launch_status = real.CUresult.CUDA_ERROR_NOT_INITIALIZED
    with pytest.raises(lw.DriverError, match=r'forked .* "spawn"'):
        scale[1, 2](ones(), ones(), 3.0)


def test_dependent_launch_is_asked_for_only_when_set(fake, scale):
    for pdl in (True, True, False, True):
        scale.configure(1, 2, pdl=pdl)(torch.ones(2), torch.ones(2), 3.0)
        assert fake.launches[-1].attributes == ["CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION"] * pdl


def test_huge_array_gets_wide_sizes(fake):
    @lw.kernel
    def measure(x, y):
        y[0] = x.shape[0]

    y = torch.zeros(1, dtype=torch.int64)
    for n in (5, 2**33, 5, 2**33):
        measure[1, 1](torch.zeros(1).expand(n), y)
        assert y.item() == n


def test_refused_launch_names_the_kernel(fake, scale):
    fake.launch_status = real.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    with pytest.raises(lw.DriverError, match="launching scale failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES"):
        scale[1, 2](ones(), ones(), 3.0)
    assert fake.contexts.stack == [0]


@pytest.mark.parametrize(("major", "minor", "name"), [(9, 0, "sm_90a"), (8, 7, "sm_87"), (12, 1, "sm_121")])
def test_target_of_a_device(fake, major, minor, name):
    fake.attributes.update(COMPUTE_CAPABILITY_MAJOR=major, COMPUTE_CAPABILITY_MINOR=minor, MULTIPROCESSOR_COUNT=3)
    target = lw.target_of(ones())
    assert (target.name, target.sm_count) == (name, 3)


def test_gpu_that_is_too_old(fake):
    fake.attributes.update(COMPUTE_CAPABILITY_MAJOR=7)
    with pytest.raises(lw.UnavailableError, match="is sm_70; Lanewise needs sm_75"):
        lw.target_of(ones())


def no_library(*args):
    raise RuntimeError("failed to dlopen")


@pytest.mark.parametrize(
    ("start", "message"),
    [
        (no_library, "no NVIDIA driver"),
        (lambda flags: (real.CUresult.CUDA_ERROR_NO_DEVICE,), "finds no GPU"),
        (lambda flags: (real.CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,), "did not start: .*MISMATCH"),
    ],
)
def test_missing_driver_or_gpu(monkeypatch, start, message):
    monkeypatch.setattr(real, "cuInit", start)
    monkeypatch.setattr(cuda, "api", cuda.api.__wrapped__)
    with pytest.raises(lw.UnavailableError, match=message):
        cuda.device_count()


def test_a_slice_of_a_chip_has_its_own_limit_on_clusters(fake):
    fake.largest_cluster = 6
    assert lw.target_of(ones()).max_cluster == 4


def test_dependent_launch_can_be_switched_off(fake, scale, monkeypatch):
    monkeypatch.setenv("LANEWISE_PDL", "0")
    scale.configure(1, 2, pdl=True)(ones(), ones(), 3.0)
    assert fake.launches[-1].attributes == []


def test_bindings_for_a_later_cuda_than_the_drivers(monkeypatch):
    monkeypatch.setattr(cuda, "driver_major", lambda: 12)
    monkeypatch.setattr("importlib.metadata.version", lambda name: "13.0.1")
    with pytest.raises(lw.UnavailableError, match=r"\[cu12\]"):
        cuda.api.__wrapped__()


def test_missing_bindings_leave_the_simulator(monkeypatch, scale):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    monkeypatch.setattr(cuda, "api", cuda.api.__wrapped__)
    monkeypatch.setattr(cuda, "device", cuda.CudaDevice)
    with pytest.raises(lw.UnavailableError, match="pip install cuda-bindings"):
        scale[1, 2](ones(), ones(), 3.0)
    y = np.ones(2)
    scale[1, 2](y, y, 3.0)
    assert y.tolist() == [3, 3]
