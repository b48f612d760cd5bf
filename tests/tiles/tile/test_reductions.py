import math
import operator

import ml_dtypes
import numpy as np
import pytest
from machines import findings
from tiles.dealing import random_layout

import lanewise as lw
from lanewise.layout import Layout, axes, blocked

ROW, COL = axes(2)


def integers(shape, dtype=np.int32, seed=0):
    return np.random.default_rng(seed).integers(-99, 100, shape).astype(dtype)


def rows_of(threads, rows, values=4):
    return Layout(((threads, rows), values), ((values * COL, ROW), COL))


@pytest.mark.parametrize("threads", [8, 16, 32, 64, 128, 256, 24, 96])
def test_two_row_reductions_in_a_row_share_one_scratch(machine, threads):
    rows = max(256 // threads, 2)

    @lw.kernel
    def kernel(x, y):
        scratch = None if threads in (8, 16, 32) else lw.shared(lw.i32, 32)
        tile = lw.block.load(x, rows_of(threads, rows))
        (tile - tile.max(1, keepdims=True, scratch=scratch) + tile.sum(1, keepdims=True, scratch=scratch)).store(y)

    x = integers((rows, threads * 4))
    y = np.zeros_like(x)
    machine.run(kernel[1, threads * rows], x, y)
    np.testing.assert_array_equal(y, x - x.max(1, keepdims=True) + x.sum(1, keepdims=True))


@pytest.mark.parametrize(
    ("blocks", "threads", "mailbox"),
    [(1, 96, True), (2, 64, True), (3, 32, True), (16, 64, True), (2, 24, True), (4, 128, False), (8, 32, False)],
)
def test_two_row_reductions_in_a_row_over_a_cluster(machine, blocks, threads, mailbox):
    @lw.kernel
    def kernel(x, y):
        group, scratch = lw.cluster, lw.shared(lw.f32, 64)
        first = lw.Mailbox(lw.f32, 64) if mailbox else scratch
        tile = group.load(x.tile((2, group.size * 2), (group.index, 0)), rows_of(group.size // 2, 2))
        tile -= tile.max(1, keepdims=True, scratch=first)
        second = lw.Mailbox(lw.f32, 64) if mailbox else scratch
        y.tile((2, group.size * 2), (group.index, 0)).store(tile + tile.sum(1, keepdims=True, scratch=second))

    x = integers((6, blocks * threads * 2), np.float32)
    y = np.zeros_like(x)
    machine.run(kernel.configure(3 * blocks, threads, cluster=blocks), x, y)
    x = x - x.max(1, keepdims=True)
    np.testing.assert_array_equal(y, x + x.sum(1, keepdims=True))


@lw.kernel
def reduce_each(x, y, CASES: lw.Const):
    scratch = lw.shared(lw.i32, 2048)
    for i, (shape, layout, axis, name) in enumerate(CASES):
        tile = lw.cluster.load(x[: math.prod(shape)].reshape(shape), layout) + 200
        result = getattr(tile, name)(axis, keepdims=True, scratch=scratch)
        (result + 0 * tile).store(y[i, : math.prod(shape)].reshape(shape))


def check_random_reductions(run, seed, threads, blocks=1, count=4):
    rng, cases = np.random.default_rng(seed), []
    while len(cases) < count:
        extents = [(384,), (16, 24), (12, 20), (4, 8, 6), (64, 8), (5, 96)][rng.integers(6)]
        shape = tuple(int(rng.integers(2, n + 1)) if rng.random() < 0.4 else n for n in extents)
        axis = tuple(int(i) for i in rng.permutation(len(shape))[: rng.integers(1, len(shape) + 1)])
        layout = random_layout(rng, extents, threads * blocks)
        cases += [(shape, layout, axis, ("sum", "max", "min")[len(cases) % 3])] * (layout[1].size <= 24)
    x, y = integers(512, seed=seed), np.zeros((count, 512), np.int32)
    run(reduce_each.configure(blocks, threads, cluster=blocks), x, y, tuple(cases))
    for found, (shape, _, axis, name) in zip(y, cases, strict=True):
        expected = getattr(x[: math.prod(shape)].reshape(shape) + 200, name)(axis, keepdims=True)
        np.testing.assert_array_equal(found[: math.prod(shape)].reshape(shape), np.broadcast_to(expected, shape))


@pytest.mark.parametrize(("threads", "blocks"), [(32, 1), (48, 1), (128, 1), (160, 1), (32, 3), (20, 2)])
def test_random_layouts_axes_and_overhangs(machine, threads, blocks):
    check_random_reductions(machine.run, threads + blocks, threads, blocks)


@pytest.mark.parametrize("size", [4, 32, 64])
def test_each_part_of_a_block_reduces_by_itself_in_a_loop(machine, size):
    @lw.kernel
    def kernel(x, y):
        part = lw.block.split(size)
        scratch = lw.shared(lw.i32, (part.count, 2))[part.index]
        for row in range(part.index, len(x), part.count):
            total = part.load(x[row].tile(100, 0)).sum(scratch=scratch)
            if part.rank == size - 1:
                y[row] = total

    x, y = integers((37, 100)), np.zeros(37, np.int32)
    machine.run(kernel[1, 128], x, y)
    np.testing.assert_array_equal(y, x.sum(1))


def test_narrow_types_are_summed_in_32_bits(machine):
    @lw.kernel
    def kernel(y):
        scratch, layout = lw.shared(lw.f64, 4), blocked(1024, 128)
        for i, (value, dtype) in enumerate([(1, lw.bf16), (200, lw.u8), (-100, lw.i8), (True, lw.bool_)]):
            y[i, lw.block.rank] = lw.block.full(value, dtype, layout).sum(scratch=scratch)
        y[4, lw.block.rank] = lw.block.full(1 << 40, lw.i64, layout).sum(scratch=scratch)

    y = np.zeros((5, 128))
    machine.run(kernel[1, 128], y)
    np.testing.assert_array_equal(y.T, [[1024, 204800, -102400, 1024, 1 << 50]] * 128)


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_nan_wins_wherever_it_is_and_an_overhang_never_does(machine, dtype):
    @lw.kernel
    def kernel(x, y):
        tile, scratch = lw.block.load(x[lw.block.index].tile(100, 0), blocked(128, 64)), lw.shared(lw.f32, 2)
        most, least = tile.max(scratch=scratch), tile.min(scratch=scratch)
        if lw.block.leader:
            y[lw.block.index, :2] = lw.vector([most, least])

    x = np.random.default_rng(0).integers(1, 9, (102, 100)).astype(np.float32)
    x[np.arange(100), np.arange(100)], x[101] = np.nan, -x[101]
    y = np.zeros((102, 2), np.float32)
    machine.run(kernel[102, 64], x.astype(dtype), y)
    np.testing.assert_array_equal(y, np.stack([x.max(1), x.min(1)], 1))


def test_an_identity_does_not_change_the_type(machine):
    @lw.kernel
    def kernel(x, y):
        y[lw.lane_idx] = lw.reduce(lw.warp.load(x[:30]), lw.maximum, identity=-math.inf)

    x, y = np.arange(-30, 0, dtype=np.int32) - 2**30, np.zeros(32, np.int32)
    machine.run(kernel[1, 32], x, y)
    np.testing.assert_array_equal(y, x.max())


def test_every_thread_gets_the_same_bits_of_a_sum_of_products(machine):
    @lw.kernel
    def kernel(x, y):
        for i, n in enumerate((128, 384)):
            a, b = (lw.block.load(x[j].tile(n, 0), blocked(n, 128)) for j in lw.unroll(2))
            y[i, lw.block.rank] = (a * b).sum(scratch=lw.shared(lw.f32, 4))

    x, y = np.random.default_rng(0).standard_normal((2, 384), np.float32), np.zeros((2, 128), np.float32)
    machine.run(kernel[1, 128], x, y)
    assert (y == y[:, :1]).all()
    np.testing.assert_allclose(y[:, 0], [x[0, :n].astype(float) @ x[1, :n] for n in (128, 384)], atol=1e-4)


@pytest.mark.parametrize("blocks", [1, 2])
def test_a_tuple_of_tiles_reduces_together(machine, blocks):
    def better(a, b):
        wins = (a[0] > b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))
        return lw.where(wins, a[0], b[0]), lw.where(wins, a[1], b[1])

    @lw.kernel
    def argmax(x, values, places):
        scratch, tile = lw.Mailbox(lw.f32, 48), lw.cluster.load(x.tile((3, 200), 0), blocked((3, 256), 64 * blocks, 2))
        found = lw.reduce((tile, lw.i64(tile.coords(1))), better, 1, scratch=scratch, identity=(-math.inf, 0))
        found[0].store(values)
        found[1].store(places)

    x, values, places = integers((3, 200), np.float16) - 100, np.zeros(3, np.float16), np.zeros(3, np.int64)
    machine.run(argmax.configure(blocks, 64, cluster=blocks), x, values, places)
    np.testing.assert_array_equal([values, places], [x.max(1), x.argmax(1)])


def test_groups_that_share_one_scratch_race():
    @lw.kernel
    def kernel(x):
        half = lw.block.split(64)
        x[lw.block.rank] = half.full(1, lw.i32, blocked(64, 64)).sum(scratch=lw.shared(lw.i32, 2))

    assert {finding.kind for finding in findings(kernel[1, 128], np.zeros(128, np.int32), races=True)} == {"race"}


@lw.device
def twice(tile):
    mailbox = lw.Mailbox(lw.f32, 4)
    return tile.sum(scratch=mailbox) + tile.max(scratch=mailbox)


@lw.device
def in_a_loop(tile):
    mailbox = lw.Mailbox(lw.f32, 4)
    for _ in range(2):
        tile.sum(scratch=mailbox)


@lw.device
def in_a_branch(tile):
    mailbox = lw.Mailbox(lw.f32, 4)
    if lw.block_idx.x == 0:
        tile.sum(scratch=mailbox)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda t: t.sum(), r"needs 16 bytes of shared scratch(.|\n)*scratch=lw.shared\(lw.f32, 4\)"),
        (lambda t: t.sum(scratch=lw.shared(lw.f32, 3)), r"needs 16 bytes(.|\n)*found a shared f32\[3\]"),
        (lambda t: t.sum(scratch=lw.local(lw.f32, 4)), "needs 16 bytes of shared scratch"),
        (lambda t: t.sum(scratch=lw.shared(lw.f32, 8)[::2]), "scratch must be adjacent"),
        (lambda t: t.sum(1), "there is no axis 1"),
        (lambda t: lw.reduce(t, operator.add, scratch=lw.shared(lw.f32, 4)), "overhangs it(.|\n)*identity"),
        (lambda t: lw.reduce(t, operator.lt, identity=0), "combine must return what it is given"),
        (lambda t: lw.reduce(t.regs, operator.add), "takes a tile"),
        (twice, "serves one reduction"),
        (in_a_loop, "serves one reduction"),
        (in_a_branch, "serves one reduction"),
        (lambda t: (lw.Mailbox(lw.f32, 4), lw.Mailbox(lw.f32, 4)), "only one unused Mailbox"),
        (lambda t: (lw.Mailbox(lw.f32, 4), lw.cluster.sync()), "cannot sync between"),
    ],
)
def test_misuse_is_refused(misuse, message):
    @lw.kernel
    def kernel(x):
        misuse(lw.cluster.load(x.tile(100, 0), blocked(128, 128)))

    with pytest.raises(lw.CompileError, match=message):
        kernel.configure(2, 64, cluster=2)(np.zeros(100, np.float32))


