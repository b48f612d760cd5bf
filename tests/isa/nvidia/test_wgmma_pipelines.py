"""Whole main loops at lane level: their results, and the machine code that they become."""

import re

import ml_dtypes
import numpy as np
import pytest
from numerics import needs_disassembler

import lanewise as lw
from lanewise import nv

STAGES = 3


def descriptor(tile):
    """K-major with a 128-byte swizzle."""
    return lw.u64((tile.address & 0x3FFFF) >> 4) | 1 << 16 | (1024 >> 4) << 32 | 1 << 62


@lw.device
def wait(barrier, parity):
    while not nv.mbarrier_try_wait(barrier, parity):
        pass


@lw.device
def make_ring(reading_warps):
    full, empty = lw.shared(lw.u64, STAGES), lw.shared(lw.u64, STAGES)
    if lw.thread_idx.x == 0:
        for stage in lw.unroll(STAGES):
            nv.mbarrier_init(full.at(stage), 1)
            nv.mbarrier_init(empty.at(stage), reading_warps)
        nv.fence_proxy_async()
    lw.sync_threads()
    return full, empty


@lw.device
def release(barrier):
    lw.sync_warp()
    if lw.lane_idx == 0:
        nv.mbarrier_arrive(barrier)


def store_accumulator(values, c, first_row):
    row, column = first_row + 16 * (lw.warp_idx % 4) + lw.lane_idx // 4, 2 * (lw.lane_idx % 4)
    for i in range(0, len(values), 2):
        start = column + 2 * (i - i % 4)
        c[row + 8 * (i // 2 % 2), start : start + 2] = values[i : i + 2]


def gemm(a, b, c):
    """c = a @ b.T in tiles of 128 x 256. One thread loads; two warpgroups take 64 rows each."""
    a_stage, b_stage = lw.shared(a.dtype, (STAGES, 2, 64, 64)), lw.shared(b.dtype, (STAGES, 256, 64))
    full, empty = make_ring(8)
    steps, group = lw.cdiv(a.shape[1], 64), lw.shuffle(lw.warp_idx // 4, 0)
    if group == 2:
        if lw.thread_idx.x == 256:
            for k in range(steps):
                s = k % STAGES
                wait(empty.at(s), (k // STAGES + 1) % 2)
                nv.mbarrier_arrive(full.at(s), expect_tx=a_stage[0].nbytes + b_stage[0].nbytes)
                nv.cp_async_bulk_tensor(a_stage[s], (a, 64 * k, 128 * lw.block_idx.x), full.at(s))
                nv.cp_async_bulk_tensor(b_stage[s], (b, 64 * k, 0), full.at(s))
    else:
        d = lw.local(lw.f32, 128)
        for k in range(steps):
            s = k % STAGES
            wait(full.at(s), k // STAGES % 2)
            left, right = descriptor(a_stage[s, group]), descriptor(b_stage[s])
            nv.wgmma_fence()
            for j in lw.unroll(4):
                nv.wgmma_mma_async(d, left + 2 * j, right + 2 * j, j > 0 or k > 0, shape=(64, 256, 16), atype=a.dtype)
            nv.wgmma_commit_group()
            nv.wgmma_wait_group(1)
            if k > 0:
                release(empty.at((k - 1) % STAGES))
        nv.wgmma_wait_group(0)
        store_accumulator(d.load(), c, 128 * lw.block_idx.x + 64 * group)


def gemm_case(**options):
    a, b = (x.astype(ml_dtypes.bfloat16) for x in np.random.default_rng(0).standard_normal((2, 256, 256)))
    maps = lw.TensorMap(a, (128, 64), swizzle=128), lw.TensorMap(b, (256, 64), swizzle=128)
    return lw.kernel(**options)(gemm)[2, 288], (*maps, np.zeros((256, 256), np.float32)), (a, b)


def attention(q, k, v, out, AS_VECTOR: lw.Const):
    """out = relu(q @ k.T) @ v for 64 queries. Each step's scores are made while the last step's product with v runs."""
    q_tile, kv_stage = lw.shared(lw.f16, (64, 64)), lw.shared(lw.f16, (STAGES, 2, 128, 64))
    full, empty = make_ring(4)
    steps = lw.cdiv(k.shape[0], 128)
    if lw.shuffle(lw.warp_idx // 4, 0) == 1:
        if lw.thread_idx.x == 128:
            for j in range(steps):
                s = j % STAGES
                wait(empty.at(s), (j // STAGES + 1) % 2)
                nv.mbarrier_arrive(full.at(s), expect_tx=kv_stage[0].nbytes + (q_tile.nbytes if j == 0 else 0))
                if j == 0:
                    nv.cp_async_bulk_tensor(q_tile, (q, 0, 0), full.at(s))
                nv.cp_async_bulk_tensor(kv_stage[s, 0], (k, 0, 128 * j), full.at(s))
                nv.cp_async_bulk_tensor(kv_stage[s, 1], (v, 0, 128 * j), full.at(s))
        return
    scores, total, p = lw.local(lw.f32, 64), lw.local(lw.f32, 32), lw.local(lw.f16, 64)

    def start_scores(j):
        wait(full.at(j % STAGES), j // STAGES % 2)
        left, right = descriptor(q_tile), descriptor(kv_stage[j % STAGES, 0])
        nv.wgmma_fence()
        for i in lw.unroll(4):
            nv.wgmma_mma_async(scores, left + 2 * i, right + 2 * i, i > 0, shape=(64, 128, 16), atype=lw.f16)
        nv.wgmma_commit_group()

    def start_total(j, weights):
        right = descriptor(kv_stage[j % STAGES, 1])
        if not AS_VECTOR:
            p.store(weights)
        nv.wgmma_fence()
        for i in lw.unroll(8):
            left = (weights if AS_VECTOR else p)[8 * i : 8 * i + 8]
            nv.wgmma_mma_async(total, left, right + 128 * i, shape=(64, 64, 16), atype=lw.f16, trans_b=True)
        nv.wgmma_commit_group()

    total.store(0)
    start_scores(0)
    nv.wgmma_wait_group(0)
    weights = lw.f16(lw.maximum(scores.load(), 0))
    for j in range(1, steps):
        start_scores(j)
        start_total(j - 1, weights)
        nv.wgmma_wait_group(1)
        positive = lw.maximum(scores.load(), 0)
        nv.wgmma_wait_group(0)
        release(empty.at((j - 1) % STAGES))
        weights = lw.f16(positive)
    start_total(steps - 1, weights)
    nv.wgmma_wait_group(0)
    store_accumulator(total.load(), out, 0)


def attention_case(as_vector, **options):
    rng = np.random.default_rng(1)
    q, k, v = (rng.integers(-2, 3, (rows, 64)).astype(np.float16) for rows in (64, 600, 600))
    maps = [lw.TensorMap(x, (rows, 64), swizzle=128) for x, rows in ((q, 64), (k, 128), (v, 128))]
    return lw.kernel(**options)(attention)[1, 160], (*maps, np.zeros((64, 64), np.float32), as_vector), (q, k, v)


def test_pipelined_product(machine, recorded):
    launch, arguments, (a, b) = gemm_case()
    machine.run(launch, *arguments)
    np.testing.assert_allclose(arguments[2], a.astype(np.float64) @ b.astype(np.float64).T, atol=2e-4, rtol=0)
    recorded(arguments[2], atol=2e-4)


@pytest.mark.parametrize("as_vector", [False, True], ids=["local", "vector"])
def test_two_accumulators_in_flight(machine, recorded, as_vector):
    launch, arguments, operands = attention_case(as_vector)
    machine.run(launch, *arguments)
    q, k, v = (x.astype(np.float64) for x in operands)
    np.testing.assert_array_equal(arguments[3], np.maximum(q @ k.T, 0) @ v)
    recorded(arguments[3])


def tensor_core_steps(launch, arguments):
    """A letter for each fence (f) and product (m), and each wait's number, in the order of the machine code."""
    built = launch.compile(*arguments)
    assert (built.spill_bytes, built.local_bytes) == (0, 0) and "CALL" not in built.assembly
    steps = re.findall(r"WARPGROUP\.(ARRIVE)|(HGMMA\.64x[1-9]\d+x)|WARPGROUP\.DEPBAR\.LE gsb0, 0x(\d)", built.assembly)
    return "".join("f" * bool(fence) + "m" * bool(product) + pending for fence, product, pending in steps)


@needs_disassembler
@pytest.mark.parametrize("wait_limit", [0, 2])
def test_product_is_not_serialised(wait_limit):
    launch, arguments, _ = gemm_case(wait_limit=wait_limit)
    assert re.fullmatch("(fmmmm1)+0", tensor_core_steps(launch, arguments))


@needs_disassembler
@pytest.mark.parametrize(("as_vector", "wait_limit"), [(False, 0), (True, 0), (False, 2)])
def test_two_accumulators_are_not_serialised(as_vector, wait_limit):
    launch, arguments, _ = attention_case(as_vector, wait_limit=wait_limit)
    assert re.fullmatch("fm{4}0(fm{4}fm{8}10)+fm{8}0", tensor_core_steps(launch, arguments))
