import os

import numpy as np
import pytest
from blackwell_chip import TARGET, finish, hand_over, run, small, staged
from numerics import assert_refused

import lanewise as lw
from lanewise import nv
from lanewise.layout import Layout, blocked, wgmma_layout


def numbered(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).reshape(shape).astype(dtype)


def test_columns_are_stored_sliced_and_loaded():
    @lw.kernel
    def swap_halves(x, y):
        with lw.tensor_memory(lw.block, 128) as memory:
            lw.block.load(x.tile(memory.shape, 0), memory.layout_for(lw.block)).store(memory)
            for half in range(2):
                lw.block.load(memory.tile((128, 64), (0, 1 - half))).store(y.tile((128, 64), (0, half)))

    x, y = numbered(128, 128), np.zeros((128, 128), np.float32)
    run(swap_halves[1, 128], x, y, expect="UTCATOMSWS STTM.x128 LDTM.x64")
    np.testing.assert_array_equal(y, np.roll(x, 64, axis=1))


def test_f32_is_read_as_packed_f16_and_by_single_columns():
    @lw.kernel
    def reinterpret(x, halves, columns):
        with lw.tensor_memory(lw.block, 32) as memory:
            lw.block.load(x.tile(memory.shape, 0), memory.layout_for(lw.block)).store(memory)
            (lw.block.load(memory[:, 5]) + 1).store(memory[:, 7])
            lw.block.load(memory.view(lw.f16)).store(halves)
            lw.block.load(memory[:, 6:9]).store(columns)

    x, halves, columns = numbered(128, 32), np.zeros((128, 64), np.float16), np.zeros((128, 3), np.float32)
    run(reinterpret[1, 128], x, halves, columns, expect="LDTM.x32 LDTM.x2")
    x[:, 7] = x[:, 5] + 1
    np.testing.assert_array_equal(halves.view(np.float32), x)
    np.testing.assert_array_equal(columns, x[:, 6:9])


@pytest.mark.parametrize("races", [True, False])
def test_memory_is_freed_on_every_way_out_and_allocated_again(races):
    @lw.kernel
    def in_turns(y):
        group = lw.warps(4, 8)
        for i in range(3 if group.active else 0):
            with lw.tensor_memory(group, 32, last=False) as memory:
                group.full(i + 1, lw.f32, memory[:, i].layout_for(group)).store(memory[:, i])
                group.load(memory[:, i]).store(y[lw.block.index])
                if i == lw.block.index:
                    return

    y = np.zeros((4, 128), np.float32)
    with lw.simulate(TARGET, races=races):
        in_turns[4, 256](y)
    assert (y.T == [1, 2, 3, 3]).all()


def test_two_buffers_of_64_rows_share_128_columns():
    @lw.kernel
    def interleave(x, y, raw):
        with lw.tensor_memory(lw.block, 128) as memory:
            buffers = memory.matrix((2, 64, 128))
            for i in range(2):
                lw.block.load(x[i], wgmma_layout("c", (64, 128))).store(buffers[i])
            for i in range(2):
                lw.block.load(buffers[i]).store(y[i])
            lw.block.load(memory).store(raw)

    x, y, raw = numbered(2, 64, 128), np.zeros((2, 64, 128), np.float32), np.zeros((128, 128), np.float32)
    run(interleave[1, 128], x, y, raw, expect="STTM.16dp256bit LDTM.16dp32bit")
    np.testing.assert_array_equal(y, x)
    np.testing.assert_array_equal(raw, x.reshape(2, 4, 16, 128).swapaxes(0, 1).reshape(128, 128))


