import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from machines import aligned

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "gallery" / "paged_attention.py"))
paged_attention = EXAMPLE["paged_attention"]


@pytest.mark.parametrize(
    ("lengths", "heads", "kv_heads", "head_dim", "page_size", "dtype"),
    [
        ([203, 1, 0, 64], 8, 2, 128, 16, ml_dtypes.bfloat16),
        ([50, 97, 5], 3, 3, 72, 48, np.float16),
        ([400], 20, 1, 64, 32, np.float16),
    ],
)
def test_against_float64_with_nan_in_every_unused_slot(machine, lengths, heads, kv_heads, head_dim, page_size, dtype):
    random = np.random.default_rng(0)
    width = -(-max(lengths) // page_size)
    q = random.standard_normal((len(lengths), heads, head_dim)).astype(dtype)
    caches = aligned(np.full((2, len(lengths) * width, page_size, kv_heads, head_dim), np.nan, dtype))
    page_table = random.permutation(len(lengths) * width).astype(np.int32).reshape(-1, width)
    expected, bound = np.zeros((2, *q.shape))
    for sequence, length in enumerate(lengths):
        tokens = np.arange(length)
        keys_and_values = random.standard_normal((2, length, kv_heads, head_dim)).astype(dtype)
        caches[:, page_table[sequence, tokens // page_size], tokens % page_size] = keys_and_values
        page_table[sequence, -(-length // page_size) :] = -1
        for head in range(heads if length else 0):
            k, v = keys_and_values[:, :, head // (heads // kv_heads)].astype(float)
            weights = np.exp(k @ q[sequence, head].astype(float) / np.sqrt(head_dim))
            expected[sequence, head], bound[sequence, head] = weights @ np.array([v, abs(v)]) / weights.sum()
    found = machine.call(paged_attention, q, *caches, page_table, np.array(lengths, np.int32))
    # Each weight and the result are rounded to the type, by up to half of its epsilon.
    assert (abs(found.astype(float) - expected) <= float(ml_dtypes.finfo(dtype).eps) * bound).all()


def test_a_page_that_is_no_multiple_of_a_step_is_refused():
    q, cache = np.zeros((1, 2, 64), np.float16), np.zeros((1, 8, 2, 64), np.float16)
    with pytest.raises(ValueError, match="multiple of 16"):
        paged_attention(q, cache, cache, np.zeros((1, 1), np.int32), np.ones(1, np.int32))


def test_main(capsys):
    EXAMPLE["main"]()
    assert "agrees" in capsys.readouterr().out