def test_an_atomic_on_tiles_acts_once_for_each_element(machine):
    @lw.kernel
    def add(x, sums, counts, old):
        tile = lw.block.load(x.tile((16, 32)))
        columns = tile.sum(0, scratch=lw.shared(lw.f32, 512))  # which 16 threads hold each
        lw.atomic_add(sums, columns.coords(0), columns)
        ragged = lw.block.load(old[0, :30], blocked(128, 128), mask=False)
        lw.atomic_add(counts, ragged.coords(0) % 4, 1)
        lw.atomic_exch(x, (tile.coords(0), tile.coords(1)), 2 * tile).store(old.tile((16, 32)))

    x = np.arange(512, dtype=np.float32).reshape(16, 32)
    given = x.copy(), np.zeros(32, np.float32), np.zeros(4, np.int32), np.zeros_like(x)
    machine.run(add[1, 128], *given)
    for found, expected in zip(given, (2 * x, x.sum(0), [8, 8, 7, 7], x), strict=True):
        np.testing.assert_array_equal(found, expected)


def test_what_an_atomic_returned_is_refused_where_only_one_of_several_threads_has_it():
    @lw.kernel
    def add(cell):
        old = lw.atomic_add(cell, 0, lw.block.full(1, lw.i32, 1))
        old.store(cell)

    with pytest.raises(lw.CompileError, match="several threads hold each element"):
        add[1, 128](np.zeros(1, np.int32))


