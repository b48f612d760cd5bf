"""`lanewise show`, `export` and `cache`."""

import importlib.util
import os
import re
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

import lanewise as lw
from lanewise import ops
from lanewise.cli import app
from lanewise.codegen import nvrtc
from lanewise.ir.targets import TARGETS
from lanewise.runtime.compilation import cache
from lanewise.runtime.compilation.compiled import Specialization
from lanewise.runtime.tools.export import fatbin_library
from lanewise.runtime.watchers.dry_run import DryRun

SCRIPT = """\
import numpy as np
import lanewise as lw

GAIN = 3

@lw.kernel
def widen(x, y):
    value = lw.small_to_f32(x[lw.thread_idx.x])
    if value > 0:
        y[lw.thread_idx.x] = value * GAIN

@lw.kernel
def clear(y):
    y[lw.thread_idx.x] = 0

x, y = np.ones(32, np.int32), np.zeros(32, np.float32)
widen[1, 32](x, y)
assert y[0] == 3
widen[1, 32](x, y)
"""
CONVERTS, STORES = (
    "kernels.py:8  value = lw.small_to_f32(x[lw.thread_idx.x])",
    "kernels.py:10  y[lw.thread_idx.x] = value * GAIN",
)
needs_disassembler = pytest.mark.skipif(not nvrtc.find_disassembler(), reason="it needs nvdisasm")


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripts") / ("é" if os.name == "nt" else 'a "b" \\ é')
    folder.mkdir()

    def write(text=SCRIPT, name="kernels.py"):
        (folder / name).write_text(text)
        return folder / name

    return write


