"""An operator's custom op, and the way to it from a public call."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

import lanewise as lw
from lanewise.ops.pytorch.autograd import Attacher, Context, Formula, node_class
from lanewise.ops.pytorch.fake import TORCH_DTYPES, fake_results
from lanewise.ops.pytorch.torch_internals import (
    bypass_dispatcher,
    is_any_autocast_enabled,
    jagged_axis,
    jagged_like,
    on_tuples,
    quick_apply,
)
from lanewise.ops.registry import Annotation, Kind, Operator, converted

OPS: dict[str, Op] = {}
_NAMESPACE = torch.ops.lanewise
_READY_TYPES = {  # which the dispatcher takes as they are
    Kind.ARRAY: ("Tensor", "tracked"),
    Kind.FLOAT: ("float",),
    Kind.BOOL: ("bool",),
    Kind.STR: ("str",),
    Kind.SIZE: ("int",),
    Kind.DTYPE: ("dtype",),
}
_AUTOCAST_TYPES = (torch.float32, torch.float16, torch.bfloat16)  # as in PyTorch, f64 and 8-bit floats stay


def schema(operator: Operator) -> str:
    """Exported programs store it. It has no `out`, and defaults only for what came later."""

    def spelled(annotation: Annotation, name: str = "") -> str:
        text = "int" if name in operator.int_flags else annotation.kind.value
        text += f"({name}!)" if name in operator.mutates else ""
        return f"{text}?" if annotation.is_optional else text

    defaults = {name: f"={value}" for name, value in operator.later_defaults.items()}
    parameters = ", ".join(
        f"{spelled(x, name)} {name}{defaults.get(name, '')}" for name, x in operator.parameters.items() if name != "out"
    )
    results = ", ".join(map(spelled, operator.results))
    return f"({parameters}) -> {results if len(operator.results) == 1 else f'({results})'}"


def _autocast(value: object) -> object:
    if not (isinstance(value, torch.Tensor) and value.dtype in _AUTOCAST_TYPES):
        return value
    device = "cuda" if value.is_cuda else "cpu"
    return value.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else value


def call(name: str, args: Sequence[object], kwargs: dict[str, object]) -> object:
    """A call of a public operator, with all its arguments in order.

    A compiled program tests at each run all that Dynamo has read, so for the usual call it reads no declaration.
    """
    if is_dynamo_compiling() and kwargs.get("out") is None:
        inputs = [*args, *[value for key, value in kwargs.items() if key != "out"]]
        int_flags = _int_flags_if_ready(name, *[_type_name(value) for value in inputs])
        if int_flags is not None:
            for place in int_flags:
                inputs[place] = 1 if inputs[place] else 0
            return getattr(_NAMESPACE, name).default(*inputs)
    return OPS[name].call(args, kwargs)


def _type_name(value: object) -> str:
    if isinstance(value, Tensor):
        return "nested" if value.is_nested else "tracked" if value.requires_grad else "Tensor"
    return type(value).__name__


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _int_flags_if_ready(name: str, *type_names: str) -> tuple[int, ...] | None:
    """The places of the flags that the schema has as ints, or None if anything else is to be done or checked."""
    op = OPS[name]
    operator = op.operator
    is_refused = "tracked" in type_names and torch.is_grad_enabled() and operator.backward is None
    if is_refused or (operator.autocast and is_any_autocast_enabled()):
        return None
    for parameter, found in zip(op.names, type_names, strict=True):
        kind, is_optional = operator.parameters[parameter]
        if found not in _READY_TYPES.get(kind, ()) and not (is_optional and found == "NoneType"):
            return None
    return tuple(map(op.names.index, operator.int_flags))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def may_have_dtensors() -> bool:
    return "torch.distributed.tensor" in sys.modules


class Op:
    """Calling it takes the schema's arguments. `torch.compile` traces that and `call`, so both are plain Python."""

    def __init__(self, operator: Operator) -> None:
        self.operator = operator
        self.names = names = [name for name in operator.parameters if name != "out"]
        self._dtype_names = [name for name in names if operator.parameters[name].kind is Kind.DTYPE]
        self._autocast_places = [(names.index(name), operator.promises.get(name)) for name in operator.autocast]
        self._formula = formula = Formula(operator, names, names)
        # The dispatcher leaves out the last arguments if they have the schema's defaults.
        defaults = dict.fromkeys(names, inspect.Parameter.empty) | operator.later_defaults
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        positional = [inspect.Parameter(name, kind, default=default) for name, default in defaults.items()]
        direct = lw.operator(operator.host_function(inspect.Signature(positional)))

        takes_lists = any(x.kind.value.endswith("[]") for x in operator.parameters.values())

        self._custom = torch.library.custom_op(
            f"{_NAMESPACE.name}::{operator.name}",
            on_tuples(direct) if takes_lists else direct,
            mutates_args=operator.mutates,
            schema=schema(operator),
        )
        self._custom.register_fake(
            lambda *inputs: fake_results(operator, operator.later_defaults | dict(zip(names, inputs, strict=False)))
        )
        if not operator.mutates:
            self._custom.register_autograd(formula.gradients, setup_context=formula.save)
        self._untracked = untracked = lw.with_custom_op(direct, self._through_dispatcher, autocast=False)

        def forward(ctx: Context, *inputs: object) -> object:
            output = untracked(*inputs)
            formula.save(ctx, inputs, output)
            return output

        # In eager mode this takes a fifth of the time that the same formula takes through the dispatcher.
        self._tracked = quick_apply(node_class(operator, forward, formula))
        self.attacher = Attacher(operator) if operator.backward else lambda arguments: None
        bypass_dispatcher(getattr(_NAMESPACE, operator.name).default, direct)

    def __call__(self, *inputs: object) -> torch.Tensor:
        is_tracked = False
        if torch.is_grad_enabled():
            for value in inputs:
                if isinstance(value, torch.Tensor) and value.requires_grad:
                    is_tracked = True
                    break
        if is_tracked and self.operator.backward is None:
            self._formula.refuse(inputs)
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return self._through_dispatcher(*inputs)
        return self._tracked(*inputs) if is_tracked else self._untracked(*inputs)

    def call(self, args: Sequence[object], kwargs: dict[str, object]) -> object:
        out = kwargs.pop("out", None)
        inputs = [*args, *kwargs.values()]
        if out is None or self._dtype_names:  # or else a result in autocast's type would not fit `out`
            for place, promise in self._autocast_places:
                given = inputs[place]
                inputs[place] = _autocast(given)
                if promise and inputs[place] is not given:
                    inputs[self.names.index(promise)] = False
        return self(*inputs) if out is None else self._call_into(out, dict(zip(self.names, inputs, strict=True)))

    def _call_into(self, out: torch.Tensor, values: dict[str, object]) -> torch.Tensor:
        """A custom op with gradients cannot write to an argument, so `out=` costs a copy."""
        if not isinstance(out, torch.Tensor):
            raise TypeError(f"out must be an array; found a {type(out).__name__}")
        for name in self._dtype_names:
            values[name] = out.dtype if values[name] is None else values[name]
        in_place = self.operator.in_place
        if in_place and out is values[in_place] and torch.is_grad_enabled():
            values[in_place] = torch.clone(out)  # the gradient needs the old values
        result = self(*values.values())
        if out.dtype != result.dtype:
            raise TypeError(f"out must be a tensor of {result.dtype}; found {out.dtype}")
        if out.shape != result.shape or out.device != result.device:
            wanted = f"{tuple(result.shape)} on {result.device}"
            raise ValueError(f"out must have shape {wanted}; found {tuple(out.shape)} on {out.device}")
        return out.copy_(result)

    def _through_dispatcher(self, *inputs: object) -> torch.Tensor:
        """Which takes only the schema's own types."""
        values: dict[str, torch.Tensor] = {}
        nested = []
        for name, given in zip(self.names, inputs, strict=True):
            annotation = self.operator.parameters[name]
            is_torch_dtype = annotation.kind is Kind.DTYPE and isinstance(given, torch.dtype)
            value = given if is_torch_dtype else converted(name, given, annotation, torch.Tensor)
            if name in self.operator.int_flags:
                value = 1 if value else 0
            elif isinstance(value, lw.DType):
                value = TORCH_DTYPES[value]
            elif isinstance(value, torch.Tensor) and value.is_nested:
                nested.append(name)
            values[name] = value
        return self._on_jagged(values, nested) if nested else self._custom(*values.values())

    def _on_jagged(self, values: dict[str, torch.Tensor], nested: list[str]) -> object:
        """The rows of a jagged tensor are those of its values."""
        operator = self.operator
        for name in nested:
            if name not in operator.rows:
                raise TypeError(f"{name} is a nested tensor, which {operator.name} does not take; pass its .values()")
        first = values[nested[0]]
        if first.layout is not torch.jagged or jagged_axis(first) == first.ndim - 1:
            raise TypeError(f"{nested[0]} must have layout=torch.jagged, and rows of one length")
        for name in operator.rows:
            if values[name] is not None and (name not in nested or values[name].shape != first.shape):
                raise ValueError(f"{name} must be jagged with the offsets of {nested[0]}")
        results = self._custom(*[value.values() if name in nested else value for name, value in values.items()])
        if not operator.returns_tuple:
            return jagged_like(first, results)
        return tuple(x if x is None or x.ndim == 1 else jagged_like(first, x) for x in results)
