import math
import re

import ml_dtypes
import numpy as np
import pytest
from tiles.dealing import assert_holds, deal, digits_of, dump, layout_of, numbered, random_layout, shuffled

import lanewise as lw
from lanewise.layout import Layout, blocked, blocked_by_warp, mma_layout, sliced, wgmma_layout

EXTENTS = [(256,), (384,), (16, 32), (24, 16), (12, 20), (4, 8, 16), (6, 4, 10), (8, 8), (2, 128)]
TYPES = [np.int32, np.int16, np.float32, np.int64, np.uint8, np.float16]


@lw.kernel
def convert(x, table, PAIRS: lw.Const, SCRATCH: lw.Const = False, FREE: lw.Const = False, PART: lw.Const = None):
    group = lw.cluster if PART is None else lw.block.split(PART)
    which = 0 if PART is None else group.index
    scratch = lw.shared(x.dtype, (1 if PART is None else group.count, 640))[which] if SCRATCH else None
    for i, (shape, old, new) in enumerate(PAIRS):
        tile = group.load(x[which, : math.prod(shape)].reshape(shape), old)
        dump(lw.convert_layout(tile, new, scratch=scratch, free=FREE), table[i, which])


def check(run, pairs, threads, dtype=np.int32, blocks=1, part=None, **options):
    """Returns the instructions by which values changed threads."""
    groups = threads // part if part else 1
    x = numbered((groups, 640), dtype)
    table = np.zeros((len(pairs), groups, part or threads * blocks, max(new[1].size for *_, new in pairs)), dtype)
    launch, arguments = convert.configure(blocks, threads, cluster=blocks), (x, table, tuple(pairs))
    run(launch, *arguments, PART=part, **options)
    for found, (shape, _, new) in zip(table, pairs, strict=True):
        for own, row in zip(found, x, strict=True):
            assert_holds(own, new, row[: math.prod(shape)].reshape(shape))
    return lambda: set(re.findall(r"\b(shfl|barrier)\b", launch.compile(*arguments, PART=part, **options).ptx))


