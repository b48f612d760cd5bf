"""The block of Stable Diffusion's UNets: self-attention, cross-attention to text, and a GEGLU network."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple, cast

import torch
import torch.nn.functional as F
from diffusers.models.activations import GEGLU
from diffusers.models.attention import BasicTransformerBlock
from diffusers.models.attention_processor import Attention, AttnProcessor2_0

from lanewise.models import calls
from lanewise.models.attention import AttentionPatch
from lanewise.models.blocks import steps
from lanewise.models.blocks.fused import FusedBlock, Known, Miniature
from lanewise.models.blocks.unet_operator import Weights, unet_block
from lanewise.models.patches import record_of
from lanewise.models.torch_internals import function_modes, parameter, pytorch_attention
from lanewise.nn import QuantizedLinear
from lanewise.ops.attention.checks import WIDEST
from lanewise.ops.attention.int8 import config as int8_config


class _Inputs(NamedTuple):
    """By diffusers' names. A block with plain norms reads none of the last two, nor the timestep."""

    hidden_states: torch.Tensor
    attention_mask: torch.Tensor | None = None
    encoder_hidden_states: torch.Tensor | None = None
    encoder_attention_mask: torch.Tensor | None = None
    timestep: torch.Tensor | None = None
    cross_attention_kwargs: Mapping[str, object] | None = None
    class_labels: torch.Tensor | None = None
    added_cond_kwargs: Mapping[str, object] | None = None


class BasicBlock(FusedBlock[_Inputs]):
    detail = "activations, gates and residuals are fused into ops.linear, and norms with quantisation"

    CODE = (
        Known(BasicTransformerBlock, "forward", "935537818563"),
        steps.ATTENTION,
        Known(AttnProcessor2_0, "__call__", "34f76e029614"),
        Known(GEGLU, "forward", "2749119a143f"),
        Known(GEGLU, "gelu", "7b6b6d1916c2"),
        steps.FEED_FORWARD,
    )
    PARTS: ClassVar = {
        **dict.fromkeys(["norm1", "norm2", "norm3"], torch.nn.LayerNorm),
        **dict.fromkeys(["attn1", "attn2"], Attention),
        **dict.fromkeys(["attn1.to_out.1", "attn2.to_out.1"], torch.nn.Dropout),
        **steps.feed_forward_parts("ff", GEGLU),
    }
    PROCESSOR = AttnProcessor2_0
    READS_FUSED_PROJECTIONS = False
    bind = _Inputs

    @staticmethod
    def miniature() -> Miniature:
        block = BasicTransformerBlock(dim=64, num_attention_heads=2, attention_head_dim=32, cross_attention_dim=32)
        x = torch.randn(1, 6, 64)
        return Miniature(block, (x,), (x, None, torch.randn(1, 3, 32)))

    @classmethod
    def objection(cls, block: torch.nn.Module) -> str | None:
        """DiT, PixArt and motion modules build the same class into blocks that could never be fused."""
        if reason := super().objection(block) or _other_design(block):
            return reason
        activation, *_ = getattr(block.ff, "net", [None])
        return None if block.attn2 is not None and type(activation) is GEGLU else "it lacks cross-attention or GEGLU"

    def input_refusal(self, inputs: _Inputs) -> str | None:
        block = self.module
        if reason := _other_design(block):
            return reason
        if block._chunk_size is not None:
            return "its feed-forward network runs in chunks"
        if not (_is_plain(block.attn1) and _is_plain(block.attn2)):
            return "its attention has norms, a residual or a factor of its own"
        if inputs.attention_mask is not None or inputs.encoder_attention_mask is not None:
            return "it has a mask"
        if inputs.cross_attention_kwargs:
            return "it has cross_attention_kwargs"
        if inputs.encoder_hidden_states is None:
            return "it has no context"
        if reason := self.tensor_refusal([inputs.hidden_states, inputs.encoder_hidden_states], []):
            return reason
        is_quantized = torch.compiler.is_compiling() and isinstance(block.ff.net[0].proj, QuantizedLinear)
        if torch.compiler.is_compiling() and not is_quantized and not _is_one_operator(block, inputs):
            return "in 16 bits, its own code compiles to less work for the host"
        return None

    def versions(self) -> Sequence[Callable[[_Inputs], torch.Tensor]]:
        return self._at_once, self._by_steps

    def fused(self, inputs: _Inputs) -> torch.Tensor:
        if not _is_one_operator(self.module, inputs):
            return self._by_steps(inputs)
        for attention in _attentions(self.module):
            cast(AttentionPatch, record_of(attention)).tally.ran("exact")
        return self._at_once(inputs)

    def _at_once(self, inputs: _Inputs) -> torch.Tensor:
        block = self.module
        norms = [block._modules[name] for name in ("norm1", "norm2", "norm3")]
        weights: Weights = ()
        for norm in norms:
            weights += parameter(norm, "weight"), None, parameter(norm, "bias")
        for layer in _linear_layers(block):
            if type(layer) is QuantizedLinear:
                weights += parameter(layer, "weight_codes"), parameter(layer, "weight_scales"), parameter(layer, "bias")
            else:
                weights += parameter(layer, "weight"), None, parameter(layer, "bias")
        heads = tuple([attention.heads for attention in _attentions(block)])
        eps = tuple([norm.eps for norm in norms])
        return unet_block(inputs.hidden_states, inputs.encoder_hidden_states, weights, heads, eps)

    def _by_steps(self, inputs: _Inputs) -> torch.Tensor:
        block = self.module
        x = _attend(inputs.hidden_states, block.norm1, block.attn1, None)
        x = _attend(x, block.norm2, block.attn2, inputs.encoder_hidden_states)
        geglu, _, down = block.ff.net
        up = geglu.proj
        return steps.project_onto(x, down, steps.project_geglu(up, steps.normalized(block.norm3, x, None, None, [up])))


