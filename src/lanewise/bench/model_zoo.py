"""The models of `lanewise bench model`: published widths, and random weights and inputs. Most have fewer blocks."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from lanewise.bench import harness
from lanewise.bench.harness import randn

Arguments = dict[str, object]


class Model(NamedTuple):
    library: str
    build: Callable[[int], torch.nn.Module]
    """In f32, from the number of blocks."""
    blocks: int
    """By default."""
    inputs: Callable[[], Arguments]
    is_video: bool = False


def _number(value: float, batch: int = 1) -> torch.Tensor:
    return torch.full((batch,), value, device=harness.DEVICE)


def _wan(heads: int, ffn_dim: int, blocks: int) -> torch.nn.Module:
    from diffusers import WanTransformer3DModel

    return WanTransformer3DModel(num_attention_heads=heads, ffn_dim=ffn_dim, num_layers=blocks)


def _wan_inputs() -> Arguments:
    """81 frames of 480 × 832, which are 32760 tokens."""
    text = randn(1, 512, 4096)
    return {"hidden_states": randn(1, 16, 21, 60, 104), "timestep": _number(500.0), "encoder_hidden_states": text}


def _flux(blocks: int) -> torch.nn.Module:
    from diffusers import FluxTransformer2DModel

    return FluxTransformer2DModel(num_layers=blocks, num_single_layers=2 * blocks)


def _flux_inputs() -> Arguments:
    """An image of 1024 × 1024, which with the text is 4608 tokens."""
    side = torch.arange(64.0, device=harness.DEVICE)
    return {
        "hidden_states": randn(1, 4096, 64),
        "encoder_hidden_states": randn(1, 512, 4096),
        "pooled_projections": randn(1, 768),
        "timestep": _number(0.5),
        "img_ids": torch.cartesian_prod(side[:1], side, side),
        "txt_ids": side.new_zeros(512, 3),
    }


def _qwen_image(blocks: int) -> torch.nn.Module:
    from diffusers import QwenImageTransformer2DModel

    return QwenImageTransformer2DModel(num_layers=blocks)


def _qwen_image_inputs() -> Arguments:
    """An image of 1024 × 1024."""
    return {
        "hidden_states": randn(1, 4096, 64),
        "encoder_hidden_states": randn(1, 256, 3584),
        "timestep": _number(0.5),
        "img_shapes": [[(1, 64, 64)]],
    }


def _hunyuan_video(blocks: int) -> torch.nn.Module:
    from diffusers import HunyuanVideoTransformer3DModel

    return HunyuanVideoTransformer3DModel(num_layers=blocks, num_single_layers=2 * blocks)


def _hunyuan_video_inputs() -> Arguments:
    """61 frames of 544 × 960, which are 32640 tokens, and a prompt that is half padding."""
    return {
        "hidden_states": randn(1, 16, 16, 68, 120),
        "timestep": _number(500.0),
        "encoder_hidden_states": randn(1, 256, 4096),
        "encoder_attention_mask": torch.arange(256, device=harness.DEVICE)[None] < 128,
        "pooled_projections": randn(1, 768),
        "guidance": _number(6000.0),
    }


def _sdxl(blocks: int) -> torch.nn.Module:
    """`blocks` is the depth of its deepest transformers."""
    from diffusers import UNet2DConditionModel

    return UNet2DConditionModel(
        block_out_channels=(320, 640, 1280),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, min(blocks, 2), blocks),
        attention_head_dim=(5, 10, 20),
        cross_attention_dim=2048,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )


def _sdxl_inputs() -> Arguments:
    """An image of 1024 × 1024, with and without its prompt."""
    return {
        "sample": randn(2, 4, 128, 128),
        "timestep": _number(500.0, batch=2),
        "encoder_hidden_states": randn(2, 77, 2048),
        "added_cond_kwargs": {"text_embeds": randn(2, 1280), "time_ids": randn(2, 6)},
    }


def _dinov2_large(blocks: int) -> torch.nn.Module:
    from transformers import Dinov2Config, Dinov2Model

    return Dinov2Model(Dinov2Config(hidden_size=1024, num_attention_heads=16, num_hidden_layers=blocks, image_size=518))


def _vit_base(blocks: int) -> torch.nn.Module:
    from transformers import ViTConfig, ViTModel

    return ViTModel(ViTConfig(num_hidden_layers=blocks), add_pooling_layer=False)


def _whisper_large_encoder(blocks: int) -> torch.nn.Module:
    from transformers.models.whisper.modeling_whisper import WhisperConfig, WhisperEncoder

    config = WhisperConfig(d_model=1280, encoder_attention_heads=20, encoder_ffn_dim=5120, encoder_layers=blocks)
    return WhisperEncoder(config)


MODELS = {
    "wan-1.3b": Model("diffusers", functools.partial(_wan, 12, 8960), 4, _wan_inputs, is_video=True),
    "wan-14b": Model("diffusers", functools.partial(_wan, 40, 13824), 4, _wan_inputs, is_video=True),
    "flux": Model("diffusers", _flux, 3, _flux_inputs),
    "qwen-image": Model("diffusers", _qwen_image, 4, _qwen_image_inputs),
    "hunyuan-video": Model("diffusers", _hunyuan_video, 1, _hunyuan_video_inputs, is_video=True),
    "sdxl": Model("diffusers", _sdxl, 10, _sdxl_inputs),
    "dinov2": Model("transformers", _dinov2_large, 4, lambda: {"pixel_values": randn(16, 3, 518, 518)}),
    "vit": Model("transformers", _vit_base, 4, lambda: {"pixel_values": randn(128, 3, 224, 224)}),
    "whisper": Model("transformers", _whisper_large_encoder, 4, lambda: {"input_features": randn(16, 80, 3000)}),
}


class Call(NamedTuple):
    """Of `generate`."""

    batch: int = 1
    prompt: int = 128
    is_sampled: bool = False

    def __str__(self) -> str:
        return f"{self.batch} × {self.prompt} tokens" + ", sampled" * self.is_sampled


class LanguageModel(NamedTuple):
    family: str
    sizes: Arguments
    calls: tuple[Call, ...] = (Call(),)
    """The compiled and the quantised contenders take only the first."""


def _sizes(vocabulary: int, hidden: int, mlp: int, layers: int, heads: int, head_dim: int, is_tied: bool) -> Arguments:
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": head_dim,
        "tie_word_embeddings": is_tied,
        "max_position_embeddings": 32768,
    }


LANGUAGE_MODELS = {
    "qwen3-0.6b": LanguageModel("qwen3", _sizes(151936, 1024, 3072, 28, 16, 128, is_tied=True)),
    "llama-3.2-1b": LanguageModel(
        "llama",
        _sizes(128256, 2048, 8192, 16, 32, 64, is_tied=True),
        (Call(), Call(is_sampled=True), Call(prompt=8192), Call(batch=8)),
    ),
    "llama-3-8b": LanguageModel("llama", _sizes(128256, 4096, 14336, 32, 32, 128, is_tied=False)),
}
