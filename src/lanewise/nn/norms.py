"""PyTorch's norms, on Lanewise's operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from lanewise import ops
from lanewise.ops.pytorch.torch_internals import is_any_autocast_enabled, widened_under_autocast

_DEFAULT_RMS_EPS = torch.finfo(torch.float32).eps
_RMS_NORM_WIDENED = widened_under_autocast("rms_norm")
_LAYER_NORM_WIDENED = widened_under_autocast("layer_norm")


def _is_ready(x: torch.Tensor, shape: tuple[int, ...]) -> bool:
    """Whether the operator can take it as it is. A call of `_normalize` would cost a tenth of the whole."""
    return len(shape) == 1 <= x.ndim and x.shape[-1] == shape[0] and not is_any_autocast_enabled()


def _normalize(
    norm: Callable[..., torch.Tensor],
    x: torch.Tensor,
    shape: tuple[int, ...],
    weights: Sequence[torch.Tensor | None],
    eps: float,
    widened: Sequence[str],
) -> torch.Tensor:
    """Over the last axes, which must be `shape`. On the devices `widened`, PyTorch's gives f32 under autocast."""
    count = len(shape)
    if not count or x.shape[-count:] != shape:
        raise ValueError(f"x must end with the shape {shape}; found {tuple(x.shape)}")
    if widened and x.dtype.itemsize == 2:
        device = "cuda" if x.is_cuda else "cpu"
        x = x.float() if device in widened and torch.is_autocast_enabled(device) else x
    if count == 1:
        return norm(x, *weights, eps)
    flat_weights = [None if weight is None else weight.flatten() for weight in weights]
    return norm(x.flatten(-count), *flat_weights, eps).unflatten(-1, shape)


class RMSNorm(torch.nn.RMSNorm):  # type: ignore[misc]
    """`torch.nn.RMSNorm`, with the same arguments, results and state dict, for f16, bf16 and f32."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalise `x` over its last axes, which must be `normalized_shape`."""
        eps = _DEFAULT_RMS_EPS if self.eps is None else self.eps
        if _is_ready(x, self.normalized_shape):
            return ops.rms_norm(x, self.weight, eps)
        return _normalize(ops.rms_norm, x, self.normalized_shape, [self.weight], eps, _RMS_NORM_WIDENED)


class LayerNorm(torch.nn.LayerNorm):  # type: ignore[misc]
    """`torch.nn.LayerNorm`, with the same arguments, results and state dict, for f16, bf16 and f32."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        """Normalise `input` over its last axes, which must be `normalized_shape`."""
        if _is_ready(input, self.normalized_shape):
            return ops.layer_norm(input, self.weight, self.bias, self.eps)
        weights = [self.weight, self.bias]
        return _normalize(ops.layer_norm, input, self.normalized_shape, weights, self.eps, _LAYER_NORM_WIDENED)
