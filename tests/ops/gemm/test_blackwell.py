"""The operators as sm_100a."""

from dataclasses import replace

import machines
import numpy as np
import pytest
from blackwell_chip import TARGET, small

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS
from lanewise.ops.gemm import blackwell
from lanewise.ops.gemm.config import Problem
from lanewise.runtime.compilation.compiled import Compiled
from lanewise.runtime.watchers.dry_run import DryRun


@pytest.mark.parametrize(
    ("shape", "dtype", "result", "orders", "sms", "plan"),
    [
        ((130, 264, 136), lw.bf16, lw.bf16, "CF", 1, (256, 1)),  # laps both rings, and overhangs every edge
        ((136, 72, 72), lw.f16, lw.f32, "FC", 1, (128, 1)),
        ((130, 71, 144), lw.e4m3, lw.f16, "CF", 2, (128, 1)),  # rows that TMA cannot store
        ((3, 40, 1024), lw.i8, lw.i32, "CC", 148, (64, 2)),
    ],
    ids=str,
)
def test_matmul(shape, dtype, result, orders, sms, plan):
    (m, n, k), chip = shape, replace(TARGETS[TARGET], sm_count=sms)
    chosen = blackwell.choose(Problem(1, m, n, k, dtype, result), chip)
    assert (chosen.tile.block_n, chosen.splits) == plan
    a, b = np.asarray(small((m, k), dtype), order=orders[0]), np.asarray(small((k, n), dtype, 1), order=orders[1])
    bias = small(n, result, 2)
    with lw.simulate(chip, seed=1):
        c = ops.matmul(a, b, bias=bias, activation="relu", out_dtype=result)
    expected = np.maximum(a.astype(float) @ b.astype(float) + bias.astype(float), 0)
    np.testing.assert_array_equal(c, expected.astype(result.numpy))


def test_a_batch_of_products():
    a, b = small((3, 20, 64), lw.f16), small((3, 64, 24), lw.f16, 1)
    with lw.simulate(replace(TARGETS[TARGET], sm_count=2)):
        np.testing.assert_array_equal(ops.matmul(a, b), a.astype(float) @ b.astype(float))


@pytest.mark.parametrize(
    ("dtype", "result", "orders", "activation", "name"),
    [(lw.bf16, lw.bf16, (1, -1), "gelu", "UTCHMMA"), (lw.i8, lw.i32, (1, 1), None, "UTCIMMA")],
    ids=str,
)
def test_the_kernel_builds(dtype, result, orders, activation, name):
    a, bias = np.empty((8192, 8192), dtype.numpy), np.zeros(8192, result.numpy)
    b = a.T if orders[1] > 0 else a
    (built,) = machines.built(lambda: ops.matmul(a, b, bias=bias, activation=activation, out_dtype=result), TARGET)
    assert (built.spill_bytes, built.local_bytes) == (0, 0)
    assert built.assembly.count(name) == 4 and all(x in built.assembly for x in ("UTMALDG", "UTMASTG", "LDTM"))
    assert "BRA.U.ANY" not in built.assembly  # the loop around an instruction whose operands may differ by thread


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(lw.bf16.numpy)


def normalised(x):
    x = x.astype(float)
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def gradient(dy, x):
    dy, unit = dy.astype(float), normalised(x)
    return (dy - unit * (dy * unit).mean(-1, keepdims=True)) / np.sqrt((x.astype(float) ** 2).mean(-1, keepdims=True))


def attention(q, k, v):
    weights = np.exp(q.astype(float) @ k.astype(float).mT / 8)
    return weights @ v.astype(float) / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize(
    ("call", "reference", "shapes", "tolerance"),
    [
        (ops.rms_norm, normalised, [(3, 1024)], 2**-8),
        (lambda x, y: ops.add_rms_norm(x, y)[0], lambda x, y: normalised(x + y), [(2, 512)] * 2, 2**-8),
        (lambda dy, x: ops.rms_norm_backward(dy, x)[0], gradient, [(3, 512)] * 2, 2**-8),
        (
            lambda x, weight: ops.rms_norm_linear(x, np.ones_like(x[0]), weight),
            lambda x, weight: normalised(x) @ weight.astype(float).T,
            [(2, 512), (32, 512)],
            2**-7,
        ),
        (ops.int8_attention, attention, [(1, 1, 64, 64)] * 3, 0.02),
    ],
    ids=["rms_norm", "add_rms_norm", "rms_norm_backward", "rms_norm_linear", "int8_attention"],
)
def test_the_other_operators_run_and_build(call, reference, shapes, tolerance):
    arrays = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    with lw.simulate(TARGET):
        found, launches = call(*arrays), DryRun(lambda: call(*arrays)).launches
    expected = reference(*arrays)
    assert np.linalg.norm(found.astype(float) - expected) <= tolerance * np.linalg.norm(expected)
    assert {(x.specialization.function.target.name, Compiled(x.specialization).spill_bytes) for x in launches} == {
        (TARGET, 0)
    }


@pytest.mark.parametrize("target", ["sm_103a", "sm_107a", "sm_110a"])
@pytest.mark.parametrize("dtype", [np.float16, np.int8])
def test_later_chips_use_tensor_memory_for_the_types_that_it_has(target, dtype):
    a = np.random.default_rng(0).integers(-3, 4, (64, 64)).astype(dtype)
    with lw.simulate(target):
        (launch,) = DryRun(lambda: ops.matmul(a, a.T)).launches
        np.testing.assert_array_equal(ops.matmul(a, a.T), a.astype(int) @ a.T.astype(int))
    assert ("tcgen05.mma" in launch.specialization.build().ptx) == (dtype is np.float16 or target == "sm_110a")
