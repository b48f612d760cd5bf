"""The norms and their gradients. They compute in f32 whatever their types, so autocast leaves them alone."""

from __future__ import annotations

from typing import Any

import torch

from lanewise.ops import norm, norm_backward
from lanewise.ops.pytorch.op import Op, into, resolved


def _like(x: Any) -> Any:
    return x.new_empty(x.shape)


def _backward(grad: Any, x: Any, weight: Any, eps: float, offset: float, grad_sum: Any, frozen: int) -> Any:
    return norm_backward.rms_norm_backward(
        grad, x, weight, eps, weight_offset=offset, grad_sum=grad_sum, frozen_weight=bool(frozen)
    )


def _fake_backward(grad: Any, x: Any, weight: Any, eps: float, offset: float, grad_sum: Any, frozen: int) -> Any:
    return _like(x), None if weight is None or frozen else _like(weight)


_BACKWARD = Op(
    "rms_norm_backward(Tensor grad, Tensor x, Tensor? weight, float eps, float weight_offset, Tensor? grad_sum, "
    "int frozen_weight) -> (Tensor, Tensor?)",  # DTensor's cache tells ints apart, but not bools
    _backward,
    _fake_backward,
)


def _gradients(ctx: Any, grad: Any, grad_sum: Any, needs_weight: bool) -> Any:
    if torch.is_grad_enabled():
        raise RuntimeError("Lanewise's norms have no second derivative, so they cannot be used with create_graph=True")
    frozen = 0 if needs_weight else 1
    return _BACKWARD(resolved(grad), *ctx.saved_tensors, ctx.eps, ctx.offset, resolved(grad_sum), frozen)


def _norm(x: Any, weight: Any, eps: float, offset: float, rounds: bool) -> Any:
    return norm.rms_norm(x, weight, eps, weight_offset=offset, round_before_weight=rounds)


def _save_norm(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    x, weight, ctx.eps, ctx.offset, _ = inputs
    ctx.save_for_backward(x, weight)


_NORM = Op(
    "rms_norm(Tensor x, Tensor? weight, float eps, float weight_offset, bool round_before_weight) -> Tensor",
    _norm,
    lambda x, *_: _like(x),
    _save_norm,
    lambda ctx, grad: (*_gradients(ctx, grad, None, ctx.needs_input_grad[1]), None, None, None),
)


def _add_norm(x: Any, residual: Any, weight: Any, eps: float, offset: float, rounds: bool) -> Any:
    return norm.add_rms_norm(x, residual, weight, eps, weight_offset=offset, round_before_weight=rounds)


def _save_add_norm(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    _, _, weight, ctx.eps, ctx.offset, _ = inputs
    ctx.save_for_backward(output[1], weight)
    ctx.set_materialize_grads(False)


def _add_norm_gradients(ctx: Any, grad: Any, grad_sum: Any) -> tuple[Any, ...]:
    both, of_weight = (grad_sum, None) if grad is None else _gradients(ctx, grad, grad_sum, ctx.needs_input_grad[2])
    return both, both, of_weight, None, None, None


_ADD_NORM = Op(
    "add_rms_norm(Tensor x, Tensor residual, Tensor? weight, float eps, float weight_offset, "
    "bool round_before_weight) -> (Tensor, Tensor)",
    _add_norm,
    lambda x, *_: (_like(x), _like(x)),
    _save_add_norm,
    _add_norm_gradients,
)


def rms_norm(x: Any, weight: Any, eps: float, *, weight_offset: float, round_before_weight: bool, out: Any) -> Any:
    source = x.clone() if out is x and torch.is_grad_enabled() else x  # the gradient needs the old values
    return into(out, _NORM(source, weight, eps, weight_offset, bool(round_before_weight)))


def add_rms_norm(
    x: Any, residual: Any, weight: Any, eps: float, *, weight_offset: float, round_before_weight: bool
) -> Any:
    return _ADD_NORM(x, residual, weight, eps, weight_offset, bool(round_before_weight))


def rms_norm_backward(
    grad: Any, x: Any, weight: Any, eps: float, *, weight_offset: float, grad_sum: Any, frozen_weight: bool
) -> Any:
    return _BACKWARD(grad, x, weight, eps, weight_offset, grad_sum, 1 if frozen_weight or weight is None else 0)
