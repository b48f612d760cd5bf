import itertools
import re

import machines
import ml_dtypes
import numpy as np
import pytest
import torch

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS
from lanewise.ops.rowwise.config import forward_config

F16, BF16, F32 = np.dtype(np.float16), np.dtype(ml_dtypes.bfloat16), np.dtype(np.float32)


def normal(shape, dtype, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def exact(x, weight=None, eps=1e-6, offset=0.0):
    x = x.astype(np.float64)
    y = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + eps)
    return y if weight is None else y * (weight.astype(np.float64) + offset)


def assert_rounds_to(y, expected):
    """Half a unit in the last place of the result's type, and a few of f32's for the arithmetic."""
    info = ml_dtypes.finfo(y.dtype)
    rtol, atol = float(info.eps) / 2 + 1e-6, float(info.smallest_subnormal)
    np.testing.assert_allclose(y.astype(np.float64), expected, rtol=rtol, atol=atol)


@pytest.mark.parametrize(("dtype", "weight_type"), list(itertools.product([F16, BF16, F32], [F16, BF16, F32, None])))
def test_every_pairing_of_types(machine, dtype, weight_type):
    x, weight = normal((5, 1000), dtype), None if weight_type is None else normal(1000, weight_type, 1)
    y = machine.call(ops.rms_norm, x, weight)
    assert (y.dtype, y.shape) == (dtype, x.shape)
    assert_rounds_to(y, exact(x, weight))


LENGTHS = [1, 3, 8, 22, 64, 128, 250, 256, 437, 512, 769, 1024, 1028, 4096, 4099, 5120]
LENGTHS += [16384, 20_000, 32768, 40_001, 131072, 200_000, 262144, 600_008]


@pytest.mark.parametrize("n", LENGTHS)
def test_any_length(machine, n):
    x, weight = normal((19 if n < 1000 else 3, n), BF16), normal(n, BF16, 1)
    assert_rounds_to(machine.call(ops.rms_norm, x, weight), exact(x, weight))


def test_the_lengths_cover_every_way_of_sharing_a_row():
    configs = [forward_config(n, lw.bf16, TARGETS["sm_90a"]) for n in LENGTHS]
    assert {config.threads_per_row for config in configs} >= {8, 16, 32, 64, 128, 256}
    assert {config.blocks_per_row for config in configs} >= {1, 2, 4, 8, 16}
    assert {config.vector for config in configs} == {1, 2, 4, 8}
    assert {config.rereads for config in configs} == {False, True}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("n", "dtype"), [(96, F32), (4099, F16), (8192, BF16), (150_000, BF16)])
def test_every_target_simulates_and_compiles(target, n, dtype):
    x, weight = normal((2, n), dtype), normal(n, dtype, 1)
    with lw.simulate(target, seed=1):
        y = ops.rms_norm(x, weight)
    assert_rounds_to(y, exact(x, weight))
    (built,) = machines.built(lambda: ops.rms_norm(x, weight), target)
    assert (built.spill_bytes, built.local_bytes) == (0, 0)
    if n % 8 == 0:
        accesses = re.findall(r"\b(?:LDG\.|LDGSTS|STG|global_load|global_store)\S*", built.assembly)
        assert accesses and all(".128" in access or "dwordx4" in access for access in accesses)


@pytest.mark.parametrize("shape", [(40,), (2, 3, 40), (2, 1, 3, 2, 40), (0, 40), (3, 0, 40), (4, 0)])
def test_any_leading_shape(machine, shape):
    x, weight = normal(shape, F32), normal(shape[-1], F32, 1)
    y = machine.call(ops.rms_norm, x, weight)
    assert y.shape == shape
    if x.size:
        assert_rounds_to(y, exact(x, weight))


