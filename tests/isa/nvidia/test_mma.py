import numpy as np
import pytest

import lanewise as lw
from lanewise import nv

WARPS = 2
FLOATS = [
    *((lw.f16, lw.f16, sums, (16, 8, k)) for sums in (lw.f16, lw.f32) for k in (8, 16)),
    *((lw.bf16, lw.bf16, lw.f32, (16, 8, k)) for k in (8, 16)),
    *((lw.f32, lw.f32, lw.f32, (16, 8, k)) for k in (4, 8)),
    (lw.e4m3, lw.e4m3, lw.f32, (16, 8, 32)),
    (lw.e5m2, lw.e4m3, lw.f32, (16, 8, 16)),
    (lw.e4m3, lw.e5m2, lw.f16, (16, 8, 32)),
]
INTEGERS = [
    (lw.i8, lw.i8, lw.i32, (16, 8, 32)),
    (lw.u8, lw.i8, lw.i32, (16, 8, 16)),
    (lw.i8, lw.u8, lw.i32, (8, 8, 16)),
    (lw.u8, lw.u8, lw.i32, (16, 8, 32)),
]


def label(case):
    return "{}_{}_{}_m{}n{}k{}".format(*case[:3], *case[3])


def spread(matrices, run):
    """[warp, row, column] as [thread, element]. A lane holds `run` adjacent columns in every 8 × 4 `run` block."""
    warps, rows, columns = matrices.shape
    blocks = matrices.reshape(warps, rows // 8, 8, columns // (4 * run), 4, run)
    return np.ascontiguousarray(blocks.transpose(0, 2, 4, 3, 1, 5)).reshape(32 * warps, -1)


@lw.kernel
def product(a, b, c, d, SHAPE: lw.Const, BTYPE: lw.Const, SATFINITE: lw.Const):
    t, (m, n, k) = lw.thread_idx.x, SHAPE
    d[t, 0 : m * n // 32] = nv.mma_sync(
        lw.vector(a[t, 0 : m * k // 32]),
        lw.vector(b[t, 0 : k * n * BTYPE.bits // 1024]),  # as words
        lw.vector(c[t, 0 : m * n // 32]),
        shape=SHAPE,
        atype=a.dtype,
        btype=BTYPE,
        satfinite=SATFINITE,
    )


def multiply(machine, case, a, b, c, satfinite=False):
    """Each thread's part of the product."""
    atype, btype, dtype, shape = case
    run = 4 // atype.itemsize
    operands = spread(a.astype(atype.numpy), run), spread(b.mT.astype(btype.numpy), run).view(np.uint32)
    sums = spread(c.astype(dtype.numpy), 2)
    d = np.zeros_like(sums)
    machine.run(product[1, 32 * WARPS], *operands, sums, d, shape, btype, satfinite)
    return d


def sizes(case):
    m, n, k = case[3]
    return (WARPS, m, k), (WARPS, k, n), (WARPS, m, n)


@pytest.mark.parametrize("case", FLOATS, ids=label)
def test_small_whole_numbers_multiply_exactly(machine, recorded, case):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(-4, 5, size) for size in sizes(case))
    d = multiply(machine, case, a, b, c)
    np.testing.assert_array_equal(d, spread(a @ b + c, 2))
    recorded(d)


@pytest.mark.parametrize("case", FLOATS, ids=label)
def test_float_sums_stay_within_the_documented_bound(machine, recorded, case):
    rng = np.random.default_rng(0)
    types = [lw.f16 if dtype is lw.f32 else dtype for dtype in case[:2]] + [case[2]]  # f16 has tf32's mantissa
    a, b, c = (
        rng.standard_normal(size).astype(np.float32).astype(dtype.numpy).astype(np.float64)
        for size, dtype in zip(sizes(case), types, strict=True)
    )
    d = multiply(machine, case, a, b, c)
    bound, scale = 2.0 ** (-18 if case[2] is lw.f32 else -9), spread(abs(a) @ abs(b) + abs(c), 2)
    assert (abs(d - spread(a @ b + c, 2)) / scale).max() <= bound
    recorded(d / scale, atol=bound)


def test_tf32_drops_the_low_13_bits(machine, recorded):
    case = (lw.f32, lw.f32, lw.f32, (16, 8, 8))
    a = np.random.default_rng(0).standard_normal((WARPS, 16, 8), np.float32)
    d = multiply(machine, case, a, np.tile(np.eye(8), (WARPS, 1, 1)), np.zeros((WARPS, 16, 8)))
    np.testing.assert_array_equal(d, spread((a.view(np.uint32) >> 13 << 13).view(np.float32), 2))
    recorded(d)


@pytest.mark.parametrize("case", INTEGERS, ids=label)
def test_integer_sums_are_exact_and_wrap(machine, recorded, case):
    rng = np.random.default_rng(0)
    a, b, c = (rng.integers(t.lowest, t.highest + 1, size) for size, t in zip(sizes(case), case[:3], strict=True))
    c[1] = np.where(c[1] < 0, lw.i32.lowest, lw.i32.highest)
    d = multiply(machine, case, a, b, c)
    np.testing.assert_array_equal(d, spread((a @ b + c).astype(np.int32), 2))
    recorded(d)


@pytest.mark.parametrize("lowest", [0, -128], ids=["products_of_one_sign", "only_the_total_is_clamped"])
def test_satfinite_clamps(machine, recorded, lowest):
    rng, case = np.random.default_rng(0), INTEGERS[0]
    a, b, c = (rng.integers(lowest, 128, size) for size in sizes(case))
    a[1], c = ~a[1], np.stack([lw.i32.highest - 2000 * abs(c[0]), lw.i32.lowest + 2000 * abs(c[1])])
    d = multiply(machine, case, a, b, c, satfinite=True)
    np.testing.assert_array_equal(d, spread(np.clip(a @ b + c, lw.i32.lowest, lw.i32.highest), 2))
    assert {lw.i32.lowest, lw.i32.highest} < set(d.ravel().tolist())
    recorded(d)


def test_a_product_from_shared_memory_and_back(machine, recorded):
    @lw.kernel
    def tile(a, b, c):
        t, stage = lw.thread_idx.x, lw.shared(lw.f16, (3, 16, 16))
        row, half = t % 16, slice(t // 16 * 8, t // 16 * 8 + 8)
        stage[0, row, half], stage[1, row, half] = a[row, half], b[row, half]
        lw.sync_warp()
        left, right = nv.ldmatrix(stage[0, row, half], 4), nv.ldmatrix(stage[1, row, half], 4, trans=True)
        d = lw.vector(nv.mma_sync(left, right[j : j + 2], 0, shape=(16, 8, 16), atype=lw.f16) for j in (0, 2))
        nv.stmatrix(stage[2, row, half], nv.cvt_x2(d[1::2], d[0::2], dtype=lw.f16))
        lw.sync_warp()
        c[row, half] = stage[2, row, half]

    (a, b), c = np.random.default_rng(0).integers(-4, 5, (2, 16, 16)), np.zeros((16, 16), np.float16)
    machine.run(tile[1, 32], a.astype(np.float16), b.astype(np.float16), c)
    np.testing.assert_array_equal(c, a @ b)
    recorded(c)
