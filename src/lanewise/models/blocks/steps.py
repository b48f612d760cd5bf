"""The steps that diffusers' blocks have in common.

A linear layer is *open* if nothing would miss its `forward`. Its weight then goes to `ops.linear`, with whatever can be
fused. Any other, such as one with an adapter or a hook, is called as a module, on an input that is not quantised.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
import torch.nn.functional as F
from diffusers.models import attention_dispatch
from diffusers.models.activations import GELU
from diffusers.models.attention import FeedForward
from diffusers.models.attention_processor import Attention

from lanewise import ops
from lanewise.models.attention import AttentionPatch
from lanewise.models.blocks.fused import Known
from lanewise.models.norms import normalized_shape, rms_eps
from lanewise.models.patches import SKIPPED, Note, is_bare, record_of
from lanewise.models.torch_internals import parameter
from lanewise.nn import QuantizedLinear
from lanewise.ops.common.rotation import GROUP

Operand: TypeAlias = torch.Tensor | ops.QuantizedArray
Rotation = tuple[torch.Tensor, torch.Tensor]  # the cosines and the sines

ATTENTION = Known(Attention, "forward", "a7e1787d5cdc")
FEED_FORWARD = Known(FeedForward, "forward", "ce319c1e7f26")
FEED_FORWARD_CODE = FEED_FORWARD, Known(GELU, "forward", "c65a2b43a4c9"), Known(GELU, "gelu", "8e7a26e12aed")


def feed_forward_parts(path: str, activation: type = GELU) -> dict[str, type]:
    return {path: FeedForward, f"{path}.net.0": activation, f"{path}.net.1": torch.nn.Dropout}


def is_open(layer: torch.nn.Module) -> bool:
    record = record_of(layer)
    is_skipped = isinstance(record, Note) and record.detail == SKIPPED
    is_known = type(layer) is torch.nn.Linear or (type(layer) is QuantizedLinear and layer.format == "int8")
    return is_known and is_bare(layer) and not is_skipped


def _take_int8(*layers: torch.nn.Module) -> bool:
    return all(type(layer) is QuantizedLinear and is_open(layer) for layer in layers)


def shared(x: torch.Tensor, readers: Sequence[torch.nn.Module]) -> Operand:
    """The input of several linear layers, quantised once if all can take that."""
    return ops.quantize_activations(x) if _take_int8(*readers) else x


def normalized(
    norm: torch.nn.Module,
    x: torch.Tensor,
    scale: torch.Tensor | None,
    shift: torch.Tensor | None,
    readers: Sequence[torch.nn.Module],
) -> Operand:
    """A LayerNorm and its modulation, as the input of linear layers."""
    quantize = "int8" if _take_int8(*readers) else None
    return ops.modulated_norm(x, scale, shift, weight=norm.weight, bias=norm.bias, eps=norm.eps, quantize=quantize)


def _weight(layer: torch.nn.Module) -> Operand:
    """`ops.linear` takes scales as they are stored, which spares the view that `quantized_weight` makes."""
    if type(layer) is not QuantizedLinear:
        return layer.weight
    codes, scales = parameter(layer, "weight_codes"), parameter(layer, "weight_scales")
    return ops.QuantizedArray(codes, scales, layer.in_features, layer._dtype)


def project(layer: torch.nn.Module, x: Operand) -> torch.Tensor:
    """With nothing to fuse, a 16-bit layer stays on cuBLAS."""
    return ops.linear(x, _weight(layer), layer.bias) if isinstance(x, ops.QuantizedArray) else layer(x)


def project_heads(layer: torch.nn.Module, x: Operand, head_dim: int) -> torch.Tensor:
    return torch.unflatten(project(layer, x), -1, (-1, head_dim))


def project_gelu(layer: torch.nn.Module, x: Operand, reader: torch.nn.Module | None = None) -> Operand:
    """The GELU joins the quantisation for its reader if there is one, and otherwise the GEMM."""
    if reader is not None and _take_int8(reader):
        return ops.quantize_activations(project(layer, x), activation="gelu_tanh")
    if is_open(layer):
        return ops.linear(x, _weight(layer), layer.bias, activation="gelu_tanh")
    return F.gelu(layer(x), approximate="tanh")


def project_geglu(layer: torch.nn.Module, x: Operand) -> torch.Tensor:
    """The first half of its outputs times the GELU of the second, with a GEMM for each."""
    if not is_open(layer):
        values, gates = layer(x).chunk(2, -1)
        return values * F.gelu(gates)
    value_weight, gate_weight = _halves(_weight(layer))
    value_bias, gate_bias = (None, None) if layer.bias is None else layer.bias.chunk(2)
    return ops.linear(x, value_weight, value_bias, gate=ops.linear(x, gate_weight, gate_bias, activation="gelu"))


def _halves(weight: Operand) -> Sequence[Operand]:
    if not isinstance(weight, ops.QuantizedArray):
        return list(weight.chunk(2))
    halves = zip(torch.chunk(weight.codes, 2), torch.chunk(weight.scales, 2), strict=True)
    return [ops.QuantizedArray(codes, scales, weight.columns, weight.dtype, weight.format) for codes, scales in halves]


def project_onto(
    residual: torch.Tensor, layer: torch.nn.Module, x: Operand, gate: torch.Tensor | None = None
) -> torch.Tensor:
    """`residual + gate * layer(x)`."""
    if is_open(layer):
        return ops.linear(x, _weight(layer), layer.bias, gate=gate, residual=residual)
    return residual + layer(x) if gate is None else torch.addcmul(residual, layer(x), gate).to(residual.dtype)


def can_split(layer: torch.nn.Module, column: int) -> bool:
    return is_open(layer) and column % GROUP == 0


def project_pair_onto(
    residual: torch.Tensor, layer: torch.nn.Module, left: torch.Tensor, right: Operand, gate: torch.Tensor
) -> torch.Tensor:
    """As `project_onto` of the two side by side, with a GEMM for each in place of the copy that would join them."""
    left_weight, right_weight = _split(_weight(layer), left.shape[-1])
    residual = ops.linear(left, left_weight, layer.bias, gate=gate, residual=residual)
    return ops.linear(right, right_weight, gate=gate, residual=residual)


def _split(weight: Operand, column: int) -> tuple[Operand, Operand]:
    if not isinstance(weight, ops.QuantizedArray):
        return weight[:, :column], weight[:, column:]
    codes, scales, columns, dtype, format = weight
    left = ops.QuantizedArray(codes[:, :column], scales, column, dtype, format)
    return left, ops.QuantizedArray(codes[:, column:], scales, columns - column, dtype, format)


def feed_forward(
    x: torch.Tensor, norm: torch.nn.Module, mlp: torch.nn.Module, modulation: Sequence[torch.Tensor]
) -> torch.Tensor:
    shift, scale, gate = modulation
    up, down = mlp.net[0].proj, mlp.net[2]
    hidden = normalized(norm, x, scale, shift, [up])
    return project_onto(x, down, project_gelu(up, hidden, down), gate)


def heads(x: torch.Tensor, count: int) -> torch.Tensor:
    return torch.unflatten(x, -1, (count, -1))


def rotated(
    norm: torch.nn.Module, x: torch.Tensor, rotation: Rotation, out: torch.Tensor | None = None
) -> torch.Tensor:
    """An RMSNorm, of each head or of all together, and RoPE."""
    across_heads = normalized_shape(norm)[0] != x.shape[-1]
    return ops.rms_norm_rope(x, norm.weight, *rotation, rms_eps(norm), across_heads=across_heads, out=out)


def intercepted(
    attention: torch.nn.Module, function: Callable[..., torch.Tensor], *qkv: torch.Tensor, **options: object
) -> torch.Tensor:
    """A call that the module's own code would make."""
    patch = record_of(attention)
    if isinstance(patch, AttentionPatch):
        return patch.intercept(function, *qkv, **options)
    return function(*qkv, **options)


def attend(
    attention: torch.nn.Module, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None = None
) -> torch.Tensor:
    """From [B, L, H, D] to [B, L, H * D]. It goes through diffusers, so a backend that the user chose still runs."""
    backend = attention.processor._attention_backend
    out = intercepted(attention, attention_dispatch.dispatch_attention_fn, q, k, v, attn_mask=mask, backend=backend)
    return out.flatten(2).to(q.dtype)


def finite_in_f16(x: torch.Tensor) -> torch.Tensor:
    largest = torch.finfo(torch.float16).max
    return x.clamp(-largest, largest) if x.dtype == torch.float16 else x


def with_native_attention(block: torch.nn.Module) -> torch.nn.Module:
    """For a miniature, since the process's default backend may need a GPU."""
    for part in block.modules():
        if hasattr(part, "processor"):
            part.processor._attention_backend = attention_dispatch.AttentionBackendName.NATIVE
    return block


def random_rotation(*shape: int) -> Rotation:
    angles = 3 * torch.randn(*shape[:-1], shape[-1] // 2).repeat_interleave(2, -1)
    return angles.cos(), angles.sin()
