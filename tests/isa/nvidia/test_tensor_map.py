import numpy as np
import pytest
from machines import aligned, findings

import lanewise as lw
from lanewise import nv


def room(count):
    return aligned(np.zeros((count, 128), np.uint8))


def template(rank=2):
    return lw.TensorMap(aligned(np.zeros((1,) * (rank - 1) + (4,), np.int32)), (*[1] * (rank - 2), 8, 8))


@lw.device
def fetch(box, y):
    stage = lw.shared(lw.i32, (8, 8))
    full = lw.Barrier(1)
    full.arrive(expect_tx=box.nbytes)
    lw.copy(box, stage, barrier=full)
    full.wait(0)
    lw.copy(stage, y.tile((8, 8), 0))
    nv.mbarrier_inval(full)


@pytest.mark.parametrize("rank", [2, 3])
def test_each_block_retargets_a_map_to_its_own_array(machine, rank):
    @lw.kernel
    def corners(model, descriptors, a, b, y):
        array = lw.pick((a, b), lw.block.index)
        own = lw.retarget(model, descriptors[lw.block.index], array)
        fetch(own.at(*[len(array) - 1] * (rank - 2), 0, 0), y[lw.block.index])

    whole = aligned(np.arange(2 * 20 * 24, dtype=np.int32).reshape(2, 20, 24))
    a, b = whole[:, 1:6, 4:10], whole[:, ::2, 8:]
    y = np.zeros((2, 8, 8), np.int32)
    machine.run(corners[2, 1], template(rank), room(2), *((a, b) if rank == 3 else (a[1], b[1])), y)
    np.testing.assert_array_equal(y, [np.pad(a[1], [(0, 3), (0, 2)]), b[1, :8, :8]])


@lw.kernel
def build(model, descriptors, x, SYNCS: lw.Const = True):
    """By way of shared memory."""
    draft = lw.shared(lw.u8, 128)
    if lw.lane_idx == 0:
        nv.tensormap_copy(draft, model)
        nv.tensormap_replace(draft, x.address, field="global_address")
        nv.tensormap_replace(draft, x.shape[1], field="global_dim", axis=0)
        nv.tensormap_replace(draft, x.shape[0], field="global_dim", axis=1)
        nv.tensormap_replace(draft, 4 * x.strides[0], field="global_stride", axis=0)
    if SYNCS:
        lw.warp.sync()
    nv.tensormap_cp_fenceproxy(descriptors[0], draft)


@lw.kernel
def use(model, descriptors, x, y, ACQUIRES: lw.Const = True):
    if ACQUIRES:
        nv.fence_proxy_tensormap(descriptors[0], order="acquire")
    stored = model.stored_at(descriptors[0], x)
    nv.prefetch_tensormap(stored)
    fetch(stored.box(0, 0), y)


def test_a_map_that_one_launch_makes_serves_the_next(machine):
    @lw.operator
    def corner(model, x, y):
        descriptors = lw.descriptors(1, like=x)
        tensor_map = lw.TensorMap(model, (8, 8))
        build[1, 32](tensor_map, descriptors, x[2:7, 4:])
        use[1, 1](tensor_map, descriptors, x, y)

    x, y = aligned(np.arange(160, dtype=np.int32).reshape(10, 16)), np.zeros((8, 8), np.int32)
    machine.call(corner, aligned(np.zeros((1, 4), np.int32)), x, y)
    np.testing.assert_array_equal(y, np.pad(x[2:7, 4:12], [(0, 3), (0, 0)]))


def kinds(launch, *args):
    return [finding.kind for finding in findings(launch, *args)]


def test_the_warp_syncs_before_the_copy_and_a_later_launch_acquires():
    descriptors, x = room(1), aligned(np.zeros((8, 8), np.int32))
    assert kinds(use[1, 1], template(), descriptors, x, x.copy()) == ["uninitialized"]
    assert set(kinds(build[1, 32], template(), descriptors, x, False)) == {"race"}
    assert kinds(use[1, 1], template(), descriptors, x, x.copy(), False) == ["missing-fence"]
    assert kinds(use[1, 1], template(), descriptors, x, x.copy()) == []


