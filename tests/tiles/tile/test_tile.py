import math
import operator
import re

import numpy as np
import pytest
from machines import aligned, findings
from numerics import assert_refused
from tiles.dealing import assert_holds, dump, numbered, random_layout, shuffled

import lanewise as lw
from lanewise.layout import Layout, blocked, blocked_by_warp, coalesce, sliced

WHOLE = blocked_by_warp((16, 32), (2, 2), (4, 8), (2, 1))


@pytest.mark.parametrize(("shape", "threads"), [((1,), 32), ((100,), 48), ((7, 33), 64), ((3, 5, 8), 96), ((9, 1), 32)])
def test_a_tile_of_any_shape_has_its_views_shape_and_elements(machine, shape, threads):
    @lw.kernel
    def kernel(x, y, count):
        tile = lw.block.load(x.tile(shape, 0), fill=-1)
        assert (tile.shape, tile.ndim, tile.dtype) == (shape, len(shape), lw.i32)
        tile.store(y.tile(shape, 0))
        count[lw.block.rank] = (tile != 0).sum(scratch=lw.shared(lw.i32, 96))

    x, y, count = numbered([max(n - 1, 1) for n in shape]), np.zeros([n + 2 for n in shape], np.int32), np.zeros(96)
    machine.run(kernel[1, threads], x, y, count)
    padded = np.pad(x, [(0, n - own) for n, own in zip(shape, x.shape, strict=True)], constant_values=-1)
    np.testing.assert_array_equal(y, np.pad(padded, (0, 2)))
    assert set(count[:threads]) == {math.prod(shape)}


def test_a_view_of_one_row_gives_a_tile_of_one_row_as_a_view_of_two_gives_two(machine):
    @lw.kernel
    def kernel(x, y):
        for rows in lw.unroll(1, 4):
            tile = lw.block.load(x.tile((rows, 32), 0), WHOLE)
            assert tile.shape == (rows, 32)
            tile.sum(0, scratch=lw.shared(lw.i32, 64)).store(y[rows - 1])
            (tile * 2).store(y[3 * rows :].tile((rows, 32), 0))

    x, y = numbered((3, 32)), np.zeros((12, 32), np.int32)
    machine.run(kernel[1, 64], x, y)
    np.testing.assert_array_equal(y, np.vstack([x.cumsum(0), *(2 * x * (np.c_[:3] < rows) for rows in (1, 2, 3))]))


@pytest.mark.parametrize("transposed", [False, True])
def test_with_no_layout_adjacent_threads_take_adjacent_16_bytes(machine, transposed):
    @lw.kernel
    def kernel(x, table):
        dump(lw.block.load(x.tile((32, 32), 0)), table)

    x, table = aligned(numbered((32, 32))), np.zeros((128, 8), np.int32)
    machine.run(kernel[1, 128], x.T if transposed else x, table)
    np.testing.assert_array_equal(table[:, :4], x.reshape(-1, 4)[:128])
    assert len(re.findall(r"ld\.global\S*\.v4", kernel[1, 128].compile(x.T if transposed else x, table).ptx)) == 2


PIECES = {
    "boxes": lambda: lw.shared(lw.i32, (24, 48), swizzle=64),
    "transposed boxes": lambda: lw.shared(lw.i32, (48, 24), swizzle=32).T,
    "odd pieces": lambda: lw.shared(lw.i32, Layout(((3, 8), (6, 8)), ((6, 144), (1, 18)))),
}


def check_pieces(run, seed, memory, threads):
    rng = np.random.default_rng(seed)
    layouts = [random_layout(rng, extents, threads) for extents in shuffled(rng, [(24, 48), (30, 48), (24, 54)])]

    @lw.kernel
    def kernel(x, table):
        stage = PIECES[memory]()
        for i, layout in enumerate(layouts[:2]):
            tile = lw.block.load(x.tile((24, 48), 0), layout)
            (tile if i == 0 else -tile).store(stage, mask=i == 0 or tile % 3 == 0)
            lw.block.sync()
        rows = lw.block.load(lw.indices((24, 48))[0], layouts[2])
        dump(lw.block.load(stage, rows, mask=rows != 5, fill=rows), table)

    x, table = numbered((24, 48)), np.zeros((threads, layouts[2][1].size), np.int32)
    run(kernel[1, threads], x, table)
    assert_holds(table, layouts[2], np.where(np.c_[:24] == 5, 5, np.where(x % 3, x, -x)))


