import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from machines import built
from ops.layers.references import (
    ACTIVATIONS,
    BF16,
    F16,
    F32,
    half_ulp,
    int4_values,
    normal,
    relative_error,
    rotated,
    wide,
)

import lanewise as lw
from lanewise import ops
from lanewise.ir.targets import TARGETS
from lanewise.ops.gemm import hopper, hopper_config
from lanewise.ops.layers import api, int4_linear
from lanewise.ops.layers.int4 import Int4Weight


def values(x):
    """Of a quantised array they are still rotated, which a product does not notice."""
    if isinstance(x, Int4Weight):
        return int4_values(*x[:4])
    return x.codes * wide(x.scales)[..., None] if isinstance(x, ops.QuantizedArray) else wide(x)


def assert_linear(y, x, weight, bias=None, activation=None, gate=None, residual=None):
    """Two roundings, of which no activation magnifies the first by 1.13, and the errors of f32."""
    if isinstance(weight, ops.QuantizedArray) and not isinstance(x, ops.QuantizedArray):
        x = ops.quantize_activations(x)
    head = values(x) @ values(weight).T + wide(bias, 0)
    exact = ACTIVATIONS[activation](head) * wide(gate, 1) + wide(residual, 0)
    has_tail = activation is not None or gate is not None or residual is not None
    head_error = has_tail * half_ulp(y.dtype) * abs(head) + 2.0**-20 * (abs(values(x)) @ abs(values(weight)).T + 1)
    assert y.shape == exact.shape and y.dtype == x.dtype
    assert (
        abs(wide(y) - exact) <= 1.13 * head_error * abs(wide(gate, 1)) + half_ulp(y.dtype) * abs(exact) + 1e-6
    ).all()


def call_linear(machine, x, weight, *args, **kwargs):
    """A machine moves only loose arrays."""
    if isinstance(weight, np.ndarray):
        return machine.call(ops.linear, x, weight, *args, **kwargs)

    def run(x, codes, scales, *args, **kwargs):
        return ops.linear(x, weight._replace(codes=codes, scales=scales), *args, **kwargs)

    return machine.call(run, x, weight.codes, weight.scales, *args, **kwargs)


def test_the_error_against_the_unquantised_layer(machine):
    x, weight, bias = normal(40, 301), normal(72, 301), normal(72)
    quantized = ops.quantize_weight(weight, "int8")
    y = call_linear(machine, x, quantized, bias)
    assert_linear(y, x, quantized, bias)
    assert relative_error(y, wide(x) @ wide(weight).T + wide(bias)) < 0.011


@pytest.mark.parametrize(
    ("format", "tile", "n", "activation"),
    [("int8", (128, 256), 264, "gelu_tanh"), ("int8", (64, 48), 99, "silu"), (None, (128, 96), 104, "gelu")],
)
def test_a_tail_that_waits_for_the_next_tile(machine, monkeypatch, format, tile, n, activation):
    """On two SMs each block has several tiles. The result takes the residual's place."""
    two_sms = replace(TARGETS["sm_90a"], sm_count=2)
    launch = hopper.launch
    monkeypatch.setattr(
        hopper, "choose", lambda problem, _: hopper_config.config_for(problem, two_sms, tile, (1, 1), 1)
    )
    monkeypatch.setattr(hopper, "launch", lambda args, tile, clusters, _: launch(args, tile, clusters, two_sms))
    monkeypatch.setattr(api, "flat_linear", lw.operator(api.flat_linear.__wrapped__))  # which has nothing to replay
    k = 1024 if tile == (128, 256) else 192
    x, weight, bias = normal(2, 70, k), normal(n, k) / BF16(16), normal(n)
    gate, residual = normal(2, 1, n, dtype=F32), normal(2, 70, n)
    weight = ops.quantize_weight(weight) if format else weight
    y = residual.copy()
    call_linear(machine, x, weight, bias, activation=activation, gate=gate, residual=y, out=y)
    assert_linear(y, x, weight, bias, activation, gate, residual)


