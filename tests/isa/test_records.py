"""Every variant of every record goes through the real assembler, on each target that it claims."""

import itertools
from itertools import product

import numpy as np
import pytest
from machines import aligned
from numerics import TARGETS, assert_refused

import lanewise as lw
from lanewise import amd, nv
from lanewise.ir.targets import find_target
from lanewise.isa.nvidia import bulk_copy, tcgen05, tensor_copy, tensor_map, wgmma
from lanewise.isa.record import Instruction

WORDS = (lw.i32, lw.u32, lw.i64, lw.u64, lw.f32, lw.f64)
ORDERS = ("relaxed", "acquire", "release", "acq_rel")
SCOPES = ("cta", "cluster", "gpu", "sys")
PRIORITIES = ("evict_normal", "evict_unchanged", "evict_first", "evict_last")
FLAGS = (False, True)


def variant(instruction, *operands, **modifiers):
    return instruction, operands, modifiers


def run_of(place, dtype, count):
    return place.view(dtype).at(slice(count) if count > 1 else 0)


def repeated(value, count):
    return lw.vector([value] * count) if count > 1 else value


def atomic_variants(places, n):
    for place in places:
        for dtype, op in product(WORDS, ["add", "min", "max", "and", "or", "xor", "inc", "dec", "exch", "cas"]):
            if dtype is lw.u32 or op in ("add", "exch") or (dtype.is_integer and op not in ("inc", "dec")):
                yield variant(nv.atom, run_of(place, dtype, 1), dtype(n), op=op, compare=1 if op == "cas" else None)
                if op not in ("exch", "cas") and place.space != "cluster":
                    yield variant(nv.red, run_of(place, dtype, 1), dtype(n), op=op)
        for dtype in (lw.f16, lw.bf16):
            yield variant(nv.atom, run_of(place, dtype, 1), 1.0, op="add")
        for dtype, count in product((lw.f16, lw.bf16, lw.f32), (1, 2, 4, 8)):
            if count * dtype.itemsize <= (16 if place.space == "global" else 4):
                yield variant(nv.red, run_of(place, dtype, count), repeated(dtype(n), count), op="add")
        for (order, scope), dtype in zip(product(ORDERS, SCOPES), itertools.cycle(WORDS[:4])):
            cell, modifiers = run_of(place, dtype, 1), {"order": order, "scope": scope}
            yield variant(nv.atom, cell, 1, op="min" if dtype.bits == 32 else "exch", **modifiers)
            if order in ("relaxed", "acquire"):
                yield variant(nv.ld, cell, **modifiers)
            if order in ("relaxed", "release"):
                yield variant(nv.st, cell, 1, **modifiers)
                yield variant(nv.red, run_of(place, lw.u32, 1), 1, op="add", **modifiers)


def transfer_variants(places, n):
    x = places[0]
    for place, dtype, nbytes in product(places, (lw.i8, lw.bf16, lw.f32, lw.f64), (2, 4, 8, 16)):
        if nbytes >= dtype.itemsize:
            count, order = nbytes // dtype.itemsize, "weak" if nbytes == 8 else "relaxed"
            yield variant(nv.ld, run_of(place, dtype, count), order=order)
            yield variant(nv.st, run_of(place, dtype, count), repeated(dtype(n), count), order=order)
    hints = itertools.cycle(product((None, *PRIORITIES), (None, 64, 128, 256)))
    for cache in (None, "ca", "cg", "cs", "lu", "cv", "no_allocate", *PRIORITIES):
        for nc, (hint, size) in zip(FLAGS[: 1 if cache in ("lu", "cv") else 2], hints, strict=False):
            yield variant(nv.ld, x[0:2], nc=nc, cache=cache)
            yield variant(nv.ld, x[0:2], nc=nc, cache=cache, cache_hint=hint, prefetch=size)
    for cache, hint in product((None, "wb", "cg", "cs", "wt", "no_allocate", *PRIORITIES), (None, "evict_last")):
        yield variant(nv.st, x[0:2], 1, cache=cache, cache_hint=hint)
    yield variant(nv.ld, x.at(0), order="acquire", cache="evict_last", cache_hint="evict_first", prefetch=64)
    yield variant(nv.st, x.at(0), 1, order="release", cache="no_allocate", cache_hint="evict_first")
    yield variant(nv.prefetch, x, level="L1")
    yield from (variant(nv.prefetch, x, cache_hint=hint) for hint in (None, "evict_last", "evict_normal"))
    for size, cache in [(4, "ca"), (8, "ca"), (16, "ca"), (16, "cg")]:
        for count, (hint, ahead) in zip((None, 0, size, n), hints, strict=False):
            yield variant(nv.cp_async, places[1], x, size, count, cache=cache, cache_hint=hint, prefetch=ahead)
    yield from (variant(nv.cp_async_wait_group, pending) for pending in (0, 63))
    yield from (variant(nv.cp_async_commit_group), variant(nv.cp_async_wait_all))


