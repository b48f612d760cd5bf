"""A launch is never clean only because of the order in which the simulator ran it. These use the default seed."""

import itertools
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from machines import aligned, findings

import lanewise as lw
from lanewise import nv
from lanewise.ir.targets import TARGETS
from lanewise.runtime.compilation import cache
from lanewise.sim import endless


def zeros(*sizes):
    return [aligned(np.zeros(n, np.int32)) for n in sizes]


def kinds(*given, **settings):
    return [finding.kind for finding in findings(*given, **settings)]


# Atomics and flags


@lw.kernel
def compact(count, slots, total, READER: lw.Const, RESETS: lw.Const, SYNCS: lw.Const):
    t = lw.thread_idx.x
    if (ticket := lw.atomic_add(count, 0, 1)) < len(slots):
        slots[ticket] = t
    if SYNCS:
        lw.sync_threads()
    if t == READER:
        if RESETS:
            count[0] = 0
        else:
            total[0] = count[0]


@pytest.mark.parametrize("resets", [False, True])
@pytest.mark.parametrize(("threads", "reader"), [(256, 255), (256, 0), (256, 100), (32, 31)])
def test_a_counter_is_not_complete_until_a_barrier(threads, reader, resets):
    assert set(kinds(compact[1, threads], *zeros(1, threads, 1), reader, resets, False)) == {"race"}
    assert kinds(compact[1, threads], *zeros(1, threads, 1), reader, resets, True) == []


@lw.kernel
def last_block(parts, count, out, BY_TICKET: lw.Const):
    b = lw.block_idx.x
    parts[b] = b
    ticket = lw.atomic_add(count, 0, 1, order="acq_rel")
    print(end="." * BY_TICKET)
    if (ticket if BY_TICKET else b) == lw.grid_dim.x - 1:
        out[0], count[0] = sum(parts.tile(64).load()), 0


def test_the_last_block_is_the_one_with_the_last_ticket(capsys):
    (found,) = findings(last_block[64, 1], *zeros(64, 1, 1), False)[:1]
    assert found.kind == "race" and "if the grid's last threads reach their atomics first" in found.message
    parts, count, out = zeros(64, 1, 1)
    assert kinds(last_block[64, 1], parts, count, out, True) == []
    assert (out[0], count[0], capsys.readouterr().out) == (sum(range(64)), 0, "." * 64)


@lw.kernel
def neighbour(data, flags, seen, STEP: lw.Const, SPINS: lw.Const):
    b = lw.block_idx.x
    data[b] = b
    nv.st(flags.at(b), 1, order="release")
    if 0 <= b + STEP < len(data):
        seen[b] = nv.ld(flags.at(b + STEP), order="acquire")
        while SPINS and not nv.ld(flags.at(b + STEP), order="acquire"):
            pass
        seen[b] += data[b + STEP]


@pytest.mark.parametrize("step", [-1, 1])
def test_one_look_at_a_neighbours_flag_is_not_a_wait(step):
    assert kinds(neighbour[40, 1], *zeros(40, 40, 40), step, False) == ["race"]
    assert kinds(neighbour[40, 1], *zeros(40, 40, 40), step, True) == []


@lw.kernel
def one_pair(data, flags, seen, reader, writer, BY_TICKET: lw.Const):
    """One block in the middle of the grid takes it that another has been there."""
    b = lw.block_idx.x
    data[b] = b
    if BY_TICKET:
        seen[b] = lw.atomic_add(flags, 0, 1, order="acq_rel")
    else:
        nv.st(flags.at(b), 1, order="release")
        seen[b] = nv.ld(flags.at(writer), order="acquire")
    if b == reader:
        seen[b] += data[writer]


@pytest.mark.parametrize("by_ticket", [False, True])
@pytest.mark.parametrize(("blocks", "reader", "writer"), [(40, 21, 20), (40, 20, 21), (40, 17, 22), (500, 201, 200)])
def test_any_two_blocks_come_in_either_order(blocks, reader, writer, by_ticket):
    assert kinds(one_pair[blocks, 1], *zeros(blocks, blocks, blocks), reader, writer, by_ticket) == ["race"]
    assert kinds(one_pair[blocks, 1], *zeros(blocks, blocks, blocks), reader, reader, by_ticket) == []


@lw.kernel
def unlucky_ticket(count, out, block, unlucky):
    if lw.atomic_add(count, 0, 1) == unlucky and lw.block_idx.x == block:
        out[block] = 1


