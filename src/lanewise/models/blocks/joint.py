"""The block of an MMDiT: text and image have weights of their own, and attend together."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from lanewise.models.blocks import steps
from lanewise.models.blocks.steps import Rotation


class Stream(NamedTuple):
    x: torch.Tensor
    modulation: Sequence[torch.Tensor]
    """A shift, a scale and a gate for attention, and then for the feed-forward network. Each is [B, 1, C]."""
    rotation: Rotation
    attention_norm: torch.nn.Module
    mlp_norm: torch.nn.Module
    mlp: torch.nn.Module

    def qkv(self, head_dim: int, *layers: torch.nn.Module) -> list[torch.Tensor]:
        shift, scale = self.modulation[:2]
        hidden = steps.normalized(self.attention_norm, self.x, scale, shift, layers)
        return [steps.project_heads(layer, hidden, head_dim) for layer in layers]

    def after(self, attended: torch.Tensor, to_out: torch.nn.Module) -> torch.Tensor:
        x = steps.project_onto(self.x, to_out, attended, self.modulation[2])
        return steps.feed_forward(x, self.mlp_norm, self.mlp, self.modulation[3:])


def advance(
    attention: torch.nn.Module, head_dim: int, text: Stream, image: Stream, mask: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    text_q, text_k, text_v = text.qkv(head_dim, attention.add_q_proj, attention.add_k_proj, attention.add_v_proj)
    image_q, image_k, image_v = image.qkv(head_dim, attention.to_q, attention.to_k, attention.to_v)
    batch, text_tokens, *head_shape = text_q.shape

    def rotated_together(
        text_norm: torch.nn.Module, of_text: torch.Tensor, image_norm: torch.nn.Module, of_image: torch.Tensor
    ) -> torch.Tensor:
        """Each is written to its place in the joint sequence."""
        joint = of_text.new_empty(batch, text_tokens + of_image.shape[1], *head_shape)
        steps.rotated(text_norm, of_text, text.rotation, out=joint[:, :text_tokens])
        steps.rotated(image_norm, of_image, image.rotation, out=joint[:, text_tokens:])
        return joint

    q = rotated_together(attention.norm_added_q, text_q, attention.norm_q, image_q)
    k = rotated_together(attention.norm_added_k, text_k, attention.norm_k, image_k)
    attended = steps.attend(attention, q, k, torch.cat([text_v, image_v], 1), mask)
    image_out = image.after(attended[:, text_tokens:], attention.to_out[0])  # first, as it keeps the GPU busy
    return text.after(attended[:, :text_tokens], attention.to_add_out), image_out
