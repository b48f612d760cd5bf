import runpy
from pathlib import Path

import torch
import transformers

import lanewise as lw


def test_a_chat_of_two_turns(monkeypatch, capsys):
    """In f32 on the host the model runs its own code. The simulator would take minutes for each token."""
    questions = iter(["What is the capital of France?", "And of Italy?", ""])
    monkeypatch.setattr("builtins.input", lambda _: next(questions))
    monkeypatch.setattr(torch.nn.Module, "cuda", torch.nn.Module.float)
    monkeypatch.setattr("lanewise.models.calls.is_served", lambda device: False)
    monkeypatch.setattr(transformers.MaxLengthCriteria, "__call__", lambda _, ids, *__, **___: ids[:, -1] == 30)  # "."
    torch.manual_seed(0)
    names = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "chat.py"))
    first, second = (message["content"] for message in names["messages"][1::2])
    assert "Paris" in first and "Rome" in second
    assert capsys.readouterr().out == f"{first}\n{second}\n"
    (entry,) = [x for x in lw.report(names["model"]).left if x.kind == "generate"]
    assert sum(entry.declined.values()) == 2
