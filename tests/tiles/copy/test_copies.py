import operator
import re

import numpy as np
import pytest
from machines import aligned
from numerics import assert_refused
from tiles.dealing import numbered

import lanewise as lw
from lanewise import nv
from lanewise.layout import blocked, blocked_by_warp


def widths(ptx, operation):
    """In bytes, of each such access."""
    found = re.findall(rf"\b{operation}(?:\.[\w:]+)*?(?:\.v(\d))?\.[bufs](\d+)\s", ptx)
    return sorted(int(count or 1) * int(bits) // 8 for count, bits in found)


@pytest.mark.parametrize("warps", [4, 8])
@pytest.mark.parametrize("block", [128, 256, 512, 1024, 2048])
def test_a_masked_copy_in_blocks_that_may_be_smaller_than_the_layout(machine, block, warps):
    @lw.kernel
    def kernel(x, y, n):
        for i, values in enumerate((1, 2, 4, 8)):
            layout = blocked_by_warp(block, values, 32, warps)
            inside = lw.block.load(lw.indices(n)[0].tile(block, lw.block.index), layout) < n
            tile = lw.block.load(x.tile(block, lw.block.index), layout, mask=inside)
            tile.store(y[i].tile(block, lw.block.index), mask=inside)

    n = 4 * block - 7
    x, y = numbered((n,), np.float32), np.zeros((4, 4 * block), np.float32)
    machine.run(kernel[4, 32 * warps], x, y, n)
    np.testing.assert_array_equal(y, [np.pad(x, (0, 7))] * 4)


@lw.kernel
def staged(x, y, rows, SWIZZLE: lw.Const):
    shape, at = (32, 64), (lw.block_idx.y, lw.block_idx.x)
    layout, stage = blocked(shape, 128, 8), lw.shared(x.dtype, shape, swizzle=SWIZZLE)

    def mine(view):
        return view.partition(layout, lw.block.rank)

    wanted = mine(lw.indices(x.shape)[0].tile(shape, at)).load() < rows
    lw.copy(mine(x.tile(shape, at)), mine(stage), using=nv.cp_async, mask=wanted, fill=0)
    nv.cp_async_commit_group()
    nv.cp_async_wait_group(0)
    lw.block.sync()
    registers, other = lw.local(x.dtype, (8, 2)), 127 - lw.block.rank
    lw.copy(stage.partition(layout, other), registers)
    lw.copy(registers, y.tile(shape, at).partition(layout, other))


@pytest.mark.parametrize("swizzle", [None, 32, 128])
def test_a_predicated_copy_through_shared_memory_moves_16_bytes_at_a_time(machine, swizzle):
    x, y = aligned(numbered((50, 104), np.int16)), aligned(np.full((70, 136), -1, np.int16))
    machine.run(staged[(2, 2), 128], x, y[:60, :120], 41, swizzle)
    expected = np.full_like(y, -1)
    expected[:60, :120] = np.pad(x[:41], ((0, 19), (0, 16)))
    np.testing.assert_array_equal(y, expected)
    ptx = staged[(2, 2), 128].compile(x, y, 41, swizzle).ptx
    assert re.findall(r"cp\.async\.c\w\.shared\.global.*\], (\d+)", ptx) == ["16", "16"]
    assert widths(ptx, "ld.shared") == widths(ptx, "st.global") == [16, 16]


def test_an_asynchronous_copy_reads_up_to_an_edge_within_a_run_and_keeps_what_is_masked(machine):
    @lw.kernel
    def kernel(x, y, n):
        stage, i = lw.shared(x.dtype, (32, 8))[lw.lane_idx], lw.lane_idx
        stage.store(-1)
        lw.copy(x[:n].tile(8, i), stage, using=nv.cp_async, mask=i != 1)
        nv.cp_async_commit_group()
        nv.cp_async_wait_group(0)
        lw.copy(stage, y.tile(8, i))

    x, y = aligned(numbered((256,), np.int16)), aligned(np.zeros(256, np.int16))
    for n in (0, 99, 256):
        machine.run(kernel[1, 32], x, y, n)
        np.testing.assert_array_equal(y, np.where(np.arange(256) // 8 == 1, -1, np.pad(x[:n], (0, 256 - n))))


@pytest.mark.parametrize("source", [np.float32, np.uint8])
def test_masks_fills_edges_broadcasting_and_conversion(machine, source):
    @lw.kernel
    def kernel(x, y, flags):
        src, mask = x.tile((2, 4), 0), flags[:4].load() != 0
        lw.copy(src, y[0].tile((2, 4), 0), mask=mask)
        lw.copy(src, y[1].tile((2, 4), 0), mask=mask, fill=-2.5)
        lw.copy(src[1], y[2].tile((2, 4), 0), mask=flags[0] != 0)
        lw.copy(src.T, y[3].tile((4, 2), 0), fill=7)
        lw.copy(lw.indices((2, 4))[1], y[4].tile((2, 4), 0), mask=mask, fill=9)

    x, y = numbered((2, 3), source), np.full((5, 3, 5), -1, np.float32)
    machine.run(kernel[1, 1], x, y, np.array([1, 0, 1, 1], np.int32))
    expected = np.full_like(y, -1)
    expected[0, :2, :4] = [[1, -1, 3, 0], [4, -1, 6, 0]]
    expected[1, :2, :4] = [[1, -2.5, 3, -2.5], [4, -2.5, 6, -2.5]]
    expected[2, :2, :4] = [4, 5, 6, 0]
    expected[3, :, :2] = x.T
    expected[4, :2, :4] = [0, 9, 2, 3]
    np.testing.assert_array_equal(y, expected)


def random_flags(rng, depth=2):
    """A function of the numbers 0 to 7 and of a lane's own, for vectors and arrays alike."""
    a, b, c, d = (
        int(rng.choice(options)) for options in ([1, 1, -1, 2, 3], [1, 2, 4, 8, -4, 6], range(-9, 9), [1, 2, 4])
    )
    if depth and rng.random() < 0.4:
        left, right, join = random_flags(rng, depth - 1), random_flags(rng, depth - 1), rng.integers(3)
        return lambda i, n: [left(i, n) & right(i, n), left(i, n) | ~right(i[::-1], n), left(i, n) ^ (n > c)][join]
    compare = getattr(operator, rng.choice(["lt", "le", "gt", "ge", "eq"]))
    sides = [lambda i, n: (a * i + c, b * n), lambda i, n: ((b * n - i) * a, c), lambda i, n: (i // d + b * n, c * n)]
    side = sides[rng.integers(3)]
    return lambda i, n: compare(*side(i, n))


def check_masks(run, seed, count=24):
    rng = np.random.default_rng(seed)
    masks = [random_flags(rng) for _ in range(count)]

    @lw.kernel
    def kernel(x, y):
        for k, mask in enumerate(masks):
            lw.copy(x[:8], y[k, lw.lane_idx, :8], mask=mask(lw.vector(range(8)), lw.lane_idx - 16))

    x, y = aligned(numbered((8,), np.int16)), aligned(np.zeros((count, 32, 8), np.int16))
    run(kernel[1, 32], x, y)
    np.testing.assert_array_equal(y, [[x * mask(np.arange(8), n) for n in range(-16, 16)] for mask in masks])


def test_elements_share_an_access_only_if_they_share_a_flag(machine):
    check_masks(machine.run, 0)


@lw.device
def promised(x, n):
    lw.assume(n % 4 == 0)
    return x[n : n + 8], True


WIDTHS = {
    "aligned": (lambda x, n: (x[8 * n : 8 * n + 8], True), [16]),
    "half aligned": (lambda x, n: (x[4 * n : 4 * n + 8], True), [8, 8]),
    "anywhere": (lambda x, n: (x[n : n + 8], True), [2] * 8),
    "promised": (promised, [8, 8]),
    "strided": (lambda x, n: (x[::2].tile(8, n), True), [2] * 8),
    "reversed": (lambda x, n: (x.tile(8, n)[::-1], True), [16]),
    "an edge between runs": (lambda x, n: (x.tile(8, n), True), [16]),
    "an edge anywhere": (lambda x, n: (x[:n].tile(8, lw.lane_idx), True), [2] * 7 + [16]),
    "a mask between runs": (lambda x, n: (x.tile(8, n), lw.vector(range(8)) < 4 * n), [8, 8]),
    "a mask anywhere": (lambda x, n: (x.tile(8, n), lw.vector(range(8)) < n), [2] * 8),
}


@pytest.mark.parametrize(("source", "expected"), WIDTHS.values(), ids=WIDTHS)
def test_loads_are_as_wide_as_is_proven_safe(source, expected):
    @lw.kernel
    def kernel(x, y, n):
        src, mask = source(x, n)
        lw.copy(src, y.tile(8, lw.lane_idx), mask=mask, fill=0)

    x = aligned(np.zeros(256, np.int16))
    ptx = kernel[1, 32].compile(x, x, 4).ptx
    assert (widths(ptx, "ld.global"), widths(ptx, "st.global")) == (expected, [16])


def stage(dtype=lw.f32):
    return lw.shared(dtype, 4)


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: lw.copy(x[:3], stage()), "cannot broadcast"),
        (lambda x: lw.copy(x, x), "known while compiling"),
        (lambda x: lw.copy(1.0, stage()), "takes two tensors"),
        (lambda x: lw.copy(x[:4], stage(), mask=lw.vector([True] * 3)), "a mask of 3 flags"),
        (lambda x: lw.copy(x[:4], stage(), using=nv.ldmatrix), "cannot use"),
        (lambda x: lw.copy(x[:4], stage(), barrier=stage(lw.u64)), "are for a tensor map"),
        (lambda x: lw.copy(stage(), x[:4], using=nv.cp_async), "from global to shared"),
        (lambda x: lw.copy(x[:4], stage(lw.f16), using=nv.cp_async), "unconverted"),
        (lambda x: lw.copy(x[:4], stage(), using=nv.cp_async, fill=-0.0), "only with zeros"),
        (lambda x: lw.copy(x.view(lw.u8)[1:5], stage(lw.u8), using=nv.cp_async), "at least 4 aligned bytes"),
    ],
)
def test_misuse_is_refused(misuse, message):
    assert_refused(misuse, message)
