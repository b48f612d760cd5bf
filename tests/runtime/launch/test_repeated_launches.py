"""A launch on PyTorch's GPU tensors is remembered. Whatever then changes must still be noticed."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import lanewise as lw
from lanewise.runtime import kernel as kernel_module
from lanewise.runtime.backends import cuda
from lanewise.runtime.launch import entry_points


def warm(launch, *args, **kwargs):
    for _ in range(3):
        launch(*args, **kwargs)


def test_repeat_skips_the_checks_but_takes_new_addresses_scalars_and_grids(tensor, scale, monkeypatch):
    warm(scale[1, 2], tensor([0, 0, 0]), tensor([0, 0, 0]), 1.0)
    monkeypatch.delattr(kernel_module, "classify")
    x, y = tensor([1, 2, 3]), tensor([0, 0, 0])
    scale[1, 2](x, y, 2.0)
    assert y.tolist() == [2, 4, 0]
    scale[2, 2](factor=3.0, y=y, x=x)
    assert y.tolist() == [3, 6, 9]


@pytest.mark.parametrize("has_guard", [True, False], ids=["with PyTorch's guard", "without"])
def test_alternating_calls_each_find_their_own_plan(tensor, scale, monkeypatch, has_guard):
    if not has_guard:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    x = tensor([1, 2, 3, 4])
    calls = [(x, 2.0), (x, 2.0), (x[::2], 2.0), (x[1:3], 2.0), (x[:2], 2.0), (x[:2], 3), (x[:2], 3), (x[:2], 0.5)]
    for lap in range(3):
        if lap == 2:
            monkeypatch.delattr(kernel_module, "classify")
        for view, factor in calls:
            y = tensor([0] * len(view))
            scale[1, 4](view, y, factor)
            assert y.tolist() == [value * factor for value in view.tolist()]
    assert (scale._launchers.shortcut(scale[1, 4], view, y, factor) is None) == has_guard


def test_alternating_calls_need_no_key(tensor, scale):
    """Also those of one size, and those that only PyTorch's guard tells apart."""
    x = tensor([1, 2, 3, 4])
    views = [x, x[:2], x[::2], x[:2].double(), torch.nn.Parameter(x[:2], requires_grad=False)]
    for lap in range(6):
        if lap == 5:
            scale._launchers.known.clear()
        for view in views:
            scale[1, 4](view, y := tensor([0] * len(view)), float(lap))
            assert y.tolist() == [value * lap for value in view.tolist()]
    assert not scale._launchers.known


def test_a_function_mode_is_not_called_for_an_operators_tests(tensor, scale):
    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(function)
            return function(*args, **kwargs or {})

    scaled = lw.operator(lambda x, y: scale[1, 2](x, y, 2.0))
    x, y, seen = tensor([1, 2]), tensor([0, 0]), []
    warm(scaled, x, y)
    with Counting():
        scaled(y, x)
    assert seen == [] and x.tolist() == [4, 8]


def test_layout_and_type_of_a_tensor(tensor, scale):
    base = tensor(range(16))
    for x in (base[:4], base[:3], base[1:5], base[:8:2], base[5].expand(4), base[:4].int(), base[:4]):
        y = tensor([-1] * 4)
        warm(scale[1, 32], x, y, 2)
        assert y.tolist() == ([2 * value for value in x.tolist()] + [-1])[:4]


def test_alignment(tensor):
    @lw.kernel
    def copy(x, y):
        y[0:4] = x[0:4].load()

    base, y = tensor(range(16)), tensor([0] * 4)
    for start in (0, 1, 4, 2):
        warm(copy[1, 1], base[start : start + 4], y)
        assert y.tolist() == list(range(start, start + 4))


def test_parameters_of_every_width_are_packed(tensor):
    @lw.kernel
    def gather(a: lw.i8, b: lw.f64, c: lw.f16, y, d: lw.bool_, absent, e: lw.u64, f: lw.u16, K: lw.Const, g: lw.u8):
        for i, value in enumerate((a, b, c, d, e, f, K, g)):
            y[i] = value

    y = tensor([0] * 8, torch.float64)
    for values in [(-3, 0.1, 1.5, True, 2**63, 65535, 4, 255), (4, -0.3, -2.0, False, 1, 2, 4, 3)] * 2:
        a, b, c, d, e, f, k, g = values
        gather[1, 1](a, b, c, y, d, None, e, f, k, g)
        assert tuple(y.tolist()) == values


