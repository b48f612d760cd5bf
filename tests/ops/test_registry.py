"""What every operator gets from its declaration. A new one joins by adding a call to SAMPLES."""

import inspect

import numpy as np
import pytest
import torch

import lanewise as lw
from lanewise import ops
from lanewise.ops import registry
from lanewise.ops.attention.api import exact_attention
from lanewise.ops.attention.backward.api import exact_attention_backward
from lanewise.ops.attention.int8 import api as int8
from lanewise.ops.attention.varlen.api import packed_attention, packed_attention_backward
from lanewise.ops.common.results import AnyArray
from lanewise.ops.decode import projection
from lanewise.ops.layers import int4, int4_linear, modulation, quantized
from lanewise.ops.layers.api import flat_linear
from lanewise.ops.pytorch import OPS
from lanewise.ops.pytorch.op import Op, schema
from lanewise.ops.registry import OPERATORS, Kind
from lanewise.ops.rowwise.layer_norm import layer_norm_backward


def qkv(new):
    return {"q": new(1, 5, 2, 64).transpose(1, 2), "k": new(1, 1, 7, 64), "v": new(1, 1, 7, 64)}


def int8_call(new):
    return qkv(new) | {"scale": None, "attn_mask": new(7), "is_causal": False, "tolerance": 0.04, "block_mask": None}


def exact_call(new):
    arrays = dict(zip(("query", "key", "value"), qkv(new).values(), strict=True))
    masks = {"attn_mask": new(7) > -1, "is_causal": False, "window_left": 3, "window_right": -1, "block_mask": None}
    return arrays | masks | {"scale": None, "enable_gqa": True, "return_lse": True}


def exact_backward_call(new):
    shared = {name: x for name, x in exact_call(new).items() if name not in ("enable_gqa", "return_lse")}
    results = {"grad": new(1, 2, 5, 64), "grad_lse": None, "output": new(1, 2, 5, 64), "lse": new(1, 2, 5).float() + 4}
    return shared | results | {"dropout_p": 0.0, "seeds": None}


def packed_call(new):
    offsets = new(3).new_tensor([0, 2, 5], dtype=torch.int32)
    arrays = {"query": new(5, 2, 64), "key": new(5, 1, 64), "value": new(5, 1, 64)}
    return arrays | {"cu_seq_q": offsets, "cu_seq_k": offsets, "scale": None, "window_left": -1, "window_right": 0}


def packed_backward_call(new):
    results = {"grad": new(5, 2, 64), "grad_lse": None, "output": new(5, 2, 64), "lse": new(2, 5).float() + 4}
    return packed_call(new) | results


def modulated_call(new):
    arrays = {"x": new(2, 3, 64), "scale": new(2, 1, 64), "shift": new(64), "weight": None, "bias": new(64)}
    return arrays | {"eps": 0.1, "norm": "layer"}


def cache_call(new, *tokens):
    q, k, v = new(2, *tokens, 4, 16).split([2, 1, 1], dim=-2)
    caches = {"k_cache": new(2, 1, 6, 16), "v_cache": new(2, 1, 6, 16), "positions": (new(2) > 0).int()}
    return {"q": q, "k": k, "v": v, "cos": new(6, 16), "sin": new(6, 16)} | caches


def append_call(new):
    state = {"sequences": new(2, 4).long(), "positions": (new(2) > 0).int(), "finished": new(2) > 9}
    return {"logits": new(2, 9), "eos_ids": new(2).long(), "embedding": new(9, 8), "embedded": new(2, 8)} | state


def linear_call(new):
    arrays = {"x": new(3, 64), "weight": new(8, 64), "bias": new(8), "gate": new(8), "residual": new(3, 8)}
    return arrays | {"activation": "silu", "x_scales": None, "weight_scales": None, "dtype": None}


def projection_call(new):
    arrays = {"x": new(2, 64), "gamma": new(64), "residual": new(2, 8)}
    return arrays | {"eps": 0.1, "activation": "swiglu", "constant_weights": False}


def int4_weight(new):
    return {"codes": new(1, 2, 128).int(), "scales": new(1, 1, 16).abs().int() + (60 << 24), "rows": 8, "columns": 64}


def int4_linear_call(new):
    tail = {"bias": new(8), "activation": "silu", "gate": None, "residual": new(3, 8)}
    return {"x": new(3, 64)} | int4_weight(new) | tail


