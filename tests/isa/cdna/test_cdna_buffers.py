"""Buffer accesses, and loads straight to LDS."""

import re

import numpy as np
import pytest
from cdna import CDNA, Simulated, instructions, needs_clang
from machines import findings
from numerics import assert_refused

import lanewise as lw
from lanewise import amd

pytestmark = needs_clang
WIDTHS = [
    (np.uint8, None, "ubyte", "byte"),
    (np.float16, None, "ushort", "short"),
    (np.int8, 4, "dword", "dword"),
    (np.float64, None, "dwordx2", "dwordx2"),
    (np.float32, 3, "dwordx3", "dwordx3"),
    (np.float16, 8, "dwordx4", "dwordx4"),
]


@pytest.mark.parametrize(("dtype", "count", "load", "store"), WIDTHS)
def test_the_range_is_checked_word_by_word(dtype, count, load, store):
    step = count or 1

    @lw.kernel
    def move(x, loaded, stored):
        offset = (lw.thread_idx.x - 2) * step * x.dtype.itemsize
        loaded[lw.thread_idx.x, :step] = amd.buffer_load(x, offset, count)
        amd.buffer_store(stored, offset, lw.vector([7] * count, x.dtype) if count else x.dtype(7))

    whole, guarded = np.arange(1, 101).astype(dtype), np.zeros(100, dtype)
    loaded = np.full((64, step), 99, dtype)
    (machine := Simulated(CDNA[step % 2])).run(move[1, 64], whole[8:60], loaded, guarded[8:60])
    assert loaded.ravel().tolist() == [0] * 2 * step + list(range(9, 61)) + [0] * (62 * step - 52)
    assert guarded.tolist() == [0] * 8 + [7] * 52 + [0] * 40
    assert machine.has(f"buffer_load_{load} .* offen") and machine.has(f"buffer_store_{store} .* offen")
    assert machine.has(r"s_mov_b32 s\d+, 0x27000")


@pytest.mark.parametrize(
    ("length", "offset", "kinds"),
    [(0, 0, []), (8, -8, []), (7, 8, ["misaligned"]), (8, 2, ["misaligned"]), (8, -4, ["out-of-bounds"])],
)
def test_a_word_is_aligned_and_wholly_inside_or_outside(length, offset, kinds):
    @lw.kernel
    def pair(x, y, offset):
        y[:4] = amd.buffer_load(x, offset, 4)

    found = findings(pair[1, 1], np.ones(8, np.float16)[:length], np.zeros(4), offset, target="gfx942")
    assert [finding.kind for finding in found] == kinds


def test_no_part_of_an_offset_moves_into_the_instruction():
    @lw.kernel
    def halo(x, y, first):
        y[lw.lane_idx] = sum(amd.buffer_load(x, first + 256 * lw.lane_idx + 8 * i) for i in lw.unroll(3))

    x, y = np.arange(1, 9, dtype=np.float32), np.zeros(64, np.float32)
    (machine := Simulated("gfx942")).run(halo[1, 64], x, y, -8)
    assert y[0] == 1 + 3 and not machine.has("buffer_load.* offset:")


def ring(form, size, pending=1, barrier=amd.s_barrier, dst=lambda stage: stage):
    """Adds up the rows of `x`, two stages deep. Each of the two waves reads what the other has fetched."""
    run = size // 4

    @lw.kernel
    def add_rows(x, y):
        stages, t = lw.shared(lw.f32, (3, 2, 64, run)), lw.thread_idx.x

        def start(k):
            first, place = (k * 128 + t) * run, dst(stages[k % 3, lw.warp_idx])
            if form == "buffer":
                amd.buffer_load_lds(place, x, first * 4, size)
            else:
                amd.global_load_lds(place, x.at(min(first, x.shape[0] - run)), size)

        total = lw.vector([0] * run, lw.f32)
        start(0)
        for k in range(lw.cdiv(x.shape[0], 128 * run)):
            start(k + 1)
            amd.s_waitcnt(vmcnt=pending)
            barrier()
            total += stages[k % 3, 1 - lw.warp_idx, 63 - lw.lane_idx].load()
        amd.s_waitcnt(vmcnt=0)
        y[127 - t, :run] = total

    return add_rows[1, 128]


@pytest.mark.parametrize("form", ["buffer", "global"])
@pytest.mark.parametrize(("target", "size"), [("gfx942", 4), ("gfx950", 16)])
def test_loads_to_lds_with_a_counted_wait(target, size, form):
    rows = np.random.default_rng(0).integers(1, 99, (5, 128, size // 4)).astype(np.float32)
    x, y = rows.ravel()[: -40 if form == "buffer" else None], np.zeros_like(rows[0])
    (machine := Simulated(target)).run(ring(form, size), x, y)
    rows.ravel()[len(x) :] = 0
    assert (y == rows.sum(axis=0)).all()
    text, width = "\n".join(instructions(machine.built[0])), "dword" + "x4" * (size == 16)
    load = f"buffer_load_{width} .* lds" if form == "buffer" else f"global_load_lds_{width} .*"
    steady = re.search(rf"(?s:.*){load}\n((?s:.*?))ds_read", text)[1]
    assert re.findall(r"vmcnt\(\d+\)|s_barrier", steady) == ["vmcnt(1)", "s_barrier"]


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ({"pending": 2}, "in-flight"),
        ({"barrier": lambda: None}, "in-flight"),
        ({"dst": lambda stage: stage[lw.lane_idx % 2 :]}, "divergence"),
        ({"dst": lambda stage: stage[1:]}, "out-of-bounds"),
    ],
)
def test_faults_of_a_pipeline_are_found(fault, kind):
    arrays = np.ones(5 * 128, np.float32), np.zeros((128, 1), np.float32)
    assert kind in {found.kind for found in findings(ring("buffer", 4, **fault), *arrays, target="gfx942", races=True)}


def test_a_wave_needs_no_barrier_for_its_own_loads_and_each_count_is_encoded():
    @lw.kernel
    def reverse(x):
        stage = lw.shared(lw.f32, 64)
        amd.global_load_lds(stage, x.at(lw.lane_idx), 4)
        for _ in lw.unroll(37):
            amd.global_load_lds(lw.shared(lw.f32, 64), x.at(64), 4)
        amd.s_waitcnt(vmcnt=37)
        x[lw.lane_idx] = stage[63 - lw.lane_idx]
        amd.s_waitcnt(vmcnt=0)

    x = np.arange(65, dtype=np.float32)
    (machine := Simulated("gfx942")).run(reverse[1, 64], x)
    assert x[:64].tolist() == list(range(63, -1, -1)) and machine.has(r"s_waitcnt vmcnt\(37\)$")


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: amd.buffer_load(x[::2], 0), "one axis of adjacent elements"),
        (lambda x: amd.buffer_load(x.tile(16, 1), 0), "may overhang"),
        (lambda x: amd.buffer_load(x, 0, 5), "found 20"),
        (lambda x: amd.buffer_load(x, lw.i64(x[0])), "at most 32 bits"),
        (lambda x: amd.buffer_store(x, 0, lw.f16(1)), "must be of type f32"),
        (lambda x: amd.global_load_lds(lw.shared(lw.f32, 256), x, 16), "needs gfx950"),
        (lambda x: amd.global_load_lds(lw.shared(lw.f32, (8, 32), swizzle=128), x, 4), "cannot be swizzled"),
        (lambda x: amd.s_waitcnt(vmcnt=64), "from 0 to 63"),
    ],
)
def test_refusals(use, message):
    assert_refused(use, message, "gfx942", threads=64)