def test_four_sliced_products_with_a_in_tensor_memory_add_to_a_preloaded_accumulator():
    @lw.kernel
    def sliced(a, b, c):
        group, done, right = lw.block, lw.Barrier(1), staged(b.tile((128, 128), 0))
        with lw.tensor_memory(group, 256) as memory:
            sums, left = memory.matrix((64, 128)), memory[:, 128:].view(lw.f16).matrix((64, 128))
            group.load(a, left.layout_for(group)).store(left)
            group.load(c, sums.layout_for(group)).store(sums)
            hand_over()
            if group.leader:
                for n, k in np.ndindex(2, 2):
                    part = sums.tile((64, 64), (0, n))
                    acc = lw.Accumulator(group, lw.f32, (64, 64), using=nv.tcgen05_mma, inputs=lw.f16, at=part)
                    lw.mma(acc, left.tile((64, 64), (0, k)), right.tile((64, 64), (k, n)))
                nv.tcgen05_commit(done)
            finish(done)
            group.load(sums).store(c)
        if group.leader:
            nv.mbarrier_inval(done.cell)

    a, b, c = small((64, 128), lw.f16), small((128, 128), lw.f16, 1), small((64, 128), lw.f32, 2)
    expected = c + a.astype(float) @ b.astype(float)
    run(sliced[1, 128], a, b, c, expect="UTCHMMA UTCBAR")
    np.testing.assert_array_equal(c, expected)


