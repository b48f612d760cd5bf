"""The public functions. Each imports PyTorch when it is first called."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, TypeVar

from lanewise.models.reports import Report

if TYPE_CHECKING:
    import torch

Model = TypeVar("Model")


def accelerate(
    model: Model,
    precision: Literal["int8", "int4"] | None = None,
    *,
    keep: float | Callable[[float], float | None] | None = None,
    skip: Iterable[object] = (),
) -> Model:
    """Change a PyTorch module, or a diffusers pipeline's denoisers, to run on Lanewise's operators, and return it.

    With no `precision` it keeps 16-bit accuracy. `"int8"` adds self-checking INT8 attention, and quantises the large
    linear layers, which cannot be undone. `"int4"` quantises only the weights of a language model's. `keep` is the
    share of blocks that long self-attention keeps, which is lossy; it may be a function of the timestep. `skip` has the
    modules to leave alone: names, patterns, modules or classes.

    `generate` of transformers' Llama, Mistral, Qwen2 and Qwen3 then runs on the decode operators, in a CUDA graph.
    """
    from lanewise.models import acceleration

    acceleration.accelerate(model, precision, keep, skip)
    return model


def load_quantized(
    name: str | os.PathLike[str],
    *,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    revision: str | None = None,
) -> torch.nn.Module:
    """A causal language model of transformers, from the folder or hub name of a quantised checkpoint.

    It reads 4-bit GPTQ, AWQ and compressed-tensors, without their libraries and with no new rounding, and what
    `save_pretrained` wrote of a model that Lanewise quantised. `device` is by default the GPU, if there is one.
    """
    from lanewise.models import checkpoints

    return checkpoints.load(name, device, dtype, revision)


def report(model: object) -> Report:
    """What runs on Lanewise, what was left and why, which calls were declined, and how many heads fell back."""
    from lanewise.models import acceleration

    return acceleration.report(model)


def restore(model: Model) -> Model:
    """Undo `accelerate`, and return the model. Once weights are quantised it is a `ValueError`, and nothing changes."""
    from lanewise.models import acceleration

    acceleration.restore(model)
    return model
