import dataclasses
import math
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
import torch
from machines import built

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS
from lanewise.ops.gemm import ampere, hopper, hopper_config
from lanewise.ops.gemm import launch as gemm_launch
from lanewise.ops.gemm.config import Problem

F16, BF16, F32, E4M3, E5M2 = map(
    np.dtype, (np.float16, ml_dtypes.bfloat16, np.float32, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
)
HOPPER = TARGETS["sm_90a"]


def normal(shape, dtype=BF16, seed=0):
    values = np.random.default_rng(seed).standard_normal(shape)
    return (values if np.dtype(dtype).kind not in "iu" else (40 * values).astype(int)).astype(dtype)


def assert_product(c, a, b, bias=0, activation=lambda x: x):
    """Half a unit in the result's last place, and the error of the sums: f32's, or that of 13 bits for fp8."""
    x, y = a.astype(np.float64), b.astype(np.float64)
    expected = activation(x @ y + np.asarray(bias, np.float64))
    assert c.shape == expected.shape
    if c.dtype.kind == "i":
        return np.testing.assert_array_equal(c, expected)
    info, sums = ml_dtypes.finfo(c.dtype), 2.0 ** (-11 if a.dtype in (E4M3, E5M2) else -20)
    bound = float(info.eps) / 2 * abs(expected) + sums * (abs(x) @ abs(y) + 1)
    assert (abs(c.astype(np.float64) - expected) <= bound).all()


@pytest.fixture(params=["wgmma", "mma.sync"])
def either_kernel(request, monkeypatch):
    if request.param == "mma.sync":
        monkeypatch.setattr(gemm_launch, "backend_for", lambda dtype, target: ampere)


@pytest.fixture
def matmul(machine, either_kernel):
    fresh = lw.operator(ops.matmul.__wrapped__)  # or it would replay the other kernel's launches
    return lambda *args, **kwargs: machine.call(fresh, *args, **kwargs)


@pytest.mark.parametrize("a_order", "CF")
@pytest.mark.parametrize("b_order", "CF")
def test_all_four_transposes_off_the_tile(matmul, a_order, b_order):
    a, b = np.asarray(normal((200, 152)), order=a_order), np.asarray(normal((152, 72), seed=1), order=b_order)
    assert_product(matmul(a, b), a, b)


@pytest.mark.parametrize("shape", [(0, 8, 8), (8, 0, 8), (8, 8, 0), (1, 1, 1), (1, 72, 152), (72, 1, 152), (9, 7, 1)])
def test_extents_of_0_and_1(matmul, shape):
    m, n, k = shape
    a, b = normal((m, k)), normal((k, n), seed=1)
    assert_product(matmul(a, b), a, b)


def test_with_no_k_the_result_is_the_bias(matmul):
    a, b, bias = normal((5, 0)), normal((0, 130)), normal(130)
    np.testing.assert_array_equal(matmul(a, b, bias=bias, activation="relu"), np.tile(np.maximum(bias, 0), (5, 1)))


VIEWS = {
    "odd rows": lambda t, m, n: t.reshape(-1)[: m * (n + 1)].reshape(m, n + 1)[:, :n],
    "offset by one": lambda t, m, n: t[:m, 1 : n + 1],
    "odd columns": lambda t, m, n: t.reshape(-1)[: n * (m + 1)].reshape(n, m + 1)[:, :m].T,
    "every other": lambda t, m, n: t[: 2 * m : 2, : 2 * n : 2],
    "reversed": lambda t, m, n: t[m - 1 :: -1, n - 1 :: -1],
    "ragged but aligned": lambda t, m, n: t[:m, :n],
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_work_and_their_surroundings_do_not_matter(matmul, view):
    buffers = [np.full((160, 160), np.nan, F16) for _ in range(3)]
    a, b, out = view(buffers[0], 70, 66), view(buffers[1], 66, 74), view(buffers[2], 70, 74)
    a[:], b[:] = normal(a.shape), normal(b.shape, seed=1)
    assert matmul(a, b, out=out) is out
    assert_product(out, a, b)
    assert np.isnan(buffers[2]).sum() == buffers[2].size - out.size


@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((3, 40, 24), (3, 24, 16)),
        ((3, 2, 40, 24), (24, 16)),
        ((40, 24), (3, 24, 16)),
        ((2, 1, 40, 24), (3, 24, 16)),
        ((0, 40, 24), (24, 16)),
        ((24,), (3, 24, 16)),
        ((3, 40, 24), (24,)),
        ((24,), (24,)),
    ],
)
def test_batches_and_vectors_follow_numpy(matmul, left, right):
    a, b = normal(left), normal(right, seed=1)
    assert_product(matmul(a, b), a, b)


