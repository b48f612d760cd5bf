"""An operator's results without running it: its declaration, on outlines of the tensors."""

from __future__ import annotations

from collections.abc import Mapping

import torch

from lanewise.ops.common.results import Outline
from lanewise.ops.registry import DTYPES, Operator

TORCH_DTYPES = {
    dtype: getattr(torch, name) for name, dtype in DTYPES.items() if name == dtype.numpy.name and hasattr(torch, name)
}
_OUR_DTYPES = {theirs: ours for ours, theirs in TORCH_DTYPES.items()}


def outline(name: str, shape: torch.Size, dtype: torch.dtype, strides: tuple[int, ...]) -> Outline:
    if dtype not in _OUR_DTYPES:
        raise TypeError(f"{name} has type {dtype}, which no operator takes")
    return Outline(tuple(shape), _OUR_DTYPES[dtype], strides)


def _outlined(name: str, value: object) -> object:
    if isinstance(value, torch.Tensor):
        return outline(name, value.shape, value.dtype, value.stride())
    if isinstance(value, list | tuple):
        return tuple(_outlined(name, item) for item in value)
    return _OUR_DTYPES.get(value, value) if isinstance(value, torch.dtype) else value


def outlined_results(operator: Operator, inputs: Mapping[str, object]) -> list[Outline | None]:
    found = operator.declaration(**{name: _outlined(name, value) for name, value in inputs.items()})
    results = found if isinstance(found, tuple) else () if found is None else (found,)
    return [result if isinstance(result, Outline) else None for result in results]


def tensors_in(inputs: Mapping[str, object]) -> list[tuple[str, torch.Tensor]]:
    found = []
    for name, value in inputs.items():
        items = value if isinstance(value, list | tuple) else [value]
        found += [(name, item) for item in items if isinstance(item, torch.Tensor)]
    return found


def _new_tensor(result: Outline, like: torch.Tensor) -> torch.Tensor:
    order = result.order or range(result.ndim)
    as_stored = like.new_empty([result.shape[axis] for axis in order], dtype=TORCH_DTYPES[result.dtype])
    strides = [as_stored.stride(order.index(axis)) for axis in range(result.ndim)]
    return like.new_empty_strided(result.shape, strides, dtype=as_stored.dtype)


def fake_results(operator: Operator, inputs: Mapping[str, object]) -> object:
    """PyTorch comes here once any input is on the meta device, and a real result would then hold no values."""
    (first_name, first), *rest = tensors_in(inputs)
    for name, other in rest:
        if other.device != first.device:
            raise ValueError(
                f"{first_name} is on {first.device} but {name} is on {other.device}; move them to one place"
            )
    results = [x and _new_tensor(x, first) for x in outlined_results(operator, inputs)]
    return tuple(results) if operator.returns_tuple else next(iter(results), None)
