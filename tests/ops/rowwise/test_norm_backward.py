import dataclasses
import itertools

import machines
import ml_dtypes
import numpy as np
import pytest
import torch

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS
from lanewise.ops.rowwise.config import backward_config
from lanewise.runtime.watchers.dry_run import DryRun

F16, BF16, F32 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def exact(grad, x, weight, eps=1e-6, offset=0.0):
    """By PyTorch's autograd in float64."""
    weight = np.ones(x.shape[-1]) if weight is None else weight
    grad, x, weight = (torch.from_numpy(np.array(a, np.float64)).requires_grad_() for a in (grad, x, weight))
    y = x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * (weight + offset)
    return [found.numpy() for found in torch.autograd.grad(y, (x, weight), grad)]


def assert_close(found, wanted, size=None):
    """Half a unit in the last place, and a few of f32's in the terms that were added."""
    info = ml_dtypes.finfo(found.dtype)
    atol = 2e-6 * (size or np.abs(wanted).max(initial=1)) + float(info.smallest_subnormal)
    assert found.shape == wanted.shape
    np.testing.assert_allclose(found.astype(np.float64), wanted, rtol=float(info.eps) / 2, atol=atol)


def check(call, grad, x, weight, eps=1e-6, **options):
    grad_x, grad_weight = call(ops.rms_norm_backward, grad, x, weight, eps, **options)
    wanted_x, wanted_weight = exact(grad, x, weight, eps, options.get("weight_offset", 0.0))
    assert grad_x.dtype == x.dtype
    assert_close(grad_x, wanted_x + np.asarray(options.get("grad_sum", 0), np.float64))
    if weight is None or options.get("frozen_weight"):
        assert grad_weight is None
    else:
        assert grad_weight.dtype == weight.dtype
        assert_close(grad_weight, wanted_weight)
    return grad_x, grad_weight


def problem(shape, dtype=BF16, weight_type=BF16):
    return normal(shape, dtype, 2), normal(shape, dtype), weight_type and normal(shape[-1], weight_type, 1)


def on_few_sms(target="sm_90a", sm_count=2):
    """So that a few rows give each block several turns."""

    def call(operator, *args, **kwargs):
        with lw.simulate(dataclasses.replace(TARGETS[target], sm_count=sm_count), seed=1):
            return operator(*args, **kwargs)

    return call


@pytest.mark.parametrize(("dtype", "weight_type"), list(itertools.product([F16, BF16, F32], [F16, BF16, F32, None])))
def test_every_pairing_of_types(machine, dtype, weight_type):
    check(machine.call, *problem((5, 1000), dtype, weight_type))


LENGTHS = [1, 3, 250, 769, 3072, 4099, 5120, 32768, 70_001]


@pytest.mark.parametrize("n", LENGTHS)
def test_any_length(machine, n):
    check(machine.call, *problem((70 if n < 600 else 2, n)), eps=1e-2)


def test_the_lengths_cover_every_way_of_sharing_a_row():
    configs = [backward_config(n, lw.bf16, TARGETS["sm_90a"]) for n in LENGTHS]
    assert {(x.rows_per_block > 1, x.blocks_per_row > 1, x.rereads) for x in configs} == {
        (True, False, False),
        (False, False, False),
        (False, True, False),
        (False, True, True),
    }


@pytest.mark.parametrize("shape", [(400, 128), (60, 530), (11, 4096), (9, 4099), (5, 16384), (2, 70_000)])
def test_blocks_that_take_many_rows(shape):
    grad, x, weight = problem(shape, BF16, F32)
    check(on_few_sms(sm_count=8 if shape[1] > 20_000 else 2), grad, x, weight, grad_sum=normal(shape, BF16, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(40_000, 128), (3000, 4096), (1001, 4099), (999, 5120), (500, 32768), (100, 70_000)])
def test_many_rows_give_the_same_bits_every_time(shape):
    grad, x, weight = (torch.randn(s, device="cuda", dtype=torch.bfloat16) for s in (shape, shape, shape[-1:]))
    first = ops.rms_norm_backward(grad, x, weight.float())
    for _ in range(5):
        assert all(map(torch.equal, first, ops.rms_norm_backward(grad, x, weight.float())))
    x, weight = x.double().requires_grad_(), weight.double().requires_grad_()
    wanted = torch.autograd.grad(torch.nn.functional.rms_norm(x, shape[-1:], weight, 1e-6), (x, weight), grad.double())
    torch.testing.assert_close(first[0].double(), wanted[0], rtol=2**-8, atol=1e-5)
    torch.testing.assert_close(first[1].double(), wanted[1], rtol=0, atol=1e-5 * shape[0] ** 0.5)


