import itertools

import numpy as np
import pytest
from numerics import TYPES, assert_refused, from_bits, to_bits

import lanewise as lw


def test_coordinates(machine):
    @lw.kernel
    def where_am_i(y):
        t, b = lw.thread_idx, lw.block_idx
        sizes = [lw.block_dim.x, lw.block_dim.z, lw.grid_dim.x, lw.grid_dim.y, lw.grid_dim.z, lw.cluster_dim.x]
        y[b.z, b.y, b.x, t.z, t.y, t.x, 0:9] = lw.vector([lw.lane_idx, lw.warp_idx, lw.cluster_rank, *sizes])

    y = np.zeros((2, 3, 4, 3, 5, 7, 9), np.int32)
    machine.run(where_am_i.configure((4, 3, 2), (7, 5, 3), cluster=2), y)
    for index in np.ndindex(y.shape[:-1]):
        warp, lane = divmod((index[3] * 5 + index[4]) * 7 + index[5], 32)
        assert y[index].tolist() == [lane, warp, index[2] % 2, 7, 3, 4, 3, 2, 2]


def test_shuffle_modes_and_widths(machine):
    sources = {
        lw.shuffle: lambda own, step, width: own // width * width + step % width,
        lw.shuffle_up: lambda own, step, width: own - step if own % width >= step else own,
        lw.shuffle_down: lambda own, step, width: own + step if own % width + step < width else own,
        lw.shuffle_xor: lambda own, step, width: own ^ step if (own ^ step) // width <= own // width else own,
    }
    cases = list(itertools.product(sources, (1, 2, 8, 32), (0, 1, 5, 31, None)))

    @lw.kernel
    def shuffles(y):
        t = lw.thread_idx.x
        for k, (shuffle, width, step) in enumerate(cases):
            y[k, t] = shuffle(t, t * 7 - 40 if step is None else step, width=width)

    y = np.zeros((len(cases), 64), np.int32)
    machine.run(shuffles[1, 64], y)
    for (shuffle, width, step), found in zip(cases, y.tolist(), strict=True):
        assert found == [sources[shuffle](t, (t * 7 - 40) % 32 if step is None else step, width) for t in range(64)]


def test_shuffles_of_every_type(machine):
    @lw.kernel
    def shuffles(x, y):
        t = lw.thread_idx.x
        for k, dtype in enumerate(TYPES):
            v = from_bits(lw.vector(x[k, t, 0:14]), dtype)
            moved = [lw.shuffle_xor(part, 3) for part in (v[0], v[1:4], v[4:6], v[6:14])]
            y[k, t, 0:14] = to_bits(lw.vector(moved), dtype)

    rng = np.random.default_rng(0)
    x = np.stack([rng.integers(0, 2 if dtype is lw.bool_ else 2**dtype.bits, (32, 14), np.uint64) for dtype in TYPES])
    y = np.zeros_like(x)
    machine.run(shuffles[1, 32], x, y)
    np.testing.assert_array_equal(y, x[:, np.arange(32) ^ 3])


def test_some_lanes_shuffle_and_synchronise(machine):
    @lw.kernel
    def low_half(y):
        t, stage = lw.thread_idx.x, lw.shared(lw.i32, 16)
        if t < 16:
            stage[t] = lw.shuffle(t, 15 - t, members=0xFFFF)
            lw.sync_warp(0xFFFF)
            y[t] = stage[t ^ 1]

    y = np.zeros(16, np.int32)
    machine.run(low_half[1, 32], y)
    assert y.tolist() == [15 - (t ^ 1) for t in range(16)]


@pytest.mark.parametrize("space", ["global", "shared"])
@pytest.mark.parametrize("dtype", [lw.i32, lw.u32, lw.i64, lw.u64], ids=str)
def test_integer_atomics(machine, dtype, space):
    updates = [lw.atomic_add, lw.atomic_min, lw.atomic_max, lw.atomic_and, lw.atomic_or, lw.atomic_xor]
    references = [np.add, np.minimum, np.maximum, np.bitwise_and, np.bitwise_or, np.bitwise_xor]

    @lw.kernel
    def update(x, cells):
        t = lw.thread_idx.x
        place = cells if space == "global" else lw.shared(dtype, (6, 16))
        place[t // 16, t % 16] = cells[t // 16, t % 16]
        lw.sync_threads()
        for k, atomic in enumerate(updates):
            atomic(place, (k, t % 16), x[t])
        lw.sync_threads()
        cells[t // 16, t % 16] = place[t // 16, t % 16]

    x, cells = np.random.default_rng(0).integers(dtype.lowest, dtype.highest, (2, 6, 16), dtype.numpy)
    wanted = [f.reduce(np.vstack([x, start]), dtype=dtype.numpy) for f, start in zip(references, cells, strict=True)]
    machine.run(update[1, 96], x.ravel(), cells)
    np.testing.assert_array_equal(cells, wanted)


@pytest.mark.parametrize("dtype", [lw.i32, lw.f16, lw.bf16, lw.f32, lw.f64], ids=str)
def test_each_addition_sees_another_total(machine, dtype):
    @lw.kernel
    def tickets(counter, y):
        y[lw.block_idx.x, lw.thread_idx.x] = lw.atomic_add(counter, 1, 1)

    counter, y = np.zeros(2, dtype.numpy), np.zeros((3, 50), np.int32)
    machine.run(tickets[3, 50], counter, y)
    assert (counter.tolist(), sorted(y.ravel())) == ([0, 150], list(range(150)))


def test_exchange_and_compare(machine):
    @lw.kernel
    def contend(last, first, y):
        t = lw.thread_idx.x
        y[0, t] = lw.atomic_exch(last, 0, t + 1)
        y[1, t] = lw.atomic_cas(first, 0, -1, t, order="acq_rel")

    last, first, y = np.zeros(1, np.float32), np.full(1, -1, np.int64), np.zeros((2, 70), np.int64)
    machine.run(contend[1, 70], last, first, y)
    assert sorted([*y[0], *last]) == list(range(71))
    assert y[1].tolist() == [-1 if t == first[0] else first[0] for t in range(70)]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: lw.shuffle(x[0], 1, width=3), "width must be"),
        (lambda x: lw.shuffle(x[0], x[1]), "lane must be of type u32"),
        (lambda x: lw.shuffle(x[0], lw.vector([1, 2])), "lane must be a scalar"),
        (lambda x: lw.atomic_add(x[0], 0, 1), "expected a tensor"),
        (lambda x: lw.atomic_xor(x, 0, 1), "the cell's type"),
        (lambda x: lw.atomic_add(x, slice(0, 2), 1), "one element"),
        (lambda x: lw.atomic_add(lw.local(lw.f32, 1), 0, 1), "found one in local memory"),
        (lambda x: lw.atomic_add(x, 0, 1, scope="block"), "scope must be"),
    ],
)
def test_refusals(use, message):
    assert_refused(use, message)
