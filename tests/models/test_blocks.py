"""The fused blocks, against diffusers' own code in f32."""

import copy
import itertools
import re
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
from models.zoo import (
    BF16,
    declined,
    entries,
    error,
    flux,
    flux_inputs,
    paths,
    qwen_image,
    qwen_image_inputs,
    randn,
    unet,
    unet_inputs,
    wan,
    wan_inputs,
    widened,
    with_lora,
)

import lanewise as lw
from lanewise.models.patches import record_of

MODELS = {
    "Wan": (wan, wan_inputs),
    "Flux": (flux, flux_inputs),
    "Qwen-Image": (qwen_image, qwen_image_inputs),
    "UNet": (unet, unet_inputs),
}


def run(model, inputs):
    return model(**inputs, return_dict=False)[0]


def exact(model, inputs):
    return run(copy.deepcopy(model).float(), widened(inputs))


def moved(inputs, device):
    return {name: x.to(device) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}


def assert_all_fused(model):
    blocks = entries(model, "block")
    assert blocks and not entries(model, "block", "left")
    assert [(set(entry.calls), entry.declined) for entry in blocks.values()] == [({"fused"}, {})] * len(blocks)


@pytest.mark.parametrize(
    ("name", "precision", "device"),
    [
        *itertools.product(MODELS, [None, "int8"], ["cpu"]),
        pytest.param("Wan", None, "cuda", marks=pytest.mark.gpu),
        pytest.param("UNet", None, "cuda", marks=pytest.mark.gpu),
        pytest.param("UNet", "int8", "cuda", marks=pytest.mark.gpu),
        pytest.param("Qwen-Image", "int8", "cuda", marks=pytest.mark.gpu),
        pytest.param("Flux", "int8", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_a_fused_model_keeps_its_results(name, precision, device):
    make, make_inputs = MODELS[name]
    model, inputs = make(), make_inputs()
    expected = exact(model, inputs)
    own_error = error(run(model, inputs), expected)
    lw.accelerate(model.to(device), precision)
    found = run(model, moved(inputs, device))
    assert found.dtype == BF16
    assert error(found.cpu(), expected) < (0.015 if precision else 1.2 * own_error)
    assert_all_fused(model)
    assert paths(model) == {"exact"}


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["Flux", "Qwen-Image", "UNet"])
def test_inductor_compiles_fused_blocks(name):
    model, inputs = (make() for make in MODELS[name])
    expected = exact(model, inputs)
    lw.accelerate(model.cuda(), "int8").compile_repeated_blocks(fullgraph=True)
    assert error(run(model, moved(inputs, "cuda")).cpu(), expected) < 0.015
    assert_all_fused(model)


def operators(graph):
    return Counter(re.findall(r"torch\.ops\.lanewise\.(\w+)\.default\(", graph))


def test_wans_blocks_share_one_graph_until_one_is_changed(graphs):
    model, inputs = wan(num_layers=2), wan_inputs(batch=1)
    expected = exact(model, inputs)
    lw.accelerate(model, "int8").compile_repeated_blocks(fullgraph=True, backend=graphs)
    assert error(run(model, inputs), expected) < 0.015
    (graph,) = graphs
    assert operators(graph) == {
        "modulated_norm_int8": 3,
        "quantize_int8": 2,
        "linear": 10,
        "rms_norm_rope": 2,
        "scaled_dot_product_attention": 2,
    }
    assert_all_fused(model)

    other = wan(num_layers=2).float()
    for each in (model, other):
        each.blocks[1].ffn.forward = lambda x: -x
    assert error(run(model, inputs), run(other, widened(inputs))) < 0.015


@pytest.mark.parametrize(
    ("precision", "is_large", "counts"), [(None, False, (1, 0)), (None, True, (0, 0)), ("int8", True, (0, 11))]
)
def test_a_compiled_unets_block_is_one_op_or_if_large_fused_only_in_int8(
    graphs, monkeypatch, precision, is_large, counts
):
    if is_large:
        monkeypatch.setattr("lanewise.models.calls.SMALLEST_ON_GPU", 0)
    model, inputs = unet(), unet_inputs(batch=1)
    expected = exact(model, inputs)
    lw.accelerate(model, precision).compile_repeated_blocks(fullgraph=True, backend=graphs)
    assert error(run(model, inputs), expected) < 0.02
    assert {(operators(graph)["unet_block"], operators(graph)["linear"]) for graph in graphs} == {counts}


def test_a_replacement_of_pytorchs_attention_acts_in_a_unet(monkeypatch):
    model, inputs = lw.accelerate(unet()), unet_inputs(batch=1)
    monkeypatch.setattr("torch.nn.functional.scaled_dot_product_attention", lambda q, *_, **__: -3 * q)
    assert error(run(model, inputs), exact(unet(), inputs)) < 0.02
    assert_all_fused(model)


def test_flux_compiles_whole():
    model, inputs = flux(), flux_inputs(batch=1)
    expected = exact(model, inputs)
    compiled = torch.compile(lw.accelerate(model, "int8"), fullgraph=True, backend="aot_eager")
    assert error(run(compiled, inputs), expected) < 0.015
    assert_all_fused(model)


def wan_with_a_timestep_for_each_token():
    return wan(), wan_inputs(batch=1) | {"timestep": 100 * torch.arange(8).view(1, 8)}


def wan_with_an_image():
    context = {"encoder_hidden_states": randn(1, 512, 16), "encoder_hidden_states_image": 3 * randn(1, 3, 8)}
    return wan(image_dim=8, added_kv_proj_dim=64), wan_inputs(batch=1) | context


def wan_with_tables_that_do_not_repeat():
    model = wan()
    model.rope.freqs_cos[:, 1::2] = 9
    model.rope.freqs_sin[:, 0::2] = 9
    return model, wan_inputs(batch=1)


def flux_with_controlnet():
    samples = {
        "controlnet_block_samples": [randn(1, 6, 64)],
        "controlnet_single_block_samples": [randn(1, 6, 64, seed=1)],
    }
    return flux(), flux_inputs(batch=1) | samples


def flux_of_an_odd_width():
    return flux(num_attention_heads=1, num_layers=0), flux_inputs(batch=1)


def flux_with_an_adapter():
    return with_lora(flux(), "to_k", "to_out.0", "proj_mlp", "proj_out", "net.2", "linear"), flux_inputs(batch=1)


def unet_with_a_layer_in_16_bits():
    model = unet()
    attention = model.mid_block.attentions[0].transformer_blocks[0].attn1
    attention.to_k.weight = attention.to_v.weight  # tied, and so left alone
    return model, unet_inputs(batch=1)


def unet_with_an_adapter():
    return with_lora(unet(), "to_k", "to_out.0", "net.0.proj"), unet_inputs(batch=1)


def unet_with_projections_that_were_unfused():
    model = unet()
    model.fuse_qkv_projections()
    model.unfuse_qkv_projections()
    return model, unet_inputs(batch=1)


def wan_with_hooks_on_linear_layers():
    model = wan()
    for layer in (model.blocks[0].attn1.to_v, model.blocks[0].attn2.to_out[0], model.blocks[0].ffn.net[0].proj):
        layer.register_forward_hook(lambda module, args, result: -2 * result)
    return model, wan_inputs(batch=1)


@pytest.mark.parametrize(
    "variant",
    [
        wan_with_a_timestep_for_each_token,
        wan_with_an_image,
        wan_with_tables_that_do_not_repeat,
        wan_with_hooks_on_linear_layers,
        flux_with_controlnet,
        flux_of_an_odd_width,
        flux_with_an_adapter,
        unet_with_a_layer_in_16_bits,
        unet_with_an_adapter,
        unet_with_projections_that_were_unfused,
    ],
)
def test_a_variant_is_fused_and_still_acts(variant):
    model, inputs = variant()
    expected = exact(model, inputs)
    assert error(run(lw.accelerate(model, "int8"), inputs), expected) < 0.02
    assert_all_fused(model)


def test_flux_in_f16_stays_finite():
    block = flux().single_transformer_blocks[0].half()
    block.proj_out.bias.fill_(30000)
    block.norm.linear.bias.fill_(4)
    arguments = randn(1, 2, 64).half(), randn(1, 1, 64).half(), randn(1, 64).half(), (torch.ones(3, 32),) * 2
    assert all((x == 65504).all() for x in lw.accelerate(block)(*arguments))
    assert_all_fused(block)


def test_a_skipped_linear_layer_is_called_as_it_is():
    model = lw.accelerate(wan(), "int8", skip="ffn.net.2")
    with mock.patch("torch.nn.functional.linear", wraps=torch.nn.functional.linear) as linear:
        run(model, wan_inputs(batch=1))
    assert any(call.args[1] is model.blocks[0].ffn.net[2].weight for call in linear.call_args_list)
    assert_all_fused(model)


# What sends a block back to its own code. Each change is made after `accelerate`.


def hook_a_norm(block):
    block.norm3.register_forward_hook(lambda module, args, result: -result)


def wrap_the_attention(block):
    inner = block.attn1.forward
    block.attn1.forward = lambda *args: -3 * inner(*args)


def change_the_processor(block):
    class Negating(type(block.attn2.processor)):
        def __call__(self, *args):
            return -super().__call__(*args)

    block.attn2.set_processor(Negating())


def exchange_a_norm(block):
    block.attn1.norm_q = torch.nn.Identity()


def exchange_the_class(block):
    class Negating(type(block)):
        def forward(self, *args):
            return -super().forward(*args)

    block.__class__ = Negating


def fuse_the_projections(block):
    block.attn1.fuse_projections()
    block.attn1.to_qkv.weight.mul_(-3)


def change_the_activation(block):
    block.ffn.net[0].approximate = "none"


def replace_the_activation(block):
    block.ffn.net[0].gelu = torch.neg


def add_a_layer(block):
    block.ffn.net.append(torch.nn.ReLU())


def drop_everything(block):
    block.ffn.net[1].train().p = 1.0


CHANGES = {
    hook_a_norm: "its norm3 has a hook or is wrapped",
    wrap_the_attention: "its attn1 has a hook or is wrapped",
    change_the_processor: "its attn2 has another processor",
    exchange_a_norm: "its attn1.norm_q is not a plain RMSNorm",
    exchange_the_class: "its class was exchanged",
    fuse_the_projections: "its attn1 has fused projections",
    change_the_activation: "its ffn.net.0 is not the tanh form",
    replace_the_activation: "its ffn.net.0 has a GELU of its own",
    add_a_layer: "its ffn has further layers",
    drop_everything: "its ffn.net.1 is on",
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_block_runs_its_own_code(change):
    model, other, inputs = lw.accelerate(wan()), wan().float(), wan_inputs(batch=1)
    change(model.blocks[0])
    change(other.blocks[0])
    assert error(run(model, inputs), run(other, widened(inputs))) < 0.01
    assert (declined(model, "block"), paths(model)) == ({CHANGES[change]}, {"exact"})


@pytest.mark.parametrize(
    ("settings", "arguments", "reason"),
    [
        ({}, {}, None),
        ({"": {"only_cross_attention": True}}, {}, "it has modulation, a positional embedding or no self-attention"),
        ({"": {"pos_embed": torch.neg}}, {}, "it has modulation, a positional embedding or no self-attention"),
        ({"": {"_chunk_size": 1}}, {}, "its feed-forward network runs in chunks"),
        ({"attn1": {"norm_q": torch.neg}}, {}, "its attention has norms, a residual or a factor of its own"),
        ({"attn2": {"residual_connection": True}}, {}, "its attention has norms, a residual or a factor of its own"),
        ({"attn2": {"rescale_output_factor": -1}}, {}, "its attention has norms, a residual or a factor of its own"),
        ({}, {"encoder_attention_mask": torch.tensor([[[True, False, False]]])}, "it has a mask"),
        ({}, {"cross_attention_kwargs": {"temb": None}}, "it has cross_attention_kwargs"),
        ({}, {"encoder_hidden_states": None}, "it has no context"),
    ],
)
def test_every_option_of_a_unets_block_acts(settings, arguments, reason):
    block, other = (unet().mid_block.attentions[0].transformer_blocks[0] for _ in range(2))
    for each in (lw.accelerate(block), other.float()):
        for path, values in settings.items():
            vars(each.get_submodule(path)).update(values)
    arguments = {"hidden_states": randn(1, 6, 64), "encoder_hidden_states": randn(1, 3, 64)} | arguments
    assert error(block(**arguments), other(**widened(arguments))) < 0.01
    assert declined(block, "block") == {reason} - {None}


@pytest.mark.parametrize(
    "design",
    [
        {"norm_type": "ada_norm_single"},
        {"positional_embeddings": "sinusoidal", "num_positional_embeddings": 8},
        {"only_cross_attention": True},
        {"cross_attention_dim": None},
        {"activation_fn": "gelu-approximate"},
    ],
)
def test_another_models_use_of_the_unets_class_is_left(design):
    from diffusers.models.attention import BasicTransformerBlock

    block = lw.accelerate(BasicTransformerBlock(64, 2, 32, **{"cross_attention_dim": 64} | design))
    assert entries(block, "block", "left") and "forward" not in vars(block)
    assert "attn1" in entries(block, "attention")


def test_a_mask_in_fluxs_options_acts():
    inputs = flux_inputs(batch=1) | {"joint_attention_kwargs": {"attention_mask": torch.arange(9)[None] == 4}}
    model = lw.accelerate(flux())
    assert error(run(model, inputs), exact(flux(), inputs)) < 0.01
    assert (declined(model, "block"), paths(model)) == ({"it has joint_attention_kwargs"}, {"exact"})


def test_qwen_images_two_modulations_act():
    inputs = qwen_image_inputs(batch=1) | {"img_shapes": [[(1, 1, 3), (1, 1, 3)]]}
    model = lw.accelerate(qwen_image(zero_cond_t=True))
    assert error(run(model, inputs), exact(qwen_image(zero_cond_t=True), inputs)) < 0.01
    assert declined(model, "block") == {"its tokens have different modulations"}


def test_f32_and_autocast_are_the_blocks_own():
    model, inputs = lw.accelerate(wan().float()), widened(wan_inputs(batch=1))
    expected = exact(wan(), inputs)
    assert error(run(model, inputs), expected) < 1e-5
    with torch.autocast("cpu", BF16):
        assert error(run(model, inputs), expected) < 0.01
    assert declined(model, "block") == {"the hidden states are not all f16 or all bf16", "autocast decides the types"}


def test_a_global_hook_sees_every_module():
    model, seen = lw.accelerate(wan()), set()
    with torch.nn.modules.module.register_module_forward_hook(lambda module, *_: seen.add(module)):
        run(model, wan_inputs(batch=1))
    assert {model.blocks[0].norm1, model.blocks[0].attn1.to_q} <= seen


def test_a_chosen_attention_backend_runs(monkeypatch):
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    monkeypatch.setitem(_AttentionBackendRegistry._backends, AttentionBackendName.FLEX, lambda query, **_: -query)
    model, other, inputs = lw.accelerate(wan()), wan().float(), wan_inputs(batch=1)
    for each in (model, other):
        each.blocks[0].attn1.processor._attention_backend = AttentionBackendName.FLEX
    assert error(run(model, inputs), run(other, widened(inputs))) < 0.01
    assert declined(model) == {"it did not call F.scaled_dot_product_attention"}


def test_training_is_the_blocks_own():
    """On our norms and attention, which the other model keeps too."""
    model, other, inputs = lw.accelerate(wan()), lw.accelerate(wan()), wan_inputs(batch=1)
    record_of(other.blocks[0]).remove()
    with torch.enable_grad():
        assert torch.equal(run(model, inputs), run(other, inputs))
    assert declined(model, "block") == {"gradients are needed"}


def test_code_that_is_not_known_is_not_fused(monkeypatch):
    from diffusers.models.activations import GELU

    earlier, inputs = lw.accelerate(wan()), wan_inputs(batch=1)
    monkeypatch.setattr(GELU, "gelu", lambda self, x: -x)
    reason = "GELU.gelu is not the code that Lanewise knows"
    assert entries(lw.accelerate(wan()), "block", "left")["blocks.0"].detail == reason
    assert error(run(earlier, inputs), exact(wan(), inputs)) < 0.01
    assert declined(earlier, "block") == {reason}


def test_a_patch_of_every_linear_layer_acts(monkeypatch):
    model, inputs = lw.accelerate(wan()), wan_inputs(batch=1)
    forward = torch.nn.Linear.forward
    monkeypatch.setattr(torch.nn.Linear, "forward", lambda self, x: -forward(self, x))
    assert error(run(model, inputs), exact(wan(), inputs)) < 0.01
    assert declined(model, "block") == {"Linear.forward is not PyTorch's"}


def test_a_release_of_diffusers_that_lacks_a_part_is_not_fused(monkeypatch):
    model = wan()
    monkeypatch.delitem(sys.modules, "lanewise.models.blocks.wan", raising=False)
    monkeypatch.delattr("diffusers.models.transformers.transformer_wan.WanAttention")
    assert "WanAttention" in entries(lw.accelerate(model), "block", "left")["blocks.0"].detail


def test_a_fused_path_that_disagrees_with_the_block_is_not_used(monkeypatch):
    from lanewise.models.blocks import fused, steps

    monkeypatch.setattr(fused, "_DISAGREEMENTS", {})
    monkeypatch.setattr(steps, "rotated", lambda norm, x, rotation: x)
    model = wan()
    generator_state = torch.get_rng_state()
    lw.accelerate(model)
    assert "differs from the block's own" in entries(model, "block", "left")["blocks.0"].detail
    assert torch.equal(torch.get_rng_state(), generator_state)


def test_a_block_that_is_wrapped_or_partly_skipped_is_left():
    model = wan(num_layers=2)
    inner = model.blocks[0].forward
    model.blocks[0].forward = lambda *args: inner(*args)
    left = entries(lw.accelerate(model, skip="1.attn2"), "block", "left")
    assert "wrapped" in left["blocks.0"].detail and "in skip" in left["blocks.1"].detail
