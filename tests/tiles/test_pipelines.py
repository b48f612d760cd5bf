import itertools

import ml_dtypes
import numpy as np
import pytest
from numerics import assert_refused

import lanewise as lw
from lanewise import nv


@lw.kernel
def column_sums(x, sums, STAGES: lw.Const):
    """One warp writes rows into the pipeline with ordinary stores, and two others add them up."""
    stage, writer, readers = lw.shared(x.dtype, (STAGES, 64)), lw.warps(0, 1), lw.warps(1, 3)
    pipeline = lw.Pipeline(STAGES, readers, writers=writer.size)
    lw.block.sync()
    if writer.active:
        for i in range(len(x)):
            s, full = pipeline.acquire()
            writer.load(x[i].tile(64, 0)).store(stage[s])
            full.arrive()
    else:
        total = lw.i32(0)
        for i in range(len(x)):
            total += stage[pipeline.wait(), 63 - readers.rank]
            pipeline.release()
        sums[63 - readers.rank] = total


@pytest.mark.parametrize("stages", [1, 2, 3])
def test_a_ring_hands_over_every_stage_in_order(machine, stages):
    x, sums = np.random.default_rng(0).integers(0, 999, (11, 64), np.int32), np.zeros(64, np.int32)
    machine.run(column_sums[1, 96], x, sums, stages)
    np.testing.assert_array_equal(sums, x.sum(axis=0))


def test_a_ring_needs_no_more_than_ampere():
    x, sums = np.ones((5, 64), np.int32), np.zeros(64, np.int32)
    with lw.simulate("sm_80"):
        column_sums[1, 96](x, sums, 2)
        assert column_sums[1, 96].compile(x, sums, 2).local_bytes == 0
    assert (sums == 5).all()


def test_a_barrier_hands_data_to_another_block(machine):
    @lw.kernel
    def swap(y):
        inbox, delivered, other = lw.shared(lw.i32, 32), lw.Barrier(32), 1 - lw.cluster_rank
        lw.cluster.sync()
        nv.mapa(inbox, other)[lw.block.rank] = lw.cluster.rank
        delivered.arrive(block=other, scope="cluster")
        delivered.wait(0, scope="cluster")
        y[lw.cluster.rank] = inbox[31 - lw.block.rank]

    y = np.zeros(64, np.int32)
    machine.run(swap.configure(2, 32, cluster=2), y)
    np.testing.assert_array_equal(y, np.arange(64)[::-1])


@lw.kernel(max_registers=168)
def gemm(a, b, bias, c, STAGES: lw.Const = 4):
    """c = relu(a @ b.T + bias). Two blocks make a 256 × 256 tile; each fetches half of b for both."""
    a_stage = lw.shared(a.dtype, (STAGES, 128, 64), swizzle=128)
    b_stage = lw.shared(b.dtype, (STAGES, 256, 64), swizzle=128)
    c_stage = lw.shared(c.dtype, (2, 2, 64, 64), swizzle=128)
    loader, workers = lw.warps(0, 4), lw.warps(4, 12)
    pipeline = lw.Pipeline(STAGES, readers=workers, across=lw.cluster)
    lw.cluster.sync()

    half, steps = lw.cluster_rank, lw.cdiv(a.shape[1], 64)
    tiles = lw.cdiv(c.shape[0], 256), lw.cdiv(c.shape[1], 256)
    work = range(lw.cluster.index, tiles[0] * tiles[1], lw.cluster.count)

    if loader.active:
        nv.setmaxnreg(40, action="dec")
        if loader.leader:
            for t in work:
                m, n = lw.raster(t, tiles, band=8)
                for k in range(steps):
                    s, full = pipeline.acquire(a_stage[0].nbytes + b_stage[0].nbytes)
                    b_half = b_stage[s].tile((128, 64), (half, 0))
                    lw.copy(a.box(2 * m + half, k), a_stage[s], barrier=full)
                    lw.copy(b.box(2 * n + half, k), b_half, barrier=full, multicast=0b11)
    else:
        nv.setmaxnreg(232, action="inc")
        group = workers.split(128)
        acc = lw.Accumulator(group, lw.f32, (64, 256), using=nv.wgmma_mma_async, inputs=a.dtype)
        for t in work:
            m, n = lw.raster(t, tiles, band=8)
            for k in range(steps):
                s = pipeline.wait()
                lw.mma(acc, a_stage[s].tile((64, 64), (group.index, 0)), b_stage[s].T, accumulate=k > 0)
                nv.wgmma_wait_group(1)
                if k > 0:
                    pipeline.release()
            nv.wgmma_wait_group(0)
            pipeline.release()

            result = acc.load()
            for j in lw.unroll(4):
                part, buffer = result.tile((64, 64), (0, j)), c_stage[group.index, j % 2]
                part += lw.f32(group.load(bias.tile(64, 4 * n + j), part.layout))
                if group.leader:
                    nv.cp_async_bulk_wait_group(1, read=True)
                group.sync()
                lw.maximum(part, 0).store(buffer)
                nv.fence_proxy_async()
                group.sync()
                if group.leader:
                    lw.copy(buffer, c.box(4 * m + 2 * half + group.index, 4 * n + j))
                    nv.cp_async_bulk_commit_group()
        if group.leader:
            nv.cp_async_bulk_wait_group(0)
    lw.cluster.sync()


def test_a_persistent_product_over_a_cluster(machine):
    random = np.random.default_rng(0)
    a, b, bias = (random.integers(-1, 2, shape).astype(ml_dtypes.bfloat16) for shape in ((300, 328), (264, 328), 264))
    c = np.zeros((300, 264), a.dtype)
    maps = [lw.TensorMap(t, (128, 64), swizzle=128) for t in (a, b)]
    machine.run(gemm.configure(4, 384, cluster=2), *maps, bias, lw.TensorMap(c, (64, 64), swizzle=128))
    np.testing.assert_array_equal(c, np.maximum(a.astype(float) @ b.astype(float).T + bias.astype(float), 0))


@pytest.mark.parametrize(("shape", "band"), [((5, 3), 2), ((4, 4), 8), ((1, 7), 1), ((6, 2), 3)])
def test_raster_visits_each_tile_once_a_band_at_a_time(machine, shape, band):
    @lw.kernel
    def visit(places, rows, columns, band):
        places[lw.block.rank, 0], places[lw.block.rank, 1] = lw.raster(lw.block.rank, (rows, columns), band)

    expected = sorted(itertools.product(*map(range, shape)), key=lambda tile: (tile[0] // band, tile[1], tile[0]))
    places = np.zeros((len(expected), 2), np.int32)
    machine.run(visit[1, len(expected)], places, *shape, band)
    np.testing.assert_array_equal(places, expected)
    assert [lw.raster(i, shape, band) for i in range(len(expected))] == expected


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: lw.Pipeline(0, lw.block), "stages must be"),
        (lambda x: lw.Pipeline(2, lw.block.split(8)), "whole warps"),
        (lambda x: lw.Pipeline(2, lw.block, across=lw.warp), "across must be"),
        (lambda x: lw.Barrier(1, 4).wait(0), "an array of 4 barriers"),
        (lambda x: lw.Barrier(0), "count must be"),
        (lambda x: lw.raster(0, (1, 1), 0), "band must be"),
    ],
)
def test_bad_settings_are_refused(use, message):
    assert_refused(use, message, threads=64)
