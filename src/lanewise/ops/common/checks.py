"""Checks of an operator's arguments. Each error names the argument."""

from __future__ import annotations

import math
import operator
from collections.abc import Collection, Mapping, Sequence

import lanewise as lw
from lanewise.ops.common.results import AnyArray, broadcasts, empty, surely

FLOATS = (lw.f16, lw.bf16, lw.f32)
_LARGEST_F32 = 3.4e38


def require_array(
    name: str, array: lw.ArrayLike | None, dtypes: Collection[object], shape: Sequence[int] | None = None
) -> None:
    """None passes: the registry lets it through only where the parameter's annotation allows it."""
    if array is None:
        return
    if array.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}; found {array.dtype}")
    if shape is None:
        return
    if len(array.shape) != len(shape) or any(map(surely, map(operator.ne, array.shape, shape))):
        raise ValueError(f"{name} must have shape {tuple(shape)}; found {array.shape}")


def require_broadcast(name: str, array: lw.ArrayLike | None, shape: Sequence[int]) -> None:
    """An array of floats that broadcasts to the shape, or None."""
    require_array(name, array, FLOATS)
    if array is not None and not broadcasts(array.shape, shape):
        raise ValueError(f"{name} must broadcast to {tuple(shape)}; found {array.shape}")


def require_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {list(choices)}; found {value!r}")


def require_finite(name: str, value: float | None, lowest: float = -math.inf) -> None:
    if value is not None and not max(lowest, -_LARGEST_F32) <= value <= _LARGEST_F32:
        bound = f" and at least {lowest:g}" if lowest > -math.inf else ""
        raise ValueError(f"{name} must be finite as an f32{bound}; found {value}")


def output(out: AnyArray | None, shape: Sequence[int], dtype: object, *, like: AnyArray) -> AnyArray:
    """A declaration's result: the caller's `out`, which must be just so, or a new array."""
    require_array("out", out, [dtype], shape)
    return empty(shape, dtype, like=like) if out is None else out


def require_separate(out: lw.Array, inputs: Mapping[str, lw.Array], in_place: str | None) -> None:
    """`out` may share memory only with the input `in_place`, and then must be the very same view."""
    if not out.writable:
        raise ValueError("out is read-only")
    if out.overlaps_itself():
        raise ValueError(f"out has elements that share memory: its strides are {out.strides}")
    for name, array in inputs.items():
        if name != in_place and out.overlaps(array):
            raise ValueError(f"out overlaps {name}")
        if name == in_place and out.overlaps(array) and not _is_same_view(out, array):
            raise ValueError(f"out overlaps {name} without being the same view of it")


def _is_same_view(a: lw.Array, b: lw.Array) -> bool:
    steps = zip(a.shape, a.strides, b.strides, strict=True)
    return (
        a.address == b.address and a.dtype.itemsize == b.dtype.itemsize and all(n == 1 or s == t for n, s, t in steps)
    )
