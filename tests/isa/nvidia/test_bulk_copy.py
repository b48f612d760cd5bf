import numpy as np
import pytest
from isa.nvidia.test_tensor_copy import REDUCTIONS, copy_words, finish_stores, new_barrier, numbered, sync_cluster, wait

import lanewise as lw
from lanewise import nv


def test_each_lane_copies_its_own_size_there_and_back(machine, recorded):
    @lw.kernel
    def relay(x, y):
        t, stage, barrier = lw.thread_idx.x, lw.shared(lw.u16, (32, 40)), new_barrier()
        if t == 0:
            nv.mbarrier_arrive(barrier, expect_tx=8 * (16 + 32 + 48 + 64))
        lw.sync_threads()
        size = 16 * (t % 4 + 1)
        nv.cp_async_bulk_prefetch(x[t], size)
        nv.cp_async_bulk(stage[t, 8:], x[t], size, barrier, cache_hint="evict_first")
        wait(barrier)
        nv.cp_async_bulk(y[t], stage[t, 8:], size, cache_hint="evict_normal")
        finish_stores()

    x, y = numbered((32, 48)), np.zeros((32, 48), np.uint16)
    machine.run(relay[1, 32], x, y)
    np.testing.assert_array_equal(y, np.where(np.arange(48) < 8 * (np.arange(32)[:, None] % 4 + 1), x, 0))
    recorded(y)


def test_two_buffers_take_turns_to_be_stored(machine, recorded):
    @lw.kernel
    def count(y):
        t, stage = lw.thread_idx.x, lw.shared(lw.i32, (2, 64))
        for i in range(y.shape[0]):
            if t == 0:
                nv.cp_async_bulk_wait_group(1, read=True)
            lw.sync_threads()
            stage[i % 2, t] = 64 * i + t
            nv.fence_proxy_async("shared")
            lw.sync_threads()
            if t == 0:
                nv.cp_async_bulk(y[i], stage[i % 2], stage[0].nbytes)
                nv.cp_async_bulk_commit_group()
        if t == 0:
            nv.cp_async_bulk_wait_group(0)

    y = np.zeros((9, 64), np.int32)
    machine.run(count[1, 64], y)
    np.testing.assert_array_equal(y.ravel(), np.arange(y.size))
    recorded(y)


