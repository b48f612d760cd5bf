"""What every registration shares."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import torch

import lanewise as lw

# The types that a result can have, as each side names them.
OURS = {torch.float16: lw.f16, torch.bfloat16: lw.bf16, torch.float32: lw.f32, torch.int32: lw.i32}
THEIRS = {ours.name: theirs for theirs, ours in OURS.items()}


class Op:
    """A custom op made of `function`, which takes the schema's arguments as `lw.Array`s and numbers.

    `save` and `backward` are as for `torch.library.register_autograd`. Without them it is only for inference.
    """

    def __init__(
        self,
        schema: str,
        function: Callable[..., Any],
        fake: Callable[..., Any],
        save: Callable[..., None] | None = None,
        backward: Callable[..., Any] | None = None,
    ) -> None:
        self.name, direct = schema[: schema.index("(")], lw.operator(function)
        self.parameters, self.has_gradients = list(inspect.signature(function).parameters), backward is not None
        self.custom = torch.library.custom_op(
            f"lanewise::{self.name}", direct, mutates_args=(), schema=schema.removeprefix(self.name)
        )
        self._fake = fake
        self.custom.register_fake(self._outline)
        self.custom.register_autograd(backward or self._refuse, setup_context=save or self._refuse_inputs)
        self.untracked = untracked = lw.with_custom_op(direct, self.custom, autocast=False)

        def forward(ctx: Any, *inputs: Any) -> Any:
            output = untracked(*inputs)
            save(ctx, inputs, output)  # type: ignore[misc]
            return output

        # In eager mode this takes a fifth of the time that the same formulas take through the dispatcher.
        methods = {"forward": staticmethod(forward), "backward": staticmethod(backward or self._refuse)}
        self.tracked: Any = type(self.name.title().replace("_", ""), (torch.autograd.Function,), methods)

    def __call__(self, *inputs: Any) -> Any:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self.custom(*inputs)
        if not (torch.is_grad_enabled() and any(getattr(value, "requires_grad", False) for value in inputs)):
            return self.untracked(*inputs)
        return self.tracked.apply(*inputs) if self.has_gradients else self._refuse_inputs(None, inputs, None)

    def _outline(self, *inputs: Any) -> Any:
        """PyTorch comes here once any input is on the meta device, and a real result would then hold no values."""
        pairs = zip(self.parameters, inputs, strict=True)
        (first, device), *rest = [(name, x.device) for name, x in pairs if isinstance(x, torch.Tensor)]
        for name, other in rest:
            if other != device:
                raise ValueError(f"{first} is on {device} but {name} is on {other}; move them to one place")
        return self._fake(*inputs)

    def _refuse_inputs(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        pairs = zip(self.parameters, inputs, strict=True)
        self._refuse(next((name for name, value in pairs if getattr(value, "requires_grad", False)), "an input"))

    def _refuse(self, name: Any, *_: Any) -> None:
        raise ValueError(
            f"{name} requires a gradient, which {self.name} does not give; "
            "call it under torch.no_grad() or torch.inference_mode()"
        )


def resolved(grad: Any) -> Any:
    """Autograd may hand over a gradient that is only marked as negated, as the imaginary part of a conjugate is."""
    return grad.resolve_neg() if grad is not None and grad.is_neg() else grad


def into(out: Any, result: Any) -> Any:
    """A custom op with gradients cannot write to an argument, so `out=` costs a copy."""
    if out is None:
        return result
    if not isinstance(out, torch.Tensor) or out.dtype != result.dtype:
        raise TypeError(f"out must be a tensor of {result.dtype}; found {getattr(out, 'dtype', type(out).__name__)}")
    if out.shape != result.shape or out.device != result.device:
        raise ValueError(
            f"out must have shape {tuple(result.shape)} on {result.device}; found {tuple(out.shape)} on {out.device}"
        )
    return out.copy_(result)


def autocast(*values: Any) -> tuple[Any, ...]:
    """Under autocast, the operands of a product in its type. As in PyTorch, float64 stays; so do 8-bit floats."""

    def cast(value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.dtype in (torch.float32, torch.float16, torch.bfloat16)):
            return value
        device = "cuda" if value.is_cuda else "cpu"
        return value.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else value

    return tuple(map(cast, values))
