import pytest
import torch

from lanewise.models import calls, linears, sparsity
from lanewise.ops.attention.int8 import config as int8_config


@pytest.fixture(autouse=True)
def inference():
    torch.compiler.reset()
    with torch.no_grad():
        yield


@pytest.fixture(autouse=True)
def tiny_layers_take_int8(monkeypatch):
    """On a GPU too."""
    monkeypatch.setattr(linears, "_is_simulated", lambda linear: True)


@pytest.fixture
def as_if_large(monkeypatch):
    """Tiny inputs take the paths of large ones."""
    monkeypatch.setattr(int8_config, "pays", lambda *_: 1)
    monkeypatch.setattr(sparsity, "SHORTEST", 256)
    monkeypatch.setattr(calls, "SMALLEST_ON_GPU", 0)


@pytest.fixture
def device(machine):
    return "cuda" if machine.is_gpu else "cpu"


class Graphs(list):
    """A backend of `torch.compile` that keeps the text of each graph."""

    def __call__(self, graph, inputs):
        self.append(graph.code)
        return graph.forward


@pytest.fixture
def graphs():
    return Graphs()
