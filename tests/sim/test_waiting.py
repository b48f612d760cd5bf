"""Kernels that wait for ever are named; those that only wait long must finish."""

from dataclasses import replace

import numpy as np
import pytest
from machines import findings
from sim.expectations import flagged

import lanewise as lw
from lanewise import nv
from lanewise.ir.targets import TARGETS

ONE_SM = replace(TARGETS["sm_90a"], sm_count=1)  # holds two blocks of 1024 threads
seeds = pytest.mark.parametrize("seed", [0, 1, 2])


@seeds
def test_named_barrier_that_too_few_reach(seed):
    @lw.kernel
    def meet(count):
        nv.bar_sync(1, count)  # <-

    assert "barrier 1, which has 64 of 96 arrivals" in flagged("deadlock", meet, meet[3, 64], 96, seed=seed)
    assert findings(meet[3, 64], 64, seed=seed) == []


def test_warps_at_different_barriers_are_both_named():
    @lw.kernel
    def meet(second):
        if lw.warp_idx == 0:
            nv.bar_sync(1, 64)  # <-
        else:
            nv.bar_sync(second, 64)  # <-

    message = flagged("deadlock", meet, meet[1, 64], 2)
    assert "thread 0 of block 0 and 31 more wait" in message and "thread 32 of block 0 and 31 more wait" in message
    assert findings(meet[1, 64], 1) == []


@pytest.mark.parametrize(("threads", "staying"), [(64, 64), (64, 40), (40, 40), (96, 65)])
def test_a_numbered_barrier_counts_a_warp_whole_however_few_of_it_run(threads, staying):
    @lw.kernel
    def rotate(y, count):
        stage, t = lw.shared(lw.i32, 96), lw.thread_idx.x
        if t >= len(y):
            return
        stage[t] = t
        if t % 2:  # a warp's threads may come from different lines
            nv.bar_sync(1, count)
        else:
            nv.bar_sync(1, count)
        y[t] = stage[(t + 1) % len(y)]

    y = np.zeros(staying, np.int32)
    assert findings(rotate[1, threads], y, lw.cdiv(staying, 32) * 32) == []
    np.testing.assert_array_equal(y, np.roll(np.arange(staying), -1))


@pytest.mark.parametrize(
    "barrier", [lambda: nv.bar_sync(1, 32), lambda: nv.bar_arrive(1, 32), lambda: nv.barrier_cluster_arrive()]
)
def test_halves_of_two_warps_do_not_make_one(barrier):
    @lw.kernel
    def meet():
        if lw.lane_idx < 16:
            barrier()
        lw.sync_threads()

    (finding,) = findings(meet[1, 64])
    assert finding.kind == "deadlock" and "thread 0 of block 0 and 31 more wait" in finding.message
    assert "for the rest of the warp" in finding.message


