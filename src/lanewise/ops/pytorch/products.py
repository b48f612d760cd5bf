"""`matmul` with its gradients, and `rms_norm_linear`. Under autocast their operands take its type."""

from __future__ import annotations

from typing import Any

import torch

from lanewise.ops.checks import require_dtype
from lanewise.ops.decode import host as decode
from lanewise.ops.gemm import host as gemm
from lanewise.ops.pytorch.op import OURS, THEIRS, Op, autocast, into, resolved


def _product(a: Any, b: Any, bias: Any, activation: str | None, out_dtype: Any) -> Any:
    return gemm.matmul(a, b, bias=bias, activation=activation, out_dtype=out_dtype)


def _fake_product(a: Any, b: Any, bias: Any, activation: str | None, out_dtype: Any) -> Any:
    if not (a.ndim and b.ndim):
        raise ValueError(f"a and b must have at least one axis; their shapes are {a.shape} and {b.shape}")
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    default = a.dtype if a.dtype.itemsize > 1 else torch.bfloat16 if a.is_floating_point() else torch.int32
    return a.new_empty((*batch, *a.shape[-2:-1], *(b.shape[-1:] if b.ndim > 1 else ())), dtype=out_dtype or default)


def _save_product(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    a, b, bias, ctx.activation, _ = inputs
    for name, operand in (("a", a), ("b", b)):
        if operand.requires_grad and operand.dtype.itemsize == 1:
            raise ValueError(f"{name} requires a gradient, which matmul gives only for f16 and bf16 operands")
    ctx.save_for_backward(a, b, bias, output if ctx.activation == "relu" else None)


def _summed_product(a: Any, b: Any, shape: Any) -> Any:
    """`a @ b`, added over the batches that `shape` was broadcast to. Those become more of K, so it rounds once."""
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rank, own = len(batch), (1,) * (len(batch) + 2 - len(shape)) + tuple(shape[:-2])
    summed = [axis for axis in range(rank) if own[axis] == 1 and batch[axis] != 1]
    if summed:
        kept = [axis for axis in range(rank) if axis not in summed]
        a = a.expand(*batch, -1, -1).permute(*kept, rank, *summed, rank + 1).flatten(len(kept) + 1)
        b = b.expand(*batch, -1, -1).permute(*kept, *summed, rank, rank + 1).flatten(len(kept), -2)
    return _PRODUCT(a, b, None, None, None).reshape(shape)


def _product_gradients(ctx: Any, grad: Any) -> tuple[Any, ...]:
    (a, b, bias, output), (needs_a, needs_b, needs_bias, *_) = ctx.saved_tensors, ctx.needs_input_grad
    if ctx.activation == "relu":
        grad = torch.ops.aten.threshold_backward(grad, output, 0)
    elif ctx.activation == "gelu":  # its input is made again, so that the forward pass writes only one array
        grad = torch.ops.aten.gelu_backward(grad.float(), _PRODUCT(a, b, bias, None, torch.float32))
    left, right = a if a.ndim > 1 else a[None], b if b.ndim > 1 else b[:, None]
    grad = grad if b.ndim > 1 else grad[..., None]
    grad = grad if a.ndim > 1 else grad[..., None, :]
    of_bias = grad.sum(tuple(range(grad.ndim - 1)), dtype=torch.float32).to(bias.dtype) if needs_bias else None
    grad = resolved(grad).to(a.dtype) if needs_a or needs_b else grad
    of_a = _summed_product(grad, right.mT, left.shape).reshape(a.shape) if needs_a else None
    if not needs_b:
        of_b = None
    elif right.stride(-2) == 1:  # a transposed weight, whose gradient should be laid out as it is
        of_b = _summed_product(grad.mT, left, right.mT.shape).mT.reshape(b.shape)
    else:
        of_b = _summed_product(left.mT, grad, right.shape).reshape(b.shape)
    return of_a, of_b, of_bias, None, None


_PRODUCT = Op(
    "matmul(Tensor a, Tensor b, Tensor? bias, str? activation, ScalarType? out_dtype) -> Tensor",
    _product,
    _fake_product,
    _save_product,
    _product_gradients,
)


def _projection(
    x: Any, gamma: Any, weight: Any, eps: float, residual: Any, activation: str | None, is_constant: bool
) -> Any:
    return decode.rms_norm_linear(
        x, gamma, weight, eps, residual=residual, activation=activation, constant_weights=is_constant
    )


def _fake_projection(x: Any, gamma: Any, weight: Any, eps: float, residual: Any, activation: Any, *_: Any) -> Any:
    return x.new_empty((*x.shape[:-1], weight.shape[0] // (1 if activation is None else 2)))


_PROJECTION = Op(
    "rms_norm_linear(Tensor x, Tensor? gamma, Tensor weight, float eps, Tensor? residual, str? activation, "
    "bool constant_weights) -> Tensor",
    _projection,
    _fake_projection,
)


def matmul(a: Any, b: Any, *, bias: Any, activation: str | None, out_dtype: Any, out: Any) -> Any:
    if out_dtype is None and isinstance(out, torch.Tensor):
        out_dtype = out.dtype
    if out_dtype is not None and not isinstance(out_dtype, torch.dtype):
        out_dtype = THEIRS[require_dtype("out_dtype", out_dtype, OURS.values()).name]
    return into(out, _PRODUCT(*autocast(a, b), bias, activation, out_dtype))


def rms_norm_linear(
    x: Any,
    gamma: Any,
    weight: Any,
    eps: float,
    *,
    residual: Any,
    activation: str | None,
    constant_weights: bool,
    out: Any,
) -> Any:
    x, cast = autocast(x, weight) if out is None else (x, weight)
    is_constant = bool(constant_weights) and cast is weight
    return into(out, _PROJECTION(x, gamma, cast, eps, residual, activation, is_constant))
