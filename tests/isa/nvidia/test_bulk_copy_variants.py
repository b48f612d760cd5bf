"""Every legal bulk and tensor copy goes through the real assembler, and an illegal one never reaches it."""

import itertools

import numpy as np
import pytest

import lanewise as lw
from lanewise import nv
from lanewise.isa.nvidia import bulk_copy, tensor_copy

HINTS = (None, "evict_normal", "evict_first", "evict_last")
OPS = ("add", "min", "max", "inc", "dec", "and", "or", "xor")
TYPES = (lw.u8, lw.i16, lw.u32, lw.i32, lw.u64, lw.i64, lw.f16, lw.bf16, lw.f32, lw.f64)


def variants(x, maps):
    n, stage, barrier = lw.i32(x[0]), lw.shared(lw.u64, 512), lw.shared(lw.u64, 1)
    remote, remote_barrier = nv.mapa(stage, n), nv.mapa(barrier, n)
    for hint, size in zip((*HINTS, lw.u64(x[1])), itertools.cycle((16, n))):
        yield from ((nv.cp_async_bulk, stage, x, size, barrier, mask, {"cache_hint": hint}) for mask in (None, 3, n))
        yield nv.cp_async_bulk, remote, x, size, remote_barrier, {"cache_hint": hint}
        yield nv.cp_async_bulk, x, stage, size, {"cache_hint": hint}
        yield nv.cp_async_bulk, remote, stage, size, remote_barrier
        yield nv.cp_async_bulk_prefetch, x, size, {"cache_hint": hint}
        yield nv.cp_reduce_async_bulk, x, stage, size, {"op": "add", "cache_hint": hint}
    for tensor_map, hint in itertools.product(maps, HINTS[:2]):
        place = (tensor_map, *(n, 0, n, 7, n)[: tensor_map.ndim])
        yield from (
            (nv.cp_async_bulk_tensor, stage, place, barrier, mask, {"cache_hint": hint}) for mask in (None, 3, n)
        )
        yield nv.cp_async_bulk_tensor, remote, place, remote_barrier, {"cache_hint": hint}
        yield nv.cp_async_bulk_tensor, place, stage, {"cache_hint": hint}
        yield from ((nv.cp_reduce_async_bulk_tensor, place, stage, {"op": op, "cache_hint": hint}) for op in OPS)
        yield nv.cp_async_bulk_prefetch_tensor, place, {"cache_hint": hint}
        yield nv.prefetch_tensormap, tensor_map
    yield (nv.cp_async_bulk_commit_group,)
    yield from ((nv.cp_async_bulk_wait_group, pending, {"read": read}) for pending in (0, 63) for read in (False, True))


def issue_all(x, maps, issued):
    for instruction, *operands in variants(x, maps):
        modifiers = operands.pop() if operands and isinstance(operands[-1], dict) else {}
        instruction(*operands, **modifiers)
        issued.add(instruction.__name__)
    stage, barrier = lw.shared(lw.u64, 2), nv.mapa(lw.shared(lw.u64, 1), 1)
    for (to, counter), dtype, op in itertools.product([(x, None), (nv.mapa(stage, 1), barrier)], TYPES, OPS):
        try:
            nv.cp_reduce_async_bulk(to.view(dtype), stage.view(dtype), 16, counter, op=op)
            issued.add((to.space, dtype, op))
        except lw.CompileError as error:
            assert "into this destination takes" in error.message


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "sm_120"])
def test_every_variant_assembles(target):
    issued = set()

    @lw.kernel
    def everything(x, m1, m2, m3, m4, m5, interleaved):
        issue_all(x, (m1, m2, m3, m4, m5, interleaved), issued)

    maps = [lw.TensorMap(np.zeros((4,) * rank, np.uint32), (4,) * rank) for rank in range(1, 6)]
    maps.append(lw.TensorMap(np.zeros((4, 4, 16), np.uint32), (4, 1, 16), interleave=16))
    built = everything.configure(2, 32, cluster=2).compile(np.zeros(4, np.uint64), *maps, target=target)
    assert built.source.count("const __grid_constant__ TensorMap") == 6
    assert built.local_bytes == 0 or target == "sm_120"  # which copies to other blocks by a call
    records = {*bulk_copy.__all__, *tensor_copy.__all__}
    assert issued >= records and len(issued) == len(records) + 34 + 16


