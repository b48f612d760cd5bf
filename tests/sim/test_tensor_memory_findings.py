"""Each kernel is clean as it stands, and has one fault for each step that is left out."""

import inspect

import numpy as np
import pytest
from blackwell_chip import TARGET, finish, hand_over
from machines import findings

import lanewise as lw
from lanewise import nv


def found_in(launch, *args, **settings):
    return findings(launch, *args, target=TARGET, **settings)


def lines(kernel, finding):
    source, first = inspect.getsourcelines(inspect.unwrap(kernel))
    return " ".join(source[line - first].strip() for _, line in finding.lines)


@lw.kernel
def twice(y, SKIP: lw.Const):
    """Warp 4 multiplies into what warps 0 to 3 have stored, and again once they have loaded the first result."""
    warpgroup, done, ready, stage = (
        lw.warps(0, 4),
        lw.Barrier(1),
        lw.Barrier(128),
        lw.shared(lw.f16, (128, 16), swizzle=32),
    )
    with lw.tensor_memory(lw.block, 32) as memory:
        acc = lw.Accumulator(warpgroup, lw.f32, (128, 8), using=nv.tcgen05_mma, inputs=lw.f16, at=memory)
        own = memory.tile((32, 8), (lw.warp_idx % 4, 0))
        if warpgroup.active:
            stage[warpgroup.rank] = 1
            if SKIP != "proxy fence":
                nv.fence_proxy_async("shared")
            nv.tcgen05_st(own, lw.vector([0] * 8, lw.f32), shape="32x32b")
            if SKIP != "wait for stores":
                nv.tcgen05_wait("st")
        for turn in lw.unroll(2):
            if warpgroup.active:
                if SKIP != "fence before":
                    nv.tcgen05_fence("before_thread_sync")
                ready.arrive()
                done.wait(turn)
                if SKIP != "fence after commit":
                    nv.tcgen05_fence("after_thread_sync")
                y[warpgroup.rank, :8] = nv.tcgen05_ld(own, shape="32x32b", count=8).view(lw.f32)
                if SKIP != "wait for loads" or turn == 1:
                    nv.tcgen05_wait("ld")
            elif nv.elect_sync():
                ready.wait(turn)
                if SKIP != "fence after barrier":
                    nv.tcgen05_fence("after_thread_sync")
                lw.mma(acc, stage, stage[:8].T)
                nv.tcgen05_commit(done)


@pytest.mark.parametrize(
    ("skip", "kind", "places", "fix"),
    [
        ("proxy fence", "missing-fence", ("stage[warpgroup.rank]", "lw.mma"), "fence_proxy_async"),
        ("wait for stores", "in-flight", ("tcgen05_st", "lw.mma"), 'tcgen05_wait("st")'),
        ("wait for loads", "in-flight", ("tcgen05_ld", "lw.mma"), 'tcgen05_wait("ld")'),
        ("fence before", "missing-fence", ("tcgen05_st", "lw.mma"), "before_thread_sync"),
        ("fence after barrier", "missing-fence", ("tcgen05_st", "lw.mma"), "after_thread_sync"),
        ("fence after commit", "missing-fence", ("lw.mma", "tcgen05_ld"), "after_thread_sync"),
    ],
)
def test_a_step_left_out_is_named(skip, kind, places, fix):
    first, *others = found_in(twice[1, 160], np.zeros((128, 8), np.float32), skip)
    assert first.kind == kind and fix in first.fix and all(place in lines(twice, first) for place in places)
    assert all(finding.kind == kind for finding in others)


def test_with_every_step_it_is_clean():
    y = np.zeros((128, 8), np.float32)
    assert found_in(twice[1, 160], y, None) == [] and (y == 32).all()


@lw.kernel
def after_a_product(THEN: lw.Const, ISSUERS: lw.Const = 1):
    done, stage = lw.Barrier(1), lw.shared(lw.f16, (128, 16), swizzle=32)
    stage[lw.block.rank] = 1
    nv.fence_proxy_async("shared")
    with lw.tensor_memory(lw.block, 32) as memory:
        if lw.block.rank < ISSUERS:
            multiply(memory, stage, 16)
        THEN(memory, stage, done)
        if lw.block.leader:
            nv.tcgen05_commit(done)
        finish(done)


def multiply(memory, stage, n):
    acc = lw.Accumulator(lw.block, lw.f32, (128, n), using=nv.tcgen05_mma, inputs=lw.f16, at=memory)
    lw.mma(acc, stage, stage[:n].T, accumulate=False)


@lw.device
def by_thread(rank, action, synced=False):
    if synced:
        hand_over()
    if lw.block.rank == rank:
        action()


@pytest.mark.parametrize(
    ("then", "kind", "words"),
    [
        (lambda memory, stage, done: by_thread(0, lambda: multiply(memory, stage, 16)), None, ""),
        (lambda memory, stage, done: by_thread(0, lambda: multiply(memory[:, 16:], stage, 8)), None, ""),
        (lambda memory, stage, done: (hand_over(), lw.block.load(memory[:, :16])), "in-flight", "wait for a commit"),
        (
            lambda memory, stage, done: by_thread(0, lambda: multiply(memory, stage, 8)),
            "in-flight",
            "wait for a commit",
        ),
        (
            lambda memory, stage, done: by_thread(0, lambda: lw.copy(stage, memory.view(lw.f16)[:, :16])),
            "in-flight",
            "cp",
        ),
        (lambda memory, stage, done: (hand_over(), stage[lw.block.rank].store(0)), "in-flight", "stage["),
        (lambda memory, stage, done: lw.block.load(memory[:, 16:]), "uninitialized", "columns 496 to 511"),
    ],
)
def test_what_may_follow_a_product_before_its_commit(then, kind, words):
    found = found_in(after_a_product[1, 128], then)
    assert [finding.kind for finding in found] == [kind] * bool(kind)
    assert all(words in finding.message for finding in found)


