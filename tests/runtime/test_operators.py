import contextlib
import gc
import os
import weakref
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import lanewise as lw
from lanewise.runtime import kernel as kernel_module
from lanewise.runtime.arrays import torch_internals


@pytest.fixture
def runs():
    """An entry for each time that an operator's Python ran."""
    return []


@pytest.fixture
def times(scale, runs):
    @lw.operator
    def times(x, factor=2.0, *, out=None):
        runs.append(factor)
        if out is None:
            out = lw.empty(x.shape, x.dtype, like=x)
        elif out.overlaps(x) and out.address != x.address:
            raise ValueError("out overlaps x")
        scale[1, 32](x, out, factor)
        return out

    return times


def warm(operator, *args, **kwargs):
    return [operator(*args, **kwargs) for _ in range(3)][-1]


@pytest.mark.parametrize("wrap", [np.array, torch.tensor])
def test_host_arrays_come_back_in_kind(times, wrap):
    x = wrap([1.0, 2.0])
    y = warm(times, x)
    assert (type(y), y.dtype, y.tolist()) == (type(x), x.dtype, [2, 4])
    assert times(x, out=x) is x


@pytest.mark.parametrize("layout", [lambda x: x, lambda x: x[::2], lambda x: x[:1], lambda x: x[:0]])
def test_replay_skips_the_function_and_makes_new_results(tensor, times, runs, layout):
    first = warm(times, layout(tensor([1, 2, 3, 4])))
    runs.clear()
    x = layout(tensor([5, 6, 7, 8]))
    second = times(x)
    assert runs == []
    assert second.tolist() == (2 * x).tolist() and second.is_contiguous() and second.device == x.device
    assert first.tolist() == layout(tensor([2, 4, 6, 8])).tolist()


def test_replayed_allocations_are_row_major(tensor):
    @lw.operator
    def fresh(x):
        return lw.empty(x.shape, x.dtype, like=x), lw.empty((3, 2), lw.i8, like=x)

    wide = tensor([[1] * 4] * 2)
    for x in (wide, wide[:1], wide.T, wide[:1].T, wide[:1, :3], wide[:, :1]):
        same, other = warm(fresh, x)
        assert (same.shape, same.stride(), same.dtype) == (x.shape, (x.shape[1], 1), x.dtype)
        assert (other.shape, other.stride(), other.dtype, other.device) == ((3, 2), (2, 1), torch.int8, x.device)


