"""The gradients of `linear`. They pass straight through the quantisation of `x`, so that adapters can be trained."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection

import torch

from lanewise.ops.gemm.api import matmul
from lanewise.ops.layers.api import flat_linear
from lanewise.ops.layers.int4 import dequantize_int4
from lanewise.ops.layers.int4_linear import linear_int4
from lanewise.ops.layers.quantized import dequantize_int8
from lanewise.ops.pytorch.torch_internals import without_autocast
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
    activation: str | None,
    gate: torch.Tensor | None,
    weight: torch.Tensor | None = None,
    x_scales: torch.Tensor | None = None,
    weight_scales: torch.Tensor | None = None,
) -> dict[str, object]:
    """A frozen layer with no activation or gate has no use for its input, which is most of a model's memory."""
    for name, scales in (("x", x_scales), ("weight", weight_scales)):
        if scales is not None and scales.requires_grad:
            raise ValueError(f"the scales of {name} require a gradient, which linear does not give")
    needs_x = (weight is not None and weight.requires_grad) or activation is not None or gate is not None
    return {"x_or_no_rows": x if needs_x else x.new_empty(0, x.shape[-1])}


def _rows(x: torch.Tensor) -> torch.Tensor:
    return torch.atleast_2d(x).flatten(0, -2)


def _gradients(
    grad: torch.Tensor,
    needs: Collection[str],
    x: torch.Tensor,
    activation: str | None,
    gate: torch.Tensor | None,
    head: Callable[[], torch.Tensor],
    weight_in: Callable[[torch.dtype], torch.Tensor],
) -> dict[str, torch.Tensor]:
    """`head` computes the activation's input again. Autograd converts each gradient to its input's type."""
    dtype = grad.dtype
    found = {"residual": grad} if "residual" in needs else {}
    with without_autocast(grad):
        if activation is not None or gate is not None:
            function, derivative = _ACTIVATIONS[activation]
            before = head().float()
            grad = grad.float()
            if gate is not None and "gate" in needs:
                found["gate"] = (grad * function(before)).sum_to_size(gate.shape)
            grad = derivative(grad if gate is None else grad * gate, before)
        operand_dtype = torch.bfloat16 if dtype == torch.float32 else dtype  # the tensor cores take no f32
        if "bias" in needs:
            found["bias"] = _rows(grad).sum(0, dtype=torch.float32)
        if "weight" in needs:
            found["weight"] = matmul(_rows(grad).to(operand_dtype).T, _rows(x))
        if "x" in needs:
            found["x"] = matmul(grad.to(operand_dtype), weight_in(operand_dtype), out_dtype=dtype)
    return found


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
    x = x_or_no_rows

    def head() -> torch.Tensor:
        return flat_linear(x, weight, bias, None, None, None, x_scales, weight_scales, grad.dtype)

    def weight_in(dtype: torch.dtype) -> torch.Tensor:
        if weight_scales is None:
            return weight
        return dequantize_int8(weight, weight_scales.view(torch.float32), x.shape[-1], dtype)

    return _gradients(grad, needs, x, activation, gate, head, weight_in)


@backward(linear_int4, saves=_saved)
def _linear_int4_gradients(
    grad: torch.Tensor,
    needs: Collection[str],
    x_or_no_rows: torch.Tensor,
    codes: torch.Tensor,
    scales: torch.Tensor,
    rows: int,
    columns: int,
    bias: torch.Tensor | None,
    activation: str | None,
    gate: torch.Tensor | None,
) -> dict[str, torch.Tensor]:
    head = functools.partial(linear_int4, x_or_no_rows, codes, scales, rows, columns, bias, None, None, None)
    weight_in = functools.partial(dequantize_int4, codes, scales, rows, columns)
    return _gradients(grad, needs, x_or_no_rows, activation, gate, head, weight_in)
