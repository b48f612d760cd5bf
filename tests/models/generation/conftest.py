import pytest

from lanewise.models.attention import AttentionPatch
from lanewise.models.generation import warmup
from lanewise.models.generation.engine import Engine
from lanewise.models.norms import NormPatch
from lanewise.models.patches import Patch


@pytest.fixture(autouse=True)
def own_code_is_pytorchs(monkeypatch):
    """So a call that is declined has the unchanged model's bits, and takes no time in the simulator."""
    for kind in AttentionPatch, NormPatch:
        monkeypatch.setattr(kind, "__call__", Patch.own)


@pytest.fixture(autouse=True)
def first_call_is_short(request, monkeypatch):
    """A model's first call compiles ahead, and checks its logits, which doubles a simulated test's time."""
    if "compiles_ahead" not in request.fixturenames:
        monkeypatch.setattr(warmup, "compile_ahead", lambda *_: None)
    if not request.node.get_closest_marker("gpu") and "checks_itself" not in request.fixturenames:
        monkeypatch.setattr(Engine, "_measure_error", lambda *_: 0.0)


@pytest.fixture
def compiles_ahead():
    """See `first_call_is_short`."""


@pytest.fixture
def checks_itself():
    """See `first_call_is_short`."""
