import numpy as np
import pytest
from machines import aligned

import lanewise as lw
from lanewise import nv


def whole_numbers(*shape, dtype=np.float16):
    return aligned(np.random.default_rng(sum(shape)).integers(-3, 4, shape).astype(dtype))


@pytest.mark.parametrize(
    ("shape", "box", "swizzle", "steps"),
    [
        ((20, 328), (16, 384), 128, None),
        ((3, 10, 72), (2, 8, 64), 64, None),
        ((5, 10, 3, 40), (4, 8, 1, 32), 32, (2, 1, 1, 1)),
        ((200,), (128,), 128, None),
    ],
)
def test_a_box_that_is_wider_than_its_swizzle(machine, shape, box, swizzle, steps):
    @lw.kernel
    def there_and_back(source, target, seen):
        moved = source.box(*[0] * source.ndim)
        stage = lw.shared(lw.f16, [n for n in moved.shape if n > 1], swizzle=swizzle)
        full = lw.Barrier(1)
        full.arrive(expect_tx=moved.nbytes)
        lw.copy(moved, stage, barrier=full)
        full.wait(0)
        for i in range(stage.size):
            seen[i] = stage[tuple(i // int(np.prod(stage.shape[k + 1 :])) % n for k, n in enumerate(stage.shape))]
        lw.copy(stage, target.box(*[0] * source.ndim))
        nv.cp_async_bulk_commit_group()
        nv.cp_async_bulk_wait_group(0)

    x, y = whole_numbers(*shape), aligned(np.zeros(shape, np.float16))
    window = tuple(slice(0, n, step) for n, step in zip(box, steps or [1] * len(box), strict=True))
    expected = np.pad(x, [(0, n) for n in box])[window]
    seen = np.zeros(expected.size, np.float16)
    maps = (lw.TensorMap(array, box, swizzle=swizzle, element_strides=steps) for array in (x, y))
    machine.run(there_and_back[1, 1], *maps, seen)
    np.testing.assert_array_equal(seen, expected.ravel())
    np.testing.assert_array_equal(y[window], x[window])
    assert np.count_nonzero(y) == np.count_nonzero(x[window])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.int32])
def test_blocks_add_into_one_place(machine, dtype):
    @lw.kernel
    def add_up(x, boxes, run):
        tile = lw.block.load(x[lw.block.index].tile((8, 128), 0))
        lw.tma_store(tile, boxes.box(0, 0), lw.shared(x.dtype, (8, 128), swizzle=128), op="add")
        row = lw.shared(x.dtype, 64)
        lw.block.load(x[lw.block.index, 0].tile(64, 0)).store(row)
        nv.fence_proxy_async()
        lw.block.sync()
        if lw.block.leader:
            lw.copy(row, run[:64], using=nv.cp_async_bulk, op="add")
            nv.cp_async_bulk_commit_group()
            nv.cp_async_bulk_wait_group(0)

    x, y, run = (whole_numbers(*shape, dtype=dtype) for shape in [(5, 7, 104), (7, 104), (64,)])
    expected = y + x.sum(0), run + x[:, 0, :64].sum(0)
    machine.run(add_up[5, 32], x, lw.TensorMap(y, (8, 128), swizzle=128), run)
    np.testing.assert_array_equal(y, expected[0])
    np.testing.assert_array_equal(run, expected[1])


@pytest.mark.parametrize(
    ("using", "stages", "cluster", "buffers"),
    [(nv.wgmma_mma_async, 3, 2, 2), (nv.wgmma_mma_async, 1, 1, 3), (nv.mma_sync, 2, 1, 1)],
)
def test_a_gemm_from_the_three_parts(machine, using, stages, cluster, buffers):
    @lw.kernel
    def gemm(a, b, c):
        consumers = lw.warps(0, 4)
        pipeline = lw.TmaPipeline(stages, (a, b), readers=consumers, multicast=(a,))
        acc = lw.Accumulator(consumers, lw.f32, (64, 64), using=using, inputs=a.dtype)
        scratch = lw.shared(c.dtype, (buffers, 64, 32), swizzle=128)
        steps = lw.cdiv(a.shape[1], 128)
        for row in range(0, a.shape[0], 64):
            if consumers.active:
                lw.tma_store(lw.mainloop(acc, pipeline, steps), c.at(row, 64 * lw.block.index), scratch)
            elif lw.warp.leader:
                for k in range(steps):
                    pipeline.load(a.at(row, 128 * k), b.box(lw.block.index, k))
        pipeline.close()

    a, b, c = whole_numbers(100, 328), whole_numbers(72, 328), whole_numbers(100, 72, dtype=np.float32)
    boxes = (64 // cluster, 128), (64, 128), (64, 32)
    maps = (lw.TensorMap(array, box, swizzle=128) for array, box in zip((a, b, c), boxes, strict=True))
    machine.run(gemm.configure(2, 160, cluster=cluster), *maps)
    np.testing.assert_array_equal(c, a.astype(float) @ b.T)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda m, s: lw.copy(m.box(0, 0), s, barrier=lw.Barrier(1), op="add"), "only what it stores"),
        (lambda m, s: lw.copy(s, m.box(0, 0), op="and"), 'op="and" into this destination'),
        (lambda m, s: lw.copy(s[0], s[1], op="add"), "using=nv.cp_async_bulk"),
        (lambda m, s: lw.TmaPipeline(2, m, readers=lw.block), "a tuple of tensor maps"),
        (lambda m, s: lw.TmaPipeline(2, (m,), readers=lw.block).load(), "a box for each"),
        (lambda m, s: lw.tma_store(lw.block.full(0, lw.f32, (8, 12)), m.box(0, 0), s), "not a row of boxes"),
        (lambda m, s: lw.tma_store(lw.block.full(0, lw.f32, (8, 8)), m.box(0, 0), s[0]), "scratch must be"),
        (lambda m, s: lw.mainloop(s, s, 1), "takes an accumulator"),
    ],
)
def test_refusals(use, message):
    @lw.kernel
    def refused(tensor_map):
        use(tensor_map, lw.shared(lw.f32, (8, 8)))

    with pytest.raises(lw.CompileError, match=message):
        refused[1, 32].compile(lw.TensorMap(whole_numbers(8, 8, dtype=np.float32), (8, 8)))
