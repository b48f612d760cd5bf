"""Tiny models and pipelines of the real libraries, with seeded random weights. diffusers is imported on first use."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_map_only

import lanewise as lw

BF16 = torch.bfloat16


def randn(*shape, seed=0, dtype=BF16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def error(found, exact):
    return float((found.double() - exact.double()).norm() / exact.double().norm())


def built(kind, *args, dtype=BF16, **kwargs):
    """Norms' weights are not left at 1, where losing one would not show."""
    torch.manual_seed(0)
    model = kind(*args, **kwargs)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "norm" in name and weight.ndim == 1:
                weight.add_(0.3 * torch.randn_like(weight))
    return torch.nn.Module.to(model, dtype).eval()


def widened(inputs):
    """For a copy of the model in f32."""
    return tree_map_only(torch.Tensor, lambda x: x.float() if x.dtype == BF16 else x, inputs)


def entries(model, kind, side="replaced"):
    return {entry.name: entry for entry in getattr(lw.report(model), side) if entry.kind == kind}


def paths(model, kind="attention"):
    return {path for entry in entries(model, kind).values() for path in entry.calls}


def declined(model, kind="attention"):
    return {reason for entry in entries(model, kind).values() for reason in entry.declined}


class Attend(torch.nn.Module):
    def forward(self, *args, **kwargs):
        return F.scaled_dot_product_attention(*args, **kwargs)


class Mixer(torch.nn.Module):
    def __init__(self, width):
        super().__init__()
        self.qkv = torch.nn.Linear(width, 3 * width)
        self.out = torch.nn.Linear(width, width)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        return self.out(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).view(x.shape))


class Plain(torch.nn.Module):
    """Of no library, and with no name that says "attention"."""

    def __init__(self, width=64):
        super().__init__()
        self.embed = torch.nn.Linear(width, width)
        self.norm = torch.nn.LayerNorm(width)
        self.mixer = Mixer(width)
        self.mlp = torch.nn.Sequential(torch.nn.RMSNorm(width), torch.nn.Linear(width, width), torch.nn.GELU())
        self.head = torch.nn.Linear(width, width)

    def forward(self, x, timestep=None):
        return self.head(self.mlp(self.mixer(self.norm(self.embed(x)))))


def wan(**changes):
    from diffusers import WanTransformer3DModel

    sizes = {
        "num_attention_heads": 2,
        "attention_head_dim": 32,
        "in_channels": 4,
        "out_channels": 4,
        "text_dim": 16,
        "freq_dim": 16,
    }
    return built(WanTransformer3DModel, **sizes | {"ffn_dim": 128, "num_layers": 1, "rope_max_seq_len": 32} | changes)


def wan_inputs(batch=2, height=4):
    return {
        "hidden_states": randn(batch, 4, 2, height, 4),
        "timestep": torch.tensor([900, 300][:batch]),
        "encoder_hidden_states": randn(batch, 5, 16),
    }


def flux(**changes):
    from diffusers import FluxTransformer2DModel

    sizes = {
        "in_channels": 16,
        "num_layers": 1,
        "num_single_layers": 1,
        "attention_head_dim": 32,
        "num_attention_heads": 2,
    }
    text = {"joint_attention_dim": 16, "pooled_projection_dim": 16, "axes_dims_rope": (8, 12, 12)}
    return built(FluxTransformer2DModel, **sizes | text | changes)


def flux_inputs(batch=2, tokens=6):
    return {
        "hidden_states": randn(batch, tokens, 16),
        "encoder_hidden_states": randn(batch, 3, 16),
        "pooled_projections": randn(batch, 16),
        "timestep": torch.tensor([0.5, 0.25][:batch]),  # a thousand times these is exact in bf16
        "img_ids": torch.arange(3.0 * tokens).view(tokens, 3),
        "txt_ids": torch.zeros(3, 3),
    }


def qwen_image(**changes):
    from diffusers import QwenImageTransformer2DModel

    sizes = {"in_channels": 16, "out_channels": 4, "num_layers": 1, "attention_head_dim": 32, "num_attention_heads": 2}
    return built(QwenImageTransformer2DModel, **sizes, joint_attention_dim=16, axes_dims_rope=(8, 12, 12), **changes)


def qwen_image_inputs(batch=2):
    return {
        "hidden_states": randn(batch, 6, 16),
        "encoder_hidden_states": randn(batch, 3, 16),
        "encoder_hidden_states_mask": torch.tensor([[1, 0, 1], [1, 1, 0]][:batch]),
        "timestep": torch.tensor([0.5, 0.25][:batch]),
        "img_shapes": [[(1, 2, 3)]] * batch,
    }


def unet(**changes):
    from diffusers import UNet2DConditionModel

    blocks = {"down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"), "up_block_types": ("UpBlock2D", "UpBlock2D")}
    sizes = {"block_out_channels": (32, 64), "layers_per_block": 1, "attention_head_dim": 2, "cross_attention_dim": 64}
    return built(UNet2DConditionModel, **blocks, **sizes, **changes, sample_size=8, use_linear_projection=True)


