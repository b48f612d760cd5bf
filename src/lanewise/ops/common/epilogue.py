"""What happens to a GEMM's accumulator before it is stored."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import lanewise as lw
from lanewise.layout import Layout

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


def swiglu(gate: Values, up: Values) -> Values:
    return gate / (1 + lw.exp(-gate)) * up


ACTIVATIONS: dict[str | None, Callable[..., Any]] = {
    None: lambda x: x,
    "relu": relu,
    "gelu": gelu,
    "swiglu": swiglu,
}


class Epilogue(NamedTuple):
    """`activation(acc + bias) + residual`. A kernel loads its part of those arrays early, and then applies it."""

    bias: lw.Tensor | None = None
    activation: lw.Const = None
    residual: lw.Tensor | None = None

    def load_bias(self, group: lw.Group, layout: lw.Tile | Layout, columns: int, n: lw.Scalar) -> lw.Tile | None:
        """For the `n`-th tile of so many columns."""
        return None if self.bias is None else group.load(self.bias.tile(columns, n), layout)

    def apply(
        self, dtype: lw.DType, *acc: Values, bias: Values | None = None, residual: Values | None = None
    ) -> Values:
        """A gated activation takes two accumulators. The arithmetic is in f32 unless the result is an integer."""
        if dtype.is_float:
            inputs = [lw.f32(x) if bias is None else lw.f32(x) + lw.f32(bias) for x in acc]
        else:
            inputs = [dtype(x if bias is None else wrapping_add(x, bias)) for x in acc]
        result: Values = ACTIVATIONS[self.activation](*inputs)
        return dtype(result if residual is None else result + lw.f32(residual))


def wrapping_add(a: Values, b: Values) -> Values:
    """Integer sums wrap, as they do in the tensor cores."""
    return lw.i32(lw.u32(a) + lw.u32(b))
