"""A kernel that is defined afresh stands for the same kernel in another process: it shares only the disk."""

import importlib.util
import io
import sys
import threading

import numpy as np
import pytest
import torch

import lanewise as lw
from lanewise.runtime import specializations
from lanewise.runtime.compilation import cache, notice, traces

MODULE = """
import enum, functools, math, types
from dataclasses import dataclass
from typing import NamedTuple
import numpy as np
import lanewise as lw
from lanewise import thread_idx as index

SCALE = 2
TABLE = np.array([1, 2])
OPTIONS = {"a": [1]}
LAYOUT = lw.layout.Layout(4, 1)
ROUNDING = math.floor
Narrow = lw.f32
Local = lw.f32
settings = types.SimpleNamespace(shift=0)

class Mode(enum.IntEnum):
    A = 1

class Pair(NamedTuple):
    first: int
    def doubled(self):
        return self.first * 2

@dataclass
class Box:
    size: int = 1
    __tile__ = 0
    maybe: int | None = None

box = Box()
add = functools.partial(lambda a, b: a + b, 1)

def make(offset):
    @lw.device
    def helper(x: Narrow, default=1):
        return x.dtype.bits + default + offset
    return helper

helper = make(0)

@lw.kernel
def probe(y, PAIR: lw.Const = Pair(1)):
    local: Local = 1.0 if SCALE and not OPTIONS is None else 2.0
    terms = SCALE, int(TABLE[1]), OPTIONS["a"][0], LAYOUT(1), ROUNDING(0.5), settings.shift, int(Mode.A)
    y[index.x] = sum(terms) + PAIR.doubled() + box.size + Box.__tile__ + add(1) + helper(1.0) + local.dtype.bits
"""
UNEDITED = 77
IN_DOUBT = """
import itertools, random
import numpy as np
import lanewise as lw
log, counter, sentinel = [], itertools.count(), object()

vectorized = np.frompyfunc(abs, 1, 1)

def plain():
    pass

def late():
    import math
    return math.floor(0.5)

@lw.kernel
def probe(y):
"""


@pytest.fixture
def traced(fake, builds, monkeypatch):
    """The names of the kernels that are traced, from an empty cache."""
    names = []
    trace_kernel = specializations.trace_kernel

    def trace_and_note(body, function, *args):
        names.append(function.name)
        return trace_kernel(body, function, *args)

    monkeypatch.setattr(specializations, "trace_kernel", trace_and_note)
    monkeypatch.setattr(traces, "IMPORTED_AT", float("inf"))  # a developer may be editing while the tests run
    monkeypatch.setattr(traces, "_source_digest", lambda: "this release")
    return names


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(text):
        (path := tmp_path / "authored.py").write_text(text)
        spec = importlib.util.spec_from_file_location("authored", path)
        monkeypatch.setitem(sys.modules, "authored", module := importlib.util.module_from_spec(spec))
        spec.loader.exec_module(module)
        return module

    return load


def result_of(module, *args, dtype=torch.int32, block=1):
    module.probe[1, block](y := torch.zeros(block, dtype=dtype), *args)
    return y[0].item()


def test_a_second_process_traces_nothing_and_still_has_its_guard(traced, builds, load):
    second = load(MODULE)
    assert result_of(load(MODULE)) == result_of(second) == UNEDITED
    assert (traced, len(builds)) == (["probe"], 1)
    second.SCALE = 3
    assert result_of(second) == UNEDITED + 1
    second.SCALE = 2
    second.Local = lw.f64
    assert result_of(second) == UNEDITED + 32


@pytest.mark.parametrize(
    ("old", "new", "change"),
    [
        ("SCALE = 2", "SCALE = 3", 1),
        ("[1, 2]", "[1, 4]", 2),
        ('"a": [1]', '"a": [4]', 3),
        ("Layout(4, 1)", "Layout(4, 5)", 4),
        ("math.floor", "math.ceil", 1),
        ("Narrow = lw.f32", "Narrow = lw.f64", 32),
        ("Local = lw.f32", "Local = lw.f64", 32),
        ("local: Local =", "local: lw.f64=", 32),
        ("shift=0", "shift=5", 5),
        ("A = 1", "A = 7", 6),
        ("first * 2", "first * 9", 7),
        ("Pair(1)", "Pair(2)", 2),
        ("int = 1", "int = 9", 8),
        ("a + b, 1", "a + b, 4", 3),
        ("a + b, 1", "a - b, 1", -2),
        ("default=1", "default=3", 2),
        ("__tile__ = 0", "__tile__ = 3", 3),
        ("make(0)", "make(4)", 4),
    ],
)
def test_no_edit_finds_the_old_code(traced, load, old, new, change):
    assert result_of(load(MODULE)) == UNEDITED
    assert result_of(load(MODULE.replace(old, new))) == UNEDITED + change
    assert result_of(load(MODULE.replace(old, new))) == UNEDITED + change and len(traced) == 2


def test_the_launch_and_the_release_are_in_the_key(traced, load, fake, monkeypatch):
    result_of(load(MODULE))
    result_of(load(MODULE), dtype=torch.int64)
    result_of(load(MODULE), block=2)
    result_of(load(MODULE.replace("@lw.kernel", "@lw.kernel(min_blocks=2)")))
    monkeypatch.setattr(traces, "_source_digest", lambda: "the next release")
    result_of(load(MODULE))
    assert len(traced) == 5