def _other_design(block: torch.nn.Module) -> str | None:
    if block.norm_type != "layer_norm" or block.pos_embed is not None or block.only_cross_attention:
        return "it has modulation, a positional embedding or no self-attention"
    return None


def _is_plain(attention: torch.nn.Module) -> bool:
    for name in ("spatial_norm", "group_norm", "norm_cross", "norm_q", "norm_k"):
        if getattr(attention, name) is not None:
            return False
    return not attention.residual_connection and attention.rescale_output_factor == 1


def _attentions(block: torch.nn.Module) -> tuple[torch.nn.Module, torch.nn.Module]:
    return block._modules["attn1"], block._modules["attn2"]


def _linear_layers(block: torch.nn.Module) -> list[torch.nn.Module]:
    """In the operator's order. `Module.__getattr__` would take as long as the launches do."""
    layers = []
    for attention in _attentions(block):
        parts = attention._modules
        layers += [parts["to_q"], parts["to_k"], parts["to_v"], parts["to_out"]._modules["0"]]
    net = block._modules["ff"]._modules["net"]._modules
    return [*layers, net["0"]._modules["proj"], net["2"]]


def _is_one_operator(block: torch.nn.Module, inputs: _Inputs) -> bool:
    """Only where the host's time counts, since the operator keeps all its intermediate results to its end."""
    x, context = inputs.hidden_states, inputs.encoder_hidden_states
    assert context is not None
    if not calls.is_small(x) or F.scaled_dot_product_attention is not pytorch_attention or function_modes():
        return False
    layers = _linear_layers(block)
    if not all([steps.is_open(layer) for layer in layers]):  # noqa: C419, as Dynamo traces a list
        return False
    self_q, _, _, _, cross_q, cross_k, *_ = layers
    if (self_q.in_features, cross_k.in_features) != (x.shape[2], context.shape[2]):  # for the layers to refuse
        return False
    first, second = _attentions(block)
    return _is_exact(first, self_q.out_features, x, x) and _is_exact(second, cross_q.out_features, x, context)


def _is_exact(attention: torch.nn.Module, width: int, x: torch.Tensor, source: torch.Tensor) -> bool:
    """Whether its patch would run the exact kernel on all the keys."""
    patch = record_of(attention)
    heads = attention.heads
    if not isinstance(patch, AttentionPatch) or patch.settings.keep != 1 or width // heads > WIDEST:
        return False
    q_shape = x.shape[0], heads, x.shape[1], width // heads
    k_shape = x.shape[0], heads, source.shape[1], width // heads
    return not (patch.settings.is_int8 and int8_config.pays(q_shape, k_shape, False, False))


def _attend(
    x: torch.Tensor, norm: torch.nn.Module, attention: torch.nn.Module, context: torch.Tensor | None
) -> torch.Tensor:
    to_q, to_k, to_v = attention.to_q, attention.to_k, attention.to_v
    hidden = steps.normalized(norm, x, None, None, [to_q, to_k, to_v] if context is None else [to_q])
    source = hidden if context is None else steps.shared(context, [to_k, to_v])
    qkv = steps.project(to_q, hidden), steps.project(to_k, source), steps.project(to_v, source)
    by_head = [steps.heads(each, attention.heads).transpose(1, 2) for each in qkv]
    attended = steps.intercepted(attention, F.scaled_dot_product_attention, *by_head)
    out, _ = attention.to_out
    return steps.project_onto(x, out, attended.transpose(1, 2).flatten(2))
