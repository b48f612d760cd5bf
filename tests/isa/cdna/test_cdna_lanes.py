"""Waves of 64: the portable language, and AMD's own moves between lanes."""

import numpy as np
import pytest
from cdna import CDNA, Simulated, instructions, needs_clang
from machines import findings
from numerics import assert_refused

import lanewise as lw
from lanewise import amd, nv
from lanewise.layout import blocked

pytestmark = needs_clang
LANES = range(64)


def moved(target, *moves):
    """What each move gives in the second of two waves, in which each lane starts with its own number."""

    @lw.kernel
    def move_all(y):
        for k, move in enumerate(moves):
            y[k, lw.thread_idx.x] = move(lw.thread_idx.x - 64)

    y = np.zeros((len(moves), 128), np.int64)
    (machine := Simulated(target)).run(move_all[1, 128], y)
    return y[:, 64:].tolist(), machine


def test_shuffles():
    found, machine = moved(
        "gfx942",
        lambda x: lw.shuffle(x, 63 - lw.lane_idx),
        lambda x: lw.shuffle(lw.f64(x), -1, width=16),
        lambda x: lw.shuffle_xor(lw.i8(x), 32),
        lambda x: lw.shuffle_up(x, 40),
        lambda x: lw.shuffle_down(lw.vector([x, x], lw.f16), 3, width=8)[1],
        lambda x: amd.ballot(x % 3 == 0).view(lw.i64) >> 1 & 2**63 - 1,
    )
    assert found == [
        [63 - i for i in LANES],
        [i | 15 for i in LANES],
        [i ^ 32 for i in LANES],
        [i - 40 if i >= 40 else i for i in LANES],
        [i + 3 if i % 8 < 5 else i for i in LANES],
        [sum(1 << i for i in range(0, 64, 3)) >> 1] * 64,
    ]
    assert machine.has("ds_bpermute_b32")


