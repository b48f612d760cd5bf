"""The examples that are written in tiles alone give the same results on every kind of chip, and compile for it."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from machines import built

import lanewise as lw

GALLERY = Path(__file__).parents[3] / "examples" / "gallery"
WHOLE_NUMBERS = np.random.default_rng(0).integers(0, 99, (100, 200))


@pytest.mark.parametrize("target", ["sm_75", "sm_100a", "gfx942"])
@pytest.mark.parametrize(
    ("name", "function", "arguments"),
    [
        ("dropout", "dropout", (np.float16(WHOLE_NUMBERS), 0.5, 1)),
        ("histogram", "histogram", (WHOLE_NUMBERS, 50)),
        ("prefix_sum", "prefix_sum", (np.float32(WHOLE_NUMBERS),)),
        ("sampling", "sample", (np.float16(WHOLE_NUMBERS).reshape(2, -1), 20, 0.9, 1.0, 1)),
        ("moe_routing", "route", (np.float32(WHOLE_NUMBERS), 4)),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_as_on_hopper(name, function, arguments, target):
    operator = runpy.run_path(str(GALLERY / f"{name}.py"))[function]
    expected = operator(*arguments)
    with lw.simulate(target):
        np.testing.assert_equal(operator(*arguments), expected)
    assert all(compiled.registers for compiled in built(lambda: operator(*arguments), target))
