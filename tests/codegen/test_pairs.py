import operator
import re

import numpy as np
import pytest
from numerics import needs_disassembler

import lanewise as lw

BINARY = (operator.add, operator.sub, operator.mul, lw.minimum, lw.maximum)


@lw.kernel
def arithmetic(x, y, LENGTH: lw.Const):
    i = lw.grid.rank * LENGTH
    a, b = (x[row, i : i + LENGTH].load() if LENGTH > 1 else x[row, i] for row in (0, 1))
    results = [f(a, b) for f in BINARY] + [-a, abs(a), a * b + a, 1.5 - a, a * x[1, i]]
    for row, result in enumerate(results):
        y[row, i : i + LENGTH] = result


@pytest.mark.parametrize("dtype", [lw.f16, lw.bf16])
@pytest.mark.parametrize("length", [1, 3, 8])
def test_packed_arithmetic_rounds_each_exact_result_once(machine, dtype, length):
    count = 3 * 2**16
    random = np.random.default_rng(0)
    codes = np.stack([np.arange(count), random.integers(0, 2**16, count)]).astype(np.uint16)
    codes[1, : 2**16] = codes[0, : 2**16] ^ random.choice([0, 1, 0x8000, 0x8001, 0x400], 2**16)  # ties and cancellation
    x = codes.view(dtype.numpy)
    y = np.zeros((10, count), dtype.numpy)
    with lw.simulate(races=False) if not machine.is_gpu else np.errstate():
        machine.run(arithmetic[count // length // 256, 256], x, y, length)
    with np.errstate(all="ignore"):
        a, b = x.astype(np.float64)
        product = (a * b).astype(dtype.numpy).astype(np.float64)
        least = np.where(a == b, np.where(np.signbit(a), a, b), np.minimum(a, b))
        most = np.where(a == b, np.where(np.signbit(a), b, a), np.maximum(a, b))
        exact = [a + b, a - b, a * b, least, most, -a, abs(a), product + a, 1.5 - a, a * b[::length].repeat(length)]
        expected = np.array(exact).astype(dtype.numpy)
        is_nan = np.isnan(expected)
        np.testing.assert_array_equal(np.isnan(y), is_nan)
    np.testing.assert_array_equal(y.view(np.uint16)[~is_nan], expected.view(np.uint16)[~is_nan])


@needs_disassembler
@pytest.mark.parametrize(
    ("dtype", "target"), [(lw.f16, "sm_80"), (lw.bf16, "sm_80"), (lw.f16, "sm_90a"), (lw.bf16, "sm_90a")]
)
def test_no_element_goes_through_f32(dtype, target):
    x = np.zeros((10, 256), dtype.numpy)
    code = arithmetic[1, 32].compile(x[:2], x, 8, target=target).assembly
    assert not re.search("F2F|FADD|FMUL|FMNMX|HADD2.F32", code)
    assert len(re.findall("HMNMX2", code)) == 2 * 4


def test_amd_and_the_oldest_chip_pair_what_they_can():
    x = np.zeros((10, 256), np.float16)
    assert "v_pk_mul_f16" in arithmetic[1, 64].compile(x[:2], x, 8, target="gfx942").assembly
    assert "mul.rn.f16x2" in arithmetic[1, 64].compile(x[:2], x, 8, target="sm_75").ptx
