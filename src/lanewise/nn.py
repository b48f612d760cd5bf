"""PyTorch modules that run on Lanewise's operators. Importing this imports PyTorch."""

from __future__ import annotations

import torch

from lanewise import ops

__all__ = ["RMSNorm"]

_DEFAULT_EPS = torch.finfo(torch.float32).eps
# Where this version of PyTorch's own module gives f32 under autocast.
_WIDENED = [
    device
    for device in ("cpu", "cuda")
    if torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", f"Autocast{device.upper()}")
]


class RMSNorm(torch.nn.RMSNorm):  # type: ignore[misc]
    """`torch.nn.RMSNorm`, with the same arguments, results and state dict, for f16, bf16 and f32."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalise `x` over its last axes, which must be `normalized_shape`."""
        shape = self.normalized_shape
        weight = self.weight
        eps = _DEFAULT_EPS if self.eps is None else self.eps
        count = len(shape)
        if not count or x.shape[-count:] != shape:
            raise ValueError(f"x must end with the shape {shape}; found {tuple(x.shape)}")
        if _WIDENED and x.dtype.itemsize == 2:
            device = "cuda" if x.is_cuda else "cpu"
            x = x.float() if device in _WIDENED and torch.is_autocast_enabled(device) else x
        if count == 1:
            return ops.rms_norm(x, weight, eps)
        return ops.rms_norm(x.flatten(-count), None if weight is None else weight.flatten(), eps).view(x.shape)
