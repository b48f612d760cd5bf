"""`lanewise bench model` on a tiny model in the simulator, and its real models on the meta device."""

import json

import pytest
import torch
from models.zoo import wan, wan_inputs
from typer.testing import CliRunner

from lanewise.bench import generation, harness, model, model_zoo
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
    model.compile_blocks(module)
    assert any(layer._compiled_call_impl for layer in module.modules())


# Language models


@pytest.fixture
def tiny_language_model(timed, monkeypatch):
    """A call takes 2 ms for its first token, and 1 ms for each other."""
    monkeypatch.setattr(harness, "host_microseconds", lambda turns, *_: {"": 1000.0 * (turns[""].args[0] + 1)})
    monkeypatch.setattr(harness, "is_installed", lambda package: True)
    monkeypatch.setattr(generation, "_CHECKED_TOKENS", 1)
    monkeypatch.setattr("lanewise.models.generation.engine.Engine._measure_error", lambda *_: 0.0)
    sizes = model_zoo._sizes(32, 32, 32, 1, 1, 32, is_tied=True) | {"num_key_value_heads": 1}
    calls = (model_zoo.Call(batch=2, prompt=3),)
    monkeypatch.setitem(model_zoo.LANGUAGE_MODELS, "tiny", model_zoo.LanguageModel("llama", sizes, calls))


def test_a_language_models_rate_leaves_out_the_first_token(tiny_language_model):
    report = model.run(["tiny"], None, ["exact"], False, 1)
    eager, ours = report.results
    assert (eager["contender"], eager["error"], ours["contender"]) == ("eager", None, "lanewise")
    assert (ours["tokens_per_second"], ours["first_token_milliseconds"]) == pytest.approx((2000, 2))
    assert ours["error"] < 0.02
    assert "tiny × 1, 2 × 3 tokens" in bench("tiny --mode keep --no-compile").stdout


def test_a_language_model_that_runs_its_own_code_is_not_reported(tiny_language_model, monkeypatch):
    monkeypatch.setattr("lanewise.models.calls.is_served", lambda device: False)
    result = bench("tiny --mode exact --no-compile")
    assert result.exit_code == 1 and "tiny with lanewise ran the model's own code" in result.stderr


@pytest.mark.parametrize(("name", "billions"), [("qwen3-0.6b", 0.596), ("llama-3.2-1b", 1.236), ("llama-3-8b", 8.030)])
def test_a_language_model_has_its_published_size(name, billions, monkeypatch):
    monkeypatch.setattr(harness, "DEVICE", "meta")
    assert round(generation.built(name, None).num_parameters() / 1e9, 3) == billions
