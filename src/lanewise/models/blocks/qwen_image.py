"""Qwen-Image's block. It is Flux's double block, with complex tables for RoPE and a mask for the prompt's padding."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from diffusers.models.attention_processor import Attention
from diffusers.models.normalization import RMSNorm
from diffusers.models.transformers import transformer_qwenimage as qwen

from lanewise.models import norms
from lanewise.models.blocks import joint, steps
from lanewise.models.blocks.fused import FusedBlock, Known, Miniature

_HEAD_NORMS = ("norm_q", "norm_k", "norm_added_q", "norm_added_k")


class _Inputs(NamedTuple):
    """By diffusers' names."""

    hidden_states: torch.Tensor
    encoder_hidden_states: torch.Tensor
    encoder_hidden_states_mask: torch.Tensor | None
    temb: torch.Tensor
    image_rotary_emb: tuple[torch.Tensor, torch.Tensor] | None = None  # the image's, and then the text's
    joint_attention_kwargs: Mapping[str, object] | None = None
    modulate_index: torch.Tensor | None = None


class QwenImageBlock(FusedBlock[_Inputs]):
    CODE = (
        Known(qwen.QwenImageTransformerBlock, "forward", "1dd8aeb4f139"),
        Known(qwen.QwenImageTransformerBlock, "_modulate", "7f8e675046cf"),
        Known(qwen.QwenDoubleStreamAttnProcessor2_0, "__call__", "4eaf933ff4cd"),
        Known(qwen, "apply_rotary_emb_qwen", "56fbf5334dd9"),
        Known(RMSNorm, "forward", norms.RMS_NORM),
        steps.ATTENTION,
        *steps.FEED_FORWARD_CODE,
    )
    PARTS: ClassVar = {
        **dict.fromkeys(["img_norm1", "img_norm2", "txt_norm1", "txt_norm2"], torch.nn.LayerNorm),
        "attn": Attention,
        **{f"attn.{name}": RMSNorm for name in _HEAD_NORMS},
        "attn.to_out.1": torch.nn.Dropout,
        **steps.feed_forward_parts("img_mlp"),
        **steps.feed_forward_parts("txt_mlp"),
    }
    PROCESSOR = qwen.QwenDoubleStreamAttnProcessor2_0
    READS_FUSED_PROJECTIONS = False
    bind = _Inputs

    @staticmethod
    def miniature() -> Miniature:
        block = qwen.QwenImageTransformerBlock(dim=64, num_attention_heads=2, attention_head_dim=32)
        image, text = torch.randn(1, 5, 64), torch.randn(1, 3, 64)
        tables = tuple(torch.polar(torch.ones(tokens, 16), 3 * torch.randn(tokens, 16)) for tokens in (5, 3))
        arguments = image, text, torch.tensor([[True, False, True]]), torch.randn(1, 64), tables
        return Miniature(steps.with_native_attention(block), (text, image), arguments)

    def input_refusal(self, inputs: _Inputs) -> str | None:
        block = self.module
        image, text, mask, temb, tables, options, modulate_index = inputs
        if options:
            return "it has joint_attention_kwargs"
        if block.zero_cond_t or modulate_index is not None or "_modulate" in vars(block):
            return "its tokens have different modulations"
        if tables is None:
            return "it has no RoPE"
        if reason := self.tensor_refusal([image, text], [temb, mask, *tables]):
            return reason
        if temb.ndim != 2 or temb.shape[0] > image.shape[0]:
            return "the modulation has an unusual shape"
        if mask is not None and (mask.dtype != torch.bool or mask.shape != text.shape[:2]):
            return "its mask is not a flag for each of the prompt's tokens"
        for table, x in zip(tables, (image, text), strict=True):
            if not table.is_complex() or table.ndim != 2 or table.shape[0] != x.shape[1]:
                return "RoPE's tables have an unusual shape"
        for name in _HEAD_NORMS:
            if block.attn._modules[name].bias is not None:
                return f"its attn.{name} has a bias"
        return None

    def fused(self, inputs: _Inputs) -> tuple[torch.Tensor, torch.Tensor]:
        block, attention = self.module, self.module.attn
        image, text, mask, temb, tables, *_ = inputs
        assert tables is not None
        if mask is not None:
            mask = F.pad(mask, (0, image.shape[1]), value=True)[:, None, None]
        text_modulation = block.txt_mod(temb).unsqueeze(1).chunk(6, -1)
        image_modulation = block.img_mod(temb).unsqueeze(1).chunk(6, -1)
        text, image = joint.advance(
            attention,
            attention.inner_dim // attention.heads,
            joint.Stream(text, text_modulation, _rotation(tables[1]), block.txt_norm1, block.txt_norm2, block.txt_mlp),
            joint.Stream(
                image, image_modulation, _rotation(tables[0]), block.img_norm1, block.img_norm2, block.img_mlp
            ),
            mask,
        )
        return steps.finite_in_f16(text), steps.finite_in_f16(image)


def _rotation(table: torch.Tensor) -> steps.Rotation:
    """The cosines and the sines, each twice."""
    cos, sin = torch.view_as_real(table.resolve_conj()).float().movedim(-1, 0).repeat_interleave(2, -1)
    return cos, sin
