"""An operator's `backward` as the nodes of autograd's graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import NoReturn, TypeAlias, cast

import torch

from lanewise.ops.pytorch.fake import tensors_in
from lanewise.ops.pytorch.torch_internals import bare_apply
from lanewise.ops.registry import Kind, Operator, picker

Context: TypeAlias = torch.autograd.function.FunctionCtx


def _resolved(grad: torch.Tensor | None) -> torch.Tensor | None:
    """Autograd may hand over a gradient that is only marked as negated, as the imaginary part of a conjugate is."""
    return grad.resolve_neg() if grad is not None and grad.is_neg() else grad


class Formula:
    """`names` are those of the autograd node's inputs, and `parameters` those of the arguments that it may keep.

    An operator with no gradients refuses at its call.
    """

    def __init__(self, operator: Operator, names: Sequence[str], parameters: Sequence[str]) -> None:
        self._operator = operator
        self._names = names
        backward = operator.backward
        taken = [name for name in (backward.gradients.names if backward else ()) if name in parameters]
        self._arrays = [name for name in taken if operator.parameters[name].kind is Kind.ARRAY]
        self._others = [name for name in taken if name not in self._arrays]
        self._pick_arrays = picker([parameters.index(name) for name in self._arrays])
        self._pick_others = picker([parameters.index(name) for name in self._others])
        self._saves = backward and backward.saves and backward.saves.by_position([*parameters, "result"])
        self._is_differentiable = backward and backward.is_differentiable
        self._gradients_with = functools.cache(self._gradients_with_saved)

    def refuse(self, inputs: Sequence[object]) -> NoReturn:
        tensors = tensors_in(dict(zip(self._names, inputs, strict=True)))
        name = next((name for name, tensor in tensors if tensor.requires_grad), "an input")
        raise ValueError(
            f"{name} requires a gradient, which {self._operator.name} does not give; "
            "call it under torch.no_grad() or torch.inference_mode()"
        )

    def save(self, ctx: Context, inputs: Sequence[object], output: object) -> None:
        if self._operator.backward is None:
            self.refuse(inputs)
        self.keep(ctx, tuple(inputs), output)

    def keep(self, ctx: Context, arguments: tuple[object, ...], output: object) -> None:
        if self._saves:
            more = cast("Mapping[str, object]", self._saves((*arguments, output)))
            ctx.kept = tuple(more), self._pick_others(arguments)
            ctx.save_for_backward(*self._pick_arrays(arguments), *more.values())
        else:
            ctx.kept = (), self._pick_others(arguments)
            ctx.save_for_backward(*self._pick_arrays(arguments))
        if self._operator.returns_tuple:
            ctx.set_materialize_grads(False)

    def _gradients_with_saved(
        self, more: tuple[str, ...], is_needed: tuple[bool, ...]
    ) -> tuple[Callable[[tuple[object, ...]], object], tuple[str, ...]]:
        """The operator's function, and its `needs`."""
        assert self._operator.backward is not None
        available = ["grad", "needs", *self._others, *self._arrays, *more]
        return self._operator.backward.gradients.by_position(available), tuple(compress(self._names, is_needed))

    def gradients(self, ctx: Context, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled() and not self._is_differentiable:
            raise RuntimeError(f"{self._operator.name} has no second derivative, so it cannot take create_graph=True")
        more, others = ctx.kept
        function, needs = self._gradients_with(more, tuple(ctx.needs_input_grad))
        grad = tuple(map(_resolved, grads)) if self._operator.returns_tuple else _resolved(grads[0])
        found = cast("Mapping[str, torch.Tensor]", function((grad, needs, *others, *ctx.saved_tensors)))
        return tuple(map(found.get, self._names))


def node_class(operator: Operator, forward: Callable[..., object], formula: Formula) -> type[torch.autograd.Function]:
    methods = {"forward": staticmethod(forward), "backward": staticmethod(formula.gradients)}
    return type(operator.name.title().replace("_", ""), (torch.autograd.Function,), methods)


class Attacher:
    """Joins a result that is already there to autograd's graph, as `lw.with_custom_op` asks.

    Autograd takes time over each of a node's inputs, so this one has only the arrays and one more for all the rest.
    """

    def __init__(self, operator: Operator) -> None:
        self._parameters = names = list(operator.parameters)
        arrays = [name for name in names if operator.parameters[name].kind is Kind.ARRAY and name != "out"]
        formula = Formula(operator, [*arrays, ""], names)

        def forward(ctx: Context, *inputs: tuple[object, tuple[object, ...]]) -> object:
            result, arguments = inputs[-1]
            formula.keep(ctx, arguments, result)
            return result

        apply = bare_apply(node_class(operator, forward, formula))
        pick_arrays = picker([names.index(name) for name in arrays])
        self._attach = lambda result, *arguments: apply(*pick_arrays(arguments), (result, arguments))

    def __call__(self, arguments: Sequence[object]) -> Callable[..., object] | None:
        return self._attach if dict(zip(self._parameters, arguments, strict=True)).get("out") is None else None
