from dataclasses import replace
from types import SimpleNamespace

import machines
import ml_dtypes
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ops.rowwise.test_norm import BF16, F16, F32, LENGTHS, VIEWS, normal

import lanewise as lw
import lanewise.nn
from lanewise import ops
from lanewise.ir.targets import TARGETS
from lanewise.ops.rowwise.config import forward_config
from lanewise.ops.rowwise.layer_norm import layer_norm_backward


def exact(x, weight=None, bias=None, eps=1e-5, grad=None):
    """PyTorch's result in float64, or with `grad` its gradients."""
    inputs = [y if y is None else torch.tensor(y.astype(np.float64), requires_grad=True) for y in (x, weight, bias)]
    y = F.layer_norm(inputs[0], x.shape[-1:], *inputs[1:], eps)
    if grad is None:
        return y.detach().numpy()
    y.backward(torch.tensor(grad.astype(np.float64)))
    return [y if y is None else y.grad.numpy() for y in inputs]


def assert_close(found, wanted):
    """Half a unit in the last place of the result's type, and a few of f32's of the largest for the arithmetic."""
    rtol = float(ml_dtypes.finfo(found.dtype).eps) / 2
    np.testing.assert_allclose(found.astype(np.float64), wanted, rtol=rtol, atol=1e-6 * abs(wanted).max(initial=0))


def problem(shape, dtype=BF16):
    return normal(shape, dtype) + dtype.type(0.5), normal(shape[-1], dtype, 1), normal(shape[-1], dtype, 2)


def check_gradients(call, x, weight, bias, eps=1e-5):
    grad = normal(x.shape, x.dtype, 3)
    results = call(layer_norm_backward, grad, x, weight, bias, eps, False)
    for found, wanted in zip(results, exact(x, weight, bias, eps, grad), strict=True):
        assert found is None if wanted is None else assert_close(found, wanted) is None


@pytest.mark.parametrize("n", LENGTHS)
def test_any_length(machine, n):
    x, weight, bias = problem((19 if n < 1000 else 2, n))
    assert_close(machine.call(ops.layer_norm, x, weight, bias), exact(x, weight, bias))


@pytest.mark.parametrize("shape", [(70, 3), (40, 250), (2, 3, 769), (5, 4096), (3, 20_000), (2, 70_001)])
def test_gradients(machine, shape):
    check_gradients(machine.call, *problem(shape))


@pytest.mark.parametrize("dtype", [F16, BF16, F32])
@pytest.mark.parametrize(("weight_type", "bias_type"), [(None, None), (F32, None), (None, F16), (BF16, F32)])
def test_types_and_missing_weights(machine, dtype, weight_type, bias_type):
    x = normal((5, 1000), dtype)
    weight, bias = (None if own is None else normal(1000, own, i) for i, own in enumerate((weight_type, bias_type)))
    y = machine.call(ops.layer_norm, x, weight, bias)
    assert y.dtype == dtype
    assert_close(y, exact(x, weight, bias))
    check_gradients(machine.call, x, weight, bias)


@pytest.mark.parametrize("n", [100, 4099, 40_000, 300_004])
@pytest.mark.parametrize(("dtype", "mean"), [(F16, 1e3), (F32, 1e3), (F32, -1e5)])
def test_a_mean_far_beyond_the_spread_costs_no_accuracy(machine, n, dtype, mean):
    x, weight, bias = problem((2, n), dtype)
    x = x + dtype.type(mean)
    assert_close(machine.call(ops.layer_norm, x, weight, bias), exact(x, weight, bias))
    if n < 100_000:
        check_gradients(machine.call, x, weight, bias)


@pytest.mark.parametrize("n", [100, 384, 437, 768, 16384])
def test_a_row_keeps_its_bits_beside_one_that_needs_a_second_pass(machine, n):
    x, weight, bias = problem((9, n), F32 if n < 200 else F16)
    alone = machine.call(ops.layer_norm, x, weight, bias)
    x[1::4] += 1000
    together = machine.call(ops.layer_norm, x, weight, bias)
    assert_close(together, exact(x, weight, bias))
    np.testing.assert_array_equal(together[::2], alone[::2])


