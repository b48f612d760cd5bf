"""Whole pipelines of diffusers, and its offloading, adapters and compilation."""

import re
from pathlib import Path

import pytest
import torch
from models.zoo import (
    PIPELINES,
    built,
    declined,
    entries,
    error,
    flux_pipeline,
    paths,
    qwen_image_pipeline,
    sdxl_pipeline,
    wan,
    wan_inputs,
    wan_pipeline,
)

import lanewise as lw


def denoiser(call):
    return getattr(call.pipeline, "transformer", None) or call.pipeline.unet


@pytest.mark.parametrize("make", PIPELINES)
def test_a_pipeline_keeps_its_results(make):
    call = make()
    expected = call()
    assert lw.accelerate(call.pipeline) is call.pipeline
    assert error(call(), expected) < 0.01
    assert paths(call.pipeline) == {"exact"} and not declined(call.pipeline)
    assert not entries(call.pipeline, "attention", "left")
    lw.restore(call.pipeline)
    assert torch.equal(call(), expected)

    lw.accelerate(call.pipeline, "int8")
    assert error(call(), expected) < 0.02
    quantized = entries(call.pipeline, "linear")
    assert any(name.endswith("to_q") for name in quantized) and any(name.endswith("net.2") for name in quantized)
    for name in quantized:
        assert "blocks." in name and not any(word in name for word in ("embed", "norm", "_mod")), name


def test_only_the_denoiser_changes():
    pipeline = lw.accelerate(wan_pipeline().pipeline)
    assert entries(pipeline, "component", "left")["vae"].detail == "it is not a denoiser"
    assert not any("forward" in vars(module) for module in pipeline.vae.modules())
    pipeline.register_modules(transformer=None)
    with pytest.raises(ValueError, match="WanPipeline has no transformer or unet"):
        lw.accelerate(pipeline)


def test_int8_attention_and_a_schedule_act_in_a_pipeline(as_if_large, monkeypatch):
    monkeypatch.setattr("lanewise.models.sparsity.SHORTEST", 8)
    call, timesteps = wan_pipeline(), []
    expected = call(steps=2)
    lw.accelerate(call.pipeline, "int8", keep=lambda t: timesteps.append(t) or (None if t > 800 else 0.25))
    assert error(call(steps=2), expected) < 0.02  # its one block of keys is always kept
    assert timesteps == call.pipeline.scheduler.timesteps.tolist()
    attention = entries(call.pipeline, "attention")
    assert attention["transformer.blocks.0.attn1"].calls == {"INT8": 1, "INT8, sparse": 1}
    assert attention["transformer.blocks.0.attn2"].calls == {"INT8": 2}
    assert lw.report(call.pipeline).int8_heads == 8


@pytest.mark.parametrize("make", [qwen_image_pipeline, sdxl_pipeline])
def test_repeated_blocks_compile_with_no_graph_break(make, graphs):
    call = make()
    expected = call()
    lw.accelerate(call.pipeline, "int8")
    denoiser(call).compile_repeated_blocks(fullgraph=True, backend=graphs)
    assert error(call(), expected) < 0.02
    (graph,) = graphs
    operators = ["unet_block"] if make is sdxl_pipeline else ["scaled_dot_product_attention", "linear"]
    assert all(f"lanewise.{name}" in graph for name in operators)


def test_a_lora_is_loaded_scaled_and_unloaded_after_quantising():
    generator = torch.Generator().manual_seed(0)
    layer = "transformer.single_transformer_blocks.0.proj_out"
    shapes = {f"{layer}.lora_A.weight": (2, 320), f"{layer}.lora_B.weight": (64, 2)}
    weights = {name: torch.randn(shape, generator=generator) / 2 for name, shape in shapes.items()}
    call, other = flux_pipeline(), flux_pipeline()
    lw.accelerate(call.pipeline, "int8")
    before = call()
    for each in (call, other):
        for name in ("first", "second"):
            each.pipeline.load_lora_weights(dict(weights), adapter_name=name)
        each.arguments["joint_attention_kwargs"] = {"scale": 0.5}
    expected = other()
    assert error(call(), expected) < 0.02 < 0.2 < error(before, expected)
    with pytest.raises(RuntimeError, match="cannot be written"):
        call.pipeline.fuse_lora()
    call.pipeline.unload_lora_weights()
    assert torch.equal(call(), before)


def vit():
    from transformers import ViTConfig, ViTModel

    return built(ViTModel, ViTConfig(hidden_size=64, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64))


@pytest.mark.parametrize("make", [wan, vit])
def test_a_float_model_refuses_a_quantised_checkpoint(make, tmp_path):
    model = lw.accelerate(make(), "int8")
    model.save_pretrained(tmp_path)
    with pytest.raises((ValueError, RuntimeError), match=r"mismatch|expected shape"):
        type(model).from_pretrained(tmp_path)
    with pytest.raises(RuntimeError, match="size mismatch"):
        make().load_state_dict(model.state_dict(), strict=False)


def test_the_file_of_save_pretrained_loads_into_a_quantised_model(tmp_path):
    from safetensors.torch import load_file

    model, other = wan(), lw.accelerate(wan(), "int8")
    model.blocks[0].attn1.to_q.weight.neg_()
    lw.accelerate(model, "int8").save_pretrained(tmp_path)
    other.load_state_dict(load_file(tmp_path / "diffusion_pytorch_model.safetensors"))
    torch.testing.assert_close(other.state_dict(), model.state_dict(), rtol=0, atol=0)


def offload_in_sequence(model):
    import accelerate

    accelerate.cpu_offload(model, torch.device("cpu"))


def offload_blocks(model):
    model.enable_group_offload(torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)


def offload_leaves(model):
    model.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")


@pytest.mark.parametrize("offload", [offload_in_sequence, offload_blocks, offload_leaves])
@pytest.mark.parametrize("order", ["offload first", "offload last"])
def test_offloading(offload, order):
    model = wan()
    expected = model(**wan_inputs(batch=1)).sample
    steps = [offload, lambda model: lw.accelerate(model, "int8")]
    for step in steps if order == "offload first" else reversed(steps):
        step(model)
    assert error(model(**wan_inputs(batch=1)).sample, expected) < 0.02
    assert paths(model) == {"exact"}
    if order == "offload first":
        assert "before offloading" in entries(model, "linear", "left")["blocks.0.attn1.to_q"].detail
    else:
        assert len(entries(model, "linear")) == 10


def test_the_manuals_examples_run():
    page = (Path(__file__).parents[2] / "docs" / "accelerate.md").read_text("utf-8")
    names = {}
    exec("\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert "scheduled share" in entries(names["model"], "attention")["blocks.0.attn1"].detail
