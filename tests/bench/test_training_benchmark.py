"""`lanewise bench training` on a tiny model in the simulator."""

import json

from typer.testing import CliRunner

import lanewise as lw
from lanewise.bench import harness, model_zoo, training
from lanewise.cli import app


def test_the_rows_compare_like_with_like(timed, monkeypatch):
    def host_microseconds(turns, calls, rounds, synchronize):
        turns["pytorch"]()
        return {"pytorch": 6000.0, "lanewise": 3000.0}

    sizes = model_zoo._sizes(32, 128, 32, 1, 2, 64, is_tied=True) | {"num_key_value_heads": 1}
    monkeypatch.setitem(model_zoo.LANGUAGE_MODELS, training.MODEL, model_zoo.LanguageModel("llama", sizes, ()))
    monkeypatch.setattr(harness, "is_installed", lambda package: True)
    monkeypatch.setattr(harness, "host_microseconds", host_microseconds)
    with lw.simulate("sm_80"):
        result = CliRunner().invoke(app, ["bench", "training", "--batch", "2", "--tokens", "8", "--json"])
    theirs, ours = json.loads(result.stdout)["results"]
    assert (ours["batch"], ours["tokens"], ours["milliseconds"], ours["speed"], theirs["speed"]) == (2, 8, 1, 2, 1)
    assert 0 < ours["error"] < 0.02 and ours["error"] != theirs["error"]
