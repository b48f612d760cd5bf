"""Views against NumPy's. A window's edge is modelled by padding with zeros, which no element equals."""

import math

import numpy as np
import pytest
from machines import aligned, findings, ran_apart
from numerics import assert_refused
from tiles.dealing import numbered, random_layout, shuffled

import lanewise as lw
from lanewise.layout import Layout, Swizzle, Xor, axes, blocked, composition, shared_layout


def window(x, shape, index):
    first = x.ndim - len(shape)
    ends = [(0, 0)] * first + [(0, n * (i + 1)) for n, i in zip(shape, index, strict=True)]
    return np.pad(x, ends)[(..., *(slice(n * i, n * (i + 1)) for n, i in zip(shape, index, strict=True)))]


def share(x, layout, rank):
    x = window(x, layout.extents, (0,) * x.ndim)
    shape = [mode.size for mode in layout[1].modes]
    return np.reshape([x[tuple(layout(rank, value))] for value in np.ndindex(*shape)], shape)


def random_step(rng, x):
    """One operation as a function of a view and of a run-time zero, and its result on the array `x`."""
    kind, late = rng.integers(7), rng.random() < 0.5

    def number(n, zero):
        return n + zero if late else n

    def below(n):
        return int(rng.integers(n))

    if kind < 2:
        shape = tuple((1, 2, 3, 4, 8, 16)[below(6)] for _ in range(1 + below(min(x.ndim, 2))))
        index = tuple(below(lw.cdiv(whole, n)) for whole, n in zip(x.shape[-len(shape) :], shape, strict=True))
        return lambda t, zero: t.tile(shape, [number(i, zero) for i in index]), window(x, shape, index)
    if kind == 2:
        axis = below(x.ndim)
        start = below(x.shape[axis])
        stop, step, lead = start + 1 + below(x.shape[axis] - start), (1, 1, 2, -1)[below(4)], (slice(None),) * axis

        def cut(t, zero):
            return t[(*lead, slice(number(start, zero), number(stop, zero)))][(*lead, slice(None, None, step))]

        return cut, cut(x, 0)
    if kind == 3:
        order = shuffled(rng, range(x.ndim))
        return lambda t, zero: t.permute(*order), x.transpose(order)
    if kind == 4:
        n = shuffled(rng, [n for n in range(1, x.size + 1) if x.size % n == 0])[0]
        shape = [(-1,), (n, -1), (*x.shape[:-1], math.gcd(n, x.shape[-1]), -1)][below(3)]
        return lambda t, zero: t.reshape(shape), x.reshape(shape)
    if kind == 5:
        i = below(len(x))
        return lambda t, zero: t[number(i, zero), None].broadcast_to((2, *x.shape[1:])), np.stack([x[i]] * 2)
    threads = (2, 4, 6)[below(3)]
    layout, rank = random_layout(rng, [n + n % 2 for n in x.shape], threads), below(threads)
    layout = Layout((layout.shape[0], (layout.shape[1],)), (layout.stride[0], (layout.stride[1],)))
    return lambda t, zero: t.partition(layout, number(rank, zero)), share(x, layout, rank)


SHAPE = 16, 32
MEMORIES = {
    "global": lambda: None,
    "padded": lambda: lw.shared(lw.i32, Layout(SHAPE, (36, 1))),
    "in pieces": lambda: lw.shared(lw.i32, Layout(((4, 4), (8, 4)), ((8, 128), (1, 32)))),
    "swizzled boxes": lambda: lw.shared(lw.i32, SHAPE, swizzle=64),
    "swizzled layout": lambda: lw.shared(lw.i32, composition(Swizzle(3, 1, 4), Layout(SHAPE, (32, 1)))),
    "xor": lambda: lw.shared(lw.i32, Layout(SHAPE, (Xor(36), Xor(1)))),
}


@lw.device
def copy_elements(src, dst):
    i, j = lw.warp_idx, lw.lane_idx
    lw.sync_threads()
    dst[i, j] = src[i, j]
    lw.sync_threads()


@lw.kernel
def follow(x, loaded, zero, MEMORY: lw.Const, STEPS: lw.Const):
    """Reads the view, and then negates the elements in it."""
    whole = MEMORY()
    view = x if whole is None else whole
    if whole is not None:
        copy_elements(x, whole)
    if lw.block.leader:
        for step in STEPS:
            view = step(view, zero)
        loaded[: view.size] = view.load()
        view.store(-view.load())
    if whole is not None:
        copy_elements(whole, x)


def check_chain(run, seed, memory):
    """Says whether the chain had strides. If not, it must be refused."""
    rng = np.random.default_rng(seed)
    x, loaded = aligned(numbered((13, 28) if memory == "global" else SHAPE)), np.zeros(1024, np.int32)
    steps, expected = [], x.copy()
    if memory == "global":
        steps, expected = [lambda t, zero: t.tile(SHAPE, 0)], window(x, SHAPE, (0, 0))
    while len(steps) < 3 or expected.size > 64:
        step, result = random_step(rng, expected)
        if result.size <= 1024 and result.ndim <= 4:
            steps, expected = [*steps, step], result
    try:
        run(follow[1, 512], x, loaded, 0, MEMORIES[memory], tuple(steps))
    except lw.CompileError as error:
        assert any(words in error.message for words in ("cuts across", "no strides")), error
        return False
    np.testing.assert_array_equal(loaded[: expected.size], expected.ravel())
    np.testing.assert_array_equal(x, np.where(np.isin(abs(x), expected), -1, 1) * numbered(x.shape))
    return True