def test_a_private_allocator_that_has_changed_is_not_used(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    known, x = torch._C._dynamo.guards._empty_strided_cpu, torch.ones(2, dtype=torch.float16)
    assert torch_internals._allocates_on(known, x.device)
    for changed in (None, lambda shape, strides, dtype, device: None, lambda shape, strides, dtype: torch.empty(shape)):
        assert not torch_internals._allocates_on(changed, x.device)


def test_recording_keeps_no_tensor_alive(tensor, times):
    x = tensor([1])
    times(tensor([1, 2]))
    gc.disable()  # a cycle would hold GPU memory until the collector happened to run
    try:
        references = [weakref.ref(x), weakref.ref(times(x)), weakref.ref(times(x))]
        del x
        assert [reference() for reference in references] == [None] * 3
    finally:
        gc.enable()


def test_scalars_that_change(tensor, times):
    x = tensor([1])
    for factor in [2.0, 3.0, 3, True, 0.0, -0.0, np.float32(4), np.float32(5), np.int64(6), float("inf")] * 2:
        assert str(warm(times, x, factor).item()) == str(float(factor))


def test_object_that_changes_in_place(tensor, scale):
    @lw.operator
    def configured(x, out, settings):
        scale[1, 1](x, out, settings.factor)

    settings, x, out = SimpleNamespace(), tensor([1]), tensor([0])
    for settings.factor in (2.0, 3.0):
        warm(configured, x, out, settings)
        assert out.item() == settings.factor


@pytest.mark.parametrize("recorded", [0, 8, 16])
def test_overlap_is_checked_again(tensor, times, recorded):
    buffer = tensor(range(24))
    x = buffer[8:16]
    warm(times, x, 1.0, out=buffer[recorded : recorded + 8])
    before = buffer.tolist()
    for start in (4, 12):
        with pytest.raises(ValueError, match="out overlaps x"):
            times(x, 1.0, out=buffer[start : start + 8])
    assert buffer.tolist() == before


def test_in_place_call_does_not_confuse_the_next(tensor, times):
    x, y = tensor([1]), tensor([0])
    warm(times, x, out=x)
    assert times(x, out=y) is y
    assert (x.item(), y.item()) == (8, 16)


def test_gradients_are_refused_also_after_recording(tensor, times):
    x = torch.nn.Parameter(tensor([1]))
    warm(times, x.detach())
    with torch.no_grad():
        y = warm(times, x)
    assert type(y) is torch.Tensor and not y.requires_grad and y.item() == 2
    with pytest.raises(ValueError, match="x requires a gradient"):
        times(x)


def test_written_tensor_gets_a_new_version(tensor, times):
    x, out, weight = tensor([1]), tensor([0]), tensor([1]).requires_grad_()
    for _ in range(4):
        loss = (weight * out).sum()
        times(x, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
    assert x._version == 0


def test_inference_mode(tensor, times):
    with torch.inference_mode():
        assert warm(times, tensor([1]), out=tensor([0])).item() == 2


class Pair(NamedTuple):
    once: Any
    more: Any


def test_nested_operators_and_structured_results(tensor, times, runs):
    @lw.operator
    def powers(x):
        once = times(x)
        return Pair(once, [times(once), None, x.ndim])

    warm(powers, tensor([1]))
    runs.clear()
    result = powers(tensor([3]))
    assert runs == []
    assert (result.once.item(), result.more[0].item(), result.more[1:]) == (6, 12, [None, 1])


def test_guard_of_a_later_kernel_is_checked_before_the_first_runs(tensor, scale):
    step = 1

    @lw.kernel
    def add(x):
        x[0] += step

    @lw.operator
    def double_and_add(x):
        scale[1, 1](x, x, 2.0)
        add[1, 1](x)

    x = tensor([0])
    warm(double_and_add, x)
    step = 100
    double_and_add(x)
    assert x.item() == 7 * 2 + 100


@pytest.mark.parametrize("through_operator", [False, True])
def test_launch_on_the_functions_own_tensor_is_never_skipped(tensor, scale, times, through_operator):
    counter = tensor([1])

    def double():
        return times(counter, out=counter) if through_operator else scale[1, 1](counter, counter, 2.0)

    @lw.operator
    def outer(x):
        double()

    warm(double)
    warm(outer, tensor([0]))
    assert counter.item() == 2**6


def test_simulation_is_neither_recorded_nor_bypassed(tensor, times, runs):
    x = tensor([1])
    with lw.simulate():
        assert warm(times, x).item() == 2
    assert warm(times, tensor([2])).item() == 4
    runs.clear()
    with lw.simulate():
        assert times(x).item() == 2
    assert len(runs) == 1


def test_what_an_operator_cannot_be_or_return():
    x = np.zeros(4)
    with pytest.raises(TypeError, match=r"\*arrays"):
        lw.operator(lambda *arrays: None)
    with pytest.raises(ValueError, match="returns a view"):
        lw.operator(lambda x: x.as_strided((2,), (2,)))(x)
    with pytest.raises(TypeError, match="returns a dict"):
        lw.operator(lambda x: {"x": x})(x)
    with pytest.raises(ValueError, match="reaches outside"):
        lw.operator(lambda x: x.as_strided((3,), (2,)))(x)
    with pytest.raises(TypeError, match="dtype must be"):
        lw.operator(lambda x: lw.empty((1,), np.complex64, like=x))(x)
    with pytest.raises(TypeError, match="like must be"):
        lw.empty((1,), lw.f32, like=x)


def test_an_address_that_is_passed_on_or_returned_is_not_replayed(tensor):
    @lw.kernel
    def keep(y, address: lw.i64):
        y[0] = address

    passes = lw.operator(lambda x, y: keep[1, 1](y, x.address + 4))
    returns = lw.operator(lambda x: (x, x.address))
    y, inputs = tensor([0], torch.int64), [tensor([1, 2]) for _ in range(4)]
    for x in inputs:
        passes(x, y)
        assert y.item() - 4 == returns(x)[1] == x.data_ptr()


def test_a_remembered_call_is_not_left_out_of_a_trace(tensor, times):
    offered = lw.with_custom_op(times, lambda x, factor, *, out: x * factor)
    warm(offered, tensor([1, 2]))
    assert make_fx(lambda x: offered(x))(tensor([1, 2]))(tensor([3, 4])).tolist() == [6, 8]


def test_torch_compile_stays_out_of_operators_and_launches(times, scale, monkeypatch):
    def both(x):
        scale[1, 2](times(x + 1), y := torch.empty(2), 3.0)
        return y + 1

    compiled = []
    monkeypatch.setattr(kernel_module, "classify", spy(kernel_module.classify, compiled))
    assert torch.compile(both, backend="eager")(torch.tensor([1.0, 2.0])).tolist() == [13, 19]
    assert compiled == [False, False]


def spy(function, compiled):
    def spied(*args):
        compiled.append(torch.compiler.is_dynamo_compiling())
        return function(*args)

    return spied


@pytest.mark.parametrize("dtype", [lw.f16, np.float16, torch.float16])
def test_empty_takes_one_extent_and_any_name_for_a_type(dtype):
    made = lw.operator(lambda x: lw.empty(3, dtype, like=x))(np.zeros(1))
    assert (made.shape, made.dtype) == ((3,), np.float16)


def test_a_replay_notices_what_the_host_code_reads(fake):
    factor = [2.0]

    @lw.operator
    def host(x):
        return factor[0] if x.size else None

    x = torch.ones(4)
    assert [host(x) for _ in range(3)] == [2.0] * 3
    factor[0] = 3.0
    assert host(x) == 3.0


def test_host_code_that_cannot_be_watched_runs_at_every_call(fake, monkeypatch):
    @lw.operator
    def host(x):
        return os.environ["LANEWISE_TEST_FACTOR"]

    for factor in "2223":
        monkeypatch.setenv("LANEWISE_TEST_FACTOR", factor)
        with pytest.warns(lw.PerformanceWarning, match="host runs its host code at every call"):
            assert host(torch.ones(4)) == factor


@pytest.mark.parametrize("new", [np.zeros, torch.zeros])
def test_empty_lays_out_its_axes_in_the_order_given(new):
    made = lw.operator(lambda x, order: lw.empty((2, 3, 4), x.dtype, like=x, order=order))
    assert torch.as_tensor(made(new(1), (1, 2, 0))).stride() == (1, 8, 2)
    with pytest.raises(ValueError, match="order must list each of the 3 axes once"):
        made(new(1), (0, 0, 1))


def test_a_replay_follows_the_arrays_of_a_table(tensor):
    @lw.kernel
    def number(arrays):
        lw.pick(arrays, lw.block.index)[0] += lw.block.index + 1

    @lw.operator
    def numbered(arrays):
        number[len(arrays), 1](arrays)

    sets = [tuple(tensor([10 * i]) for _ in range(3)) for i in range(4)]
    for arrays in sets:
        numbered(arrays)
    assert [[x.item() for x in arrays] for arrays in sets] == [[10 * i + 1, 10 * i + 2, 10 * i + 3] for i in range(4)]
    assert all(x._version for x in sets[-1])
