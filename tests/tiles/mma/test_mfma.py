"""Accumulators on MFMA."""

import numpy as np
import pytest
from cdna import CDNA, Simulated, needs_clang
from numerics import assert_refused

import lanewise as lw
from lanewise import amd

pytestmark = needs_clang


def small(shape, dtype, seed):
    return np.random.default_rng(seed).integers(-4, 5, shape).astype(dtype.numpy)


@pytest.mark.parametrize("target", CDNA)
def test_one_wave_with_operands_in_registers(target):
    @lw.kernel
    def cdna_tile(a, b, c):
        group = lw.warp
        acc = lw.Accumulator(group, lw.f32, (32, 32), using=amd.mfma, inputs=lw.f16, atom=(32, 32, 8))
        for k in range(lw.cdiv(a.shape[1], 16)):
            a_part = group.load(a.tile((32, 16), (0, k)), acc.a_layout(16))
            b_part = group.load(b.tile((16, 32), (k, 0)), acc.b_layout(16))
            lw.mma(acc, a_part, b_part, accumulate=k > 0)
        acc.load().store(c)

    a, b, c = small((32, 41), lw.f16, 0), small((41, 32), lw.f16, 1), np.zeros((32, 32), np.float32)
    (machine := Simulated(target)).run(cdna_tile[1, 64], a, b, c)
    assert (c == a.astype(float) @ b.astype(float)).all() and machine.has("v_mfma_f32_32x32x8_f16")


@pytest.mark.parametrize("target", CDNA)
@pytest.mark.parametrize(("side", "depth"), [(32, 16), (16, 32)])
@pytest.mark.parametrize(
    ("dtype", "warps"), [(lw.f16, (2, 2)), (lw.f16, (8, 1)), (lw.bf16, (1, 4)), (lw.bf16, (2, 4))], ids=str
)
def test_four_and_eight_waves(target, side, depth, dtype, warps):
    """On gfx942 such a product is two instructions."""
    (m, n), atom = (side * count for count in warps), (side, side, depth // (1 + (target == "gfx942")))

    @lw.kernel
    def multiply(a, b, c):
        acc = lw.Accumulator(lw.block, lw.f32, (m, n), using=amd.mfma, inputs=dtype, atom=atom, warps=warps)
        acc.store(1)
        lw.mma(acc, a.tile((m, depth)), b.tile((n, depth)).T)
        acc.load().store(c.tile((m, n)))

    a, b, c = small((m, depth), dtype, 0), small((n, depth), dtype, 1), np.zeros((m, n), np.float32)
    (machine := Simulated(target)).run(multiply[1, 64 * warps[0] * warps[1]], a, b, c)
    assert (c == a.astype(float) @ b.astype(float).T + 1).all()
    assert machine.has(f"v_mfma_f32_{side}x{side}x{atom[2]}_{dtype}")


def stored(matrix, dtype):
    """With K last."""
    codes = matrix.astype(dtype.numpy).view(np.uint8)
    return codes[:, ::2] | codes[:, 1::2] << 4 if dtype is lw.e2m1 else codes.view(dtype.numpy)


@pytest.mark.parametrize(
    ("inputs", "scaled", "threads", "instruction"),
    [
        ((lw.e2m1, lw.e4m3), "a", 256, "16x16x128"),
        ((lw.e5m2, lw.e2m1), "b", 128, "16x16x128"),
        ((lw.e2m1, lw.e2m1), "ab", 64, "32x32x64"),
    ],
    ids=str,
)
def test_scaled_products(inputs, scaled, threads, instruction):
    a, b = (small((32, 128), lw.f64, seed) for seed in (0, 1))
    scales = 2.0 ** small((2, 32, 4), lw.f64, 2)
    scales[[name not in scaled for name in "ab"]] = 1
    depths = [16 * dtype.bits for dtype in inputs]

    @lw.kernel
    def multiply(a, b, scales, c):
        acc = lw.Accumulator(lw.block, lw.f32, (32, 32), using=amd.mfma_scale, inputs=inputs)
        given = tuple(scales[i].tile((32, 4)) if name in scaled else None for i, name in enumerate("ab"))
        lw.mma(acc, a.tile((32, depths[0])), b.tile((32, depths[1])).T, accumulate=False, scales=given)
        acc.load().store(c.tile((32, 32)))

    c, machine = np.zeros((32, 32), np.float32), Simulated("gfx950")
    machine.run(multiply[1, threads], stored(a, inputs[0]), stored(b, inputs[1]), scales.astype(lw.e8m0.numpy), c)
    a_scale, b_scale = scales.repeat(32, axis=2)
    assert (c == (a * a_scale) @ (b * b_scale).T).all() and machine.has(f"v_mfma_scale_f32_{instruction}_f8f6f4")


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: lw.Accumulator(lw.block, lw.f32, (64, 64), using=amd.mfma, inputs=lw.e4m3), "no such MFMA"),
        (lambda x: lw.Accumulator(lw.block, lw.f16, (64, 64), using=amd.mfma, inputs=lw.f16), "in f32; found f16"),
        (lambda x: lw.Accumulator(lw.block, lw.f32, (16, 16), using=amd.mfma, inputs=lw.f16), "cannot share"),
        (lambda x: lw.Accumulator(lw.warp, lw.f32, (32, 32), using=amd.mfma, inputs=lw.f16, atom=(32, 32, 16)), "atom"),
    ],
)
def test_refusals(use, message):
    assert_refused(use, message, "gfx942", threads=256)
