"""Extents, strides and indices that are not known while compiling."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from layout.definitions import any_layout, attempt, randoms, spaced_layout, table

import lanewise as lw
from lanewise.layout import (
    Layout,
    LayoutError,
    Swizzle,
    Swizzled,
    Xor,
    axes,
    blocked,
    coalesce,
    complement,
    composition,
    left_inverse,
    logical_divide,
    logical_product,
    recast,
    right_inverse,
    shared_layout,
    zipped_divide,
)

ROW, COL = axes(2)


class Hidden:
    """An integer that allows only arithmetic, and remembers what was done to make it."""

    def __init__(self, number, history=frozenset()):
        self.number, self.history = number, history

    def __abs__(self):
        return Hidden(abs(self.number), self.history | {("abs", object())})

    def _refuse(self, *_):
        raise AssertionError("a run-time value was tested")

    __bool__ = __hash__ = __index__ = __eq__ = __lt__ = __gt__ = __le__ = __ge__ = _refuse


def _arithmetic(name):
    def forward(a, b):
        if not all(isinstance(x, int | Hidden) for x in (a, b)):
            return NotImplemented
        history = {(name, object())}.union(*(getattr(x, "history", ()) for x in (a, b)))
        return Hidden(getattr(operator, f"__{name}__")(reveal(a), reveal(b)), history)

    setattr(Hidden, f"__{name}__", forward)
    setattr(Hidden, f"__r{name}__", lambda b, a: forward(a, b))


for _name in ("add", "sub", "mul", "floordiv", "mod", "xor", "and", "lshift", "rshift"):
    _arithmetic(_name)


def reveal(x):
    if isinstance(x, Layout):
        return Layout(reveal(x.shape), reveal(x.stride))
    return tuple(map(reveal, x)) if isinstance(x, tuple) else getattr(x, "number", x)


def hide_some(random, nest):
    if isinstance(nest, Layout):
        return Layout(hide_some(random, nest.shape), hide_some(random, nest.stride))
    if isinstance(nest, tuple):
        return tuple(hide_some(random, x) for x in nest)
    return Hidden(nest) if random.random() < 0.25 else nest


@settings(max_examples=150)
@given(randoms)
def test_hiding_numbers_gives_the_same_answer_or_a_refusal(random):
    a, b = spaced_layout(random, (2, 3, 4)), spaced_layout(random, (2, 3))
    hidden = hide_some(random, a), hide_some(random, b)
    assert [reveal(hidden[0](Hidden(i))) for i in range(a.size)] == table(a)
    assert (reveal(hidden[0].size), reveal(hidden[0].cosize)) == (a.size, a.cosize)
    for operation in (coalesce, complement, right_inverse, left_inverse, lambda x: recast(x, 16, 8)):
        if (found := attempt(operation, hidden[0])) is not None:
            assert table(reveal(found)) == table(operation(a))
    for operation in (composition, logical_divide, logical_product):
        if (found := attempt(operation, *hidden)) is not None:
            assert table(reveal(found)) == table(operation(a, b))


@settings(max_examples=50)
@given(randoms)
def test_swizzled_storage_covers_run_time_offsets(random):
    swizzle, layout = Swizzle(2, 1, random.choice([2, -2])), any_layout(random, strides=range(20))
    hidden = Swizzled(swizzle, Hidden(3), hide_some(random, layout))
    offsets = [reveal(hidden(Hidden(i))) for i in range(layout.size)]
    assert offsets == table(Swizzled(swizzle, 3, layout)) and reveal(hidden.cosize) > max(offsets)


def test_composition_with_run_time_extents():
    m, n = Hidden(2), Hidden(3)
    for a in (Layout((2, 3), (1, 2)), Layout((2, n), (1, 2)), Layout((m, n), (1, m)), Layout((m, n))):
        for b in (Layout((2, 3), (3, 1)), Layout((m, n), (3, 1)), Layout((m, n), (n, 1))):
            assert reveal(composition(a, b)) == Layout((2, 3), (3, 1))


def test_what_cannot_be_proven_is_refused():
    with pytest.raises(
        LayoutError, match=r"(?s)run time.*composition\(\(\?,3\):\(1,2\), \(2,3\):\(3,1\)\).*mode by mode"
    ):
        composition(Layout((Hidden(2), 3), (1, 2)), Layout((2, 3), (3, 1)))
    assert attempt(recast, Layout(Hidden(8)), 8, 32) is None
    assert attempt(blocked, Hidden(8), 32) is None
    assert Layout(Hidden(8))._repr_svg_() is None


@pytest.mark.parametrize(("m", "n"), [(8, 12), (9, 1), (0, 7)])
def test_a_run_time_extent_divides_by_a_static_tile(m, n):
    found = zipped_divide(Layout((Hidden(m), Hidden(n)), (Hidden(40), 1)), (4, 3))
    assert found[0].shape == (4, 3) and found[0].stride[1] == 1
    assert reveal(found) == Layout(((4, 3), (-(-m // 4), -(-n // 3))), ((40, 1), (160, 3)))


def test_a_run_time_last_leaf_may_follow_static_ones():
    for tile, expected in ((2, "(2,(2,5)):(1,(2,40))"), (8, "((4,2),3):((1,40),80)")):
        assert str(reveal(logical_divide(Layout((4, Hidden(5)), (1, Hidden(40))), tile))) == expected


@pytest.mark.parametrize(
    ("layout", "operations"),
    [
        (Layout(8, 1), ""),
        (Layout((4, 1, 2), (1, 7, 4)), ""),
        (Layout((8, 1), (3, 5)), "mul"),
        (Layout((4, 2), (1, 0)), "mod"),
        (Layout((4, 2, 8), (0, 0, 1)), "floordiv"),
        (Layout((4, 8), (8, 1)), "add floordiv mod mul"),
        (Layout((4, 8), (Xor(9), Xor(1))), "floordiv mod mul xor"),
    ],
    ids=str,
)
def test_evaluation_emits_only_what_it_needs(layout, operations):
    result = layout(Hidden(7))
    assert sorted(name for name, _ in result.history) == operations.split() and result.number == layout(7)


def test_coordinates_emit_nothing_for_an_axis_that_stands_still():
    index = Hidden(5)
    row, column = Layout(8, COL)(index)
    assert row == 0 and column is index and str(index * ROW) == "[?,0]"


@lw.kernel
def transposing(out, m, n):
    layout = composition(Layout((m, n)), Layout((m, n), (n, 1)))
    for i in range(layout.size):
        out[i] = layout(i)


def test_run_time_composition_in_a_kernel(machine):
    out = np.zeros(6, np.int32)
    machine.run(transposing[1, 1], out, 2, 3)
    assert out.tolist() == table(Layout((2, 3), (3, 1)))


@lw.kernel
def tile_offsets(out, swizzled, m, n, SHARE: lw.Const):
    tiles = zipped_divide(Layout((m, n), (n, 1)), SHARE.extents)
    if m > n:  # a layout is carried field by field
        tiles = zipped_divide(Layout((m, n), (n + 1, 1)), SHARE.extents)
    mine, stage = composition(tiles[0], SHARE), composition(shared_layout(SHARE.extents, 16, 32), SHARE)
    t = lw.thread_idx.x
    for v in lw.unroll(SHARE[1].size):
        swizzled[t, v] = stage(t, v)
        for tile in range(tiles[1].size):
            out[tile, t, v] = tiles[1](tile) + mine(t, v)


@pytest.mark.parametrize(("m", "n"), [(9, 40), (17, 16)])
def test_tiles_of_a_run_time_matrix_in_a_kernel(machine, m, n):
    share, down, across = blocked((8, 16), 32, 2), -(-m // 8), -(-n // 16)
    out, swizzled = np.zeros((down * across, 32, 4), np.int32), np.zeros((32, 4), np.int32)
    machine.run(tile_offsets[1, 32], out, swizzled, m, n, share)
    tile, t, v = np.indices(out.shape)
    row, column = t // 8 + 4 * (v // 2), 2 * (t % 8) + v % 2
    assert (out == (8 * (tile % down) + row) * (n + (m > n)) + 16 * (tile // down) + column).all()
    assert (swizzled == (16 * row + column) ^ (row // 4 * 8)).all()


@lw.kernel
def measure(x, out):
    out[0] = x.layout.cosize
    out[1] = Layout(4, x.strides[1] * COL).extents[1]
    out[2] = Swizzled(Swizzle(1, 0, 1), 18, Layout((10, 3), (x.strides[1], 20))).cosize


def test_a_run_time_stride_may_be_negative(machine):
    out = np.zeros(3, np.int32)
    machine.run(measure[1, 1], np.zeros((3, 20), np.float32)[:, ::-2], out)
    assert out[:2].tolist() == [2 * 20 + 9 * 2 + 1, 3 * 2 + 1]
    assert out[2] > max(table(Swizzled(Swizzle(1, 0, 1), 18, Layout((10, 3), (-2, 20)))))


@lw.kernel
def count_tiles(out, n):
    out[0] = logical_divide(Layout(n), 1024)[1].size
    out[1] = Layout(lw.u32(n) // 4, 3).cosize


def test_extents_may_be_unsigned_or_near_the_limit_of_their_type(machine):
    out, n = np.zeros(2, np.int64), 2**31 - 1
    machine.run(count_tiles[1, 1], out, n)
    assert out.tolist() == [2**21, 3 * (n // 4 - 1) + 1]
