"""An operator's `backward` as the nodes of autograd's graph."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from typing import NoReturn, TypeAlias, cast

import torch

from lanewise.ops.pytorch.fake import tensors_in
from lanewise.ops.pytorch.torch_internals import bare_apply
from lanewise.ops.registry import Kind, Operator

Context: TypeAlias = torch.autograd.function.FunctionCtx


def _resolved(grad: torch.Tensor | None) -> torch.Tensor | None:
    """Autograd may hand over a gradient that is only marked as negated, as the imaginary part of a conjugate is."""
    return grad.resolve_neg() if grad is not None and grad.is_neg() else grad


class Formula:
    """`names` are those of the autograd node's inputs. An operator with no gradients refuses at its call."""

    def __init__(self, operator: Operator, names: Sequence[str]) -> None:
        self._operator = operator
        self._names = names
        wanted = operator.backward.gradients.names if operator.backward else ()
        taken = [name for name in wanted if name in operator.parameters]
        self.arrays = [name for name in taken if operator.parameters[name].kind is Kind.ARRAY]
        self.others = [name for name in taken if name not in self.arrays]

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
        self.keep(ctx, dict(zip(self._names, inputs, strict=True)), output)

    def keep(self, ctx: Context, arguments: Mapping[str, object], output: object) -> None:
        tensors = {name: arguments[name] for name in self.arrays}
        if saves := self._operator.backward and self._operator.backward.saves:
            tensors |= cast("Mapping[str, object]", saves({**arguments, "result": output}))
        ctx.kept = tuple(tensors), {name: arguments[name] for name in self.others}
        ctx.save_for_backward(*tensors.values())
        if self._operator.returns_tuple:
            ctx.set_materialize_grads(False)

    def gradients(self, ctx: Context, *grads: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        backward = self._operator.backward
        assert backward is not None
        if torch.is_grad_enabled() and not backward.is_differentiable:
            raise RuntimeError(f"{self._operator.name} has no second derivative, so it cannot take create_graph=True")
        tensor_names, others = ctx.kept
        available = dict(zip(tensor_names, ctx.saved_tensors, strict=True), **others)
        available["grad"] = tuple(map(_resolved, grads)) if self._operator.returns_tuple else _resolved(grads[0])
        available["needs"] = tuple(itertools.compress(self._names, ctx.needs_input_grad))
        found = cast("Mapping[str, torch.Tensor]", backward.gradients(available))
        return tuple(map(found.get, self._names))


def node_class(operator: Operator, forward: Callable[..., object], formula: Formula) -> type[torch.autograd.Function]:
    methods = {"forward": staticmethod(forward), "backward": staticmethod(formula.gradients)}
    return type(operator.name.title().replace("_", ""), (torch.autograd.Function,), methods)


def _picker(places: Sequence[int]) -> Callable[[tuple[object, ...]], tuple[object, ...]]:
    """`itemgetter`, but giving a tuple for one place or none too."""
    if len(places) > 1:
        return itemgetter(*places)
    return itemgetter(slice(places[0], places[0] + 1) if places else slice(0))


class Attacher:
    """Joins a result that is already there to autograd's graph, as `lw.with_custom_op` asks.

    Autograd takes time over each of a node's inputs, so this one has only the arrays and one more for all the rest.
    """

    def __init__(self, operator: Operator) -> None:
        self._parameters = names = list(operator.parameters)
        arrays = [name for name in names if operator.parameters[name].kind is Kind.ARRAY and name != "out"]
        self._pick_arrays = _picker([names.index(name) for name in arrays])
        self._formula = formula = Formula(operator, [*arrays, ""])
        pick_saved = _picker([arrays.index(name) for name in formula.arrays])
        saves_only_inputs = not operator.returns_tuple and not (operator.backward and operator.backward.saves)

        def forward(ctx: Context, *inputs: tuple[object, object, tuple[object, ...]]) -> object:
            result, kept, arguments = inputs[-1]
            if saves_only_inputs:  # then `keep` does the same for each call of a kind
                ctx.kept = kept
                ctx.save_for_backward(*pick_saved(inputs))
            else:
                formula.keep(ctx, dict(zip(names, arguments, strict=True)), result)
            return result

        self._apply = bare_apply(node_class(operator, forward, formula))

    def __call__(self, arguments: Sequence[object]) -> Callable[..., object] | None:
        given = dict(zip(self._parameters, arguments, strict=True))
        if given.get("out") is not None:
            return None
        kept = tuple(self._formula.arrays), {name: given[name] for name in self._formula.others}
        apply = self._apply
        pick_arrays = self._pick_arrays
        return lambda result, *arguments: apply(*pick_arrays(arguments), (result, kept, arguments))
