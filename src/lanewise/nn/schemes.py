"""Reads the 4-bit weights of GPTQ, AWQ and compressed-tensors as plain codes, zeros and scales.

All three keep eight codes in an i32, and mean `(code - zero) * scale`. For a weight of [N, K] in G groups:

    method               codes                      scales                zeros
    gptq                 qweight [K/8, N]           scales [G, N]         qzeros [G, N/8], less 1 unless "gptq_v2"
    awq                  qweight [K, N/8]           scales [G, N]         qzeros [G, N/8]
    compressed-tensors   weight_packed [N, K/8]     weight_scale [N, G]   weight_zero_point [N/8, G], or else 8

AWQ's words hold their columns in the order 0, 2, 4, 6, 1, 3, 5, 7, and the others' in order.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch

import lanewise as lw
from lanewise.ops.common.checks import require_choice
from lanewise.ops.layers.int4 import NIBBLE_ORDER, PER_WORD, WHOLE_ROW

Config = Mapping[str, object]
Tensors = Mapping[str, torch.Tensor]

COMPRESSED_TENSORS = "compressed-tensors"
TENSOR_NAMES = {  # of one layer, with its codes first
    "gptq": ("qweight", "scales", "qzeros", "g_idx"),
    "awq": ("qweight", "scales", "qzeros"),
    COMPRESSED_TENSORS: ("weight_packed", "weight_scale", "weight_zero_point", "weight_shape", "weight_g_idx"),
}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32)
_INTEGERS = (torch.int32, torch.int64)
_ONE_IN_EACH_NIBBLE = 0x11111111
_MIDDLE = 8


class Scheme(NamedTuple):
    """What a checkpoint's `quantization_config` says of its layers."""

    method: str
    group_size: int
    has_zeros: bool = True
    lowers_zeros: bool = False
    """Whether each zero is stored less 1, as in GPTQ's first format."""
    borrows: bool = False
    """Whether those ones were taken from whole words, so that a zero of 0 borrowed from its neighbour."""
    is_reordered: bool = False


class Unpacked(NamedTuple):
    codes: torch.Tensor  # u8 [N, K]
    zeros: torch.Tensor  # u8 [N, G]
    scales: torch.Tensor  # [N, G]
    groups: torch.Tensor | None  # [K], each column's


def _setting(config: Config, names: Sequence[str], choices: Sequence[object], default: object = None) -> object:
    """Libraries spell some in several ways, and keep some as enums."""
    name = next((name for name in names if config.get(name) is not None), None)
    value = default if name is None else getattr(config[name], "value", config[name])
    value = value.lower() if isinstance(value, str) else value
    require_choice(f"quantization_config's {name or names[0]}", value, choices)
    return value


def _section(config: Config, name: str) -> Config:
    section = config.get(name) or {}
    if not isinstance(section, Mapping):
        raise ValueError(f"quantization_config's {name} must be a mapping; found {section!r}")
    return section


def _group_size(config: Config) -> int:
    size = config.get("group_size", config.get("q_group_size"))
    if not isinstance(size, int) or (size <= 0 and size != WHOLE_ROW):
        raise ValueError(f"quantization_config's group_size must be a positive integer or -1; found {size!r}")
    return size


def _gptq_scheme(config: Config) -> Scheme:
    _setting(config, ["bits"], [4])
    _setting(config, ["is_marlin_format"], [False], False)
    is_first_format = _setting(config, ["checkpoint_format", "format"], ["gptq", "gptq_v2"], "gptq") == "gptq"
    borrows = "gptqmodel" in str(_section(config, "meta").get("quantizer")).lower()
    return Scheme("gptq", _group_size(config), True, is_first_format, borrows, bool(config.get("desc_act")))


def _awq_scheme(config: Config) -> Scheme:
    _setting(config, ["bits", "w_bit"], [4])
    _setting(config, ["version", "format"], ["gemm"], "gemm")
    _setting(config, ["zero_point"], [True], True)
    return Scheme("awq", _group_size(config))


def config_group_scheme(group: Config) -> Scheme:
    """Of one of compressed-tensors' `config_groups`."""
    weights = _section(group, "weights")
    _setting(weights, ["num_bits"], [4])
    _setting(weights, ["type"], ["int"], "int")
    _setting(group, ["format"], ["pack-quantized"], "pack-quantized")
    for name in ("input_activations", "output_activations"):
        _setting(group, [name], [None])
    is_grouped = _setting(weights, ["strategy"], ["group", "channel"]) == "group"
    group_size = _group_size(weights) if is_grouped else WHOLE_ROW
    return Scheme(COMPRESSED_TENSORS, group_size, has_zeros=not weights.get("symmetric", True))


def _compressed_tensors_scheme(config: Config) -> Scheme:
    _setting(config, ["format"], ["pack-quantized"])
    _setting(_section(config, "sparsity_config"), ["format"], ["dense"], "dense")
    for name in ("transform_config", "kv_cache_scheme"):
        if config.get(name):
            raise ValueError(f"quantization_config has a {name}, which Lanewise does not apply")
    groups = _section(config, "config_groups")
    schemes = {config_group_scheme(_section(groups, name)) for name in groups}
    if len(schemes) != 1:
        raise ValueError(f"quantization_config's config_groups must have one scheme among them; found {len(schemes)}")
    return schemes.pop()