SAMPLES = {
    ops.rms_norm: lambda new: {"x": new(3, 64), "weight": new(64)},
    ops.add_rms_norm: lambda new: {"x": new(3, 64), "residual": new(3, 64)},
    ops.rms_norm_backward: lambda new: {"grad": new(3, 64), "x": new(64, 3).T, "weight": new(64)},
    ops.layer_norm: lambda new: {"x": new(3, 64), "weight": new(64), "bias": new(64)},
    layer_norm_backward: lambda new: (
        {"grad": new(3, 64), "x": new(3, 64), "weight": None, "bias": new(64), "eps": 0.1, "frozen_weight": False}
    ),
    ops.matmul: lambda new: {"a": new(2, 8, 16), "b": new(16, 8), "activation": "relu", "out_dtype": torch.float32},
    projection.single_projection: lambda new: projection_call(new) | {"weight": new(16, 64)},
    projection.stacked_projection: lambda new: (
        projection_call(new) | {"weights": (new(8, 64), new(8, 64)), "scales": (), "rows": (8, 8), "biases": ()}
    ),
    ops.decode_attention: lambda new: cache_call(new) | {"window": 2},
    ops.rope_and_cache: lambda new: cache_call(new, 3),
    ops.sample: lambda new: {"logits": new(2, 9), "noise": new(2, 9).float().exp(), "top_k": 3},
    ops.sample_and_append: append_call,
    flat_linear: linear_call,
    quantized.quantize_int8: lambda new: {"x": new(3, 60), "activation": "silu"},
    quantized.dequantize_int8: lambda new: (
        {"codes": new(3, 64).to(torch.int8), "scales": new(3).float(), "columns": 60, "dtype": torch.float16}
    ),
    int4.quantize_int4: lambda new: {"weight": new(3, 60), "group_size": 32},
    int4.dequantize_int4: lambda new: int4_weight(new) | {"dtype": torch.float16},
    int4_linear.linear_int4: int4_linear_call,
    modulation.plain_modulated_norm: modulated_call,
    modulation.modulated_norm_int8: modulated_call,
    ops.rms_norm_rope: lambda new: {"x": new(3, 2, 64), "weight": new(64), "cos": new(3, 64), "sin": new(3, 64)},
    exact_attention: exact_call,
    exact_attention_backward: exact_backward_call,
    packed_attention: lambda new: packed_call(new) | {"seqused_k": None},
    packed_attention_backward: packed_backward_call,
    int8._attention: int8_call,
    int8._attention_and_exact_heads: lambda new: int8_call(new) | {"keep_layout": True},
    int8._prequantize: int8_call,
    int8._from_prequantized: lambda new: ops.prequantize_int8_attention(**int8_call(new))._asdict(),
    ops.select_blocks: lambda new: {"q": new(1, 2, 5, 64), "k": new(1, 1, 130, 64)},
}


def each(condition=lambda operator: True):
    chosen = [function for function in SAMPLES if condition(OPERATORS[function.__name__])]
    return pytest.mark.parametrize("function", chosen, ids=lambda function: function.__name__)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def sample(function, device="cpu"):
    """All the arguments of a call."""
    generator = torch.Generator().manual_seed(0)
    given = SAMPLES[function](lambda *shape: torch.randn(shape, generator=generator).to(device, torch.bfloat16))
    bound = inspect.signature(function).bind(**given)
    bound.apply_defaults()
    return bound.arguments


def arrays_of(function, arguments):
    parameters = OPERATORS[function.__name__].parameters
    return [name for name, value in arguments.items() if parameters[name].kind is Kind.ARRAY and value is not None]


def listed(results):
    return [x for x in (results if isinstance(results, tuple) else [results]) if x is not None]


def test_every_operator_has_a_sample():
    assert {function.__name__ for function in SAMPLES} == set(OPERATORS) == set(OPS)


@each()
def test_opcheck(function, device):
    op = OPS[function.__name__]
    arguments = sample(function, device)
    for name in arrays_of(function, arguments) if op.operator.backward else ():
        arguments[name].requires_grad_(arguments[name].is_floating_point())
    inputs = [int(arguments[name]) if name in op.operator.int_flags else arguments[name] for name in op.names]
    torch.library.opcheck(getattr(torch.ops.lanewise, function.__name__).default, tuple(inputs))


@each()
def test_torch_compile_gives_the_same_bits(function, device):
    torch.compiler.reset()
    arguments = sample(function, device)
    backend = "inductor" if device == "cuda" else "aot_eager"
    found = listed(
        torch.compile(lambda given: function(**given), fullgraph=True, dynamic=True, backend=backend)(arguments)
    )
    wanted = listed(function(**arguments))
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in wanted]
    assert all(map(torch.equal, found, wanted))


