import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from lanewise.cli import app

SCRIPT = """\
import sys
import numpy as np
import lanewise as lw

@lw.kernel
def turn(x, y, SYNCS: lw.Const):
    tile, t = lw.shared(lw.f32, (32, 32)), lw.lane_idx
    tile[lw.warp_idx, t] = x[t, lw.warp_idx]
    if SYNCS:
        lw.sync_threads()
    if t < 16:
        y[lw.warp_idx, t] = tile[t, lw.warp_idx]

def launch(syncs):
    turn[1, 1024](np.ones((32, 32), np.float32), np.zeros((32, 32), np.float32), syncs)

if __name__ == "__main__":
    print("arguments", sys.argv[1:])
    {}
"""


@pytest.fixture
def check(tmp_path):
    def run(main, *arguments):
        path = tmp_path / "[bold]my script.py"
        path.write_text(SCRIPT.format(main))
        return CliRunner().invoke(app, ["check", str(path), *arguments])

    return run


def test_a_clean_script_gets_its_arguments_and_passes(check):
    done = check("launch(True); launch(True); sys.exit(0)", "--target", "sm_80", "--", "--size", "3")
    assert done.exit_code == 0
    assert done.stdout == "arguments ['--size', '3']\nNo findings in 2 launches of 1 kernel, simulated as sm_80.\n"


def test_a_fault_is_reported_once_and_the_script_goes_on(check):
    done = check("launch(False); launch(False); print('the end')")
    assert done.exit_code == 1
    assert done.stdout.count("race in turn") == 1 and "in 2 launches\n" in done.stdout and "the end" in done.stdout
    assert "[bold]my script.py:8\n    tile[lw.warp_idx, t] = x[t, lw.warp_idx]" in done.stdout
    assert "fix: put lw.sync_threads()" in done.stdout and "1 finding in 2 launches" in done.stdout


def test_json_is_all_of_standard_output(check):
    done = check("launch(False)", "--json", "--costs")
    report = json.loads(done.stdout)
    assert (report["format"], report["version"]) == ("lanewise-check", 1)
    (finding,) = report["findings"]
    assert (done.exit_code, report["launches"], report["error"]) == (1, {"turn": 1}, None)
    assert (finding["kind"], [place["line"] for place in finding["lines"]]) == ("race", [8, 12])
    conflicts = next(cost for cost in report["costs"] if cost["kind"] == "shared-load")
    assert [conflicts[key] for key in ("line", "requests", "used", "needed")] == [12, 32, 512, 32]


def test_costs_are_listed_by_line_and_fail_nothing(check):
    done = check("launch(True)", "--costs")
    assert done.exit_code == 0
    for text, line in (
        ("512 passes for 32 loads, where 32 would do", 12),
        ("1,024 sectors for 32 loads, where 128 would do", 8),
        ("32 of 32 warps take both ways", 11),
    ):
        assert any(text in row and row.endswith(f".py:{line}") for row in done.stdout.splitlines())


@pytest.mark.parametrize(
    "main",
    [
        "import threading; threading.Thread(target=launch, args=(False,)).start()",
        "import concurrent.futures as f; pool = f.ThreadPoolExecutor(); pool.submit(launch, False).result()",
        "with lw.simulate(strict=False): launch(False)",
        "with lw.simulate(): launch(False)",
        "launch(False); raise RuntimeError",
    ],
)
def test_no_finding_is_lost(check, main):
    done = check(main)
    assert done.exit_code == 1 and done.stdout.count("race in turn") == 1


@pytest.mark.parametrize(
    ("main", "reason"),
    [
        ("pass", "it launched no kernel"),
        ("launch(True); 1 / 0", "it raised ZeroDivisionError"),
        ("launch(True); sys.exit(3)", "it exited with 3"),
        ("(", "it raised SyntaxError"),
    ],
)
def test_a_script_that_does_not_finish_does_not_pass(check, main, reason):
    done = check(main)
    assert done.exit_code == 2 and f"The check is incomplete: {reason}." in done.stdout
    assert "runpy" not in done.stderr


def test_bad_options_are_refused_before_the_script_runs(check):
    done = check("launch(True)", "--target", "sm_1")
    assert done.exit_code == 2 and "unknown target" in done.stderr and "arguments" not in done.stdout
    assert CliRunner().invoke(app, ["check", "no such file.py"]).exit_code == 2


ELSEWHERE = """
import multiprocessing, subprocess, sys, threading, concurrent.futures, numpy as np, lanewise as lw

@lw.kernel
def racy(y):
    y[0] = 1

@lw.kernel
def failing(y):
    assert y[0] == 5

def launch(name, threads):
    globals()[name][1, threads](np.zeros(1, np.float32))

if __name__ == "__main__":
    launch("racy", 1 if len(sys.argv) == 1 else 32)
    if len(sys.argv) == 1:
        {}
"""


@pytest.mark.parametrize(
    ("start", "status", "words"),
    [
        ("multiprocessing.get_context('fork').Process(target=launch, args=('racy', 32)).start()", 1, "race in racy"),
        ("multiprocessing.get_context('spawn').Process(target=launch, args=('racy', 32)).start()", 1, "race in racy"),
        ("subprocess.run([sys.executable, __file__, 'child'])", 1, "race in racy"),
        ("multiprocessing.get_context('fork').Process(target=launch, args=('none', 1)).start()", 2, "exited with 1"),
        ("threading.Thread(target=launch, args=('failing', 1)).start()", 2, "raised AssertionError"),
        ("with concurrent.futures.ThreadPoolExecutor() as pool: pool.submit(launch, 'failing', 1)", 2, "assert failed"),
        ("concurrent.futures.ProcessPoolExecutor(1).submit(launch, 'racy', 1).result()", 0, "in 2 launches"),
    ],
)
def test_the_scripts_threads_and_processes_are_checked_too(tmp_path, start, status, words):
    (script := tmp_path / "script.py").write_text(ELSEWHERE.format(start))
    done = subprocess.run([sys.executable, "-m", "lanewise.cli", "check", script], capture_output=True, text=True)
    assert done.returncode == status and words in done.stdout, done.stdout + done.stderr
