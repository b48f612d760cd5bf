"""A language model as the decode step sees it: its sizes, and its own weights in the groups that one launch reads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from lanewise import ops
from lanewise.nn.linear import Weight as Quantized

Weight: TypeAlias = torch.Tensor | Quantized


def format_of(weight: Weight) -> str | None:
    return None if isinstance(weight, torch.Tensor) else weight.format


def rows_of(weight: Weight) -> int:
    if isinstance(weight, ops.Int4Weight):
        return weight.rows
    return int((weight.codes if isinstance(weight, ops.QuantizedArray) else weight).shape[0])


class Declined(Exception):
    """The model's own code has to take the call. The message says why."""


class Norm(NamedTuple):
    weight: torch.Tensor | None
    eps: float


NO_NORM = Norm(None, 1e-6)


class Projection(NamedTuple):
    """A norm, and the linear layers that read its result."""

    norm: Norm
    weights: tuple[Weight, ...]
    biases: tuple[torch.Tensor, ...] | None
    activation: str | None = None

    @property
    def format(self) -> str | None:
        return format_of(self.weights[0])

    def __call__(
        self, x: torch.Tensor, out: torch.Tensor, *, adds_to_out: bool = False, constant_weights: bool = False
    ) -> None:
        ops.rms_norm_linear(
            x,
            self.norm.weight,
            self.weights,
            self.norm.eps,
            bias=self.biases,
            residual=out if adds_to_out else None,
            activation=self.activation,
            constant_weights=constant_weights,
            out=out,
        )


class Layer(NamedTuple):
    qkv: Projection
    q_norm: Norm
    k_norm: Norm
    scale: float
    window: int | None
    output: Projection
    gate_up: Projection
    down: Projection


class Shape(NamedTuple):
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int

    @property
    def qkv_width(self) -> int:
        return (self.heads + 2 * self.kv_heads) * self.head_dim

    def split_heads(self, qkv: torch.Tensor) -> Sequence[torch.Tensor]:
        """Views of Q, K and V, as [..., heads, head_dim]."""
        return tuple(qkv.unflatten(-1, (-1, self.head_dim)).split([self.heads, self.kv_heads, self.kv_heads], -2))


class Network(NamedTuple):
    shape: Shape
    embedding: torch.Tensor
    rotary: torch.nn.Module
    layers: tuple[Layer, ...]
    head: Projection
    arrays: Sequence[torch.Tensor]
    """All of the layers and the head."""
    settings: Sequence[object]
    """All else that decides what they compute."""

    def signature(self) -> object:
        """All that a CUDA graph of it depends on. The weights' values are no part of that."""
        places = [(x.data_ptr(), x.dtype, x.shape, x.stride()) for x in (self.embedding, *self.arrays)]
        return self.shape, self.settings, places
