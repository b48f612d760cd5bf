"""The gradients of `linear`. They pass straight through the quantisation of `x`, so that adapters can be trained."""

from __future__ import annotations

import functools
from collections.abc import Collection

import torch

from lanewise.ops.gemm.api import matmul
from lanewise.ops.layers.api import flat_linear
from lanewise.ops.layers.quantized import dequantize_int8
from lanewise.ops.registry import backward

_functional, _aten = torch.nn.functional, torch.ops.aten
# Each activation, and the gradient of its input from that of its result and the input.
_ACTIVATIONS = {
    None: (lambda x: x, lambda grad, x: grad),
    "relu": (_functional.relu, functools.partial(_aten.threshold_backward, threshold=0)),
    "gelu": (_functional.gelu, _aten.gelu_backward),
    "gelu_tanh": (
        functools.partial(_functional.gelu, approximate="tanh"),
        functools.partial(_aten.gelu_backward, approximate="tanh"),
    ),
    "silu": (_functional.silu, _aten.silu_backward),
}


def _saved(
    x: torch.Tensor,
    weight: torch.Tensor,
    activation: str | None,
    gate: torch.Tensor | None,
    x_scales: torch.Tensor | None,
    weight_scales: torch.Tensor | None,
) -> dict[str, object]:
    """A frozen layer with no activation or gate has no use for its input, which is most of a model's memory."""
    for name, scales in (("x", x_scales), ("weight", weight_scales)):
        if scales is not None and scales.requires_grad:
            raise ValueError(f"the scales of {name} require a gradient, which linear does not give")
    needs_x = weight.requires_grad or activation is not None or gate is not None
    return {"x_or_no_rows": x if needs_x else x.new_empty(0, x.shape[-1])}


@backward(flat_linear, saves=_saved)
def _linear_gradients(
    grad: torch.Tensor,
    needs: Collection[str],
    x_or_no_rows: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    activation: str | None,
    gate: torch.Tensor | None,
    x_scales: torch.Tensor | None,
    weight_scales: torch.Tensor | None,
) -> dict[str, torch.Tensor]:
    """Autograd converts each to its input's type."""
    x = x_or_no_rows
    dtype = grad.dtype
    found = {"residual": grad} if "residual" in needs else {}
    with torch.autocast("cuda" if grad.is_cuda else "cpu", enabled=False):
        if activation is not None or gate is not None:
            function, derivative = _ACTIVATIONS[activation]
            head = flat_linear(x, weight, bias, None, None, None, x_scales, weight_scales, dtype).float()
            grad = grad.float()
            if gate is not None and "gate" in needs:
                found["gate"] = (grad * function(head)).sum_to_size(gate.shape)
            grad = derivative(grad if gate is None else grad * gate, head)
        operand_dtype = torch.bfloat16 if dtype == torch.float32 else dtype  # the tensor cores take no f32
        rows = torch.atleast_2d(grad).flatten(0, -2)
        if "bias" in needs:
            found["bias"] = rows.sum(0, dtype=torch.float32)
        if "weight" in needs:
            found["weight"] = matmul(rows.to(operand_dtype).T, torch.atleast_2d(x).flatten(0, -2))
        if "x" in needs:
            if weight_scales is not None:
                weight = dequantize_int8(weight, weight_scales, x.shape[-1], operand_dtype)
            found["x"] = matmul(grad.to(operand_dtype), weight, out_dtype=dtype)
    return found