def scheme_of(config: Config) -> Scheme:
    readers = {"gptq": _gptq_scheme, "awq": _awq_scheme, COMPRESSED_TENSORS: _compressed_tensors_scheme}
    return readers[str(_setting(config, ["quant_method"], list(readers)))](config)


def _tensor(tensors: Tensors, name: str, dtypes: Sequence[torch.dtype], shape: tuple[int, ...]) -> torch.Tensor:
    if name not in tensors:
        raise ValueError(f"{name} is missing")
    tensor = tensors[name]
    if tensor.dtype not in dtypes or tensor.shape != shape:
        found = f"{tensor.dtype} of {tuple(tensor.shape)}"
        raise ValueError(f"{name} must be {' or '.join(map(str, dtypes))} of {shape}; found {found}")
    if tensor.is_floating_point() and not tensor.isfinite().all():
        raise ValueError(f"{name} holds NaN or infinity")
    return tensor.detach()


def _words(tensors: Tensors, name: str, shape: tuple[int, int], axis: int) -> torch.Tensor:
    """Those that hold codes of this shape, eight to a word along `axis`, which comes last in the result."""
    packed = tuple(lw.cdiv(n, PER_WORD) if i == axis else n for i, n in enumerate(shape))
    return _tensor(tensors, name, [torch.int32], packed).movedim(axis, -1)


def _nibbles(words: torch.Tensor, count: int, order: Sequence[int] = range(PER_WORD)) -> torch.Tensor:
    """`order` says which of a word's eight each nibble holds."""
    planes = [(words >> 4 * order.index(i) & 15).to(torch.uint8) for i in range(PER_WORD)]
    return torch.stack(planes, -1).flatten(-2)[:, :count]


def _unpack_gptq(tensors: Tensors, scheme: Scheme, n: int, k: int, groups: int) -> Unpacked:
    codes = _nibbles(_words(tensors, "qweight", (k, n), 0), k)
    words = _words(tensors, "qzeros", (groups, n), 1)
    if not scheme.lowers_zeros:
        zeros = _nibbles(words, n)
    elif scheme.borrows:
        zeros = _nibbles(words.long() + _ONE_IN_EACH_NIBBLE, n)
    else:
        zeros = _nibbles(words, n) + 1 & 15
    g_idx = _tensor(tensors, "g_idx", _INTEGERS, (k,)) if scheme.is_reordered or "g_idx" in tensors else None
    return Unpacked(codes, zeros.T, _tensor(tensors, "scales", _FLOATS, (groups, n)).T, g_idx)


def _unpack_awq(tensors: Tensors, scheme: Scheme, n: int, k: int, groups: int) -> Unpacked:
    codes = _nibbles(_words(tensors, "qweight", (k, n), 1), n, NIBBLE_ORDER)
    zeros = _nibbles(_words(tensors, "qzeros", (groups, n), 1), n, NIBBLE_ORDER)
    return Unpacked(codes.T, zeros.T, _tensor(tensors, "scales", _FLOATS, (groups, n)).T, None)


def _unpack_compressed_tensors(tensors: Tensors, scheme: Scheme, n: int, k: int, groups: int) -> Unpacked:
    if (shape := _tensor(tensors, "weight_shape", _INTEGERS, (2,)).tolist()) != [n, k]:
        raise ValueError(f"weight_shape must hold {[n, k]}; found {shape}")
    codes = _nibbles(_words(tensors, "weight_packed", (n, k), 1), k)
    if scheme.has_zeros:
        zeros = _nibbles(_words(tensors, "weight_zero_point", (n, groups), 0), n).T
    elif "weight_zero_point" in tensors and tensors["weight_zero_point"].any():
        raise ValueError("weight_zero_point is not 0, but quantization_config says that the weights are symmetric")
    else:
        zeros = codes.new_full((n, groups), _MIDDLE)
    g_idx = _tensor(tensors, "weight_g_idx", _INTEGERS, (k,)) if "weight_g_idx" in tensors else None
    return Unpacked(codes, zeros, _tensor(tensors, "weight_scale", _FLOATS, (n, groups)), g_idx)


def unpack(tensors: Tensors, scheme: Scheme, n: int, k: int) -> Unpacked:
    """One layer's tensors, for a weight of [n, k]."""
    unpackers = {"gptq": _unpack_gptq, "awq": _unpack_awq, COMPRESSED_TENSORS: _unpack_compressed_tensors}
    groups = 1 if scheme.group_size == WHOLE_ROW else lw.cdiv(k, scheme.group_size)
    return unpackers[scheme.method](tensors, scheme, n, k, groups)


def bias_of(tensors: Tensors, n: int) -> torch.Tensor:
    return _tensor(tensors, "bias", _FLOATS, (n,))
