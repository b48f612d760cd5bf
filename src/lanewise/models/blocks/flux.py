"""Flux's blocks. Text and image attend together: with weights for each in a double block, and shared in a single."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import torch
from diffusers.models.normalization import AdaLayerNormZero, AdaLayerNormZeroSingle
from diffusers.models.transformers import transformer_flux as flux

from lanewise.models.blocks import joint, steps
from lanewise.models.blocks.fused import FusedBlock, Known, Miniature
from lanewise.models.blocks.steps import Rotation

_ATTENTION_CODE = (
    Known(flux.FluxAttention, "forward", "88cc8d998d6b"),
    Known(flux.FluxAttnProcessor, "__call__", "14b2ba230a54"),
    Known(flux, "_get_qkv_projections", "175d4ae38f30"),
    Known(flux, "_get_projections", "20a1fdacbe7e"),
    Known(flux, "apply_rotary_emb", "170c6908dae0"),
)
_ATTENTION_PARTS = {"attn": flux.FluxAttention, "attn.norm_q": torch.nn.RMSNorm, "attn.norm_k": torch.nn.RMSNorm}


class _Inputs(NamedTuple):
    """The arguments of both blocks, by diffusers' names."""

    hidden_states: torch.Tensor
    encoder_hidden_states: torch.Tensor
    temb: torch.Tensor
    image_rotary_emb: Rotation | None = None
    joint_attention_kwargs: Mapping[str, object] | None = None


class _FluxBlock(FusedBlock[_Inputs]):
    PROCESSOR = flux.FluxAttnProcessor
    bind = _Inputs

    def input_refusal(self, inputs: _Inputs) -> str | None:
        image, text, temb, rotation, options = inputs
        if options:
            return "it has joint_attention_kwargs"
        if rotation is None:
            return "it has no RoPE"
        if reason := self.tensor_refusal([image, text], [temb, *rotation]):
            return reason
        if temb.ndim != 2 or temb.shape[0] > image.shape[0]:
            return "the modulation has an unusual shape"
        if any(table.ndim != 2 or table.shape[0] != text.shape[1] + image.shape[1] for table in rotation):
            return "RoPE's tables have an unusual shape"
        return None

    def fused(self, inputs: _Inputs) -> tuple[torch.Tensor, torch.Tensor]:
        image, text, temb, rotation, _ = inputs
        assert rotation is not None
        return self.advance(text, image, temb, (rotation[0].float(), rotation[1].float()))

    def advance(
        self, text: torch.Tensor, image: torch.Tensor, temb: torch.Tensor, rotation: Rotation
    ) -> tuple[torch.Tensor, torch.Tensor]:
        raise NotImplementedError


def _miniature(kind: type) -> Miniature:
    block = kind(dim=64, num_attention_heads=2, attention_head_dim=32)
    image, text = torch.randn(1, 5, 64), torch.randn(1, 3, 64)
    arguments = image, text, torch.randn(1, 64), steps.random_rotation(8, 32)
    return Miniature(steps.with_native_attention(block), (text, image), arguments)


def _modulation(adaptive_norm: torch.nn.Module, temb: torch.Tensor, count: int) -> tuple[torch.Tensor, ...]:
    """Shifts, scales and gates, each [B, 1, C]."""
    return tuple(adaptive_norm.linear(adaptive_norm.silu(temb)).unsqueeze(1).chunk(count, -1))


class DoubleBlock(_FluxBlock):
    CODE = (
        Known(flux.FluxTransformerBlock, "forward", "8527538ed859"),
        Known(AdaLayerNormZero, "forward", "509fe4e4a946"),
        *_ATTENTION_CODE,
        *steps.FEED_FORWARD_CODE,
    )
    PARTS: ClassVar = {
        **dict.fromkeys(["norm1", "norm1_context"], AdaLayerNormZero),
        **dict.fromkeys(["norm1.norm", "norm1_context.norm", "norm2", "norm2_context"], torch.nn.LayerNorm),
        **_ATTENTION_PARTS,
        **dict.fromkeys(["attn.norm_added_q", "attn.norm_added_k"], torch.nn.RMSNorm),
        "attn.to_out.1": torch.nn.Dropout,
        **steps.feed_forward_parts("ff"),
        **steps.feed_forward_parts("ff_context"),
    }

    @staticmethod
    def miniature() -> Miniature:
        return _miniature(flux.FluxTransformerBlock)

    def advance(
        self, text: torch.Tensor, image: torch.Tensor, temb: torch.Tensor, rotation: Rotation
    ) -> tuple[torch.Tensor, torch.Tensor]:
        block = self.module
        text_parts = block.norm1_context.norm, block.norm2_context, block.ff_context
        image_parts = block.norm1.norm, block.norm2, block.ff
        cos, sin = rotation
        text_tokens = text.shape[1]
        text_rotation = cos[:text_tokens], sin[:text_tokens]
        image_rotation = cos[text_tokens:], sin[text_tokens:]
        text, image = joint.advance(
            block.attn,
            block.attn.head_dim,
            joint.Stream(text, _modulation(block.norm1_context, temb, 6), text_rotation, *text_parts),
            joint.Stream(image, _modulation(block.norm1, temb, 6), image_rotation, *image_parts),
        )
        return steps.finite_in_f16(text), image


class SingleBlock(_FluxBlock):
    CODE = (
        Known(flux.FluxSingleTransformerBlock, "forward", "e93a49c1e839"),
        Known(AdaLayerNormZeroSingle, "forward", "4d26f0348486"),
        *_ATTENTION_CODE,
    )
    PARTS: ClassVar = {
        "norm": AdaLayerNormZeroSingle,
        "norm.norm": torch.nn.LayerNorm,
        **_ATTENTION_PARTS,
        "act_mlp": torch.nn.GELU,
    }

    @staticmethod
    def miniature() -> Miniature:
        return _miniature(flux.FluxSingleTransformerBlock)

    def advance(
        self, text: torch.Tensor, image: torch.Tensor, temb: torch.Tensor, rotation: Rotation
    ) -> tuple[torch.Tensor, torch.Tensor]:
        block, attention = self.module, self.module.attn
        x = torch.cat([text, image], 1)
        shift, scale, gate = _modulation(block.norm, temb, 3)
        layers = attention.to_q, attention.to_k, attention.to_v
        hidden = steps.normalized(block.norm.norm, x, scale, shift, [*layers, block.proj_mlp])

        q, k, v = [steps.project_heads(layer, hidden, attention.head_dim) for layer in layers]
        q = steps.rotated(attention.norm_q, q, rotation)
        k = steps.rotated(attention.norm_k, k, rotation)
        attended = steps.attend(attention, q, k, v)

        if steps.can_split(block.proj_out, attended.shape[-1]):
            expanded = steps.project_gelu(block.proj_mlp, hidden, block.proj_out)
            x = steps.project_pair_onto(x, block.proj_out, attended, expanded, gate)
        else:
            joined = torch.cat([attended, steps.project_gelu(block.proj_mlp, hidden)], -1)
            x = steps.project_onto(x, block.proj_out, joined, gate)
        x = steps.finite_in_f16(x)
        return x[:, : text.shape[1]], x[:, text.shape[1] :]
