import functools
import linecache

import ml_dtypes
import numpy as np
import pytest
from numerics import assert_refused

import lanewise as lw
from lanewise import nv
from lanewise.layout import Layout, blocked

HOST = {
    lw.f16: np.float16,
    lw.bf16: ml_dtypes.bfloat16,
    lw.f32: np.float32,
    lw.e4m3: ml_dtypes.float8_e4m3fn,
    lw.e5m2: ml_dtypes.float8_e5m2,
    lw.i8: np.int8,
    lw.u8: np.uint8,
    lw.i32: np.int32,
}


def whole_numbers(shape, dtype, seed):
    """Small enough that every type holds them and every sum is exact."""
    return np.random.default_rng(seed).integers(0 if dtype is lw.u8 else -3, 4, shape).astype(HOST[dtype])


def staged(x, shape, transposed, swizzle):
    """`x` in shared memory, with its first axis adjacent if `transposed`."""
    rows, columns = shape[::-1] if transposed else shape
    if swizzle:
        stage = lw.shared(x.dtype, (rows, columns), swizzle=swizzle)
    else:  # core matrices of 8 rows by 16 bytes
        n = 16 // x.dtype.itemsize
        stage = lw.shared(x.dtype, Layout((rows, (n, columns // n)), (n, (1, rows * n))))
    stage = stage.T if transposed else stage
    lw.block.load(x.tile(shape, 0), blocked(shape, lw.block.size)).store(stage)
    return stage


@lw.kernel
def product(a, b, c, SHAPE: lw.Const, USING: lw.Const, A: lw.Const, B: lw.Const, SWIZZLE: lw.Const):
    """c = 2 (a @ b) + 1. A and B say where each operand is read from: registers, or memory adjacent along an axis."""
    m, n, k = SHAPE
    acc = lw.Accumulator(lw.block, c.dtype, (m, n), using=USING, inputs=(a.dtype, b.dtype))
    left = lw.block.load(a, acc.a_layout(k)) if A == "registers" else staged(a, (m, k), A == "m", SWIZZLE)
    right = lw.block.load(b, acc.b_layout(k)) if B == "registers" else staged(b, (k, n), B == "k", SWIZZLE)
    if USING is nv.wgmma_mma_async:
        nv.fence_proxy_async()
    lw.block.sync()
    acc.store(7)
    for i in range(3):
        lw.mma(acc, left, right, accumulate=i != 1)
        if USING is nv.wgmma_mma_async:
            nv.wgmma_wait_group(0)
    acc.store(acc.load() + 1)
    acc.load().store(c)


def check(machine, using, shape, threads, types, a_from, b_from, swizzle):
    (m, n, k), (atype, btype, sums) = shape, types
    a, b, c = whole_numbers((m, k), atype, 0), whole_numbers((k, n), btype, 1), np.zeros((m, n), HOST[sums])
    machine.run(product[1, threads], a, b, c, shape, using, a_from, b_from, swizzle)
    np.testing.assert_array_equal(c, 2 * (a.astype(float) @ b.astype(float)) + 1)


@pytest.mark.parametrize("swizzle", [None, 32, 64, 128])
@pytest.mark.parametrize(("a_from", "b_from"), [("k", "k"), ("m", "n"), ("registers", "n")])
def test_descriptors_follow_every_layout(machine, swizzle, a_from, b_from):
    check(machine, nv.wgmma_mma_async, (64, 128, 128), 128, (lw.bf16, lw.bf16, lw.f32), a_from, b_from, swizzle)


TYPES = [
    (lw.f16, lw.f16, lw.f16),
    (lw.f16, lw.f16, lw.f32),
    (lw.f32, lw.f32, lw.f32),
    (lw.e4m3, lw.e5m2, lw.f32),
    (lw.u8, lw.i8, lw.i32),
]


@pytest.mark.parametrize("types", TYPES, ids=str)
@pytest.mark.parametrize("using", [nv.mma_sync, nv.wgmma_mma_async], ids=lambda using: using.__name__)
@pytest.mark.parametrize("a_from", ["k", "registers"])
def test_every_type(machine, using, types, a_from):
    check(machine, using, (64, 32, 64), 128, types, a_from, "k", 64)


@pytest.mark.parametrize(("shape", "threads"), [((256, 24, 32), 256), ((64, 272, 32), 128), ((128, 8, 32), 128)])
def test_a_wgmma_product_of_several_instructions(machine, shape, threads):
    check(machine, nv.wgmma_mma_async, shape, threads, (lw.f16, lw.f16, lw.f32), "k", "k", 64)


@pytest.mark.parametrize(("shape", "threads"), [((16, 8, 16), 32), ((96, 48, 32), 192), ((32, 128, 32), 256)])
@pytest.mark.parametrize(("a_from", "b_from"), [("m", "n"), ("registers", "registers")])
def test_warps_share_a_product(machine, shape, threads, a_from, b_from):
    check(machine, nv.mma_sync, shape, threads, (lw.bf16, lw.bf16, lw.f32), a_from, b_from, None)


def test_mma_sync_on_the_oldest_target():
    a, b, c = whole_numbers((32, 32), lw.f16, 0), whole_numbers((32, 32), lw.f16, 1), np.zeros((32, 32), np.float32)
    with lw.simulate("sm_75"):
        product[1, 64](a, b, c, (32, 32, 32), nv.mma_sync, "k", "n", 64)
        assert "HMMA.1688" in product[1, 64].compile(a, b, c, (32, 32, 32), nv.mma_sync, "k", "n", 64).assembly
    np.testing.assert_array_equal(c, 2 * (a.astype(float) @ b.astype(float)) + 1)


def test_one_product_feeds_the_next_without_moving(machine):
    @lw.kernel
    def chain(a, b, c):
        left, right = staged(a, (64, 64), False, 128), staged(b, (64, 64), True, 128)
        first = lw.Accumulator(lw.block, lw.f32, (64, 64), using=nv.wgmma_mma_async, inputs=lw.f16)
        second = lw.Accumulator(lw.block, lw.f32, (64, 64), using=nv.wgmma_mma_async, inputs=lw.f16)
        nv.fence_proxy_async()
        lw.block.sync()
        lw.mma(first, left, right, accumulate=False)
        nv.wgmma_wait_group(0)
        middle = lw.convert_layout(lw.f16(first.load()), second.a_layout(64), free=True)
        lw.mma(second, middle, right, accumulate=False)
        nv.wgmma_wait_group(0)
        second.load().store(c)

    a, b, c = whole_numbers((64, 64), lw.f16, 0), whole_numbers((64, 64), lw.f16, 1), np.zeros((64, 64), np.float32)
    machine.run(chain[1, 128], a, b, c)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float) @ b.astype(float))


accumulator = functools.partial(
    lw.Accumulator, group=lw.block, dtype=lw.f32, shape=(64, 64), using=nv.wgmma_mma_async, inputs=lw.f16
)


def square(dtype=lw.f16, rows=64, swizzle=128):
    return lw.shared(dtype, (rows, 64), swizzle=swizzle)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: accumulator(using=nv.cp_async), "using must be"),
        (lambda x: accumulator(inputs=lw.f64), "inputs must be"),
        (lambda x: accumulator(shape=(32, 64)), "a multiple of 64 × 8"),
        (lambda x: accumulator(group=lw.warp), "whole warpgroups"),
        (lambda x: accumulator(shape=(16, 8), using=nv.mma_sync), "cannot share"),
        (lambda x: lw.mma(accumulator(), square(rows=128), square()), "takes matrices of"),
        (lambda x: lw.mma(accumulator(), square(lw.bf16), square()), "takes f16 and f16; found bf16"),
        (lambda x: lw.mma(accumulator(), square(swizzle=None), square()), "no wgmma descriptor describes a"),
        (lambda x: lw.mma(accumulator(), square(rows=128)[4:68], square()), "first row of its swizzle"),
        (lambda x: lw.mma(accumulator(inputs=lw.e4m3), *[square(lw.e4m3, swizzle=64)] * 2), "adjacent along K"),
        (lambda x: lw.mma(accumulator(), square(), lw.block.load(square())), "b from shared memory"),
        (lambda x: lw.mma(accumulator(), lw.block.load(square()), square()), "acc.a_layout"),
    ],
)
def test_a_product_that_cannot_be_made_is_refused(use, message):
    assert_refused(use, message, threads=128)


def test_an_assert_that_serialises_wgmma_is_named():
    @lw.kernel
    def multiply(a, c):
        stage = lw.shared(a.dtype, (64, 64), swizzle=128)
        acc = lw.Accumulator(lw.block, lw.f32, (64, 64), using=nv.wgmma_mma_async, inputs=a.dtype)
        lw.block.load(a.tile((64, 64))).store(stage)
        nv.fence_proxy_async()
        lw.block.sync()
        lw.mma(acc, stage, stage.T, accumulate=False)
        nv.wgmma_wait_group(0)
        acc.load().store(c.tile((64, 64), 0))

    with pytest.warns(lw.PerformanceWarning, match="the assert of this line") as caught:
        multiply[1, 128].compile(np.zeros((64, 64), np.float16), np.zeros((64, 64), np.float32), target="sm_90a")
    assert "a.tile((64, 64))" in linecache.getline(caught[0].filename, caught[0].lineno)
