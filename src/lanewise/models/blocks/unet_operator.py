"""A whole block of a UNet as one operator. Its twenty kernels are so short that calling each would outlast them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import torch

import lanewise as lw
from lanewise import ops
from lanewise.ops.pytorch.torch_internals import bypass_dispatcher, on_tuples

Weights: TypeAlias = tuple[torch.Tensor | None, ...]
"""A weight, its INT8 scales and a bias for each of the three norms, then Q, K, V and O twice, then the two last."""
Operand: TypeAlias = lw.Array | ops.QuantizedArray


class _Layer(NamedTuple):
    weight: lw.Array
    scales: lw.Array | None  # as they are stored, in the bits of integers
    bias: lw.Array | None

    def __call__(
        self, x: Operand, activation: str | None = None, gate: lw.Array | None = None, residual: lw.Array | None = None
    ) -> lw.Array:
        weight: Operand = self.weight
        if self.scales is not None:
            columns = x.columns if isinstance(x, ops.QuantizedArray) else x.shape[-1]
            weight = ops.QuantizedArray(self.weight, self.scales, columns, x.dtype)
        return ops.linear(x, weight, self.bias, activation=activation, gate=gate, residual=residual)

    def rows(self, part: slice) -> _Layer:
        return _Layer(self.weight[part], self.scales and self.scales[part], self.bias and self.bias[part])


def _take_int8(*layers: _Layer) -> bool:
    return all(layer.scales is not None for layer in layers)


def _normalized(x: lw.Array, norm: _Layer, eps: float, *readers: _Layer) -> Operand:
    quantize = "int8" if _take_int8(*readers) else None
    return ops.modulated_norm(x, weight=norm.weight, bias=norm.bias, eps=eps, quantize=quantize)


def _attend(x: lw.Array, hidden: Operand, source: Operand, layers: Sequence[_Layer], heads: int) -> lw.Array:
    to_q, to_k, to_v, to_out = layers
    qkv = to_q(hidden), to_k(source), to_v(source)
    q, k, v = (each.reshape(*each.shape[:2], heads, -1).permute(0, 2, 1, 3) for each in qkv)
    attended = ops.scaled_dot_product_attention(q, k, v)
    return to_out(attended.permute(0, 2, 1, 3).reshape(*x.shape[:2], -1), residual=x)


@lw.operator
def _launch_block(
    x: lw.Array, context: lw.Array, weights: tuple[lw.Array, ...], heads: Sequence[int], eps: Sequence[float]
) -> lw.Array:
    norm1, norm2, norm3, *layers, up, down = (_Layer(*weights[i : i + 3]) for i in range(0, len(weights), 3))
    first, second = layers[:4], layers[4:]

    hidden = _normalized(x, norm1, eps[0], *first[:3])
    x = _attend(x, hidden, hidden, first, heads[0])

    source = ops.quantize_activations(context) if _take_int8(*second[1:3]) else context
    x = _attend(x, _normalized(x, norm2, eps[1], second[0]), source, second, heads[1])

    hidden = _normalized(x, norm3, eps[2], up)
    half = up.weight.shape[0] // 2
    gates = up.rows(slice(half, None))(hidden, activation="gelu")
    return down(up.rows(slice(half))(hidden, gate=gates), residual=x)


_custom_op = torch.library.custom_op(
    "lanewise::unet_block",
    on_tuples(_launch_block),
    mutates_args=(),
    schema="(Tensor x, Tensor context, Tensor?[] weights, int[] heads, float[] eps) -> Tensor",
)
_custom_op.register_fake(lambda x, *others: x.new_empty(x.shape))
unet_block: Callable[..., torch.Tensor] = lw.with_custom_op(_launch_block, _custom_op, autocast=False)
bypass_dispatcher(torch.ops.lanewise.unet_block.default, _launch_block)