def test_batches_that_do_not_merge(matmul):
    a, b, out = normal((2, 3, 40, 24)).swapaxes(0, 1), normal((3, 2, 24, 16)), np.zeros((2, 3, 40, 16), BF16)
    assert_product(matmul(a, b, out=out.swapaxes(0, 1)), a, b)
    repeated = np.broadcast_to(normal(24), (40, 24))
    assert_product(matmul(repeated, b), repeated, b)


@pytest.mark.parametrize(
    ("atype", "btype", "asked", "result"),
    [
        (F16, F16, None, F16),
        (BF16, BF16, np.float32, F32),
        (E4M3, E4M3, None, BF16),
        (E5M2, E4M3, lw.f32, F32),
        (np.int8, np.int8, None, np.int32),
        (np.uint8, np.int8, torch.float32, F32),
    ],
)
def test_types(matmul, atype, btype, asked, result):
    a, b = normal((72, 304), atype), normal((304, 80), btype, 1)
    c = matmul(a, b, out_dtype=asked)
    assert c.dtype == result
    assert_product(c, a, b)


def gelu(x):
    return 0.5 * x * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


@pytest.mark.parametrize(("name", "function"), [("relu", lambda x: np.maximum(x, 0)), ("gelu", gelu)])
@pytest.mark.parametrize("k", [40, 4096])
def test_bias_and_activation_with_and_without_a_split(matmul, name, function, k):
    a, b, bias = normal((20, k)), normal((k, 72), seed=1) / BF16.type(math.sqrt(k)), normal(144, F32, 2)[::2]
    c = matmul(a, b, bias=bias, activation=name)
    assert_product(c, a, b, bias, function)
    np.testing.assert_array_equal(matmul(a, b, bias=bias, activation=name), c)
    assert (hopper.choose(Problem(1, 20, 72, k, lw.bf16, lw.bf16), HOPPER).splits > 1) == (k == 4096)


def test_gelu_is_within_its_bound_everywhere(machine):
    x = np.concatenate([np.linspace(-20, 20, 4001), [-3e38, 3e38, 1e-30, -np.inf, np.inf, np.nan]]).astype(F32)
    a, b = np.zeros((1, 0), F16), np.zeros((0, len(x)), F16)
    (y,) = machine.call(ops.matmul, a, b, bias=x, activation="gelu", out_dtype=F32)
    np.testing.assert_allclose(y[:-3], gelu(x[:-3].astype(float)), rtol=2.0**-24, atol=3e-7)
    np.testing.assert_array_equal(y[-3:], [0, np.inf, np.nan])


def test_a_long_sum_of_fp8_products_keeps_its_small_terms(matmul):
    a = np.full((64, 4096), 0.25, E4M3)
    a[:, 0] = 448
    np.testing.assert_allclose(matmul(a, a.T, out_dtype=F32), 448**2 + 4095 / 16, atol=8)


CONFIGS = [
    ((128, 256), (2, 1), 1, BF16, "CF"),
    ((128, 256), (1, 2), 1, BF16, "FC"),
    ((128, 192), (2, 1), 1, BF16, "CC"),
    ((128, 128), (1, 1), 2, BF16, "FF"),
    ((64, 256), (1, 2), 1, BF16, "CF"),
    ((64, 64), (2, 1), 3, BF16, "CC"),
    ((192, 192), (2, 1), 1, BF16, "FC"),
    ((192, 96), (1, 2), 1, BF16, "CF"),
    ((128, 176), (2, 1), 1, BF16, "CF"),
    ((64, 32), (2, 1), 1, BF16, "CF"),
    ((192, 96), (2, 1), 1, E4M3, "CF"),
    ((128, 192), (1, 2), 1, E4M3, "CF"),
    ((128, 256), (2, 1), 1, E4M3, "CF"),
    ((192, 144), (1, 2), 1, E4M3, "CF"),
]


