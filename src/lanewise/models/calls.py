"""Which calls Lanewise's operators can take, and which are worth it."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from lanewise.models.torch_internals import is_differentiating_functionally, is_exporting

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
NEEDS_GRADIENTS = "gradients are needed"
TOO_SMALL = "the input is too small to gain"
NOT_SERVED = "the device is neither the host nor an NVIDIA GPU from sm_80 on"
# Below these the host's time decides how fast a layer is, and a patch adds to it.
SMALLEST_ON_GPU = 2**23  # elements of the hidden states
_LEAST_ATTENTION = 2**35  # those times the tokens


@functools.cache
def _is_ampere_or_later(index: int) -> bool:
    return torch.version.hip is None and bool(torch.cuda.get_device_capability(index) >= (8, 0))


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_served(device: torch.device) -> bool:
    return _is_ampere_or_later(device.index) if device.type == "cuda" else bool(device.type == "cpu")


def refusal(tensors: Sequence[torch.Tensor | None], gives_gradients: bool = False) -> str | None:
    """Why an operator cannot take these. The first is not None."""
    first: torch.Tensor = tensors[0]
    device = first.device
    refuses_gradients = not gives_gradients and torch.is_grad_enabled()
    for x in tensors:
        if x is None:
            continue
        is_plain = type(x) in _PLAIN or is_exporting()
        if not is_plain or x.is_nested or x.layout is not torch.strided:
            return "a tensor is of a subclass, nested or sparse"
        if refuses_gradients and x.requires_grad:
            return NEEDS_GRADIENTS
        if x.device != device:
            return "the tensors are on several devices"
    if is_differentiating_functionally():
        return "torch.func or forward-mode differentiation is on"
    if not is_served(device):
        return NOT_SERVED
    return None


def is_small(x: torch.Tensor) -> bool:
    """Not of a size that a compiled program leaves open."""
    return bool(statically_known_true(x.numel() < SMALLEST_ON_GPU))


def is_too_small(x: torch.Tensor) -> bool:
    """Never on the host, where the point is to test the paths."""
    return bool(x.is_cuda and is_small(x))


def is_too_small_to_attend(x: torch.Tensor) -> bool:
    """Of hidden states shaped [..., tokens, channels]."""
    return is_too_small(x) and x.ndim > 1 and bool(statically_known_true(x.numel() * x.shape[-2] < _LEAST_ATTENTION))


def autocast_type(x: torch.Tensor) -> torch.dtype | None:
    device = x.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
