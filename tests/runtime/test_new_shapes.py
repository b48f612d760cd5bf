"""An operator's first calls: for shapes that it has not seen, and with kernels that are not built yet."""

import gc
import os
import sys
import threading
import weakref

import pytest
import torch

import lanewise as lw
from lanewise import ops
from lanewise.codegen import nvrtc
from lanewise.ops.gemm import hopper, launch, split_k
from lanewise.runtime.arrays import tensor_map
from lanewise.runtime.compilation import traces
from lanewise.runtime.kernel import Launch
from lanewise.runtime.launch import entry_points
from lanewise.runtime.operators import _RECORDED_AT_ONCE

FACTOR = 2.0


@pytest.fixture
def scaled(scale):
    """An operator that has used up its recordings. `runs` has an item for each run of its host code."""
    runs = []

    @lw.operator
    def scaled(x, factor: lw.f32 = 2.0, out=None):
        runs.append(x.shape)
        y = out or lw.empty(x.shape, x.dtype, like=x)
        scale[lw.cdiv(x.size, 32), 32](x, y, factor)
        return y

    for n in range(_RECORDED_AT_ONCE + 2):
        scaled(torch.zeros(1001 + 4 * n))
    runs.clear()
    return scaled, runs


def test_a_shape_is_recorded_when_it_comes_back(fake, scaled, monkeypatch):
    scaled, runs = scaled
    with monkeypatch.context() as patch:
        patch.setattr(Launch, "_select", None)  # one launcher serves all sizes
        for n in (5, 9, 33):
            assert scaled(torch.arange(float(n)), 3.0).tolist() == [3.0 * i for i in range(n)]
    for factor in (1.0, 2.0, 3.0):
        assert scaled(torch.arange(5.0), factor).tolist() == [factor * i for i in range(5)]
    assert runs == [(5,), (9,), (33,), (5,)]


def test_an_unrecorded_call_makes_every_distinction(fake, scaled):
    scaled, _ = scaled
    data = torch.arange(200.0)
    for n in (7, 8, 11, 12):  # each kind twice
        for x in (data[:n], data[1 : n + 1], data[: 3 * n : 3], data[: 4 * n : 4], data[:n].double()):
            assert torch.equal(scaled(x), 2 * x)
    for n in (13, 17):
        scaled(data[:n], out=(out := torch.zeros(n)))
        assert out._version == 1
    with pytest.raises(OverflowError, match="factor"):
        scaled(data[:21], 1e300)
    with lw.simulate() as run:
        launched = len(fake.launches)
        scaled(data[:25])
    assert len(fake.launches) == launched and not run.findings


def test_an_unrecorded_call_sees_a_changed_global(fake, monkeypatch):
    @lw.kernel
    def fill(y):
        y[0] = FACTOR

    filled = lw.operator(lambda y: fill[1, 1](y))
    for n in range(_RECORDED_AT_ONCE + 6):
        monkeypatch.setattr(sys.modules[__name__], "FACTOR", 5.0 if n > _RECORDED_AT_ONCE + 3 else 2.0)
        filled(y := torch.zeros(4 * n + 1))
        assert y[0] == FACTOR


def test_memory_is_bounded_however_many_shapes_come(fake, monkeypatch):
    monkeypatch.setattr(entry_points, "MOST_REMEMBERED", 32)
    monkeypatch.setattr(tensor_map, "_MOST_LAYOUTS", 32)
    monkeypatch.setattr(fake, "cuLaunchKernelEx", lambda *_: (fake.CUresult.CUDA_SUCCESS,))

    @lw.kernel
    def touch(boxes, y):
        y[0, 0] = boxes.shape[0]

    @lw.operator
    def touched(x):
        touch[x.shape[0], 1](lw.TensorMap(x, (1, 4)), y := lw.empty(x.shape, x.dtype, like=x))
        return y

    data = torch.zeros(2000, 4)
    counts = []
    for start in (1, 641, 1281):
        for n in range(start, start + 640):
            result = weakref.ref(touched(data[:n]))
            touched(data[:n])
        fake.maps.clear()
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert result() is None and counts[2] - counts[0] < 640


@pytest.fixture
def steps():
    """Two kernels that have never been built."""

    @lw.kernel
    def double(x, y):
        y[lw.thread_idx.x] = x[lw.thread_idx.x] * 2

    @lw.kernel
    def increment(x, y):
        y[lw.thread_idx.x] = x[lw.thread_idx.x] + FACTOR

    return double, increment


def test_an_operators_kernels_are_built_at_once_and_launched_in_order(fake, builds, steps, scale, monkeypatch):
    double, increment = steps

    @lw.operator
    def chain(x):
        a, b, c = (lw.empty(4, x.dtype, like=x) for _ in range(3))
        double[1, 4](x, a)
        scale[1, 4](a, b, 10.0)
        increment[1, 4](b, c)
        return c

    scale[1, 4](torch.ones(4), torch.ones(4), 1.0)
    both, build = threading.Barrier(2), nvrtc.build
    monkeypatch.setattr(nvrtc, "build", lambda *args: (both.wait(60), build(*args))[1])
    monkeypatch.setattr("lanewise.runtime.compilation.compiled._spare_cores", threading.Semaphore(2))
    for _ in range(3):
        assert chain(torch.arange(4.0)).tolist() == [2, 22, 42, 62]
    assert len(builds) == 3