def test_bad_arguments_are_still_refused(tensor, scale):
    x, y = tensor([1]), tensor([0])
    warm(scale[1, 1], x, y, 2)
    with pytest.raises(OverflowError, match="factor is 2147483648"):
        scale[1, 1](x, y, 2**31)
    with pytest.raises(TypeError, match="x is a sparse"):
        scale[1, 1](x.to_sparse(), y, 2)
    with pytest.raises(TypeError, match="lazily negated"):
        scale[1, 1](torch._neg_view(x), y, 2)
    with pytest.raises(ValueError, match=r"x is on the host but y is on GPU \d"):
        scale[1, 1](np.ones(1, np.float32), y, 2)
    scale[0, 1](x, y, 5)
    assert y.tolist() == [2]


def test_constants_and_closures(tensor):
    offset = 0

    @lw.kernel
    def describe(y, dtype, K: lw.Const = 1):
        y[0] = [int, float, bool].index(type(K)) + dtype.bits + offset

    y = tensor([0])
    for offset in (0, 100, 0):
        for dtype in (lw.i8, lw.f32):
            for position, constant in enumerate((1, 1.0, True)):
                warm(describe[1, 1], y, dtype, constant)
                assert y.item() == position + dtype.bits + offset


def test_remembered_launches_are_bounded(tensor, scale, monkeypatch):
    monkeypatch.setattr(entry_points, "MOST_REMEMBERED", 4)
    for n in range(1, 12):
        y = tensor([0] * n)
        scale[n, 1](tensor([1] * n), y, 2.0)
        assert y.tolist() == [2] * n
    assert len(scale._launchers.known) <= 4 and len(scale._launches) <= 4


def test_eight_threads_on_a_cold_kernel(tensor, scale, builds):
    x, outputs, start = tensor([1, 2, 3]), [tensor([[0] * 4] * 10) for _ in range(8)], threading.Barrier(8)

    def work(i):
        start.wait(60)
        for j in range(10):
            scale[1, 32](x, outputs[i][j], float(10 * i + j))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    assert torch.cat(outputs).tolist() == [[k, 2 * k, 3 * k, 0] for k in range(80)]
    assert len(builds) == 1


def test_a_hundred_row_counts_compile_once(tensor, builds):
    @lw.kernel
    def count_rows(x):
        x[0, 0] = x.shape[0]

    for rows in range(1, 101):
        x = tensor([[0] * 4] * rows)
        count_rows[1, 1](x)
        assert x[0, 0] == rows
    assert len(builds) == 1


def test_large_shared_memory_and_cluster(tensor):
    @lw.kernel
    def big(y):
        stage = lw.shared(lw.f32, 25_000)
        stage[24_999 - lw.thread_idx.x] = lw.cluster_rank
        lw.sync_threads()
        y[lw.block_idx.x] = stage[24_999]

    y = tensor([0] * 16)
    blocks = min(16, lw.target_of(y).max_cluster)
    if lw.target_of(y).shared_bytes < 100_000:
        pytest.skip("too little shared memory")
    warm(big.configure(16, 1, cluster=blocks), y)
    assert y.tolist() == [i % blocks for i in range(16)]


def test_simulate_takes_over_device_arrays(tensor, scale):
    x, buffer = tensor([1, 2, 3]), tensor([0, 0, 0, 0])
    y = buffer[:2]
    warm(scale[1, 2], x, y, 1.0)
    with lw.simulate("sm_80", strict=False) as run:
        assert lw.target_of(x).name == "sm_80"
        scale[2, 2](x, y, 2.0)
    assert [finding.kind for finding in run.findings] == ["out-of-bounds"]
    assert buffer.tolist() == [2, 4, 0, 0]


def test_simulated_device_arrays_keep_their_overlap(tensor):
    @lw.kernel
    def relay(a, b, empty):
        for i in range(a.shape[0] + empty.shape[0]):
            b[i] = a[i] + 1

    buffer = tensor([0] * 8)
    with lw.simulate():
        relay[1, 1](buffer[:6:2], buffer[2::2], tensor([]))
    assert buffer.tolist() == [0, 0, 1, 0, 2, 0, 3, 0]


