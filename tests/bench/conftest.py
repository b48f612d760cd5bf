from types import SimpleNamespace

import pytest

from lanewise.bench import harness


@pytest.fixture
def timed(monkeypatch):
    """Runs benchmarks on CPU tensors, without Triton. It lists each call of the GPU's timer, which it replaces.

    The contenders take 10 µs, 20 µs and so on, in their order.
    """
    calls = []

    def gpu_microseconds(contenders, sets, warmup, iterations, rounds):
        calls.append(SimpleNamespace(names=list(contenders), sets=sets, timing=(warmup, iterations, rounds)))
        for contender in contenders.values():
            contender(*sets[-1])
        return {name: 10.0 * (i + 1) for i, name in enumerate(contenders)}

    monkeypatch.setattr(harness, "DEVICE", "cpu")
    monkeypatch.setattr(harness, "require_gpu", lambda: None)
    monkeypatch.setattr(harness, "gpu_name", lambda: "a CPU")
    monkeypatch.setattr(harness, "is_installed", lambda package: False)
    monkeypatch.setattr(harness, "sets_for", lambda nbytes: 2)
    monkeypatch.setattr(harness, "gpu_microseconds", gpu_microseconds)
    return calls