def test_a_launch_that_waits_has_what_the_kernel_read_when_it_was_made(fake, builds, steps):
    _, increment = steps

    @lw.operator
    def twice(x):
        global FACTOR
        FACTOR = 10.0
        increment[1, 4](x, x)
        FACTOR = 2.0
        increment[1, 4](x, x)

    twice(x := torch.zeros(4))
    assert x.tolist() == [12] * 4


def test_host_code_that_can_read_an_array_waits_for_no_queue(fake, builds, steps):
    double, increment = steps

    @lw.operator
    def peek(x):
        double[1, 4](x, x)
        increment[1, 4](x, own := torch.zeros(4))
        return own.tolist()

    assert peek(torch.ones(4)) == [4] * 4


def test_an_error_in_host_code_leaves_what_it_would_with_built_kernels(fake, builds, steps):
    double, _ = steps

    @lw.operator
    def fails(x):
        double[1, 4](x, x)
        raise KeyError("late")

    for _ in range(2):
        with pytest.raises(KeyError, match="late"):
            fails(x := torch.ones(4))
        assert x.tolist() == [2] * 4 and not entry_points.watched.get()


def test_a_build_that_fails_is_the_callers_error_and_launches_nothing(fake, builds, steps):
    double, _ = steps

    @lw.asm("neg.f33 $out, $x;", effects={})
    def nonsense(x: lw.f32) -> lw.f32:
        return -x

    @lw.kernel
    def broken(x):
        x[0] = nonsense(x[0])

    @lw.operator
    def both(x):
        double[1, 4](x, x)
        broken[1, 4](x)

    with pytest.raises(lw.CompileError, match="f33"):
        both(torch.ones(4))
    assert not fake.launches


def test_a_prepared_kernel_is_built_once_and_never_for_a_simulation(fake, builds, steps):
    double, increment = steps
    x = torch.ones(4)
    with lw.simulate():
        assert not increment[1, 4].prepare(x, x)
    assert double[1, 4].prepare(x, x) and not fake.launches
    double[1, 4](x, x)
    assert x.tolist() == [2] * 4 and len(builds) == 1 and not double[1, 4].prepare(x, x)


def test_an_attacher_takes_the_calls_that_need_only_gradients(tensor, scale):
    asked = []

    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, made):
            result, ctx.factor = made
            return result

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.factor, None

    @lw.operator
    def launch(x, factor):
        scale[1, 32](x, y := lw.empty(x.shape, x.dtype, like=x), factor)
        return y

    def attacher(x, factor):
        asked.append(factor)
        return None if factor < 0 else lambda result, x, factor: Scaled.apply(x, (result, factor))

    scaled = lw.with_custom_op(launch, lambda x, factor: "the custom op", attacher=attacher)
    scaled(tensor([1.0]), 3.0)
    for _ in range(3):
        x = tensor([1.0, 2.0]).requires_grad_()
        with torch.no_grad():
            assert not scaled(x, 3.0).requires_grad
        (y := scaled(x, 3.0)).sum().backward()
        assert (y.tolist(), x.grad.tolist()) == ([3, 6], [3, 3])
    assert asked == [3.0] and scaled(x, -1.0) == "the custom op"
    with torch.autocast(x.device.type):
        assert scaled(x, 3.0) == "the custom op"


@pytest.mark.gpu
def test_matmul_has_the_same_bits_before_and_after_its_menu_is_prepared():
    generator = torch.Generator("cuda").manual_seed(0)
    rows, weight = (torch.randn(n, 1160, generator=generator, device="cuda", dtype=torch.bfloat16) for n in (4200, 520))
    counts = range(35, 4200, 83)
    first = [ops.matmul(rows[:m], weight.T) for m in counts]
    for m, result in zip(counts, first, strict=True):
        torch.testing.assert_close(result.double(), rows[:m].double() @ weight.T.double(), rtol=2**-7, atol=1e-2)
        assert all(torch.equal(result, ops.matmul(rows[:m], weight.T)) for _ in range(2))


def test_a_weights_menu_is_compiled_by_the_call_that_misses_and_never_by_a_warm_process(fake, builds, monkeypatch):
    def run_afresh():
        launch._use_of.cache_clear()
        for kernel in (hopper.gemm_hopper, split_k.split_k_reduce):
            kernel._specializations.clear()
            kernel._launchers.known.clear()
        matmul = lw.operator(ops.matmul.__wrapped__)
        for m in row_counts:
            matmul(torch.empty(m, 256, dtype=torch.float16), weight.T)
        for thread in threading.enumerate():
            if thread.name.startswith("lanewise"):
                thread.join()
        return len(hopper.gemm_hopper._specializations._known)

    monkeypatch.setattr(fake, "cuLaunchKernelEx", lambda *_: (fake.CUresult.CUDA_SUCCESS,))
    monkeypatch.setattr(traces, "IMPORTED_AT", float("inf"))
    monkeypatch.setattr(traces, "_source_digest", lambda: "this release")
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    weight, row_counts = torch.empty(1024, 256, dtype=torch.float16), (1, 2, 100)
    try:
        assert run_afresh() == len(builds) > 2
        compiled = len(builds)
        assert (run_afresh(), len(builds)) == (2, compiled)
    finally:
        row_counts = ()
        run_afresh()  # these launchers hold the fake driver
