import runpy
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import lanewise as lw

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "gallery" / "prefix_sum.py"))
prefix_sum = EXAMPLE["prefix_sum"]


def test_its_own_check():
    EXAMPLE["main"]()


@pytest.mark.parametrize(
    ("n", "step", "dtype", "result"),
    [
        (50_001, 1, np.int32, np.int32),
        (40_000, -2, np.float32, np.float32),
        (9000, 1, ml_dtypes.bfloat16, np.float32),
        (1, 1, np.uint8, np.int32),
        (0, 1, np.float32, np.float32),
    ],
)
def test_running_sums(machine, n, step, dtype, result):
    x = np.random.default_rng(0).integers(-9, 10, n).astype(dtype)[::step]
    found = machine.call(prefix_sum, x)
    assert found.dtype == result
    np.testing.assert_array_equal(found, np.cumsum(x.astype(float)))


@pytest.mark.parametrize("seed", [2, 3])
def test_more_blocks_than_are_resident_in_other_orders(seed):
    x = np.random.default_rng(seed).integers(-9, 10, 150_000, np.int32)
    with lw.simulate(replace(lw.target_of(x), sm_count=1), seed=seed):
        np.testing.assert_array_equal(prefix_sum(x), np.cumsum(x))


def test_a_look_back_of_several_windows(machine):
    x = np.random.default_rng(0).integers(-9, 10, 100 * 128, np.int32)
    y = np.zeros_like(x)
    machine.run(EXAMPLE["prefix_sum_kernel"][100, 32], x, y, np.zeros(100, np.int64), 128)
    np.testing.assert_array_equal(y, np.cumsum(x))


def test_an_array_that_takes_the_large_blocks(machine):
    x = np.random.default_rng(0).integers(-9, 10, 30_000_001 if machine.is_gpu else 2**21 + 1, np.int32)
    np.testing.assert_array_equal(machine.call(prefix_sum, x), np.cumsum(x))


def test_wide_elements_are_refused():
    with pytest.raises(TypeError, match="at most 32 bits"):
        prefix_sum(np.zeros(4))
