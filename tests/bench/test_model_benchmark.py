"""`lanewise bench model` on a tiny model in the simulator, and its real models on the meta device."""

import json

import pytest
import torch
from models.zoo import wan, wan_inputs
from typer.testing import CliRunner

from lanewise.bench import harness, model, model_zoo
from lanewise.cli import app
from lanewise.ops.attention.int8 import config as int8_config


@pytest.fixture
def tiny(timed, monkeypatch):
    """The contenders' turns take 3 ms, 6 ms and so on, and `torch.compile` only traces."""

    def host_microseconds(turns, calls, rounds, synchronize):
        turns["eager"]()
        return {name: 3000.0 * (i + 1) for i, name in enumerate(turns)}

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda *args, **kwargs: compile(*args, **kwargs, backend="eager"))
    monkeypatch.setattr(harness, "host_microseconds", host_microseconds)
    monkeypatch.setattr(harness, "is_installed", lambda package: package == "diffusers")
    video = model_zoo.Model("diffusers", lambda blocks: wan(num_layers=blocks).float(), 2, lambda: wan_inputs(1), True)
    monkeypatch.setitem(model_zoo.MODELS, "tiny", video)


def bench(flags):
    return CliRunner().invoke(app, ["bench", "model", *flags.split()], env={"COLUMNS": "200"})


def test_each_row_has_its_ratios_and_its_error(tiny):
    rows = json.loads(bench("tiny --blocks 1 --mode exact --json").stdout)["results"]
    assert [row["contender"] for row in rows] == ["eager", "compiled", "lanewise", "lanewise, compiled"]
    assert [row["milliseconds"] for row in rows] == [1, 2, 3, 4]
    assert (rows[3]["blocks"], rows[3]["of_eager"], rows[3]["of_compiled"]) == (1, 0.25, 0.5)
    assert all(0 < row["error"] < 0.01 and row["heads_fell_back"] is None for row in rows)


def test_the_table_has_the_heads_that_fell_back_and_says_what_was_not_judged(tiny, monkeypatch):
    monkeypatch.setattr(int8_config, "pays", lambda *_: 1)
    table = bench("tiny --blocks 1 --mode keep --no-compile").stdout
    (row,) = [line for line in table.splitlines() if "lanewise int8, keep=0.25" in line]
    assert "%" in row and "no generated image or video was judged" in " ".join(table.split())


def test_a_wrong_result_is_not_timed(tiny, monkeypatch):
    monkeypatch.setattr(
        "lanewise.accelerate", lambda module, *_, **__: setattr(module, "blocks", torch.nn.ModuleList())
    )
    result = bench("tiny --mode int8 --no-compile")
    assert result.exit_code == 1 and "the error at tiny with lanewise int8" in result.stderr


def test_an_unknown_model_and_a_missing_library_are_named(tiny):
    assert "there is no model wan; choose from wan-1.3b" in bench("wan").stderr
    with pytest.raises(Exception, match="vit needs transformers"):
        model.run(["tiny", "vit"], None, [], False, 1)


@pytest.mark.parametrize("name", model_zoo.MODELS)
def test_a_model_takes_its_inputs(name, monkeypatch):
    monkeypatch.setattr(harness, "DEVICE", "meta")
    chosen = model_zoo.MODELS[name]
    module = model._in_bf16(chosen, 1)
    with torch.no_grad():
        assert module(**chosen.inputs())[0].dtype == torch.bfloat16
    model._compile_blocks(module)
    assert any(layer._compiled_call_impl for layer in module.modules())