@pytest.mark.parametrize(("tile", "cluster", "splits", "dtype", "orders"), CONFIGS, ids=str)
def test_every_tiling_over_several_tiles_a_block(machine, monkeypatch, tile, cluster, splits, dtype, orders):
    small = replace(HOPPER, sm_count=4)
    monkeypatch.setattr(lw, "target_of", lambda array=None: small)
    monkeypatch.setattr(
        hopper, "choose", lambda problem, _: hopper_config.config_for(problem, small, tile, cluster, splits)
    )
    a, b = (
        np.asarray(normal(shape, dtype, 1), order=o) for shape, o in zip([(400, 336), (336, 528)], orders, strict=True)
    )
    bias = normal(528)
    assert_product(machine.call(lw.operator(ops.matmul.__wrapped__), a, b, bias=bias), a, b, bias)


@pytest.mark.parametrize("k", [64, 576])
@pytest.mark.parametrize(("tile", "cluster"), [((128, 128), (2, 1)), ((192, 128), (1, 2))], ids=str)
def test_what_an_edge_tile_leaves_in_its_stages_does_not_matter(machine, monkeypatch, tile, cluster, k):
    """One cluster takes every tile, so the rows that it does not load still hold the first batch's NaNs."""
    small = replace(HOPPER, sm_count=2)
    monkeypatch.setattr(lw, "target_of", lambda array=None: small)
    monkeypatch.setattr(hopper, "choose", lambda problem, _: hopper_config.config_for(problem, small, tile, cluster, 1))
    a, b = normal((2, 275, k)), normal((2, 136, k), seed=1).swapaxes(1, 2)
    a[0], b[0] = np.nan, np.nan
    c = machine.call(lw.operator(ops.matmul.__wrapped__), a, b)
    assert np.isnan(c[0].astype(np.float32)).all()
    assert_product(c[1], a[1], b[1])


def built_for(target, dtype, result, orders=(1, 1), bias=None, activation=None):
    a, b = (np.empty((8192, 8192), dtype.numpy) for _ in range(2))
    a, b = a if orders[0] > 0 else a.T, b.T if orders[1] > 0 else b
    (kernel,) = built(lambda: ops.matmul(a, b, bias=bias, activation=activation, out_dtype=result), target)
    return kernel


@pytest.mark.parametrize(
    ("dtype", "result", "orders", "bias", "activation"),
    [
        (lw.bf16, lw.bf16, (1, 1), None, None),
        (lw.bf16, lw.bf16, (-1, -1), np.zeros(8192, F32), "gelu"),
        (lw.f16, lw.f32, (1, -1), np.zeros(8192, F16), "relu"),
        (lw.e4m3, lw.bf16, (1, 1), np.zeros(8192, BF16), "gelu"),
        (lw.i8, lw.i32, (1, 1), None, None),
    ],
)
def test_the_hopper_kernel_neither_spills_nor_serialises(dtype, result, orders, bias, activation):
    built = built_for("sm_90a", dtype, result, orders, bias, activation)  # either would be a warning, and so an error
    assert (built.spill_bytes, built.local_bytes) == (0, 0)
    assert built.assembly.count("WARPGROUP.ARRIVE") <= built.assembly.count("GMMA") // 4
    assert all(name in built.assembly for name in ("MULTICAST", "UTMASTG", "USETMAXREG"))


@pytest.mark.parametrize(("m", "n"), [(1000, 3000), (3000, 3000), (4228, 3584)])
def test_ragged_tiles_with_scales_do_not_spill(m, n):
    a, b = np.empty((m, 3072), np.int8), np.empty((n, 3072), np.int8).T
    scales = {"scale_a": np.ones((m, 1), F32), "scale_b": np.ones((1, n), F32)}
    (kernel,) = built(lambda: ops.matmul(a, b, **scales, bias=np.zeros(n, BF16), out_dtype=lw.bf16), "sm_90a")
    assert kernel.spill_bytes == 0