@each(lambda operator: "out" in operator.parameters)
@pytest.mark.parametrize("route", ["direct", "dispatcher"])
def test_out(function, device, route):
    arguments = sample(function, device)
    wanted = function(**arguments)
    first = arrays_of(function, arguments)[0]
    if route == "dispatcher":
        arguments[first] = arguments[first].as_subclass(type("Subclass", (torch.Tensor,), {}))
    for _ in range(3):
        out = wanted.new_zeros(*wanted.shape, 2)[..., 0]
        assert function(**arguments | {"out": out}).data_ptr() == out.data_ptr()
        assert torch.equal(out, wanted)
    with pytest.raises(ValueError, match="out must have shape"):
        function(**arguments | {"out": wanted[1:]})
    with pytest.raises(TypeError, match="out must be"):
        function(**arguments | {"out": wanted.half()})
    if in_place := OPERATORS[function.__name__].in_place:
        assert torch.equal(function(**arguments | {"out": arguments[in_place]}), wanted)


@each(lambda operator: "out" in operator.parameters)
def test_out_may_not_overlap_other_inputs(function):
    arguments = sample(function)
    wanted = function(**arguments)
    for name in arrays_of(function, arguments):
        memory = torch.zeros(4096, dtype=torch.bfloat16)
        out = memory.view(wanted.dtype)[: wanted.numel()].view(wanted.shape)
        shifted = memory[4:].view(arguments[name].dtype)[: arguments[name].numel()].view(arguments[name].shape)
        with pytest.raises(ValueError, match=f"out overlaps {name}"):
            function(**arguments | {name: shifted, "out": out})


WRONG = {Kind.ARRAY: [1.0], Kind.FLOAT: "1", Kind.BOOL: "no", Kind.STR: 3, Kind.DTYPE: "single"}


@each()
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_an_argument_of_the_wrong_type_is_named(function, place):
    arguments = sample(function, place)
    for name, annotation in OPERATORS[function.__name__].parameters.items():
        if annotation.kind in WRONG:
            with pytest.raises(TypeError, match=f"^{name} must be"):
                function(**arguments | {name: WRONG[annotation.kind]})


@each(lambda operator: operator.name != "int8_attention_from_prequantized")  # whose arrays are private
@pytest.mark.parametrize("spoil", [torch.Tensor.double, lambda x: torch.cat([x, x], -1)], ids=["type", "shape"])
def test_meta_tensors_get_the_errors_that_real_ones_do(function, spoil):
    def error(place, name):
        arguments = sample(function, place)
        try:
            function(**arguments | {name: spoil(arguments[name])})
        except (TypeError, ValueError) as error:
            return type(error), str(error)

    names = arrays_of(function, sample(function))
    errors = [error("cpu", name) for name in names]
    takes_any_shape = function in (quantized.quantize_int8, int4.quantize_int4) and spoil is not torch.Tensor.double
    assert [error("meta", name) for name in names] == errors and any(errors) != takes_any_shape


@each(lambda operator: "eps" in operator.parameters)
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_a_negative_eps_is_refused(function, place):
    with pytest.raises(ValueError, match="eps must be finite as an f32 and at least 0"):
        function(**sample(function, place) | {"eps": -1.0})


@lw.kernel
def add_row(cache, row, position):
    cache[position, lw.thread_idx.x] += row[lw.thread_idx.x]


def test_an_operator_that_mutates(monkeypatch):
    monkeypatch.setattr(registry, "OPERATORS", {})

    @registry.operator(mutates=("cache",))
    def append(cache: AnyArray, row: AnyArray, position: int) -> None:
        pass

    @registry.implementation(append)
    def launch(cache, row, position):
        add_row[1, row.size](cache, row, position)

    monkeypatch.setattr("lanewise.ops.pytorch.op._NAMESPACE", torch.ops.lanewise_tests)
    monkeypatch.setitem(OPS, "append", Op(registry.OPERATORS["append"]))
    assert schema(OPS["append"].operator) == "(Tensor(cache!) cache, Tensor row, SymInt position) -> ()"
    append(cache := np.zeros((2, 4), np.float32), np.ones(4, np.float32), 1)
    assert cache.sum(1).tolist() == [0, 4]

    def step(cache, row):
        append(cache, row, 0)
        return cache * 2

    cache, row = torch.zeros(2, 4), torch.ones(4)
    assert torch.compile(step, fullgraph=True, backend="aot_eager")(cache, row).sum(1).tolist() == [8, 0]
    assert cache.sum() == 4
    torch.library.opcheck(torch.ops.lanewise_tests.append.default, (cache, row, 1))
    with pytest.raises(ValueError, match="row requires a gradient, which append does not give"):
        append(cache, row.requires_grad_(), 0)
