"""Tensors indexed by tiles, atomics on tiles, a tile's own slices and gathers, and `print`."""

import numpy as np
import pytest
from machines import built, findings
from tiles.tile.cases import GROUPS, assert_gives, integers, random_cases

import lanewise as lw
from lanewise.layout import Layout, blocked

OVERHANGING = blocked(128, 128)


def kinds(launch, *arguments):
    return {found.kind for found in findings(launch, *arguments)}


@lw.kernel
def gather(x, index, y, MASKED: lw.Const):
    i = lw.block.load(index[:6], OVERHANGING)
    y[:6] = x.at(i).load(mask=i >= 0, fill=-i.coords(0)) if MASKED else x[i]


@lw.kernel
def scatter(x, index, y, how: lw.Const, LAYOUT: lw.Const = OVERHANGING):
    how(y, lw.block.load(index[:4], LAYOUT), lw.block.load(x[:4], LAYOUT))


def test_a_gather_with_repeated_and_masked_indices(machine):
    y = np.zeros(6, np.float32)
    machine.run(gather[1, 128], np.float32([10, 11, 12]), np.int64([2, 2, -1, 0, -(2**40), 1]), y, True)
    assert y.tolist() == [12, 12, -2, 10, -4, 11]


@pytest.mark.parametrize("bad", [3, -1])
def test_an_index_out_of_range_is_reported(bad):
    assert kinds(gather[1, 128], np.zeros(3), np.int32([0, 1, bad, 0, 0, 0]), np.zeros(6), False) == {"out-of-bounds"}


def test_a_scatter_add(machine):
    y = np.zeros(3, np.int32)
    machine.run(scatter[1, 128], np.int32([1, 2, 3, 4]), np.uint8([0, 2, 0, 0]), y, lw.atomic_add)
    assert y.tolist() == [8, 0, 2]


def test_a_plain_scatter_to_one_place_is_a_race_unless_one_thread_holds_them_all():
    arguments = np.int32([1, 2, 3, 4]), np.int32([0, 2, 0, 0]), np.zeros(3, np.int32), lw.Tensor.__setitem__
    assert kinds(scatter[1, 128], *arguments) == {"race"}
    assert kinds(scatter[1, 128], *arguments, Layout((128, (2, 2)), (0, (2, 1)))) == set()
    assert arguments[2].tolist() == [4, 0, 2]


def test_masked_scatters_and_atomics(machine):
    def store(y, i, x):
        y.at(i).store(x, mask=i < 3)

    def add(y, i, x):
        lw.atomic_add(y, i, x, mask=i < 3)

    for how, expected in ((store, [3, 9, 1]), (add, [12, 9, 10])):
        y = np.full(3, 9, np.float32)
        machine.run(scatter[1, 128], np.int32([1, 2, 3, 4]), np.int32([2, 7, 0, 7]), y, how)
        assert y.tolist() == expected


@lw.kernel
def move_rows(x, source, target, y):
    tile = lw.block.full(0, x.dtype, (8, 64))
    rows, columns = tile.coords(0), tile.coords(1)
    keep = columns < x.shape[1]
    y.at(target[rows], columns).store(x.at(source[rows], columns).load(mask=keep), mask=keep)


@pytest.mark.parametrize("width", [64, 40, 37])
def test_whole_rows(machine, width):
    x, y = integers((20, width), np.float32), np.zeros((9, width), np.float32)
    source, target = np.int32([3, 3, 19, 0, 7, 8, 1, 2]), np.int32([8, 0, 1, 2, 4, 3, 7, 6])
    machine.run(move_rows[1, 64], x, source, target, y)
    assert (y[target] == x[source]).all() and not y[5].any()