@pytest.mark.parametrize(("memory", "threads"), list(zip(PIECES, (96, 144, 72), strict=True)))
def test_any_layout_loads_and_stores_an_axis_of_any_pieces(machine, memory, threads):
    check_pieces(machine.run, 1, memory, threads)


def test_index_tiles_of_sliced_layouts_broadcast(machine):
    @lw.kernel
    def kernel(x, y):
        rows = lw.block.load(lw.indices(16)[0], sliced(WHOLE, 1))[:, None]
        columns = lw.block.load(lw.indices(32)[0], sliced(WHOLE, 0))
        (100 * rows + columns).store(y[0])
        tile = lw.block.load(x, WHOLE, mask=columns <= rows, fill=-rows)
        tile.store(y[1], mask=rows % 3 != 0)
        lw.where(tile.coords(0) == tile.coords(-1), tile, columns).store(y[2])
        (lw.block.load(x[:, 0].tile(16, 0)[:, None], tile) * lw.block.load(x[0].tile(32, 0), tile)).store(y[3])

    x, y, (i, j) = numbered((16, 32)), np.zeros((4, 16, 32), np.int32), np.indices((16, 32))
    machine.run(kernel[1, 64], x, y)
    masked = np.where(j <= i, x, -i)
    np.testing.assert_array_equal(y, [100 * i + j, masked * (i % 3 != 0), np.where(i == j, x, j), x[:, :1] * x[0]])