@lw.kernel
def change(model, descriptors, x, LACKS: lw.Const):
    """Thread 0 changes a map twice, and after each change thread 32 stores through it."""
    stage = lw.shared(lw.i32, (8, 8))
    descriptor = descriptors[0]
    if lw.thread_idx.x == 32:
        stage.store(7)
        nv.fence_proxy_async()
    elif lw.thread_idx.x == 0:
        lw.retarget(model, descriptor, x)
    for half in range(2):
        if lw.thread_idx.x == 0:
            nv.tensormap_replace(descriptor, x[8 * half :].address, field="global_address")
            nv.tensormap_replace(descriptor, 3 + half, field="global_dim", axis=1)
            if LACKS != "release":
                nv.fence_proxy_tensormap(order="release")
        if LACKS == "sync after acquire":
            lw.block.sync()
        if lw.thread_idx.x == 0 and LACKS != "acquire":
            nv.fence_proxy_tensormap(descriptor, order="acquire")
        if LACKS != "sync after acquire":
            lw.block.sync()
        if lw.thread_idx.x == 32:
            lw.copy(stage, model.stored_at(descriptor, x).box(0, 0))
            nv.cp_async_bulk_commit_group()
            if LACKS != "wait":
                nv.cp_async_bulk_wait_group(0)
        lw.block.sync()
    nv.cp_async_bulk_wait_group(0)


def test_a_changed_map_takes_effect(machine):
    x = aligned(np.zeros((16, 8), np.int32))
    machine.run(change[1, 64], template(), room(1), x, None)
    assert (x.T == 7 * np.isin(np.arange(16), [0, 1, 2, 8, 9, 10, 11])).all()


@pytest.mark.parametrize(
    ("lacks", "kind", "message"),
    [
        ("release", "missing-fence", "no release between"),
        ("acquire", "missing-fence", "no acquire of it"),
        ("sync after acquire", "missing-fence", "no acquire of it"),
        ("wait", "in-flight", "reads descriptors[0,"),
    ],
)
def test_each_step_of_a_change_is_needed(lacks, kind, message):
    found = findings(change[1, 64], template(), room(1), aligned(np.zeros((16, 8), np.int32)), lacks)
    assert found and all(finding.kind == kind and message in finding.message for finding in found)


@pytest.mark.parametrize(
    ("cut", "kind", "message"),
    [
        (lambda x: x[:0], "out-of-bounds", "an extent outside"),
        (lambda x: x[::-1], "out-of-bounds", "a stride outside"),
        (lambda x: x[:, 1:5], "misaligned", "an address that is no multiple of 16"),
        (lambda x: x.reshape(-1)[:60].reshape(6, 10), "misaligned", "a stride that is no multiple of 16"),
        (lambda x: x[:, :6], "misaligned", "its rows end inside 16 bytes"),
    ],
)
def test_an_array_that_the_hardware_cannot_map(cut, kind, message):
    @lw.kernel
    def clear(model, descriptors, x):
        own = lw.retarget(model, descriptors[0], x)
        lw.tma_store(lw.block.full(0, lw.i32, (8, 8)), own.box(0, 0), lw.shared(lw.i32, (8, 8)))
        nv.cp_async_bulk_wait_group(0)

    (found,) = findings(clear[1, 1], template(), room(1), cut(aligned(np.zeros((8, 8), np.int32))))
    assert found.kind == kind and message in found.message


@pytest.mark.parametrize("target", ["sm_100a", "sm_103a"])
def test_it_assembles_for_blackwell(target):
    x = aligned(np.zeros((16, 8), np.int32))
    assert build[1, 32].compile(template(), room(1), x, target=target).registers
    assert change[1, 64].compile(template(), room(1), x, None, target=target).registers


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda m, d, x: lw.retarget(m, d[0], x[0]), "tensor of 2 axes"),
        (lambda m, d, x: lw.retarget(m, d[0], x.T), "1 for the last"),
        (lambda m, d, x: lw.retarget(m, d, x), "one run of 128 bytes"),
        (lambda m, d, x: lw.retarget(m, d[0, :64], x), "must have 128 bytes"),
        (lambda m, d, x: lw.retarget(m.stored_at(d[0], x), d[1], x), "a lw.TensorMap argument"),
        (lambda m, d, x: nv.tensormap_replace(d[0], 1, field="global_stride", axis=4), "from 0 to 3"),
        (lambda m, d, x: nv.tensormap_replace(d[0], 1, field="box_dim", axis=0), "field must be"),
        (lambda m, d, x: nv.fence_proxy_tensormap(order="acquire"), "names its descriptor"),
    ],
)
def test_refusals(misuse, message):
    @lw.kernel
    def refused(model, descriptors, x):
        misuse(model, descriptors, x)

    with pytest.raises(lw.CompileError, match=message):
        refused[1, 32].compile(template(), room(2), np.zeros((8, 8), np.int32))