@pytest.mark.parametrize(("ticket", "when"), [(0, "before"), (11, "after")])
def test_any_block_of_a_small_grid_comes_first_and_last(ticket, when):
    (found,) = findings(unlucky_ticket[12, 1], *zeros(1, 1), 6, ticket)
    assert found.kind == "out-of-bounds" and f"{when} the other threads" in found.message
    assert kinds(unlucky_ticket[12, 1], *zeros(1, 12), 6, ticket) == []


@lw.kernel
def wrong_flag(data, flags, seen, tested, read):
    b = lw.block_idx.x
    if b == 0:
        if nv.ld(flags.at(tested), order="acquire"):
            seen[0] = data[read]
    else:
        data[b] = b
        nv.st(flags.at(b), 1, order="release")


@pytest.mark.parametrize(("tested", "read"), [(9, 10), (10, 9)])
def test_a_look_falls_between_any_two_signals(tested, read):
    assert kinds(wrong_flag[20, 1], *zeros(20, 20, 1), tested, read) == ["race"]
    assert kinds(wrong_flag[20, 1], *zeros(20, 20, 1), tested, tested) == []


@lw.kernel
def hand_over(data, flag, SPINS: lw.Const):
    if lw.thread_idx.x == 0:
        data[0] = 1
        nv.st(flag.at(0), 1, order="release")
    elif lw.thread_idx.x == 32:
        while SPINS and not nv.ld(flag.at(0), order="relaxed"):
            pass
        nv.ld(flag.at(0), order="acquire")
        data[1] = data[0]


def test_an_acquire_whose_value_is_ignored_orders_only_after_a_wait():
    assert kinds(hand_over[1, 64], *zeros(2, 1), False) == ["race"]
    assert kinds(hand_over[1, 64], *zeros(2, 1), True) == []


@lw.kernel
def look_back(x, totals, flags, tickets, BY_TICKET: lw.Const):
    place = lw.shared(lw.i32, 1)
    if lw.block.leader:
        place[0] = lw.atomic_add(tickets, 0, 1) if BY_TICKET else lw.block_idx.x
    lw.sync_threads()
    b, own = place[0], lw.warp.load(x[place[0]].tile(32)).sum()
    if lw.block.leader:
        while b > 0 and not nv.ld(flags.at(b - 1), order="acquire"):
            pass
        totals[b] = own + (totals[b - 1] if b > 0 else 0)
        nv.st(flags.at(b), 1, order="release")


@pytest.mark.parametrize("by_ticket", [False, True])
def test_a_look_back_scan_is_clean_on_more_blocks_than_are_resident(by_ticket):
    x, (totals, flags, tickets) = np.ones((50, 32), np.int32), zeros(50, 50, 1)
    small = replace(TARGETS["sm_90a"], sm_count=2)
    assert kinds(look_back[50, 32], x, totals, flags, tickets, by_ticket, target=small) == []
    assert totals.tolist() == list(range(32, 32 * 51, 32))


@lw.kernel
def two_widths(cell, seen, READS: lw.Const):
    if lw.block_idx.x == 0:
        lw.atomic_add(cell, 0, 1)
    elif READS:
        seen[0] = nv.ld(cell.view(lw.u64).at(0), order="relaxed")
    else:
        lw.atomic_add(cell.view(lw.u64), 0, 1)


def test_only_updates_are_atomic_to_those_of_another_width():
    (found,) = findings(two_widths[2, 1], *zeros(2, 1), True)
    assert found.kind == "race" and "width" in found.message
    assert kinds(two_widths[2, 1], *zeros(2, 1), False) == []


# Residency


@lw.kernel
def grid_barrier(x, y, count):
    held = x.tile(128, lw.thread_idx.x).load()
    if lw.block.leader:
        lw.atomic_add(count, 0, 1)
        while nv.ld(count.at(0), order="acquire") < lw.grid_dim.x:
            pass
    lw.sync_threads()
    y[lw.block_idx.x, lw.thread_idx.x] = sum(held * x[lw.block_idx.x])


