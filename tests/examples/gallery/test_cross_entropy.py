import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "gallery" / "cross_entropy.py"))
cross_entropy = EXAMPLE["cross_entropy"]


def test_its_own_check():
    EXAMPLE["main"]()


@pytest.mark.parametrize(
    ("classes", "dtype"), [(1, np.float32), (1000, np.float16), (50257, ml_dtypes.bfloat16), (128256, np.float32)]
)
def test_against_float64(machine, classes, dtype):
    logits = (3 * np.random.default_rng(0).standard_normal((4, classes)) + [[0], [1000], [-1000], [0]]).astype(dtype)
    logits[0, 1:9000] = -np.inf
    targets = np.array([0, classes - 1, classes // 2, -100])
    losses, gradient = machine.call(cross_entropy, logits, targets)
    log_shares = logits.astype(float) - np.logaddexp.reduce(logits.astype(float), axis=1, keepdims=True)
    is_target = np.arange(classes) == targets[:, None]
    np.testing.assert_allclose(losses, np.where(is_target, -log_shares, 0).sum(1), atol=2e-5)
    expected = (np.exp(log_shares) - is_target) * (targets[:, None] >= 0)
    rtol = max(float(ml_dtypes.finfo(dtype).eps), 1e-5)
    np.testing.assert_allclose(gradient.astype(float), expected, rtol=rtol, atol=1e-7)


def test_no_rows(machine):
    losses, gradient = machine.call(cross_entropy, np.zeros((0, 5), np.float32), np.zeros(0, np.int64))
    assert (losses.shape, gradient.shape) == ((0,), (0, 5))


def test_bad_input():
    with pytest.raises(Exception, match="a target is past the last class"):
        cross_entropy(np.zeros((1, 5), np.float32), np.array([5]))
    with pytest.raises(ValueError, match="holds from 1 to 524288 classes"):
        cross_entropy(np.zeros((1, 2**19 + 1), np.float16), np.array([0]))
