import runpy
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import lanewise as lw

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "gallery" / "histogram.py"))
histogram = EXAMPLE["histogram"]


def test_its_own_check():
    EXAMPLE["main"]()


@pytest.mark.parametrize(
    ("n", "step", "dtype", "bins"),
    [(20_001, 1, np.int32, 1000), (9000, 3, np.uint8, 256), (50, -1, np.int64, 1), (0, 1, np.int32, 7)],
)
def test_counts_leave_out_values_that_are_in_no_bin(machine, n, step, dtype, bins):
    x = np.random.default_rng(0).integers(-5, bins + 5, n).astype(dtype)[::step]
    np.testing.assert_array_equal(machine.call(histogram, x, bins), [(x == i).sum() for i in range(bins)])


def test_a_block_takes_several_windows_of_equal_values():
    x = np.full(45_000, 3, np.int16)
    with lw.simulate(replace(lw.target_of(x), sm_count=1)):
        assert histogram(x, 5).tolist() == [0, 0, 0, x.size, 0]


def test_refusals():
    with pytest.raises(ValueError, match="there must be from 1 to"):
        histogram(np.zeros(4, np.int32), 0)
    with pytest.raises(lw.CompileError, match="counts integers"):
        histogram(np.zeros(4, np.float32), 4)