# What the assembler calls each pattern, the arguments for it, and the lane that lane `i` reads.
DPP = {
    "quad_perm:[3,0,0,2]": (("quad_perm", (3, 0, 0, 2)), lambda i: i // 4 * 4 + (3, 0, 0, 2)[i % 4]),
    "row_shl:3": (("row_shl", 3), lambda i: i + 3 if i % 16 < 13 else -7),
    "row_shr:15": (("row_shr", 15), lambda i: i - 15 if i % 16 == 15 else -7),
    "row_ror:5": (("row_ror", 5), lambda i: i - 5 if i % 16 >= 5 else i + 11),
    "row_mirror": (("row_mirror",), lambda i: i // 16 * 16 + 15 - i % 16),
    "row_half_mirror": (("row_half_mirror",), lambda i: i // 8 * 8 + 7 - i % 8),
    "wave_shl:1": (("wave_shl",), lambda i: i + 1 if i < 63 else -7),
    "wave_shr:1": (("wave_shr",), lambda i: i - 1 if i else -7),
    "wave_rol:1": (("wave_rol",), lambda i: (i + 1) % 64),
    "wave_ror:1": (("wave_ror",), lambda i: (i - 1) % 64),
}


def test_dpp():
    moves = [lambda x, a=a: amd.mov_dpp(lw.vector([x, x]), *a, otherwise=-7)[1] for a, _ in DPP.values()]
    found, machine = moved("gfx942", *moves)
    assert found == [list(map(source, LANES)) for _, source in DPP.values()]
    text = "\n".join(instructions(machine.built[0]))
    assert [name for name in DPP if f" {name} row_mask:0xf bank_mask:0xf" not in text] == []


def test_scalar_reads_and_swaps():
    swaps = [lambda x, w=w, k=k: amd.permlane_swap(x, x + 100, width=w)[k] for w in (16, 32) for k in (0, 1)]
    found, machine = moved("gfx950", amd.readfirstlane, lambda x: amd.readlane(lw.f32(x), 64 + 9), *swaps)
    a, b = np.arange(64).reshape(4, 16), np.arange(100, 164).reshape(4, 16)
    rows = [a[0], b[0], a[2], b[2]], [a[1], b[1], a[3], b[3]], [a[0], a[1], b[0], b[1]], [a[2], a[3], b[2], b[3]]
    assert found == [[0] * 64, [9] * 64, *(np.concatenate(parts).tolist() for parts in rows)]
    assert all(map(machine.has, ["v_readfirstlane_b32", "v_readlane_b32", "v_permlane16_swap", "v_permlane32_swap"]))


@pytest.mark.parametrize("target", CDNA)
def test_tiles_reduce_and_change_layout(target):
    @lw.kernel
    def summarise(x, sums, turned, quantised):
        tile = lw.block.load(x.tile((16, 128)))
        tile.sum(axis=0, scratch=lw.shared(lw.f32, 512)).store(sums[0].tile(128))
        quarter = lw.warp.split(16)
        quarter.load(x.tile((1, 128), (quarter.index, 0))).max(axis=1).store(sums[1].tile(1, quarter.index))
        mine = lw.warp.load(x.tile((4, 128), (lw.warp.index, 0)))
        lw.convert_layout(mine, blocked((4, 128), 64, order=(0, 1))).store(turned.tile((4, 128), (lw.warp.index, 0)))
        lw.round_to_bytes(tile, dtype=lw.i8).store(quantised.tile((16, 128)))

    x = np.random.default_rng(0).integers(-99, 99, (16, 128)).astype(np.float32)
    sums, turned, quantised = np.zeros((2, 128), np.float32), np.zeros_like(x), np.zeros(x.shape, np.int8)
    Simulated(target).run(summarise[1, 256], x, sums, turned, quantised)
    assert (sums[0] == x.sum(axis=0)).all() and (sums[1, :16] == x.max(axis=1)).all()
    assert (turned == x).all() and (quantised == x).all()


def test_atomics():
    @lw.kernel
    def update(integers, wide, singles, halves):
        t, counter = lw.thread_idx.x, lw.shared(lw.u32, 1)
        if t == 0:
            counter[0] = 0
        lw.sync_threads()
        lw.atomic_max(wide, 0, lw.atomic_add(counter, 0, 1, scope="cta"))
        lw.atomic_min(integers, 0, t - 5)
        lw.atomic_or(integers, 1, 1 << t % 7, order="release")
        lw.atomic_add(integers, 3, lw.i32(lw.atomic_cas(integers, 2, 0, 9, order="acq_rel", scope="sys") == 0))
        lw.atomic_add(singles, 0, 2.0**-140)
        lw.atomic_exch(singles, 1, 2.5)
        lw.atomic_add(halves, 1, 0.5)

    arrays = [np.zeros(n, dtype) for n, dtype in ((4, np.int32), (1, np.uint64), (2, np.float32), (2, np.float16))]
    (machine := Simulated("gfx942")).run(update[1, 128], *arrays)
    assert [array.tolist() for array in arrays] == [[-5, 127, 9, 1], [127], [2.0**-133, 2.5], [0, 64]]
    expected = "umax_x2", "smin", "or", "cmpswap .* sc0 sc1", "add_f32", "swap"
    assert all(machine.has(f"global_atomic_{name}") for name in expected) and machine.has("ds_add_rtn_u32")


def handover(release):
    @lw.kernel
    def hand_over(data, flag):
        if lw.thread_idx.x == 0 and lw.block_idx.x == 1:
            data[0] = 5
            if release:
                amd.fence(order="release")
            amd.atomic_store(flag.at(0), 1, order="relaxed")
        elif lw.thread_idx.x == 0:
            amd.s_setprio(1)
            while not amd.atomic_load(flag.at(0)):
                amd.s_sleep(2)
            amd.sched_barrier()
            data[1] = data[0]

    return hand_over[2, 64], np.zeros(2, np.int32), np.zeros(1, np.int32)


def test_a_flag_orders_accesses_only_after_a_release():
    launch, data, flag = handover(release=True)
    (machine := Simulated("gfx942")).run(launch, data, flag)
    assert data.tolist() == [5, 5] and all(map(machine.has, ["buffer_wbl2 sc1", "buffer_inv sc1", "s_sleep 2"]))
    assert [found.kind for found in findings(*handover(release=False), target="gfx942", races=True)] == ["race"]


@pytest.mark.parametrize(
    ("target", "step", "kinds"), [("gfx942", 64, []), ("gfx942", 8, ["deadlock"]), ("sm_80", 8, [])]
)
def test_lanes_of_one_wave_cannot_take_turns_at_a_lock(target, step, kinds):
    @lw.kernel
    def count(cells):
        if lw.thread_idx.x % step == 0:
            while lw.atomic_cas(cells, 0, 0, 1, order="acquire"):
                pass
            cells[1] += 1
            lw.atomic_exch(cells, 0, 0, order="release")
        lw.sync_threads()

    found = findings(count[2, 128], cells := np.zeros(2, np.int32), target=target)
    assert [finding.kind for finding in found] == kinds
    assert "while another lane of the wave is in it" in found[0].message if kinds else cells[1] == 256 // step


def test_what_a_wave_must_do_as_one():
    @lw.kernel
    def splits_at_a_barrier(y):
        if lw.lane_idx < 32:
            lw.sync_threads()
        else:
            lw.sync_threads()

    @lw.kernel
    def names_many_lanes(y):
        y[lw.lane_idx] = amd.readlane(lw.lane_idx, lw.lane_idx)

    for kernel, kind in ((splits_at_a_barrier, "deadlock"), (names_many_lanes, "divergence")):
        assert [found.kind for found in findings(kernel[1, 64], np.zeros(64, np.int32), target="gfx942")] == [kind]


@pytest.mark.parametrize(
    ("use", "message", "target"),
    [
        (lambda x: nv.bar_sync(), "needs sm_75 or later, but the kernel is being compiled for gfx942", "gfx942"),
        (lambda x: amd.s_barrier(), "amd.s_barrier: it needs gfx942 or gfx950", "sm_90a"),
        (lambda x: amd.permlane_swap(x[0], x[1], width=32), "needs gfx950", "gfx942"),
        (lambda x: lw.Barrier(1), "but the kernel is being compiled for gfx950", "gfx950"),
        (lambda x: lw.warps(0, 2).sync(), "only the barrier of the whole block", "gfx950"),
        (lambda x: lw.atomic_add(x, 0, 1.0, scope="cluster"), "scope must be", "gfx950"),
        (lambda x: lw.shuffle(x[0], 0, width=48), "width must be", "gfx950"),
        (lambda x: lw.shuffle(x[0], 0.5), "lane must be one integer", "gfx950"),
        (lambda x: amd.mov_dpp(x[0], "row_shr", 16), "from 1 to 15", "gfx950"),
        (lambda x: amd.mov_dpp(x[0], "quad_perm", (0, 1)), "four compile-time integers", "gfx950"),
        (lambda x: amd.ds_bpermute(lw.f64(x[0]), 0), "i32, u32 or f32", "gfx950"),
    ],
)
def test_refusals(use, message, target):
    assert_refused(use, message, target, threads=256)