@pytest.mark.parametrize("memory", MEMORIES)
def test_random_chains_of_operations(machine, memory):
    seeds = (100 * list(MEMORIES).index(memory) + i for i in range(5))
    assert sum(check_chain(machine.run, seed, memory) for seed in seeds) >= 2


@pytest.mark.parametrize("cut", [lambda x: x, lambda x: x[::-1, 1:], lambda x: x.T, lambda x: x[:1, :3]])
def test_windows_cover_an_array_once_and_touch_nothing_else(machine, cut):
    @lw.kernel
    def kernel(x, y):
        at, layout = (lw.block_idx.y, lw.block_idx.x), blocked((8, 16), 32, 4)
        mine = x.tile((8, 16), at).partition(layout, lw.lane_idx)
        y.tile((8, 16), at).partition(layout, lw.lane_idx).store(mine.load(fill=-1))
        mine.store(mine.load() + 1000)

    whole, y = aligned(numbered((22, 40))), np.zeros((48, 48), np.int32)
    x, expected = cut(whole[1:21, :36]), whole.copy()
    before = x.copy()
    machine.run(kernel[(3, 6), 32], x, y)
    cut(expected[1:21, :36])[...] += 1000
    np.testing.assert_array_equal(whole, expected)
    np.testing.assert_array_equal(y, np.pad(before, [(0, 48 - n) for n in x.shape], constant_values=-1))


def test_indices_are_cut_like_the_data_and_count_on_past_the_edge(machine):
    @lw.kernel
    def kernel(x, y):
        at, layout = (lw.block_idx.y, lw.block_idx.x), blocked((4, 16), 32, 2)
        row, column = (i.tile((4, 16), at).partition(layout, lw.lane_idx).load() for i in lw.indices(x.shape))
        y.tile((4, 16), at).partition(layout, lw.lane_idx).store(100 * row + column)

    y = np.zeros((8, 32), np.int32)
    machine.run(kernel[(2, 2), 32], np.zeros((5, 19)), y)
    np.testing.assert_array_equal(y, 100 * np.arange(8)[:, None] + np.arange(32))


def test_half_of_a_buffer_as_another_type_is_untouched_by_the_other_half(machine):
    @lw.kernel
    def kernel(x, y, octets):
        buffer = lw.shared(lw.i8, 2048)
        second = buffer[1024:].view(lw.i32).reshape(32, 8)
        lw.block.load(x.tile((32, 8), 0)).store(second)
        lw.block.full(-1, lw.i8, blocked(1024, 128, 8)).store(buffer[:1024])
        lw.block.sync()
        lw.block.load(second, blocked((32, 8), 128, order=(0, 1))).store(y)
        lw.block.load(buffer).store(octets)

    x, y, octets = numbered((32, 8)) * 65793, np.zeros((32, 8), np.int32), np.zeros(2048, np.int8)
    machine.run(kernel[1, 128], x, y, octets)
    np.testing.assert_array_equal(y, x)
    np.testing.assert_array_equal(octets, [-1] * 1024 + x.view(np.int8).ravel().tolist())


def test_another_width_keeps_edges_and_swizzles(machine):
    @lw.kernel
    def kernel(x, narrow, wide):
        stage = lw.shared(lw.u16, shared_layout((8, 64), 16))
        lw.warp.load(x.tile((8, 64), 0)).store(stage)
        lw.warp.sync()
        for i, view in enumerate((x.tile((8, 64), 0), stage)):
            lw.warp.load(view.view(lw.u8)).store(narrow[i])
            lw.warp.load(view.view(lw.u64)).store(wide[i])

    x = aligned(numbered((7, 44), np.uint16))
    narrow, wide = np.ones((2, 8, 128), np.uint8), np.ones((2, 8, 16), np.uint64)
    machine.run(kernel[1, 32], x, narrow, wide)
    for found in (*narrow, *wide):
        np.testing.assert_array_equal(found.view(np.uint16), window(x, (8, 64), (0, 0)))


