"""The arrays that a decoder keeps from step to step, which its operators change in place."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import lanewise as lw


def require_writable(arrays: Mapping[str, lw.Array | None], written: Iterable[str]) -> None:
    """Each of those named must have its memory to itself."""
    for name in written:
        array = arrays[name]
        if array is None:
            continue
        if array.overlaps_itself():
            raise ValueError(f"{name} is written, but has elements that share memory: its strides are {array.strides}")
        for other_name, other in arrays.items():
            if other_name != name and other is not None and array.overlaps(other):
                raise ValueError(f"{name} is written, but overlaps {other_name}")
