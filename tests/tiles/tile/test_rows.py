"""What a tile's loads and stores do for rows unasked: wide accesses at odd addresses, and prefetching."""

import re

import machines
import numpy as np
import pytest

import lanewise as lw
from lanewise.layout import blocked


@lw.kernel
def copy_rows(x, y, padded, SHAPE: lw.Const):
    """`padded` gets the fill too."""
    for j in range(lw.cdiv(x.shape[1], SHAPE[1])):
        tile = lw.block.load(x.tile(SHAPE, (lw.block.index, j)), fill=77)
        tile.store(y.tile(SHAPE, (lw.block.index, j)))
        tile.store(padded.tile(SHAPE, (lw.block.index, j)))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32])
@pytest.mark.parametrize("shape", [(1, 2048), (16, 128)])
@pytest.mark.parametrize(("start", "gap", "length"), [(0, 0, 2301), (1, 2, 2300), (0, 7, 2297), (2, 13, 3)])
def test_rows_at_any_address_and_of_any_length(machine, dtype, shape, start, gap, length):
    source = machines.aligned(np.random.default_rng(0).integers(1, 70, (19, length + gap)).astype(dtype))
    x = source[:, start : start + length] if gap else source
    whole = machines.aligned(np.zeros((20, length + gap), dtype))
    y = whole[:19, :length] if start else whole[1:, gap:]
    padded = np.zeros([-(-n // size) * size for n, size in zip(x.shape, shape, strict=True)], dtype)
    machine.run(copy_rows[len(padded) // shape[0], 64], x, y, padded, shape)
    np.testing.assert_array_equal(y, x)
    assert np.count_nonzero(whole) == x.size
    beyond = [(0, size - n) for n, size in zip(x.shape, padded.shape, strict=True)]
    np.testing.assert_array_equal(padded, np.pad(x, beyond, constant_values=77))


@lw.kernel
def add_twice(x):
    """In place, and with no sync: each thread has the same elements both times."""
    for _ in range(2):
        own = x[lw.block.index].tile(1024)
        (lw.block.load(own) + 1).store(own)


def test_a_thread_still_sees_its_own_elements(machine):
    x = np.zeros((8, 1001), np.float16)
    machine.run(add_twice[8, 64], x)
    assert (x == 2).all()


@pytest.mark.parametrize(("columns", "length"), [(1001, 1001), (1008, 1001)])
def test_the_middle_of_a_row_has_wide_accesses(columns, length):
    x = machines.aligned(np.zeros((8, columns), np.float16))[:, :length]
    ptx = add_twice[8, 64].compile(x).ptx
    assert set(re.findall(r"ld\.global\S*", ptx)) == {"ld.global.v4.b32"} and "st.global.v4" in ptx
    with lw.simulate(costs=True) as run:
        add_twice[8, 64](x)
    stores = [cost for cost in run.costs if cost.kind == "global-store"]
    assert sum(cost.used for cost in stores) < 1.6 * 2 * x.nbytes / 32


def test_a_row_out_of_bounds_is_found():
    with pytest.raises(lw.HazardError, match="out-of-bounds"):
        add_twice[3, 64](np.zeros((2, 1001), np.float16))


def test_rows_that_overlap_race():
    x = np.lib.stride_tricks.as_strided(np.zeros(2001, np.float16), (2, 1001), (2000, 2))
    with pytest.raises(lw.HazardError, match="race"):
        add_twice[2, 64](x)


@lw.kernel
def sum_row(x, total, window: lw.Const, WIDTH: lw.Const):
    sums = lw.block.full(0, lw.f32, blocked(WIDTH, lw.block.size, vector=4))
    for j in range(lw.cdiv(len(x), WIDTH)):
        sums += lw.block.load(window(x, j, WIDTH), sums)
    sums.store(total)


@pytest.mark.parametrize(
    ("window", "width", "prefetches"),
    [
        (lambda x, j, width: x.tile(width, j), 128, True),
        (lambda x, j, width: x.tile(width, j), 256, True),
        (lambda x, j, width: x.tile(width, j), 1024, False),  # enough is in flight
        (lambda x, j, width: x.tile(width, lw.cdiv(x.size, width) - 1 - j), 128, False),
    ],
)
def test_a_loop_along_a_row_prefetches(machine, window, width, prefetches):
    x = machines.aligned(np.arange(3008, dtype=np.float32))
    arguments = x, np.zeros(width, np.float32), window, width
    machine.run(sum_row[1, 32], *arguments)
    assert arguments[1].sum() == x.sum()
    assert ("prefetch.global.L2" in sum_row[1, 32].compile(*arguments).ptx) == prefetches