@pytest.mark.parametrize(("shape", "max_cluster"), [((13, 8200), 16), ((3, 2, 20_000), 2)])
def test_persistent_clusters_take_many_rows_in_place(shape, max_cluster):
    x, weight, bias = problem(shape, F16)
    x = x.swapaxes(0, -2)
    x[1::3] += 1000
    wanted = exact(x, weight, bias)
    target = replace(TARGETS["sm_90a"], sm_count=2, max_cluster=max_cluster)
    assert forward_config(shape[-1], lw.f16, target, [SimpleNamespace(dtype=lw.f16)] * 2).is_persistent
    with lw.simulate(target, seed=1):
        assert_close(ops.layer_norm(x, weight, bias, out=x), wanted)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3001, 16384), (700, 50_000), (203, 262144)])
def test_many_long_rows_have_the_bits_of_each_alone(shape):
    x, weight, bias = (torch.randn(s, device="cuda", dtype=torch.float16) for s in (shape, shape[1], shape[1]))
    x[::3] += 1000
    y = ops.layer_norm(x, weight, bias)
    wanted = F.layer_norm(x.double(), shape[1:], weight.double(), bias.double())
    torch.testing.assert_close(y.double(), wanted, rtol=2**-11, atol=2e-5)
    assert all(torch.equal(y[i], ops.layer_norm(x[i], weight, bias)) for i in (-3, -2, -1))


def test_a_constant_row_gives_the_bias(machine):
    _, weight, bias = problem((1, 1000), F32)
    y = machine.call(ops.layer_norm, np.full((3, 1000), 0.1, F32), weight, bias)
    np.testing.assert_allclose(y, np.tile(bias, (3, 1)), atol=1e-9)


def test_rows_past_the_end_do_not_spoil_the_gradients_without_eps(machine):
    check_gradients(machine.call, *problem((3, 64), F32), eps=0.0)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_give_the_same_bits(machine, view):
    x, (_, weight, bias) = view(normal((8, 1024), F16)), problem((1, 1024), F16)
    found = machine.call(ops.layer_norm, x, weight[::2], bias[1:513])
    np.testing.assert_array_equal(found, machine.call(ops.layer_norm, x.copy(), weight[::2].copy(), bias[1:513].copy()))


@pytest.mark.parametrize("shape", [(0, 40), (4, 0)])
def test_empty(machine, shape):
    x, weight, bias = problem(shape, F32)
    assert machine.call(ops.layer_norm, x, weight, bias).shape == shape
    grad_x, grad_weight, grad_bias = machine.call(layer_norm_backward, x, x, weight, bias, 1e-5, False)
    assert grad_x.shape == shape and not grad_weight.any() and not grad_bias.any()


@pytest.mark.parametrize("target", ["sm_75", "sm_120", "gfx942"])
def test_other_chips(target):
    x, weight, bias = problem((3, 20_000))
    with lw.simulate(replace(TARGETS[target], sm_count=2), seed=1):
        assert_close(ops.layer_norm(x, weight, bias), exact(x, weight, bias))
        check_gradients(lambda function, *args: function(*args), x, weight, bias)


@pytest.mark.parametrize("n", [128, 4096, 5120, 32768, 262144])
def test_nothing_spills(n):
    x, weight, bias = map(machines.aligned, problem((2, n)))
    kernels = machines.built(lambda: (ops.layer_norm(x, weight, bias), layer_norm_backward(x, x, weight, bias, 0.1, 0)))
    assert [kernel.spill_bytes for kernel in kernels] == [0] * 3


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}, {"eps": 0.5}], ids=str)
@pytest.mark.parametrize("shape", [(24,), (3, 8)])
def test_the_module_stands_in_for_pytorchs(device, shape, options):
    theirs, ours = (library.LayerNorm(shape, **options, device=device) for library in (torch.nn, lanewise.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x, grad = torch.randn(2, 5, *shape, device=device)
    x.requires_grad_()
    torch.testing.assert_close(ours(input=x), theirs(x))
    torch.testing.assert_close(*(torch.autograd.grad(m(x), (x, *m.parameters()), grad) for m in (ours, theirs)))
    with torch.autocast(device, torch.bfloat16):
        assert ours(x.bfloat16()).dtype == theirs(x.bfloat16()).dtype
