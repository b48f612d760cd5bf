"""Layers from weights that were calibrated elsewhere. Their codes are moved into our order, and never rounded again."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
import torch.nn.functional as F

from lanewise.nn import schemes
from lanewise.nn.linear import QuantizedLinear
from lanewise.nn.schemes import Scheme, Tensors, Unpacked
from lanewise.ops.layers import int4


class ReorderedLinear(torch.nn.Module):  # type: ignore[misc]
    """A layer whose groups are not adjacent columns, as with GPTQ's `desc_act`. It sorts its input into groups.

    It is no `QuantizedLinear`, so that no code takes its `quantized_weight` for the whole of it.
    """

    def __init__(self, order: torch.Tensor, sorted_layer: QuantizedLinear) -> None:
        super().__init__()
        self.order = torch.nn.Parameter(order, requires_grad=False)
        self.sorted_layer = sorted_layer

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if input.shape[-1] != len(self.order):
            raise ValueError(f"x has {input.shape[-1]} columns but weight has {len(self.order)}")
        return self.sorted_layer(input.index_select(-1, self.order))


def _packed(weight: Unpacked, group_size: int, dtype: torch.dtype) -> int4.Int4Weight:
    """PyTorch does this, since without a GPU the simulator would take minutes over a model."""
    n, k = weight.codes.shape
    stored_group = int4.stored_group(group_size, k)
    code_shape, scale_shape = int4.stored_shapes(n, k, stored_group)
    tiles, chunks, _ = code_shape
    more_rows = (0, 0, 0, tiles * int4.TILE_ROWS - n)
    columns = torch.arange(int4.padded_columns(k), device=weight.codes.device)
    groups = columns.clamp_max(k - 1) // group_size

    padded = F.pad(torch.cat([weight.codes, weight.zeros[:, groups[k:]]], 1), more_rows)
    words = sum(padded[:, column :: int4.PER_WORD].int() << 4 * i for i, column in enumerate(int4.NIBBLE_ORDER))
    by_tile_h_r_chunk_half_q = torch.reshape(words, (tiles, 2, 8, chunks, 2, 4))
    codes = by_tile_h_r_chunk_half_q.permute(0, 3, 2, 5, 4, 1)

    entries = weight.scales.float().view(torch.int32) & ~int4.ZERO_BITS | weight.zeros.int()
    by_tile_h_r_group = F.pad(entries[:, groups[::stored_group]], more_rows).reshape(tiles, 2, 8, -1)
    scales = by_tile_h_r_group.permute(0, 3, 2, 1)
    return int4.Int4Weight(
        codes.reshape(code_shape).contiguous(), scales.reshape(scale_shape).contiguous(), n, k, dtype
    )


def _order_of(groups: torch.Tensor | None, group_size: int) -> torch.Tensor | None:
    """The columns by group, or None if they are so already."""
    if groups is None:
        return None
    adjacent = torch.arange(len(groups), device=groups.device) // group_size
    ascending, order = groups.long().sort(stable=True)
    if not torch.equal(ascending, adjacent):
        raise ValueError(f"g_idx must give {group_size} columns to each group, from group 0 on")
    return None if torch.equal(groups.long(), adjacent) else order


@contextlib.contextmanager
def naming(layer: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot read {layer}: {error}") from None


def read_layer(
    tensors: Tensors, scheme: Scheme, in_features: int, out_features: int, dtype: torch.dtype
) -> QuantizedLinear | ReorderedLinear:
    """On the tensors' device. They may include a `bias`."""
    weight = schemes.unpack(tensors, scheme, out_features, in_features)
    is_whole_row = not 0 < scheme.group_size < in_features
    span = in_features if is_whole_row else scheme.group_size
    order = _order_of(weight.groups, span)
    if order is not None:
        weight = weight._replace(codes=weight.codes[:, order])
    layer = QuantizedLinear._holding(_packed(weight, span, dtype), int4.WHOLE_ROW if is_whole_row else span)
    if "bias" in tensors:
        layer.bias = torch.nn.Parameter(schemes.bias_of(tensors, out_features).to(dtype))
    return layer if order is None else ReorderedLinear(order, layer)


def calibrated_linear(
    tensors: Tensors, config: schemes.Config, in_features: int, out_features: int, dtype: torch.dtype = torch.float16
) -> torch.nn.Module:
    """An int4 layer from one layer's tensors in a GPTQ, AWQ or compressed-tensors checkpoint, with no new rounding.

    `tensors` has names such as "qweight" and "bias", and `config` is the checkpoint's `quantization_config`. The layer
    is a `QuantizedLinear`, unless a shuffled `g_idx` makes it a module that reorders its input and then calls one.
    """
    scheme = schemes.scheme_of(config)
    if unknown := sorted(tensors.keys() - {*schemes.TENSOR_NAMES[scheme.method], "bias"}):
        raise ValueError(f"tensors has {unknown}, which no {scheme.method} layer has")
    return read_layer(tensors, scheme, in_features, out_features, dtype)
