import importlib.util
import json
import os
import re
import runpy
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import lanewise as lw
from lanewise import nv
from lanewise.codegen import nvrtc
from lanewise.runtime.tools.export import fatbin_library


@pytest.fixture(autouse=True, scope="module")
def _needs_nvfatbin():
    try:
        fatbin_library()
    except lw.UnavailableError as error:
        pytest.skip(str(error))


@lw.kernel
def scale(x, y, factor, shift: lw.i64 = 0):
    i, j = lw.block_idx.x, lw.thread_idx.x
    y[i, j] = lw.small_to_f32(x[i, j]) * factor + lw.f32(shift)


@lw.kernel
def store(out):
    nv.griddepcontrol_wait()
    stage = lw.shared(lw.f16, (1, 8 if lw.target_of(out).name == "sm_90a" else 16, 64), swizzle=128)
    lw.copy(stage.tile((1, 8, 64), (0, 0, 0)), out.box(0, 0, 0))


X, Y = np.zeros((2, 8), np.int32), np.zeros((2, 7), np.float32)
ARGUMENTS = X, Y, 2.0
PROGRAM = """
#include <stdio.h>
{includes}
extern int fake_image;
extern const char* fake_parameters;
static char fatbin[1 << 20];
#define SAY(call) puts((call).message)
int main(void) {{
  size_t bytes = fread(fatbin, 1, sizeof fatbin, stdin);
  {body}
  return 0;
}}
"""


def run_c(exported, body, language="c"):
    """The lines that a program prints, with the fatbin as its input and a fake driver."""
    wheels = importlib.util.find_spec("nvidia")
    roots = [path for root in wheels.submodule_search_locations for path in Path(root).iterdir()] if wheels else []
    include = next((r / "include" for r in [*roots, Path("/usr/local/cuda")] if (r / "include/cuda.h").exists()), None)
    compiler = shutil.which("cc" if language == "c" else "c++")
    if not (include and compiler):
        pytest.skip("it needs a C compiler and cuda.h")
    folder = exported.header.parent
    (folder / "main.c").write_text(PROGRAM.format(includes=f'#include "{exported.header.name}"\n' * 2, body=body))
    flags = ["-x", language, f"-std={language}{99 if language == 'c' else 11}", "-isystem", include]
    strict = ["-Wall", "-Wextra", "-Wno-unused-parameter", "-pedantic", "-Werror"]
    fake = Path(__file__).with_name("fake_libcuda.c")
    subprocess.run([compiler, *flags, *strict, "main.c", fake, "-o", "main"], cwd=folder, check=True)
    done = subprocess.run([folder / "main"], input=exported.fatbin.read_bytes(), capture_output=True, check=True)
    return done.stdout.decode().splitlines()


def test_each_target_has_its_own_image_and_sm_86_its_own_conversions(tmp_path):
    if not nvrtc.find_disassembler():
        pytest.skip("it needs nvdisasm")
    exported = lw.export(scale[2, 7], ARGUMENTS, to=tmp_path)
    assert set(exported.targets) >= {"sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100a", "sm_120"}
    images = [b"\x7fELF" + rest for rest in exported.fatbin.read_bytes().split(b"\x7fELF")[1:]]
    assert len(images) == len(exported.targets)
    older, newer = map(nvrtc.disassemble, images[1:3])
    assert re.search(r"\.target\s+sm_80|EF_CUDA_SM80", older) and re.search(r"\.target\s+sm_86|EF_CUDA_SM86", newer)
    assert "I2FP.F32.S32" in newer and "12582912" not in newer
    assert "I2FP" not in older and "12582912" in older  # 1.5 × 2^23, of the arithmetic form
    for name in ("sm_80", "sm_86"):  # the one source file holds both
        again = nvrtc.build(exported.source.read_text(), scale[2, 7].compile(*ARGUMENTS, target=name).target)
        assert ("cvt.rn.f32.s32" in again.ptx) == (name == "sm_86")
    manifest = json.loads(exported.manifest.read_text())
    assert (manifest["format"], manifest["version"], *manifest["targets"]) == ("lanewise-export", 1, *exported.targets)


REFUSALS = {
    "x.data += 4": "x.data must be a multiple of 16",
    "x.data = 0": "x.data is null",
    "x.shape[1] = 7": "x.shape[1] must be a multiple of 4",
    "x.strides[0] = 13": "x.strides[0] must be a multiple of 4",
    "y.strides[1] = 2": "y.strides[1] must be 1",
    "y.shape[0] = -1": "y must have no negative extent",
    "y.strides[0] = -1500000000": "y must have no negative extent, and its extents, strides, size and span must be",
    "y.strides[0] = 0; y.shape[0] = 1 << 30": "y must have no negative extent, and its extents, strides, size",
    "y.strides[0] = INT64_MIN": "y must have no negative extent",
    "grid.y = 65536": "grid.y must be from 0 to 65535",
    "grid.x = -1": "grid.x must be from 0 to",
    "grid.x = 0; x.data = 0; x.shape[0] = 0": "no error",  # and no launch
}


def test_the_launcher_passes_other_sizes_and_refuses_another_specialisation(tmp_path):
    attempt = """{{ lanewise_i32_2d x = {{1024, {{3, 12}}, {{16, 1}}}};
        lanewise_f32_2d y = {{2048, {{3, 5}}, {{-9, 1}}}};
        lanewise_grid grid = {{3, 1, 1}}; {}; SAY(scale_launch(&m, grid, (CUstream)7, x, y, 0.5f, 1ll << 40)); }}"""
    body = f"""scale_module m; fake_parameters = "qqfqiiiiii";
        fatbin[bytes / 2]++; SAY(scale_load(&m, fatbin, bytes)); fatbin[bytes / 2]--; {attempt.format("")}
        fake_image = 0; SAY(scale_load(&m, fatbin, bytes));
        fake_image = 86; SAY(scale_load(&m, fatbin, bytes));
        {"".join(map(attempt.format, ["", *REFUSALS]))}
        SAY(scale_unload(&m)); SAY(scale_unload(&m));"""
    lines = run_c(lw.export(scale[2, 7], ARGUMENTS, to=tmp_path, targets="sm_86"), body)
    expected = [
        "the fatbin is damaged",
        "the module is not loaded",
        "the fatbin is for sm_86 alone",
        *("function scale_kernel", "allow 0 shared bytes", "no error"),
        f"launch 3x1x1 of 7x1x1 shared=0 stream=7 pdl=0: 1024 2048 0.5 {2**40} 3 12 16 3 5 -9",
        "no error",
        *REFUSALS.values(),
        *("no error", "the module is not loaded"),
    ]
    assert [line[: len(start)] for line, start in zip(lines, expected, strict=True)] == expected


def test_the_launcher_builds_tensor_maps_and_gives_each_image_its_shared_memory(tmp_path):
    out = lw.TensorMap(np.zeros((2, 8, 64), np.float16), (1, 8, 64), swizzle=128)
    exported = lw.export(store.configure(16, 1, cluster=16, pdl=True), (out,), to=tmp_path)
    assert exported.targets == ("sm_90a", "sm_100a", "sm_103a") and "limit of 8" in exported.skipped["sm_120"]
    attempt = """{{ lanewise_f16_3d out = {{4096, {{1, 20, 72}}, {{3, 80, 1}}}}; lanewise_grid grid = {{32, 1, 1}};
        {}; SAY(store_launch(&m, grid, NULL, out)); }}"""
    changes = "", "out.shape[2] = 70", "out.shape[0] = 2", "out.shape[1] = 0", "grid.x = 8"
    body = f"""store_module m; fake_parameters = "miii"; store_load(&m, fatbin, bytes);
        fake_image = 100; store_load(&m, fatbin, bytes); {"".join(map(attempt.format, changes))}"""
    assert run_c(exported, body) == [
        *("function store_kernel", "allow 1024 shared bytes", "allow large clusters 1"),
        *("function store_kernel", "allow 2048 shared bytes", "allow large clusters 1"),
        "encode f16=1 swizzle128=1 l2_128=1 interleave=0 fill=0 [72 0 64 1] [20 160 8 1] [1 32 1 1]",
        "launch 32x1x1 of 1x1x1 shared=2048 stream=0 pdl=1: map@4096 1 20 72",
        "no error",
        "out.shape[2] must be a multiple of 8",
        f"out.strides[0] must be a multiple of 8, from 0 to below {2**39}",
        f"out.shape[1] must be from 1 to {2**31 - 2**24 - 1}",
        "grid.x must be a multiple of 16",
    ]