def test_a_grid_that_changes_in_place(tensor, scale):
    x, y, blocks = tensor([1, 2, 3]), tensor([0, 0, 0]), torch.tensor(1)
    warm(scale[blocks, 1], x, y, 2.0)
    blocks += 1
    scale[blocks, 1](x, y, 2.0)
    assert y.tolist() == [2, 4, 0]


def test_a_card_with_fewer_sms_gets_its_own_code():
    @lw.kernel
    def count_sms(y):
        y[0] = lw.target_of(y).sm_count

    y = np.zeros(1, np.int32)
    for sm_count in (132, 114):
        with lw.simulate(dataclasses.replace(lw.target_of(y), sm_count=sm_count)):
            count_sms[1, 1](y)
        assert y[0] == sm_count


@pytest.mark.parametrize("has_guard", [True, False], ids=["with PyTorch's guard", "without"])
def test_layout_of_the_tensor_behind_a_map(tensor, monkeypatch, has_guard):
    @lw.kernel
    def rows(source, y):
        y[0] = source.shape[0]

    if not has_guard:
        monkeypatch.delattr(torch._C._dynamo.guards, "TensorGuards")
    x, y = tensor([[0] * 4] * 8), tensor([0])
    warm(rows[1, 1], source := lw.TensorMap(x, (2, 4)), y)
    with monkeypatch.context() as patch:
        patch.delattr(kernel_module, "classify")
        rows[1, 1](source, y)
    x.resize_(2, 4)
    with pytest.raises(ValueError, match="the array of source has changed its layout"):
        rows[1, 1](source, y)


def test_autograd_notices_that_a_launch_has_overwritten_what_it_saved(tensor, scale):
    for length in (2, 2, 2, 3, 2, 2):  # the first call, the shortcut and the keyed plan
        w, b = tensor([1.0] * length).requires_grad_(), tensor([2.0] * length)
        loss, untouched = (w * b).sum(), (w * w).sum()
        scale[1, 4](w.detach(), b, 3.0)
        untouched.backward()
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_a_shortcut_that_was_made_in_another_dispatch_state_is_renewed(tensor, scale):
    x, y = tensor([1.0]), tensor([0.0])
    with torch.inference_mode():
        for _ in range(2):
            scale[1, 32](x, y, 2.0)
    for _ in range(3):
        scale[1, 32](x, y, 3.0)
    scale._launchers.known.clear()
    assert scale._launchers.shortcut(scale[1, 32], x, y, 4.0) is None and y.item() == 4


@pytest.mark.parametrize("stream", [0, 7])
@pytest.mark.parametrize("context", [0, 100, 555], ids=["no context", "its own", "another"])
def test_on_a_single_gpu_a_launch_runs_once_in_its_own_context(fake, scale, context, stream):
    fake.device_count, fake.torch_stream = 1, stream
    fake.contexts.stack.append(context)
    x = torch.ones(1)
    warm(scale[1, 1], x, x, 2.0)
    assert x.item() == 8 and fake.contexts.stack[-1] == context
    fake.launch_status = fake.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES
    with pytest.raises(lw.DriverError, match="OUT_OF_RESOURCES"):
        scale[1, 1](x, x, 2.0)


@pytest.mark.gpu
def test_the_driver_leaves_a_launch_to_its_own_context(scale):
    x = torch.ones(1, device="cuda")
    warm(scale[1, 1], x, x, 2.0)
    driver = cuda.api()
    other = cuda.call(
        "cuCtxCreate", *[None] * (driver.CUDA_VERSION >= 13000), 0, cuda.call("cuDeviceGet", x.device.index)
    )
    try:
        scale[1, 1](x, x, 2.0)
        assert int(cuda.call("cuCtxGetCurrent")) == int(other)
    finally:
        cuda.call("cuCtxDestroy", other)
    with ThreadPoolExecutor(1) as thread:  # which has no context
        thread.submit(scale[1, 1], x, x, 2.0).result()
    assert x.item() == 32
