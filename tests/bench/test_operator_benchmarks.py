import json

import pytest
from typer.testing import CliRunner

from lanewise import ops
from lanewise.cli import app

COMMANDS = [["rms-norm-backward", "--M=300", "--N=770"], ["rms-norm-linear", "--N=4096", "--K=2048", "--no-compile"]]


@pytest.mark.parametrize("command", COMMANDS)
def test_an_empty_size_is_refused(command):
    done = CliRunner().invoke(app, ["bench", *command, "--M=0"])
    assert done.exit_code == 2 and "Invalid value" in done.output


@pytest.mark.gpu
@pytest.mark.parametrize(("command", "yardstick"), list(zip(COMMANDS, ["torch.add", "read only"], strict=True)))
def test_they_check_and_then_print_json(command, yardstick):
    document = json.loads(CliRunner().invoke(app, ["bench", *command, "--json"], catch_exceptions=False).stdout)
    rows = {row["contender"]: row for row in document["results"]}
    assert document["benchmark"] == command[0] and yardstick in rows and 0 < rows["lanewise"]["error"] < 8e-3


@pytest.mark.gpu
def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(ops, "rms_norm_backward", lambda grad, x, weight, eps: (grad, weight))
    done = CliRunner().invoke(app, ["bench", *COMMANDS[0]])
    assert done.exit_code == 1 and "GB/s" not in done.stdout