@pytest.mark.skipif(os.name == "nt", reason="its paths cannot hold quotes")
def test_names_stay_text_and_huge_arrays_have_wide_sizes(tmp_path):
    (folder := tmp_path / 'a "b" \\ é*/').mkdir()
    (script := folder / "k.py").write_text(
        "import lanewise as lw\n@lw.kernel\ndef größe(int, 值, 数, grid, NULL: lw.Const):\n"
        "    值[0] = int + 数[()] + grid\n",
        "utf-8",
    )
    huge = np.lib.stride_tricks.as_strided(np.zeros(1, np.float32), (2**32,), (0,))
    launch = runpy.run_path(str(script))["größe"][1, 1]
    arguments = 1.0, huge, np.zeros((), np.float32), 1.0
    exported = lw.export(launch, arguments, {"NULL": '*/ "\n'}, to=folder, targets=["sm_90"])
    name = "gru00f6u00dfe"
    body = f"""{name}_module m; fake_parameters = "fqqfqq"; {name}_load(&m, fatbin, bytes);
        lanewise_f32_1d v = {{16, {{1ll << 33}}, {{4}}}}; lanewise_f32_0d s = {{32}}; lanewise_grid grid = {{1, 1, 1}};
        {name}_launch(&m, grid, NULL, 1, v, s, 2); s.data = 0; SAY({name}_launch(&m, grid, NULL, 1, v, s, 2));"""
    *_, launched, refusal = run_c(exported, body, "c++")
    assert launched.endswith(f": 1 16 32 2 {2**33} 4") and refusal == "数.data is null"
    assert json.loads(exported.manifest.read_text())["kernel"] == "größe"


@pytest.mark.parametrize("language", ["c", "c++"])
def test_names_that_c_or_the_header_already_use(tmp_path, language):
    @lw.kernel
    def union(module, stream, sizes, parameters, config, register, template, CUDA_SUCCESS, _Bool, __LINE__):
        module[0] = stream + sizes + parameters + config + register + template + CUDA_SUCCESS + _Bool + __LINE__

    exported = lw.export(union[1, 1], (np.zeros(1, np.int32), *range(9)), to=tmp_path, targets="sm_86")
    body = """union_module m; fake_image = 86; fake_parameters = "qiiiiiiiiii"; union_load(&m, fatbin, bytes);
        lanewise_i32_1d y = {16, {3}, {1}}; lanewise_grid grid = {1, 1, 1};
        union_launch(&m, grid, NULL, y, 11, 12, 13, 14, 15, 16, 17, 18, 19);"""
    assert run_c(exported, body, language)[-1].endswith(": 16 11 12 13 14 15 16 17 18 19 3")


def test_a_wait_limit_adds_no_parameter(tmp_path):
    @lw.kernel(wait_limit=1)
    def waits():
        barrier = lw.Barrier(1)
        barrier.wait(1)

    assert "keep_waiting" in waits[1, 1].compile(target="sm_90a").source
    assert "waits_kernel() {" in lw.export(waits[1, 1], to=tmp_path, targets="sm_90a").source.read_text()


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.parametrize("is_new", [True, False])
def test_a_failure_at_any_step_leaves_everything_as_it_was(tmp_path, monkeypatch, is_new):
    folder, replace = tmp_path / "a" / "b", os.replace
    scale[2, 8].compile(*ARGUMENTS, target="sm_86")
    if not is_new:
        lw.export(scale[2, 7], ARGUMENTS, to=folder, targets="sm_86")
    before = contents(tmp_path)
    for step in range(4 if is_new else 8):
        turns = iter(range(100))

        def failing(*paths):
            if next(turns) == step:
                raise OSError("the disk is full")
            replace(*paths)

        with monkeypatch.context() as patch, pytest.raises(OSError, match="the disk is full"):
            patch.setattr(os, "replace", failing)
            lw.export(scale[2, 8], ARGUMENTS, to=folder, targets="sm_86")
        assert contents(tmp_path) == before
    exported = lw.export(scale[2, 8], ARGUMENTS, to=folder, targets="sm_86")
    assert set(folder.iterdir()) == {exported.header, exported.fatbin, exported.source, exported.manifest}
    assert "blockDimX = 8" in exported.header.read_text()


