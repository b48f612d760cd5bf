"""DependentLaunch, settings, progress and the memory that a simulation takes."""

import math
import pickle
import threading
import tracemalloc

import numpy as np
import pytest
from machines import findings

import lanewise as lw
from lanewise import nv
from lanewise.runtime.watchers import progress


@lw.kernel
def coordinates(y):
    b, t = lw.block_idx, lw.thread_idx
    mine = y[b.z, b.y, b.x, t.z, t.y, t.x]
    for i, value in enumerate((lw.lane_idx, lw.warp_idx, lw.cluster_rank, lw.grid_dim.y)):
        mine[i] += value + 1


@pytest.mark.parametrize(
    ("grid", "block", "cluster"),
    [
        ((3, 2, 1), (5, 9, 1), (1, 1, 1)),
        ((2, 3, 4), (3, 4, 5), (1, 1, 1)),
        ((4, 6, 2), (33, 1, 1), (2, 2, 2)),
        ((6, 2, 1), (1, 1, 1), (3, 1, 1)),
        ((10, 6, 2), (31, 11, 3), (1, 2, 1)),
    ],
)
def test_every_thread_runs_once_at_its_coordinates(machine, grid, block, cluster):
    y = np.zeros((*grid[::-1], *block[::-1], 4), np.int32)
    machine.run(coordinates.configure(grid, block, cluster=cluster), y)
    bz, by, bx, tz, ty, tx = np.indices(y.shape[:-1])
    thread = tx + block[0] * (ty + block[1] * tz)
    rank = bx % cluster[0] + cluster[0] * (by % cluster[1] + cluster[1] * (bz % cluster[2]))
    expected = np.stack([thread % 32, thread // 32, rank, np.full_like(rank, grid[1])], axis=-1)
    np.testing.assert_array_equal(y, expected + 1)


@pytest.mark.parametrize("threads", [1, 31, 45, 1000])
def test_barrier_with_a_partial_warp_over_many_waves(machine, threads):
    @lw.kernel
    def reverse(x, y):
        stage, t = lw.shared(lw.i32, threads), lw.thread_idx.x
        stage[t] = x[lw.block_idx.x, t]
        lw.sync_threads()
        y[lw.block_idx.x, t] = stage[threads - 1 - t]

    blocks = 100_000 // threads
    x = np.arange(blocks * threads, dtype=np.int32).reshape(blocks, threads)
    y = np.zeros_like(x)
    machine.run(reverse[blocks, threads], x, y)
    np.testing.assert_array_equal(y, x[:, ::-1])


def test_shuffle_from_a_lane_that_does_not_exist():
    @lw.kernel
    def neighbour(y):
        y[lw.thread_idx.x] = lw.shuffle_xor(lw.thread_idx.x, 1)

    y = np.zeros(6, np.int32)
    assert [finding.kind for finding in findings(neighbour[1, 5], y)] == ["divergence"]
    neighbour[1, 6](y)
    assert y.tolist() == [1, 0, 3, 2, 5, 4]


def test_overlapping_arguments_are_one_memory(machine):
    @lw.kernel
    def relay(a, b):
        for i in range(a.shape[0]):
            b[i] = a[i] + 1

    buffer = np.zeros(6, np.int32)
    machine.run(relay[1, 1], buffer[:-1], buffer[1:])
    assert buffer.tolist() == [0, 1, 2, 3, 4, 5]


def test_offset_of_two_to_the_31():
    @lw.kernel
    def swap(x, y, row):
        y[lw.thread_idx.x] = x[row, lw.thread_idx.x]
        x[row, lw.thread_idx.x] = 9

    x, y = np.zeros((2**23 + 1, 256), np.uint8), np.zeros(256, np.uint8)  # untouched pages take no memory
    x[2**23] = np.arange(256)
    swap[1, 256](x, y, 2**23)
    assert y.tolist() == list(range(256))
    assert (x.reshape(-1)[2**31 :] == 9).all() and not x[0].any()


@lw.kernel
def two_faults(y):
    stage = lw.shared(lw.i32, 1)
    y[0] = stage[0]
    for i in range(y.shape[0], 10):
        y[i] = 1


def test_strict_launch_raises_each_fault_once():
    with pytest.raises(lw.HazardError) as caught:
        two_faults[4, 64](np.zeros(1, np.int32))
    assert [finding.kind for finding in caught.value.findings] == ["uninitialized", "race", "out-of-bounds"]
    assert "out-of-bounds in two_faults" in str(caught.value) and "y[i] = 1" in str(caught.value)
    assert pickle.loads(pickle.dumps(caught.value)).findings == caught.value.findings


def test_run_gathers_the_findings_of_its_own_launches():
    y = np.zeros(1, np.int32)
    with lw.simulate(strict=False) as outer:
        two_faults[1, 1](y)
        with lw.simulate() as inner, pytest.raises(lw.HazardError):
            two_faults[1, 1](y)
        two_faults[1, 1](y)
    assert (len(outer.findings), len(inner.findings)) == (4, 2)
    with pytest.raises(lw.HazardError):
        two_faults[1, 1](y)


def test_simulation_belongs_to_its_thread():
    y, seen = np.zeros(1), []
    with lw.simulate("sm_75"):
        thread = threading.Thread(target=lambda: seen.append(lw.target_of(y).name))
        thread.start()
        thread.join()
        seen.append(lw.target_of(y).name)
    assert seen == ["sm_90a", "sm_75"]


@pytest.mark.parametrize("settings", [{"target": "sm_1"}, {"seed": -1}, {"seed": 0.5}, {"max_steps": 0}])
def test_bad_settings(settings):
    with pytest.raises(ValueError, match=next(iter(settings))), lw.simulate(**settings):
        pass


def test_seed_varies_the_order_of_blocks_repeatably():
    @lw.kernel
    def tickets(counter, y):
        y[lw.block_idx.x] = lw.atomic_add(counter, 0, 1)

    def order(seed):
        y = np.zeros(20, np.int32)
        with lw.simulate(seed=seed):
            tickets[20, 1](np.zeros(1, np.int32), y)
        assert sorted(y) == list(range(20))
        return tuple(y)

    assert order(1) == order(1)
    assert len({order(seed) for seed in range(4)}) == 4


def test_failed_assert_names_the_thread_unless_a_finding_came_first():
    @lw.kernel
    def positive(x):
        assert x[lw.thread_idx.x] > 0, "not positive"

    with pytest.raises(AssertionError, match=r"not positive.*thread 1 of block 0"):
        positive[1, 2](np.array([1, 0], np.int32))
    with pytest.raises(lw.HazardError, match="out-of-bounds"):
        positive[1, 2](np.array([1], np.int32))


@lw.kernel
def stream(x, y, trips):
    stage, t = lw.shared(lw.f32, 64), lw.thread_idx.x
    total = 0.0
    for i in range(trips):
        nv.cp_async(stage.at(t), x.at(t), 4)
        nv.cp_async_commit_group()
        nv.cp_async_wait_group(0)
        lw.sync_threads()
        if t % 2:
            total += stage[t - 1]
        lw.sync_threads()
    if lw.block_idx.x == 0:
        y[t] = total


def test_progress_appears_only_on_long_runs(capsys, monkeypatch):
    x, y = np.ones(64, np.float32), np.zeros(64, np.float32)
    monkeypatch.setattr(progress, "QUIET_SECONDS", math.inf)
    stream[1, 64](x, y, 300)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    stream[1, 64](x, y, 300)
    out, err = capsys.readouterr()
    assert out == "" and err.startswith("simulating stream: 0 of 1 blocks done")


def peak_bytes(launch, *args):
    tracemalloc.start()
    try:
        launch(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_does_not_grow_with_loop_trips():
    x, y = np.ones(64, np.float32), np.zeros(64, np.float32)
    stream[8, 64](x, y, 1)
    few, many = peak_bytes(stream[8, 64], x, y, 50), peak_bytes(stream[8, 64], x, y, 500)
    assert y[1] == 500
    assert many < 1.25 * few


def test_memory_does_not_grow_with_waves():
    x, y = np.ones(64, np.float32), np.zeros(64, np.float32)
    stream[1, 64](x, y, 1)
    assert peak_bytes(stream[10_000, 64], x, y, 1) < 1.25 * peak_bytes(stream[1000, 64], x, y, 1)