def test_registers_limit_the_blocks_that_can_meet():
    chip, given = replace(TARGETS["sm_90a"], sm_count=3), (np.ones(128 * 256, np.int32), np.empty((6, 256), np.int32))
    assert grid_barrier[6, 256].compile(*given, *zeros(1), target=chip).registers > 128
    assert kinds(grid_barrier[3, 256], *given, *zeros(1), target=chip) == []
    assert kinds(grid_barrier[6, 256], *given, *zeros(1), target=chip) == ["deadlock"]
    with mock.patch.object(cache, "build", side_effect=lw.UnavailableError):
        assert kinds(grid_barrier[6, 256], *given, *zeros(1), target=replace(chip, sm_count=4)) == ["unchecked"]


# Memory from lw.empty


@lw.kernel
def add_up(x, total):
    lw.atomic_add(total, 0, x[lw.thread_idx.x])


@lw.kernel
def fill(y, value):
    y[lw.thread_idx.x] = value


@lw.operator
def summed(x, cleared):
    total = lw.empty(2, x.dtype, like=x)
    fill[cleared, 1](total, 0)
    add_up[1, 32](x, total)
    return total


def test_new_memory_must_be_written_before_it_is_read():
    assert summed(np.ones(32, np.float32), 1)[0] == 32
    with pytest.raises(lw.HazardError, match=r"uninitialized in add_up: total\[0\]"):
        summed(np.ones(32, np.float32), 0)


# Other launches


def test_a_dependent_launch_races_on_the_memory_of_a_freed_array():
    memory = np.zeros(32, np.float32)

    def new():
        return np.frombuffer(memoryview(memory), np.float32)

    with lw.simulate(strict=False) as run:
        fill[1, 32](new(), 1.0)
        fill.configure(1, 32, pdl=True)(new(), 2.0)
    assert [(x.kind, "freed" in x.message) for x in run.findings] == [("race", True)]


def test_a_dependent_launch_may_not_write_new_memory_before_its_wait():
    @lw.operator
    def filled(x):
        fill[1, 32](x, 0)
        fill.configure(1, 32, pdl=True)(y := lw.empty(32, x.dtype, like=x), 1)
        return y

    with pytest.raises(lw.HazardError, match=r"race.*lw\.empty"):
        filled(*zeros(32))


@lw.kernel
def prefetching(weights, x):
    weight = weights[0]
    nv.griddepcontrol_wait()
    x[0] *= weight


def test_an_access_before_the_wait_is_unchecked_if_the_launch_before_is_unknown():
    assert kinds(prefetching.configure(1, 1, pdl=True), *zeros(1, 1)) == ["unchecked"]
    assert kinds(prefetching.configure(1, 1, pdl=True, constant_args=["weights"]), *zeros(1, 1)) == []
    with pytest.raises(ValueError, match="constant_args"):
        prefetching.configure(1, 1, pdl=True, constant_args=["weight"])


def test_streams_that_share_memory_are_unchecked():
    a, b = zeros(32, 32)
    with lw.simulate(strict=False) as run:
        fill.configure(1, 32, stream=16)(a, 1)
        fill.configure(1, 32, stream=32)(b, 1)
        assert run.findings == []
        add_up.configure(1, 32, stream=32)(a, b)
    assert [finding.kind for finding in run.findings] == ["unchecked"]


# Groups


@lw.kernel
def copy(x, y, skips: lw.Const):
    if skips():
        return
    lw.block.load(x.tile(512)).store(y.tile(512))


@pytest.mark.parametrize("skips", [lambda: lw.thread_idx.x >= 100, lambda: lw.warp_idx > 0, lambda: lw.block.leader])
def test_part_of_a_group_reaches_a_tile_operation(skips):
    assert set(kinds(copy[1, 128], *zeros(512, 512), skips)) == {"divergence"}


@lw.kernel
def row_sums(x, y, row: lw.Const):
    y[lw.thread_idx.x] = lw.warp.load(x[row()].tile(32)).sum()


def test_a_group_shares_the_view_that_it_loads():
    given = np.ones((64, 32), np.float32), np.zeros(64, np.float32)
    (found,) = findings(row_sums[1, 64], *given, lambda: lw.thread_idx.x)
    assert found.kind == "divergence" and "another view" in found.message
    assert kinds(row_sums[1, 64], *given, lambda: lw.warp_idx) == []


@lw.kernel
def one_after_another(x, y, lock):
    while lw.atomic_cas(lock, 0, 0, 1, order="acquire"):
        pass
    lw.atomic_exch(lock, 0, 0, order="release")
    lw.block.load(x.tile(64, lw.block_idx.x)).store(y.tile(64, lw.block_idx.x))


def test_a_group_need_not_come_at_once():
    assert kinds(one_after_another[2, 32], *zeros(128, 128, 1)) == []


