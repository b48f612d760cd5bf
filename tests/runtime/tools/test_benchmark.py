import pytest
import torch

import lanewise as lw
from lanewise.runtime.tools.benchmark import interleaved, twin

VIEWS = [
    lambda t: t,
    lambda t: t.T,
    lambda t: t[1:, 3::2],
    lambda t: t[2].expand(5, 8),
    lambda t: t[:0],
    lambda t: t[1, 1],
]


@pytest.mark.parametrize("view", VIEWS)
def test_a_twin_has_the_values_and_strides_but_its_own_memory(view):
    original = view(torch.arange(48.0).reshape(6, 8))
    copy = twin(original)
    assert torch.equal(copy, original)
    assert (copy.stride(), copy.data_ptr() % 16) == (original.stride(), original.data_ptr() % 16)
    assert copy.untyped_storage().data_ptr() != original.untyped_storage().data_ptr()


def test_a_steady_drift_falls_on_all_contenders_alike():
    clock = iter(range(100))
    times = interleaved(lambda name: next(clock), ["a", "b", "c"], 4)
    assert times["a"] == times["b"] == times["c"]


@pytest.mark.parametrize(
    ("contenders", "options", "error", "message"),
    [(abs, {}, TypeError, "contenders must map"), ({"f": abs}, {"iterations": 0}, ValueError, "iterations must be")],
)
def test_bad_settings_are_named(contenders, options, error, message):
    with pytest.raises(error, match=message):
        lw.benchmark(contenders, torch.ones(1), **options)


@pytest.mark.gpu
def test_contenders_run_on_rotating_copies():
    x, seen = torch.ones(25_000_000, device="cuda"), set()
    times = lw.benchmark({"doubles": lambda t, n: seen.add(t.data_ptr()) or t.mul_(n)}, x, 2, iterations=1, rounds=1)
    assert list(times) == ["doubles"]
    assert len(seen - {x.data_ptr()}) == 4
    assert (x == 1).all()
    with pytest.raises(ValueError, match="on one GPU"):
        lw.benchmark({"f": abs}, x.cpu())