def mbarrier_variants(places, n):
    own, state = places[1], lw.u64(n)
    yield from (variant(nv.mbarrier_init, own, count) for count in (1, 2**20 - 1, n))
    for barrier, scope in product(places[1:], ("cta", "cluster")):
        for arrive, order in product((nv.mbarrier_arrive, nv.mbarrier_arrive_drop), ("release", "relaxed")):
            for count, tx in [(None, None), (1, None), (2, None), (n, None), (None, 0), (None, n)]:
                yield variant(arrive, barrier, count, expect_tx=tx, order=order, scope=scope)
        for count_bytes, tx in product((nv.mbarrier_expect_tx, nv.mbarrier_complete_tx), (0, 2**20 - 1, n)):
            yield variant(count_bytes, barrier, tx, scope=scope)
    for arrive, count in product((nv.mbarrier_arrive, nv.mbarrier_arrive_drop), (None, 2, n)):
        yield variant(arrive, own, count, no_complete=True)
    for wait, order, scope in product((nv.mbarrier_test_wait, nv.mbarrier_try_wait), ORDERS[:2], SCOPES[:2]):
        for phase in ({"parity": 1}, {"parity": n}, {"state": state}):
            yield variant(wait, own, order=order, scope=scope, **phase)
    yield from (variant(nv.mbarrier_try_wait, own, 0, suspend_ns=limit) for limit in (100, n))
    yield from (variant(nv.cp_async_mbarrier_arrive, own, noinc=noinc) for noinc in FLAGS)
    yield from (variant(nv.mbarrier_pending_count, state), variant(nv.mbarrier_inval, own))
    yield variant(nv.mapa, own, n)
    for remote, dtype in product(places[2:], WORDS):
        for value in (dtype(n), dtype(7), lw.vector([n, 1], dtype), lw.vector([n] * (128 // dtype.bits), dtype)):
            yield variant(nv.st_async, remote.view(dtype), value, remote)
        narrow = ["min", "max", "and", "or", "xor"] * (dtype.bits == 32) + ["inc", "dec"] * (dtype is lw.u32)
        for op in ["add", *narrow] * dtype.is_integer:
            yield variant(nv.red_async, remote.view(dtype), dtype(n), remote, op=op)


def ordering_variants(places, n):
    yield from (variant(nv.bar_sync, *operands) for operands in [(), (15, 32), (n, n)])
    yield from (variant(nv.bar_arrive, *operands) for operands in [(1, 1024), (n, n)])
    for members in (0xFFFFFFFF, 3, n):
        yield from (variant(nv.bar_warp_sync, members), variant(nv.elect_sync, members))
    yield from (variant(nv.shfl_sync, lw.f32(n), n, mode=m, members=n) for m in ["idx", "up", "down", "bfly"])
    yield from (variant(nv.vote_sync, flag, mode=m) for m in ["ballot", "any", "all"] for flag in (n, True))
    yield from (variant(nv.match_sync, dtype(n), mode=m) for m in ["any", "all"] for dtype in WORDS)
    for op, dtype in product(["add", "min", "max", "and", "or", "xor"], WORDS[:2]):
        yield variant(nv.redux_sync, dtype(n), op=op)
    yield from (variant(nv.fence, order=order, scope=s) for order in ("sc", *ORDERS[1:]) for s in SCOPES)
    yield from (variant(nv.fence_proxy_async, space) for space in (None, "shared", "global"))
    for order, together in product(("release", "relaxed"), FLAGS):
        yield variant(nv.barrier_cluster_arrive, order=order, aligned=together)
        yield variant(nv.barrier_cluster_wait, aligned=together)
    yield from map(variant, (nv.fence_mbarrier_init, nv.griddepcontrol_wait, nv.griddepcontrol_launch_dependents))
    yield from map(variant, (nv.schedule_barrier, nv.clock64, nv.globaltimer))
    yield from (variant(nv.nanosleep, 100), variant(nv.nanosleep, n))
    yield from (variant(nv.pin, dtype(x)) for dtype in WORDS for x in (n, 1))
    yield from (variant(nv.setmaxnreg, 64, action="dec"), variant(nv.setmaxnreg, 128, action="inc"))


def arithmetic_variants(places, n):
    x, signed = lw.f32(n), n.view(lw.i32)
    for dtype, round, relu, clamps in product((lw.f16, lw.bf16), ("nearest", "zero"), FLAGS, FLAGS):
        yield variant(nv.cvt_x2, x, 1.5, dtype=dtype, round=round, relu=relu, satfinite=clamps)
    yield from (variant(nv.cvt_x2, x, x, dtype=t, relu=relu) for t in (lw.e4m3, lw.e5m2) for relu in FLAGS)
    yield from (variant(nv.cvt_tf32, x, round=round) for round in ("away", "nearest", "zero"))
    for other in (n, signed, 0x3C003C00, lw.u32(1)):
        yield from (variant(nv.fma_x2, n, other, n, dtype=t, relu=relu) for t in (lw.f16, lw.bf16) for relu in FLAGS)
        yield from (variant(nv.cvt_pack, signed, 3, other, dtype=dtype) for dtype in (lw.u8, lw.i8))
        for a in (n, signed):
            yield from (variant(nv.dp2a, a, other, 0, half=half) for half in ("lo", "hi"))
            yield variant(nv.dp4a, a, other, other)
        yield from (variant(nv.prmt, n, other, other), variant(nv.lop3, other, n, -1, 0xE8))
    yield from (variant(nv.cvt_pack, signed, 3, dtype=dtype) for dtype in (lw.u16, lw.i16))
    yield from (variant(extreme, a, 5, a + 1) for extreme in (nv.max3, nv.min3) for a in (n, signed))


def matrix_variants(places, n):
    def filled(dtype, count):
        return lw.vector([n] * (count * dtype.bits // 32)).view(dtype)

    for count, trans in product((1, 2, 4), FLAGS):
        yield variant(nv.ldmatrix, places[1], count, trans=trans)
        yield variant(nv.stmatrix, places[1], filled(lw.u32, count), trans=trans)
    for types, sums, shapes in [
        ([lw.f16], [lw.f16, lw.f32], [(16, 8, 8), (16, 8, 16)]),
        ([lw.bf16], [lw.f32], [(16, 8, 8), (16, 8, 16)]),
        ([lw.f32], [lw.f32], [(16, 8, 4), (16, 8, 8)]),
        ([lw.i8, lw.u8], [lw.i32], [(8, 8, 16), (16, 8, 16), (16, 8, 32)]),
        ([lw.e4m3, lw.e5m2], [lw.f16, lw.f32], [(16, 8, 16), (16, 8, 32)]),
    ]:
        for atype, btype, dtype, (m, w, k) in product(types, types, sums, shapes):
            operands = filled(atype, m * k // 32), filled(btype, k * w // 32), filled(dtype, m * w // 32)
            for clamps in FLAGS[: 1 + dtype.is_integer]:
                yield variant(nv.mma_sync, *operands, shape=(m, w, k), atype=atype, btype=btype, satfinite=clamps)


FAMILIES = (
    atomic_variants,
    transfer_variants,
    mbarrier_variants,
    ordering_variants,
    arithmetic_variants,
    matrix_variants,
)


@pytest.mark.parametrize("target", TARGETS)
def test_every_variant_assembles(target):
    chip, issued, lacking = find_target(target), set(), []
    ours = set(nv.__all__) - {*bulk_copy.__all__, *tensor_copy.__all__, *wgmma.__all__, *tcgen05.__all__, "tcgen05_mma"}
    ours -= {*tensor_map.__all__}

    def issue_all(x, y):
        n, stage = lw.u32(x[0]), lw.shared(lw.u64, 2)
        places = [x, stage] + ([nv.mapa(stage, 1)] if chip.max_cluster > 1 else [])
        for i, (instruction, operands, modifiers) in enumerate(v for family in FAMILIES for v in family(places, n)):
            try:
                result = instruction(*operands, **modifiers)
            except lw.CompileError as error:
                assert "but the kernel is being compiled for" in error.message
                lacking.append(instruction.__name__)
                continue
            issued.add(instruction.__name__)
            if isinstance(result, lw.Value) and instruction.describe(*operands, **modifiers).pure:
                y[i] = result.view(lw.u32)  # or it would be dropped
        for function in (lw.exp2, lw.log2, lw.sin, lw.cos, lw.tanh, lw.sqrt, lw.rsqrt):
            x[1] = lw.divide(1, function(lw.f32(x[1]), fast=True), fast=True)

    @lw.kernel(max_registers=128)
    def everything(x, y):
        issue_all(x, y)

    launch = everything.configure(2, 128, cluster=min(chip.max_cluster, 2))
    assert launch.compile(np.zeros(4, np.uint64), np.zeros(4, np.uint32), target=target).binary.startswith(b"\x7fELF")
    assert issued == {name for name in ours if chip.matches(getattr(nv, name).targets)}
    assert not lacking or target != "sm_90a"


def barrier():
    return lw.shared(lw.u64, 1)


def remote(dtype):
    return nv.mapa(lw.shared(dtype, 4), 1)


def words(x, count):
    return lw.vector(x[0:count]).view(lw.u32)


@pytest.mark.parametrize(
    ("use", "message", "target"),
    [
        (lambda x: nv.cp_async_commit_group(), "needs sm_80 or later", "sm_75"),
        (lambda x: nv.mapa(lw.shared(lw.f32, 1), 0), "needs sm_90 or later", "sm_89"),
        (lambda x: nv.mbarrier_arrive(barrier(), expect_tx=4), "this form needs sm_90", "sm_80"),
        (lambda x: nv.mbarrier_arrive(barrier(), 2), "this form needs sm_90", "sm_89"),
        (lambda x: lw.atomic_add(x.view(lw.bf16), 0, 1), "this form needs sm_90", "sm_86"),
        (lambda x: nv.fence(scope="cluster"), "this form needs sm_90", "sm_80"),
        (lambda x: nv.red(x[0:4], 1.0, op="add"), "this form needs sm_90", "sm_89"),
        (lambda x: nv.ld(x[0:4], cache_hint="evict_first"), "this form needs sm_80", "sm_75"),
        (lambda x: nv.stmatrix(lw.shared(lw.f16, 8), words(x, 1)), "needs sm_90", "sm_89"),
        (lambda x: nv.mma_sync(words(x, 4), words(x, 2), 0, shape=(16, 8, 16), atype=lw.f16), "sm_80", "sm_75"),
        (lambda x: nv.cvt_x2(x[0], x[1], dtype=lw.e4m3), "this form needs sm_89", "sm_86"),
    ],
)
def test_a_target_that_lacks_it_is_refused(use, message, target):
    assert_refused(use, message, target)


F16 = {"shape": (16, 8, 16), "atype": lw.f16}


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: nv.bar_sync(16, 32), "barrier must be from 0 to 15"),
        (lambda x: nv.bar_sync(np.int64(16), 32), "barrier must be from 0 to 15"),
        (lambda x: nv.bar_sync(lw.u32(16), 32), "barrier must be from 0 to 15"),
        (lambda x: nv.bar_sync(1, lw.i32(48)), "multiple of 32"),
        (lambda x: nv.bar_sync(1), "needs a count"),
        (lambda x: nv.bar_arrive(1), "missing 1 required"),
        (lambda x: nv.bar_arrive(1.0, 32), "barrier must be of type u32"),
        (lambda x: nv.barrier_cluster_wait(aligned=x[0] > 0), "aligned must be known while compiling"),
        (lambda x: nv.fence_proxy_async("local"), "space must be"),
        (lambda x: nv.cp_async(x, x, 16), "dst must be a tensor in shared memory"),
        (lambda x: nv.cp_async(lw.shared(lw.f32, 4), x[0], 4), "src must be a tensor"),
        (lambda x: nv.cp_async(lw.shared(lw.f32, 4), x[::2], 16), "adjacent elements"),
        (lambda x: nv.cp_async(lw.shared(lw.f32, 4), x, 12), "size must be"),
        (lambda x: nv.cp_async(lw.shared(lw.f32, 4), x, 8, lw.u32(9)), "src_size must be from 0 to 8"),
        (lambda x: nv.cp_async(lw.shared(lw.f32, 4), x, 8, cache="cg"), "copies 16 bytes"),
        (lambda x: nv.cp_async(lw.shared(lw.f32, 4), x, 8, prefetch=32), "prefetch must be"),
        (lambda x: nv.cp_async(lw.shared(lw.f32, 8)[2:], x, 16), "align"),
        (lambda x: nv.cp_async_wait_group(lw.thread_idx.x), "compile-time integer"),
        (lambda x: nv.cp_async_mbarrier_arrive(remote(lw.u64)), "in shared memory"),
        (lambda x: nv.mbarrier_init(barrier(), 0), "count must be"),
        (lambda x: nv.mbarrier_init(barrier(), lw.u32(2**20)), "count must be"),
        (lambda x: nv.mbarrier_init(lw.shared(lw.u32, 4)[1:], 1), "align"),
        (lambda x: nv.mbarrier_arrive(barrier(), 2, expect_tx=16), "takes no count"),
        (lambda x: nv.mbarrier_arrive(barrier(), order="acquire"), "order must be"),
        (lambda x: nv.mbarrier_arrive(remote(lw.u64), no_complete=True), "own barrier"),
        (lambda x: nv.mbarrier_try_wait(remote(lw.u64), 0), "in shared memory"),
        (lambda x: nv.mbarrier_try_wait(barrier(), 2), "parity must be"),
        (lambda x: nv.mbarrier_test_wait(barrier()), "either a parity or state"),
        (lambda x: nv.mbarrier_test_wait(barrier(), state=0), "what an arrival returned"),
        (lambda x: nv.mbarrier_test_wait(barrier(), nv.mbarrier_arrive(barrier())), "write state="),
        (lambda x: nv.st_async(lw.shared(lw.f32, 4), lw.vector(x[0:3]), barrier()), "4, 8 or 16 bytes"),
        (lambda x: nv.st_async(lw.shared(lw.i32, 4), x[0], barrier()), "not the type of"),
        (lambda x: nv.red_async(remote(lw.f32), 1, remote(lw.u64), op="add"), "the type of dst"),
        (lambda x: nv.red_async(remote(lw.u64), 1, remote(lw.u64), op="max"), "the type of dst"),
        (lambda x: nv.red_async(lw.shared(lw.u32, 1), 1, barrier(), op="add"), "in cluster memory"),
        (lambda x: nv.shfl_sync(lw.f64(x[0]), 0), "must be i32, u32 or f32"),
        (lambda x: nv.match_sync(lw.f16(x[0])), "32- or 64-bit"),
        (lambda x: nv.redux_sync(x[0], op="add"), "i32 or u32"),
        (lambda x: nv.ld(x.at(0), order="release"), "order must be"),
        (lambda x: nv.ld(x), "known while compiling"),
        (lambda x: nv.ld(x[4 * lw.thread_idx.x + 2 : 4 * lw.thread_idx.x + 6]), "it starts 8 past"),
        (lambda x: nv.st(x.view(lw.f16)[0:4], 0), "a vector of 4 f16"),
        (lambda x: nv.ld(x[0:3]), "2, 4, 8 or 16 bytes"),
        (lambda x: nv.ld(lw.shared(lw.f32, (2, 2))), "one run"),
        (lambda x: nv.ld(lw.shared(lw.f32, 4), nc=True), "only global memory"),
        (lambda x: nv.ld(x[0:4], nc=True, order="acquire"), "do not go with"),
        (lambda x: nv.ld(x[0:4], nc=True, cache="cv"), "does not go with nc"),
        (lambda x: nv.st(x[0:4], lw.vector(x[0:2])), "a vector of 4"),
        (lambda x: nv.st(x[0:4], 0, cache="lu"), "cache must be"),
        (lambda x: nv.prefetch(x, level="L1", cache_hint="evict_last"), "cache_hint must be"),
        (lambda x: nv.atom(x.at(0), 1, op="add", compare=0), "goes with"),
        (lambda x: nv.atom(x.at(0), 1, op="min"), "the cell's type"),
        (lambda x: nv.red(x.at(0), 1, op="exch"), "op must be"),
        (lambda x: nv.red(x.view(lw.i32)[0:2], 1, op="add"), "several at once"),
        (lambda x: nv.red(lw.shared(lw.f32, 4), 1, op="add"), "must be in global memory"),
        (lambda x: nv.ldmatrix(lw.shared(lw.f16, 8), 3), "count must be"),
        (lambda x: nv.ldmatrix(x), "in shared memory"),
        (lambda x: nv.ldmatrix(lw.shared(lw.f16, 16)[4:]), "align"),
        (lambda x: nv.ldmatrix(lw.shared(lw.f16, (8, 8)).T), "adjacent elements"),
        (lambda x: nv.stmatrix(lw.shared(lw.f16, 8), words(x, 3)), "1, 2 or 4 registers"),
        (lambda x: nv.mma_sync(words(x, 2), words(x, 2), 0, **F16), "a must be 8 f16 or 4 u32"),
        (lambda x: nv.mma_sync(words(x, 4), words(x, 2).view(lw.bf16), 0, **F16), "b must be 4 f16 or 2 u32"),
        (lambda x: nv.mma_sync(words(x, 4), words(x, 2), words(x, 4), **F16), "the type of c"),
        (lambda x: nv.mma_sync(words(x, 4), words(x, 2), lw.vector(x[0:2]), **F16), "a vector of 4"),
        (lambda x: nv.mma_sync(words(x, 4), words(x, 2), 0, **F16, btype=lw.bf16), "btype must be"),
        (lambda x: nv.mma_sync(words(x, 4), words(x, 2), 0, **F16, satfinite=True), "satfinite must be"),
        (lambda x: nv.mma_sync(words(x, 4), words(x, 2), 0, shape=(16, 8, 32), atype=lw.f16), "shape must be one of"),
        (lambda x: nv.cvt_x2(x[0], x[1], dtype=lw.e4m3, satfinite=False), "satfinite must be"),
        (lambda x: nv.cvt_x2(x[0], x[1], dtype=lw.e5m2, round="zero"), "round must be"),
        (lambda x: nv.cvt_x2(lw.vector(x[0:2]), lw.vector(x[0:4]), dtype=lw.f16), "do not combine"),
        (lambda x: nv.cvt_pack(x[0], x[1], dtype=lw.u8), "high must be of type i32"),
        (lambda x: nv.cvt_pack(1, 2, 3, dtype=lw.u16), "no room"),
        (lambda x: nv.dp4a(x[0], 1, 0), "a must be i32 or u32"),
        (lambda x: nv.prmt(2**32, 0, 0), "a must be from"),
        (lambda x: nv.lop3(1, 2, 3, lw.thread_idx.x), "compile-time integer"),
        (lambda x: nv.max3(x[0], x[1], x[2]), "the operands' type"),
        (lambda x: nv.max3(lw.i32(x[0]), lw.u32(x[1]), 0), "b must be i32 too"),
        (lambda x: nv.pin(x), "run-time scalar or vector"),
    ],
)
def test_an_illegal_use_is_refused(use, message):
    assert_refused(use, message, cluster=2)


def test_st_async_needs_a_cluster():
    assert_refused(lambda x: nv.st_async(lw.shared(lw.f32, 1), x[0], barrier()), "at least two blocks")


@pytest.mark.parametrize("vendor", [nv, amd])
def test_a_vendors_module_shows_its_instructions_and_nothing_else(vendor):
    assert sorted(name for name in vars(vendor) if not name.startswith("_")) == sorted(vendor.__all__)
    assert all(isinstance(getattr(vendor, name), Instruction) for name in vendor.__all__)


def test_a_barrier_object_serves_as_any_barrier_operand(machine):
    @lw.kernel
    def load(x, y):
        stage, full = lw.shared(x.dtype, 64, align=16), lw.Barrier(1 + 32, 2)[1]
        lw.sync_threads()
        if lw.thread_idx.x == 0:
            nv.mbarrier_arrive(full, expect_tx=128)
            nv.cp_async_bulk(stage, x, 128, full)
        nv.cp_async(stage.at(32 + lw.thread_idx.x), x.at(32 + lw.thread_idx.x), 4)
        nv.cp_async_mbarrier_arrive(full, noinc=True)
        while not nv.mbarrier_try_wait(full, 0):
            pass
        y[lw.thread_idx.x] = stage[31 - lw.thread_idx.x] + stage[63 - lw.thread_idx.x]

    x, y = aligned(np.arange(64, dtype=np.int32)), np.zeros(32, np.int32)
    machine.run(load[1, 32], x, y)
    np.testing.assert_array_equal(y, (x[:32] + x[32:])[::-1])
    assert_refused(lambda x: nv.mbarrier_inval(lw.Barrier(1, 2)), "array of 2 barriers")