def test_bad_requests_write_nothing(tmp_path):
    (own := tmp_path / "mine_kernel.cu").write_text("// by hand")
    for launch, options, error, message in [
        (scale, {}, TypeError, "grid and block"),
        (scale[2, 7], {"name": "../up"}, ValueError, "name must be"),
        (scale[2, 7], {"name": "mine"}, FileExistsError, "not from an earlier export"),
        (scale[2, 7], {"targets": []}, ValueError, "one or more"),
        (scale[2, 7], {"targets": ["gfx942"]}, ValueError, "NVIDIA's"),
        (scale.configure(2, 7, cluster=2), {"targets": ["sm_90a", "sm_86"]}, ValueError, "limit of 1 on sm_86"),
    ]:
        with pytest.raises(error, match=message):
            lw.export(launch, ARGUMENTS, to=tmp_path, **options)
    with pytest.raises(lw.CompileError, match="small_to_f32 takes i32"):
        lw.export(scale[2, 7], (Y, Y, 2.0), to=tmp_path)
    assert contents(tmp_path) == {own: b"// by hand"}


def test_a_structs_fields_are_parameters_of_the_launcher(tmp_path):
    class Scaled(NamedTuple):
        x: lw.Tensor
        factor: float
        power: lw.Const

    @lw.kernel
    def packed(source: Scaled, results):
        results[0][lw.thread_idx.x] = source.x[lw.thread_idx.x] ** source.power * source.factor

    row = np.zeros(8, np.float32)
    exported = lw.export(packed[1, 8], (Scaled(row, 2.0, 3), (row,)), to=tmp_path, targets="sm_86")
    manifest = json.loads(exported.manifest.read_text())
    assert manifest["parameters"] == ["source.x", "source.factor", "results[0]"]
    assert manifest["constants"] == {"source.power": "3"}
    body = """packed_module m; fake_parameters = "qfqii"; fake_image = 86; packed_load(&m, fatbin, bytes);
        lanewise_f32_1d x = {1024, {8}, {1}}, y = {2048, {12}, {1}}; lanewise_grid grid = {1, 1, 1};
        packed_launch(&m, grid, (CUstream)7, x, 0.5f, y);
        x.strides[0] = 2; SAY(packed_launch(&m, grid, (CUstream)7, x, 0.5f, y));"""
    *_, launched, refused = run_c(exported, body)
    assert launched.endswith(": 1024 0.5 2048 8 12")
    assert refused == "source.x.strides[0] must be 1"


@pytest.mark.parametrize(("cluster", "pdl", "most"), [(1, False, 132 * 8), (2, True, 120 * 8)])
def test_a_cooperative_launch_and_its_largest_grid(tmp_path, cluster, pdl, most):
    @lw.kernel
    def meet():
        lw.grid.sync()

    with pytest.raises(ValueError, match="cooperative=True"):
        lw.export(meet[2, 256], to=tmp_path, targets="sm_90a")
    launch = meet.configure(2, 256, cluster=cluster, pdl=pdl, cooperative=True)
    exported = lw.export(launch, to=tmp_path, targets="sm_90a")
    body = """meet_module module; lanewise_grid grid = {0, 1, 1};
        meet_load(&module, fatbin, bytes); meet_resident_blocks(&module, &grid.x); meet_launch(&module, grid, 0);"""
    assert run_c(exported, body)[-1] == f"cooperative launch {most}x1x1 of 256x1x1 shared=0 stream=0 pdl={pdl:d}:"
    assert json.loads(exported.manifest.read_text())["cooperative"] is True
