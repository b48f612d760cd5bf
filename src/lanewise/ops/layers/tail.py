"""What follows the product in `ops.linear`, whatever the weight's format."""

from __future__ import annotations

import math
from typing import NamedTuple

import lanewise as lw
from lanewise.ops.common.checks import FLOATS, require_array, require_broadcast, require_choice
from lanewise.ops.common.epilogue import UNGATED, Epilogue
from lanewise.ops.common.results import surely
from lanewise.ops.common.structs import pack
from lanewise.ops.gemm.launch import LONGEST
from lanewise.ops.gemv.launch import Weight, project, takes_quantized


def require_tail(
    x: lw.ArrayLike,
    outputs: int,
    bias: lw.ArrayLike | None,
    activation: str | None,
    gate: lw.ArrayLike | None,
    residual: lw.ArrayLike | None,
) -> tuple[int, ...]:
    """And give the result's shape."""
    shape = (*x.shape[:-1], outputs)
    if any(surely(n > LONGEST) for n in (*x.shape, outputs)):
        raise ValueError(f"no axis may be longer than {LONGEST}; x has {x.shape} and weight has {outputs} rows")
    require_array("bias", bias, FLOATS, shape[-1:])
    require_choice("activation", activation, UNGATED)
    require_broadcast("gate", gate, shape)
    require_array("residual", residual, FLOATS, shape)
    return shape


class Tail(NamedTuple):
    """`activation(product + bias) * gate + residual`."""

    bias: lw.Array | None
    activation: str | None
    gate: lw.Array | None
    residual: lw.Array | None

    def of_columns(self, first: int, end: int) -> Tail:
        def part(array: lw.Array | None) -> lw.Array | None:
            return array if array is None or array.shape[-1:] in ((), (1,)) else array[..., first:end]

        return Tail(part(self.bias), self.activation, part(self.gate), part(self.residual))

    def suits_gemv(self, x: lw.Array, most_rows: int) -> bool:
        return self.gate is None and math.prod(x.shape[:-1]) <= most_rows and takes_quantized(x)

    def after_gemv(self, x: lw.Array, weight: Weight, result: lw.Array) -> None:
        biases = () if self.bias is None else (self.bias,)
        project(x, (weight,), result, biases=biases, activation=self.activation, residual=self.residual)

    def epilogue(self, scale_a: lw.Array | None = None, scale_b: lw.Array | None = None) -> Epilogue:
        rounds_head = any(step is not None for step in (self.activation, self.gate, self.residual))
        return pack(Epilogue, **self._asdict(), scale_a=scale_a, scale_b=scale_b, rounds_head=rounds_head)