def test_a_product_is_issued_by_one_thread():
    assert "one thread alone" in found_in(after_a_product[1, 128], lambda *_: None, 2)[0].fix


def test_a_product_follows_a_copy_of_another_thread_through_fences():
    @lw.kernel
    def relay(y, SYNC: lw.Const):
        done, stage = lw.Barrier(2), lw.shared(lw.f16, (128, 16), swizzle=32)
        stage[lw.block.rank] = 1
        nv.fence_proxy_async("shared")
        with lw.tensor_memory(lw.block, 32) as memory:
            acc = lw.Accumulator(lw.block, lw.f32, (128, 8), using=nv.tcgen05_mma, inputs=lw.f16, at=memory)
            left = memory[:, 8:16].view(lw.f16)
            by_thread(0, lambda: lw.copy(stage, left))
            SYNC()
            by_thread(32, lambda: lw.mma(acc, left, stage[:8].T, accumulate=False))
            if lw.block.rank == 0 or lw.block.rank == 32:
                nv.tcgen05_commit(done)
            finish(done)
            acc.load().store(y)

    y = np.zeros((128, 8), np.float32)
    assert found_in(relay[1, 128], y, hand_over) == [] and (y == 16).all()
    assert [finding.kind for finding in found_in(relay[1, 128], y, lw.sync_threads)] == ["missing-fence"]


def test_a_warp_reaches_only_its_own_lanes():
    @lw.kernel
    def all_at_the_top():
        with lw.tensor_memory(lw.block, 32) as memory:
            lw.warp.full(0, lw.f32, memory[:32].layout_for(lw.warp)).store(memory[:32])

    (finding,) = found_in(all_at_the_top[1, 64])
    assert finding.kind == "out-of-bounds" and "only lanes 32 to 63 of tensor memory; found 0 to 31" in finding.message


def allocate(columns, group=1):
    slot = lw.shared(lw.u32, ())
    nv.tcgen05_alloc(slot, columns, cta_group=group)
    lw.sync_threads()
    return slot[()]


def store(address):
    nv.tcgen05_st(address, lw.vector([lw.u32(0)]), shape="32x32b")
    nv.tcgen05_wait("st")


def holding(columns, action):
    address = allocate(columns)
    action(address)
    nv.tcgen05_dealloc(address, columns)
    return address


@pytest.mark.parametrize(
    ("body", "kind", "words"),
    [
        (lambda: allocate(64), "lifetime", "without freeing 64 columns"),
        (lambda: store(holding(32, store)), "lifetime", "does not hold columns 480 to 480"),
        (lambda: nv.tcgen05_dealloc(holding(32, store), 32), "lifetime", "no allocation starts there"),
        (lambda: nv.tcgen05_dealloc(allocate(64), 32), "lifetime", "the allocation there has 64"),
        (lambda: holding(32, lambda _: holding(64, store)), "lifetime", "may not grow"),
        (lambda: (nv.tcgen05_relinquish_alloc_permit(), holding(32, store)), "lifetime", "given up its permit"),
        (lambda: holding(512, lambda _: allocate(32)), "deadlock", "its own block holds 512"),
        (lambda: holding(32, lambda at: store(lw.u32(0))), "out-of-bounds", "does not hold columns 0 to 0"),
        (lambda: holding(32, lambda at: store(at + 32)), "out-of-bounds", "leave the 128 lanes and 512 columns"),
        (lambda: holding(32, lambda at: store(at + (32 << 16))), "out-of-bounds", "only lanes 0 to 31"),
        (lambda: holding(32, lambda at: store(at + lw.u32(lw.lane_idx))), "divergence", "the same in all threads"),
        (lambda: holding(32, lambda at: nv.tcgen05_st(at, lw.vector([at]), shape="32x32b")), "in-flight", "dealloc"),
    ],
)
def test_the_life_of_an_allocation(body, kind, words):
    @lw.kernel
    def kernel():
        body()

    first, *_ = found_in(kernel[3, 32])
    assert first.kind == kind and words in first.message


def test_a_pair_frees_together_and_a_wgmma_descriptor_is_noticed():
    @lw.kernel
    def out_of_step():
        address = allocate(32, group=2)
        if lw.cluster_rank == 0:
            lw.cluster.sync()
        nv.tcgen05_dealloc(address, 32, cta_group=2)
        if lw.cluster_rank == 1:
            lw.cluster.sync()

    (finding,) = found_in(out_of_step.configure(2, 32, cluster=2))
    assert finding.kind == "deadlock" and "the other block of its pair" in finding.message

    def as_for_hopper(memory, stage, done):
        by_thread(0, lambda: nv.tcgen05_cp(memory[:, 16:], lw.u64(stage.address >> 4) | 3 << 62, shape="128x128b"))

    assert "no tcgen05 descriptor" in found_in(after_a_product[1, 128], as_for_hopper)[0].message