@pytest.mark.parametrize(
    ("device", "m", "k"), [("cpu", 9, 64), pytest.param("cuda", 2**20 + 8, 2048, marks=pytest.mark.gpu)]
)
def test_dependent_layers_in_place(device, m, k):
    """On the GPU, `x` has more than 2³¹ elements."""
    x, weight, bias, gate = (torch.randn(shape, dtype=torch.float16, device=device) for shape in [(m, k), (k, k), k, k])
    weight = ops.quantize_weight(weight / k**0.5)
    rows = torch.linspace(0, m - 1, min(m, 500), dtype=torch.float64, device=device).long()
    states = [x[rows]]
    for _ in range(2):
        ops.linear(ops.quantize_activations(x), weight, bias, gate=gate, residual=x, out=x)
        states.append(x[rows])
    weight = weight._replace(codes=weight.codes.cpu().numpy(), scales=weight.scales.cpu().numpy())
    for before, after in itertools.pairwise(states):
        codes, scales = (part.cpu().numpy() for part in ops.quantize_activations(before)[:2])
        after, before, own_bias, own_gate = (array.cpu().numpy() for array in (after, before, bias, gate))
        assert_linear(after, ops.QuantizedArray(codes, scales, k, F16), weight, own_bias, None, own_gate, before)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
@pytest.mark.parametrize("rows", [3, 161])
def test_int4_weights_on_other_chips(target, rows):
    x, weight = normal(rows, 100, dtype=F16), int4_weight(24, 100)
    with lw.simulate(replace(TARGETS[target], sm_count=2)):
        assert_linear(ops.linear(x, weight), x, weight)


@pytest.mark.parametrize("target", ["sm_80", "sm_100a", "gfx942"])
def test_other_chips(target):
    x, weight = normal(2, 9, 100), ops.quantize_weight(normal(40, 100))
    options = {"bias": normal(40), "activation": "relu", "gate": normal(2, 1, 40), "residual": normal(2, 9, 40)}
    with lw.simulate(replace(TARGETS[target], sm_count=2)):
        y = ops.linear(x, weight, **options)
    assert_linear(y, x, weight, **options)


@pytest.mark.parametrize(
    ("rows", "n", "k", "gate", "dtype"),
    [
        ((), 1, 1, (), F32),
        ((0,), 8, 8, (8,), BF16),
        ((3,), 0, 8, (3, 1), BF16),
        ((3,), 8, 0, (3, 8), BF16),
        ((2, 3, 2), 24, 70, (2, 1, 1, 24), F16),
        ((3, 1), 24, 70, (3, 1, 24), F16),
    ],
)
def test_any_shapes(rows, n, k, gate, dtype):
    x, weight = normal(*rows, k, dtype=dtype), ops.quantize_weight(normal(n, k))
    options = {"bias": normal(n), "gate": np.asarray(normal(*gate)), "residual": normal(*rows, n, dtype=F32)}
    assert_linear(ops.linear(x, weight, **options), x, weight, **options)


def int4_weight(n, k, group_size=128):
    """With scales that are powers of two, so that dequantising it to 16 bits rounds nothing."""
    weight = ops.quantize_weight(normal(n, k) / BF16(8), "int4", group_size=group_size)
    return weight._replace(scales=weight.scales & ~0x7FFF00)


@pytest.mark.parametrize(
    ("rows", "n", "k", "group_size", "dtype"),
    [
        ((), 1, 1, 128, F16),
        ((0,), 8, 8, 128, BF16),
        ((3,), 0, 8, 128, BF16),
        ((3,), 8, 0, 128, BF16),
        ((2, 8), 40, 301, 32, BF16),
        ((17,), 40, 192, 64, F16),
        ((2, 81), 24, 200, -1, BF16),
    ],
)
def test_int4_weights(machine, rows, n, k, group_size, dtype):
    x, weight = normal(*rows, k, dtype=dtype), int4_weight(n, k, group_size)
    options = {"bias": normal(n, dtype=F32), "activation": "gelu", "residual": normal(*rows, n, dtype=dtype)}
    y = options["residual"].copy()
    call_linear(machine, x, weight, **options | {"residual": y}, out=y)
    assert_linear(y, x, weight, **options)


@pytest.mark.parametrize("rows", [2, 81])
def test_int4_weights_with_strided_arrays_and_f32_rows(machine, rows):
    x, weight = normal(rows, 2, 140).astype(F32).swapaxes(0, 1)[..., ::2], int4_weight(9, 70)
    options = {"bias": normal(18)[::-2], "residual": normal(9, rows, 2).T}
    out = np.zeros((rows, 2, 12), F32).swapaxes(0, 1)[..., 1:10]
    call_linear(machine, x, weight, **options, out=out)
    assert_linear(out, x, weight, **options)


