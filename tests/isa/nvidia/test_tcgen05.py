import itertools

import numpy as np
import pytest
from blackwell_chip import TARGET, finish, run, small, staged
from numerics import assert_refused

import lanewise as lw
from lanewise import nv
from lanewise.isa.nvidia.tcgen05_operands import COPY_SHAPES

SHAPES = {"32x32b": 1, "16x64b": 1, "16x128b": 2, "16x256b": 4, "16x32bx2": 1}  # and the registers of one repeat


def products():
    families = [((lw.f16,), (lw.f16, lw.f32)), ((lw.bf16,), (lw.f32,)), ((lw.f32,), (lw.f32,))]
    families += [((lw.e4m3, lw.e5m2), (lw.f16, lw.f32)), ((lw.i8, lw.u8), (lw.i32,))]
    for inputs, sums in families:
        for atype, btype, dtype in itertools.product(inputs, inputs, sums):
            yield {"atype": atype, "btype": btype, "dtype": dtype}
    scaled = [(lw.e5m2, lw.e8m0, 32), (lw.e2m1, lw.e8m0, 32), (lw.e2m1, lw.e8m0, 16), (lw.e2m1, lw.e4m3, 16)]
    for atype, scale_type, scale_block in scaled:
        yield {"atype": atype, "scale_type": scale_type, "scale_block": scale_block}


