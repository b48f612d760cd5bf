"""Launches through HIP, against a library that the tests build."""

import ctypes
import functools
import re
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from cdna import needs_clang, shared_library
from runtime.backends.fake_driver import OnDevice
from runtime.backends.fake_hip import FakeHip

import lanewise as lw
from lanewise import ops
from lanewise.cli.doctor import doctor
from lanewise.runtime.arrays import array, streams
from lanewise.runtime.backends import cuda, hip
from lanewise.runtime.launch import launcher

torch = pytest.importorskip("torch")
pytestmark = [needs_clang, pytest.mark.skipif(torch.version.hip is not None, reason="the real library is loaded")]
STREAM = 0x7E00_0000_0040


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    return shared_library(Path(__file__).with_name("fake_hip.c"), tmp_path_factory.mktemp("hip"), "libamdhip64.so.7")


@pytest.fixture
def rocm(library, built, monkeypatch):
    """PyTorch seems to be a ROCm build, which has loaded the library. Its host tensors count as on GPU `rocm.home`."""
    fake, from_torch = FakeHip(built), array._from_torch
    fake.home = 0

    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(array, "_from_torch", lambda *args: replace(from_torch(*args), device=fake.home))
    monkeypatch.setattr(streams, "torch_stream", lambda: lambda device: fake.torch_stream)
    monkeypatch.setattr(hip, "api", functools.cache(hip.api.__wrapped__))
    monkeypatch.setattr(hip, "device", functools.cache(hip.HipDevice))
    monkeypatch.setattr(launcher, "_warned_of", {"gfx942"})
    handler = ctypes.c_void_p.in_dll(library, "handler")
    handler.value = ctypes.cast(fake.handler, ctypes.c_void_p).value
    yield fake
    handler.value = None
    assert fake.faults == []


def test_the_calls_of_a_first_and_a_repeated_launch(rocm, scale):
    x, y = torch.arange(100.0), torch.zeros(100)
    scale[2, 64](x, y, 3.0)
    assert y.tolist() == [3 * i for i in range(100)]
    assert [name for name in rocm.log if "Module" in name] == [
        "hipModuleLoadData",
        "hipModuleGetFunction",
        "hipModuleLaunchKernel",
    ]
    rocm.log.clear()
    rocm.torch_stream = STREAM
    scale[2, 64](y, x, 0.5)
    assert x[2] == 3 and rocm.log == ["hipGetDevice", "hipModuleLaunchKernel"]
    scale.configure(2, 64, stream=STREAM + 1)(y, x, 0.5)
    assert rocm.launches == [(0, 0), (0, STREAM), (0, STREAM + 1)] and rocm.thread.capture_mode == 0
    assert (lw.target_of(x).name, lw.target_of(x).sm_count) == ("gfx942", 228)


def test_parameters_of_every_width(rocm):
    @lw.kernel
    def gather(a: lw.i8, y, b: lw.f64, flag: bool, c: lw.u16, d: lw.i64, x, e):
        stage = lw.shared(lw.f64, 8)
        stage[:] = lw.vector([a, b, flag, c, d, x[1, 2], e, lw.grid_dim.z], lw.f64)
        y[lw.block_idx.z, :8] = stage

    y = torch.zeros(2, 8, dtype=torch.float64)
    gather[(1, 1, 2), 1](-3, y, 0.1, True, 65535, -(2**40), torch.arange(12.0).reshape(4, 3).T, 2.5)
    assert y.tolist() == [[-3, 0.1, 1, 65535, -(2**40), 7, 2.5, 2]] * 2


def test_another_gpu_is_current_only_for_the_launch(rocm, scale):
    rocm.home = 1
    for _ in range(2):
        scale[1, 64](torch.ones(4), torch.ones(4), 2.0)
    assert rocm.launches == [(1, 0)] * 2 and rocm.thread.device == 0


def test_a_refused_launch_is_named_and_leaves_no_error_for_pytorch(rocm, scale):
    rocm.launch_status = 701
    with pytest.raises(lw.DriverError, match="launching scale failed with hipErrorLaunchOutOfResources: as the test"):
        scale[1, 64](torch.ones(4), torch.ones(4), 2.0)
    assert rocm.last_error == 0


