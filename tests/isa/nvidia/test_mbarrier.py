"""mbarriers, and the copies and remote accesses that complete on them."""

import numpy as np
import pytest
from machines import findings
from sim.expectations import marked_lines

import lanewise as lw
from lanewise import nv


@lw.device
def wait(barrier, parity=None, **modifiers):
    """Gives up in the end, so that a fault is a wrong result and not a hung GPU."""
    for _ in range(100_000):
        if nv.mbarrier_try_wait(barrier, parity, **modifiers):
            break


def sync_cluster():
    nv.barrier_cluster_arrive()
    nv.barrier_cluster_wait()


def test_mbarrier_phases(machine, recorded):
    @lw.kernel
    def relay(y, fresh, rounds):
        stage, full, free = lw.shared(lw.i32, 32), lw.shared(lw.u64, 1), lw.shared(lw.u64, 1)
        if lw.thread_idx.x == 0:
            nv.mbarrier_init(full, 32)
            nv.mbarrier_init(free, 32)
            fresh[0:2] = lw.vector([nv.mbarrier_try_wait(full, parity) for parity in (0, 1)])
        lw.sync_threads()
        for i in range(rounds):
            if lw.warp_idx == 1:
                wait(free, (i + 1) % 2)
                stage[lw.lane_idx] = 100 * i + lw.lane_idx
                nv.mbarrier_arrive(full)
            else:
                wait(full, i % 2)
                y[i, lw.lane_idx] = stage[31 - lw.lane_idx]
                nv.mbarrier_arrive(free)

    y, fresh = np.zeros((5, 32), np.int32), np.zeros(2, bool)
    machine.run(relay[1, 64], y, fresh, 5)
    np.testing.assert_array_equal(y, 100 * np.arange(5)[:, None] + np.arange(31, -1, -1))
    assert fresh.tolist() == [False, True]
    recorded(y)


STEPS = {
    "arrive": lambda barrier, n: nv.mbarrier_arrive(barrier, n),
    "arrive_tx": lambda barrier, n: nv.mbarrier_arrive(barrier, expect_tx=n),
    "drop": lambda barrier, n: nv.mbarrier_arrive_drop(barrier, n),
    "drop_tx": lambda barrier, n: nv.mbarrier_arrive_drop(barrier, expect_tx=n),
    "expect": lambda barrier, n: nv.mbarrier_expect_tx(barrier, n),
    "complete": lambda barrier, n: nv.mbarrier_complete_tx(barrier, n),
    "renew": lambda barrier, n: (nv.mbarrier_inval(barrier), nv.mbarrier_init(barrier, n)),
}
# A barrier starts with a count of 3. After each step comes the parity of the phase that it is then in.
SCRIPTS = {
    "counts": "arrive 2 0, arrive 1 1, arrive 3 0, arrive 1 0, arrive 1 0, arrive 1 1",
    "bytes_last": "arrive_tx 16 0, expect 32 0, arrive 2 0, complete 40 0, complete 8 1, arrive 3 0",
    "bytes_first": "expect 16 0, complete 16 0, arrive 2 0, arrive_tx 0 1",
    "bytes_before_they_are_expected": "complete 16 0, arrive 2 0, arrive_tx 16 1",
    "drop": "drop 1 0, arrive 2 1, arrive 1 1, arrive 1 0, arrive 2 1",
    "drop_ends_the_phase": "arrive 1 0, drop 2 1, arrive 1 0, arrive 1 1",
    "drop_with_bytes": "drop_tx 8 0, arrive 2 0, complete 8 1, arrive 2 0",
    "renew": "arrive 3 1, arrive 1 1, renew 2 0, arrive 1 0, arrive 1 1",
    "largest_counts": "renew 1048575 0, expect 1048575 0, arrive 1048575 0, complete 1048575 1",
}


@lw.kernel
def follow(kinds, amounts, done):
    barrier = lw.shared(lw.u64, 1)
    nv.mbarrier_init(barrier, 3)
    for i in range(kinds.shape[0]):
        for kind, step in enumerate(STEPS.values()):
            if kinds[i] == kind:
                step(barrier, amounts[i])
        nv.nanosleep(1000)
        for parity in lw.unroll(2):
            done[i, parity] = nv.mbarrier_test_wait(barrier, parity)


@pytest.mark.parametrize("script", SCRIPTS)
def test_what_completes_a_phase(machine, recorded, script):
    names, amounts, parities = zip(*(step.split() for step in SCRIPTS[script].split(",")), strict=True)
    kinds, done = np.array([list(STEPS).index(name) for name in names], np.int32), np.zeros((8, 2), np.int32)
    machine.run(follow[1, 1], kinds, np.array(amounts, np.uint32), done)
    assert done[: len(kinds)].tolist() == [[int(parity), 1 - int(parity)] for parity in parities]
    recorded(done)


