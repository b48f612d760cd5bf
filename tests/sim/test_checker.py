"""What holds for the checker as a whole: bytes, overlapping arrays, reports, dependent launches and its own memory."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest
from machines import aligned, findings
from sim.expectations import flagged

import lanewise as lw
from lanewise import nv
from lanewise.sim.checker import shadow


@lw.kernel
def copy(x, y):
    i = lw.block_idx.x * lw.block_dim.x + lw.thread_idx.x
    y[i] = x[i]  # <-


def test_arguments_that_overlap_are_one_memory():
    a = np.zeros(128, np.int32)
    assert findings(copy[2, 32], a[:64], a[:64]) == findings(copy[2, 32], a[::2], a[1::2]) == []
    assert "of block 1 reads y[32]" in flagged("race", copy, copy[2, 32], a[:64], a[1:]).replace("y[31]", "y[32]")
    flagged("race", copy, copy[2, 32], a[:64], np.lib.stride_tricks.as_strided(a[64:], (64,), (0,)))


def test_a_huge_array_is_checked_only_where_it_is_touched():
    @lw.kernel
    def scatter(y, step, other):
        i = lw.i64(lw.thread_idx.x) * step
        y[i] = 1  # <-
        y[i + 1] = y[i + other]  # <-

    y = np.zeros(2**30, np.uint8)
    tracemalloc.start()
    assert findings(scatter[1, 64], y, 2**23, 2) == []
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**25
    assert any("writes y[268435456]" in finding.message for finding in findings(scatter[1, 64], y, 2**23, 2**23))


@pytest.mark.parametrize("byte", range(14, 19))
def test_races_are_by_the_byte(byte):
    @lw.kernel
    def mix(y, byte):
        stage = lw.shared(lw.u8, 32)
        if lw.thread_idx.x == 0:
            stage[:16].store(1)
            stage[17] = stage[3]
        else:
            stage[byte] = 2

    assert [finding.kind for finding in findings(mix[1, 2], np.zeros(1), byte)] == ["race"] * (byte in (14, 15, 17))


@pytest.mark.parametrize("most_kept", [2, 512])
@pytest.mark.parametrize("reader", [1, 31, 40, 63])
def test_one_reader_among_many_is_not_forgotten(reader, most_kept, monkeypatch):
    @lw.kernel
    def overwrite(y, skipped):
        table, done, t = lw.shared(lw.i32, 16), lw.Barrier(64), lw.thread_idx.x
        if t == 0:
            table.store(1)
        lw.sync_threads()
        if t == skipped:
            done.arrive()
        for i in range(20):
            y[t] += table[(i * t + i) % 16]  # <-
        if t != skipped:
            done.arrive()
        if t == 0:
            done.wait(0)
            table.view(lw.u8)[0] = 0  # <-

    monkeypatch.setattr(shadow, "_MOST_KEPT", most_kept)
    assert f"thread {reader} of" in flagged("race", overwrite, overwrite[1, 64], np.zeros(64, np.int32), reader)
    assert findings(overwrite[1, 64], np.zeros(64, np.int32), -1) == []


def test_a_report_has_the_authors_lines_and_indices_through_library_frames():
    @lw.device
    def fill(stage, x):
        lw.block.load(x).store(stage)

    @lw.kernel
    def turn(x, y):
        stage, t = lw.shared(lw.f16, (2, 8, 64), swizzle=128), lw.thread_idx
        for s in lw.unroll(2):
            fill(stage[s], x.tile((8, 64), (0, 0)))
        if t.y == 1 and t.x == 2:
            y[0] = stage[0, 1, 17] + stage[1, 1, 17]

    x, first = aligned(np.zeros((8, 64), np.float16)), fill.__wrapped__.__code__.co_firstlineno
    (found,) = findings(turn[1, (32, 2)], x, np.zeros(1))
    assert found.lines == [(__file__, first + 2), (__file__, first + 10)]
    assert "thread (10, 0, 0) of block 0 writes stage[0, 1, 17]" in found.message
    assert "thread (2, 1, 0) of block 0 reads it" in found.message
    assert f"called from {__file__}:{first + 8}" in str(found) and "tiles" not in str(found)


def test_an_arrays_index_follows_its_strides():
    @lw.kernel
    def mark(y):
        y[2, 1] = 1  # <-

    assert "y[2, 1]" in flagged("race", mark, mark[1, 2], np.zeros((8, 6)).T[::-2, 1::3])


def test_the_checker_can_be_left_out():
    with lw.simulate(races=False) as run:
        copy[2, 32]((a := np.zeros(65))[:64], a[1:])
    assert run.findings == []


def test_an_instruction_that_declares_a_barrier_it_cannot_model_is_unchecked():
    @lw.asm("bar.sync 0;", syncs=[("arrive", "cta", "release", "cta"), ("wait", "cta", "acquire", "cta")])
    def barrier() -> None:
        pass

    @lw.kernel
    def meet():
        barrier()  # <-

    flagged("unchecked", meet, meet[1, 64])


def test_an_instruction_that_ends_on_a_barrier_it_cannot_signal_is_unchecked():
    @lw.asm("st.shared.u32 [$cell], 1;", effects={"cell": lw.Access("write", "shared", completion="mbarrier")})
    def send(cell: lw.Tensor[lw.u32, 1]) -> None:
        cell[:] = 1

    @lw.kernel
    def collide():
        send(lw.shared(lw.u32, 1))  # <-

    assert "cannot signal" in flagged("unchecked", collide, collide[1, 32])
    with pytest.raises(lw.CompileError, match="proxy must be"):
        lw.Access("write", "shared", proxy="asynchronous")


def test_no_barrier_makes_a_write_visible_to_the_non_coherent_cache():
    @lw.kernel
    def read_back(y, NC: lw.Const):
        y[0, lw.thread_idx.x] = 1  # <-
        lw.sync_threads()
        y[1, lw.thread_idx.x] = nv.ld(y.at(0, 0), order="weak", nc=NC)  # <-

    assert "older value" in flagged("race", read_back, read_back[1, 2], np.zeros((2, 2)), True)
    assert findings(read_back[1, 2], np.zeros((2, 2)), False) == []


def test_registers_move_only_the_way_that_is_said():
    @lw.kernel(max_registers=168)
    def shrink():
        nv.setmaxnreg(40, action="dec")
        nv.setmaxnreg(64, action="dec")  # <-

    assert "the other way" in flagged("barrier", shrink, shrink[1, 256])


# Dependent launch


@lw.kernel
def stage_of_chain(x, y, WAITS: lw.Const, TRIGGERS: lw.Const):
    if TRIGGERS == "early":
        nv.griddepcontrol_launch_dependents()
    if WAITS:
        nv.griddepcontrol_wait()
    if TRIGGERS == "late":
        nv.griddepcontrol_launch_dependents()
    y[0] = x[0]


def chain(*steps, pdl=True):
    """Each step is the array that it reads, the one that it writes, whether it waits, and when it triggers."""
    arrays = {name: np.zeros(1) for name in "abcde"}
    with lw.simulate(strict=False) as run:
        for x, y, *settings in steps:
            stage_of_chain.configure(1, 1, pdl=pdl)(arrays[x], arrays[y], *settings)
    return [finding.kind for finding in run.findings]


def test_only_what_the_launch_before_touched_needs_the_wait():
    assert chain(("a", "b", True, None), ("b", "c", False, None)) == ["race"]
    assert chain(("a", "b", True, None), ("b", "c", False, None), pdl=False) == []
    assert chain(("a", "b", True, None), ("a", "c", False, None)) == []
    assert chain(("a", "b", True, None), ("c", "a", False, None)) == []
    assert chain(("a", "b", True, "late"), ("c", "a", False, None)) == ["race"]


@pytest.mark.parametrize(("triggers", "expected"), [("early", ["race"]), ("late", [])])
def test_a_trigger_before_the_wait_lets_three_launches_overlap(triggers, expected):
    assert chain(("a", "b", True, "late"), ("c", "d", True, triggers), ("b", "e", False, None)) == expected


def test_plain_launches_are_followed_too_but_their_arrays_are_not_kept():
    a, b, c = np.zeros(1), np.zeros(2), np.zeros(1)
    stage_of_chain[1, 1](a, b[1:], False, None)
    with pytest.raises(lw.HazardError, match="griddepcontrol_wait"):
        stage_of_chain.configure(1, 1, pdl=True)(b[1:], c, False, None)
    last = weakref.ref(c)
    del c
    gc.collect()
    assert last() is None


# Memory


@lw.kernel
def busy(x, y, lock, trips):
    """Every part of the checker has work in each trip."""
    stages, table, t = lw.shared(lw.i32, (2, 32)), lw.shared(lw.i32, 64), lw.thread_idx.x
    ring = lw.Pipeline(2, lw.warps(0, 1))
    table[t] = t
    lw.sync_threads()
    for k in range(trips):
        if t == 32:
            s, full = ring.acquire(128)
            nv.cp_async_bulk(stages[s], x, 128, full.cell)
            lw.atomic_add(lock, 0, 1, order="acq_rel")
        elif t < 32:
            y[lw.block_idx.x, t] += stages[ring.wait(), t] + table[(t + k % 5) % 64]
            nv.fence_proxy_async()
            ring.release()
        lw.sync_threads()


def test_memory_does_not_grow_with_trips_of_a_pipeline():
    def peak(trips):
        gc.collect()
        tracemalloc.start()
        busy[2, 64](aligned(np.ones(32, np.int32)), y := np.zeros((2, 32), np.int32), np.zeros(1, np.int32), trips)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert y[1, 0] == trips + sum(k % 5 for k in range(trips))
        return most

    peak(1)
    assert peak(120) < 1.2 * peak(30)
