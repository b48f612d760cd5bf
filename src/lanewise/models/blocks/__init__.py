"""The fused blocks: `fused` says when one may run, and each model's file is written with `steps`."""

from __future__ import annotations

import importlib

import torch

from lanewise.models.blocks.fused import FusedBlock
from lanewise.models.patches import Note, Patch, is_wrapped, record_of

# By the name of diffusers' class. Those files import diffusers, so each is loaded on first need.
_FUSED = {
    "WanTransformerBlock": ("wan", "WanBlock"),
    "FluxTransformerBlock": ("flux", "DoubleBlock"),
    "FluxSingleTransformerBlock": ("flux", "SingleBlock"),
    "QwenImageTransformerBlock": ("qwen_image", "QwenImageBlock"),
    "BasicTransformerBlock": ("unet", "BasicBlock"),
}


def is_known(module: torch.nn.Module) -> bool:
    return type(module).__name__ in _FUSED and type(module).__module__.startswith("diffusers.")


def plan(block: torch.nn.Module, skipped: set[torch.nn.Module]) -> Patch | Note:
    file, name = _FUSED[type(block).__name__]
    try:
        fused: type[FusedBlock[object]] = getattr(importlib.import_module(f"{__name__}.{file}"), name)
    except (ImportError, AttributeError) as error:
        return Note("block", f"this release of diffusers lacks a part that Lanewise knows: {error}")
    earlier = record_of(block)
    is_patched = isinstance(earlier, fused) and earlier.is_installed
    if any(inner in skipped and not isinstance(inner, torch.nn.Linear) for inner in block.modules()):
        return Note("block", "a part of it other than a linear layer is in skip")
    if is_wrapped(block) and not is_patched:
        return Note("block", "its forward is wrapped, as by offloading or caching; call accelerate first")
    if reason := fused.objection(block):
        return Note("block", reason)
    return earlier if earlier and is_patched else fused(block)
