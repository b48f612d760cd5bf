import functools
import math

import numpy as np
import pytest
from ops.attention.cases import BF16, EXACT, F32, blank, exact, head_errors, inputs, runner

from lanewise import ops

OPERATORS = {
    "exact": (functools.partial(ops.scaled_dot_product_attention, enable_gqa=True), EXACT),
    "int8": (ops.int8_attention, 0.02),
}


@pytest.fixture(params=[(name, kernel) for name in OPERATORS for kernel in ("wgmma", "mma.sync")], ids=" ".join)
def check(request, machine):
    (operator, most), kernel = OPERATORS[request.param[0]], request.param[1]

    def check(qkv, **options):
        errors = head_errors(runner(machine, operator, kernel, sm_count=2)(*qkv, **options), exact(*qkv, **options))
        assert errors.max() < most and (most == EXACT or errors.min() > EXACT)

    return check


@pytest.mark.parametrize("is_causal", [False, True])
def test_patterns_that_differ_by_batch_and_head(machine, check, is_causal):
    heads = 70 if machine.is_gpu else 2
    blocks = np.random.default_rng(1).random((2, heads, 3, 4)) < 0.5
    blocks[:, :, 2, 0] = True
    blocks[0, 0, 0] = False
    blocks[0, 1, 0] = False, False, False, True  # which is partial
    check(inputs(300, 400, 64, heads, heads // 2, batch=2), block_mask=blocks, is_causal=is_causal)


@pytest.mark.parametrize("size", [128, 256])
def test_a_pattern_for_all_queries_with_a_key_mask(check, size):
    check(inputs(130, 400, size), block_mask=np.array([True, False, True, True]), attn_mask=np.arange(400) % 3 > 0)


@pytest.mark.parametrize("name", OPERATORS)
def test_a_partial_block_counts_only_its_keys(machine, name):
    padded = np.full((1, 1, 256, 64), np.nan, BF16)
    padded[:, :, :200] = 1
    ones = padded[:, :, :200]
    found = runner(machine, OPERATORS[name][0])(0 * ones, ones, ones, block_mask=np.ones((2, 2), bool))
    np.testing.assert_array_equal(found, ones)


def pooled_masses(q, k, scale):
    """Each token stands for the mean of its 64."""

    def pooled(x):
        parts = np.split(x.astype(np.float64), range(64, x.shape[2], 64), axis=2)
        return np.stack([part.mean(2) for part in parts], 2), np.array([part.shape[2] for part in parts])

    (q, _), (k, sizes) = pooled(q), pooled(k)
    logits = q @ k.repeat(q.shape[1] // k.shape[1], axis=1).mT * scale
    weights = np.exp(logits - logits.max(3, keepdims=True)) * sizes
    masses = weights / weights.sum(3, keepdims=True)
    for axis in (2, 3):
        masses = np.add.reduceat(masses, range(0, masses.shape[axis], 2), axis)
    return masses


@pytest.mark.parametrize(
    ("keep", "keys", "dtype"), [(0.25, 1100, BF16), (0.1, 128 * 40, F32), (1e-9, 300, BF16), (1, 300, BF16)]
)
def test_select_blocks_keeps_the_heaviest(machine, keep, keys, dtype):
    q, k, _ = inputs(330, keys, 40, heads=4, k_heads=2, dtype=dtype)
    k += np.array(5, dtype)
    kept = machine.call(ops.select_blocks, q, k, keep, scale=8)
    masses = pooled_masses(q, k, 8)
    assert kept.dtype == bool and (kept.sum(3) == math.ceil(keep * masses.shape[3])).all()
    assert (np.where(kept, masses, np.inf).min(3) > 0.98 * np.where(kept, 0, masses).max(3)).all()


def test_of_equal_blocks_the_earliest_stay(machine):
    kept = machine.call(ops.select_blocks, blank(1, 1, 8, 16), blank(1, 1, 128 * 70, 16), 0.5)
    np.testing.assert_array_equal(kept.ravel(), np.arange(70) < 35)


def test_a_nan_is_not_selected_away(machine):
    q, k, _ = inputs(8, 1000, 16)
    k[0, 0, 900, 3] = np.nan
    assert machine.call(ops.select_blocks, q, k)[0, 0, 0, 7]


@pytest.mark.parametrize("keep", [0, 1.5, math.nan])
def test_keep_must_be_a_share(keep):
    with pytest.raises(ValueError, match="keep must be a share above 0 and at most 1"):
        ops.select_blocks(blank(1, 1, 8, 16), blank(1, 1, 8, 16), keep)
