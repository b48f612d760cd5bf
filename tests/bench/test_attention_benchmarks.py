import json

import numpy as np
import pytest
from typer.testing import CliRunner

from lanewise.bench import attention, conversions
from lanewise.bench.attention import Case
from lanewise.cli import app


def results(*flags):
    return json.loads(CliRunner().invoke(app, ["bench", *flags, "--json"], catch_exceptions=False).stdout)["results"]


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (3, 7), (7, 3)])
def test_causal_operations_count_the_visible_pairs(queries, keys):
    assert Case(2, queries, keys, 8, causal=True).operations == 4 * 2 * 8 * np.tri(queries, keys).sum()


@pytest.mark.parametrize("flag", ["--heads=0", "--queries=0", "--head-size=257", "--rounds=0"])
def test_bad_flags(flag):
    assert CliRunner().invoke(app, ["bench", "attention", flag]).exit_code == 2


@pytest.mark.parametrize("name", conversions.CONVERSIONS)
@pytest.mark.parametrize("form", ["native", "arithmetic"])
def test_the_timed_loops_really_convert(name, form):
    found, numbers = np.empty((1, 32), np.uint32), np.arange(32)[:, None] + np.arange(conversions.VALUES)
    conversions.convert[1, 32](found, np.empty(1, np.int64), 3, 1.0, NAME=name, FORM=form)
    words = 3 * numbers.astype(np.uint8).view(np.uint32).sum(axis=1, dtype=np.uint32) * (name == "round_to_bytes")
    np.testing.assert_array_equal(found[0], numbers.sum(axis=1).astype(np.uint32) + words)


@pytest.mark.gpu
def test_attention_reports_error_with_speed_and_checks_first(monkeypatch):
    flags = "attention", "--heads=32", "--queries=4096", "--rounds=1"
    rows = {row["contender"]: row for row in results(*flags)}
    assert 0.01 < rows["lanewise"]["error"] < 0.017 and rows["FlashAttention-2"]["error"] < 0.005
    assert rows["lanewise, exact"]["error"] < 0.005 and rows["lanewise, all fall back"]["error"] < 0.005
    monkeypatch.setattr(attention, "TOLERANCE", 0.001)
    refused = CliRunner().invoke(app, ["bench", *flags])
    assert refused.exit_code == 1 and "TOP/s" not in refused.stdout


@pytest.mark.gpu
def test_conversions_mark_one_form_of_each():
    chosen = [row["conversion"] for row in results("conversions") if row["chosen"]]
    assert chosen == list(conversions.CONVERSIONS)
