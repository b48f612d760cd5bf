import dataclasses
import itertools
import re

import ml_dtypes
import numpy as np
import pytest
import torch

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS
from lanewise.runtime.watchers.dry_run import DryRun

F16, BF16, F32 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def problem(rows, n, k, dtype=BF16, gamma_type=BF16, weight_type=None):
    weight = (normal((n, k), F32, 2) / max(k, 1) ** 0.5).astype(weight_type or dtype)
    return normal((*np.atleast_1d(rows), k), dtype), gamma_type and normal(k, gamma_type, 1), weight


def exact(x, gamma, weight, eps=1e-6, residual=None, activation=None):
    """In float64, with the norm rounded twice. Where the first rounding is nearly a tie, f32 may go the other way."""
    values, weight = x.astype(np.float64), weight.astype(np.float64)
    doubt = np.zeros_like(values)
    if gamma is not None and x.size:
        values = values / np.sqrt((values * values).mean(-1, keepdims=True) + eps)
        low, values, high = (
            ((values * nudge).astype(x.dtype).astype(np.float64) * gamma.astype(np.float64)).astype(x.dtype)
            for nudge in (1 - 5e-7, 1, 1 + 5e-7)
        )
        values, doubt = values.astype(np.float64), np.abs(high.astype(np.float64) - low.astype(np.float64))
    sums, slack = values @ weight.T, (doubt + 2e-6 * np.abs(values)) @ np.abs(weight.T)
    if activation:
        (gate, up), (gate_slack, up_slack) = np.split(sums, 2, -1), np.split(slack, 2, -1)
        sums, slack = gate * (1 + np.tanh(gate / 2)) / 2 * up, 1.2 * gate_slack * np.abs(up) + up_slack * np.abs(gate)
    return sums + (0 if residual is None else residual.astype(np.float64)), slack


def check(call, x, gamma, weight, **options):
    wanted, slack = exact(x, gamma, weight, *(options.get(*pair) for pair in DEFAULTS.items()))
    y = call(ops.rms_norm_linear, x, gamma, weight, **options)
    assert (y.dtype, y.shape) == (x.dtype, wanted.shape)
    info = ml_dtypes.finfo(y.dtype)
    allowed = slack + (float(info.eps) / 2 + 1e-6) * np.abs(wanted) + float(info.smallest_subnormal)
    assert (np.abs(y.astype(np.float64) - wanted) <= allowed).all()
    return y


DEFAULTS = {"eps": 1e-6, "residual": None, "activation": None}
TYPES = [F16, BF16, F32]


@pytest.mark.parametrize(("dtype", "other"), list(itertools.product(TYPES, TYPES)))
def test_every_pairing_of_types(machine, dtype, other):
    check(machine.call, *problem(2, 20, 200, dtype, other, other), residual=normal((2, 20), other, 3))


@pytest.mark.parametrize("k", [0, 1, 3, 576, 769, 4099, 6400, 20_000])
def test_any_depth(machine, k):
    check(machine.call, *problem(1, 19, k), constant_weights=True)


@pytest.mark.parametrize(("rows", "dtype"), [(1, BF16), (5, BF16), (9, BF16), (17, BF16), (11, F32)])
@pytest.mark.parametrize("has_norm", [False, True])
def test_the_gate_and_the_residual(machine, rows, dtype, has_norm):
    x, gamma, weight = problem(rows, 2 * 37, 320, dtype, dtype if has_norm else None)
    options = {"activation": "swiglu"} if has_norm else {}
    residual = normal((rows, 37 if has_norm else 74), dtype, 3)
    y = check(machine.call, x, gamma, weight, eps=0.1, residual=residual, **options)
    machine.call(ops.rms_norm_linear, x, gamma, weight, 0.1, residual=residual, out=residual, **options)
    np.testing.assert_array_equal(residual, y)


