import runpy
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from philox import philox_bits

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "gallery" / "dropout.py"))
dropout = EXAMPLE["dropout"]


def test_its_own_check():
    EXAMPLE["main"]()


@pytest.mark.parametrize(
    ("shape", "step", "dtype", "p"),
    [((3, 1500), 1, np.float32, 0.3), ((4099,), -1, ml_dtypes.bfloat16, 0.5), ((0, 4), 1, np.float16, 0.1)],
)
def test_each_element_follows_its_own_random_number(machine, shape, step, dtype, p):
    x = np.random.default_rng(0).standard_normal(shape).astype(dtype)[::step]
    seed = 2**40 + 5
    keep = (philox_bits(seed, range(x.size)) >> 8).reshape(shape) / 2**24 >= np.float32(p)
    found = machine.call(dropout, x, p, seed)
    assert found.dtype == dtype
    np.testing.assert_allclose(found.astype(float), np.where(keep, x.astype(float) / (1 - p), 0), rtol=2**-22)


def test_nothing_and_everything(machine):
    x = np.float32([1, -2, np.inf, np.nan])
    np.testing.assert_array_equal(machine.call(dropout, x, 0, 1), x)
    np.testing.assert_array_equal(machine.call(dropout, x, 1, 1), 0)
    with pytest.raises(ValueError, match="p must be from 0 to 1"):
        machine.call(dropout, x, 1.5, 1)
