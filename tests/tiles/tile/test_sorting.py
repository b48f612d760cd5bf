import math

import ml_dtypes
import numpy as np
import pytest
from machines import built
from tiles.tile.cases import GROUPS, assert_gives, integers, random_cases

import lanewise as lw
from lanewise.layout import blocked

WARP = (32, 1, "sm_90a")
TYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2, ml_dtypes.float8_e4m3fnuz]
TYPES += [np.int8, np.uint16, np.int32, np.uint32, np.int64, np.uint64, bool]


def stable_order(x, axis=0, descending=False):
    """By Python's own sort, which keeps ties in order both ways."""

    def order(row):
        items = [(True, 0) if item != item else (False, item) for item in row.tolist()]
        return sorted(range(len(items)), key=items.__getitem__, reverse=descending)

    return np.apply_along_axis(order, axis, x if x.dtype.kind in "iub" else x.astype(float)).astype(np.int32)


def first(x, k, axis=0, largest=True):
    indices = stable_order(x, axis, largest).take(range(k), axis)
    return np.take_along_axis(x, indices, axis), indices


def awkward(dtype):
    """37 values with many ties, and the type's extremes."""
    x = integers(37, dtype, limit=4)
    if x.dtype.kind in "iu":
        x[[3, 30]], x[[7, 36]] = np.iinfo(dtype).max, np.iinfo(dtype).min
    elif x.dtype.kind != "b":
        x[[3, 30, 7, 36, 9, 20, 11, 12]] = [np.inf, np.inf, -np.inf, -np.inf, -np.nan, np.nan, -0.0, 0.0]
    return x


@pytest.mark.parametrize("descending", [False, True])
@pytest.mark.parametrize("dtype", TYPES, ids=lambda dtype: np.dtype(dtype).name)
def test_ties_and_extremes_of_every_type(machine, dtype, descending):
    x = awkward(dtype)
    order = stable_order(x, 0, descending)
    assert sorted(order) == list(range(37))
    values = x[order]
    if x.dtype.kind not in "iub":  # `sort` alone puts -0.0 below 0.0
        zeros = values[values == 0]
        values[values == 0] = sorted(zeros, key=lambda zero: math.copysign(1, zero), reverse=descending)

    def both(tile, scratch):
        return tile.sort(0, descending), tile.argsort(0, descending)

    def extreme(tile, scratch):
        return tile.argmax() if descending else tile.argmin()

    assert_gives(machine, both, x, (values, order), group=WARP, compiles=descending)
    assert_gives(machine, lambda tile, _: tile.topk(33, 0, descending), x, first(x, 33, 0, descending), group=WARP)
    for y in (x, np.where(x != x, x[:1], x)):
        exact = y if y.dtype.kind in "iub" else y.astype(float)
        assert_gives(machine, extreme, y, np.int32(exact.argmax() if descending else exact.argmin()), group=WARP)


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_sorts_in_random_layouts(machine, group):
    for i, (shape, layout, axis) in enumerate(random_cases(sum(group[:2]), group[0] * group[1], 3)):
        x = integers(shape, (np.float16, np.float32, np.int64)[i], i)
        order = stable_order(x, axis, i == 1)

        def both(tile, scratch):
            values = tile.sort(axis, i == 1, scratch=scratch)
            assert values.layout == tile.layout or len(values.regs) < len(tile.regs)
            return values, tile.argsort(axis, i == 1, scratch=scratch)

        assert_gives(machine, both, x, (np.take_along_axis(x, order, axis), order), layout, group, compiles=i == 0)


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_topk_in_random_layouts(machine, group):
    for i, (shape, layout, axis) in enumerate(random_cases(sum(group[:2]) + 1, group[0] * group[1], 6, 16)):
        x = integers(shape, (np.float16, np.float32, np.int64)[i % 3], i)
        k = min((1, 2, 5, 8, 20, 70)[i], shape[axis])
        expected = first(x, k, axis, i != 3)
        assert_gives(
            machine, lambda tile, scratch: tile.topk(k, axis, i != 3, scratch=scratch), x, expected, layout, group
        )