@pytest.mark.parametrize("relaxed", [False, True])
def test_a_state_token_names_the_phase(machine, recorded, relaxed):
    @lw.kernel
    def swap(y, early, rounds):
        t, stage, barrier = lw.thread_idx.x, lw.shared(lw.i32, (2, 64)), lw.shared(lw.u64, 2)
        if t == 0:
            nv.mbarrier_init(barrier.at(0), 64)
            nv.mbarrier_init(barrier.at(1), 2)
            early[0] = nv.mbarrier_test_wait(barrier.at(1), state=nv.mbarrier_arrive(barrier.at(1)))
        lw.sync_threads()
        for i in range(rounds):
            stage[i % 2, t] = 100 * i + t
            if relaxed:
                nv.fence(scope="cta")
                wait(barrier, state=nv.mbarrier_arrive(barrier, order="relaxed"), order="relaxed", suspend_ns=1000)
                nv.fence(scope="cta")
            else:
                wait(barrier, state=nv.mbarrier_arrive(barrier))
            y[i, t] = stage[i % 2, 63 - t]
            lw.sync_threads()  # nobody falls two phases behind

    y, early = np.zeros((3, 64), np.int32), np.ones(1, bool)
    machine.run(swap[1, 64], y, early, 3)
    np.testing.assert_array_equal(y, 100 * np.arange(3)[:, None] + np.arange(63, -1, -1))
    assert not early[0]
    recorded(y)


@pytest.mark.parametrize("threads", [1, 32])
def test_pending_count_is_that_before_each_lanes_arrival(machine, recorded, threads):
    @lw.kernel
    def count(y):
        barrier = lw.shared(lw.u64, 1)
        if lw.thread_idx.x == 0:
            nv.mbarrier_init(barrier, 200)
        for k, (arrive, n) in enumerate([(nv.mbarrier_arrive, 3), (nv.mbarrier_arrive_drop, 1)]):
            lw.sync_threads()
            y[k, lw.thread_idx.x] = nv.mbarrier_pending_count(arrive(barrier, n, no_complete=True))

    y = np.zeros((2, threads), np.int32)
    machine.run(count[1, threads], y)
    y = -np.sort(-y)
    assert y.tolist() == [[200 - 3 * i for i in range(threads)], [200 - 3 * threads - i for i in range(threads)]]
    recorded(y)


def test_another_block_counts_bytes_and_drops_out(machine, recorded):
    @lw.kernel
    def signal(done):
        barrier, is_first = lw.shared(lw.u64, 1), lw.cluster_rank == 0
        nv.mbarrier_init(barrier, 4)
        nv.fence_mbarrier_init()
        remote = nv.mapa(barrier, 0)
        steps = [
            lambda: nv.mbarrier_expect_tx(remote, 32, scope="cluster"),
            lambda: nv.mbarrier_arrive(remote, 2, scope="cluster"),
            lambda: nv.mbarrier_arrive_drop(remote, order="relaxed", scope="cluster"),
            lambda: nv.mbarrier_arrive(remote, expect_tx=16, scope="cluster"),
            lambda: nv.mbarrier_complete_tx(remote, 48, scope="cluster"),
            lambda: nv.mbarrier_arrive(remote, 3, scope="cluster"),
        ]
        for k, step in enumerate(steps):
            sync_cluster()
            if not is_first:
                step()
            sync_cluster()
            if is_first:
                nv.nanosleep(10_000)
                for parity in lw.unroll(2):
                    done[parity, k] = nv.mbarrier_test_wait(barrier, parity, scope="cluster")

    done = np.zeros((2, 6), np.int32)
    machine.run(signal.configure(2, 1, cluster=2), done)
    assert done.tolist() == [[0, 0, 0, 0, 1, 0], [1, 1, 1, 1, 0, 1]]
    recorded(done)


