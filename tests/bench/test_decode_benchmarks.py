import json

import pytest
from typer.testing import CliRunner

from lanewise.cli import app


@pytest.mark.usefixtures("timed")
@pytest.mark.parametrize(
    ("command", "cases"), [(["decode-attention", "--keys=20", "--kv-heads=1", "--D=16"], 1), (["sample", "--V=99"], 5)]
)
def test_they_check_and_then_print_json(command, cases):
    document = json.loads(CliRunner().invoke(app, ["bench", *command, "--json"], catch_exceptions=False).stdout)
    errors = [row["error"] for row in document["results"] if row["contender"] == "lanewise"]
    assert document["benchmark"] == command[0] and len(errors) == cases and max(errors) < 8e-3
