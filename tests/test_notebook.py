"""Kernels whose source is a notebook's cell. Jupyter runs its cells through this same shell."""

import os
import sys
import time

import numpy as np
import pytest

import lanewise as lw

# A machine that only runs the GPU tests may lack these.
InteractiveShell = pytest.importorskip("IPython.core.interactiveshell").InteractiveShell
Config = pytest.importorskip("traitlets.config").Config

HELPER = """
@lw.device
def bend(v):
    if v < 0:
        return {slope} * v
    return v
"""
KERNEL = """\
%xmode Plain
@lw.kernel
def apply(x, y):
    y[lw.thread_idx.x] = bend(x[lw.thread_idx.x])
"""


@pytest.fixture
def cell(tmp_path, monkeypatch):
    """Runs a cell, and gives the value of its last line."""
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])  # the shell puts its own there
    shell = InteractiveShell.instance(ipython_dir=str(tmp_path), config=Config(HistoryManager={"enabled": False}))

    def run(source):
        outcome = shell.run_cell(source, store_history=True)
        outcome.raise_error()
        return outcome.result

    run("import numpy as np, lanewise as lw\nx, y = np.float32([-1, 2]), np.zeros(2, np.float32)")
    run(HELPER.format(slope=0.5))
    run(KERNEL)
    yield run
    InteractiveShell.clear_instance()


def test_a_kernel_calls_a_helper_of_another_cell(cell):
    np.testing.assert_array_equal(cell("apply[1, 2](x, y)\ny"), [-0.5, 2])
    assert cell("apply[1, 2].compile(x, y, target='sm_80')").binary.startswith(b"\x7fELF")


def test_a_helpers_cell_is_edited_and_run_again(cell):
    cell("apply[1, 2](x, y)")
    cell(HELPER.format(slope=0.25))
    np.testing.assert_array_equal(cell("apply[1, 2](x, y)\ny"), [-0.25, 2])


def test_a_finding_quotes_the_cells_line(cell):
    with pytest.raises(lw.HazardError, match=r":4\n +y\[lw.thread_idx.x\] = bend"):
        cell("apply[1, 3](x, y)")


def test_a_compile_error_quotes_the_cells_line(cell):
    with pytest.raises(lw.CompileError, match=r":3\n +y\[0\] = missing"):
        cell("@lw.kernel\ndef broken(y):\n    y[0] = missing\nbroken[1, 1](y)")


def test_a_magic_that_keeps_no_source_is_named(cell):
    cell("%%time\n@lw.kernel\ndef timed(y):\n    y[lw.thread_idx.x] = 7\n")
    with pytest.raises(lw.CompileError, match="such as %%time"):
        cell("timed[1, 2](y)")


@pytest.mark.parametrize("mode", ["2", "2 --full", "3"])
@pytest.mark.parametrize("decorator", ["", "@lw.device\n"])
def test_a_helper_that_is_edited_under_autoreload_takes_effect(cell, tmp_path, monkeypatch, mode, decorator):
    file = tmp_path / "edited_helpers.py"

    def write(slope, when):
        file.write_text(f"import lanewise as lw\n\n{decorator}def bend(v):\n    return lw.maximum(v, {slope} * v)\n")
        os.utime(file, (when, when))

    write(0.5, time.time() - 10)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(sys.modules, file.stem, None)
    del sys.modules[file.stem]
    cell(f"%load_ext autoreload\n%autoreload {mode}")
    cell("from edited_helpers import bend")
    np.testing.assert_array_equal(cell("apply[1, 2](x, y)\ny"), [-0.5, 2])
    write(0.25, time.time())
    np.testing.assert_array_equal(cell("apply[1, 2](x, y)\ny"), [-0.25, 2])
