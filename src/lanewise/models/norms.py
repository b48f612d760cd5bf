"""The norms that run on our operators. Under `torch.compile` they keep their own code, which Inductor fuses."""

from __future__ import annotations

from collections.abc import Callable

import torch

from lanewise import ops
from lanewise.models import calls, code
from lanewise.models.patches import Note, Patch, is_wrapped
from lanewise.ops.pytorch.torch_internals import without_function_modes

Formula = Callable[[torch.nn.Module, torch.Tensor], "torch.Tensor | None"]  # None if the result's type is not x's


def _layer_norm(norm: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    return ops.layer_norm(x, norm.weight, norm.bias, norm.eps)


def rms_eps(norm: torch.nn.Module) -> float:
    return float(torch.finfo(torch.float32).eps if norm.eps is None else norm.eps)


def _rms_norm(norm: torch.nn.Module, x: torch.Tensor) -> torch.Tensor:
    return ops.rms_norm(x, norm.weight, rms_eps(norm))


def _rounded_rms_norm(x: torch.Tensor, weight: torch.Tensor | None, eps: float) -> torch.Tensor | None:
    if weight is not None and weight.dtype != x.dtype:
        return None
    return ops.rms_norm(x, weight, eps, round_before_weight=True)


def _diffusers_rms_norm(norm: torch.nn.Module, x: torch.Tensor) -> torch.Tensor | None:
    return _rounded_rms_norm(x, norm.weight, norm.eps)


def _transformers_rms_norm(norm: torch.nn.Module, x: torch.Tensor) -> torch.Tensor | None:
    return _rounded_rms_norm(x, norm.weight, norm.variance_epsilon)


FP32_LAYER_NORM = "1eafecad4727"  # diffusers'
RMS_NORM = "acaaeff02193"  # diffusers'
_BY_DIGEST: dict[str | None, Formula] = {
    FP32_LAYER_NORM: _layer_norm,
    RMS_NORM: _diffusers_rms_norm,
    "78ed4555aca3": _transformers_rms_norm,  # Llama's, of which most language models have a copy
}
_BY_FUNCTION: dict[object, Formula] = {torch.nn.LayerNorm.forward: _layer_norm, torch.nn.RMSNorm.forward: _rms_norm}


class NormPatch(Patch):
    kind = "norm"

    def __init__(self, module: torch.nn.Module, formula: Formula) -> None:
        super().__init__(module)
        self._formula = formula
        self._shape = normalized_shape(module)
        self._known_forward = type(module).forward
        self._is_one_launch = self._known_forward in _BY_FUNCTION
        self._operator = "ops.layer_norm" if formula is _layer_norm else "ops.rms_norm"
        self.detail = f"{self._operator}, outside torch.compile"

    def __call__(self, *args: object, **kwargs: object) -> object:
        if torch.compiler.is_compiling() or not self.is_active:
            return self.own(*args, **kwargs)
        x, *others = *args, *kwargs.values()
        with without_function_modes():  # such as attention's, which would be called for each attribute of a tensor
            reason = "it has other arguments than one tensor" if others else self._refusal(x)
        result = None if reason else self._formula(self.module, x)
        if result is None:
            self.tally.declined(reason or "the weight's type is not the input's")
            return self.own(*args, **kwargs)
        self.tally.ran(self._operator)
        return result

    def _refusal(self, x: torch.Tensor) -> str | None:
        if self._is_one_launch and calls.is_too_small(x):
            return calls.TOO_SMALL
        if type(self.module).forward is not self._known_forward:
            return "its class or its code was exchanged"
        if reason := calls.refusal((x, *self.module._parameters.values()), gives_gradients=True):
            return reason
        if x.dtype not in calls.FLOATS:
            return "the input is not f16, bf16 or f32"
        if x.shape[-1:] != self._shape:
            return "the input's last axis is not the norm's"
        if self._formula is not _transformers_rms_norm and calls.autocast_type(x):  # which names all its types
            return "autocast decides the result's type"
        return None


def normalized_shape(norm: torch.nn.Module) -> tuple[int, ...]:
    if norm.weight is not None:
        return tuple(norm.weight.shape)
    return tuple(norm.normalized_shape if hasattr(norm, "normalized_shape") else norm.dim)


def is_norm(module: torch.nn.Module) -> bool:
    """Not those that only hold one, such as an adaptive norm."""
    is_named_so = any("Norm" in owner.__name__ for owner in type(module).__mro__)
    return is_named_so and not any(name != "parametrizations" for name, _ in module.named_children())


def plan(norm: torch.nn.Module) -> Patch | Note:
    forward = type(norm).forward
    formula = _BY_FUNCTION.get(forward) or _BY_DIGEST.get(code.digest(forward))
    if formula is None:
        return Note("norm", f"the formula of {type(norm).__name__} is not one that Lanewise knows")
    if is_wrapped(norm):
        return Note("norm", "its forward is wrapped, as by offloading; call accelerate first")
    if hasattr(norm, "parametrizations"):
        return Note("norm", "its weight is computed")
    if len(normalized_shape(norm)) != 1:
        return Note("norm", "it normalises several axes")
    if formula is _diffusers_rms_norm and norm.bias is not None:
        return Note("norm", "it is an RMS norm with a bias")
    return NormPatch(norm, formula)