def test_equal_indices_share_a_load_and_adjacent_ones_a_wide_one():
    @lw.kernel
    def embed(table, tokens, y):
        slots = lw.block.arange(512)
        y.tile(512, 0).store(table[tokens[slots // 64], slots % 64])

    (compiled,) = built(
        lambda: embed[1, 64](np.zeros((20, 64), np.float32), np.zeros(8, np.int32), np.zeros(512, np.float32))
    )
    assert (compiled.ptx.count("ld.global"), compiled.ptx.count("ld.global.v4")) == (4, 2)


@pytest.mark.parametrize("threads", [32, 128])
def test_every_thread_sees_what_one_atomic_returned(machine, threads):
    @lw.kernel
    def add(cell, seen):
        scratch = lw.shared(lw.u32, 4) if threads > 32 else None
        old = lw.atomic_add(cell, 0, lw.block.full(1, lw.i32, 1), scratch=scratch)
        seen[lw.thread_idx.x] = old.regs[0]

    cell, seen = np.int32([5]), np.zeros(threads, np.int32)
    machine.run(add[1, threads], cell, seen)
    assert (cell.tolist(), seen.tolist()) == ([6], [5] * threads)


def test_an_unused_result_is_not_passed_round():
    @lw.kernel
    def add(cell):
        lw.atomic_add(cell, 0, lw.block.full(1, lw.i32, 1))

    ptx = built(lambda: add[1, 32](np.int32([5])))[0].ptx
    assert "redux" not in ptx and "shfl" not in ptx


@pytest.mark.parametrize("target", ["sm_75", "gfx942"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_float_extremes(machine, dtype, target):
    @lw.kernel
    def update(x, cells):
        tile = lw.block.load(x.tile((8, 16)))
        lw.atomic_max(cells, (0, tile.coords(0)), tile)
        lw.atomic_min(cells, (1, tile.coords(0)), tile)

    x = integers((8, 16), dtype) / 3
    x[1], x[2], x[3] = -abs(x[1]) - 1, abs(x[2]) + 1, [0.0, -0.0] * 8
    x[4, 3], x[5, 9] = np.nan, -np.nan
    cells = np.array([[-np.inf] * 6 + [np.nan, -np.nan], [np.inf] * 6 + [np.nan, -np.nan]], dtype)
    expected = np.maximum(x.max(1), cells[0]), np.minimum(x.min(1), cells[1])
    if machine.is_gpu:
        machine.run(update[1, 64], x, cells)
    else:
        with lw.simulate(target):
            machine.run(update[1, 64], x, cells)
    np.testing.assert_array_equal(cells, expected)
    assert np.signbit(cells[:, 3]).tolist() == [False, True]


@pytest.mark.parametrize("target", ["sm_90a", "gfx950"])
def test_atomic_loads_and_stores_hand_over_data(target):
    @lw.kernel
    def relay(flags, data):
        i = lw.block.index
        if lw.block.leader:
            while not lw.atomic_load(flags, i - 1, mask=i > 0, fill=1):
                pass
            data[i + 1] = data[i] + 1
            lw.atomic_store(flags, i, 1)

    data = np.zeros(6, np.int32)
    assert findings(relay[5, 64], np.zeros(5, np.int32), data, target=target) == []
    assert data.tolist() == list(range(6))
    assert built(lambda: relay[5, 64](np.zeros(5, np.int32), data), target)[0].registers


@pytest.mark.parametrize(
    "index",
    [np.s_[:3], np.s_[1:, 5:37], np.s_[::-1, ::3], np.s_[2], np.s_[None, :, -1], np.s_[3, 7], np.s_[..., 20:]],
    ids=str,
)
def test_slices_within_a_warp(machine, index):
    x = integers((6, 40), limit=1000)
    for layout in (None, blocked((8, 64), 32, 2, (0, 1))):
        assert_gives(machine, lambda tile, _: tile[index], x, x[index], layout, (32, 1, "sm_90a"))


@pytest.mark.parametrize("index", [np.s_[:100], np.s_[:600], np.s_[512:1000]], ids=str)
def test_slices_that_move_nothing_work_across_warps(machine, index):
    x = integers(1024, limit=1000)
    assert_gives(machine, lambda tile, _: tile[index], x, x[index], compiles=True)


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_gathers_in_random_layouts(machine, group):
    for i, (shape, layout, axis) in enumerate(random_cases(sum(group[:2]), group[0] * group[1], 4)):
        x = integers(shape, seed=i, limit=1000)
        n = shape[axis]

        def both(tile, scratch):
            scratch = None if group[:2] == (32, 1) else scratch
            one = tile.gather(lw.block_idx.y + n // 2, axis, scratch=scratch)
            return tile.gather(tile[(slice(None),) * axis + (slice(n // 2),)] % n, axis, scratch=scratch), one

        index = x.take(range(n // 2), axis) % n
        assert_gives(
            machine, both, x, (np.take_along_axis(x, index, axis), x.take(n // 2, axis)), layout, group, i == 0
        )


def test_a_gather_past_the_tile_is_reported():
    @lw.kernel
    def kernel(x):
        tile = lw.warp.load(x[:20])
        tile.gather(tile).store(x[:20])

    assert kinds(kernel[1, 32], np.full(20, 20, np.int32)) == {"out-of-bounds"}


def test_print_shows_each_element_once(capsys):
    @lw.kernel
    def show(x):
        tile = lw.block.load(x[:2, :2])
        print(tile[0])
        print(f"{tile:.1f} of", tile.sum(1, keepdims=True), lw.block.index)

    show[1, 32].compile(np.float32([[1, 2], [3, 4]]))
    show[1, 32](np.float32([[1, 2], [3, 4]]))
    lines = ["[0] 1", "[1] 2", "[0, 0] 1.0 of 3 0", "[0, 1] 2.0 of 3 0", "[1, 0] 3.0 of 7 0", "[1, 1] 4.0 of 7 0"]
    assert capsys.readouterr().out.splitlines() == lines


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x, tile: x[tile], "needs a tile or a number for each axis"),
        (lambda x, tile: x[tile, :], "needs a tile or a number for each axis"),
        (lambda x, tile: x[0, lw.f32(tile)], "an index must be an integer"),
        (lambda x, tile: tile[tile], r"tile.gather\(index, axis\)"),
        (
            lambda x, tile: tile[1:],
            r"from one warp to another(.|\n)*tile.gather\(1 \+ 1 \* tile\[:127\].coords\(0\), 0, scr",
        ),
        (lambda x, tile: tile[lw.block.index :], "known while compiling"),
        (lambda x, tile: tile[5:5], "cannot be empty"),
        (lambda x, tile: tile[3], "needed in other warps"),
        (lambda x, tile: lw.f32(tile).histogram(4), "counts integers"),
        (lambda x, tile: tile[128], "outside axis 0"),
        (lambda x, tile: tile.gather(tile), "this gather leaves the warp"),
        (lambda x, tile: tile.gather(tile[None]), "the index must have the shape"),
        (lambda x, tile: lw.atomic_max(x.view(lw.f16), (0, tile), 1), "no floats but f32 and f64"),
        (
            lambda x, tile: lw.atomic_add(x, (0, 0), lw.block.full(1, lw.i32, 1)).store(x),
            r"scratch=lw.shared\(lw.u32, 4\)",
        ),
    ],
)
def test_misuse(misuse, message):
    @lw.kernel
    def kernel(x):
        misuse(x, lw.block.load(x[0].tile(128)))

    with pytest.raises(lw.CompileError, match=message):
        kernel[1, 128](np.zeros((2, 128), np.int32))


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_histograms_leave_out_what_is_masked_or_in_no_bin(machine, group):
    for i, (shape, layout, _) in enumerate(random_cases(sum(group[:2]), group[0] * group[1], 2)):
        x = integers(shape, (np.int8, np.int64)[i])
        expected = np.int32([(x == n).sum() * (n != 3) for n in range(15)])

        def count(tile, scratch):
            return tile.histogram(15, mask=tile != 3, scratch=scratch)

        assert_gives(machine, count, x, expected, layout, group, compiles=i == 0)


def test_the_manuals_forms_of_cat_interleave_and_map_elementwise(machine):
    @lw.device
    def halved(n):
        return n // 2 if n > 0 else n

    x = integers(256)
    forms = [
        (lambda tile, _: lw.join(tile, -tile).T.reshape(-1), np.concatenate([x, -x])),
        (lambda tile, _: lw.join(tile, -tile).reshape(-1), np.stack([x, -x], 1).ravel()),
        (lambda tile, _: tile.map(lambda regs: lw.vector(map(halved, regs))), np.where(x > 0, x // 2, x)),
    ]
    for operation, expected in forms:
        assert_gives(machine, operation, x, expected)
