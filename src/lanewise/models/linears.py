"""Which linear layers take INT8, and their conversion."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import NoReturn, SupportsIndex

import torch
from rich.console import Console
from rich.progress import track

from lanewise.models import calls, code
from lanewise.models.patches import RECORD, Note, is_wrapped
from lanewise.models.trees import Place
from lanewise.nn import QuantizedLinear
from lanewise.nn.weight_view import refuse_write

NARROWEST = 512  # of a layer's two sides
FEWEST_INT8_OUTPUTS = 1024  # with fewer, quantising the input costs more than the GEMM saves
NOTES = {
    "int8": Note("linear", "INT8 weights and activations", is_replaced=True),
    "int4": Note("linear", "int4 weights", is_replaced=True),
}
CAME_QUANTIZED = Note("linear", "it was a QuantizedLinear already", is_replaced=True)
OUTSIDE_BLOCKS = "it is outside the repeated blocks, as embedders and the last layer are"
TOO_NARROW = "it is too small to gain"

# By the words of a layer's name, split at dots and underscores.
_ROLES = {
    "it is part of an adapter": r"lora|ip",
    "it is an embedder": r"\w*embed\w*|emb|time",
    "it computes a modulation": r"norm\d*|mod|modulation|ada|adaln",
    "it routes to experts": r"router",
}


def is_quantized(module: torch.nn.Module) -> bool:
    return isinstance(module, QuantizedLinear)


def _role(place: Place) -> str | None:
    words = re.split(r"[._]", place.name.lower())
    return next((role for role, word in _ROLES.items() if any(re.fullmatch(word, x) for x in words)), None)


def _declared(module: torch.nn.Module, *attributes: str) -> list[str]:
    """The names that diffusers and transformers list on a model."""
    return [name for attribute in attributes for name in getattr(module, attribute, None) or ()]


def _must_stay_f32(place: Place) -> bool:
    for above in place.lineage():
        for name in _declared(above.module, "_keep_in_fp32_modules", "_keep_in_fp32_modules_strict"):
            if f".{name}." in f".{place.name.removeprefix(above.name)}.":
                return True
    return False


def _is_outside_blocks(place: Place) -> bool | None:
    """None if the model does not say which its blocks are."""
    modules = [above.module for above in place.lineage()]
    blocks = {name for x in modules for name in _declared(x, "_repeated_blocks") or _declared(x, "_no_split_modules")}
    return all(type(x).__name__ not in blocks for x in modules) if blocks else None


def _is_weight_read(place: Place) -> bool:
    """Whether code above it may read its `weight`, as `F.linear(x, self.proj.weight)` does."""
    attribute = next((x for x in reversed(place.name.split(".")) if not x.isdigit()), "")
    for above in list(place.lineage())[1:]:
        if isinstance(above.module, (torch.nn.TransformerEncoderLayer, torch.nn.MultiheadAttention)):
            return True
        is_adapter = hasattr(above.module, "get_base_layer")  # PEFT's, which reads it only to merge
        if not is_adapter and code.may_read_weight_of(above.module, attribute):
            return True
    return False


def _is_offloaded_in_groups(place: Place) -> bool:
    """diffusers' groups keep their own list of the weights."""
    registries = [getattr(above.module, "_diffusers_hook", None) for above in place.lineage()]
    return any("group_offloading" in getattr(registry, "hooks", ()) for registry in registries)


def _destination(weight: torch.Tensor) -> torch.device:
    """A weight on the host is bound for the GPU, if there is one."""
    is_bound_for_gpu = weight.device.type == "cpu" and torch.cuda.is_available()
    return torch.device("cuda", torch.cuda.current_device()) if is_bound_for_gpu else weight.device