def test_a_view_is_carried_with_its_edge(machine):
    @lw.kernel
    def kernel(x, y):
        view = x.tile(4, lw.lane_idx)
        for i in range(1, 3):
            if lw.lane_idx % 3 >= i:
                view = x[i:].tile(4, lw.lane_idx)
        y.tile(4, lw.lane_idx).store(view)

    x, y = aligned(numbered((88,))), np.ones(128, np.int32)
    machine.run(kernel[1, 32], x, y)
    np.testing.assert_array_equal(y, np.pad(x, (0, 50))[np.arange(128) + np.arange(128) // 4 % 3])


def test_an_assumption_holds_only_on_the_path_that_made_it(machine):
    @lw.kernel
    def kernel(x, y):
        i = x[lw.lane_idx]
        if lw.lane_idx % 8 == 0:
            lw.assume(i % 8 == 0 and 0 <= i < 32)
            y[0, lw.lane_idx] = i % 8 + i // 32
        y[1, lw.lane_idx] = i % 8 + i // 32

    x = np.where(np.arange(32) % 8, np.arange(32) * 7 - 50, np.arange(32)).astype(np.int32)
    y = np.zeros((2, 32), np.int32)
    machine.run(kernel[1, 32], x, y)
    np.testing.assert_array_equal(y, [np.zeros(32), x % 8 + x // 32])


@pytest.mark.parametrize(
    ("use", "kind"),
    [
        (lambda x, n: lw.assume(n % 2 == 0), "assumption"),
        (lambda x, n: x.tile(4, -n).load(), "out-of-bounds"),
        (lambda x, n: x.tile(4, 1)[n], "out-of-bounds"),
        (lambda x, n: x[:4].tile(2, n).load(), "out-of-bounds"),
        (lambda x, n: x.partition(Layout((2, 2)), 0).load(), "out-of-bounds"),
        (lambda x, n: x.tile(4, 0).partition(Layout((2, 2)), n).load(), "out-of-bounds"),
        (lambda x, n: x.reshape(2, -1)[0, 0], "out-of-bounds"),
        (lambda x, n: x.broadcast_to((2, 4)).load(), "out-of-bounds"),
        (lambda x, n: x.view(lw.u32)[0], "misaligned"),
        (lambda x, n: x.tile(8, 0).view(lw.u32).load(), "misaligned"),
        (lambda x, n: x[n : n + 2].view(lw.u32).load(), "misaligned"),
    ],
)
def test_what_only_a_run_can_tell_is_a_finding(use, kind):
    @lw.kernel
    def kernel(x, y, n):
        found = use(x, n)
        if found is not None:
            y[:2].store(sum(lw.vector([found])))

    x = aligned(numbered((7,), np.uint16))
    assert [found.kind for found in findings(kernel[1, 1], x, np.zeros(2), 3)] == [kind]


def pieces():
    return lw.shared(lw.f32, (8, 64), swizzle=64)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: x.tile((2, 2), 0), "has no tile of shape"),
        (lambda x: x.tile((2, 2)), "has no tile of shape"),
        (lambda x: x[:8].tile(4), "with no index must hold all"),
        (lambda x: x[None].tile(64, 64), "could mean a shape"),
        (lambda x: x.tile(0, 0), "must be positive"),
        (lambda x: x.tile(4, -1), "cannot be negative"),
        (lambda x: x.tile(len(x), 0), "compile-time integer"),
        (lambda x: x[:8].reshape(3, -1), "cannot reshape"),
        (lambda x: x[:8].broadcast_to(4), "cannot broadcast"),
        (lambda x: x[:8].partition(Layout((2, 2)), 0), r"take a window with .tile\(\(4,\), index\)"),
        (lambda x: x[:8].partition(Layout(8), 0), "two modes"),
        (lambda x: x[:8].partition(Layout((2, 4), axes(2)), 0), "does not count along the 1 axes"),
        (lambda x: x.tile(4, 0).reshape(2, 2).T.view(lw.f64), "adjacent elements"),
        (lambda x: x[:3].tile(4, 0).view(lw.f64), "cuts through"),
        (lambda x: pieces()[:, 8:24], "cuts across the pieces"),
        (lambda x: pieces().permute(0, 0), "each of the 2 axes once"),
        (lambda x: lw.shared(lw.f32, (4, 6))[:, :3].reshape(3, 4), "no strides give"),
        (lambda x: x[:2].load(mask=[False, False]), "a mask must be a flag"),
        (lambda x: x[:2].store(1, mask=None), "pass True"),
        (lambda x: x.at(0).store(1, mask=(x[0] > 0,)), "a mask must be a flag"),
        (lambda x: lw.where([False, False], x[:2].load(), 0), "the condition must be a flag"),
        (lambda x: lw.assume((x[0] > 0, "it is positive")), "an assumption must be a flag"),
        (lambda x: x.view(lw.u8).tile(4, 0).load(fill=300), "300 does not fit in u8"),
        (lambda x: lw.indices(-1), "cannot be negative"),
        (lambda x: lw.assume(1 > 2), "false while compiling"),
    ],
)
def test_misuse_is_refused(misuse, message):
    assert_refused(misuse, message)


def test_a_window_with_no_index_must_hold_the_whole_view(machine, request):
    """Nothing else would notice here, since the sum touches no element outside the window."""
    if ran_apart(request):
        return

    @lw.kernel
    def total(x, y):
        y[lw.lane_idx] = lw.warp.load(x.tile((2, 64))).sum()

    y = np.zeros(32, np.float32)
    machine.run(total[1, 32], np.ones((1, 64), np.float32), y)
    assert set(y) == {64}
    with pytest.raises(Exception, match="assert|ASSERT" if machine.is_gpu else "axis 1 has 65 elements"):
        machine.run(total[1, 32], np.ones((2, 65), np.float32), y)
