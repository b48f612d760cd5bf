import pytest
from ops.attention.gradients import on_chip


@pytest.fixture
def device(machine):
    return "cuda" if machine.is_gpu else "cpu"


@pytest.fixture(params=["wgmma", "mma.sync"])
def either_backward(request, machine):
    with on_chip(machine, request.param):
        yield
