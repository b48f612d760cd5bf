import operator

import ml_dtypes
import numpy as np
import pytest
from machines import findings
from tiles.dealing import deal, digits_of, layout_of
from tiles.tile.cases import GROUPS, assert_gives, integers, random_cases

import lanewise as lw
from lanewise.layout import blocked


def then(first, second):
    """The maps h -> a h + b, one after the other. They do not commute."""
    return first[0] * second[0], first[1] * second[0] + second[1]


def doubling(reverse, axis=0, identity=None):
    def operation(tile, scratch):
        factors = tile.group.full(2, tile.dtype, tile)
        return lw.scan((factors, tile), then, axis, reverse, scratch=scratch, identity=identity)[1]

    return operation


def by_loop(b, reverse, axis=0):
    h = np.moveaxis(b, axis, 0)[:: -1 if reverse else 1].copy()
    for i in range(1, len(h)):
        h[i : i + 1] += 2 * h[i - 1 : i]
    return np.moveaxis(h[:: -1 if reverse else 1], 0, axis)


@pytest.mark.parametrize(("reverse", "expected"), [(False, [1, 2, 7, 15]), (True, [21, 10, 5, 1])])
def test_a_linear_recurrence(machine, reverse, expected):
    assert_gives(machine, doubling(reverse), np.int32([1, 0, 3, 1]), np.int32(expected), compiles=True)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [33, 100, 256])
def test_a_recurrence_of_any_length_in_many_layouts(machine, length, reverse):
    b = integers(length, np.uint64)
    rng = np.random.default_rng(length)
    scattered = layout_of(*deal(rng, digits_of(rng, (384,)), 128, repeats=0), 1)
    for layout in (None, blocked(256, 128), blocked(512, 128, 4), scattered):
        assert_gives(machine, doubling(reverse), b, by_loop(b, reverse), layout)


@pytest.mark.parametrize("group", GROUPS, ids=str)
def test_random_layouts_axes_and_overhangs(machine, group):
    for i, (shape, layout, axis) in enumerate(random_cases(sum(group[:2]), group[0] * group[1], 6)):
        b = integers(shape, np.uint64, i)
        operation = doubling(i % 2 == 1, axis, (1, 0) if i % 3 == 0 else None)
        assert_gives(machine, operation, b, by_loop(b, i % 2, axis), layout, group, compiles=i == 0)


@pytest.mark.parametrize("reverse", [False, True])
def test_lanes_share_the_totals_of_many_warps(machine, reverse):
    b = integers(4000, np.uint64)
    assert_gives(machine, doubling(reverse), b, by_loop(b, reverse), blocked(4096, 512, 4), (512, 1, "sm_90a"))


@pytest.mark.parametrize(
    ("dtype", "result"), [(np.int8, np.int32), (bool, np.int32), (np.float64, np.float64), (ml_dtypes.bfloat16,) * 2]
)
def test_cumsum_adds_narrow_numbers_in_32_bits(machine, dtype, result):
    x = abs(integers((3, 200), limit=100)).astype(dtype)
    expected = np.cumsum(x.astype(float), 1).astype(result)
    assert_gives(machine, lambda tile, scratch: tile.cumsum(1, scratch=scratch), x, expected, compiles=True)


def test_cumprod_backwards(machine):
    x = np.float32(2.0) ** integers(100, np.float32, limit=2) * np.float32(2.0) ** (np.arange(100) % 2).astype(
        np.float32
    )
    assert_gives(machine, lambda tile, scratch: tile.cumprod(0, True, scratch=scratch), x, np.cumprod(x[::-1])[::-1])


def test_only_a_real_overflow_is_reported():
    @lw.kernel
    def kernel(x):
        lw.scan(lw.warp.load(x.tile(32)), operator.add).store(x)

    x = np.zeros(32, np.int32)
    x[0] = 2**31 - 1
    assert findings(kernel[1, 32], x) == []
    assert {found.kind for found in findings(kernel[1, 32], x)} == {"overflow"}


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda tile: tile.cumsum(), r"this scan leaves the warp(.|\n)*lw.shared\(lw.i32, 4\)"),
        (lambda tile: tile.cumsum(1), "there is no axis 1"),
        (lambda tile: tile.cumsum(0, lw.lane_idx > 0), "reverse must be True or False"),
        (lambda tile: lw.scan(tile.regs, operator.add), "scan takes a tile"),
        (lambda tile: lw.scan(tile, operator.lt), "combine must return what it is given"),
        (lambda tile: lw.scan((tile, tile), then, identity=1), "a number for each tile"),
    ],
)
def test_misuse(misuse, message):
    @lw.kernel
    def kernel(x):
        misuse(lw.block.load(x.tile(128)))

    with pytest.raises(lw.CompileError, match=message):
        kernel[1, 128](np.zeros(128, np.int32))