@lw.kernel
def column_sums(x, y):
    lw.block.load(x.tile((2, 2048)), blocked((2, 2048), 256, vector=16)).sum(0, scratch=lw.shared(lw.f32, 4096)).store(
        y
    )


def test_lanes_that_keep_many_columns_have_no_bank_conflicts():
    x = np.arange(4096, dtype=np.float32).reshape(2, 2048)
    with lw.simulate(costs=True) as run:
        column_sums[1, 256](x, y := np.empty(2048, np.float32))
    np.testing.assert_array_equal(y, x.sum(0))
    shared = [cost for cost in run.costs if cost.kind.startswith("shared")]
    assert shared and not any(cost.wasted for cost in shared)


@lw.kernel
def sum_of_ranks(y):
    ranks = lw.cluster.full(lw.cluster.rank, lw.i32, lw.cluster.size)
    y[lw.cluster.rank] = ranks.sum(scratch=lw.shared(lw.i32, lw.cluster.size // 32))


@pytest.mark.parametrize(("blocks", "threads"), [(1, 9 * 32), (1, 31 * 32), (7, 160), (5, 320)])
def test_any_number_of_warps(machine, blocks, threads):
    y = np.zeros(blocks * threads, np.int32)
    machine.run(sum_of_ranks.configure(blocks, threads, cluster=blocks), y)
    assert (y == sum(range(len(y)))).all()