VIEWS = {
    "offset by one": lambda t: t.reshape(-1)[1 : 1 + 6 * 512].reshape(6, 512),
    "row-strided": lambda t: t.reshape(-1)[: 6 * 515].reshape(6, 515)[:, :512],
    "transposed": lambda t: t.reshape(-1)[: 6 * 512].reshape(512, 6).T,
    "every other": lambda t: t[:6, ::2],
    "reversed": lambda t: t[5::-1, 511::-1],
    "leading axes that do not merge": lambda t: t.reshape(4, 4, 512)[:3, :2].transpose(1, 0, 2),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_give_the_same_bits_and_leave_their_surroundings_alone(machine, view):
    x, weight = view(normal((8, 1024), F16)), normal(1025, F16, 1)[1::2]
    buffer, expected = (np.full((8, 1024), 7, F16) for _ in range(2))
    out = view(buffer)
    assert machine.call(ops.rms_norm, x, weight, out=out) is out
    assert_rounds_to(out, exact(x, weight))
    view(expected)[...] = machine.call(ops.rms_norm, x.copy(), weight.copy())
    np.testing.assert_array_equal(buffer, expected)


@pytest.mark.parametrize("n", [530, 1028])
def test_narrow_vectors_give_the_same_bits_at_any_alignment(machine, n):
    """One buffer and one shape, so that only the address tells the calls apart."""
    values, weight = normal((5, n), F16), normal(n, F16, 1)
    wanted = machine.call(ops.rms_norm, values, weight)
    assert_rounds_to(wanted, exact(values, weight))
    buffer = machines.aligned(np.zeros(values.size + 4, F16))
    for offset in (4, 2, 1):
        x = buffer[offset : offset + values.size].reshape(values.shape)
        x[...] = values
        np.testing.assert_array_equal(machine.call(ops.rms_norm, x, weight), wanted)


@pytest.mark.parametrize(("n", "access"), [(530, ".E"), (1028, ".E.64")])
def test_rows_of_even_length_move_in_whole_words(n, access):
    x = machines.aligned(normal((5, n), F16))
    forward, backward, _ = machines.built(lambda: (ops.rms_norm(x, x[0]), ops.rms_norm_backward(x, x, x[0])))
    for kernel in (forward, backward):
        assert set(re.findall(r"\bLDG(\S+)", kernel.assembly)) == {access}


def test_a_broadcast_input(machine):
    x = np.broadcast_to(normal(300, F32), (4, 300))
    assert_rounds_to(machine.call(ops.rms_norm, x, out=np.empty((4, 300), F32)), exact(x))


@pytest.mark.parametrize("n", [300, 600_000])
def test_in_place(machine, n):
    x = normal((2, n), F16)
    expected = exact(x)
    machine.call(ops.rms_norm, x, out=x)
    assert_rounds_to(x, expected)


def test_large_f16_rows_do_not_overflow_and_a_zero_row_stays_zero(machine):
    x = np.repeat(np.array([[300], [60000], [0]], F16), 4096, axis=1)
    np.testing.assert_array_equal(machine.call(ops.rms_norm, x), np.repeat([[1], [1], [0]], 4096, axis=1))


@pytest.mark.parametrize("n", [24, 4099, 32768])
def test_a_row_does_not_depend_on_the_others(machine, n):
    x = normal((21, n), F32)
    x[4], x[6] = np.nan, np.inf
    together = machine.call(ops.rms_norm, x)
    for row in (0, 5, 20):
        np.testing.assert_array_equal(machine.call(ops.rms_norm, x[row].copy()), together[row])


def test_eps_and_weight_offset(machine):
    x, weight = normal((3, 200), F32), normal(200, BF16, 1)
    assert_rounds_to(machine.call(ops.rms_norm, x, weight, 0.5, weight_offset=1), exact(x, weight, 0.5, 1))


@pytest.mark.parametrize("scale", [1e-21, 1e17])
def test_rows_near_the_ends_of_f32(machine, scale):
    x = np.full((1, 64), 2.0 ** round(np.log2(scale)), F32)
    assert_rounds_to(machine.call(ops.rms_norm, x, None, 0.0), np.ones((1, 64)))


@pytest.mark.parametrize("dtype", [F16, BF16])
def test_round_before_weight_rounds_twice(machine, dtype):
    x, weight = normal((4, 768), dtype), normal(768, dtype, 1)
    normalised = machine.call(ops.rms_norm, x)
    assert_rounds_to(normalised, exact(x))
    twice = machine.call(ops.rms_norm, x, weight, round_before_weight=True)
    np.testing.assert_array_equal(twice, (normalised.astype(F32) * weight.astype(F32)).astype(dtype))
    assert (twice != machine.call(ops.rms_norm, x, weight)).any()


def test_offsets_past_2_to_the_31_in_the_simulator():
    x, out = (np.zeros((3, 2**30 + 8), F16)[:, :5120] for _ in range(2))  # untouched pages take no memory
    x[:] = normal(x.shape, F16)
    ops.rms_norm(x, out=out)
    assert_rounds_to(out, exact(x))


@pytest.mark.gpu
@pytest.mark.parametrize(("width", "n"), [(12288, 12288), (15360, 5120)])
def test_more_than_2_to_the_31_elements(width, n):
    x = torch.randn(175_000, width, dtype=torch.float16, device="cuda")[:, -n:]
    y = ops.rms_norm(x)
    for rows in (slice(0, 2), slice(-2, None)):
        assert_rounds_to(y[rows].cpu().numpy(), exact(x[rows].cpu().numpy()))


@pytest.mark.gpu
def test_a_row_of_more_than_2_to_the_31_elements():
    pattern = normal(4096, F16)
    y = ops.rms_norm(torch.from_numpy(pattern).cuda().repeat(2**19 + 3))
    np.testing.assert_allclose(y[-4096:].cpu().numpy(), exact(pattern), rtol=2**-10, atol=2**-24)


@pytest.mark.gpu
def test_only_the_output_is_allocated():
    x = torch.randn(6, 4, 1024, device="cuda").transpose(0, 1)
    for _ in range(3):
        before = torch.cuda.memory_stats()["allocated_bytes.all.allocated"]
        y = ops.rms_norm(x)
        assert torch.cuda.memory_stats()["allocated_bytes.all.allocated"] - before == y.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("n", [1024, 65536])
def test_a_chain_of_dependent_launches_sees_each_result(n):
    first, weight = (torch.randn(shape, device="cuda") for shape in ((512, n), (n,)))
    results = []
    for wait in (torch.cuda.synchronize, lambda: None):
        x = first
        for _ in range(20):
            x = ops.rms_norm(x, weight)
            wait()
        results.append(x)
    assert torch.equal(*results)


def test_pytorch_tensors_come_back_as_pytorch_tensors():
    x, weight = torch.randn(3, 50, dtype=torch.bfloat16), torch.nn.Parameter(torch.randn(50))
    with torch.no_grad():
        y = ops.rms_norm(x, weight)
    assert y.dtype == torch.bfloat16
    assert_rounds_to(y.float().numpy().astype(BF16), exact(x.float().numpy(), weight.detach().numpy()))
    assert torch.equal(ops.rms_norm(x, weight), y)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda x, out: {"x": [1.0]}, TypeError, "x must be an array"),
        (lambda x, out: {"x": x.astype(np.float64)}, TypeError, "x must be f16 or bf16 or f32; found f64"),
        (lambda x, out: {"x": x[0, 0, ...]}, ValueError, "x must have at least one axis"),
        (lambda x, out: {"weight": x[0, :7]}, ValueError, r"weight must have shape \(8,\)"),
        (lambda x, out: {"weight": np.ones(8, np.int32)}, TypeError, "weight must be"),
        (lambda x, out: {"weight": 1e-6}, TypeError, "weight must be an array"),
        (lambda x, out: {"weight_offset": 1.0}, ValueError, "weight_offset"),
        (lambda x, out: {"eps": -1.0}, ValueError, "eps must be"),
        (lambda x, out: {"eps": float("nan")}, ValueError, "eps must be"),
        (lambda x, out: {"eps": 10**400}, ValueError, "eps must be"),
        (lambda x, out: {"eps": "small"}, TypeError, "eps must be a number"),
        (lambda x, out: {"out": out[:3]}, ValueError, "out must have shape"),
        (lambda x, out: {"out": out.view(np.int32)}, TypeError, "out must be f32"),
        (lambda x, out: {"out": read_only(out[:])}, ValueError, "out is read-only"),
        (lambda x, out: {"out": np.lib.stride_tricks.as_strided(out, strides=(0, 4))}, ValueError, "share memory"),
        (lambda x, out: {"x": out[::-1]}, ValueError, "out overlaps x"),
        (lambda x, out: {"weight": out[1]}, ValueError, "out overlaps weight"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(change, error, message):
    x, out = normal((4, 8), F32), np.full((4, 8), 7, F32)
    with pytest.raises(error, match=message):
        ops.rms_norm(**{"x": x, "out": out} | change(x, out))
    assert (out == 7).all()


def test_interleaved_columns_of_one_buffer_do_not_overlap(machine):
    buffer = normal((5, 128), F32)
    machine.call(ops.rms_norm, buffer[:, :64], out=buffer[:, 64:])
    assert_rounds_to(buffer[:, 64:], exact(buffer[:, :64]))


@pytest.mark.parametrize(
    ("n", "dtype"), [(3, F32), (1000, F16), (4099, BF16), (32768, F32), (262144, BF16), (600_008, BF16)]
)
def test_add_rms_norm_has_the_bits_of_its_two_steps(machine, n, dtype):
    x, residual, weight = normal((2, n), dtype), normal((2, n), dtype, 2), normal(n, dtype, 1)
    options = {"weight_offset": 1.0, "round_before_weight": True} if n == 1000 else {}
    y, total = machine.call(ops.add_rms_norm, x, residual, weight, 0.1, **options)
    np.testing.assert_array_equal(total, (x.astype(F32) + residual.astype(F32)).astype(dtype))
    np.testing.assert_array_equal(y, machine.call(ops.rms_norm, total, weight, 0.1, **options))


@pytest.mark.parametrize("view", [*VIEWS.values(), lambda t: t[:0]], ids=[*VIEWS, "empty"])
def test_add_rms_norm_of_views(machine, view):
    residual = view(normal((8, 1024), F16, 2))
    x = normal(residual.shape, F16)
    y, total = machine.call(ops.add_rms_norm, x, residual)
    np.testing.assert_array_equal(total, x + residual)
    assert_rounds_to(y, exact(total))


def test_add_rms_norm_names_a_bad_residual():
    x = normal((4, 8), F32)
    with pytest.raises(ValueError, match=r"residual must have shape \(4, 8\)"):
        ops.add_rms_norm(x, x[0])
    with pytest.raises(TypeError, match="residual must be f32; found f16"):
        ops.add_rms_norm(x, x.astype(F16))
