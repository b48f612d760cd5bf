"""An operator's `backward` as the two functions that autograd takes."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NoReturn, TypeAlias, cast

import torch

from lanewise.ops.pytorch.fake import tensors_in
from lanewise.ops.registry import Kind, Operator

Context: TypeAlias = torch.autograd.function.FunctionCtx


def _resolved(grad: torch.Tensor | None) -> torch.Tensor | None:
    """Autograd may hand over a gradient that is only marked as negated, as the imaginary part of a conjugate is."""
    return grad.resolve_neg() if grad is not None and grad.is_neg() else grad


class Formula:
    """`names` are those of the custom op's inputs. An operator with no gradients refuses at its call."""

    def __init__(self, operator: Operator, names: Sequence[str]) -> None:
        self._operator = operator
        self._names = names
        taken = [name for name in operator.backward.gradients.names if name in names] if operator.backward else []
        self._saved_arrays = {name: names.index(name) for name in taken if operator.parameters[name].kind is Kind.ARRAY}
        self._saved_others = {name: names.index(name) for name in taken if name not in self._saved_arrays}

    def refuse(self, inputs: Sequence[object]) -> NoReturn:
        tensors = tensors_in(dict(zip(self._names, inputs, strict=True)))
        name = next((name for name, tensor in tensors if tensor.requires_grad), "an input")
        raise ValueError(
            f"{name} requires a gradient, which {self._operator.name} does not give; "
            "call it under torch.no_grad() or torch.inference_mode()"
        )

    def save(self, ctx: Context, inputs: Sequence[object], output: object) -> None:
        if (backward := self._operator.backward) is None:
            self.refuse(inputs)
        tensors = {name: inputs[i] for name, i in self._saved_arrays.items()}
        if backward.saves:
            available = dict(zip(self._names, inputs, strict=True), result=output)
            tensors |= cast("Mapping[str, object]", backward.saves(available))
        ctx.others = {name: inputs[i] for name, i in self._saved_others.items()}
        ctx.tensor_names = tuple(tensors)
        ctx.save_for_backward(*tensors.values())
        if self._operator.returns_tuple:
            ctx.set_materialize_grads(False)

    def gradients(self, ctx: Context, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        backward = self._operator.backward
        assert backward is not None
        if torch.is_grad_enabled() and not backward.is_differentiable:
            raise RuntimeError(f"{self._operator.name} has no second derivative, so it cannot take create_graph=True")
        available = ctx.others.copy()
        available.update(zip(ctx.tensor_names, ctx.saved_tensors, strict=True))
        available["grad"] = tuple(map(_resolved, grads)) if self._operator.returns_tuple else _resolved(grads[0])
        available["needs"] = tuple(itertools.compress(self._names, ctx.needs_input_grad))
        found = cast("Mapping[str, torch.Tensor]", backward.gradients(available))
        return tuple(map(found.get, self._names))
