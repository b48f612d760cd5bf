"""Flux's LoRA loader looks up each adapted layer's `weight` in the state dict, where a quantised layer has none."""

from __future__ import annotations

from collections import OrderedDict

import torch

from lanewise.models.torch_internals import replace_state_dicts


class _StateDict(OrderedDict[str, torch.Tensor]):
    """It gives such a weight to whoever asks for it by name, but neither lists nor saves it."""

    __slots__ = ("model",)
    model: torch.nn.Module

    def __missing__(self, key: str) -> torch.Tensor:
        layer = key.removesuffix(".weight")
        is_quantized = f"{layer}.weight_codes" in self or f"{layer}.base_layer.weight_codes" in self
        if layer == key or not is_quantized or not hasattr(self, "model"):
            raise KeyError(key)
        return self.model.get_submodule(layer).weight

    def __reduce__(self) -> tuple[object, ...]:
        return OrderedDict, (), vars(self), None, iter(self.items())


def _with_weights(model: torch.nn.Module, state: OrderedDict[str, torch.Tensor], prefix: str, _: object) -> object:
    if prefix:
        return state
    answering = _StateDict(state)
    answering.model = model
    vars(answering).update(getattr(state, "__dict__", {}))
    return answering


def let_loaders_find_weights(model: torch.nn.Module) -> None:
    if hasattr(model, "load_lora_adapter"):  # diffusers'
        replace_state_dicts(model, _with_weights)
