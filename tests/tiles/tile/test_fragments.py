import re

import numpy as np
import pytest

import lanewise as lw
from lanewise.layout import blocked, mma_layout, wgmma_layout

SHAPE = 64, 64


@lw.kernel
def through(x, there, back, LAYOUT: lw.Const, SWIZZLE: lw.Const, TRANSPOSED: lw.Const):
    """Into shared memory under LAYOUT and out plainly, and the other way round."""
    plain = blocked(SHAPE, lw.block.size, vector=8)
    for first, second, result in ((LAYOUT, plain, there), (plain, LAYOUT, back)):
        stage = lw.shared(x.dtype, SHAPE, swizzle=SWIZZLE)
        stage = stage.T if TRANSPOSED else stage
        lw.block.load(x, first).store(stage)
        lw.block.sync()
        lw.block.load(stage, second).store(result)


CASES = {
    "accumulator": (np.float16, wgmma_layout("c", SHAPE), 128, False, "M88.4"),
    "transposed accumulator": (np.float16, wgmma_layout("c", SHAPE), 64, True, "MT88.4"),
    "unswizzled": (np.float16, mma_layout("c", SHAPE, warps=(2, 2)), None, False, "M88.4"),
    "repeated in two warps": (np.float16, mma_layout("a", SHAPE, warps=(2, 2)), 32, False, "M88.4"),
    "second operand": (np.float16, mma_layout("b", SHAPE, warps=(1, 4)), 128, False, "MT88.4"),
    "bytes": (np.uint8, mma_layout("a", SHAPE, 8, warps=(4, 1)), 64, False, "M88.4"),
    "words": (np.float32, mma_layout("a", SHAPE, 32, warps=(4, 1)), 128, False, "M88.4"),
    "pairs of words": (np.float32, wgmma_layout("c", SHAPE), 128, False, None),
    "transposed bytes": (np.uint8, mma_layout("a", SHAPE, 8, warps=(4, 1)), 64, True, None),
}


@pytest.mark.parametrize(("dtype", "layout", "swizzle", "transposed", "form"), CASES.values(), ids=CASES)
def test_matrix_moves_are_used_just_where_the_layouts_allow(machine, dtype, layout, swizzle, transposed, form):
    x = np.random.default_rng(0).integers(0, 256, SHAPE).astype(dtype)
    arguments = x, np.zeros_like(x), np.zeros_like(x), layout, swizzle, transposed
    machine.run(through[1, 128], *arguments)
    np.testing.assert_array_equal(arguments[1:3], [x, x])
    found = set(re.findall(r"\b(?:LDSM|STSM)\S*", through[1, 128].compile(*arguments, target="sm_90a").assembly))
    assert found == ({f"LDSM.16.{form}", f"STSM.16.{form}"} if form else set())


def test_a_target_without_stmatrix_stores_plainly():
    x = np.random.default_rng(0).integers(0, 256, SHAPE).astype(np.float16)
    arguments = x, np.zeros_like(x), np.zeros_like(x), wgmma_layout("c", SHAPE), 128, False
    with lw.simulate("sm_80"):
        through[1, 128](*arguments)
        assembly = through[1, 128].compile(*arguments).assembly
    np.testing.assert_array_equal(arguments[1:3], [x, x])
    assert "LDSM" in assembly and "STSM" not in assembly
