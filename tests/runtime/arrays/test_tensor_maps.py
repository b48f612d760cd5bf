import random
import re
from collections import defaultdict

import numpy as np
import pytest
import torch
from machines import aligned
from runtime.backends.fake_driver import OnDevice

import lanewise as lw
from lanewise import nv
from lanewise.runtime import kernel as kernel_module
from lanewise.runtime.arrays import map_rules
from lanewise.runtime.arrays import tensor_map as tensor_map_module
from lanewise.runtime.arrays.map_rules import Fields
from lanewise.runtime.backends import cuda

MEMORY = aligned(np.zeros(4096, np.uint8))


def view(shape, strides=None, dtype=np.float16, offset=0):
    """Any layout over a small buffer. Its elements are never read."""
    strides = strides or [np.dtype(dtype).itemsize * int(np.prod(shape[axis + 1 :])) for axis in range(len(shape))]
    return np.lib.stride_tricks.as_strided(MEMORY[offset:].view(dtype), shape, strides)


@pytest.mark.parametrize(
    ("layout", "box", "options", "message"),
    [
        (((0, 64),), (8, 64), {}, r"shape\[0\] must be from 1 to 2147483648; found 0"),
        (((2, 2**31 + 8),), (1, 64), {}, r"shape\[1\] must be from 1 to 2147483648"),
        (((2, 64), (2**40, 2)), (1, 64), {}, r"strides\[0\] .* below 2\^40; found 1099511627776"),
        (((2, 64), (-128, 2)), (1, 64), {}, r"strides\[0\] .* found -128"),
        (((2, 60),), (1, 64), {}, r"strides\[0\] must be a multiple of 16 bytes.* found 120"),
        (((2, 64), (2, 16)), (1, 64), {}, r"strides\[1\] must be one element"),
        (((2, 2, 16), (96, 48, 2)), (1, 1, 128), {"interleave": 32, "swizzle": 32}, r"strides\[1\] .* multiple of 32"),
        (((2, 2, 16), None, np.float16, 16), (1, 1, 128), {"interleave": 32, "swizzle": 32}, "address .* of 32"),
        (((2, 64), None, np.float16, 8), (1, 64), {}, "address must be a multiple of 16"),
        (((2, 64),), (0, 64), {}, r"box\[0\] must be from 1 to 256; found 0"),
        (((2, 64),), (1, 264), {}, r"box\[1\] must be from 1 to 256; found 264"),
        (((2, 64),), (1, 12), {}, r"box\[1\] must span a multiple of 16 bytes"),
        (((2, 64),), (1, 48), {"swizzle": 64}, r"box\[1\] must span at most the swizzle's 64 bytes"),
        (((2, 2, 64),), (256, 256, 8), {}, "box must fit in 233472 bytes"),
        (((2, 64),), (64,), {}, "box must have a number for each of the array's 2 axes"),
        (((2, 64),), (1, 64), {"element_strides": (0, 1)}, r"element_strides\[0\] must be from 1 to 8; found 0"),
        (((2, 64),), (1, 64), {"element_strides": (9, 1)}, r"element_strides\[0\] must be from 1 to 8; found 9"),
        (((2, 64),), (1, 64), {"element_strides": (1, 2)}, r"element_strides\[1\] must be 1 without interleave"),
        (((2, 64),), (1, 64), {"interleave": 16}, "interleave needs a rank of at least 3"),
        (((2, 2, 64),), (1, 1, 16), {"interleave": 32}, "interleave=32 needs swizzle=32"),
        (((2, 2, 64),), (1, 2, 64), {"interleave": 16}, r"with interleave, box\[1\] must be 1"),
        (((2, 2, 64),), (1, 1, 16), {"interleave": 16}, r"box\[2\] must be a multiple of 8 slices"),
        (((2, 2, 64),), (1, 1, 12), {"interleave": 16}, r"box\[2\] must be whole slices of 8"),
        (((2, 64), None, np.int16), (1, 64), {"fill": "nan"}, 'fill="nan" needs f16.* found i16'),
        (((2,) * 5 + (8,),), (1,) * 5 + (8,), {}, "rank must be from 1 to 5; found 6"),
        (((),), (), {}, "rank must be from 1 to 5; found 0"),
        (((2, 64),), (1, 64), {"swizzle": 16}, "swizzle must be one of"),
        (((2, 64),), (1, 64), {"l2_promotion": 32}, "l2_promotion must be one of"),
        (((2, 64),), (1, 64), {"fill": 1}, "fill must be one of"),
    ],
)
def test_a_bad_field_is_named_without_a_driver(monkeypatch, layout, box, options, message):
    monkeypatch.delattr(cuda, "api")
    with pytest.raises(ValueError, match=message):
        lw.TensorMap(view(*layout), box, **options)