def _obstacle(place: Place, holders: Counter[int], has_halves: bool) -> str | None:
    linear = place.module
    if type(linear) is not torch.nn.Linear:
        return f"it is a {type(linear).__name__}, not a plain nn.Linear"
    if type(linear.weight) is not torch.nn.Parameter:
        return "its weight is computed, sharded or quantised already"
    if is_wrapped(linear) or linear.weight.is_meta or _is_offloaded_in_groups(place):
        return "it is offloaded or wrapped, or has no weights yet; call accelerate after loading and before offloading"
    if not calls.is_served(_destination(linear.weight)):
        return calls.NOT_SERVED
    if linear.weight.numel() == 0:
        return TOO_NARROW
    if holders[id(linear.weight)] > 1:
        return "its weight is tied to another module's"
    if linear.weight.dtype not in calls.FLOATS:
        return "its weight is not f16, bf16 or f32"
    if _must_stay_f32(place) or (has_halves and linear.weight.dtype == torch.float32):
        return "it must stay in f32"
    if role := _role(place):
        return role
    if _is_outside_blocks(place):
        return OUTSIDE_BLOCKS
    if _is_weight_read(place):
        return "the model reads its weight directly"
    return None


def _width(linear: torch.nn.Linear) -> int:
    return int(min(linear.in_features, linear.out_features))


def _is_simulated(linear: torch.nn.Linear) -> bool:
    return bool(_destination(linear.weight).type == "cpu")


def _too_narrow(candidates: Sequence[torch.nn.Linear], format: str) -> list[torch.nn.Linear]:
    """In a model with no large layer the widest count as large, unless INT8 would slow them on a GPU."""
    fewest_outputs = FEWEST_INT8_OUTPUTS if format == "int8" else NARROWEST
    narrow = [x for x in candidates if x.in_features < NARROWEST or x.out_features < fewest_outputs]
    if len(narrow) < len(candidates) or (format == "int8" and not all(map(_is_simulated, candidates))):
        return narrow
    widest = min(NARROWEST, max(map(_width, candidates), default=0))
    return [x for x in candidates if _width(x) < widest]


def reasons_to_leave(places: Sequence[Place], format: str) -> dict[torch.nn.Module, str | None]:
    """For each linear layer among all of a model's modules. None is for one to quantise."""
    holders = Counter(id(weight) for place in places for weight in place.module.parameters(recurse=False))
    linears = [place for place in places if isinstance(place.module, torch.nn.Linear)]
    has_halves = any(x.dtype in calls.HALVES for place in linears for x in place.module.parameters())
    reasons = {place.module: _obstacle(place, holders, has_halves) for place in linears}

    layers = [place for place in linears if not _role(place)]
    if layers and _is_outside_blocks(layers[-1]) is None:
        reasons[layers[-1].module] = reasons[layers[-1].module] or "it is the last layer"
    candidates = [linear for linear, reason in reasons.items() if not reason or is_quantized(linear)]
    return reasons | dict.fromkeys(_too_narrow(candidates, format), TOO_NARROW)


def require_finite(places: Sequence[Place]) -> None:
    """Quantising would spread one such value over its row, with no way back."""
    for name, linear, _ in places:
        if not all(extreme.isfinite() for extreme in linear.weight.detach().aminmax()):
            raise ValueError(f"the weight of {name} holds NaN or infinity; mend it, or put the layer in skip")


def quantize(places: Sequence[Place], format: str = "int8") -> None:
    """Each float weight is freed before the next is read."""
    console = Console(stderr=True)
    is_shown = bool(places) and (console.is_terminal or console.is_jupyter)
    if places and not is_shown:
        console.print(f"lanewise: quantising {len(places)} linear layers", highlight=False)
    for place in track(places, f"Quantising {len(places)} linear layers", console=console, disable=not is_shown):
        _convert(place.module, format)
        if place.parent and (merged := getattr(place.parent.module, "merged_adapters", None)):
            place.parent.module.merged_adapters = _MergedForGood(merged)


class _MergedForGood(list[str]):
    """PEFT takes an adapter off this list before it writes the weight. After that write's error it would act twice."""

    def pop(self, index: SupportsIndex = -1) -> NoReturn:
        refuse_write()


def _convert(linear: torch.nn.Linear, format: str) -> None:
    """In place, so that its hooks stay and whatever refers to it still does."""
    with torch.inference_mode(False), torch.no_grad():  # an inference tensor could never be loaded into
        quantized = QuantizedLinear.from_linear(linear, format)
    del linear.weight
    linear.__class__ = QuantizedLinear
    for name, parameter in quantized.named_parameters():
        linear.register_parameter(name, parameter)
    added = {name: value for name, value in vars(quantized).items() if name not in vars(linear)}
    vars(linear).update(added | {RECORD: NOTES[format]})