@pytest.mark.parametrize("gate", [(3, 1), (300,)])
def test_an_int4_weight_in_slabs(machine, monkeypatch, gate):
    monkeypatch.setattr(int4_linear, "_SLAB_BYTES", 2**16)
    x, weight = normal(3, 64), int4_weight(300, 64)
    options = {"bias": normal(300), "gate": normal(*gate), "residual": normal(3, 300)}
    assert_linear(call_linear(machine, x, weight, **options), x, weight, **options)


@pytest.mark.parametrize("rows", [5, 161])
def test_unusual_rows_touch_no_others_with_an_int4_weight(machine, rows):
    x, plain, bias = normal(rows, 200), normal(24, 200), normal(24)
    plain[5] = 0
    weight = ops.quantize_weight(plain, "int4")
    before = call_linear(machine, x, weight, bias)
    x[0] = 0
    x[1:3, 7] = 60000, np.nan
    y = call_linear(machine, x, weight, bias)
    assert (y[0] == bias).all() and (before[:, 5] == bias[5]).all() and np.isnan(wide(y[2])).all()
    assert relative_error(y[1], wide(x[1]) @ values(weight).T) < 0.005
    assert y[3:].tobytes() == before[3:].tobytes()


def test_strided_arrays():
    x, weight = normal(5, 2, 3, 80).transpose(2, 1, 0, 3)[..., 1::2], normal(40, 9).T
    options = {"bias": normal(18)[::-2], "residual": normal(9, 5, 2, 3).T}
    out = np.zeros((2, 3, 5, 12), BF16).swapaxes(0, 1)[..., 1:10]
    assert ops.linear(x, weight, **options, out=out) is out
    assert_linear(out, x, weight, **options)


def test_a_sum_too_large_for_i32(monkeypatch):
    """Constant rows stay constant when rotated, so every code is 127. The chosen tiles would not split K."""
    monkeypatch.setattr(
        hopper, "choose", lambda problem, target: hopper_config.config_for(problem, target, (64, 16), (1, 1), 1)
    )
    k = 133184
    ones = ops.QuantizedArray(np.full((1, k), 127, np.int8), np.full(1, 1 / 127, F32), k, F32)
    np.testing.assert_allclose(ops.linear(ones, ones), [[k]], rtol=1e-6)


def test_unusual_rows_touch_no_others(machine):
    x, weight, bias = normal(40, 301), normal(72, 301), normal(72)
    weight[5] = 0
    weight[6, :64] = 2
    quantized = ops.quantize_weight(weight)
    before = call_linear(machine, x, quantized, bias)
    x[0] = 0
    x[1:4, 7] = 60000, np.nan, np.inf
    y = call_linear(machine, x, quantized, bias)
    assert (y[0] == bias).all() and (before[:, 5] == bias[5]).all() and np.isnan(wide(y[2:4])).all()
    assert relative_error(y[1], wide(x[1]) @ wide(weight).T) < 0.011
    assert y[4:].tobytes() == before[4:].tobytes()


@pytest.mark.parametrize(("rows", "dtype"), [((), F16), ((2, 2), BF16)])
def test_a_few_rows_are_not_quantised(machine, rows, dtype):
    """So only the weight's rounding is left. The weight is a slice, with strided scales."""
    x, whole = normal(*rows, 237, dtype=dtype), ops.quantize_weight(normal(80, 301))
    weight = whole._replace(codes=whole.codes[::2, 64:], scales=whole.scales[::2], columns=237)
    bias, residual = normal(40), normal(*rows, 40)
    exact = np.maximum(rotated(x) @ values(weight).T + wide(bias), 0) + wide(residual)
    options = {"activation": "relu", "residual": residual}
    error = relative_error(call_linear(machine, x, weight, bias, **options), exact)
    by_gemm = ops.linear(ops.quantize_activations(x), weight, bias, **options)
    assert error < min(half_ulp(dtype), relative_error(by_gemm, exact))
    assert (call_linear(machine, np.zeros_like(x), weight, bias) == bias).all()


def test_one_large_channel_is_spread_by_the_rotation():
    """The manual states this figure. Here the weight ignores that channel, so it adds only noise."""
    x, weight = normal(40, 1024), normal(72, 1024)
    x[:, 3] *= 100
    weight[:, 3] = 0
    assert relative_error(ops.linear(x, ops.quantize_weight(weight)), wide(x) @ wide(weight).T) < 0.05