@pytest.mark.parametrize("k", [1, 4, 16, 50, 600])
def test_topk_of_a_long_row(machine, k):
    x = integers(2000, np.float32, limit=500)
    layout = blocked(2048, 128, 4)
    assert_gives(machine, lambda tile, scratch: tile.topk(k, scratch=scratch), x, first(x, k), layout, compiles=k == 50)


def test_topk_of_rows_with_too_few_to_choose_from(machine):
    x = np.float32([[7], [-np.inf], [np.nan], [-np.inf]]).repeat(37, 1)
    x[3, [30, 2]] = 1, -5
    indices = np.int32([[0, 1, 2, 3]] * 3 + [[30, 2, 0, 1]])
    expected = np.take_along_axis(x, indices, 1), indices
    assert_gives(machine, lambda tile, scratch: tile.topk(4, 1, scratch=scratch), x, expected)


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_argmax_and_argmin_take_the_lowest_of_ties_in_any_lane_warp_or_block(machine, group):
    for i, (shape, layout, axis) in enumerate(random_cases(sum(group[:2]) + 2, group[0] * group[1], 6)):
        x = integers(shape, (ml_dtypes.bfloat16, np.float32, np.int64)[i % 3], i, limit=(3, 40)[i % 2])
        axis = None if i == 4 else axis

        def both(tile, scratch):
            return tile.argmax(axis, scratch=scratch), tile.argmin(axis, keepdims=True, scratch=scratch)

        expected = np.int32(x.astype(float).argmax(axis)), np.int32(x.astype(float).argmin(axis, keepdims=True))
        assert_gives(machine, both, x, expected, layout, group, compiles=i < 2)


@pytest.mark.parametrize("value", [-np.inf, np.inf, np.nan])
def test_the_overhang_never_wins(machine, value):
    def both(tile, scratch):
        return tile.argmax(scratch=scratch), tile.argmin(scratch=scratch)

    assert_gives(machine, both, np.full((3, 37), value, np.float32), (np.int32(0), np.int32(0)), blocked((4, 64), 128))


def source_of(operation):
    @lw.kernel
    def kernel(x, y):
        y[:] = operation(lw.warp.load(x.tile(256)))

    return built(lambda: kernel[1, 32](np.zeros(256, np.float16), np.zeros(256, np.int32)))[0].ptx


def test_the_exchanges_between_lanes_are_few():
    argmax = source_of(lambda tile: tile.group.full(tile.argmax(), lw.i32, tile))
    assert (argmax.count("redux.sync"), argmax.count("shfl.sync")) == (1, 0)
    assert source_of(lambda tile: tile.topk(8)[1]).count("shfl.sync") == 26
    assert source_of(lambda tile: tile.argsort()).count("shfl.sync") == 15 * 8


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda tile: tile.topk(129), "k must be from 1 to the 128 elements"),
        (lambda tile: tile.topk(0), "k must be from 1"),
        (lambda tile: tile.topk(lw.lane_idx), "k must be a compile-time integer"),
        (lambda tile: tile.sort(), r"this sort leaves the warp(.|\n)*lw.shared\(lw.u32, 128\)"),
        (lambda tile: tile.argsort(0, lw.lane_idx > 0), "descending must be True or False"),
        (lambda tile: tile.sort(scratch=lw.Mailbox(lw.u32, 128)), "must be a lw.shared array"),
        (lambda tile: tile.argmax(), "leaves the warp"),
    ],
)
def test_misuse(misuse, message):
    @lw.kernel
    def kernel(x):
        misuse(lw.block.load(x.tile(128)))

    with pytest.raises(lw.CompileError, match=message):
        kernel[1, 128](np.zeros(128, np.int32))
