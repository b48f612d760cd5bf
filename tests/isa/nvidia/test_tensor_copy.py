import math

import numpy as np
import pytest
from machines import aligned, ran_apart

import lanewise as lw
from lanewise import nv
from lanewise.layout import Swizzle

UNTOUCHED = 0xAB
FIVE_TYPES = (lw.u8, lw.f16, lw.f32, lw.e4m3, lw.e5m2)


@lw.device
def new_barrier():
    barrier = lw.shared(lw.u64, 1)
    if lw.thread_idx.x == 0:
        nv.mbarrier_init(barrier, 1)
        nv.fence_mbarrier_init()
        nv.fence_proxy_async()
    return barrier


@lw.device
def wait(barrier, parity=0):
    """Gives up in the end and says so, so that a wrong count of bytes is a failed test and not a hung GPU."""
    for _ in range(100_000):
        if nv.mbarrier_try_wait(barrier, parity, scope="cluster"):
            return True
    return False


@lw.device
def copy_words(source, destination):
    source, destination = source.view(lw.u32), destination.view(lw.u32)
    for i in range(lw.thread_idx.x, source.shape[0], lw.block_dim.x):
        destination[i] = source[i]


def sync_cluster():
    nv.barrier_cluster_arrive()
    nv.barrier_cluster_wait()


def place(box):
    return (box.map, *reversed(box.start))


def finish_stores():
    nv.cp_async_bulk_commit_group()
    nv.cp_async_bulk_wait_group(0)


def numbered(shape, dtype=np.uint16):
    return np.arange(1, math.prod(shape) + 1).astype(dtype).reshape(shape)


@lw.kernel
def load_box(source, start, offset, image, counted):
    """`image` is shared memory before and after."""
    stage, barrier = lw.shared(lw.u8, 8192, align=1024), new_barrier()
    copy_words(image, stage)
    nv.fence_proxy_async()
    lw.sync_threads()
    if lw.thread_idx.x == 0:
        box = source.at(*(start[axis] for axis in range(source.ndim)))
        nv.mbarrier_arrive(barrier, expect_tx=box.nbytes)
        nv.cp_async_bulk_tensor(stage[offset:], place(box), barrier)
    counted[lw.thread_idx.x] = wait(barrier)
    copy_words(stage, image)


def assert_loads(machine, tensor_map, start, wanted, offset=0):
    """The box lands as `wanted`, and nothing else changes. A failure lists all that the copy wrote."""
    image, counted = np.full(8192, UNTOUCHED, np.uint8), np.zeros(128, bool)
    expected = image.copy()
    expected[offset : offset + wanted.nbytes] = np.ascontiguousarray(wanted).ravel().view(np.uint8)
    machine.run(load_box[1, 128], tensor_map, np.array(start, np.int32), offset, image, counted)
    runs = image.reshape(-1, 16)
    written = {16 * i: run.view(np.uint16).tolist() for i, run in enumerate(runs) if (run != UNTOUCHED).any()}
    is_right = bool(counted.all()) and np.array_equal(image, expected)
    assert is_right, f"the barrier completed: {counted.all()}; the 16-bit words at each byte offset: {written}"
    return image


@lw.kernel
def store_box(destination, start, image, OP: lw.Const = None):
    stage = lw.shared(lw.u8, 8192, align=1024)
    copy_words(image, stage)
    nv.fence_proxy_async()
    lw.sync_threads()
    if lw.thread_idx.x == 0:
        box = place(destination.at(*(start[axis] for axis in range(destination.ndim))))
        if OP:
            nv.cp_reduce_async_bulk_tensor(box, stage, op=OP)
        else:
            nv.cp_async_bulk_tensor(box, stage)
        finish_stores()


def store(machine, tensor_map, start, values, op=None):
    machine.run(store_box[1, 128], tensor_map, np.array(start, np.int32), values.ravel().view(np.uint8), op)