def unet_inputs(batch=2):
    text = randn(batch, 5, 64)
    return {
        "sample": randn(batch, 4, 4, 4),
        "timestep": torch.tensor([900, 300][:batch]),
        "encoder_hidden_states": text,
    }


class Pipeline(NamedTuple):
    pipeline: object
    arguments: dict

    def __call__(self, steps=1):
        self.pipeline.set_progress_bar_config(disable=True)
        return self.pipeline(**self.arguments, num_inference_steps=steps, output_type="latent", return_dict=False)[0]


def _video_vae(kind):
    return built(kind, base_dim=3, z_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)


def _image_vae():
    from diffusers import AutoencoderKL

    return built(AutoencoderKL, block_out_channels=(4,), norm_num_groups=1, latent_channels=4)


def _scheduler():
    from diffusers import FlowMatchEulerDiscreteScheduler

    return FlowMatchEulerDiscreteScheduler()


_NO_TEXT = {"text_encoder": None, "tokenizer": None}
_NO_SECOND_TEXT = {"text_encoder_2": None, "tokenizer_2": None}


def wan_pipeline():
    from diffusers import AutoencoderKLWan, WanPipeline

    pipeline = WanPipeline(**_NO_TEXT, vae=_video_vae(AutoencoderKLWan), scheduler=_scheduler(), transformer=wan())
    text = {"prompt_embeds": randn(1, 5, 16), "guidance_scale": 1.0}
    return Pipeline(pipeline, text | {"height": 32, "width": 32, "num_frames": 5, "latents": randn(1, 4, 2, 4, 4)})


def flux_pipeline():
    from diffusers import FluxPipeline

    pipeline = FluxPipeline(_scheduler(), _image_vae(), **_NO_TEXT, **_NO_SECOND_TEXT, transformer=flux())
    text = {"prompt_embeds": randn(1, 3, 16), "pooled_prompt_embeds": randn(1, 16)}
    return Pipeline(pipeline, text | {"height": 4, "width": 6, "latents": randn(1, 6, 16)})


def qwen_image_pipeline():
    from diffusers import AutoencoderKLQwenImage, QwenImagePipeline

    model = qwen_image()
    pipeline = QwenImagePipeline(_scheduler(), _video_vae(AutoencoderKLQwenImage), **_NO_TEXT, transformer=model)
    text = {
        "prompt_embeds": randn(1, 5, 16),
        "prompt_embeds_mask": torch.tensor([[1, 1, 0, 0, 0]]),
        "true_cfg_scale": 1.0,
    }
    return Pipeline(pipeline, text | {"height": 32, "width": 32, "latents": randn(1, 4, 16)})


def hunyuan_video_pipeline():
    from diffusers import HunyuanVideoPipeline, HunyuanVideoTransformer3DModel

    sizes = {
        "in_channels": 4,
        "out_channels": 4,
        "num_attention_heads": 2,
        "attention_head_dim": 32,
        "rope_axes_dim": (8, 12, 12),
    }
    depths = {"num_layers": 1, "num_single_layers": 1, "num_refiner_layers": 1}
    model = built(HunyuanVideoTransformer3DModel, **sizes, **depths, text_embed_dim=16, pooled_projection_dim=16)
    pipeline = HunyuanVideoPipeline(**_NO_TEXT, **_NO_SECOND_TEXT, transformer=model, vae=None, scheduler=_scheduler())
    text = {"prompt_embeds": randn(1, 5, 16), "pooled_prompt_embeds": randn(1, 16)}
    text["prompt_attention_mask"] = torch.tensor([[1, 1, 0, 0, 0]])
    return Pipeline(pipeline, text | {"height": 32, "width": 32, "num_frames": 1, "latents": randn(1, 4, 1, 4, 4)})


def sdxl_pipeline():
    from diffusers import EulerDiscreteScheduler, StableDiffusionXLPipeline

    added = {
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 8,
        "projection_class_embeddings_input_dim": 64,
    }
    parts = {"vae": _image_vae(), "unet": unet(**added), "scheduler": EulerDiscreteScheduler()}
    pipeline = StableDiffusionXLPipeline(**_NO_TEXT, **_NO_SECOND_TEXT, **parts)
    text = {"prompt_embeds": randn(1, 5, 64), "pooled_prompt_embeds": randn(1, 16), "guidance_scale": 1.0}
    return Pipeline(pipeline, text | {"height": 8, "width": 8, "latents": randn(1, 4, 8, 8)})


PIPELINES = [wan_pipeline, flux_pipeline, qwen_image_pipeline, hunyuan_video_pipeline, sdxl_pipeline]


def with_lora(model, *targets):
    """A PEFT adapter that is far from zero. The same seed and targets give the same one."""
    import peft

    config = peft.LoraConfig(r=2, lora_alpha=8, target_modules=list(targets), init_lora_weights=False)
    torch.manual_seed(1)
    return peft.inject_adapter_in_model(config, model).eval()