def test_a_warp_cannot_split_between_numbered_barriers():
    @lw.kernel
    def meet():
        nv.bar_arrive(1 + lw.lane_idx // 16, 32)  # <-

    assert "different named barriers" in flagged("divergence", meet, meet[1, 32])


def test_block_barrier_against_a_spin():
    @lw.kernel
    def knot(flag, EARLY: lw.Const):
        if EARLY and lw.thread_idx.x == 32:
            nv.st(flag.at(0), 1)
        if lw.thread_idx.x == 0:
            while nv.ld(flag.at(0)) == 0:  # <-
                pass
        lw.sync_threads()  # <-
        if lw.thread_idx.x == 32:
            nv.st(flag.at(0), 1)

    message = flagged("deadlock", knot, knot[1, 64], np.zeros(1, np.int32), False)
    assert "on flag[0], which stays 0" in message and "63 of its 64 running threads" in message
    assert findings(knot[1, 64], np.zeros(1, np.int32), True) == []


@pytest.mark.parametrize(("count", "tx"), [(33, 0), (32, 4)])
def test_mbarrier_short_of_arrivals_or_bytes(count, tx):
    @lw.kernel
    def await_phase(count, tx):
        barrier = lw.shared(lw.u64, 1)
        if lw.thread_idx.x == 0:
            nv.mbarrier_init(barrier, count)
            nv.mbarrier_expect_tx(barrier, tx)
        lw.sync_threads()
        nv.mbarrier_arrive(barrier)  # <-
        while not nv.mbarrier_try_wait(barrier, 0):  # <-
            pass

    message = flagged("deadlock", await_phase, await_phase[2, 32], count, tx)
    assert "thread 0 of block 0 and 63 more in 2 blocks wait" in message and f"32 of {count} arrivals" in message
    assert ("4 bytes expected and 0 delivered" in message) == bool(tx)
    assert findings(await_phase[2, 32], 32, 0) == []


def test_lock_that_is_never_released():
    @lw.kernel
    def hog(lock, after):
        while lw.atomic_exch(lock, 0, 1) == 1:  # <-
            pass
        nv.st(lock.at(0), after)

    assert "spins at line" in flagged("deadlock", hog, hog[2, 1], np.zeros(1, np.int32), 1)
    assert findings(hog[2, 1], np.zeros(1, np.int32), 0) == []


def test_spin_with_a_delay_loop_is_still_a_deadlock():
    @lw.kernel
    def patient(flag, y):
        while nv.ld(flag.at(0)) == 0:  # <-
            for i in range(10):
                y[0] = flag[0]

    flagged("deadlock", patient, patient[1, 1], np.zeros(1, np.int32), np.zeros(1, np.int32))
    assert findings(patient[1, 1], np.ones(1, np.int32), np.zeros(1, np.int32)) == []


@lw.kernel
def grid_barrier(arrived):
    if lw.thread_idx.x == 0:
        lw.atomic_add(arrived, 0, 1)
        while nv.ld(arrived.at(0)) < lw.grid_dim.x:  # <-
            pass


def test_blocks_that_cannot_all_be_resident():
    message = flagged("deadlock", grid_barrier, grid_barrier[41, 1024], np.zeros(1, np.int32), target="sm_75")
    assert "1 more of the grid's blocks cannot start, since sm_75 holds 40 at once" in message
    assert findings(grid_barrier[40, 1024], np.zeros(1, np.int32), target="sm_75") == []


def test_shared_memory_limits_the_resident_blocks():
    @lw.kernel
    def roomy(arrived, BYTES: lw.Const):
        stage = lw.shared(lw.i32, BYTES // 4)
        stage[0] = lw.atomic_add(arrived, 0, 1)
        while nv.ld(arrived.at(0)) < 2:  # <-
            pass
        lw.atomic_add(arrived, 1, stage[0])

    # An H100's SM has 228 KiB, and each block costs 1 KiB more than it asks for.
    flagged("deadlock", roomy, roomy[2, 1], np.zeros(2, np.int32), 113 * 1024 + 512, target=ONE_SM)
    assert findings(roomy[2, 1], np.zeros(2, np.int32), 113 * 1024, target=ONE_SM) == []


def test_step_limit():
    @lw.kernel
    def count(y, n):
        i = 0
        while i != n:  # <-
            i += 2
        y[0] = i

    y = np.zeros(1, np.int32)
    assert "raise max_steps" in flagged("step-limit", count, count[1, 1], y, 199, max_steps=100)
    assert y[0] == 0
    assert findings(count[1, 1], y, 200, max_steps=100) == []
    assert y[0] == 200


def test_step_limit_is_for_each_thread():
    @lw.kernel
    def count(y, n):
        for i in range(n):
            lw.atomic_add(y, (lw.block_idx.x, lw.thread_idx.x), 1)

    y = np.zeros((70, 1024), np.int32)
    assert findings(count[70, 1024], y, 3, max_steps=3) == []
    assert (y == 3).all()


@lw.kernel
def locked_increment(lock, total):
    while lw.atomic_cas(lock, 0, 0, 1, order="acquire") != 0:
        pass
    total[0] += 1
    nv.st(lock.at(0), 0)


def test_spin_lock_among_lanes_and_blocks(machine):
    lock, total = np.zeros(1, np.int32), np.zeros(1, np.int32)
    machine.run(locked_increment[3, 40], lock, total)
    assert (lock[0], total[0]) == (0, 120)


@seeds
def test_chain_of_flags_over_many_waves(seed):
    @lw.kernel
    def prefix(sums):
        b = lw.block_idx.x
        if lw.thread_idx.x == 0:
            while b > 0 and nv.ld(sums.at(b - 1)) == 0:
                pass
            nv.st(sums.at(b), b + 1 + (sums[b - 1] if b > 0 else 0))
        lw.sync_threads()

    sums = np.zeros(9, np.int32)
    assert findings(prefix[9, 1024], sums, target=ONE_SM, seed=seed) == []
    assert sums.tolist() == np.cumsum(np.arange(1, 10)).tolist()


@pytest.mark.parametrize("counts_tries", [False, True])
def test_block_may_await_one_that_starts_when_another_ends(counts_tries):
    @lw.kernel
    def await_last(flag):
        if lw.thread_idx.x == 0 and lw.block_idx.x == lw.grid_dim.x - 1:
            nv.st(flag.at(0), 1)
        if lw.thread_idx.x == 0 and lw.block_idx.x == 0:
            tries = 0
            while nv.ld(flag.at(0)) == 0:
                tries += int(counts_tries)
            flag[1] = tries + 1

    flag = np.zeros(2, np.int32)
    assert findings(await_last[6, 1024], flag, target=ONE_SM, max_steps=1000) == []
    assert flag[1] > 0


def test_spinner_outlasts_a_long_quiet_producer():
    @lw.kernel
    def handover(flag, n):
        if lw.warp_idx == 0:
            while nv.ld(flag.at(0)) == 0:
                pass
            if lw.lane_idx == 0:
                flag[1] = flag[0]
        elif lw.lane_idx == 0:
            total = 0
            for i in range(n):
                total += i
            nv.st(flag.at(0), total)

    flag = np.zeros(2, np.int32)
    handover[1, 64](flag, 2000)
    assert flag[1] == sum(range(2000))


def test_busy_loop_with_an_inner_loop_lets_others_run():
    @lw.kernel
    def busy(flag, inner):
        if lw.warp_idx == 0:
            for i in range(inner // 2):
                flag[1] += 1
            tries = 0
            while flag[0] == 0:
                for i in range(inner):
                    tries += 1
                flag[1] = tries
        else:
            flag[0] = 1

    for inner in (3, 7, 15):
        found = findings(busy[1, 64], np.zeros(2, np.int32), inner, max_steps=2000)
        assert {finding.kind for finding in found} == {"race"}


def test_last_block_reduction(machine):
    @lw.kernel
    def total(x, partials, done, y):
        value = x[lw.block_idx.x, lw.thread_idx.x]
        for level in lw.unroll(5):
            value += lw.shuffle_xor(value, 1 << level)
        if lw.thread_idx.x == 0:
            partials[lw.block_idx.x] = value
            if lw.atomic_add(done, 0, 1, order="acq_rel") == lw.grid_dim.x - 1:
                for b in range(lw.grid_dim.x):
                    y[0] += partials[b]

    x, y = np.arange(1100 * 32, dtype=np.int32).reshape(-1, 32), np.zeros(1, np.int32)
    machine.run(total[1100, 32], x, np.zeros(1100, np.int32), np.zeros(1, np.int32), y)
    assert y[0] == x.sum()


def test_producer_and_consumer_on_a_ring_of_mbarriers():
    @lw.kernel
    def ring(y):
        slots, full, free = lw.shared(lw.i32, 2), lw.shared(lw.u64, 2), lw.shared(lw.u64, 2)
        if lw.thread_idx.x < 2:
            nv.mbarrier_init(full.at(lw.thread_idx.x), 1)
            nv.mbarrier_init(free.at(lw.thread_idx.x), 1)
        lw.sync_threads()
        for k in range(y.shape[0]):
            slot, phase = k % 2, k // 2 % 2
            if lw.thread_idx.x == 0:
                while not nv.mbarrier_try_wait(full.at(slot), phase):
                    pass
                y[k] = slots[slot]
                nv.mbarrier_arrive(free.at(slot))
            elif lw.thread_idx.x == 32:
                while not nv.mbarrier_try_wait(free.at(slot), phase ^ 1):
                    pass
                slots[slot] = k * k
                nv.mbarrier_arrive(full.at(slot))

    y = np.zeros(50, np.int32)
    ring[1, 64](y)
    assert y.tolist() == [k * k for k in range(50)]


def test_shuffle_waits_for_lanes_whose_loops_are_longer(machine):
    @lw.kernel
    def uneven(y):
        total = 0
        for i in range(lw.lane_idx * 20):
            total += i
        y[lw.lane_idx] = lw.shuffle_xor(total, 31)

    y = np.zeros(32, np.int32)
    machine.run(uneven[1, 32], y)
    assert y.tolist() == [sum(range((31 - lane) * 20)) for lane in range(32)]
