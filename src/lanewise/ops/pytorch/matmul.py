"""The gradients of `matmul`. The activation's derivative and the bias's sum are PyTorch's."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch

from lanewise.ops.common.results import broadcast_shapes, surely
from lanewise.ops.gemm.api import matmul
from lanewise.ops.pytorch.op import OPS
from lanewise.ops.registry import backward


def _saved(
    a: torch.Tensor,
    b: torch.Tensor,
    activation: str | None,
    scale_a: torch.Tensor | None,
    scale_b: torch.Tensor | None,
    result: torch.Tensor,
) -> dict[str, object]:
    for name, scale in (("scale_a", scale_a), ("scale_b", scale_b)):
        if scale is not None and scale.requires_grad:
            raise ValueError(f"{name} requires a gradient, which matmul does not give")
    for name, operand in (("a", a), ("b", b)):
        if operand.requires_grad and operand.dtype.itemsize == 1:
            raise ValueError(f"{name} requires a gradient, which matmul gives only for f16 and bf16 operands")
    return {"relu_output": result if activation == "relu" else None}


def _summed_matmul(a: torch.Tensor, b: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """`a @ b`, added over the batches that `shape` was broadcast to. Those become more of K, so it rounds once."""
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2]) or ()
    rank = len(batch)
    own = (1,) * (rank + 2 - len(shape)) + tuple(shape[:-2])
    summed = [axis for axis in range(rank) if surely(own[axis] == 1) and not surely(batch[axis] == 1)]
    if summed:
        kept = [axis for axis in range(rank) if axis not in summed]
        a = a.expand(*batch, -1, -1).permute(*kept, rank, *summed, rank + 1).flatten(len(kept) + 1)
        b = b.expand(*batch, -1, -1).permute(*kept, *summed, rank, rank + 1).flatten(len(kept), -2)
    return OPS["matmul"](a, b, None, None, None, None, None).reshape(shape)


@backward(matmul, saves=_saved, is_differentiable=True)
def _matmul_gradients(
    grad: torch.Tensor,
    needs: Collection[str],
    a: torch.Tensor,
    b: torch.Tensor,
    bias: torch.Tensor,
    activation: str | None,
    scale_a: torch.Tensor | None,
    scale_b: torch.Tensor | None,
    relu_output: torch.Tensor,
) -> dict[str, torch.Tensor]:
    if activation == "relu":
        grad = torch.ops.aten.threshold_backward(grad, relu_output, 0)
    elif activation == "gelu":  # its input is made again, so that the forward pass writes only one array
        grad = torch.ops.aten.gelu_backward(
            grad.float(), OPS["matmul"](a, b, bias, None, torch.float32, scale_a, scale_b)
        )
    left = a if a.ndim > 1 else a[None]
    right = b if b.ndim > 1 else b[:, None]
    grad = grad if b.ndim > 1 else grad[..., None]
    grad = grad if a.ndim > 1 else grad[..., None, :]

    found = {}
    if "bias" in needs:
        found["bias"] = grad.sum(tuple(range(grad.ndim - 1)), dtype=torch.float32).to(bias.dtype)
    if "a" in needs or "b" in needs:
        grad = grad.to(a.dtype)
    if "a" in needs:
        found["a"] = _summed_matmul(grad, right.mT, left.shape).reshape(a.shape)
    if "b" in needs and surely(right.stride(-2) == 1):  # a transposed weight, whose gradient should be laid out alike
        found["b"] = _summed_matmul(grad.mT, left, right.mT.shape).mT.reshape(b.shape)
    elif "b" in needs:
        found["b"] = _summed_matmul(left.mT, grad, right.shape).reshape(b.shape)
    return found