@pytest.mark.parametrize(
    ("target", "rows", "n", "k", "constant"),
    [
        ("sm_90a", 1, 70, 3000, True),
        ("sm_90a", 8, 44, 4096, False),
        ("sm_90a", 1, 530, 64, False),
        ("sm_80", 2, 70, 3000, True),
    ],
)
def test_blocks_that_take_many_tiles(target, rows, n, k, constant):
    def call(operator, *args, **kwargs):
        with lw.simulate(dataclasses.replace(TARGETS[target], sm_count=1), seed=1):
            return operator(*args, **kwargs)

    check(call, *problem(rows, n, k), residual=normal((rows, n), BF16, 3), constant_weights=constant)


def test_many_rows_are_the_norm_and_then_the_product(machine):
    x, gamma, weight = problem((2, 20), 24, 128)
    normalised = machine.call(ops.rms_norm, x, gamma, round_before_weight=True)
    np.testing.assert_array_equal(check(machine.call, x, gamma, weight), machine.call(ops.matmul, normalised, weight.T))


@pytest.mark.parametrize(("k", "dtype", "gamma_type"), [(2000, F32, F32), (10240, BF16, BF16), (10240, BF16, None)])
def test_a_row_does_not_depend_on_the_others(machine, k, dtype, gamma_type):
    x, gamma, weight = problem(8, 16, k, dtype, gamma_type)
    x[2], x[4] = np.nan, np.inf
    together = machine.call(ops.rms_norm_linear, x, gamma, weight)
    np.testing.assert_array_equal(check(machine.call, x[5:7].copy(), gamma, weight), together[5:7])


@pytest.mark.parametrize("rows", [(), (2, 1, 2), (0,), (3, 0)])
def test_any_leading_shape(machine, rows):
    x, gamma, weight = problem(1, 12, 40, F32, F32)
    check(machine.call, normal((*rows, 40), F32), gamma, weight)
    check(machine.call, normal((*rows, 40), F32), gamma, weight[:0])


VIEWS = {
    "offset by one": lambda t, m, n: t.reshape(-1)[1 : 1 + m * n].reshape(m, n),
    "row-strided": lambda t, m, n: t[:m, :n],
    "transposed": lambda t, m, n: t[:n, :m].T,
    "reversed": lambda t, m, n: t[m - 1 :: -1, n - 1 :: -1],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_give_the_same_bits_and_leave_their_surroundings_alone(machine, view):
    x, gamma, weight = problem(3, 18, 96, F16, F16)
    expected, buffer = np.full((128, 128), 7, F16), np.full((128, 128), 7, F16)
    view(expected, 3, 18)[...] = check(machine.call, x, gamma, weight)
    views = [view(np.full((128, 128), np.nan, F16), *given.shape) for given in (x, gamma[None], weight)]
    views[0][...], views[1][...], views[2][...] = x, gamma, weight
    machine.call(ops.rms_norm_linear, views[0], views[1][0], views[2], out=view(buffer, 3, 18))
    np.testing.assert_array_equal(buffer, expected)


@pytest.mark.parametrize("rows", [2, 5])
def test_leading_axes_that_do_not_merge(machine, rows):
    x, gamma, weight = problem((3, rows), 16, 64)
    residual = normal((rows, 3, 8), BF16, 3)
    check(machine.call, x.transpose(1, 0, 2), gamma, weight, residual=residual, activation="swiglu")


def test_large_f16_rows_and_gates_do_not_overflow(machine):
    x, gamma, weight = problem(3, 16, 256, F16, F16)
    x[0], x[1] = 60000, 0
    check(machine.call, x, gamma, weight * 60, activation="swiglu")


@pytest.mark.parametrize(("target", "k"), [("sm_75", 512), ("sm_86", 5120), ("sm_90a", 8192), ("sm_120", 5120)])
def test_each_kind_of_target_simulates_and_compiles(target, k):
    x, gamma, weight = problem(8, 8, k)
    with lw.simulate(target, seed=1):
        check(lambda operator, *args, **kwargs: operator(*args, **kwargs), x, gamma, weight, activation="swiglu")
        (pending,) = DryRun(lambda: ops.rms_norm_linear(x, gamma, weight, activation="swiglu")).launches
    built = lw.Compiled(pending.specialization)
    assert built.local_bytes == 0
    assert all(".128" in access for access in re.findall(r"\bLDG\S*", built.assembly) if access != "LDGDEPBAR")


def test_offsets_past_2_to_the_31_in_the_simulator():
    x, gamma, values = problem(1, 3, 512, F16, F16)
    weight = np.zeros((3, 2**30 + 8), F16)[:, :512]  # untouched pages take no memory
    weight[:] = values
    check(lambda operator, *args: operator(*args), x, gamma, weight)


@pytest.mark.gpu
def test_a_weight_of_more_than_2_to_the_31_elements():
    x, gamma, _ = problem(2, 1, 1024, F16, F16)
    weight = torch.randn(2**21 + 9, 1024, dtype=torch.float16, device="cuda")

    def call(operator, x, gamma, _):
        return operator(torch.from_numpy(x).cuda(), torch.from_numpy(gamma).cuda(), weight)[:, -99:].cpu().numpy()

    check(call, x, gamma, weight[-99:].cpu().numpy())


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "constant"), [(1, True), (1, False), (8, True)])
def test_a_captured_chain_of_dependent_launches_sees_each_result(rows, constant):
    def new(*shape):
        return torch.randn(shape, dtype=torch.bfloat16, device="cuda")

    first, gamma, up, down = new(rows, 2560), new(2560), new(12800, 2560) / 50, new(2560, 6400) / 80

    def run(wait):
        x = first
        for _ in range(10):
            hidden = ops.rms_norm_linear(x, gamma, up, activation="swiglu", constant_weights=constant)
            wait()
            x = ops.rms_norm_linear(hidden, None, down, residual=x, constant_weights=constant)
            wait()
        return x

    run(lambda: None)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = run(lambda: None)
    first.normal_()
    graph.replay()
    assert torch.equal(replayed, run(torch.cuda.synchronize))