@pytest.mark.parametrize("group", [1, 2])
def test_every_variant_assembles(group):
    @lw.kernel
    def variants(x, at: lw.u32, descriptor: lw.u64, flag: lw.bool_):
        done = lw.Barrier(1)
        nv.tcgen05_alloc(lw.shared(lw.u32, ()), 32, cta_group=group)
        nv.tcgen05_relinquish_alloc_permit(cta_group=group)
        for (shape, each), pack, is_long in itertools.product(SHAPES.items(), (False, True), (False, True)):
            options = {"shape": shape, "half_split_offset": 256 if shape == "16x32bx2" else None}
            words = nv.tcgen05_ld(
                at, count=(128 if group == 1 and not pack else 8) // each if is_long else 1, pack=pack, **options
            )
            nv.tcgen05_wait("ld")
            nv.tcgen05_st(at, words, unpack=pack, **options)
            nv.tcgen05_wait("st")
        for shape in COPY_SHAPES:
            nv.tcgen05_cp(at, descriptor, shape=shape, cta_group=group)
        for types, a in itertools.product(products(), (at, descriptor)):
            shape, scales = (128 * group, 64, 256 // types["atype"].bits), (at, at) if "scale_type" in types else None
            nv.tcgen05_mma(at, a, descriptor, flag, shape=shape, cta_group=group, scales=scales, **types)
        for multicast in (None, 3):
            nv.tcgen05_commit(done, multicast, cta_group=group)
        nv.tcgen05_fence("before_thread_sync")
        nv.tcgen05_fence("after_thread_sync")
        nv.tcgen05_dealloc(at, 32, cta_group=group)

    built = variants.configure(2, 32, cluster=2).compile(np.zeros(1), 0, 0, True, target=TARGET)
    assert all(name in built.assembly for name in ("UTCHMMA", "UTCQMMA", "UTCIMMA", "UTCOMMA", "UTCCP", "LDTM", "STTM"))


@pytest.mark.parametrize("shape", SHAPES)
def test_unpacking_gives_each_half_its_own_column(shape):
    options = {"shape": shape, "half_split_offset": 16 if shape == "16x32bx2" else None}

    @lw.kernel
    def spread(x, back, plain):
        with lw.tensor_memory(lw.block, 32) as memory:
            nv.tcgen05_st(memory, x[lw.lane_idx, :16].load(), unpack=True, **options)
            nv.tcgen05_wait("st")
            back[lw.lane_idx, :16] = nv.tcgen05_ld(memory, count=8 // SHAPES[shape], pack=True, **options).view(lw.u16)
            plain[lw.lane_idx, :8] = nv.tcgen05_ld(memory, shape="16x32bx2", count=8, half_split_offset=8)
            nv.tcgen05_wait("ld")

    x = np.arange(512, dtype=np.uint16).reshape(32, 16)
    back, plain = np.zeros_like(x), np.zeros((32, 8), np.uint32)
    run(spread[1, 32], x, back, plain)
    np.testing.assert_array_equal(back, x)
    assert plain[0, :2].tolist() == [0, 1] and (plain[:, 1::2] == plain[:, ::2] + 1).all()


@pytest.mark.parametrize(
    ("dtype", "start", "modifiers", "expected"),
    [
        (lw.f16, 2, {"negate_a": True}, lambda product: 2 - product),
        (lw.f16, 2, {"negate_a": True, "negate_b": True}, lambda product: 2 + product),
        (lw.i8, 2**31 - 1, {"satfinite": True}, lambda product: 2**31 - 1 + np.minimum(product, 0)),
        (lw.i8, 2**31 - 1, {}, lambda product: (2**31 - 1 + product).astype(np.int32)),
    ],
)
def test_a_product_through_a_descriptor_written_out(dtype, start, modifiers, expected):
    k = 32 // dtype.itemsize

    @lw.kernel
    def product(a, c):
        done, stage = lw.Barrier(1), staged(a.tile((128, k)), swizzle=32)
        descriptor = lw.u64(stage.address >> 4) | (256 >> 4) << 32 | 1 << 46 | 6 << 61
        with lw.tensor_memory(lw.block, 32) as memory:
            sums = memory.view(c.dtype)[:, :8]
            lw.block.full(start, c.dtype, sums.layout_for(lw.block)).store(sums)
            nv.tcgen05_fence("before_thread_sync")
            lw.sync_threads()
            nv.tcgen05_fence("after_thread_sync")
            if lw.block.leader:
                nv.tcgen05_mma(sums, descriptor, descriptor, shape=(128, 8, k), atype=dtype, **modifiers)
                nv.tcgen05_commit(done)
            finish(done)
            lw.block.load(sums).store(c)

    a, c = small((128, k), dtype), np.zeros((128, 8), np.float32 if dtype.is_float else np.int32)
    run(product[1, 128], a, c)
    np.testing.assert_array_equal(c, expected(a.astype(np.int64) @ a[:8].astype(np.int64).T))


def mma(a=0, **changes):
    nv.tcgen05_mma(lw.u32(0), a, 0, **{"shape": (128, 64, 16), "atype": lw.f16} | changes)


SCALED = {"atype": lw.e2m1, "shape": (128, 64, 64)}


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x: nv.tcgen05_alloc(x, 32), "shared memory"),
        (lambda x: nv.tcgen05_alloc(lw.shared(lw.u32, ()), 32, cta_group=2), "at least two blocks"),
        (lambda x: nv.tcgen05_dealloc(x, 32), "tensor in tensor memory, or a u32"),
        (lambda x: nv.tcgen05_ld(lw.u32(0), shape="16x256b", count=64), "count must be"),
        (lambda x: nv.tcgen05_ld(lw.u32(0), shape="16x32bx2"), "half_split_offset goes with"),
        (lambda x: nv.tcgen05_st(lw.u32(0), x[:3].load(), shape="16x128b"), "multiple of 8 bytes"),
        (lambda x: nv.tcgen05_st(lw.u32(0), x[:4].load(), shape="16x32bx2", half_split_offset=2), "overlap"),
        (lambda x: nv.tcgen05_cp(lw.u32(0), 0, shape="32x128b"), "shape must be"),
        (lambda x: nv.tcgen05_fence("before"), "when must be"),
        (lambda x: nv.tcgen05_commit(lw.Barrier(1), 3), "at least two blocks"),
        (lambda x: nv.tcgen05_mma(lw.u32(0), 0, 0, shape=(128, 8, 8), atype=lw.f16), "K is 16"),
    ],
)
def test_an_illegal_use_is_refused(use, message):
    assert_refused(use, message, TARGET)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: mma(shape=(256, 64, 16)), "M must be"),
        (lambda: mma(shape=(256, 24, 16), cta_group=2), "multiple of 16"),
        (lambda: mma(shape=(128, 40, 32), atype=lw.i8), "multiple of 16"),
        (lambda: mma(shape=(128, 8, 32), atype=lw.e4m3, trans_b=True), "multiple of 16"),
        (lambda: mma(btype=lw.bf16), "btype must be"),
        (lambda: mma(atype=lw.bf16, dtype=lw.f16), "dtype must be"),
        (lambda: mma(shape=(128, 8, 8), atype=lw.f32, trans_a=True), "only 8- and 16-bit"),
        (lambda: mma(lw.u32(0), trans_a=True), "needs a in shared memory"),
        (lambda: mma(**SCALED), "needs scales"),
        (lambda: mma(scales=(lw.u32(0),) * 2), "f16 has no e8m0 scale"),
        (lambda: mma(**SCALED, scales=(lw.u32(0),) * 2, scale_ids=(1, 0)), "one of 0, 2"),
    ],
)
def test_an_illegal_product_is_refused(use, message):
    @lw.kernel
    def refused():
        use()

    with pytest.raises(lw.CompileError, match=message):
        refused.configure(2, 32, cluster=2).compile(target=TARGET)


def test_a_kernel_cannot_mix_single_blocks_and_pairs():
    @lw.kernel
    def mixed():
        with lw.tensor_memory(lw.block, 32, pair=True):
            nv.tcgen05_commit(lw.Barrier(1))

    with pytest.raises(lw.CompileError, match="cta_group"):
        run(mixed.configure(2, 32, cluster=2))