@pytest.mark.parametrize("target", ["sm_80", "sm_86", "sm_89", "sm_120"])
def test_every_other_target_simulates_and_compiles(target):
    built = built_for(target, lw.bf16, lw.bf16, (1, -1))
    assert (built.spill_bytes, built.local_bytes) == (0, 0)
    assert all(name in built.assembly for name in ("HMMA", "LDSM", "LDGSTS"))
    a, b = normal((130, 200)), normal((200, 136), seed=1)
    with lw.simulate(replace(TARGETS[target], sm_count=2), seed=1):
        assert_product(ops.matmul(a, b), a, b)


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements(either_kernel):
    a, b = (torch.randn(shape, dtype=torch.float16, device="cuda") for shape in ((2**20 + 8, 2048), (2048, 2056)))
    c = lw.operator(ops.matmul.__wrapped__)(a, b)
    for rows in (slice(0, 4), slice(-4, None)):
        assert_product(*(t.cpu().numpy() for t in (c[rows], a[rows], b)))


@pytest.mark.gpu
def test_a_graph_of_dependent_products_replays_on_new_inputs():
    x, weight = (torch.randn(shape, dtype=torch.bfloat16, device="cuda") / 64 for shape in ((16, 4096), (4096, 4096)))

    def layers(y):
        for _ in range(6):
            y = ops.matmul(y, weight)
        return y

    layers(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = layers(x)
    x.normal_()
    graph.replay()
    for _ in range(6):
        x = ops.matmul(x, weight)
        torch.cuda.synchronize()
    assert torch.equal(replayed, x)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda a, out: {"a": a.astype(F32)}, TypeError, "a must be"),
        (lambda a, out: {"b": a.astype(BF16)}, TypeError, "b must be f16; found bf16"),
        (lambda a, out: {"b": 2.0}, TypeError, "b must be an array"),
        (lambda a, out: {"b": a[:7]}, ValueError, "a has 8 columns but b has 7 rows"),
        (lambda a, out: {"a": a[0, 0, ...]}, ValueError, "a must have at least one axis"),
        (lambda a, out: {"a": np.stack([a] * 2), "b": np.stack([a] * 3)}, ValueError, "batches of a and b"),
        (lambda a, out: {"bias": a[0, :7]}, ValueError, r"bias must have shape \(8,\)"),
        (lambda a, out: {"bias": np.zeros(8, np.int32)}, TypeError, "bias must be"),
        (lambda a, out: {"activation": "tanh"}, ValueError, "activation must be"),
        (lambda a, out: {"out_dtype": np.int32}, TypeError, "out_dtype must be"),
        (lambda a, out: {"out_dtype": lw.f32}, TypeError, "out must be f32"),
        (lambda a, out: {"out": out[:4]}, ValueError, "out must have shape"),
        (lambda a, out: {"a": out}, ValueError, "out overlaps a"),
        (lambda a, out: {"b": out.T}, ValueError, "out overlaps b"),
        (lambda a, out: {"bias": out[3]}, ValueError, "out overlaps bias"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(change, error, message):
    a, out = normal((8, 8), F16), np.full((8, 8), 7, F16)
    with pytest.raises(error, match=message):
        ops.matmul(**{"a": a, "b": a, "out": out} | change(a, out))
    assert (out == 7).all()


@pytest.mark.parametrize(("target", "dtype", "needed"), [("sm_75", F16, "sm_80"), ("sm_86", E4M3, "sm_89")])
def test_a_target_that_lacks_the_type_says_so(target, dtype, needed):
    with lw.simulate(target), pytest.raises(TypeError, match=f"needs {needed} or later"):
        ops.matmul(normal((8, 8), dtype), normal((8, 8), dtype))


def test_fp8_sums_are_promoted_on_ada_too():
    a = np.random.default_rng(0).random((16, 16384)).astype(ml_dtypes.float8_e4m3fn)
    with lw.simulate(dataclasses.replace(TARGETS["sm_89"], sm_count=1)):
        error = abs(ops.matmul(a, a.T, out_dtype=lw.f32) / (a.astype(float) @ a.T.astype(float)) - 1).max()
    assert 1e-5 < error < 3e-4  # the simulator cuts the sums, and one chain of them would be off by 1e-2


@pytest.mark.parametrize("bias", [None, np.int32([2**31 - 1])])
def test_integer_sums_wrap_when_k_is_split(machine, bias):
    a = np.full((1, 33100 if bias is None else 8), 255, np.uint8)
    exact = a.size * 255**2 + (0 if bias is None else int(bias[0]))
    assert machine.call(ops.matmul, a, a.T, bias=bias).item() == lw.i32.wrap(exact)
