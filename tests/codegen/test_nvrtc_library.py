"""NVRTC is chosen by the driver's version. Each case is a new process, since a library stays loaded."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import lanewise as lw
from lanewise.codegen import nvrtc, nvrtc_library
from lanewise.ir.targets import TARGETS, Target

PRELUDE = "import ctypes; from lanewise.codegen import nvrtc, nvrtc_library as found\n"
EVERY_KERNEL = """
import warnings
import lanewise as lw
from lanewise.runtime.watchers.dry_run import DryRun
from sim.workloads import WORKLOADS, HOPPER, normal
from lanewise import ops

warnings.simplefilter("error", lw.PerformanceWarning)
calls = [workload[:2] for workload in WORKLOADS.values() if not workload[0].is_amd]
calls += [("sm_90a", lambda m=m: ops.matmul(normal(m, 512), normal(4096, 512).T)) for m in (16, 512, 1024, 4096)]
for target, call in calls:
    with lw.simulate(target):
        for pending in DryRun(call).launches:
            pending.specialization.build()
print(nvrtc.version())
"""


def run(text, **variables):
    paths = os.pathsep.join([str(Path(lw.__file__).parents[1]), str(Path(__file__).parents[1])])
    environment = os.environ | {"PYTHONPATH": paths} | variables
    done = subprocess.run([sys.executable, "-c", PRELUDE + text], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_a_copy_that_pytorch_loaded_first_does_not_win():
    loading = "ctypes.CDLL(next(found._paths(12)), ctypes.RTLD_GLOBAL)\nfound.driver_major = lambda: 13\n"
    assert run(loading + "print(nvrtc.version()[0])") == "13"


def test_a_driver_of_cuda_12_gets_its_own_and_the_doctor_names_it():
    shown = run("found.driver_major = lambda: 12\nfrom lanewise.cli.doctor import doctor\ndoctor()", COLUMNS="300")
    assert "12.8, for sm_75" in shown and "libnvrtc.so.12" in shown and "sm_103a" not in shown


def test_the_version_that_pytorch_pins_finds_its_builtins_without_pytorch():
    text = """
import pathlib, sys
from lanewise.ir.targets import TARGETS
found.wheel_folders = lambda: [pathlib.Path(sys.prefix, "oldest", "nvidia")]  # where `make test` puts it
nvrtc.build('extern "C" __global__ void empty() {}', TARGETS["sm_90a"])
print(nvrtc.version(), "torch" in sys.modules)
"""
    assert run(text) == "(13, 0) False"


def test_the_oldest_compiles_every_kernel_of_the_library_with_no_warning():
    assert run(EVERY_KERNEL, LANEWISE_CUDA="12") == "(12, 8)"


@pytest.mark.parametrize(
    ("driver", "version", "words"),
    [(12, (12, 6), r"is 12\.6, and 12\.8 is the oldest.*\[cu12\]"), (11, (11, 8), "update it"), (13, None, "pip")],
)
def test_one_that_is_missing_or_too_old_is_named(monkeypatch, driver, version, words):
    def opened(path):
        if version is None:
            raise OSError
        return nvrtc_library.Library(None, version, path)

    monkeypatch.setattr(nvrtc_library, "driver_major", lambda: driver)
    monkeypatch.setattr(nvrtc_library, "_open", opened)
    with pytest.raises(lw.UnavailableError, match=words):
        nvrtc_library.library.__wrapped__()


def test_every_chip_that_nvrtc_knows_has_a_name():
    known = [n for n in range(75, 200) if nvrtc.supports(Target("", n, 0, 0, 0, 0))]
    assert known == [target.generation for target in TARGETS.values() if not target.is_amd]
