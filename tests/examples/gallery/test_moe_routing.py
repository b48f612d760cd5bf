import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "gallery" / "moe_routing.py"))
route = EXAMPLE["route"]


def test_its_own_check():
    EXAMPLE["main"]()


@pytest.mark.parametrize(
    ("tokens", "n", "k", "dtype", "order"),
    [
        (37, 256, 8, ml_dtypes.bfloat16, "C"),
        (70, 60, 6, np.float32, "F"),
        (9, 1000, 40, np.float16, "C"),
        (300, 4, 4, np.float32, "C"),
        (2100, 512, 2, ml_dtypes.bfloat16, "C"),
        (0, 8, 1, np.float32, "C"),
    ],
)
def test_experts_weights_and_loads(machine, tokens, n, k, dtype, order):
    logits = (np.random.default_rng(0).integers(-40, 40, (tokens, n)) / 8).astype(dtype, order)
    weights, experts, counts = machine.call(route, logits, k)
    best = np.argsort(-logits.astype(float), axis=1, kind="stable")[:, :k]
    shares = np.exp(np.take_along_axis(logits.astype(float), best, 1))
    np.testing.assert_array_equal(experts, best)
    np.testing.assert_allclose(weights, shares / shares.sum(1, keepdims=True), rtol=1e-5)
    np.testing.assert_array_equal(counts, np.bincount(best.ravel(), minlength=n))


def test_more_choices_than_experts_are_refused():
    with pytest.raises(ValueError, match="k must be from 1 to the number of experts"):
        route(np.zeros((2, 4), np.float32), 5)
