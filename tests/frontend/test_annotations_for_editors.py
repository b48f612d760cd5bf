"""A type checker infers the kind of each result, accepts ordinary kernels, and rejects mistakes."""

import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def test_typed_kernels_pass_mypy():
    pytest.importorskip("mypy")
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", HERE / "typed_kernels.py"]
    result = subprocess.run(command, cwd=HERE.parents[1], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout
