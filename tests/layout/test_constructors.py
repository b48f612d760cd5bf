"""Blocked, sliced, matrix and shared layouts. The hardware's are held to its formulas."""

import itertools
import math
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from layout.definitions import attempt, randoms

from lanewise.layout import (
    Layout,
    LayoutError,
    axes,
    bases,
    blocked,
    blocked_by_warp,
    composition,
    linear,
    mfma_layout,
    mma_layout,
    right_inverse,
    shared_layout,
    sliced,
    wgmma_layout,
)

ROW, COL = axes(2)


def grid(layout):
    """Every thread and every value."""
    return np.indices([mode.size for mode in layout.modes])


def holders(layout):
    """How many times each element is held."""
    counts = np.zeros(layout.extents, int)
    np.add.at(counts, tuple(layout(*grid(layout))), 1)
    return counts


def assert_is_mixed_radix(layout):
    for axis in range(len(layout.extents)):
        filled = 1
        for step, extent in sorted((s[axis], e) for e, s in layout.leaves if s != 0 and s[axis]):
            assert step == filled
            filled *= extent


@settings(max_examples=150)
@given(randoms)
def test_blocked_covers_any_shape_evenly(random):
    rank = random.randint(1, 3)
    shape = tuple(random.randint(1, (300, 40, 12)[rank - 1]) for _ in range(rank))
    threads, vector = random.choice([1, 7, 32, 96, 128, 384]), random.choice([1, 2, 3, 8])
    order = random.sample(range(rank), rank)
    layout = blocked(shape, threads, vector, order)
    assert layout[0].size == threads and all(map(int.__ge__, layout.extents, shape))
    assert holders(layout).min() == holders(layout).max() >= 1
    assert_is_mixed_radix(layout)
    points = np.array(layout(*grid(layout)).parts).reshape(rank, threads, -1, vector)
    assert (points - points[..., :1] == np.outer(np.arange(rank) == order[0], range(vector))[:, None, None]).all()
    assert (points[order[0], ..., 0] % vector == 0).all()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (((16, 128), 128, 8), "((16,8),(8,2)):(([0,8],[1,0]),([0,1],[8,0]))"),
        (((128, 16), 128, 8, (0, 1)), "((16,8),(8,2)):(([8,0],[0,1]),([1,0],[0,8]))"),
        ((4096, 256, 8), "(256,(8,2)):([8],([1],[2048]))"),
        ((64, 128, 4), "((16,8),4):(([4],0),[1])"),
        ((100, 128, 4), "((32,4),4):(([4],0),[1])"),
        ((769, 96), "(96,9):([1],[96])"),
        (((64, 96), 128, 8), "((4,32),(8,3,2)):(([0,8],[1,0]),([0,1],[0,32],[32,0]))"),
        (((128, 33), 128), "((16,8),(3,16)):(([0,1],[1,0]),([0,16],[8,0]))"),
    ],
)
def test_blocked_examples(arguments, expected):
    assert str(blocked(*arguments)) == expected


def test_a_single_element_still_has_its_axes():
    assert blocked((1, 1), 32)(5, 0) == (0, 0) and blocked((1, 1), 32).extents == (1, 1)
    assert blocked((), 32).extents == sliced(blocked(64, 32), 0).extents == ()


def test_gluon_parameters_need_not_be_powers_of_two():
    layout = blocked_by_warp((12, 48), (1, 3), (4, 8), (3, 2))
    assert layout.extents == (12, 48) and (holders(layout) == 1).all()
    assert layout(32 + 8 + 1, 2) == (1, 24 + 3 + 2)
    assert_is_mixed_radix(layout)


@pytest.mark.parametrize("axis", [0, 1, -1])
@pytest.mark.parametrize(
    "layout", [blocked((6, 40), 12, 2), mma_layout("c", (32, 16)), linear([[1, 1]], [[0, 1], [2, 0]])]
)
def test_a_thread_keeps_the_coordinates_that_slicing_leaves(layout, axis):
    part = sliced(layout, axis)
    before, (after,) = layout(*grid(layout))[1 - axis % 2], part(*grid(part))
    assert [sorted(set(row)) for row in before.tolist()] == [sorted(row) for row in after.tolist()]


def assert_holds(layout, row, column):
    found = layout(*grid(layout))
    assert (found[0] == row).all() and (found[1] == column).all()


@pytest.mark.parametrize("n", [8, 24, 256])
def test_the_wgmma_accumulator(n):
    t, i = np.indices((256, n // 2))
    layout = wgmma_layout("c", (128, n), warpgroups=(2, 1))
    assert_holds(layout, 16 * (t // 32) + t % 32 // 4 + 8 * (i // 2 % 2), 8 * (i // 4) + 2 * (t % 4) + i % 2)


@pytest.mark.parametrize("bits", [8, 16, 32])
def test_wgmma_operand_a_repeats_along_k_and_then_m(bits):
    packed, k = 32 // bits, 256 // bits
    t, v = np.indices((128, 4 * packed * 3 * 2))
    e, r, step, half = v % packed, v // packed % 4, v // (4 * packed) % 3, v // (12 * packed)
    row = 64 * half + 16 * (t // 32) + t % 32 // 4 + 8 * (r % 2)
    assert_holds(wgmma_layout("a", (128, 3 * k), bits), row, k * step + k // 2 * (r // 2) + packed * (t % 4) + e)


def test_a_16_bit_accumulator_is_the_next_operand_a():
    a, c = wgmma_layout("a", (64, 128)), wgmma_layout("c", (64, 128))
    t, v = grid(a)
    assert (composition(right_inverse(c), a)(t, v) == t + 128 * v).all()


@pytest.mark.parametrize(("side", "k"), [(32, 8), (16, 16), (32, 32), (16, 64), (32, 64), (16, 128)])
def test_mfma_fragments(side, k):
    atom, items = (side, side, k), k * side // 64
    lane, e = np.indices((64, items))
    assert_holds(mfma_layout("a", (side, k), atom, 4), lane % side, items * (lane // side) + e)
    assert_holds(mfma_layout("b", (k, side), atom, 4), items * (lane // side) + e, lane % side)
    if items == 32:
        assert_holds(
            mfma_layout("a", (side, k), atom, 8), lane % side, k // 2 * (e // 16) + 16 * (lane // side) + e % 16
        )
    lane, r = np.indices((64, side * side // 64))
    assert_holds(mfma_layout("c", (side, side), atom), 8 * (r // 4) + 4 * (lane // side) + r % 4, lane % side)


def test_a_warp_has_the_rows_and_columns_that_its_sums_need():
    a, b, c = (
        mma_layout(x, shape, warps=(3, 2)) for x, shape in zip("abc", [(96, 48), (48, 48), (96, 48)], strict=True)
    )
    for operand, axis in ((a, 0), (b, 1)):
        for has, needs in zip(*(x(*grid(x))[axis].reshape(6, -1) for x in (operand, c)), strict=True):
            assert set(has) == set(needs)
    assert (holders(a) == 2).all() and (holders(b) == 3).all() and (holders(c) == 1).all()


@pytest.mark.parametrize(("span", "size"), list(itertools.product([32, 64, 128], [1, 2, 4])))
def test_shared_layouts_are_swizzled_boxes_side_by_side(span, size):
    shape = 3, 24, 3 * span // size
    stage, row, column = np.indices(shape)
    byte = column * size
    address = (stage * 3 + byte // span) * 24 * span + row * span + byte % span
    expected = address ^ ((address >> 7 & span // 16 - 1) << 4)
    layout = shared_layout(shape, 8 * size, span)
    assert (layout(stage, row, column) * size == expected).all() and layout.cosize == math.prod(shape)
    transposed = shared_layout((3, shape[2], 24), 8 * size, span, order=(1, 2, 0))
    assert (transposed(stage, column, row) * size == expected).all()


def test_single_bits_give_ordinary_strides():
    assert linear([[0, 1]], [[0, 2], [0, 4], [1, 0]], [[0, 0]]) == Layout(((4, 2, 2), 2), ((2 * COL, ROW, 0), COL))
    assert linear(offset=[[0, 1], [0, 2], [1, 0]]) == Layout((2, 4), (4, 1))
    assert str(linear([[0, 1]], [[0, 1]])) == "(2,2):(^[0,1],^[0,1])"


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (blocked, (0, 32)),
        (blocked, (8, 0)),
        (blocked, (8, 10**18)),
        (blocked, (8.0, 32)),
        (blocked, ((8, 8), 32, 1, (0, 0))),
        (blocked_by_warp, ((8, 8), 1, 32, 4)),
        (sliced, (blocked((8, 8), 32), 2)),
        (sliced, (Layout((8, 8)), 0)),
        (mma_layout, ("d", (16, 8))),
        (mma_layout, ("a", (24, 16))),
        (mma_layout, ("a", (16, 16), 12)),
        (wgmma_layout, ("b", (16, 64))),
        (wgmma_layout, ("c", (64, 60))),
        (partial(wgmma_layout, n=512), ("c", (64, 512))),
        (mfma_layout, ("a", (32, 8), (32, 16, 8))),
        (shared_layout, ((8, 48), 16)),
        (shared_layout, ((8, 64), 16, 256)),
        (linear, ()),
        (linear, ([[1]], [[1, 0]])),
        (linear, ([[-1]],)),
        (bases, (blocked(96, 96),)),
        (partial(bases, lanes=24), (blocked(64, 32),)),
        (bases, (Layout((4, 4), (8, 1)),)),
    ],
)
def test_impossible_arguments_are_refused(function, arguments):
    assert attempt(function, *arguments) is None


def test_offset_bases_must_number_every_element_once():
    for offset in ([[1], [1]], [[2]], [[0], [2]]):
        with pytest.raises(LayoutError, match="in linear"):
            linear(offset=offset)
