import numpy as np
import pytest

import lanewise as lw
from lanewise import nv
from lanewise.layout import Swizzle


@lw.kernel
def swizzled_in_plain_out(source, raw, seen):
    stage, landed = lw.shared(source.dtype, (2, *source.box_shape), swizzle=source.swizzle)[1], lw.Barrier(1)
    if lw.block.leader:
        landed.arrive(expect_tx=stage.nbytes)
        lw.copy(source.box(1, 1), stage, barrier=landed)
    lw.block.sync()
    landed.wait(0)
    lw.block.load(stage).store(seen)
    if lw.block.leader:
        nv.cp_async_bulk(raw, stage, stage.nbytes)
        nv.cp_async_bulk_commit_group()
        nv.cp_async_bulk_wait_group(0)


@pytest.mark.parametrize("span", [32, 64, 128])
def test_the_copy_engines_permutation_is_our_swizzle(machine, recorded, span):
    rows, columns = 16, span // 2
    x = np.arange(4 * rows * columns, dtype=np.uint16).reshape(2 * rows, 2 * columns)
    raw, seen = np.zeros(rows * columns, np.uint16), np.zeros((rows, columns), np.uint16)
    machine.run(swizzled_in_plain_out[1, 64], lw.TensorMap(x, (rows, columns), swizzle=span), raw, seen)
    np.testing.assert_array_equal(seen, x[rows:, columns:])
    np.testing.assert_array_equal(raw[Swizzle(span.bit_length() - 5, 3, 3)(np.arange(raw.size))], seen.ravel())
    recorded(raw)


def test_boxes_fill_and_leave_a_wider_buffer(machine):
    @lw.kernel
    def doubled(source, target):
        stage, landed = lw.shared(lw.f16, (32, 128), swizzle=128), lw.Barrier(1)
        if lw.block.leader:
            landed.arrive(expect_tx=stage.nbytes)
            for j in lw.unroll(2):
                lw.copy(source.box(0, j), stage.tile((32, 64), (0, j)), barrier=landed, cache_hint="evict_first")
        lw.block.sync()
        landed.wait(0)
        tile = lw.block.load(stage)
        (2 * tile + lw.f16(tile.coords(1))).store(stage)
        nv.fence_proxy_async()
        lw.block.sync()
        if lw.block.leader:
            for j in range(2):
                lw.copy(stage.tile((32, 64), (0, j)), target.box(0, j))
            nv.cp_async_bulk_commit_group()
            nv.cp_async_bulk_wait_group(0)

    x, y = np.random.default_rng(0).integers(0, 99, (20, 104)).astype(np.float16), np.zeros((32, 112), np.float16)
    machine.run(doubled[1, 128], *(lw.TensorMap(t, (32, 64), swizzle=128) for t in (x, y)))
    np.testing.assert_array_equal(y, 2 * np.pad(x, ((0, 12), (0, 8))) + np.arange(112))


def test_a_run_of_bytes_goes_in_and_out(machine):
    @lw.kernel
    def relay(x, y, n):
        stage, landed = lw.shared(lw.f32, 64), lw.Barrier(1)
        landed.arrive(expect_tx=4 * n)
        lw.copy(x[:n], stage[:n], using=nv.cp_async_bulk, barrier=landed)
        landed.wait(0)
        lw.copy(stage[:16].reshape(4, 4), y[:16].reshape(4, 4), using=nv.cp_async_bulk)
        nv.cp_async_bulk_commit_group()
        nv.cp_async_bulk_wait_group(0)

    x, y = np.arange(64, dtype=np.float32), np.zeros(16, np.float32)
    machine.run(relay[1, 1], x, y, 20)
    np.testing.assert_array_equal(y, x[:16])


@pytest.mark.parametrize(
    ("stage", "options", "message"),
    [
        (lambda: lw.shared(lw.f16, (16, 64)), {}, r"swizzle is 128(.|\n)*lw.shared\(lw.f16, \(16, 64\), swizzle=128\)"),
        (lambda: lw.shared(lw.f16, (8, 64), swizzle=128), {}, r"the box has the shape \(16, 64\)"),
        (lambda: lw.shared(lw.bf16, (16, 64), swizzle=128), {}, "shared memory of that type"),
        (lambda: lw.shared(lw.f16, (32, 64), swizzle=128)[::2], {}, "lays the box out as"),
        (lambda: lw.shared(lw.f16, (16, 64), swizzle=128), {"mask": False}, "no mask"),
        (lambda: lw.shared(lw.f16, (16, 64), swizzle=128), {"barrier": None}, "barrier"),
    ],
)
def test_a_buffer_that_is_not_the_boxs_is_refused(stage, options, message):
    @lw.kernel
    def fetch(source):
        lw.copy(source.box(0, 0), stage(), **{"barrier": lw.Barrier(1)} | options)

    with pytest.raises(lw.CompileError, match=message) as caught:
        fetch[1, 1](lw.TensorMap(np.zeros((16, 64), np.float16), (16, 64), swizzle=128))
    assert caught.value.file == __file__
