import json
import os
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from lanewise import ops
from lanewise.cli import app


def lanewise(*arguments, **environment):
    command = [sys.executable, "-m", "lanewise.cli", *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | {"COLUMNS": "300"} | environment)


def test_demo_says_why_it_simulates():
    done = lanewise("demo", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 0
    assert "in the simulator, because" in done.stdout and "registers" in done.stdout and "correct" in done.stdout


@pytest.mark.gpu
def test_demo_uses_the_gpu():
    done = lanewise("demo")
    assert done.returncode == 0
    assert "on the GPU" in done.stdout and "correct" in done.stdout


def test_demo_fails_on_a_wrong_result(monkeypatch):
    monkeypatch.setattr(ops, "rms_norm", lambda *args, **kwargs: None)
    done = CliRunner().invoke(app, ["demo"])
    assert done.exit_code == 1 and "WRONG" in done.stdout


def test_doctor_reports_what_is_there_and_what_is_not(tmp_path):
    folder = tmp_path / "[bold]cache"
    lanewise("demo", LANEWISE_CACHE_DIR=str(folder), CUDA_VISIBLE_DEVICES="")
    done = lanewise("doctor", LANEWISE_CACHE_DIR=str(folder), CUDA_VISIBLE_DEVICES="")
    rows = {line.split()[0]: line for line in done.stdout.splitlines()}
    assert done.returncode == 0
    assert "sm_120" in rows["NVRTC"] and "missing" in rows["GPUs"] and f"{folder}: 1 kernels" in rows["Cache"]


def test_bench_without_a_gpu_says_so_in_one_line():
    done = lanewise("bench", "rms-norm", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1
    assert "driver" in done.stderr and len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("flag", ["--M=0", "--N=-1", "--dtype=f64", "--eps=-1", "--eps=nan", "--iterations=0"])
@pytest.mark.parametrize("command", ["rms-norm", "layer-norm"])
def test_bench_refuses_bad_flags(command, flag):
    assert CliRunner().invoke(app, ["bench", command, flag]).exit_code == 2


@pytest.mark.parametrize("flag", ["--N=24", "--K=24", "--bias-relu", "--row-major-b"])
def test_bench_refuses_an_fp8_gemm_that_has_no_peer(flag):
    assert CliRunner().invoke(app, ["bench", "matmul", "--dtype=e4m3", flag]).exit_code == 2


def without_torch(*arguments):
    program = "import sys; sys.modules['torch'] = None; from lanewise.cli import main; main()"
    return subprocess.run([sys.executable, "-c", program, *arguments], capture_output=True, text=True)


def test_help_does_not_import_torch():
    done = without_torch("--help")
    assert done.returncode == 0 and "bench" in done.stdout


def test_bench_without_torch_says_what_is_missing_in_one_line():
    done = without_torch("bench", "layer-norm")
    assert done.returncode == 1 and done.stderr.startswith("lanewise: ") and len(done.stderr.splitlines()) == 1


@pytest.mark.gpu
def test_bench_prints_json_and_checks_first():
    flags = ["bench", "rms-norm", "--M=512", "--N=770", "--dtype=f16", "--no-weight", "--eps=1e-5", "--iterations=2"]
    document = json.loads(CliRunner().invoke(app, [*flags, "--warmup=1", "--json"], catch_exceptions=False).stdout)
    assert (document["format"], document["version"], document["settings"]["weight"]) == ("lanewise-bench", 1, False)
    rows = {row["contender"]: row for row in document["results"]}
    assert {"lanewise", "F.rms_norm", "copy"} <= set(rows) and 0 < rows["lanewise"]["error"] < 1e-3
    refused = CliRunner().invoke(app, [*flags, "--tolerance=1e-9"])
    assert refused.exit_code == 1 and "GB/s" not in refused.stdout


def test_the_overheads_that_need_no_gpu():
    done = lanewise("bench", "overheads", "--json", CUDA_VISIBLE_DEVICES="")
    measures = [row["measure"] for row in json.loads(done.stdout)["results"]]
    assert measures[-2:] == ["simulate 640 rows: time", "simulate 640 rows: peak memory"]
