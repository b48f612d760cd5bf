"""What happens to a GEMM's accumulator before it is stored."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import lanewise as lw
from lanewise.layout import Layout
from lanewise.ops.common.scheduler import WorkTile

Values = TypeVar("Values", lw.Value, lw.Tile)

# log2 of the normal distribution's tail beyond t, from 0 to 16, with the highest power first. It is a minimax fit.
_LOG_TAIL = (2.3861723e-05, -0.00068934186, 0.0078235045, -0.053027663, -0.4590415, -1.1511219, -1.0)


def relu(x: Values) -> Values:
    return lw.maximum(x, 0)


def gelu(x: Values) -> Values:
    """Within 3e-7 of `x * Φ(x)`, plus its rounding. `lw.erf` takes more work, and spills the accumulator."""
    t = lw.minimum(abs(x), 16.0)
    log_tail = lw.fma(_LOG_TAIL[0], t, _LOG_TAIL[1])
    for coefficient in _LOG_TAIL[2:]:
        log_tail = lw.fma(log_tail, t, coefficient)
    tail = lw.exp2(log_tail, fast=True)
    return lw.fma(-t, tail, relu(x))


def _times_sigmoid(x: Values, exponent: Values) -> Values:
    """`x / (1 + 2**exponent)`. The hardware's `tanh` would take less work, but has only 11 bits."""
    return lw.divide(x, 1 + lw.exp2(exponent, fast=True), fast=True)


def gelu_tanh(x: Values) -> Values:
    slope = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)
    return _times_sigmoid(x, x * lw.fma(x * x, 0.044715 * slope, slope))


def silu(x: Values) -> Values:
    return _times_sigmoid(x, x * -math.log2(math.e))


def swiglu(gate: Values, up: Values) -> Values:
    return gate / (1 + lw.exp(-gate)) * up


ACTIVATIONS: dict[str | None, Callable[..., Any]] = {
    None: lambda x: x,
    "relu": relu,
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "silu": silu,
    "swiglu": swiglu,
}
UNGATED = (None, "relu", "gelu", "gelu_tanh", "silu")


class Epilogue(NamedTuple):
    """`activation(acc * scale_a * scale_b + bias) * gate + residual`.

    Its *head* is what the activation is given, and its *tail* the rest. One that `rounds_head` to the result's type, as
    separate layers would, lets a kernel hold the head in half the registers and put off the tail.
    """

    bias: lw.Tensor | None = None  # [N]
    activation: lw.Const = None
    residual: lw.Tensor | None = None  # [layer, M, N]
    scale_a: lw.Unaligned | None = None  # [layer, M]
    scale_b: lw.Tensor | None = None  # [layer, N]
    gate: lw.Tensor | None = None  # [layer, N] or [layer, M, N]
    rounds_head: lw.Const = False

    @property
    def is_scaled(self) -> bool:
        return self.scale_a is not None or self.scale_b is not None

    @property
    def matrices(self) -> list[lw.Tensor]:
        """The arrays that have an element for each of the result's."""
        return [x for x in (self.gate, self.residual) if x is not None and x.ndim == 3]

    def load_bias(self, group: lw.Group, layout: lw.Tile | Layout, columns: int, n: lw.Scalar) -> lw.Tile | None:
        """For the `n`-th tile of so many columns."""
        return None if self.bias is None else group.load(self.bias.tile(columns, n), layout)

    def load_scale_a(self, group: lw.Group, layout: lw.Tile | Layout, rows: int, place: WorkTile) -> lw.Tile | None:
        if self.scale_a is None:
            return None
        return group.load(self.scale_a[place.layer].tile(rows, place.m)[:, None], layout)

    def head(
        self,
        dtype: lw.DType,
        acc: Values,
        bias: Values | None = None,
        scale_a: Values | None = None,
        scale_b: Values | None = None,
    ) -> Values:
        """The arithmetic is in f32 unless the result is an integer."""
        if not dtype.is_float:
            return dtype(acc if bias is None else wrapping_add(acc, bias))
        x = lw.f32(acc)
        for scale in (scale_a, scale_b):
            x = x if scale is None else x * scale
        x = x if bias is None else x + lw.f32(bias)
        return dtype(x) if self.rounds_head else x

    def tail(
        self, dtype: lw.DType, *heads: Values, gate: Values | None = None, residual: Values | None = None
    ) -> Values:
        """A gated activation takes two heads."""
        x: Values = ACTIVATIONS[self.activation](*(map(lw.f32, heads) if dtype.is_float else heads))
        x = x if gate is None else x * lw.f32(gate)
        return dtype(x if residual is None else x + lw.f32(residual))

    def apply(
        self, dtype: lw.DType, *acc: Values, bias: Values | None = None, residual: Values | None = None
    ) -> Values:
        """For a kernel with no scales or gate, which loads its part of the other arrays early."""
        return self.tail(dtype, *[self.head(dtype, x, bias) for x in acc], residual=residual)

    def load_and_apply(self, dtype: lw.DType, acc: lw.Tile, place: WorkTile) -> lw.Tile:
        """`place` counts tiles of the accumulator's shape."""
        rows, columns = acc.shape
        bias = self.load_bias(acc.group, acc, columns, place.n)
        scale_a = self.load_scale_a(acc.group, acc, rows, place)
        scale_b, gate, residual = (load_tile(x, acc, place) for x in (self.scale_b, self.gate, self.residual))
        return self.tail(dtype, self.head(dtype, acc, bias, scale_a, scale_b), gate=gate, residual=residual)


def load_tile(tensor: lw.Tensor | None, like: lw.Tile, place: WorkTile) -> lw.Tile | None:
    """Of [layer, M, N], or of [layer, N], which serves every row."""
    if tensor is None:
        return None
    axes = tensor.ndim - 1
    return like.group.load(tensor[place.layer].tile(like.shape[-axes:], place[-axes:]), like)


def wrapping_add(a: Values, b: Values) -> Values:
    """Integer sums wrap, as they do in the tensor cores."""
    return lw.i32(lw.u32(a) + lw.u32(b))
