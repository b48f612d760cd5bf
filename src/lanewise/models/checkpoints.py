"""Transformers' language models from quantised checkpoints, without the libraries that wrote them."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path

import torch
import transformers
from safetensors import safe_open

from lanewise.nn import QuantizedLinear, schemes
from lanewise.nn.calibrated import ReorderedLinear, naming, read_layer
from lanewise.nn.linear import stored_format

_OUR_NAMES = ("weight_format", "weight_codes", "weight_scales", "weight")
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"


def _weight_files(name: str, revision: str | None) -> list[str]:
    """Downloaded if need be."""

    def found(filename: str) -> str | None:
        options = {"revision": revision, "_raise_exceptions_for_missing_entries": False}
        path: str | None = transformers.utils.cached_file(name, filename, **options)
        return path

    if single := found(_WEIGHTS):
        return [single]
    index = found(_INDEX)
    if index is None:
        raise FileNotFoundError(f"{name} has neither {_WEIGHTS} nor {_INDEX}")
    shards = sorted(set(json.loads(Path(index).read_text())["weight_map"].values()))
    return [transformers.utils.cached_file(name, shard, revision=revision) for shard in shards]


def _mapped_tensors(files: list[str]) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    for path in files:
        with safe_open(path, "pt") as file:
            tensors |= {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    return tensors


def _linear_at(outline: torch.nn.Module, name: str) -> torch.nn.Linear:
    try:
        layer = outline.get_submodule(name)
    except AttributeError:
        raise ValueError(f"a {type(outline).__name__} has no such layer") from None
    if type(layer) is not torch.nn.Linear:
        raise ValueError(f"it is a {type(layer).__name__}, and only an nn.Linear can be quantised")
    return layer


def _taken(tensors: dict[str, torch.Tensor], layer: str, names: tuple[str, ...]) -> dict[str, torch.Tensor]:
    return {name: tensors.pop(f"{layer}.{name}") for name in (*names, "bias") if f"{layer}.{name}" in tensors}


def _saved_layer(tensors: Mapping[str, torch.Tensor], like: torch.nn.Linear) -> QuantizedLinear:
    """One that Lanewise saved."""
    format, group_size = stored_format(tensors["weight_format"])
    sizes = like.in_features, like.out_features
    layer = QuantizedLinear(*sizes, "bias" in tensors, "meta", like.weight.dtype, format=format, group_size=group_size)
    try:
        layer.load_state_dict(tensors, assign=True)
    except RuntimeError as error:
        raise ValueError(error) from None
    layer.to(like.weight.dtype)
    return layer


def _read_layers(
    tensors: dict[str, torch.Tensor], scheme: schemes.Scheme | None, outline: torch.nn.Module, device: torch.device
) -> dict[str, torch.nn.Module]:
    """By name. Their tensors are taken out of `tensors`."""
    names = schemes.TENSOR_NAMES[scheme.method] if scheme else _OUR_NAMES
    layers: dict[str, torch.nn.Module] = {}
    for path in [key.removesuffix(f".{names[0]}") for key in tensors if key.endswith(f".{names[0]}")]:
        own = {name: tensor.to(device) for name, tensor in _taken(tensors, path, names).items()}
        name = path.removesuffix(".sorted_layer")
        with naming(name):
            like = _linear_at(outline, name)
            if like.bias is None and "bias" in own and not own["bias"].any():  # AutoGPTQ gives every layer one
                del own["bias"]
            if like.bias is not None and "bias" not in own:
                raise ValueError("bias is missing")
            if scheme:
                layers[name] = read_layer(own, scheme, like.in_features, like.out_features, like.weight.dtype)
            elif name == path:
                layers[name] = _saved_layer(own, like)
            elif f"{name}.order" in tensors:
                layers[name] = ReorderedLinear(tensors.pop(f"{name}.order"), _saved_layer(own, like))
            else:
                raise ValueError("order is missing")
    return layers


def _placeholders(outline: torch.nn.Module, layers: Mapping[str, torch.nn.Module]) -> dict[str, torch.Tensor]:
    """Floats with no memory. Without them transformers would fill the weights that we replace with random numbers."""
    return {
        key: torch.zeros((), dtype=parameter.dtype).expand(parameter.shape)
        for name in layers
        for key, parameter in outline.get_submodule(name).named_parameters(name)
    }


def load(
    name: str | os.PathLike[str], device: torch.device | str | None, dtype: torch.dtype | None, revision: str | None
) -> torch.nn.Module:
    name = os.fspath(name)
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    config = transformers.AutoConfig.from_pretrained(name, revision=revision)
    quantization = vars(config).pop("quantization_config", None)
    scheme = schemes.scheme_of(quantization) if quantization else None
    dtype = dtype or config.dtype or torch.float16
    with torch.device("meta"):
        outline = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)

    tensors = _mapped_tensors(_weight_files(name, revision))
    layers = _read_layers(tensors, scheme, outline, device)
    if not layers:
        raise ValueError(f"{name} has no quantised layer; load it with from_pretrained")
    model, problems = type(outline).from_pretrained(
        None, config=config, state_dict=tensors | _placeholders(outline, layers), dtype=dtype, output_loading_info=True
    )
    for kind, verb in (("missing_keys", "lacks"), ("unexpected_keys", "has no use for")):
        if keys := sorted(problems[kind]):
            raise ValueError(f"the model from {name} {verb} {', '.join(keys[:3])}{' and more' * (len(keys) > 3)}")
    for path, layer in layers.items():
        model.set_submodule(path, layer)
    model.name_or_path = model.config.name_or_path = name
    with contextlib.suppress(OSError):  # it need not have one
        model.generation_config = transformers.GenerationConfig.from_pretrained(name, revision=revision)
    return model.to(device).eval()
