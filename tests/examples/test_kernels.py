import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import torch

import lanewise as lw

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def softmax():
    return runpy.run_path(str(EXAMPLES / "softmax.py"))["softmax"]


def normal(*shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


@pytest.mark.parametrize("shape", [(2, 3, 100), (2, 1500), (0, 8)])
def test_softmax_and_its_gradient(machine, softmax, shape):
    x, dy = (normal(*shape, dtype=np.float32, seed=seed) for seed in (0, 1))
    given, gradient = (torch.from_numpy(a).to("cuda" if machine.is_gpu else "cpu") for a in (x, dy))
    found = softmax(given.requires_grad_())
    found.backward(gradient)
    y = np.exp(x.astype(float)) / np.exp(x.astype(float)).sum(-1, keepdims=True)
    np.testing.assert_allclose(found.detach().cpu(), y, rtol=1e-5)
    np.testing.assert_allclose(given.grad.cpu(), y * (dy - (y * dy).sum(-1, keepdims=True)), rtol=1e-5, atol=1e-8)


@pytest.mark.parametrize(("shape", "dtype"), [((128, 64), np.float32), ((70, 131), np.float16)])
def test_transpose(machine, shape, dtype):
    x = normal(*shape, dtype=dtype)
    np.testing.assert_array_equal(machine.call(runpy.run_path(str(EXAMPLES / "transpose.py"))["transpose"], x), x.T)


def test_the_transpose_has_no_bank_conflicts():
    with lw.simulate(costs=True) as run:
        runpy.run_path(str(EXAMPLES / "transpose.py"))["transpose"](normal(64, 64, dtype=np.float32))
    assert [cost.wasted for cost in run.costs if cost.kind.startswith("shared")] == [0, 0]


@pytest.mark.parametrize(("queries", "keys", "width", "is_causal"), [(70, 150, 40, False), (100, 100, 128, True)])
def test_attention(machine, queries, keys, width, is_causal):
    arrays = [normal(2, n, width, dtype=ml_dtypes.bfloat16, seed=i) for i, n in enumerate((queries, keys, keys))]
    found = machine.call(runpy.run_path(str(EXAMPLES / "attention.py"))["attention"], *arrays, is_causal)
    q, k, v = (x.astype(float) for x in arrays)
    weights = np.exp(q @ k.swapaxes(1, 2) / np.sqrt(width))
    weights = np.tril(weights) if is_causal else weights
    weights /= weights.sum(2, keepdims=True)
    # Each weight and the result are rounded to bf16, by up to 2^-8 of their size.
    assert (abs(found.astype(float) - weights @ v) <= 2**-7 * (weights @ abs(v))).all()
