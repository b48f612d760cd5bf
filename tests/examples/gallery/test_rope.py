import runpy
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "gallery" / "rope.py"))
rope = EXAMPLE["rope"]


def test_its_own_check():
    EXAMPLE["main"]()


@pytest.mark.parametrize("shape", [(2, 3, 20, 128), (1, 4, 3, 6), (1, 2, 1, 2100), (0, 3, 2, 8)])
def test_against_complex_multiplication(machine, shape):
    random = np.random.default_rng(0)
    x = random.standard_normal(np.take(shape, [0, 2, 1, 3])).astype(np.float16).swapaxes(1, 2)
    turns = np.exp(1j * random.uniform(0, 7, (shape[1], shape[3] // 2))).astype(np.complex64)
    first, second = np.split(x.astype(float), 2, axis=3)
    turned = (first + 1j * second) * turns[:, None]
    found = machine.call(rope, x, turns.real, turns.imag)
    np.testing.assert_allclose(found, np.concatenate([turned.real, turned.imag], 3), rtol=1e-3, atol=1e-6)


def test_tables_of_another_length_are_refused():
    with pytest.raises(ValueError, match=r"expected \[B, L, H, D\]"):
        rope(np.zeros((1, 3, 1, 8), np.float32), *np.zeros((2, 2, 4), np.float32))
