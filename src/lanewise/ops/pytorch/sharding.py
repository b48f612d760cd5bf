"""Tells DTensor of the operators that treat rows apart: any axis but the last may be sharded, and the rest is whole.

A result with fewer axes than the rows is a sum over them, as a weight's gradient is.
"""

from __future__ import annotations

import functools

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from lanewise.ops.common.results import Outline
from lanewise.ops.pytorch import OPS
from lanewise.ops.pytorch.fake import outline, outlined_results
from lanewise.ops.pytorch.op import Op

Placements = list[Placement | None]


def _outlined(name: str, value: object) -> object:
    meta = getattr(value, "tensor_meta", None)
    return value if meta is None else outline(name, meta.shape, meta.dtype, meta.stride)


def _strategies(op: Op, *args: object) -> list[tuple[Placements, Placements]]:
    """The placements of the results and of the arguments, for each way to shard the rows."""
    inputs = {name: _outlined(name, value) for name, value in zip(op.names, args, strict=True)}
    arrays = {name: value for name, value in inputs.items() if isinstance(value, Outline)}
    results = outlined_results(op.operator, inputs)
    rank = arrays[op.operator.rows[0]].ndim
    found = []
    for rows in (Replicate(), *map(Shard, range(rank - 1))):
        summed = Partial() if rows.is_shard() else Replicate()
        of_results = [result and (rows if result.ndim == rank else summed) for result in results]
        of_arrays = {name: rows if name in op.operator.rows else Replicate() for name in arrays}
        found.append((of_results, list(map(of_arrays.get, inputs))))
    return found


for _name, _op in OPS.items():
    if _op.operator.rows:
        register_sharding(getattr(torch.ops.lanewise, _name).default)(functools.partial(_strategies, _op))