# Phases and fences


@lw.kernel
def refill(REJOINS: lw.Const):
    full, empty = lw.Barrier(1), lw.Barrier(1)
    lw.block.sync()
    for turn in range(3):
        if lw.warp_idx == 0:
            empty.wait(turn % 2 ^ 1)
            if nv.elect_sync() if REJOINS else lw.warp.leader:
                full.arrive()
        elif lw.warp.leader:
            full.wait(turn % 2)
            empty.arrive()


def test_a_lane_that_waits_can_be_lapped_by_its_own_warp():
    assert set(kinds(refill[1, 64], False)) == {"barrier"}
    assert kinds(refill[1, 64], True) == []


@lw.kernel
def send_for_a_peer(y, SPACE: lw.Const):
    stage = lw.shared(lw.i32, 32, align=128)
    lw.cluster.sync()
    if lw.cluster_rank == 0:
        nv.mapa(stage, 1)[lw.thread_idx.x] = 1
        nv.fence_proxy_async(SPACE)
    lw.cluster.sync()
    if lw.cluster_rank == 1 and lw.block.leader:
        nv.cp_async_bulk(y, stage, 128)
        nv.cp_async_bulk_commit_group()
        nv.cp_async_bulk_wait_group(0)


def test_a_fence_of_shared_memory_is_for_the_blocks_own():
    assert kinds(send_for_a_peer.configure(2, 32, cluster=2), *zeros(32), "shared") == ["missing-fence"]
    assert kinds(send_for_a_peer.configure(2, 32, cluster=2), *zeros(32), None) == []


# Advice


def test_too_few_expected_bytes_are_named():
    @lw.kernel
    def short(x):
        stage, full = lw.shared(lw.i32, (2, 256), align=128), lw.Barrier(1)
        lw.block.sync()
        if lw.block.leader:
            full.arrive(expect_tx=1024)
            for i in lw.unroll(2):
                lw.copy(x[256 * i : 256 * i + 256], stage[i], using=nv.cp_async_bulk, barrier=full)
        full.wait(0)

    assert "expect_tx is too small" in findings(short[1, 32], *zeros(512))[0].message


def test_the_advice_orders_the_threads_that_are_farthest_apart():
    @lw.kernel
    def swap(y):
        stage, t = lw.shared(lw.i32, 128), lw.thread_idx.x
        stage[t] = 1
        y[t] = stage[t ^ 1] + stage[t ^ 32]

    (found,) = findings(swap[1, 128], *zeros(128))
    assert "lw.sync_threads()" in found.fix


# Endless loops


@lw.kernel
def forever(x, y):
    i = lw.block_idx.x * 128 + lw.thread_idx.x
    while x[0] > 0:
        for _ in range(2):
            y[i] += 1


@pytest.fixture
def slow_clock(monkeypatch):
    """Each piece of the program seems to take a hundredth of a second."""
    monkeypatch.setattr(endless, "time", SimpleNamespace(thread_time=itertools.count(step=0.01).__next__))


@pytest.mark.parametrize("blocks", [1, 100])
def test_an_endless_loop_is_stopped_by_its_time_long_before_its_trips(slow_clock, blocks):
    (y,) = zeros(128 * blocks)
    (found,) = findings(forever[blocks, 128], np.ones(1, np.int32), y)
    assert found.kind == "step-limit" and "max_steps" in found.message and y[0] < 1000


@pytest.mark.parametrize(("bound", "kinds"), [(4000, []), (4001, ["step-limit"])])
def test_a_loop_that_will_step_over_its_bound_is_stopped_before_that(slow_clock, bound, kinds):
    @lw.kernel
    def by_twos(y, n):
        j = lw.i32(0)
        while j != n:
            y[0] += 1
            j += 2

    (y,) = zeros(1)
    assert [found.kind for found in findings(by_twos[1, 1], y, bound)] == kinds
    assert y[0] < 2000 if kinds else y[0] == 2000


def test_a_long_loop_that_is_closing_in_on_its_end_runs_on(slow_clock):
    @lw.kernel
    def strided(y, n):
        i = lw.thread_idx.x
        while i < n:
            y[lw.block_idx.x, i % 128] += 1
            i += 128

    y = np.zeros((20, 128), np.int32)
    assert kinds(strided[20, 128], y, 128 * 900, max_steps=1000) == [] and (y == 900).all()