def test_remote_atomics_and_arrivals(machine, recorded):
    @lw.kernel
    def gather(y):
        total, done = lw.shared(lw.i32, 1), lw.shared(lw.u64, 1)
        if lw.thread_idx.x == 0:
            total[0] = 0
            nv.mbarrier_init(done, 64)
            nv.fence_mbarrier_init()
        sync_cluster()
        lw.atomic_add(nv.mapa(total, 1), 0, lw.block_idx.x * 32 + lw.thread_idx.x, scope="cluster")
        nv.mbarrier_arrive(nv.mapa(done, 1), scope="cluster")
        if lw.cluster_rank == 1 and lw.thread_idx.x == 0:
            wait(done, 0, scope="cluster")
            y[lw.block_idx.x // 2] = total[0]
        sync_cluster()

    y = np.zeros(2, np.int32)
    machine.run(gather.configure(4, 32, cluster=2), y)
    assert y.tolist() == [sum(range(64)), sum(range(64, 128))]
    recorded(y)


@pytest.mark.parametrize(("dtype", "n"), [(lw.f32, 1), (lw.i32, 2), (lw.f32, 4), (lw.f64, 1), (lw.u64, 2)], ids=str)
def test_st_async_passes_values_round_a_cluster(machine, recorded, dtype, n):
    @lw.kernel
    def rotate(x, y):
        b, t, next_rank = lw.block_idx.x, lw.thread_idx.x, (lw.cluster_rank + 1) % 4
        inbox, arrived = lw.shared(dtype, (32, n)), lw.shared(lw.u64, 1)
        if t == 0:
            nv.mbarrier_init(arrived, 1)
            nv.mbarrier_expect_tx(arrived, inbox.nbytes // 2)
            nv.mbarrier_arrive(arrived, expect_tx=inbox.nbytes // 2)
            nv.fence_mbarrier_init()
        sync_cluster()
        nv.st_async(nv.mapa(inbox[t], next_rank), lw.vector(x[b, t, 0:n]), nv.mapa(arrived, next_rank))
        wait(arrived, 0, scope="cluster")
        y[b, t, 0:n] = inbox[t]
        sync_cluster()

    x = np.arange(8 * 32 * n).reshape(8, 32, n).astype(dtype.numpy)
    y = np.zeros_like(x)
    machine.run(rotate.configure(8, 32, cluster=4), x, y)
    np.testing.assert_array_equal(y, x[[3, 0, 1, 2, 7, 4, 5, 6]])
    recorded(y)


@pytest.mark.parametrize(
    ("dtype", "ops"),
    [(lw.i32, "add min max and or xor"), (lw.u32, "min max"), (lw.i64, "add")],
    ids=["i32", "u32", "i64"],
)
def test_red_async_reduces_into_the_other_block(machine, recorded, dtype, ops):
    ops = ops.split()

    @lw.kernel
    def reduce(x, y):
        b, t, other = lw.block_idx.x, lw.thread_idx.x, 1 - lw.cluster_rank
        totals, arrived = lw.shared(dtype, (len(ops), 8)), lw.shared(lw.u64, 1)
        if t < 8:
            totals[:, t] = x[1 - b, 32 + t]
        if t == 0:
            nv.mbarrier_init(arrived, 1)
            nv.mbarrier_arrive(arrived, expect_tx=32 * len(ops) * dtype.itemsize)
            nv.fence_mbarrier_init()
        sync_cluster()
        for k, op in enumerate(ops):
            nv.red_async(nv.mapa(totals, other).at(k, t % 8), x[b, t], nv.mapa(arrived, other), op=op)
        wait(arrived, 0, scope="cluster")
        if t < 8:
            y[1 - b, 0 : len(ops), t] = totals[:, t]
        sync_cluster()

    x = np.random.default_rng(0).integers(dtype.lowest, dtype.highest, (2, 40), dtype.numpy)
    y = np.zeros((2, len(ops), 8), dtype.numpy)
    machine.run(reduce.configure(2, 32, cluster=2), x, y)
    for k, op in enumerate(ops):
        combine = {"add": np.add, "min": np.minimum, "max": np.maximum}.get(op) or getattr(np, f"bitwise_{op}")
        np.testing.assert_array_equal(y[:, k], combine.reduce(x.reshape(2, 5, 8), 1, dtype.numpy), err_msg=op)
    recorded(y)


@pytest.mark.parametrize("size", [4, 8, 16])
def test_cp_async_copies_and_pads(machine, recorded, size):
    @lw.kernel
    def copy(x, y):
        t, stage = lw.thread_idx.x, lw.shared(lw.u8, (2, 32, size))
        nv.cp_async(stage[0, t], x[t], size)
        nv.cp_async_commit_group()
        nv.cp_async(stage[1, t], x[t], size, t % (size + 1), cache="ca")
        nv.cp_async_commit_group()
        for group in lw.unroll(2):
            nv.cp_async_wait_group(1 - group)
            y[group, t, 0:size] = stage[group, t]

    x, y = np.random.default_rng(0).integers(1, 256, (32, size), np.uint8), np.zeros((2, 32, size), np.uint8)
    machine.run(copy[1, 32], x, y)
    np.testing.assert_array_equal(y, [x, np.where(np.arange(size) < np.arange(32)[:, None] % (size + 1), x, 0)])
    recorded(y)


@pytest.mark.parametrize("completion", ["noinc", "extra_arrival", "wait_all"])
def test_a_masked_cp_async_of_20_rows_leaves_12_of_zeros(machine, recorded, completion):
    @lw.kernel
    def copy(x, y):
        t, stage, full = lw.thread_idx.x, lw.shared(lw.f32, (32, 16)), lw.shared(lw.u64, 1)
        row, column = t // 4, t % 4 * 4
        stage[row, column : column + 4] = -1.0
        if t == 0:
            nv.mbarrier_init(full, 128)
        lw.sync_threads()
        source, size = x.at(min(row, x.shape[0] - 1), column), lw.where(row < x.shape[0], 16, 0)
        nv.cp_async(stage.at(row, column), source, 16, size, cache_hint="evict_first", prefetch=128)
        if completion == "wait_all":
            nv.cp_async_wait_all()
        else:
            nv.cp_async_mbarrier_arrive(full, noinc=completion == "noinc")
        if completion != "noinc":
            nv.mbarrier_arrive(full)
        wait(full, 0)
        y[31 - row, column : column + 4] = stage[31 - row, column : column + 4]

    x, y = np.random.default_rng(0).random((20, 16), np.float32), np.ones((32, 16), np.float32)
    machine.run(copy[1, 128], x, y)
    np.testing.assert_array_equal(y, np.vstack([x, np.zeros((12, 16))]))
    recorded(y)


@pytest.mark.parametrize("spaces", [("global", "shared"), (None, None)], ids=["each", "both"])
def test_proxy_fences_show_ordinary_stores_to_bulk_copies(machine, recorded, spaces):
    @lw.kernel
    def relay(x, y):
        t, stage, full = lw.thread_idx.x, lw.shared(lw.i32, 64), lw.shared(lw.u64, 1)
        x[t] = 3 * t
        nv.fence_proxy_async(spaces[0])
        if t == 0:
            nv.mbarrier_init(full, 1)
            nv.fence_proxy_async(spaces[1])
        lw.sync_threads()
        if t == 0:
            nv.mbarrier_arrive(full, expect_tx=stage.nbytes)
            nv.cp_async_bulk(stage, x, stage.nbytes, full)
        wait(full, 0)
        stage[t] += 1
        nv.fence_proxy_async(spaces[1])
        lw.sync_threads()
        if t == 0:
            nv.cp_async_bulk(y, stage, stage.nbytes)
            nv.cp_async_bulk_commit_group()
            nv.cp_async_bulk_wait_group(0)

    y = np.zeros(64, np.int32)
    machine.run(relay[1, 64], np.zeros(64, np.int32), y)
    np.testing.assert_array_equal(y, 3 * np.arange(64) + 1)
    recorded(y)


@pytest.mark.parametrize("use", [nv.mbarrier_arrive, nv.cp_async_mbarrier_arrive, lambda b: wait(b, 0)])
@pytest.mark.parametrize("end", [nv.mbarrier_inval, lambda b: b.store(7)])
def test_a_barrier_that_has_ended_is_a_finding(end, use):
    @lw.kernel
    def stale():
        barrier = lw.shared(lw.u64, 1)
        nv.mbarrier_init(barrier, 2)
        end(barrier)
        use(barrier)

    (finding,) = findings(stale[1, 1])
    assert finding.kind == "barrier" and "was invalidated or overwritten" in finding.message


def test_a_barrier_that_was_never_made_is_a_finding():
    @lw.kernel
    def unmade():
        nv.mbarrier_arrive(lw.shared(lw.u64, 1))  # <-

    found = [(finding.kind, finding.lines) for finding in findings(unmade[1, 1])]
    assert found == [(kind, marked_lines(unmade)) for kind in ("uninitialized", "barrier")]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda b, n: nv.mbarrier_arrive(b, n, no_complete=True), "which no_complete rules out"),
        (lambda b, n: nv.mbarrier_arrive(b, n + 1), "more threads arrive"),
        (lambda b, n: nv.mbarrier_arrive(b, n - 2), "count must be from 1"),
        (lambda b, n: nv.mbarrier_complete_tx(b, n << 19), "leaves the range"),
        (lambda b, n: nv.mbarrier_pending_count(nv.mbarrier_arrive(b)), "holds a pending count"),
        (lambda b, n: nv.st_async(nv.mapa(b, 0), lw.u64(0), nv.mapa(b, 1)), "in the same block"),
    ],
)
def test_a_misused_barrier_is_a_finding(use, message):
    @lw.kernel
    def misuse(n):
        barrier = lw.shared(lw.u64, 1)
        nv.mbarrier_init(barrier, n)
        sync_cluster()
        if lw.cluster_rank == 0:
            use(barrier, n)
        sync_cluster()

    finding, *_ = findings(misuse.configure(2, 1, cluster=2), 2)  # a copy that nothing awaits has more
    assert finding.kind == "barrier" and message in finding.message
