"""What the operators need of PyTorch's private names. Importing this also checks its version."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch.compiler import is_dynamo_compiling

import lanewise as lw

OLDEST = "2.8"
if torch.__version__ < OLDEST:  # which compares as versions do
    raise ImportError(f"Lanewise needs PyTorch {OLDEST} or later; found {torch.__version__}")

is_any_autocast_enabled = torch._C._is_any_autocast_enabled
without_function_modes = torch._C.DisableTorchFunction


def without_autocast(x: torch.Tensor) -> AbstractContextManager[object]:
    """On its device. Turning off what is off would cost more than a launch."""
    return torch.autocast("cuda" if x.is_cuda else "cpu", enabled=False) if is_any_autocast_enabled() else nullcontext()


def widened_under_autocast(op: str) -> list[str]:
    """The kinds of device on which autocast has a rule for one of ATen's norms, which is to give f32."""
    has_rule = torch._C._dispatch_has_kernel_for_dispatch_key
    return [device for device in ("cpu", "cuda") if has_rule(f"aten::{op}", f"Autocast{device.upper()}")]


def jagged_axis(nested: torch.Tensor) -> int:
    return int(nested._ragged_idx)


def jagged_like(nested: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    """With its longest and shortest length, which attention would otherwise wait for the GPU to find again."""
    lengths = {"min_seqlen": nested._maybe_min_seqlen, "max_seqlen": nested._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(
        values, nested.offsets(), nested.lengths(), nested._ragged_idx, **lengths
    )


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., torch.Tensor]:
    """`function.apply` without its Python, which serves only `torch.func` and takes as long as a launch."""
    bare: Callable[..., torch.Tensor] = super(torch.autograd.Function, function).apply
    return bare


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., torch.Tensor]:
    """That, or under `torch.func` the whole."""
    bare = bare_apply(function)
    is_transformed = torch._C._are_functorch_transforms_active
    return lambda *inputs: function.apply(*inputs) if is_transformed() else bare(*inputs)


def on_tuples(operator: Callable[..., object]) -> Callable[..., object]:
    """A schema's lists are an operator's structs."""
    return lambda *inputs: operator(*[tuple(x) if isinstance(x, list) else x for x in inputs])


def bypass_dispatcher(overload: torch._ops.OpOverload, operator: Callable[..., object]) -> None:
    """Compiled and exported programs call an op's overload, whose way through the dispatcher costs several launches.

    Have it call an `@lw.operator` instead, unless PyTorch has to see the call. That gets tuples in place of lists.
    """
    dispatch = overload._op
    direct = lw.with_custom_op(operator, dispatch, autocast=False)
    if any(isinstance(argument.type, torch.ListType) for argument in overload._schema.arguments):
        direct = on_tuples(direct)
    count = len(overload._schema.arguments)
    has_function_mode = torch._C._is_torch_function_mode_enabled
    is_profiling = torch._C._autograd._profiler_enabled

    class Bypass:
        @staticmethod
        def __call__(*args: object, **kwargs: object) -> object:
            if is_dynamo_compiling():  # called from a frame that it skipped
                return overload(*args, **kwargs)
            if kwargs or len(args) != count or has_function_mode() or is_profiling():
                return dispatch(*args, **kwargs)
            return direct(*args)

        def __hash__(self) -> int:  # the overload's, by which PyTorch has filed it already
            return hash(dispatch)

        def __getattr__(self, name: str) -> object:
            return getattr(dispatch, name)

    overload._op = Bypass()
