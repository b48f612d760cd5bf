import copy
import io
from pathlib import Path

import pytest
import torch
from ops.layers.references import assert_quantized, int4_values, rotated

from lanewise import ops
from lanewise.nn import QuantizedLinear

SAMPLE = Path(__file__).parent / "runtime" / "version_1" / "quantized_linear.safetensors"
ERRORS = {"int8": 0.01, "int4": 0.1}


def normal(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def float_layer(seed=0):
    layer = torch.nn.Linear(100, 24)
    layer.load_state_dict({"weight": normal(24, 100, seed=seed) / 10, "bias": normal(24, seed=seed)})
    return layer.bfloat16()


def error(found, exact):
    return float((found.double() - exact.double()).norm() / exact.double().norm())


@pytest.fixture(params=ERRORS)
def layer(request):
    return QuantizedLinear.from_linear(float_layer(), request.param)


def other_layer(layer):
    return QuantizedLinear.from_linear(float_layer(1), layer.format)


@pytest.fixture
def x():
    return normal(5, 100, seed=9).bfloat16()


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def test_it_is_close_to_the_float_layer_and_holds_no_float_weight(layer, x):
    assert isinstance(layer, torch.nn.Linear)
    assert error(layer(x), float_layer().double()(x.double())) < ERRORS[layer.format]
    assert [name for name, value in layer.state_dict().items() if value.is_floating_point()] == ["bias"]
    assert torch.equal(QuantizedLinear.from_linear(layer, layer.format).weight_codes, layer.weight_codes)
    with pytest.raises(ValueError, match="x has 99 columns but weight has 100"):
        layer(x[:, 1:])


def by_safetensors(state):
    from safetensors.torch import load, save

    return load(save(state))


def by_pickle(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only)


@pytest.mark.parametrize("round_trip", [by_safetensors, by_pickle])
@pytest.mark.parametrize("options", [{}, {"strict": False}, {"assign": True}])
def test_a_state_dict_gives_the_saved_layers_bits(layer, x, round_trip, options):
    other = QuantizedLinear(100, 24, device="meta", format=layer.format) if "assign" in options else other_layer(layer)
    other.load_state_dict(round_trip(layer.state_dict()), **options)
    assert torch.equal(other(x), layer(x))


def test_float_weights_are_quantised_as_they_load(layer, x):
    model = torch.nn.Sequential(QuantizedLinear(100, 24, format=layer.format))
    state = torch.nn.Sequential(float_layer()).state_dict()
    model.load_state_dict(state)
    assert torch.equal(model(x), layer(x)) and list(state) == ["0.weight", "0.bias"]
    model[0].reset_parameters()
    assert not model(x).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state["weight_format"][:1].add_(1), r"are \[2, (., 100.*)\], but this layer reads \[1, \1\]"),
        (lambda state: state["weight_format"][2:].add_(1), r"are \[1, ., 101"),
        (lambda state: state.pop("weight_scales"), "lacks weight_scales"),
        (lambda state: state.update(weight_scales=state["weight_scales"].half()), "weight_scales must be torch.int32"),
    ],
)
def test_a_state_that_it_cannot_read_changes_nothing(layer, x, change, message):
    before = layer(x)
    state = other_layer(layer).state_dict()
    change(state)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state, strict=False)
    assert torch.equal(layer(x), before)


def test_a_layer_of_version_1_still_loads():
    """The file also has the float weight that it was made from."""
    from safetensors.torch import load_file

    state = load_file(SAMPLE)
    original = state.pop("original")
    layer = QuantizedLinear(70, 4)
    layer.load_state_dict(state)
    x = normal(5, 70)
    codes, scales = (part.numpy() for part in layer.quantized_weight[:2])
    assert_quantized(codes, scales, original.numpy())
    assert error(layer.weight, torch.from_numpy(rotated(codes * scales[:, None])[:, :70])) < 1e-6
    assert error(layer(x), x @ original.T + state["bias"]) < 0.012


def test_an_int4_layer_of_version_1_still_loads():
    """The file also has the values that its weight stands for."""
    from safetensors.torch import load_file

    state = load_file(SAMPLE.with_stem("int4_linear"))
    values = state.pop("values")
    layer = QuantizedLinear(70, 12, format="int4", group_size=32)
    layer.load_state_dict(state)
    assert (int4_values(layer.weight_codes, layer.weight_scales, 12, 70) == values.numpy()).all()
    x = normal(5, 70).half()
    assert torch.equal(layer.weight, values) and error(layer(x), x.float() @ values.T + state["bias"]) < 1e-3


