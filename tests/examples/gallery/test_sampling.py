import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from philox import philox_bits

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "gallery" / "sampling.py"))
sample = EXAMPLE["sample"]


def test_its_own_check():
    EXAMPLE["main"]()


def by_sorting(logits, k, p, temperature, seed):
    tokens = []
    for row, bits in zip(logits.astype(float), philox_bits(seed, range(len(logits))), strict=True):
        order = np.argsort(-row, kind="stable")[:k]
        ends = np.cumsum(np.exp((row[order] - row.max()) / temperature))
        last = np.searchsorted(ends, p * ends[-1])
        tokens.append(order[np.searchsorted(ends, (bits >> 8) / 2**24 * ends[last], side="right")])
    return tokens


@pytest.mark.parametrize(
    ("rows", "vocabulary", "dtype", "k", "p"),
    [
        (1, 151936, ml_dtypes.bfloat16, 50, 0.9),
        (3, 50257, np.float32, 128, 1.0),
        (8, 1001, np.float16, 5, 0.6),
        (4, 7, np.float32, 7, 0.95),
        (2, 20000, np.float32, 1, 0.5),
        (0, 100, np.float32, 3, 0.5),
    ],
)
def test_the_token_that_a_full_sort_gives(machine, rows, vocabulary, dtype, k, p):
    logits = np.random.default_rng(0).standard_normal((rows, vocabulary)).astype(dtype)
    assert machine.call(sample, logits, k, p, 0.7, 11).tolist() == by_sorting(logits, k, p, 0.7, 11)


def test_ties_crowded_groups_and_forbidden_tokens(machine):
    logits = np.full((12, 1001), -np.inf, np.float16)
    logits[:4] = 1
    logits[4:8, -20:] = np.linspace(0, 1, 20)
    logits[8:, [900, 17]] = 2, 1.5
    assert machine.call(sample, logits, 5, 1.0, 1.0, 3).tolist() == by_sorting(logits, 5, 1.0, 1.0, 3)


@pytest.mark.parametrize(("k", "p", "temperature"), [(0, 1, 1), (11, 1, 1), (5, 0, 1), (5, 1, 0)])
def test_refusals(k, p, temperature):
    with pytest.raises(ValueError, match="must be"):
        sample(np.zeros((1, 10), np.float32), k, p, temperature, 0)