def shared(nbytes=1024):
    return lw.shared(lw.f32, nbytes // 4)


def barrier():
    return lw.shared(lw.u64, 1)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda x, m: nv.cp_async_bulk(shared(), x, 252, barrier()), "multiple of 16 bytes; found 252"),
        (lambda x, m: nv.cp_async_bulk_prefetch(x, -16), "multiple of 16 bytes; found -16"),
        (lambda x, m: nv.cp_async_bulk(shared(), x, 16), "needs the barrier"),
        (lambda x, m: nv.cp_async_bulk(x, shared(), 16, barrier()), "takes no barrier"),
        (lambda x, m: nv.cp_async_bulk(x, x, 16), "src must be a tensor in shared memory"),
        (lambda x, m: nv.cp_async_bulk(shared(), shared(), 16, barrier()), "src must be a tensor in global memory"),
        (lambda x, m: nv.cp_async_bulk(shared(), x[::2], lw.i32(x[0]), barrier()), "adjacent elements"),
        (lambda x, m: nv.cp_async_bulk(shared()[1:], x, 16, barrier()), "aligned to 16 bytes; it starts at byte 4"),
        (lambda x, m: nv.cp_async_bulk(shared()[4:], x, 1024, barrier()), "1024 bytes from byte 16 leave the 1024"),
        (lambda x, m: nv.cp_async_bulk(nv.mapa(shared(), 1), x, 16, barrier()), "barrier must be a tensor in cluster"),
        (lambda x, m: nv.cp_async_bulk(shared(), x, 16, barrier(), multicast=0), "multicast must be from 1"),
        (lambda x, m: nv.cp_async_bulk(shared(), x, 16, barrier(), multicast=5), "block 2 of a cluster of 2"),
        (lambda x, m: nv.cp_async_bulk(x, shared(), 16, multicast=3), "only global memory can be multicast"),
        (lambda x, m: nv.cp_async_bulk(x, shared(), 16, cache_hint="first"), "cache_hint must be"),
        (lambda x, m: nv.cp_reduce_async_bulk(x, shared(), 16, op="min"), "takes .*bf16; found f32"),
        (lambda x, m: nv.cp_reduce_async_bulk(x, shared().view(lw.i32), 16, op="add"), "not of the type"),
        (lambda x, m: nv.cp_async_bulk_wait_group(lw.thread_idx.x), "compile-time integer"),
        (lambda x, m: nv.cp_async_bulk_tensor(shared(), m, barrier()), "a tuple of a tensor map and its coordinates"),
        (lambda x, m: nv.cp_async_bulk_tensor(shared(), (x, 0), barrier()), "a tuple of a tensor map"),
        (lambda x, m: nv.cp_async_bulk_tensor(shared(), (m, 0), barrier()), "takes 2 coordinates"),
        (lambda x, m: nv.cp_async_bulk_tensor(shared(), (m, 2, 0), barrier()), "multiple of 4, which is 16 bytes"),
        (lambda x, m: nv.cp_async_bulk_tensor(shared(), (m, 0, 0.5), barrier()), "must be of type i32"),
        (lambda x, m: nv.cp_async_bulk_tensor(shared()[16:], (m, 0, 0), barrier()), "aligned to 128 bytes"),
        (lambda x, m: nv.cp_async_bulk_tensor(shared(128), (m, 0, 0), barrier()), "256 bytes from byte 0 leave"),
        (lambda x, m: nv.cp_async_bulk_tensor((m, 0, -1), shared()), "negative coordinate; found -1"),
        (lambda x, m: nv.cp_async_bulk_tensor((m, 0, 0), shared(), barrier()), "takes no barrier"),
        (lambda x, m: nv.cp_reduce_async_bulk_tensor((m, 0, 0), shared(), op="xor"), "found f32"),
        (lambda x, m: nv.cp_reduce_async_bulk_tensor((m, 0, 0), shared(), op=None), "op must be"),
        (lambda x, m: nv.prefetch_tensormap(x), "must be a lw.TensorMap argument"),
        (lambda x, m: m.box(0), "takes 2 indices; found 1"),
        (lambda x, m: m.at(0, x[0]), "must be an integer"),
        (lambda x, m: m[0, 0], "cannot be indexed"),
    ],
)
def test_an_illegal_use_is_refused(use, message):
    assert_refused(use, message, 2, "sm_90a")


def test_multicast_needs_a_cluster_and_a_copy_needs_hopper():
    assert_refused(lambda x, m: nv.cp_async_bulk(shared(), x, 16, barrier(), 1), "at least two blocks", 1, "sm_90a")
    assert_refused(lambda x, m: nv.cp_async_bulk_tensor((m, 0, 0), shared()), "needs sm_90 or later", 1, "sm_89")


def assert_refused(use, message, cluster, target):
    @lw.kernel
    def refused(x, m):
        use(x, m)

    x = np.zeros(64, np.float32)
    with pytest.raises(lw.CompileError, match=message) as caught:
        refused.configure(2, 32, cluster=cluster).compile(x, lw.TensorMap(x.reshape(8, 8), (8, 8)), target=target)
    assert (caught.value.file, caught.value.line) == (__file__, use.__code__.co_firstlineno)


def test_maps_of_different_boxes_cannot_be_chosen_between():
    @lw.kernel
    def choose(first, second):
        nv.cp_async_bulk_prefetch_tensor((first if lw.thread_idx.x else second, 0))

    x = np.zeros(64, np.float32)
    with pytest.raises(lw.CompileError, match="maps that are made alike"):
        choose[1, 32](lw.TensorMap(x, 4), lw.TensorMap(x, 8))