@pytest.mark.parametrize("mask", [0b1111, 0b1010], ids=bin)
def test_multicast_reaches_the_blocks_of_its_mask(machine, recorded, mask):
    @lw.kernel
    def share(x, y, mask):
        stage, barrier, receives = lw.shared(lw.u16, 64), new_barrier(), mask >> lw.cluster_rank & 1
        if lw.thread_idx.x == 0 and receives:
            nv.mbarrier_arrive(barrier, expect_tx=stage.nbytes)
        sync_cluster()
        if lw.thread_idx.x == 0 and lw.cluster_rank == 1:
            nv.cp_async_bulk(stage, x[lw.block_idx.x // 4], stage.nbytes, barrier, multicast=mask)
        if receives:
            wait(barrier)
            copy_words(stage, y[lw.block_idx.x])
        sync_cluster()

    x, y = numbered((2, 64)), np.zeros((8, 64), np.uint16)
    machine.run(share.configure(8, 32, cluster=4), x, y, mask)
    np.testing.assert_array_equal(y, [x[block // 4] * (mask >> block % 4 & 1) for block in range(8)])
    recorded(y)


def test_blocks_pass_their_shared_memory_round_a_cluster(machine, recorded):
    @lw.kernel
    def rotate(x, y):
        outbox, inbox, barrier = lw.shared(lw.u16, 128), lw.shared(lw.u16, 128), new_barrier()
        copy_words(x[lw.block_idx.x], outbox)
        nv.fence_proxy_async()
        if lw.thread_idx.x == 0:
            nv.mbarrier_arrive(barrier, expect_tx=inbox.nbytes)
        sync_cluster()
        if lw.thread_idx.x == 0:
            following = (lw.cluster_rank + 1) % 4
            nv.cp_async_bulk(nv.mapa(inbox, following), outbox, outbox.nbytes, nv.mapa(barrier, following))
        wait(barrier)
        copy_words(inbox, y[lw.block_idx.x])
        sync_cluster()

    x, y = numbered((8, 128)), np.zeros((8, 128), np.uint16)
    machine.run(rotate.configure(8, 32, cluster=4), x, y)
    np.testing.assert_array_equal(y, x[[3, 0, 1, 2, 7, 4, 5, 6]])
    recorded(y)


def reduction_case(dtype, ops, times):
    """The source, the destination with a row for each operation, and that after so many reductions."""
    numbers = np.random.default_rng(0).integers(0 if dtype.kind == "uint" else -6, 7, (len(ops) + 1, 32))
    x, *wanted = numbers.tolist()
    for _ in range(times):
        wanted = [list(map(REDUCTIONS[op], row, x)) for op, row in zip(ops, wanted, strict=True)]
    return numbers[0].astype(dtype.numpy), numbers[1:].astype(dtype.numpy), dict(zip(ops, wanted, strict=True))


BITWISE, ALL = "add min max and or xor", "add min max and or xor inc dec"


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        (lw.u32, ALL),
        *((dtype, BITWISE) for dtype in (lw.i32, lw.u64, lw.i64)),
        *((dtype, "add min max") for dtype in (lw.f16, lw.bf16)),
        *((dtype, "add") for dtype in (lw.f32, lw.f64)),
    ],
    ids=str,
)
def test_three_blocks_reduce_into_global_memory(machine, recorded, dtype, names):
    @lw.kernel
    def reduce(x, y):
        stage = lw.shared(dtype, 32)
        stage[lw.thread_idx.x] = x[lw.thread_idx.x]
        nv.fence_proxy_async()
        lw.sync_threads()
        if lw.thread_idx.x == 0:
            for row, op in enumerate(names.split()):
                nv.cp_reduce_async_bulk(y[row], stage, stage.nbytes, op=op)
            finish_stores()

    x, y, wanted = reduction_case(dtype, names.split(), 3)
    machine.run(reduce[3, 32], x, y)
    assert dict(zip(wanted, y.astype(np.int64).tolist(), strict=True)) == wanted
    recorded(y)


@pytest.mark.parametrize(("dtype", "names"), [(lw.u32, ALL), (lw.i32, BITWISE), (lw.u64, "add")], ids=str)
def test_a_block_reduces_into_another(machine, recorded, dtype, names):
    @lw.kernel
    def reduce(x, y):
        t, ops = lw.thread_idx.x, names.split()
        stage, totals, barrier = lw.shared(dtype, 32), lw.shared(dtype, (len(ops), 32)), new_barrier()
        stage[t] = x[t]
        for row in lw.unroll(len(ops)):
            totals[row, t] = y[row, t]
        nv.fence_proxy_async()
        if t == 0 and lw.cluster_rank == 0:
            nv.mbarrier_arrive(barrier, expect_tx=totals.nbytes)
        sync_cluster()
        if lw.cluster_rank == 0:
            wait(barrier)
            for row in lw.unroll(len(ops)):
                y[row, t] = totals[row, t]
        elif t == 0:
            for row, op in enumerate(ops):
                nv.cp_reduce_async_bulk(nv.mapa(totals[row], 0), stage, stage.nbytes, nv.mapa(barrier, 0), op=op)
        sync_cluster()

    x, y, wanted = reduction_case(dtype, names.split(), 1)
    machine.run(reduce.configure(2, 32, cluster=2), x, y)
    assert dict(zip(wanted, y.astype(np.int64).tolist(), strict=True)) == wanted
    recorded(y)


def test_f32_sums_keep_subnormal_numbers(machine, recorded):
    @lw.kernel
    def double(y):
        stage = lw.shared(lw.f32, 4)
        stage.store(y[0:4].load())
        nv.fence_proxy_async()
        nv.cp_reduce_async_bulk(y, stage, 16, op="add")
        finish_stores()

    y = np.full(4, 2.0**-140, np.float32)
    machine.run(double[1, 1], y)
    assert y.tolist() == [2.0**-139] * 4
    recorded(y)
