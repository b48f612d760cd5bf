import numpy as np
import pytest
from machines import aligned, findings
from numerics import assert_refused
from sim.expectations import flagged

import lanewise as lw
from lanewise import nv


def shared_bytes(allocate):
    @lw.kernel
    def touch(y):
        for array in allocate():
            y[0] = array.address

    return touch[1, 1].compile(np.zeros(1, np.uint32)).shared_bytes


def test_only_the_arrays_that_are_named_give_up_their_bytes():
    def two_over_two():
        a, apart, b = (lw.shared(lw.u8, n) for n in (1024, 64, 512))
        return a, apart, b, lw.shared(lw.u8, 768, reuses=(a, b)), lw.shared(lw.u8, 768, reuses=(a, b))

    def chain():
        a = lw.shared(lw.u8, 256)
        b = lw.shared(lw.u8, 256, reuses=a)
        return a, b, lw.shared(lw.u8, 256, reuses=b)

    def larger():
        a = lw.shared(lw.u8, 100_000)
        return a, lw.shared(lw.f16, (1024, 96), swizzle=64, reuses=a)

    assert [shared_bytes(f) for f in (two_over_two, chain, larger)] == [1536 + 64, 512, 1024 * 96 * 2]


@lw.kernel
def twice(x, y, SYNCS: lw.Const = True):
    t = lw.thread_idx.x
    first = lw.shared(lw.f32, 64)
    second = lw.shared(lw.f16, 64, reuses=first)
    first[t] = x[t]
    lw.block.sync()
    value = first[63 - t]  # <-
    if SYNCS:
        lw.block.sync()
    second[t] = value  # <-
    lw.block.sync()
    y[t] = second[t ^ 1]


def test_two_lives_with_a_barrier_between(machine):
    x, y = np.arange(64, dtype=np.float32), np.zeros(64, np.float32)
    machine.run(twice[1, 64], x, y)
    np.testing.assert_array_equal(y, x[::-1][np.arange(64) ^ 1])


def test_without_the_barrier_they_race():
    message = flagged("race", twice, twice[1, 64], *np.zeros((2, 64), np.float32), False)
    assert "first[" in message and "second[" in message


@pytest.mark.parametrize("reads", ["old", "new"])
def test_a_read_of_what_the_other_array_wrote(reads):
    @lw.kernel
    def stale(y):
        old = lw.shared(lw.i32, 4)
        new = lw.shared(lw.i32, 4, reuses=old)
        old.store(1)
        new[0] = 2
        y[0] = old[0] if reads == "old" else new[1]  # <-

    assert "shares its bytes with" in flagged("lifetime", stale, stale[1, 1], np.zeros(1, np.int32))


def test_a_copy_that_is_still_reading_the_old_array():
    @lw.kernel
    def hasty(y, WAITS: lw.Const):
        old = lw.shared(lw.i32, 4)
        new = lw.shared(lw.i32, 4, reuses=old)
        old.store(1)
        nv.fence_proxy_async()
        lw.copy(old, y[:4], using=nv.cp_async_bulk)  # <-
        nv.cp_async_bulk_commit_group()
        if WAITS:
            nv.cp_async_bulk_wait_group(0, read=True)
        new[0] = 2  # <-
        nv.cp_async_bulk_wait_group(0)

    y = aligned(np.zeros(4, np.int32))
    assert findings(hasty[1, 1], y, True) == []
    flagged("in-flight", hasty, hasty[1, 1], y, False)


@pytest.mark.parametrize("is_stale", [False, True])
def test_a_wgmma_descriptor_keeps_to_its_own_array(is_stale):
    @lw.kernel
    def product(y):
        old = lw.shared(lw.f16, (64, 64), swizzle=128)
        new = lw.shared(lw.f16, (64, 64), swizzle=128, reuses=old)
        for array, value in ((old, 1), (new, 2)):
            lw.block.full(value, lw.f16, (64, 64)).store(array)
            nv.fence_proxy_async()
            lw.block.sync()
        acc = lw.Accumulator(lw.block, lw.f32, (64, 64), using=nv.wgmma_mma_async, inputs=lw.f16)
        lw.mma(acc, new, (old if is_stale else new).T, accumulate=False)
        nv.wgmma_wait_group(0)
        acc.load().store(y.tile((64, 64), 0))

    y = np.zeros((64, 64), np.float32)
    assert [finding.kind for finding in findings(product[1, 128], y)] == ["lifetime"] * is_stale
    assert (y == 256).all()


def test_an_mbarrier_keeps_its_bytes():
    def over_a_barrier():
        barrier = lw.Barrier(1, 2)
        return barrier.cell, lw.shared(lw.u8, 16, reuses=barrier.cell)

    assert shared_bytes(over_a_barrier) == 32


def test_what_cannot_be_reused():
    assert_refused(lambda x: lw.shared(lw.f32, 4, reuses=x), "arrays from lw.shared")
    assert_refused(lambda x: lw.shared(lw.f32, 4, reuses=lw.shared(lw.f32, (2, 4))[0]), "whole arrays")