def box_index(tensor_map):
    counts = [lw.cdiv(n, step) for n, step in zip(tensor_map.shape, tensor_map.box_shape, strict=True)]
    return [lw.block_idx.x // math.prod(counts[axis + 1 :]) % n for axis, n in enumerate(counts)]


@lw.device
def relay(source, destination):
    """Each block moves one box, by way of the middle of a larger buffer."""
    index = box_index(source)
    nbytes = source.box(*index).nbytes
    stage, barrier = lw.shared(lw.u8, (3, lw.cdiv(nbytes, 128) * 128)), new_barrier()
    if lw.thread_idx.x == 0:
        nv.mbarrier_arrive(barrier, expect_tx=nbytes)
        nv.cp_async_bulk_tensor(stage[1], place(source.box(*index)), barrier, cache_hint="evict_first")
        wait(barrier)
        nv.cp_async_bulk_tensor(place(destination.box(*index)), stage[1], cache_hint="evict_last")
        finish_stores()


@pytest.mark.parametrize("rank", [1, 2, 3, 4, 5])
def test_round_trip_with_overhang_on_every_axis(machine, recorded, rank):
    @lw.kernel
    def round_trip(x0, y0, x1, y1, x2, y2, x3, y3, x4, y4):
        for source, destination in ((x0, y0), (x1, y1), (x2, y2), (x3, y3), (x4, y4)):
            relay(source, destination)

    shape, box, rng = (3, 5, 3, 7, 48)[-rank:], (2, 3, 2, 4, 32)[-rank:], np.random.default_rng(rank)
    inner, maps, pairs = tuple(map(slice, shape)), [], []
    for dtype in FIVE_TYPES:
        x = rng.integers(1, 256, (*shape[:-1], shape[-1] * dtype.itemsize), np.uint8).view(dtype.numpy)
        y = np.zeros([n + step for n, step in zip(shape, box, strict=True)], dtype.numpy)
        maps += [lw.TensorMap(x, box), lw.TensorMap(y[inner], box)]
        pairs.append((x, y))
    machine.run(round_trip[2**rank, 32], *maps)
    for x, y in pairs:
        wanted = np.zeros_like(y)
        wanted[inner] = x
        np.testing.assert_array_equal(y.view(np.uint8), wanted.view(np.uint8), f"in {x.dtype}")
        recorded(y.view(np.uint8))


def swizzle(rows, span, offset=0):
    """Rows of `span` bytes that start at the byte `offset`, permuted as our layouts say."""
    permute, runs = Swizzle((span // 16).bit_length() - 1, 4, 3), np.ascontiguousarray(rows).reshape(-1, 8)
    result = np.empty_like(runs)
    result[[(permute(offset + 16 * i) - offset) // 16 for i in range(len(runs))]] = runs
    return result


@pytest.mark.parametrize("span", [32, 64, 128])
def test_swizzled_load_stored_plainly_is_our_swizzle(machine, recorded, span):
    @lw.kernel
    def unswizzled(source, destination):
        relay(source, destination)

    x, y = numbered((16, span // 2)), np.zeros((16, span // 2), np.uint16)
    machine.run(unswizzled[1, 32], lw.TensorMap(x, x.shape, swizzle=span), lw.TensorMap(y, y.shape))
    np.testing.assert_array_equal(y.reshape(-1, 8), swizzle(x, span))
    recorded(y)


@pytest.mark.parametrize("span", [32, 64, 128])
def test_swizzled_store(machine, recorded, span):
    x, y = numbered((16, span // 2)), np.zeros((16, span // 2), np.uint16)
    store(machine, lw.TensorMap(y, y.shape, swizzle=span), (0, 0), swizzle(x, span))
    np.testing.assert_array_equal(y, x)
    recorded(y)


def test_swizzle_follows_the_address_and_not_the_box(machine, recorded):
    x = numbered((8, 64))
    recorded(assert_loads(machine, lw.TensorMap(x, (8, 64), swizzle=128), (0, 0), swizzle(x, 128, 384), offset=384))


@pytest.mark.parametrize("span", [64, 128])
def test_a_row_narrower_than_its_swizzle_is_padded(machine, recorded, span):
    x, padded = numbered((8, 16)), np.full((8, span // 2), UNTOUCHED * 0x101, np.uint16)
    padded[:, :16] = x
    recorded(assert_loads(machine, lw.TensorMap(x, (8, 16), swizzle=span), (0, 0), swizzle(padded, span)))


@pytest.mark.parametrize("start", [(-2, -8), (3, 16), (9, 0), (1, 32)], ids=str)
def test_load_fills_the_overhang_with_zeros(machine, recorded, start):
    x, (row, column) = numbered((5, 24)), np.add(start, 16)
    wanted = np.pad(x, (16, 32))[row : row + 4, column : column + 16]
    recorded(assert_loads(machine, lw.TensorMap(x, (4, 16)), start, wanted))


def test_load_fills_the_rest_of_a_row_that_ends_within_16_bytes(machine, recorded):
    x = numbered((4, 16))[:, :11]
    recorded(assert_loads(machine, lw.TensorMap(x, (4, 16)), (0, 0), np.pad(x, ((0, 0), (0, 5)))))


def test_a_store_to_rows_that_end_within_16_bytes_is_refused(machine):
    y = np.zeros((4, 16), np.uint16)
    with pytest.raises(ValueError, match="stores through destination, whose rows of 22 bytes"):
        store(machine, lw.TensorMap(y[:, :11], (4, 16)), (0, 0), numbered((4, 16)))
    assert not y.any()


@pytest.mark.parametrize("dtype", [lw.f16, lw.bf16, lw.f32, lw.f64], ids=str)
def test_nan_fill_repeats_one_16_bit_pattern(machine, recorded, dtype):
    x, wanted = numbered((1, 8), dtype.numpy), np.full((2, 8 * dtype.itemsize), 0x7FF7, np.uint16).view(dtype.numpy)
    wanted[0, :8] = x
    recorded(assert_loads(machine, lw.TensorMap(x, (2, 16), fill="nan"), (0, 0), wanted))


@pytest.mark.parametrize("box", [(4, 6, 8), (3, 7, 8)], ids=["whole steps", "part of a step"])
def test_load_with_element_strides(machine, recorded, box):
    x = numbered((6, 7, 16))
    wanted = np.pad(x, (0, 8))[1 : 1 + box[0] : 2, 2 : 2 + box[1] : 3, 8:16]
    recorded(assert_loads(machine, lw.TensorMap(x, box, element_strides=(2, 3, 1)), (1, 2, 8), wanted))


def test_store_with_element_strides(machine, recorded):
    x, y, wanted = numbered((3, 8)), np.zeros((8, 8), np.uint16), np.zeros((8, 8), np.uint16)
    store(machine, lw.TensorMap(y, (6, 8), element_strides=(2, 1)), (1, 0), np.resize(x, (6, 8)))
    wanted[1:7:2] = x
    assert y.tolist() == wanted.tolist(), y
    recorded(y)


def test_strides_need_not_be_ordered(machine, recorded):
    x = numbered((3, 4, 8)).transpose(1, 0, 2)
    recorded(assert_loads(machine, lw.TensorMap(x, x.shape), (0, 0, 0), x))


def test_a_stride_may_be_zero(machine, recorded):
    x = np.broadcast_to(numbered((8,)), (3, 8))
    recorded(assert_loads(machine, lw.TensorMap(x, x.shape), (0, 0), x))


@pytest.mark.parametrize(("nbytes", "box", "step"), [(16, (2, 1), 1), (16, (1, 1), 2), (32, (2, 1), 1)])
def test_interleave_counts_slices_along_the_last_axis(machine, request, nbytes, box, step):
    if ran_apart(request):
        return
    n, span = nbytes // 2, 32 if nbytes == 32 else None
    x = aligned(numbered((64, 3, 16, n)))[:4]  # the rest keeps a wrong guess inside the allocation
    options = {"swizzle": span, "interleave": nbytes, "element_strides": (1, 1, step)}
    wanted = x[1 : 1 + box[0], 1 : 1 + box[1], 2:10:step]
    tensor_map = lw.TensorMap(x.reshape(4, 3, -1), (*box, 8 * n), **options)
    assert_loads(machine, tensor_map, (1, 1, 2 * n), swizzle(wanted, span) if span else wanted)


@pytest.mark.parametrize("loaders", [1, 4], ids=["one block loads", "each loads a quarter"])
def test_multicast_in_a_cluster_of_four(machine, recorded, loaders):
    @lw.kernel
    def share(source, y):
        stage, barrier = lw.shared(lw.u16, (loaders, 32 // loaders * 64)), new_barrier()
        if lw.thread_idx.x == 0:
            nv.mbarrier_arrive(barrier, expect_tx=stage.nbytes)
        sync_cluster()
        if lw.thread_idx.x == 0 and lw.cluster_rank < loaders:
            box = source.box(lw.block_idx.x // 4 * loaders + lw.cluster_rank, 0)
            nv.cp_async_bulk_tensor(stage[lw.cluster_rank], place(box), barrier, multicast=0b1111)
        wait(barrier)
        for part in lw.unroll(loaders):
            copy_words(stage[part], y[lw.block_idx.x, part])
        sync_cluster()

    x, y = numbered((64, 64)), np.zeros((8, loaders, 32 // loaders * 64), np.uint16)
    machine.run(share.configure(8, 128, cluster=4), lw.TensorMap(x, (32 // loaders, 64)), y)
    np.testing.assert_array_equal(y.reshape(8, -1), x.reshape(2, -1).repeat(4, axis=0))
    recorded(y)


def test_load_into_another_block_through_a_map_chosen_at_run_time(machine, recorded):
    @lw.kernel
    def swap(first, second, y):
        stage, barrier, other = lw.shared(lw.u16, 64), new_barrier(), 1 - lw.cluster_rank
        source = first if lw.cluster_rank == 0 else second
        if lw.thread_idx.x == 0:
            nv.prefetch_tensormap(source)
            nv.cp_async_bulk_prefetch_tensor((source, 0, 0))
            nv.mbarrier_arrive(barrier, expect_tx=stage.nbytes)
        sync_cluster()
        if lw.thread_idx.x == 0:
            nv.cp_async_bulk_tensor(nv.mapa(stage, other), (source, 0, source.shape[0] - 2), nv.mapa(barrier, other))
        wait(barrier)
        copy_words(stage, y[lw.block_idx.x])
        sync_cluster()

    first, second, y = numbered((3, 32)), numbered((5, 48)), np.zeros((2, 64), np.uint16)
    machine.run(swap.configure(2, 32, cluster=2), lw.TensorMap(first, (2, 32)), lw.TensorMap(second, (2, 32)), y)
    np.testing.assert_array_equal(y.reshape(2, 2, 32), [second[-2:, :32], first[-2:]])
    recorded(y)


REDUCTIONS = {
    "add": lambda old, x: old + x,
    "min": min,
    "max": max,
    "inc": lambda old, x: 0 if old >= x else old + 1,
    "dec": lambda old, x: x if old == 0 or old > x else old - 1,
    "and": lambda old, x: old & x,
    "or": lambda old, x: old | x,
    "xor": lambda old, x: old ^ x,
}


def assert_reduces(machine, dtype, ops):
    @lw.kernel
    def reduce(destination, x):
        stage = lw.shared(dtype, 32)
        stage[lw.thread_idx.x] = x[lw.thread_idx.x]
        nv.fence_proxy_async()
        lw.sync_threads()
        if lw.thread_idx.x == 0:
            for row, op in enumerate(ops):
                nv.cp_reduce_async_bulk_tensor((destination, 0, row), stage, op=op)
            finish_stores()

    numbers = np.random.default_rng(0).integers(0 if dtype.kind == "uint" else -6, 7, (len(ops) + 1, 32))
    x, y, wanted = numbers[0].astype(dtype.numpy), numbers[1:].astype(dtype.numpy), numbers[1:].tolist()
    machine.run(reduce[3, 32], lw.TensorMap(y[:, :24], (1, 32)), x)
    for _ in range(3):
        for row, op in zip(wanted, ops, strict=True):
            row[:24] = map(REDUCTIONS[op], row[:24], numbers[0].tolist())
    assert dict(zip(ops, y.astype(np.int64).tolist(), strict=True)) == dict(zip(ops, wanted, strict=True))
    return y


@pytest.mark.parametrize(
    ("dtype", "ops"),
    [
        (lw.u32, "add min max inc dec and or xor"),
        (lw.i32, "add min max and or xor"),
        (lw.u64, "add min max"),
        (lw.i64, "min max"),
        (lw.f16, "add min max"),
        (lw.bf16, "add min max"),
        (lw.f32, "add"),
    ],
    ids=str,
)
def test_three_blocks_reduce_into_one_box(machine, recorded, dtype, ops):
    recorded(assert_reduces(machine, dtype, ops.split()))


def test_bitwise_reductions_of_64_bits(machine, request):
    if not ran_apart(request):
        assert_reduces(machine, lw.u64, ["and", "or", "xor"])


def test_f32_sums_keep_subnormal_numbers(machine, recorded):
    y = np.full(4, 2.0**-140, np.float32)
    store(machine, lw.TensorMap(y, 4), (0,), y.copy(), "add")
    assert y.tolist() == [2.0**-139] * 4
    recorded(y)