def test_operators_are_numpys(machine):
    names = "add sub mul truediv floordiv mod and_ or_ xor lshift rshift lt le gt ge eq ne".split()
    functions = [getattr(operator, name) for name in names]
    forms = [lambda a, b, f=f: f(a, b) + 2 * f(a, 3) + 4 * f(np.int32(5), b) for f in functions]
    forms += [lambda a, b: -a + abs(a) * ~b + (+b) ** 2 + 2.0**b, lambda a, b: sum(divmod(a, b)) + sum(divmod(9, b))]

    @lw.kernel
    def kernel(x, y):
        a, b = lw.warp.load(x[0].tile(50, 0)), lw.warp.load(x[1].tile(50, 0))
        for i, form in enumerate(forms):
            form(a, b).store(y[i])
        (max(a, b, lw.i32(x[1, 0])) * min(a, 0) + lw.cdiv(a, b)).store(y[-2])
        lw.fma(lw.f32(a), 2, b).view(lw.u32).map(lambda regs, other: regs >> other, b).store(y[-1])

    rng, y = np.random.default_rng(0), np.zeros((len(forms) + 2, 50))
    a, b = x = np.stack([rng.integers(-9, 9, 50), rng.integers(1, 8, 50)]).astype(np.int32)
    machine.run(kernel[1, 32], x, y)
    np.testing.assert_allclose(y[:-2], [form(a, b) for form in forms], rtol=1e-6, atol=1e-6)
    np.testing.assert_array_equal(y[-2], np.maximum(np.maximum(a, b), b[0]) * np.minimum(a, 0) - -a // b)
    np.testing.assert_array_equal(y[-1], np.float32(2 * a + b).view(np.uint32) >> b)


def test_fast_exp_and_division_agree_with_the_exact_ones(machine):
    @lw.kernel
    def kernel(x, y):
        a, b = lw.block.load(x[0].tile(1024, 0)), lw.block.load(x[1].tile(1024, 0))
        for i, fast in enumerate((False, True)):
            lw.exp(a, fast=fast).store(y[i, 0])
            lw.divide(a, b, fast=fast).store(y[i, 1])

    x, y = np.random.default_rng(0).uniform(-20, 20, (2, 1024)).astype(np.float32), np.zeros((2, 2, 1024), np.float32)
    machine.run(kernel[1, 128], x, y)
    np.testing.assert_allclose(y[0], [np.exp(x[0].astype(float)), x[0] / x[1].astype(float)], rtol=1e-6)
    np.testing.assert_allclose(y[1], y[0], rtol=1e-4)


def random_step(rng, x):
    """One operation as a function of a tile, and its result on the array `x`."""
    kind, axis = rng.integers(7), int(rng.integers(x.ndim))

    def divisor(n):
        return shuffled(rng, [i for i in range(1, n + 1) if n % i == 0])[0]

    if kind == 0:
        shape = [(-1,), (divisor(x.size), -1), (*x.shape[:-1], divisor(x.shape[-1]), -1)][rng.integers(3)]
        return lambda t: t.reshape(shape), x.reshape(shape)
    if kind == 1:
        order = shuffled(rng, range(x.ndim))
        return lambda t: t.permute(*order).T, x.transpose(order).T
    if kind == 2:
        return lambda t: lw.join(t, -t), np.stack([x, -x], -1)
    if kind == 3 and x.shape[-1] % 2 == 0:
        half, pairs = rng.integers(2), (*x.shape[:-1], -1, 2)
        return lambda t: t.reshape(pairs).split()[half], x.reshape(pairs)[..., half]
    if kind == 4:
        size = divisor(x.shape[axis])
        low, i = divisor(size), np.arange(x.shape[axis])
        order = Layout((low, size // low), (size // low, 1))
        return lambda t: t.take(order, axis), x.take(i // size * size + order(i % size), axis)
    if kind == 5:
        n = int(2 ** rng.integers(4))
        i = int(rng.integers(lw.cdiv(x.shape[-1], n)))
        return lambda t: t.tile(n, i), x[..., i * n : (i + 1) * n]
    index = (*[slice(None)] * axis, None)
    return lambda t: t[index], x[index]


@lw.kernel
def rearrange(x, tables, CHAINS: lw.Const):
    for i, (shape, layout, steps) in enumerate(CHAINS):
        tile = lw.block.load(x[: math.prod(shape)].reshape(shape), layout)
        for step in steps:
            tile = step(tile)
        dump(tile, tables[i])


class Traced(Exception):
    pass


@lw.device
def stop(tile):
    raise Traced(tile.shape, tile.layout)


def after(shape, layout, steps, threads):
    """The tile's shape and layout, or None if a step is refused for want of one."""
    try:
        rearrange[1, threads](numbered((512,)), np.zeros((1, 1, 1), np.int32), ((shape, layout, (*steps, stop)),))
    except Traced as traced:
        return traced.args
    except lw.CompileError as error:
        assert "convert_layout" in error.fix, error
    return None


def check_rearrangements(run, seed, threads, count=6):
    rng, chains, results = np.random.default_rng(seed), [], []
    while len(chains) < count:
        extents = [(128,), (8, 24), (4, 6, 8), (16, 16), (6, 20)][rng.integers(5)]
        shape = tuple(int(rng.integers(2, n + 1)) if rng.random() < 0.15 else n for n in extents)
        layout, steps, expected = random_layout(rng, extents, threads), [], numbered(shape)
        for _ in range(6):
            step, result = random_step(rng, expected)
            if (found := after(shape, layout, [*steps, step], threads)) and found[1][1].size <= 32:
                assert found[0] == result.shape
                steps, expected, last = [*steps, step], result, found[1]
        if steps:
            chains.append((shape, layout, tuple(steps)))
            results.append((last, expected))
    arguments = numbered((512,)), np.zeros((count, threads, 32), np.int32), tuple(chains)
    run(rearrange[1, threads], *arguments)
    for table, (layout, expected) in zip(arguments[1], results, strict=True):
        assert_holds(table, layout, expected)
    return arguments


@pytest.mark.parametrize("threads", [16, 32, 48])
def test_random_rearrangements_are_numpys_and_move_no_data(machine, threads):
    arguments = check_rearrangements(machine.run, threads, threads)
    assert not re.search(r"shfl|\.shared|\.local", rearrange[1, threads].compile(*arguments).ptx)


@pytest.mark.parametrize("trips", [0, 3])
def test_tiles_are_carried_through_loops_and_branches(machine, trips):
    @lw.kernel
    def kernel(x, y, trips):
        last, scratch = lw.block.load(x[0].tile((15, 30), 0), WHOLE), lw.shared(lw.i32, 32)
        state = lw.block.full(0, lw.i32, last), last.max(1, keepdims=True)
        for i in range(trips):
            tile = lw.block.load(x[i + 1].tile((15, 30), 0), last)
            if i != 1:
                last = tile
            state = state[0] + last, lw.maximum(state[1], tile.max(1, keepdims=True, scratch=scratch))
        (state[0] - state[1]).store(y)

    x, y = np.random.default_rng(0).integers(0, 999, (4, 15, 30), np.int32), np.zeros((15, 30), np.int32)
    machine.run(kernel[1, 64], x, y, trips)
    np.testing.assert_array_equal(y, (2 * x[1] + x[3]) * (trips > 0) - x[: trips + 1].max((0, 2))[:, None])


@pytest.mark.parametrize("other", [blocked((16, 32), 64), blocked((16, 32), 64, 16)])
def test_a_layout_that_changes_in_a_loop_is_refused_with_both(other):
    @lw.kernel
    def kernel(x):
        tile = lw.block.load(x, WHOLE)
        for _ in range(2):
            tile = lw.block.load(x, other)
        tile.store(x)

    with pytest.raises(lw.CompileError, match="convert_layout") as caught:
        kernel[1, 64](numbered((16, 32)))
    shown = [Layout.parse(text) for text in re.findall(r"the layout (\S+)", caught.value.message)]
    assert [coalesce(layout, (1, 1)) for layout in shown] == [coalesce(layout, (1, 1)) for layout in (WHOLE, other)]


MISMATCHES = {
    "in a warp": ((16, 32), WHOLE, (16, 32), blocked_by_warp((16, 32), (1, 1), (8, 4), (2, 1))),
    "between warps": ((16, 32), WHOLE, (16, 32), blocked((16, 32), 64, order=(0, 1))),
    "a row": ((16, 32), WHOLE, (32,), blocked(32, 64)),
    "an outer product": ((16, 1), blocked((16, 1), 64), (32,), blocked(32, 64)),
}


def random_mismatch(rng, threads=64):
    """Two shapes that broadcast, each with a layout that may overhang it."""
    whole = [(16, 32), (6, 20), (4, 3, 8)][rng.integers(3)]
    case = []
    for _ in range(2):
        shape = tuple(n if rng.random() < 0.6 else 1 for n in whole[rng.integers(2) :])
        case += [shape, random_layout(rng, [n + (rng.random() < 0.2) for n in shape], threads)]
    return case


def check_mended(case):
    """Returns the error that the two tiles gave as they were, if any."""

    @lw.kernel
    def kernel(x, y, FIXES: lw.Const):
        tiles = [lw.block.load(x[: math.prod(shape)].reshape(shape), layout) for shape, layout in (case[:2], case[2:])]
        for i, fix in FIXES:
            tiles[i] = fix(tiles[i])
        (1000 * tiles[0] + tiles[1]).store(y)

    expected = 1000 * numbered(case[0]) + numbered(case[2])
    x, y, error = numbered((512,)), np.zeros_like(expected), None
    try:
        kernel[1, 64](x, y, ())
    except lw.CompileError as caught:
        error, fixes = caught, caught.fix.partition(" by ")[2].split(" and ")
        fixes = [eval(f"lambda tile: {fix}", {"lw": lw, "Layout": Layout}) for fix in fixes]
        if len(fixes) == 2:
            kernel[1, 64](x, y, tuple(enumerate(fixes)))
        else:
            shape, layout = re.search(r"found: +the shape (.*) and the layout (.*)", caught.message).groups()
            is_second = shape == str(case[2]) and coalesce(Layout.parse(layout), (1, 1)) != coalesce(case[1], (1, 1))
            kernel[1, 64](x, y, ((int(is_second), fixes[0]),))
    np.testing.assert_array_equal(y, expected)
    return error


@pytest.mark.parametrize("case", MISMATCHES.values(), ids=MISMATCHES)
def test_a_mismatch_shows_both_layouts_and_the_conversions_that_mend_it(case):
    assert check_mended(case).message.count("the layout (") == 2


def test_random_tiles_broadcast_or_say_how_to_mend_them():
    rng = np.random.default_rng(0)
    assert {check_mended(random_mismatch(rng)) is None for _ in range(20)} == {False, True}


def test_a_view_that_turns_out_larger_than_the_tile_is_a_finding():
    @lw.kernel
    def kernel(x, y):
        lw.warp.load(x, blocked(30, 32, 2)).tile(40, 0).store(y)

    for x, y in ((np.zeros(99), np.zeros(8)), (np.zeros(8), np.zeros(41))):
        assert [finding.kind for finding in findings(kernel[1, 32], x, y)] == ["out-of-bounds"]


def some(*shape):
    return lw.warp.full(1.0, lw.f32, blocked(shape, 32))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: lw.warp.load(x), "must be known while compiling"),
        (lambda x: lw.warp.load(x[:64], blocked(32, 32)), "is larger than"),
        (lambda x: lw.warp.load(x[:32], blocked(64, 64)), "is for 64 threads"),
        (lambda x: lw.warp.load(x[:32], (32,)), "two modes"),
        (lambda x: lw.warp.load(lw.shared(lw.f32, 4)[:0], blocked(32, 32)), "cannot be empty"),
        (lambda x: lw.warp.load(x.tile(1 << 30, 0)), "the limit is 1024"),
        (lambda x: some(128).store(x, mask=lw.vector([True, False])), "a mask or a fill"),
        (lambda x: some(32).store(x, mask=None), "a mask must be a flag"),
        (lambda x: lw.warp.load(x[:32], mask=[False]), "a mask must be a flag"),
        (lambda x: some(32) == [1.0], "does not combine"),
        (lambda x: some(32) * np.ones(32), "does not combine"),
        (lambda x: some(64).regs != (1.0, 1.0), "does not compare with a Python tuple"),
        (lambda x: lw.warp.load(1.0), "loaded from a tensor"),
        (lambda x: some(32).store(x[:16]), "does not have the shape"),
        (lambda x: some(32) + some(64), "do not broadcast"),
        (lambda x: some(32) + some(32).regs, "does not combine"),
        (lambda x: some(32) + x, "does not combine"),
        (lambda x: some(32) + lw.warp.split(8).full(0, lw.f32, blocked(32, 8)), "does not combine with one of"),
        (lambda x: 1 if some(32) else 0, "neither true nor false"),
        (lambda x: sum(some(32)), "in different threads"),
        (lambda x: some(32).view(lw.f64), "cannot view"),
        (lambda x: some(32).reshape(5, -1), "cannot reshape"),
        (lambda x: some(96).reshape(-1, 3), "has no layout in the shape"),
        (lambda x: lw.warp.load(x[:30]).reshape(5, 6), "overhangs"),
        (lambda x: some(32).split(), "last axis of 2"),
        (lambda x: some(16, 2).split(), "each thread's own registers"),
        (lambda x: some(64).tile(32, 2), "has no window"),
        (lambda x: some(32).take(Layout((2, 2), (1, 1)), 0), "permutes its indices"),
        (lambda x: lw.join(some(32), some(64)), "of one shape"),
        (lambda x: lw.Tile(some(64).regs, blocked(32, 32), lw.warp), "has 1 values"),
    ],
)
def test_misuse_is_refused(misuse, message):
    assert_refused(misuse, message)


@pytest.mark.parametrize("shape", [100, (7, 33), (16, 64), (5, 9, 1)])
def test_a_tile_made_from_a_shape_combines_with_one_loaded_in_that_shape(shape):
    @lw.kernel
    def kernel(x):
        loaded, made = lw.block.load(x.tile(shape)), lw.block.full(2, x.dtype, shape)
        assert (made.shape, made.layout) == (loaded.shape, loaded.layout)
        (made * loaded).store(x)

    x = np.ones(shape, np.float16)
    kernel[1, 64](x)
    assert (x == 2).all()


@pytest.mark.parametrize("trips", [0, 3])
def test_a_python_number_fills_the_tile_that_it_joins(machine, trips):
    @lw.kernel
    def kernel(x, y, trips):
        highest, state, last = -math.inf, (0, 1), 5
        for i in range(trips):
            tile = lw.block.load(x[i].tile(100))
            highest, state = lw.maximum(highest, tile), (state[0] + tile, state[1] * 2)
            if i == 1:
                last = tile
        for row, result in enumerate((highest, state[0] * state[1], last)):
            result.store(y[row])

    x, y = np.random.default_rng(0).integers(-9, 9, (3, 100)).astype(np.float32), np.empty((3, 100), np.float32)
    machine.run(kernel[1, 64], x, y, trips)
    expected = x[:trips].max(0, initial=-math.inf), x[:trips].sum(0) * 2**trips, x[1] if trips else np.full(100, 5)
    np.testing.assert_array_equal(y, expected)


def test_a_python_number_does_not_join_a_tile_of_a_narrow_type():
    @lw.kernel
    def kernel(x):
        total = 0
        for i in range(len(x)):
            total += lw.warp.load(x[i].tile(32))
        total.store(x[0])

    with pytest.raises(lw.CompileError, match="work in 32 bits"):
        kernel[1, 32](np.ones((300, 32), np.float16))
