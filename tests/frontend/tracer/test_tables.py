import numpy as np
import pytest
from machines import aligned, findings
from numerics import assert_refused
from sim.expectations import flagged

import lanewise as lw


@lw.kernel
def scale_each(sources, targets, factors):
    source, target, factor = lw.pick(tuple(zip(sources, targets, factors, strict=True)), lw.block.index)
    for i in range(lw.cdiv(len(source), 128)):
        (lw.block.load(source.tile(128, i)) * factor).store(target.tile(128, i))


def test_each_block_picks_its_own_arrays(machine):
    whole = np.arange(1000, dtype=np.float32)
    sources = whole[:300], whole[5:6], whole[:0], whole[::3], whole[1:130]
    results = np.zeros((5, 400), np.float32)
    targets = [row[: len(source)] for row, source in zip(results, sources, strict=True)]
    machine.call(lambda *arrays: scale_each[5, 32](arrays[:5], arrays[5:], (2, 3, 4, 5, 6)), *sources, *targets)
    for i, (source, row) in enumerate(zip(sources, results, strict=True)):
        np.testing.assert_array_equal(row, np.pad(source * (i + 2), (0, 400 - len(source))))


def test_aligned_arrays_keep_their_wide_accesses():
    arrays = tuple(aligned(np.zeros(256, np.float32)) for _ in range(3))
    assert "ld.global.v4" in scale_each[3, 32].compile(arrays, arrays, (1.0,) * 3).ptx
    assert scale_each[3, 64].compile(arrays, arrays, (1.0,) * 3, target="gfx942").registers


def test_a_pick_keeps_each_arrays_bounds_and_races():
    @lw.kernel
    def poke(arrays, index):
        lw.pick(arrays, lw.block.index)[index] = 1  # <-

    short, long = np.zeros(2, np.int32), np.zeros(9, np.int32)
    assert "arrays[1], which has 2" in flagged("out-of-bounds", poke, poke[2, 1], (long, short), 5)
    assert "index 2 is outside a tuple of 2" in findings(poke[3, 1], (long, short), 0)[0].message
    flagged("race", poke, poke[2, 1], (long, long), 0)


def test_a_pick_among_tensor_maps(machine):
    @lw.kernel
    def second(a, b, y, which):
        pipeline = lw.TmaPipeline(1, (a,), readers=lw.block)
        if lw.block.leader:
            pipeline.load(lw.pick((a, b), which).box(0, 0))
        lw.block.load(pipeline.wait()[0]).store(y)

    a, b = aligned(np.arange(128, dtype=np.int32).reshape(2, 8, 8))
    y = np.zeros((8, 8), np.int32)
    machine.run(second[1, 32], lw.TensorMap(a, (8, 8)), lw.TensorMap(b, (8, 8)), y, 1)
    np.testing.assert_array_equal(y, b)


@lw.kernel
def list_addresses(table, a, b):
    table[0], table[1], table[2] = b[1].address, a.address, b.address


@lw.kernel
def fill_listed(table, a, b, rows, columns):
    matrix = lw.from_address(table[lw.block.index], lw.i32, (rows, columns), within=(a, b))
    matrix[rows - 1, lw.thread_idx.x] = lw.block.index + 1  # <-


def test_arrays_at_addresses_that_another_kernel_wrote(machine):
    @lw.operator
    def fill(a, b):
        table = lw.empty(3, lw.u64, like=a)
        list_addresses[1, 1](table, a, b)
        fill_listed[3, 2](table, a, b, 2, 2)

    a, b = np.zeros(4, np.int32), np.zeros((2, 4), np.int32)
    machine.call(fill, a, b)
    assert (a.tolist(), b.tolist()) == ([0, 0, 2, 2], [[0, 0, 3, 3], [0, 0, 1, 1]])


@pytest.mark.parametrize(
    ("offsets", "rows", "threads", "kind", "message"),
    [
        ([0], 3, 2, "out-of-bounds", "leaves its 16 bytes"),
        ([0], 1, 3, "out-of-bounds", "index 2 is outside axis 1 of a"),
        ([64], 1, 2, "out-of-bounds", "in none of the arrays"),
        ([0, 4], 1, 2, "race", "a[1]"),
    ],
)
def test_an_address_is_checked_as_its_array_is(offsets, rows, threads, kind, message):
    whole = np.zeros(64, np.int32)
    table = whole.ctypes.data + np.array(offsets, np.int64)
    launch = fill_listed[len(offsets), threads]
    assert message in flagged(kind, fill_listed, launch, table, whole[:4], whole[32:], rows, 2)


def test_a_false_promise_of_alignment():
    @lw.kernel
    def promise(table, x):
        x[0] = lw.from_address(table[0], lw.i32, 1, within=x, align=16).load(mask=False)[0]  # <-

    x = aligned(np.zeros(8, np.int32))
    flagged("misaligned", promise, promise[1, 1], np.array([x.ctypes.data + 4]), x)


def test_what_is_within_counts_as_written():
    x = np.zeros(4, np.int32)
    x.flags.writeable = False
    with pytest.raises(ValueError, match="read-only"):
        fill_listed[1, 1](np.array([x.ctypes.data]), x, x, 1, 1)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: lw.pick((), lw.lane_idx), "at least one item"),
        (lambda x: lw.pick((x, x), x[0]), "one integer"),
        (lambda x: lw.pick((x, x.view(lw.i32)), lw.lane_idx), "must be alike"),
        (lambda x: (x, x)[lw.lane_idx], "lw.pick"),
        (lambda x: lw.from_address(lw.lane_idx, lw.f32, 4, within=x), "i64 or u64"),
        (lambda x: lw.from_address(x.address, lw.f32, 4, within=()), "within takes"),
        (lambda x: lw.from_address(x.address, lw.f32, (4, 4), (1,), within=x), "as many strides"),
        (lambda x: lw.from_address(x.address, lw.f32, 4, within=x, align=2), "at least 4"),
    ],
)
def test_refusals(use, message):
    assert_refused(use, message)