def test_activations_that_were_quantised_once_give_the_same_bits():
    x, weight, bias = normal(40, 301), ops.quantize_weight(normal(72, 301)), normal(72)
    assert ops.linear(ops.quantize_activations(x), weight, bias).tobytes() == ops.linear(x, weight, bias).tobytes()


@pytest.mark.parametrize(
    ("format", "activation"), [*itertools.product([None, "int8"], ACTIVATIONS), ("int4", None), ("int4", "silu")]
)
def test_gradients(format, activation):
    shapes = {"x": (2, 5, 64), "weight": (16, 64), "bias": (16,), "gate": (2, 1, 16), "residual": (2, 5, 16)}
    given = {name: torch.from_numpy(normal(*shape, dtype=F16) / 3).requires_grad_() for name, shape in shapes.items()}
    grad = torch.from_numpy(normal(2, 5, 16, dtype=F16, seed=1))
    exact = {name: x.detach().double().requires_grad_() for name, x in given.items()}
    x, weight = exact["x"], exact["weight"]
    if format:
        given["weight"] = ops.quantize_weight(given["weight"], format)
        weight = given["weight"].dequantize().double()
    if format == "int8":
        x = x + (ops.quantize_activations(given["x"].detach()).dequantize() - x).detach()
    ops.linear(**given, activation=activation).backward(grad)
    head = x @ weight.T + exact["bias"]
    if activation:
        name, _, form = activation.partition("_")
        head = getattr(torch.nn.functional, name)(head, **({"approximate": form} if form else {}))
    (head * exact["gate"] + exact["residual"]).backward(grad.double())
    for name in shapes.keys() - ({"weight"} if format else set()):
        assert relative_error(given[name].grad, exact[name].grad.numpy()) < 1e-3, name


@pytest.mark.parametrize(
    ("m", "n", "tail"),
    [
        (32760, 5120, ""),
        (32760, 5120, "residual"),
        (32760, 5120, "gate residual"),
        (4608, 3072, "gate residual"),
        (4608, 3072, "gates residual"),
    ],
)
def test_nothing_spills_or_serialises(m, n, tail):
    """Either would also be a warning, and so an error."""
    weight = ops.QuantizedArray(np.empty((n, n), np.int8), np.empty(n, F32), n, BF16)
    x = np.empty((m, n), BF16)
    gate = np.empty((m, n) if "gates" in tail else n, F32)
    options = {name: array for name, array in [("gate", gate), ("residual", x)] if name in tail}
    quantizer, gemm = built(lambda: ops.linear(x, weight, x[0], **options))
    assert (quantizer.spill_bytes, gemm.spill_bytes, gemm.local_bytes) == (0, 0, 0)
    assert gemm.assembly.count("WARPGROUP.ARRIVE") <= gemm.assembly.count("GMMA") // 4


def test_bad_input_is_named():
    x, plain = normal(3, 60), normal(8, 60)
    weight = ops.quantize_weight(plain)
    for arguments, options, error, message in [
        ((normal(3, 61), weight), {}, ValueError, "x has 61 columns but weight has 60"),
        ((ops.quantize_activations(normal(3, 64)), weight), {}, ValueError, "x has 64 columns but weight has 60"),
        ((normal(3, 61), plain), {}, ValueError, r"weight must have shape \(8, 61\)"),
        ((ops.quantize_activations(x), plain), {}, TypeError, "x is quantised but weight is not"),
        ((x.astype(F32), plain), {}, TypeError, "x must be f16 or bf16 unless"),
        ((x, weight._replace(format="fp4")), {}, ValueError, "weight.format must be"),
        ((normal(3, 61), ops.quantize_weight(plain, "int4")), {}, ValueError, "x has 61 columns but weight has 60"),
        ((ops.quantize_activations(x), ops.quantize_weight(plain, "int4")), {}, TypeError, "int4 weight takes floats"),
        ((x, weight, normal(9)), {}, ValueError, "bias must have shape"),
        ((x, weight), {"gate": normal(2, 8)}, ValueError, "gate must broadcast"),
        ((x, weight), {"activation": "swiglu"}, ValueError, "activation must be"),
        ((x, weight), {"out": normal(3, 8, dtype=F32)}, TypeError, "out must be bf16"),
    ]:
        with pytest.raises(error, match=message):
            ops.linear(*arguments, **options)
