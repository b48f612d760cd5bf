"""Takes over the 4-bit layers of a model that transformers loaded with compressed-tensors.

That library expands them to 16 bits at the model's first call. Here they keep their codes, before or after that call.
"""

from __future__ import annotations

from collections.abc import Collection

import torch

from lanewise.nn import schemes
from lanewise.nn.calibrated import naming, read_layer

_LAYER_MARKS = ("forward", "quantization_scheme", "quantization_status", "quantization_enabled")
_MODEL_MARKS = ("hf_quantizer", "is_quantized", "quantization_method", "ct_decompress_hook")


def _is_offloaded(module: torch.nn.Module) -> bool:
    """By accelerate or by the library. At the first call that wraps every module, even those that it never moves."""
    devices = {str(getattr(module._parameters, name, None)) for name in ("onload_device", "offload_device")}
    return hasattr(module, "_hf_hook") or len(devices) > 1


def _unwrap(model: torch.nn.Module) -> None:
    from compressed_tensors.offload import remove_dispatch

    for module in remove_dispatch(model).modules():
        if getattr(vars(module).get("forward"), "__func__", None) is type(module).forward:
            del module.forward


def _scheme(module: torch.nn.Module) -> schemes.Scheme | None:
    """None for a layer that only its library can run."""
    if type(module) is not torch.nn.Linear or any(x.is_meta for x in module.parameters()):
        return None
    try:
        return schemes.config_group_scheme(module.quantization_scheme.model_dump())
    except ValueError:
        return None


def _packed_tensors(layer: torch.nn.Linear) -> dict[str, torch.Tensor] | None:
    """None if its weight was expanded and has since left its codes' values, as in training."""
    tensors = {name: x.detach() for name, x in layer.state_dict(keep_vars=True).items()}
    if "weight_packed" in tensors:
        return tensors
    from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor

    packed: dict[str, torch.Tensor] = Compressor.compress(tensors, layer.quantization_scheme)
    again = Compressor.decompress(packed, layer.quantization_scheme)["weight"]
    return packed if torch.equal(again, tensors["weight"]) else None


def _become(module: torch.nn.Module, layer: torch.nn.Module) -> None:
    """In place, so that its hooks stay and whatever refers to it still does."""
    for mark in _LAYER_MARKS:
        vars(module).pop(mark, None)
    module.__class__ = type(layer)
    held = ("_parameters", "_buffers", "_modules")
    vars(module).update({name: x for name, x in vars(layer).items() if name in held or name not in vars(module)})


def _forget_library(model: torch.nn.Module) -> None:
    """Or `save_pretrained` would label our layers as that library's."""
    for module in model.modules():
        if hook := vars(module).get("ct_decompress_hook"):
            hook.remove()
        if "hf_quantizer" in vars(module):
            vars(module.config).pop("quantization_config", None)
            for mark in _MODEL_MARKS:
                vars(module).pop(mark, None)


def adopt(model: torch.nn.Module, skipped: Collection[torch.nn.Module] = ()) -> None:
    """All of them become int4 layers, or none does. A malformed one is a `ValueError`."""
    found = {name: module for name, module in model.named_modules() if "quantization_scheme" in vars(module)}
    scheme_of = {module: scheme for module in found.values() if module not in skipped and (scheme := _scheme(module))}
    if not found or len(scheme_of) < len(found) or any(map(_is_offloaded, model.modules())):
        return
    layers = {}
    for name, module in found.items():
        with naming(name), torch.inference_mode(False), torch.no_grad():
            tensors = _packed_tensors(module)
            if tensors is None:
                return
            dtype = getattr(model, "dtype", tensors["weight_scale"].dtype)
            layers[module] = read_layer(tensors, scheme_of[module], module.in_features, module.out_features, dtype)
    _unwrap(model)
    for module, layer in layers.items():
        _become(module, layer)
    _forget_library(model)
