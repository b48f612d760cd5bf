"""What patching needs of PyTorch's private names."""

from __future__ import annotations

import torch
import torch.utils._device

pytorch_attention = torch._C._nn.scaled_dot_product_attention  # whatever `F`'s name is bound to


def is_differentiating_functionally() -> bool:
    return bool(torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_in_autograd_function() -> bool:
    """In its `forward`, as the first pass of a reentrant checkpoint is. Gradients are off there, but will be needed."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def is_exporting() -> bool:
    """In PyTorch 2.11 the public function is true in all that Dynamo traces."""
    return bool(torch.compiler._is_exporting_flag)


def function_modes() -> list[object]:
    """Those that are on. While a mode handles a call, it is not among them."""
    return [torch._C._get_function_stack_at(index) for index in range(torch._C._len_torch_function_stack())]


def has_foreign_modes() -> bool:
    """Whether a mode is on that may want to see, or to change, what PyTorch is asked. A default device does not."""
    is_foreign = (not isinstance(mode, torch.utils._device.DeviceContext) for mode in function_modes())
    return any(is_foreign) or bool(torch._C._len_torch_dispatch_stack())


def has_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def hooks_of(module: torch.nn.Module) -> list[object]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def has_global_hooks() -> bool:
    registry = torch.nn.modules.module
    return bool(registry._global_forward_hooks or registry._global_forward_pre_hooks)


def uncompiled(model: torch.nn.Module) -> torch.nn.Module:
    """The module inside the result of `torch.compile`."""
    return model._modules.get("_orig_mod", model)


def parameter(module: torch.nn.Module, name: str) -> torch.Tensor:
    """`getattr` in a fifth of the time. An absent bias is None."""
    return module._parameters[name] if name in module._parameters else getattr(module, name)


def weights_of(module: torch.nn.Module) -> list[torch.Tensor | None]:
    """`module.parameters()` in a fifth of the time, with the absent ones and with repeats."""
    weights = []
    modules = [module]
    while modules:
        if (part := modules.pop()) is not None:
            weights += list(part._parameters.values())
            modules += list(part._modules.values())
    return weights
