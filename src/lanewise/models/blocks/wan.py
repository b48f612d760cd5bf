"""Wan's block: self-attention, cross-attention to text and perhaps an image, and a feed-forward network."""

from __future__ import annotations

from typing import ClassVar, NamedTuple

import torch
from diffusers.models.normalization import FP32LayerNorm
from diffusers.models.transformers import transformer_wan as wan

from lanewise.models.blocks import steps
from lanewise.models.blocks.fused import FusedBlock, Known, Miniature
from lanewise.models.blocks.steps import Rotation
from lanewise.models.norms import FP32_LAYER_NORM

_TEXT_TOKENS = 512  # at the end of a context that starts with an image's


class _Inputs(NamedTuple):
    """By diffusers' names."""

    hidden_states: torch.Tensor
    encoder_hidden_states: torch.Tensor
    temb: torch.Tensor
    rotary_emb: Rotation


class WanBlock(FusedBlock[_Inputs]):
    CODE = (
        Known(wan.WanTransformerBlock, "forward", "41a42338ef04"),
        Known(wan.WanAttention, "forward", "d55930103ef2"),
        Known(wan.WanAttnProcessor, "__call__", "231e60610506"),
        Known(wan, "_get_qkv_projections", "2f9e46ff8e37"),
        Known(wan, "_get_added_kv_projections", "3df323a8b28d"),
        Known(FP32LayerNorm, "forward", FP32_LAYER_NORM),
        *steps.FEED_FORWARD_CODE,
    )
    PARTS: ClassVar = {
        **dict.fromkeys(["norm1", "norm2", "norm3"], FP32LayerNorm),
        **dict.fromkeys(["attn1", "attn2"], wan.WanAttention),
        **dict.fromkeys(["attn1.norm_q", "attn1.norm_k"], torch.nn.RMSNorm),
        **dict.fromkeys(["attn1.to_out.1", "attn2.to_out.1"], torch.nn.Dropout),
        **steps.feed_forward_parts("ffn"),
    }
    PROCESSOR = wan.WanAttnProcessor
    bind = _Inputs

    @staticmethod
    def miniature() -> Miniature:
        block = wan.WanTransformerBlock(dim=64, ffn_dim=64, num_heads=2, cross_attn_norm=True)
        x = torch.randn(1, 6, 64)
        arguments = x, torch.randn(1, 3, 64), torch.randn(1, 6, 64) / 2, steps.random_rotation(1, 6, 1, 32)
        return Miniature(steps.with_native_attention(block), (x,), arguments)

    def input_refusal(self, inputs: _Inputs) -> str | None:
        x, context, temb, rotation = inputs
        if context is None or rotation is None:
            return "it has no context or no RoPE"
        if reason := self.tensor_refusal([x, context], [temb, *rotation]):
            return reason
        if temb.ndim not in (3, 4) or temb.shape[0] > x.shape[0]:
            return "the modulation has an unusual shape"
        if any(table.ndim != 4 or table.shape[2] != 1 for table in rotation):
            return "RoPE's tables have an unusual shape"
        return None

    def fused(self, inputs: _Inputs) -> torch.Tensor:
        x, context, temb, rotation = inputs
        block = self.module
        for_each_token = temb if temb.ndim == 4 else temb.unsqueeze(1)
        modulation = (block.scale_shift_table + for_each_token.float()).unbind(2)
        x = _attend_to_self(x, block.norm1, block.attn1, modulation[:3], _paired(rotation))
        x = _attend_to_context(x, block.norm2, block.attn2, context)
        return steps.feed_forward(x, block.norm3, block.ffn, modulation[3:])


def _paired(rotation: Rotation) -> Rotation:
    """Wan reads a pair's cosine from its first channel and its sine from the second, whatever the others hold."""
    cos, sin = rotation
    return cos[:, :, 0, 0::2].float().repeat_interleave(2, -1), sin[:, :, 0, 1::2].float().repeat_interleave(2, -1)


def _attend_to_self(
    x: torch.Tensor,
    norm: torch.nn.Module,
    attention: torch.nn.Module,
    modulation: tuple[torch.Tensor, ...],
    rotation: Rotation,
) -> torch.Tensor:
    shift, scale, gate = modulation
    layers = attention.to_q, attention.to_k, attention.to_v
    hidden = steps.normalized(norm, x, scale, shift, layers)
    q, k, v = [steps.heads(steps.project(layer, hidden), attention.heads) for layer in layers]
    q = steps.rotated(attention.norm_q, q, rotation)
    k = steps.rotated(attention.norm_k, k, rotation)
    return steps.project_onto(x, attention.to_out[0], steps.attend(attention, q, k, v), gate)


def _attend_to_context(
    x: torch.Tensor, norm: torch.nn.Module, attention: torch.nn.Module, context: torch.Tensor
) -> torch.Tensor:
    hidden = steps.normalized(norm, x, None, None, [attention.to_q])
    q = steps.heads(attention.norm_q(steps.project(attention.to_q, hidden)), attention.heads)

    def attend(
        tokens: torch.Tensor, to_k: torch.nn.Module, to_v: torch.nn.Module, norm_k: torch.nn.Module
    ) -> torch.Tensor:
        source = steps.shared(tokens, [to_k, to_v])
        k = steps.heads(norm_k(steps.project(to_k, source)), attention.heads)
        v = steps.heads(steps.project(to_v, source), attention.heads)
        return steps.attend(attention, q, k, v)

    text_layers = attention.to_k, attention.to_v, attention.norm_k
    if attention.add_k_proj is None:
        attended = attend(context, *text_layers)
    else:
        image_layers = attention.add_k_proj, attention.add_v_proj, attention.norm_added_k
        image_tokens = context.shape[1] - _TEXT_TOKENS
        attended = attend(context[:, :image_tokens], *image_layers) + attend(context[:, image_tokens:], *text_layers)
    return steps.project_onto(x, attention.to_out[0], attended)