def test_the_limits_themselves_are_accepted():
    tensor_map = lw.TensorMap(
        view((2, 1, 2**31), (2**40 - 16, 6, 2)), [256, 1, 64], swizzle=128, element_strides=(8, 8, 1)
    )
    assert (tensor_map.shape, tensor_map.dtype) == ((2, 1, 2**31), lw.f16)
    assert (tensor_map.box_shape, tensor_map.swizzle) == ((256, 1, 64), 128)


@pytest.mark.parametrize(("array", "box"), [([1.0], 4), (np.zeros(4, np.float32), 4.0), (torch.zeros(4), [None])])
def test_a_wrong_type_is_refused(array, box):
    with pytest.raises(TypeError, match=r"array must be an array|box must be a tuple of integers"):
        lw.TensorMap(array, box)


def random_fields(rng, base):
    """A map that is valid but for about one field, which lies at or near its limit."""

    def pick(usual, edges):
        return rng.choice(edges if rng.random() < 0.035 else usual)

    rank, interleave = pick([1, 2, 3, 3, 4, 5], [6]), rng.choice([None] * 5 + [16, 32])
    dtype = rng.choice([lw.u8, lw.i16, lw.u32, lw.i32, lw.u64, lw.i64, lw.f16, lw.bf16, lw.f32, lw.f64])
    inner = [n // dtype.itemsize for n in (16, 32, 32, 48, 64, 128, 256)]
    outer = [pick([1, 2, 3, 4], [0, 256, 257]) for _ in range(rank - 1)]
    fields = Fields(
        dtype,
        shape=tuple(pick([1, 7, 64, 1000], [0, 2**32, 2**32 + 1]) for _ in range(rank)),
        strides=tuple(pick([32, 96, 8192, 2**20], [0, 8, 16, 48, 2**40 - 32, 2**40]) for _ in range(rank - 1)),
        box=(*outer, pick(inner, [0, 1, 3, 256, 272])),
        element_strides=tuple(pick([1, 1, 2, 8], [0, 9]) for _ in range(rank)),
        swizzle=pick([32] if interleave == 32 else [None, None, 32, 64, 128], map_rules.SWIZZLES),
        interleave=interleave,
        l2_promotion=rng.choice(map_rules.L2_PROMOTIONS),
        nan_fill=rng.random() < 0.15,
    )
    return fields, base + pick([0, 32, 128], [4, 8, 16])


def test_random_maps_are_about_half_valid_and_break_every_rule():
    rng = random.Random(0)
    verdicts = [fields.problem(address) for fields, address in (random_fields(rng, 0) for _ in range(4000))]
    assert 1200 < verdicts.count(None) < 2800 and len({rule(x) for x in verdicts if x}) == 12


def rule(problem):
    """A problem without its numbers."""
    return re.sub(r"\d+| slices", "", problem.partition(";")[0])


@pytest.mark.gpu
def test_our_rules_are_the_drivers():
    rng, memory, disagreements = random.Random(0), torch.zeros(1024, device="cuda"), defaultdict(list)
    for _ in range(4000):
        fields, address = random_fields(rng, memory.data_ptr())
        problem = fields.problem(address)
        try:
            accepted = len(fields.encode(address, cuda.device(memory.device.index))) == 128
        except lw.DriverError:
            accepted = False
        if accepted == bool(problem):
            verdict = f"only we refuse ({rule(problem)})" if problem else "only the driver refuses"
            disagreements[f"{verdict}, interleave {fields.interleave}"].append((*fields, f"address +{address % 256}"))
    report = [
        f"{len(cases)} x {verdict}" + "".join(f"\n  {case}" for case in sorted(cases, key=lambda x: len(str(x)))[:8])
        for verdict, cases in disagreements.items()
    ]
    assert not report, "\n".join([str(Fields._fields), *report])


@pytest.fixture
def copy():
    """A kernel that has never been launched. It moves a box of `source` a row down into `destination`."""

    @lw.kernel
    def copy(flag: lw.i8, source, sizes, destination):
        stage, barrier = lw.shared(source.dtype, source.box_shape), lw.shared(lw.u64, 1)
        nv.mbarrier_init(barrier, 1)
        nv.fence_proxy_async()
        nv.mbarrier_arrive(barrier, expect_tx=source.box(0, 0).nbytes)
        nv.cp_async_bulk_tensor(stage, (source, 0, 0), barrier)
        while not nv.mbarrier_try_wait(barrier, 0):
            pass
        nv.cp_async_bulk_tensor((destination, 0, 1), stage)
        nv.cp_async_bulk_commit_group()
        nv.cp_async_bulk_wait_group(0)
        if sizes is not None:
            sizes[0:4] = lw.vector([lw.i32(flag), *source.shape, destination.shape[0]])

    return copy


def rows(*values):
    return [[value] * 4 for value in values]


@pytest.fixture
def encodings(monkeypatch):
    addresses, encode = [], Fields.encode
    monkeypatch.setattr(Fields, "encode", lambda *args: addresses.append(args[1]) or encode(*args))
    monkeypatch.setattr(tensor_map_module, "_layouts", {})
    return addresses


@pytest.mark.parametrize("has_guard", [True, False], ids=["with PyTorch's guard", "without"])
def test_repeats_take_new_maps_and_encode_each_address_once(tensor, copy, encodings, builds, monkeypatch, has_guard):
    if not has_guard:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    sources = [tensor(rows(1, 2)), tensor(rows(3, 4)), tensor(rows(5)), tensor(rows(6, 7, 8))]
    y, sizes = tensor(rows(0, 0, 0)), tensor([0] * 4)
    for lap in range(3):
        if lap == 2:
            monkeypatch.delattr(kernel_module, "classify")
        for x in sources:
            copy[1, 1](-lap, lw.TensorMap(x, (2, 4)), sizes, lw.TensorMap(y, [2, 4]))
            assert y.tolist() == [*rows(0), *x.tolist(), *rows(0)][:3] and sizes.tolist() == [-lap, len(x), 4, 3]
    assert sorted(encodings) == sorted(x.data_ptr() for x in (*sources, y)) and len(builds) == 1


def test_code_is_specialised_on_the_box(tensor, copy):
    x = tensor(rows(1, 2))
    for count in (2, 2, 1, 1, 2):
        y = tensor(rows(0, 0, 0))
        copy[1, 1](0, lw.TensorMap(x, (count, 4)), None, lw.TensorMap(y, (count, 4)))
        assert y.tolist() == rows(0, 1, 2 * (count - 1))


def test_operator_replays_with_maps_on_new_inputs_and_outputs(tensor, copy, encodings):
    runs = []

    @lw.operator
    def shifted(x):
        runs.append(x.shape)
        y = lw.empty((3, 4), x.dtype, like=x)
        copy[1, 1](0, lw.TensorMap(x.as_strided((2, 4), (4, 1)), (2, 4)), None, lw.TensorMap(y, (2, 4)))
        return y

    inputs = [tensor([i] * 4 + [-i] * 4) for i in range(1, 6)]
    outputs = [shifted(x) for x in inputs]
    assert [y[1:].tolist() for y in outputs] == [rows(i, -i) for i in range(1, 6)] and len(runs) <= 2
    assert sorted(encodings) == sorted(x.data_ptr() for x in inputs + outputs)


def test_simulate_takes_over_maps_of_device_arrays(tensor, copy, encodings):
    x, y = tensor(rows(1, 2)), tensor(rows(0, 0, 0))
    with lw.simulate():
        copy[1, 1](0, lw.TensorMap(x, (2, 4)), None, lw.TensorMap(y, (2, 4)))
    assert y.tolist() == rows(0, 1, 2) and encodings == []


def test_the_driver_gets_each_field_innermost_first(fake):
    @lw.kernel
    def prefetch(tensor_map):
        nv.prefetch_tensormap(tensor_map)

    x = view((3, 5, 64), (4096, 256, 2))
    options = {"element_strides": (2, 3, 4), "interleave": 16, "l2_promotion": 256, "fill": "nan"}
    for _ in range(2):
        prefetch[1, 1](lw.TensorMap(OnDevice(x, stream=7), (2, 1, 64), swizzle=64, **options))
    (found,) = fake.maps
    assert (found.dtype, found.address, found.shape, found.strides) == (6, x.ctypes.data, [8, 5, 3], [256, 4096])
    assert (found.box, found.steps, found.modes) == ([8, 1, 2], [4, 3, 2], (1, 2, 3, 1))
    assert [launch.stream for launch in fake.launches] == [7, 7]


def test_launch_checks_the_array_behind_a_map(copy):
    x, y = np.zeros((2, 4), np.float32), torch.zeros(3, 4)
    frozen = np.frombuffer(aligned(x), np.float32).reshape(2, 4)
    frozen.flags.writeable = False
    with pytest.raises(ValueError, match="writes to destination, which is read-only"):
        copy[1, 1](0, lw.TensorMap(x, (2, 4)), None, lw.TensorMap(frozen, (2, 4)))
    destination = lw.TensorMap(y, (2, 4))
    y.resize_(2, 4)
    with pytest.raises(ValueError, match="the array of destination has changed its layout"):
        copy[1, 1](0, lw.TensorMap(frozen, (2, 4)), None, destination)


def test_what_a_kernel_sees():
    seen = []

    @lw.kernel
    def look(m, y):
        box = m.box(2, lw.thread_idx.x + 1)
        y[0:4] = lw.vector([*box.start, *m.shape])
        seen.extend([m.dtype, m.box_shape, m.swizzle, box.map is m, box.shape, box.dtype, box.nbytes, m.at(1, 8).start])

    y = np.zeros(4, np.int32)
    look[1, 1](lw.TensorMap(view((9, 80)), (6, 32), swizzle=64, element_strides=(4, 1)), y)
    assert seen == [lw.f16, (6, 32), 64, True, (2, 32), lw.f16, 128, (1, 8)] and y.tolist() == [12, 32, 9, 80]


@pytest.mark.gpu
def test_a_graph_keeps_its_maps(copy):
    x, y, other = (torch.tensor(rows(*values), device="cuda") * 1.0 for values in ((1, 2), (0, 0, 0), (9, 9, 9)))
    graph = torch.cuda.CUDAGraph()
    copy[1, 1](0, lw.TensorMap(other, (2, 4)), None, lw.TensorMap(other, (2, 4)))
    with torch.cuda.graph(graph):
        copy[1, 1](0, lw.TensorMap(x, (2, 4)), None, lw.TensorMap(y, (2, 4)))
    copy[1, 1](0, lw.TensorMap(other, (2, 4)), None, lw.TensorMap(other, (2, 4)))
    x *= 2
    graph.replay()
    assert y.tolist() == rows(0, 2, 4)


@pytest.mark.gpu
def test_cupy(copy):
    cupy = pytest.importorskip("cupy")
    x, y = (cupy.asarray(np.array(rows(*values), np.float32)) for values in ((1, 2), (0, 0, 0)))
    copy[1, 1](0, lw.TensorMap(x, (2, 4)), None, lw.TensorMap(y, (2, 4)))
    assert y.get().tolist() == rows(0, 1, 2)
