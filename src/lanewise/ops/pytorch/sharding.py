"""Tells DTensor how the operators' arrays may be sharded.

Of an operator that treats rows apart, any axis of the rows but the last may be, and the rest is whole. A result with
fewer axes than the rows is a sum over them, as a weight's gradient is. Attention may be sharded by batch or by head.
"""

from __future__ import annotations

import functools
import itertools
import math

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


def _trailing_axes(name: str) -> int:
    """Of one of attention's arrays: those after the heads."""
    return {"lse": 1, "grad_lse": 1, "seeds": 0}.get(name, 2)


def _attention_strategies(op: Op, *args: object) -> list[tuple[Placements, Placements]]:
    """An array that broadcasts along the sharded axis is whole on each rank, where its gradient is a partial sum."""
    inputs = {name: _outlined(name, value) for name, value in zip(op.names, args, strict=False)}
    results = outlined_results(op.operator, inputs)
    result_names = ("query", "key", "value") if "grad" in inputs else ("output", "lse")
    mesh = next(x.mesh for x in args if hasattr(x, "mesh"))
    shard_counts = set(map(math.prod, itertools.product(*((1, size) for size in mesh.shape))))
    assert results[0] is not None
    leading = results[0].shape[:-2]

    def extent(name: str, array: object, back: int) -> int:
        axis = array.ndim - _trailing_axes(name) - back if isinstance(array, Outline) else -1
        return array.shape[axis] if isinstance(array, Outline) and axis >= 0 else 1

    def placement(name: str, array: object, back: int | None, if_broadcast: Placement) -> Placement | None:
        if not isinstance(array, Outline):
            return None
        if back is None:
            return Replicate()
        return Shard(array.ndim - _trailing_axes(name) - back) if extent(name, array, back) != 1 else if_broadcast

    def keeps_groups_whole(back: int) -> bool:
        """DTensor itself makes no more shards than there are heads."""
        grouped = {extent(name, inputs[name], back) for name in ("key", "value")} - {1, leading[-back]}
        return all(heads % shards == 0 or heads < shards for heads in grouped for shards in shard_counts)

    choices = [back for back in range(1, len(leading) + 1) if leading[-back] > 1 and keeps_groups_whole(back)]
    return [
        (
            [placement(name, x, back, Partial()) for name, x in zip(result_names, results, strict=True)],
            [placement(name, x, back, Replicate()) for name, x in inputs.items()],
        )
        for back in (None, *choices)
    ]


for _name, _op in OPS.items():
    if _name.startswith("scaled_dot_product_attention"):
        register_sharding(getattr(torch.ops.lanewise, _name).default)(functools.partial(_attention_strategies, _op))
    if _op.operator.rows:
        register_sharding(getattr(torch.ops.lanewise, _name).default)(functools.partial(_strategies, _op))