@pytest.mark.parametrize(
    "reader",
    [
        lambda: QuantizedLinear(100, 24, False),
        lambda: QuantizedLinear(100, 24, False, format="int4", group_size=64),
        lambda: QuantizedLinear(100, 25, False, format="int4"),  # whose padded shapes are the same
    ],
)
def test_an_int4_state_needs_its_own_format_and_sizes(reader):
    state = QuantizedLinear(100, 24, False, format="int4").state_dict()
    with pytest.raises(RuntimeError, match=r"are \[1, 2, 100, 24, 128\], but this layer reads"):
        reader().load_state_dict(state)


def test_copies_and_casts_keep_the_codes_and_scales(layer, x):
    wanted = layer(x)
    for other in (copy.deepcopy(layer), by_pickle(layer, weights_only=False)):
        assert other.weight_codes.data_ptr() != layer.weight_codes.data_ptr()
        assert other.half().weight.dtype == other.bias.dtype == torch.float16
        assert torch.equal(other.to(torch.bfloat16)(x), wanted)
    with pytest.raises(TypeError, match="cannot change type"):
        layer.type(torch.float16)
    assert layer.to("meta")(x.to("meta")).shape == (5, 24) and layer.weight.is_meta


def test_the_weight_can_be_copied_out(layer):
    values = layer.float().quantized_weight.dequantize()
    assert layer.weight.detach().cpu().numpy().tolist() == layer.weight.tolist() == values.tolist()
    assert torch.equal(copy.deepcopy(layer.weight), values)


def test_the_weight_can_be_read_but_not_written(layer, x):
    values = layer.quantized_weight.dequantize()
    assert torch.equal(x @ layer.weight.T, x @ values.T) and torch.equal(layer.weight.data.clone(), values)
    for write in [
        lambda: layer.weight.data.add_(1),
        lambda: layer.weight[:2].zero_(),
        lambda: torch.add(values, 1, out=layer.weight),
        lambda: setattr(layer.weight, "data", values),
        lambda: setattr(layer, "weight", torch.nn.Parameter(values)),
    ]:
        with pytest.raises(RuntimeError, match="cannot be written"):
            write()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def test_offloading(layer, x, device):
    import accelerate

    model = torch.nn.Sequential(layer)
    wanted = model.to(device)(x.to(device))
    accelerate.cpu_offload(model.cpu(), execution_device=torch.device(device))
    for _ in range(2):
        assert torch.equal(model(x.to(device)), wanted)
        assert all(tensor.is_meta for tensor in model.state_dict().values())


@pytest.mark.parametrize("is_quantized_first", [False, True])
def test_an_adapter_smaller_than_a_step_still_acts(layer, is_quantized_first):
    import peft

    x = normal(5, 100, seed=9)
    config = peft.LoraConfig(r=2, lora_alpha=2, target_modules=["0"])
    model = peft.get_peft_model(torch.nn.Sequential((layer if is_quantized_first else float_layer()).float()), config)
    wrapped = model.base_model.model[0]
    wrapped.base_layer = QuantizedLinear.from_linear(wrapped.base_layer, layer.format)
    a = wrapped.lora_A.default.weight.copy_(normal(2, 100))
    b = wrapped.lora_B.default.weight.copy_(normal(24, 2) * 1.5e-4)  # a tenth of an INT8 step
    assert error(model(x) - layer(x), x @ (b @ a).T) < 1e-3
    for safe_merge in (False, True):
        with pytest.raises(RuntimeError, match="leave an adapter unmerged"):
            wrapped.merge(safe_merge=safe_merge)
    with torch.enable_grad():
        model(x.requires_grad_()).sum().backward()
    assert error(x.grad[0], (layer.weight + b @ a).sum(0)) < 0.01


def test_torch_compile_needs_no_graph_break(layer):
    def block(x):
        hidden = ops.modulated_norm(x.to(layer.weight.dtype), quantize="int8" if layer.format == "int8" else None)
        return ops.linear(hidden, layer.quantized_weight, residual=layer(x))

    torch.compiler.reset()
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    for rows in (0, 1, 16, 17, 300):
        x = normal(rows, 100).bfloat16()
        assert torch.equal(compiled(x), block(x))


def test_autocast_chooses_the_results_type(layer, x):
    with torch.autocast("cpu", torch.bfloat16):
        found = layer(x.float())
    assert found.dtype == torch.bfloat16 and torch.equal(found, layer(x))
