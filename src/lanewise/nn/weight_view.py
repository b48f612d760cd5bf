"""What other code finds as a quantised layer's `weight`.

Libraries read a layer's `weight` for its type and device, to multiply by it themselves, or to merge an adapter into
it. The first must cost nothing, the second must be right, and the third must not be lost in silence.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "a QuantizedLinear's weight cannot be written, since rounding would lose a small change; leave an adapter "
        "unmerged or merge it before quantising, and give new weights to load_state_dict"
    )


class WeightView(torch.Tensor):  # type: ignore[misc]
    """A read-only tensor with no memory. An operation on it gets `values()` in its place."""

    _values: Callable[[], torch.Tensor]

    @staticmethod
    def __new__(
        cls: type[WeightView],
        values: Callable[[], torch.Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        strides: Sequence[int] | None = None,
    ) -> WeightView:
        view: WeightView = torch.Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=device)
        view._values = values
        return view

    @property
    def data(self) -> WeightView:
        return self

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        refuse_write()

    def data_ptr(self) -> NoReturn:
        raise RuntimeError("a QuantizedLinear's weight has no memory of its own; use weight.clone()")

    def numpy(self, *, force: bool = False) -> object:
        """A copy, so that writing to it changes no view."""
        return self.clone().numpy(force=force)

    def tolist(self) -> object:
        return self._values().tolist()

    def __deepcopy__(self, memo: dict[int, object]) -> torch.Tensor:
        return self.clone()

    def __repr__(self) -> str:
        return repr(self._values())

    @classmethod
    def __torch_dispatch__(
        cls,
        func: torch._ops.OpOverload,
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        parameters = func._schema.arguments
        given = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)} | dict(kwargs or {})
        written = [given.get(x.name) for x in parameters if x.alias_info is not None and x.alias_info.is_write]
        if any(isinstance(x, cls) for x in tree_leaves(written)):
            refuse_write()
        plain_args, plain_kwargs = tree_map_only(cls, lambda view: view._values(), (args, kwargs or {}))
        results = func(*plain_args, **plain_kwargs)

        def read_only(x: torch.Tensor) -> WeightView:
            return cls(lambda: x, x.shape, x.dtype, x.device, x.stride())

        return tree_map_only(torch.Tensor, read_only, results) if func.is_view else results