def lanewise(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def under(output, heading):
    return "".join(re.findall(rf"(?m)^{re.escape(heading)}\n((?:  .*\n)+)", output))


@pytest.mark.parametrize(
    ("stage", "conversion", "store"),
    [
        ("ir", "cast", "store"),
        ("cpp", "f32 value_1", "y_1"),
        ("ptx", "cvt.rn.f32.s32", "st.global"),
        pytest.param("machine", "I2FP", "STG", marks=needs_disassembler),
    ],
)
def test_each_stage_is_shown_under_its_python_lines(script, stage, conversion, store):
    output = lanewise("show", script(), "--as", stage)
    assert len(re.findall("(?m)^widen for sm_90a: 32 threads", output)) == 1
    assert conversion in under(output, CONVERTS) and conversion not in under(output, STORES)
    assert store in under(output, STORES) and store not in under(output, CONVERTS)


@needs_disassembler
def test_two_targets_are_compared_by_line_and_in_a_histogram(script):
    output = lanewise("show", script(), "--target", "sm_80", "--against", "sm_86")
    assert re.search(r"- .*1 FADD.*\n  \+ .*1 I2FP", under(output, CONVERTS))
    assert re.search(r"\n +0 +1  I2FP\n", output) and re.search(r"\n +1 +1  STG\n", output)
    totals = re.findall(r"\d+ registers, 0 bytes spilled, (\d+) instructions", output)
    assert list(map(int, totals)) == np.array(re.findall(r"(?m)^ +(\d+) +(\d+)  \w+$", output), int).sum(0).tolist()
    assert "+++ sm_86" in lanewise("show", script(), "--as", "cpp", "--target", "sm_80", "--against", "sm_86")


def test_each_statement_of_inline_ptx_is_counted(script):
    text = SCRIPT.replace("import lanewise as lw", "import lanewise as lw\nfrom lanewise import nv")
    text = text.replace("    if value > 0:", "    print(value)\n    if nv.elect_sync():").replace("assert", "#")
    output = lanewise("show", script(text, "inline.py"), "--as", "ptx", "--summary")
    counts = {opcode: int(n) for n, opcode in re.findall(r"(?m)^ +(\d+)  (\S+)$", output)}
    assert counts["elect.sync"] == counts["call.uni"] == 1
    assert {opcode for opcode in counts if "." not in opcode} == {"bra", "ret"}


@pytest.mark.skipif(not importlib.util.find_spec("ziglang"), reason="it needs AMD's compiler")
def test_amd_code_is_shown_too(script):
    assert re.search(r"\n +1  global_store_dword\n", lanewise("show", script(), "--target", "gfx942"))
    assert "has no PTX" in lanewise("show", script(), "--target", "gfx942", "--as", "ptx", status=1)


def test_a_script_that_gives_nothing_to_show_is_an_error(script):
    assert "launched no kernel" in lanewise("show", script("", "empty.py"), status=1)
    assert "it raised KeyError" in lanewise("show", script(SCRIPT + "{}[0]", "raises.py"), status=1)
    assert "it launched widen" in lanewise("show", script(), "--kernel", "clear", status=1)
    changed = script(SCRIPT + "GAIN = 4", "changed.py")
    assert "changed after its launch" in lanewise("show", changed, "--as", "ir", "--against", "sm_80", status=1)


def test_export_takes_the_one_kernel_that_is_meant(script, tmp_path):
    try:
        fatbin_library()
    except lw.UnavailableError as error:
        pytest.skip(str(error))
    options = "--to", tmp_path, "--target", "sm_90a"
    several = script(SCRIPT + "clear[1, 32](y)\nclear[1, 16](y)", "several.py")
    assert "widen, clear; choose one" in lanewise("export", several, *options, status=1)
    assert "2 specialisations" in lanewise("export", several, *options, "--kernel", "clear", status=1)
    assert "changed after its launch" in lanewise("export", script(SCRIPT + "GAIN = 4", "late.py"), *options, status=1)
    assert not any(tmp_path.iterdir())
    assert "widen for sm_90a" in lanewise("export", several, *options, "--kernel", "widen", "--name", "class")
    assert sorted(path.name for path in tmp_path.iterdir()) == [
        f"class_kernel.{x}" for x in ("cu", "fatbin", "h", "json")
    ]


SERVER = """\
import numpy as np
from lanewise import ops

x = np.empty((1 << 16, 256), np.float16)
ops.rms_norm(ops.rms_norm(x), np.empty(256, np.float16))
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("LANEWISE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("LANEWISE_TUNING_DIR", raising=False)
    return tmp_path / "cache"


def test_a_warm_cache_needs_no_compiler_and_clearing_spares_what_is_not_a_kernel(script, folder, monkeypatch):
    output = lanewise("cache", "warm", script(SERVER, "server.py"), "--target", "sm_86", "--sm-count", 82)
    assert "sm_86 with 82 SMs: 2 kernels" in output
    monkeypatch.setattr(nvrtc, "build", None)
    with lw.simulate(replace(TARGETS["sm_86"], sm_count=82)):
        (pending,) = DryRun(lambda: ops.rms_norm(np.empty((1 << 16, 256), np.float16))).launches
    assert Specialization(pending.specialization.function, bool).build().binary  # as a new process would make it

    (folder / "tuning").mkdir()
    tuned, *others = folder / "tuning" / f"{'0' * 32}.v1.json", folder / "tuning" / "notes.json", folder / "notes"
    for path in (tuned, *others):
        path.write_text("{}")
    assert re.match(r"2 kernels in .*\n1 tuning result in", lanewise("cache"))
    assert lanewise("cache", "clear") == "Removed 2 kernels and kept 1 tuning result.\n"
    assert tuned.exists() and not cache.entries()
    lanewise("cache", "clear", "--tuning")
    assert not tuned.exists() and all(path.exists() for path in others)


def test_warming_fails_if_nothing_can_be_kept(script, folder, monkeypatch):
    command = "cache", "warm", script(SCRIPT.replace("assert", "#"), "quiet.py"), "--target", "sm_80"
    folder.write_text("a file is in the way")
    assert "1 kernel could not be kept" in lanewise(*command, status=1)
    monkeypatch.setenv("LANEWISE_CACHE_BYTES", "0")
    assert "turned off" in lanewise(*command, status=1)


def test_an_operator_is_warmed_for_each_combination_of_sizes(folder):
    command = "rms_norm x=f16[M,N] weight=f16[N] eps=1e-5 --size M=2:9 --size N=64:512:448 --target sm_86"
    assert "sm_86 with 84 SMs: 2 kernels" in lanewise("cache", "warm-operator", *command.split())
    assert lanewise("cache").startswith("2 kernels")


@pytest.mark.parametrize(
    ("command", "problem"),
    [
        ("softmax x=f16[4]", "softmax is not in lanewise.ops"),
        ("nowhere:f x=f16[4]", "nowhere:f cannot be imported"),
        ("rms_norm f16[4]", "an argument is NAME=VALUE"),
        ("rms_norm x=half[4]", "half is not a type"),
        ("rms_norm x=f16[M]", "add --size M=FIRST:LAST"),
        ("rms_norm x=f16[M] --size M=9:1", "FIRST at most LAST"),
        ("rms_norm x=f16[4", "is neither an array"),
        ("rms_norm x=f16[4] gamma=f16[4]", "unexpected keyword argument 'gamma'"),
        ("rms_norm x=f16[4] weight=f16[5]", "weight must have shape"),
        ("rms_norm x=i32[4]", "x must be f16"),
    ],
)
def test_warming_an_operator_names_what_is_wrong_and_writes_nothing(folder, command, problem):
    assert problem in lanewise("cache", "warm-operator", *command.split(), "--target", "sm_86", status=1)
    assert not folder.exists()
