"""What is refused before a launch, and what `compile` reports."""

import numpy as np
import pytest

import lanewise as lw
from lanewise import nv
from lanewise.codegen import nvrtc

X = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"block": 1025}, ValueError, "block.x is 1025.*limit is 1024"),
        ({"block": (32, 33)}, ValueError, "1056 threads.*limit of 1024"),
        ({"block": (1, 1, 65)}, ValueError, "block.z is 65.*limit is 64"),
        ({"block": 0}, ValueError, "at least 1"),
        ({"grid": -1}, ValueError, "grid.x is -1"),
        ({"grid": 2**31}, ValueError, "limit is 2147483647"),
        ({"grid": (1, 65536)}, ValueError, "grid.y is 65536.*limit is 65535"),
        ({"grid": 1.5}, TypeError, "grid must be an integer"),
        ({"grid": (1, 1, 1, 1)}, TypeError, "up to three"),
        ({"grid": 3, "cluster": 2}, ValueError, "whole number of clusters"),
        ({"grid": (8, 4), "cluster": (8, 4)}, ValueError, "32 blocks.*limit of 16"),
        ({"stream": "default"}, TypeError, "stream must be"),
    ],
)
def test_launch_limits(scale, settings, error, message):
    with pytest.raises(error, match=message):
        scale.configure(**{"grid": 1, "block": 1, **settings})(X, X, 1.0)


def test_launch_needs_a_grid_and_a_block(scale):
    with pytest.raises(TypeError, match=r"scale\[grid, block\]"):
        scale(X, X, 1.0)
    with pytest.raises(TypeError, match=r"scale\[grid, block\]"):
        scale[1]


def test_empty_grid_runs_nothing(scale):
    y = np.zeros(4, np.float32)
    scale[[1, 0], np.int64(4)](X, y, 1.0)
    assert not y.any()


@pytest.mark.parametrize("settings", [{"max_registers": 256}, {"max_registers": 8}, {"min_blocks": 0}])
def test_kernel_limits(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must be an integer from"):
        lw.kernel(**settings)(lambda: None)


def test_what_an_older_target_lacks(scale):
    @lw.kernel
    def commit():
        nv.cp_async_commit_group()

    with lw.simulate("sm_75"):
        with pytest.raises(ValueError, match="limit of 1 on sm_75"):
            scale.configure(2, 1, cluster=2)(X, X, 1.0)
        with pytest.raises(ValueError, match="pdl=True needs sm_90"):
            scale.configure(1, 1, pdl=True)(X, X, 1.0)
        with pytest.raises(lw.CompileError, match="needs sm_80 or later"):
            commit[1, 1]()


def test_too_much_shared_memory():
    @lw.kernel
    def hoard(y, N: lw.Const):
        stage = lw.shared(lw.u8, N)
        stage[N - 1] = 1
        y[0] = stage[N - 1]

    assert hoard[1, 1].compile(X, 65536, target="sm_75").shared_bytes == 65536
    with pytest.raises(lw.CompileError, match=r"65,?536"):
        hoard[1, 1].compile(X, 65537, target="sm_75")


def test_compile_shows_every_stage_and_runs_nothing(scale):
    y = np.zeros(4, np.float32)
    built = scale[1, 32].compile(X, y, factor=2.0, target="sm_86")
    assert "scale" in built.source and "store" in built.ir and ".target sm_86" in built.ptx
    assert built.binary.startswith(b"\x7fELF") and built.registers > 0 and built.spill_bytes == built.shared_bytes == 0
    assert not y.any()


def test_spills_are_a_warning():
    @lw.kernel(max_registers=24)
    def crowded(x, n):
        values = x[lw.thread_idx.x, 0:64].load()
        for i in range(n):
            values = values * values + x[0, i]
        x[lw.thread_idx.x, 0:64] = values

    with pytest.warns(lw.PerformanceWarning, match=r"crowded spills \d+ bytes") as caught:
        built = crowded[1, 32].compile(np.ones((32, 64), np.float32), 3)
    assert built.spill_bytes > 0 and caught[0].filename == __file__


def test_serialised_wgmma_is_a_warning_also_from_the_cache(scale, builds, monkeypatch):
    log = (
        "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are serialized due to "
        "insufficient register resources for the wgmma pipeline in the function 'scale'"
    )
    build = nvrtc.build
    monkeypatch.setattr(nvrtc, "build", lambda *args: build(*args)._replace(log=log))
    for kernel in (scale, lw.kernel(scale.__wrapped__)):
        with pytest.warns(lw.PerformanceWarning, match="scale has its wgmma instructions serialised"):
            kernel[1, 32].compile(X, X, 2.0)
    assert len(builds) == 1