def cut_short(rng, extents):
    return tuple(int(rng.integers(max(n // 2, 2), n + 1)) if rng.random() < 0.3 else n for n in extents)


def pair_by_registers(rng, threads):
    extents = EXTENTS[rng.integers(len(EXTENTS))]
    by_thread, by_value = deal(rng, digits_of(rng, extents), threads)
    return cut_short(rng, extents), *(layout_of(by_thread, shuffled(rng, by_value), len(extents)) for _ in range(2))


def pair_within_warps(rng, threads):
    extents, lanes = EXTENTS[rng.integers(len(EXTENTS))], min(threads, 32)
    by_warp, rest = deal(rng, digits_of(rng, extents), threads // lanes)
    deals = [deal(rng, shuffled(rng, rest), lanes) for _ in range(2)]
    return cut_short(rng, extents), *(layout_of(own + by_warp, values, len(extents)) for own, values in deals)


def any_pair(rng, threads):
    extents = EXTENTS[rng.integers(len(EXTENTS))]
    shape = cut_short(rng, extents)
    return shape, *shuffled(rng, [random_layout(rng, cover, threads) for cover in (extents, shape)])


def pairs_of(make, seed, threads, count=3, most=32):
    rng, pairs = np.random.default_rng(seed), []
    while len(pairs) < count:
        pair = make(rng, threads)
        pairs += [pair] * (max(layout[1].size for layout in pair[1:]) <= most)
    return pairs


@pytest.mark.parametrize(("seed", "threads"), list(enumerate([32, 96, 128])))
def test_random_pairs_by_renaming_registers(machine, seed, threads):
    moves = check(machine.run, pairs_of(pair_by_registers, seed, threads), threads, TYPES[seed], FREE=True)
    assert not moves()


@pytest.mark.parametrize(("seed", "threads"), list(enumerate([32, 64, 96, 128, 16, 128])))
def test_random_pairs_by_shuffles(machine, seed, threads):
    moves = check(machine.run, pairs_of(pair_within_warps, seed, threads, most=16), threads, TYPES[seed])
    assert moves() == {"shfl"}


@pytest.mark.parametrize(("seed", "threads"), list(enumerate([64, 48, 96, 128, 256, 60])))
def test_random_pairs_through_one_scratch(machine, seed, threads):
    moves = check(machine.run, pairs_of(any_pair, seed, threads), threads, TYPES[seed], SCRATCH=True)
    assert "barrier" in moves()


@pytest.mark.parametrize(("part", "make"), [(8, pair_within_warps), (32, any_pair), (64, any_pair)])
def test_random_pairs_in_each_part_of_a_block(machine, part, make):
    check(machine.run, pairs_of(make, part, part, count=2), 128, part=part, SCRATCH=part > 8)


@pytest.mark.parametrize(("blocks", "threads"), [(2, 64), (3, 16)])
def test_random_pairs_across_a_cluster(machine, blocks, threads):
    check(machine.run, pairs_of(any_pair, blocks, blocks * threads, count=2), threads, blocks=blocks, SCRATCH=True)


def test_an_accumulator_becomes_an_operand_for_free_and_rows_by_shuffles(machine):
    accumulator = (16, 32), mma_layout("c", (16, 32))
    assert not check(machine.run, [(*accumulator, mma_layout("a", (16, 32)))], 32, np.float16, FREE=True)()
    rows = blocked_by_warp((16, 32), (1, 8), (8, 4), (1, 1))
    assert check(machine.run, [(*accumulator, rows)], 32, SCRATCH=True)() == {"shfl"}


def test_every_kind_of_element_takes_every_route(machine):
    @lw.kernel
    def kernel(x, y):
        scratch, tile = lw.shared(lw.f64, 256), lw.block.load(x, blocked((16, 16), 64, 2))
        for i, dtype in enumerate((lw.bool_, lw.e2m1, lw.e4m3, lw.bf16, lw.f64)):
            moved = lw.convert_layout(dtype(tile), blocked_by_warp((16, 16), (1, 1), (4, 8), (2, 1)))
            lw.convert_layout(moved, blocked((16, 16), 64, order=(0, 1)), scratch=scratch).store(y[i])

    x = np.random.default_rng(0).choice([0, 0.5, 1, -1.5, 2, -3, 4, 6], (16, 16)).astype(ml_dtypes.bfloat16)
    y = np.zeros((5, 16, 16), np.float32)
    machine.run(kernel[1, 64], x, y)
    np.testing.assert_array_equal(y, [x != 0, *[x.astype(np.float32)] * 4])


def test_a_tile_takes_the_slice_of_a_layout_with_more_axes(machine):
    whole = wgmma_layout("c", (64, 16))

    @lw.kernel
    def kernel(x, rows, columns):
        scratch = lw.shared(x.dtype, 64)
        dump(lw.convert_layout(lw.block.load(x.tile(64, 0))[:, None], whole, scratch=scratch), rows)
        dump(lw.convert_layout(lw.block.load(x.tile(16, 0)), whole, scratch=scratch), columns)

    x, rows, columns = numbered((64,)), np.zeros((128, 2), np.int32), np.zeros((128, 4), np.int32)
    machine.run(kernel[1, 128], x, rows, columns)
    assert_holds(rows, sliced(whole, 1), x)
    assert_holds(columns, sliced(whole, 0), x[:16])


def simulate(launch, *args, **options):
    launch(*args, **options)


def test_a_conversion_that_is_not_free_is_refused_on_request_with_both_layouts():
    old, new = blocked((8, 16), 32), blocked((8, 16), 32, 4)
    with pytest.raises(lw.CompileError, match="not free") as caught:
        check(simulate, [((8, 16), old, new)], 32, FREE=True)
    assert str(old) in str(caught.value) and str(new) in str(caught.value)


def test_leaving_the_warp_without_scratch_names_the_scratch_to_pass():
    old, new = blocked((16, 16), 64), blocked((16, 16), 64, order=(0, 1))
    with pytest.raises(lw.CompileError, match=r"1024 bytes(.|\n)*scratch=lw.shared\(lw.i32, 256\)") as caught:
        check(simulate, [((16, 16), old, new)], 64)
    assert str(old) in str(caught.value) and str(new) in str(caught.value)


@pytest.mark.parametrize(
    ("new", "message"),
    [
        (blocked((8, 8), 32), r"covers the shape \(8, 8\), which does not hold"),
        (blocked(128, 32), "does not hold"),
        (blocked((8, 16), 64), "is for 64 threads, but the group has 32"),
        (Layout.parse("(32,4):([0,1],[0,1])"), "skips or overlaps"),
        (Layout.parse("(32,4):([1,1],[0,1])"), "each move along one axis"),
    ],
)
def test_a_layout_that_cannot_hold_the_tile_is_refused(new, message):
    with pytest.raises(lw.CompileError, match=message):
        check(simulate, [((8, 16), blocked((8, 16), 32), new)], 32)


@lw.kernel
def transposed(x, y, OLD: lw.Const, NEW: lw.Const, SHAPE: lw.Const):
    tile = lw.block.load(x.tile(SHAPE), OLD)
    scratch = lw.shared(x.dtype, SHAPE)
    lw.convert_layout(tile.T, NEW, scratch=scratch).store(y)


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.int64])
@pytest.mark.parametrize("shape", [(32, 32), (64, 64), (32, 128), (128, 16), (16, 256)])
@pytest.mark.parametrize("old", ["wide", "narrow", "wgmma"])
def test_a_transposition_has_no_bank_conflicts(dtype, shape, old):
    if old == "wgmma":
        shape = 64, min(shape[1], 64)
    vector = min(16 // np.dtype(dtype).itemsize, 8)
    old = wgmma_layout("c", shape) if old == "wgmma" else blocked(shape, 128, vector=vector if old == "wide" else 1)
    x = numbered(shape, dtype)
    y = np.empty(shape[::-1], dtype)
    with lw.simulate(costs=True) as run:
        transposed[1, 128](x, y, old, blocked(y.shape, 128, vector=vector), shape)
    np.testing.assert_array_equal(y, x.T)
    shared = [cost for cost in run.costs if cost.kind.startswith("shared")]
    assert shared and not any(cost.wasted for cost in shared)