@pytest.mark.parametrize(
    ("target", "n", "dtype"),
    [("sm_75", 96, BF16), ("sm_80", 9000, F16), ("sm_90a", 8192, BF16), ("sm_120", 20_000, BF16)],
)
def test_each_kind_of_target_simulates_and_compiles(target, n, dtype):
    grad, x, weight = problem((3, n), dtype, F32)
    check(on_few_sms(target, 4), grad, x, weight, grad_sum=grad)
    with lw.simulate(target):
        survey = DryRun(lambda: ops.rms_norm_backward(grad, x, weight, grad_sum=grad))
    for pending in survey.launches:
        assert pending.specialization.build().stack_bytes == 0


@pytest.mark.parametrize("shape", [(40,), (2, 1, 3, 2, 40), (0, 40), (3, 0, 40), (4, 0)])
def test_any_leading_shape(machine, shape):
    check(machine.call, *problem(shape, F32, F32))


VIEWS = {
    "offset by one": lambda t: t.reshape(-1)[1 : 1 + 6 * 512].reshape(6, 512),
    "transposed": lambda t: t.reshape(-1)[: 6 * 512].reshape(512, 6).T,
    "reversed": lambda t: t[5::-1, 511::-1],
    "broadcast": lambda t: np.broadcast_to(t[0, :1], (6, 512)),
    "leading axes that do not merge": lambda t: t.reshape(4, 4, 512)[:3, :2].transpose(1, 0, 2),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_give_the_same_bits(machine, view):
    grad, x, weight = view(normal((8, 1024), F16, 2)), view(normal((8, 1024), F16)), normal(1025, F16, 1)[1::2]
    x = x if x.strides[-1] else normal(x.shape, F16)  # a constant row's gradient is all cancellation
    found, _ = check(machine.call, grad, x, weight)
    np.testing.assert_array_equal(found, check(machine.call, grad.copy(), x.copy(), weight.copy())[0])


@pytest.mark.parametrize(("n", "adds"), [(768, False), (768, True), (3583, True), (4096, True), (4099, False)])
def test_a_block_that_fills_the_registers_does_not_spill(n, adds):
    grad, x, weight = map(machines.aligned, problem((2, n)))
    kernels = machines.built(lambda: ops.rms_norm_backward(grad, x, weight, grad_sum=grad if adds else None))
    assert [kernel.spill_bytes for kernel in kernels] == [0, 0]


def test_options(machine):
    grad, x, weight = problem((3, 200), F32, BF16)
    check(machine.call, grad, x, weight, 0.5, weight_offset=1, grad_sum=normal((3, 200), F32, 3))
    check(machine.call, grad, x, weight, frozen_weight=True)


def test_the_rows_that_pad_a_block_add_nothing_when_eps_is_zero(machine):
    check(machine.call, *problem((3, 64), F32, F32), eps=0.0)


def test_large_and_zero_rows(machine):
    grad, x, weight = problem((3, 4096), F16, F32)
    x[0], x[1], x[2] = 60000, 300 * x[1], 0
    check(machine.call, grad, x, weight)


@pytest.mark.parametrize("n", [24, 1001, 16384])
def test_a_row_does_not_depend_on_the_others(machine, n):
    grad, x, weight = problem((7, n), F32, F32)
    x[4], grad[6] = np.nan, np.inf
    together, _ = machine.call(ops.rms_norm_backward, grad, x, weight)
    alone, _ = machine.call(ops.rms_norm_backward, grad[5].copy(), x[5].copy(), weight)
    np.testing.assert_array_equal(alone, together[5])


def test_offsets_past_2_to_the_31_in_the_simulator():
    grad, values, weight = problem((3, 5120), F16, F16)
    x = np.zeros((3, 2**30 + 8), F16)[:, :5120]  # untouched pages take no memory
    x[:] = values
    check(on_few_sms(), grad, x, weight)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.randn(175_000, 12288, dtype=torch.float16, device="cuda")
    grad = torch.zeros_like(x)
    grad[-2:].normal_()
    weight = normal(12288, F32)
    grad_x, grad_weight = ops.rms_norm_backward(grad, x, torch.from_numpy(weight).cuda())
    wanted = exact(grad[-2:].cpu().numpy(), x[-2:].cpu().numpy(), weight)
    assert_close(grad_x[-2:].cpu().numpy(), wanted[0])
    assert_close(grad_weight.cpu().numpy(), wanted[1])


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"grad": normal((4, 8), F16)}, TypeError, "grad must be f32; found f16"),
        ({"grad": normal((8,), F32)}, ValueError, r"grad must have shape \(4, 8\)"),
        ({"grad_sum": normal((3, 8), F32)}, ValueError, "grad_sum must have shape"),
        ({"weight": normal(7, F32)}, ValueError, "weight must have shape"),
        ({"eps": -1}, ValueError, "eps must be"),
    ],
)
def test_bad_input_is_named(change, error, message):
    with pytest.raises(error, match=message):
        ops.rms_norm_backward(**{"grad": normal((4, 8), F32), "x": normal((4, 8), F32)} | change)