@pytest.mark.parametrize(
    "statement",
    [
        "log.append(1)",
        "next(counter)",
        "y[0] = late()",
        "lw.device(plain)()",
        "y[0] = vectorized(1)",
        "y[0] = sentinel is None",
        "y[0] = int(random.random())",
    ],
)
def test_a_kernel_in_doubt_is_traced_by_each_process(traced, load, statement):
    text = f"{IN_DOUBT}    {statement}\n    y[0] = 1\n"
    assert result_of(load(text)) == result_of(load(text)) == 1 and len(traced) == 2


def test_nothing_is_kept_once_our_own_files_have_been_edited(traced, load, monkeypatch):
    monkeypatch.setattr(traces, "IMPORTED_AT", 0.0)
    assert result_of(load(MODULE)) == result_of(load(MODULE)) and len(traced) == 2


def test_a_patched_setting_of_an_operator_is_in_the_key(monkeypatch):
    from lanewise.ops.gemm import hopper, split_k

    before = traces.library_settings(hopper.gemm_hopper._function)
    monkeypatch.setattr(split_k, "_TILE", (8, 128))
    assert traces.library_settings(hopper.gemm_hopper._function) != before


@pytest.mark.parametrize("suffix", ["trace", "kernel"])
def test_a_damaged_entry_is_traced_again(traced, load, suffix):
    result_of(load(MODULE))
    for path in cache.directory().glob(f"*.{suffix}"):
        path.write_bytes(path.read_bytes()[:-1])
    assert result_of(load(MODULE)) == result_of(load(MODULE)) == UNEDITED and len(traced) == 2


def test_what_needs_the_ir_traces_it(traced, load):
    result_of(load(MODULE))
    result_of(module := load(MODULE))
    with lw.simulate():
        assert result_of(module) == UNEDITED
    assert "store" in module.probe[1, 1].compile(torch.zeros(1, dtype=torch.int32)).ir and len(traced) == 2


def test_a_restored_kernel_warns_and_refuses_as_a_traced_one(traced, load):
    text = (
        "import lanewise as lw\n@lw.kernel(max_registers=24)\ndef probe(y):\n"
        "    held = y.tile(64, lw.thread_idx.x).load()\n    lw.block.sync()\n    y.tile(64, 0).store(held[::-1])\n"
    )
    for _ in range(2):
        with pytest.warns(lw.PerformanceWarning, match="probe spills"):
            (module := load(text)).probe[1, 1](torch.zeros(64))
    frozen = lw.operator(lambda y: module.probe[1, 1](lw.Array(y._source, y.address, y.dtype, (64,), (1,), 0, False)))
    with pytest.raises(ValueError, match="writes to y, which is read-only"):
        frozen(torch.zeros(64))
    assert len(traced) == 1


WARMED = """
import sys
import torch
import lanewise as lw
from lanewise import ops
from lanewise.runtime import kernel, specializations
from lanewise.runtime.launch import arguments
from lanewise.runtime.watchers.dry_run import DryRun

sys.modules["lanewise.runtime.kernel"]._purpose = lambda device: specializations.Purpose.LAUNCH
del specializations.trace_kernel
weight = torch.empty(256, 128, dtype=torch.bfloat16).T
launches = [DryRun(lambda: ops.matmul(torch.empty(m, 128, dtype=torch.bfloat16), weight)).launches for m in (1, 20, 77)]
print(*{type(pending.specialization).__name__ for each in launches for pending in each})
"""


def test_an_operator_that_the_command_warmed_is_not_traced_by_a_real_process(run_script, builds):
    command = "cache warm-operator matmul a=bf16[M,128] b=bf16[256,128].T --size M=1:100 --target sm_90a"
    assert "sm_90a with 132 SMs" in run_script("from lanewise.cli import main; main()", *command.split())
    assert run_script(WARMED) == "Restored\n"


class Terminal(io.StringIO):
    def __init__(self):
        super().__init__()
        self.was_written = threading.Event()

    def isatty(self):
        return True

    def write(self, text):
        self.was_written.set()
        return super().write(text)


def test_a_long_wait_on_a_terminal_names_the_kernel_and_is_cleared(builds, scale, monkeypatch):
    build = cache.build
    monkeypatch.setattr(sys, "stderr", terminal := Terminal())
    monkeypatch.setattr(notice, "_notice", notice._Notice())
    monkeypatch.setattr(notice, "QUIET_SECONDS", 1000)
    scale[1, 32].compile(np.zeros(1), np.zeros(1), 1.0)
    assert not terminal.getvalue()
    monkeypatch.setattr(notice, "_notice", notice._Notice())
    monkeypatch.setattr(notice, "QUIET_SECONDS", 0)
    monkeypatch.setattr(cache, "build", lambda *args: terminal.was_written.wait(60) and build(*args))
    scale[1, 64].compile(np.zeros(1), np.zeros(1), 1.0)
    assert terminal.getvalue().startswith("\x1b[Klanewise: compiling scale\r")
    assert terminal.getvalue().endswith("\x1b[K\r")