@lw.kernel
def copy_in(x, y, SHAPE: lw.Const, BLOCK: lw.Const, SWIZZLE: lw.Const):
    done, stage = lw.Barrier(1), lw.shared(x.dtype, SHAPE, swizzle=SWIZZLE)
    for i in range(SHAPE[0] // 16):
        lw.block.load(x.tile((16, SHAPE[1]), (i, 0))).store(stage.tile((16, SHAPE[1]), (i, 0)))
    nv.fence_proxy_async("shared")
    with lw.tensor_memory(lw.block, 256) as memory:
        matrix = memory.matrix(SHAPE, (128, BLOCK))
        if lw.block.leader:
            lw.copy(stage, matrix)
            nv.tcgen05_commit(done)
        finish(done)
        for i in range(SHAPE[0] // 128):
            lw.block.load(matrix.tile((128, SHAPE[1]), (i, 0))).store(y.tile((128, SHAPE[1]), (i, 0)))


@pytest.mark.parametrize("swizzle", [32, 64, 128])
@pytest.mark.parametrize("warps", [4, 8])
@pytest.mark.parametrize(("shape", "block"), [((128, 128), 128), ((256, 128), 64), ((128, 128), 16)])
def test_a_copy_from_shared_memory(shape, block, warps, swizzle):
    x, y = numbered(*shape), np.zeros(shape, np.float32)
    is_built = (block, warps, swizzle) in ((128, 4, 32), (64, 8, 64), (16, 8, 128)) or os.getenv("LANEWISE_TEST_ALL")
    run(copy_in[1, 32 * warps], x, y, shape, block, swizzle, expect="UTCCP LDTM" if is_built else None)
    np.testing.assert_array_equal(y, x)


@pytest.mark.parametrize(
    ("rows", "places", "expected"),
    [
        (128, lambda memory: memory, np.arange(128)),
        (64, lambda memory: memory.reshape(2, 64, 4), np.arange(128) % 64),
        (64, lambda memory: memory.reshape(2, 2, 32, 4).permute(1, 0, 2, 3).reshape(2, 64, 4), np.r_[:32, :64, 32:64]),
        (32, lambda memory: memory.reshape(4, 32, 4), np.arange(128) % 32),
    ],
)
def test_a_source_that_broadcasts_is_repeated_in_other_lanes(rows, places, expected):
    @lw.kernel
    def repeat(x, y):
        done, stage = lw.Barrier(1), staged(x.tile((rows, 4), 0), None)
        with lw.tensor_memory(lw.block, 32) as memory:
            if lw.block.leader:
                lw.copy(stage, places(memory[:, :4]))
                nv.tcgen05_commit(done)
            finish(done)
            lw.block.load(memory[:, :4]).store(y)

    x, y = numbered(rows, 4), np.zeros((128, 4), np.float32)
    run(repeat[1, 128], x, y, expect="UTCCP")
    np.testing.assert_array_equal(y, x[expected])


@lw.kernel
def product(a, b, c, SHAPE: lw.Const, SWIZZLE: lw.Const = 128, TURNED: lw.Const = False):
    """In a cluster, each block has its half of the rows of a, and of the columns of b."""
    (m, n, k), blocks, own, done = SHAPE, lw.cluster.blocks, lw.cluster_rank, lw.Barrier(1)
    left = staged(a.tile((m // blocks, k), (own, 0)), SWIZZLE, TURNED)
    right = staged(b.tile((k, n // blocks), (0, own)), SWIZZLE, not TURNED)
    with lw.tensor_memory(lw.block, 512, pair=blocks == 2) as memory:
        shape, inputs = (m // blocks, n), (a.dtype, b.dtype)
        acc = lw.Accumulator(lw.block, c.dtype, shape, using=nv.tcgen05_mma, inputs=inputs, at=memory)
        acc.store(1)
        hand_over(lw.cluster)
        if lw.cluster.leader:
            lw.mma(acc, left, right)
            nv.tcgen05_commit(done, 3 if blocks == 2 else None, cta_group=blocks)
        finish(done)
        acc.load().store(c.tile(shape, (own, 0)))


@pytest.mark.parametrize(
    ("atype", "btype", "dtype", "shape", "options"),
    [
        (lw.bf16, lw.bf16, lw.f32, (128, 24, 64), ()),
        (lw.f16, lw.f16, lw.f16, (64, 32, 32), (32, True)),
        (lw.f16, lw.f16, lw.f32, (192, 64, 32), (64, True)),
        (lw.f32, lw.f32, lw.f32, (256, 8, 32), ()),
        (lw.e4m3, lw.e5m2, lw.f32, (128, 128, 64), (64, True)),
        (lw.i8, lw.u8, lw.i32, (64, 288, 32), (32,)),
    ],
    ids=str,
)
def test_products(atype, btype, dtype, shape, options):
    m, n, k = shape
    a, b, c = small((m, k), atype), small((k, n), btype, 1), np.zeros((m, n), dtype.numpy)
    run(product[1, 128], a, b, c, shape, *options)
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float) + 1)


@pytest.mark.parametrize("strides", [((8, 128), (1, 64)), ((1, 64), (8, 1024))], ids=["K-major", "MN-major"])
def test_operands_in_core_matrices_with_no_swizzle(strides):
    @lw.kernel
    def square(a, c):
        done, stage = lw.Barrier(1), lw.shared(lw.f16, Layout(((8, 16), (8, 2)), strides))
        lw.block.load(a.tile(stage.shape, 0)).store(stage)
        nv.fence_proxy_async("shared")
        with lw.tensor_memory(lw.block, 32) as memory:
            acc = lw.Accumulator(lw.block, lw.f32, (128, 32), using=nv.tcgen05_mma, inputs=lw.f16, at=memory)
            if lw.block.leader:
                lw.mma(acc, stage, stage[:32].T, accumulate=False)
                nv.tcgen05_commit(done)
            finish(done)
            acc.load().store(c)

    a, c = small((128, 16), lw.f16), np.zeros((128, 32), np.float32)
    run(square[1, 128], a, c)
    np.testing.assert_array_equal(c, a @ a[:32].T)


@pytest.mark.parametrize("m", [128, 256])
def test_a_pair_of_blocks_shares_a_product(m):
    a, b, c = small((m, 64), lw.bf16), small((64, 32), lw.bf16, 1), np.zeros((m, 32), np.float32)
    run(product.configure(2, 128, cluster=2), a, b, c, (m, 32, 64))
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float) + 1)


def test_a_pair_fills_a_ring_whose_full_barriers_are_in_the_even_block():
    @lw.kernel
    def ring_of_pairs(a, b, c):
        own, stages = lw.cluster_rank, lw.shared(lw.f16, (2, 144, 64), swizzle=128)
        pipeline, done = lw.Pipeline(2, readers=lw.warps(1, 2)), lw.Barrier(1)
        with lw.tensor_memory(lw.block, 32, pair=True) as memory:
            acc = lw.Accumulator(lw.block, lw.f32, (128, 32), using=nv.tcgen05_mma, inputs=lw.f16, at=memory)
            if lw.block.rank == 0:
                for k in range(5):
                    s, full = pipeline.acquire()
                    if own == 0:
                        full.arrive(expect_tx=2 * stages[0].nbytes)
                    lw.copy(a.box(own, k), stages[s, :128], barrier=nv.mapa(full.cell, 0), cta_group=2)
                    lw.copy(b.box(own, k), stages[s, 128:], barrier=nv.mapa(full.cell, 0), cta_group=2)
            elif lw.cluster.rank == 32:
                for k in range(5):
                    s = pipeline.wait()
                    lw.mma(acc, stages[s, :128], stages[s, 128:].T, accumulate=k > 0)
                    nv.tcgen05_commit(pipeline.empty[s], 3, cta_group=2)
                nv.tcgen05_commit(done, 3, cta_group=2)
            finish(done)
            acc.load().store(c.tile((128, 32), (own, 0)))

    a, b, c = small((256, 320), lw.f16), small((32, 320), lw.f16, 1), np.zeros((256, 32), np.float32)
    maps = lw.TensorMap(a, (128, 64), swizzle=128), lw.TensorMap(b, (16, 64), swizzle=128)
    run(ring_of_pairs.configure(2, 128, cluster=2), *maps, c, expect="UTMALDG.2D.2CTA UTCHMMA.2CTA UTCBAR.2CTA")
    np.testing.assert_array_equal(c, a.astype(float) @ b.astype(float).T)


@lw.kernel
def scaled_product(a, b, a_scales, b_scales, c, INPUTS: lw.Const, COUNT: lw.Const):
    """One side's scales come through shared memory, and the other's through registers."""
    group, done, left, right = lw.block, lw.Barrier(1), staged(a.tile((128, 128), 0)), staged(b.tile((64, 128), 0))
    chunks = lw.shared(a_scales.dtype, Layout(((32, 4), (4, COUNT // 4)), ((16, 4), (1, 512))))
    group.load(a_scales.tile(chunks.shape, 0)).store(chunks)
    nv.fence_proxy_async("shared")
    with lw.tensor_memory(group, 128) as memory:
        acc = lw.Accumulator(group, lw.f32, (128, 64), using=nv.tcgen05_mma, inputs=INPUTS, at=memory)
        by_row = memory[:, 64:].view(a_scales.dtype).scales((128, COUNT))
        by_column = memory[:, 96:].view(b_scales.dtype).scales((64, COUNT))
        group.load(b_scales.tile((64, COUNT), 0).broadcast_to(by_column.shape), by_column.layout_for(group)).store(
            by_column
        )
        hand_over()
        if group.leader:
            lw.copy(chunks, by_row)
            lw.mma(acc, left, right.T, accumulate=False, scales=(by_row, by_column))
            nv.tcgen05_commit(done)
        finish(done)
        acc.load().store(c)


@pytest.mark.parametrize(
    ("inputs", "scale", "count"), [(lw.e4m3, lw.e8m0, 4), (lw.e2m1, lw.e8m0, 8), (lw.e2m1, lw.e4m3, 16)], ids=str
)
def test_block_scaled_products(inputs, scale, count):
    k, rng = 1024 // inputs.bits, np.random.default_rng(0)
    numbers = [small((rows, k), inputs, rows) for rows in (128, 64)]
    scales = [(2.0 ** rng.integers(-2, 3, (rows, count))).astype(scale.numpy) for rows in (128, 64)]
    a, b = (x.astype(float) * s.astype(float).repeat(k // count, 1) for x, s in zip(numbers, scales, strict=True))
    if inputs is lw.e2m1:
        numbers = [x.view(np.uint8)[:, ::2] | x.view(np.uint8)[:, 1::2] << 4 for x in numbers]
    c = np.zeros((128, 64), np.float32)
    run(scaled_product[1, 128], *numbers, *scales, c, inputs, count, expect="UTCCP MMA")
    np.testing.assert_array_equal(c, a @ b.T)


def memory(columns=64):
    return lw.tensor_memory(lw.block, columns).__enter__()


def accumulator(shape=(128, 64), **options):
    return lw.Accumulator(lw.block, lw.f32, shape, using=nv.tcgen05_mma, **{"inputs": lw.f16} | options)


def stage(dtype=lw.f16, shape=(128, 64)):
    return lw.shared(dtype, shape, swizzle=128)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: memory(48), "one of 32, 64, 128, 256, 512"),
        (lambda x: lw.tensor_memory(lw.warp, 32), "cannot allocate"),
        (lambda x: lw.tensor_memory(lw.block, 32, pair=True), "cluster of an even size"),
        (lambda x: memory()[0, 0], "only whole warps"),
        (lambda x: memory().store(0), "only whole warps"),
        (lambda x: lw.copy(memory()[0], x), "only whole warps"),
        (lambda x: lw.block.load(memory(), blocked((128, 64), 128)), "no tcgen05 instruction moves"),
        (lambda x: lw.block.load(memory().view(lw.f16)[:, ::2]), "no tcgen05 instruction moves"),
        (lambda x: lw.block.load(memory().view(lw.f16)[:, 1:3]), "start on a whole column"),
        (lambda x: lw.block.load(memory()[:, :1].broadcast_to((128, 8))), "no tcgen05 instruction moves"),
        (lambda x: lw.block.load(memory(), mask=False), "takes no mask"),
        (lambda x: lw.block.load(memory().tile((128, 48), (0, 1))), "no edge"),
        (lambda x: lw.warps(2, 6).load(memory()), "multiple of 4 warps"),
        (lambda x: lw.warps(0, 2).load(memory()), "64 threads cannot share"),
        (lambda x: memory().matrix((256, 64)), "needs 128 columns"),
        (lambda x: memory().matrix((96, 8)), "cannot be cut"),
        (lambda x: memory()[:64].matrix((64, 8)), "all 128 lanes"),
        (lambda x: memory().scales((128, 4)), "scales are bytes"),
        (lambda x: lw.copy(x, memory()), "from shared memory"),
        (lambda x: lw.copy(stage(lw.f32, (64, 64)), memory()[:64]), "all 128 lanes"),
        (lambda x: lw.copy(lw.shared(lw.f32, (128, 64)), memory()), "no tcgen05.cp copies"),
        (lambda x: accumulator(), "pass at=memory"),
        (lambda x: accumulator((64, 64), at=memory()[:64]), "in blocks of 64 × 64"),
        (lambda x: accumulator(at=memory()).a_layout(16), "no operand in registers"),
        (lambda x: lw.mma(accumulator(at=memory()), lw.block.load(stage()), stage()[:64]), "reads b from shared"),
        (lambda x: lw.mma(accumulator(at=memory()), stage(), stage()[:64], scales=(1, 2)), "scales must be a pair"),
    ],
)
def test_misuse_is_refused(use, message):
    @lw.kernel
    def refused(x):
        use(x)

    with pytest.raises(lw.CompileError, match=message):
        refused[1, 256].compile(np.zeros(64, np.float32), target=TARGET)


def test_other_targets_have_no_tensor_memory():
    assert_refused(lambda x: lw.tensor_memory(lw.block, 32).__enter__(), "needs sm_100a", "sm_120")


def test_one_column_of_a_matrix_of_64_rows_is_stored_alone():
    @lw.kernel
    def mark(y):
        with lw.tensor_memory(lw.block, columns=64) as memory:
            matrix = memory.matrix((64, 128), block=(64, 64))
            lw.block.full(1.0, lw.f32, matrix.layout_for(lw.block)).store(matrix)
            column = matrix[:, 32:33]
            lw.block.full(2.0, lw.f32, column.layout_for(lw.block)).store(column)
            lw.block.load(matrix).store(y)

    y = np.zeros((64, 128), np.float32)
    with lw.simulate("sm_100a"):
        mark[1, 128](y)
        mark[1, 128].compile(y)
    np.testing.assert_array_equal(y, np.broadcast_to(1 + (np.arange(128) == 32), y.shape))