def test_what_is_refused_before_a_launch(rocm, scale):
    x = torch.ones(4)
    scale[1, 64](x, x, 2.0)
    with pytest.raises(ValueError, match=r"grid × block is below 2\^32"):
        scale[2**26, 64](x, x, 2.0)
    with pytest.raises(ValueError, match="cluster of 2 blocks is over the limit of 1 on gfx942"):
        scale.configure(2, 64, cluster=2)(x, x, 2.0)
    with pytest.raises(ValueError, match="pdl=True needs sm_90"):
        scale.configure(2, 64, pdl=True)(x, x, 2.0)
    with pytest.raises(ValueError, match="x is a tensor map, which gfx942 does not have"):
        scale[1, 64](lw.TensorMap(torch.ones(8, 8), (8, 8)), x, 2.0)
    with pytest.raises(TypeError, match="y is another library's GPU array"):
        scale[1, 64](x, OnDevice(np.ones(4, np.float32)), 2.0)
    assert len(rocm.launches) == 1


def test_another_chip_is_refused(rocm, scale):
    rocm.architecture = b"gfx90a:sramecc+"
    with pytest.raises(lw.UnavailableError, match="Fake MI300X is gfx90a; Lanewise needs gfx942 or gfx950"):
        scale[1, 64](torch.ones(4), torch.ones(4), 2.0)


def test_the_simulator_takes_over_device_tensors(rocm, scale):
    y = torch.zeros(4)
    with lw.simulate("gfx950"):
        scale.configure(1, 64, stream=STREAM)(torch.ones(4), y, 2.0)
    assert y.tolist() == [2] * 4 and not rocm.launches
    assert {(STREAM, "awaits", 0), "hipMemcpyDtoHAsync", "hipMemcpyHtoDAsync"} <= set(rocm.log) and not rocm.handles


def test_tuning_times_each_candidate_and_frees_what_it_took(rocm, scale):
    @lw.autotune(THREADS=[64, 256, 128])
    def double(x, *, THREADS):
        scale[lw.cdiv(x.shape[0], THREADS), THREADS](x, x, 2.0)
        return THREADS

    assert double(x := torch.ones(256)) == 256
    assert x.tolist() == [2] * 256 and not rocm.allocations


def test_an_operator_is_recorded_and_repeated(rocm):
    norm = lw.operator(ops.rms_norm.__wrapped__)  # which remembers no earlier launch
    for seed in range(3):
        x = torch.randn(3, 88, generator=torch.Generator().manual_seed(seed))
        rocm.log.clear()
        torch.testing.assert_close(norm(x), torch.nn.functional.rms_norm(x, (88,), eps=1e-6))
    assert rocm.log == ["hipGetDevice", "hipModuleLaunchKernel"]


def warnings_of_three_launches(scale):
    launcher._warned_of.clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for dtype in (torch.float32, torch.float32, torch.float64):
            scale[1, 64](torch.ones(4, dtype=dtype), torch.ones(4), 2.0)
    return [str(warning.message).partition(":")[0] for warning in caught]


def test_the_first_launch_warns_that_amd_is_untried(rocm, scale):
    assert warnings_of_three_launches(scale) == ["Lanewise is untried on gfx942"]


@pytest.mark.parametrize(("major", "expected"), [(9, []), (10, ["Lanewise is untried on sm_100a"])])
def test_and_that_blackwell_is(fake, scale, major, expected):
    fake.attributes["COMPUTE_CAPABILITY_MAJOR"] = major
    assert warnings_of_three_launches(scale) == expected


def test_doctor(rocm, library, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    doctor()
    text = capsys.readouterr().out
    assert re.search(r"AMD compiler +ok +ziglang [\d.]+, for gfx942 gfx950", text)
    assert re.search(rf"HIP runtime +ok +7\.1, {re.escape(library._name)}", text)
    assert "1: Fake MI300X, gfx942, 228 CUs; untried" in text
    rocm.count = 0
    with pytest.raises(lw.UnavailableError, match="HIP_VISIBLE_DEVICES"):
        cuda.device_count()


def test_a_missing_or_old_library_says_what_to_install(monkeypatch, tmp_path):
    Path(tmp_path, "old.c").write_text("int hipRuntimeGetVersion(int* version) { return 0; }")
    shared_library("old.c", tmp_path, "old.so")
    for name, message in (("absent.so", "install a ROCm build of PyTorch"), ("old.so", "needs ROCm 6.0 or later")):
        monkeypatch.setattr(hip, "find_library", lambda: str(tmp_path / name))
        with pytest.raises(lw.UnavailableError, match=message):
            hip.api.__wrapped__()
