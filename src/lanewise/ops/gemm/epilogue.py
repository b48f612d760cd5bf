"""What happens to the sums before they are stored."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import lanewise as lw
from lanewise import nv
from lanewise.layout import blocked

# log2 of the normal distribution's tail beyond t, from 0 to 16, with the highest power first. It is a minimax fit.
_LOG_TAIL = (2.3861723e-05, -0.00068934186, 0.0078235045, -0.053027663, -0.4590415, -1.1511219, -1.0)


def gelu(x: Any) -> Any:
    """Within 3e-7 of `x * Φ(x)`, plus its rounding. `lw.erf` takes more work, and spills the sums."""
    t = lw.minimum(abs(x), 16.0)
    tail = lw.exp2(functools.reduce(lambda total, c: lw.fma(total, t, c), _LOG_TAIL), fast=True)
    return lw.fma(-t, tail, lw.maximum(x, 0))


ACTIVATIONS: dict[str | None, Callable[[Any], Any]] = {
    None: lambda x: x,
    "relu": lambda x: lw.maximum(x, 0),
    "gelu": gelu,
}
FINISHED_AT_ONCE, FINISHING_THREADS = (4, 128), 128


def finish(sums: Any, bias: Any, activation: str | None, dtype: lw.DType) -> Any:
    """The arithmetic is in f32 unless the result is an integer."""
    if bias is not None:
        sums = lw.f32(sums) + lw.f32(bias) if dtype.is_float else lw.u32(sums) + lw.u32(bias)  # integers wrap
    return dtype(ACTIVATIONS[activation](lw.f32(sums) if dtype.is_float else dtype(sums)))


@lw.kernel
def add_parts(parts: Any, bias: Any, c: lw.Tensor, *, ACTIVATION: lw.Const, PDL: lw.Const) -> None:
    """Add the parts of a split K, [batch, part, M, N], in order. With none, the sums are 0."""
    team, (rows, columns) = lw.block, FINISHED_AT_ONCE
    layout = blocked(FINISHED_AT_ONCE, team.size, vector=4)
    rest, n = divmod(lw.block_idx.x, lw.cdiv(c.shape[2], columns))
    batch, m = divmod(rest, lw.cdiv(c.shape[1], rows))
    if PDL:
        nv.griddepcontrol_wait()
        nv.griddepcontrol_launch_dependents()
    sums = team.full(0, c.dtype if parts is None else parts.dtype, layout)
    if parts is not None:
        for i in range(parts.shape[1]):
            part = team.load(parts[batch, i].tile(FINISHED_AT_ONCE, (m, n)), layout)
            sums = sums + part if part.dtype.is_float else lw.i32(lw.u32(sums) + lw.u32(part))  # integers wrap
    offsets = None if bias is None else team.load(bias.tile(columns, n), layout)
    finish(sums, offsets, ACTIVATION, c.dtype).store(c[batch].tile(FINISHED_AT_ONCE, (m, n)))
