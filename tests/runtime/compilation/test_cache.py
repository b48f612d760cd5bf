import errno
import io
import os
from pathlib import Path

import pytest

from lanewise.codegen import nvrtc
from lanewise.ir.targets import TARGETS
from lanewise.runtime.compilation import cache

SCRIPT = """
import hashlib, multiprocessing, os, sys
import numpy as np
import lanewise as lw
from lanewise.codegen import nvrtc

assert not {"torch", "cuda.bindings"} & set(sys.modules)
COUNT, VALUE = map(int, sys.argv[1:3])

@lw.kernel
def fill(y):
    y[0] = VALUE

y = np.zeros(1, np.int32)
fill[1, 1](y)
assert not {"torch", "cuda.bindings"} & set(sys.modules)
if "cached" in sys.argv:
    del nvrtc.build

def work():
    start.wait(60)
    built = fill[1, 2 if "traced" in sys.argv else 1].compile(y)
    os.write(1, f"{y[0]} {str(VALUE) in built.ptx} {hashlib.sha256(built.binary).hexdigest()}\\n".encode())

forking = multiprocessing.get_context("fork")
start = forking.Barrier(COUNT)
for _ in range(COUNT):
    forking.Process(target=work).start()
"""


def build(number=0, target="sm_80"):
    return cache.build(f'extern "C" __global__ void k(int* y) {{ *y = {number}; }}', TARGETS[target])


def files():
    return sorted(cache.directory().iterdir())


def test_entry_is_keyed_on_source_target_and_toolchain(builds, monkeypatch):
    assert build() == build() and len(builds) == 1
    assert build(1) != build() != build(target="sm_86") and len(builds) == 3
    major, minor = nvrtc.version()
    monkeypatch.setattr(nvrtc, "version", lambda: (major, minor + 1))
    build()
    assert len(builds) == len(files()) == 4


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:10], lambda data: data[:-1], lambda data: data[:-1] + bytes([data[-1] ^ 1])],
    ids=["empty", "stub", "truncated", "flipped"],
)
def test_damaged_entry_is_replaced(builds, damage):
    good = build().binary
    (path,) = files()
    path.write_bytes(damage(path.read_bytes()))
    assert build().binary == build().binary == good
    assert len(builds) == 2


def test_entry_under_the_wrong_name_is_not_used(builds):
    build(0), build(1)
    a, b = files()
    a.write_bytes(b.read_bytes())
    assert build(0).binary != build(1).binary


def test_folder_that_cannot_be_made(builds):
    cache.directory().write_text("in the way")
    assert build().binary.startswith(b"\x7fELF") and cache.entries() == []


def test_read_only_folder_is_still_read(builds, monkeypatch):
    def refuse(*args, **kwargs):  # permissions would not stop the superuser
        raise OSError(errno.EROFS, "Read-only file system")

    known = build()
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.mkstemp", refuse)
        patch.setattr(os, "utime", refuse)
        assert build() == known and len(builds) == 1
        assert build(1).binary.startswith(b"\x7fELF")
    assert len(files()) == 1


def test_full_disk_leaves_nothing_behind(builds, monkeypatch):
    class Full(io.FileIO):
        def write(self, data):
            super().write(data[:100])
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("lanewise.runtime.compilation.files.open", Full, raising=False)
    assert build().binary.startswith(b"\x7fELF")
    assert files() == []


def test_cap_evicts_the_least_recently_used_and_only_ours(builds, monkeypatch):
    build(1), build(2)
    size = files()[0].stat().st_size
    (cache.directory() / "notes.txt").write_text("mine")
    for path in files():
        os.utime(path, (0, 0))
    monkeypatch.setenv("LANEWISE_CACHE_BYTES", str(size * 5 // 2))
    build(1), build(3), build(1), build(3)
    assert len(builds) == 3 and len(files()) == 3 and files()[-1].name == "notes.txt"
    build(2)
    assert len(builds) == 4


def test_entry_over_the_cap_evicts_nothing(builds, monkeypatch):
    build(1)
    before = files()
    monkeypatch.setenv("LANEWISE_CACHE_BYTES", "100")
    build(2)
    assert files() == before


def test_settings(builds, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_BYTES", "0")
    build(), build()
    assert len(builds) == 2 and not cache.directory().exists()
    monkeypatch.setenv("LANEWISE_CACHE_BYTES", "1G")
    with pytest.raises(ValueError, match="LANEWISE_CACHE_BYTES"):
        build()
    monkeypatch.delenv("LANEWISE_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", "elsewhere")
    assert cache.directory() == Path("elsewhere/lanewise")


@pytest.fixture
def processes(builds, run_script):
    """Has the script compile in some processes at once, and returns the words that each printed."""

    def run(count, *args):
        printed = [line.split() for line in run_script(SCRIPT, str(count), *args).splitlines()]
        assert len(printed) == count
        return printed

    return run


def test_sixteen_processes_on_an_empty_cache(processes):
    printed = processes(16, "12345")
    assert printed == [["12345", "True", printed[0][2]]] * 16
    assert len(files()) == 1
    printed = processes(16, "12345", "traced")  # each for itself, so each writes its trace too
    assert printed == [printed[0]] * 16
    assert sorted(path.suffix for path in files()) == [".kernel", ".kernel", ".trace"]


def test_later_process_compiles_only_what_has_changed(processes):
    """The script also checks that importing and simulating load neither PyTorch nor CUDA."""
    assert processes(1, "12345") == processes(1, "12345", "cached")
    assert processes(1, "54321")[0][:2] == ["54321", "True"]


def test_a_tilde_in_a_folders_name_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable, folder in (("XDG_CACHE_HOME", "a/lanewise"), ("LANEWISE_CACHE_DIR", "a")):
        monkeypatch.delenv("LANEWISE_CACHE_DIR", raising=False)
        monkeypatch.setenv(variable, "~/a")
        assert cache.directory() == tmp_path / folder