@pytest.mark.gpu
def test_weights_that_the_previous_kernel_writes_are_awaited():
    x, gamma, source = (torch.randn(s, dtype=torch.bfloat16, device="cuda") for s in ((1, 4096), 4096, (8192, 4096)))
    wanted, weight = ops.rms_norm_linear(x, gamma, ops.rms_norm(source)), torch.empty_like(source)
    for _ in range(10):
        weight.zero_()
        assert torch.equal(ops.rms_norm_linear(x, gamma, ops.rms_norm(source, out=weight)), wanted)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda out: {"x": np.zeros((2, 8))}, TypeError, "x must be f16 or bf16 or f32"),
        (lambda out: {"gamma": np.ones(7, F32)}, ValueError, r"gamma must have shape \(8,\)"),
        (lambda out: {"weight": None}, TypeError, "weight must be an array"),
        (lambda out: {"weight": np.ones((8, 6), F32)}, ValueError, r"weight must have shape \(N, 8\)"),
        (lambda out: {"weight": np.ones(8, F32)}, ValueError, "weight must have shape"),
        (lambda out: {"activation": "relu"}, ValueError, "activation must be"),
        (lambda out: {"activation": "swiglu", "weight": np.ones((5, 8), F32)}, ValueError, "rows are even"),
        (lambda out: {"residual": np.ones(8, F32)}, ValueError, "residual must have shape"),
        (lambda out: {"eps": -1.0}, ValueError, "eps must be"),
        (lambda out: {"out": out[:1]}, ValueError, "out must have shape"),
        (lambda out: {"x": out}, ValueError, "out overlaps x"),
        (lambda out: {"residual": out[::-1]}, ValueError, "out overlaps residual without being the same view"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(change, error, message):
    (x, gamma, weight), out = problem(2, 8, 8, F32, F32), np.full((2, 8), 7, F32)
    with pytest.raises(error, match=message):
        ops.rms_norm_linear(**{"x": x, "gamma": gamma, "weight": weight, "out": out} | change(out))
    assert (out == 7).all()
